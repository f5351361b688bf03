"""Worlds for the simulator's tests."""

import json

from ratoon.core.actions import Decision
from ratoon.market import World, read_snapshot, scenario


def world(level="easy", seed=0, agents=("a",), **options):
    return World(scenario(f"{level}-train-{seed % 100:04}", **options), seed, agents)


def act(world, *decision, agent="a", **fields):
    """Carry out an action that must succeed, and return its details."""
    receipt = world.act(agent, Decision(*decision, **fields))
    assert receipt.refusal is None
    return receipt.details


def finish(world):
    while not world.finished:
        world.tick()
    return world


def all_about(world):
    return [world.house] + [
        (world.observe(a), world.state(a), world.expected_profit(a)) for a in world.agents
    ]


def state(yes=0.5, price=100, funding=0, **fields):
    return {
        "predictionMarkets": [{"id": "q", "question": "Will it rain?", "yesPrice": yes, **fields}],
        "perpetualMarkets": [{"ticker": "X", "price": price, "fundingRate": funding}],
    }


def snapshot(first, *later, outcome=True):
    return {
        "initialState": first,
        "ticks": [{"state": each} for each in later],
        "groundTruth": {"marketOutcomes": {"q": outcome}},
    }


def replay(folder, record, agents=("a",)):
    path = folder / "game.json"
    path.write_text(json.dumps(record))
    return World(read_snapshot(path), 0, agents)
