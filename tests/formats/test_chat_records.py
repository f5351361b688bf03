import json

import pytest

from ratoon.core.episodes import Chat
from ratoon.core.errors import DataError
from ratoon.formats import read_chats, read_preferences
from ratoon.formats.rows import ChatRow

SYSTEM = {"role": "system", "content": "Be brief."}
USER = {"role": "user", "content": "2+2?"}
ASSISTANT = {"role": "assistant", "content": "4"}
SHARED = [{"from": "human", "value": "2+2?"}, {"from": "gpt", "value": "4"}]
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
        ({"prompt": "2+2?", "functions": ["add"], "history": "none"}, (USER,)),
        ({"instruction": "2+2?", "input": "", "output": 4}, (USER, ASSISTANT)),
        ({"input": "2+2?", "output": "4", "systemPrompt": "Be brief."}, (SYSTEM, USER, ASSISTANT)),
        ({"input": [USER], "output": [ASSISTANT]}, (USER, ASSISTANT)),
        ({"INSTRUCTION": "2+2?", "RESPONSE": "4"}, (USER, ASSISTANT)),
        ({"question": "2+2?", "answers": {"text": ["4", "four"]}}, (USER, ASSISTANT)),
        ({"question": "2+2?", "answer": ["4", "four"]}, (USER,)),
        ({"instruction": "2+2?", "history": [["2+2?", "4"]]}, (USER, ASSISTANT, USER)),
        ({"prompt": "2+2?", "history": '[["2+2?", "4"]]'}, (USER, ASSISTANT, USER)),
        ({"conversations": SHARED, "system": "Be brief."}, (SYSTEM, USER, ASSISTANT)),
        ({"Messages": [{"Role": "user", "Content": "2+2?"}]}, (USER,)),
    ],
)
def test_shapes(write, record, messages):
    assert read_chats(write(record)).rows[0].chat == Chat(messages)


def test_other_fields_are_kept(write):
    path = write("", {"prompt": "2+2?", "answer": 4, "score": "0,5"})
    row = ChatRow(Chat((USER,)), 0.5, {"answer": 4, "score": 0.5}, f"{path}:2")
    assert read_chats(path).rows == [row]


@pytest.mark.parametrize(
    ("record", "asked"),
    [
        ({"instruction": "Spell a word.", "input": "a"}, "Spell a word.\n\na"),
        ({"prompt": "Shorten.", "input": "A cat sat."}, "Shorten.\n\nA cat sat."),
        ({"prompt": "Shorten: A cat sat.", "input": "A cat sat."}, "Shorten: A cat sat."),
        ({"prompt": "Who?", "context": {"session": 3}}, "Who?"),
        ({"question": "Who?", "context": "A cat sat."}, "A cat sat.\n\nWho?"),
        ({"question": "Who?", "choices": ["cat", "dog"]}, 'Who?\n\n["cat", "dog"]'),
    ],
)
def test_the_users_turn_holds_every_part_of_the_prompt(write, record, asked):
    assert read_chats(write(record)).rows[0].chat.messages == (USER | {"content": asked},)


def test_the_columns_of_other_shapes_stay_fields_for_reward_functions(write):
    first, second = read_chats(
        write({"Question": "2+2?", "Answer": 4}, {"prompt": "2+", "input": "2?", "testCases": 3})
    ).rows
    assert first.chat.messages == (USER, ASSISTANT)
    assert first.fields == {"question": "2+2?", "answer": 4}
    assert second.fields == {"input": "2?", "testCases": 3}


@pytest.mark.parametrize(
    "reply",
    [
        {"response": [ASSISTANT | {"thinking": "Add."}]},
        {"response": [ASSISTANT | {"reasoning": "Add."}]},
        {"response": [ASSISTANT | {"content": [{"type": "thinking", "thinking": "Add."}, "4"]}]},
        {"response": [ASSISTANT | {"content": [{"type": "reasoning", "value": "Add."}, "4"]}]},
        {"response": "4", "reasoning": "Add."},
    ],
)
def test_reasoning_under_any_name(write, reply):
    [row] = read_chats(write({"prompt": "2+2?", **reply})).rows
    assert row.chat.messages[-1] == ASSISTANT | {"reasoning_content": "Add."}


@pytest.mark.parametrize(
    ("mark", "weight"),
    [
        ({"weight": 0}, 0),
        ({"loss_weight": 0.0}, 0),
        ({"train": False}, 0),
        ({"training": "false"}, 0),
        ({"train_detail": [{"train": True}, {"train": False}]}, 0),
        ({"content": [{"type": "text", "text": "4", "weight": 0}]}, 0),
        ({"weight": 1, "train": None}, None),
    ],
)
def test_a_turn_that_is_marked_as_context(write, mark, weight):
    [row] = read_chats(write({"messages": [USER | {"weight": 0}, ASSISTANT | mark]})).rows
    assert [message.get("weight") for message in row.chat.messages] == [None, weight]


CALL = {"name": "add", "arguments": {"a": 2}}
TOOL = {"name": "add", "parameters": {"properties": {"a": {}}}}
PADDED_CALL = CALL | {"arguments": {"a": 2, "text": None}}
PADDED_TOOL = TOOL | {"parameters": {"properties": {"a": {}, "text": None}}}


@pytest.mark.parametrize(
    ("turn", "result", "tools"),
    [
        ({"role": "assistant", "function_call": CALL}, "function", {"functions": [TOOL]}),
        ({"from": "function_call", "value": json.dumps(CALL)}, "observation", {"tools": [TOOL]}),
        ({"role": "assistant", "tool_calls": [PADDED_CALL]}, "tool", {"tools": [PADDED_TOOL]}),
    ],
    ids=["legacy", "sharegpt", "saved from a table"],
)
def test_tool_calls_in_other_dialects(write, turn, result, tools):
    [row] = read_chats(
        write({"messages": [USER, turn, {"from": result, "value": "4"}]} | tools)
    ).rows
    assert row.chat.messages[1:] == (
        ASSISTANT | {"content": "", "tool_calls": [{"type": "function", "function": CALL}]},
        {"role": "tool", "content": "4"},
    )
    assert row.chat.tools == ({"type": "function", "function": TOOL},)


HUMAN = "\n\nHuman: 2+2?\n\nAssistant: "
FIVE = ASSISTANT | {"content": "5"}


@pytest.mark.parametrize(
    "record",
    [
        {"instruction": "2+2?", "input": "", "chosen_response": "4", "rejected_response": "5"},
        {"Question": "2+2?", "Chosen": "4", "Rejected": "5", "answer": "4"},
        {"conversations": SHARED[:1], "chosen": SHARED[1], "rejected": SHARED[1] | {"value": "5"}},
        {"input": {"messages": [USER]}, "preferred_output": "4", "non_preferred_output": [FIVE]},
        {"chosen": "2+2? 4", "rejected": "2+2? 5"},
        {"chosen": f"{HUMAN}4", "rejected": f"{HUMAN}5"},
    ],
)
def test_shapes_of_preferences(write, record):
    [row] = read_preferences(write(record)).rows
    assert (row.prompt, row.chosen, row.rejected) == ((USER,), ASSISTANT, FIVE)


def test_how_two_answers_begin_is_no_prompt_beside_a_column_that_may_be_one(write):
    with pytest.raises(DataError, match="prompt: is missing; name its column"):
        read_preferences(write({"ask": "2 + 2?", "chosen": "It is 4", "rejected": "It is 5"}))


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
        ({"topic": "?"}, "", "['topic']; name one with --columns"),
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
