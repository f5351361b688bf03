"""Forgetting: what is deleted, that its words leave the disk, and what is named."""

import json
import re
import shutil
import sqlite3
from contextlib import closing
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
import sqlalchemy as sql

import ratoon
from ratoon.store import forgetting
from ratoon.store.store import Store
from tests.continual import watching
from tests.continual.watching import frozen_heap  # noqa: F401
from tests.judges import endpoint
from tests.postgres import execute
from tests.serving import eventually, serving
from tests.store.samples import AWKWARD, NOON, babylon_database, capture, logged, record, run, write

SECRET = "quokkaberry"
ODD = [name for name in AWKWARD if "\ud83d" not in name]


@pytest.fixture(autouse=True)
def small_batches_in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(forgetting, "BATCH", 7)


@pytest.fixture
def store(database_url):
    with Store(database_url) as store:
        yield store


@pytest.fixture
def url(tmp_path):
    return f"sqlite:///{tmp_path / 'store.sqlite'}"


def ids_in(store):
    return {entry.id for entry in store.entries()}


def on_disk(files, text=SECRET):
    return any(text.encode() in file.read_bytes() for file in files if file.is_file())


def days_ago(days):
    return datetime.now(UTC) - timedelta(days=days)


def named(result):
    return [f"{found.name}@{found.version}" for found in result.traces.versions]


@pytest.fixture
def without_secure_delete():
    """As most builds of SQLite are, though not Debian's."""

    def switch_off(connection, _):
        if isinstance(connection, sqlite3.Connection):
            connection.execute("PRAGMA secure_delete = OFF")

    sql.event.listen(sql.Engine, "connect", switch_off)
    yield
    sql.event.remove(sql.Engine, "connect", switch_off)


@pytest.mark.usefixtures("without_secure_delete")
def test_a_users_words_and_name_leave_the_disk_while_the_store_is_open(
    database_url, tmp_path, request
):
    user, kept = f"{SECRET}@example.org", set()
    with Store(database_url) as store:
        for n in range(60):
            labels = {"name": ["default", "default:kind-a", "other"][n % 3], "episode": f"e{n % 9}"}
            store.captures.add(capture(f"{SECRET} {n} " * (1 + n % 20), user=user, **labels))
            kept.add(store.captures.add(capture("kept " * n, user="bob" if n % 2 else None)))
        theirs = [{"agentId": user}, {"user": user}, {"metadata": {"userId": user}}]
        store.add([logged(f"i{n}", reply=SECRET, **whose) for n, whose in enumerate(theirs)])
        store.add([logged("other's")])

        rehearsed = ratoon.forget(user=user, database_url=database_url, dry_run=True)
        assert len(ids_in(store)) == 9 + 60 + 4
        result = ratoon.forget(user=user, database_url=database_url)

        assert (result.calls, result.imported) == (rehearsed.calls, rehearsed.imported) == (60, 3)
        assert ids_in(store) == {item.id for item in store.read()} == {*kept, "other's"}
        files = list(tmp_path.glob("store.sqlite*"))
        if result.residue:
            [(folder,)] = execute(
                database_url, "SELECT oid FROM pg_database WHERE datname = current_database()"
            )
            home = request.getfixturevalue("postgres").folder / "data" / "base" / str(folder)
            execute(database_url, "CHECKPOINT")
            assert on_disk(home.iterdir())
            execute(database_url, re.search("`(.*)`", result.residue)[1])
            execute(database_url, "CHECKPOINT")
            files = list(home.iterdir())
        assert (on_disk(files), on_disk(files, "kept"), result.failed) == (False, True, False)


def test_both_criteria_must_hold_and_what_cannot_be_judged_is_reported(store, database_url):
    for user in ("ada", *ODD):
        for name, age in (("old", 31), ("new", 29)):
            store.captures.add(capture(id=f"{name} {user!a}", user=user, time=days_ago(age)))
    undated = logged("undated", startTime=None, endTime=None)
    store.add([logged("log", start=days_ago(40)), undated, logged("damaged", start=days_ago(1))])
    damage = "UPDATE ratoon_trajectories SET record = '{' WHERE id = 'damaged'"
    run(database_url, lambda connection: connection.exec_driver_sql(damage))

    awkward = ratoon.forget(user=ODD, older_than_days=30, database_url=database_url)
    assert (awkward.calls, awkward.imported) == (len(ODD), 0)
    old = ratoon.forget(older_than_days=30, database_url=database_url)
    assert (old.calls, old.imported, old.undated) == (1, 1, 1)
    ada = ratoon.forget(user="ada", database_url=database_url)
    assert (ada.calls, ada.imported, ["'damaged'" in text for text in ada.refused]) == (
        1,
        1,
        [True],
    )
    assert ids_in(store) == {"damaged", *(f"new {user!a}" for user in ODD)}


