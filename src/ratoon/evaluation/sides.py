"""The two sides of a comparison: finding them by name, and scoring each on the same problems."""

import logging
import os
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from ratoon.backends.model import ModelSetup
from ratoon.backends.torch import loading
from ratoon.backends.torch.backend import TorchBackend
from ratoon.core.backend import Backend, Completion, Request, Sampler, Sampling
from ratoon.core.errors import ConfigError, ModelError, ServiceError, TaskError
from ratoon.core.progress import Progress, no_progress
from ratoon.core.servers import read_address, read_token, token_for
from ratoon.core.task import EventLoop
from ratoon.evaluation.compare_result import CompareResult, Latency, SideResult
from ratoon.evaluation.comparison import Match
from ratoon.evaluation.eval_sets import EvalSet
from ratoon.evaluation.evaluator import RECORDED_METRICS
from ratoon.evaluation.results import Evaluation
from ratoon.evaluation.settings import EvalSetConfig
from ratoon.evaluation.trained_on import count_trained_on, read_trained_on, unseen
from ratoon.rollout.player import BasePlayer, Player
from ratoon.rollout.remote import Endpoint, RemotePlayer
from ratoon.store.runs import find_registered, is_adapter, weights_in
from ratoon.store.settings import StoreConfig
from ratoon.store.store import Store

logger = logging.getLogger(__name__)

BASE_OF_THE_OTHER = "base"
_BARE_ADDRESS = re.compile(r"[\w.-]+:[0-9]+(/|#|$)")
_SETTINGS_KEPT = EvalSetConfig.model_fields.keys() - {"model", "adapter", "database_url"}


@dataclass(frozen=True)
class Weights:
    """A side that runs in this process."""

    name: str
    model: str | None
    """By default the base of its adapter or, if it has none, that of the other side."""
    adapter: Path | None = None


@dataclass(frozen=True)
class Served:
    """A side behind an OpenAI-compatible endpoint."""

    name: str
    url: str
    model: str
    """Empty if the endpoint's only model is meant."""


Side = Weights | Served


def find_sides(
    a: str | Path, b: str | Path, model: str | None, store: StoreConfig
) -> tuple[Side, Side]:
    """Both sides. ``model`` takes the place of the base that an adapter names."""
    sides = _find(str(a), model, store), _find(str(b), model, store)
    adapted = any(isinstance(side, Weights) and side.adapter for side in sides)
    if BASE_OF_THE_OTHER in (str(a), str(b)):
        if not (adapted or model):
            for side in sides:
                if isinstance(side, Weights) and side.name == side.model:
                    _check_is_folder(side.name)
            raise ConfigError(
                f"{BASE_OF_THE_OTHER!r} is the base model of the other side's adapter, and there "
                "is no adapter. Give the model's name or folder in its place."
            )
    elif model and not adapted:
        raise ConfigError("--model is the base of an adapter, and neither side is one.")
    return sides


def key_for(letter: str, url: str) -> str:
    """An endpoint's key. OpenAI's goes only to the server that it is meant for."""
    if (own := f"RATOON_KEY_{letter}") in os.environ:
        return read_token(own)
    return token_for("OPENAI_API_KEY", url)


def _find(name: str, model: str | None, store: StoreConfig) -> Side:
    if not name.strip():
        raise ConfigError("A side of a comparison cannot be empty.")
    if name == BASE_OF_THE_OTHER:
        return Weights(name, model)
    return find_side(name, model, store, "RATOON_KEY_A or RATOON_KEY_B")


def find_side(name: str, model: str | None, store: StoreConfig, key_variable: str) -> Side:
    """What a name means: an endpoint, a folder, a registered version, or a model on the hub."""
    if "://" in name:
        url, _, served = name.partition("#")
        address = read_address(url, "An endpoint", "http://localhost:8080/v1#MODEL", key_variable)
        return Served(name, address.url, unquote(served))
    path = weights_in(name)
    if is_adapter(path):
        return Weights(name, model, path)
    if path.exists():
        if not (path / "config.json").is_file():
            raise ModelError(f"{name} is not the folder of a run, an adapter or a model.")
        return Weights(name, str(path))
    if version := find_registered(name, store):
        return Weights(version.label, model or version.base, version.adapter)
    if _BARE_ADDRESS.match(name):
        raise ConfigError("An endpoint's address begins with http:// or https://.")
    return Weights(name, name)


def _check_is_folder(name: str) -> None:
    """Catch a mistyped run folder, which would be taken for a hub name, opposite ``base``."""
    if not Path(name).is_dir():
        raise ConfigError(
            f"There is no folder {name}. If it is a model on the hub, it has no adapter, so give "
            f"a model's name or folder in place of {BASE_OF_THE_OTHER!r}."
        )


