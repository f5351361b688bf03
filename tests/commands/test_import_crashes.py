"""Imports in processes of their own, which are killed, race each other or lose their server."""

import json
import subprocess
import sys
import time

import pytest

from ratoon.commands.store import import_logs
from ratoon.store.store import Store
from tests.postgres import execute
from tests.store.samples import record, write

RECORDS = [record(f"t{n:04}") for n in range(1600)]

# Dies in its second batch, after the rows are written and before they are committed.
KILLED_BEFORE_COMMIT = """
import os, signal, sys, sqlalchemy as sql
from ratoon.commands.store import import_logs

inserts = []

@sql.event.listens_for(sql.Engine, "after_execute")
def kill(connection, statement, *_):
    if isinstance(statement, sql.Insert) and statement.table.name == "ratoon_trajectories":
        inserts.append(statement)
        if len(inserts) == 2:
            os.kill(os.getpid(), signal.SIGKILL)

import_logs(sys.argv[1], database_url=sys.argv[2])
"""


def start_import(path, url):
    command = [sys.executable, "-m", "ratoon", "import", path, "--database-url", url, "--json"]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def finish(process):
    out, err = process.communicate(timeout=300)
    assert process.returncode == 0, err
    return json.loads(out), err


def stored(url):
    with Store(url) as store:
        return [json.loads(item.text) for item in store.read()]


@pytest.fixture
def logs(tmp_path):
    return write(tmp_path / "logs.jsonl", *RECORDS)


def test_a_killed_import_keeps_whole_batches_and_the_next_finishes_it(logs, database_url):
    killed = subprocess.run([sys.executable, "-c", KILLED_BEFORE_COMMIT, logs, database_url])
    assert killed.returncode == -9
    assert stored(database_url) == RECORDS[:500]
    result = import_logs(logs, database_url=database_url)
    assert (result.imported, result.duplicates, result.rejected) == (1100, 500, 0)
    assert stored(database_url) == RECORDS


def test_two_imports_into_an_empty_database_add_each_record_once(logs, tmp_path, database_url):
    backwards = write(tmp_path / "backwards.jsonl", *RECORDS[499::-1], *RECORDS[:499:-1])
    processes = [start_import(path, database_url) for path in (logs, backwards)]
    results = [finish(process)[0] for process in processes]
    assert sum(result["imported"] for result in results) == len(RECORDS)
    assert stored(database_url) == RECORDS


def test_an_import_outlasts_a_crash_of_the_server(logs, postgres):
    url = postgres.new_database()
    with Store(url) as store:
        store.migrate()
    # The server stalls on a row of the second batch until the crash has emptied this table.
    execute(
        url,
        """
        CREATE UNLOGGED TABLE stalls AS SELECT 't0700' AS id;
        CREATE FUNCTION stall() RETURNS trigger LANGUAGE plpgsql AS
            'BEGIN PERFORM pg_sleep(300) FROM stalls WHERE id = NEW.id; RETURN NEW; END';
        CREATE TRIGGER stall BEFORE INSERT ON ratoon_trajectories FOR ROW EXECUTE FUNCTION stall()
        """,
    )
    process = start_import(logs, url)
    while not execute(url, "SELECT FROM pg_stat_activity WHERE wait_event = 'PgSleep'"):
        assert process.poll() is None
        time.sleep(0.1)
    postgres.crash()
    postgres.start()
    result, err = finish(process)
    assert "Trying again" in err
    assert result["imported"] == len(RECORDS)
    assert stored(url) == RECORDS
