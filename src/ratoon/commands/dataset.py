"""Writing logs as files to train on, or to move elsewhere."""

import logging
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from ratoon.config.settings import flag
from ratoon.core.errors import ConfigError, DataError
from ratoon.core.files import check_place
from ratoon.core.progress import Progress, no_progress
from ratoon.formats.json_files import JSON_SUFFIXES
from ratoon.formats.parquet import columns_of
from ratoon.formats.writing import (
    TRAJECTORY_COLUMNS,
    Pair,
    Row,
    Sample,
    call_row,
    chat_row,
    csv_row,
    pairs_of,
    preference_row,
    suffix_of,
    trajectory_row,
    write_rows,
)
from ratoon.store.corrections import exported
from ratoon.store.selection import stream_logs
from ratoon.store.store import open_store
from ratoon.tasks.builder import RatingConfig
from ratoon.tasks.logs.samples import (
    DatasetConfig,
    DatasetFormat,
    TrajectoryCounts,
    diversity_of,
    refuse,
    scored_samples,
    shortcomings,
)

logger = logging.getLogger(__name__)

Scored = TypeVar("Scored", Sample, Pair)

_ROWS = {"chat": chat_row, "csv": csv_row, "calls": call_row}
_OF_ANY_FORMAT = {"format", "output", "overwrite", "data", "database_url"}
_NEVER_WRITTEN = {".xlsx", ".xls", ".db", ".sqlite", ".sqlite3"}
_SQLITE_MAGIC = b"SQLite format 3\0"


@dataclass(frozen=True)
class DatasetResult:
    output: Path
    format: DatasetFormat
    written: int
    """Rows."""
    diversity: Mapping[str, Any]
    refused: tuple[str, ...]
    """A message for each record or call that could not be used."""

    def summary(self) -> dict[str, Any]:
        return {**vars(self), "output": str(self.output)}


def write_dataset(*, progress: Progress = no_progress, **settings: Any) -> DatasetResult:
    """Write the store's trajectories, or those in ``data``, as a file of one format.

    Args:
        progress: Is told how far the work has come.
        **settings: Those of `DatasetConfig`, of which ``output`` is required.

    Raises:
        DataError: There is no row to write. An earlier file stays as it was.

    Example:
        >>> ratoon.write_dataset(data="examples/logs", format="chat", output="chats.jsonl").written
    """
    config = DatasetConfig.read(settings)
    output = _checked_output(config)
    if config.format == "trajectories":
        return _write_trajectories(config, output, progress)
    if config.format in ("corrections", "test-corrections"):
        return _write_corrections(config, output)
    refused: list[str] = []
    samples = scored_samples(config, refused, progress)
    rows, samples = (_pair_rows if config.format == "preference" else _sample_rows)(samples, config)
    write_rows(output, rows, columns_of(rows), as_csv=config.format == "csv")
    diversity = diversity_of(samples)
    if faults := list(shortcomings(diversity)):
        logger.warning("The dataset has little variety: %s.", ", ".join(faults))
    return DatasetResult(output, config.format, len(rows), diversity, tuple(refused))


def _checked_output(config: DatasetConfig) -> Path:
    if (output := config.output) is None or output.is_dir():
        raise ConfigError("--output must name the file to write, such as chats.jsonl.")
    if config.data and output.resolve().is_relative_to(config.data.resolve()):
        raise ConfigError("--output must lie outside --data, or it would be read as logs.")
    misleading = JSON_SUFFIXES if config.format == "csv" else {".csv", ".tsv"}
    packed_twice = output.name.lower().endswith(".parquet.gz")
    if suffix_of(output) in {*misleading, *_NEVER_WRITTEN} or packed_twice:
        fitting = ".csv" if config.format == "csv" else ".jsonl"
        raise ConfigError(f"For --format {config.format}, end --output in {fitting} or .parquet.")
    if _belongs_to_a_database(output):
        raise ConfigError(f"{output} belongs to a database. Choose another --output.")
    if output.exists() and not config.overwrite:
        raise ConfigError(f"{output} already exists. Choose another --output, or add --overwrite.")
    check_place(output)
    return output


def _belongs_to_a_database(path: Path) -> bool:
    """Whether it is a SQLite file, whatever its name, or a log that SQLite keeps beside one."""
    path = Path(re.sub(r"-(wal|shm|journal)$", "", str(path.resolve())))
    if Path(f"{path}-wal").exists():  # to open and close it would drop this process's locks on it
        return True
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_SQLITE_MAGIC)) == _SQLITE_MAGIC


def _write_trajectories(config: DatasetConfig, output: Path, progress: Progress) -> DatasetResult:
    if unused := config.model_fields_set - _OF_ANY_FORMAT:
        raise ConfigError(f"--format trajectories writes all, so {flag(min(unused))} has no use.")
    counts, refused = TrajectoryCounts(), list[str]()

    def rows() -> Iterator[Row]:
        for item in stream_logs(config, progress):
            if isinstance(item, DataError):
                refuse(item, refused)
            else:
                counts.count(item)
                yield trajectory_row(item)
        if not counts.trajectories:
            raise DataError("There are no trajectories; import some, or name logs with --data.")

    write_rows(output, rows(), TRAJECTORY_COLUMNS, as_csv=False)
    written = counts.trajectories
    return DatasetResult(output, config.format, written, counts.diversity(), tuple(refused))


def _write_corrections(config: DatasetConfig, output: Path) -> DatasetResult:
    if unused := config.model_fields_set - (_OF_ANY_FORMAT - {"data"} | {"served_by"}):
        raise ConfigError(f"With --format {config.format}, {flag(min(unused))} has no use.")
    with open_store(config, must_exist=True) as store:
        made = store.corrections.current(config.served_by, with_kinds=True)
    rows = exported(made, tests=config.format == "test-corrections")
    if not rows:
        raise DataError(
            f"There are no {config.format}. Make them on the dashboard's page of calls."
        )
    write_rows(output, rows, columns_of(rows), as_csv=False)
    verdicts = dict(Counter(row["verdict"] for row in rows))
    return DatasetResult(output, config.format, len(rows), {"verdicts": verdicts}, ())


def _sample_rows(samples: list[Sample], config: DatasetConfig) -> tuple[list[Row], list[Sample]]:
    kept = _reaching(samples, config.min_score)
    threshold = RatingConfig().min_score
    if low := sum(sample.score is not None and sample.score < threshold for sample in kept):
        logger.info("Rows below train's default --min-score of %g: %d.", threshold, low)
    return list(map(_ROWS[config.format], kept)), kept


def _pair_rows(samples: list[Sample], config: DatasetConfig) -> tuple[list[Row], list[Sample]]:
    if not (pairs := list(pairs_of(samples))):
        raise DataError(
            "There are no preference pairs: in no window and scenario did the same prompt get "
            "different answers from trajectories with different scores."
        )
    kept = _reaching(pairs, config.min_score)
    sides = [sample for pair in kept for sample in (pair.chosen, pair.rejected)]
    return list(map(preference_row, kept)), sides


def _reaching(rows: list[Scored], least: float | None) -> list[Scored]:
    kept = [row for row in rows if least is None or row.score is None or row.score >= least]
    if not kept:
        raise DataError(f"All {len(rows)} rows have a score below --min-score {least}.")
    if len(kept) < len(rows):
        logger.info("Rows left out for a score below --min-score: %d.", len(rows) - len(kept))
    return kept
