"""The simulator behind Babylon's bridge protocol.

It adds ``engine`` and ``seed`` to /health, and ``ticksLeft``, ``maxStake``, ``recentPosts`` and
``reputation`` to a scenario.
"""

import secrets
from collections.abc import Callable
from itertools import cycle, islice
from typing import Annotated, Any, TypeVar

from fastapi import FastAPI, Query, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import Field, ValidationError
from starlette.exceptions import HTTPException

from ratoon.core.observations import Receipt
from ratoon.core.validation import first_fault
from ratoon.integrations.babylon.world import (
    EndlessWorld,
    Json,
    Records,
    as_decision,
    as_outcome,
    as_scenario,
    market_changes,
)
from ratoon.market import scenario_ids
from ratoon.services.bridge_messages import SEEDS, Name, Order, Wire
from ratoon.web.server import Guard, read_body

MAX_BODY_BYTES = 100_000
MAX_NPCS = 256
MAX_PAGE = 1000
MAX_REASONING_CHARS = 2000

Body = TypeVar("Body", bound=Wire)


class _Init(Wire):
    npcs: int = Field(20, alias="numNPCs", ge=1, le=MAX_NPCS)
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None
    archetypes: list[Name] | None = None


class _Execute(Wire):
    npc_id: Name
    action: dict[str, Any]
    reasoning: str | None = None


def bridge_app(
    difficulty: str = "easy", token: str = "", stopping: Callable[[], bool] = lambda: False
) -> FastAPI:
    """An ASGI app with a world of its own.

    Args:
        difficulty: Of its scenarios.
        token: If there is one, every route but /health needs it.
        stopping: Whether the server is shutting down, which an open event stream would hold up.
    """
    scenario_ids(difficulty, "test")  # an unknown difficulty fails now, and not at /init

    routes, app = _Routes(difficulty, stopping), FastAPI(openapi_url=None)
    app.post("/init")(routes.init)
    app.post("/execute")(routes.execute)
    app.post("/tick")(routes.tick)
    app.post("/reset")(routes.reset)
    app.get("/health")(routes.health)
    app.get("/scenario/{npc}")(routes.scenario)
    app.get("/scenarios")(routes.scenarios)
    app.get("/npcs")(routes.npcs)
    app.get("/trajectories")(routes.trajectories)
    app.get("/trajectories/stream")(routes.stream)
    app.get("/trajectories/stats")(routes.stats)
    app.exception_handler(HTTPException)(lambda _, error: _explain(error))
    app.exception_handler(RequestValidationError)(_explain_query)
    app.add_middleware(Guard, key=token, refuse=_explain, is_open=lambda path: path == "/health")
    return app


class _Routes:
    """The handlers. They need no lock, since none awaits while it changes the world."""

    def __init__(self, difficulty: str, stopping: Callable[[], bool]) -> None:
        self._difficulty = difficulty
        self._epoch = secrets.token_hex(8)
        self._world: EndlessWorld | None = None
        self._records = Records(stopping)

    async def health(self) -> Json:
        world = self._world
        ticks = world.ticks if world else 0
        return {
            "status": "ok",
            "engine": "ratoon",
            "initialized": world is not None,
            "seed": world.seed if world else None,
            "tickNumber": ticks,
            "tickCount": ticks,
            "npcCount": len(world.archetypes) if world else 0,
            "trajectoryBufferSize": len(self._records.kept),
            "serverEpoch": self._epoch,
        }

    async def init(self, request: Request) -> Json:
        asked = await _read(request, _Init)
        seed = secrets.choice(SEEDS["train"]) if asked.seed is None else asked.seed
        archetypes = list(islice(cycle(asked.archetypes or ["trader"]), asked.npcs))
        self._world = world = EndlessWorld(self._difficulty, seed, archetypes)
        self._records.kept.clear()
        cast = world.archetypes
        return {"status": "initialized", "npcIds": list(cast), "archetypes": cast, "seed": seed}

    async def reset(self) -> Json:
        self._world = None
        self._records.kept.clear()
        return {"status": "reset"}

    async def scenario(self, npc: str) -> Json:
        world = self._started(npc)
        return as_scenario(npc, world.archetypes[npc], world.observe(npc))

    async def scenarios(self) -> Json:
        views = [await self.scenario(npc) for npc in self._started().archetypes]
        return {"scenarios": views, "count": len(views)}

    async def npcs(self) -> Json:
        world = self._started()
        npcs = [
            {"npcId": npc, "id": npc, "archetype": name, "balance": world.observe(npc).balance}
            for npc, name in world.archetypes.items()
        ]
        return {"npcs": npcs, "count": len(npcs)}

    async def execute(self, request: Request) -> Json:
        asked = await _read(request, _Execute)
        world = self._started(npc := asked.npc_id)
        try:
            order = Order.model_validate(asked.action)
        except ValidationError as error:
            return as_outcome(Receipt(str(first_fault(error))), world.observe(npc))
        outcome = as_outcome(world.act(npc, as_decision(order)), world.observe(npc))
        self._records.add(
            {
                "tick": world.ticks,
                "npcId": npc,
                "archetype": world.archetypes[npc],
                "action": order.as_json(),
                "outcome": outcome,
                "scenario": {"balance": outcome["newBalance"], "archetype": world.archetypes[npc]},
                "reasoning": (asked.reasoning or "")[:MAX_REASONING_CHARS],
            }
        )
        return outcome

    async def tick(self) -> Json:
        world = self._started()
        before = world.observe(npc := next(iter(world.archetypes)))
        if world.tick():
            event = {"type": "round_ended", "description": "All is settled, and new markets open."}
            return {"tickNumber": world.ticks, "events": [event], "marketChanges": []}
        changes = market_changes(before, world.observe(npc))
        return {"tickNumber": world.ticks, "events": [], "marketChanges": changes}

    async def trajectories(
        self, since_id: str = "", limit: Annotated[int, Query(ge=0)] = 100
    ) -> Json:
        return self._records.page(since_id, min(limit, MAX_PAGE)) | {"serverEpoch": self._epoch}

    async def stream(self) -> StreamingResponse:
        return StreamingResponse(self._records.stream(), media_type="text/event-stream")

    async def stats(self) -> Json:
        return self._records.stats()

    def _started(self, npc: str | None = None) -> EndlessWorld:
        if not self._world:
            raise HTTPException(400, "There is no world yet: POST /init.")
        if npc is not None and npc not in self._world.archetypes:
            raise HTTPException(404, f"There is no NPC {npc[:200]!r}.")
        return self._world


async def _read(request: Request, kind: type[Body]) -> Body:
    try:
        return kind.model_validate_json(await read_body(request, MAX_BODY_BYTES) or b"{}")
    except ValidationError as error:
        raise HTTPException(400, str(first_fault(error))) from None


def _explain(error: HTTPException) -> JSONResponse:
    return JSONResponse({"error": error.detail}, error.status_code, error.headers)


async def _explain_query(_: Request, error: RequestValidationError) -> JSONResponse:
    return JSONResponse({"error": str(first_fault(error))}, 400)
