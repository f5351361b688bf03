"""The settings of the servers that a run samples from or gets its groups from."""

from typing import Annotated, Literal

from pydantic import Field

from ratoon.workflows.settings.base import Count, Settings

Port = Annotated[int, Field(ge=1, lt=2**16)]


class AtroposApiConfig(Settings):
    """Where Atropos's queue is."""

    api_port: Port = 8000
    """The port of the Atropos API on this machine."""
    atropos_url: Annotated[str | None, Field(repr=False)] = None
    """An Atropos API that is already running. By default ATROPOS_API_URL."""


class ServiceConfig(AtroposApiConfig):
    """Sampling from vLLM, and training on Atropos environments."""

    weight_sync_interval: Count = 1
    """Steps between updates of the weights that draw answers for training."""
    sampler: Literal["vllm"] | None = None
    """Have a vLLM server draw the answers. By default the backend does."""
    vllm_host: Annotated[str, Field(pattern=r"^[\w.-]+$")] = "127.0.0.1"
    """The host name or IPv4 address of vLLM."""
    vllm_port: Port | None = None
    """Its port. By default VLLM_PORT, or 9001."""
    vllm_gpu_memory: Annotated[float, Field(gt=0, le=1)] = 0.45
    """The share of the GPU's memory that a vLLM which the run starts may take."""
    atropos_env: str | None = None
    """For --task atropos: a command that runs an environment for as long as the run lasts."""
    generate_port: Port = 9001
    """For --task atropos: the port on which environments sample from the current weights."""
    skip_services: bool = False
    """Use the vLLM or Atropos API that is already running, in place of starting one."""
