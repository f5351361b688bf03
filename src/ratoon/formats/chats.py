"""Recognising the shape of a record, and turning it into a chat or a preference pair."""

import json
import re
import reprlib
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, Field, TypeAdapter

from ratoon.core.episodes import Chat, Message, Tool, unmarked
from ratoon.core.errors import DataError
from ratoon.core.validation import validate
from ratoon.formats.csv_files import column_name
from ratoon.formats.json_text import parse_json
from ratoon.formats.messages import Content, are_messages, to_messages, to_tools, to_turns, unpadded
from ratoon.formats.rows import ChatRow, Parts, PreferenceRow, Record, is_blank, plain
from ratoon.formats.scores import find_score, to_score

PROMPT_ROLES = ("prompt", "messages", "instruction", "question", "input")
"""The column roles that can supply a prompt."""

_USER_TURN_PARTS = ("instruction", "context", "question", "input", "choices")
_MIN_DISTINCTIVE_CHARS = 20
_NAME_KEY = re.compile(r'"name"\s*:')
_PROMPT_KEYS = ("messages", "prompt")
_RESPONSE_KEYS = ("response", "completion")

_CHAT_ONLY_KEYS = {*_PROMPT_KEYS, *_RESPONSE_KEYS, "conversations", "system", "tools"}
"""Dropped from a row's ``fields`` once in its chat. Other columns stay, for reward functions."""

_SIDES = ("chosen", "rejected")
_WORD = re.compile(r"(?<!\s)\s*\S+")
_SPEAKER = re.compile(r"(?:^\s*|\n\n)(Human|Assistant): ?")


def unwrapped(record: Record) -> Record:
    """Take the conversation out of ``input``, where OpenAI's formats put it."""
    if record.fields.keys().isdisjoint(("messages", "prompt")):
        match record.fields:
            case {"input": {"messages": _} as request, **rest}:
                return replace(record, fields=rest | request)
            case {"input": messages, **rest} if are_messages(messages):
                return replace(record, fields=rest | {"messages": messages})
    return record


def prompt_key(parts: Parts) -> str | None:
    """The field that holds the conversation or the prompt, or else one that is there but empty."""
    named = [role for role in PROMPT_ROLES if parts.named.get(role) and role != "input"]
    keys = [key for role in named or PROMPT_ROLES for key in parts.keys(role)]
    keys.sort(key=lambda key: (is_blank(parts.fields[key]), plain(key) != "messages"))
    return next(iter(keys), None)


def to_prompt(parts: Parts, source: str) -> list[Message]:
    """The messages that the field ``source`` and the columns beside it make up."""
    value = parts.fields[source]
    if source in parts.keys("messages"):
        messages = to_messages(value, source)
    elif is_blank(value):
        raise DataError("is empty", field=source)
    elif plain(source) != "prompt":
        asked = [
            as_prose(piece) for piece in map(parts.value, _USER_TURN_PARTS) if piece is not None
        ]
        messages = _history(parts) + to_turns("\n\n".join(asked), source, "user")
    elif isinstance(value, str):
        before = [
            *_missing_from(value, parts, "instruction"),
            *_missing_from(value, parts, "context"),
        ]
        asked = [*before, value, *_missing_from(value, parts, "input")]
        messages = _history(parts) + to_turns("\n\n".join(asked), source, "user")
    else:
        messages = to_turns(value, source, "user")
    if not messages:
        raise DataError("is empty", field=source)
    return with_system(messages, parts, source)


def with_system(messages: list[Message], parts: Parts, source: str) -> list[Message]:
    """Prepend the system prompt's column, if any, to the messages of the field ``source``."""
    for key in parts.filled("system"):
        if messages[0]["role"] != "system":
            if key == "system" or isinstance(parts.fields[key], str):
                messages = to_turns(parts.fields[key], key, "system") + messages
        elif key == "system" and parts.fields[key] != messages[0]["content"]:
            raise DataError(f"is given twice, here and in '{source}'", field=key)
    if messages[0]["role"] == "assistant":
        raise DataError("no message comes before the first assistant turn", field=f"{source}[0]")
    return messages


def offered_tools(parts: Parts) -> tuple[Tool, ...]:
    """The row's tools. A ``functions`` column counts only if it has OpenAI's ``name`` keys."""
    for key in parts.filled("tools"):
        if key == "tools" or _NAME_KEY.search(as_prose(parts.fields[key])):
            return to_tools(parts.fields[key])
    return ()


