"""A full disk or a kill, at any point, loses nothing and stops no later attempt."""

import os
import resource
import shutil
import sys
from contextlib import contextmanager

import pytest
import sqlalchemy as sql

import ratoon
from ratoon.store.database import StoreError
from ratoon.store.store import Store
from ratoon.training.checkpoints import Checkpoints
from tests.continual.watching import capture, frozen_heap, one_round, settings_for  # noqa: F401
from tests.runs import read_jsonl, repeatable_metrics, weights
from tests.store.samples import record, write

FORMATS = ["peft", "merged", "mlx", "gguf"]


@pytest.fixture
def disk(capsys, monkeypatch):
    """Lets no file grow beyond a size. Output goes to memory meanwhile."""
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    @contextmanager
    def disk(size):
        before = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)

    return disk


@contextmanager
def kills(folder):
    """Gives copies of a folder as kills would leave it: around each rename, and before a commit."""
    copies = []

    def copy(*_):
        copies.append(shutil.copytree(folder, f"{folder}-{len(copies)}"))

    def copying(rename):
        def renaming(source, target):
            copy()
            rename(source, target)
            copy()

        return renaming

    def before_commit(connection):
        if connection.connection.dbapi_connection.in_transaction:
            copy()

    folder.mkdir()
    sql.event.listen(sql.Engine, "commit", before_commit)
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(os, "rename", copying(os.rename))
            patch.setattr(os, "replace", copying(os.replace))
            yield copies
    finally:
        sql.event.remove(sql.Engine, "commit", before_commit)
    copies[:] = map(type(folder), copies)
    assert copies


def drafts(folder):
    return [*folder.rglob(".*.partial"), *folder.rglob(".*.old")]


def store_in(folder):
    return {"database_url": f"sqlite:///{folder / 'store.sqlite'}"}


@pytest.fixture(scope="module")
def short(grpo):
    return grpo | {"max_tokens": 2, "save_every": 1, "keep_checkpoints": 1, "validate_every": 0}


@pytest.fixture(scope="module")
def whole(short, tmp_path_factory):
    return ratoon.train(**short, output=tmp_path_factory.mktemp("whole") / "run").output


def assert_resumes(run, whole, settings):
    assert ratoon.train(**settings, output=run, resume=True).report.is_file()
    assert weights(run) == weights(whole)
    assert repeatable_metrics(run) == repeatable_metrics(whole)
    assert read_jsonl(run / "rollouts.jsonl") == read_jsonl(whole / "rollouts.jsonl")
    assert not drafts(run)


@pytest.mark.parametrize("size", [50, 3_000, 30_000, 100_000])
def test_a_run_that_fills_the_disk_names_the_file_and_resumes(short, whole, run, disk, size):
    with pytest.raises(ratoon.WriteError, match=f"Cannot write {run}/") as stop, disk(size):
        ratoon.train(**short, output=run)

    assert not drafts(run)
    assert ("--resume" in str(stop.value)) == (run / "config.toml").exists()
    assert_resumes(run, whole, short)


def test_a_run_resumes_after_a_kill_around_any_rename(short, whole, run):
    with kills(run) as copies:
        ratoon.train(**short, output=run)
        ratoon.train(output=run, resume=True)  # which replaces the adapter

    for copy in copies:
        assert_resumes(copy, whole, short)


def test_a_full_disk_does_not_spend_the_data_of_a_round(tiny_model, tmp_path, disk, monkeypatch):
    def save_on_a_full_disk(*arguments, save=Checkpoints.save):
        with disk(1000):
            save(*arguments)

    settings = settings_for(tiny_model, tmp_path) | {"steps": 1}
    capture(settings, 0, 40, paired=True)
    with monkeypatch.context() as patch:
        patch.setattr(Checkpoints, "save", save_on_a_full_disk)
        with pytest.raises(ratoon.WriteError):
            one_round(settings)

    done = one_round(settings)
    assert (done.number, done.details["trajectories"]) == (1, 40)
    assert done.state != "failed"


@pytest.mark.parametrize("form", FORMATS)
def test_an_export_that_fills_the_disk_leaves_nothing(sft_run, tmp_path, disk, form):
    output = tmp_path / "export"
    with pytest.raises(ratoon.WriteError, match=f"Cannot write {output}: "), disk(20_000):
        ratoon.export_adapter(sft_run.output, format=form, output=output)

    assert not list(tmp_path.iterdir())


def test_a_killed_export_is_whole_or_can_be_repeated(sft_run, tmp_path):
    with kills(tmp_path / "exports") as copies:
        done = ratoon.export_adapter(sft_run.output, output=tmp_path / "exports" / "out")

    for copy in copies:
        if not (copy / "out").exists():
            ratoon.export_adapter(sft_run.output, output=copy / "out")
        assert all((copy / "out" / f.name).read_bytes() == f.read_bytes() for f in done.files)


def assert_promotes(run, folder):
    assert ratoon.promote(run.output, force=True, **store_in(folder)).live == 1
    with Store(*store_in(folder).values()) as store:
        assert len(store.registry.versions("default")) == 1
        assert [change.action for change in store.registry.history("default")] == ["promote"]
        file = "adapter_model.safetensors"
        kept = store.registry.adapter("default", 1) / file
        assert kept.read_bytes() == (run.adapter / file).read_bytes()


def test_a_killed_promotion_can_be_repeated_and_happens_once(sft_run, tmp_path):
    with kills(tmp_path / "store") as copies:
        ratoon.promote(sft_run.output, force=True, **store_in(tmp_path / "store"))

    for copy in copies:
        assert_promotes(sft_run, copy)


def test_a_promotion_that_fills_the_disk_changes_nothing(sft_run, tmp_path, disk):
    ratoon.migrate(**store_in(tmp_path))
    size = (sft_run.adapter / "adapter_model.safetensors").stat().st_size
    with pytest.raises(StoreError, match="Cannot use the database"), disk(size):
        ratoon.promote(sft_run.output, force=True, **store_in(tmp_path))

    assert not ratoon.models(**store_in(tmp_path)).models
    assert_promotes(sft_run, tmp_path)


def test_an_adapter_that_cannot_be_unpacked_leaves_no_draft(sft_run, tmp_path, disk):
    """A server tries again at every poll."""
    with Store(*store_in(tmp_path).values()) as store:
        store.registry.register("default", sft_run.adapter, "base")
        with pytest.raises(StoreError, match="Cannot write"), disk(20_000):
            store.registry.adapter("default", 1)

    assert not drafts(tmp_path)


def test_an_import_that_fills_the_disk_keeps_whole_batches(tmp_path, disk):
    logs = write(tmp_path / "logs.jsonl", *(record(f"t{n:04}") for n in range(1500)))
    ratoon.import_logs(logs, **store_in(tmp_path / "whole"))
    size = (tmp_path / "whole" / "store.sqlite").stat().st_size

    with pytest.raises(StoreError, match="Cannot use the database"), disk(size // 2):
        ratoon.import_logs(logs, **store_in(tmp_path))

    result = ratoon.import_logs(logs, **store_in(tmp_path))
    assert (result.duplicates, result.imported, result.rejected) == (500, 1000, 0)


def test_a_simulation_that_fills_the_disk_leaves_no_torn_file(tmp_path, disk):
    with pytest.raises(ratoon.WriteError), disk(1000):
        ratoon.simulate(agent="random", episodes=1, output=tmp_path)

    assert not list(tmp_path.iterdir())
