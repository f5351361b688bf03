"""The simulator as the bridge protocol has it: one world, which never ends."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ratoon.core.actions import Decision
from ratoon.core.observations import Observation, Receipt
from ratoon.core.seeds import derive_seed
from ratoon.core.task import Split
from ratoon.market import World, scenario, scenario_ids
from ratoon.services.bridge_messages import SEEDS

ACTIONS_PER_TICK = 50

_STAKING = ("buy", "open_perp", "trade", "tip")


class EndlessWorld:
    """Plays scenario after scenario. Each is a round, whose gain or loss is carried over.

    Attributes:
        archetypes: Each NPC's, by its id. It is only a label.
        ticks: Over all rounds.
    """

    def __init__(self, difficulty: str, seed: int, archetypes: Sequence[str]) -> None:
        self.seed, self.ticks = seed, 0
        self.archetypes: Mapping[str, str] = {
            f"npc-{number:03}": name for number, name in enumerate(archetypes)
        }
        split: Split = next((name for name, seeds in SEEDS.items() if seed in seeds), "train")
        self._pool = scenario_ids(difficulty, split)
        self._carried = dict.fromkeys(self.archetypes, 0.0)
        self._actions: Counter[str] = Counter()
        self._round = self._next_round()

    def observe(self, npc: str) -> Observation:
        """What an NPC can know now."""
        seen = self._round.observe(npc)
        return replace(seen, balance=seen.balance + self._carried[npc])

    def act(self, npc: str, decision: Decision) -> Receipt:
        """Carry out an action, or else refuse it with a reason."""
        self._actions[npc] += 1
        if self._actions[npc] > ACTIONS_PER_TICK:
            return Receipt(f"a tick has room for {ACTIONS_PER_TICK} actions")
        if decision.action in _STAKING:
            seen = self.observe(npc)
            amount = decision.amount or seen.max_stake or 0.0
            if amount > seen.balance:
                return Receipt(f"{amount:g} is more than your balance of {seen.balance:.2f}")
        return self._round.act(npc, decision)

    def tick(self) -> bool:
        """Let time pass, and say whether that ended a round."""
        self._round.tick()
        self.ticks += 1
        self._actions.clear()
        if ended := self._round.finished:
            for npc in self._carried:
                self._carried[npc] += self._round.profit(npc)
            self._round = self._next_round()
        return ended

    def _next_round(self) -> World:
        seed = derive_seed(self.seed, self.ticks)
        return World(scenario(self._pool[seed % len(self._pool)]), seed, list(self.archetypes))
