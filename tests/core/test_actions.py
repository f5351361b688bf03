import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ratoon.core.actions import Decision
from ratoon.core.replies import parse_reply

BUY = '{"action":"buy","market":"m1","amount":50}'


def nested(**trade):
    return json.dumps({"action": "trade", "trade": trade})


def babylon(action, finish=False, **parameters):
    reply = {"thought": "Why.", "action": action, "parameters": parameters, "isFinish": finish}
    return json.dumps(reply)


def trade(side, kind="prediction", **more):
    return babylon("TRADE", **{"marketType": kind, "marketId": "m1", "side": side} | more)


def xml(*decisions):
    blocks = ("".join(f"<{k}>{v}</{k}>\n" for k, v in fields.items()) for fields in decisions)
    return f"<decisions>{''.join(f'<decision>{block}</decision>' for block in blocks)}</decisions>"


@pytest.mark.parametrize(
    ("replies", "decision"),
    [
        (
            [
                '<think>Why.</think>{"action":"buy","market":"m1","amount":50,"side":"NO"}',
                nested(
                    type="prediction", market="m1", action="buy_no", amount=50, reasoning="Why."
                ),
                xml(
                    {
                        "action": "buy_no",
                        "ticker": "null",
                        "marketId": "m1",
                        "amount": 50,
                        "reasoning": "Why.",
                    }
                ),
            ],
            Decision("buy", "m1", 50, "no"),
        ),
        (
            [
                '<think>Why.</think>{"action":"open_perp","ticker":"X","size":5,"direction":"short"}',
                nested(type="perp", market="X", action="open_short", amount=5, reasoning="Why."),
                xml({"action": "open_short", "ticker": "X", "amount": 5, "reasoning": "Why."}),
            ],
            Decision("open_perp", "X", 5, "short"),
        ),
        (
            [
                nested(type="perp", market="X", action="close", reasoning="Why."),
                xml(
                    {
                        "action": "close_position",
                        "positionId": "X",
                        "amount": 0,
                        "reasoning": "Why.",
                    }
                ),
            ],
            Decision("close_position", "X"),
        ),
        (
            [
                '\r\n```json\r\n{"action":" Wait ","reason":"Why."}\r\n```',
                '{"action":"hold","trade":null,"reasoning":"Why."}',
                xml({"action": "hold", "amount": 0, "reasoning": "Why."}),
            ],
            Decision("wait"),
        ),
    ],
)
def test_the_dialects_say_the_same(replies, decision):
    for parsed in map(parse_reply, replies):
        assert (parsed.decisions, parsed.reasoning, parsed.tidy) == ((decision,), "Why.", True)


@pytest.mark.parametrize(
    ("reply", "decision"),
    [
        (trade("buy_no", amount=50), Decision("buy", "m1", 50, "no")),
        (trade("buy_yes"), Decision("buy", "m1", 100, "yes")),
        (trade("sell_yes", amount="5"), Decision("sell", "m1", 5, "yes")),
        (trade("sell_no", amount=0), Decision("close_position", "m1")),
        (trade("open_short", "perp", amount=5), Decision("open_perp", "m1", 5, "short")),
        (trade("close_position", "perp"), Decision("close_position", "m1")),
        (babylon("POST", content="Hi"), Decision("post", "Hi")),
        (babylon("COMMENT", postId="p", content="Hi"), Decision("comment", "p", content="Hi")),
        (
            babylon("REPLY_COMMENT", commentId="c", postId="p", content="Hi"),
            Decision("comment", "c", content="Hi"),
        ),
        (babylon("LIKE", postId=7), Decision("like", "7")),
        (babylon("REPOST", postId="p"), Decision("repost", "p")),
        (babylon("DM", recipientId="u", content="Hi"), Decision("send_dm", "u", content="Hi")),
        *(
            (babylon(name, chatId="g", content="Hi"), Decision("group_message", "g", content="Hi"))
            for name in ("REPLY_CHAT", "GROUP_MESSAGE")
        ),
        (babylon("SEND_MONEY", recipientId="u", amount=3), Decision("tip", "u", 3)),
        *((babylon(name), Decision("wait")) for name in ("FINISH", "WAIT", "")),
        (babylon("LIKE", finish=True, postId="p"), Decision("wait")),
    ],
)
def test_babylons_replies_mean_what_babylon_does_with_them(reply, decision):
    parsed = parse_reply(reply)
    assert (parsed.decisions, parsed.reasoning, parsed.tidy) == ((decision,), "Why.", True)


def test_npcs_decide_together_and_need_not_escape_their_reasons():
    parsed = parse_reply(xml({"action": "hold", "reasoning": "P&L < 0"}, {"action": "hold"}))
    assert (len(parsed.decisions), parsed.reasoning) == (2, "P&L < 0")


