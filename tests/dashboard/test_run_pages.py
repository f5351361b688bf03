"""What the pages on runs say, of real runs where the run itself must record something."""

import html
import json
import logging
import re
import shutil
import signal
import tarfile
from pathlib import Path

import pytest
from fastapi.testclient import TestClient

import ratoon
from ratoon.core.seeds import fingerprint
from ratoon.dashboard.app import dashboard_app
from ratoon.dashboard.pages import PAGE_SIZE
from ratoon.dashboard.runs import MAX_OVERLAID, RunPages
from tests.dashboard.dashboards import begin_run, make_step
from tests.dashboard.run_samples import always_responding, finish_run
from tests.runs import code, contents, write_jsonl

KEY = "sk-not-to-be-saved"


def as_text(page):
    body = page.partition("<main")[2].partition("</main>")[0]
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", f"<{body}")).split())


class Pages:
    def __init__(self, runs):
        self.http = TestClient(dashboard_app(RunPages(runs).routes()))

    def read(self, path, **query):
        return as_text(self.http.get(path, params=query).raise_for_status().text)

    def run(self, name, below="", **query):
        return self.read(f"/runs/{fingerprint(name)}{below}", **query)


@pytest.fixture
def pages(runs):
    return Pages(runs)


def test_every_warning_is_on_the_pages_and_in_the_report(grpo, runs, pages, caplog):
    def rewarding(messages, reply, row):
        logging.getLogger("ratoon.own").warning("The key %s is old.", KEY)
        return sum(reply.encode()) % 101

    settings = grpo | {"reward": rewarding, "steps": 8, "kl_max": 1e-9, "dpo_lr": 0.5}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SHOP_API_KEY", KEY)
        result = ratoon.train(**settings, output=runs / "a")

    logged = {r.message.replace(KEY, "***") for r in caplog.records if r.levelname == "WARNING"}
    assert {*result.warnings} == logged
    assert all(re.search(text, str(logged)) for text in ("No effect", "--kl-max", "cut off"))
    for page in (pages.run("a"), as_text(result.report.read_text())):
        assert all(warning in page for warning in logged)
    assert "ended early, at step 2 of 8" in pages.run("a")
    assert "ended early 2 of 8" in pages.read("/")
    assert f"Warnings: {len(logged)}" in pages.read("/")
    assert KEY.encode() not in b"".join(contents(runs).values())
    assert pages.http.get(f"/runs/{fingerprint('a')}/report.html").text == result.report.read_text()


def test_a_failed_run_gives_its_error_and_says_how_few_made_its_mean(
    grpo, runs, pages, monkeypatch
):
    monkeypatch.setenv("SHOP_TOKEN", KEY)
    calls = []

    def breaking(messages, reply, row):
        calls.append(reply)
        if len(calls) > 1 + 6 + 3:  # the trial, the first test and three episodes
            raise ValueError(f"the shop refused {KEY}")
        return 1.0

    with pytest.raises(ratoon.TaskError):
        ratoon.train(**grpo | {"reward": breaking, "steps": 1}, output=runs / "a")

    page = pages.run("a")
    assert re.search(r"failed after step 1\. .*the shop refused \*\*\*.* --resume", page)
    assert "Mean reward 1 The last is from only the 38% of episodes with a score." in page
    assert "mean reward 1 from the 3 with a score" in pages.run("a", "/rollouts")
    assert re.search("the shop refused .* failed 1 of 1", pages.read("/"))
    assert KEY.encode() not in b"".join(contents(runs).values())


def test_a_run_is_stopped_killed_resumed_and_extended(grpo, runs, pages):
    seen = {}

    def stopping(activity, done, total, detail=""):
        if activity.startswith("Training") and not done:
            shutil.copytree(runs / "a", runs / "killed")  # as SIGKILL would leave it
            signal.raise_signal(signal.SIGTERM)

    def looking(activity, *_):
        seen[activity] = pages.run("a")

    settings = grpo | {"output": runs / "a", "dpo_lr": 0.5}
    with pytest.raises(ratoon.RunInterruptedError):
        ratoon.train(**settings, progress=stopping)

    assert "stopped after step 1. " in pages.run("a")
    assert f"ratoon train --output {runs / 'a'} --resume" in pages.run("a")
    assert "Signal again" not in pages.run("a")
    assert "stopped before its first step. " in pages.run("killed")

    first = ratoon.train(output=runs / "a", resume=True)
    assert first.evidence.conclusion in pages.run("a")

    longer = ratoon.train(output=runs / "a", resume=True, steps=3, progress=looking)
    assert seen["Testing after grpo"].startswith("a training ")
    assert not any(re.search("went from|Paired gain|the report", page) for page in seen.values())
    assert longer.evidence.conclusion in pages.run("a")
    assert {*first.warnings} <= {*longer.warnings}


