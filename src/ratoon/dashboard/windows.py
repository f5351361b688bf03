"""The pages on trajectories: windows, their agents in rank order, and an agent's steps."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

from ratoon.core.episodes import Message
from ratoon.core.errors import DataError
from ratoon.core.trajectories import Call, OutcomeName, Trajectory
from ratoon.dashboard.pages import PAGE_SIZE, Page, Paged, PageNumber
from ratoon.rewards.outcomes import recorded_outcomes, step_pnls
from ratoon.store.captures import captured_ids
from ratoon.store.database import NotFoundError
from ratoon.store.ledger import Round
from ratoon.store.store import Store
from ratoon.store.windows import (
    CohortKey,
    Member,
    Origin,
    captured_members,
    cohorts,
    count_states,
    imported_ids,
    list_windows,
)

_LAST_PAGE = 10**8
"""Beyond any store, and well within what a database takes as an offset."""


@dataclass(frozen=True)
class Ranking:
    """A cohort, or a page of it, best first."""

    key: CohortKey
    size: int
    outcome: OutcomeName
    members: list[Member]
    damaged: list[str]
    """What is wrong with each record that cannot be read."""


class WindowPages:
    """Imported logs never change, so a cohort of them is ranked again only if its ids do."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._ranked = lru_cache(256)(self._rank_imported)

    def routes(self) -> dict[str, Callable[..., Page]]:
        return {
            "/windows": self.windows,
            "/window": self.window,
            "/cohort": self.cohort,
            "/trajectory": self.trajectory,
        }

    def windows(self, page: PageNumber = 1) -> Page:
        tables = self._store.tables
        found = list_windows(tables, (min(page, _LAST_PAGE) - 1) * PAGE_SIZE, PAGE_SIZE)
        if page > 1 and not found.windows:
            return self.windows(Paged(range(list_windows(tables, 0, 1).total_windows), page).last)
        rounds: dict[str, list[Round]] = defaultdict(list)
        claimants, shown = set(), {window.id for window in found.windows}
        for each in self._store.ledger.rounds():
            for window in shown.intersection(each.details.get("windows", ())):
                rounds[window].append(each)
                claimants.add(each.name)
            if "windows" not in each.details:  # a kind's round takes calls from any
                claimants.add(each.name)
        count_states(tables, found.windows, claimants)
        paged = Paged(range(found.total_windows), page)
        return Page("windows", paged=paged, found=found, rounds=rounds)

    def window(self, id: str, page: PageNumber = 1) -> Page:
        """Each cohort's best agents."""
        if not (sizes := cohorts(self._store.tables, id)):
            raise NotFoundError("The store has no window of this name.")
        paged = Paged([*sizes], page)
        rankings = [self._ranking(key, sizes[key], 1) for key in paged.rows]
        return Page("window", id=id, paged=paged, rankings=rankings, size=sum(sizes.values()))

    def cohort(self, window: str, origin: Origin, scenario: str = "", page: PageNumber = 1) -> Page:
        key = CohortKey(window, scenario or None, origin)
        if not (size := cohorts(self._store.tables, window).get(key)):
            raise NotFoundError("The store has no such window and scenario.")
        paged = Paged(range(size), page)
        return Page("cohort", paged=paged, ranking=self._ranking(key, size, paged.number))

    def trajectory(self, id: str, page: PageNumber = 1) -> Page:
        if not (read := next(self._store.read([id]), None)):
            raise NotFoundError("The store has no trajectory with this id.")
        if isinstance(read, DataError):
            raise read
        found = read.trajectory
        return Page(
            "trajectory",
            found=found,
            is_captured=bool(captured_ids(self._store.tables, [id])),
            paged=Paged(list(zip(found.steps, step_pnls(found), strict=True)), page),
            reply_of=_reply_of,
        )

    def _ranking(self, key: CohortKey, size: int, page: int) -> Ranking:
        tables, offset = self._store.tables, (page - 1) * PAGE_SIZE
        if key.origin == "captured":
            members = captured_members(tables, key, offset, PAGE_SIZE)
            return Ranking(key, size, "total_reward", members, [])
        outcome, members, damaged = self._ranked(tuple(imported_ids(tables, key)))
        return Ranking(key, size, outcome, members[offset : offset + PAGE_SIZE], damaged)

    def _rank_imported(self, ids: tuple[str, ...]) -> tuple[OutcomeName, list[Member], list[str]]:
        """By the recorded outcome, as `ratoon score` ranks without an archetype or a judge."""
        read = list(self._store.read(ids))
        sound = [item.trajectory for item in read if not isinstance(item, DataError)]
        name, outcomes = recorded_outcomes(sound)
        known = sorted(outcome for outcome in outcomes if outcome is not None)

        def member(each: Trajectory, outcome: float | None) -> Member:
            rank = None if outcome is None else 1 + len(known) - bisect_right(known, outcome)
            return Member(each.id, each.agent_id, each.start, len(each.steps), outcome, rank)

        members = sorted(map(member, sound, outcomes), key=lambda m: m.rank or len(ids) + 1)
        return name, members, [str(item) for item in read if isinstance(item, DataError)]


def _reply_of(call: Call) -> Message:
    return {
        "role": "assistant",
        "content": call.response,
        "reasoning_content": call.reasoning,
        "tool_calls": call.tool_calls,
    }
