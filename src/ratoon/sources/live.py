"""A task, played by the model under training."""

from collections.abc import Mapping, Sequence
from typing import Any

from ratoon.core.episodes import Group, Problem
from ratoon.core.errors import TaskError
from ratoon.core.seeds import derive_seed
from ratoon.rollout import Plays
from ratoon.sources.curriculum import Curriculum
from ratoon.sources.deck import Deck

MAX_BATCHES_UNSCORED = 5


class Dealer:
    """Says which problems are played next: all in turn, or those of a curriculum."""

    def __init__(self, problems: Sequence[Problem], seed: int, *, curriculum: bool) -> None:
        self.problems = problems
        self._seed = seed
        self._deck = Deck(problems, seed)
        self._curriculum = Curriculum(problems, self._deck, seed) if curriculum else None
        self._batches_unscored = 0

    def deal(self, count: int) -> tuple[list[int], int]:
        """The indices of up to ``count`` problems, and the seed to play them with."""
        seed = derive_seed(self._seed, "play", self._deck.dealt)
        return (self._curriculum or self._deck).deal(count), seed

    def hear(self, hand: Sequence[int], groups: Sequence[Group]) -> None:
        """Learn how those went, and give up on a task that never scores."""
        if self._curriculum:
            self._curriculum.hear(hand, groups)
        episodes = [episode for group in groups for episode in group.episodes]
        scored = any(episode.reward is not None for episode in episodes)
        self._batches_unscored = 0 if scored else self._batches_unscored + 1
        if self._batches_unscored >= MAX_BATCHES_UNSCORED:
            cause = next((e.error for e in episodes if e.error), "the reward was always None")
            raise TaskError(f"No episode of {MAX_BATCHES_UNSCORED} batches got a score: {cause}")

    def state(self) -> dict[str, Any]:
        learned = {"curriculum": self._curriculum.state()} if self._curriculum else {}
        return {"dealt": self._deck.dealt, **learned}

    def restore(self, state: Mapping[str, Any]) -> None:
        self._deck.dealt = state["dealt"]
        if self._curriculum:
            self._curriculum.restore(state["curriculum"])


class LiveSource:
    """Plays fresh episodes of the next problems."""

    def __init__(
        self,
        player: Plays,
        problems: Sequence[Problem],
        group_size: int,
        seed: int,
        *,
        curriculum: bool = False,
    ) -> None:
        self._player = player
        self._group_size = group_size
        self._dealer = Dealer(problems, seed, curriculum=curriculum)

    def next_groups(self, count: int) -> list[Group]:
        hand, seed = self._dealer.deal(count)
        problems = [self._dealer.problems[index] for index in hand]
        groups = self._player.play(problems, self._group_size, seed)
        self._dealer.hear(hand, groups)
        return groups

    def state(self) -> dict[str, Any]:
        return self._dealer.state()

    def restore(self, state: Mapping[str, Any]) -> None:
        self._dealer.restore(state)
