"""The whole loop on a tiny model: it learns, stops, keeps its best and resumes exactly."""

import signal
from dataclasses import replace
from statistics import fmean

import pytest
import torch

from ratoon.core.backend import Update
from ratoon.core.errors import RunInterruptedError
from ratoon.core.progress import no_progress
from ratoon.evaluation.results import Evaluation, Trial
from ratoon.training.algorithms.grpo import Grpo
from ratoon.training.checkpoints import Checkpoints
from ratoon.training.journal import Journal
from ratoon.training.loop import RunState, Schedule, Stage, Trainer


def open_trainer(folder, backend, validate=None, progress=no_progress):
    """A trainer that goes on from the folder's last checkpoint, if it has one."""
    folder.mkdir(exist_ok=True)
    checkpoints, state = Checkpoints(folder / "checkpoints", keep_checkpoints=1), RunState("run")
    if latest := checkpoints.latest():
        backend.load(latest.folder)
        state = RunState(**latest.state)
    return Trainer(
        backend=backend,
        state=state,
        journal=Journal(folder, state.step),
        checkpoints=checkpoints,
        save_every=100,
        validate=validate,
        progress=progress,
    )


def grpo_stage(source, steps, kl_weight=0.0, **kl):
    return Stage(
        name="grpo",
        method=Grpo(kl_weight=kl_weight, **kl),
        source=source,
        schedule=Schedule(steps, lr=1e-2),
        batch_size=2,
        update=Update(0.0),
        validate_every=1,
    )


def column(trainer, key):
    return [line[key] for line in trainer.journal.lines]


def test_reward_rises(backend, live, tmp_path):
    trainer = open_trainer(tmp_path, backend)

    trainer.run(replace(grpo_stage(live(backend), steps=25), batch_size=6))

    rewards = column(trainer, "avg_score")
    assert fmean(rewards[-3:]) > fmean(rewards[:3]) + 0.2


def test_a_run_stopped_by_a_signal_resumes_to_the_weights_of_an_unbroken_one(
    make_backend, live, tmp_path
):
    def run(name, progress=no_progress):
        trainer = open_trainer(tmp_path / name, make_backend(), progress=progress)
        trainer.run(grpo_stage(live(trainer.backend), steps=5, kl_weight=0.1, kl_target=0.01))
        return trainer

    def interrupt(activity, done, total, detail=""):
        if done == 2:
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(RunInterruptedError, match="after step 2"):
        run("broken", interrupt)
    resumed, unbroken = run("broken"), run("unbroken")

    assert resumed.state == unbroken.state
    assert column(resumed, "loss") == column(unbroken, "loss")
    torch.testing.assert_close(
        resumed.backend.parameters, unbroken.backend.parameters, atol=0, rtol=0
    )


@pytest.mark.parametrize(("metric", "best"), [("mean reward", 2), ("loss per token", 3)])
def test_the_best_validation_step_is_kept_beside_the_last(backend, live, tmp_path, metric, best):
    results = (Evaluation(metric, (Trial("only", score),)) for score in (0.5, 0.9, 0.1, 0.4))
    trainer = open_trainer(tmp_path, backend, validate=lambda: next(results))

    trainer.run(grpo_stage(live(backend), steps=4))

    assert trainer.state.best_step == best
    assert set(trainer.checkpoints.root.iterdir()) == set(
        map(trainer.checkpoints.folder, (best, 4))
    )


def test_the_kl_limit_ends_the_stage_with_a_checkpoint_and_a_warning(backend, live, tmp_path):
    trainer = open_trainer(tmp_path, backend)

    trainer.run(grpo_stage(live(backend), steps=10, kl_max=1e-3))

    saved = trainer.checkpoints.latest().state
    assert (saved["step"], saved["updates"], saved["stopped_early"]) == (2, 1, True)
    assert "--kl-max" in saved["warnings"]["grpo/stopped"]


def test_a_run_that_cannot_learn_says_so_once_and_logs_no_loss(backend, live, tmp_path, caplog):
    trainer = open_trainer(tmp_path, backend)

    trainer.run(grpo_stage(live(backend, temperature=0), steps=4))

    assert caplog.text.count("All groups are tied") == 1
    assert column(trainer, "loss") == [None] * 4
    assert trainer.state.updates == 0
