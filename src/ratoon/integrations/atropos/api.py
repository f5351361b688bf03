"""Atropos's protocol: its scored groups, a client of its ``run-api``, and sampling requests."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Annotated, Any, Self

from pydantic import AliasChoices, BaseModel, BeforeValidator, Field, FiniteFloat, ValidationError

from ratoon.core.backend import Completion, Tokens
from ratoon.core.episodes import Episode, Outcome, Turn
from ratoon.core.errors import DataError
from ratoon.core.validation import first_fault
from ratoon.services.json_server import JsonServer

MASKED = -100
MASKED_LOGPROB = 1.0
MAX_CHOICES = 256

TokenId = Annotated[int, Field(ge=0, strict=True)]

_Stop = Annotated[str, Field(min_length=1, max_length=256)]

_Place = Annotated[
    list[Annotated[dict[int, FiniteFloat], Field(min_length=1)]], Field(min_length=1)
]

MAX_BATCH_BYTES = 500_000_000

ENDLESS = 2**31 - 1
"""Announced as ``num_steps``: environments stop after that many batches, even discarded ones."""


class ScoredGroup(BaseModel):
    """A row per episode, unshifted. An environment's ``advantages`` are ignored for ``scores``."""

    tokens: Annotated[list[list[TokenId]], Field(min_length=1)]
    masks: list[list[int]]
    scores: list[FiniteFloat]
    inference_logprobs: list[list[FiniteFloat]] | None = None
    overrides: list[dict[str, Any] | None] | None = None

    @classmethod
    def of(cls, episodes: Sequence[Episode]) -> Self:
        """Scored episodes, of which each row holds the `chained` turns."""
        tokens, masks, logprobs = [], [], []
        for episode in episodes:
            turns = chained(episode)
            row = [*turns[-1].prompt, *turns[-1].tokens]
            mask, chances = [MASKED] * len(row), [MASKED_LOGPROB] * len(row)
            for turn in turns:
                span = slice(len(turn.prompt), len(turn.prompt) + len(turn.tokens))
                mask[span], chances[span] = turn.tokens, turn.logprobs or ()
            tokens.append(row)
            masks.append(mask)
            logprobs.append(chances)
        scores = [episode.reward for episode in episodes if episode.reward is not None]
        return cls(tokens=tokens, masks=masks, scores=scores, inference_logprobs=logprobs)


def chained(episode: Episode) -> list[Turn]:
    """The turns that fit one token row: the last, and those that are a prefix of it."""
    last = episode.turns[-1]
    row = last.prompt + last.tokens
    return [t for t in episode.turns if row[: len(t.prompt + t.tokens)] == t.prompt + t.tokens]


def read_group(record: Mapping[str, Any], vocabulary: int, max_length: int) -> list[Episode]:
    """An episode for each row, with a turn for each stretch of trained tokens.

    Raises:
        DataError: The group is unusable. The server checks no lengths.
    """
    try:
        group = ScoredGroup.model_validate(record)
    except ValidationError as error:
        raise first_fault(error) from None
    for name in ("masks", "scores", "inference_logprobs", "overrides"):
        rows = getattr(group, name)
        if (rows or name in ("masks", "scores")) and len(rows) != len(group.tokens):
            raise DataError(f"has {len(rows)} rows, and tokens {len(group.tokens)}", field=name)
    return [_episode(group, row, vocabulary, max_length) for row in range(len(group.tokens))]


def _episode(group: ScoredGroup, row: int, vocabulary: int, max_length: int) -> Episode:
    tokens = tuple(group.tokens[row])
    logprobs = group.inference_logprobs[row] if group.inference_logprobs else None
    if len(tokens) > max_length:
        raise DataError(f"is longer than --max-length, {max_length}", field=f"tokens.{row}")
    if max(tokens, default=0) >= vocabulary:
        problem = f"has an id that the model lacks, {max(tokens)}. Is the tokenizer the model's?"
        raise DataError(problem, field=f"tokens.{row}")
    for name, values in (("masks", group.masks[row]), ("inference_logprobs", logprobs)):
        if values is not None and len(values) != len(tokens):
            problem = f"has {len(values)} values for {len(tokens)} tokens"
            raise DataError(problem, field=f"{name}.{row}")

    turns, trained = [], _trained(tokens, group.masks[row], f"masks.{row}")
    for is_trained, stretch in groupby(range(len(tokens)), trained.__getitem__):
        if is_trained:
            places = list(stretch)
            span = slice(places[0], places[-1] + 1)
            sampled = tuple(logprobs[span]) if logprobs else None
            if sampled and max(sampled) > 1e-3:
                problem = "is positive on a trained token, so it is shifted or a placeholder"
                raise DataError(problem, field=f"inference_logprobs.{row}")
            turns.append(Turn(tokens[: span.start], tokens[span], sampled))
    unscored = group.overrides and (group.overrides[row] or {}).get("set_advantage_to_zero")
    return Episode(tuple(turns), (), Outcome(None if unscored else group.scores[row]))


def _trained(tokens: Tokens, mask: Sequence[int], field: str) -> list[bool]:
    """Older environments mark trained tokens with 1 and others with 0."""
    if set(mask) <= {0, 1}:
        trained = [value == 1 for value in mask]
    elif all(value in (MASKED, token) for value, token in zip(mask, tokens, strict=True)):
        trained = [value != MASKED for value in mask]
    else:
        raise DataError(f"must hold {MASKED} or the token of the same place", field=field)
    if not any(trained) or trained[0]:
        raise DataError("must mark a prompt, and then some tokens to train", field=field)
    return trained


