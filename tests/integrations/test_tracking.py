"""Weights & Biases, with its real SDK kept offline."""

import os
import sys

import pytest

import ratoon
from tests.runs import metrics


@pytest.fixture
def wandb(tmp_path, monkeypatch):
    assert os.environ["WANDB_MODE"] == "offline"
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "wandb"))
    import wandb as module

    yield module
    module.teardown()


def test_the_metrics_of_every_step_reach_the_wandb_run(wandb, sft, run):
    ratoon.train(**sft, wandb_project="sugar", wandb_run_name="second-crop", output=run)

    (log,) = run.glob("wandb/offline-run-*/*.wandb")
    recorded = log.read_bytes()
    assert b"sugar" in recorded
    assert b"second-crop" in recorded
    assert all(repr(line["train/loss"]).encode() in recorded for line in metrics(run))
    assert wandb.run is None


def test_the_databases_password_does_not_reach_wandb(wandb, sft, run, monkeypatch):
    url = "postgresql://me:hunter2@127.0.0.1:1/db"
    monkeypatch.setattr(sys, "argv", ["ratoon", "train", "--database-url", url])
    logs = {"task": "logs", "data": "examples/logs", "database_url": url, "batch_size": 1}

    ratoon.train(**sft | logs, wandb_project="sugar", output=run)
    wandb.teardown()

    assert not [p for p in run.rglob("*") if p.is_file() and b"hunter2" in p.read_bytes()]
