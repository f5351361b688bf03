"""The commands that score and compare models."""

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import ratoon
from ratoon.cli.terminal import Json, Switch, run, show_labels, show_table, takes

if TYPE_CHECKING:
    from ratoon.commands.evaluate import EvalResult
    from ratoon.commands.suites import SuitesResult
    from ratoon.evaluation.compare_result import CompareResult
    from ratoon.evaluation.dumps import Dump


@takes("ratoon.evaluation.settings:EvalConfig")
def evaluate(*, as_json: Json = False, **settings: Any) -> int:
    """Score a model or an adapter, with a 95% interval.

    Example:
      ratoon eval --task should-respond --adapter runs/first

    With --suite, the score is kept, and held against the suite's baseline.
    """
    return run(lambda p: ratoon.evaluate(progress=p, **settings), _show_score, as_json)


def _show_score(result: "EvalResult") -> None:
    evaluation, past = result.evaluation, result.history
    show_labels(evaluation)
    show_table(result.slice_table())
    score = evaluation.describe(evaluation.estimate)
    failures = f", with {evaluation.failure_rate:.1%} failed" if evaluation.failed else ""
    print(f"{evaluation.metric.capitalize()} (95% interval): {score}{failures}")
    for sentence in result.baselines:
        print(sentence)
    repeated = len({trial.problem for trial in evaluation.trials}) < len(evaluation.trials)
    counted = "Rollouts" if repeated else "Problems"
    print(f"{counted}: {evaluation.n} scored, {evaluation.failed} without a score")
    if evaluation.valid_format is not None:
        print(f"Valid format: {evaluation.valid_format:.1%}")
    if past:
        print(past.last_in_words)
        print(past.trend_in_words)
    if result.dump:
        _show_dump(result.dump, repeated)


def _show_dump(dump: "Dump", repeated: bool) -> None:
    print(f"Dump: {dump.folder}")
    for name, rows in dump.rows.items():
        note = ""
        if left_out := dump.left_out.get(name):
            note = f"; {left_out} more were repeated, cut off or unfit to train on"
        elif name == "preferences" and not repeated:
            note = "; pairs need --samples"
        print(f"  {name}.jsonl: {rows} rows{note}")


@takes("ratoon.evaluation.settings:CompareConfig")
def compare(a: str, b: str, /, *, as_json: Json = False, **settings: Any) -> int:
    """Test whether B is better than A, on the same problems with the same randomness.

    Example:
      ratoon compare base runs/first --task should-respond

    Args:
        a: The baseline: the folder of a run, an adapter or a model, a hub name, `base` for the
            other side's base model, a version like `default@3` or `default@live`, or an endpoint
            like `http://localhost:8080/v1#MODEL`, whose key is RATOON_KEY_A.
        b: The candidate, which the verdict is about. An endpoint's key is RATOON_KEY_B.
    """
    return run(lambda p: ratoon.compare(a, b, progress=p, **settings), _show_compare, as_json)


def _show_compare(result: "CompareResult") -> None:
    from ratoon.store.history import model_label

    a, b = (replace(side, name=model_label(side.name)) for side in (result.a, result.b))
    labelled = replace(result, a=a, b=b)
    show_table(labelled.table())
    print(labelled.in_words)


@takes("ratoon.evaluation.settings:EvalSetConfig")
def suites(
    name: str | None = None, /, *, save: Switch = False, as_json: Json = False, **settings: Any
) -> int:
    """Save problems as a suite that never changes, or list the suites with their scores.

    Example:
      ratoon suites nightly --save --task should-respond --eval-size 100

    Score a suite with `ratoon eval --suite nightly`, which also takes the flags of the model.

    Args:
        name: Show this suite's runs and their trend. By default all suites are listed.
        save: Keep the problems that `eval` would score with these settings, under NAME.
    """
    work = partial(ratoon.suites, name, save=save, **settings)
    return run(lambda p: work(progress=p), _show_all if name is None else _show_one, as_json)


def _show_one(result: "SuitesResult") -> None:
    (suite,) = result.suites
    print(f"Suite {suite.name}: {suite.problems} problems of {suite.task}, by {suite.metric}.")
    if suite.runs:
        show_table(suite.table())
        print(suite.trend_in_words)
    else:
        print(f"It has no run yet. Score it with: ratoon eval --suite {suite.name}")


def _show_all(result: "SuitesResult") -> None:
    if not result.suites:
        print("No suite is saved yet. Save one with: ratoon suites NAME --save --task TASK")
        return
    rows = [["Suite", "Task", "Problems", "Runs", "Last score (95% interval)", "Trend"]]
    for suite in result.suites:
        last = suite.runs[-1].evaluation if suite.runs else None
        score = last.describe(last.estimate) if last else "-"
        sizes = map(str, (suite.problems, len(suite.runs)))
        rows.append([suite.name, suite.task, *sizes, score, suite.direction or "-"])
    show_table(rows)
