"""Trading in a bridge's world, which cannot fork, and of which there is only one."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from types import MappingProxyType

from ratoon.core.actions import Decision, parse_reply
from ratoon.core.chats import Message
from ratoon.core.episodes import Outcome, Problem
from ratoon.core.errors import ServiceError
from ratoon.core.observations import Observation
from ratoon.core.task import Policy, Split, Task
from ratoon.services import BridgeClient
from ratoon.services.bridge_messages import SEEDS
from ratoon.tasks.trading.prompt import system_message, user_message
from ratoon.tasks.trading.schema import reply_schema
from ratoon.tasks.trading.task import DEFAULTS

DEFAULT_TICKS = 4
SIZES: dict[Split, int] = {"train": 10_000, "validation": 30, "test": 1000}

_UNLISTED = (
    "The bridge takes money for orders but lists no position for them, so every stake counts as "
    "lost, and only waiting can be learned."
)
_UNCLOSED = "The bridge refused to close a position, which counts at the value that it lists."


@dataclass
class _Member:
    """One episode of a group, played as one NPC."""

    policy: Policy
    messages: list[Message] = field(default_factory=list)
    wealth: list[float] = field(default_factory=list)
    """Before each turn, and at the end."""
    refusal: str | None = None
    refusals: int = 0
    valid: bool = True

    async def reply(self, seen: Observation, constrain: bool) -> str:
        self.wealth.append(_wealth(seen))
        self.messages += [] if self.messages else [system_message(seen)]
        self.messages.append(user_message(seen, self.refusal))
        reply = await self.policy(self.messages, schema=reply_schema(seen) if constrain else None)
        self.messages.append(reply.message)
        return reply.text

    def outcome(self) -> Outcome:
        profit = self.wealth[-1] - self.wealth[0]
        return Outcome(
            profit,
            {"profit": profit, "refusals": self.refusals},
            turn_rewards=tuple(after - before for before, after in pairwise(self.wealth)),
            valid=self.valid,
            profit=profit,
        )


class BridgedTradingTask(Task):
    """A problem is a seed. Its group plays as the NPCs of one new world, while the others wait.

    Each tick all look before any acts. The reward is the change in an NPC's wealth.

    Args:
        client: Of a bridge that nothing else uses meanwhile.
        ticks: Turns in an episode. By default to the end of the round, if the world has rounds.
        constrain: Hold replies to the actions that are open.
    """

    metric = "mean profit"
    defaults = MappingProxyType(
        {name: value for name, value in DEFAULTS.items() if not name.startswith("sft")}
        | {"method": "grpo", "profit": "realised", "grpo_batch_size": 8, "eval_size": 100}
    )

    def __init__(
        self, client: BridgeClient, ticks: int | None = None, *, constrain: bool = True
    ) -> None:
        self._client = client
        self._ticks = ticks
        self._constrain = constrain
        self._one_world = asyncio.Lock()
        self._forming: dict[tuple[str, int], tuple[list[_Member], asyncio.Task[None]]] = {}
        self._warnings: set[str] = set()

    @property
    def warnings(self) -> Sequence[str]:
        return sorted(self._warnings)

    def problems(self, split: Split) -> Sequence[Problem]:
        return [Problem(f"seed-{seed}", {"seed": seed}) for seed in SEEDS[split][: SIZES[split]]]

    async def check(self) -> None:
        await self._client.verify()

    async def play(self, problem: Problem, policy: Policy) -> Outcome:
        """A group's episodes all begin in one pass of the event loop, and its world in the next."""
        if (key := (problem.id, problem.seed)) not in self._forming:
            self._forming[key] = [], asyncio.create_task(self._play_group(problem))
        members, world = self._forming[key]
        members.append(member := _Member(policy))
        await world
        return member.outcome()

    async def _play_group(self, problem: Problem) -> None:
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

    async def _steady_view(self, npc: str) -> Observation:
        seen = await self._client.observe(npc)
        if seen.balance != (await self._client.observe(npc)).balance:
            raise ServiceError(
                "The bridge gives an NPC another balance each time that it is asked, so no profit "
                "can be measured. Babylon's earlier server does so when it makes up its scenarios."
            )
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
        for (npc, member), reply in zip(cast.items(), replies, strict=True):
            if isinstance(reply, BaseException):
                raise reply
            member.refusal = await self._carry_out(npc, member, reply)
            member.refusals += member.refusal is not None
        await self._client.tick()

    async def _carry_out(self, npc: str, member: _Member, reply: str) -> str | None:
        """Returns why the reply was refused, if it was."""
        parsed = parse_reply(reply)
        if len(parsed.decisions) != 1:
            member.valid = False
            return parsed.fault or "a turn has only one action"
        (decision,) = parsed.decisions
        receipt = await self._client.act(npc, decision, parsed.reasoning)
        opened = decision.action in ("buy", "open_perp") and not receipt.refusal
        if opened and not (await self._client.observe(npc)).holdings:
            self._warnings.add(_UNLISTED)
        return receipt.refusal

    async def _cash_out(self, npc: str) -> float:
        """Cash can be trusted where a position's size cannot, which may include borrowed money."""
        for held in (await self._client.observe(npc)).holdings:
            if (await self._client.act(npc, Decision("close_position", held.id))).refusal:
                self._warnings.add(_UNCLOSED)
        return _wealth(await self._client.observe(npc))


def _ending(seen: Observation, left: int) -> Observation:
    """The view of an agent whose episode has this many turns left."""
    return replace(seen, ticks_left=min(left, seen.ticks_left or left))


def _wealth(seen: Observation) -> float:
    return seen.balance + sum(held.size + held.unrealized_pnl for held in seen.holdings)
