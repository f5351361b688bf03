"""Comparing a candidate with the live version, and recording the decision in the registry."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors.torch import load_file

from ratoon.backends.model import ModelSetup
from ratoon.backends.settings import ModelConfig
from ratoon.backends.torch.loading import ADAPTER_WEIGHTS
from ratoon.config.settings import flag
from ratoon.continual.settings import GateConfig, PromoteConfig
from ratoon.core.errors import ConfigError, ModelError, TaskError
from ratoon.evaluation.compare_result import CompareResult
from ratoon.evaluation.comparison import Comparison, compare
from ratoon.evaluation.eval_sets import EvalSet, load_eval_set, load_suite
from ratoon.evaluation.evaluator import RECORDED_METRICS
from ratoon.evaluation.evidence import START, Evidence
from ratoon.evaluation.results import Evaluation
from ratoon.evaluation.settings import FIXED, EvalSetConfig
from ratoon.evaluation.sides import Weights, compare_on
from ratoon.evaluation.trained_on import count_trained_on, read_trained_on
from ratoon.evaluation.verdicts import level_of
from ratoon.store.history import Change, PromoteResult, Version, model_label
from ratoon.store.runs import RunFolder, find_numbered, is_adapter, weights_in
from ratoon.store.store import Store, open_store
from ratoon.tasks.builder import BuildContext
from ratoon.training.settings import TrainConfig

logger = logging.getLogger(__name__)

CANARY_SHARE = 0.1
"""The default canary share for a candidate that was tested only on recorded answers."""

_ROUNDING = 1e-9


@dataclass(frozen=True)
class Candidate:
    """An adapter that is known to fit its base."""

    adapter: Path
    base: str
    details: dict[str, Any]
    """Those of its `Version`."""

    @property
    def is_finite(self) -> bool:
        """False for the weights of a run that diverged."""
        tensors = load_file(self.adapter / ADAPTER_WEIGHTS).values()
        return all(tensor.isfinite().all() for tensor in tensors)


def read_candidate(folder: Path, model: str | None = None) -> Candidate:
    """A run's result, or a PEFT folder, on ``model`` or else on the base that it names."""
    adapter = _adapter_in(folder).resolve()
    read_trained_on(adapter)  # a damaged record must stop it before it is registered
    base = ModelSetup(ModelConfig(model=model, adapter=adapter)).config.model
    details: dict[str, Any] = {"source": str(adapter)}
    # A run's result lies one level inside it, and its checkpoints two.
    if run := next((run for run in map(RunFolder, adapter.parents[:2]) if run.holds_run), None):
        details |= _describe(run, is_result=adapter == run.weights(lora=True))
    return Candidate(adapter, str(base), details)


def _adapter_in(folder: Path) -> Path:
    if not (weights := weights_in(folder)).is_dir():
        raise ModelError(f"There is no folder {folder}. Give a run, an adapter or a version.")
    if (weights / "config.json").is_file() and not is_adapter(weights):
        raise ModelError(f"{folder} has trained all weights, and the registry keeps adapters.")
    return weights


def _describe(run: RunFolder, *, is_result: bool) -> dict[str, Any]:
    manifest = run.manifest()
    config = TrainConfig.load(run.config)
    settings = config.saved()
    data = {
        "task": config.task,
        "path": settings.get("data"),
        "problems": manifest["problems"],
        "trajectories": len(manifest.get("trajectories", ())),
    }
    last_stage = config.stages[-1]
    result = {"result": _result(run, last_stage)} if is_result else {}
    return {"run_id": manifest.get("run_id"), "data": data, "config": settings} | result


def _result(run: RunFolder, last_stage: str) -> dict[str, Any]:
    evidence = Evidence(
        {stage: Evaluation.read(run.evaluation(stage)) for stage in (START, last_stage)}
    )
    overall = evidence.overall
    return {
        "metric": evidence.last.metric,
        "before": evidence.first.score,
        "after": evidence.last.score,
        "gain": overall.gain.value,
        "interval": overall.gain.interval,
        "verdict": overall.verdict,
        "n": overall.n,
    }


def prepare_promotion(
    candidate: str | Path | int, config: PromoteConfig, context: BuildContext, *, force: bool
) -> tuple[Candidate, GateConfig, EvalSet[EvalSetConfig] | None]:
    """Check everything, and read the problems. There are none if only ``force`` is to decide."""
    if config.split == "train":
        raise ConfigError("A candidate is judged on held-out problems, so not on --split train.")
    found, config = _find(candidate, config)
    given = config.part(EvalSetConfig)
    if not (given.suite or given.task):
        if force and not given.stated().keys() & FIXED:
            return found, config, None
        given = given.with_defaults(_own_test(found, given.samples))
    return found, config, load_eval_set(given, context)


def _find(candidate: str | Path | int, config: PromoteConfig) -> tuple[Candidate, PromoteConfig]:
    if (version := find_numbered(candidate, config)) is None:
        return read_candidate(Path(str(candidate)), config.model), config
    if version.adapter is None:
        raise ConfigError("Version 0 is the base model. To go back to it, run: ratoon rollback")
    for name, own in (("name", version.name), ("model", version.base)):
        if name in config.model_fields_set and getattr(config, name) != own:
            raise ConfigError(f"{flag(name)} does not apply here: {version.label} has {own}.")
    with open_store(config) as store:
        details = store.registry.version(version.name, version.number).details
    found = Candidate(version.adapter, version.base, details)
    return found, config.model_copy(update={"name": version.name})


