"""Functions that were written for TRL's `GRPOTrainer`."""

import asyncio
import math
from functools import partial

import numpy as np
import pytest

import ratoon
from ratoon import Episode, Outcome, Reward, TaskError, Turn
from ratoon.rewards import trl
from ratoon.tasks.chat import ChatTask
from ratoon.tasks.dataset import Files
from tests.runs import write_jsonl

ASKED = [{"role": "user", "content": "2 + 2?"}]
REPLIES = {"4": (1, 2), "five": (3, 4, 2)}


@pytest.fixture
def task(tmp_path):
    def make(*functions, rows=({"prompt": "2 + 2?", "answer": "4"},)):
        rewards = [f if isinstance(f, Reward) else Reward(f.__name__, f) for f in functions]
        return ChatTask(Files(None, write_jsonl(tmp_path / "rows.jsonl", rows)), rewards)

    return make


def outcomes(task, replies=REPLIES):
    """Those of a group that gives these replies to the first problem."""
    problem = task.problems("test")[0]

    async def play(text, tokens):
        async def policy(*_):
            return ratoon.Reply(text)

        messages = (*problem.row["messages"], ratoon.Reply(text).message)
        return Episode((Turn((), tokens),), messages, await task.play(problem, policy))

    async def group():
        return await task.score_group(problem, [await play(*pair) for pair in replies.items()])

    return asyncio.run(group())


def giving(*scores, name="fixed", weight=1.0):
    return Reward(name, lambda completions, **_: list(scores), weight)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda completions, **kwargs: 0, True),
        (lambda prompts, completions, answer, **kwargs: 0, True),
        (lambda completion_ids, **kwargs: 0, True),
        (lambda **kwargs: 0, True),
        (lambda completions, answer: 0, True),
        (partial(lambda completions, scale, **kwargs: 0, scale=2), True),
        (lambda messages, reply, row: 0, False),
        (lambda prompts, completion, row: 0, False),
        (lambda messages, reply, row, **kwargs: 0, False),
        (lambda *args, **kwargs: 0, False),
    ],
)
def test_the_signature_tells_the_two_kinds_apart(function, expected):
    assert trl.is_trl(function) is expected


@pytest.mark.parametrize(
    ("prompt", "completions"),
    [
        ("2 + 2?", ["4", "five"]),
        (ASKED, [[{"role": "assistant", "content": text}] for text in REPLIES]),
    ],
)
def test_a_function_gets_its_group_in_the_form_of_the_rows_prompt(task, prompt, completions):
    given = {}

    def spy(**kwargs):
        given.update(kwargs)
        return [0, 0]

    outcomes(task(spy, rows=[{"prompt": prompt, "answer": "4"}, {"prompt": "Hi", "tests": [1]}]))

    assert (given["prompts"], given["completions"]) == ([prompt] * 2, completions)
    assert given["completion_ids"] == [[1, 2], [3, 4, 2]]
    assert (given["answer"], given["tests"]) == (["4", "4"], [None, None])


def test_async_functions_arrays_and_logged_metrics_work(task):
    async def right(prompts, completions, answer, log_metric, log_extra, **kwargs):
        log_metric("longest", max(map(len, completions)))
        log_extra("answer", answer)
        return np.array(completions) == np.array(answer)

    assert outcomes(task(right)) == [
        Outcome(1.0, {"right": 1.0, "longest": 4.0}),
        Outcome(0.0, {"right": 0.0, "longest": 4.0}),
    ]


@pytest.mark.parametrize("nothing", [None, math.nan])
def test_a_function_that_does_not_apply_leaves_the_others_and_none_at_all_is_no_score(
    task, nothing
):
    both = task(giving(nothing, nothing), giving(3, nothing, name="other", weight=0.5))

    assert outcomes(both) == [Outcome(1.5, {"other": 3.0}), Outcome(None, {})]


def test_none_from_a_function_of_ratoons_own_kind_is_still_no_score(task):
    def own(messages, reply, row):
        return 2 if reply == row["answer"] else None

    assert [outcome.reward for outcome in outcomes(task(own, giving(1, 1)))] == [3, None]


def test_the_trainer_state_follows_the_clock():
    row = {"messages": ASKED, "tools": (), "fields": {}}

    with trl.at(trl.Clock(step=3, steps=10, batch_size=4)):
        state = trl.arguments(row, [], size=8)["trainer_state"]

    assert (state.global_step, state.max_steps) == (3, 10)
    assert (state.epoch, state.num_train_epochs) == (1.5, 5)
    assert trl.clock().step == 0


def test_answers_from_an_endpoint_have_no_token_ids_to_count(task):
    def short(completion_ids, **kwargs):
        return [-len(ids) for ids in completion_ids]

    with pytest.raises(TaskError, match="it takes 'completion_ids'"):
        outcomes(task(short), {"4": ()})


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda completions, solution, **_: 0, "takes 'solution', and there are only .*answer"),
        (lambda completions, **_: 1.0, "a score for each of its 2 completions, not 1.0"),
        (lambda completions, **_: [1.0], "a score for each of its 2 completions"),
        (lambda completions, **_: ["1", "0"], "finite number or None"),
        (lambda completions, **_: [c[0]["content"] for c in completions], "plain text has strings"),
    ],
)
def test_a_function_that_cannot_work_is_refused_before_the_model_loads(task, function, cause):
    with pytest.raises(TaskError, match=cause):
        asyncio.run(task(function).check())


def test_the_rows_of_other_rewards_are_as_stored_runs_have_them(task):
    (problem,) = task(lambda messages, reply, row: 0).problems("test")

    assert problem.row == {"messages": tuple(ASKED), "tools": (), "fields": {"answer": "4"}}


def test_a_run_learns_from_one_and_tells_it_the_step(tiny_model, tmp_path):
    seen = []

    def high(completion_ids, trainer_state, **kwargs):
        seen.append((trainer_state.global_step, trainer_state.max_steps))
        return [ids[0] / 259 for ids in completion_ids]

    data = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": f"Q{n}"} for n in range(30)])
    settings = {"model": tiny_model, "precision": "float32", "max_tokens": 1, "lr": 0.01}
    run = ratoon.train(
        task="chat", data=data, reward=high, steps=6, output=tmp_path / "run", **settings
    )

    assert run.after > run.before
    assert set(seen) == {(0, 1)} | {(step, 6) for step in range(6)}