class SideScorer:
    """Scores sides in turn, with one base model in memory, which is reused if both share it."""

    def __init__(
        self, eval_set: EvalSet[Any], concurrency: int, loop: EventLoop, progress: Progress
    ) -> None:
        self._eval_set = eval_set
        self._concurrency = concurrency
        self._loop = loop
        self._progress = progress
        self._loaded: dict[str | None, Backend] = {}
        self._trained_on: set[str] = set()

    def prepare(self, letter: str, side: Side) -> Callable[[], SideResult]:
        """Check all that can be checked of a side at once, and return the work of scoring it."""
        if isinstance(side, Served):
            return self._prepare_served(letter, side)
        return self._prepare_weights(letter, side)

    def leave_out_trained(self) -> None:
        """Drop the problems that any side was trained on."""
        problems, warnings = unseen(self._eval_set.problems, self._trained_on)
        self._eval_set = replace(self._eval_set, problems=problems)
        for warning in warnings:
            logger.warning("%s", warning)

    def _prepare_weights(self, letter: str, side: Weights) -> Callable[[], SideResult]:
        eval_set = self._eval_set
        model = ModelSetup(
            eval_set.config.model_copy(update={"model": side.model, "adapter": side.adapter})
        )
        config = model.config
        marks = read_trained_on(config.adapter, config.model)
        trained_on = count_trained_on(eval_set.problems, marks)
        self._trained_on |= marks

        def score() -> SideResult:
            backend = self._load(model)
            timed = _Timed(backend)
            player = Player.of(model, eval_set.task, backend, config.temperature, self._loop)
            evaluation = self._evaluate(letter, side, replace(player, sampler=timed))
            return SideResult(
                *(side.name, config.model, evaluation, Latency.of(timed.seconds)),
                adapter=config.adapter and str(config.adapter),
                trained_on=trained_on,
            )

        return score

    def _prepare_served(self, letter: str, side: Served) -> Callable[[], SideResult]:
        task, config = self._eval_set.task, self._eval_set.config
        if task.metric in RECORDED_METRICS:
            raise ConfigError(
                f"This task's score, {task.metric}, needs the chances of recorded answers, which "
                "an endpoint does not give. Score fresh answers, with --reward or, for logs, "
                "with --offline resample."
            )
        endpoint = Endpoint(side.url, side.model, key_for(letter, side.url), self._concurrency)
        try:
            self._loop.run(endpoint.check())
        except ServiceError as error:
            advice = f"An address usually ends in /v1, and {letter}'s key is RATOON_KEY_{letter}."
            raise ServiceError(f"{error} {advice}") from None

        def score() -> SideResult:
            sampling = Sampling(config.max_tokens, config.temperature, config.top_p, config.stop)
            player = RemotePlayer(task, endpoint, sampling, self._loop)
            evaluation = self._evaluate(letter, side, player)
            latency = Latency.of(endpoint.seconds)
            return SideResult(side.name, endpoint.model, evaluation, latency, url=side.url)

        return score

    def _load(self, model: ModelSetup[Any]) -> Backend:
        base = model.config.model
        if isinstance(backend := self._loaded.get(base), TorchBackend):
            backend.swap_adapter(model.config.adapter)
        else:
            self._loaded.clear()
            self._loaded[base] = model.load()
        return self._loaded[base]

    def _evaluate(self, letter: str, side: Side, player: BasePlayer) -> Evaluation:
        try:
            return self._eval_set.evaluator(player).evaluate(self._progress, f"Scoring {letter}")
        except TaskError as error:
            raise TaskError(f"{letter} ({side.name}): {error}") from error


class _Timed:
    """A `Sampler` that records latency, dividing each batch's time among its answers."""

    def __init__(self, sampler: Sampler) -> None:
        self.context_length, self.logprobs = sampler.context_length, sampler.logprobs
        self.seconds: list[float] = []
        self._sampler = sampler

    def sample(
        self, requests: Sequence[Request], sampling: Sampling, **options: Any
    ) -> list[Completion]:
        began = time.perf_counter()
        answers = self._sampler.sample(requests, sampling, **options)
        elapsed = time.perf_counter() - began
        self.seconds += [elapsed / len(answers) for _ in answers]
        return answers


def compare_on(
    eval_set: EvalSet[Any],
    a: Side,
    b: Side,
    store: Store,
    loop: EventLoop,
    progress: Progress = no_progress,
    concurrency: int = 1,
    *,
    unseen_only: bool = False,
) -> CompareResult:
    """Score both sides, and keep the result. The set's own model and adapter play no part.

    Args:
        unseen_only: Drop problems that either side was trained on, as a test for a gain must.
            A regression check keeps them, since training on a prompt can also spoil the answer.

    Raises:
        DataError: That leaves no problem.
        TaskError: A side got no score at all, or no problem has a score from both.
    """
    scorer = SideScorer(eval_set, concurrency, loop, progress)
    work = [scorer.prepare("A", _with_base(a, b)), scorer.prepare("B", _with_base(b, a))]
    if unseen_only:
        scorer.leave_out_trained()
    first, second = (score() for score in work)
    for warning in eval_set.task.warnings:
        logger.warning("%s", warning)

    match = Match.of(first.evaluation, second.evaluation)
    result = CompareResult(
        replace(first, evaluation=match.a),
        replace(second, evaluation=match.b),
        match,
        {k: v for k, v in eval_set.config.saved().items() if k in _SETTINGS_KEPT},
        tuple(eval_set.task.refused),
    )
    return replace(
        result, id=store.evidence.add_comparison(result.record(), eval_set.config.suite).id
    )


def _with_base(side: Side, other: Side) -> Side:
    """A side that names nothing is the base model of the other."""
    if isinstance(side, Weights) and not (side.model or side.adapter):
        assert isinstance(other, Weights)
        if other.adapter and not other.model:
            return replace(side, model=loading.read_adapter(other.adapter).base_model_name_or_path)
        return replace(side, model=other.model)
    return side
