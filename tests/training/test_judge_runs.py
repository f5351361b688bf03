"""Runs whose judge stops working, or is replaced."""

import pytest

import ratoon
from tests.formats.samples import episode, step
from tests.judges import completion, endpoint
from tests.runs import metrics, write_jsonl


@pytest.fixture
def judged(tmp_path):
    rows = [
        episode(f"t{n}", [step(llmCalls=[{"userPrompt": f"Q{n}", "response": "y"}])], windowId=n)
        for n in "abcdef"
    ]
    logs = {"task": "logs", "data": write_jsonl(tmp_path / "logs.jsonl", rows), "max_tokens": 4}
    store = f"sqlite:///{tmp_path / 'store'}"
    return logs | {"offline": "resample", "judge_model": "m", "database_url": store}


def test_a_suite_compares_only_the_runs_of_one_judge(judged, tiny_model):
    def scored_by(url):
        store = judged["database_url"]
        return ratoon.evaluate(
            suite="s", model=tiny_model, judge_url=url, database_url=store
        ).history

    with endpoint() as (first, _), endpoint() as (second, _):
        ratoon.suites("s", save=True, **judged, judge_url=first)
        *_, same, other = map(scored_by, (first, first, second))

    assert same.gain(same.runs[1]).gain.value == 0
    assert other.baseline is other.runs[2]
    assert other.standing(other.runs[0]) == "is not compared: the judge has changed since"


def test_a_rubric_ranks_logs_too_and_a_dry_run_counts_the_calls(judged, tiny_model):
    settings = judged | {"rubric": "Be brief.", "min_agents": 1}
    with endpoint() as (url, requests):
        planned = ratoon.dry_run(
            **settings, judge_url=url, model=tiny_model, steps=2, batch_size=3, group_size=4
        )
        for name in ("task", "offline", "max_tokens"):
            del settings[name]
        ratoon.score(**settings, judge_url=url)

    tests = 2 * planned.problems["test"] + planned.problems["validation"]
    assert planned.judge_calls == 1 + 2 * 3 + tests
    assert len(requests) == 6
    assert all(request["messages"][0]["content"].endswith("\n\nBe brief.") for request in requests)


def test_a_spent_quota_ends_a_run_with_a_checkpoint_that_resumes(sft, judged, run):
    settings = sft | judged | {"group_size": 2, "steps": 2, "batch_size": 1}

    def until_the_first_step(request):
        if (run / "metrics.jsonl").exists() and metrics(run):
            return 429, {"error": {"message": "Pay.", "code": "insufficient_quota"}}
        return completion(request)

    with (
        endpoint(until_the_first_step) as (url, _),
        pytest.raises(ratoon.ServiceError, match=r"is spent.\nStep 1 has a checkpoint.*--resume"),
    ):
        ratoon.train(**settings, judge_url=url, output=run)
    with endpoint() as (url, _):
        ratoon.train(output=run, resume=True, judge_url=url)

    assert [line["step"] for line in metrics(run)] == [1, 2]