@pytest.mark.parametrize("reply", [f"Here: {BUY}", f"{BUY} Done.", f"Hm.</think>{BUY}"])
def test_stray_text_is_untidy_but_the_action_stands(reply):
    parsed = parse_reply(reply)
    assert (parsed.decisions, parsed.tidy) == ((Decision("buy", "m1", 50, "yes"),), False)


@pytest.mark.parametrize(
    ("reply", "fault"),
    [
        ("", "no action"),
        (f"<think>{BUY}</think>", "no action"),
        (f"<think>Hm. {BUY}", "never closed"),
        (f"<think>a</think><think>b</think>{BUY}", "repeated"),
        (BUY + BUY, "more than one"),
        (BUY[:-1], "not valid JSON"),
        pytest.param('{"a":' * 100_000, "not valid JSON", id="deep"),
        pytest.param("<decisions>" + "<decision>" * 100_000, "closed", id="unclosed"),
        ('{"action":"yolo"}', "'yolo' is not a known action"),
        ('{"action":["buy"]}', "not a known action"),
        ('{"action":"buy","amount":5}', "market: "),
        ('{"action":"buy","market":"m","amount":5,"side":"up"}', "side: must be yes or no"),
        ('{"action":"open_perp","ticker":"X","size":5}', "direction: "),
        ('{"action":"open_long","ticker":"X","size":5,"leverage":0}', "leverage: "),
        ('{"action":"post","content":" "}', "content: "),
        (nested(market="m1", amount=5), "not a known action"),
        (babylon("YOLO", finish=True), "not a known action"),
        (babylon("COMMENT", postId="p"), "content: "),
        (babylon("TRADE", side="buy_yes"), "marketId: "),
        (trade("buy_yes", "perp"), "side: must be open_long"),
        (trade("buy_yes", "stock"), "marketType: "),
        (trade("buy_yes", amount="lots"), "amount: "),
        ('{"action":"LIKE","parameters":["p"]}', "parameters: "),
        ('<decisions><decision ticker="X" amount="5"/></decisions>', "closed <decision>"),
        (xml({"action": "buy_yes", "marketId": "m1", "amount": "nan"}), "amount: "),
        *(
            (BUY.replace("50", amount), "amount: must be a number above 0")
            for amount in ("0", "-1", "NaN", "Infinity", "true", '"50"', "null", "9" * 400)
        ),
    ],
)
def test_a_fault_is_named_and_leaves_no_decision(reply, fault):
    parsed = parse_reply(reply)
    assert fault in parsed.fault
    assert not parsed.decisions


PIECES = ["<think>", "</think>", "<decisions>", "</decisions>", "<decision>", "</decision>", BUY]


@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=4), max_size=6).map("".join))
def test_any_text_has_decisions_or_a_fault(reply):
    parsed = parse_reply(reply)
    assert bool(parsed.decisions) != bool(parsed.fault)


@pytest.mark.parametrize(
    ("fields", "decision"),
    [
        ({"action": "dm", "recipient": "Ada", "message": " Hi "}, ("send_dm", "Ada", "Hi")),
        ({"action": "comment", "recipient": "Ada", "content": "Hi"}, ("comment", "Ada", "Hi")),
        ({"action": "request_info", "recipient": "Ada"}, ("request_info", "Ada", None)),
        ({"action": "reply_chat", "group": "g", "content": "Hi"}, ("group_message", "g", "Hi")),
        ({"action": "research", "market": "m1"}, ("research", "m1", None)),
        ({"action": "research", "market": None}, ("research", None, None)),
    ],
)
def test_a_social_action_keeps_its_target_and_its_words(fields, decision):
    (read,) = parse_reply(json.dumps(fields)).decisions
    assert (read.action, read.target, read.content) == decision


def test_a_trade_or_a_forecast_may_have_a_side_and_a_trade_an_amount():
    given = '{"action":"%s","market":"m1","side":"NO","amount":5}'
    assert parse_reply(given % "trade").decisions == (Decision("trade", "m1", 5, "no"),)
    assert parse_reply(given % "predict").decisions == (Decision("predict", "m1", None, "no"),)
    assert parse_reply('{"action":"trade","market":"m1"}').decisions == (Decision("trade", "m1"),)


def test_toon_is_read_like_the_json_that_it_stands_for():
    parameters = {"marketId": "m1", "side": "buy_no", "amount": 25}
    same = json.dumps({"thought": "Dear: sell.", "action": "TRADE", "parameters": parameters})
    toon = (
        "thought: Dear: sell.\naction: TRADE\n"
        'parameters:\n  marketId: "m1"\n  side: buy_no\n  amount: 25\nisFinish: false'
    )
    assert parse_reply(toon) == parse_reply(f"```toon\n{toon}\n```") == parse_reply(same)
    assert parse_reply(toon).decisions[0].amount == 25
    assert parse_reply("action: wait\naction: buy").fault
    assert parse_reply("I would say\naction: wait").fault
