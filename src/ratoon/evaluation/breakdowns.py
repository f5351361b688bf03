"""A score by archetype, difficulty and label, and beside the scores of simple rules."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any, NamedTuple, Protocol, runtime_checkable

from ratoon.core.episodes import Problem
from ratoon.core.errors import TaskError
from ratoon.evaluation.comparison import compare
from ratoon.evaluation.results import Evaluation, Trial
from ratoon.evaluation.statistics import Estimate, Observation, estimate, ratio
from ratoon.tasks.dataset import fields_of, named_in

UNNAMED = "(none)"
MAX_MATRIX_LABELS = 7
MAX_PAIRS = 10
SHARES_ANSWERED = (1.0, 0.95, 0.9, 0.8, 0.7, 0.5)

Table = list[list[str]]
"""A header, and rows of text."""

IDLE, SCRIPT, EXPERT = "wait", "last-news", "informed"


def placed(trial: Trial, problem: Problem) -> Trial:
    """The trial with its problem's archetype and level, or else those that its data row names."""
    fields = fields_of(problem)
    return replace(
        trial,
        archetype=problem.archetype or named_in(fields, "archetype"),
        level=problem.level or named_in(fields, "difficulty"),
    )


def slices(evaluation: Evaluation) -> dict[str, dict[str, Evaluation]]:
    """The trials of each ``archetype`` and of each ``difficulty``. A slice may have no score."""
    return {
        "archetype": _by(evaluation, lambda trial: trial.archetype),
        "difficulty": _by(evaluation, lambda trial: trial.level),
    }


def figures(evaluation: Evaluation) -> dict[str, Any]:
    """The score and what stands beside it, as JSON values."""
    scored = bool(evaluation.n)
    return {
        "score": evaluation.score if scored else None,
        "interval": evaluation.interval if scored else None,
        "n": evaluation.n,
        "failed": evaluation.failed,
        "failure_rate": evaluation.failure_rate,
        "valid_format": evaluation.valid_format,
        "malformed_calls": evaluation.malformed_calls,
    }


def slice_figures(evaluation: Evaluation) -> dict[str, Any]:
    """``by_archetype`` and ``by_difficulty``, each of which maps names to their `figures`."""
    return {
        f"by_{kind}": {name: figures(part) for name, part in parts.items()}
        for kind, parts in slices(evaluation).items()
    }


def slice_table(evaluation: Evaluation, before: Evaluation | None = None) -> list[list[str]]:
    """A header, and a row of text for each slice. Empty unless the problems are of several kinds.

    Given an evaluation of the same suite from ``before``, each row has its gain over that.
    """
    earlier = slices(before) if before else {}
    rows = [
        [
            f"{kind.capitalize()} {name}",
            part.describe(part.estimate) if part.n else "no score",
            *([_gain(earlier[kind].get(name, before), part)] if before else []),
            str(part.n),
            str(part.failed),
        ]
        for kind, parts in slices(evaluation).items()
        for name, part in parts.items()
        if len(parts) > 1
    ]
    score = f"{evaluation.metric.capitalize()} (95% interval)"
    header = ["Problems of", score, *(["Paired gain"] if before else []), "Scored", "No score"]
    return [header, *rows] if rows else []


def _by(evaluation: Evaluation, name_of: Callable[[Trial], str | None]) -> dict[str, Evaluation]:
    if not any(map(name_of, evaluation.trials)):
        return {}
    found = defaultdict(list)
    for trial in evaluation.trials:
        found[name_of(trial) or UNNAMED].append(trial)
    return {name: replace(evaluation, trials=tuple(trials)) for name, trials in found.items()}


def _gain(before: Evaluation, part: Evaluation) -> str:
    with suppress(TaskError):  # no problem of the slice has both scores
        return part.describe(compare(before, part).gain, "+")
    return ""


class Coverage(NamedTuple):
    """The accuracy when the model answers only if its probability reaches a threshold."""

    threshold: float
    answered: float
    accuracy: float


def mistakes(evaluation: Evaluation) -> list[Trial]:
    """The wrong answers, the most confident first: those are often wrong labels in the data."""
    wrong = [t for t in evaluation.trials if t.label and t.prediction not in (None, t.label)]
    return sorted(wrong, key=lambda trial: -(trial.probability or 0))


def coverage(evaluation: Evaluation) -> list[Coverage]:
    """Accuracy as more and more of the least confident answers are left out."""
    answers = [
        (trial.probability, trial.value)
        for trial in evaluation.trials
        if trial.probability is not None and trial.value is not None
    ]
    ranked = sorted((probability for probability, _ in answers), reverse=True)
    found = {}
    for share in SHARES_ANSWERED if answers else ():
        threshold = ranked[math.ceil(share * len(ranked)) - 1]
        kept = [right for probability, right in answers if probability >= threshold]
        found[threshold] = Coverage(threshold, len(kept) / len(answers), fmean(kept))
    return list(found.values())


