"""Whole runs on agents' logs and on preference pairs, with a tiny model."""

import json
import shutil
from contextlib import closing

import pytest

import ratoon
from ratoon.core.progress import no_progress
from ratoon.core.task import EventLoop
from ratoon.evaluation.settings import EvalConfig
from ratoon.tasks.builder import BuildContext
from ratoon.training.plan import Plan
from ratoon.training.settings import TrainConfig
from tests.runs import code, metrics, read_jsonl, weights, write_jsonl

HINDSIGHT = "secret outcome"


def trajectory(hour, agent, answer, pnl, **more):
    calls = [
        {"userPrompt": f"Q{hour}", "response": answer, "purpose": "action", "reasoning": "hm"},
        {"userPrompt": f"Why {hour}?", "response": "so", "purpose": "evaluation"},
    ]
    step = {
        "stepNumber": 0,
        "environmentState": {"agentBalance": 100},
        "llmCalls": calls,
        "action": {"actionType": "hold", "parameters": {}, "success": True},
    }
    return {
        "trajectoryId": f"{agent}-{hour}",
        "agentId": agent,
        "windowId": f"w{100 - hour}",  # ids sort against time
        "startTime": f"2026-01-01T{hour:02}:00:00Z",
        "finalPnL": pnl,
        "steps": [step],
        "metadata": {"gameKnowledge": {"actualOutcomes": HINDSIGHT}},
        **more,
    }


def window(hour, **more):
    """One agent earns by answering y, and two lose by answering n."""
    players = [("a", "y", 5), ("b", "n", -1), ("c", "n", -2)]
    return [trajectory(hour, *player, **more) for player in players]


@pytest.fixture(scope="module")
def logs(sft, tmp_path_factory):
    rows = [row for hour in range(20) for row in window(hour)]
    data = write_jsonl(tmp_path_factory.mktemp("logs") / "logs.jsonl", rows)
    return sft | {"task": "logs", "data": data}


def plan_of(settings):
    with closing(EventLoop()) as loop:
        return Plan(TrainConfig.read(settings), BuildContext(loop, no_progress))


def windows_of(plan, split):
    return {problem.row["fields"]["window_id"] for problem in plan.problems[split]}


def trained_text(plan, stage="grpo"):
    turns = [t for group in plan.recorded[stage] for e in group.episodes for t in e.turns]
    return [tuple(map(plan.model.renderer.decode, (t.prompt, t.tokens))) for t in turns]


def says_y(messages, reply, row):
    return float(reply == "y")


def test_outcomes_teach_what_paid_where_imitation_teaches_what_was_common(logs, tmp_path):
    def score(name, **settings):
        shared = {"steps": 30, "purpose": ["action"], "reward": says_y, "validate_every": 0}
        return ratoon.train(**logs | shared | settings, output=tmp_path / name).after

    assert score("outcomes") == 1
    assert score("all", method="sft", top_share=1) == 0
    assert score("best", method="sft") == 1


@pytest.mark.parametrize("method", ["grpo", "dpo", "sft+dpo"])
def test_the_preference_for_what_paid_rises_and_eval_repeats_it(logs, run, method):
    result = ratoon.train(**logs | {"steps": 10}, method=method, output=run)

    assert result.summary()["metric"] == "preference"
    assert result.gain > 0.1
    given = {name: logs[name] for name in logs.keys() & EvalConfig.model_fields}
    again = ratoon.evaluate(**given, method=method, adapter=result.adapter, split="test")
    assert again.score == pytest.approx(result.after, abs=1e-5)


def test_the_latest_windows_are_held_out_and_no_prompt_holds_hindsight(logs):
    plan = plan_of(logs)
    assert windows_of(plan, "test") == {"w81", "w82", "w83", "w84"}
    assert windows_of(plan, "validation") == {"w85"}
    assert len(windows_of(plan, "train")) == 15
    prompt, _ = trained_text(plan)[0]
    assert prompt == "<|im_start|>user\nQ0<|im_end|>\n<|im_start|>assistant\n"


