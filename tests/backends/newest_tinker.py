"""Runs the backend against the newest SDK's own signatures and types, with no server.

SkyRL does not speak that SDK, and the tests' process has the older one, so this is a program.
"""

import json
import os
import sys
import threading
from concurrent.futures import Future
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest.mock import create_autospec

import tinker
from tinker import types
from tinker.lib.public_interfaces.rest_client import RestClient

from ratoon.backends.tinker.backend import TinkerBackend
from ratoon.backends.tinker.service import TinkerService
from ratoon.backends.torch.loading import TorchSettings
from ratoon.core.backend import Continuation, Example, Request, Sampling, Update

FILES = ("adapter_config.json", "adapter_model.safetensors")


def later(value):
    future = Future()
    future.set_result(value)
    return future


def scored(data, *_):
    rows = [[-1.0] * datum.model_input.length for datum in data]
    outputs = [{"logprobs": tinker.TensorData(data=row, dtype="float32")} for row in rows]
    return later(
        types.ForwardBackwardOutput(loss_fn_output_type="", loss_fn_outputs=outputs, metrics={})
    )


def fakes(files):
    kinds = tinker.ServiceClient, tinker.TrainingClient, tinker.SamplingClient, RestClient
    service, trainer, sampler, rest = (create_autospec(kind, instance=True) for kind in kinds)
    offered = types.GetServerCapabilitiesResponse(supported_models=[{"model_name": "m"}])
    sequence = types.SampledSequence("stop", "id", _tokens_list=[7], _logprobs_list=[-1.0])
    urls = {name: f"{files}/{name}" for name in FILES}
    results = {
        service.get_server_capabilities: offered,
        service.create_lora_training_client: trainer,
        service.create_training_client_from_state: trainer,
        service.create_training_client_from_state_with_optimizer: trainer,
        service.create_sampling_client: sampler,
        trainer.save_weights_and_get_sampling_client: sampler,
        trainer.optim_step: types.OptimStepResponse(),
        trainer.save_state: types.SaveWeightsResponse(path="tinker://state"),
        trainer.save_weights_for_sampler: types.SaveWeightsForSamplerResponse(path="tinker://s"),
        trainer.save_weights_external: types.SaveWeightsExternalResponse(path="tinker://e"),
        sampler.sample: types.SampleResponse(sequences=[sequence]),
        sampler.compute_logprobs: [None, -1.0, -2.0],
        rest.get_external_weights_urls: types.ExternalWeightsUrlsResponse(urls=urls, expires=0),
    }
    for method, result in results.items():
        method.return_value = later(result)
    service.create_rest_client.return_value = rest
    trainer.forward.side_effect = trainer.forward_backward.side_effect = scored
    return service, list(results)


def main(adapter, folder):
    handler = partial(SimpleHTTPRequestHandler, directory=adapter)
    server = ThreadingHTTPServer(("127.0.0.1", 0), handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    service, methods = fakes(f"http://127.0.0.1:{server.server_port}")
    tinker.ServiceClient = lambda: service
    os.environ["TINKER_API_KEY"] = "tml-local"
    del os.environ["TINKER_BASE_URL"]  # the client is a fake, so this takes the hosted path safely

    base = json.loads(Path(adapter, "adapter_config.json").read_text())["base_model_name_or_path"]
    backend = TinkerBackend(TinkerService(10), TorchSettings(model=base), 100, str)
    assert backend.sample([Request((5,), 0)], Sampling(3))[0].tokens == (7,)
    backend.freeze("reference")
    assert backend.logprobs([Continuation((5, 6), (7,))], version="reference") == [(-2.0,)]
    for advantage in (1.0, -1.0):
        assert backend.train_step([Example((5, 6), (7,), 1.0, advantage)], Update(1e-4)).loss
    backend.reset_optimizer()
    backend.save(Path(folder))
    backend.load(Path(folder))
    backend.freeze("again")
    assert all(method.called for method in methods)
    print(json.dumps(tinker.__version__))


if __name__ == "__main__":
    main(*sys.argv[1:])
