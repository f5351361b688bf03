"""What Tinker is sent, and how its failures end. Whole runs are in tests/training."""

import json
import subprocess
import sys
import time
from concurrent.futures import Future
from pathlib import Path

import pytest
import tinker

import ratoon
from ratoon.backends.tinker import backend
from ratoon.backends.tinker import service as connection
from ratoon.backends.tinker.service import TinkerService
from ratoon.core.backend import Example, Update
from tests.serving import eventually


def test_the_folded_advantages_are_the_gradient_of_the_whole_loss():
    update, present = Update(1e-3, kl_weight=0.5), (-1.0, -2.0)
    for sampled, reference in ((present, (-1.5, -1.0)), (None, None)):
        example = Example((5, 6, 7), (8, 9), 0.25, -1.3, sampled, reference)
        sent = backend.ratio_datum(example, present, update)
        arrays = {name: list(array.data) for name, array in sent.loss_fn_inputs.items()}
        assert sent.model_input.to_ints() == [5, 6, 7, 8]
        assert (arrays["target_tokens"], arrays["logprobs"]) == ([6, 7, 8, 9], [0, 0, -1, -2])
        loss = backend.loss_of(example, present, update)
        nudged = (backend.loss_of(example, p, update) for p in ((-0.9999, -2), (-1, -1.9999)))
        slopes = [(loss - other) / 1e-4 for other in nudged]
        assert arrays["advantages"] == pytest.approx([0, 0, *slopes], rel=1e-3)


def test_the_newest_sdk_works_against_a_stand_in(make_backend, tiny_model, tmp_path):
    make_backend().export(tmp_path / "served")
    (fetched := tmp_path / "fetched").mkdir()
    (tmp_path / "tiny").symlink_to(tiny_model)
    done = subprocess.run(
        [sys.executable, Path(__file__).with_name("newest_tinker.py")],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert int(json.loads(done.stdout).split(".")[1]) >= 43
    assert len(json.loads((fetched / "adapter_config.json").read_text())["target_modules"]) == 7


class Offline:
    def create_rest_client(self):
        return self

    def get_server_capabilities(self):
        return tinker.types.GetServerCapabilitiesResponse(supported_models=[{"model_name": "a/b"}])


@pytest.fixture
def service(monkeypatch):
    monkeypatch.setenv("TINKER_API_KEY", "tml-secret")
    monkeypatch.setattr(tinker, "ServiceClient", Offline)
    service = TinkerService(30)
    service.timeout = 0.5
    return service


def test_another_sites_secret_does_not_go_to_the_hosted_service(service, monkeypatch):
    monkeypatch.setenv("CLOUDFLARE_ACCESS_CLIENT_SECRET", "private")
    TinkerService(30)
    monkeypatch.setattr(connection, "is_hosted", lambda: True)
    with pytest.raises(ratoon.ConfigError, match="would send CLOUDFLARE_ACCESS_CLIENT_SECRET"):
        TinkerService(30)


@pytest.mark.parametrize(
    ("url", "hosted"),
    [
        ("", True),
        ("https://tinker.thinkingmachines.dev/services/tinker-prod/", True),
        ("https://thinkingmachines.dev.example/", False),
        ("http://127.0.0.1:8000", False),
    ],
)
def test_the_hosted_service_is_known_by_its_address(url, hosted, monkeypatch):
    monkeypatch.setenv("TINKER_BASE_URL", url)
    assert connection.is_hosted() is hosted


def test_a_long_wait_is_reported(service, monkeypatch, caplog):
    monkeypatch.setattr(connection, "REPORT_SECONDS", 0.01)
    service.timeout = 60

    def queued():
        eventually(lambda: "has yet to sample" in caplog.text)
        return "drawn"

    assert service.call("sample", queued) == "drawn"


@pytest.mark.parametrize("hang", [Future, lambda: time.sleep(3)])
def test_a_call_that_hangs_ends_and_nothing_more_is_sent(service, hang):
    sent = []
    for request in (hang, lambda: sent.append("gradient")):
        with pytest.raises(ratoon.ServiceError, match=r"could not train: no answer .* 0.5 s"):
            service.call("train", request)
    assert not sent


def test_an_error_does_not_repeat_the_key(service):
    with pytest.raises(ratoon.ServiceError, match=r"literal .* '\*\*\*'"):
        service.call("sample", lambda: int("tml-secret"))


def test_an_unknown_model_gets_the_nearest_names(service):
    with pytest.raises(ratoon.ModelError, match=r"does not offer a/c\. Its nearest: a/b"):
        service.find_model("a/c", 100, training=True)
