"""A finished episode as the trajectory that Babylon's recorder would have logged."""

from ratoon.core.replies import parse_reply
from ratoon.core.trajectories import Action, Call, Step, Trajectory
from ratoon.market import World
from ratoon.tasks.trading.dialogue import Move
from ratoon.tasks.trading.prompt import reply_fields
from ratoon.tasks.trading.seat import Measure, Seat

_NO_ACTION = "invalid"
_LOOKUPS = "providerAccesses"


def record(seat: Seat, measure: Measure = "realised") -> Trajectory:
    """With its profit by this measure, and its steps' rewards in units of the stake limit."""
    world, profits, figures = seat.world, seat.profits[measure], seat.figures()
    steps = []
    for number, (move, reward) in enumerate(zip(seat.moves, seat.gains(measure), strict=True)):
        action = _action(move, world)
        steps.append(
            Step(
                number=number,
                state={**seat.states[number], "agentPnL": profits[number]},
                calls=(Call(messages=move.prompt, response=move.reply, action_type=action.type),),
                action=action,
                reward=reward,
                extra={_LOOKUPS: move.receipt.details.get(_LOOKUPS, [])},
            )
        )
    last = world.state(seat.name)
    status = "completed_with_errors" if figures["refusals"] else "completed"
    return Trajectory(
        id=seat.name,
        agent_id=seat.name,
        window_id=f"world-{world.seed:016x}",
        scenario_id=world.scenario.id,
        steps=tuple(steps),
        total_reward=sum(seat.gains(measure)),
        final_pnl=profits[-1],
        final_balance=last["agentBalance"],
        metrics=last
        | {
            "episodeLength": len(steps),
            "finalStatus": status,
            "tradesExecuted": figures["trades"],
            "errorCount": figures["refusals"],
        },
    )


def _action(move: Move, world: World) -> Action:
    if not move.decision:
        return Action(type=_NO_ACTION, success=False, error=move.receipt.refusal)
    asked = reply_fields(move.decision)
    result = {**world.in_hindsight(move.receipt).details}
    result.pop(_LOOKUPS, None)
    traded = {name: result[name] for name in ("marketId", "ticker") if name in result}
    return Action(
        type=asked.pop("action"),
        parameters=asked | traded,
        success=not move.receipt.refusal,
        result=result,
        error=move.receipt.refusal,
        reasoning=parse_reply(move.reply).reasoning or None,
    )
