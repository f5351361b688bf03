"""Sources go on where they were, and give up only on a task that never scores."""

import json

import pytest

from ratoon.core.episodes import Group, Problem
from ratoon.core.errors import TaskError
from ratoon.rollout.sources import MAX_BATCHES_UNSCORED, LiveSource, ProblemSampler, RecordedSource
from tests.rollout.scripted import QUESTION, Played, scripted_player

PROBLEMS = [Problem(str(n)) for n in range(5)]


async def read_number(problem, policy):
    return int((await policy(QUESTION)).text)


def live(loop, script=lambda request: str(request.seed % 10**9), problems=PROBLEMS):
    return LiveSource(
        scripted_player(loop, Played(read_number), script), ProblemSampler(problems, 0), 2
    )


def demonstrations(loop):
    return RecordedSource([Group(problem, ()) for problem in PROBLEMS], seed=0)


@pytest.mark.parametrize("make", [live, demonstrations])
def test_a_restored_source_gives_the_groups_that_the_original_would(loop, make):
    original, restored = make(loop), make(loop)
    original.next_groups(2)

    restored.restore(json.loads(json.dumps(original.state())))

    for size in (2, 1, 2):
        groups = restored.next_groups(2)
        assert len(groups) == size
        assert groups == original.next_groups(2)


def test_a_problem_that_comes_again_meets_new_randomness(loop):
    source = live(loop, problems=PROBLEMS[:1])

    groups = source.next_groups(1) + source.next_groups(1)

    assert groups[0].problem.seed != groups[1].problem.seed
    assert len({episode.reward for group in groups for episode in group.episodes}) == 4


def test_only_an_unbroken_run_of_batches_without_a_score_is_an_error(loop):
    patience = ["no number"] * (MAX_BATCHES_UNSCORED - 1)
    answers = iter([text for text in [*patience, "1", *patience, "no number"] for _ in range(2)])
    source = live(loop, lambda request: next(answers))
    for _ in range(2 * MAX_BATCHES_UNSCORED - 1):
        source.next_groups(1)

    with pytest.raises(TaskError, match="got a score: ValueError: invalid literal"):
        source.next_groups(1)
