"""The settings of commands that have no package of their own."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from ratoon.backends.settings import ModelConfig
from ratoon.config.settings import Count, Mark, NotTaken, Positive, Settings
from ratoon.integrations.atropos.extension import AtroposApiConfig
from ratoon.rewards.builder import ScoringConfig
from ratoon.store.settings import LogsConfig, Name, StoreConfig
from ratoon.tasks.settings import TaskConfig


class ChatConfig(ModelConfig, StoreConfig):
    """The settings of a `Conversation`."""


class ScoreConfig(ScoringConfig, LogsConfig):
    """The settings of `score`."""


class ModelsConfig(StoreConfig):
    """Which models are listed."""

    name: Name | None = None
    """List only the model of this name. By default all."""


class BridgeServerConfig(Settings):
    """Where the bridge listens, and what it plays."""

    host: Annotated[str, Field(min_length=1)] = "127.0.0.1"
    """The address to listen on. Beyond this machine, set SIMULATION_BRIDGE_TOKEN."""
    port: Annotated[int, Field(ge=0, lt=2**16)] | None = None
    """By default SIMULATION_BRIDGE_PORT, or else 3001. 0 takes any that is free."""
    difficulty: Literal["easy", "medium", "hard"] = "easy"
    """The scenarios to play."""


class OfferConfig(AtroposApiConfig, TaskConfig):
    """What is offered to an Atropos trainer."""

    adapter: Annotated[Path | None, NotTaken("the trainer has the weights and the adapter")] = None
    model: str | None = None
    """The trainer's model, of which only the tokenizer is read."""
    generate_url: Annotated[str | None, Mark.SECRET] = None
    """Where the trainer serves /generate. By default RATOON_GENERATE_URL, or port 9001."""
    group_size: Annotated[int, Field(ge=2)] = 8
    """Episodes of each problem."""
    temperature: Positive = 1.0
    """The temperature of the answers."""
    groups: Count | None = None
    """Stop after delivering this many. By default, when the trainer has had its steps."""

    @classmethod
    def unlisted(cls) -> set[str]:
        return super().unlisted() | cls.marked(Mark.ENGINE)
