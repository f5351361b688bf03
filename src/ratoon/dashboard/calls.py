"""The pages on captured calls: the list, the queue, one call, and the routes that correct it."""

import asyncio
import json
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Annotated, Any, Literal, NamedTuple

from fastapi import Query, Request, Response
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, field_validator, model_validator

from ratoon.core.episodes import Message
from ratoon.core.errors import DataError
from ratoon.core.messages import split_reasoning
from ratoon.core.validation import validate
from ratoon.dashboard.pages import PAGE_SIZE, Page
from ratoon.formats.chat_requests import Json
from ratoon.formats.json_text import parse_json, to_json
from ratoon.store.call_index import DISPUTED
from ratoon.store.calls import CallFilter, Captured
from ratoon.store.corrections import Correction, Verdict, answer_of, chat_of, exported
from ratoon.store.history import Change, Model
from ratoon.store.records import GATE_SUFFIX, KIND_INFIX
from ratoon.store.store import Store
from ratoon.web.responses import error_response, json_response
from ratoon.web.server import read_json

_PREVIEW_CHARS = 160

Label = Annotated[str, Field(max_length=1000)]


class Search(BaseModel):
    """The list's form, as its address holds it. A field that is left empty asks for nothing."""

    model_config = ConfigDict(allow_inf_nan=False)

    words: Label = ""
    kind: Label | None = None
    version: Annotated[int, Field(ge=0, lt=2**31)] | None = None
    user: Label | None = None
    min_reward: float | None = None
    max_reward: float | None = None
    since: datetime | None = None
    until: datetime | None = None
    show: Literal["queue", "corrected", "unrewarded"] | None = None
    after: Label | None = None
    """The call that the list goes on from, or that was open before this one."""
    judged: Label | None = None
    """The call whose verdict led here from the queue."""

    @model_validator(mode="before")
    @classmethod
    def _without_blanks(cls, given: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in given.items() if value != ""}

    @field_validator("since", "until")
    @classmethod
    def _in_utc(cls, time: datetime | None) -> datetime | None:
        if time and not 1 < time.year < 9999:
            raise ValueError("the year is out of range")
        return time and time.replace(tzinfo=time.tzinfo or UTC).astimezone(UTC)

    @property
    def filter(self) -> CallFilter:
        return CallFilter(
            **self.model_dump(exclude={"show", "after", "judged", "id"}),
            is_rewarded=False if self.show == "unrewarded" else None,
            is_corrected={"queue": False, "corrected": True}.get(self.show or ""),
            by_doubt=self.show == "queue",
        )

    @property
    def query(self) -> dict[str, Any]:
        """What a link carries to keep the search, and what the form's fields show."""
        kept = (name for name in Search.model_fields if name not in ("after", "judged"))
        given = {name: getattr(self, name) for name in kept}
        return {
            name: value.replace(tzinfo=None).isoformat() if isinstance(value, datetime) else value
            for name, value in given.items()
            if value not in (None, "")
        }


class Opened(Search):
    """A call, and the search that it was found by."""

    id: Label


