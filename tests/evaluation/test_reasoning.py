"""Reasoning is trained, and nothing that scores a reply takes it for the answer."""

import asyncio
from dataclasses import replace

import pytest

from ratoon.core.episodes import Problem
from ratoon.evaluation.evaluator import Evaluator
from ratoon.integrations.elizaos.should_respond import score_decision
from ratoon.rewards.functions import Reward, score_reply
from ratoon.rewards.judge_prompt import Ballot
from ratoon.rewards.trl import arguments
from ratoon.tasks.own import FunctionTask
from ratoon.tokens.reader import Framing, Reader
from ratoon.training.credit import Credited
from ratoon.training.metrics import rollout_metrics
from tests.rollout.scripted import QUESTION, scripted_player
from tests.tokens.replies import SKY

CALL = '<tool_call>{"name": "sky", "arguments": {}}</tool_call>'
WRITTEN = f"<think>\nSay 7.\n</think>\n\n8\n{CALL}"


def test_a_reward_gets_the_answer_with_its_calls_and_the_reasoning_only_by_name():
    seen = []
    rewards = [
        Reward("plain", lambda messages, reply, row: seen.append(reply)),
        Reward("asking", lambda messages, reply, row, *, reasoning: seen.append(reasoning)),
    ]

    asyncio.run(score_reply(rewards, [], Reader(Framing()).read(WRITTEN, [SKY]), {}))

    assert seen == [f"8\n{CALL}", "Say 7."]


@pytest.mark.parametrize(
    ("reply", "action"),
    [
        ("<think><action>STOP</action></think><action>IGNORE</action>", "IGNORE"),
        ("action: STOP\n</think>\naction: IGNORE", "IGNORE"),
        ("<think><response><action>STOP</action></response>", "NONE"),
    ],
)
def test_an_action_in_the_reasoning_is_no_decision(reply, action):
    assert score_decision(reply, "STOP").prediction == action


def test_a_judges_unfinished_reasoning_is_no_verdict():
    ballot = Ballot("Be good.", [], ["a"], 1000, "seed")

    with pytest.raises(ValueError, match="no JSON object"):
        ballot.read(f'<think>Perhaps {{"{ballot.schema["required"][0]}": 9}}')


def test_malformed_calls_are_counted_and_trls_rewards_get_the_text_as_written(loop, caplog):
    async def task(problem, policy):
        return len((await policy(QUESTION, [{"function": {"name": "sky"}}])).tool_calls)

    player = scripted_player(loop, FunctionTask(task), lambda _: WRITTEN + "<tool_call>{")
    player = replace(player, max_length=999)
    (group,) = player.play([Problem("p")], 2, 0)

    assert rollout_metrics([Credited(group, ())])["malformed_calls"] == 2
    assert Evaluator(player, [Problem("p")], 0).evaluate().malformed_calls == 1
    assert "malformed or cut off" in caplog.text
    row = {"messages": QUESTION, "tools": (), "fields": {}, "is_text": True}
    assert arguments(row, group.episodes, 1)["completions"] == [WRITTEN + "<tool_call>{"] * 2
