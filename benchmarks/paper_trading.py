"""A trader that bets only on questions, and learns by paper trading. Run it as a `--task`.

It differs from `--task trading` in what a user could also change on a real market:

- It names a question in full, so it can copy the subject from the news. An id such as m2 would
  take a further lookup, which a small model is slow to learn.
- Each turn stands alone, and leaves out the perps, people and holdings.
- In training, no order is really placed. A group's members so see the same prompt at every turn,
  which is computed once, and each is rewarded with what its order would have earned.
- In training, the news is put in random order, so that a line's place does not name its market.

The test places real orders, in the same worlds as that of `--task trading`.
"""

import random
from dataclasses import replace

from ratoon.core.episodes import Chat, Outcome
from ratoon.core.seeds import derive_seed
from ratoon.market import AGENTS, World
from ratoon.tasks.trading.builder import MarketConfig, pool
from ratoon.tasks.trading.prompt import reply_schema, reply_text, system_message, user_message
from ratoon.tasks.trading.seat import read_decision
from ratoon.tasks.trading.task import DEFAULTS, TradingTask

ME = "agent"
SIZES = {"train": 2000, "test": 400}


def look(world):
    seen = world.observe(ME)
    return replace(seen, perps=(), holdings=(), contacts=(), groups=(), reputation=None)


def prompt(seen, *, training):
    if training:
        news = random.Random(repr(seen.news)).sample(seen.news, len(seen.news))
        seen = replace(seen, news=tuple(news))
    return [system_message(replace(seen, ticks_left=1)), user_message(seen)]


def by_question(seen):
    return replace(seen, predictions=tuple(replace(q, id=q.question) for q in seen.predictions))


def place(world, reply):
    order, ids = read_decision(reply), {q.question: q.id for q in look(world).predictions}
    world.act(ME, replace(order, target=ids.get(order.target)))


def paper_profit(world, reply):
    world = world.fork()
    place(world, reply)
    while not world.finished:
        world.tick()
    return world.profit(ME)


class PaperTrading(TradingTask):
    def __init__(self, difficulty):
        market = MarketConfig(difficulty=difficulty)
        scenarios = {split: pool(market, split, size) for split, size in SIZES.items()}
        super().__init__(scenarios)
        self.training = {found.id for found in scenarios["train"]}
        self.defaults = DEFAULTS | {"credit": "return", "gamma": 0.0, "entropy_bonus": 0.1}

    async def play(self, problem, policy):
        world, rewards = World(self.scenario(problem), problem.seed, [ME]), []
        training = problem.id in self.training
        while not world.finished:
            seen = look(world)
            schema = reply_schema(by_question(seen))
            reply = await policy(prompt(seen, training=training), schema=schema)
            if training:
                rewards.append(paper_profit(world, reply.text) / seen.stake_limit)
            else:
                place(world, reply.text)
            world.tick()
        if training:
            return Outcome(sum(rewards), turn_rewards=tuple(rewards))
        profit, expected = world.profit(ME), world.expected_profit(ME)
        return Outcome(profit / seen.stake_limit, {"expected_profit": expected}, profit=profit)

    def _with_demonstration(self, problem):
        """A random order, which teaches only the format."""
        seed = derive_seed(problem.id, "shown")
        seen = look(World(self.scenario(problem), seed, [ME]))
        luck = random.Random(derive_seed(problem.id, seed, ME, "script"))
        order = reply_text(AGENTS["random"](by_question(seen), luck))
        messages = (*prompt(seen, training=True), {"role": "assistant", "content": order})
        return replace(problem, demonstration=Chat(messages))


easy, medium = PaperTrading("easy"), PaperTrading("medium")
