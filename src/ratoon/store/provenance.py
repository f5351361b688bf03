"""Which versions, open rounds and run folders were trained or tested on some trajectories."""

import logging
import re
from collections.abc import Iterable, Iterator, Set
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

import sqlalchemy as sql

from ratoon.core.errors import RunError
from ratoon.core.seeds import fingerprint
from ratoon.store.forgetting import Found, batches
from ratoon.store.history import Model, Version
from ratoon.store.ledger import Round
from ratoon.store.runs import RunFolder
from ratoon.store.store import Store
from ratoon.store.tables import adapters, claims

logger = logging.getLogger(__name__)

_MARKS_FILE = "trained_on.json"
_MARK = re.compile(rb"trajectory:[0-9a-f]+")


def trajectory_marks(ids: Iterable[str]) -> set[str]:
    """What a run adds to ``trained_on.json``, which all weights that descend from it inherit."""
    return {f"trajectory:{fingerprint(key)}" for key in ids}


class Trained(NamedTuple):
    """A version that was trained or tested on the trajectories, or descends from one that was."""

    name: str
    version: int
    status: str
    certain: bool
    """False if it was trained on logs, and nothing says any longer on which."""


@dataclass(frozen=True)
class Traces:
    """What deleting trajectories cannot take back."""

    versions: tuple[Trained, ...] = ()
    open_rounds: tuple[tuple[str, int], ...] = ()
    """The model and the number of each round under way whose version would be another."""
    run_folders: tuple[Path, ...] = ()


def trace(store: Store, found: Found, runs: Path) -> Traces:
    """Search the registry, the ledger, the run folders that they name, and those in ``runs``."""
    return _Tracer(store, found).trace(runs) if found.ids else Traces()


