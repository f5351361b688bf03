"""The rows of a user's own task are held out by what they ask."""

import pytest

from ratoon.core.errors import DataError
from ratoon.core.seeds import fingerprint
from ratoon.tasks.dataset import Files
from ratoon.tasks.own import FunctionTask
from tests.runs import write_jsonl


@pytest.fixture
def split(tmp_path):
    def split(rows, held_out=None, **columns):
        eval_data = held_out and write_jsonl(tmp_path / "eval.jsonl", held_out)
        files = Files(write_jsonl(tmp_path / "data.jsonl", rows), eval_data, columns=columns)
        task = FunctionTask(None, files)
        return task.problems("train"), task.problems("test")

    return split


def values(problems, name):
    return {problem.row[name] for problem in problems}


@pytest.mark.parametrize(
    ("name", "other", "columns"),
    [
        ("prompt", "batch", {}),
        ("Question", "batch", {}),
        ("text", "batch", {}),
        ("board", "sampleId", {}),
        ("board", "batch", {"prompt": "board"}),
    ],
)
def test_no_test_prompt_is_a_training_one(split, name, other, columns):
    rows = [{"id": n, name: f"Q {n % 20}", "answer": n, other: n} for n in range(100)]
    train, test = split(rows, **columns)
    assert len(test) == 20
    assert not values(train, name) & values(test, name)
    assert values(split(rows[::-1], **columns)[1], name) == values(test, name)


def test_a_prompt_of_the_eval_data_is_left_out_of_training(split):
    train, _ = split([{"id": n, "prompt": f"Q{n}"} for n in range(3)], [{"id": 9, "prompt": "Q1"}])
    assert values(train, "prompt") == {"Q0", "Q2"}


@pytest.mark.parametrize("name", ["board", "answer"])
def test_rows_under_one_template_are_held_out_singly_only_if_the_user_says_so(split, name):
    rows = [{"prompt": "Guess.", name: n} for n in range(50)]
    with pytest.raises(DataError, match="--columns prompt=NAME"):
        split(rows)
    _, test = split(rows, prompt="")
    assert (len(test), values(test, "prompt")) == (10, {"Guess."})


def test_a_row_whose_prompt_is_its_own_is_held_out_by_its_content(split):
    """Saved runs resume only on the same split."""
    train, _ = split([{"id": n, "prompt": f"Q{n}"} for n in range(9)])
    assert all(problem.family == fingerprint(problem.row) for problem in train)
