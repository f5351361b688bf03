"""A saved suite stays the same, and keeps the scores that it gave."""

import json
import shutil

import pytest

import ratoon
from ratoon.store.database import ConflictError
from ratoon.store.store import Store
from ratoon.tasks.trading import builder
from ratoon.tasks.trading.task import TradingTask
from tests.market.worlds import snapshot, state
from tests.runs import USER_CODE, code, write_jsonl
from tests.training.test_offline_runs import window
from tests.user_code import checksum, constant

PAIRS = [{"prompt": f"Q{n}", "chosen": "yes", "rejected": "no"} for n in range(4)]
TOOL = {"name": "look", "parameters": {"properties": {"z": {}, "a": {}}}}
CHATS = [{"prompt": f"Q{n}\0", "response": "yes", "tools": [TOOL]} for n in range(4)]
LOGS = [row for hour in range(3) for row in window(hour)]
FEW = {"eval_size": 4, "max_tokens": 4}


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(builder, "SIZES", {"train": 2, "validation": 2, "test": 4})


@pytest.fixture
def model(tiny_model):
    return {"model": tiny_model, "precision": "float32"}


@pytest.fixture
def rewarded(chats, tmp_path):
    """A suite called s, whose reward is in a file of the test's own."""
    file = shutil.copy(USER_CODE, tmp_path / "mine.py")
    ratoon.suites("s", save=True, task="chat", data=chats, reward=f"{file}:checksum", **FEW)
    return file


@pytest.mark.parametrize(
    ("settings", "rows"),
    [
        ({"task": "should-respond", "max_length": 1000}, None),
        ({"task": "chat"}, CHATS),
        ({"task": "chat", "reward": code("checksum"), "samples": 3, "seed": 5}, CHATS),
        ({"task": "chat", "method": "dpo"}, PAIRS),
        ({"task": "logs"}, LOGS),
        ({"task": "logs", "method": "sft"}, LOGS),
        ({"task": "logs", "offline": "resample", "archetype": "trader"}, LOGS),
        ({"task": "trading", "archetype": "trader,degen", "max_tokens": 100}, None),
        ({"task": code("two_turns"), "temperature": 1.0}, None),
        ({"task": code("Judged")}, None),
    ],
    ids=lambda value: "-".join(map(str, value.values()))[-30:] if isinstance(value, dict) else "",
)
def test_a_suite_scores_as_its_task_did_once_the_data_is_gone(model, tmp_path, settings, rows):
    data = write_jsonl(tmp_path / "data.jsonl", rows or [])
    settings = FEW | settings | ({"data": data} if rows else {})
    direct = ratoon.evaluate(**settings, **model).evaluation
    ratoon.suites("s", save=True, **settings)
    data.unlink()

    again = ratoon.evaluate(suite="s", **model)

    assert json.dumps(again.evaluation.trials, default=vars) == json.dumps(
        direct.trials, default=vars
    )
    assert again.history.runs[0].evaluation.estimate == direct.estimate


def test_a_suite_keeps_the_market_data_of_a_snapshot(model, tmp_path, database_url):
    game = tmp_path / "game.json"
    game.write_text(json.dumps(snapshot(state(), state())))
    direct = ratoon.evaluate(task="trading", snapshot=game, **model)
    ratoon.suites("s", save=True, task="trading", snapshot=game, database_url=database_url)
    game.unlink()

    again = ratoon.evaluate(suite="s", database_url=database_url, **model)

    assert again.evaluation == direct.evaluation


def test_saving_again_changes_nothing_and_other_problems_need_another_name(chats):
    first, second = (ratoon.suites("s", save=True, task="chat", data=chats) for _ in range(2))

    with pytest.raises(ConflictError, match="never changes"):
        ratoon.suites("s", save=True, task="chat", data=chats, eval_size=3)
    assert first == second == ratoon.suites()


def test_a_changed_reward_is_refused_but_a_comment_or_a_move_is_not(rewarded, model, tmp_path):
    source = rewarded.read_text()
    score = ratoon.evaluate(suite="s", **model).score
    (moved := tmp_path / "moved.py").write_text(f"# A note.\n{source}")
    rewarded.write_text(source.replace("% 101", "% 7") + "raise SystemExit('was run')\n")

    with pytest.raises(ratoon.ConfigError, match="checksum is no longer the same"):
        ratoon.evaluate(suite="s", **model)
    assert ratoon.evaluate(suite="s", reward=f"{moved}:checksum", **model).score == score


def test_a_reward_given_as_an_object_must_be_given_again(chats, model):
    ratoon.suites("s", save=True, task="chat", data=chats, reward=checksum, **FEW)

    with pytest.raises(ratoon.ConfigError, match="Pass the same ones again"):
        ratoon.evaluate(suite="s", **model)
    with pytest.raises(ratoon.ConfigError, match="no longer the same"):
        ratoon.evaluate(suite="s", reward=constant, **model)
    assert ratoon.evaluate(suite="s", reward=checksum, **model).evaluation.n == 4


def test_a_changed_simulator_is_refused(model, monkeypatch):
    ratoon.suites("s", save=True, task="trading")
    monkeypatch.setattr(TradingTask, "baseline", lambda self, problem, agent: 1.0)

    with pytest.raises(ratoon.ConfigError, match="simulator have changed"):
        ratoon.evaluate(suite="s", **model)


def test_problems_that_would_not_come_back_the_same_are_not_saved():
    class Odd(ratoon.Task):
        def problems(self, split):
            return [ratoon.Problem(split, {"cells": {1: split}})]

        async def play(self, problem, policy):
            return 1.0

    with pytest.raises(ratoon.TaskError, match="problem test cannot be saved"):
        ratoon.suites("s", save=True, task=Odd())
    assert not ratoon.suites().suites


@pytest.mark.parametrize(("version", "message"), [(2, "newer Ratoon"), (1, "is damaged")])
def test_a_suite_that_cannot_be_read_says_why(version, message):
    with Store() as store:
        store.evidence.add_suite("s", {"version": version})

    with pytest.raises(ratoon.DataError, match=message):
        ratoon.suites("s")


def test_runs_are_held_against_the_first_until_another_is_made_the_baseline(
    sft_run, new_chats, model
):
    ratoon.suites("s", save=True, task="chat", data=new_chats)
    base = ratoon.evaluate(suite="s", **model)
    ratoon.evaluate(suite="s", **model)

    trained = ratoon.evaluate(suite="s", adapter=sft_run.adapter, **model).summary()["suite"]
    moved = ratoon.evaluate(suite="s", adapter=sft_run.adapter, baseline=True, **model).history

    assert base.history.trend is None
    assert trained["baseline"] == base.history.runs[0].id
    gain = base.score - moved.runs[-1].evaluation.score
    assert trained["runs"][-1]["over_baseline"]["gain"] == pytest.approx(gain, rel=1e-4)
    assert trained["trend"]["gain"] == pytest.approx(gain / 2, rel=1e-4)
    assert "improving" in moved.trend_in_words
    assert moved.baseline is moved.runs[-1]
    assert moved.gain(moved.runs[0]).verdict == "worse"
