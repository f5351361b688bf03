"""A comparison as it is read back from the store."""

from dataclasses import dataclass
from typing import Any

from pydantic import TypeAdapter, ValidationError

from ratoon.core.errors import DataError
from ratoon.core.task import Metric
from ratoon.evaluation.compare_result import FORMAT_VERSION
from ratoon.evaluation.suites import damaged
from ratoon.evaluation.verdicts import Verdict
from ratoon.store.evidence import Saved
from ratoon.store.history import model_label


@dataclass(frozen=True)
class Side:
    name: str
    model: str | None
    score: float
    interval: tuple[float, float] | None
    valid_format: float | None
    rollouts: int
    failed: int
    first_error: str | None
    latency: dict[str, float] | None
    trained_on: int

    @property
    def label(self) -> str:
        return model_label(self.name)


@dataclass(frozen=True)
class Compared:
    """B against A. The difference, its interval and the verdict are about B."""

    task: str | None
    suite: str | None
    metric: Metric
    difference: float
    interval: tuple[float, float] | None
    verdict: Verdict
    n: int
    conclusion: str
    settings: dict[str, Any]
    a: Side
    b: Side

    @property
    def in_words(self) -> str:
        """The stored conclusion, with each side under its label."""
        text = self.conclusion.replace(f"A ({self.a.name})", self.a.label, 1)
        text = text.replace(f"B ({self.b.name})", self.b.label, 1)
        return text.replace("B's gain", "The gain", 1)


_COMPARED = TypeAdapter(Compared)


def read_compared(saved: Saved) -> Compared:
    """Raises `DataError` if the record is damaged, or is from a newer release."""
    origin = f"Comparison {saved.id}"
    if saved.content.get("version") != FORMAT_VERSION:
        raise DataError("was written by a newer Ratoon. Upgrade to open it.", origin)
    try:
        return _COMPARED.validate_python(saved.content)
    except ValidationError as error:
        raise damaged(error, origin) from None
