"""Scripted agents. Each decides from one observation, which is all that a model gets."""

import random
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import MappingProxyType

from ratoon.core.actions import Decision
from ratoon.core.observations import Notice, Observation
from ratoon.market import pricing
from ratoon.market.exchange import CENT
from ratoon.market.fate import DRIFT, evidence_of
from ratoon.market.phrases import read_news

Agent = Callable[[Observation, random.Random], Decision]

STAKES = (0.1, 0.25, 0.5, 1.0)
"""The shares of the stake limit that `at_random` bets."""
LEVERAGES = (1.0, 2.0, 5.0)
_WAIT = Decision("wait")
_CHAT_PROBABILITY = 0.3
_REMARKS = ("Hello!", "Any news?", "Nice trade.", "Prices look high.", "Prices look low.")
_USUAL_VOLATILITY = 0.04


def wait(seen: Observation, luck: random.Random) -> Decision:
    """Never trades."""
    return _WAIT


def at_random(seen: Observation, luck: random.Random) -> Decision:
    """Picks uniformly among each side of each market, closing and waiting. Sometimes chats."""
    if seen.contacts and luck.random() < _CHAT_PROBABILITY:
        return _chat(seen, luck)
    stake, leverage = round(luck.choice(STAKES) * seen.stake_limit, 2), luck.choice(LEVERAGES)
    choices = [_WAIT]
    if CENT <= stake <= seen.balance:
        for quote in seen.predictions:
            choices += [Decision("buy", quote.id, stake, side) for side in ("yes", "no")]
        for perp in seen.perps:
            sides = ("long", "short")
            choices += [Decision("open_perp", perp.ticker, stake, s, leverage) for s in sides]
    if seen.holdings:
        choices.append(Decision("close_position", luck.choice(seen.holdings).id))
    return luck.choice(choices)


def momentum(seen: Observation, luck: random.Random) -> Decision:
    """Follows the perp that moved most, or else backs the strongest favourite. Reads no news."""
    if (stake := min(seen.balance, seen.stake_limit / 2)) < CENT:
        return _WAIT
    if perp := max(seen.perps, key=lambda perp: abs(perp.change), default=None):
        side = "long" if perp.change > 0 else "short"
        return Decision("open_perp", perp.ticker, stake, side, pricing.USUAL_LEVERAGE)
    if quote := max(seen.predictions, key=lambda quote: abs(quote.yes_price - 0.5), default=None):
        return Decision("buy", quote.id, stake, "yes" if quote.yes_price > 0.5 else "no")
    return _WAIT


def last_news(seen: Observation, luck: random.Random) -> Decision:
    """Stakes the limit the way that the last news about a market points, whatever its source."""
    stake, news = min(seen.balance, seen.stake_limit), [*_read(seen, seen.news)]
    if stake < CENT or not news:
        return _WAIT
    market, evidence = news[-1]
    if any(perp.ticker == market for perp in seen.perps):
        return Decision("open_perp", market, stake, "long" if evidence > 0 else "short", 1.0)
    return Decision("buy", market, stake, "yes" if evidence > 0 else "no")


def informed(seen: Observation, luck: random.Random) -> Decision:
    """Weighs news by its source's reliability, and places the order of highest expected profit.

    It understands only the simulator's phrases, and takes each price as the probability before the
    news, even if other agents have moved it.
    """
    if (most := min(seen.balance, seen.stake_limit)) < CENT:
        return _WAIT
    return max([(0.0, _WAIT), *_orders(seen, most)], key=lambda order: order[0])[1]


def _orders(seen: Observation, most: float) -> Iterator[tuple[float, Decision]]:
    """Yield the expected profit and the best order for each market."""
    evidence: dict[str, float] = defaultdict(float)
    for market, more in _read(seen, (*seen.news, *seen.posts, *seen.messages)):
        evidence[market] += more
    for quote in seen.predictions:
        if evidence[quote.id] and 0 < quote.yes_price < 1:
            side, sign = ("yes", 1) if evidence[quote.id] > 0 else ("no", -1)
            log_odds = sign * pricing.logit(quote.yes_price)
            chance = pricing.sigmoid(log_odds + abs(evidence[quote.id]))
            price = pricing.sigmoid(log_odds)
            gain, stake = pricing.best_bet(price, chance, seen.stake_limit, most)
            yield (
                gain * (stake >= CENT),
                Decision("buy", quote.id, min(most, round(stake, 2)), side),
            )
    for perp in seen.perps:
        log_odds = evidence[perp.ticker] + 2 * DRIFT * perp.change / _USUAL_VOLATILITY**2
        move = DRIFT * (2 * pricing.sigmoid(log_odds) - 1) * (seen.ticks_left or 1)
        side = "long" if move > 0 else "short"
        order = Decision("open_perp", perp.ticker, most, side, pricing.USUAL_LEVERAGE)
        yield pricing.perp_gain(abs(move), seen.stake_limit, most), order


def _read(seen: Observation, notices: Iterable[Notice]) -> Iterator[tuple[str, float]]:
    """Yield each market whose subject a line names, and what the line adds to its log-odds."""
    names = {quote.id: f" {quote.question} yes on {quote.id} " for quote in seen.predictions}
    for notice in notices:
        if news := read_news(notice.text):
            subject, good = news
            tickers = [perp.ticker for perp in seen.perps if perp.ticker.lower() == subject]
            for market in tickers or [id for id in names if f" {subject} " in names[id].lower()]:
                yield market, evidence_of(notice.source, good)


def _chat(seen: Observation, luck: random.Random) -> Decision:
    person, remark = luck.choice(seen.contacts), luck.choice(_REMARKS)
    choices = [Decision("post", remark), Decision("research"), Decision("request_info", person)]
    for action in ("send_dm", "comment", "mention", "share_info"):
        choices.append(Decision(action, person, content=remark))
    if seen.groups:
        group = luck.choice(seen.groups)
        choices += [Decision("join_group", group), Decision("group_message", group, content=remark)]
    if (tip := round(STAKES[0] * seen.stake_limit, 2)) <= seen.balance:
        choices.append(Decision("tip", person, tip))
    return luck.choice(choices)


AGENTS: Mapping[str, Agent] = MappingProxyType(
    {
        "wait": wait,
        "random": at_random,
        "momentum": momentum,
        "last-news": last_news,
        "informed": informed,
    }
)
