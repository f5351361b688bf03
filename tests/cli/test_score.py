import json
import runpy
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from tests.judges import completion, endpoint

EXAMPLES = Path(__file__).parents[2] / "examples"
LOGS = EXAMPLES / "logs"


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)


@pytest.fixture
def score(cli):
    def score(*flags):
        finished = cli("score", "--json", *flags)
        assert finished.code == 0, finished.err
        return json.loads(finished.out)

    return score


def write_cohort(pnls, name="t{}"):
    steps = [{"stepNumber": 0, "action": {"actionType": "wait", "success": True}}]
    rows = [
        {"trajectoryId": name.format(n), "agentId": f"a{n}", "windowId": "w", "finalPnL": pnl}
        for n, pnl in enumerate(pnls)
    ]
    Path("logs.jsonl").write_text("\n".join(json.dumps(row | {"steps": steps}) for row in rows))
    return "logs.jsonl"


def test_the_example_logs_are_what_their_script_writes(tmp_path):
    runpy.run_path(str(EXAMPLES / "make_logs.py"))["write_logs"](tmp_path)
    written, kept = ({f.name: f.read_text() for f in d.iterdir()} for d in (tmp_path, LOGS))
    assert written == kept


@pytest.mark.parametrize(
    ("archetype", "agent"),
    [("trader", "careful"), ("degen", "reckless"), ("Social_Butterfly", "chatty")],
)
def test_each_role_rewards_its_own_agent_most(score, archetype, agent):
    cohorts = score("--data", LOGS, "--archetype", archetype)["cohorts"]
    totals = Counter()
    for cohort in cohorts:
        totals.update({member["agent_id"]: member["reward"] for member in cohort["trajectories"]})
    assert max(totals, key=totals.get) == agent


def test_scoring_loads_no_torch_and_works_in_a_running_loop():
    program = f"""
import asyncio, sys
from ratoon.commands.score import score
async def notebook():
    print(len(score(data={str(LOGS)!r}).cohorts), "torch" in sys.modules)
asyncio.run(notebook())
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "12 False\n"


def test_by_default_outcomes_rank_and_the_rule_parts_are_shown_too(score):
    result = score("--data", write_cohort([1, None, 5, 1, -2]))
    members = result["cohorts"][0]["trajectories"]
    ranked = [(member["rank"], member["reward"]) for member in members]
    assert ranked == [(1, 5), (2, 1), (2, 1), (4, -2), (None, None)]
    assert members[0]["parts"].keys() >= {"profit", "pnl", "behaviour"}
    assert (result["method"], result["archetype"]) == ("outcome", "default")
    assert not Path(".ratoon").exists()


def test_the_store_gives_the_same_scores_as_the_files(cli, score, database_url):
    assert cli("import", LOGS, "--database-url", database_url).code == 0
    with endpoint() as (url, _):
        judge = ["--judge-model", "m", "--judge-url", url]
        first = score("--database-url", database_url, *judge)
        again = score("--data", LOGS, "--database-url", database_url, *judge)
    assert first["cohorts"] == again["cohorts"]
    assert (first["cached"], again["cached"]) == (0, 12)
    assert not Path(".ratoon").exists()


def test_verdicts_on_files_are_kept_by_model_and_temperature(score):
    with endpoint() as (url, requests):
        flags = ["--data", write_cohort([1, 2]), "--judge-url", url, "--judge-model"]
        runs = [["m"], ["m"], ["other"], ["m", "--judge-temperature", "0.5"]]
        results = [score(*flags, *run) for run in runs]
    assert [result["cached"] for result in results] == [0, 1, 0, 0]
    assert len(requests) == 3
    best = results[1]["cohorts"][0]["trajectories"][0]
    assert (best["id"], best["reward"], best["parts"]["judge"]) == ("t0", 0.49, 0.49)


def test_another_model_behind_the_same_name_gets_no_old_verdicts(score):
    flags = ["--data", write_cohort([1, 2]), "--judge-model", "m", "--judge-url"]
    listed = [{"id": "small.gguf", "created": 1}]
    with endpoint(models=listed) as (first, _), endpoint(models=listed) as (second, _):
        assert [score(*flags, url)["cached"] for url in (first, second)] == [0, 0]
        listed[0]["created"] = 2
        assert score(*flags, first)["cached"] == 1
        listed[0]["id"] = "large.gguf"
        assert score(*flags, first)["cached"] == 0


def test_a_group_without_a_verdict_is_not_ranked_by_its_profit(score):
    def evading_one(request):
        evasive = {"choices": [{"message": {"content": "They all did well."}}]}
        return (200, evasive) if "777" in request["messages"][1]["content"] else completion(request)

    lines = Path(write_cohort([1, 2, 777, 3])).read_text().splitlines()
    lines[2:] = [line.replace('"w"', '"x"') for line in lines[2:]]
    Path("logs.jsonl").write_text("\n".join(lines))
    with endpoint(evading_one) as (url, _):
        result = score("--data", "logs.jsonl", "--judge-model", "m", "--judge-url", url)
    rewards = [[one["reward"] for one in cohort["trajectories"]] for cohort in result["cohorts"]]
    assert (rewards, result["failures"]) == ([[0.49, 0.48], [None, None]], 1)


def test_a_wrong_key_is_an_error(cli):
    with endpoint(lambda _: (401, {"error": {"message": "Bad key"}})) as (url, _):
        finished = cli("score", "--data", LOGS, "--judge-model", "m", "--judge-url", url)
    assert (finished.code, finished.out) == (1, "")
    assert "Check RATOON_JUDGE_KEY" in finished.err


def test_a_local_model_judges_and_is_known_by_its_files(cli, score, tiny_model, tmp_path):
    roomy = shutil.copytree(tiny_model, tmp_path / "judge")
    config = json.loads((roomy / "config.json").read_text()) | {"max_position_embeddings": 4096}
    (roomy / "config.json").write_text(json.dumps(config))
    flags = ["--data", write_cohort([1, 2]), "--judge-url", "local", "--judge-model"]
    members = score(*flags, roomy)["cohorts"][0]["trajectories"]
    assert all(0 <= member["parts"]["judge"] <= 1 for member in members)
    assert score(*flags, roomy)["cached"] == 1
    shutil.copyfile(f"{tiny_model}/model.safetensors", roomy / "model.safetensors")
    assert score(*flags, roomy)["cached"] == 0
    assert "overflow the model's context" in cli("score", *flags, tiny_model).err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--judge-model", "m"], "needs OPENAI_API_KEY"),
        (["--judge-url", "local"], "needs --judge-model"),
        (["--archetype", "whale"], "no archetype 'whale'"),
    ],
)
def test_wrong_settings_are_usage_errors_before_the_logs_are_read(cli, flags, message):
    finished = cli("score", "--data", "missing", *flags)
    assert finished.code == 2
    assert message in finished.err
    assert not Path(".ratoon").exists()


def test_a_huge_cohort_shows_its_ends_unless_all_is_asked_for(cli):
    logs = write_cohort(range(2000), name="[red]\x1b[2J{}")
    brief, whole = cli("score", "--data", logs).out, cli("score", "--data", logs, "--all").out
    assert len(brief.splitlines()) < 30 < 2000 < len(whole.splitlines())
    assert all(text in brief for text in ("1999.00", "1984 more", "[red]"))
    assert "\x1b" not in whole
