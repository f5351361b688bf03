"""A run's step-by-step record: ``metrics.jsonl`` and ``rollouts.jsonl``."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ratoon.core.episodes import Group
from ratoon.core.errors import RunError
from ratoon.core.files import sync, write_atomically, writing
from ratoon.rollout.summaries import LINE_START, rollout_lines

Listener = Callable[[Mapping[str, Any]], None]


class Journal:
    """Appends to the two files, each of whose lines has a ``step``.

    Attributes:
        lines: All the metrics so far.
    """

    def __init__(self, folder: Path, step: int, listeners: Sequence[Listener] = ()) -> None:
        """Open the files as of ``step``, dropping the later steps that will be made again."""
        self._metrics = folder / "metrics.jsonl"
        self._rollouts = folder / "rollouts.jsonl"
        self._listeners = listeners
        _rewind(self._metrics, step)
        _rewind(self._rollouts, step)
        self.lines = [json.loads(line) for line in self._metrics.read_bytes().splitlines()]

    def record(self, line: dict[str, Any], groups: Sequence[Group]) -> None:
        """Write a step's metrics, and those of its episodes that were played."""
        _append(self._rollouts, _rollouts(line["step"], groups))
        _append(self._metrics, [_as_line(line).encode()])
        self.lines.append(line)
        for listener in self._listeners:
            listener(line)

    def amend(self, metrics: Mapping[str, Any]) -> None:
        """Add metrics to the last step's line."""
        self.lines[-1] |= metrics
        write_atomically(self._metrics, "".join(map(_as_line, self.lines)))
        for listener in self._listeners:
            listener(self.lines[-1])

    def sync(self) -> None:
        """Make sure that the record reaches the disk before a checkpoint does."""
        for path in (self._metrics, self._rollouts):
            with writing(path):
                sync(path)


def _rollouts(step: int, groups: Sequence[Group]) -> Iterator[bytes]:
    for index, group in enumerate(groups):
        yield rollout_lines(group).replace(
            LINE_START, b'{"step": %d, "group": %d, ' % (step, index)
        )


def _append(path: Path, lines: Iterable[bytes]) -> None:
    with writing(path), path.open("ab") as file:
        file.writelines(lines)


def _as_line(record: Mapping[str, Any]) -> str:
    return json.dumps(record, default=repr) + "\n"


def _rewind(path: Path, step: int) -> None:
    """Truncate a file after ``step``. Later lines were never synced, and may be corrupt."""
    path.touch()
    with path.open("r+b") as file:
        size = damaged = 0
        for number, line in enumerate(file, 1):
            if (found := _step_of(line)) is None:
                damaged = damaged or number
            elif found > step:
                break
            elif damaged:
                raise RunError(f"{path}:{damaged} is damaged. Delete that line, and resume again.")
            else:
                size += len(line)
        file.truncate(size)


def _step_of(line: bytes) -> int | None:
    try:
        return int(json.loads(line)["step"]) if line.endswith(b"\n") else None
    except (KeyError, TypeError, ValueError):
        return None
