"""Validating chat and reward requests, and turning an answered call into captures."""

from collections.abc import Awaitable, Callable, Sequence
from datetime import UTC, datetime
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, StrictBool, TypeAdapter

from ratoon.core.errors import DataError
from ratoon.core.seeds import fingerprint
from ratoon.core.validation import validate
from ratoon.formats.chat_completions import Choice
from ratoon.formats.chat_requests import Json
from ratoon.formats.log_schema import LoggedMessage
from ratoon.store.captures import Arm, Capture, check_label
from ratoon.store.history import BASE

CONFIDENCES = "ratoon_confidences"
"""Where a local model's completion or last chunk has its confidence in each choice, by index. It
is captured, and not sent."""

LABELS = ("episode", "scenario", "window", "archetype")
"""The keys of a request's ``metadata`` by which captured calls are grouped."""


class Envelope(BaseModel):
    """The request fields that the server itself reads, for a local or an upstream model."""

    model_config = ConfigDict(allow_inf_nan=False)

    model: str | None = None
    messages: Annotated[list[LoggedMessage], Field(min_length=1)]
    tools: list[Json] | None = None
    temperature: float | None = None
    n: int | None = None
    stream: StrictBool | None = None
    stream_options: Json | None = None
    store: StrictBool | None = None
    user: str | None = None
    safety_identifier: str | None = None
    metadata: Json | None = None


_ENVELOPE = TypeAdapter(Envelope)
_SHAPING = (
    *("model", "tool_choice", "response_format", "stop"),
    *("n", "logprobs", "modalities", "functions", "web_search_options"),
)


class Note(BaseModel):
    """What a server notes of a call, which is captured with it as ``ratoon``."""

    asked: Json | None = None
    """The request's fields that shape the answer, besides its messages and tools."""
    tokens: int | None = None
    seconds: float | None = None
    level: float | None = None
    """The server's ``--take-over``."""
    upstream: str | None = None
    """A hash of its ``--upstream`` and ``--model``."""
    kind: str | None = None
    version: int | None = None
    """The kind's version that was offered the call."""
    is_local: bool = False
    is_drawn: bool = False
    """Whether chance sent it upstream, whatever the version's confidence."""
    agrees: bool | None = None
    confidence: float | None = None
    """A local model's, from 0 to 1, whether or not its answer was sent."""
    proposed: Json | None = None
    """A kind's own answer, as a message, where the upstream's was sent in its place."""
    tokens_saved: float = 0.0
    seconds_saved: float = 0.0
    """Negative for a call that was tried here first, and then passed on."""


class Call:
    """One request. Whatever would keep it from being captured is refused before it is answered.

    Attributes:
        confidences: Those of the local model that answered, by the index of the choice.
        audit: If set, it is given the answer before the call is captured.
    """

    def __init__(self, body: Json) -> None:
        self.body = body
        self.time = datetime.now(UTC)
        self.said = said = validate(_ENVELOPE, body)
        self.note = Note(asked={name: body[name] for name in _SHAPING if name in body})
        self.audit: Callable[[Choice], Awaitable[None]] | None = None
        self.confidences: dict[int, float] = {}
        self.user = said.user or said.safety_identifier or None
        self.labels = {name: (said.metadata or {}).get(name) for name in LABELS}
        check_label("user", self.user)
        for name, label in self.labels.items():
            check_label(f"metadata.{name}", label)
        if self.labels["episode"] and (said.n or 1) > 1:
            raise DataError("must be 1 in an episode, which goes on from one answer", field="n")

    def stand_alone(self) -> None:
        """Keep the call out of its episode, whose other calls another model answers."""
        self.labels["episode"] = None

    def stand_apart(self) -> None:
        """Move the call to its episode's twin, which takes the reward if it has all the calls."""
        if label := self.labels["episode"]:
            self.labels["episode"] = twin_of(label)

    def captures(
        self, head: Json, choices: Sequence[Choice], name: str, arm: Arm | None, version: int | str
    ) -> list[Capture]:
        """A capture for each choice. ``head`` holds the completion's id, model and usage.

        Without a user, only the first gets an arm: the choices are not independent canary samples.
        """
        match head.get("usage"):
            case {"total_tokens": int(tokens)}:
                self.note.tokens = tokens // len(choices)
        self.note.seconds = (datetime.now(UTC) - self.time).total_seconds()
        extra: dict[str, Any] = {
            "model": str(head.get("model", name)),
            "temperature": self.said.temperature,
            "metadata": self.said.metadata,
        }
        return [
            Capture(
                id=capture_id(head["id"], index),
                messages=self.body["messages"],
                tools=self.said.tools or (),
                reply=choice.content,
                tool_calls=choice.tool_calls,
                time=self.time,
                name=name,
                arm=arm if self.user or index == 0 else None,
                version=version if isinstance(version, int) else BASE,
                user=self.user,
                extra={"ratoon": self._noted(index)} | extra | choice.logged,
                **self.labels,
            )
            for index, choice in enumerate(choices)
        ]

    def _noted(self, choice: int) -> Json:
        own = {"confidence": self.confidences[choice]} if choice in self.confidences else {}
        return self.note.model_dump(exclude_defaults=True) | own


class Reward(BaseModel):
    """The body of ``POST /v1/rewards``."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    reward: float
    completion_id: str | None = None
    choice: Annotated[int, Field(ge=0, lt=2**16)] = 0
    episode: str | None = None
    user: str | None = None

    @property
    def call(self) -> str | None:
        return self.completion_id and capture_id(self.completion_id, self.choice)


_REWARD = TypeAdapter(Reward)


def read_reward(body: Json) -> Reward:
    reward = validate(_REWARD, body)
    if (reward.completion_id is None) == (reward.episode is None):
        raise DataError("A reward needs either a completion_id or an episode.")
    check_label("completion_id", reward.completion_id)
    return reward


def twin_of(episode: str) -> str:
    return f"local-{fingerprint(episode)}"


def capture_id(completion: str, choice: int) -> str:
    return f"{completion}-{choice}" if choice else completion
