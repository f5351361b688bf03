"""Whatever the damage, a parser gives a result or Ratoon's own error."""

import gzip
import json
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ratoon.cli.parsing import parse
from ratoon.core.errors import ConfigError, DataError
from ratoon.formats import Logged, calls_of, read_chats, read_preferences, read_trajectories
from tests.formats.samples import SCORED, TOOL_USE, episode, sample, step

LOGGERS = Path(__file__).with_name("loggers")
CHAT = {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yo"}]}
RECORDS = [
    *(CHAT, {"prompt": "Hi", "chosen": "Yo", "rejected": "No", "score": 1}),
    *(episode(), {"trajectoryId": "t", "agentId": "a", "steps": [step()]}, SCORED, TOOL_USE),
    sample("s", "action", 0),
    {"instruction": "Hi", "input": "x", "history": [["a", "b"]], "output": "Yo", "rating": "4/5"},
    {"conversations": [{"from": "human", "value": "Hi"}, {"from": "function_call", "value": "{}"}]},
    {"input": CHAT, "preferred_output": CHAT["messages"], "non_preferred_output": "No"},
    {"chosen": "Human: Hi\n\nAssistant: Yo", "rejected": "Human: Hi\n\nAssistant: No"},
    *(json.loads(path.read_text().splitlines()[0]) for path in sorted(LOGGERS.rglob("*.jsonl"))),
]
FILES = [
    *(f"{json.dumps(record)}\n".encode() * 2 for record in RECORDS),
    json.dumps({"trajectories": [episode(), episode("t2")]}, indent=1).encode(),
    b'Title\n\nPrompt;Response;Score\n"a;""b""\nc";=1;0,5\nd;e;1\n',
    gzip.compress(json.dumps(CHAT).encode(), mtime=0),
]
SCRAPS = st.sampled_from(
    [*(bytes([b]) for b in b'{}[]",:;\\\n\r\0\xff'), b"null", b"1e999", b"\\ud800"]
)
ODD_VALUES = st.sampled_from(
    [None, True, -1, 1e308, 10**30, "", "x", "NaN", "{", [], [[]], [None], {}]
)


@st.composite
def damaged_files(draw):
    data = draw(st.sampled_from(FILES))
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(data)))
        data = data[:start] + draw(SCRAPS) + data[start + draw(st.sampled_from([0, 1, 9, 999])) :]
    return data


def with_an_odd_value(draw, value):
    if not value or not isinstance(value, dict | list) or draw(st.integers(0, 9)) == 9:
        return draw(ODD_VALUES)
    key = draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    changed = value.copy()
    changed[key] = with_an_odd_value(draw, value[key])
    return changed


@st.composite
def odd_records(draw):
    return json.dumps(with_an_odd_value(draw, draw(st.sampled_from(RECORDS)))).encode()


@pytest.mark.parametrize("files", [damaged_files(), odd_records()], ids=["bytes", "values"])
@given(data=st.data())
def test_a_reader_gives_rows_or_names_the_file(tmp_path_factory, files, data):
    path = tmp_path_factory.getbasetemp() / "fuzzed"
    path.write_bytes(data.draw(files))

    refusals = []
    for read in read_chats, read_preferences:
        try:
            read(path)
        except DataError as error:
            refusals.append(error)
    for item in read_trajectories([path]):
        if isinstance(item, Logged):
            with suppress(DataError):
                list(calls_of(item.trajectory))
        else:
            refusals.append(item)

    assert all(str(path) in str(error) for error in refusals)


WORDS = ["--lr", "--steps", "--stop", "--task", "--no-lora", "--chat-template-args", "--", "-", "="]
VALUES = ["", "1", "-1", "nan", "1e999", "{", "[1]", "{}", "x.toml", "--lr=", "é"]


@given(st.lists(st.sampled_from(WORDS + VALUES), max_size=4))
def test_any_command_line_is_a_call_or_a_usage_error(words):
    with suppress(ConfigError):
        assert callable(parse(["train", *words]))
