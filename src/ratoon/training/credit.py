"""Credit assignment: the advantage of each episode and turn, relative to its group."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest
from statistics import fmean, stdev
from typing import Annotated, Literal

from ratoon.config.settings import Settings, Share, Unused
from ratoon.core.episodes import Episode, Group, as_reward, is_tie
from ratoon.core.errors import TaskError

ByTurn = list[float]


def less_the_mean(rewards: Sequence[float]) -> list[float]:
    mean = fmean(rewards)
    return [reward - mean for reward in rewards]


def group_advantages(
    rewards: Sequence[float | None],
    *,
    scale: bool = True,
    compare: Callable[[Sequence[float]], Sequence[float]] = less_the_mean,
) -> list[float | None]:
    """Each reward less the group's mean and, with ``scale``, over its standard deviation.

    Each episode counts once, however many turns it has. One without a score stays out of the
    mean and gets ``None``. Rewards that differ only by float32 rounding are tied, and get 0.
    """
    scored = [reward for reward in rewards if reward is not None]
    if len(scored) < 2 or is_tie(scored):
        return [None if reward is None else 0.0 for reward in rewards]
    leads, spread = iter(compare(scored)), stdev(scored) if scale else 1.0
    return [None if reward is None else next(leads) / spread for reward in rewards]


@dataclass(frozen=True)
class Credited:
    """A group, and the advantage of each turn of each episode. An unscored one has ``None``."""

    group: Group
    advantages: Sequence[ByTurn | None]

    @cached_property
    def has_signal(self) -> bool:
        """Whether some turn did better or worse than its baseline."""
        return any(any(turns or ()) for turns in self.advantages)


class CreditConfig(Settings):
    """Which turns of an episode get the credit for its reward.

    With ``episode``, every turn has the advantage of its episode's whole reward. With ``return``,
    a turn answers only for what came after it, against the members that reached the same turn.
    ``gae`` is generalised advantage estimation, with the other members' returns as its critic.
    """

    credit: Literal["episode", "return", "gae"] = "episode"
    """Credit a turn by its episode's whole reward, by what came after it, or by GAE."""
    gamma: Annotated[Share, Unused("with --credit episode", lambda c: c.credit == "episode")] = 0.99
    """For credit by return or GAE: what a reward is worth one turn earlier."""
    gae_lambda: Annotated[Share, Unused("with --credit {credit}", lambda c: c.credit != "gae")] = (
        0.95
    )
    """For GAE: from 0, which trusts the baseline after one turn, to 1, which never does."""

    def credit_by_turn(self, group: Group, *, scale: bool = True) -> Credited:
        """Per-turn advantages, by return or by GAE. ``scale`` normalises them turn by turn."""
        episodes = group.episodes
        scored = [episode for episode in episodes if episode.reward is not None]
        rewards = [_turn_rewards(episode, group.problem.id) for episode in scored]
        returns = [_discounted(earned, self.gamma) for earned in rewards]
        if self.credit == "return":
            advantages = _minus_turn_mean(returns)
        else:
            advantages = list(map(self._gae, rewards, _values(scored, returns)))
        size = max((abs(value) for turns in returns for value in turns), default=0.0)
        advantages = [[0.0 if is_tie([size, size + a]) else a for a in row] for row in advantages]
        rows = iter(_fill_lone_turns(_scaled(advantages, returns) if scale else advantages))
        return Credited(group, [None if e.reward is None else next(rows) for e in episodes])

    def _gae(self, rewards: ByTurn, values: ByTurn) -> ByTurn:
        ahead = [*values, 0.0][1:]
        td_errors = [
            reward + self.gamma * then - now
            for reward, now, then in zip(rewards, values, ahead, strict=True)
        ]
        return _discounted(td_errors, self.gamma * self.gae_lambda)


def _turn_rewards(episode: Episode, problem: str) -> ByTurn:
    """Each turn's reward. The last turn also gets the rest of the episode's reward."""
    turns, reward = len(episode.turns), episode.reward or 0.0
    earned = [as_reward(value) for value in episode.outcome.turn_rewards] or [0.0] * turns
    if len(earned) != turns:
        raise TaskError(f"{problem}: the task gave {len(earned)} turn_rewards for {turns} turns.")
    if earned:
        earned[-1] += reward - sum(earned)
    return earned


def _discounted(values: ByTurn, discount: float) -> ByTurn:
    """For each turn, the discounted sum from there to the end."""
    sums = list(values)
    for turn in reversed(range(len(sums) - 1)):
        sums[turn] += discount * sums[turn + 1]
    return sums


def _minus_turn_mean(returns: Sequence[ByTurn]) -> list[ByTurn]:
    means = [fmean(turn) for turn in _by_turn(returns)]
    return [[value - mean for value, mean in zip(row, means, strict=False)] for row in returns]


def _values(episodes: Sequence[Episode], returns: Sequence[ByTurn]) -> list[ByTurn]:
    """GAE's value estimates: the mean return of the group's other episodes at the same turn.

    Episodes with the same prompt at that turn are preferred, and a turn that no other episode
    reached uses its own return. With no shared prompts, GAE acts as ``return`` with a discount of
    gamma times lambda.
    """
    met: dict[Hashable, dict[int, float]] = defaultdict(dict)
    for member, episode in enumerate(episodes):
        for number, turn in enumerate(episode.turns):
            met[number][member] = met[number, turn.prompt][member] = returns[member][number]

    def value(member: int, number: int) -> float:
        for place in ((number, episodes[member].turns[number].prompt), number):
            if others := [earned for other, earned in met[place].items() if other != member]:
                return fmean(others)
        return returns[member][number]

    return [[value(m, number) for number in range(len(row))] for m, row in enumerate(returns)]


def _scaled(advantages: Sequence[ByTurn], returns: Sequence[ByTurn]) -> list[ByTurn]:
    """Normalise each turn separately, so that a noisy turn does not dominate the gradient.

    The divisor is the standard deviation of the returns, so variance that the baseline removed is
    not scaled up again. If the advantages deviate more, their deviation is used.
    """
    deviations = [
        max(stdev(earned), math.hypot(*leads) / math.sqrt(len(leads) - 1)) if any(leads) else 1.0
        for leads, earned in zip(_by_turn(advantages), _by_turn(returns), strict=True)
    ]
    return [[a / size for a, size in zip(row, deviations, strict=False)] for row in advantages]


def _fill_lone_turns(advantages: Sequence[ByTurn]) -> list[ByTurn]:
    """Give turns that only one episode reached the advantage of its last comparable turn.

    That turn's return includes their rewards, and its baseline is independent of them.
    """
    compared = sum(len(turn) > 1 for turn in _by_turn(advantages))
    if not compared:
        return list(advantages)
    return [
        row[:compared] + row[compared - 1 : compared] * (len(row) - compared) for row in advantages
    ]


def _by_turn(rows: Sequence[ByTurn]) -> list[list[float]]:
    """For each turn, the values of the members that reached it."""
    return [[value for value in turn if value is not None] for turn in zip_longest(*rows)]
