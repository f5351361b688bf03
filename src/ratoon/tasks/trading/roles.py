"""The archetypes that a model is trained to play."""

import math
import random
from collections.abc import Mapping
from dataclasses import dataclass

from ratoon.core.errors import ConfigError
from ratoon.core.seeds import derive_seed
from ratoon.rewards import Archetype


@dataclass(frozen=True)
class Roles:
    """One archetype, or a weighted mix of them."""

    archetypes: tuple[Archetype, ...]
    weights: tuple[float, ...]
    named: bool
    """Whether the prompt says which to play, as that of a mix must."""

    @classmethod
    def parse(cls, text: str, known: Mapping[str, Archetype]) -> "Roles":
        """Read ``degen``, or a mix such as ``trader:2,degen:1``. A weight is 1 unless given."""
        if text.strip().lower() == "all":
            raise ConfigError("`ratoon sweep` trains all archetypes, with an adapter for each.")
        entries = [entry.partition(":") for entry in text.split(",") if entry.strip()]
        if not entries:
            raise ConfigError("--archetype needs a name, or a mix such as trader:2,degen:1.")
        archetypes = tuple(known[name] for name, _, _ in entries)
        weights = tuple(_weight(weight) if colon else 1.0 for _, colon, weight in entries)
        return cls(archetypes, weights, named=len(entries) > 1 or ":" in text)

    def draw(self, seed: int) -> Archetype:
        """The role of the group with this seed."""
        return random.Random(derive_seed(seed, "role")).choices(self.archetypes, self.weights)[0]


def _weight(text: str) -> float:
    try:
        weight = float(text)
    except ValueError:
        weight = math.nan
    if not 0 < weight < 1e9:
        raise ConfigError(f"--archetype: a weight must be a number above 0, not {text!r}.")
    return weight
