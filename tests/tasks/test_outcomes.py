"""Logs are scored by what each episode itself earned."""

import json
import logging
from contextlib import closing
from pathlib import Path

import pytest

import ratoon
from ratoon.core.progress import no_progress
from ratoon.core.task import EventLoop
from ratoon.formats import calls_of, read_trajectories, to_trajectory
from ratoon.rewards import behaviour_metrics, risk_score
from ratoon.rewards.judge_prompt import view_trajectory
from ratoon.tasks.builder import BuildContext
from ratoon.tasks.settings import TaskConfig
from tests.formats.samples import native

POST = ("POST", 0.1)


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("DATABASE_URL", raising=False)


def tick(agent, lifetime, gain, *moves, window="w", **fields):
    """As Babylon records it. Each move is an action and its reward, and the answer is the name."""
    steps = [
        {
            "environmentState": {"agentPnL": lifetime},
            "llmCalls": [{"userPrompt": "Move?", "response": agent}],
            "action": {"actionType": action, "success": True},
            "reward": reward,
        }
        for action, reward in moves or [("TRADE", 0.1)]
    ]
    return {
        "trajectoryId": f"{agent}-{window}",
        "agentId": agent,
        "windowId": window,
        "stepsJson": json.dumps(steps),
        "totalReward": sum(step["reward"] for step in steps),
        "finalPnL": lifetime + gain,
    } | fields


def logs(*records):
    Path("logs.jsonl").write_text("\n".join(map(json.dumps, records)))
    return Path("logs.jsonl")


def standings(*records, **settings):
    [cohort] = ratoon.score(data=logs(*records), **settings).cohorts
    return cohort.outcome, {member.agent_id: member.reward for member in cohort.trajectories}


def written(*records, **settings):
    output = ratoon.write_dataset(data=logs(*records), output="out.jsonl", **settings).output
    return [json.loads(line) for line in output.read_text().splitlines()]


def answers(rows):
    return {row["messages"][-1]["content"] for row in rows}


def imitated(*records, **settings):
    settings |= {"method": "sft"}
    config = TaskConfig(task="logs", data=logs(*records), **settings).with_task()
    with closing(EventLoop()) as loop:
        task = config.build_task(BuildContext(loop, no_progress, only_test=True))
    recordings = [one for problem in task.problems("test") for one in problem.recordings]
    return {one.calls[0].chat.messages[-1]["content"] for one in recordings if one.imitate}


RICH, POOR = tick("rich", 9000, -20), tick("poor", -700, 30)


def test_a_fortune_made_earlier_counts_for_nothing(caplog):
    caplog.set_level(logging.INFO, "ratoon")
    assert standings(RICH, POOR) == ("profit", {"poor": 30, "rich": -20})
    assert "Outcome used: profit in 1 of 1 groups" in caplog.text
    assert [*standings(RICH, POOR, archetype="trader")[1]] == ["poor", "rich"]
    [pair] = written(RICH, POOR, format="preference")
    assert (pair["chosen"], pair["rejected"]) == ("poor", "rich")
    assert imitated(RICH, POOR) == {"poor"}


def test_metrics_and_the_judge_count_from_the_episodes_start():
    invested = to_trajectory(POOR | {"finalBalance": 0})
    assert behaviour_metrics(invested)["total_pnl"] == 30
    assert risk_score(invested) is None
    view = view_trajectory(invested)
    assert (view["final_pnl"], view["steps"][0]["state"]) == (30, {"agentPnL": 0})
    assert "reward" not in json.dumps(view)


def test_an_art_row_counts_from_its_initial_pnl():
    metadata = {"trajectoryId": "t", "environmentContext": {"initialPnL": 500}}
    messages = [{"role": "user", "content": "Move?"}, {"role": "assistant", "content": "Buy."}]
    row = {"messages": messages, "metadata": metadata, "metrics": {"finalPnL": 490}}
    assert to_trajectory(row).profit == -10


def test_resolved_markets_decide_and_an_open_bet_has_no_score():
    cohort = [
        tick("right", -700, -1, ("TRADE", 1)),
        tick("wrong", 9000, 80, ("TRADING_DECISION", -0.4), *[POST] * 6),
        tick("idle", 0, 0, POST),
        tick("open", 0, 0),
    ]
    expected = {"right": 1, "idle": 0, "wrong": -0.4, "open": None}
    assert standings(*cohort) == ("resolved_reward", expected)
    assert answers(written(*cohort)) == {"right", "idle", "wrong"}


