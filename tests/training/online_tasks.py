"""Tasks that the tests of online training name as ``file.py:name``."""

import os
import random
from itertools import count

import ratoon

_episodes = count(1)


def user(text):
    return {"role": "user", "content": text}


class Delayed(ratoon.Task):
    """The second turn decides, the fourth pays, and in training the others earn noise."""

    def problems(self, split):
        size = {"train": 100, "validation": 0, "test": 60}[split]
        return [ratoon.Problem(f"{split}-{n}", {"noisy": split == "train"}) for n in range(size)]

    async def play(self, problem, policy):
        said = [(await policy([user(question)])).text for question in "ABCD"]
        noise = zip(said, (100, 0, 0.1, 0.1), strict=True)
        rewards = [random.Random(f"{problem.seed}{text}").gauss(0, size) for text, size in noise]
        rewards = [reward * problem.row["noisy"] for reward in rewards]
        rewards[-1] += said[1].isascii() and said[1].isalpha()
        return rewards


class Levels(ratoon.Task):
    """Only one level has anything to teach. Given FAIL_AT=7, its server fails in episode 7."""

    defaults = {"curriculum": True}  # noqa: RUF012

    def problems(self, split):
        size = {"train": 60, "validation": 2, "test": 3}[split]
        levels = ("open", "solved")
        return [ratoon.Problem(f"{split}-{n}", level=levels[n % 2]) for n in range(size)]

    async def play(self, problem, policy):
        reply = await policy([user("Go")])
        if str(next(_episodes)) == os.environ.get("FAIL_AT"):
            raise ratoon.ServiceError("The server hangs.")
        return 1.0 if problem.level == "solved" else sum(reply.text.encode()) % 101 / 100


async def say_y(problem, policy):
    return float((await policy([user("Q")])).text == "y")
