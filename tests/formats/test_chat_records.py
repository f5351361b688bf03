import pytest

from ratoon.core.chats import Chat
from ratoon.formats import ChatRow, read_chats

SYSTEM = {"role": "system", "content": "Be brief."}
USER = {"role": "user", "content": "2+2?"}
ASSISTANT = {"role": "assistant", "content": "4"}
STEPS = {"metadata": {"task": "2+2?"}, "steps": [{}, {"action": {"parameters": {"text": "4"}}}]}


def calling(arguments):
    call = {"id": "c1", "function": {"name": "add", "arguments": arguments}}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


@pytest.mark.parametrize(
    ("record", "messages"),
    [
        ({"messages": [USER, ASSISTANT]}, (USER, ASSISTANT)),
        ({"messages": [USER]}, (USER,)),
        ({"messages": [USER], "system": "Be brief.", "response": "4"}, (SYSTEM, USER, ASSISTANT)),
        ({"prompt": "2+2?", "messages": None, "response": ""}, (USER,)),
        ({"prompt": "2+2?", "system": "Be brief.", "completion": "4"}, (SYSTEM, USER, ASSISTANT)),
        ({"prompt": [SYSTEM, USER], "completion": [ASSISTANT]}, (SYSTEM, USER, ASSISTANT)),
        (STEPS, (USER, ASSISTANT)),
    ],
)
def test_shapes(write, record, messages):
    assert read_chats(write(record)).rows[0].chat == Chat(messages)


def test_other_fields_are_kept(write):
    path = write("", {"prompt": "2+2?", "answer": 4, "score": "0,5"})
    row = ChatRow(Chat((USER,)), 0.5, {"answer": 4, "score": 0.5}, f"{path}:2")
    assert read_chats(path).rows == [row]


def test_messages_and_tools_are_normalised(write):
    parts = [{"type": "text", "text": "2+"}, {"type": "text", "text": "2?"}]
    result = {"role": "tool", "content": "4", "name": "add", "tool_call_id": "c1"}
    messages = [
        {"role": "Developer", "content": "Be brief."},
        {"role": "USER", "content": parts, "name": None},
        calling('{"a": 2, "b": null}') | {"reasoning_content": "Add."},
        result,
        ASSISTANT | {"tool_calls": [], "refusal": None},
    ]
    signature = {"name": "add", "parameters": {"type": "object"}}
    chat = read_chats(write({"messages": messages, "tools": [signature]})).rows[0].chat
    function = {"name": "add", "arguments": {"a": 2, "b": None}}
    call = {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"type": "function", "id": "c1", "function": function}],
        "reasoning_content": "Add.",
    }
    assert chat.messages == (SYSTEM, USER, call, result, ASSISTANT)
    assert chat.tools == ({"type": "function", "function": signature},)


def test_one_score_rule_for_all_shapes(write):
    path = write(
        {"messages": [USER], "score": 0.7},
        {"messages": [USER], "score": 0.69},
        {"prompt": "2+2?", "score": 0},
        {"prompt": "2+2?"},
        STEPS | {"score": 0.1, "isScored": True},
        STEPS | {"score": 0.9, "isScored": True},
        STEPS | {"score": 0.1},
    )
    reading = read_chats(path, min_score=0.7)
    assert [row.score for row in reading.rows] == [0.7, None, 0.9, None]
    assert (reading.below_min_score, reading.refused) == (3, [])


ARGUMENTS = "messages[1].tool_calls[0].function.arguments"


@pytest.mark.parametrize(
    ("record", "field", "problem"),
    [
        ({"question": "?"}, "", "['question']"),
        ({"messages": []}, "messages", "is empty"),
        ({"messages": ["Hi"]}, "messages[0]", "must be an object"),
        ({"messages": [ASSISTANT]}, "messages[0]", "no message comes before"),
        ({"messages": [{"role": "system", "text": "Hi"}]}, "messages[0]", "no content"),
        ({"messages": [USER | {"content": None}]}, "messages[0]", "no content"),
        ({"messages": [USER | {"role": "robot"}]}, "messages[0].role", "'assistant'"),
        ({"messages": [USER, ASSISTANT | {"content": " "}]}, "messages[1]", "neither text"),
        ({"prompt": [USER | {"content": [{"type": "image"}]}]}, "prompt[0].content", "'image'"),
        ({"messages": [USER, calling("{")]}, ARGUMENTS, "not valid JSON"),
        ({"messages": [USER, calling("[1]")]}, ARGUMENTS, "must be an object"),
        ({"messages": [USER, calling("[" * 5000)]}, ARGUMENTS, "nested"),
        ({"messages": [USER, calling({"a": ["\ud83d"]})]}, ARGUMENTS, "surrogate"),
        ({"prompt": "\ud83d"}, "prompt", "surrogate"),
        ({"prompt": "?", "tools": [{"name": "\ud83d"}]}, "tools[0].function", "surrogate"),
        ({"prompt": " "}, "prompt", "is empty"),
        ({"prompt": 4}, "prompt", "must be text"),
        ({"prompt": [SYSTEM, USER], "system": "Again."}, "system", "twice"),
        ({"prompt": "?", "response": "a", "completion": "b"}, "completion", "keep one"),
        ({"prompt": "?", "score": True}, "score", "finite number"),
        ({"prompt": "?", "score": float("nan")}, "score", "finite number"),
        ({"prompt": "?", "score": 10**400}, "score", "finite number"),
        ({"prompt": "?", "score": "1,250"}, "score", "1.250 or 1250"),
        (STEPS | {"metadata": {}}, "metadata.task", "is missing"),
        (STEPS | {"steps": [{"action": {}}]}, "steps[0].action.parameters", "is missing"),
    ],
)
def test_a_broken_record_is_refused_and_the_next_is_read(write, record, field, problem):
    path = write(record, {"prompt": "2+2?"})
    reading = read_chats(path)
    [error] = reading.refused
    assert (error.origin, error.field) == (f"{path}:1", field)
    assert problem in error.problem
    assert [row.chat for row in reading.rows] == [Chat((USER,))]
