"""How the calls of concurrent episodes reach the sampler."""

import asyncio

import pytest

from ratoon.core.episodes import Problem
from ratoon.core.errors import RunError
from ratoon.rollout import player as batcher
from tests.rollout.scripted import QUESTION, TOKENIZER, Played, scripted_player

PROBLEMS = [Problem(str(turns), {"turns": turns}) for turns in (1, 2, 3)]


async def converse(problem, policy):
    for _ in range(problem.row["turns"]):
        await policy(QUESTION)
    return problem.row["turns"]


def rewards(groups):
    return [episode.reward for group in groups for episode in group.episodes]


def test_episodes_of_unequal_length_share_one_batch_a_turn(loop):
    player = scripted_player(loop, Played(converse))

    groups = player.play(PROBLEMS, group_size=2, seed=0)

    assert [len(batch) for batch in player.sampler.batches] == [6, 4, 2]
    assert rewards(groups) == [1, 1, 2, 2, 3, 3]


def test_a_batch_is_in_the_order_of_its_episodes_and_each_gets_its_own_answer(loop):
    async def arrive_in_reverse(problem, policy):
        for _ in range(10 - 3 * int(problem.id)):
            await asyncio.sleep(0)
        return int((await policy([{"role": "user", "content": problem.id}])).text)

    def echo(request):
        return next(filter(str.isdigit, TOKENIZER.decode(request.prompt)))

    player = scripted_player(loop, Played(arrive_in_reverse), echo)

    assert rewards(player.play(PROBLEMS, group_size=1, seed=0)) == [1, 2, 3]
    assert [list(map(echo, batch)) for batch in player.sampler.batches] == [["1", "2", "3"]]


def test_episodes_that_hold_a_semaphore_while_they_ask_do_not_deadlock(loop, monkeypatch):
    monkeypatch.setattr(batcher, "PATIENCE_SECONDS", 0.01)
    two_at_a_time = asyncio.Semaphore(2)

    async def play(problem, policy):
        async with asyncio.timeout(60), two_at_a_time:
            return await converse(problem, policy)

    player = scripted_player(loop, Played(play))

    # The second round needs the loop that the semaphore was bound to in the first.
    for seed in range(2):
        assert rewards(player.play(PROBLEMS, group_size=2, seed=seed)) == [1, 1, 2, 2, 3, 3]


def test_episodes_that_queue_for_one_world_are_waited_for_only_once(loop, monkeypatch):
    monkeypatch.setattr(batcher, "PATIENCE_SECONDS", 0.01)
    one_world = asyncio.Lock()

    async def play(problem, policy):
        async with asyncio.timeout(60), one_world:
            return await converse(problem, policy)

    def answer_and_grow_patient(request):
        monkeypatch.setattr(batcher, "PATIENCE_SECONDS", 3600)
        return "yes"

    player = scripted_player(loop, Played(play), answer_and_grow_patient)

    assert rewards(player.play(PROBLEMS, group_size=1, seed=0)) == [1, 2, 3]


def test_episodes_that_say_how_long_to_wait_for_them_fill_a_batch_in_each_wave(loop, monkeypatch):
    monkeypatch.setattr(batcher, "PATIENCE_SECONDS", 0.001)
    three_at_a_time = asyncio.Semaphore(3)
    delays = iter([0, 0.02, 0.04] * 2)

    async def play(problem, policy):
        batcher.set_patience(0)
        async with asyncio.timeout(60), three_at_a_time:
            batcher.set_patience(3600)
            await asyncio.sleep(next(delays))
            await policy(QUESTION)

    player = scripted_player(loop, Played(play))
    player.play(PROBLEMS, group_size=2, seed=0)

    assert [len(batch) for batch in player.sampler.batches] == [3, 3]


def test_an_episode_can_ask_several_things_at_once(loop):
    async def play(problem, policy):
        return len(await asyncio.gather(policy(QUESTION), policy(QUESTION)))

    player = scripted_player(loop, Played(play))

    assert rewards(player.play(PROBLEMS, group_size=1, seed=0)) == [2, 2, 2]
    assert [len(batch) for batch in player.sampler.batches] == [6]


def test_a_failure_of_the_sampler_ends_the_batch_instead_of_failing_each_episode(loop):
    def broken(request):
        raise RunError("out of memory")

    with pytest.raises(RunError, match="out of memory"):
        scripted_player(loop, Played(converse), broken).play(PROBLEMS, group_size=2, seed=0)

    assert rewards(scripted_player(loop, Played(converse)).play(PROBLEMS, 1, seed=0)) == [1, 2, 3]


def test_playing_works_where_an_event_loop_already_runs_as_in_a_notebook(loop):
    async def cell():
        return scripted_player(loop, Played(converse)).play(PROBLEMS, group_size=1, seed=0)

    assert rewards(asyncio.run(cell())) == [1, 2, 3]
