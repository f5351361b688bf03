"""The protocols and records for sampling from and training a model, in token ids only."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Protocol

Tokens = tuple[int, ...]
Logprobs = tuple[float, ...]

Allowed = Sequence[int]
"""The token ids allowed at one position, ascending. A token with no alternative is *forced*."""

Constraint = Callable[[Tokens], Allowed]
"""Maps the answer so far to the allowed next tokens. A complete answer forces a stop token."""

CURRENT = "current"
"""The version that training changes. Other versions are made by `Backend.freeze`."""
BASE = "base"
"""The model without its adapter, a version that a local backend has whenever it trains LoRA."""


def decoder_of(tokenizer: Any) -> Callable[[list[int]], str]:
    """Maps tokens to their exact text. On a few, `transformers` takes longer than its backend."""
    if tokenizer.is_fast:
        return partial(tokenizer.backend_tokenizer.decode, skip_special_tokens=False)
    return partial(tokenizer.decode, clean_up_tokenization_spaces=False)


@dataclass(frozen=True)
class Sampling:
    """How answers are drawn. A model's own generation defaults never apply."""

    max_tokens: int
    temperature: float = 1.0
    """0 takes the likeliest token."""
    top_p: float = 1.0
    stop: tuple[str, ...] = ()
    stop_tokens: Tokens = ()


@dataclass(frozen=True)
class Request:
    """One answer to sample. Its seed decides it. The rest of the batch affects only rounding."""

    prompt: Tokens
    seed: int
    constraint: Constraint | None = None
    """If set, only the constraint decides where the answer may end: stop strings do not apply."""
    follow_up: bool = False
    """Whether this is a later turn of an episode, which may reuse the cache of earlier batches.

    A batch with no follow-up starts from an empty cache, so earlier batches cannot affect it.
    """


@dataclass(frozen=True)
class Completion:
    """A sampled answer, including the stop token or stop string that ended it."""

    tokens: Tokens
    logprobs: Logprobs
    """At the sampling temperature (1 for greedy), before the top-p cut."""
    cut_off: bool
    """Whether the answer reached the token limit or the end of the model's context."""
    allowed: tuple[Allowed, ...] | None = field(default=None, hash=False, repr=False)
    """Under a constraint, the tokens allowed at each position. ``logprobs`` are over these only."""


@dataclass(frozen=True)
class Continuation:
    """Tokens to score, and the tokens before them. Neither is empty."""

    prompt: Tokens
    tokens: Tokens
    allowed: tuple[Allowed, ...] | None = field(default=None, hash=False, repr=False, kw_only=True)
    """If set, each token's probability is normalised over the tokens allowed at its position.

    A forced token has log-probability 0 and no loss.
    """

    @property
    def choice_places(self) -> Sequence[int]:
        """The indices of the tokens that are not forced."""
        if self.allowed is None:
            return range(len(self.tokens))
        return [place for place, allowed in enumerate(self.allowed) if len(allowed) > 1]


@dataclass(frozen=True)
class Example(Continuation):
    """A continuation to learn from.

    The loss of a step is the sum of ``weight`` times each token's loss. The caller normalises
    through the weights, so the update is the same however a backend splits the batch.
    """

    weight: float
    advantage: float = 1.0
    sampled_logprobs: Logprobs | None = None
    """If set, the loss is PPO's clipped ratio against these. Otherwise it is the log-likelihood."""
    reference_logprobs: Logprobs | None = None
    """The reference policy's log-probabilities, for the KL penalty."""
    explores: bool = True
    """Whether the entropy bonus applies to this example."""
    token_advantages: tuple[float, ...] | None = None
    """If set, each token has its own advantage, and ``advantage`` is only their mean."""

    @property
    def advantages(self) -> tuple[float, ...]:
        """The advantage of each token."""
        return self.token_advantages or (self.advantage,) * len(self.tokens)


@dataclass(frozen=True)
class Update:
    """The settings of one optimizer step."""

    lr: float
    max_grad_norm: float = 1.0
    """0 turns clipping off."""
    weight_decay: float = 0.0
    temperature: float = 1.0
    clip_eps: float = 0.2
    clip_eps_high: float = 0.2
    kl_weight: float = 0.0
    entropy_bonus: float = 0.0


@dataclass(frozen=True)
class StepResult:
    """The loss, gradient norm and log-probabilities of a step, from before its update."""

    loss: float
    grad_norm: float | None
    """``None`` if a remote backend does not report it."""
    logprobs: list[Logprobs]


class Sampler(Protocol):
    """A model that samples and scores tokens."""

    @property
    def context_length(self) -> int:
        """The most tokens that a prompt and its answer may hold together."""

    def sample(
        self,
        requests: Sequence[Request],
        sampling: Sampling,
        *,
        version: str = CURRENT,
        on_token: Callable[[int, int], None] | None = None,
    ) -> list[Completion]:
        """Answer each request, calling ``on_token(request index, token)`` as tokens arrive."""

    def logprobs(
        self,
        continuations: Sequence[Continuation],
        *,
        temperature: float = 1.0,
        version: str = CURRENT,
    ) -> list[Logprobs]:
        """The log-probability of each token of each continuation."""


class Backend(Sampler, Protocol):
    """A sampler that also learns. The next sample always reflects the last update."""

    def train_step(self, examples: Sequence[Example], update: Update) -> StepResult:
        """Make one optimizer step on all the examples."""

    def freeze(self, version: str) -> None:
        """Keep the current weights under a name."""

    def reset_optimizer(self) -> None:
        """Forget the optimizer's moments."""

    def export(self, folder: Path) -> None:
        """Write the current weights for other programs: a PEFT adapter or a whole model."""

    def save(self, folder: Path) -> None:
        """Write what `export` does, and everything else that `load` needs."""

    def load(self, folder: Path) -> None:
        """Restore the weights, the frozen versions and the optimizer."""


class Listener(Protocol):
    """Receives one answer's tokens as they are sampled. Also the handle for cancelling it."""

    def on_token(self, token: int) -> None:
        """Called for each new token."""

    def on_end(self, outcome: Completion | Exception) -> None:
        """Called once, last, with the finished answer or the error that ended it."""


class LiveSampler(Protocol):
    """A sampler with continuous batching, for serving. Only one thread may call it at a time.

    It starts with no versions loaded, and never shares a cache between versions.
    """

    @property
    def context_length(self) -> int:
        """The most tokens that a prompt and its answer may hold together."""

    def load(self, version: str, adapter: Path | None) -> None:
        """Give a name to a PEFT adapter or, with None, to the base model.

        Raises:
            ModelError: The adapter is damaged or does not fit. Nothing has changed.
        """

    def unload(self, version: str) -> None:
        """Forget a name, if it is known. Answers that were begun under it still finish."""

    def begin(self, request: Request, sampling: Sampling, version: str, listener: Listener) -> None:
        """Queue a request. It keeps the weights that ``version`` names at this moment.

        Raises:
            ModelError: The version is not loaded, or the model cannot read the prompt.
        """

    def cancel(self, listener: Listener) -> None:
        """Drop an unfinished request. Its listener is not called again."""

    def step(self) -> None:
        """Advance the requests, most by one token. A request that fails does not end the others."""
