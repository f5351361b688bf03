"""Writes a small sample of all that Ratoon stores: python -m tests.promises.stored NUMBER

Make one whenever a format's version rises, and never make an existing one again.
"""

import json
import shutil
import sys
import tarfile
from contextlib import chdir, contextmanager
from pathlib import Path
from unittest.mock import patch

from filelock import FileLock

import ratoon
from ratoon.store.calls import CallFilter
from tests import judges
from tests.continual.watching import capture
from tests.formats.samples import episode
from tests.models import make_model
from tests.runs import write_jsonl

HOME = Path("/tmp/ratoon-stored")
"""Stored settings name absolute paths, so a sample is opened where it was made."""

REWARD = "def length(messages, reply, row):\n    return float(len(reply.encode()))\n"
TINY = {"model": str(HOME / "model"), "precision": "float32", "backend": "cpu"}
SMALL_RUN = TINY | {"lora_rank": 1, "validate_every": 0, "keep_checkpoints": 1, "lr": 0.01}
CHATS = {"task": "chat", "data": "chats.jsonl", "reward": "rewards.py:length", "max_tokens": 4}


@contextmanager
def empty_home():
    with FileLock(HOME.with_suffix(".lock")):
        shutil.rmtree(HOME, ignore_errors=True)
        HOME.mkdir()
        with chdir(HOME):
            yield HOME
        shutil.rmtree(HOME)


def write_all():
    make_model(HOME / "model", "llama")
    Path("rewards.py").write_text(REWARD)
    write_jsonl(Path("chats.jsonl"), [{"prompt": f"Q{n}", "response": "yes"} for n in range(30)])
    write_jsonl(Path("logs.jsonl"), [episode(f"t{n}", finalPnL=n) for n in range(3)])

    run = ratoon.train(**SMALL_RUN, **CHATS, steps=2, curriculum=True, output="runs/first")
    ratoon.sweep(**SMALL_RUN, archetype="trader", steps=1, eval_size=6, output="runs/sweep")
    ratoon.import_logs("logs.jsonl")
    ratoon.suites("nightly", save=True, **CHATS, split="test")
    ratoon.evaluate(**TINY, suite="nightly")
    ratoon.evaluate(**TINY, **CHATS, samples=2, split="test", dump="dump", dump_share=1)
    ratoon.compare(TINY["model"], run.adapter, suite="nightly", precision="float32")
    ratoon.promote(run.adapter, force=True)

    capture({"database_url": None}, hour=0, count=24, paired=True)
    with patch("socket.gethostname", return_value="somewhere"):
        ratoon.watch(**SMALL_RUN, once=True, min_trajectories=20, steps=1, max_tokens=2)
    with ratoon.store.Store() as store:
        store.corrections.add("call-0-1", "corrected", "y")
    with judges.endpoint() as (url, _):
        ratoon.score(judge_model="judge", judge_url=url)
    Path("expected.json").write_text(json.dumps(readings(), indent=1, default=str))


def readings():
    """What a user would see of the store."""
    with ratoon.store.Store() as store:
        return {
            "trajectories": {logged.id: logged.text for logged in store.read()},
            "rounds": [[done.number, done.state] for done in store.ledger.rounds()],
            "corrections": [one.row() for one in store.corrections.current()],
            "found": store.calls.find(CallFilter(words="Q0.7"), 9),
            "comparisons": len(store.evidence.comparisons()),
            "models": ratoon.models().summary(),
            "suites": ratoon.suites("nightly").summary(),
        }


def _anonymous(member):
    member.uname = member.gname = ""
    return None if "__pycache__" in member.name else member


if __name__ == "__main__":
    archive = Path(__file__).resolve().with_name(f"stored-{int(sys.argv[1])}.tar.xz")
    with empty_home():
        write_all()
        with tarfile.open(archive, "x:xz") as file:
            file.add(".", filter=_anonymous)
