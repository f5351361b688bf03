"""The commands that import, list, score and write logs."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, get_args

from cyclopts import Parameter

import ratoon
from ratoon.cli.terminal import Json, Switch, run, show_table, takes
from ratoon.core.progress import printable
from ratoon.core.trajectories import OutcomeName

if TYPE_CHECKING:
    from ratoon.commands.dataset import DatasetResult
    from ratoon.commands.score import ScoredCohort, ScoreResult
    from ratoon.commands.store import ImportResult, MigrateResult, WindowsResult

_TOTALS = {
    "import": "Read {read}: {imported} imported into {store}, {duplicates} there already, "
    "{rejected} refused.",
    "dry-run": "Read {read}: {imported} would be imported into {store}, {duplicates} there "
    "already, {rejected} refused. Nothing was written.",
    "check": "Read {read}: {duplicates} match their rows in {store}, {rejected} do not.",
}

_LATEST_COHORTS = 12
_ROWS_AT_EACH_END = 8
_FIRST_PARTS = ("judge", *get_args(OutcomeName), "pnl")

_REWARDS = {
    "judge": "The reward is the judge's score by the {} rubric. The rule parts are for comparison.",
    "rules": "The reward weighs the rule parts as {} does.",
    "outcome": "The reward is the recorded outcome. The rule parts, of {}, are for comparison.",
}

_NAMES_SHOWN = 8


@takes("ratoon.store.settings:StoreConfig")
def import_logs(
    *paths: Path,
    source: Path | None = None,
    dry_run: Switch = False,
    check: Switch = False,
    babylon: Switch = False,
    verbose: Switch = False,
    as_json: Json = False,
    **settings: Any,
) -> int:
    """Put agents' logs into the store. It is safe to repeat.

    Example:
      ratoon import logs/ --dry-run

    Args:
        paths: Files or folders of logs.
        source: A folder of logs. Without any path, ./training-data-output.
        dry_run: Say what would happen, and write nothing.
        check: Compare each record with its stored row, and write nothing.
        babylon: Write to the table of Babylon's own database.
        verbose: Say what became of each record.
    """
    return run(
        lambda progress: ratoon.import_logs(
            *paths,
            *filter(None, [source]),
            dry_run=dry_run,
            check=check,
            babylon=babylon,
            verbose=verbose,
            progress=progress,
            **settings,
        ),
        _show_import,
        as_json,
    )


@takes("ratoon.store.settings:ForgetConfig")
def forget(*, dry_run: Switch = False, as_json: Json = False, **settings: Any) -> int:
    """Delete trajectories by user or age, and name the versions and runs that learned from them.

    Examples:
      ratoon forget --user ada --dry-run
      ratoon forget --older-than-days 90

    Args:
        dry_run: Say what would happen, and delete nothing.
    """
    return run(
        lambda p: ratoon.forget(dry_run=dry_run, progress=p, **settings),
        lambda result: print(printable(result.in_words)),
        as_json,
        failed=lambda result: result.failed,
    )


@takes("ratoon.store.settings:StoreConfig")
def migrate(*, as_json: Json = False, **settings: Any) -> int:
    """Create the store's tables, or upgrade those of an older release.

    Example:
      ratoon migrate --database-url postgresql://localhost/ratoon
    """
    return run(lambda _: ratoon.migrate(**settings), _show_migration, as_json)


@takes("ratoon.store.settings:LogsConfig")
def windows(*, as_json: Json = False, **settings: Any) -> int:
    """List the windows that are ready to train on, and why the rest is not.

    Example:
      ratoon windows --lookback-hours 72 --min-agents 4
    """
    return run(lambda p: ratoon.windows(progress=p, **settings), _show_windows, as_json)


def _show_import(result: "ImportResult") -> None:
    print(_TOTALS[result.mode].format_map(result.summary()))
    if result.unfinished:
        print(f"Left out, as they are still being recorded: {result.unfinished}.")


def _show_migration(result: "MigrateResult") -> None:
    change = "already" if result.before == result.after else "now"
    print(f"The store {result.store} is {change} at version {result.after}.")


def _show_windows(result: "WindowsResult") -> None:
    from ratoon.store.selection import advice_on, describe_reasons

    rows = [
        [
            window.window_id,
            window.scenario_id or "",
            str(len(window.ready)),
            str(len(window.evaluation)),
            describe_reasons(window.left_out),
        ]
        for window in result.windows
    ]
    if rows:
        show_table([["Window", "Scenario", "Ready", "Evaluation", "Left out"], *rows])
    print(
        f"Trajectories in {result.source}: {result.ready} ready, {result.evaluation} for "
        f"evaluation, {result.left_out.total()} left out."
    )
    if not result.enough:
        print(f"Training needs at least {result.min_trajectories}.")
        if advice := advice_on(result.left_out):
            print(advice)


@takes("ratoon.commands.settings:ScoreConfig")
def score(
    *,
    whole: Annotated[bool, Parameter(name="--all", negative=())] = False,
    as_json: Json = False,
    **settings: Any,
) -> int:
    """Rank the trajectories of each window, and show every part of their rewards.

    Example:
      ratoon score --data examples/logs --archetype degen

    Args:
        whole: List every trajectory, and not only the best and worst of the latest windows.
    """
    return run(
        lambda p: ratoon.score(progress=p, **settings), partial(_show_score, whole=whole), as_json
    )


def _show_score(result: "ScoreResult", whole: bool) -> None:
    cohorts, counts = result.cohorts, result.counts
    shown = cohorts if whole else cohorts[-_LATEST_COHORTS:]
    for cohort in shown:
        print(_heading(cohort), *_table(cohort, whole), "", sep="\n")
    if len(shown) < len(cohorts):
        print(f"These are the last {len(shown)} groups. --all or --json lists every one.")
    total = sum(len(cohort.trajectories) for cohort in cohorts)
    print(f"Trajectories: {total}. Groups: {len(cohorts)}.")
    print(_REWARDS[result.method].format(printable(result.archetype.name)))
    if result.method == "judge":
        print("Judged: {judged} ({cached} cached). Without a score: {failures}.".format(**counts))


def _heading(cohort: "ScoredCohort") -> str:
    notes = [f"Window {cohort.window_id}"]
    notes += [f"scenario {cohort.scenario_id}"] if cohort.scenario_id else []
    notes += ["for evaluation"] if cohort.is_evaluation else []
    return printable(", ".join(notes))


def _table(cohort: "ScoredCohort", whole: bool) -> Iterator[str]:
    """Plain columns, since rich cuts cells to fit and takes seconds over thousands of rows."""
    names = dict.fromkeys(name for member in cohort.trajectories for name in member.parts)
    parts = [n for n in _FIRST_PARTS if n in names] + [n for n in names if n not in _FIRST_PARTS]
    rows = [["trajectory", "rank", "reward", *parts]]
    for member in cohort.trajectories:
        figures = [member.reward, *map(member.parts.get, parts)]
        cells = ["-" if figure is None else f"{figure:.2f}" for figure in figures]
        rows.append([printable(member.id), str(member.rank or "-"), *cells])
    lines = _align(rows)
    if not whole and (hidden := len(cohort.trajectories) - 2 * _ROWS_AT_EACH_END) > 1:
        lines[1 + _ROWS_AT_EACH_END : -_ROWS_AT_EACH_END] = [f"({hidden} more, which --all lists)"]
    return (f"  {line}" for line in lines)


def _align(rows: Sequence[Sequence[str]]) -> list[str]:
    first, *others = (max(map(len, column)) for column in zip(*rows, strict=True))
    return ["  ".join([row[0].ljust(first), *map(str.rjust, row[1:], others)]) for row in rows]


@takes("ratoon.tasks.logs.samples:DatasetConfig")
def dataset(*, as_json: Json = False, **settings: Any) -> int:
    """Write logs as chats, CSV, preference pairs, single calls, trajectories or corrections.

    Example:
      ratoon dataset --data examples/logs --format chat --output chats.jsonl
    """
    return run(lambda p: ratoon.write_dataset(progress=p, **settings), _show_dataset, as_json)


def _show_dataset(result: "DatasetResult") -> None:
    print(f"Rows written to {result.output}: {result.written}.")
    for name, value in result.diversity.items():
        if value:
            print(f"  {name.replace('_', ' '):<18}{_figures(value)}")


def _figures(value: Any) -> str:
    if not isinstance(value, dict):
        return f"{value:g}" if isinstance(value, float) else str(value)
    shown = [f"{name} {_figures(figure)}" for name, figure in value.items()]
    return ", ".join(shown[:_NAMES_SHOWN] + ["..."] * (len(shown) > _NAMES_SHOWN))
