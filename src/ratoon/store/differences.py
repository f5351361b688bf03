"""Where two versions of a record part."""

import math
from collections.abc import Mapping
from dataclasses import is_dataclass
from datetime import datetime
from typing import Any

TOLERANCE = 0.001
"""How far a number may be from its row's and pass a check."""


def difference(ours: Any, theirs: Any, tolerance: float = 0.0, field: str = "") -> str | None:
    """The first field that differs, such as ``steps[2].reward``, or ``None``.

    Numbers, and times in seconds, count as equal within the tolerance.
    """
    if ours == theirs:
        return None
    if is_dataclass(ours) and is_dataclass(theirs):
        ours, theirs = vars(ours), vars(theirs)
    if isinstance(ours, Mapping) and isinstance(theirs, Mapping):
        names = {**ours, **theirs}
        parts = [(ours.get(n), theirs.get(n), f"{field}.{n}" if field else n) for n in names]
    elif isinstance(ours, list | tuple) and type(ours) is type(theirs) and len(ours) == len(theirs):
        parts = [(ours[n], theirs[n], f"{field}[{n}]") for n in range(len(ours))]
    else:
        return None if _close(ours, theirs, tolerance) else field
    found = (difference(one, other, tolerance, name) for one, other, name in parts)
    return next((name for name in found if name is not None), None)


def _close(ours: Any, theirs: Any, tolerance: float) -> bool:
    if isinstance(ours, datetime) and isinstance(theirs, datetime):
        return abs(ours - theirs).total_seconds() <= tolerance
    if not (isinstance(ours, int | float) and isinstance(theirs, int | float)):
        return False
    try:
        return abs(ours - theirs) <= tolerance or (math.isnan(ours) and math.isnan(theirs))
    except OverflowError:
        return False
