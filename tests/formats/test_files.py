import csv
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ratoon.core.errors import DataError
from ratoon.formats import read_chats


def test_a_file_that_cannot_be_read(tmp_path):
    path = tmp_path / "data.csv"
    with pytest.raises(DataError, match="no such file"):
        read_chats(path)
    with pytest.raises(DataError, match="is a folder"):
        read_chats(tmp_path)
    path.write_bytes("prompt\ncafé".encode("cp1252"))
    with pytest.raises(DataError, match="csv:2: is not UTF-8"):
        read_chats(path)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "holds no records"),
        ("[]", "holds no records"),
        ("prompt\n", "holds no records"),
        ("prompt,score\na,0\nb,0.1", "2 below the minimum score"),
        ("prompt,score\na,high", r"1 refused, starting with\n.*:2: score: .*'high'"),
    ],
)
def test_a_file_without_a_usable_row_names_the_cause(write, text, cause):
    with pytest.raises(DataError, match=cause):
        read_chats(write(text), min_score=0.5)


TEXT = st.text('ab é😀,;\t"\n\\{\u2028').filter(str.strip)
ROW = st.tuples(TEXT, TEXT, st.floats(allow_nan=False, allow_infinity=False))


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(rows=st.lists(ROW, min_size=1, max_size=4), separator=st.sampled_from(",;\t"))
def test_round_trip(tmp_path_factory, rows, separator):
    folder = tmp_path_factory.mktemp("round_trip")
    names = ("prompt", "response", "score")
    with (folder / "table").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=separator).writerows([names, *rows])
    lines = [json.dumps(dict(zip(names, row, strict=True)), ensure_ascii=False) for row in rows]
    (folder / "lines").write_text("\n".join(lines), encoding="utf-8")

    for path in folder.iterdir():
        assert rows == [
            (*(message["content"] for message in row.chat.messages), row.score)
            for row in read_chats(path).rows
        ]
