import csv
import gzip
import json
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ratoon.core.errors import DataError
from ratoon.formats import (
    Logged,
    json_files,
    parse_trajectory,
    read_chats,
    read_preferences,
    read_trajectories,
    to_trajectory,
)
from tests.formats.samples import TOOL_USE, episode, native, step

LAYOUTS = {
    "lines": lambda records: "\n".join(map(json.dumps, records)),
    "array": json.dumps,
    "indented": lambda records: json.dumps(records, indent=2),
    "one after another": lambda records: "\n".join(json.dumps(r, indent=1) for r in records),
    "group": lambda records: json.dumps([{"trajectories": records, "rankings": [1]}], indent=1),
    "scenarios": lambda records: json.dumps({"default": records}),
}


def read(*paths):
    return [item.id if isinstance(item, Logged) else str(item) for item in read_trajectories(paths)]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("chunk", [1, 7, 4096])
def test_a_broken_record_is_refused_with_its_line_in_any_layout(write, monkeypatch, layout, chunk):
    monkeypatch.setattr(json_files, "_CHUNK", chunk)
    text = LAYOUTS[layout]([episode("a"), episode("b", finalPnL="lots"), episode("c")])
    line = text.count("\n", 0, text.rindex("{", 0, text.index('"b"'))) + 1
    path = write("\ufeff" + text.replace("\n", "\r\n"))
    assert read(path) == ["a", f"{path}:{line}: finalPnL: must be a number", "c"]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_file_is_streamed(write, monkeypatch, layout):
    monkeypatch.setattr(json_files, "MAX_RECORD_CHARS", 200_000)
    path = write(LAYOUTS[layout]([episode(str(n), note="x" * 50_000) for n in range(300)]))
    tracemalloc.start()
    ids = read(path)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert ids == [str(n) for n in range(300)]
    assert peak < path.stat().st_size / 2


BROKEN = {
    "stepsJson: not valid JSON": episode(stepsJson="[{"),
    "stepsJson: must be a list": episode(stepsJson="{}"),
    "stepsJson: the JSON is nested more than 200": episode(stepsJson="[" * 300 + "]" * 300),
    "stepsJson[1].reward: must be a finite": episode(steps=[step(), step(reward=float("nan"))]),
    "stepsJson[0].action.actionType: is missing": episode(steps=[step(action={})]),
    "llmCalls[0].response: must be text": episode(steps=[step(llmCalls=[{"response": 1}])]),
    "metricsJson: must be an object": episode(metricsJson="[]"),
    "startTime: must be a time like": episode(startTime="01/02/2026"),
    "endTime: ": episode(endTime="0001-01-01T00:00:00+05:00"),
    "trajectoryId: must be text": episode(trajectoryId=[1]),
    "steps: is missing": {"trajectoryId": "t"},
    "request.messages[0].role: is missing": native("n", 0, request={"messages": [{}]}),
    "--method dpo": {"prompt": "p", "chosen": "a", "rejected": "b"},
    "has a prompt but no answer": {"prompt": "p"},
    "its fields are ['name']": {"name": "x"},
    "its fields are ['rows']": {"rows": [1, 2]},
    "not valid JSON": '{"trajectoryId": "cut',
    "longer than 10,000,000": episode(note="x" * 10_000_000),
}


@pytest.mark.parametrize("problem", BROKEN)
def test_a_broken_record_is_explained(write, problem):
    path = write(BROKEN[problem], episode("sound"))
    error, sound = read(path)
    assert error.startswith(f"{path}:1: ")
    assert problem in error
    assert sound == "sound"


def test_damaged_files_do_not_stop_the_others(tmp_path):
    lines = [json.dumps(episode(name)).encode() for name in "abcde"]
    files = {
        "1.json": b"[" + lines[0] + b",\n{oops}]",
        "2.jsonl": b'{"prompt": "caf\xe9"}\n' + lines[1],
        "3.jsonl.gz": gzip.compress(lines[2])[:-20],
        "4.parquet": b"PAR1 and no more",
        "5.json": lines[2].decode().encode("utf-16"),
        "notes.txt": b"Not a log.",
        ".hidden.json": lines[3],
        "sub/6.JSONL.gz": gzip.compress(lines[4]),
    }
    (tmp_path / "sub").mkdir()
    (tmp_path / "empty").mkdir()
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    expected = [
        *("a", "rest of the file was not read", "2.jsonl:1: is not UTF-8", "b", "gzip file"),
        *("Parquet file is damaged", "5.json:1: is not UTF-8", "e", "holds no file", "no such"),
    ]
    found = read(tmp_path, tmp_path / "empty", tmp_path / "absent")
    for part, item in zip(expected, found, strict=True):
        assert part == item if len(part) == 1 else part in item


