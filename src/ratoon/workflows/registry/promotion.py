"""Holding a candidate against the live version, and recording what follows."""

import logging
from collections.abc import Iterator
from typing import Any

from ratoon.core.errors import ConfigError, TaskError
from ratoon.store import Store, Version
from ratoon.workflows.exams.compare import CompareResult, compare_on
from ratoon.workflows.exams.compare_sides import Weights
from ratoon.workflows.exams.exam import Exam, prepare_exam
from ratoon.workflows.exams.suite_task import OF_THE_POLICY
from ratoon.workflows.registry.candidate import Candidate
from ratoon.workflows.registry.results import PromoteResult
from ratoon.workflows.running.trained_on import count_trained_on
from ratoon.workflows.settings.exam import ExamConfig
from ratoon.workflows.settings.registry import GateConfig
from ratoon.workflows.setup.logs_task import LogsOptions
from ratoon.workflows.setup.store import open_store

logger = logging.getLogger(__name__)

_ROUNDING = 1e-9


def promote_on(
    candidate: Candidate,
    gate: GateConfig,
    exam: Exam[Any] | None,
    options: LogsOptions,
    *,
    force: bool = False,
) -> PromoteResult:
    """Register the candidate, judge it on the exam and the guards, and record the decision.

    Both sides are measured as the store keeps them, so the evidence is about the very weights that
    will be served, whatever becomes of the candidate's folder.

    Raises:
        ConflictError: Another version became the live one meanwhile.
    """
    exams = [("main", exam)] if exam else []
    exams += [("guard", guard) for guard in _guards(gate, options)]
    with open_store(gate) as store:
        registry = store.registry
        version, state = _register(store, gate.name, candidate), registry.state(gate.name)
        if version.number == state.live:
            return PromoteResult(
                gate.name, "none", state.live, state.live, state.canary, state.share
            )
        if not candidate.is_finite:  # which no force could make fit to serve
            reasons = ["Its weights hold NaN or infinity."]
            return PromoteResult.of(registry.decline(version, {"reasons": reasons, "evidence": []}))
        live, new = (
            Weights(f"{gate.name}@{number}", version.base, registry.adapter(gate.name, number))
            for number in (state.live, version.number)
        )
        _warn_of_dropped_guards(store, version, gate)
        reasons = list(_unfit(exam, new))
        evidence = []
        for role, one in exams:
            place = f"the suite {one.config.suite}" if one.config.suite else "the task"
            logger.info("Comparing %s (A) with %s (B) on %s.", live.name, new.name, place)
            try:
                found = compare_on(one, live, new, store, options.loop, options.progress)
            except TaskError as error:
                reasons.append(f"On {place}, it could not be compared: {error}")
                continue
            faults = _objections(found, gate.max_format_drop, must_win=role == "main")
            reasons += [f"On {place}, {fault}." for fault in faults]
            labels = {"role": role, "suite": one.config.suite, "against": state.live}
            evidence.append(labels | _figures(found))

        details = {"reasons": reasons, "evidence": evidence}
        if reasons and not force:
            change = registry.decline(version, details)
        else:
            change = registry.promote(
                version,
                against=state.live,
                share=gate.canary,
                forced=bool(reasons),
                details=details,
            )
    return PromoteResult.of(change, tuple(exam.task.refused) if exam else ())


def _objections(found: CompareResult, max_format_drop: float, *, must_win: bool) -> Iterator[str]:
    """What one comparison, of the live version with a candidate, holds against the candidate."""
    before, after = found.a.evaluation, found.b.evaluation
    if found.interval is None:
        yield f"{found.n} problems are too few, or too much alike, to tell it from {found.a.name}"
    elif found.verdict == "worse" or (must_win and found.verdict != "better"):
        standing = "worse" if found.verdict == "worse" else "not measurably better"
        gain = after.describe(found.match.difference, "+")
        yield f"it is {standing} than {found.a.name}: the gain in {found.metric} is {gain}"
    shares = {
        "replies in a valid format": (before.valid_format or 0.0, after.valid_format or 0.0),
        "rollouts with a score": (1 - before.failure_rate, 1 - after.failure_rate),
    }
    for what, (was, now) in shares.items():
        if was - now > max_format_drop + _ROUNDING:
            yield f"the share of {what} fell from {was:.1%} to {now:.1%}"


def _guards(gate: GateConfig, options: LogsOptions) -> list[Exam[Any]]:
    """The saved suites, to be run with the command's settings of the hardware and the template."""
    settings = gate.model_dump(include={*OF_THE_POLICY, "database_url"}, exclude_unset=True)
    plain = LogsOptions(options.loop, options.progress)
    return [
        prepare_exam(ExamConfig, settings | {"suite": name}, plain)
        for name in dict.fromkeys(gate.guard)
    ]


def _warn_of_dropped_guards(store: Store, version: Version, gate: GateConfig) -> None:
    changes = store.registry.history(version.name)
    verdicts = {
        found["suite"]: found["verdict"]
        for change in changes
        if change.version == version.number
        for found in change.details.get("evidence", ())
        if found["role"] == "guard"
    }
    for suite, verdict in verdicts.items():
        if verdict == "worse" and suite not in gate.guard:
            logger.warning(
                "Version %d did worse on the guard %s, which is not checked now. To check it, add "
                "--guard.",
                *(version.number, suite),
            )


def _register(store: Store, name: str, candidate: Candidate) -> Version:
    base = store.registry.base(name)
    if base not in (None, candidate.base):
        raise ConfigError(
            f"The versions of {name} adapt {base}, and this one adapts {candidate.base}. Choose "
            f"another --name or, if the two are the same model, add --model {base}."
        )
    return store.registry.register(name, candidate.adapter, candidate.base, candidate.details)


def _unfit(exam: Exam[Any] | None, candidate: Weights) -> Iterator[str]:
    """Why the main exam could show nothing, however it turned out."""
    if exam is None:
        yield "It was not compared with the live version."
    elif seen := count_trained_on(exam.problems, candidate.adapter, candidate.model):
        yield f"It was trained on {seen} of the {len(exam.problems)} problems that it is judged on."


def _figures(found: CompareResult) -> dict[str, Any]:
    names = ("metric", "difference", "interval", "verdict", "n")
    return {name: getattr(found, name) for name in names} | {"comparison": found.id}
