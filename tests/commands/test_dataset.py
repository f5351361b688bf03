import csv
import json
from pathlib import Path

import pytest

from ratoon.cli.app import main
from ratoon.commands.dataset import write_dataset
from ratoon.core.errors import ConfigError, DataError
from ratoon.formats import (
    calls_of,
    read_chats,
    read_preferences,
    read_records,
    read_trajectories,
    to_trajectory,
)
from ratoon.store.store import Store
from tests.formats.samples import SCORED, TOOL_USE, episode, native, step
from tests.judges import completion, endpoint

LOGGERS = Path(__file__).parents[1] / "formats" / "loggers"
AWKWARD = ["=1+1", "'=1+1", " @home", "-5", "+1", "\tx", "'tis", "a\r\nb", "a\0b", 'a;=b,"c"\nd']


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("DATABASE_URL", raising=False)


def logs(*records):
    Path("logs.jsonl").write_text("\n".join(map(json.dumps, records)))
    return "logs.jsonl"


def played(name, answer, pnl, prompt="Move?", **fields):
    calls = [{"userPrompt": prompt, "response": answer}]
    return episode(name, [step(llmCalls=calls)], finalPnL=pnl, **fields)


def command(capsys, *arguments):
    with pytest.raises(SystemExit) as ending:
        main([*map(str, arguments), "--json"])
    return ending.value.code, json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("kind", ["chat", "calls", "csv"])
@pytest.mark.parametrize("suffix", ["", ".gz", ".parquet"])
def test_chats_read_back_unchanged(kind, suffix):
    records = [played(f"a{n}", text, -n, text) for n, text in enumerate(AWKWARD)] + [TOOL_USE]
    result = write_dataset(data=logs(*records), format=kind, output=f"out{suffix}")
    reading = read_chats(result.output)
    chats = [example.chat for record in records for example in calls_of(to_trajectory(record))]
    assert (result.written, reading.refused) == (len(records), [])
    rows = sorted(reading.rows, key=lambda row: row.score is None)
    assert [row.chat for row in rows] == chats
    assert [row.score for row in rows] == [*(n / 9 for n in range(9, -1, -1)), None]
    assert [float(row.fields["reward"]) for row in rows[:-1]] == [*range(0, -10, -1)]


