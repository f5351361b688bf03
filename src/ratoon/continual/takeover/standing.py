"""Where a kind stands: whether it is taken over, and whether a round of training is due."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property
from statistics import median

from ratoon.continual.takeover.answers import PASS, Form, agree
from ratoon.continual.takeover.guarantee import calls_needed, is_below
from ratoon.continual.takeover.student import MAX_LENGTH
from ratoon.continual.takeover.templates import view as view_of
from ratoon.continual.takeover.traffic import Kind, Seen, Terms
from ratoon.core.episodes import ToolCall
from ratoon.core.progress import counted
from ratoon.core.seeds import derive_seed
from ratoon.core.task import Reply
from ratoon.evaluation.verdicts import level_of
from ratoon.formats.chat_completions import Choice
from ratoon.store.corrections import Correction, digest, resolve
from ratoon.store.history import BASE, used_corrections
from ratoon.store.store import Store

PILOT, HELD_OUT = 0.04, 0.16
"""The shares of the different calls that order the thresholds, and that test them."""
MOST_CALLS = 25_000
GROWTH = 0.5
"""A kind is trained again once its new calls are this share of those in its last round."""
ENOUGH = 0.9
"""It is not, if this share of its calls is taken over."""
_REPEATS = 200

HOT = 8
"""A view that comes this often is always learned."""

Example = tuple[str, Seen]
"""A call, with its view."""


@dataclass(frozen=True)
class Lesson:
    """A round's calls. Those that test it are all chosen by chance.

    Attributes:
        train: The latest answer to each view that is learned.
        counts: How often each view came.
        pilot: With ``unseen``, one call for each of the views that are not learned.
        traffic: A sample of all calls, in which a view that comes often counts often.
        corrected: The views in ``train`` whose answers are a person's.
    """

    train: dict[str, Seen]
    counts: Counter[str]
    pilot: list[Example]
    unseen: list[Example]
    traffic: list[Example]
    corrected: set[str] = field(default_factory=set)

    @classmethod
    def of(cls, answered: Sequence[Example]) -> "Lesson":
        latest, met = answered[-MOST_CALLS:], set()
        lesson = cls({}, Counter(view for view, _ in latest), [], [], [])
        for view, call in latest:
            draw, is_new = _chance(view), view not in met
            is_learned = draw >= PILOT + HELD_OUT or lesson.counts[view] >= HOT
            # What a version passed on for its low confidence is no fair sample of the traffic.
            is_fair = call.note.kind is None or call.note.is_drawn
            if is_fair:
                met.add(view)
                if is_new and not is_learned:
                    (lesson.pilot if draw < PILOT else lesson.unseen).append((view, call))
                draw = draw if is_new else _chance(f"{call.trajectory} {call.time}")
            if is_fair and PILOT <= draw < PILOT + HELD_OUT:
                lesson.traffic.append((view, call))
            elif is_learned:
                lesson.train[view] = call
        return lesson

    def __len__(self) -> int:
        return len(self.counts)


class Corrected:
    """A kind's corrections, by their views.

    Attributes:
        calls: The calls that were corrected, by their ids.
        taught: Those to learn. A good mark on a held-out answer of the upstream's is not among
            them: such marks fall on the hard calls, which the guarantee must go on counting.
        tests: Those that are kept for tests.
        digest: Changes when a round is called for. A good mark alone calls for none.
    """

    def __init__(self, kind: Kind) -> None:
        self.calls = {one.call.id: call for call, one in kind.corrections}
        taught, self.tests = resolve(
            (view_of(kind.slots(call)), one) for call, one in kind.corrections
        )
        self.taught = {
            view: one for view, one in taught.items() if not self._is_held_out(view, one)
        }
        self.digest = digest(one for one in self.taught.values() if one.verdict != "good")

    def answer(self, correction: Correction) -> Seen:
        """The call with the right answer. A bad one leaves none, so the upstream is to be asked."""
        said = correction.answer
        used = (ToolCall(**call["function"]) for call in said.get("tool_calls", ()))
        reply = Reply("") if correction.verdict == "bad" else Reply(said["content"], (*used,))
        return replace(self.calls[correction.call.id], choice=Choice.of(reply))

    def overrule(self, lesson: Lesson) -> Lesson:
        """The lesson with these answers in place of the upstream's, and with no test of them."""
        train = {view: call for view, call in lesson.train.items() if view not in self.tests}
        train |= {view: self.answer(one) for view, one in self.taught.items()}
        pilot, unseen, traffic = (
            [example for example in sample if example[0] not in self.taught]
            for sample in (lesson.pilot, lesson.unseen, lesson.traffic)
        )
        counts = lesson.counts | Counter(self.taught.keys())
        return Lesson(train, counts, pilot, unseen, traffic, {*self.taught})

    def _is_held_out(self, view: str, correction: Correction) -> bool:
        confirms = correction.verdict == "good" and not correction.call.note.get("is_local")
        return confirms and _chance(view) < PILOT + HELD_OUT


def _chance(text: str) -> float:
    return derive_seed("held out", text) / 2**63


