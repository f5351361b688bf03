"""A user's rows as problems, divided into training, validation and test."""

import hashlib
import io
import json
import logging
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from ratoon.config.plugins import require_extra
from ratoon.core.episodes import Problem
from ratoon.core.errors import ConfigError, DataError
from ratoon.core.files import replacing
from ratoon.core.seeds import derive_seed
from ratoon.core.task import Split
from ratoon.formats.rows import Reading

logger = logging.getLogger(__name__)

Row = TypeVar("Row")

REFUSALS_SHOWN = 10
HELD_OUT = "held_out"
"""In a dumped rollout, the field that names the held-out problem that it came from."""

SAVED_DATA_FOLDER = Path(".ratoon", "data")
HUB = "hf:"


class HoldOut(NamedTuple):
    """How many of the families are set aside."""

    share: float
    most: int


TEST, VALIDATION = HoldOut(0.2, 500), HoldOut(0.1, 100)


@dataclass(frozen=True)
class Files:
    """Where a task's rows are. At least one file is given."""

    data: Path | None
    eval_data: Path | None = None
    """The test rows. Without it, they are split off ``data``."""
    split_seed: int = 0
    columns: Mapping[str, str] = field(default_factory=dict)
    """From Ratoon's name for a part of a row to the files' column."""


class Dataset(Generic[Row]):
    """Reads the files and divides them, so that no family is on two sides.

    Attributes:
        splits: The problems of each split.
        refused: A message for each record that could not be used.
    """

    def __init__(
        self,
        files: Files,
        read: Callable[..., Reading[Row]],
        pose: Callable[[Row], Problem],
        for_test: HoldOut = TEST,
        for_validation: HoldOut = VALIDATION,
    ) -> None:
        """``read`` takes a path and ``columns``. ``pose`` may refuse a row with a `DataError`."""
        read = partial(read, columns=files.columns)
        self.refused: list[str] = []
        rest = self._load(files.data, read(files.data), pose) if files.data else []
        test = self._load(files.eval_data, read(files.eval_data), pose) if files.eval_data else []
        known = {problem.family for problem in rest + test}
        rest, test = (
            [_in_root_family(problem, known) for problem in part] for part in (rest, test)
        )
        rest = _without(rest, test)
        self.splits = divided(rest, test, files.split_seed, for_test, for_validation)

    def _load(
        self, path: Path, reading: Reading[Row], pose: Callable[[Row], Problem]
    ) -> list[Problem]:
        problems, refused = [], [str(error) for error in reading.refused]
        for row in reading.rows:
            try:
                problems.append(pose(row))
            except DataError as error:
                refused.append(str(error))
        listing = "".join(f"\n  {message}" for message in refused[:REFUSALS_SHOWN])
        if len(refused) > REFUSALS_SHOWN:
            listing += f"\n  and {len(refused) - REFUSALS_SHOWN} more"
        if not problems:
            raise DataError(f"no usable row:{listing}", str(path))
        if refused:
            logger.warning("%s: refused %d, kept %d:%s", path, len(refused), len(problems), listing)
        if reading.below_min_score:
            logger.warning("%s: rows below --min-score: %d.", path, reading.below_min_score)
        self.refused += refused
        return problems


def divided(
    rest: list[Problem],
    test: list[Problem],
    seed: int,
    for_test: HoldOut = TEST,
    for_validation: HoldOut = VALIDATION,
) -> dict[Split, list[Problem]]:
    """Hold out whole families of ``rest`` for validation, and for the test if there is none."""
    if not test:
        test, rest = _hold_out(rest, for_test, seed, math.ceil)
    validation, train = _hold_out(rest, for_validation, seed, math.floor)
    return {"train": train, "validation": validation, "test": test}


def fields_of(problem: Problem) -> Mapping[str, Any]:
    """What a problem's data row holds, besides any conversation."""
    match problem.row:
        case {"messages": _, "fields": Mapping() as fields} | (Mapping() as fields):
            return fields
    return {}


def named_in(fields: Mapping[str, Any], key: str) -> str | None:
    """A field that serves as a name, such as a row's ``difficulty``."""
    return str(value) if isinstance(value := fields.get(key), str | int) else None


def _in_root_family(problem: Problem, families: set[str | None]) -> Problem:
    """Move a problem of family ``a/b`` to ``a`` if that exists, as a chat joins its opening."""
    lineage = accumulate((problem.family or "").split("/"), "{}/{}".format)
    return replace(problem, family=next((name for name in lineage if name in families), None))


