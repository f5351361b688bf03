"""What is recorded when a task is played, and what becomes of failures."""

import math

import pytest

from ratoon.core.episodes import Outcome, Problem
from ratoon.core.errors import ServiceError
from tests.rollout.scripted import QUESTION, TOKENIZER, Played, scripted_player

PROBLEMS = [Problem("first"), Problem("second")]


async def two_turns(problem, policy):
    reply = await policy(QUESTION)
    await policy([*QUESTION, reply.message, *QUESTION])
    return [0.25, 0.5]


def returning(verdict):
    async def play(problem, policy):
        await policy(QUESTION)
        return verdict

    return Played(play)


def play_once(loop, task):
    (group,) = scripted_player(loop, task).play(PROBLEMS[:1], group_size=1, seed=0)
    return group.episodes[0]


def test_turns_keep_the_sampled_ids_where_their_text_would_encode_otherwise(loop):
    first, second = play_once(loop, Played(two_turns)).turns

    assert TOKENIZER.convert_ids_to_tokens(first.tokens) == ["a", "b", "<|im_end|>"]
    assert first.logprobs == (-0.5,) * 3
    assert second.prompt[: len(first.prompt) + 3] == first.prompt + first.tokens


def test_an_episode_keeps_its_conversation_and_the_sum_of_its_turns_rewards(loop):
    episode = play_once(loop, Played(two_turns))

    assert [message["content"] for message in episode.messages] == ["Q", "ab", "Q", "ab"]
    assert episode.outcome == Outcome(0.75, turn_rewards=(0.25, 0.5))


def test_every_member_and_turn_gets_its_own_seed_and_gets_it_again(loop):
    """One seed for a whole group would give identical answers, and so no advantage."""

    def seeds(seed):
        player = scripted_player(loop, Played(two_turns))
        player.play(PROBLEMS, group_size=8, seed=seed)
        return [request.seed for batch in player.sampler.batches for request in batch]

    assert len({*seeds(0), *seeds(1)}) == 2 * 2 * 8 * 2
    assert seeds(0) == seeds(0)


def test_the_members_of_a_group_meet_the_same_world(loop):
    async def play(problem, policy):
        return problem.seed % 10**9

    groups = scripted_player(loop, Played(play)).play(PROBLEMS, group_size=4, seed=0)

    first, second = ({episode.reward for episode in group.episodes} for group in groups)
    assert len(first) == len(second) == 1
    assert first != second


def test_a_failed_episode_keeps_its_error_and_turns_while_the_others_finish(loop):
    async def play(problem, policy):
        await policy(QUESTION)
        return 1 / (problem.id == "second")

    groups = scripted_player(loop, Played(play)).play(PROBLEMS, group_size=1, seed=0)

    failed, finished = (group.episodes[0] for group in groups)
    assert (failed.reward, len(failed.turns), finished.reward) == (None, 1, 1.0)
    assert failed.error.startswith(f"ZeroDivisionError: division by zero ({__file__}:")


@pytest.mark.parametrize(
    ("verdict", "error"),
    [
        (math.nan, "finite number"),
        ("1", "finite number"),
        (Outcome(1.0, parts={"style": math.inf}), "finite number"),
        ([1.0, 2.0], "2 rewards for 1 turns"),
    ],
)
def test_a_verdict_that_is_no_reward_fails_the_episode(loop, verdict, error):
    episode = play_once(loop, returning(verdict))

    assert episode.reward is None
    assert error in episode.error


def test_no_score_is_neither_a_zero_nor_an_error(loop):
    episode = play_once(loop, returning(None))

    assert (episode.reward, episode.error) == (None, None)


def test_a_prompt_that_leaves_no_room_for_an_answer_fails_its_episode(loop):
    async def play(problem, policy):
        await policy([{"role": "user", "content": "x" * 200}])

    assert "no room for an answer within 200" in play_once(loop, Played(play)).error


@pytest.mark.parametrize(("size", "rewards"), [(3, [0.1, 0.2, 0.3]), (4, [None] * 4)])
def test_a_groups_scores_count_only_if_there_is_one_for_each_episode(loop, size, rewards):
    class Judged(Played):
        async def score_group(self, problem, episodes):
            return [0.1, 0.2, 0.3]

    (group,) = scripted_player(loop, Judged(two_turns)).play(PROBLEMS[:1], size, seed=0)

    assert [episode.reward for episode in group.episodes] == rewards


def test_only_an_episodes_later_turns_are_follow_ups(loop):
    player = scripted_player(loop, Played(two_turns))

    player.play(PROBLEMS, group_size=2, seed=0)
    player.play(PROBLEMS, group_size=2, seed=1)

    marks = [{request.follow_up for request in batch} for batch in player.sampler.batches]
    assert marks == [{False}, {True}, {False}, {True}]


def test_a_server_that_fails_ends_the_play_at_once_and_the_other_episodes_clean_up(loop):
    cleaned = []

    async def play(problem, policy):
        await policy(QUESTION)
        if problem.id == "second":
            raise ServiceError("the game has restarted")
        try:
            while True:
                await policy(QUESTION)
        finally:
            cleaned.append(problem.id)

    player = scripted_player(loop, Played(play))
    with pytest.raises(ServiceError, match="restarted"):
        player.play(PROBLEMS, group_size=2, seed=0)

    assert (len(player.sampler.batches), cleaned) == (1, ["first", "first"])


def test_a_server_that_fails_while_a_group_is_scored_ends_the_play(loop):
    class Judged(Played):
        async def score_group(self, problem, episodes):
            raise ServiceError("the game has restarted")

    with pytest.raises(ServiceError, match="restarted"):
        scripted_player(loop, Judged(two_turns)).play(PROBLEMS, group_size=2, seed=0)