def test_a_model_with_one_answer_is_set_beside_chance_with_all_its_wrong_cases(runs, pages):
    finish_run(runs / "a", always_responding(per_label=15))

    page = pages.run("a")

    assert "Better, but not measurably above the simplest rule: balanced accuracy" in page
    assert "would score 33.3%. The model answers 'RESPOND' every time." in page
    assert "Wrong cases: 30 of 45 · 45 before training" in page
    assert "IGNORE 15 15 15 STOP 15 15 15 RESPOND 15 15 0" in page
    assert "Is STOP 4 for me? Label STOP Before mumble After RESPOND" in page
    shown = [text.count("After RESPOND") for text in (page, pages.run("a", page=2))]
    assert shown == [PAGE_SIZE, 30 - PAGE_SIZE]
    assert pages.run("a", label="RESPOND", before=1).count("Label RESPOND") == 15
    assert "better, but not measurably above the simplest rule" in pages.read("/")
    assert as_text((runs / "a/report.html").read_text()).count("Before mumble After RESP") == 30 + 4


def test_both_of_an_agents_separate_calls_are_shown(grpo, runs, pages):
    async def agent(problem, policy):
        plan = [{"role": "user", "content": "Make a plan"}]
        first = await policy(plan)
        await policy([{"role": "user", "content": "Now act"}])
        await policy([*plan, first.message, {"role": "user", "content": "Sure?"}])
        return sum(first.text.encode()) % 7

    settings = {name: grpo[name] for name in grpo.keys() - {"data", "reward"}}
    result = ratoon.train(**settings | {"task": agent, "steps": 1}, eval_size=2, output=runs / "a")

    for page in (pages.run("a", "/rollouts"), pages.run("a"), as_text(result.report.read_text())):
        assert re.search("Now act.* 1 of 2 .* 2 of 2 .*Make a plan.*Sure", page)


def test_the_worst_chats_are_shown_with_their_history_as_the_prompt(sft, runs, pages, tmp_path):
    def chat(n):
        turns = [f"Hello {n}", "Good day", f"Question {n}", "yes" if n % 4 else "qZ#9" * 5]
        roles = ["user", "assistant"] * 2
        messages = [{"role": r, "content": t} for r, t in zip(roles, turns, strict=True)]
        messages[1]["weight"] = 0
        return {"messages": messages}

    data = write_jsonl(tmp_path / "a.jsonl", map(chat, range(101, 120, 2)))
    test = write_jsonl(tmp_path / "b.jsonl", map(chat, range(1, 16)))
    result = ratoon.train(**sft | {"data": data, "steps": 8}, eval_data=test, output=runs / "a")

    for page in (pages.run("a"), as_text(result.report.read_text())):
        worst = re.findall(r"Good day user Question (\d+) In the data .*? After (\w+)", page)[:3]
        assert sorted(worst) == [(n, "assistant") for n in ("12", "4", "8")]


def test_the_parts_of_a_weighted_reward_add_up(grpo, runs, pages):
    rewards = [f"{code('constant')}:0.5", f"{code('checksum')}:2"]
    ratoon.train(**grpo | {"reward": rewards, "steps": 1}, output=runs / "a")

    line = json.loads((runs / "a/rollouts.jsonl").read_text().splitlines()[0])
    part = line["parts"]["checksum"]
    page = pages.run("a", "/rollouts").replace("\N{MULTIPLICATION SIGN}", "*")
    assert f"constant 1 * 0.5 = 0.5 checksum {part:.3g} * 2 = {line['reward'] - 0.5:.3g}" in page
    assert "the rest" not in page
    assert "Reward: constant 1 Before its weight of 0.5." in pages.run("a")


def test_settings_are_sorted_and_runs_are_overlaid_with_those_that_differ(runs, pages):
    for number in range(MAX_OVERLAID + 1):
        make_step(begin_run(runs / f"r{number}", steps=4 + number), number / 10)
    keys = [fingerprint(f"r{number}") for number in range(MAX_OVERLAID + 1)]

    changed, others = pages.run("r0").partition("and machine")[2].split("Left at their defaults")
    two = pages.http.get("/overlay", params={"run": keys[:2]}).text
    drawn = json.loads(html.unescape(re.search('data-chart="(.*?)"', two)[1]))

    assert changed.startswith(" grpo_steps 4 method grpo model tiny")
    assert others.index(" clip_eps ") < others.index(" lr_scheduler ") < others.index(" seed ")
    assert "Settings that differ Setting r0 r1 grpo_steps 4 5 Stage grpo" in as_text(two)
    assert {each["name"]: each["points"] for each in drawn["lines"]} == {
        "r0": [[1, 0]],
        "r1": [[1, 0.1]],
    }
    assert "Runs left out: 1." in pages.read("/overlay", run=keys)
    assert "Choose two runs or more" in pages.read("/overlay")
    assert pages.http.get("/overlay?run=none").status_code == 404


def test_runs_that_met_other_problems_are_said_not_to_compare(runs, pages):
    for name, size in {"a": 3, "b": 3, "c": 4}.items():
        finish_run(runs / name, always_responding(size))

    alike, unlike = (pages.read("/overlay", run=[*map(fingerprint, two)]) for two in ("ab", "ac"))

    assert "do not compare" not in alike
    assert "do not compare" in unlike


def test_the_first_releases_runs_open_whole(tmp_path):
    with tarfile.open(Path(__file__).parents[1] / "promises/stored-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    pages = Pages(tmp_path / "runs")

    assert "damaged" not in pages.read("/")
    assert re.search(
        "first finished .* the report .* went from .* Before .* After ", pages.run("first")
    )
    assert "group 0" in pages.run("first", "/rollouts")
