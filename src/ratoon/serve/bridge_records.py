"""The latest actions, for the bridge's ``/trajectories`` routes."""

import asyncio
import json
from collections import Counter, deque
from collections.abc import AsyncIterator, Callable
from itertools import islice

from ratoon.serve.bridge_terms import Json, now

KEPT = 10_000
POLL_SECONDS = 0.1


class Records:
    """No id is given twice, so that a reader's place outlasts a new world."""

    def __init__(self, stopping: Callable[[], bool]) -> None:
        self.kept: deque[Json] = deque(maxlen=KEPT)
        self._made = 0
        self._stopping = stopping

    def add(self, record: Json) -> None:
        self._made += 1
        self.kept.append({"id": f"traj-{self._made}", **record, "timestamp": now()})

    def page(self, since_id: str, limit: int) -> Json:
        """The records after one, or from the oldest if that one is no longer kept."""
        start = next((i for i, record in enumerate(self.kept, 1) if record["id"] == since_id), 0)
        records = list(islice(self.kept, start, start + limit))
        return {
            "trajectories": records,
            "count": len(records),
            "lastId": records[-1]["id"] if records else since_id,
            "totalBuffered": len(self.kept),
        }

    def stream(self) -> AsyncIterator[str]:
        """A server-sent event for each record, from now until the server stops."""
        return self._events(f"traj-{self._made}")

    def stats(self) -> Json:
        return {
            "totalRecords": len(self.kept),
            "sequenceId": self._made,
            "byArchetype": Counter(record["archetype"] for record in self.kept),
            "byAction": Counter(record["action"]["type"] for record in self.kept),
            "oldestTick": self.kept[0]["tick"] if self.kept else None,
            "newestTick": self.kept[-1]["tick"] if self.kept else None,
        }

    async def _events(self, last_id: str) -> AsyncIterator[str]:
        while not self._stopping():
            for record in self.page(last_id, KEPT)["trajectories"]:
                last_id = record["id"]
                yield f"data: {json.dumps(record)}\n\n"
            await asyncio.sleep(POLL_SECONDS)
