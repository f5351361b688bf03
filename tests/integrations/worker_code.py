"""Rewards that report on the processes which call them, to files in the folder WITNESS."""

import os
import signal
import threading
from pathlib import Path

import psutil

import ratoon

_UNPICKLABLE = threading.Lock()


def listening(messages, reply, row):
    """Never tied. Notes the addresses that anything in its network listens on, once.

    It then kills the learner, which shows that the process group was among those.
    """
    with _UNPICKLABLE:
        if _in_a_worker() and _first(file := Path(os.environ["WITNESS"]) / "addresses"):
            links = [link for link in psutil.net_connections() if link.status == "LISTEN"]
            file.write_text(" ".join(link.laddr.ip for link in links))
            (learner,) = filter(_is_in_a_group, psutil.Process().parent().children())
            learner.kill()
    return sum(reply.encode()) % 101 / 100


def fatal(messages, reply, row):
    """The share of letters. Notes each call, and kills the first worker to make DIE_AT calls."""
    folder = Path(os.environ["WITNESS"])
    if _in_a_worker():
        with (folder / f"calls-{os.getpid()}").open("a") as calls:
            calls.write(".")
            due = calls.tell() == int(os.environ["DIE_AT"])
        if due and _first(folder / "killed"):
            signal.raise_signal(signal.SIGKILL)
    return sum(c.isascii() and c.isalpha() for c in reply) / max(len(reply), 1)


def _in_a_worker():
    return psutil.Process().cmdline()[0].startswith("ray::")


def _is_in_a_group(process):
    return any(
        "gloo" in name.read_text() for name in Path(f"/proc/{process.pid}").glob("task/*/comm")
    )


def _first(marker):
    try:
        marker.touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


class Locked(ratoon.Task):
    def __init__(self):
        self.lock = threading.Lock()

    def problems(self, split):
        return [ratoon.Problem(split)]

    async def play(self, problem, policy):
        return 0.0
