import pytest
import torch

from ratoon.backends.torch import flash, kernels, masked
from ratoon.backends.torch.backend import TorchBackend
from ratoon.backends.torch.live import TorchLiveSampler
from ratoon.backends.torch.loading import TorchSettings
from tests.backends import gpu_kernels

CUDA = pytest.param(
    "cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
)


@pytest.fixture(params=["cpu", CUDA])
def make_backend(request, tiny_models):
    """Builds a backend whose adapter is not the identity, so that all its weights matter."""

    def make(architecture="llama", **options):
        settings = TorchSettings(model=tiny_models(architecture), device=request.param, **options)
        backend = TorchBackend(settings)
        generator = torch.Generator().manual_seed(1)
        for name, parameter in backend.parameters.items():
            if "lora_B" in name:
                parameter.data.copy_(0.05 * torch.randn(parameter.shape, generator=generator))
        return backend

    return make


@pytest.fixture(params=["cpu", CUDA])
def make_sampler(request, tiny_models):
    """Builds a live sampler that has the base model as "base"."""

    def make(architecture="llama", max_length=512, **options):
        model = tiny_models(architecture)
        settings = TorchSettings(model=model, device=request.param, tuning="none", **options)
        sampler = TorchLiveSampler(settings, max_length)
        sampler.load("base", None)
        return sampler

    return make


@pytest.fixture
def without_kernels(monkeypatch):
    """Leaves everything to torch's own operators, as on a GPU, a Mac or Windows."""
    monkeypatch.setattr(kernels, "library", lambda dtype: None)


@pytest.fixture
def as_on_a_gpu(monkeypatch, without_kernels):
    """Makes the CPU take a GPU's paths. Flash takes the given precision, as it does bfloat16."""

    def pretend(flash_precision=torch.bfloat16):
        monkeypatch.setattr(flash, "capability", lambda device: 9)
        monkeypatch.setattr(flash, "FLASH_PRECISION", flash_precision)
        monkeypatch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: True)
        monkeypatch.setitem(masked.BLOCKING, "cpu", masked.BLOCKING["cuda"])

    with gpu_kernels.on_the_cpu():
        yield pretend
