"""The simulator as the bridge protocol has it: one endless world, in the bridge's terms."""

import asyncio
import json
from collections import Counter, deque
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from itertools import islice
from typing import Any

from ratoon.core.actions import Decision
from ratoon.core.observations import Holding, Notice, Observation, Receipt
from ratoon.core.seeds import derive_seed
from ratoon.core.task import Split
from ratoon.market import World, scenario, scenario_ids
from ratoon.services.bridge_messages import MESSAGE_TYPES, SEEDS, Order

Json = dict[str, Any]

_LISTED = 50
"""How many of the latest posts and messages a scenario lists."""

_ACTIONS = {kind: action for action, kind in MESSAGE_TYPES.items()} | {
    "reply_chat": "group_message",
    "hold": "wait",
}

ACTIONS_PER_TICK = 50
_STAKING = ("buy", "open_perp", "trade", "tip")
KEPT = 10_000
POLL_SECONDS = 0.1


def as_decision(order: Order) -> Decision:
    """What an order asks for. The simulator refuses it if it makes no sense."""
    match order.type.split("_"):
        case ["buy" | "sell" as verb, *side] if side in ([], ["yes"], ["no"]):
            return Decision(verb, order.market_id, order.amount, side[0] if side else order.side)
        case ["open", "long" | "short" as direction]:
            return Decision("open_perp", order.ticker, order.amount, direction, order.leverage)
        case ["close", "position" | "long" | "short" as what]:
            named = order.ticker if what == "position" else f"{order.ticker}-{what}"
            action = "close_perp" if order.ticker and order.amount else "close_position"
            return Decision(action, order.position_id or named or order.market_id, order.amount)
    action = _ACTIONS.get(order.type, order.type)
    target = order.target or order.market_id or order.ticker
    target = target or (order.content if action == "post" else order.side)
    return Decision(action, target, order.amount, order.side, order.leverage, order.content)


def as_scenario(npc: str, archetype: str, seen: Observation) -> Json:
    """An observation, in the spellings of both of Babylon's servers."""
    return {
        "npcId": npc,
        "archetype": archetype,
        "balance": seen.balance,
        "ticksLeft": seen.ticks_left,
        "maxStake": seen.max_stake,
        "marketState": {
            "perpMarkets": [
                {
                    "ticker": perp.ticker,
                    "currentPrice": perp.price,
                    "changePercent24h": 100 * perp.change,
                    "volume24h": perp.volume,
                }
                for perp in seen.perps
            ],
            "predictionMarkets": [
                {
                    "id": market.id,
                    "question": market.question,
                    "title": market.question,
                    "yesPrice": 100 * market.yes_price,
                    "noPrice": 100 - 100 * market.yes_price,
                }
                for market in seen.predictions
            ],
        },
        "positions": [_position(held) for held in seen.holdings],
        "recentNews": [
            {"source": news.source, "content": news.text, "timestamp": now()} for news in seen.news
        ],
        "socialContext": {
            "relationships": [
                {"actorId": name, "actorName": name, "sentiment": 0} for name in seen.contacts
            ],
            "groupChats": list(seen.groups),
            "recentMessages": _latest(seen.messages),
            "recentPosts": _latest(seen.posts),
            "reputation": seen.reputation,
        },
    }


def as_outcome(receipt: Receipt, after: Observation) -> Json:
    """The answer to an order. Its ``pnl`` is what closing a position made."""
    reputation = receipt.details.get("reputationDelta", 0)
    return {
        "success": receipt.refusal is None,
        "pnl": receipt.details.get("pnl", 0),
        "newBalance": after.balance,
        "newPositions": [_position(held) for held in after.holdings],
        "socialImpact": {
            "reputationDelta": reputation,
            "followersGained": receipt.details.get("followersGained", 0),
            "reputation_delta": reputation,
            "likes_received": receipt.details.get("positiveReactions", 0),
            "replies_received": 0,
        },
        "events": [],
    } | ({"error": receipt.refusal} if receipt.refusal else {})


def market_changes(before: Observation, after: Observation) -> list[Json]:
    """How far each perp has moved, in money."""
    prices = {perp.ticker: perp.price for perp in before.perps}
    return [
        {"ticker": p.ticker, "priceChange": p.price - prices[p.ticker], "volume": p.volume}
        for p in after.perps
        if p.ticker in prices
    ]


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def _position(held: Holding) -> Json:
    is_perp = held.side in ("long", "short")
    return {
        "id": held.id,
        "marketType": "perp" if is_perp else "prediction",
        "ticker" if is_perp else "marketId": held.market,
        "side": held.side,
        "size": held.size,
        "unrealizedPnL": held.unrealized_pnl,
    }


def _latest(notices: Sequence[Notice]) -> list[Json]:
    return [{"from": notice.source, "content": notice.text} for notice in notices[-_LISTED:]]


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


class Records:
    """A buffer of executed actions. Ids are never reused, so a reader's cursor survives a reset."""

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
