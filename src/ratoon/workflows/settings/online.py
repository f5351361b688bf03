"""The settings of credit, curriculum and hybrid training."""

from typing import Annotated, Literal

from pydantic import Field

from ratoon.workflows.settings.base import Settings

Share = Annotated[float, Field(ge=0, le=1)]


class OnlineConfig(Settings):
    """Hybrid training, credit and the curriculum."""

    mode: Literal["offline", "online", "hybrid"] | None = None
    """Learn from logs, by playing the task, or both. By default only --task logs is offline."""
    hybrid_online_ratio: Share | None = None
    """The share of live groups in hybrid training. By default HYBRID_ONLINE_RATIO, or 0.2."""
    credit: Literal["episode", "return", "gae"] = "episode"
    """Credit a turn by its episode's whole reward, by what came after it, or by GAE."""
    gamma: Share = 0.99
    """For credit by return or GAE: what a reward is worth one turn earlier."""
    gae_lambda: Share = 0.95
    """For GAE: from 0, which trusts the baseline after one turn, to 1, which never does."""
    curriculum: bool = False
    """Draw mostly problems that are neither solved nor hopeless."""
