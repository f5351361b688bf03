"""`kinds`: the recurring sorts of call in a server's traffic, and which are taken over."""

from dataclasses import dataclass
from typing import Any

from ratoon.continual.takeover.overview import described
from ratoon.continual.takeover.standing import Standing
from ratoon.continual.takeover.traffic import survey
from ratoon.store.settings import RegistryConfig
from ratoon.store.store import open_store


@dataclass(frozen=True)
class KindsResult:
    """The kinds in the latest captured calls."""

    store: str
    kinds: tuple[dict[str, Any], ...]
    """The largest first."""
    others: int
    """How many calls are of rarer kinds, or of none, since they hold an image or are very long."""
    refused: tuple[str, ...] = ()

    def summary(self) -> dict[str, Any]:
        return {"store": self.store, "kinds": self.kinds, "others": self.others}


def kinds(**settings: Any) -> KindsResult:
    """Group the captured calls by the fixed text of their prompts.

    Args:
        **settings: Those of `RegistryConfig`.

    Example:
        >>> [(kind["name"], kind["state"]) for kind in ratoon.kinds().kinds]
    """
    config = RegistryConfig.read(settings)
    with open_store(config, must_exist=True) as store:
        traffic = survey(store, config.name)
        found = (Standing(kind, traffic.level, store) for kind in traffic.kinds)
        return KindsResult(store.name, tuple(map(described, found)), traffic.others)
