"""ElizaOS 2's table and exports, in the layout that the runtime writes and in our own words."""

import json
import zipfile
from contextlib import closing
from datetime import UTC, datetime

import pytest

from ratoon.commands.dataset import write_dataset
from ratoon.commands.store import import_logs, migrate, windows
from ratoon.core.errors import ConfigError
from ratoon.formats import calls_of, read_trajectories
from ratoon.store.database import StoreError
from ratoon.store.settings import StoreConfig
from ratoon.store.store import open_store
from tests.postgres import execute

HOUR = 3_600_000
NOW = int(datetime.now(UTC).timestamp()) * 1000

TABLE = """
CREATE TABLE trajectories (
    id text PRIMARY KEY, agent_id text, source text DEFAULT 'chat', status text, start_time bigint,
    end_time bigint, duration_ms bigint, llm_call_count integer DEFAULT 1, total_reward real,
    scenario_id text, steps_json jsonb, reward_components_json jsonb, metrics_json jsonb,
    metadata_json jsonb, is_training_data boolean DEFAULT false,
    is_evaluation boolean DEFAULT false, ai_judge_reward real, created_at timestamptz DEFAULT now()
)
"""
INSERT = """
INSERT INTO trajectories (
    id, agent_id, status, start_time, end_time, duration_ms, total_reward, steps_json,
    reward_components_json, metrics_json, metadata_json
) VALUES (%s, %s, %s, %s, %s, %s, %s, %s, %s, %s, %s)
"""


def exported(name, hours_ago=1, status="completed", reward=0):
    start, is_active = NOW - hours_ago * HOUR, status == "active"
    call = {"systemPrompt": "You are Ada.", "userPrompt": f"Ask {name}", "response": f"Say {name}"}
    step = {
        "stepNumber": 0,
        "timestamp": start,
        "environmentState": {"agentBalance": 0, "agentPnL": 0},
        "llmCalls": [call | {"purpose": "response"}],
        "action": {"actionType": "pending", "parameters": {}, "success": False},
        "reward": 0,
    }
    return {
        "trajectoryId": name,
        "agentId": "ada",
        "startTime": start,
        "endTime": 0 if is_active else start + 300,
        "durationMs": 0 if is_active else 300,
        "steps": [step],
        "totalReward": reward,
        "rewardComponents": {"environmentReward": 0},
        "metrics": {"finalStatus": "completed" if is_active else status},
        "metadata": {"source": "chat"},
    }


LOGS = {
    "a": ("completed", 30),
    "b": ("completed", 20),
    "c": ("completed", 10),
    "late": ("timeout", 5),
    "busy": ("active", 1),
}
RECORDS = [exported(name, hours, status) for name, (status, hours) in LOGS.items()]


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def url(postgres):
    """The table, as a role sees it that can write nothing. Each row is alone in its hour."""
    url = postgres.new_database()
    execute(url, TABLE)
    for (name, (status, _)), record in zip(LOGS.items(), RECORDS, strict=True):
        times = record["startTime"], record["endTime"] or None, record["durationMs"] or None
        parts = (
            json.dumps(record[k]) for k in ("steps", "rewardComponents", "metrics", "metadata")
        )
        execute(url, INSERT, (name, "ada", status, *times, 0, *parts))
    execute(url, "CREATE ROLE eliza_reader LOGIN; GRANT SELECT ON trajectories TO eliza_reader")
    execute(url, "ALTER ROLE eliza_reader SET default_transaction_read_only = on")
    return postgres.url(url.rpartition("/")[2], "eliza_reader")


def zipped(path, files, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path, "w", method) as archive:
        for name, content in files.items():
            archive.writestr(name, content if isinstance(content, str) else json.dumps(content))
    return path


def zip_export(path):
    files = {"manifest.json": {"trajectories": [{"trajectoryId": n, "folder": n} for n in LOGS]}}
    for name, record in zip(LOGS, RECORDS, strict=True):
        files[f"{name}/trajectory.json"] = json.dumps(record, indent=2)
        files[f"{name}/summary.json"] = {"id": name, "llmCallCount": 1}
    return zipped(path, files)


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_finished_rows_are_ready_though_none_is_marked_as_training_data(url):
    found = windows(database_url=url, min_agents=1, lookback_hours=25)
    assert [i for window in found.windows for i in window.ready] == ["b", "c", "late"]
    assert found.left_out == {"older than --lookback-hours 25": 1, "still being recorded": 1}


def test_rows_without_peers_or_rewards_come_with_advice(url, cli, tiny_model):
    assert "give --min-agents 1" in cli("windows", "--database-url", url).out
    lone = ["--database-url", url, "--min-agents", 1]
    assert "--judge-model" in cli("score", *lone).err
    finished = cli("train", "--task", "logs", "--model", tiny_model, *lone, "--dry-run")
    assert finished.code == 1
    assert "train with --method sft" in " ".join(finished.err.split())


def test_the_table_can_be_imitated(url, cli, tiny_model):
    flags = ["--task", "logs", "--method", "sft", "--model", tiny_model, "--database-url", url]
    finished = cli("train", *flags, "--lookback-hours", 25, "--dry-run")
    assert finished.code == 0, finished.err


