"""The model that ``--teacher`` names: in this process, or behind an OpenAI-compatible endpoint."""

import json
import logging
from collections.abc import Callable, Coroutine, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from ratoon.backends.model import ModelSetup
from ratoon.backends.settings import ModelConfig
from ratoon.core.backend import Completion, Request, Sampler, Sampling
from ratoon.core.episodes import Message, Tool
from ratoon.core.errors import ConfigError
from ratoon.core.seeds import fingerprint
from ratoon.core.servers import read_token, token_for
from ratoon.core.task import Policy, Reply
from ratoon.evaluation.sides import Served, Side, Weights, find_side
from ratoon.rewards.builder import revision
from ratoon.rewards.judge import Cache, all_or_none
from ratoon.rollout.player import Batcher
from ratoon.rollout.policy import RecordingPolicy, told
from ratoon.rollout.remote import Endpoint, RemotePolicy
from ratoon.store.runs import names_version
from ratoon.tokens.files import read_rendering
from ratoon.training.settings import TrainConfig

logger = logging.getLogger(__name__)

KEY_VARIABLE = "RATOON_TEACHER_KEY"
BATCH = 32
"""Problems that a local teacher answers at once. A kill loses at most one reply to each."""

MakePolicy = Callable[[int], Policy]
"""Takes a seed, and returns a policy that remembers no earlier call."""
Play = Callable[[MakePolicy], Coroutine[Any, Any, None]]

_IMITATE = "To imitate its answers instead, use --method sft."
_AS_THE_STUDENT = ("precision", "prefix_tree", "cuda_graphs", "max_length", "chat_template_args")


def find_teacher(config: TrainConfig) -> tuple[Side, TrainConfig]:
    """The teacher, and the settings with its lasting name and the defaults that it brings."""
    side = find_side(str(config.teacher), None, config, KEY_VARIABLE)
    name = side.name
    if isinstance(side, Served):
        if "teacher" in config.signals:
            raise ConfigError(
                "Distillation needs the teacher's log-probabilities of the student's tokens, which "
                f"a chat endpoint does not give. {_IMITATE}"
            )
        if not side.model:
            raise ConfigError(f"Name the teacher's model, as in --teacher {side.url}#MODEL.")
        return side, config
    if not names_version(name) and (side.adapter or Path(str(side.model)).exists()):
        name = str(Path(name).expanduser().resolve())
    labels = read_rendering(side.adapter or Path(str(side.model))).labels
    if labels and config.task in (None, "classify"):
        config = config.with_defaults({"labels": labels})
    return side, config.model_copy(update={"teacher": name})


class LocalTeacher:
    """A teacher in this process. Its weights are read when they are first needed."""

    def __init__(self, side: Weights, student: ModelSetup[TrainConfig]) -> None:
        config = student.config
        settings = {name: getattr(config, name) for name in _AS_THE_STUDENT}
        backend = None if student.is_hosted else config.backend
        own = ModelConfig(model=side.model, adapter=side.adapter, backend=backend, **settings)
        self._model, self._student = ModelSetup(own), student
        self._sampling = Sampling(
            config.max_tokens,
            config.teacher_temperature,
            stop=config.stop,
            stop_tokens=self._model.renderer.stop_tokens,
        )

    @cached_property
    def sampler(self) -> Sampler:
        return self._model.load()

    def check_reads_student(self) -> None:
        """Refuse a teacher that cannot score the student's tokens as they are."""
        both = own, student = self._model, self._student
        ours, theirs = (model.renderer.portable_tokenizer().get_vocab() for model in both)
        if ours != theirs:
            raise ConfigError(
                f"The teacher {student.config.teacher} has another tokenizer than "
                f"{student.config.model}, so it cannot score that model's tokens. {_IMITATE}"
            )
        if own.vocabulary < student.vocabulary:
            raise ConfigError(
                f"The teacher {student.config.teacher} has the right tokenizer, but its vocabulary "
                f"is padded to {own.vocabulary:,} tokens and that of {student.config.model} to "
                f"{student.vocabulary:,}, so it cannot score all that may be sampled. {_IMITATE}"
            )
        if (most := own.config.max_length) < student.config.max_length:
            raise ConfigError(f"The teacher reads at most {most} tokens. Add --max-length {most}.")
        if own.renderer.template != student.renderer.template:
            logger.warning("The teacher will read the student's chat template, and not its own.")

    async def identify(self, cache: Cache, *, may_ask: bool) -> object:
        config = self._model.config
        weights = [revision(str(part)) for part in (config.model, config.adapter) if part]
        return weights, config.chat_template_args

    async def run(self, plays: Sequence[Play]) -> None:
        """Play episodes, with their calls gathered into batches."""
        for start in range(0, len(plays), BATCH):
            batcher = Batcher(self._sample)
            some = enumerate(plays[start : start + BATCH])
            await batcher.run([play(partial(self._policy, batcher, i)) for i, play in some])

    def _sample(self, requests: list[Request]) -> list[Completion]:
        return self.sampler.sample(requests, self._sampling)

    def _policy(self, batcher: Batcher, episode: int, seed: int) -> Policy:
        policy = RecordingPolicy(
            partial(batcher.complete, episode),
            self._model.renderer,
            stop=self._sampling.stop,
            max_length=self._model.config.max_length,
            seed=seed,
        )

        async def telling(
            messages: Sequence[Message], tools: Sequence[Tool] = (), **options: Any
        ) -> Reply:
            return await policy(told(options.get("labels", ()), messages), tools, **options)

        return policy if self._model.renderer.labels else telling


class ServedTeacher:
    """A teacher at an endpoint. OPENAI_API_KEY is its key only if it is that key's server."""

    def __init__(self, side: Served, config: TrainConfig) -> None:
        key = token_for("OPENAI_API_KEY", side.url) or read_token(KEY_VARIABLE)
        self._concurrency = config.teacher_concurrency
        self._endpoint = Endpoint(side.url, side.model, key, self._concurrency)
        self._sampling = Sampling(config.max_tokens, config.teacher_temperature, stop=config.stop)

    async def identify(self, cache: Cache, *, may_ask: bool) -> object:
        """Its address and name, and the weights that the server listed when it last answered.

        The first that it ever lists go unnamed, like those that answered while its list failed.
        """
        endpoint = self._endpoint
        name = f"teacher {fingerprint([endpoint.url, endpoint.model])}"
        last, first = cache.get(name), f"first {name}"
        if may_ask and (weights := await endpoint.server.weights(endpoint.model)):
            before, last = last, json.dumps(weights)
            if before is None:
                cache.put(first, last)
            elif before != last:
                logger.warning(
                    "%s lists other weights for %s than last time, so the answers of the earlier "
                    "ones are not used.",
                    *(endpoint.url, endpoint.model),
                )
            cache.put(name, last)
        return name, None if last == cache.get(first) else last

    async def run(self, plays: Sequence[Play]) -> None:
        """Play episodes, a few at a time."""
        waiting = iter(plays)
        async with self._endpoint.session() as ask:

            async def work() -> None:
                for play in waiting:
                    await play(partial(RemotePolicy, ask, self._sampling))

            await all_or_none(work() for _ in range(self._concurrency))


Teacher = LocalTeacher | ServedTeacher