def as_prose(value: Any) -> str:
    """Text as it is, and any other value as JSON."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _missing_from(prompt: str, parts: Parts, role: str) -> list[str]:
    """The texts of the column for ``role`` that the prompt does not already contain."""
    value = parts.value(role)
    texts = value if isinstance(value, list) else [value]
    texts = [as_prose(text) for text in texts if isinstance(text, str | int | float)]
    return [text for text in texts if not _contains(prompt, text.strip())]


def _contains(prompt: str, text: str) -> bool:
    """Whether a prompt includes a text. A short one could match by chance, so must end a line."""
    if text not in prompt:
        return False
    if not text or len(text) >= _MIN_DISTINCTIVE_CHARS:
        return True
    return bool(re.search(rf"(?<!\w){re.escape(text)}$", prompt, re.MULTILINE))


def _history(parts: Parts) -> list[Message]:
    """Earlier turns: messages, or LLaMA-Factory's pairs of a question and its answer."""
    history = parts.value("history")
    if isinstance(history, str):
        with suppress(DataError):
            history = parse_json(history)
    if are_messages(history):
        return to_messages(history, "history")
    turns = []
    for pair in history if isinstance(history, list) else ():
        match pair:
            case [str(asked), str(said)]:
                turns += to_turns(asked, "history", "user") + to_turns(said, "history", "assistant")
    return turns


def _not_blank(text: str) -> str:
    if not text.strip():
        raise ValueError("is empty")
    return text


_Text = Annotated[Content, AfterValidator(_not_blank)]


class _Parameters(BaseModel):
    text: _Text


class _Action(BaseModel):
    parameters: _Parameters


class _LastStep(BaseModel):
    action: _Action


class _Metadata(BaseModel):
    task: _Text


class _Trajectory(BaseModel):
    metadata: _Metadata
    steps: list[Any] = Field(min_length=1)
    is_scored: bool | None = Field(default=None, alias="isScored")


_TRAJECTORY = TypeAdapter(_Trajectory)
_LAST_STEP = TypeAdapter(_LastStep)


def split_scored_steps(fields: dict[str, Any]) -> tuple[Chat, dict[str, Any]]:
    """Split a scored task into its chat and other fields, with ``score`` only if ``isScored``."""
    trajectory = validate(_TRAJECTORY, fields)
    last = validate(_LAST_STEP, trajectory.steps[-1], f"steps[{len(trajectory.steps) - 1}]")
    question = {"role": "user", "content": trajectory.metadata.task}
    answer = {"role": "assistant", "content": last.action.parameters.text}
    dropped = {"steps"} if trajectory.is_scored else {"steps", "score"}
    return Chat((question, answer)), {key: fields[key] for key in fields if key not in dropped}


def to_chat_row(record: Record) -> ChatRow:
    """Convert a record, or raise a ``DataError`` that names the field but not the origin."""
    parts = Parts(unwrapped(record))
    source = prompt_key(parts)
    has_steps = "steps" in record.fields and (source is None or "metadata" in record.fields)
    if has_steps and source not in _PROMPT_KEYS:
        chat, fields = split_scored_steps(record.fields)
        score = to_score(fields.get("score"))
        return ChatRow(chat, score, _with_score(fields, score), record.origin)
    if source is None:
        raise DataError(
            "needs 'messages', 'prompt', 'instruction', 'question' or 'steps', but its fields are "
            f"{reprlib.repr(list(record.fields))}; name one with --columns prompt=NAME"
        )

    messages, answer = to_prompt(parts, source), []
    used = [source, *parts.keys("system"), *parts.keys("tools")]
    if plain(source) == "prompt" or messages[-1]["role"] != "assistant":
        used += parts.keys("response")
        response, answer = _response(parts), _answer(parts)
        messages += response if plain(source) in _PROMPT_KEYS else response or answer
    chat = unpadded(Chat(tuple(messages), offered_tools(parts)))

    # If the keys look like spreadsheet headers ("User Prompt"), normalise them as for CSV.
    spell = str if source == column_name(source) else column_name
    fields = {
        spell(key): value
        for key, value in parts.fields.items()
        if key not in used or spell(key) not in _CHAT_ONLY_KEYS
    }
    scored_by, score = find_score(parts, messages)
    if scored_by == "score" or is_blank(fields.get("score")):
        fields = _with_score(fields, score if scored_by == "score" else None)
    is_text = source not in parts.keys("messages") and not are_messages(parts.fields[source])
    return ChatRow(chat, score, fields, record.origin, scored_by, next(iter(answer), None), is_text)


