"""Read a score, given as a JSON number or as a spreadsheet writes one."""

import math
import re
import reprlib
from typing import Any

from ratoon.core.errors import DataError

_NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)([eE][+-]?\d+)?")
_THOUSANDS_OR_DECIMALS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")


def to_score(value: Any) -> float | None:
    """Give a finite number, or None for an empty value; raise ``DataError`` for all else."""
    text = "" if value is None else str(value).strip().replace("\N{MINUS SIGN}", "-")
    if not text:
        return None
    if _THOUSANDS_OR_DECIMALS.fullmatch(text):
        readings = f"{text.replace(',', '.')} or {text.replace(',', '')}"
        raise DataError(f"{text!r} is ambiguous; write {readings}", field="score")
    if _NUMBER.fullmatch(text) and math.isfinite(score := float(text.replace(",", "."))):
        return score
    raise DataError(f"must be a finite number, not {reprlib.repr(value)}", field="score")
