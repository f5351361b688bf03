"""Rewards and tasks as a user would write them, which the tests name as ``file.py:name``."""

import asyncio
import os
import signal
import subprocess
import sys
from itertools import count

import ratoon

_calls = count(1)


def letters(messages, reply, row):
    """The share of the reply that is ASCII letters."""
    return sum(c.isascii() and c.isalpha() for c in reply) / max(len(reply), 1)


async def number(messages, reply, row):
    await asyncio.sleep(0)
    return row["number"]


def constant(messages, reply, row):
    return 1.0


def checksum(messages, reply, row):
    """Arbitrary, so that groups are never tied."""
    return sum(reply.encode()) % 101 / 100


def signalling(messages, reply, row):
    """Given SIGNAL_AT=SIGKILL:40, sends its own process that signal on the 40th call."""
    name, _, call = os.environ.get("SIGNAL_AT", "").partition(":")
    if str(next(_calls)) == call:
        signal.raise_signal(signal.Signals[name])
    return checksum(messages, reply, row)


def printing(messages, reply, row):
    print("scoring a reply")
    return 1.0


def printing_in_a_child(messages, reply, row):
    subprocess.run([sys.executable, "-IS", "-c", "print('scoring a reply')"], check=True)
    return 1.0


def raising(messages, reply, row):
    return row["no such field"]


def raising_on_odd_rows(messages, reply, row):
    if row["number"] % 2 and reply != "This is a trial reply.":
        raise ValueError("an odd row")
    return checksum(messages, reply, row)


def short_of_arguments(reply):
    return 1.0


async def two_turns(problem, policy):
    messages = [{"role": "user", "content": "Go"}]
    first = await policy(messages)
    second = await policy([*messages, first.message, {"role": "user", "content": "Again"}])
    return [letters(messages, reply.text, {}) for reply in (first, second)]


class Judged(ratoon.Task):
    """Its episodes have no score until the group is judged."""

    def problems(self, split):
        size = {"train": 8, "validation": 0, "test": 30}[split]
        return [ratoon.Problem(f"{split}-{index}") for index in range(size)]

    async def play(self, problem, policy):
        await policy([{"role": "user", "content": "Go"}])

    async def score_group(self, problem, episodes):
        return [letters([], episode.messages[-1]["content"], {}) for episode in episodes]


async def counting(problem, policy):
    messages = [{"role": "user", "content": f"Count to {problem.seed % 10**6}"}]
    reply = await policy(messages, schema={"enum": list(range(10))})  # or it would never end
    return int(reply.text) / 9
