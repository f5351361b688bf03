"""A dump can be trained on, and training on a suite's own rollouts is noticed."""

import shutil

import pytest

import ratoon
from tests.runs import code, read_jsonl, write_jsonl

TASK = {"task": code("counting"), "eval_size": 12, "samples": 6, "max_tokens": 4}


@pytest.fixture(scope="module")
def model(tiny_model):
    return {"model": tiny_model, "precision": "float32"}


@pytest.fixture(scope="module")
def suite(tmp_path_factory):
    """Of problems that are only a seed, so that nothing but a dumped row's mark can name them."""
    where = {"database_url": f"sqlite:///{tmp_path_factory.mktemp('store') / 'store.sqlite'}"}
    ratoon.suites("nightly", save=True, **TASK, **where)
    return {"suite": "nightly", **where}


@pytest.fixture(scope="module")
def dump(suite, model, tmp_path_factory):
    return ratoon.evaluate(**suite, **model, dump=tmp_path_factory.mktemp("dump")).dump


@pytest.fixture
def train(model, tmp_path):
    def train(name, **settings):
        short = {"task": "chat", "steps": 1, "max_tokens": 2, "output": tmp_path / name}
        return ratoon.train(**short | model | settings)

    return train


@pytest.mark.parametrize(("file", "method"), [("supervised", "sft"), ("preferences", "dpo")])
def test_training_on_a_suites_dump_is_said_then_and_whenever_the_suite_is_scored(
    dump, suite, model, train, tmp_path, caplog, file, method
):
    rows = read_jsonl(dump.folder / f"{file}.jsonl")
    run = train("run", data=write_jsonl(tmp_path / "renamed.jsonl", rows), method=method)
    adapter = shutil.copytree(run.adapter, tmp_path / "elsewhere")

    scored = ratoon.evaluate(**suite, **model, adapter=adapter)

    assert (len(rows), run.refused) == (dump.rows[file], ())
    assert "rollouts of the suite nightly" in run.warnings[0]
    assert "rollouts of the suite nightly" in run.report.read_text()
    assert f"trained on {scored.trained_on} of these 12 problems" in caplog.text
    latest = scored.history.runs[-1]
    assert 0 < latest.trained_on < 12  # the run held some out
    assert latest not in scored.history.fair_runs
    assert scored.summary()["suite"]["runs"][-1]["over_baseline"] is None
    with pytest.raises(ratoon.ConfigError, match="cannot be its --baseline"):
        ratoon.evaluate(**suite, **model, adapter=adapter, baseline=True)


def test_weights_trained_further_remember_and_reset_ones_do_not(dump, suite, model, train, chats):
    first = train("first", data=dump.folder / "supervised.jsonl")
    checkpoint = next((first.output / "checkpoints").glob("step-*"))

    further = train("further", data=chats, adapter=checkpoint)
    reset = train("reset", data=chats, adapter=checkpoint, reset_adapter=True)

    assert ratoon.evaluate(**suite, **model, adapter=further.adapter).trained_on > 0
    assert ratoon.evaluate(**suite, **model, adapter=reset.adapter).trained_on == 0


def test_a_dump_of_the_training_problems_leaves_the_suite_unseen(suite, model, train, tmp_path):
    ratoon.evaluate(**TASK, **model, split="train", dump=tmp_path / "dump")

    run = train("run", data=tmp_path / "dump" / "supervised.jsonl")

    assert not run.warnings
    assert ratoon.evaluate(**suite, **model, adapter=run.adapter).trained_on == 0


def test_a_damaged_record_of_training_is_an_error_and_not_a_clean_slate(sft_run, suite, tmp_path):
    adapter = shutil.copytree(sft_run.adapter, tmp_path / "adapter")
    (adapter / "trained_on.json").write_text('{"version": 1, "marks": ')

    with pytest.raises(ratoon.ModelError, match=r"trained_on\.json is damaged"):
        ratoon.evaluate(**suite, adapter=adapter)
