from dataclasses import replace
from statistics import mean, stdev

import pytest

from ratoon.rewards import behaviour_metrics, success_rate
from tests.rewards.players import call, episode, step, trades


def test_every_metric_of_a_busy_episode():
    providers = [{"providerName": name} for name in ("MARKETS", "perpPrices", "news", "wallet")]
    totals = {
        "reputationDelta": 7,
        "followersGained": 2,
        "positiveReactions": 5,
        "informationSpread": 3,
    }
    steps = [
        step("BUY_SHARES", marketId="m1", amount=100, result={"correct": True}),
        step("open_long", ticker="X", size=300),
        step("predict", market="m1", result={"predictionCorrect": False}),
        step("buy_no", market="m9", amount=999, success=False),
        step("send_dm", recipientId="u1", state={"unreadMessages": 1}),
        step("CREATE_COMMENT", authorId="u1", mentionedUserId="u2", state={"unreadMessages": 2}),
        step("CREATE_POST", state={"reputationDelta": 1}),
        *map(step, ("join_group", "group_message", "reply_chat", "research", "ask", "share")),
        replace(step("HOLD", state=totals), extra={"providerAccesses": providers}),
    ]
    gains = [30, -50, 10, -5, *[0] * 10]
    steps = [replace(s, state={**s.state, "agentPnL": sum(gains[:i])}) for i, s in enumerate(steps)]
    assert behaviour_metrics(episode(*steps, final_pnl=-15)) == pytest.approx(
        {
            "total_pnl": -15,
            "sharpe_ratio": mean(gains) / stdev(gains),
            "max_drawdown": 50,
            "win_rate": 2 / 3,
            "largest_win": 30,
            "largest_loss": 50,
            "trades_executed": 3,
            "markets_traded": 2,
            "avg_position_size": 200,
            "unique_users_interacted": 2,
            "group_chats_joined": 1,
            "group_messages_sent": 2,
            "dms_initiated": 1,
            "dm_response_rate": 0.5,
            "posts_created": 1,
            "comments_made": 1,
            "mentions_given": 1,
            "reputation_delta": 7,
            "followers_gained": 2,
            "positive_reactions": 5,
            "information_spread": 3,
            "research_actions": 1,
            "predictions_made": 2,
            "correct_predictions": 1,
            "prediction_accuracy": 0.5,
            "market_data_queries": 2,
            "news_consumed": 1,
            "info_requests_sent": 1,
            "info_shared": 1,
            "social_to_trade_ratio": 2,
            "actions_per_tick": 12 / 14,
            "action_success_rate": 13 / 14,
            "episode_length": 14,
            "consistency_score": 1 / (1 + stdev([100, 300]) / 200),
        }
    )


def test_no_metric_is_made_up_for_a_log_that_says_nothing():
    metrics = behaviour_metrics(episode(step(), step()))
    assert {name: v for name, v in metrics.items() if v is not None} == {"episode_length": 2}


@pytest.mark.parametrize(
    ("recorded", "count"),
    [
        *((step(kind), 1) for kind in ("TRADING_DECISION", "BUY_SHARES", "buy_yes", "open_long")),
        (step("TRADING_DECISION", action="hold"), 0),
        (step("TRADING_DECISION", calls=[call('{"action":"hold"}')]), 0),
        (step(calls=[call('{"action":"sell","market":"m","amount":1}')]), 1),
    ],
)
def test_trades_are_counted_as_they_are_really_recorded(recorded, count):
    assert behaviour_metrics(episode(recorded))["trades_executed"] == count


def test_the_last_action_counts_although_no_state_follows_it():
    assert behaviour_metrics(trades([1, 99], amount=10))["largest_win"] == 99


def test_results_stand_in_for_missing_states():
    metrics = behaviour_metrics(episode(*(step("sell", result={"pnl": p}) for p in (4, -3, -2))))
    assert (metrics["max_drawdown"], metrics["win_rate"]) == (5, 1 / 3)


def test_perfectly_steady_gains_have_the_best_sharpe_ratio():
    assert behaviour_metrics(trades([2, 2, 2], amount=10))["sharpe_ratio"] == 3


@pytest.mark.parametrize("junk", ["lots", None, True, float("nan"), 1e308, 10**400, [1], {"a": 1}])
def test_what_is_not_a_number_is_not_measured(junk):
    odd = step("buy", amount=junk, market=junk, state={"agentPnL": junk}, result={"pnl": junk})
    metrics = behaviour_metrics(episode(odd, odd))
    assert (metrics["avg_position_size"], metrics["max_drawdown"]) == (None, None)


def test_unfinished_and_unreported_actions_are_not_failures():
    steps = step("buy"), step("pending", success=False), step("buy", success=None)
    assert success_rate(episode(*steps)) == 1
