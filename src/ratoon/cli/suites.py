"""The ``suites`` command, and what ``eval`` shows."""

from functools import partial
from typing import TYPE_CHECKING, Annotated

import ratoon
from ratoon.cli.running import Json, Settings, Stop, Switch, run, stated
from ratoon.cli.tables import show_confusion, show_line, show_table
from ratoon.workflows.settings.exam import ExamConfig

if TYPE_CHECKING:
    from ratoon import EvalResult, SuitesResult
    from ratoon.evaluation.dumps import Dump


def suites(
    name: str | None = None,
    /,
    *,
    save: Switch = False,
    as_json: Json = False,
    stop: Stop = None,
    settings: Annotated[ExamConfig | None, Settings] = None,
) -> int:
    """Save problems as a suite that never changes, or list the suites with their scores.

    Example: `ratoon suites nightly --save --task should-respond --eval-size 100`

    Score a suite with `ratoon eval --suite nightly`, which also takes the flags of the model.

    Args:
        name: Show this suite's runs and their trend. By default all suites are listed.
        save: Keep the problems that `eval` would score with these settings, under NAME.
    """
    given = {**stated(settings), "stop": stop}
    work = partial(ratoon.suites, name, save=save, **given)
    return run(lambda p: work(progress=p), _show_all if name is None else _show_one, as_json)


def show_evaluation(result: "EvalResult") -> None:
    evaluation, past = result.evaluation, result.history
    show_confusion(evaluation)
    show_table(result.slice_table())
    score = evaluation.describe(evaluation.estimate)
    failures = f", with {evaluation.failure_rate:.1%} failed" if evaluation.failed else ""
    show_line(f"{evaluation.metric.capitalize()} (95% interval): {score}{failures}")
    for sentence in result.baselines:
        show_line(sentence)
    repeated = len({trial.problem for trial in evaluation.trials}) < len(evaluation.trials)
    counted = "Rollouts" if repeated else "Problems"
    show_line(f"{counted}: {evaluation.n} scored, {evaluation.failed} without a score")
    if evaluation.valid_format is not None:
        show_line(f"Valid format: {evaluation.valid_format:.1%}")
    if past:
        show_line(past.last_in_words)
        show_line(past.trend_in_words)
    if result.dump:
        _show_dump(result.dump, repeated)


def _show_dump(dump: "Dump", repeated: bool) -> None:
    show_line(f"Dump: {dump.folder}")
    for name, rows in dump.rows.items():
        note = ""
        if left_out := dump.left_out.get(name):
            note = f"; {left_out} more were repeated, cut off or unfit to train on"
        elif name == "preferences" and not repeated:
            note = "; pairs need --samples"
        show_line(f"  {name}.jsonl: {rows} rows{note}")


def _show_one(result: "SuitesResult") -> None:
    (suite,) = result.suites
    show_line(f"Suite {suite.name}: {suite.problems} problems of {suite.task}, by {suite.metric}.")
    if suite.runs:
        show_table(suite.table())
        show_line(suite.trend_in_words)
    else:
        show_line(f"It has no run yet. Score it with: ratoon eval --suite {suite.name}")


def _show_all(result: "SuitesResult") -> None:
    if not result.suites:
        show_line("No suite is saved yet. Save one with: ratoon suites NAME --save --task TASK")
        return
    rows = [["Suite", "Task", "Problems", "Runs", "Last score (95% interval)", "Trend"]]
    for suite in result.suites:
        last = suite.runs[-1].evaluation if suite.runs else None
        score = last.describe(last.estimate) if last else "-"
        sizes = map(str, (suite.problems, len(suite.runs)))
        rows.append([suite.name, suite.task, *sizes, score, suite.direction or "-"])
    show_table(rows)
