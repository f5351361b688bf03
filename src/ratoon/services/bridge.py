"""A client of the simulation bridge: Babylon's two servers, and ``ratoon bridge``."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any
from urllib.parse import quote

from ratoon.core.actions import Decision
from ratoon.core.errors import DataError, RunError, ServiceError
from ratoon.core.observations import Observation, Receipt
from ratoon.core.servers import read_address
from ratoon.services.bridge_messages import (
    DEFAULT_PORT,
    TOKEN_VARIABLE,
    Executed,
    Health,
    Initialized,
    Ticked,
    View,
    as_observation,
    as_order,
)
from ratoon.services.json_server import Answer, JsonServer, StatusError

TIMEOUT_SECONDS = 30.0
_OUT_OF_SYNC = "holds another world or tick than it should, as if a second client were using it"


@dataclass
class _World:
    """What the server's world should be, going by what this client did."""

    epoch: str | int | None
    seed: int
    npcs: int
    is_ratoons: bool
    ticks: int = 0


class BridgeClient:
    """Plays in a bridge server's single world, converting to and from Ratoon's units.

    A server that hangs, restarts or answers nonsense raises `ServiceError`. No order or tick is
    ever sent twice. The token is read from SIMULATION_BRIDGE_TOKEN. Babylon's earlier server is in
    its ``packages/engine`` and the later in ``packages/sim``; the tests use stand-ins for both.

    Args:
        url: By default SIMULATION_BRIDGE_URL, or else port 3001 of this machine.
        timeout: Seconds for one request, with its retries.
    """

    def __init__(self, url: str | None = None, timeout: float = TIMEOUT_SECONDS) -> None:
        if url is None:
            url = os.environ.get("SIMULATION_BRIDGE_URL") or f"http://127.0.0.1:{DEFAULT_PORT}"
        source, example = (
            "--bridge-url or SIMULATION_BRIDGE_URL",
            f"http://localhost:{DEFAULT_PORT}",
        )
        url = read_address(url, source, example, TOKEN_VARIABLE).url
        self._server = JsonServer("The bridge", url, TOKEN_VARIABLE, timeout)
        self._world: _World | None = None

    async def start(self, npcs: int, seed: int, archetypes: Sequence[str] = ()) -> dict[str, str]:
        """Replace the server's world, and give each NPC's archetype by its id.

        The archetypes are assigned in rotation. Without any, the server chooses.
        """
        health = await self._health()
        roles = list(islice(cycle(archetypes), npcs))
        request = {"numNPCs": npcs, "seed": seed} | ({"archetypes": roles} if roles else {})
        self._world = None
        answer = await self._server.ask(Initialized, "/init", request)
        cast = {npc: answer.archetypes.get(npc, "") for npc in answer.npc_ids}
        if len(cast) != npcs:
            raise self._server.error(f"made {len(cast)} NPCs when asked for {npcs}")
        if (roles and list(cast.values()) != roles) or answer.seed not in (None, seed):
            raise self._server.error("did not keep the archetypes or the seed that it was given")
        self._world = _World(health.server_epoch, seed, npcs, health.engine == "ratoon")
        return cast

    async def observe(self, npc: str) -> Observation:
        """What an NPC sees now."""
        tick = self._started().ticks
        view = await self._ask(View, f"/scenario/{quote(npc, safe='')}")
        if view.npc_id != npc:
            raise self._server.error(f"described another NPC when asked for {npc!r}")
        return as_observation(view, tick)

    async def act(self, npc: str, decision: Decision, reasoning: str = "") -> Receipt:
        """Carry out a decision. One that the NPC's view does not allow is refused, and not sent."""
        if decision.action == "wait":
            return Receipt()
        try:
            order = as_order(decision, await self.observe(npc), self._started().is_ratoons)
        except DataError as error:
            return Receipt(str(error))
        request = {"npcId": npc, "action": order.as_json(), "reasoning": reasoning[:2000]}
        answer = await self._ask(Executed, "/execute", request)
        if answer.success:
            return Receipt(details={"balance": answer.new_balance})
        await self.verify()  # the earlier server reports a lost world as a refusal
        return Receipt(self._server.redact(answer.error or "the bridge gave no reason")[:200])

    async def tick(self) -> None:
        """Let time pass for all NPCs."""
        world = self._started()
        answer = await self._ask(Ticked, "/tick", {})
        world.ticks += 1
        if answer.tick_number != world.ticks:
            await self._health()
            raise self._lost(_OUT_OF_SYNC)

    async def verify(self) -> None:
        """Raise unless the server is up, and still holds the world that `start` made."""
        health = await self._health()
        if (world := self._world) and (
            (health.tick_number, health.npc_count) != (world.ticks, world.npcs)
            or health.seed not in (None, world.seed)
        ):
            raise self._lost(_OUT_OF_SYNC)

    async def _health(self) -> Health:
        health = await self._server.ask(Health, "/health")
        if self._world and not (health.initialized and health.server_epoch == self._world.epoch):
            raise self._lost("has restarted or been reset, and its world is lost")
        return health

    async def _ask(self, kind: type[Answer], path: str, body: Any = None) -> Answer:
        try:
            return await self._server.ask(kind, path, body)
        except StatusError:
            await self._health()  # a restart is the better explanation
            raise

    def _started(self) -> _World:
        if not self._world:
            raise RunError("The bridge client has no world yet: call start().")
        return self._world

    def _lost(self, problem: str) -> ServiceError:
        self._world = None
        return self._server.error(problem)
