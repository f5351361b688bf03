import json
from datetime import datetime, timedelta, timezone

import pytest

from ratoon.commands.store import import_logs, migrate
from ratoon.core.errors import ConfigError
from ratoon.store.database import StoreError
from ratoon.store.selection import load_cohorts
from ratoon.store.settings import LogsConfig
from ratoon.store.store import Store, open_store
from tests.postgres import execute
from tests.store.samples import NOON, babylon_database, record, write

COLUMNS = """
SELECT table_name, column_name, data_type FROM information_schema.columns
WHERE table_schema = 'public' ORDER BY 1, 2
"""


@pytest.fixture(params=[True, False], ids=["with archetypes", "without"])
def url(request, postgres, tmp_path, monkeypatch):
    """Babylon's database, whose schema must be the same after each test."""
    monkeypatch.chdir(tmp_path)
    url = babylon_database(postgres, archetypes=request.param)
    before = execute(url, COLUMNS)
    yield url
    assert execute(url, COLUMNS) == before


def insert(url, name, steps=None):
    """A row as Babylon itself writes it."""
    execute(
        url,
        """
        INSERT INTO trajectories (
            id, "trajectoryId", "agentId", "windowId", "stepsJson", "rewardComponentsJson",
            "metricsJson", "metadataJson", "finalStatus", "durationMs", "episodeLength",
            "totalReward", "finalPnL", "aiJudgeReward", "tradesExecuted", "startTime", "endTime",
            "updatedAt"
        ) VALUES (
            'row-' || %(name)s, %(name)s, 'ada', 'w', %(steps)s, '{}', '{"tradesExecuted": 0}',
            '{}', 'completed', 300000, 1, 0, 0, 0, 0, '2026-01-01 12:00', '2026-01-01 12:05', now()
        )
        """,
        {"name": name, "steps": steps or record(name)["stepsJson"]},
    )


def test_a_read_only_role_can_load_and_check(url, postgres, tmp_path):
    for name in "ab":
        insert(url, name)
    insert(url, "broken", "[{")
    database = url.rpartition("/")[2]
    role = f"reader_{database}"
    execute(url, f"CREATE ROLE {role} LOGIN; GRANT SELECT ON trajectories TO {role}")
    execute(url, f"ALTER ROLE {role} SET default_transaction_read_only = on")
    reader = postgres.url(database, role)

    loaded = load_cohorts(LogsConfig(database_url=reader, logged_archetype="degen"))
    found = [(t.id, t.start, t.final_pnl, t.judge_reward) for t in loaded.cohorts[0].trajectories]
    assert found == [("a", NOON, 0, 0), ("b", NOON, 0, 0)]
    [refusal] = loaded.refused
    assert "row 'broken': stepsJson: not valid JSON" in refusal

    files = [record("a", finalPnL=0.0009), record("b", totalReward=0.002), record("broken")]
    checked = import_logs(write(tmp_path / "l.jsonl", *files), check=True, database_url=reader)
    assert checked.duplicates == 1
    assert [text.split(": ")[1] for text in checked.refused] == ["total_reward", "stepsJson"]
    with pytest.raises(StoreError, match="read-only"):
        import_logs(tmp_path / "l.jsonl", babylon=True, database_url=reader)


def test_nothing_is_written_to_it_unasked(url, tmp_path):
    with pytest.raises(StoreError, match="never alters"):
        migrate(database_url=url)
    with pytest.raises(StoreError, match="Babylon's database"):
        Store(url)
    with pytest.raises(ConfigError, match="--babylon"):
        import_logs(write(tmp_path / "logs.jsonl", record("a")), database_url=url)
    with open_store(LogsConfig(database_url=url)) as store:
        store.verdicts.put("key", "verdict")
    assert (tmp_path / ".ratoon/store.sqlite").exists()
    assert execute(url, "SELECT FROM trajectories") == []


def test_files_go_into_its_table_once(url, tmp_path):
    abroad = (NOON + timedelta(microseconds=400)).astimezone(timezone(timedelta(hours=-5)))
    logger = {"trajectory_id": "b", "agent_id": "ada", "start_time": 1767268800000, "steps": []}
    path = write(
        tmp_path / "logs.jsonl",
        record("a", start=abroad, reply="\0 \ud83d", archetype="trader", metadataJson='{"k": 1}'),
        logger | {"total_reward": 0.5, "metrics": {"final_pnl": 4.5}},
    )
    assert import_logs(path, babylon=True, dry_run=True, database_url=url).imported == 2
    assert import_logs(path, babylon=True, database_url=url).imported == 2
    query = 'SELECT "startTime", "finalPnL", "metadataJson" FROM trajectories ORDER BY id'
    rows = [(start, pnl, json.loads(text)) for start, pnl, text in execute(url, query)]
    assert rows == [(datetime(2026, 1, 1, 12), 0, {"k": 1}), (datetime(2026, 1, 1, 12), 4.5, {})]

    execute(url, 'UPDATE trajectories SET "aiJudgeReward" = 0.5, "usedInTraining" = true')
    assert import_logs(path, babylon=True, database_url=url).duplicates == 2
    write(path, record("a", finalPnL=3))
    assert "conflict" in import_logs(path, babylon=True, database_url=url).refused[0]


def test_a_row_that_its_table_refuses_does_not_take_the_others_along(url, tmp_path):
    insert(url, "taken")
    path = write(
        tmp_path / "logs.jsonl",
        record("a", agentId="stranger"),
        record("b", window="w" * 51),
        record("c", startTime=None),
        record("d", durationMs=2**40),
        record("e", id="row-taken"),
        record("f"),
    )
    result = import_logs(path, babylon=True, database_url=url)
    assert result.imported == 1
    causes = ["foreign key", "windowId: is longer", "startTime", "out of range", "id: conflict"]
    for line, (cause, refusal) in enumerate(zip(causes, result.refused, strict=True), 1):
        assert refusal.startswith(f"{path}:{line}: ")
        assert cause in refusal
