"""Writing logs as files to train on, or to move elsewhere."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ratoon.core.errors import ConfigError, DataError
from ratoon.core.event_loop import EventLoop
from ratoon.core.progress import Progress, no_progress
from ratoon.core.trajectories import Trajectory
from ratoon.formats import Record, calls_of
from ratoon.formats.chat_records import to_chat_row
from ratoon.formats.dataset_rows import (
    TRAJECTORY_COLUMNS,
    Row,
    Sample,
    call_row,
    chat_row,
    csv_row,
    pairs_of,
    preference_row,
    trajectory_row,
)
from ratoon.formats.json_files import JSON_SUFFIXES
from ratoon.formats.parquet import columns_of
from ratoon.formats.writing import suffix_of, write_rows
from ratoon.rewards.attribution import credit
from ratoon.workflows.config import TaskConfig
from ratoon.workflows.dataset_config import DatasetConfig, DatasetFormat
from ratoon.workflows.diversity import Census, diversity_of, shortcomings
from ratoon.workflows.layers import flag, overlay, validate
from ratoon.workflows.logs import load_cohorts, stream_logs
from ratoon.workflows.scoring_setup import build_scorer

logger = logging.getLogger(__name__)

_ROWS = {"chat": chat_row, "csv": csv_row, "calls": call_row}


@dataclass(frozen=True)
class DatasetResult:
    """What was written."""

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
        progress: Hears how far the work has come.
        **settings: Those of `DatasetConfig`, of which ``output`` is required.

    Raises:
        DataError: There is no row to write. An earlier file stays as it was.

    Example:
        >>> ratoon.write_dataset(data="examples/logs", format="chat", output="chats.jsonl").written
    """
    config = validate(DatasetConfig, overlay(settings))
    output = _checked_output(config)
    if config.format == "trajectories":
        return _write_trajectories(config, output, progress)
    refused: list[str] = []
    samples = _scored_samples(config, refused, progress)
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
    if suffix_of(output) in misleading or output.name.lower().endswith(".parquet.gz"):
        fitting = ".csv" if config.format == "csv" else ".jsonl"
        raise ConfigError(f"For --format {config.format}, end --output in {fitting} or .parquet.")
    return output


def _write_trajectories(config: DatasetConfig, output: Path, progress: Progress) -> DatasetResult:
    if unused := config.model_fields_set - {"format", "output", "data", "database_url"}:
        raise ConfigError(f"--format trajectories writes all, so {flag(min(unused))} has no use.")
    census, refused = Census(), list[str]()

    def rows() -> Iterator[Row]:
        for item in stream_logs(config, progress):
            if isinstance(item, DataError):
                _refuse(item, refused)
            else:
                census.count(item)
                yield trajectory_row(item)
        if not census.trajectories:
            raise DataError("There are no trajectories; import some, or name logs with --data.")

    write_rows(output, rows(), TRAJECTORY_COLUMNS, as_csv=False)
    written = census.trajectories
    return DatasetResult(output, config.format, written, census.diversity(), tuple(refused))


def _scored_samples(config: DatasetConfig, refused: list[str], progress: Progress) -> list[Sample]:
    scorer = build_scorer(config)
    logs = load_cohorts(config, progress)
    refused += logs.refused
    if held_out := sum(len(cohort.trajectories) for cohort in logs.evaluation):
        logger.info("Trajectories left out because they are marked for evaluation: %d.", held_out)
    with closing(EventLoop()) as loop:
        outcomes = loop.run(scorer.score_cohorts(logs.cohorts, progress))
    if scorer.warning:
        logger.warning(scorer.warning)
    samples = [
        sample
        for cohort, scored in zip(logs.cohorts, outcomes, strict=True)
        for trajectory, outcome in zip(cohort.trajectories, scored, strict=True)
        for sample in _samples(trajectory, outcome.reward, config)
        if _is_readable(sample, refused)
    ]
    if not samples:
        advice = "See --purpose, and --render-steps for steps without calls."
        raise DataError(f"No trajectory has a usable call with a prompt and an answer. {advice}")
    used = len({sample.trajectory.id for sample in samples})
    if unused := sum(len(cohort.trajectories) for cohort in logs.cohorts) - used:
        logger.info("Trajectories left out because they have no call to use: %d.", unused)
    return samples


def _samples(trajectory: Trajectory, score: float | None, config: DatasetConfig) -> list[Sample]:
    examples = list(
        calls_of(
            trajectory,
            purposes=config.purpose,
            max_steps=config.max_steps,
            render_steps=config.render_steps,
            think=config.think,
        )
    )
    places = [(example.step, example.call or 0) for example in examples]
    shares = {} if score is None else credit(trajectory, score, places)
    return [
        Sample(trajectory, *example, score, shares.get(place))
        for example, place in zip(examples, places, strict=True)
    ]


def _is_readable(sample: Sample, refused: list[str]) -> bool:
    """Whether training would take the chat. If not, it is refused here and now."""
    try:
        to_chat_row(Record(chat_row(sample), ""))
    except DataError as error:
        origin = f"trajectory {sample.trajectory.id!r}, step {sample.step}, call {sample.call}"
        _refuse(DataError(error.problem, origin, error.field), refused)
        return False
    return True


def _sample_rows(samples: list[Sample], config: DatasetConfig) -> tuple[list[Row], list[Sample]]:
    kept = [sample for sample in samples if _reaches(sample.score, config.min_score)]
    _account_for_min_score(kept, samples, config)
    threshold = TaskConfig().min_score
    if low := [s.score for s in kept if s.score is not None and s.score < threshold]:
        notice = "Rows that train leaves out for a score below %g, unless given --min-score=%r: %d."
        logger.info(notice, threshold, min(low), len(low))
    return list(map(_ROWS[config.format], kept)), kept


def _pair_rows(samples: list[Sample], config: DatasetConfig) -> tuple[list[Row], list[Sample]]:
    if not (pairs := list(pairs_of(samples))):
        raise DataError(
            "There are no preference pairs: in no window and scenario did the same prompt get "
            "different answers from trajectories with different scores."
        )
    kept = [pair for pair in pairs if _reaches(pair.chosen_score, config.min_score)]
    _account_for_min_score(kept, pairs, config)
    sides = [sample for pair in kept for sample in (pair.chosen, pair.rejected)]
    return list(map(preference_row, kept)), sides


def _reaches(score: float | None, least: float | None) -> bool:
    return score is None or least is None or score >= least


def _account_for_min_score(kept: Sequence[Any], rows: Sequence[Any], config: DatasetConfig) -> None:
    if not kept:
        raise DataError(f"All {len(rows)} rows have a score below --min-score {config.min_score}.")
    if len(kept) < len(rows):
        logger.info("Rows left out for a score below --min-score: %d.", len(rows) - len(kept))


def _refuse(error: DataError, refused: list[str]) -> None:
    logger.warning("%s", error)
    refused.append(str(error))