def label_tables(evaluation: Evaluation) -> dict[str, Table]:
    """The confusion and coverage tables that apply to the evaluation, by title."""
    tables, matrix = {}, evaluation.confusion
    if 0 < len(matrix) <= MAX_MATRIX_LABELS:
        tables["What the model chose"] = [
            ["Label \\ chosen", *next(iter(matrix.values()))],
            *([label, *map(str, counts.values())] for label, counts in matrix.items()),
        ]
    elif pairs := Counter((str(t.label), str(t.prediction)) for t in mistakes(evaluation)):
        tables["The most confused pairs"] = [
            ["Label", "Taken for", "Times"],
            *([*pair, str(count)] for pair, count in pairs.most_common(MAX_PAIRS)),
        ]
    if points := coverage(evaluation):
        tables["Leaving out the least confident answers"] = [
            ["Share answered", "Probability at least", "Accuracy"],
            *([f"{p.answered:.0%}", f"{p.threshold:.4f}", f"{p.accuracy:.1%}"] for p in points),
        ]
    return tables


@runtime_checkable
class HasBaselines(Protocol):
    """A task that scripted agents can play too."""

    def baselines(self, problem: Problem) -> Mapping[str, float]:
        """Each agent's score on a problem, with the randomness of its seed."""


@dataclass(frozen=True)
class Standing:
    """Where a policy stands among the scripted agents."""

    baselines: dict[str, Estimate]
    over_wait: Estimate
    over_last_news: Estimate | None
    """Both are paired. A stored evaluation may lack the second agent."""
    share_of_informed: Estimate | None
    """The policy's gain over waiting as a share of ``informed``'s, if that is measurably above 0.
    """

    @property
    def share_in_words(self) -> str:
        if not (share := self.share_of_informed):
            return "none, as informed has no measurable profit"
        ends = " to ".join(f"{end:z.0%}" for end in share.interval or ())
        return f"{share.value:z.0%}" + (f" ({ends})" if ends else "")


def standing(evaluation: Evaluation) -> Standing | None:
    """Over the problems that the policy has a score on. ``None`` for a task without baselines."""
    scored = [(t, t.value) for t in evaluation.trials if t.value is not None and t.baselines]
    if not scored:
        return None

    def over(agent: str) -> list[Observation]:
        return [Observation(value - t.baselines[agent], cluster=t.family) for t, value in scored]

    possible = [
        Observation(t.baselines[EXPERT] - t.baselines[IDLE], cluster=t.family) for t, _ in scored
    ]
    baselines = {
        name: estimate([Observation(t.baselines[name], cluster=t.family) for t, _ in scored])
        for name in scored[0][0].baselines
    }
    over_last_news = estimate(over(SCRIPT)) if SCRIPT in baselines else None
    return Standing(baselines, estimate(over(IDLE)), over_last_news, ratio(over(IDLE), possible))


def simplest_rule(evaluation: Evaluation) -> tuple[str, Evaluation] | None:
    """A rule that reads no prompt, in words, with its result. None if it cannot be scored."""
    scored = [trial for trial in evaluation.trials if trial.value is not None]
    if evaluation.metric in ("accuracy", "balanced accuracy"):
        ((label, _),) = Counter(trial.label for trial in scored).most_common(1)
        rule = f"Always answering the commonest label, {label!r},"
        if evaluation.metric == "balanced accuracy":
            rule = "Guessing, or always giving one answer,"
        values = [float(trial.label == label) for trial in scored]
    elif evaluation.metric == "preference":
        rule, values = "Choosing at random", [0.5] * len(scored)
    elif all(IDLE in trial.baselines for trial in scored):
        rule, values = "Always waiting", [trial.baselines[IDLE] for trial in scored]
    else:
        return None
    trials = (replace(trial, value=value) for trial, value in zip(scored, values, strict=True))
    return rule, replace(evaluation, trials=tuple(trials))


def trails_simplest_rule(evaluation: Evaluation) -> bool:
    """Whether there is such a rule, and the score is not measurably above it."""
    found = simplest_rule(evaluation)
    return bool(found and compare(found[1], evaluation).verdict != "better")


def _sameness(evaluation: Evaluation) -> list[str]:
    """A sentence, if several problems were scored by their answers and all got the same."""
    trials = [trial for trial in evaluation.trials if trial.value is not None]
    if len({trial.problem for trial in trials}) < 2:
        return []
    if len(predictions := {trial.prediction for trial in trials}) == 1 and all(predictions):
        return [f"The model answers {predictions.pop()!r} every time."]
    replies = {str(trial.messages[-1:]) for trial in trials}
    is_same = len(replies) == 1 and all(t.messages and not t.recorded for t in trials)
    return ["The model's last reply is the same on every problem."] * is_same


def baselines_in_words(evaluation: Evaluation) -> list[str]:
    """Sentences that hold a score against the scripted agents, or else the simplest rule."""
    if not (found := standing(evaluation)):
        if not (simplest := simplest_rule(evaluation)):
            return _sameness(evaluation)
        rule, result = simplest
        return [f"{rule} would score {result.format(result.score)}.", *_sameness(evaluation)]
    agents = (f"{name} {evaluation.describe(score)}" for name, score in found.baselines.items())
    leads = {IDLE: found.over_wait, SCRIPT: found.over_last_news}
    over = (f"Profit over {n}: {evaluation.describe(e, '+')}." for n, e in leads.items() if e)
    return [
        f"{' '.join(over)} Share of {EXPERT}'s profit: {found.share_in_words}.",
        f"Scripted agents in the same worlds: {', '.join(agents)}.",
    ]
