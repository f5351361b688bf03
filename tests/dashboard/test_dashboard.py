"""What the dashboard's pages say."""

import os
import re

import pytest

import ratoon
from ratoon.dashboard.pages import MAX_TEXT_CHARS, PAGE_SIZE
from ratoon.dashboard.run_folders import IDLE_SECONDS
from ratoon.evaluation.verdicts import CanaryTest
from ratoon.serve.routing import Contender, Lineup
from ratoon.store.history import with_versions
from ratoon.store.store import Store
from tests.dashboard.dashboards import (
    Reader,
    add_comparison,
    add_suite,
    add_version,
    begin_run,
    episode,
    group,
    make_step,
)
from tests.runs import contents

SECTIONS = ["/", "/kinds", "/windows", "/models", "/comparisons", "/suites"]


def test_with_nothing_to_show_each_page_gives_a_command_and_nothing_is_created(reader, tmp_path):
    commands = [re.search(r"ratoon (\w+)", reader.read(path))[1] for path in SECTIONS]

    assert commands == ["train", "serve", "import", "promote", "compare", "suites"]
    assert not any(tmp_path.iterdir())


def test_a_real_run_is_shown_with_its_promotion_and_left_as_it_is(grpo, runs, local, reader):
    result = ratoon.train(**grpo, output=runs / "first")
    url = f"sqlite:///{local.name}"
    eval_set = {name: grpo[name] for name in ("task", "data", "reward", "max_tokens")}
    ratoon.promote(runs / "first", force=True, database_url=url, **eval_set)
    before = contents(runs)

    assert "finished 2 of 2" in reader.read("/")
    page = reader.read("/", "first")
    assert result.evidence.conclusion in page
    assert "Mean reward" in page
    assert "group 0 · 4 rollouts" in reader.read("/", "first", "Rollouts")
    model = reader.link("/models", "default")
    assert "promote default@1 forced" in reader.read(model)
    assert reader.read(model, "first") == page
    assert "default@1 against default@0 (base model)" in reader.read(model, "comparison 1")
    assert contents(runs) == before


def test_runs_of_a_sweep_are_found_and_one_that_has_long_been_silent_is_idle(reader, runs):
    make_step(begin_run(runs / "sweep" / "trader"), 0.5)
    make_step(begin_run(runs / "old"), 0.5)
    for path in (runs / "old").iterdir():
        os.utime(path, (0, path.stat().st_mtime - IDLE_SECONDS - 1))

    assert re.search("sweep/trader .* training 1 of 4 .* old .* idle 1 of 4", reader.read("/"))


@pytest.mark.parametrize(
    ("file", "text", "told"),
    [
        ("config.toml", "= 1", "not valid TOML"),
        ("run.json", "[1", "run.json is damaged"),
        ("run.json", "{}", "version"),
        ("run.json", '{"version": 99}', "newer Ratoon"),
        ("evaluations/grpo.json", "{", "is damaged"),
    ],
)
def test_a_damaged_run_says_so_and_keeps_its_curves(reader, runs, file, text, told):
    begin_run(runs / "whole")
    make_step(begin_run(runs / "broken"), 0.625)
    (runs / "broken/evaluations").mkdir()
    for name in (file, "evaluations/start.json"):
        (runs / "broken" / name).write_text(text)

    assert "No steps yet" in reader.read("/", "whole")
    assert re.search(f"damaged .*{told}.* Mean reward 0.625", reader.read("/", "broken"))


def test_a_group_has_its_prompt_once_and_its_rollouts_from_best_to_unscored(reader, runs):
    episodes = [
        episode("rye", None, error="the judge timed out"),
        episode("oats", -1.0, taste=0.25),
        *[episode("rice", 2.0, taste=0.75, speed=8.0)] * 2,
    ]
    make_step(begin_run(runs / "a"), 1.0, group(*episodes))

    page = reader.read("/", "a", "Rollouts")

    assert page.count("Which crop?") == 1
    assert page.endswith(
        "2 +1 2 alike taste 0.75 speed 8 assistant rice "
        "-1 -2 taste 0.25 speed \N{EN DASH} assistant oats "
        "No score taste \N{EN DASH} speed \N{EN DASH} the judge timed out assistant rye"
    )


def test_every_group_is_within_reach_and_damage_and_clipping_are_told(reader, runs):
    journal = begin_run(runs / "a")
    make_step(journal, 0, *(group(episode("x", 0.0), problem=f"q{n}") for n in range(18)))
    with (runs / "a/rollouts.jsonl").open("a") as file:
        file.write('{"step": 2, "group": 0, "reward": "high"}\n')
    make_step(journal, 0, group(episode("y" * (MAX_TEXT_CHARS + 7), 1.0), problem="long"))

    last = reader.link("/", "a", "Rollouts")

    assert "y [and 7 more characters]" in reader.read(last)
    assert "rollouts.jsonl that are left out here: 1." in reader.read(last)
    assert "q15 · group 15" in reader.read(last, *["Previous group"] * 3)
    assert "q1 · group 1" in reader.read(last, "Previous step", "Next group")
    assert reader.read(last.replace("step=2", f"step={10**30}")) == reader.read(last)


