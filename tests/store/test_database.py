import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

import ratoon
from ratoon.core.errors import ConfigError
from ratoon.store.database import Database, StoreError
from ratoon.store.store import Store
from tests.postgres import execute
from tests.store.samples import logged


def test_the_url_comes_from_the_argument_then_the_environment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert Store().name == ".ratoon/store.sqlite"
    monkeypatch.setenv("DATABASE_URL", "sqlite:///environment.db")
    assert Store().name == "environment.db"
    assert Store("sqlite:///given.db").name == "given.db"


@pytest.mark.parametrize("scheme", ["postgres", "postgresql", "postgresql+psycopg2"])
def test_prismas_parameters_are_understood(postgres, scheme):
    url = postgres.new_database()
    execute(url, 'CREATE SCHEMA "Logs"')
    query = "?schema=Logs&connection_limit=5&pool_timeout=9&pgbouncer=true&sslmode=disable"
    with Store(url.replace("postgresql", scheme) + query) as store:
        store.add([logged("a")])
    assert execute(url, 'SELECT id FROM "Logs".ratoon_trajectories') == [("a",)]


@pytest.mark.parametrize(
    "url",
    [
        "hunter2",
        "sqlite://",
        "mysql://ada:hunter2@127.0.0.1/logs",
        "postgresql://ada:hunter2/logs",
        "postgresql://ada:at@hunter2@127.0.0.1/logs",
        "postgresql://127.0.0.1:9/logs?password=hunter2@127.0.0.1:9",
    ],
)
def test_a_wrong_url_is_explained_and_not_quoted(url):
    with pytest.raises(ConfigError, match="database URL") as caught:
        Store(url)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("ending", ["", "?password=hunter2", "?no_such_option=1"])
def test_a_failed_connection_is_explained_without_the_password(postgres, ending):
    with pytest.raises(StoreError, match=f"127.0.0.1:{postgres.port}/absent") as caught:
        Store(postgres.url("absent", "postgres:hunter2") + ending)
    assert "hunter2" not in str(caught.value)


def test_a_file_that_is_no_database_is_left_alone(tmp_path):
    notes = tmp_path / "notes.txt"
    notes.write_text("Dear diary" * 50)
    with pytest.raises(StoreError, match="not a database"):
        Store(f"sqlite:///{notes}")
    assert notes.read_text() == "Dear diary" * 50


def test_only_migrate_adds_tables_to_an_applications_database(database_url, monkeypatch):
    monkeypatch.setenv("DATABASE_URL", database_url)
    with closing(Database()) as database, Store() as store:
        database.transact(lambda link: link.exec_driver_sql("CREATE TABLE users (id integer)"))
        for attempt in (lambda: store.add([logged("a")]), lambda: store.verdicts, ratoon.Recorder):
            with pytest.raises(StoreError, match=r"such as users.*ratoon migrate"):
                attempt()
        assert database.tables() == {"users"}

        ratoon.migrate()
        assert store.add([logged("a")]) == {"a": None}
        if database.file:
            assert journal_mode(database.file) == "delete"


def test_an_applications_tables_count_in_any_schema(postgres):
    execute(url := postgres.new_database(), "CREATE SCHEMA app; CREATE TABLE app.users (id int)")
    with Store(url) as store, pytest.raises(StoreError, match="such as users"):
        store.add([logged("a")])


def journal_mode(file, change=""):
    with closing(sqlite3.connect(file)) as link:
        return link.execute(f"PRAGMA journal_mode {change}").fetchone()[0]


def test_sqlites_readers_and_writer_do_not_wait_for_each_other(tmp_path, monkeypatch):
    monkeypatch.setattr("ratoon.store.database.PATIENCE_SECONDS", 0.1)
    file = tmp_path / "store"
    with Store(f"sqlite:///{file}") as store, closing(sqlite3.connect(file)) as other:
        store.add([logged("a")])
        other.execute("BEGIN")
        other.execute("SELECT * FROM ratoon_trajectories").fetchall()
        store.add([logged("b")])
        other.rollback()
        other.execute("BEGIN EXCLUSIVE")
        assert [row.id for row in store.read()] == ["a", "b"]
    assert [path.name for path in tmp_path.iterdir()] == ["store"]


def test_an_older_store_gets_the_write_ahead_log_from_writers_that_begin_at_once(tmp_path):
    url = f"sqlite:///{tmp_path / 'store'}"

    def add(name):
        with Store(url) as store:
            return store.add([logged(name)])

    add("first")
    assert journal_mode(tmp_path / "store", "= DELETE") == "delete"
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(add, "abcdefgh")) == [{name: None} for name in "abcdefgh"]
    assert journal_mode(tmp_path / "store") == "wal"
