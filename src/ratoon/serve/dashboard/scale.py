"""Placing the intervals of a table's column on one axis."""

from collections.abc import Iterable

from ratoon.evaluation import Estimate

_MARGIN = 4.0


class Scale:
    """An axis that holds some estimates and the value that they are held against."""

    def __init__(self, estimates: Iterable[Estimate], reference: float | None = 0.0) -> None:
        self.reference = reference
        values = [value for each in estimates for value in (each.value, *(each.interval or ()))]
        values += [] if reference is None else [reference]
        self._low, self._high = min(values, default=0.0), max(values, default=0.0)

    @staticmethod
    def around_zero(gain: Estimate) -> "Scale":
        """With zero in the middle, so that gains in different units line up."""
        reach = max(abs(value) for value in (gain.value, *(gain.interval or ())))
        return Scale([Estimate(0, (-reach, reach))])

    def place(self, value: float) -> str:
        """How far along the axis a value lies, as an SVG length."""
        span = self._high - self._low
        share = (value - self._low) / span if span else 0.5
        return f"{_MARGIN + share * (100 - 2 * _MARGIN):.1f}%"
