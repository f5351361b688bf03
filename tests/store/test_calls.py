"""Searching captured calls, correcting them, forgetting both, and indexing a released store."""

import tarfile
from contextlib import closing
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
import sqlalchemy as sql
from alembic import command, config

import ratoon
from ratoon.core.errors import DataError
from ratoon.formats import read_chats
from ratoon.store import calls as calls_module
from ratoon.store import schema, tables
from ratoon.store.call_index import terms_of
from ratoon.store.calls import CallFilter
from ratoon.store.captures import Capture
from ratoon.store.database import Database, NotFoundError, StoreError
from ratoon.store.store import Store

START = datetime(2026, 1, 1, tzinfo=UTC)
TOOLS = [{"type": "function", "function": {"name": "sow", "parameters": {}}}]


def add(store, key, asked="Hello", reply="Hi", hour=0, note=None, **more):
    messages, time = [{"role": "user", "content": asked}], START + timedelta(hours=hour)
    extra = {"ratoon": note or {}}
    store.captures.add(
        Capture(id=key, messages=messages, reply=reply, time=time, extra=extra, **more)
    )


def found(store, words="", **wanted):
    return "".join(store.calls.find(CallFilter(words=words, **wanted), 20))


def test_calls_are_found_by_all_their_words_in_any_script(store):
    sown = [{"id": "c", "function": {"name": "sow", "arguments": '{"crop": "\\u00e9peautre"}'}}]
    add(store, "a", "Where is the CAFÉ?", "In Zürich\0\ud800.", 1)
    add(store, "b", "東京の天気は", "near the cafe", 2)
    add(store, "c", "Sow it", "", 3, tools=TOOLS, tool_calls=sown)
    expected = {"cafe": "ba", "zurich café": "a", "天気": "b", "epeautre": "c", "caf": "", "?": ""}
    expected |= {'"NEAR" *(cafe:': "b", "x' OR '1'='1": "", "user": "", " ": "cba"}

    assert {words: found(store, words) for words in expected} == expected


def test_vowel_signs_count_and_unspaced_scripts_are_found_by_pairs(store):
    texts = "यह किताब है", "कुतुब", "東京です", "京都の東にある", "서울에서", "Ёлка ΆΛΦΑ Việt", "กินข้าว"
    for hour, (key, text) in enumerate(zip("abcdefg", texts, strict=True)):
        add(store, key, text, hour=hour)
    expected = {"किताब": "a", "क": "", "東京": "c", "東": "dc", "서울": "e", "울서": "", "ข้าว": "g"}
    expected |= {"елка αλφα viet": "f", "て": "", "ขาว": ""}

    assert {words: found(store, words) for words in expected} == expected


def test_a_call_is_found_by_the_words_of_the_correction_that_counts(store):
    add(store, "a", user="ada")
    for text in ("sage", "thyme"):
        store.corrections.add("a", "corrected", text)
    assert (found(store, "sage"), found(store, "hello hi thyme", user="ada")) == ("", "a")
    store.corrections.undo("a")
    assert (found(store, "sage"), found(store, "thyme")) == ("a", "")


def test_filters_combine_and_pages_follow_each_other(store, monkeypatch):
    monkeypatch.setattr(calls_module, "_RECENT", 2)
    add(store, "a", hour=1, user="ada", episode="e")
    add(store, "b", hour=2, user="ada", episode="e", version=2)
    add(store, "c", "Hello ada", hour=3, user="bo", note={"kind": "default:kind-1"})
    add(store, "d", hour=4, name="other")
    add(store, "e", hour=4)
    store.captures.reward(0.5, episode="e")
    store.captures.reward(0, call="c")
    hour = timedelta(hours=1)

    assert found(store, user="ada") == found(store, "hello", min_reward=0.5) == "ba"
    assert found(store, "hello", user="ada", version=0) == "a"
    assert found(store, max_reward=0) == found(store, kind="default:kind-1") == "c"
    assert found(store, is_rewarded=False) == "ed"
    assert found(store, "hi", since=START + 2 * hour, until=START + 4 * hour) == "cb"
    assert store.calls.kinds() == ["default", "default:kind-1", "other"]
    for wanted in (CallFilter(), CallFilter(words="hello")):
        assert store.calls.find(wanted, 1) == ["e"]
        assert store.calls.find(wanted, 3, store.calls.get("e")) == ["d", "c", "b"]


def test_the_queue_has_the_disputed_and_then_the_least_confident(store):
    notes = {"confidence": 0.9, "agrees": False}, {"confidence": 0.2}, {"confidence": 0.6}, {}
    for hour, (key, note) in enumerate(zip("abcd", notes, strict=True)):
        add(store, key, hour=hour, note=note)
    queue = CallFilter(by_doubt=True, is_corrected=False, words="hello")

    assert found(store, by_doubt=True) == "abcd"
    store.corrections.add("b", "good")
    assert store.calls.find(queue, 9) == ["a", "c", "d"]
    assert store.calls.find(queue, 1, store.calls.get("b")) == ["c"]
    assert found(store, is_corrected=True) == "b"


