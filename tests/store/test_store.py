import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sql
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from hypothesis import given
from hypothesis import strategies as st

from ratoon.core.errors import DataError
from ratoon.store import schema, tables
from ratoon.store.database import StoreError
from ratoon.store.records import MAX_ID_CHARS, Entry
from ratoon.store.store import Store
from tests.store.samples import AWKWARD, logged, run


def test_records_come_back_as_they_were_logged(store):
    batch = [logged(f"t{n:03}", unknown={"kept": [n]}, isEvaluation=n == 1) for n in range(120)]
    assert store.add(batch) == {item.id: None for item in batch}
    assert [item.text for item in store.read()] == [item.text for item in batch]
    assert sorted(store.entries()) == [Entry.of(item) for item in batch]
    assert [item.trajectory for item in store.read({"t007", "absent"})] == [batch[7].trajectory]


def test_text_that_postgres_refuses_is_kept_and_its_spelling_is_left_alone(store):
    batch = [logged(text, window=text, reply=text, note=text) for text in AWKWARD]
    store.add(batch)
    back = [json.loads(item.text) for item in store.read()]
    replies = {json.loads(row["stepsJson"])[0]["llmCalls"][0]["response"] for row in back}
    assert {row["note"] for row in back} == replies == set(AWKWARD)
    assert set(store.entries()) == set(map(Entry.of, batch))


def test_nothing_is_overwritten_and_the_differing_field_is_named(store):
    store.add([logged("a"), logged("b")])
    changed = logged("a", reply="buy")
    assert store.add([changed, logged("c")]) == {"c": None}
    assert store.compare([changed, logged("b"), logged("absent")]) == {
        "a": "steps[0].calls[0].response",
        "b": None,
    }
    assert next(store.read({"a"})).text == logged("a").text


def test_the_longest_id_fits_and_a_longer_one_is_refused_alone(store):
    longest = "".join(chr(0x20000 + 37 * n) for n in range(MAX_ID_CHARS))
    outcomes = store.add([logged(longest), logged(longest + "x")])
    assert outcomes[longest] is None
    assert outcomes[longest + "x"].field == "trajectoryId"


def test_a_damaged_row_is_reported_and_the_others_are_read(store, database_url):
    store.add([logged("a"), logged("b")])
    damage = tables.trajectories.update().where(tables.trajectories.c.id == "a").values(record="{")
    run(database_url, lambda connection: connection.execute(damage))
    damaged, sound = store.read()
    assert isinstance(damaged, DataError)
    assert "row 'a'" in damaged.origin
    assert sound.id == "b"
    assert store.compare([logged("a")])["a"] is not None


def test_a_record_without_an_id_keeps_the_digest_that_it_was_stored_under(store, database_url):
    store.add([logged("a")])
    record = json.dumps({"startTime": 46023.5, "steps": [{"action": {"actionType": "wait"}}]})
    older = tables.trajectories.update().values(id="0" * 24, record=record)
    run(database_url, lambda connection: connection.execute(older))

    assert [item.trajectory.id for item in store.read()] == ["0" * 24]


def test_verdicts_keep_any_text(store):
    assert store.verdicts.get("absent") is None

    @given(st.text(st.characters() | st.sampled_from("\0\\\ud83dxu0"), max_size=30))
    def round_trip(text):
        store.verdicts.put(text, "earlier")
        store.verdicts.put(text, text)
        assert store.verdicts.get(text) == text

    round_trip()


def test_threads_share_the_verdicts(store):
    verdicts = store.verdicts
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: verdicts.put(str(n % 5), str(n % 5)), range(20)))
    assert [verdicts.get(str(n)) for n in range(5)] == list("01234")


def test_reading_creates_nothing(store, database_url, tmp_path):
    assert list(store.read()) == list(store.entries()) == []
    assert store.compare([logged("a")]) == {}
    assert not list(tmp_path.iterdir())
    assert run(database_url, lambda connection: sql.inspect(connection).get_table_names()) == []


def test_the_migrations_make_the_tables_that_the_code_uses(store, database_url):
    def is_declared(name, *_):  # SQLAlchemy cannot declare a table for full-text search
        return not (name or "").startswith(tables.call_words.name)

    def inspect(connection):
        options = {"version_table": schema.VERSION_TABLE, "include_name": is_declared}
        context = MigrationContext.configure(connection, opts=options)
        return compare_metadata(context, tables.metadata), sql.inspect(connection).get_table_names()

    store.migrate()
    changes, names = run(database_url, inspect)
    assert changes == []
    assert all(name.startswith("ratoon_") for name in names)
    assert ScriptDirectory(str(schema.MIGRATIONS)).get_current_head() == str(schema.LATEST)


def test_a_newer_store_is_refused(store, database_url):
    store.migrate()
    newer = sql.text("UPDATE ratoon_schema SET version_num = '99'")
    run(database_url, lambda connection: connection.execute(newer))
    with pytest.raises(StoreError, match=r"newer release.*version 99.*Upgrade Ratoon"):
        Store(database_url)


def test_an_older_store_asks_for_a_migration(store, monkeypatch):
    store.migrate()
    monkeypatch.setattr(schema, "LATEST", schema.LATEST + 1)
    with pytest.raises(StoreError, match="ratoon migrate"):
        store.add([logged("a")])
