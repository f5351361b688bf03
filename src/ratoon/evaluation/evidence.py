"""A run's test results before and after each stage, with their tables and summaries."""

from dataclasses import asdict, dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

from ratoon.evaluation.breakdowns import (
    baselines_in_words,
    coverage,
    figures,
    slice_figures,
    slice_table,
    standing,
    trails_simplest_rule,
)
from ratoon.evaluation.comparison import Comparison, compare
from ratoon.evaluation.results import Evaluation

START = "start"


@dataclass(frozen=True)
class Evidence:
    """One suite's results at the start of a run and after each of its stages."""

    evaluations: dict[str, Evaluation]
    """By stage, in order, beginning with `START`."""

    @property
    def first(self) -> Evaluation:
        return self.evaluations[START]

    @property
    def last(self) -> Evaluation:
        return list(self.evaluations.values())[-1]

    @cached_property
    def overall(self) -> Comparison:
        """The gain of the whole run."""
        return compare(self.first, self.last)

    @property
    def gains(self) -> dict[str, Comparison]:
        """The gain of each stage over the one before."""
        stages = pairwise(self.evaluations.items())
        return {name: compare(before, after) for (_, before), (name, after) in stages}

    @property
    def is_hollow(self) -> bool:
        """Whether the model is better than it was, and yet not than a rule that reads nothing."""
        return self.overall.verdict == "better" and trails_simplest_rule(self.last)

    @property
    def in_words(self) -> str:
        hollow = ", but not measurably above the simplest rule" if self.is_hollow else ""
        return self.overall.in_words + hollow

    def tone(self, *, is_warned: bool) -> str:
        """The verdict, or "warning" for a ``better`` that should not be taken as it stands."""
        verdict = self.overall.verdict
        return "warning" if verdict == "better" and (is_warned or self.is_hollow) else verdict

    @property
    def conclusion(self) -> str:
        """The result in words, with what it would take to settle an inconclusive one."""
        overall, last = self.overall, self.last
        result = (
            f"{self.in_words.capitalize()}: {last.metric} went from "
            f"{last.format(self.first.score)} to {last.format(last.score)} on {overall.n} test "
            f"problems, a gain of {last.describe(overall.gain, '+')}."
        )
        failures = f"At the end, {last.failure_rate:.1%} got no score." if last.failed else ""
        return " ".join(filter(None, (result, failures, overall.missing, last.caveat)))

    @property
    def baselines(self) -> list[str]:
        """Sentences that hold the result against simple rules, where the task has any."""
        return baselines_in_words(self.last)

    def table(self) -> list[list[str]]:
        """A header, and a row of text for each stage."""
        gains = self.gains
        rows = [
            ["Stage", f"{self.last.metric.capitalize()} (95% interval)", "Paired gain", "Verdict"]
        ]
        for name, result in self.evaluations.items():
            gain = gains.get(name)
            change = [result.describe(gain.gain, "+"), gain.in_words] if gain else ["", ""]
            rows.append([name, result.describe(result.estimate), *change])
        results = self.evaluations.values()
        shares = [(found := standing(r)) and found.share_of_informed for r in results]
        if any(shares):
            _add_column(rows, "Of informed", [f"{s.value:z.0%}" if s else "" for s in shares])
        if self.last.valid_format is not None:
            _add_column(rows, "Valid format", [f"{r.valid_format or 0:.1%}" for r in results])
        if any(result.failed for result in results):
            _add_column(rows, "No score", [f"{r.failed} ({r.failure_rate:.1%})" for r in results])
        return rows

    def slice_table(self) -> list[list[str]]:
        """The last result for each archetype and difficulty, with its gain over the first."""
        return slice_table(self.last, self.first)


def _add_column(rows: list[list[str]], header: str, cells: list[str]) -> None:
    for row, cell in zip(rows, [header, *cells], strict=True):
        row.append(cell)


def score_summary(evaluation: Evaluation) -> dict[str, Any]:
    """All of an evaluation's figures, for ``--json``."""
    parts = {name: asdict(part) for name, part in evaluation.parts.items()}
    scores = figures(evaluation) | {"confusion": evaluation.confusion, "parts": parts}
    scores["coverage"] = [point._asdict() for point in coverage(evaluation)]
    return scores | slice_figures(evaluation) | standing_summary(evaluation)


def standing_summary(evaluation: Evaluation) -> dict[str, Any]:
    return asdict(found) if (found := standing(evaluation)) else {}