def test_an_episodes_label_can_be_used_again_after_its_first_user_is_forgotten(store, database_url):
    for user in ("ada", "bob"):
        store.captures.add(capture(user=user, episode="chat"))
    ratoon.forget(user="ada", database_url=database_url)
    for user in ("cy", "ada", "bob", "cy"):
        store.captures.add(capture(user=user, episode="chat"))
    steps = {item.agent_id: item.step_count for item in store.read()}
    assert steps == {"ada": 1, "bob": 2, "cy": 2}


def test_the_command_needs_a_criterion_and_a_store_of_ratoons_own(cli, url, postgres, tmp_path):
    mistakes = [
        ([], 2, "--user"),
        (["--user", ""], 2, "--user: string should have at least 1 character, not ''"),
        (["--older-than-days", "0"], 2, "--older-than-days"),
        (["--user", "ada"], 1, "no store"),
        (["--user", "ada", "--database-url", babylon_database(postgres)], 2, "never deletes"),
    ]
    for flags, code, words in mistakes:
        ended = cli("forget", *flags)
        assert (ended.code, words in ended.err) == (code, True), flags
    with pytest.raises(ratoon.ConfigError, match="--user"):
        ratoon.forget(user=[], older_than_days=1)

    ratoon.import_logs(write(tmp_path / "logs.jsonl", record("a")), database_url=url)
    flags = ["forget", "--user", "bob", "--user", "ada", "--database-url", url]
    assert "Would delete" in cli(*flags, "--dry-run").out
    assert json.loads(cli(*flags, "--json").out)["imported"] == 1


def test_a_reader_that_keeps_the_words_on_disk_is_a_failure_until_it_ends(url, monkeypatch):
    monkeypatch.setattr(forgetting, "_CHECKPOINT_SECONDS", 0.01)
    with Store(url) as store, closing(sqlite3.connect("store.sqlite")) as reader:
        store.captures.add(capture(SECRET, user="ada"))
        reader.execute("BEGIN").execute("SELECT * FROM ratoon_calls").fetchall()
        assert ratoon.forget(user="ada", database_url=url).failed
        reader.rollback()
        assert not ratoon.forget(user="ada", database_url=url).failed
        assert not on_disk(Path().glob("store.sqlite*"))


def test_a_suite_loses_only_their_problems_and_can_still_be_scored(tiny_model, tmp_path):
    settings = watching.settings_for(tiny_model, tmp_path)
    where = {"database_url": settings["database_url"]}
    watching.capture(settings, 0, 34, paired=True, user="bob")
    asked = [{"role": "user", "content": SECRET}]
    watching.capture(settings, 1, 2, paired=True, user="ada", messages=asked)
    ratoon.suites("calls", save=True, task="logs", **where)
    ratoon.evaluate(suite="calls", model=tiny_model, **where)

    assert ratoon.forget(user="ada", **where).suites == {"calls": 1}

    assert not on_disk(tmp_path.glob("store.sqlite*"))
    ratoon.evaluate(suite="calls", model=tiny_model, **where)
    [suite] = ratoon.suites(**where).suites
    assert [suite.problems, *(len(each.evaluation.trials) for each in suite.runs)] == [3, 3, 3]
    ratoon.forget(user="bob", **where)
    assert not ratoon.suites(**where).suites


