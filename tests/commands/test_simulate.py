"""Agents that play the market together, and the logs that they leave."""

import json
import subprocess
import sys

import pytest

import ratoon
from ratoon.rewards import behaviour_metrics
from ratoon.store.selection import load_cohorts
from ratoon.store.settings import LogsConfig
from tests.market.worlds import snapshot, state
from tests.runs import contents

AGENTS = ["informed", "random", "random", "wait"]


def cohorts(folder):
    return load_cohorts(LogsConfig(data=folder, min_agents=1)).cohorts


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("simulated") / "logs"
    return ratoon.simulate(agent=AGENTS, difficulty="medium", episodes=25, output=folder)


def test_informed_beats_waiting_and_one_seed_gives_one_result():
    first, again, other = (ratoon.simulate(agent="informed", seed=seed) for seed in (0, 0, 1))

    assert 0 < first.interval[0] < first.mean_pnl == again.mean_pnl != other.mean_pnl


def test_shuffled_news_leaves_informed_without_a_profit():
    assert ratoon.simulate(agent="informed", episodes=300, shuffle_news=True).interval[0] < 0


def test_no_seat_is_always_first_to_trade():
    rivals = ratoon.simulate(agent=["informed", "informed"], episodes=20).agents["informed"].trials
    ahead = [
        a.parts["expected_profit"] > b.parts["expected_profit"]
        for a, b in zip(rivals[::2], rivals[1::2], strict=True)
    ]

    assert sum(ahead) == 10


def test_the_agents_of_a_world_form_a_group_with_the_profits_that_were_reported(logs):
    groups = cohorts(logs.output)
    played = [trajectory for group in groups for trajectory in group.trajectories]

    assert (len(groups), logs.written) == (25, 100)
    assert all([t.agent_id for t in group.trajectories] == AGENTS for group in groups)
    assert all("-train-" in group.scenario_id for group in groups)
    assert sum(t.final_pnl for t in played) / 100 == pytest.approx(logs.mean_pnl)
    for trajectory in played:
        assert trajectory.final_balance == pytest.approx(1000 + trajectory.final_pnl)
        assert sum(s.reward for s in trajectory.steps) == pytest.approx(trajectory.final_pnl / 100)


def test_a_call_holds_the_whole_conversation_and_a_state_is_from_before_its_action(logs):
    first, second, _ = cohorts(logs.output)[0].trajectories[0].steps

    assert (first.state["agentBalance"], first.state["agentPnL"]) == (1000, 0)
    answer = {"role": "assistant", "content": first.calls[0].response}
    assert second.calls[0].messages[:3] == (*first.calls[0].messages, answer)
    assert json.loads(answer["content"])["action"] == first.action.type
    assert "random" not in json.dumps(second.calls[0].messages)


def test_a_file_has_the_layout_of_babylons_recorder(logs):
    path = min(logs.output.iterdir())
    file = json.loads(path.read_text())

    assert file["trajectory"]["trajectoryId"] == path.stem
    assert file["trajectory"]["startTime"].endswith("Z")
    assert [call["stepNumber"] for call in file["llmCalls"]] == [0, 1, 2]
    assert file["llmCalls"][0].keys() >= {"model", "systemPrompt", "userPrompt", "maxTokens"}


def test_the_logs_are_imported_and_scored_and_move_every_behaviour_metric(tmp_path):
    ratoon.simulate(agent=["random"] * 3, difficulty="hard", episodes=30, output=tmp_path / "logs")
    store = {"database_url": f"sqlite:///{tmp_path / 'store.sqlite'}"}

    imported = ratoon.import_logs(tmp_path / "logs", **store)
    scored = ratoon.score(archetype="degen", **store)

    assert (imported.imported, imported.rejected, len(scored.cohorts)) == (90, 0, 30)
    measured = [behaviour_metrics(t) for c in cohorts(tmp_path / "logs") for t in c.trajectories]
    still = {name for name in measured[0] if len({m[name] for m in measured} - {None}) < 2}
    assert still <= {"episode_length", "action_success_rate"}


def test_held_out_scenarios_are_marked_so_that_nothing_trains_on_them(tmp_path):
    ratoon.simulate(agent=AGENTS, split="test", episodes=3, output=tmp_path)

    with pytest.raises(ratoon.DataError, match="12 marked for evaluation"):
        cohorts(tmp_path)


def test_a_folder_that_holds_anything_is_left_alone(logs):
    before = contents(logs.output)

    with pytest.raises(ratoon.ConfigError, match="already exists"):
        ratoon.simulate(agent="wait", output=logs.output)

    assert contents(logs.output) == before


def test_a_snapshot_is_replayed_and_logs_lend_their_markets(logs, tmp_path, caplog):
    (tmp_path / "game.json").write_text(json.dumps(snapshot(state(0.7), state(price=110))))

    replayed = ratoon.simulate(agent="momentum", snapshot=tmp_path / "game.json", episodes=1)
    like = ratoon.simulate(agent="informed", data=logs.output, episodes=3)

    assert replayed.mean_pnl == pytest.approx(-25, abs=2)  # short on a perp that rose by a tenth
    assert all(trial.problem.startswith("easy-log-") for trial in like.overall.trials)
    assert "are not those of the log" in caplog.text
    assert "Trajectories that give no scenario" in caplog.text  # those that only waited


def test_replaying_one_snapshot_many_times_gives_no_interval(tmp_path):
    (tmp_path / "game.json").write_text(json.dumps(snapshot(state(0.7), state(price=110))))

    assert ratoon.simulate(agent="momentum", snapshot=tmp_path / "game.json").interval is None


def test_a_model_plays_beside_a_script_and_its_replies_are_logged(tiny_model, tmp_path):
    result = ratoon.simulate(
        agent=[tiny_model, "wait"], episodes=4, temperature=1, precision="float32", output=tmp_path
    )

    calls = [cohort.trajectories[0].steps[0].calls[0] for cohort in cohorts(tmp_path)]
    assert {call.model for call in calls} == {tiny_model}
    assert len({call.response for call in calls}) > 1
    assert result.agents[tiny_model].parts["refusals"].value == 0


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "Say who plays"),
        ({"agent": "informd"}, "Did you mean informed"),
        ({"agent": "wait", "temperature": 1}, "--temperature does not apply"),
        ({"agent": "wait", "lookback_hours": 1}, "--lookback-hours does not apply"),
        ({"agent": "wait", "difficulty": "trivial"}, "--difficulty"),
        ({"agent": "wait", "episodes": 0}, "--episodes"),
    ],
)
def test_wrong_settings_are_refused(settings, message):
    with pytest.raises(ratoon.ConfigError, match=message):
        ratoon.simulate(**settings)


def test_scripted_agents_need_no_torch():
    code = "import ratoon, sys; ratoon.simulate(agent='wait'); sys.exit('torch' in sys.modules)"

    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
