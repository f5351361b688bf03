"""A client of Atropos's ``run-api``, for a trainer and for an environment."""

from typing import Any

from pydantic import BaseModel

from ratoon.services.json_server import JsonServer

MAX_BATCH_BYTES = 500_000_000

ENDLESS = 2**31 - 1
"""An environment stops after the batches that its trainer announces, and stale ones count too."""


class Info(BaseModel):
    """What the trainer registered. Both are -1 before one has."""

    batch_size: int
    max_token_len: int


class Status(BaseModel):
    current_step: int
    queue_size: int
    """The groups that wait for the trainer."""


class Enrolment(BaseModel):
    status: str
    env_id: int | None = None
    """``None`` until a trainer has asked for its first batch."""
    num_steps: int = -1

    @property
    def last_step(self) -> int | None:
        return self.num_steps if 0 <= self.num_steps < ENDLESS else None


class _Batch(BaseModel):
    batch: list[dict[str, Any]] | None
    message: str | None = None


class AtroposApi:
    """The queue between environments and a trainer. It keeps nothing over a restart."""

    def __init__(self, url: str, timeout: float) -> None:
        self.server = JsonServer(
            "The Atropos API", url.rstrip("/"), "ATROPOS_API_KEY", timeout, MAX_BATCH_BYTES
        )

    async def info(self) -> Info:
        return await self.server.ask(Info, "/info")

    async def status(self) -> Status:
        return await self.server.ask(Status, "/status")

    async def register(self, name: str, rows: int, max_length: int) -> None:
        """Announce a trainer that will take any number of batches, each of so many rows."""
        body = {
            "wandb_group": name,
            "wandb_project": "ratoon",
            "batch_size": rows,
            "max_token_len": max_length,
            "checkpoint_dir": "",
            "save_checkpoint_interval": -1,
            "starting_step": 0,
            "num_steps": ENDLESS,
        }
        await self.server.tell("/register", body)
        if (info := await self.info()) != Info(batch_size=rows, max_token_len=max_length):
            raise self.server.error(
                f"keeps an earlier trainer's batches of {info.batch_size} rows and "
                f"{info.max_token_len} tokens. Restart it"
            )

    async def batch(self) -> list[dict[str, Any]]:
        """The newest batch's groups, or none if no batch is full yet."""
        answer = await self.server.ask(_Batch, "/batch")
        if answer.message:
            raise self.server.error("has restarted, and forgotten this trainer")
        return answer.batch or []

    async def enrol(self, name: str, group_size: int, max_length: int) -> Enrolment:
        """Ask to join as an environment."""
        body = {
            "desired_name": name,
            "group_size": group_size,
            "max_token_length": max_length,
            "weight": 1.0,
        }
        return await self.server.ask(Enrolment, "/register-env", body)

    async def deliver(self, env_id: int, group: BaseModel) -> None:
        await self.server.tell("/scored_data", group.model_dump() | {"env_id": env_id})

    async def leave(self, env_id: int) -> None:
        await self.server.tell("/disconnect-env", {"env_id": env_id})