def _with_score(fields: dict[str, Any], score: float | None) -> dict[str, Any]:
    return fields | {"score": score} if "score" in fields else fields


def _response(parts: Parts) -> list[Message]:
    keys = parts.filled("response")
    if {plain(key) for key in keys} >= set(_RESPONSE_KEYS):
        raise DataError("is given as well as 'response'; keep one", field="completion")
    if not keys:
        return []
    value = parts.fields[keys[0]]
    if plain(keys[0]) not in _RESPONSE_KEYS and not are_messages(value):
        value = as_prose(value)
    return _with_reasoning(to_turns(value, keys[0], "assistant"), parts)


def _answer(parts: Parts) -> list[Message]:
    """The reference answer as a turn, or none if the row lists several acceptable answers."""
    match parts.value("answer"):
        case (str() | int() | float()) as value:
            text = as_prose(value)
        case [str(text)] | {"text": [str(text), *_]}:  # SQuAD's further spans are equivalent
            pass
        case _:
            return []
    return _with_reasoning(to_turns(text, "answer", "assistant"), parts)


def _with_reasoning(turns: list[Message], parts: Parts) -> list[Message]:
    """Give a reply the reasoning from a column of its own, unless it holds some already."""
    reasoning = parts.value("reasoning")
    match turns:
        case [reply] if isinstance(reasoning, str) and "</think>" not in reply["content"]:
            return to_turns([{"reasoning_content": reasoning} | reply], "reasoning", "assistant")
    return turns


def to_preference_row(record: Record) -> PreferenceRow:
    """Convert a record, or raise a ``DataError`` that names the field but not the origin."""
    parts = Parts(unwrapped(record))
    sides = [_side(parts, side) for side in _SIDES]
    source = next(iter(parts.filled("prompt")), None) or prompt_key(parts)
    if source is None and all(isinstance(side, str) for side in sides):
        sides = _with_implicit_prompt(sides, parts)
    chosen, rejected = (
        _messages(value, side, parts, source) for value, side in zip(sides, _SIDES, strict=True)
    )
    if chosen[:-1] != rejected[:-1]:
        raise DataError("must differ from 'chosen' in its last turn only", field="rejected")
    if chosen[-1] == rejected[-1]:
        raise DataError("is the same as 'chosen'", field="rejected")
    both = unpadded(Chat((*chosen, rejected[-1]), offered_tools(parts)))
    *prompt, better, worse = both.messages
    return PreferenceRow(tuple(prompt), better, worse, both.tools, record.origin, record.fields)


def _side(parts: Parts, side: str) -> Any:
    if (value := parts.value(side)) is None:
        raise DataError("is empty" if parts.keys(side) else "is missing", field=side)
    return [value] if isinstance(value, dict) else value


def _messages(value: Any, side: str, parts: Parts, source: str | None) -> tuple[Message, ...]:
    """The prompt with one side's answer. A side may also be the whole conversation."""
    listed = [{"role": "assistant", "content": value}] if isinstance(value, str) else value
    turns = to_messages(listed, side)
    if turns[-1]["role"] != "assistant":
        raise DataError("must end with an assistant turn", field=side)
    if turns[0]["role"] != "assistant":
        return unmarked(with_system(turns, parts, side))
    if source is None:
        raise DataError("is missing; name its column with --columns prompt=NAME", field="prompt")
    return unmarked(to_prompt(parts, source) + turns)


def _with_implicit_prompt(texts: list[str], parts: Parts) -> list[Any]:
    """Turn two texts that begin with the same prompt into conversations. Leave others unchanged."""
    if all(_SPEAKER.match(text) for text in texts):
        return [_transcript(text) for text in texts]
    own = {key for role in (*_SIDES, "system", "tools") for key in parts.keys(role)}
    others = [value for key, value in parts.fields.items() if key not in own]
    # If another column could be the prompt, the common prefix may just be part of both answers.
    if any(isinstance(value, str) and " " in value.strip() for value in others):
        return texts
    words = zip(*(_WORD.findall(text) for text in texts), strict=False)
    prompt = "".join(word for word, _ in takewhile(lambda pair: pair[0] == pair[1], words))
    if not prompt:
        return texts
    asked = {"role": "user", "content": prompt}
    return [[asked, {"role": "assistant", "content": t[len(prompt) :].lstrip()}] for t in texts]


def _transcript(text: str) -> list[Message]:
    pieces = _SPEAKER.split(text)[1:]
    turns = zip(pieces[::2], pieces[1::2], strict=True)
    return [{"role": speaker, "content": said} for speaker, said in turns]