class _Undoing(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    call: Label


class _Correcting(_Undoing):
    verdict: Verdict
    answer: str = ""
    tool_calls: str = ""
    """JSON, as it was typed."""
    test: bool = False


class _ToolCall(BaseModel):
    model_config = ConfigDict(extra="forbid")

    name: str
    arguments: Json = {}


_UNDOING, _CORRECTING = TypeAdapter(_Undoing), TypeAdapter(_Correcting)
_TOOL_CALLS = TypeAdapter(list[_ToolCall])


@dataclass(frozen=True)
class Shown:
    """A call as the pages show it."""

    call: Captured
    correction: Correction | None

    @property
    def is_disputed(self) -> bool:
        return self.call.doubt == DISPUTED

    @property
    def other_model(self) -> str | None:
        """The model that answered, unless it is one of the registry's."""
        call, model = self.call, self.call.logged.get("model")
        if call.version or (model == call.name and not call.name.endswith(GATE_SUFFIX)):
            return None
        return model or "an unnamed model"

    @property
    def answered_by(self) -> str:
        return self.call.kind if self.call.note.get("is_local") else self.call.name

    @property
    def answer(self) -> Message:
        """With its reasoning apart, whether that was logged beside the text or in it."""
        said = answer_of(self.call)
        thought, text = split_reasoning(said["content"])
        return said | {"content": text, "reasoning": self.call.logged.get("reasoning") or thought}

    @property
    def previews(self) -> tuple[str, str]:
        """The end of the prompt, which is where prompts differ, and the start of the answer."""
        *prompt, said = chat_of(self.call, self.answer).messages
        asked = " ".join(prompt[-1]["content"][-5 * _PREVIEW_CHARS :].split()) if prompt else ""
        return "…" * (len(asked) > _PREVIEW_CHARS) + asked[-_PREVIEW_CHARS:], _preview(said)

    @property
    def right_preview(self) -> str:
        """The start of the answer that was written for it, if one was."""
        one = self.correction
        return _preview(one.answer) if one and one.verdict == "corrected" else ""

    @property
    def draft(self) -> tuple[str, str]:
        """The text and the tool calls that the form for the right answer begins with."""
        is_written = self.correction and self.correction.verdict == "corrected"
        said = self.correction.answer if self.correction and is_written else self.answer
        used = [call["function"] for call in said.get("tool_calls", ())]
        return said["content"], json.dumps(used, ensure_ascii=False, indent=2) if used else ""


def _preview(said: Message) -> str:
    used = (to_json(call["function"]) for call in said.get("tool_calls", ()))
    answer = " ".join(" ".join([said["content"], *used])[: 5 * _PREVIEW_CHARS].split())
    return answer[:_PREVIEW_CHARS] + "…" * (len(answer) > _PREVIEW_CHARS)


class Fate(NamedTuple):
    """What the latest round that used a correction made of it."""

    change: Change
    follows: bool
    status: str
    """That of the round's version, now."""


@dataclass(frozen=True)
class CallPages:
    store: Store

    def routes(self) -> dict[str, Callable[..., Page]]:
        return {"/calls": self.calls, "/call": self.call}

    def calls(self, search: Annotated[Search, Query()]) -> Page:
        calls = self.store.calls
        after = calls.get(search.after) if search.after else None
        ids = calls.find(search.filter, PAGE_SIZE + 1, after)
        corrections = self.store.corrections.of_calls(ids)
        rows = [Shown(call, corrections.get(call.id)) for call in calls.read(ids[:PAGE_SIZE])]
        has_more = bool(rows) and len(ids) > PAGE_SIZE
        return Page(
            "calls",
            search=search,
            rows=rows,
            has_more=has_more,
            kinds=calls.kinds(),
            judged=self._judged(search),
        )

    def call(self, search: Annotated[Opened, Query()]) -> Page:
        calls = self.store.calls
        call = calls.get(search.id)
        episode = calls.of_trajectory(call.trajectory_id)
        correction = self.store.corrections.of_calls([call.id]).get(call.id)
        return Page(
            "call",
            search=search,
            shown=Shown(call, correction),
            fate=correction and self._fate(correction),
            judged=None if correction else self._judged(search),
            following=next(iter(calls.find(search.filter, 1, call)), None),
            episode=episode,
        )

    async def correct(self, request: Request) -> Response:
        return await _write(request, self._correct)

    async def undo(self, request: Request) -> Response:
        undo = self.store.corrections.undo
        return await _write(request, lambda body: undo(validate(_UNDOING, body).call))

    def export(self, tests: bool = False) -> Response:
        rows = exported(self.store.corrections.current(), tests=tests)
        given = ({name: value for name, value in row.items() if value is not None} for row in rows)
        name = "test-corrections" if tests else "corrections"
        return Response(
            "".join(f"{to_json(row)}\n" for row in given),
            headers={"Content-Disposition": f'attachment; filename="{name}.jsonl"'},
            media_type="application/jsonl",
        )

    def _judged(self, search: Search) -> Correction | None:
        key = search.judged
        return self.store.corrections.of_calls([key]).get(key) if key else None

    def _fate(self, correction: Correction) -> Fate | None:
        """With ``--served-by``, any model may learn it, but no kind besides the call's own."""
        registry, key = self.store.registry, correction.key
        names = (n for n in registry.names() if KIND_INFIX not in n or n == correction.call.kind)
        fates = [
            Fate(change, change.details["follows"][key], model.status(change.version))
            for model in (Model(name, (), tuple(registry.history(name))) for name in names)
            for change in model.history
            if key in change.details.get("follows", ())
        ]
        return max(fates, key=lambda fate: fate.change.time, default=None)

    def _correct(self, body: Json) -> None:
        said = validate(_CORRECTING, body)
        try:
            typed = parse_json(said.tool_calls.strip() or "[]", mend=True)
        except DataError as error:
            raise DataError(error.problem, field="tool_calls") from None
        used = [call.model_dump() for call in validate(_TOOL_CALLS, typed, "tool_calls")]
        self.store.corrections.add(said.call, said.verdict, said.answer, used, is_test=said.test)


async def _write(request: Request, write: Callable[[Json], None]) -> Response:
    """A script reads the answer, so a failure is JSON as in the API, and not a page."""
    try:
        await asyncio.to_thread(write, await read_json(request))
    except Exception as error:
        return error_response(error)
    return json_response({})
