"""A run's curves, kept up with its growing file of metrics."""

import threading
from pathlib import Path

from ratoon.evaluation.charts import Chart, Plots
from ratoon.serve.dashboard.journal import opened, parse, whole_lines


class Curves:
    """Reads each line once, unless the run rewrites the file."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = threading.Lock()
        self._begin()

    def _begin(self) -> None:
        self._offset, self._last_text, self._damaged = 0, b"", 0
        self._plots = Plots()

    def read(self) -> tuple[dict[str, list[Chart]], int]:
        """The curves of each stage, and the number of damaged lines."""
        with self._lock, opened(self._path) as file:
            file.seek(self._offset - len(self._last_text))
            if file.read(len(self._last_text)) != self._last_text:  # by a resume or a validation
                self._begin()
            for text in whole_lines(file, self._offset):
                self._offset, self._last_text = self._offset + len(text), text
                if (line := parse(text)) and isinstance(line.get("stage"), str):
                    self._plots.add(line)
                else:
                    self._damaged += 1
            return self._plots.charts(), self._damaged