@pytest.mark.parametrize("apart", [False, True])
def test_a_window_with_an_evaluation_trajectory_is_never_trained_on(logs, tmp_path, apart):
    marked = trajectory(3, "d", "y", 1, isEvaluation=True)
    data = write_jsonl(tmp_path / "logs.jsonl", [*read_jsonl(logs["data"]), marked])
    later = write_jsonl(tmp_path / "later.jsonl", window(22, isEvaluation=True))
    plan = plan_of(logs | {"data": data} | ({"eval_data": later} if apart else {}))
    assert "w97" in windows_of(plan, "test") - windows_of(plan, "train")
    assert ("w78" in windows_of(plan, "test")) == apart


def test_top_share_keeps_ties_together_and_says_when_there_are_no_scores(logs, tmp_path, caplog):
    def imitated(pnls):
        players = [*zip("abc", pnls, strict=True)]
        rows = [trajectory(hour, name, name, pnl) for hour in range(3) for name, pnl in players]
        settings = {"method": "sft", "top_share": 0.3, "purpose": ["action"]}
        plan = plan_of(logs | settings | {"data": write_jsonl(tmp_path / "logs.jsonl", rows)})
        return {text[0] for _, text in trained_text(plan, "sft")}

    assert imitated([None, 2, 2]) == {"b", "c"}
    assert imitated([None, None, None]) == {"a", "b", "c"}
    assert "record no outcome, so all their answers are imitated" in caplog.text


def test_a_dry_run_asks_no_judge_and_needs_no_recorded_outcome(logs, tmp_path):
    rows = [row | {"finalPnL": None} for row in read_jsonl(logs["data"])]
    judge = {"judge_model": "absent", "judge_url": "http://127.0.0.1:1/v1"}
    store = {"database_url": f"sqlite:///{tmp_path / 'store.db'}"}
    settings = logs | judge | store | {"data": write_jsonl(tmp_path / "logs.jsonl", rows)}
    problems = ratoon.dry_run(**settings | {"eval_size": 1}).problems
    assert (problems["train"], problems["test"]) == (15, 1)


def test_a_resume_keeps_the_rewards_that_it_began_with(logs, run):
    ratoon.train(**logs, output=run)
    pinned = json.loads((run / "run.json").read_text())["trajectories"]
    with closing(EventLoop()) as loop:
        plan = Plan(
            TrainConfig.read(logs), BuildContext(loop, no_progress, pinned=pinned | {"b-0": 99.0})
        )
    assert pinned["a-0"] == 5
    assert plan.problems["train"][0].recordings[0].outcome.reward == 99


def test_a_mistyped_purpose_and_repeated_prompts_are_pointed_out(logs, tmp_path, caplog):
    rows = read_jsonl(logs["data"])
    for row in rows:
        row["steps"][0]["llmCalls"][0]["userPrompt"] = "Again?"
    data = write_jsonl(tmp_path / "logs.jsonl", rows)
    plan_of(logs | {"data": data, "purpose": ["action", "resoning"]})
    assert "--purpose resoning" in caplog.text
    assert "1 of their 1 prompts" in caplog.text


def test_purpose_and_recorded_reasoning_decide_what_is_trained(logs):
    def answers(**settings):
        return {
            text.removesuffix("<|im_end|>") for _, text in trained_text(plan_of(logs | settings))
        }

    assert answers() == {"y", "n", "so"}
    assert answers(purpose=["action"]) == {"y", "n"}
    assert "<think>\nhm\n</think>\n\ny" in answers(think=True)


def test_steps_without_calls_are_rendered_only_on_request(logs, tmp_path):
    rows = read_jsonl(logs["data"])
    for row in rows:
        row["steps"][0] |= {"llmCalls": [], "action": {"actionType": row["agentId"]}}
    silent = logs | {"data": write_jsonl(tmp_path / "logs.jsonl", rows)}

    with pytest.raises(ratoon.DataError, match="--render-steps"):
        plan_of(silent)
    assert '"action"' in trained_text(plan_of(silent | {"render_steps": True}))[0][1]


