"""Runs the backend on the newest SDK, against a stand-in for the hosted service on loopback.

SkyRL does not speak that SDK, and the tests' process has the older one, so this is a program. Its
folder holds the model ``tiny``, an adapter in ``served``, and an empty ``fetched``.
"""

import json
import os
import threading
import warnings
from collections import Counter, defaultdict
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
import tinker
from tinker.lib.credentials import JsonCredentialStore, ManualKey
from tinker.proto import tinker_public_pb2 as proto

import ratoon
from ratoon.backends.model import ModelSetup
from ratoon.backends.settings import ModelConfig, TuningConfig
from ratoon.backends.tinker import service
from ratoon.core.backend import Continuation, Example, Request, Sampling, Update

TINY, SERVED, FETCHED = str(Path("tiny").resolve()), Path("served"), Path("fetched")
DAY = 24 * 3600
KEY = "tml-stored"
MODELS = [
    {"model_name": TINY, "max_context_length": 100},
    {"model_name": f"{TINY}:peft:4000", "max_context_length": 4000},
    {"model_name": f"{TINY}:peft:9000", "max_context_length": 9000, "trainable": False},
    {"model_name": "retired", "sampleable": False},
]
FOLDERS = {
    "save_weights": "weights",
    "save_weights_for_sampler": "sampler_weights",
    "save_weights_external": "external_weights",
}


class Tinker(SimpleHTTPRequestHandler):
    """Its trainer gives every token a log-probability of -1."""

    sent, results, expiring = defaultdict(list), [], Counter()
    stepped = threading.Event()
    sampler_logprob, is_unpaid = -1.0, False

    def do_GET(self):
        if self.path.startswith("/served/"):
            return super().do_GET()
        if self.is_unpaid:
            return self.send({"detail": "add a payment method"}, 402)
        files = {file.name: f"{os.environ['TINKER_BASE_URL']}/{file}" for file in SERVED.iterdir()}
        urls = {"urls": files, "expires": 0}
        return self.send(urls | {"supported_models": MODELS, "sampler_id": "s", "base_model": TINY})

    def do_POST(self):
        route, body = self.path.split("/")[-1], self.rfile.read(int(self.headers["Content-Length"]))
        if route == "forward_backward":
            body = proto.ForwardBackwardRequest.FromString(body)
            route = "forward" if body.forward_only else route
        else:
            body = json.loads(body)
        self.sent[route].append(body)
        self.sent["keys"].append(self.headers["X-API-Key"])
        if route == "retrieve_future":
            return self.hand_over(*self.results[int(body["request_id"])])
        if route == "optim_step":
            self.stepped.set()
        self.results.append(entry := (route, body))
        place = next(at for at, other in enumerate(self.results) if other is entry)
        model = {"model_id": "m", "model_data": {"model_name": TINY}}
        future = {"request_id": str(place), "sample_sequence_ids": ["one"]}
        return self.send(model | future | {"session_id": "s", "sampling_session_id": "s"})

    def do_PUT(self):
        self.do_POST()

    def hand_over(self, route, body):
        if self.expiring[route]:
            self.expiring[route] -= 1
            return self.send({}, 410)
        if route == "forward_backward":
            assert self.stepped.wait(60), "the step must be sent before the gradient is awaited"
            self.stepped.clear()
        if route.startswith("forward"):
            return self.send(scored(body))
        if route == "asample":
            return self.send(sampled(body, self.sampler_logprob))
        path = f"tinker://m/{FOLDERS.get(route)}/{body.get('path')}"
        return self.send({"model_id": "m", "path": path, "sampling_session_id": "s"})

    def send(self, body, status=200):
        is_json = isinstance(body, dict)
        self.send_response(status)
        self.send_header("Content-Type", f"application/{'json' if is_json else 'x-protobuf'}")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode() if is_json else body.SerializeToString())

    def log_message(self, *_):
        pass


def floats(values):
    return np.array(values, np.float32).tobytes()


