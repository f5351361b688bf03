"""What samples and learns, described in token ids alone."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

Tokens = tuple[int, ...]

Logprobs = tuple[float, ...]

Allowed = Sequence[int]
"""The tokens that may stand in one place, in ascending order. If there is one, it is *forced*."""

Constraint = Callable[[Tokens], Allowed]
"""What may follow the beginning of an answer. In the end it forces a stop token."""

CURRENT = "current"
"""The version that training changes. Other versions are made by `Backend.freeze`."""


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
    """One answer to draw. Its seed decides it, whatever else is in the batch."""

    prompt: Tokens
    seed: int
    constraint: Constraint | None = None
    """Given, it alone decides where the answer may end: stop strings do not apply."""
    follow_up: bool = False
    """Its episode has had a reply, so the work done for earlier batches may serve it.

    A batch with no follow-up starts afresh: not a bit of it depends on what ran before.
    """


@dataclass(frozen=True)
class Completion:
    """A drawn answer, up to and including whatever stopped it."""

    tokens: Tokens
    logprobs: Logprobs
    """At the sampling temperature (1 for greedy), before the top-p cut."""
    cut_off: bool
    """It reached the token limit or the end of the model's context."""
    allowed: tuple[Allowed, ...] | None = field(default=None, hash=False, repr=False)
    """Under a constraint, what each token was drawn from. ``logprobs`` are among those alone."""


@dataclass(frozen=True)
class Continuation:
    """Tokens to score, and the tokens before them. Neither is empty."""

    prompt: Tokens
    tokens: Tokens
    allowed: tuple[Allowed, ...] | None = field(default=None, hash=False, repr=False, kw_only=True)
    """Given, each token is scored among these alone.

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
    """Given, the loss is the clipped ratio against these. Otherwise it is the log-likelihood."""
    reference_logprobs: Logprobs | None = None
    """Given, the KL penalty pulls towards these."""
    explores: bool = True
    """Whether it gets the update's entropy bonus."""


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
    """What the model looked like just before an update."""

    loss: float
    grad_norm: float | None
    """``None`` where a server does not tell."""
    logprobs: list[Logprobs]


class Sampler(Protocol):
    """A model that draws and scores tokens."""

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
    """Hears one answer as it is drawn. It is also the handle by which that answer is cancelled."""

    def on_token(self, token: int) -> None:
        """The answer has another token."""

    def on_end(self, outcome: Completion | Exception) -> None:
        """The answer is whole, or has failed. Nothing follows."""


class LiveSampler(Protocol):
    """A model whose batch requests join and leave between steps. One thread at a time may call it.

    It starts with no versions. Nothing that was computed under one version serves another.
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
        """Put an answer in line, under the weights that have this name now.

        Raises:
            ModelError: The version is not loaded, or the model cannot read the prompt.
        """

    def cancel(self, listener: Listener) -> None:
        """Drop an answer, unless it has ended. Its listener hears no more."""

    def step(self) -> None:
        """Take the answers further, most by one token. One that fails ends alone."""
