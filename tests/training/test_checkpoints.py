"""Checkpoints are whole or absent, and only the useful ones stay."""

import json

import pytest

from ratoon.core.errors import RunError
from ratoon.training.checkpoints import MANIFEST, Checkpoints


class Weights:
    """The part of a backend that a checkpoint needs."""

    def save(self, folder):
        (folder / "weights").write_text("all of them")


@pytest.fixture
def checkpoints(tmp_path):
    return Checkpoints(tmp_path / "checkpoints", keep_checkpoints=2)


def save(checkpoints, *steps, best=None):
    for step in steps:
        checkpoints.save(step, Weights(), {"step": step}, best)


def names(checkpoints):
    return sorted(path.name for path in checkpoints.root.iterdir())


def test_the_last_few_and_the_best_are_kept_until_a_better_one_comes(checkpoints):
    save(checkpoints, 1, 2, 3, 4, 5, best=2)
    assert names(checkpoints) == ["step-000002", "step-000004", "step-000005"]

    save(checkpoints, 6, best=6)
    assert names(checkpoints) == ["step-000005", "step-000006"]


def test_a_new_run_has_no_checkpoint(checkpoints):
    assert checkpoints.latest() is None


def test_a_save_that_fails_halfway_publishes_nothing_and_removes_nothing(checkpoints):
    class DiskFull(Weights):
        def save(self, folder):
            super().save(folder)
            assert checkpoints.latest().state == {"step": 2}  # what a kill here would leave
            raise OSError("No space left on device")

    save(checkpoints, 1, 2)

    with pytest.raises(OSError, match="No space"):
        checkpoints.save(3, DiskFull(), {"step": 3}, None)

    assert names(checkpoints) == ["step-000001", "step-000002"]


@pytest.mark.parametrize("name", ["weights", MANIFEST])
@pytest.mark.parametrize("damage", ["missing", "cut short"])
def test_a_half_written_checkpoint_is_passed_over_and_can_be_written_again(
    checkpoints, caplog, name, damage
):
    save(checkpoints, 1, 2)
    path = checkpoints.folder(2) / name
    if damage == "missing":
        path.unlink()
    else:
        path.write_bytes(path.read_bytes()[:5])

    assert checkpoints.latest().state == {"step": 1}
    assert "step-000002 is incomplete" in caplog.text

    save(checkpoints, 2)
    assert checkpoints.latest().state == {"step": 2}


def test_a_checkpoint_of_a_newer_format_is_refused_and_not_passed_over(checkpoints):
    save(checkpoints, 1, 2)
    (checkpoints.folder(2) / MANIFEST).write_text(json.dumps({"version": 99}))

    with pytest.raises(RunError, match="newer Ratoon"):
        checkpoints.latest()


def test_a_kill_while_the_only_checkpoint_is_replaced_does_not_lose_it(checkpoints):
    save(checkpoints, 1)
    checkpoints.folder(1).rename(checkpoints.root / ".step-000001.old")
    (checkpoints.root / ".step-000001.partial").mkdir()

    assert checkpoints.latest().state == {"step": 1}
    save(checkpoints, 2)
    assert names(checkpoints) == ["step-000001", "step-000002"]