def test_versions_are_named_from_rounds_and_runs_with_their_descendants(tiny_model, sft, tmp_path):
    settings = watching.settings_for(tiny_model, tmp_path) | {"steps": 1}
    where = {"database_url": settings["database_url"]}
    for hour, user in enumerate(["bob", "ada", "cy"]):
        watching.capture(settings, hour, 20, user=user)
        done = watching.one_round(settings)
        ratoon.promote(done.details["version"], force=True, **where)
    trained = ratoon.train(
        task="logs", model=tiny_model, steps=1, max_tokens=2, output="first", **where
    )
    ratoon.train(**sft | {"steps": 1}, adapter="first", output="runs/second")
    ratoon.promote("runs/second", name="by-hand", force=True, **where)
    shutil.rmtree(trained.output)
    shutil.move("runs/second", "runs/moved")

    result = ratoon.forget(user="ada", **where)

    assert named(result) == ["by-hand@1", "default@2", "default@3"]
    assert [found.status for found in result.traces.versions] == ["live", "replaced", "live"]
    folders = [folder.name[:15] for folder in result.traces.run_folders]
    assert folders == ["default-round-2", "default-round-3", "moved"]


def test_a_round_whose_calls_vanish_is_named_and_does_not_hold_up_the_next(tiny_model, tmp_path):
    settings = watching.settings_for(tiny_model, tmp_path) | {"steps": 2, "save_every": 1}
    watching.capture(settings, 0, 20, user="ada")
    results = []

    def forget_and_stop(activity, done, *_):
        if activity.startswith("Testing after"):
            results.append(ratoon.forget(user="ada", database_url=settings["database_url"]))
            raise OSError("The disk is full.")

    with pytest.raises(OSError, match="full"):
        ratoon.watch(once=True, progress=forget_and_stop, **settings)

    assert results[0].traces.open_rounds == (("default", 1),)
    assert watching.one_round(settings).state == "failed"
    watching.capture(settings, 1, 20, user="bob")
    assert watching.one_round(settings).details["version"] == 1


def add_version(store, name, details=None):
    """Registers files without marks, as another tool or an earlier release leaves them."""
    folder = Path(f"adapter-{len(list(Path().glob('adapter-*')))}")
    folder.mkdir()
    for file in ("adapter_config.json", "adapter_model.safetensors"):
        (folder / file).write_text(folder.name)
    return store.registry.register(name, folder, "base", details)


def add_round(store, name, keys, **details):
    begun = store.ledger.begin(name, keys, "training", {"parent": 0, **details})
    version = add_version(store, name, {"data": {"trajectories": len(keys)}})
    store.ledger.advance(begun, "promoted", {"version": version.number}, finish=True)
    return version


def test_versions_without_marks_are_traced_by_the_ledger(store, database_url):
    store.captures.add(capture(id="hers", user="ada", time=NOON))
    sinces = [None, None, NOON - timedelta(1), NOON + timedelta(1)]
    for key, since in zip(["a", "hers", "b", "c"], sinces, strict=True):
        add_round(
            store, "default:kind-a", [key], cumulative=True, since=since and since.isoformat()
        )
    parent = add_round(store, "default", ["hers"])
    add_round(store, "default", ["d"])
    start = str(store.registry.adapter("default", parent.number))
    add_version(store, "child", {"config": {"adapter": start}})
    add_version(store, "lost", {"source": "/gone/adapter", "data": {"trajectories": 9}})

    result = ratoon.forget(user="ada", database_url=database_url)

    kinds = ["default:kind-a@2", "default:kind-a@3"]
    assert named(result) == ["child@1", "default@1", *kinds, "lost@1"]
    assert [found.name for found in result.traces.versions if not found.certain] == ["lost"]


def test_a_server_expires_only_its_own_old_calls_and_logs_the_versions(url, caplog):
    with Store(url) as store:
        for name in ("default", "default:gate", "defaults"):
            reply = "kept" if name == "defaults" else SECRET
            store.captures.add(capture(reply, id=name, name=name, time=days_ago(31)))
        store.captures.add(capture(id="new", time=days_ago(29)))
        store.add([logged("imported", start=days_ago(31))])
        add_round(store, "default", ["default"])
        with endpoint() as (upstream, _):
            with serving(upstream=upstream, database_url=url):
                pass
            assert len(ids_in(store)) == 5
            with serving(upstream=upstream, database_url=url, retention_days=30):
                eventually(lambda: "default@1" in caplog.text)
                assert not on_disk(Path().glob("store.sqlite*"))
        assert ids_in(store) == {"defaults", "new", "imported"}


def test_a_recorder_expires_calls_as_they_grow_old(url):
    with ratoon.Recorder(database_url=url, retention_days=1e-6) as recorder, Store(url) as store:
        recorder.record([{"role": "user", "content": "Hi"}], SECRET)
        eventually(lambda: not ids_in(store))
