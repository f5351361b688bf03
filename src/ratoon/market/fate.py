"""Generating a world's course: first the true outcomes, then noisy news about them.

Nothing here depends on what agents do, so one scenario and seed always give the same course.
"""

import random
from collections.abc import Iterator

from ratoon.core.observations import Notice, PerpQuote, PredictionQuote
from ratoon.core.seeds import derive_seed
from ratoon.market.phrases import Tone, write_news
from ratoon.market.pricing import Course, Frame, Perp, Report, logit, sigmoid
from ratoon.market.scenarios import LEVELS, REGIMES, Scenario, Topic

ANALYST = "Analyst"
RELIABILITY = {
    "Wire": 0.88,
    "Blog": 0.7,
    "Gossip": 0.55,
    ANALYST: 0.9,
    "Ada": 0.8,
    "Ben": 0.6,
    "Max": 0.25,
    "insiders": 0.8,
    "lounge": 0.55,
}
"""How often each source is right. Max is a liar."""
DRIFT = 0.015
"""The mean move of a perp in a tick, in the direction of its trend."""
PRICE_LIMITS = (0.02, 0.98)


def evidence_of(source: str, good: bool) -> float:
    """What a source's good or bad news adds to the log-odds of YES or an upward trend."""
    return logit(RELIABILITY.get(source, 0.5)) * (1 if good else -1)


def draw_course(scenario: Scenario, seed: int) -> Course:
    """Generate a course from a seed. Shuffling the news changes neither outcomes nor prices."""
    fate = _CourseGenerator(scenario, seed)
    outcomes = {topic.id: fate.truth[topic.id] for topic in scenario.questions}
    return Course(tuple(fate.frames()), outcomes, fate.private_report)


class _CourseGenerator:
    def __init__(self, scenario: Scenario, seed: int) -> None:
        self.scenario, self.seed = scenario, derive_seed(scenario.id, seed)
        self.level, self.regime = LEVELS[scenario.difficulty], REGIMES[scenario.regime]
        self.luck = random.Random(self.seed)
        self.topics = {topic.id: topic for topic in (*scenario.questions, *scenario.perps)}
        self.priors = {topic.id: topic.price for topic in scenario.questions}
        self.priors |= {topic.id: self.regime.optimism for topic in scenario.perps}
        self.truth = {id: self.luck.random() < prior for id, prior in self.priors.items()}
        self.decoy = {id: self.luck.random() < prior for id, prior in self.priors.items()}

    def frames(self) -> Iterator[Frame]:
        """A question's price takes in each report a tick late, so only fresh news gives an edge."""
        known = {id: logit(prior) for id, prior in self.priors.items()}
        priced = {topic.id: known[topic.id] for topic in self.scenario.questions}
        quotes = [
            PerpQuote(topic.id, topic.price, self._change(topic.id))
            for topic in self.scenario.perps
        ]
        for _ in range(self.scenario.ticks):
            predictions = {id: self._quote(id, log_odds) for id, log_odds in priced.items()}
            for quote in quotes:
                known[quote.ticker] += 2 * DRIFT * quote.change / self.regime.volatility**2
            known |= priced
            notices = []
            for source, topic in self._agenda():
                report, true_evidence = self._report(source, topic, self.luck)
                notices.append(report.notice)
                known[topic.id] += report.evidence
                if topic.id in priced:
                    priced[topic.id] += true_evidence
            news = [notice for notice in notices if notice.source in self.level.sources]
            posts = tuple(notice for notice in notices if notice.source in self.level.contacts)
            if self.level.noise:
                news += [self._noise() for _ in range(self.level.noise)]
                self.luck.shuffle(news)
            yield Frame(predictions, self._perps(quotes), dict(known), tuple(news), posts)
            quotes = [self._move(quote) for quote in quotes]
        yield Frame({}, self._perps(quotes))

    def private_report(self, tick: int, source: str, market: str | None) -> Report:
        """A report with its own seed, so that asking for it does not change later events."""
        if market is None:
            market = [*self.topics][derive_seed(self.seed, tick, source) % len(self.topics)]
        luck = random.Random(derive_seed(self.seed, tick, source, market))
        return self._report(source, self.topics[market], luck)[0]

    def _agenda(self) -> list[tuple[str, Topic]]:
        """Who reports on what in public this tick, with the news in the order of the markets."""
        topics = [*self.topics.values()]
        chosen = sorted(self.luck.sample(range(len(topics)), min(len(topics), self.level.news)))
        posters = self.luck.sample(self.level.contacts, self.level.posts)
        return [
            *((self.luck.choice(self.level.sources), topics[i]) for i in chosen),
            *((contact, self.luck.choice(topics)) for contact in posters),
        ]

    def _report(self, source: str, topic: Topic, luck: random.Random) -> tuple[Report, float]:
        """The report that agents read, and the log-odds evidence of the unshuffled report."""
        good = self.truth[topic.id] == (luck.random() < RELIABILITY[source])
        decoy = self.decoy[topic.id] == (luck.random() < RELIABILITY[source])
        evidence = evidence_of(source, good)
        shown, worth = (decoy, 0.0) if self.scenario.shuffled_news else (good, evidence)
        text = write_news(topic.kind, topic.subject, "good" if shown else "bad", luck)
        return Report(Notice(source, text), topic.id, worth), evidence

    def _noise(self) -> Notice:
        topic = self.luck.choice([*self.topics.values(), *self.scenario.bystanders])
        tones: list[Tone] = ["neutral"] if topic.id else ["good", "bad"]
        text = write_news(topic.kind, topic.subject, self.luck.choice(tones), self.luck)
        return Notice(self.luck.choice(self.level.sources), text)

    def _quote(self, id: str, log_odds: float) -> PredictionQuote:
        low, high = PRICE_LIMITS
        price = min(high, max(low, round(sigmoid(log_odds), 2)))
        return PredictionQuote(id, self.topics[id].question, price)

    def _move(self, quote: PerpQuote) -> PerpQuote:
        change = self._change(quote.ticker)
        return PerpQuote(quote.ticker, quote.price * (1 + change), change)

    def _change(self, ticker: str) -> float:
        return self.luck.gauss(DRIFT if self.truth[ticker] else -DRIFT, self.regime.volatility)

    def _perps(self, quotes: list[PerpQuote]) -> dict[str, Perp]:
        return {quote.ticker: Perp(quote, self.regime.funding, DRIFT) for quote in quotes}
