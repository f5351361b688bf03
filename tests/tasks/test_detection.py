"""What a file is taken to hold, and rows that come from elsewhere than a file."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import ratoon
from ratoon.formats.labelled import read_labelled
from ratoon.integrations.elizaos.should_respond import ShouldRespondTask
from ratoon.tasks.dataset import Files
from ratoon.tasks.detection import Clues, detected
from tests.formats.samples import episode
from tests.runs import write_jsonl


def rows(make):
    return [make(n) for n in range(12)]


def classify(text, label):
    return {"task": "classify", "columns": {"text": text, "label": label}}


def reply(text):
    return [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": text}]


def kind(n):
    return "even" if n % 2 == 0 else "odd"


CHAT, DECISIONS = {"task": "chat"}, {"task": "should-respond"}


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda n: {"id": n, "body": f"Row {n} here", "kind": kind(n)}, classify("body", "kind")),
        (lambda n: {"prompt": f"Row {n}", "label": n % 2}, classify("prompt", "label")),
        (lambda n: {"question": f"Row {n}", "label": kind(n)}, classify("question", "label")),
        (lambda n: {"文": f"第{n}行的文字", "类": kind(n)}, classify("文", "类")),
        (
            lambda n: {"text": f"Row {n}", "label": n % 2, "label_text": kind(n)},
            classify("text", "label_text"),
        ),
        (lambda n: {"instruction": f"Q{n}", "output": f"A{n}", "category": kind(n)}, CHAT),
        (lambda n: {"prompt": f"Q{n}", "completion": f"A{n}", "label": n % 2 == 0}, CHAT),
        (lambda n: {"question": f"Q{n}", "answer": f"A{n}"}, CHAT),
        (lambda n: {"messages": reply(kind(n))}, CHAT),
        (lambda n: {"prompt": f"Q{n}", "chosen": "a", "rejected": "b"}, CHAT | {"method": "dpo"}),
        (lambda n: {"messages": reply("<action>STOP</action>")}, DECISIONS),
        (lambda n: {"agent": "Ada", "lines": [["Bo", "hi"]], "action": "IGNORE"}, DECISIONS),
        (lambda n: episode(f"t{n}"), {"task": "logs"}),
    ],
)
def test_the_task_follows_from_the_rows(tmp_path, make, expected):
    assert detected(Clues(data=write_jsonl(tmp_path / "a.jsonl", rows(make)))) == expected


@pytest.mark.parametrize(
    ("make", "flags"),
    [
        (
            lambda n: {"prompt": f"Q {n}", "response": kind(n)},
            ["--task chat", "--task classify --columns text=prompt,label=response"],
        ),
        (
            lambda n: {"prompt": f"Q{n // 2}", "response": f"A{n}", "reward": n % 2},
            ["--task chat", "--task logs"],
        ),
        (
            lambda n: {"text": f"Row {n}", "topic": kind(n), "sentiment": kind(n // 2)},
            ["--columns label=topic", "--columns label=sentiment"],
        ),
        (
            lambda n: {"title": f"The title {n}", "body": f"The body {n}", "label": kind(n)},
            ["--columns text=title", "title+body"],
        ),
    ],
)
def test_an_ambiguous_file_names_the_flags_that_settle_it(tmp_path, make, flags):
    with pytest.raises(ratoon.ConfigError) as refusal:
        detected(Clues(data=write_jsonl(tmp_path / "a.jsonl", rows(make))))

    assert all(flag in str(refusal.value) for flag in flags)


def test_ids_are_not_taken_for_texts_that_are_missing(tmp_path):
    tickets = rows(lambda n: {"Ticket ID": f"T{n}", "Message": "", "Team": kind(n)})

    with pytest.raises(ratoon.ConfigError, match="none holds texts"):
        detected(Clues(data=write_jsonl(tmp_path / "a.jsonl", tickets)))


def test_the_columns_that_are_in_no_turn_of_a_chat_are_named(tmp_path, caplog):
    caplog.set_level("INFO", "ratoon")
    chats = rows(lambda n: {"question": f"Q{n}", "story": f"Once {n}", "reply": f"A{n}"})

    assert detected(Clues(data=write_jsonl(tmp_path / "a.jsonl", chats))) == CHAT
    assert "chats to imitate (and 'story', which the model will not see)" in caplog.text


def test_a_file_without_a_header_does_not_lose_its_first_row(tmp_path):
    (path := tmp_path / "a.tsv").write_text("".join(rows(lambda n: f"{kind(n)}\tIt is {n}\n")))

    with pytest.raises(ratoon.DataError, match="has no header"):
        detected(Clues(data=path))


def test_a_text_may_be_several_columns_and_a_number_is_one_label_however_written(tmp_path):
    lines = [{"a": "x", "b": "y", "n": label} for label in (1, 1.0, "1", [1, 2])]

    reading = read_labelled(
        write_jsonl(tmp_path / "a.jsonl", lines), columns={"text": "A+b", "label": "n"}
    )

    assert [(row.text, row.label) for row in reading.rows] == [("x\n\ny", "1")] * 3
    assert "a.jsonl:4: n: must be one text or number" in str(reading.refused[0])


def test_real_cases_get_the_prompt_that_generated_ones_do(tmp_path):
    def case(n):
        return {
            "agent": "Ada",
            "lines": [["Bo", f"Ada, {n}?"]],
            "action": ["respond", "NO"][n == 3],
        }

    task = ShouldRespondTask(Files(None, write_jsonl(tmp_path / "a.jsonl", rows(case))))
    first = task.problems("test")[0]

    assert first.label == "RESPOND"
    assert first.row["messages"][0]["content"] == "group\nAnn to Bot: 0?"
    assert "a.jsonl:4: action" in task.refused[0]


def test_a_list_of_dicts_is_kept_in_a_file_that_the_config_names(tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = rows(lambda n: {"text": f"Row {n}", "label": kind(n), "note": float("nan")})

    found = ratoon.dry_run(model=tiny_model, data=data, eval_data=iter(data[:2]))

    assert found.problems == {"train": 10, "validation": 0, "test": 2}
    assert found.config.data.read_text().startswith('{"text": "Row 0", "label": "even"}\n')
    with pytest.raises(ratoon.DataError, match="row 2: must be a dict, not a str"):
        ratoon.dry_run(model=tiny_model, data=[data[0], "text"])


def test_a_dataset_and_a_named_one_keep_their_splits_and_the_names_of_their_classes(tmp_path):
    """In a process of its own, since `datasets` reads its settings as it is imported."""
    script = """if True:
        import datasets, ratoon
        from ratoon.formats import read_records
        from ratoon.tasks.dataset import with_data_files

        names = datasets.ClassLabel(names=["no", "yes"])
        kinds = {"text": datasets.Value("string"), "label": names}
        splits = datasets.DatasetDict()
        for label, split in enumerate(["train", "test"]):
            columns = {"text": [split], "label": [label]}
            splits[split] = datasets.Dataset.from_dict(columns, datasets.Features(kinds))
            splits[split].to_parquet(f"mine/{split}.parquet")
        for data in (splits, "hf:mine", "hf:mine:test", "hf:mine:default:train"):
            files = with_data_files({"data": data, "eval_data": data}).values()
            print(*(read_records(file).rows[0].fields["label"] for file in files))
        try:
            with_data_files({"data": "hf:mine:absent"})
        except ratoon.DataError as error:
            print(error.origin)
    """
    offline = os.environ | {"HF_HOME": str(tmp_path / "cache"), "HF_HUB_OFFLINE": "1"}
    Path(tmp_path, "mine").mkdir()

    said = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=offline)

    assert said.decode().splitlines() == ["no yes", "no yes", "yes yes", "no no", "hf:mine:absent"]
