import pytest

from ratoon.core.errors import ConfigError
from ratoon.store import Store, StoreError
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
