"""A trader for medium scenarios that reads the news and bets on a question. Run it as a `--task`.

It differs from `--task trading` in what a user could also change on a real market:

- Its prompt is the turn's news alone. The open questions are its choices, each written in full with
  Yes or No. A model prefers words that it has just read, so it tries those that have news first.
- It always stakes the limit, and never trades a perp.
- A training episode is one bet, made before the last turn. Its reward is the profit at the next
  turn's price, which has the same mean as the payout and a sixth of its variance.

The test plays whole episodes for the payouts, in the same worlds as that of `--task trading`.
"""

import json
import random
from dataclasses import replace

from ratoon import Outcome
from ratoon.core.actions import Decision
from ratoon.market import World
from ratoon.market.agents import last_news
from ratoon.tasks.trading.builder import MarketConfig, pool
from ratoon.tasks.trading.task import DEFAULTS, TradingTask

ME = "agent"
SIZES = {"train": 10_000, "test": 1000}
SYSTEM = {"role": "system", "content": "Read the news. Name a question, and bet on its answer."}


async def bet(world, policy):
    seen = world.observe(ME)
    news = "\n".join(f"{line.source}: {line.text}" for line in seen.news)
    orders = {
        f"{market.question} {side.title()}": Decision("buy", market.id, seen.stake_limit, side)
        for market in seen.predictions
        for side in ("yes", "no")
    }
    reply = await policy([SYSTEM, {"role": "user", "content": news}], schema={"enum": [*orders]})
    world.act(ME, orders[json.loads(reply.text)])
    world.tick()


class NewsTrader(TradingTask):
    def __init__(self, market):
        scenarios = {split: pool(market, split, size) for split, size in SIZES.items()}
        super().__init__(scenarios)
        self.training = {found.id for found in scenarios["train"]}
        self.defaults = DEFAULTS | {
            "method": "grpo",  # the choices hold it to the format, so it needs no warm start
            "grpo_steps": 360,
            "grpo_lr": 1e-3,
            "warmup_steps": 3,
            "entropy_bonus": 0.08,
        }

    async def play(self, problem, policy):
        world = World(self.scenario(problem), problem.seed, [ME])
        if problem.id in self.training:
            for _ in range(problem.seed % (world.scenario.ticks - 1)):
                world.tick()
            await bet(world, policy)
        else:
            while not world.finished:
                await bet(world, policy)
        return Outcome(world.profit(ME) / world.scenario.max_stake, profit=world.profit(ME))

    def baselines(self, problem):
        """Also `last-news` blind to perps, as this trader is, which makes it a harder rival."""
        world = World(self.scenario(problem), problem.seed, [ME])
        while not world.finished:
            world.act(ME, last_news(replace(world.observe(ME), perps=()), random.Random()))
            world.tick()
        return super().baselines(problem) | {"last-news on questions": world.profit(ME)}

    def _with_demonstration(self, problem):
        return problem


medium = NewsTrader(MarketConfig(difficulty="medium"))
shuffled = NewsTrader(MarketConfig(difficulty="medium", shuffle_news=True))
