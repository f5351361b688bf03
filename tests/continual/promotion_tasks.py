"""Tasks on which a model that was taught to say "yes" does well, but for one fault each."""

import math

import ratoon


async def _says_yes(policy):
    return (await policy([{"role": "user", "content": "Q1"}])).text.startswith("y")


async def confident(problem, policy):
    reply = await policy([{"role": "user", "content": "Q1"}], labels=["yes", "no"])
    return math.log(reply.probability if reply.text == "yes" else 1 - reply.probability)


async def unformatted(problem, policy):
    yes = await _says_yes(policy)
    return ratoon.Outcome(float(yes), valid=not yes)


async def failing_at_times(problem, policy):
    return None if await _says_yes(policy) and problem.id.endswith("1") else 1.0


async def failing(problem, policy):
    return None if await _says_yes(policy) else 1.0


async def indifferent(problem, policy):
    await _says_yes(policy)
    return 1.0


async def contrary(problem, policy):
    return float(not await _says_yes(policy))
