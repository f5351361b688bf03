"""What the terminal shows: results on stdout, and progress and notices on stderr."""

import json
import logging
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from typing import TYPE_CHECKING, Annotated, Any, Protocol, TypeVar

from cyclopts import Parameter
from rich import box
from rich import progress as rich_progress
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ratoon.core.progress import Progress, printable

if TYPE_CHECKING:
    from ratoon.evaluation.results import Evaluation
    from ratoon.evaluation.statistics import Estimate

SECONDS_BETWEEN_LINES = 10

stdout = Console(markup=False, emoji=False, highlight=False, color_system=None)

_PARTS = {"stake": "Bet size", "trades_per_turn": "Trades a turn"}


Json = Annotated[
    bool, Parameter(name="--json", negative=(), help="Print the result as one JSON object.")
]

Switch = Annotated[bool, Parameter(negative=())]


class _Console(Console):
    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str(printable(text), **options)


stderr = _Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


@contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """Keep what a user's task prints, or the programs that it starts, out of the result."""
    sys.stdout.flush()
    original = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(original, 1)
        os.close(original)


class Notices(logging.Handler):
    """Shows a log to the user."""

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            stderr.print(f"Warning: {self.format(record)}", style="yellow")
        else:
            stderr.print(self.format(record))


class Display:
    """A `Progress`: live bars on a terminal, and a line now and then in a log.

    Between activities it leaves the terminal to the bars of downloads and of loading weights.
    """

    def __init__(self, bars: rich_progress.Progress) -> None:
        self._bars = bars
        self._tasks: dict[str, rich_progress.TaskID] = {}
        self._printed = 0.0

    def __call__(self, activity: str, done: int, total: int, detail: str = "") -> None:
        activity, detail = printable(activity), printable(detail)
        if activity not in self._tasks:
            self._bars.start()
            self._tasks[activity] = self._bars.add_task(activity, completed=done, detail="")
        self._bars.update(self._tasks[activity], completed=done, total=total, detail=detail)
        if done == total:
            self._bars.remove_task(self._tasks.pop(activity))
        if not self._tasks:
            self._bars.stop()
        overdue = time.monotonic() - self._printed > SECONDS_BETWEEN_LINES
        if done == total or (overdue and not stderr.is_terminal):
            stderr.print(f"{activity} {done}/{total}  {detail}".rstrip())
            self._printed = time.monotonic()


@contextmanager
def showing_progress() -> Iterator[Display]:
    """Show progress while the block runs."""
    bars = rich_progress.Progress(
        rich_progress.TextColumn("{task.description}", markup=False),
        rich_progress.BarColumn(bar_width=20),
        rich_progress.MofNCompleteColumn(),
        rich_progress.TimeRemainingColumn(),
        rich_progress.TextColumn("{task.fields[detail]}", markup=False),
        console=stderr,
        transient=True,
        refresh_per_second=2,
        speed_estimate_period=300,
        disable=not stderr.is_terminal,
    )
    try:
        yield Display(bars)
    finally:
        bars.stop()


def show_standings(title: str, results: Mapping[str, "Evaluation"]) -> None:
    """A row for each of several policies, with how it bets if it trades."""
    first = next(iter(results.values()))
    columns = _PARTS if first.metric == "mean profit" else {}
    rows = [[title, f"{first.metric.capitalize()} (95% interval)", *columns.values()]]
    for name, result in results.items():
        habits = map(_briefly, map(result.parts.get, columns))
        rows.append([name, result.describe(result.estimate), *habits])
    show_table(rows)


def _briefly(mean: "Estimate | None") -> str:
    if mean is None:
        return "-"
    margin = f" ± {mean.interval[1] - mean.value:.2f}" if mean.interval else ""
    return f"{mean.value:.2f}{margin}"


def show_labels(evaluation: "Evaluation") -> None:
    from ratoon.evaluation.breakdowns import label_tables  # SciPy would slow --help

    for rows in label_tables(evaluation).values():
        show_table(rows)


def show_table(rows: Sequence[Sequence[str]]) -> None:
    """The first row is the header. Without one, nothing is shown."""
    if not rows:
        return
    table = Table(*map(printable, rows[0]), box=box.SIMPLE_HEAD, pad_edge=False)
    for column in table.columns:
        column.overflow = "fold"
    for row in rows[1:]:
        table.add_row(*map(printable, row))
    stdout.print(table)


class Result(Protocol):
    @property
    def refused(self) -> tuple[str, ...]: ...

    def summary(self) -> dict[str, Any]: ...


F = TypeVar("F", bound=Callable[..., int])
R = TypeVar("R", bound=Result)


def takes(settings: str) -> Callable[[F], F]:
    """Give a command a flag for each field of a `Settings` class, named as ``module:class``.

    The class is imported only for the command that is run, and checks the flags in the library.
    """

    def mark(command: F) -> F:
        vars(command)["settings"] = settings
        return command

    return mark


def run(
    work: Callable[[Progress], R],
    show: Callable[[R], None],
    as_json: bool,
    failed: Callable[[R], object] = lambda _: False,
) -> int:
    """Do the work with progress on stderr, print its result, and return the exit code."""
    with stdout_to_stderr(), showing_progress() as progress:
        result = work(progress)
    if as_json:
        print(json.dumps(result.summary()))
    else:
        show(result)
    if result.refused:
        stderr.print(f"Records refused, as listed above: {len(result.refused)}.", style="yellow")
    return 1 if result.refused or failed(result) else 0
