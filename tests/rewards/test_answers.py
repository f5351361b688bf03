import asyncio
import json

import pytest

from ratoon import rewards
from ratoon.rewards import load_archetypes, reasoning_score, score_answer
from ratoon.rewards.functions import Reward, score_reply
from ratoon.tokens.reader import Framing, Reader
from tests.rewards.players import REASONS

LONG_REASONS = f"{REASONS} Nothing else on the board has changed."
BUY = '{"action":"buy","market":"m1","amount":50}'
WAIT = '{"action":"wait"}'
KEYWORDS = "price volume trend bullish momentum because risk exposure profit 50% BTC likely edge"


def thought(action, reasons=LONG_REASONS):
    return f"<think>{reasons}</think>{action}"


@pytest.mark.parametrize(
    "reply",
    [
        thought(BUY),
        json.dumps(
            {
                "action": "trade",
                "trade": {
                    "market": "m1",
                    "action": "buy_yes",
                    "amount": 5,
                    "reasoning": LONG_REASONS,
                },
            }
        ),
        "<decisions><decision><action>buy_yes</action><marketId>m1</marketId><amount>5</amount>"
        f"<reasoning>{LONG_REASONS}</reasoning></decision></decisions>",
    ],
)
def test_every_dialect_can_earn_full_marks(reply):
    outcome = score_answer(reply)
    assert outcome.parts == {"action": 1, "format": 1, "reasoning": 1, "length": 1}
    assert (outcome.reward, outcome.valid) == (1, True)


@pytest.mark.parametrize("reasons", ["", "Hm.", LONG_REASONS])
@pytest.mark.parametrize("other", [WAIT, '{"action":"post","content":"gm"}'])
def test_a_trade_is_not_worth_more_than_another_action(reasons, other):
    assert score_answer(thought(BUY, reasons)) == score_answer(thought(other, reasons))


@pytest.mark.parametrize("archetype", load_archetypes().values(), ids=lambda a: a.name)
def test_the_barest_valid_reply_beats_the_finest_invalid_one(archetype):
    bare, fine = (score_answer(r, archetype) for r in (WAIT, thought('{"action":"buy"}')))
    assert (bare.valid, fine.valid) == (True, False)
    assert bare.reward > fine.reward


def test_a_researcher_misses_reasons_more_than_a_degen():
    known = load_archetypes()
    assert score_answer(BUY, known["researcher"]).reward < score_answer(BUY, known["degen"]).reward


def test_length_wants_enough_reasons_and_no_rambling():
    lengths = [score_answer(thought(WAIT, "x" * n)).parts["length"] for n in (0, 50, 500, 2368)]
    assert lengths == [0, 0.5, 1, 0.5]


@pytest.mark.parametrize(
    "text",
    [
        KEYWORDS,
        KEYWORDS.replace(" ", ", "),
        KEYWORDS.replace(" ", " and "),
        "the risk is likely because 5 " * 20,
        "so 5 likely risk the bullish loss is edge because a hedge odds rally",
        "Likely 5, so risk.",
    ],
)
def test_keywords_do_not_pass_for_reasons(text):
    assert reasoning_score(text) <= 0.5


def test_each_element_of_an_argument_counts():
    texts = [
        "",
        "I looked at the board this morning and it is much as it was before.",
        "I looked at the board this morning and it is at 40 as it was before.",
        "I looked at the board this morning and at 40 it is cheap as it was before.",
        "I looked at the board and at 40 it is cheap, because the vote was moved up.",
        REASONS,
    ]
    assert [*map(reasoning_score, texts)] == [0, 0, 0.25, 0.5, 0.75, 1]


@pytest.mark.parametrize(
    ("outlook", "right", "wrong"),
    [
        ("likely to rise", "long", "short"),
        ("likely to fall", "short", "long"),
        ("unlikely to rise", "short", "long"),
    ],
)
def test_a_short_is_bearish(outlook, right, wrong):
    def score(direction):
        action = {"action": "open_perp", "ticker": "X", "size": 1, "direction": direction}
        reply = thought(json.dumps(action), REASONS.replace("likely to rise", outlook))
        return score_answer(reply).parts["reasoning"]

    assert (score(right), score(wrong)) == (1, 0.25)


def test_the_rules_are_reward_functions():
    reply = thought(WAIT, "It is cheap at 40 and I have been watching this for a while.") + " Bye."
    parts = score_answer(reply).parts
    functions = [Reward(name, getattr(rewards, f"{name}_reward")) for name in parts]
    assert asyncio.run(score_reply(functions, [], Reader(Framing()).read(reply), {})).parts == parts
    assert parts == {"action": 1, "format": 0.75, "reasoning": 0.5, "length": 0.6}


@pytest.mark.parametrize("part", ["action", "format", "reasoning", "length"])
def test_each_part_is_a_reward_function_of_its_own(part):
    reward = getattr(rewards, f"{part}_reward")

    assert reward([], f"<think>{LONG_REASONS}</think>{BUY}", {}) > reward([], "Hello", {})
