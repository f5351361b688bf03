"""The settings of `serve`."""

import logging
from pathlib import Path
from typing import Annotated

from pydantic import Field

from ratoon.backends.settings import BackendName, ModelConfig
from ratoon.config.settings import Count, Ends, Mark, Needs, NonNegative, Positive, flag
from ratoon.core.errors import ConfigError
from ratoon.rewards.builder import JudgeConfig
from ratoon.store.settings import Days, Name, StoreConfig

logger = logging.getLogger(__name__)


class AgreementConfig(JudgeConfig):
    """Taking over free text."""

    agreement: str | None = None
    """What says whether two free texts agree: file.py:name, or judge for --judge-model."""


class ServeConfig(AgreementConfig, StoreConfig, ModelConfig):
    """What is served, and where."""

    model: str | None = None
    """A hub name or a folder, by default the live version's base. Or a model at --upstream."""
    adapter: Path | None = None
    """Serve this run, PEFT folder or version, in place of following the registry."""
    backend: BackendName | None = None
    """Only cpu and cuda serve, with an adapter from any. By default a GPU if there is one."""
    max_tokens: Count = 256
    """The longest answer, for a request that does not say."""
    max_length: Count = 8192
    """The most tokens that a prompt and its answer may hold together."""
    temperature: NonNegative = 1.0
    """For a request that does not say. 0 takes the likeliest token."""

    name: Name = "default"
    """The model's name in the registry, and in requests."""
    host: Annotated[str, Field(min_length=1)] = "127.0.0.1"
    """The address to listen on. Beyond this machine, RATOON_API_KEY must be set."""
    port: Annotated[int, Field(ge=0, lt=2**16)] = 8000
    """0 takes any that is free."""
    max_queue: Count = 256
    """Answers under way or waiting, beyond which a request is refused."""
    poll_seconds: Positive = 2.0
    """How often to read the registry and to judge the canary."""
    reward_range: Ends | None = None
    """The least and the most that a reward can be, such as 0 1. A canary then needs few users."""
    capture: bool = True
    """Keep each call in the store, as a step of a trajectory."""
    window_minutes: Annotated[float, Field(ge=1 / 60, le=527_040)] = 60
    """The length of the window that a call falls into, unless its metadata names one."""
    retention_days: Days | None = None
    """Delete the calls captured under this name once they are this old. By default never."""
    runs: Path = Path("runs")
    """The folder of the runs that the dashboard shows."""

    upstream: Annotated[str | None, Mark.SECRET] = None
    """Pass calls on to this OpenAI-compatible endpoint. Its key is RATOON_UPSTREAM_KEY."""
    remote_timeout: Positive = 600.0
    """Seconds to wait for --upstream."""
    canary_model: str | None = None
    """A second model at --upstream, to try on a share of the users."""
    canary_share: Annotated[float, Field(gt=0, lt=1), Needs("canary_model")] = 0.1
    """The share of the users who get --canary-model."""

    take_over: Annotated[float | None, Field(ge=0.5, lt=1), Needs("upstream")] = None
    """Answer recurring calls here, where that agrees with --upstream this often. Needs watch."""
    audit_share: Annotated[float, Field(gt=0, le=1), Needs("take_over")] = 0.05
    """The share of the calls taken over that go to --upstream all the same, as a check."""

    gate: Path | None = None
    """Answer ElizaOS's should-respond calls with this run of the task should-respond."""
    embedding_model: str | None = None
    """A hub name or a folder, to answer /v1/embeddings here and not at --upstream."""

    @staticmethod
    def of_any_local_model() -> set[str]:
        """The settings that apply to the gate and to kinds as well."""
        return {"backend", "precision"}

    @classmethod
    def unlisted(cls) -> set[str]:
        return {"cuda_graphs"}

    def check_consistent(self) -> None:
        """Refuse settings that cannot go together."""
        given = self.model_fields_set
        local = given & ModelConfig.model_fields.keys() - {"model", "remote_timeout"}
        local -= self.of_any_local_model() if self.gate or self.take_over else set()
        if self.upstream and local:
            raise ConfigError(f"{flag(min(local))} has no effect on a model at --upstream.")
        if not self.upstream and (idle := sorted(given & {*self.unlisted(), "remote_timeout"})):
            logger.warning(
                "No effect on a model that is served here: %s.", ", ".join(map(flag, idle))
            )
        if self.canary_model and not (self.upstream and self.model and self.capture):
            raise ConfigError(
                "--canary-model needs --upstream, a --model there to be judged against, and "
                "capture. To try an adapter on some users: ratoon promote ADAPTER --canary SHARE"
            )
        if self.canary_model and self.canary_model == self.model:
            raise ConfigError("--canary-model must differ from --model.")
        if self.take_over and (self.canary_model or not self.capture):
            raise ConfigError("--take-over needs capture, and one upstream model with no canary.")
        if not self.take_over:
            self.refuse("it needs --take-over", "agreement")
        if self.agreement != "judge":
            self.refuse("it needs --agreement judge", "judge_model")
        self.check_needs()
