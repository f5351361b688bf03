"""Trading in a bridge's world, which cannot fork, and of which there is only one."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from types import MappingProxyType
from typing import TYPE_CHECKING, Annotated, Any

from ratoon.config.settings import Count, Mark, Positive
from ratoon.core.actions import Decision
from ratoon.core.episodes import Message, Outcome, Problem
from ratoon.core.errors import ConfigError, ServiceError
from ratoon.core.messages import with_reasoning
from ratoon.core.observations import Observation
from ratoon.core.replies import parse_reply
from ratoon.core.task import Policy, Split, Task
from ratoon.services.bridge_messages import SEEDS
from ratoon.tasks.builder import BuildContext, ConstrainConfig, TaskBuilder
from ratoon.tasks.trading.builder import ProfitConfig
from ratoon.tasks.trading.prompt import reply_schema
from ratoon.tasks.trading.seat import Move, habits, next_prompt, read_decision, turn_rewards
from ratoon.tasks.trading.task import DEFAULTS

if TYPE_CHECKING:
    from ratoon.services.bridge import BridgeClient

DEFAULT_TICKS = 4
SIZES: dict[Split, int] = {"train": 10_000, "validation": 30, "test": 1000}

_UNLISTED = (
    "The bridge takes money for an order but lists no position for it, so no profit can be "
    "measured. Babylon's later server does so."
)

_UNCLOSED = "The bridge refused to close a position, which counts at the value that it lists."


@dataclass
class _Member:
    """One episode of a group, played as one NPC."""

    policy: Policy
    moves: list[Move] = field(default_factory=list)
    prompt: tuple[Message, ...] = ()
    wealth: list[float] = field(default_factory=list)
    """Before each turn, and at the end."""

    async def reply(self, seen: Observation, constrain: bool) -> str:
        self.wealth.append(_wealth(seen))
        self.prompt = next_prompt(self.moves, seen)
        schema = reply_schema(seen) if constrain else None
        reply = await self.policy(self.prompt, schema=schema)
        return with_reasoning(reply.reasoning, reply.text)

    def outcome(self, stake_limit: float) -> Outcome:
        profit = self.wealth[-1] - self.wealth[0]
        gains = [(after - before) / stake_limit for before, after in pairwise(self.wealth)]
        rewards = turn_rewards(self.moves, gains)
        return Outcome(
            sum(rewards),
            {"profit": profit, **habits(self.moves)},
            turn_rewards=rewards,
            valid=all(move.decision for move in self.moves),
            profit=profit,
        )


class BridgedTradingTask(Task):
    """A problem is a seed. Its group plays as the NPCs of one new world, while the others wait.

    Each tick all look before any acts. The reward is the change in an NPC's wealth, in units of
    the stake limit, as in the simulator. The server's own ``pnl`` can be random, and is not used.

    Args:
        client: Of a bridge that nothing else uses meanwhile.
        ticks: Turns in an episode. By default to the end of the round, if the world has rounds.
        constrain: Hold replies to the actions that are open.
    """

    metric = "mean profit"
    defaults = MappingProxyType(
        {name: value for name, value in DEFAULTS.items() if not name.startswith("sft")}
        | {"method": "grpo", "grpo_batch_size": 8, "eval_size": 200}
        | {"group_size": 8}  # the members share a world, and more would crowd out its edge
    )

    def __init__(
        self, client: "BridgeClient", ticks: int | None = None, *, constrain: bool = True
    ) -> None:
        self._client = client
        self._ticks = ticks
        self._constrain = constrain
        self._one_world = asyncio.Lock()
        self._forming: dict[tuple[str, int], tuple[list[_Member], asyncio.Task[float]]] = {}
        self._warnings: set[str] = set()

    @property
    def warnings(self) -> Sequence[str]:
        return sorted(self._warnings)

    def problems(self, split: Split) -> Sequence[Problem]:
        return [Problem(f"seed-{seed}", {"seed": seed}) for seed in SEEDS[split][: SIZES[split]]]

    async def check(self) -> None:
        await self._client.verify()

    async def play(self, problem: Problem, policy: Policy) -> Outcome:
        """Join the group. Its episodes all join in one event loop pass, before the world starts."""
        if (key := (problem.id, problem.seed)) not in self._forming:
            self._forming[key] = [], asyncio.create_task(self._play_group(problem))
        members, world = self._forming[key]
        members.append(member := _Member(policy))
        return member.outcome(await world)

    async def _play_group(self, problem: Problem) -> float:
        """Returns the stake limit of its world."""
        members, _ = self._forming.pop((problem.id, problem.seed))
        async with self._one_world:
            npcs = await self._client.start(len(members), problem.row["seed"], ["trader"])
            cast = dict(zip(npcs, members, strict=True))
            first = await self._steady_view(next(iter(cast)))
            for left in range(self._ticks or first.ticks_left or DEFAULT_TICKS, 0, -1):
                await self._play_tick(cast, left)
            for npc, member in cast.items():
                member.wealth.append(await self._cash_out(npc))
            await self._client.verify()
        return first.stake_limit

    async def _steady_view(self, npc: str) -> Observation:
        seen = await self._client.observe(npc)
        if seen.balance != (await self._client.observe(npc)).balance:
            raise ServiceError(
                "The bridge gives an NPC another balance each time that it is asked, so no profit "
                "can be measured. Babylon's earlier server does so when it makes up its scenarios."
            )
        if seen.balance <= 0:
            raise ServiceError("The bridge gives a new NPC no money to trade with.")
        return seen

    async def _play_tick(self, cast: dict[str, _Member], left: int) -> None:
        views = [await self._client.observe(npc) for npc in cast]
        replies = await asyncio.gather(
            *(
                member.reply(_ending(seen, left), self._constrain)
                for member, seen in zip(cast.values(), views, strict=True)
            ),
            return_exceptions=True,
        )
        for (npc, member), seen, reply in zip(cast.items(), views, replies, strict=True):
            if isinstance(reply, BaseException):
                raise reply
            member.moves.append(move := await self._carry_out(npc, member.prompt, reply))
            if move.stake and not (seen.holdings or (await self._client.observe(npc)).holdings):
                raise ServiceError(_UNLISTED)
        await self._client.tick()

    async def _carry_out(self, npc: str, prompt: tuple[Message, ...], reply: str) -> Move:
        if not isinstance(read := read_decision(reply), Decision):
            return Move(prompt, reply, None, read)
        receipt = await self._client.act(npc, read, parse_reply(reply).reasoning)
        return Move(prompt, reply, read, receipt)

    async def _cash_out(self, npc: str) -> float:
        """Close positions to measure wealth. A position's size may include borrowed money."""
        for held in (await self._client.observe(npc)).holdings:
            if (await self._client.act(npc, Decision("close_position", held.id))).refusal:
                self._warnings.add(_UNCLOSED)
        return _wealth(await self._client.observe(npc))