def _own_test(candidate: Candidate, samples: int) -> dict[str, Any]:
    """The settings with which the candidate's run was tested."""
    if "config" not in candidate.details:
        raise ConfigError(
            "The candidate is from no run, so say what to judge it on: --suite or --task."
        )
    run = TrainConfig.checked(TrainConfig.upgraded(candidate.details["config"]))
    settings = {name: value for name, value in run.without_logs().stated().items() if name in FIXED}
    # Several samples need a temperature, which is then chosen for them.
    temperature = run.eval_temperature or (None if samples > 1 else 0.0)
    return settings | {"temperature": temperature, "split": "test"}


def promote_on(
    candidate: Candidate,
    gate: GateConfig,
    eval_set: EvalSet[Any] | None,
    context: BuildContext,
    *,
    force: bool = False,
    attempt: int | None = None,
) -> PromoteResult:
    """Register the candidate, judge it on the test and the guards, and record the decision.

    Both sides are measured as the store keeps them, so the evidence is about the very weights that
    will be served, whatever becomes of the candidate's folder.

    A series of tries shares one chance of error. ``attempt`` is this one's place in its series,
    which by default began when the live version last changed.

    Raises:
        ConflictError: Another version became the live one meanwhile.
    """
    eval_sets = [("main", eval_set)] if eval_set else []
    eval_sets += [("guard", load_suite(name, gate, context)) for name in dict.fromkeys(gate.guard)]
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
        reasons = list(_unfit(eval_set, new))
        level = level_of(attempt or 1 + _tries(registry.history(gate.name)))
        is_recorded = eval_set is not None and eval_set.task.metric in RECORDED_METRICS
        evidence = []
        for role, one in eval_sets:
            place = f"the suite {one.config.suite}" if one.config.suite else "the task"
            logger.info(
                "Comparing %s (A) with %s (B) on %s.", model_label(live.name), new.name, place
            )
            try:
                found = compare_on(one, live, new, store, context.loop, context.progress)
            except TaskError as error:
                reasons.append(f"On {place}, it could not be compared: {error}")
                continue
            gain = found.match.comparison
            if role == "main":  # whose chance of error is shared with the other tries
                gain = compare(found.match.a, found.match.b, level)
            faults = _objections(found, gain, gate.max_format_drop, role)
            reasons += [f"On {place}, {fault}".strip() for fault in faults]
            labels = {"role": role, "suite": one.config.suite, "against": state.live}
            evidence.append(labels | _figures(found, gain))

        share = gate.canary
        if is_recorded and force and not share:
            reasons.append("It was tested on recorded answers, and gave none of its own.")
        elif is_recorded and not (share or reasons):
            share = CANARY_SHARE
            logger.info(
                "%s was tested only on recorded answers, so it goes live once `ratoon serve` has "
                "judged its own. To test those here, give --reward, --task or --suite.",
                new.name,
            )
        details = {"reasons": reasons, "evidence": evidence, "level": level}
        if reasons and not force:
            change = registry.decline(version, details)
        else:
            change = registry.promote(
                version,
                against=state.live,
                share=share,
                forced=bool(reasons),
                details=details,
            )
    return PromoteResult.of(change, tuple(eval_set.task.refused) if eval_set else ())


def _tries(history: Sequence[Change]) -> int:
    """How many candidates have been tested since the live version last changed."""
    tries = 0
    for change in history:
        is_try = any(found["role"] == "main" for found in change.details.get("evidence", ()))
        tries = 0 if change.action == "promote" else tries + is_try
    return tries


def _objections(
    found: CompareResult, gain: Comparison, max_format_drop: float, role: str
) -> Iterator[str]:
    """The reasons for declining the candidate that one comparison with the live version gives."""
    before, after = found.a.evaluation, found.b.evaluation
    if role == "guard":
        passes = gain.gain.interval is not None and gain.verdict != "worse"
    elif found.metric in RECORDED_METRICS:  # which only screens it for a canary
        passes = gain.gain.value > 0
    else:
        passes = gain.verdict == "better"
    if not passes:
        standing = "worse than" if gain.verdict == "worse" else "not measurably better than"
        standing = standing if gain.gain.interval else "not shown to be as good as"
        figure = f"the gain in {found.metric} is {after.describe(gain.gain, '+')}"
        yield f"it is {standing} {model_label(found.a.name)}: {figure}. {gain.missing}"
    shares = {
        "replies in a valid format": (before.valid_format or 0.0, after.valid_format or 0.0),
        "rollouts with a score": (1 - before.failure_rate, 1 - after.failure_rate),
    }
    for what, (was, now) in shares.items():
        if was - now > max_format_drop + _ROUNDING:
            yield f"the share of {what} fell from {was:.1%} to {now:.1%}."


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


def _unfit(eval_set: EvalSet[Any] | None, candidate: Weights) -> Iterator[str]:
    """Reasons why the main test cannot count as evidence, whatever its result."""
    if eval_set is None:
        yield "It was not compared with the live version."
    elif seen := count_trained_on(
        eval_set.problems, read_trained_on(candidate.adapter, candidate.model)
    ):
        total = len(eval_set.problems)
        yield f"It was trained on {seen} of the {total} problems that it is judged on."


def _figures(found: CompareResult, gain: Comparison) -> dict[str, Any]:
    figures = {
        "metric": found.metric,
        "difference": gain.gain.value,
        "interval": gain.gain.interval,
    }
    return figures | {"verdict": gain.verdict, "n": gain.n, "comparison": found.id}