def test_undoing_uncovers_the_earlier_correction_and_a_tested_call_stays_a_test(store):
    add(store, "a", tools=TOOLS)
    store.corrections.add("a", "corrected", "Hi")
    store.corrections.add("a", "corrected", "\0", [{"name": "sow", "arguments": {"n": 1}}])
    assert store.corrections.current()[0].answer["content"] == "\0"
    store.corrections.undo("a")
    assert [(one.verdict, one.is_test) for one in store.corrections.current()] == [("good", False)]
    store.calls.set_tested(["a"])
    store.corrections.undo("a")
    with pytest.raises(NotFoundError):
        store.corrections.undo("a")
    for wrong in ((" ",), ("", [{"name": "reap"}])):
        with pytest.raises(DataError):
            store.corrections.add("a", "corrected", *wrong)
    store.corrections.add("a", "bad")
    assert store.corrections.current("default")[0].is_test
    assert not store.corrections.current("other")


def test_an_export_keeps_tests_apart_and_training_on_logs_leaves_out_the_overruled(
    store, database_url
):
    for key, asked in zip("abcde", "12344", strict=True):
        add(store, key, asked)
        store.captures.reward(1, call=key)
    store.corrections.add("a", "good")
    store.corrections.add("b", "bad")
    for key in "cde":
        store.corrections.add(key, "corrected", f"={key}", is_test=key == "d")

    def imitated(name):
        ratoon.write_dataset(format=name, output=f"{name}.jsonl", database_url=database_url)
        rows = read_chats(Path(f"{name}.jsonl"), min_score=0.7)
        return [row.chat.messages[-1]["content"] for row in rows.rows]

    assert (imitated("corrections"), imitated("test-corrections")) == (["Hi", "=c"], ["=d", "=e"])
    [window] = ratoon.windows(database_url=database_url).windows
    assert (window.ready, window.left_out.total()) == (["a"], 4)


def test_forgetting_takes_corrections_and_the_index_too(store, database_url):
    add(store, "a", "marjoram", user="ada")
    add(store, "b", "thyme", user="bo")
    for key, text in ("a", "tarragon"), ("a", "lovage"), ("b", "sage"):
        store.corrections.add(key, "corrected", text)
    ratoon.forget(user="ada", database_url=database_url)

    assert (found(store), found(store, "marjoram"), found(store, "thyme")) == ("b", "", "b")
    for table in (tables.call_index, tables.call_words, tables.corrections):
        assert len(store.tables.rows(sql.select(table))) == 1
    if file := store.tables.database.file:
        store.close()
        left = b"".join(path.read_bytes() for path in file.parent.glob(f"{file.name}*"))
        gone = "marjoram", "tarragon", "lovage", terms_of("marjoram")[0][2:]
        assert [word for word in (*gone, "sage") if word.encode() in left] == ["sage"]


def test_a_released_store_is_indexed_by_its_migration(database_url, tmp_path):
    with tarfile.open(Path(__file__).parents[1] / "promises" / "stored-1.tar.xz") as archive:
        archive.extractall(tmp_path / "released", filter="data")
    released = sql.create_engine(f"sqlite:///{tmp_path}/released/.ratoon/store.sqlite")
    old = [t for t in tables.metadata.tables.values() if sql.inspect(released).has_table(t.name)]
    with released.connect() as link:
        rows = {table: link.execute(table.select()).mappings().all() for table in old}
    released.dispose()

    def copy(connection):
        settings = config.Config(attributes={"connection": connection})
        settings.set_main_option("script_location", str(schema.MIGRATIONS))
        command.upgrade(settings, "1")
        damaged = {**rows[tables.calls][0], "id": "damaged", "step": 1, "record": "{"}
        rows[tables.calls] = [*rows[tables.calls], damaged]
        for table in old:
            connection.execute(table.insert(), rows[table])

    with closing(Database(database_url)) as database:
        database.transact(copy)
    with Store(database_url) as store, pytest.raises(StoreError, match="ratoon migrate"):
        found(store)
    ratoon.migrate(database_url=database_url)

    with Store(database_url) as store:
        assert all(len(store.tables.rows(table.select())) == len(rows[table]) for table in old)
        assert len(store.calls.find(CallFilter(), 99)) == 25
        assert len(store.calls.find(CallFilter(words="y", min_reward=1), 99)) == 12
        assert found(store, "Q0.7") == "call-0-7"
        assert not store.calls.get("damaged").logged
        store.corrections.add("call-0-7", "corrected", "y")
        add(store, "new")
        assert found(store, "hello") == "new"
