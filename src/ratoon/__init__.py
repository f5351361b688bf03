"""Train an LLM agent from what it did, and show with statistics whether it got better."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ratoon.core.chats import Chat, Message, Tool, ToolCall
from ratoon.core.episodes import Episode, Group, Outcome, Problem, Turn
from ratoon.core.errors import (
    ConfigError,
    DataError,
    ModelError,
    RatoonError,
    RunError,
    RunInterruptedError,
    TaskError,
)
from ratoon.core.task import Policy, Reply, Split, Task
from ratoon.rewards import Reward

if TYPE_CHECKING:
    from ratoon.workflows.chat import Conversation
    from ratoon.workflows.config import EvalConfig, ModelConfig, TrainConfig
    from ratoon.workflows.doctor import Check, doctor
    from ratoon.workflows.evaluate import evaluate
    from ratoon.workflows.results import DryRun, EvalResult, TrainResult
    from ratoon.workflows.train import dry_run, train

__all__ = [
    "Chat",
    "Check",
    "ConfigError",
    "Conversation",
    "DataError",
    "DryRun",
    "Episode",
    "EvalConfig",
    "EvalResult",
    "Group",
    "Message",
    "ModelConfig",
    "ModelError",
    "Outcome",
    "Policy",
    "Problem",
    "RatoonError",
    "Reply",
    "Reward",
    "RunError",
    "RunInterruptedError",
    "Split",
    "Task",
    "TaskError",
    "Tool",
    "ToolCall",
    "TrainConfig",
    "TrainResult",
    "Turn",
    "doctor",
    "dry_run",
    "evaluate",
    "train",
]

# Most workflows load torch, which takes seconds, so each is imported on first use.
_WORKFLOWS = {
    "chat": ("Conversation",),
    "config": ("EvalConfig", "ModelConfig", "TrainConfig"),
    "doctor": ("Check", "doctor"),
    "evaluate": ("evaluate",),
    "results": ("DryRun", "EvalResult", "TrainResult"),
    "train": ("dry_run", "train"),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        for module, names in _WORKFLOWS.items():
            if name in names:
                return getattr(import_module(f"ratoon.workflows.{module}"), name)
        raise AttributeError(f"module 'ratoon' has no attribute {name!r}")