class _Tracer:
    def __init__(self, store: Store, found: Found) -> None:
        self._store, self._found = store, found
        self._ids = set(found.ids)
        self._marks = trajectory_marks(self._ids)

    def trace(self, runs: Path) -> Traces:
        registry, rounds = self._store.registry, self._store.ledger.rounds()
        # Versions are read last, so that the history names none that they lack.
        histories = {name: tuple(registry.history(name)) for name in registry.names()}
        models = {n: Model(n, tuple(registry.versions(n)), past) for n, past in histories.items()}
        versions = [version for model in models.values() for version in model.versions]
        claimers = list(self._claimers(rounds))
        trained = dict(self._trained(versions, rounds, claimers))
        open_rounds = [
            (each.name, each.number)
            for each in rounds
            if not each.finished
            and (each in claimers or (each.name, each.details.get("parent")) in trained)
        ]
        known = {*_outputs(claimers), *_sources(v for v in versions if trained.get(_key(v)))}
        nearby = (file.parent for depth in ("*", "*/*") for file in runs.glob(f"{depth}/run.json"))
        others = {*_outputs(rounds), *_sources(versions), *map(Path.resolve, nearby)} - known
        return Traces(
            tuple(
                Trained(name, number, models[name].status(number), certain)
                for (name, number), certain in sorted(trained.items())
            ),
            tuple(open_rounds),
            tuple(sorted([*filter(Path.is_dir, known), *filter(self._holds_them, others)])),
        )

    def _claimers(self, rounds: list[Round]) -> Iterator[Round]:
        """The rounds that claimed or read any, and later rounds that train on earlier claims."""
        names = {each.name for each in rounds}
        claimed: dict[str, dict[int, list[str]]] = {name: {} for name in names}
        for ids in batches(self._found.ids) if names else ():
            query = claims.select().where(claims.c.name.in_(names), claims.c.key.in_(ids))
            for row in self._store.tables.rows(query):
                claimed[row.name].setdefault(row.round, []).append(row.key)
        for each in rounds:
            by_round, since = claimed[each.name], each.details.get("since")
            if not self._marks.isdisjoint(each.details.get("read", ())):
                yield each
            elif each.details.get("cumulative"):
                keys = (key for n in by_round if n <= each.number for key in by_round[n])
                if any(not since or self._may_follow(key, since) for key in keys):
                    yield each
            elif each.number in by_round:
                yield each

    def _may_follow(self, key: str, since: str) -> bool:
        """Whether a trajectory may have a call after that time. Only its first's is at hand."""
        start = self._found.captured.get(key)
        return not start or key in self._found.episodes or start >= datetime.fromisoformat(since)

    def _trained(
        self, versions: list[Version], rounds: list[Round], claimers: list[Round]
    ) -> Iterator[tuple[tuple[str, int], bool]]:
        """Each version that they went into, oldest first, and whether that is certain."""
        made = _made_by(claimers)
        claimed_for = _made_by(each for each in rounds if not each.details.get("carried_over"))
        outputs = set(_outputs(claimers))  # for a round that ended before it noted its version
        earliest = None if self._found.imported else min(self._found.captured.values())
        parents: dict[str, bool] = {}  # by the folders that a later run may have started from
        for version in sorted(versions, key=lambda version: version.time):
            config = version.details.get("config") or {}
            start = "" if config.get("reset_adapter") else config.get("adapter") or ""
            inherited = parents.get(start, parents.get(Path(start).name))
            source = version.details.get("source", "")
            if inherited or _key(version) in made or Path(source).parent in outputs:
                certain: bool | None = True
            elif earliest and version.time < earliest:
                continue
            else:
                certain = self._by_its_records(version) or inherited
                is_open = certain is None and _key(version) not in claimed_for
                if is_open and self._is_unrecorded(version):
                    certain = False
            if certain is not None:
                parents |= dict.fromkeys(filter(None, (source, version.checksum[:16])), certain)
                yield _key(version), certain

    def _by_its_records(self, version: Version) -> bool:
        if not self._marks.isdisjoint(self._marks_of(version)):
            return True
        return any(not self._ids.isdisjoint(_read_by(run)) for run in _sources([version]))

    def _is_unrecorded(self, version: Version) -> bool:
        """Whether it was trained on logs without marks, and its run folder is gone."""
        has_logs = (version.details.get("data") or {}).get("trajectories")
        return bool(has_logs) and not (any(_sources([version])) or self._marks_of(version))

    def _marks_of(self, version: Version) -> set[str]:
        c = adapters.c
        query = sql.select(c.content).where(c.checksum == version.checksum, c.file == _MARKS_FILE)
        parts = self._store.tables.rows(query.order_by(c.part))
        return _marks_in(b"".join(part.content for part in parts))

    def _holds_them(self, folder: Path) -> bool:
        """All weights of a run have the same marks, so one file of them is enough."""
        files = (*folder.glob(f"*/{_MARKS_FILE}"), *folder.glob(f"checkpoints/*/{_MARKS_FILE}"))
        try:
            return not self._ids.isdisjoint(_read_by(folder)) or any(
                not self._marks.isdisjoint(_marks_in(file.read_bytes())) for file in files[:1]
            )
        except OSError as error:
            logger.warning("The run in %s was not searched: %s.", folder, error.strerror)
            return False


def _marks_in(content: bytes) -> set[str]:
    return {mark.decode() for mark in _MARK.findall(content)}


def _key(version: Version) -> tuple[str, int]:
    return version.name, version.number


def _made_by(rounds: Iterable[Round]) -> set[tuple[str, int | None]]:
    return {(each.name, each.details.get("version")) for each in rounds}


def _outputs(rounds: Iterable[Round]) -> Iterator[Path]:
    return (Path(output) for each in rounds if (output := each.details.get("output")))


def _sources(versions: Iterable[Version]) -> Iterator[Path]:
    """The run folders that these came from. A result lies one level inside, a checkpoint two."""
    sources = (Path(source) for each in versions if (source := each.details.get("source")))
    return (run for source in sources for run in source.parents[:2] if RunFolder(run).holds_run)


def _read_by(folder: Path) -> Set[str]:
    """The ids of the trajectories that the run in a folder read."""
    run = RunFolder(folder)
    try:
        return set(run.manifest().get("trajectories", ())) if run.holds_run else set()
    except RunError:
        logger.warning("The run in %s was not searched: its run.json cannot be read.", folder)
        return set()
