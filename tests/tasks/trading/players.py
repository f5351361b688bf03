"""Policies that a test dictates, and playing a trading task with them."""

import asyncio
import json
from dataclasses import replace

from ratoon.core.episodes import Episode
from ratoon.core.task import Reply
from ratoon.market import scenario, scenario_ids
from ratoon.tasks.trading.task import TradingTask

WAIT = '{"action":"wait"}'


def buy(side="yes", amount=100, market="m1"):
    return json.dumps({"action": "buy", "market": market, "side": side, "amount": amount})


class Saying:
    """Gives its replies in turn, then waits. Remembers what it was asked."""

    def __init__(self, *replies):
        self.asked, self.schemas = [], []
        self._replies = iter(replies)

    async def __call__(self, messages, tools=(), *, schema=None):
        self.asked.append(list(messages))
        self.schemas.append(schema)
        return Reply(next(self._replies, WAIT))


def trading(difficulty="easy", count=3, shuffled_news=False, **options):
    ids = scenario_ids(difficulty, "train")[:count]
    scenarios = [scenario(id, shuffled_news=shuffled_news) for id in ids]
    return TradingTask({"train": scenarios}, **options)


def play(task, *policies, seed=0):
    """The outcomes of one group."""
    problem = replace(task.problems("train")[0], seed=seed)

    async def group():
        episodes = [Episode((), (), await task.play(problem, policy)) for policy in policies]
        return await task.score_group(problem, episodes)

    return asyncio.run(group())
