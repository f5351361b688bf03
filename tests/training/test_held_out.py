"""A score is never passed off as unseen when it is not."""

import pytest

import ratoon


class Listed(ratoon.Task):
    def __init__(self, **splits):
        self.splits = splits

    def problems(self, split):
        return self.splits.get(split, [])

    async def play(self, problem, policy):
        return 1.0


@pytest.mark.parametrize(
    ("trained", "tested"),
    [
        (ratoon.Problem("a", {"x": 1}), ratoon.Problem("a", {"x": 1})),
        (ratoon.Problem("a", family="f"), ratoon.Problem("b", family="f")),
    ],
)
def test_a_task_that_tests_on_its_training_problems_is_refused(tiny_model, trained, tested):
    with pytest.raises(ratoon.TaskError, match="also among the training"):
        ratoon.dry_run(task=Listed(train=[trained], test=[tested]), model=tiny_model)


def test_scoring_the_training_file_says_that_it_flatters(sft_run, chats, caplog):
    ratoon.evaluate(task="chat", data=chats, adapter=sft_run.adapter, split="test")
    assert "flatters" not in caplog.text

    result = ratoon.evaluate(task="chat", data=chats, adapter=sft_run.adapter)

    assert result.evaluation.n == 30
    assert "flatters" in caplog.text


def test_balanced_accuracy_without_predictions_is_an_error_and_not_zero(tiny_model):
    task = Listed(test=[ratoon.Problem("a", label="yes")])
    task.metric = "balanced accuracy"

    with pytest.raises(ratoon.TaskError, match="prediction"):
        ratoon.evaluate(task=task, model=tiny_model)