def test_text_that_postgres_refuses_is_kept_as_escapes(write):
    calls = [{"userPrompt": "nul \0 half \ud83d", "response": r"spelled \u0000 \ud83d"}]
    record = episode(steps=[step(llmCalls=calls)], note="\udc00")
    [logged] = read_trajectories([write(record)])
    assert b"\0" not in logged.text.encode()
    assert json.loads(logged.text) == record
    [call] = logged.trajectory.steps[0].calls
    assert call.messages[0]["content"] == "nul \0 half \ufffd"
    assert call.response == r"spelled \u0000 \ud83d"


def test_content_is_the_same_however_it_is_laid_out(write):
    [logged] = read_trajectories([write(json.dumps(episode(note=" a\n b "), indent=4))])
    assert "\n" not in logged.text
    steps = json.dumps([step()], sort_keys=True, indent=2)
    again = {"trajectory": episode(stepsJson=steps, note=" a\n b "), "llmCalls": []}
    assert logged.trajectory == parse_trajectory(json.dumps(again, sort_keys=True))
    assert logged.trajectory != parse_trajectory(json.dumps(episode(note="other")))


def test_a_table_saved_as_csv(tmp_path):
    record = episode(isEvaluation="t", archetype="")
    with (tmp_path / "table.csv").open("w", newline="") as file:
        csv.writer(file).writerows([record, record.values()])
    [logged] = read_trajectories([tmp_path])
    assert logged.trajectory == to_trajectory(episode(isEvaluation=True))


JUNK = st.sampled_from([None, True, -1, 1e308, "", "x", "[", [], [None], [{}], {}, {"role": 1}])


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(
    data=st.data(),
    record=st.sampled_from([episode(stepsJson=None) | {"steps": [step()]}, TOOL_USE]),
)
def test_a_record_that_is_accepted_can_be_built(tmp_path_factory, data, record):
    record = holder = json.loads(json.dumps(record))
    while True:
        key = data.draw(st.sampled_from([*holder] if type(holder) is dict else range(len(holder))))
        if not (holder[key] and type(holder[key]) in (dict, list) and data.draw(st.integers(0, 3))):
            break
        holder = holder[key]
    holder[key] = data.draw(JUNK)
    path = tmp_path_factory.getbasetemp() / "junk.json"
    path.write_text(json.dumps(record))
    [item] = read_trajectories([path])
    assert isinstance(item, DataError) or parse_trajectory(item.text).id == item.id


def test_chats_may_be_gzipped(tmp_path):
    (tmp_path / "chats").write_bytes(gzip.compress(b"prompt,response\nHi,Hello\n"))
    [row] = read_chats(tmp_path / "chats").rows
    assert row.chat.messages[1]["content"] == "Hello"


def test_preferences_as_text_or_as_messages(write):
    ask = {"role": "user", "content": "Move?"}
    good, bad = ({"role": "assistant", "content": text} for text in ("Hold.", "Buy."))
    reading = read_preferences(
        write(
            {"prompt": "Move?", "chosen": "Hold.", "rejected": "Buy."},
            {"prompt": [ask], "chosen": [good], "rejected": bad},
            {"chosen": [ask, good], "rejected": [ask, bad]},
            {"prompt": "Move?", "chosen": "Hold."},
            {"prompt": "Move?", "chosen": "Hold.", "rejected": "Hold."},
            {"chosen": [ask, good], "rejected": [ask | {"content": "Other?"}, bad]},
        )
    )
    rows = reading.rows + read_preferences(write("Prompt;Chosen;Rejected", "Move?;Hold.;Buy.")).rows
    assert [(row.prompt, row.chosen, row.rejected) for row in rows] == [((ask,), good, bad)] * 4
    assert [(error.origin[-1], error.field) for error in reading.refused] == [
        (line, "rejected") for line in "456"
    ]


def test_an_empty_file_and_a_linked_folder_are_pointed_out(tmp_path, caplog):
    (tmp_path / "lost.json").touch()
    (tmp_path / "loop").symlink_to(tmp_path)
    assert read(tmp_path) == []
    assert "lost.json holds no records" in caplog.text
    assert "loop is a link to a folder" in caplog.text


@pytest.mark.parametrize("time", ["2026-01-01 22:05:00+13", "2026-01-01 04:05:00.000-05"])
def test_a_zone_as_postgres_writes_it(time):
    assert to_trajectory(episode(startTime=time)).start.isoformat() == "2026-01-01T09:05:00+00:00"


def test_marks_in_the_metadata_count_unless_the_record_has_its_own():
    marked = episode(metadataJson='{"isTrainingData": false, "is_evaluation": true}')
    inner = to_trajectory(marked)
    outer = to_trajectory(marked | {"isTrainingData": True, "isEvaluation": False})
    assert (inner.is_training_data, inner.is_evaluation) == (False, True)
    assert (outer.is_training_data, outer.is_evaluation) == (True, False)
