import math

import pytest

from ratoon.core.actions import Decision
from ratoon.core.errors import ConfigError, RunError
from ratoon.core.replies import parse_reply
from tests.market.worlds import act, all_about, finish, replay, snapshot, state, world

SHARES = 1000 * math.log(1 + (math.exp(0.098) - 1) / 0.5)
"""What 100 buys at 50 cents, after the fee, from a scoring rule with a liquidity of 1,000."""


@pytest.mark.parametrize("outcome", [True, False])
@pytest.mark.parametrize("side", ["yes", "no"])
def test_a_share_pays_one_on_the_right_side(tmp_path, side, outcome):
    game = replay(tmp_path, snapshot(state(), state(), outcome=outcome))
    receipt = game.act("a", Decision("buy", "q", 100, side))
    assert game.in_hindsight(receipt) == receipt
    won = outcome == (side == "yes")
    assert finish(game).profit("a") == pytest.approx(SHARES * won - 100)
    assert game.in_hindsight(receipt).details["correct"] is won


def test_an_order_moves_the_price_for_the_next_agent_and_the_push_fades(tmp_path):
    game = replay(tmp_path, snapshot(state(), state(), state()), agents=("a", "b"))
    act(game, "buy", "q", 100, "yes")
    pushed = game.observe("b").predictions[0].yes_price
    assert pushed == pytest.approx(1 - 0.5 * math.exp(-0.098))
    late = game.fork()
    act(late, "buy", "q", 100, "yes", agent="b")
    assert 0 < finish(late).profit("b") < late.profit("a")
    game.tick()
    assert 0.5 < game.observe("b").predictions[0].yes_price < pushed


def test_selling_at_once_returns_the_stake_less_two_fees():
    game = world()
    act(game, "buy", "m1", 100, "no")
    first = act(game, "sell", "m1", 40, "no")
    assert game.observe("a").holdings[0].size == pytest.approx(60)
    rest = act(game, "close_position", "m1-no")
    assert game.observe("a").holdings == ()
    assert first["pnl"] + rest["pnl"] == pytest.approx(100 * 0.98**2 - 100)
    assert game.profit("a") == pytest.approx(first["pnl"] + rest["pnl"])


@pytest.mark.parametrize(("side", "sign"), [("long", 1), ("short", -1)])
def test_a_perp_earns_its_move_times_its_leverage_and_longs_pay_shorts(tmp_path, side, sign):
    def profit(price, funding):
        game = replay(tmp_path, snapshot(state(funding=funding), state(price=price)))
        act(game, "open_perp", "X", 100, side, 4)
        return finish(game).profit("a")

    assert -1 < profit(100, 0) < -0.4
    assert profit(103, 0) - profit(100, 0) == pytest.approx(sign * 12)
    assert profit(100, 0.01) - profit(100, 0) == pytest.approx(sign * -4)


def test_closing_a_perp_realises_its_gain(tmp_path):
    game = replay(tmp_path, snapshot(state(), state(price=110), state(price=50)))
    act(game, "open_perp", "X", 100, "long")
    game.tick()
    halves = [act(game, "close_perp", "X", 50)["pnl"] for _ in range(2)]
    assert finish(game).profit("a") == pytest.approx(sum(halves)) == pytest.approx(10, abs=0.3)


@pytest.mark.parametrize(("price", "liquidated"), [(97, False), (94, True), (10, True)])
def test_a_liquidation_costs_the_margin_and_no_more(tmp_path, price, liquidated):
    game = replay(tmp_path, snapshot(state(), state(price=price), state(price=120)))
    act(game, "open_perp", "X", 100, "long", 10)
    game.tick()
    told = [message.text for message in game.observe("a").messages]
    assert told == (["X-long was liquidated."] if liquidated else [])
    assert (finish(game).profit("a") == -100) is liquidated


