"""The settings of `offer_task`, apart from it so that the command's help loads quickly."""

from typing import Annotated

from pydantic import Field

from ratoon.workflows.settings.base import Count, Positive
from ratoon.workflows.settings.services import AtroposApiConfig
from ratoon.workflows.settings.task import TaskConfig


class OfferConfig(AtroposApiConfig, TaskConfig):
    """What is offered to an Atropos trainer."""

    UNLISTED = (
        *("adapter", "backend", "precision", "qlora"),
        *("token_budget", "cache_tokens", "prefix_tree", "cuda_graphs"),
    )

    model: str | None = None
    """The trainer's model, of which only the tokenizer is read."""
    generate_url: Annotated[str | None, Field(repr=False)] = None
    """Where the trainer serves /generate. By default RATOON_GENERATE_URL, or port 9001."""
    group_size: Annotated[int, Field(ge=2)] = 8
    """Episodes of each problem."""
    temperature: Positive = 1.0
    """The temperature of the answers."""
    groups: Count | None = None
    """Stop after delivering this many. By default, when the trainer has had its steps."""
