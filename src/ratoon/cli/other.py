"""The commands of the simulator and of Atropos, and ``doctor``."""

import json
from typing import TYPE_CHECKING, Any

import ratoon
from ratoon.cli.terminal import Json, run, show_standings, show_table, takes

if TYPE_CHECKING:
    from ratoon.commands.simulate import SimulateResult
    from ratoon.integrations.atropos.environment import OfferResult


@takes("ratoon.tasks.trading.simulation:SimulateConfig")
def simulate(*, as_json: Json = False, **settings: Any) -> int:
    """Let scripted agents or models play the market, and write their trajectories.

    Example:
      ratoon simulate --agent informed --agent random --episodes 200 --output logs
    """
    return run(lambda p: ratoon.simulate(progress=p, **settings), _show_simulate, as_json)


def _show_simulate(result: "SimulateResult") -> None:
    show_standings("Agent", result.agents)
    print(f"Worlds played: {result.episodes}.")
    if result.output:
        print(f"Trajectories written to {result.output}: {result.written}.")


@takes("ratoon.commands.settings:BridgeServerConfig")
def bridge(*, as_json: Json = False, **settings: Any) -> int:
    """Serve the simulated market behind Babylon's bridge protocol, until Ctrl-C.

    Example:
      ratoon bridge --difficulty medium --port 3001
    """

    def show(url: str) -> None:
        print(json.dumps({"url": url}) if as_json else f"The bridge is at {url}", flush=True)

    ratoon.serve_bridge(listening=show, **settings)
    return 0


@takes("ratoon.commands.settings:OfferConfig")
def atropos(*, as_json: Json = False, **settings: Any) -> int:
    """Offer a task as an Atropos environment to another trainer.

    Example:
      ratoon atropos --task trading --model Qwen/Qwen2.5-0.5B-Instruct

    For the other way round, use `ratoon train --task atropos`.
    """
    return run(lambda p: ratoon.offer_task(progress=p, **settings), _show_atropos, as_json)


def _show_atropos(result: "OfferResult") -> None:
    print(
        f"Delivered {result.groups} groups. Left out: {result.episodes_left_out} episodes and "
        f"{result.turns_left_out} turns."
    )


def doctor(*, as_json: Json = False) -> int:
    """Say what this machine can run.

    Example:
      ratoon doctor --json
    """
    checks = ratoon.doctor()
    if as_json:
        print(json.dumps({"checks": [vars(check) for check in checks]}))
    else:
        rows = [[check.name, "yes" if check.ok else "no", check.detail] for check in checks]
        show_table([["Part", "Ready", "Detail"], *rows])
    return 0
