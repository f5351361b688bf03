"""How captured calls become groups, for `train` as for `watch`."""

from datetime import timedelta

import pytest

import ratoon
from ratoon.store.captures import Capture
from ratoon.store.store import Store
from tests.continual.watching import LONG_AGO, capture
from tests.training.test_offline_runs import plan_of


@pytest.fixture
def logs(tiny_model, tmp_path):
    return {"task": "logs", "model": tiny_model, "database_url": f"sqlite:///{tmp_path / 'db'}"}


def prompts(plan, split):
    return [
        sorted(recording.calls[0].chat.messages[0]["content"] for recording in problem.recordings)
        for problem in plan.problems[split]
    ]


def test_one_attempt_at_each_prompt_gives_groups_and_the_latest_calls_are_the_test(logs):
    capture(logs, 0, 50)
    plan = plan_of(logs)

    assert [len(group) for group in prompts(plan, "train")] == [8] * 5
    assert prompts(plan, "test") == [[f"Q0.{number}" for number in range(40, 50)]]


def test_attempts_at_one_scenario_or_prompt_stay_together(logs):
    calls = [("same", None), ("a1", "a"), ("lone", "b"), ("same", None), ("other", None)]
    calls += [("a2", "a"), ("z1", "z"), ("z2", "z"), ("z3", "z")]
    with Store(logs["database_url"]) as store:
        for number, (prompt, scenario) in enumerate(calls):
            time = LONG_AGO + timedelta(seconds=number if prompt != "a2" else 99)
            messages = [{"role": "user", "content": prompt}]
            call = Capture(messages=messages, reply=str(number), time=time, scenario=scenario)
            store.captures.reward(number, call=store.captures.add(call))
    plan = plan_of(logs)

    assert prompts(plan, "train") == [["same", "same"], ["a1", "a2"], ["lone"]]
    assert prompts(plan, "test") == [["z1", "z2", "z3"], ["other"]]


def test_one_scenario_for_all_calls_can_still_be_split(logs):
    capture(logs, 0, 80, scenario="support")
    plan = plan_of(logs)
    assert (len(plan.problems["train"]), len(plan.problems["test"])) == (8, 2)


def test_a_window_of_calls_beyond_the_limit_keeps_its_latest(logs):
    ids = capture(logs, 0, 12)
    (window,) = ratoon.windows(database_url=logs["database_url"], max_trajectories=5).windows
    assert window.ready == ids[-5:]
    assert window.left_out == {"beyond --max-trajectories 5": 7}