def test_models_and_evidence_come_from_either_database(database_url, runs, tmp_path):
    with Store(database_url) as store:
        first, second = (add_version(store, "bot/1", tmp_path / "adapter") for _ in range(2))
        store.registry.promote(first, against=0)
        lost = {"role": "canary", "against": 1, "verdict": "worse", "difference": -0.25}
        store.registry.decline(second, {"reasons": ["It breaks the format."], "evidence": [lost]})
        store.registry.promote(second, against=1, share=0.5)
        add_comparison(store, error="timed out")
        add_suite(store, "nightly", [0.2, 0.4, 0.6])
        reader = Reader(store, runs)

        model = reader.read("/models", "bot/1")
        assert "bot/1 tiny bot/1@1 bot/1@2 for 50% of users 2 canary" in reader.read("/models")
        assert re.search("Live: bot/1@1 · Canary: bot/1@2 for 50% .*@2 canary .*@1 live", model)
        assert re.search(
            "canary bot/1@2 .* decline bot/1@2 It breaks the format. .* promote", model
        )
        assert "worse -0.25 on users against bot/1@1" in model
        assert re.search(r"new against old better \+0.2999 \(", reader.read("/comparisons"))
        assert "1 of 201 p: timed out 0.25, 0.75" in reader.read("/comparisons", "new")
        assert "Last 3 runs: improving" in reader.read("/suites")
        assert re.search(
            r"3 tiny \(base model\) \+0.3998 .* is the baseline", reader.read("/suites", "nightly")
        )

        add_suite(store, "nightly", [0.1])
        assert "runs: 4" in reader.read("/suites")
        assert "runs: 4" in reader.read("/suites", "nightly")


def test_the_servers_own_lineup_is_shown_with_its_canarys_test_and_its_trouble(reader):
    assert "answers as default Live default@0 (base model) Canary None" in reader.read("/models")
    test = CanaryTest((0, 1))
    for n in range(60):
        test.add(f"u{n}", n % 2, canary=bool(n % 2))

    reader.router.lineup = Lineup(Contender(None, "small"), Contender(None, "large"), 0.5)
    reader.router.evidence = with_versions(test.summary(), "small", "large")
    reader.router.problem = "The store is away."

    page = reader.read("/models")
    assert re.search("The store is away.* Live small Canary large for 50% of users", page)
    assert re.search(
        r"\+1 better .* large mean reward 1 from 12 users .* small mean reward 0", page
    )


def test_long_lists_are_paged_and_a_damaged_record_spoils_only_its_row(reader, local, runs):
    for n in range(PAGE_SIZE + 1):
        add_comparison(local, b=f"model-{n}")
        begin_run(runs / f"run-{n}")
    local.evidence.add_comparison({"version": 1})
    local.evidence.add_suite("broken", {"version": 1})
    add_suite(local, "whole", [0.5])

    first, second = reader.read("/comparisons"), reader.read("/comparisons", "Next")

    assert "is damaged" in first
    assert re.findall(r"model-(\d+)", first + second) == list(map(str, range(PAGE_SIZE, -1, -1)))
    assert reader.read("/comparisons?page=999") == second
    assert [reader.read("/", *way).count("run-") for way in ([], ["Next"])] == [PAGE_SIZE, 1]
    assert re.search("broken .*is damaged.* whole chat", reader.read("/suites"))


@pytest.mark.parametrize(
    ("path", "status"),
    [
        ("/runs/a", 404),
        ("/runs/..%2Foutside", 404),
        ("/runs/%00/rollouts", 404),
        ("/static/live.js", 404),
        ("/openapi.json", 404),
        ("/model?name=%00%ff", 404),
        ("/suite?name=none", 404),
        ("/kind?name=%00", 404),
        ("/window?id=%00%ff", 404),
        ("/cohort?window=w&origin=imported", 404),
        ("/cohort?window=w&origin=elsewhere", 400),
        ("/trajectory?id=%00", 404),
        (f"/comparisons/{10**30}", 404),
        ("/comparisons/first", 400),
        ("/?page=0", 400),
        ("/model", 400),
    ],
)
def test_no_address_names_a_file_and_a_bad_one_gets_a_page(reader, runs, path, status):
    begin_run(runs / "a")
    begin_run(runs.with_name("outside"))

    answer = reader.get(path)

    assert (answer.status_code, answer.headers["Content-Type"][:9]) == (status, "text/html")
    assert "default-src 'none'" in answer.headers["Content-Security-Policy"]


def test_it_only_reads_and_sends_a_page_again_only_once_that_has_changed(reader, runs):
    known = {"If-None-Match": reader.get("/").headers["ETag"]}

    assert {reader.http.post(f"/dashboard{path}").status_code for path in SECTIONS} == {405}
    assert reader.get("/", headers=known).status_code == 304
    begin_run(runs / "a")
    assert reader.get("/", headers=known).status_code == 200