def _refuse(value: object) -> None:
    if value is not False and value not in (None, []):
        raise ValueError("is not supported")


_Unmet = Annotated[None, BeforeValidator(_refuse)]


class _Prompt(BaseModel):
    prompt_token_ids: Annotated[tuple[TokenId, ...], Field(min_length=1)]


class Asked(BaseModel):
    """What every route of the trainer's sampler reads. A field of type ``_Unmet`` is refused."""

    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    max_tokens: Annotated[int, Field(ge=1)] | None = Field(
        None, validation_alias=AliasChoices("max_tokens", "max_completion_tokens")
    )
    temperature: Annotated[FiniteFloat, Field(ge=0)] | None = None
    stop: _Stop | Annotated[tuple[_Stop, ...], Field(max_length=16)] | None = None
    stop_token_ids: tuple[TokenId, ...] | None = None
    seed: int | None = None
    stream: _Unmet = None
    prompt_logprobs: _Unmet = None


class Generate(Asked):
    """The body of ``POST /generate``."""

    prompt: _Prompt


class Complete(Asked):
    """The body of ``POST /v1/completions``."""

    model: str = ""
    prompt: (
        Annotated[str, Field(min_length=1)] | Annotated[tuple[TokenId, ...], Field(min_length=1)]
    )
    logprobs: _Unmet = None
    echo: _Unmet = None


class ChatComplete(Asked):
    """The body of ``POST /v1/chat/completions``."""

    model: str = ""
    messages: list[Any]
    logprobs: _Unmet = None
    tools: _Unmet = None
    response_format: _Unmet = None


class Generated(BaseModel):
    """The reply of ``/generate``: for each choice and position, ``{token id: logprob}``."""

    logprobs: Annotated[list[list[_Place]], Field(min_length=1)]
    finish_reasons: list[Any]

    @classmethod
    def of(cls, completions: Sequence[Completion]) -> Self:
        return cls(
            logprobs=[
                [[{token: logprob}] for token, logprob in zip(c.tokens, c.logprobs, strict=True)]
                for c in completions
            ],
            finish_reasons=["length" if c.cut_off else "stop" for c in completions],
        )

    @property
    def first(self) -> tuple[list[int], list[float]]:
        """The first choice's tokens, and their log-probabilities."""
        drawn = [next(iter(place[0].items())) for place in self.logprobs[0]]
        return [token for token, _ in drawn], [logprob for _, logprob in drawn]


class Info(BaseModel):
    """What the trainer registered. Both are -1 before one has."""

    batch_size: int
    max_token_len: int


class Status(BaseModel):
    current_step: int
    queue_size: int
    """The groups that wait for the trainer."""


class Registration(BaseModel):
    status: str
    env_id: int | None = None
    """``None`` until a trainer has asked for its first batch."""
    num_steps: int = -1

    @property
    def last_step(self) -> int | None:
        return self.num_steps if 0 <= self.num_steps < ENDLESS else None


class _Batch(BaseModel):
    batch: list[dict[str, Any]] | None
    message: str | None = None


class AtroposApi:
    """The queue between environments and a trainer. It keeps nothing over a restart."""

    def __init__(self, url: str, timeout: float) -> None:
        self.server = JsonServer(
            "The Atropos API", url.rstrip("/"), "ATROPOS_API_KEY", timeout, MAX_BATCH_BYTES
        )

    async def info(self) -> Info:
        return await self.server.ask(Info, "/info")

    async def status(self) -> Status:
        return await self.server.ask(Status, "/status")

    async def register(self, name: str, rows: int, max_length: int) -> None:
        """Announce a trainer that will take any number of batches, each of so many rows."""
        body = {
            "wandb_group": name,
            "wandb_project": "ratoon",
            "batch_size": rows,
            "max_token_len": max_length,
            "checkpoint_dir": "",
            "save_checkpoint_interval": -1,
            "starting_step": 0,
            "num_steps": ENDLESS,
        }
        await self.server.tell("/register", body)
        if (info := await self.info()) != Info(batch_size=rows, max_token_len=max_length):
            raise self.server.error(
                f"keeps an earlier trainer's batches of {info.batch_size} rows and "
                f"{info.max_token_len} tokens. Restart it"
            )

    async def batch(self) -> list[dict[str, Any]]:
        """The newest batch's groups, or none if no batch is full yet."""
        answer = await self.server.ask(_Batch, "/batch")
        if answer.message:
            raise self.server.error("has restarted, and forgotten this trainer")
        return answer.batch or []

    async def register_env(self, name: str, group_size: int, max_length: int) -> Registration:
        """Ask to join as an environment."""
        body = {
            "desired_name": name,
            "group_size": group_size,
            "max_token_length": max_length,
            "weight": 1.0,
        }
        return await self.server.ask(Registration, "/register-env", body)

    async def deliver(self, env_id: int, group: BaseModel) -> None:
        await self.server.tell("/scored_data", group.model_dump() | {"env_id": env_id})

    async def leave(self, env_id: int) -> None:
        await self.server.tell("/disconnect-env", {"env_id": env_id})