def test_no_csv_cell_begins_like_a_formula():
    data = logs(*(played(f"a{n}", text, -1, text) for n, text in enumerate(AWKWARD)))
    write_dataset(data=data, format="csv", output="out.csv")
    with Path("out.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["response"] for row in rows[:3]] == ["'=1+1", "''=1+1", "' @home"]
    assert {row.pop("reward") for row in rows} == {"-1.0"}
    assert not any(cell.lstrip().startswith(tuple("=+-@")) for r in rows for cell in r.values())


def test_a_lone_trajectory_is_written_but_none_for_evaluation():
    data = logs(
        played("alone", "Buy.", 5),
        played("poor", "Sell.", -5, windowId="w2"),
        played("held", "Secret.", 9, isEvaluation=True),
    )
    assert write_dataset(data=data, output="out.jsonl").diversity["distinct_answers"] == 2


@pytest.mark.parametrize("kind", ["chat", "csv"])
def test_a_minimum_score_keeps_the_best_of_each_window_whatever_the_money(kind):
    windows = {"boom": (900, 50), "bust": (-3, -80), "pennies": (0.02, 0.01)}
    data = logs(
        *(
            played(f"{name}+", "Better.", high, windowId=name)
            for name, (high, _) in windows.items()
        ),
        *(played(f"{name}-", "Worse.", low, windowId=name) for name, (_, low) in windows.items()),
    )
    whole = write_dataset(data=data, format=kind, output="whole").output
    best = write_dataset(data=data, format=kind, output="best", min_score=0.7).output
    for reading in (read_chats(whole, min_score=0.7), read_chats(best)):
        assert [row.chat.messages[-1]["content"] for row in reading.rows] == ["Better."] * 3
    assert {item.total_reward for item in read_trajectories([best])} == {900, -3, 0.02}


def test_a_recorded_score_stays_as_it_is():
    [row] = read_chats(write_dataset(data=logs(SCORED), output="out.jsonl").output).rows
    assert row.score == SCORED["score"]


def test_credit_adds_up_to_the_reward():
    data = logs(episode(steps=[step(0, reward=1), step(1, reward=0)]))
    rows = read_records(write_dataset(data=data, format="calls", output="out.jsonl").output).rows
    better, worse = (row.fields["attributed_reward"] for row in rows)
    assert better + worse == 4.5
    assert better > worse > 0


@pytest.mark.parametrize("output", ["out.jsonl", "out.parquet"])
def test_pairs_compare_answers_to_one_prompt_in_one_window(output):
    data = logs(
        played("a", "Buy.", 5),
        played("b", "Sell.", -5),
        played("tied", "Wait.", 5),
        played("c", "Other prompt.", -9, prompt="Well?"),
        played("d", "Other window.", -9, windowId="w2"),
    )
    [row] = read_preferences(
        write_dataset(data=data, format="preference", output=output).output
    ).rows
    assert (row.chosen["content"], row.rejected["content"]) == ("Buy.", "Sell.")


@pytest.mark.parametrize(
    ("settings", "error", "problem"),
    [
        ({"format": "preference"}, DataError, "no preference pairs"),
        ({"purpose": ["other"]}, DataError, "No trajectory has a usable call"),
        ({"min_score": 99}, DataError, "below --min-score"),
        ({"format": "trajectories", "data": None}, DataError, "no trajectories"),
        ({"format": "trajectories", "min_score": 1}, ConfigError, "--min-score has no use"),
        ({"format": "csv"}, ConfigError, "end --output in .csv"),
        ({"output": "logs.jsonl"}, ConfigError, "outside --data"),
        ({"overwrite": False}, ConfigError, "already exists"),
        ({"output": "store.sqlite"}, ConfigError, "end --output in .jsonl"),
        ({"output": "out.jsonl/more.jsonl"}, ConfigError, "out.jsonl is a file"),
    ],
)
def test_a_failure_leaves_an_earlier_file_as_it_was(settings, error, problem):
    Path("out.jsonl").write_text("earlier")
    replacing = {"overwrite": True}
    with pytest.raises(error, match=problem):
        write_dataset(**{"data": logs(episode()), "output": "out.jsonl"} | replacing | settings)
    assert Path("out.jsonl").read_text() == "earlier"
    assert not list(Path().glob(".*.partial"))


def test_an_earlier_file_is_replaced_when_that_is_asked_for():
    Path("out.jsonl").write_text("earlier")

    result = write_dataset(data=logs(episode()), output="out.jsonl", overwrite=True)

    assert len(read_chats(result.output).rows) == result.written


@pytest.mark.parametrize("is_open", [False, True])
@pytest.mark.parametrize("output", ["store.data", "store.data-wal", "link.jsonl"])
def test_a_store_is_never_replaced_whatever_its_name(output, is_open):
    Path("link.jsonl").symlink_to("store.data")
    with Store("sqlite:///store.data") as store:
        store.migrate()
        if not is_open:
            store.close()
        with pytest.raises(ConfigError, match="belongs to a database"):
            write_dataset(data=logs(episode()), output=output, overwrite=True)


def test_what_the_judge_failed_on_is_reported_and_not_written(capsys):
    def judge(request):
        return (200, "") if "Sell." in request["messages"][1]["content"] else completion(request)

    data = logs(played("seen", "Buy.", 1), played("missed", "Sell.", 9, windowId="other"))
    with endpoint(judge) as (url, _):
        flags = ["--data", data, "--output", "o.jsonl", "--judge-model", "m", "--judge-url", url]
        code, result = command(capsys, "dataset", *flags)
    assert (code, result["written"]) == (1, 1)
    assert result["refused"] == ["trajectory 'missed': the judge gave no verdict"]


def test_a_call_that_training_would_refuse_is_reported(capsys):
    odd = native("odd", 0, request={"messages": [{"role": "narrator", "content": "Rain."}]})
    code, result = command(capsys, "dataset", "--data", logs(episode(), odd), "--output", "o.jsonl")
    assert (code, result["written"]) == (1, 1)
    assert result["refused"][0].startswith("trajectory 'odd', step 0, call 0: messages[0].role")


@pytest.mark.parametrize("output", ["all.jsonl", "all.jsonl.gz", "all.parquet"])
def test_import_export_and_import_again_loses_nothing(capsys, output):
    records = [played("nul", "\0 \ud83d", 1, mood="odd"), played("held", "x", 1, isEvaluation=True)]
    data = logs(*records, SCORED, TOOL_USE, native("n1", 1), {"prompt": "p", "response": "r"})
    paths = [Path(data), *LOGGERS.glob("*/*.groups.json")]
    assert command(capsys, "import", *paths)[1]["imported"] == 9
    code, result = command(capsys, "dataset", "--format", "trajectories", "--output", output)
    assert (code, result["written"]) == (0, 9)
    code, result = command(capsys, "import", output)
    assert (code, result["imported"], result["duplicates"]) == (0, 0, 9)
    before, after = ({x.id: x.text for x in read_trajectories(p)} for p in (paths, [Path(output)]))
    assert before == after
