import csv

import pytest

from ratoon.core.errors import DataError
from ratoon.formats import read_chats, read_records

CLEAN = 'prompt,response,score\n"Buy, or\nsell?",Hold.,0.5\nWhy?,Risk.,1\n'
SAVED = {
    "clean": CLEAN,
    "bom and crlf": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "empty rows": "\n" + CLEAN.replace("0.5\n", "0.5\n\n,,\n"),
    "semicolons": 'prompt;response;score\n"Buy, or\nsell?";Hold.;0.5\nWhy?;Risk.;1',
    "tabs": 'prompt\tresponse\tscore\n"Buy, or\nsell?"\tHold.\t0.5\nWhy?\tRisk.\t1',
    "sep line": 'sep=;\nprompt;response;score\n"Buy, or\nsell?";Hold.;0.5\nWhy?;Risk.;1',
    "spaces": 'Prompt , RESPONSE, Score\n"Buy, or\nsell?", Hold., 0.5\nWhy?, Risk., 1',
    "title": "March export\n\n" + CLEAN,
    "padded title": "Export,,\n" + CLEAN,
    "empty columns": 'prompt,response,score,,\n"Buy, or\nsell?",Hold.,0.5,,\nWhy?,Risk.,1,,',
    "index column": ',prompt,response,score\n0,"Buy, or\nsell?",Hold.,0.5\n1,Why?,Risk.,1',
    "repeated header": CLEAN.replace("Why?", "prompt,response,score\nWhy?"),
}


@pytest.mark.parametrize("text", SAVED.values(), ids=SAVED)
def test_a_file_as_people_save_it(write, text):
    records, chats = read_records(write(text)), read_chats(write(text))
    assert [row.fields for row in records.rows] == [
        {"prompt": "Buy, or\nsell?", "response": "Hold.", "score": "0.5"},
        {"prompt": "Why?", "response": "Risk.", "score": "1"},
    ]
    assert [row.score for row in chats.rows] == [0.5, 1.0]
    assert records.refused == chats.refused == []


def test_other_columns_become_fields(write):
    path = write("System;Prompt;Answer;Task Type;Score", "Be brief.;2+2?;4;sum;0,25")
    [row] = read_chats(path).rows
    assert [message["role"] for message in row.chat.messages] == ["system", "user"]
    assert row.fields == {"answer": "4", "task_type": "sum", "score": 0.25}


def test_empty_columns_beside_a_lone_prompt_show_the_separator(write):
    [row] = read_chats(write("prompt\t\t", "Buy, or sell?\t\t")).rows
    assert row.chat.messages == ({"role": "user", "content": "Buy, or sell?"},)


def test_origin_is_the_line_where_a_row_starts(write):
    path = write(CLEAN)
    assert [row.origin for row in read_records(path).rows] == [f"{path}:2", f"{path}:4"]


@pytest.mark.parametrize("last", ["c,z,1", 'c,"z",1', 'c,5",1'])
def test_an_unclosed_quote_costs_only_its_own_row(write, last):
    path = write("prompt,response,score", 'a,"x,1', "b,y,1", last)
    reading = read_records(path)
    assert [row.fields["prompt"] for row in reading.rows] == ["b", "c"]
    assert [error.origin for error in reading.refused] == [f"{path}:2"]


def test_rows_of_another_width_are_refused(write):
    reading = read_records(write("a,b", "1", "1,2", "1,2,3"))
    assert [row.fields for row in reading.rows] == [{"a": "1", "b": "2"}]
    assert len(reading.refused) == 2


def test_a_lone_column_name_is_not_taken_for_a_title(write):
    reading = read_records(write("question", "Buy, or sell?", "Now, or later?", "Why?"))
    assert [row.fields for row in reading.rows] == [{"question": "Why?"}]
    assert len(reading.refused) == 2


@pytest.mark.parametrize(
    ("text", "problem"),
    [("a,A\n1,2", "a: two columns"), ("a,b\n" + 'x","\n' * 200, "in over 100 rows a quote")],
    ids=["repeated column", "broken quotes"],
)
def test_a_file_that_cannot_be_a_table(write, text, problem):
    with pytest.raises(DataError, match=problem):
        read_records(write(text))


def test_long_cells_leave_the_csv_module_as_it_was(write):
    limit = csv.field_size_limit()
    reading = read_chats(write("prompt", "x" * 200_000, "x" * 10_000_001))
    assert len(reading.rows[0].chat.messages[0]["content"]) == 200_000
    assert "longer than 10,000,000" in reading.refused[0].problem
    assert csv.field_size_limit() == limit
