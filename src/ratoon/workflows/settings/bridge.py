"""The settings of the bridge: of training through one, and of serving one."""

from typing import Annotated, Literal

from pydantic import Field

from ratoon.workflows.settings.base import Count, Positive, Settings


class BridgeConfig(Settings):
    """Trading through a bridge."""

    bridge_url: Annotated[str | None, Field(repr=False)] = None
    """For trading: play in the world of this simulation bridge, in place of the simulator's."""
    bridge: bool = False
    """The same, at SIMULATION_BRIDGE_URL, or else at port 3001 of this machine."""
    bridge_ticks: Count | None = None
    """Turns in an episode there. By default 4, or one round of `ratoon bridge`."""
    bridge_timeout: Positive = 30.0
    """Seconds that the bridge has for one request."""


class BridgeServerConfig(Settings):
    """Where the bridge listens, and what it plays."""

    host: Annotated[str, Field(min_length=1)] = "127.0.0.1"
    """The address to listen on. Beyond this machine, set SIMULATION_BRIDGE_TOKEN."""
    port: Annotated[int, Field(ge=0, lt=2**16)] | None = None
    """By default SIMULATION_BRIDGE_PORT, or else 3001. 0 takes any that is free."""
    difficulty: Literal["easy", "medium", "hard"] = "easy"
    """The scenarios to play."""
