"""A run's test cases for people to read: the wrong ones by label, or else the worst."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from ratoon.core.episodes import Message
from ratoon.evaluation.evidence import Evidence
from ratoon.evaluation.results import Trial

_EXCERPT_LINES, _EXCERPT_WIDTH = 2, 200

Conversation = Sequence[Message]


def shared_start(conversations: Sequence[Conversation]) -> list[Message]:
    """The messages that all begin with, short of any one's last. Empty ones do not count."""
    shared = []
    for first, *others in zip(*(said[:-1] for said in conversations if said), strict=False):
        if any(message != first for message in others):
            break
        shared.append(first)
    return shared


@dataclass(frozen=True)
class Case:
    """One test problem, at the start of a run and at its end."""

    number: int
    before: Trial
    after: Trial

    @property
    def prompt(self) -> list[Message]:
        """What the model was given both times, such as a chat's history."""
        firsts = [(*trial.earlier, trial.messages)[0] for trial in (self.before, self.after)]
        return shared_start([*firsts, self.after.recorded])

    @property
    def asked(self) -> list[str]:
        """The lines of the prompt's last message."""
        lines = str((self.prompt or [{}])[-1].get("content") or "").splitlines()
        return [line for line in map(str.strip, lines) if line]


class Tally(NamedTuple):
    """A label's cases, and those of them that were answered wrongly."""

    size: int
    before: list[Case]
    after: list[Case]


class Cases:
    """A run's test cases, from the worst at its end to the best.

    Attributes:
        have_answers: Whether a case is right or wrong, and not only better or worse.
    """

    def __init__(self, evidence: Evidence) -> None:
        first, last = evidence.first, evidence.last
        pairs = list(zip(first.trials, last.trials, strict=True))
        self.all = [Case(at, *pairs[at]) for at in last.worst_first]
        self.have_answers = any(trial.label and trial.prediction for trial in last.trials) or (
            last.metric == "mean reward" and first.is_right_or_wrong and last.is_right_or_wrong
        )
        self._format = last.format

    def is_wrong(self, trial: Trial) -> bool:
        """A trial without a score counts, as it is no right answer."""
        if trial.value is None:
            return True
        if trial.label and trial.prediction is not None:
            return trial.prediction != trial.label
        return self.have_answers and trial.value == 0

    @cached_property
    def by_label(self) -> dict[str, Tally]:
        """The labels with the most mistakes first, and in each the most confident mistakes."""
        found = defaultdict(list)
        for case in sorted(self.all, key=lambda case: -(case.after.probability or 0)):
            found[case.after.label or ""].append(case)
        tallies = {
            label: Tally(
                len(cases),
                [case for case in cases if self.is_wrong(case.before)],
                [case for case in cases if self.is_wrong(case.after)],
            )
            for label, cases in sorted(found.items())
        }
        return dict(sorted(tallies.items(), key=lambda pair: -len(pair[1].after)))

    def worst(self, label: str | None = None, *, before: bool = False) -> list[Case]:
        """Those of a label that were wrong at the end, or ``before``. Without answers, all."""
        if not self.have_answers:
            return self.all
        tallies = (tally for name, tally in self.by_label.items() if label in (None, name))
        return [case for tally in tallies for case in (tally.before if before else tally.after)]

    def outcome(self, trial: Trial) -> str:
        """The label that was chosen, or else the score."""
        if trial.value is None:
            return "no score"
        if trial.label and trial.prediction is not None:
            sureness = "" if trial.probability is None else f" ({trial.probability:.0%})"
            return (trial.prediction or "no label") + sureness
        return self._format(trial.value)

    def excerpt(self, case: Case) -> str:
        """The end of what was asked, without the lines that most prompts have."""
        own = [line for line in case.asked if line not in self._usual_lines] or case.asked
        text = "\n".join(own[-_EXCERPT_LINES:])
        return text if len(text) <= _EXCERPT_WIDTH else f"{text[:_EXCERPT_WIDTH]}…"

    @cached_property
    def _usual_lines(self) -> set[str]:
        counts = Counter(line for case in self.all for line in {*case.asked})
        return {line for line, count in counts.items() if count > len(self.all) / 3}
