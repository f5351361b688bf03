"""Preference pairs: a prompt, a better answer and a worse one."""

from typing import Any

from ratoon.core.chats import Chat
from ratoon.core.errors import DataError
from ratoon.formats.chat_records import to_chat_row
from ratoon.formats.messages import to_messages
from ratoon.formats.rows import PreferenceRow, Record

_SIDES = ("chosen", "rejected")


def to_preference_row(record: Record) -> PreferenceRow:
    """Convert a record, or raise a ``DataError`` that names the field but not the origin."""
    chosen, rejected = (_chat(record, side) for side in _SIDES)
    if chosen.messages[:-1] != rejected.messages[:-1]:
        raise DataError("must differ from 'chosen' in its last turn only", field="rejected")
    if chosen.messages[-1] == rejected.messages[-1]:
        raise DataError("is the same as 'chosen'", field="rejected")
    *prompt, better = chosen.messages
    worse = rejected.messages[-1]
    return PreferenceRow(tuple(prompt), better, worse, chosen.tools, record.origin, record.fields)


def _chat(record: Record, side: str) -> Chat:
    """The prompt with one side's answer. A side may also be the whole conversation."""
    turns = to_messages(_turns(record.fields.get(side), side), side)
    if turns[-1]["role"] != "assistant":
        raise DataError("must end with an assistant turn", field=side)
    fields = {name: record.fields[name] for name in ("system", "tools") if name in record.fields}
    if turns[0]["role"] != "assistant":
        return to_chat_row(Record(fields | {"messages": turns}, record.origin)).chat
    prompt = record.fields.get("prompt") or record.fields.get("messages")
    if prompt is None:
        raise DataError("is missing", field="prompt")
    source = "prompt" if record.fields.get("prompt") else "messages"
    chat = to_chat_row(Record(fields | {source: prompt}, record.origin)).chat
    return Chat((*chat.messages, *turns), chat.tools)


def _turns(answer: Any, side: str) -> Any:
    if answer is None:
        raise DataError("is missing", field=side)
    if isinstance(answer, str):
        if not answer.strip():
            raise DataError("is empty", field=side)
        return [{"role": "assistant", "content": answer}]
    return [answer] if isinstance(answer, dict) else answer
