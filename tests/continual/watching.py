"""New data for a watcher to find. As a program, a watcher that is killed at each stage."""

import gc
import json
import os
import signal
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

import ratoon
from ratoon.commands.watch import watch
from ratoon.store.captures import Capture
from ratoon.store.ledger import Ledger
from ratoon.store.runs import RunFolder
from ratoon.store.store import Store
from ratoon.training.run import Run

LONG_AGO = datetime(2020, 1, 1, tzinfo=UTC)


@pytest.fixture(autouse=True)
def frozen_heap():
    """A round collects garbage twice, which is slow with all that torch imports to scan."""
    gc.freeze()
    yield
    gc.unfreeze()


def settings_for(model, folder):
    """With these, a tiny model learns from one window of `capture`."""
    return {
        "model": model,
        "database_url": f"sqlite:///{folder / 'store.sqlite'}",
        "output": str(folder / "runs"),
        "precision": "float32",
        "max_tokens": 2,
        "min_trajectories": 20,
        "steps": 6,
        "lr": 0.01,
    }


def capture(
    settings, hour, count=240, *, good="y", rewarded=True, start=LONG_AGO, paired=False, **labels
):
    """Answer each of some new prompts once, in turn y and n, and return the calls' ids.

    With ``paired``, each two are a group.
    """
    ids = []
    with Store(settings["database_url"]) as store:
        for number in range(count):
            call = {
                "id": f"{labels.get('name', 'call')}-{hour}-{number}",
                "time": start + timedelta(hours=hour, milliseconds=number),
                "messages": [{"role": "user", "content": f"Q{hour}.{number}"}],
                "reply": "yn"[number % 2],
                "scenario": f"s{number // 2}" if paired else None,
            }
            ids.append(store.captures.add(Capture(**call | labels)))
            if rewarded:
                store.captures.reward(float(call["reply"] == good), call=call["id"])
    return ids


def one_round(settings, **more):
    (done,) = ratoon.watch(once=True, **settings | more).rounds
    return done


def one_round_and_no_canary(settings, **more):
    """A canary would hold up the next round."""
    done = one_round(settings, **more)
    if done.state == "canary":
        ratoon.rollback(name=done.name, database_url=settings["database_url"])
    return done


def why_waiting(settings, **more):
    result = ratoon.watch(once=True, **settings | more)
    assert not result.rounds
    (reason,) = result.waiting.values()
    return reason


def used_by(done):
    """The ids of the trajectories that a round's run read."""
    return set(RunFolder(Path(done.details["output"])).manifest()["trajectories"])


def _die(*_, **__):
    os.kill(os.getpid(), signal.SIGKILL)


def _killed_at(stage, settings):
    def progress(activity, done, total, detail=""):
        if f"{activity} {done}".startswith(stage):
            _die()

    advance = Ledger.advance
    if stage == "claimed":
        Run.execute = _die
    if stage == "decided":
        Ledger.advance = lambda *a, **k: _die() if k.get("finish") else advance(*a, **k)
    watch(once=True, progress=progress, **settings)


if __name__ == "__main__":  # forks, as it takes seconds to import torch
    for stage in sys.argv[2:]:
        if not (child := os.fork()):
            _killed_at(stage, json.loads(sys.argv[1]))
            os._exit(0)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL, stage
