"""`forget`, and the retention period of a server or a recorder."""

import logging
import threading
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from ratoon.continual.takeover.traffic import survey
from ratoon.core.errors import ConfigError, describe
from ratoon.core.progress import Progress, no_progress
from ratoon.store import forgetting
from ratoon.store.database import LOCAL_URL, StoreError
from ratoon.store.provenance import Traces, trace
from ratoon.store.records import KIND_INFIX
from ratoon.store.settings import ForgetConfig
from ratoon.store.store import Store, open_database

logger = logging.getLogger(__name__)

MOST_EXPIRED = 10_000
"""The trajectories that expire in one pass, for which stopping a server may have to wait."""


@dataclass(frozen=True)
class ForgetResult:
    """What was deleted, or in a dry run would be, and what still holds it or learned from it."""

    store: str
    dry_run: bool
    calls: int
    """Captured calls."""
    imported: int
    """Imported trajectories."""
    undated: int
    """Imported trajectories that stay because their age is unknown."""
    suites: Mapping[str, int]
    """How many problems were taken out of each saved suite."""
    traces: Traces
    refused: tuple[str, ...]
    """A message for each record that stays because its user cannot be read."""
    kinds: tuple[str, ...] = ()
    """The kinds of call that only these users made, whose fixed text is deleted too."""
    residue: str | None = None
    """Why the database's files may still hold the words, and what to do about it."""
    failed: bool = False
    """Whether a SQLite file could not be cleared."""

    def summary(self) -> dict[str, Any]:
        traces = self.traces
        return {name: value for name, value in vars(self).items() if name != "traces"} | {
            "versions": [version._asdict() for version in traces.versions],
            "open_rounds": [{"name": name, "round": n} for name, n in traces.open_rounds],
            "run_folders": [str(folder) for folder in traces.run_folders],
        }

    @property
    def in_words(self) -> str:
        did = "Would delete" if self.dry_run else "Deleted"
        lines = [
            f"{did} from {self.store}: captured calls {self.calls}, "
            f"imported trajectories {self.imported}.",
            *(f"{did} from the suite {name}: problems {n}." for name, n in self.suites.items()),
            *(f"{did} the fixed text of {name}, which has no other calls." for name in self.kinds),
            *_cannot_be_erased(self.traces),
        ]
        if self.undated:
            lines.append(f"Imported trajectories that stay, as they have no time: {self.undated}.")
        return "\n".join([*lines, *filter(None, [self.residue])])


def _cannot_be_erased(traces: Traces) -> Iterator[str]:
    lists = {
        "Versions that were trained or tested on them, or descend from one, and may repeat them": [
            f"{v.name}@{v.version} ({v.status})" for v in traces.versions if v.certain
        ],
        "Versions that may have been trained on them, of which no record is left": [
            f"{v.name}@{v.version} ({v.status})" for v in traces.versions if not v.certain
        ],
        "Rounds under way, whose versions will have learned from them": [
            f"round {number} of {name}" for name, number in traces.open_rounds
        ],
        "Run folders that may hold their words, or weights trained on them, for you to delete": [
            str(folder) for folder in traces.run_folders
        ],
    }
    for heading, items in lists.items():
        if items:
            yield "\n  ".join([f"{heading}:", *items])


