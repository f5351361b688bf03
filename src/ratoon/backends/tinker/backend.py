"""The `Backend` protocol on Tinker, with Ratoon's examples and loss in Tinker's terms."""

import inspect
import math
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import tinker

from ratoon.backends.agreement import disagreement
from ratoon.backends.answers import begin_answers
from ratoon.backends.remote import check_unconstrained
from ratoon.backends.settings import REMOTE_LIMITS
from ratoon.backends.tinker.service import TinkerLink, TinkerService, download, new_name
from ratoon.backends.torch.learner import ADAM_BETAS, ADAM_EPSILON
from ratoon.backends.torch.loading import TorchSettings
from ratoon.backends.torch.loss import MAX_LOG_RATIO
from ratoon.core.backend import (
    CURRENT,
    Completion,
    Continuation,
    Example,
    Logprobs,
    Request,
    Sampling,
    StepResult,
    Update,
)
from ratoon.core.errors import RunError, ServiceError

KEPT_DAYS = 7
"""How long Tinker keeps, and bills for, all weights but a run's result."""
_TTL_SECONDS = KEPT_DAYS * 24 * 3600

_CLIP_OPTIONS = ("clip_low_threshold", "clip_high_threshold")
_LAST_N = "prompt_logprobs_last_n"


def datum(item: Continuation, **per_token: Iterable[float]) -> tinker.Datum:
    """A next-token training example. Per-token arrays are padded with 0 over the prompt."""
    ids, prompt = [*item.prompt, *item.tokens], [0.0] * (len(item.prompt) - 1)
    arrays = {name: [*prompt, *map(float, values)] for name, values in per_token.items()}
    return tinker.Datum(
        model_input=tinker.ModelInput.from_ints(ids[:-1]),
        loss_fn_inputs={
            "target_tokens": tinker.TensorData(data=ids[1:], dtype="int64", shape=[len(ids) - 1]),
            **{
                name: tinker.TensorData(data=data, dtype="float32", shape=[len(data)])
                for name, data in arrays.items()
            },
        },
    )


def is_imitation(examples: Sequence[Example]) -> bool:
    """Whether all examples are demonstrations, so that ``cross_entropy`` is their whole loss."""
    return all(example.sampled_logprobs is None and example.advantage > 0 for example in examples)


def imitation_datum(example: Example) -> tinker.Datum:
    """For ``cross_entropy``, which Tinker sums over tokens as Ratoon does."""
    return datum(example, weights=[example.weight * each for each in example.advantages])


def ratio_datum(example: Example, anchor: Logprobs, update: Update) -> tinker.Datum:
    """For ``ppo``, with the KL penalty's gradient at ``anchor`` folded into the advantages.

    That gradient is exact for on-policy answers, and approximate for stale ones. Recorded answers
    are anchored at the current log-probabilities, where the ratio is 1 and has the gradient of a
    plain log-likelihood, so they can share a step with sampled answers.
    """
    pulls = (update.kl_weight * math.expm1(gap) for gap in _gaps(example, anchor))
    pairs = zip(example.advantages, pulls, strict=True)
    advantages = [example.weight * (advantage + pull) for advantage, pull in pairs]
    return datum(example, logprobs=anchor, advantages=advantages)


def loss_of(example: Example, logprobs: Logprobs, update: Update) -> float:
    """The loss as the other backends report it. Tinker's differs, as KL is in its advantages."""
    gains = [a * logprob for a, logprob in zip(example.advantages, logprobs, strict=True)]
    if example.sampled_logprobs:
        drifts = (new - old for new, old in zip(logprobs, example.sampled_logprobs, strict=True))
        gains = [_clipped(*pair, update) for pair in zip(example.advantages, drifts, strict=True)]
    kl = sum(math.expm1(gap) - gap for gap in _gaps(example, logprobs))
    return example.weight * (update.kl_weight * kl - sum(gains))


def _clipped(advantage: float, drift: float, update: Update) -> float:
    ratio = math.exp(min(drift, MAX_LOG_RATIO))
    bounded = min(max(ratio, 1 - update.clip_eps), 1 + update.clip_eps_high)
    return min(ratio * advantage, bounded * advantage)


def _gaps(example: Example, logprobs: Logprobs) -> list[float]:
    pairs = zip(example.reference_logprobs or logprobs, logprobs, strict=True)
    return [min(reference - own, MAX_LOG_RATIO) for reference, own in pairs]