def _hold_out(
    problems: Sequence[Problem], size: HoldOut, seed: int, rounded: Callable[[float], int]
) -> tuple[list[Problem], list[Problem]]:
    """Take a share of each label's families. Which ones does not depend on the rows' order."""
    labels = {problem.family or problem.id: problem.label for problem in problems}
    by_label = defaultdict(list)
    for family in sorted(labels, key=lambda family: derive_seed(seed, family)):
        by_label[labels[family]].append(family)
    share = min(size.share, size.most / max(len(labels), 1))
    held = {
        family
        for label, families in by_label.items()
        for family in families[: rounded(share * len(families))]
        if label is None or len(families) > 1  # a label's only example is needed in training
    }
    return (
        [problem for problem in problems if (problem.family or problem.id) in held],
        [problem for problem in problems if (problem.family or problem.id) not in held],
    )


def _without(problems: Sequence[Problem], test: Sequence[Problem]) -> list[Problem]:
    families = {problem.family for problem in test}
    kept = [problem for problem in problems if problem.family not in families]
    if overlap := len(problems) - len(kept):
        logger.warning("Rows left out of training because --eval-data has them too: %d.", overlap)
    return kept


def with_data_files(settings: Mapping[str, Any], split: str = "train") -> dict[str, Any]:
    """Replace in-memory or hub data by a saved file, so that a run's config names its rows.

    If a data set has several splits, ``split`` is the one used as ``data``.
    """
    splits = {"data": split, "eval_data": "test"}
    return {
        name: _file_of(value, splits[name]) if name in splits and value is not None else value
        for name, value in settings.items()
    }


def _file_of(data: Any, split: str) -> str | Path:
    name = "rows"
    if isinstance(data, str | Path):
        if not str(data).startswith(HUB):
            return data
        name = str(data).removeprefix(HUB)
        data = _from_hub(name, split)
    elif isinstance(data, Mapping) and all(hasattr(part, "to_parquet") for part in data.values()):
        if split not in data:
            raise ConfigError(f"The data set has no {split} split. Pass one of {list(data)}.")
        data = data[split]

    if hasattr(data, "to_parquet"):  # which keeps the names of a Dataset's class labels
        data.to_parquet(file := io.BytesIO())
        content, suffix = file.getvalue(), "parquet"
    else:
        content, suffix = _json_lines(data), "jsonl"
    stem = re.sub(r"\W+", "-", name).strip("-")[-80:]
    path = SAVED_DATA_FOLDER / f"{stem}-{hashlib.sha256(content).hexdigest()[:16]}.{suffix}"
    if not path.exists():
        SAVED_DATA_FOLDER.mkdir(parents=True, exist_ok=True)
        with replacing(path, shared=True) as draft:
            draft.write_bytes(content)
    logger.info("The rows are kept in %s.", path)
    return path


def _from_hub(reference: str, split: str) -> Any:
    """Load ``NAME[:CONFIGURATION][:SPLIT]`` from the Hugging Face hub."""
    require_extra("datasets", f"{HUB}NAME")
    import datasets

    name, *parts = reference.split(":")
    try:
        configured = parts and parts[0] in datasets.get_dataset_config_names(name)
        configuration = parts.pop(0) if configured else None
        return datasets.load_dataset(name, configuration, split=":".join(parts) or split)
    except (OSError, ValueError, RuntimeError, datasets.exceptions.DatasetsError) as error:
        advice = f"Write {HUB}NAME, {HUB}NAME:SPLIT or {HUB}NAME:CONFIGURATION:SPLIT."
        raise DataError(f"{error}\n{advice}", HUB + reference) from error


def _json_lines(rows: Any) -> bytes:
    if isinstance(rows, Mapping | bytes) or not isinstance(rows, Iterable):
        raise ConfigError(
            f"Data is a path, a datasets.Dataset or a list of dicts, not a {type(rows).__name__}."
        )
    lines = []
    for number, row in enumerate(rows, 1):
        if not isinstance(row, Mapping):
            raise DataError(f"must be a dict, not a {type(row).__name__}", f"row {number}")
        try:
            # pandas gives NaN for an empty cell.
            fields = {k: v for k, v in row.items() if not (isinstance(v, float) and v != v)}
            lines.append(json.dumps(fields, default=_plain) + "\n")
        except (TypeError, ValueError, RecursionError) as error:
            raise DataError(f"cannot be written as JSON: {error}", f"row {number}") from error
    return "".join(lines).encode()


def _plain(value: Any) -> Any:
    """Convert NumPy values and dates for JSON."""
    for method in ("tolist", "isoformat"):
        if hasattr(value, method):
            return getattr(value, method)()
    raise TypeError(f"it holds a {type(value).__name__}")
