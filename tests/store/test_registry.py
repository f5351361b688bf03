import shutil

import pytest
import sqlalchemy as sql

from ratoon.core.errors import ModelError
from ratoon.store import registry as adapters
from ratoon.store import tables
from ratoon.store.database import ConflictError, NotFoundError, StoreError
from ratoon.store.history import State
from ratoon.store.schema import Tables
from tests.store.samples import AWKWARD, at_once, run


@pytest.fixture
def adapter(tmp_path):
    """Makes a folder whose weights are the given text."""

    def make(weights):
        folder = tmp_path / f"adapter-{weights}"
        folder.mkdir(exist_ok=True)
        (folder / "adapter_config.json").write_text("{}")
        (folder / "adapter_model.safetensors").write_text(weights)
        return folder

    return make


@pytest.fixture
def versions(store, adapter):
    return {n: store.registry.register("m", adapter(str(n)), "base") for n in (1, 2, 3)}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_version_outlives_its_folder_and_keeps_its_chat_template(store, adapter, monkeypatch):
    monkeypatch.setattr(adapters, "_PART_BYTES", 2)
    folder = adapter("abcdefghijklmnopqrstuvwxyz")
    plain = store.registry.register("m", folder, "base", {"texts": AWKWARD})
    assert store.registry.register("m", folder, "base") == plain
    (folder / "ratoon-rendering.json").write_text("{}")
    assert store.registry.register("m", folder, "base").number == 2
    files = contents(folder)
    shutil.rmtree(folder)
    assert contents(store.registry.adapter("m", 2)) == files
    assert store.registry.version("m", 1).details == {"texts": AWKWARD}
    assert store.registry.adapter("m", 0) is None
    with pytest.raises(NotFoundError, match="no version 3"):
        store.registry.adapter("m", 3)


def test_an_unpacked_copy_is_mended_and_a_damaged_row_is_refused(store, adapter, database_url):
    store.registry.register("m", adapter("good"), "base")
    unpacked = store.registry.adapter("m", 1)
    for name in adapters.FILES:
        (unpacked / name).write_text("changed")
    assert contents(store.registry.adapter("m", 1)) == contents(adapter("good"))

    shutil.rmtree(unpacked)
    run(database_url, lambda c: c.execute(tables.adapters.update().values(content=b"bad")))
    with pytest.raises(StoreError, match="checksum does not hold"):
        store.registry.adapter("m", 1)
    store.registry.register("m", adapter("good"), "base")
    assert contents(store.registry.adapter("m", 1)) == contents(adapter("good"))


def test_a_pickled_or_oversized_adapter_is_refused(adapter, monkeypatch):
    folder = adapter("weights")
    monkeypatch.setattr(adapters, "MAX_BYTES", 5)
    with pytest.raises(ModelError, match="larger than"):
        adapters.read_adapter(folder)
    (folder / "adapter_model.safetensors").rename(folder / "adapter_model.bin")
    with pytest.raises(ModelError, match=r"Cannot read .*safetensors"):
        adapters.read_adapter(folder)


def test_each_rollback_is_one_step_and_never_to_a_version_that_was_rolled_back(store, versions):
    registry = store.registry
    registry.decline(versions[3], {})
    assert (registry.base("m"), registry.state("m")) == (None, State())
    registry.promote(versions[1], against=0)
    registry.promote(versions[2], against=1)
    assert registry.rollback("m").live == 1
    registry.promote(versions[3], against=1)
    began = registry.promote(versions[2], against=3, share=0.25).time
    registry.decline(versions[2], {})
    assert (registry.base("m"), registry.state("m")) == ("base", State(3, 2, 0.25, began))

    steps = [registry.rollback("m") for _ in range(3)]
    assert [(c.version, c.live, c.canary) for c in steps] == [
        (2, 3, None),
        (3, 1, None),
        (1, 0, None),
    ]
    with pytest.raises(ConflictError, match="Nothing to roll back"):
        registry.rollback("m")
    assert registry.history("other") == []


def test_a_version_that_was_live_twice_is_rolled_back_once(store, versions):
    for number, against in [(1, 0), (2, 1), (1, 2)]:
        store.registry.promote(versions[number], against=against)
    assert [store.registry.rollback("m").live for _ in range(2)] == [2, 0]


def test_the_verdict_on_a_canary_that_is_over_changes_nothing(store, versions):
    registry = store.registry
    registry.promote(versions[1], against=0, share=0.5)
    first = registry.state("m")
    registry.rollback("m")
    registry.promote(versions[1], against=0, share=0.5)
    with pytest.raises(ConflictError, match="no longer on trial"):
        registry.promote(versions[1], against=0, ends=first)
    with pytest.raises(ConflictError, match="no longer on trial"):
        registry.decline(versions[1], {}, ends=first)
    registry.decline(versions[1], {}, ends=registry.state("m"))
    assert registry.state("m") == State()


def test_of_promotions_at_once_one_wins(store, database_url, adapter):
    folders = [adapter(str(n)) for n in range(4)]

    def promote(own, n):
        return own.registry.promote(own.registry.register("m", folders[n], "base"), against=0)

    outcomes = at_once(database_url, promote, 4)
    [won] = [outcome for outcome in outcomes if not isinstance(outcome, ConflictError)]
    assert store.registry.history("m") == [won]
    assert [version.number for version in store.registry.versions("m")] == [1, 2, 3, 4]
    assert contents(store.registry.adapter("m", won.live)) == contents(folders[outcomes.index(won)])


def test_a_rollback_whose_commit_went_unanswered_is_not_made_twice(store, versions, monkeypatch):
    store.registry.promote(versions[1], against=0)
    store.registry.promote(versions[2], against=1)
    write = Tables.write
    monkeypatch.setattr(Tables, "write", lambda *given: write(*given) and write(*given))
    assert store.registry.rollback("m").live == store.registry.state("m").live == 1


def test_details_of_a_newer_format_are_refused(store, versions, database_url):
    newer = sql.text("UPDATE ratoon_versions SET details = :details")
    run(database_url, lambda c: c.execute(newer, {"details": '{"format": 2, "content": {}}'}))
    with pytest.raises(StoreError, match="newer release"):
        store.registry.versions("m")
