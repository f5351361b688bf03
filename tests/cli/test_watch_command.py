import json
from dataclasses import replace
from unittest.mock import Mock

import ratoon
from ratoon.backends.torch import hardware
from ratoon.backends.torch.backend import TorchBackend
from ratoon.commands.watch import WatchResult
from tests.continual.watching import capture, frozen_heap  # noqa: F401


def test_once_says_what_it_waits_for_and_then_what_it_decided(cli, tiny, tmp_path):
    config = tmp_path / "watch.toml"
    config.write_text("min-trajectories = 30\nsteps = 1\nquiet_minutes = 1\n")
    store = {"database_url": "sqlite:///.ratoon/store.sqlite"}
    capture(store, 0, 20)
    waiting = cli("watch", config, "--once", *tiny)
    assert waiting.code == 0
    assert waiting.out == "default: 20 new trajectories are ready, of 30 needed.\n"

    finished = cli("watch", config, "--once", "--min-trajectories", 20, "--json", *tiny)
    (done,) = json.loads(finished.out)["rounds"]
    assert (finished.code, done["round"], done["state"], done["version"]) == (0, 1, "canary", 1)
    assert done["output"].startswith(str(tmp_path / "runs" / "default-round-1-"))


def test_a_failed_round_and_wrong_settings_have_their_exit_codes(cli, tiny, monkeypatch):
    capture({"database_url": "sqlite:///.ratoon/store.sqlite"}, 0, 20)
    monkeypatch.setattr(TorchBackend, "train_step", lambda *_: 1 / 0)
    failed = cli("watch", "--once", "--min-trajectories", 20, *tiny)
    assert failed.code == 1
    assert "default: round 1 failed. ZeroDivisionError" in failed.out
    assert cli("watch", "--canary", 2).code == 2


def test_stop_texts_are_taken_as_they_are(cli, monkeypatch):
    watch = Mock(return_value=WatchResult((), {}, ()))
    monkeypatch.setattr(ratoon, "watch", watch)
    assert cli("watch", "--stop", "[1]", "--stop", "-x").code == 0
    assert watch.call_args.kwargs["stop"] == ["[1]", "-x"]


def test_a_model_that_only_the_hardware_chose_is_named(cli, tiny_model, monkeypatch):
    machine = replace(hardware.detect("cpu"), model=tiny_model)
    monkeypatch.setattr(hardware, "detect", lambda _: machine)
    assert "If another model is served" in " ".join(cli("watch", "--once").err.split())
    assert "Warning" not in cli("watch", "--once", "--model", tiny_model).err
