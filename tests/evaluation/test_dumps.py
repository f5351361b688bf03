"""Rollouts are sorted into files, and training's own readers take those made for it."""

from dataclasses import replace
from itertools import count

import pytest

from ratoon.core.episodes import Problem
from ratoon.evaluation.dumps import Sorting, write_dump
from ratoon.evaluation.evaluator import Evaluator
from ratoon.formats import read_chats, read_preferences
from tests.rollout.scripted import QUESTION, Played, scripted_player
from tests.runs import read_jsonl

SORTING = Sorting(share=0.5, success_at=0.7, failure_below=0.3, pair_gap=0.2)
TOOLS = [{"type": "function", "function": {"name": "look"}}]


@pytest.fixture
def dump(loop, tmp_path):
    """Plays one problem as often as there are scripts, which list the replies of an episode."""

    def dump(play, *scripts, change=lambda episode: episode):
        replies = iter([reply for turn in zip(*scripts, strict=True) for reply in turn])
        player = scripted_player(loop, Played(play), lambda request: next(replies))
        groups = []
        evaluation = Evaluator(player, [Problem("p")], 0, len(scripts), groups.append).evaluate()
        groups = [replace(g, episodes=tuple(map(change, g.episodes))) for g in groups]
        return write_dump(tmp_path, groups, evaluation, SORTING, lambda p: {"from": p.id})

    return dump


async def say_a_score(problem, policy):
    return float((await policy(QUESTION)).text)


def said(path):
    return [row["messages"][-1]["content"] for row in read_jsonl(path)]


def test_rollouts_are_sorted_by_score_and_a_broken_one_is_failed_without_a_score(dump, tmp_path):
    found = dump(say_a_score, ["0.7"], ["0.5"], ["0.3"], ["0.29"], ["oops"], ["1"])

    low, broken = read_jsonl(tmp_path / "failed.jsonl")
    assert said(tmp_path / "successful.jsonl") == ["0.7", "1"]
    assert (low["score"], low["from"]) == (0.29, "p")
    assert "score" not in broken
    assert "ValueError" in broken["error"]
    assert found.rows["sampled"] == len(said(tmp_path / "sampled.jsonl")) == 3


def test_pairs_need_the_gap_and_never_hold_a_rollout_without_a_score(dump, tmp_path):
    dump(say_a_score, ["0.7"], ["0.5"], ["0.62"], ["0.58"], ["oops"])

    (pair,) = read_preferences(tmp_path / "preferences.jsonl").rows
    assert (pair.chosen["content"], pair.rejected["content"]) == ("0.7", "0.5")
    assert pair.prompt == QUESTION


def test_a_pair_of_conversations_is_the_turn_at_which_they_part(dump, tmp_path):
    async def play(problem, policy):
        messages = [*QUESTION]
        for _ in range(3):
            reply = await policy(messages)
            messages += [reply.message, {"role": "user", "content": "More"}]
        return float(reply.text)

    dump(play, ["same", "good", "1"], ["same", "bad", "0"])

    (pair,) = read_preferences(tmp_path / "preferences.jsonl").rows
    assert [message["content"] for message in pair.prompt] == ["Q", "same", "More"]
    assert (pair.chosen["content"], pair.rejected["content"]) == ("good", "bad")


def test_rollouts_that_were_asked_different_things_are_no_pair(dump):
    asked = count()

    async def play(problem, policy):
        return float((await policy([{"role": "user", "content": f"Q{next(asked)}"}])).text)

    found = dump(play, ["1"], ["0"])

    assert (found.rows["preferences"], found.left_out["preferences"]) == (0, 1)


def test_repeated_empty_and_cut_off_answers_are_counted_and_not_taught(dump, tmp_path):
    async def play(problem, policy):
        await policy(QUESTION, TOOLS)
        return 1.0

    def cut(episode):
        long = episode.messages[-1]["content"] == "and so"
        return replace(episode, turns=(replace(episode.turns[0], cut_off=long),))

    found = dump(play, ["yes\0"], ["yes\0"], [" "], ["and so"], change=cut)

    reading = read_chats(tmp_path / "supervised.jsonl", min_score=0.7)
    (row,) = reading.rows
    assert (row.chat.messages[-1]["content"], list(row.chat.tools)) == ("yes\0", TOOLS)
    assert (found.rows["successful"], found.left_out["supervised"], reading.refused) == (4, 3, [])
