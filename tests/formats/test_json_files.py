import pytest

from ratoon.core.errors import DataError
from ratoon.formats import read_records


@pytest.mark.parametrize(
    ("text", "lines"),
    [
        ('\ufeff{"a": 1}\r\n\r\n{"a": "\u2028"}\r\n', (1, 3)),
        ('[{"a": 1}, {"a": "\u2028"}]\n', (1, 1)),
        ('\n[\n  {\n    "a": 1\n  },\n  {"a": "\u2028"}\n]', (3, 6)),
        ('{\n  "a": 1\n}\n{\n  "a": "\u2028"\n}\n', (1, 4)),
    ],
)
def test_layouts(write, text, lines):
    path = write(text)
    rows = read_records(path).rows
    assert [row.fields for row in rows] == [{"a": 1}, {"a": "\u2028"}]
    assert [row.origin for row in rows] == [f"{path}:{line}" for line in lines]


BROKEN = {
    "not valid JSON": "oops",
    "Unterminated string": '{"a": "cut',
    "must be a JSON object": "[1]",
    "'a' occurs more than once": '{"a": 1, "a": 2}',
    "too many digits": '{"a": ' + "1" * 5000 + "}",
    "more than 200 levels": '{"a": ' * 201 + "1" + "}" * 201,
    "nested": '{"a": ' * 100_000,
    "longer than 10,000,000": '{"a": "' + "x" * 10_000_000 + '"}',
}


@pytest.mark.parametrize("problem", BROKEN)
def test_a_broken_line_is_refused_and_the_next_is_read(write, problem):
    path = write(BROKEN[problem], '{"a": ' * 200 + "1" + "}" * 200, name="data.jsonl")
    reading = read_records(path)
    [error] = reading.refused
    assert error.origin == f"{path}:1"
    assert problem in error.problem
    assert [row.origin for row in reading.rows] == [f"{path}:2"]


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ('[\n{"a": 1},\n{"a": }\n]', ":3: not valid JSON"),
        ('[\n{"a": 1},\n', ":2: the JSON array is never closed"),
        ("[" * 100_000, ":1: the JSON is nested"),
    ],
    ids=["syntax", "cut short", "deep"],
)
def test_a_broken_array_fails_the_file(write, text, problem):
    with pytest.raises(DataError, match=problem):
        read_records(write(text))
