"""From the simulator's terms and units to the bridge's, and back."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from ratoon.core.actions import Decision
from ratoon.core.observations import Holding, Notice, Observation, Receipt
from ratoon.services.bridge_messages import Order
from ratoon.services.bridge_terms import MESSAGE_TYPES

Json = dict[str, Any]

_LISTED = 50
"""Of posts and of messages, the latest."""

_ACTIONS = {kind: action for action, kind in MESSAGE_TYPES.items()} | {
    "reply_chat": "group_message",
    "hold": "wait",
}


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
    """The time, as the protocol writes it."""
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
