"""A curriculum draws what can still be learned."""

import json
from collections import Counter

import pytest

from ratoon.core.episodes import Episode, Group, Outcome, Problem
from ratoon.core.errors import RunError, TaskError
from ratoon.rollout import sources
from ratoon.rollout.sources import Curriculum, EpochSampler

LEVELS = ("solved", "open", "hopeless")
POOL = [Problem(f"{level}-{n}", level=level) for level in LEVELS for n in range(1000)]


def attaining(**shares):
    """Outcomes that differ in reward, so that only ``attained`` can tell problems apart."""
    return lambda problem: [Outcome(r, attained=shares[problem.id.split("-")[0]]) for r in (0, 1)]


def rewarding(**rewards):
    return lambda problem: list(map(Outcome, rewards[problem.level]))


ATTAINED = attaining(solved=1, open=0.4, hopeless=0)


def make(pool=POOL, seed=0):
    return Curriculum(pool, EpochSampler(pool, seed), seed)


def draw(course, outcomes, steps, pool=POOL):
    drawn = []
    for _ in range(steps):
        indices = course.sample(8)
        problems = [pool[index] for index in indices]
        played = [[Episode((), (), outcome) for outcome in outcomes(p)] for p in problems]
        course.update(indices, [Group(p, tuple(e)) for p, e in zip(problems, played, strict=True)])
        drawn += problems
    return drawn


def shares(drawn):
    counts = Counter(problem.id.split("-")[0] for problem in drawn)
    return {name: count / len(drawn) for name, count in counts.items()}


@pytest.mark.parametrize(
    "outcomes",
    [ATTAINED, rewarding(solved=(900, 900), open=(0, 0.01), hopeless=(-5, -5, None))],
    ids=["attained", "spread"],
)
def test_unseen_problems_are_judged_by_their_level_and_none_comes_twice(outcomes):
    drawn = draw(make(), outcomes, steps=100)

    assert len({problem.id for problem in drawn}) == 800
    assert shares(drawn) == pytest.approx(
        {"open": 0.83, "solved": 0.08, "hopeless": 0.08}, abs=0.04
    )


def test_it_moves_on_once_a_hopeless_level_comes_within_reach():
    course, grown = make(), attaining(solved=1, open=1, hopeless=0.5)
    draw(course, ATTAINED, steps=30)
    draw(course, grown, steps=20)

    assert shares(draw(course, grown, steps=20))["hopeless"] > 0.7


def test_without_levels_each_problem_is_judged_by_itself_and_none_is_starved():
    pool = [Problem(f"{name}-{n}") for name in LEVELS for n in range(10)]
    course = make(pool)
    draw(course, ATTAINED, 20, pool)

    drawn = draw(course, ATTAINED, 100, pool)

    assert shares(drawn)["open"] > 0.75
    assert len({problem.id for problem in drawn}) == len(pool)


@pytest.mark.parametrize(
    "outcomes",
    [attaining(solved=0, open=0, hopeless=0), rewarding(solved=[None], open=(0, 1), hopeless=[3])],
    ids=["nothing to learn anywhere", "no score is not a tie"],
)
def test_without_evidence_of_a_difference_all_levels_are_drawn_alike(outcomes):
    drawn = draw(make(), outcomes, steps=100)

    assert shares(drawn) == pytest.approx(dict.fromkeys(LEVELS, 1 / 3), abs=0.05)


def test_its_state_is_bounded_and_restores_the_very_same_draws(monkeypatch):
    monkeypatch.setattr(sources, "MAX_RECORDS", 20)
    pool = POOL[::100]
    samplers = EpochSampler(pool, 0), EpochSampler(pool, 0)
    original, restored = (Curriculum(pool, epochs, 0) for epochs in samplers)
    draw(original, ATTAINED, 30, pool)

    state = json.loads(json.dumps(original.state()))
    restored.restore(state)
    samplers[1].drawn = samplers[0].drawn

    assert len(state["problems"]) == 20
    assert draw(restored, ATTAINED, 30, pool) == draw(original, ATTAINED, 30, pool)
    assert restored.state() == original.state()


def test_the_seed_decides_the_draws():
    first, again, other = (draw(make(seed=seed), ATTAINED, 5) for seed in (0, 0, 1))

    assert first == again != other


def test_a_newer_state_is_refused():
    with pytest.raises(RunError, match="newer Ratoon"):
        make().restore(make().state() | {"version": 2})


@pytest.mark.parametrize("share", [-0.1, 40, float("nan")])
def test_attained_must_be_a_share(share):
    with pytest.raises(TaskError, match="attained is from 0 to 1"):
        draw(make(), attaining(**dict.fromkeys(LEVELS, share)), 1)
