"""Recognise the shape of a record and turn it into a conversation."""

import reprlib
from typing import Any

from pydantic import TypeAdapter

from ratoon.core.chats import Chat, Message
from ratoon.core.errors import DataError
from ratoon.formats.messages import Content, to_messages, to_tools
from ratoon.formats.rows import ChatRow, Record
from ratoon.formats.scored_steps import split_scored_steps
from ratoon.formats.scores import to_score
from ratoon.formats.validation import validate

_CONTENT: TypeAdapter[str] = TypeAdapter(Content)


def to_chat_row(record: Record) -> ChatRow:
    """Convert a record, or raise a ``DataError`` that names the field but not the origin."""
    if "messages" in record.fields or "prompt" in record.fields:
        chat, fields = _split_chat(record.fields)
    elif "steps" in record.fields:
        chat, fields = split_scored_steps(record.fields)
    else:
        found = reprlib.repr(list(record.fields))
        raise DataError(f"needs 'messages', 'prompt' or 'steps', but its fields are {found}")
    score = to_score(fields.get("score"))
    if "score" in fields:
        fields["score"] = score
    return ChatRow(chat, score, fields, record.origin)


def _split_chat(fields: dict[str, Any]) -> tuple[Chat, dict[str, Any]]:
    """Give the chat and the fields that did not go into it."""
    rest = dict(fields)
    if rest.get("messages") or "prompt" not in rest:
        source, messages = "messages", to_messages(rest.pop("messages"), "messages")
    else:
        source, messages = "prompt", _pop_turns(rest, "prompt", "user")
    if not messages:
        raise DataError("is empty", field=source)

    system = _pop_text(rest, "system", "system")
    if system and messages[0]["role"] == "system":
        raise DataError(f"is given twice, here and in '{source}'", field="system")
    messages = system + messages
    if messages[0]["role"] == "assistant":
        raise DataError("no message comes before the first assistant turn", field=f"{source}[0]")

    if source == "prompt" or messages[-1]["role"] != "assistant":
        response = _pop_turns(rest, "response", "assistant")
        completion = _pop_turns(rest, "completion", "assistant")
        if response and completion:
            raise DataError("is given as well as 'response'; keep one", field="completion")
        messages += response + completion
    return Chat(tuple(messages), to_tools(rest.pop("tools", None))), rest


def _pop_turns(fields: dict[str, Any], key: str, role: str) -> list[Message]:
    """Take out a field that holds a list of messages, or the text of one from ``role``."""
    if isinstance(fields.get(key), list):
        return to_messages(fields.pop(key), key)
    return _pop_text(fields, key, role)


def _pop_text(fields: dict[str, Any], key: str, role: str) -> list[Message]:
    text = validate(_CONTENT, fields.pop(key, None), key)
    return [{"role": role, "content": text}] if text.strip() else []
