"""What `ratoon kinds` and the dashboard say of a kind."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from statistics import fmean
from typing import Any

from ratoon.continual.takeover.standing import Standing
from ratoon.continual.takeover.traffic import Seen

MOST_PERIODS = 48
RECENT_AUDITS = 100
"""A period may have only a few audits, so agreement is taken over this many of the latest."""

_SPANS = {
    "minute": 60,
    "10 minutes": 600,
    "hour": 3600,
    "6 hours": 21_600,
    "day": 86_400,
    "week": 604_800,
}


def described(standing: Standing) -> dict[str, Any]:
    kind = standing.kind
    return {
        "name": kind.name,
        "prompt": kind.pattern.template.text,
        "calls": len(kind.calls),
        "last_call": kind.calls[-1].time.isoformat() if kind.calls else None,
        "tokens": sum(call.tokens for _, call in kind.answered),
        "sort": standing.form.sort,
        "deciding": standing.form.deciding,
        "state": standing.state,
        "reason": standing.in_words(judges_text=bool(standing.rounds)),
        "version": standing.live if standing.terms else None,
    } | kind.tally.summary()


@dataclass(frozen=True)
class Period:
    """A kind's calls in one stretch of time, whichever version was live."""

    start: int
    """In seconds since 1970."""
    calls: int
    local: int
    agreement: float | None
    """Over the `RECENT_AUDITS` at its end, if any call in it was audited."""


def periods(calls: Sequence[Seen]) -> tuple[str, list[Period]]:
    """The name of a span that suits these calls, and each such period that has any."""
    reach = (calls[-1].time - calls[0].time).total_seconds() if calls else 0
    span = next((name for name in _SPANS if reach <= MOST_PERIODS * _SPANS[name]), "week")
    seconds, found = _SPANS[span], []
    recent = deque[bool](maxlen=RECENT_AUDITS)
    for start, group in groupby(calls, lambda call: int(call.time.timestamp()) // seconds):
        notes = [call.note for call in group]
        audits = [note.agrees for note in notes if note.agrees is not None]
        recent += audits
        agreement = fmean(recent) if audits else None
        local = sum(note.is_local for note in notes)
        found.append(Period(start * seconds, len(notes), local, agreement))
    return span, found