def forget(
    *, dry_run: bool = False, progress: Progress = no_progress, **settings: Any
) -> ForgetResult:
    """Delete trajectories by user or age, and name the versions and runs that learned from them.

    Nothing links those to a user afterwards, so keep the result.

    Args:
        dry_run: Only say what would happen.
        progress: Is told how far the work has come.
        **settings: Those of `ForgetConfig`. Given ``user`` and ``older_than_days``, both must hold.

    Example:
        >>> ratoon.forget(user="ada", dry_run=True).summary()["versions"]
    """
    config = ForgetConfig.read(settings)
    if not (config.user or config.older_than_days):
        raise ConfigError("Say what to forget, with --user, --older-than-days or both.")
    with closing(open_database(config, must_exist=True)) as store:
        if not isinstance(store, Store):
            raise ConfigError(
                f"{store.name} is {store.owner}'s database, from which Ratoon never deletes. "
                f"Calls that were captured beside it are in --database-url {LOCAL_URL}."
            )
        if not store.version:  # "nothing to delete" would be taken for an answer
            raise StoreError(f"There is no store in {store.name}. Give its --database-url.")
        before = _ago(config.older_than_days) if config.older_than_days else None
        found = forgetting.find(store, config.user, before, progress)
        for message in found.refused:
            logger.warning("%s", message)
        own = _kinds_of(store, found) if config.user else ()
        for name in () if dry_run else own:
            forgetting.erase_kind(store, name)
            if (state := store.registry.state(name)).live:
                store.registry.withdraw(name, {"reasons": ["Its calls are forgotten."]}, ends=state)
        result = replace(_erase(store, found, config.runs, progress, dry_run=dry_run), kinds=own)
        if dry_run:
            return result
        # Even if nothing was found, so that repeating the command finishes an interrupted one.
        progress("Clearing the database's files", 0, 1)
        residue = forgetting.scrub(store, vacuum=config.vacuum)
        progress("Clearing the database's files", 1, 1)
        return replace(result, residue=residue, failed=bool(residue and store.tables.database.file))


def _kinds_of(store: Store, found: forgetting.Found) -> tuple[str, ...]:
    """The trained kinds that no other call fits, whose fixed text may thus be these users' own."""
    trained = {done.name for done in store.ledger.rounds() if KIND_INFIX in done.name}
    servers, gone = {name.rpartition(KIND_INFIX)[0] for name in trained}, set(found.captured)
    return tuple(
        kind.name
        for server in sorted(servers)
        for kind in survey(store, server).kinds
        if kind.name in trained and kind.calls and all(c.trajectory in gone for c in kind.calls)
    )


def _ago(days: float) -> datetime:
    return datetime.now(UTC) - timedelta(days=days)


def _erase(
    store: Store, found: forgetting.Found, runs: Path, progress: Progress, *, dry_run: bool = False
) -> ForgetResult:
    suites = forgetting.suite_problems(store, found)
    result = ForgetResult(
        *(store.name, dry_run, found.calls, len(found.imported), found.undated),
        suites={name: len(problems) for name, problems in suites.items()},
        traces=trace(store, found, runs),
        refused=tuple(found.refused),
    )
    if dry_run:
        return result
    try:
        for name, problems in suites.items():
            forgetting.trim_suite(store, name, problems)
        forgetting.delete(store, found, progress)
        return replace(result, traces=trace(store, found, runs))  # a round may have begun since
    except BaseException:  # another try could not trace those that are gone already
        for lines in _cannot_be_erased(result.traces):
            logger.warning("%s", lines)
        raise


@contextmanager
def retention(
    store: Store, name: str, days: float | None, runs: Path = Path("runs")
) -> Iterator[None]:
    """While the block runs, delete a model's captured calls once they are ``days`` old."""
    if days is None:
        yield
        return
    done = threading.Event()
    seconds = min(max(timedelta(days=days).total_seconds() / 24, 1), 3600)

    def keep_expiring() -> None:
        while True:
            try:
                has_more = _expire(store, name, days, runs)
            except Exception as error:  # the calls must expire whatever went wrong this once
                logger.warning("Old calls are not deleted yet. %s", describe(error))
                has_more = False
            if done.wait(0 if has_more else seconds):
                return

    thread = threading.Thread(target=keep_expiring, name="ratoon-retention", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def _expire(store: Store, name: str, days: float, runs: Path) -> bool:
    """Make one pass, and return whether more may be due."""
    found = forgetting.find_expired(store, name, _ago(days), MOST_EXPIRED)
    if not found.captured:
        return False
    result = _erase(store, found, runs, no_progress)
    result = replace(result, residue=forgetting.scrub(store, vacuum=False))
    # A program that has not set up logging shows only warnings, and these are said only once.
    level = logging.WARNING if result.suites or result.traces != Traces() else logging.INFO
    logger.log(level, "Calls older than %g days have expired. %s", days, result.in_words)
    return len(found.captured) == MOST_EXPIRED
