"""A run's step-by-step record: ``metrics.jsonl`` and ``rollouts.jsonl``."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ratoon.core.episodes import Group
from ratoon.core.files import sync, write_atomically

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
        rollouts = (
            {"step": line["step"], "group": index, "problem": group.problem.id}
            | asdict(episode.outcome)
            | {"cut_off": any(turn.cut_off for turn in episode.turns), "error": episode.error}
            | {"messages": episode.messages}
            for index, group in enumerate(groups)
            for episode in group.episodes
            if all(turn.logprobs is not None for turn in episode.turns)
        )
        _append(self._rollouts, rollouts)
        _append(self._metrics, [line])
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
        sync(self._metrics)
        sync(self._rollouts)


def _append(path: Path, records: Iterable[Mapping[str, Any]]) -> None:
    with path.open("a") as file:
        file.writelines(map(_as_line, records))


def _as_line(record: Mapping[str, Any]) -> str:
    return json.dumps(record, default=repr) + "\n"


def _rewind(path: Path, step: int) -> None:
    path.touch()
    with path.open("r+b") as file:
        size = 0
        for line in file:
            if not line.endswith(b"\n") or json.loads(line)["step"] > step:
                break
            size += len(line)
        file.truncate(size)