def _ending(seen: Observation, left: int) -> Observation:
    """The view of an agent whose episode has this many turns left."""
    return replace(seen, ticks_left=min(left, seen.ticks_left or left))


def _wealth(seen: Observation) -> float:
    return seen.balance + sum(held.size + held.unrealized_pnl for held in seen.holdings)


class BridgeBuilder(TaskBuilder, ProfitConfig, ConstrainConfig):
    """Trading through a bridge."""

    shares_world = True

    bridge_url: Annotated[str | None, Mark.SECRET, Mark.MAY_CHANGE] = None
    """For trading: play in the world of this simulation bridge, in place of the simulator's."""
    bridge: bool = False
    """The same, at SIMULATION_BRIDGE_URL, or else at port 3001 of this machine."""
    bridge_ticks: Count | None = None
    """Turns in an episode there. By default 4, or one round of `ratoon bridge`."""
    bridge_timeout: Annotated[Positive, Mark.MAY_CHANGE] = 30.0
    """Seconds that the bridge has for one request."""

    @property
    def replaces_task(self) -> bool:
        return self.task == "trading" and (self.bridge or self.bridge_url is not None)

    def check_run(self, config: Any) -> None:
        config.refuse("a bridge's worlds have no known difficulty", "curriculum")
        if "demonstrations" in self.signals and config.mode != "offline":
            raise ConfigError(
                "A bridge has no demonstrations for supervised training. Train with --method sft "
                "and no bridge first, and give the result as --adapter."
            )

    def build(self, context: BuildContext) -> Task:
        if self.stated().get("profit") == "expected":
            raise ConfigError("--profit does not apply here: a bridge tells only realised profit.")
        from ratoon.services.bridge import BridgeClient

        client = BridgeClient(self.bridge_url, self.bridge_timeout)
        return BridgedTradingTask(client, self.bridge_ticks, constrain=self.constrain)
