"""What an earlier release stored opens whole."""

import json
import tarfile
from pathlib import Path

import pytest

import ratoon
from tests import judges
from tests.promises.stored import TINY, empty_home, readings
from tests.runs import metrics
from tests.serving import serving


@pytest.fixture(params=["stored-1.tar.xz"])
def stored(request):
    with empty_home() as home, tarfile.open(Path(__file__).with_name(request.param)) as archive:
        archive.extractall(home, filter="data")
        ratoon.migrate()
        yield home


def assert_holds(found, expected):
    """A later release may tell more, but nothing else."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_holds(found[key], value)
    elif isinstance(expected, list):
        for one, value in zip(found, expected, strict=True):
            assert_holds(one, value)
    else:
        assert found == (pytest.approx(expected) if isinstance(expected, float) else expected)


@pytest.mark.parametrize("stored", ["stored-1.tar.xz", "stored-2.tar.xz"], indirect=True)
def test_the_store_reads_as_it_did(stored):
    expected = json.loads((stored / "expected.json").read_text())

    assert len(expected["trajectories"]) == 27
    assert_holds(json.loads(json.dumps(readings(), default=str)), expected)


def test_a_run_resumes_from_its_checkpoint(stored, caplog):
    ratoon.train(output="runs/first", resume=True, grpo_steps=3)

    assert "--profit has no effect here" in caplog.text  # it saved the default of its release
    assert [line["step"] for line in metrics(stored / "runs" / "first")] == [1, 2, 3]


def test_the_live_version_is_scored_on_the_saved_suite_against_its_baseline(stored):
    result = ratoon.evaluate(**TINY, suite="nightly", adapter="default@live").summary()

    assert (result["n"], result["failed"]) == (6, 0)
    assert result["suite"]["runs"][-1]["over_baseline"] is not None


def test_verdicts_that_name_no_server_are_asked_for_once_more(stored):
    with judges.endpoint() as (url, _):
        first, again = (ratoon.score(judge_model="judge", judge_url=url).counts for _ in range(2))

    assert (first["cached"], again["cached"]) == (0, first["judged"])


def test_a_dump_can_be_trained_on_and_is_known_as_held_out(stored, caplog):
    ratoon.train(**TINY, task="chat", data="dump/sampled.jsonl", steps=1)

    assert "7 of the training rows are rollouts of a test" in caplog.text


def test_the_dashboard_lists_every_run(stored):
    with serving(**TINY, runs="runs") as served:
        page = served.http.get("/dashboard/", follow_redirects=True).text

    assert all(name in page for name in ("first", "sweep", "default-round-1"))