@pytest.mark.parametrize(
    ("decision", "reason"),
    [
        (Decision("yolo"), "no action 'yolo'"),
        (Decision("buy", "m", 10), "no market 'm'; choose m1 or m2 or m3"),
        (Decision("buy", "m11", 10), "no market 'm11'"),
        (Decision("buy", "m1", 10, "long"), "no side 'long'"),
        *(
            (Decision("buy", "m1", amount), "must be a number")
            for amount in (math.nan, math.inf, True, -5, 0, 1e-9, "5", None)
        ),
        (Decision("buy", "m1", 101), "more than the stake limit of 100"),
        (Decision("buy", "m1", 991), "more than your balance of 990"),
        (Decision("sell", "m1", 5, "no"), "no position 'm1-no'"),
        (Decision("sell", "m1", 11), "more than your position of 10"),
        (Decision("close_position", "m2"), "no position 'm2'"),
        (Decision("close_perp", "m1", 5), "not a perp"),
        (Decision("open_perp", "m1", 5, "long"), "no ticker 'm1'"),
        (Decision("predict", "m9"), "no market"),
        (Decision("research", "m9"), "no market"),
        (Decision("send_dm", "a"), "no contact 'a'; choose Ada or Ben"),
        (Decision("tip", "Ada", 2000), "more than your balance"),
        (Decision("tip", "Ada", 0.5), "at least 1"),
        (Decision("tip", "Ada", 5, content="x" * 281), "longer than 280"),
        (Decision("post", " \n"), "needs content"),
        (Decision("group_message", "insiders"), "needs content"),
        (Decision("join_group", "lounge"), "no group"),
    ],
)
def test_an_invalid_action_is_refused_with_its_reason_and_changes_nothing(decision, reason):
    game = world("medium")
    act(game, "buy", "m1", 10)
    untouched = game.fork()
    assert reason in game.act("a", decision).refusal
    assert all_about(game) == all_about(untouched)
    assert all_about(finish(game)) == all_about(finish(untouched))


@pytest.mark.parametrize("leverage", [0.5, 11, math.nan, True])
def test_leverage_is_bounded(tmp_path, leverage):
    game = replay(tmp_path, snapshot(state(), state()))
    assert "from 1 to 10" in game.act("a", Decision("open_perp", "X", 5, "long", leverage)).refusal


def test_closing_must_name_one_of_two_positions():
    game = world()
    act(game, "buy", "m1", 10, "yes")
    act(game, "buy", "m1", 10, "no")
    assert "m1-yes or m1-no" in game.act("a", Decision("close_position", "m1")).refusal


def test_a_crowd_meets_price_limits_and_cannot_dump_a_loss_on_the_house(tmp_path):
    crowd = [f"p{i}" for i in range(300)]
    game = replay(tmp_path, snapshot(state(), state()), agents=["a", *crowd])
    act(game, "open_perp", "X", 100, "long", 10)
    for order in (Decision("buy", "q", 100), Decision("open_perp", "X", 100, "short", 10)):
        refusals = [game.act(name, order).refusal for name in crowd]
        assert refusals[0] is None
        assert "any more" in refusals[-1]
    assert "lost all its margin" in game.act("a", Decision("close_position", "X")).refusal


@pytest.mark.parametrize(
    "reply",
    [
        '{"action":"buy","market":"m1","amount":5}',
        '{"action":"sell","market":"m1","amount":5,"side":"yes"}',
        '{"action":"open_perp","ticker":"TICKER","size":5,"direction":"long","leverage":2}',
        '{"action":"close_perp","ticker":"TICKER","size":5}',
        '{"action":"wait","reason":"Quiet."}',
        '{"action":"trade","market":"m2"}',
        '{"action":"trade","market":"TICKER"}',
        '{"action":"predict","market":"m2"}',
        '{"action":"create_post","content":"Hi"}',
        '{"action":"dm","recipient":"Ada"}',
        '{"action":"analyze"}',
    ],
)
def test_every_action_of_the_training_format_is_taken(reply):
    game = world("medium")
    ticker = game.observe("a").perps[0].ticker
    act(game, "buy", "m1", 10)
    act(game, "open_perp", ticker, 10, "long")
    (decision,) = parse_reply(reply.replace("TICKER", ticker)).decisions
    assert game.act("a", decision).refusal is None


def test_a_finished_world_takes_no_more():
    game = finish(world())
    assert game.act("a", Decision("buy", "m1", 5)).refusal == "the market has closed"
    with pytest.raises(RunError, match="has ended"):
        game.tick()


@pytest.mark.parametrize("agents", [[], "agent", ["a", "a"], ["Wire"]])
def test_agents_need_names_of_their_own(agents):
    with pytest.raises(ConfigError):
        world(agents=agents)
