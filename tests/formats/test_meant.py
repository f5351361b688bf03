"""Marks and parts of a row under names that no trainer prescribes."""

import pytest

from ratoon import DataError
from ratoon.formats import read_chats
from tests.runs import write_jsonl

ROW = {"prompt": "Hi", "response": "Go away."}


def read(tmp_path, *rows, **options):
    return read_chats(write_jsonl(tmp_path / "a.jsonl", rows), min_score=0.7, **options).rows


def rated(**keys):
    asked = {"role": "user", "content": "Hi"}
    return {"messages": [asked, {"role": "assistant", "content": "Go away.", **keys}]}


@pytest.mark.parametrize(
    ("mark", "field"),
    [
        ({"Rating (1-5)": 1}, r"Rating \(1-5\)"),
        ({"CSAT": 1}, "CSAT"),
        ({"approved": "no"}, "approved"),
        ({"status": "Rejected"}, "status"),
        ({"metadata": {"rating": 1}}, r"metadata\.rating"),
    ],
)
def test_what_may_mark_a_bad_answer_stops_the_file(tmp_path, mark, field):
    with pytest.raises(DataError, match=f"{field}: .* may mark a bad answer"):
        read(tmp_path, ROW | mark)
    assert len(read(tmp_path, ROW | mark, columns={"score": ""})) == 1


@pytest.mark.parametrize(
    ("bad", "good"),
    [
        (ROW | {"rating": "★"}, ROW | {"rating": "★★★★★"}),
        (ROW | {"weight": 0, "score": 1}, ROW | {"weight": 1, "score": 1}),
        (rated(rating=1), rated(rating=5)),
        (rated(feedback="thumbs_down"), rated()),
    ],
)
def test_only_the_good_answer_is_kept(tmp_path, bad, good):
    assert [row.origin[-1] for row in read(tmp_path, bad, good)] == ["2"]


@pytest.mark.parametrize(
    ("row", "asked"),
    [
        ({"prompt": "Translate", "input": "late"}, "Translate\n\nlate"),
        ({"prompt": "Odd? Say 1 or 0.", "input": 1}, "Odd? Say 1 or 0.\n\n1"),
        ({"prompt": "Translate: cat", "input": "cat"}, "Translate: cat"),
        ({"instruction": "In French.", "prompt": "hi"}, "In French.\n\nhi"),
        ({"question": "How many?", "document": "Ann has 4."}, "Ann has 4.\n\nHow many?"),
    ],
)
def test_no_part_of_a_prompt_is_lost_or_repeated(tmp_path, row, asked):
    assert read(tmp_path, row)[0].chat.messages[0]["content"] == asked
