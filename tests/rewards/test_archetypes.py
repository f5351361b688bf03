import json
import re
import subprocess
import sys
from dataclasses import replace

import pytest

from ratoon import ConfigError
from ratoon.rewards import load_archetypes
from ratoon.rewards.archetypes import Priority

BUILT_IN = load_archetypes()
HEAD = "version = 1\n[archetypes.whale]\n"


def load(tmp_path, text, name="roles.toml"):
    (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_archetypes(tmp_path / name)


def test_twelve_roles_and_the_default_say_that_they_are_a_game():
    assert len({archetype.hash for archetype in BUILT_IN.values()}) == 13
    for archetype in BUILT_IN.values():
        assert "roles in a market game" in archetype.rubric
        assert sum(archetype.weights.values()) == 100
        assert len(archetype.priorities) >= 4


def test_names_are_normalised_and_an_unknown_one_lists_the_known():
    assert BUILT_IN[" Social_Butterfly "].name == "social-butterfly"
    assert BUILT_IN[""].name == "default"
    assert "whale" not in BUILT_IN
    with pytest.raises(ConfigError, match=r"^There is no archetype 'whale'\. Use default, trader"):
        BUILT_IN["whale"]


@pytest.mark.parametrize(
    "change",
    [
        {"rubric": "Win."},
        {"weights": {**BUILT_IN["trader"].weights, "pnl": 1.0}},
        {"priorities": BUILT_IN["trader"].priorities[::-1]},
        {"priorities": tuple(Priority(p.metric) for p in BUILT_IN["trader"].priorities)},
        {"risk_penalty": 0.5},
    ],
)
def test_the_hash_covers_all_that_decides_a_score(change):
    assert replace(BUILT_IN["trader"], **change).hash != BUILT_IN["trader"].hash


def test_a_file_replaces_the_roles_and_inherits_what_it_leaves_out(tmp_path):
    text = f"""\ufeff{HEAD}rubric = "Move markets."
        weights = {{ pnl = 1, format = 0, reasoning = 0, behaviour = 3 }}
        priorities = ["avg_position_size", "-posts_created", "max_drawdown"]
        [archetypes.DEGEN]"""
    roles = load(tmp_path, text.replace("\n", "\r\n"))
    assert [*roles] == ["default", "whale", "degen"]
    assert roles["degen"].hash == BUILT_IN["degen"].hash
    assert (roles["whale"].rubric, roles["whale"].weights["behaviour"]) == ("Move markets.", 3)
    assert [p.lower_is_better for p in roles["whale"].priorities] == [False, True, True]


def test_elizas_layout_gets_weights_and_directions_from_the_namesakes(tmp_path):
    content = {
        "rubrics": {"trader": "## Earn"},
        "priorityMetrics": {"trader": ["trading.totalPnL", "behavior.socialToTradeRatio"]},
        "defaults": {"rubric": "Play.", "priorityMetrics": ["trading.winRate"]},
        "availableArchetypes": ["trader"],
    }
    roles = load(tmp_path, json.dumps(content, indent=2), "rubrics.json")
    priorities = Priority("total_pnl"), Priority("social_to_trade_ratio", lower_is_better=True)
    assert dict(roles) == {
        "trader": replace(BUILT_IN["trader"], rubric="## Earn", priorities=priorities),
        "default": replace(BUILT_IN["default"], rubric="Play.", priorities=(Priority("win_rate"),)),
    }


def test_an_edited_file_is_read_again(tmp_path):
    assert [load(tmp_path, f"{HEAD}rubric = '{r}'")["whale"].rubric for r in "ab"] == ["a", "b"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "version: is missing"),
        (HEAD.replace("1", "2"), "version: "),
        (HEAD + "rubric = ", "line 3|end of document"),
        (HEAD + "rubrik = 'x'", "archetypes.whale.rubrik"),
        (HEAD + "priorities = ['winrat']", r"priorities\[0\]: .* nearest is win_rate"),
        (HEAD + "priorities = ['']", "not a metric"),
        (HEAD + "weights = { pnl = 1 }", "weights.format: is missing"),
        (HEAD + "weights = { pnl = 0, format = 0, reasoning = 0, behaviour = 0 }", "above 0"),
        (HEAD + "risk_penalty = nan", "risk_penalty"),
        (HEAD + "[archetypes.Whale]", "twice"),
        ('{"rubrics": {"trader": 1}}', "rubrics.trader: must be text"),
        ('{"rubrics": ', "JSON.*line 1"),
        pytest.param("a = " + "[" * 100_000, "not valid", id="deep"),
        (HEAD.encode("utf-16"), "UTF-8"),
    ],
)
def test_a_wrong_file_is_named_with_its_fault(tmp_path, text, message):
    with pytest.raises(ConfigError, match=f"{re.escape(str(tmp_path))}.*({message})"):
        load(tmp_path, text)


def test_a_missing_file_is_an_error_and_not_an_empty_list(tmp_path):
    with pytest.raises(ConfigError, match="No such file"):
        load_archetypes(tmp_path / "gone.toml")


def test_importing_the_rewards_loads_no_heavy_library():
    script = "import sys, ratoon.rewards; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"numpy", "openai", "pydantic", "scipy", "torch"} & {*loaded}
