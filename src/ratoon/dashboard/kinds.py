"""The pages on the recurring kinds of call, and on what taking them over has done."""

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from ratoon.continual.takeover.overview import RECENT_AUDITS, described, periods
from ratoon.continual.takeover.standing import Standing
from ratoon.continual.takeover.traffic import file_calls, survey
from ratoon.dashboard.pages import Page, Paged, PageNumber
from ratoon.evaluation.charts import Chart, chart
from ratoon.store.database import NotFoundError, StoreError
from ratoon.store.store import Store

logger = logging.getLogger(__name__)

REST = 20
"""A survey is kept for this many times as long as it took, since a server has calls to answer."""


@dataclass(frozen=True)
class Shown:
    """A kind without its calls, so that it is small enough to keep."""

    facts: dict[str, Any]
    """As `ratoon kinds` gives them."""
    has_rounds: bool
    charts: list[Chart]


@dataclass(frozen=True)
class Surveyed:
    kinds: dict[str, Shown]
    others: int
    time: datetime


class KindPages:
    """Finding the kinds reads up to 100,000 calls, so all readers share one survey."""

    def __init__(self, store: Store, name: str) -> None:
        self._store, self._name = store, name
        self._turn = threading.Lock()
        self._last: Surveyed | None = None
        self._due = 0.0

    def routes(self) -> dict[str, Callable[..., Page]]:
        return {"/kinds": self.kinds, "/kind": self.kind}

    def kinds(self, page: PageNumber = 1) -> Page:
        found = self._surveyed()
        paged = Paged([kind.facts for kind in found.kinds.values()], page)
        return Page("kinds", name=self._name, paged=paged, others=found.others, time=found.time)

    def kind(self, name: str) -> Page:
        found = self._surveyed()
        if not (shown := found.kinds.get(name)):
            raise NotFoundError("The latest calls have no kind of this name.")
        return Page("kind", shown=shown, time=found.time)

    def _surveyed(self) -> Surveyed:
        """While one reader makes a new survey, the others get the last."""
        if self._last and self._turn.locked():
            return self._last
        with self._turn:
            if not self._last or time.monotonic() >= self._due:
                began = time.monotonic()
                self._last = self._survey()
                self._due = began + REST * (time.monotonic() - began)
            return self._last

    def _survey(self) -> Surveyed:
        now, traffic = datetime.now(UTC), survey(self._store, self._name)
        try:
            file_calls(self._store, traffic.kinds)  # so that links to them work without `watch`
        except StoreError as error:  # a store that may only be read still has its figures
            logger.warning("The calls cannot be listed by kind. %s", error)
        standings = (Standing(kind, traffic.level, self._store) for kind in traffic.kinds)
        kinds = {
            each.kind.name: Shown(described(each), bool(each.rounds or each.live), _charts(each))
            for each in standings
        }
        return Surveyed(kinds, traffic.others, now)


def _charts(standing: Standing) -> list[Chart]:
    span, found = periods(standing.kind.calls)
    charts = []
    if audited := [(each.start, each.agreement) for each in found if each.agreement is not None]:
        lines = {"Audited": audited}
        if level := standing.level:
            lines["Promised"] = [(start, level) for start, _ in audited]
        title = f"Agreement in the latest {RECENT_AUDITS} audits"
        charts.append(chart(title, lines, "time", percent=True))
    if any(each.local for each in found):
        shares = [(each.start, each.local / each.calls) for each in found]
        charts.append(chart("Share answered locally", shares, "time", percent=True))
    if found:
        charts.append(chart(f"Calls per {span}", [(e.start, e.calls) for e in found], "time"))
    return charts
