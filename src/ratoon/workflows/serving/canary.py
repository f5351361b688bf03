"""Judging a canary by the rewards that reach the store."""

import asyncio
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta

from ratoon.evaluation.sequential import CanaryTest
from ratoon.store import BASE, Captures

OVERLAP = timedelta(minutes=5)
"""Each look reaches back behind the last, for slow commits and for other servers' clocks."""


@dataclass
class Trial:
    """Counts the rewards of the calls that two versions have answered since a time."""

    captures: Captures
    name: str
    since: datetime
    test: CanaryTest
    live: int = BASE
    canary: int = BASE
    _counted: set[str] = field(default_factory=set)
    _read_up_to: datetime | None = None

    async def update(self) -> None:
        await asyncio.to_thread(self._count)

    @property
    def in_words(self) -> str:
        """Once there is a verdict."""
        test = self.test
        return (
            f"The canary did {test.verdict}: its users' mean reward differs by "
            f"{test.difference:+.3g} (p = {test.p_value:.2g})."
        )

    def _count(self) -> None:
        versions = {"live": self.live, "canary": self.canary}
        now = datetime.now(UTC)
        for found in self.captures.rewards(self.name, self.since, self._read_up_to):
            # Another server may still be in the trial before this one.
            if found.trajectory_id not in self._counted and found.version == versions[found.arm]:
                self._counted.add(found.trajectory_id)
                self.test.add(found.user, found.reward, canary=found.arm == "canary")
        self._read_up_to = now - OVERLAP
