from openai.types.chat import ChatCompletion, ChatCompletionChunk

from ratoon.core.episodes import ToolCall
from ratoon.core.task import Reply
from ratoon.formats import chat_completions as wire
from ratoon.formats.chat_requests import read_request, wire_messages

CHOICES = [
    wire.Choice.of(Reply("Let me see.", (ToolCall("f", {"x": "é"}), ToolCall("g", {})))),
    wire.Choice.of(Reply("And so", cut_off=True, reasoning="Hm.")),
]


def test_choices_are_read_back_from_a_completion_or_its_chunks_which_fit_openais_types():
    head, used = wire.heading("m"), wire.usage(1, 2)
    whole = wire.completion(head, CHOICES, used)
    chunks = [chunk for at, c in enumerate(CHOICES) for chunk in wire.last_chunks(head, at, c)]
    chunks.append(wire.usage_chunk(head, used))
    assert wire.read_choices([ChatCompletion.model_validate(whole).model_dump()]) == CHOICES
    typed = [ChatCompletionChunk.model_validate(chunk).model_dump() for chunk in chunks]
    assert wire.read_choices(typed) == CHOICES


def test_messages_survive_the_way_to_a_template_and_back():
    result = {"role": "tool", "content": "1", "tool_call_id": CHOICES[0].tool_calls[0]["id"]}
    messages = [{"role": "user", "content": "Hi"}, CHOICES[0].message, result]
    read = read_request({"messages": messages}).messages
    assert read[1]["tool_calls"][0]["function"]["arguments"] == {"x": "é"}
    assert wire_messages(read) == messages