def test_a_dataset_has_no_score_of_0_and_no_failed_answer(url, tmp_path):
    write_dataset(database_url=url, output=tmp_path / "chats.jsonl")
    rows = lines(tmp_path / "chats.jsonl")
    assert [row["messages"][-1]["content"] for row in rows] == ["Say a", "Say b", "Say c"]
    assert {row.get("score") for row in rows} == {None}


def test_0_is_a_score_once_any_reward_is_set(tmp_path):
    (tmp_path / "logs.json").write_text(json.dumps([exported("a"), exported("b", reward=1)]))
    write_dataset(data=tmp_path / "logs.json", output=tmp_path / "chats.jsonl")
    assert [row["score"] for row in lines(tmp_path / "chats.jsonl")] == [0, 1]


def test_the_table_and_its_exports_import_as_the_same_trajectories(url, tmp_path):
    write_dataset(database_url=url, format="trajectories", output=tmp_path / "rows.jsonl")
    first = import_logs("rows.jsonl")
    assert (first.imported, first.unfinished, first.refused) == (4, 1, ())

    (tmp_path / "export.json").write_text(json.dumps(RECORDS, indent=2))
    with zipfile.ZipFile(zip_export(tmp_path / "export.zip")) as archive:
        archive.extractall("unzipped")
    again = import_logs("export.json", "export.zip", "unzipped")
    assert (again.imported, again.duplicates, again.unfinished, again.refused) == (0, 12, 3, ())

    (tmp_path / "later.json").write_text(json.dumps([exported("busy")]))
    assert import_logs("later.json").imported == 1


def test_nothing_is_written_to_it(url, tmp_path):
    path = zip_export(tmp_path / "export.zip")
    with pytest.raises(ConfigError, match="ElizaOS's database, which Ratoon only reads"):
        import_logs(path, database_url=url, babylon=True)
    with pytest.raises(StoreError, match="ElizaOS's database"):
        migrate(database_url=url)
    with closing(open_store(StoreConfig(database_url=url))) as store:
        assert store.name.endswith("store.sqlite")


def test_a_store_stays_a_store_when_elizaos_moves_in(postgres, tmp_path, caplog):
    shared = postgres.new_database()
    import_logs(zip_export(tmp_path / "export.zip"), database_url=shared)
    execute(shared, TABLE)
    assert windows(database_url=shared, min_agents=1).ready == 4
    assert "ElizaOS's table in it is not read" in caplog.text


def test_a_broken_file_in_an_archive_is_named_and_the_others_are_read(tmp_path):
    files = {"a.jsonl": '{"steps": []}\n{"steps": 3}\n', "b.json": exported("b")}
    _, broken, last = read_trajectories([zipped(tmp_path / "logs.zip", files)])
    assert (broken.origin, broken.field) == (f"{tmp_path}/logs.zip/a.jsonl:2", "steps")
    assert last.id == "b"


def test_archives_that_cannot_be_trusted_are_refused(tmp_path):
    def refusal(path):
        (error,) = read_trajectories([path])
        return str(error)

    bomb = zipped(tmp_path / "bomb.zip", {"a.json": " " * 11_000_000})
    assert "unpacks to 11,000,000 bytes" in refusal(bomb)
    # The same archive, whose directory claims that the file is small.
    size, small = (n.to_bytes(4, "little") for n in (11_000_000, 10))
    bomb.write_bytes(bomb.read_bytes().replace(size, small))
    assert "a.json: the ZIP file is damaged" in refusal(bomb)
    bomb.write_bytes(bomb.read_bytes()[:100])
    assert "damaged or cut short" in refusal(bomb)
    assert "unzip it" in refusal(zipped(tmp_path / "b.zip", {"a.json": "{}"}, zipfile.ZIP_BZIP2))
    assert "holds no file" in refusal(zipped(tmp_path / "c.zip", {"inner.zip": ""}))


def test_a_csv_export_says_how_to_get_the_calls(tmp_path):
    (path := tmp_path / "export.csv").write_text("id,agent_id,status,llm_call_count\na,ada,x,1\n")
    (error,) = read_trajectories([path])
    assert "includePrompts: true" in str(error)


def test_recorded_stages_and_single_calls_can_be_marked_as_failed(tmp_path):
    answer = {"prompt": "Hi", "response": "Hello"}
    stages = [{"model": answer}, {"model": answer | {"finishReason": "error"}}]
    call = {"format": "eliza_native_v1", "request": {"prompt": "Hi"}, "response": {"text": "Yes"}}
    records = [
        {"trajectoryId": "tj-1", "status": "finished", "stages": stages},
        {"trajectoryId": "tj-2", "status": "errored", "stages": stages},
        call | {"trajectoryId": "n-1", "status": "completed"},
        call | {"trajectoryId": "n-2", "status": "error"},
    ]
    (path := tmp_path / "logs.jsonl").write_text("\n".join(map(json.dumps, records)))
    read = [logged.trajectory for logged in read_trajectories([path])]
    assert [trajectory.failed for trajectory in read] == [False, True, False, True]
    assert len(list(calls_of(read[0]))) == 1