class Standing:
    """A kind, beside what the registry and the ledger hold of it.

    Attributes:
        terms: Those of the version that answers it, if one does at this level.
        handed_back: The last change that left it to the upstream. Earlier calls are not learned.
    """

    def __init__(self, kind: Kind, level: float | None, store: Store) -> None:
        self.kind, self.level = kind, level
        self.corrected = Corrected(kind)
        self.rounds = store.ledger.rounds(kind.name)
        history = store.registry.history(kind.name)
        terms = Terms.of_live(history)
        self.terms = terms if terms and level and terms.level >= level else None
        self.live = history[-1].live if history else BASE
        self._used = used_corrections(history)
        ends = (c for c in reversed(history) if c.action == "rollback" and c.live == BASE)
        self.handed_back = next(ends, None)
        self.since = self.handed_back.time if self.handed_back else None
        self.answered = [(v, c) for v, c in kind.answered if not self.since or c.time > self.since]
        done = (r for r in self.rounds if not self.since or r.started > self.since)
        self.last = next((r for r in reversed([*done]) if not r.details.get("freed")), None)

    @cached_property
    def lesson(self) -> Lesson:
        return self.corrected.overrule(Lesson.of(self.answered))

    @cached_property
    def form(self) -> Form:
        latest = dict((self.answered or self.kind.answered)[-MOST_CALLS:])
        return self.terms.form if self.terms else Form.of([c.choice for c in latest.values()])

    @property
    def state(self) -> str:
        if self.terms:
            return "taken over"
        if self.last and not self.last.finished:
            return "training"
        return "handed back" if self.handed_back else "upstream"

    @property
    def has_new_corrections(self) -> bool:
        """Whether any was made, changed or undone since the last round."""
        return self.corrected.digest != (
            self.last.details.get("corrections") if self.last else None
        )

    @property
    def has_grown(self) -> bool:
        """Whether enough is new since the last round to train again."""
        if not self.last or self.has_new_corrections:
            return True
        return self._new_calls >= GROWTH * float(self.last.details["trajectories"])

    def in_words(self, *, judges_text: bool) -> str:
        """What became of it last, and what it waits for."""
        sentences = []
        if terms := self.terms:
            sentences += [f"Version {self.live} {promise(terms)}"]
        elif self.last and self.last.finished:
            sentences += self.last.details["reasons"]
        elif self.handed_back:
            sentences += self.handed_back.details.get("reasons") or ["It was rolled back."]
        if self.last and not self.last.finished:
            return " ".join([*sentences, f"Round {self.last.number} is under way."])
        obstacle = next(self.obstacles(judges_text=judges_text), "`ratoon watch` can train it now.")
        return " ".join(filter(None, [*sentences, self._waiting(), obstacle]))

    def _waiting(self) -> str:
        taught = self.corrected.taught.values()
        if not (new := sum(one.verdict != "good" and one.key not in self._used for one in taught)):
            return ""
        waiting = counted(new, "correction waits", "corrections wait")
        meanwhile = ", and until then the upstream answers what was corrected" * bool(self.terms)
        return f"{waiting} for its next round{meanwhile}."

    def obstacles(self, *, judges_text: bool) -> Iterator[str]:
        """The reasons why no round is due."""
        if self.terms and self.terms.threshold.share >= ENOUGH and not self.has_new_corrections:
            yield ""
        if self.form.sort == "free text" and not judges_text:
            yield "Free text stays upstream, unless `serve` and `watch` are given --agreement."
        if not self.level:
            yield "It stays upstream, unless `serve` is given --take-over."
            return
        if self.answered and median(len(view) for view, _ in self.answered) > 4 * MAX_LENGTH:
            yield f"What varies in its prompts is longer than the limit of {MAX_LENGTH:,} tokens."
        repeats = self._repeats()
        if is_below(sum(repeats), len(repeats), self.level):
            yield (
                f"The upstream disagrees with itself: it gave the same answer to {sum(repeats)} of "
                f"{len(repeats)} repeated calls. A lower temperature may help."
            )
        if self.last and self.last.details["level"] == self.level and not self.has_grown:
            more = math.ceil(GROWTH * self.last.details["trajectories"]) - self._new_calls
            calls = counted(more, "more different call")
            yield f"It is trained again after {calls} to the upstream."
        needed = math.ceil(1.15 * calls_needed(self.level, level_of(len(self.rounds) + 1)))
        if (lacking := needed - len(self.lesson.unseen)) > 0 or not self.lesson.pilot:
            more = math.ceil(max(lacking, 1) / HELD_OUT)
            purpose = "test another version on" if self.terms else "learn from"
            yield (
                f"It has too few calls to {purpose}: {counted(len(self.lesson), 'different one')}, "
                f"and about {more:,} more are needed."
            )

    @cached_property
    def _new_calls(self) -> int:
        until = datetime.fromisoformat(self.last.details["until"]) if self.last else None
        old = {view for view, call in self.answered if until and call.time <= until}
        return len({view for view, _ in self.answered} - old)

    def _repeats(self) -> list[bool]:
        """Whether the upstream repeated its answer, for the latest calls that were made twice."""
        earlier: dict[str, Seen] = {}
        pairs: dict[str, tuple[Choice, Choice]] = {}
        for view, call in self.answered if self.form.sort != "free text" else ():
            if view in earlier:
                pairs.pop(view, None)
                pairs[view] = earlier[view].choice, call.choice
            earlier[view] = call
        targets = ([*map(self.form.target, pair)] for pair in [*pairs.values()][-_REPEATS:])
        return [agree(one, other) for one, other in targets if {one, other} != {PASS}]


def promise(terms: Terms) -> str:
    found = terms.threshold
    return (
        f"would have answered {found.share:.0%} of {found.calls:,} held-out calls, and agreed on "
        f"{found.agreed / found.answered:.1%} of those, which shows at least "
        f"{terms.level * 100:g}%."
    )
