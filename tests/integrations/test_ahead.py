"""Which weights play which batch, with a player that only takes notes."""

import json

import pytest

from ratoon.core.episodes import Episode, Group, Outcome, Problem
from ratoon.integrations.ray.workers import AheadSource
from ratoon.rollout.sources import ProblemSampler
from ratoon.training.loop import RunState

PROBLEMS = [Problem(str(index)) for index in range(7)]


class Notes:
    def __init__(self):
        self.kept, self.started = set(), []

    def keep(self, updates):
        self.kept.add(updates)

    def start(self, problems, seed, updates):
        self.started.append(([problem.id for problem in problems], seed, updates))
        episodes = tuple(Episode((), (), Outcome(reward)) for reward in range(2))
        return lambda: [Group(problem, episodes) for problem in problems]


def source(bound, steps, clock=None):
    return AheadSource(
        player=Notes(),
        order=ProblemSampler(PROBLEMS, 0, curriculum=False),
        clock=clock or RunState("run"),
        batch_size=3,
        steps=steps,
        max_staleness=bound,
    )


def step(ahead, *refills, updated=True):
    groups = [group for count in (3, *refills) for group in ahead.next_groups(count)]
    ahead.clock.stage_step += 1
    ahead.clock.updates += updated
    return groups


@pytest.mark.parametrize("bound", [0, 1, 3])
def test_no_group_is_staler_than_the_bound_whatever_a_step_draws_or_skips(bound):
    ahead = source(bound, 40)
    refills = [(), (), (), (), (), (1,), (3,), (2, 3)]
    steps = [step(ahead, *refills[n % 8], updated=n % 11 != 10) for n in range(40)]

    assert max(group.staleness for groups in steps for group in groups) == bound
    assert {updates for _, _, updates in ahead.player.started} <= ahead.player.kept


def test_later_batches_are_under_way_before_one_is_learned_from():
    ahead = source(2, 10)
    step(ahead)
    assert [updates for _, _, updates in ahead.player.started] == [0, 0, 0]


def test_nothing_is_played_past_the_end_yet_a_longer_resume_is_the_longer_run():
    long, short = source(2, 9), source(2, 4)
    for ahead in (long, short):
        for _ in range(ahead.steps):
            step(ahead)
    resumed = source(2, 9, short.clock)
    resumed.restore(json.loads(json.dumps(short.state())))
    for _ in range(5):
        step(resumed)

    assert len(short.player.started) == 4
    assert short.player.started + resumed.player.started == long.player.started