class TinkerBackend:
    """The weights stay on the server. A saved folder holds a copy, and their `TinkerLink`.

    A self-hosted SkyRL 0.3.0 server averages losses where the hosted service sums them, and ignores
    gradient clipping. There, each frozen version also takes one of ``max_lora_adapters``.
    """

    def __init__(
        self,
        service: TinkerService,
        settings: TorchSettings,
        context_length: int,
        decode: Callable[[list[int]], str],
    ) -> None:
        self.context_length = context_length
        self._call, self._service = service.call, service
        self._settings = settings
        self._decode = decode
        self._start = TinkerLink.read(settings.adapter).state if settings.adapter else None
        self._has_moments = False
        self._versions: dict[str, str] = {}
        self._samplers: dict[str, tinker.SamplingClient] = {}
        self._present = {CURRENT}
        """The versions that no update has yet left behind."""
        self._drawn: set[Logprobs] = set()
        """The log-probabilities of the answers drawn from those, which the trainer must match."""

    def sample(
        self,
        requests: Sequence[Request],
        sampling: Sampling,
        *,
        version: str = CURRENT,
        on_token: Callable[[int, int], None] | None = None,
    ) -> list[Completion]:
        check_unconstrained(requests, "Tinker")
        sampler = self._sampler(version)
        answers = begin_answers(requests, sampling, self.context_length, self._decode, on_token)
        asked = [
            (
                tinker.ModelInput.from_ints(list(answer.request.prompt)),
                tinker.SamplingParams(
                    max_tokens=answer.limit,
                    temperature=sampling.temperature,
                    top_p=sampling.top_p,
                    stop=list(sampling.stop_tokens),
                    seed=answer.request.seed % 2**31,
                ),
            )
            for answer in answers
        ]
        drawn = self._call("sample", lambda: [sampler.sample(ids, 1, how) for ids, how in asked])
        sequences = [response.sequences[0] for response in drawn]
        if not all(one.tokens and len(one.logprobs or ()) == len(one.tokens) for one in sequences):
            raise ServiceError("Tinker sampled an answer without its tokens' log-probabilities.")
        done = [a.replay(s.tokens, s.logprobs) for a, s in zip(answers, sequences, strict=True)]
        if version in self._present and sampling.temperature == sampling.top_p == 1:
            self._drawn.update(completion.logprobs for completion in done)
        return done

    def logprobs(
        self,
        continuations: Sequence[Continuation],
        *,
        temperature: float = 1.0,
        version: str = CURRENT,
    ) -> list[Logprobs]:
        assert temperature == REMOTE_LIMITS["temperature"]
        if not continuations:
            return []
        if version == CURRENT and self._settings.tuning == "lora":  # spares a sync of the sampler
            trainer = self._trainer
            batch = [datum(item, weights=[1.0] * len(item.tokens)) for item in continuations]
            scored = self._call("score", lambda: trainer.forward(batch, "cross_entropy"))
            return _answer_logprobs(continuations, _logprobs_of(scored))
        sampler = self._sampler(version)
        score = sampler.compute_logprobs
        # If only the answer is asked for, the hosted service can take the prompt from its cache.
        skips_prompt = self._service.is_hosted and _LAST_N in inspect.signature(score).parameters

        def ask(item: Continuation) -> Any:
            ids = tinker.ModelInput.from_ints([*item.prompt, *item.tokens])
            return score(ids, **({_LAST_N: len(item.tokens)} if skips_prompt else {}))

        rows = self._call("score", lambda: list(map(ask, continuations)))
        return _answer_logprobs(continuations, rows)

    def train_step(self, examples: Sequence[Example], update: Update) -> StepResult:
        if not examples:
            return StepResult(0.0, None, [])
        trainer, send = self._trainer, self._gradient_call(examples, update)
        adam = tinker.AdamParams(
            learning_rate=update.lr,
            beta1=ADAM_BETAS[0],
            beta2=ADAM_BETAS[1],
            eps=ADAM_EPSILON,
            weight_decay=update.weight_decay,
            grad_clip_norm=update.max_grad_norm,
        )
        self._samplers.pop(CURRENT, None)
        self._has_moments = True
        # Sent together, the two share one of Tinker's clock cycles.
        scored, stepped = self._call(
            "make its step", lambda: [send(), trainer.optim_step(adam)], updates=True
        )
        logprobs = _answer_logprobs(examples, _logprobs_of(scored))
        self._check_sampler(examples, logprobs)
        self._present, self._drawn = {CURRENT}, set()
        loss = sum(loss_of(e, own, update) for e, own in zip(examples, logprobs, strict=True))
        norms = (value for name, value in (stepped.metrics or {}).items() if "grad_norm" in name)
        return StepResult(loss, next(norms, None), logprobs)

    def freeze(self, version: str) -> None:
        trainer = self._trainer
        save = trainer.save_weights_for_sampler if self._service.is_hosted else trainer.save_state
        saved = self._call("save weights", lambda: save(new_name(), _TTL_SECONDS))
        self._versions[version] = saved.path
        self._samplers.pop(version, None)
        self._present.add(version)

    def reset_optimizer(self) -> None:
        if self._has_moments:
            self._restart(self._save_state(_TTL_SECONDS), with_moments=False)

    def export(self, folder: Path) -> None:
        self._write(folder, None)

    def save(self, folder: Path) -> None:
        """The frozen versions are renewed, so that they last as long as this checkpoint."""
        self._write(folder, _TTL_SECONDS)
        if self._service.is_hosted:
            renew = self._service.rest.set_checkpoint_ttl_from_tinker_path
            paths = self._versions.values()
            self._call("keep older weights", lambda: [renew(path, _TTL_SECONDS) for path in paths])

    def load(self, folder: Path) -> None:
        link = TinkerLink.read(folder)
        self._versions = dict(link.versions)
        self._samplers.clear()
        self._present, self._drawn = {CURRENT}, set()
        self._restart(link.state, with_moments=True)

    @cached_property
    def _trainer(self) -> tinker.TrainingClient:
        """Created lazily, so that a resumed run does not create a client only to replace it."""
        client, settings, start = self._service.client, self._settings, self._start

        def create() -> tinker.TrainingClient:
            if start is None:
                return client.create_lora_training_client(
                    settings.model, settings.lora_rank, settings.seed % 2**31, train_unembed=False
                )
            if self._has_moments:
                return client.create_training_client_from_state_with_optimizer(start)
            return client.create_training_client_from_state(start)

        saved = f"load {start} (it keeps a run's checkpoints for {KEPT_DAYS} days)"
        trainer: tinker.TrainingClient = self._call(saved if start else "load the model", create)
        return trainer

    def _restart(self, state: str, *, with_moments: bool) -> None:
        self._start, self._has_moments = state, with_moments
        vars(self).pop("_trainer", None)

    def _write(self, folder: Path, ttl_seconds: int | None) -> None:
        download(self._service, self._trainer, self._settings.model, folder)
        TinkerLink(state=self._save_state(ttl_seconds), versions=self._versions).write(folder)

    def _save_state(self, ttl_seconds: int | None) -> str:
        save = self._trainer.save_state
        return str(self._call("save a checkpoint", lambda: save(new_name(), ttl_seconds)).path)

    def _sampler(self, version: str) -> tinker.SamplingClient:
        if version not in self._samplers:
            create: Callable[[], Any]
            client = self._service.client
            if version != CURRENT and "/sampler_weights/" in self._versions[version]:
                create = partial(client.create_sampling_client, self._versions[version])
            elif version != CURRENT:
                # SkyRL loads a sampler's weights over those of the trainer that saved them.
                load = partial(client.create_training_client_from_state, self._versions[version])
                create = self._call("load older weights", load).save_weights_and_get_sampling_client
            elif self._start or self._settings.tuning == "lora":
                create = self._trainer.save_weights_and_get_sampling_client
            else:
                create = partial(client.create_sampling_client, base_model=self._settings.model)
            self._samplers[version] = self._call("load its sampler", create)
        return self._samplers[version]

    def _check_sampler(self, examples: Sequence[Example], logprobs: Sequence[Logprobs]) -> None:
        """No `ServiceError`, after which the weights of this bad step would be saved."""
        pairs = {
            example.sampled_logprobs: own
            for example, own in zip(examples, logprobs, strict=True)
            if example.sampled_logprobs and example.sampled_logprobs in self._drawn
        }
        if problem := disagreement(list(pairs), list(pairs.values())):
            raise RunError(f"Tinker {problem}. The last step is not kept.")

    def _gradient_call(self, examples: Sequence[Example], update: Update) -> Callable[[], Any]:
        send = self._trainer.forward_backward
        if is_imitation(examples):
            return partial(send, list(map(imitation_datum, examples)), "cross_entropy")
        present = iter(self.logprobs([e for e in examples if e.sampled_logprobs is None]))
        batch = [ratio_datum(e, e.sampled_logprobs or next(present), update) for e in examples]
        bounds = 1 - update.clip_eps, 1 + update.clip_eps_high
        return partial(send, batch, "ppo", dict(zip(_CLIP_OPTIONS, bounds, strict=True)))


def _logprobs_of(scored: tinker.ForwardBackwardOutput) -> list[Sequence[float]]:
    return [output["logprobs"].data for output in scored.loss_fn_outputs]


def _answer_logprobs(
    items: Sequence[Continuation], rows: Sequence[Sequence[float]]
) -> list[Logprobs]:
    return [tuple(row[-len(item.tokens) :]) for item, row in zip(items, rows, strict=True)]
