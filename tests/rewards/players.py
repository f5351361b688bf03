"""Small recorded episodes for the tests of rewards."""

from ratoon.core.trajectories import Action, Call, Step, Trajectory

REASONS = (
    "The poll moved 8 points, so the price is likely to rise, and a small stake limits my risk."
)


def call(response="", purpose="action", **fields):
    return Call(messages=(), response=response, purpose=purpose, **fields)


def step(kind=None, *, success=True, result=None, state=None, calls=(), reward=None, **parameters):
    action = kind and Action(type=kind, parameters=parameters, success=success, result=result or {})
    return Step(number=0, action=action, state=state or {}, calls=tuple(calls), reward=reward)


def episode(*steps, **fields):
    return Trajectory(id="t", agent_id="a", window_id="w", steps=steps, **fields)


def trades(pnls, amount, balance=1000):
    """An episode with one trade, in a market of its own, for each P&L."""
    steps = [
        step(
            "BUY_SHARES",
            marketId=f"m{i}",
            amount=amount,
            state={"agentBalance": balance, "agentPnL": sum(pnls[:i])},
        )
        for i in range(len(pnls))
    ]
    return episode(*steps, final_pnl=sum(pnls), final_balance=balance + sum(pnls))
