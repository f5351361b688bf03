"""The defaults that follow from the data, the model and the hardware."""

import logging
import re
from contextlib import closing
from datetime import datetime
from types import SimpleNamespace

import pytest

import ratoon
from ratoon.backends.torch import hardware
from ratoon.core.episodes import Episode, Group, Problem, Turn
from ratoon.core.progress import no_progress
from ratoon.core.task import EventLoop
from ratoon.tasks.builder import BuildContext
from ratoon.training import fitting
from ratoon.training import run as running
from ratoon.training.settings import TrainConfig
from tests.runs import write_jsonl

LAPTOP = fitting.Capacity(tokens=600_000, width=576, on_cpu=True)
GPU = fitting.Capacity(tokens=5_000_000, width=2560, on_cpu=False)


def groups(count, length, label=None):
    """Each has this many tokens of its own, after a long prompt that all share."""
    turns = (Turn((0,) * 40, (n + 1,) * length) for n in range(count))
    return [Group(Problem("p", label=label), (Episode((turn,), ()),)) for turn in turns]


def test_the_batch_grows_with_the_rows_and_the_rate_falls_with_the_width():
    sizes = [fitting.batch_size(rows, LAPTOP) for rows in (1, 3199, 3200, 6400, 10**6)]

    assert sizes == [8, 8, 16, 32, 32]
    assert fitting.batch_size(10**6, GPU) == 128
    assert [fitting.learning_rate("muon", where) for where in (LAPTOP, GPU)] == [3e-3, 6.8e-4]


@pytest.mark.parametrize(
    ("rows", "length", "label", "capacity", "epochs"),
    [
        (100, 200, None, LAPTOP, 3),
        (2500, 200, None, LAPTOP, 1),
        (2500, 200, None, GPU, 3),
        (9000, 300, None, LAPTOP, 1),
        (100, 20, "a", LAPTOP, 8),
        (1000, 900, "a", LAPTOP, 3),
        (10_000, 25, "a", LAPTOP, 2),
    ],
)
def test_epochs_fit_the_capacity(rows, length, label, capacity, epochs):
    assert fitting.epochs(groups(rows, length, label), 8, capacity) == epochs


def test_a_test_too_large_for_the_hardware_is_sampled_and_says_so(
    sft, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(hardware, "CORE_WORK", 1.0)
    rows = [{"prompt": f"T{n}", "response": "yes"} for n in range(300)]
    settings = sft | {"eval_data": write_jsonl(tmp_path / "test.jsonl", rows)}

    assert ratoon.dry_run(**settings | {"steps": None}).config.eval_size == 200
    assert "200 of the 300 test problems" in caplog.text
    assert ratoon.dry_run(**settings).config.eval_size is None  # as a saved config has steps


def test_a_run_says_how_long_it_should_take(grpo, run, caplog):
    caplog.set_level(logging.INFO, "ratoon")

    ratoon.train(**grpo, method="sft+grpo", output=run)

    assert re.search(r"This should take .*minute.*, besides the steps of grpo", caplog.text)
    assert "At this pace, the rest of grpo" in caplog.text


def test_runs_begun_in_one_second_get_their_own_folders(sft, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(running, "datetime", SimpleNamespace(now=lambda: datetime(2026, 1, 1)))
    with closing(EventLoop()) as loop:
        runs = [
            running.Run(TrainConfig.read(sft), BuildContext(loop, no_progress)) for _ in range(2)
        ]

        assert len({run.execute().output for run in runs}) == 2
