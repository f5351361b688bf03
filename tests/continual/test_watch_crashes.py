"""A watcher among kills, outages, errors and other watchers."""

import gc
import json
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import ratoon
from ratoon.backends.torch.backend import TorchBackend
from ratoon.continual import watched
from ratoon.continual.rounds import MAX_RESTARTS
from ratoon.store.database import StoreError
from ratoon.store.registry import Registry
from ratoon.store.store import Store
from ratoon.training.run import Run
from tests.continual.watching import (
    capture,
    frozen_heap,  # noqa: F401
    one_round,
    one_round_and_no_canary,
    settings_for,
    used_by,
    why_waiting,
)
from tests.runs import code, metrics, weights
from tests.serving import eventually


class Killed(BaseException):
    """Nothing catches it, so the round is left as a kill leaves it."""


@pytest.fixture
def settings(tiny_model, tmp_path):
    return settings_for(tiny_model, tmp_path) | {"steps": 2}


def raising(error):
    def fail(*_):
        raise error

    return fail


def die_in_a_round(settings, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(Killed):  # noqa: PT012
        patch.setattr(Run, "execute", raising(Killed()))
        ratoon.watch(once=True, **settings)


def test_sigkill_at_each_stage_ends_as_an_unbroken_round_does(settings, tiny_model, tmp_path):
    settings |= {"steps": 6, "save_every": 2}
    capture(settings, 0, 80, paired=True)
    (tmp_path / "calm").mkdir()
    shutil.copy(tmp_path / "store.sqlite", tmp_path / "calm")
    calm = one_round(settings_for(tiny_model, tmp_path / "calm"))

    stages = ["claimed", "Training (grpo) 3", "Testing after", "Scoring B", "decided"]
    program = [sys.executable, "-m", "tests.continual.watching", json.dumps(settings), *stages]
    subprocess.run(program, check=True, cwd=Path(__file__).parents[2], timeout=300)
    done = one_round(settings, progress=raising(AssertionError("all was done")))

    assert (done.number, done.state) == (1, "canary")
    assert done.details["difference"] == pytest.approx(calm.details["difference"], abs=1e-4)
    run = Path(done.details["output"])
    assert [line["step"] for line in metrics(run)] == [1, 2, 3, 4, 5, 6]
    assert weights(run).keys() == weights(Path(calm.details["output"])).keys()
    with Store(settings["database_url"]) as store:
        assert [change.action for change in store.registry.history("default")] == ["canary"]
        store.registry.rollback("default")
    assert why_waiting(settings).startswith("0 new")


def test_a_signal_leaves_the_round_open_and_it_keeps_its_settings_and_data(settings):
    def interrupt(activity, done, total, detail=""):
        if (activity, done) == ("Training (grpo)", 1):
            signal.raise_signal(signal.SIGTERM)

    ids = capture(settings, 0, 20)
    with pytest.raises(ratoon.RunInterruptedError, match="The same command goes on"):
        ratoon.watch(progress=interrupt, poll_seconds=0.01, **settings | {"steps": 3})

    capture(settings, 1, 20)
    done = one_round(settings, steps=9, lr=1)
    assert (done.number, used_by(done)) == (1, set(ids))
    assert len(metrics(Path(done.details["output"]))) == 3


def test_two_watchers_make_one_round(settings, database_url):
    settings |= {"database_url": database_url}
    capture(settings, 0, 20)
    reasons = []

    def rival(activity, done, total, detail=""):
        if (activity, done) == ("Training (grpo)", 1):
            reasons.append(why_waiting(settings, output=settings["output"] + "-other"))

    one_round(settings, progress=rival)
    assert reasons[0].startswith("Another watcher is at work")


def test_of_two_that_chose_the_same_data_only_one_claims_it(settings):
    capture(settings, 0, 20)
    rounds = []

    def rival(activity, done, total, detail=""):
        if activity == "Tokenizing" and not rounds:
            rounds.append(one_round(settings))

    assert "has claimed" in why_waiting(settings, progress=rival)
    assert len(list(Path(settings["output"]).glob("default-*"))) == 1


def test_another_machines_round_is_taken_over_once_that_falls_silent(settings, monkeypatch):
    ids = capture(settings, 0, 20)
    die_in_a_round(settings, monkeypatch)
    monkeypatch.setattr("socket.gethostname", lambda: "elsewhere")
    assert "is at work on round 1" in why_waiting(settings)

    def wait_for_a_heartbeat(activity, done, total, detail=""):
        if (activity, done) == ("Training (grpo)", 1):
            now = time.time()
            with Store(settings["database_url"]) as store:
                eventually(lambda: store.ledger.rounds()[0].details["heartbeat"] > now)

    monkeypatch.setattr(watched, "LEASE_SECONDS", 0)
    monkeypatch.setattr(watched, "HEARTBEAT_SECONDS", 0.02)
    done = one_round(settings, progress=wait_for_a_heartbeat)
    assert (done.state, done.details["host"], used_by(done)) == ("canary", "elsewhere", set(ids))


def test_a_round_that_keeps_killing_its_watcher_is_given_up(settings, monkeypatch):
    capture(settings, 0, 20)
    for _ in range(1 + MAX_RESTARTS):
        die_in_a_round(settings, monkeypatch)
    done = one_round(settings)
    assert done.state == "failed"
    assert "came no further" in done.details["reasons"][0]


def test_an_error_fails_the_round_and_only_a_retry_frees_its_data(settings, monkeypatch):
    ids = capture(settings, 0, 20)
    with monkeypatch.context() as patch:
        patch.setattr(TorchBackend, "train_step", raising(RuntimeError("out of memory")))
        result = ratoon.watch(once=True, **settings)
    assert result.failed
    assert "out of memory" in result.summary()["rounds"][0]["reasons"][0]

    assert why_waiting(settings).startswith("0 new")
    assert used_by(one_round_and_no_canary(settings, retry_failed=True)) == set(ids)
    assert why_waiting(settings, retry_failed=True).startswith("0 new")


def test_it_outlives_outages_and_keeps_no_model_between_rounds(settings, monkeypatch, caplog):
    def finished():
        with Store(settings["database_url"]) as store:
            return [done.state for done in store.ledger.rounds() if done.finished]

    def backends():
        return {id(thing) for thing in gc.get_objects() if type(thing) is TorchBackend}

    def away_once(method):
        errors = [StoreError(f"away in {method.__name__}")]

        def call(*arguments, **named):
            return raising(errors.pop())() if errors else method(*arguments, **named)

        return call

    capture(settings, 0, 20)
    capture(settings, 1, 20)
    monkeypatch.setattr(Store, "entries", away_once(Store.entries))
    monkeypatch.setattr(Registry, "decline", away_once(Registry.decline))
    gc.collect()
    before, until = backends(), threading.Event()
    with ThreadPoolExecutor(1) as thread:
        limits = {"poll_seconds": 0.01, "max_trajectories": 20, "reward": code("constant")}
        watcher = thread.submit(ratoon.watch, until=until, **settings | limits)
        try:
            eventually(lambda: watcher.done() or len(finished()) == 2)
        finally:
            until.set()

    assert [done.state for done in watcher.result().rounds] == ["declined", "declined"]
    assert "away in entries" in caplog.text
    assert "away in decline" in caplog.text
    assert backends() <= before
