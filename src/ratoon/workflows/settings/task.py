"""The settings of every command that plays a task."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from ratoon.workflows.settings.base import Count
from ratoon.workflows.settings.bridge import BridgeConfig
from ratoon.workflows.settings.logs import CallsConfig, LogsConfig, ScoringConfig
from ratoon.workflows.settings.model import ModelConfig
from ratoon.workflows.settings.trading import TradingConfig


class TaskConfig(BridgeConfig, TradingConfig, ScoringConfig, CallsConfig, LogsConfig, ModelConfig):
    """Which problems there are, and how they are scored."""

    task: str | None = None
    """should-respond, chat, trading, logs, atropos, or file.py:name."""
    data: Path | None = None
    """The task's rows as JSONL or CSV, or a file or folder of logs in place of the store."""
    method: Literal["sft", "grpo", "dpo", "sft+grpo", "sft+dpo"] | None = None
    """How the task is learned, which can decide its score. By default the task's choice."""
    eval_data: Path | None = None
    """Held-out rows. Without them, a share of the data is held out."""
    split_seed: int = 0
    """Decides which rows are held out."""
    eval_size: Count | None = None
    """Score at most this many held-out problems."""
    min_score: float = 0.7
    """Leave out rows that have a score below this."""
    reward: tuple[str, ...] = ()
    """For chat and logs: file.py:name, or file.py:name:weight. May be repeated."""
    prompt_template: Path | None = None
    """For should-respond: a text file with {{agentName}} and {{providers}}."""
    offline: Literal["outcomes", "resample"] | None = None
    """For logs: train the recorded calls by how they turned out (default), or fresh answers."""
    top_share: Annotated[float, Field(gt=0, le=1)] = 1.0
    """For logs: supervised training imitates this share of each group, from its best."""