def test_resample_scores_fresh_answers_to_each_recorded_prompt_once(logs, run):
    settings = {"offline": "resample", "group_size": 4, "batch_size": 30, "steps": 1}
    result = ratoon.train(**logs | settings, reward=code("checksum"), output=run)

    rollouts = read_jsonl(run / "rollouts.jsonl")
    asked = {rollout["messages"][0]["content"] for rollout in rollouts}
    assert asked == {text for hour in range(15) for text in (f"Q{hour}", f"Why {hour}?")}
    assert len(rollouts) == 4 * len(asked)
    assert metrics(run)[0]["train/successful_steps"] == 1
    assert result.summary()["metric"] == "mean reward"


def test_resample_falls_to_the_rules_without_a_reward_or_a_judge(logs, run):
    ratoon.train(**logs, offline="resample", group_size=2, output=run)
    assert "reward/format" in metrics(run)[0]


@pytest.mark.parametrize("method", ["grpo", "dpo"])
def test_a_resume_keeps_its_trajectories_although_more_have_arrived(logs, tmp_path, method):
    folder = tmp_path / "logs"
    folder.mkdir()
    shutil.copy(logs["data"], folder)
    settings = logs | {"data": folder, "method": method, "steps": 4, "save_every": 2}
    ratoon.train(**settings, output=tmp_path / "whole")
    shutil.copytree(tmp_path / "whole", tmp_path / "cut")
    shutil.rmtree(tmp_path / "cut" / "adapter")
    shutil.rmtree(max((tmp_path / "cut" / "checkpoints").glob("step-*")))
    write_jsonl(folder / "later.jsonl", window(23))

    ratoon.train(output=tmp_path / "cut", resume=True)

    assert weights(tmp_path / "cut") == weights(tmp_path / "whole")


def test_the_store_trains_as_its_files_do(logs, tmp_path):
    url = f"sqlite:///{tmp_path / 'store.db'}"
    ratoon.import_logs(logs["data"], database_url=url)
    ratoon.train(**logs, output=tmp_path / "files")
    ratoon.train(**logs | {"data": None}, database_url=url, output=tmp_path / "store")
    assert weights(tmp_path / "store") == weights(tmp_path / "files")


@pytest.mark.parametrize(
    "url",
    ["postgresql://me:hunter2@127.0.0.1:1/db", "postgresql://me@127.0.0.1:1/db?password=hunter2"],
)
def test_no_password_reaches_the_runs_folder(logs, run, url):
    saved = ratoon.dry_run(**logs, database_url=url).summary()["config"]
    assert saved["database_url"] == "postgresql://me@127.0.0.1:1/db"
    ratoon.train(**logs, database_url=url, output=run)
    assert not [p for p in run.rglob("*") if p.is_file() and b"hunter2" in p.read_bytes()]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (window(0), "at least two windows"),
        ([row | {"finalPnL": 1} for hour in range(5) for row in window(hour)], "different scores"),
    ],
)
def test_logs_that_can_teach_nothing_are_refused_before_the_model_loads(
    logs, tmp_path, rows, message
):
    with pytest.raises(ratoon.DataError, match=message):
        ratoon.dry_run(**logs | {"data": write_jsonl(tmp_path / "logs.jsonl", rows)})


def test_the_settings_of_logs_are_refused_for_other_tasks(sft):
    with pytest.raises(ratoon.ConfigError, match="--archetype does not apply"):
        ratoon.dry_run(**sft, archetype="trader")


def test_dpo_learns_a_file_of_preferences(sft, run, tmp_path):
    rows = [{"prompt": f"Q{n}", "chosen": "yes", "rejected": "not"} for n in range(40)]
    settings = sft | {"data": write_jsonl(tmp_path / "pairs.jsonl", rows), "steps": 8}

    with pytest.raises(ratoon.DataError, match="--method dpo"):
        ratoon.dry_run(**settings)
    result = ratoon.train(**settings, method="dpo", output=run)

    assert result.summary()["verdict"] == "better"
    assert metrics(run)[-1]["loss"] < metrics(run)[0]["loss"]


def test_dpo_is_refused_for_a_task_without_pairs(tiny_model):
    with pytest.raises(ratoon.ConfigError, match="DPO needs pairs"):
        ratoon.dry_run(task="should-respond", method="dpo", model=tiny_model)