def test_a_reward_that_was_never_rewritten_is_not_a_resolved_one():
    first = {"rewardComponentsJson": '{"environmentReward": 0.03}'}
    assert standings(tick("poor", -700, 30, ("TRADE", 0.03), **first), RICH)[0] == "profit"


def test_neither_busyness_nor_rounding_breaks_a_tie():
    busy, calm = tick("busy", 9000.7, 0.1, *[POST] * 3), tick("calm", 0, 0.1, POST)
    assert standings(busy, calm) == ("profit", {"busy": 0.1, "calm": 0.1})


def test_the_outcome_can_be_named():
    by_lifetime = {"rich": 8980, "poor": -670}
    assert standings(RICH, POOR, outcome="final_pnl") == ("final_pnl", by_lifetime)
    assert standings(RICH, POOR, outcome="total_reward")[1] == {"rich": 0.1, "poor": 0.1}
    assert imitated(RICH, POOR, outcome="final_pnl") == {"rich"}
    assert written(RICH, POOR, outcome="final_pnl", format="preference")[0]["chosen"] == "rich"
    with pytest.raises(ratoon.DataError, match="No trajectory has the --outcome resolved_reward"):
        standings(RICH, POOR, outcome="resolved_reward")


def test_the_worst_are_not_imitated_for_being_many():
    cohort = [POOR, *(tick(f"loser{n}", 0, -5) for n in range(4))]
    assert imitated(*cohort) == {"poor"}
    assert len(imitated(*cohort, top_share=1)) == 5


def test_an_answer_that_failed_its_scenario_is_only_ever_the_rejected_one():
    def answer(text, scenario, status, **fields):
        call = {"request": {"prompt": "Sum?"}, "response": {"text": text}}
        return native(text, 0, scenarioId=scenario, scenarioStatus=status, **call, **fields)

    rows = [
        answer("good", "a", "passed", judgeScore=0.8),
        answer("smooth", "a", "failed", judgeScore=0.9),
        answer("bad", "b", "failed", judgeScore=0.2),
        answer("worse", "b", "failed", judgeScore=0.1),
    ]
    assert answers(written(*rows)) == imitated(*rows, top_share=1) == {"good"}
    [pair] = written(*rows, format="preference", overwrite=True)
    assert (pair["chosen"], pair["rejected"]) == ("good", "smooth")


def test_a_redacted_export_is_refused_and_a_stored_one_is_never_trained():
    call = dict.fromkeys(("systemPrompt", "userPrompt", "response"), "[redacted]")
    record = {"trajectoryId": "t", "steps": [{"llmCalls": [call]}]}
    [refusal] = read_trajectories([logs(record)])
    assert "includePrompts" in str(refusal)
    assert not list(calls_of(to_trajectory(record)))


def test_stages_are_steps():
    model = {"prompt": "Weather?", "response": "", "toolCalls": [{"name": "LOOK", "args": {}}]}
    stages = [
        {"kind": "toolSearch"},
        {"kind": "planner", "model": model},
        {"kind": "tool", "tool": {"name": "LOOK", "args": {"at": "sky"}, "success": False}},
    ]
    record = {"trajectoryId": "tj", "startedAt": 1767258300000, "stages": stages}
    done, running = read_trajectories([logs(record, record | {"status": "running"})])
    [example] = calls_of(done.trajectory, purposes=["planner"])
    assert example.chat.messages[-1]["tool_calls"][0]["function"]["name"] == "LOOK"
    action = done.trajectory.steps[1].action
    assert (action.type, action.parameters, action.success) == ("LOOK", {"at": "sky"}, False)
    assert done.window_id == "2026-01-01T09:00"
    assert running.is_unfinished


def test_a_lifetime_profit_without_its_start_has_no_score_beside_those_that_have_one(caplog):
    steps = json.dumps([{"llmCalls": [{"userPrompt": "Move?", "response": "rich"}]}])
    data = logs(tick("rich", 9000, -200, stepsJson=steps), tick("a", 50, 300), tick("b", 0, 10))

    (cohort,) = ratoon.score(data=data).cohorts

    assert [member.reward for member in cohort.trajectories] == [300, 10, None]
    assert "Trajectories that lack their group's outcome: 1" in caplog.text