def scored(request):
    sizes = [len(datum.model_input[0].encoded_text.tokens) for datum in request.data]
    output = proto.ForwardBackwardOutput()
    logprobs = output.loss_fn_outputs.add(num_datums=len(sizes)).fields["logprobs"]
    logprobs.dtype, logprobs.data = proto.DTYPE_FLOAT32, floats([-1] * (sum(sizes) // 4))
    logprobs.offsets = np.cumsum([0, *sizes]).tobytes()
    return output


def sampled(request, logprob):
    count, response = request["sampling_params"]["max_tokens"], proto.SampleResponse()
    tokens = np.full(count, 7, np.int32).tobytes()
    response.sequences.add(
        stop_reason=proto.STOP_REASON_LENGTH, tokens=tokens, logprobs=floats([logprob] * count)
    )
    if last := request.get("prompt_logprobs_last_n"):
        length = len(request["prompt"]["chunks"][0]["tokens"])
        response.prompt_logprobs = floats([np.nan] * (length - last) + [-2] * last)
    return response


def setup(kind=TuningConfig, **settings):
    return ModelSetup(kind(**{"backend": "tinker", "model": TINY, "max_length": 50} | settings))


def load(**settings):
    model = setup(**settings)
    return model.load(model.config)


def learn(backend, version="current"):
    (answer,) = backend.sample([Request((5,), 0)], Sampling(40), version=version)
    example = Example((5,), answer.tokens, 1.0, 1.0, answer.logprobs)
    return backend.train_step([example], Update(1e-4))


def check_a_stored_login_counts_only_for_the_hosted_service():
    os.environ["TINKER_CREDENTIAL_CMD"] = f"echo {KEY}"
    with pytest.raises(ratoon.ConfigError, match="needs TINKER_API_KEY"):
        setup()
    service.HOSTED_DOMAIN = "127.0.0.1"
    assert service.has_credentials()
    del os.environ["TINKER_CREDENTIAL_CMD"]
    assert not service.has_credentials()
    store = JsonCredentialStore(Path(".tinker", "credentials.json"))
    store.add_key("mine", ManualKey(key=KEY, name="mine"))
    store.set_default("mine")
    setup()
    assert set(Tinker.sent["keys"]) == {KEY}


def check_an_unpaid_bill_is_named():
    Tinker.is_unpaid = True
    with pytest.raises(ratoon.ServiceError, match="add a payment method"):
        setup()
    Tinker.is_unpaid = False


def check_each_models_limits():
    assert setup(max_length=10**6).config.max_length == 4000
    assert setup(ModelConfig, max_length=10**6).config.max_length == 9000
    assert load(max_length=101).context_length == 4000
    config = setup(model=f"{TINY}:peft:4000").config
    assert (config.model, config.remote_timeout) == (TINY, 7200)
    assert setup(remote_timeout=600).config.remote_timeout == 600
    with pytest.raises(ratoon.ModelError, match="cannot train it"):
        setup(model=f"{TINY}:peft:9000")
    with pytest.raises(ratoon.ModelError, match="cannot sample it"):
        setup(model="retired")


def check_a_run_and_what_it_leaves_on_the_server():
    backend, sent = load(model=f"{TINY}:peft:4000"), Tinker.sent
    backend.freeze("reference")
    assert backend.logprobs([Continuation((5, 6), (7,))], version="reference") == [(-2.0,)]
    assert learn(backend).loss == -40
    for advantage in (1.0, -1.0):
        assert backend.train_step([Example((5, 6), (7,), 1.0, advantage)], Update(1e-4)).loss
    backend.reset_optimizer()
    backend.save(FETCHED)
    backend.load(FETCHED)
    backend.export(FETCHED)
    assert sent["create_model"][0]["base_model"] == f"{TINY}:peft:4000"
    assert [body["optimizer"] for body in sent["load_weights"]] == [False, True]
    lifetimes = {
        route: [body.get("ttl_seconds") for body in sent[route] if "path" in body or route == "ttl"]
        for route in (*FOLDERS, "ttl")
    }
    assert lifetimes == {
        "save_weights": [7 * DAY, 7 * DAY, None],
        "save_weights_for_sampler": [7 * DAY],
        "save_weights_external": [DAY, DAY],
        "ttl": [7 * DAY],
    }
    config = json.loads((FETCHED / "adapter_config.json").read_text())
    assert config["base_model_name_or_path"] == TINY


def check_an_expired_result_is_asked_for_again_unless_it_is_a_step():
    backend, probe = load(), [Continuation((5, 6), (7,))]
    Tinker.expiring["forward"] = service.ATTEMPTS + 1
    with pytest.raises(ratoon.ServiceError, match="could not score: its result expired"):
        backend.logprobs(probe)
    assert backend.logprobs(probe) == [(-1.0,)]
    Tinker.expiring["optim_step"], steps = 1, len(Tinker.sent["optim_step"])
    for attempt in (lambda: learn(backend), lambda: backend.save(FETCHED)):
        with pytest.raises(ratoon.ServiceError, match="could not make its step: its result exp"):
            attempt()
    assert len(Tinker.sent["optim_step"]) == steps + 1


def check_a_sampler_may_disagree_only_if_it_lags():
    backend = load()
    backend.freeze("lagging")
    learn(backend, "lagging")
    Tinker.sampler_logprob = -2.0
    learn(backend, "lagging")
    backend.freeze("lagging")
    for version in ("lagging", "current"):
        with pytest.raises(ratoon.RunError, match="Tinker samples another model"):
            learn(backend, version)


if __name__ == "__main__":
    server = ThreadingHTTPServer(("127.0.0.1", 0), Tinker)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    os.environ.pop("TINKER_API_KEY", None)
    os.environ["TINKER_BASE_URL"] = f"http://127.0.0.1:{server.server_port}"
    os.environ["HOME"] = str(Path.cwd())
    warnings.filterwarnings("error", "(?i).*deprecated.*tinker")
    for name, check in list(globals().items()):
        if name.startswith("check_"):
            check()
    print(json.dumps(tinker.__version__))
