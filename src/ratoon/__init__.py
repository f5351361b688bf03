"""Train an LLM agent from what it did, and show with statistics whether it got better."""

import logging
from importlib import import_module
from typing import TYPE_CHECKING, Any

from ratoon.core.progress import PrintableLog

if TYPE_CHECKING:
    from ratoon.commands.atropos import offer_task
    from ratoon.commands.chat import Conversation
    from ratoon.commands.dashboard import serve_dashboard
    from ratoon.commands.dataset import write_dataset
    from ratoon.commands.doctor import doctor
    from ratoon.commands.evaluate import compare, evaluate
    from ratoon.commands.export import export_adapter
    from ratoon.commands.forget import forget
    from ratoon.commands.kinds import kinds
    from ratoon.commands.recorder import Recorder
    from ratoon.commands.registry import models, promote, rollback
    from ratoon.commands.score import score
    from ratoon.commands.serve import serve_bridge, serve_model
    from ratoon.commands.simulate import simulate
    from ratoon.commands.store import import_logs, migrate, windows
    from ratoon.commands.suites import suites
    from ratoon.commands.train import dry_run, sweep, train
    from ratoon.commands.watch import watch
    from ratoon.core.episodes import (
        Chat,
        Episode,
        Group,
        Message,
        Outcome,
        Problem,
        RecordedCall,
        Recording,
        Tool,
        ToolCall,
        Turn,
    )
    from ratoon.core.errors import (
        ConfigError,
        DataError,
        ModelError,
        RatoonError,
        RunError,
        RunInterruptedError,
        ServiceError,
        TaskError,
        WriteError,
    )
    from ratoon.core.task import Policy, Reply, Split, Task
    from ratoon.core.trajectories import Action, Call, Cohort, Step, Trajectory
    from ratoon.rewards.functions import Reward

__all__ = [
    "Action",
    "Call",
    "Chat",
    "Cohort",
    "ConfigError",
    "Conversation",
    "DataError",
    "Episode",
    "Group",
    "Message",
    "ModelError",
    "Outcome",
    "Policy",
    "Problem",
    "RatoonError",
    "RecordedCall",
    "Recorder",
    "Recording",
    "Reply",
    "Reward",
    "RunError",
    "RunInterruptedError",
    "ServiceError",
    "Split",
    "Step",
    "Task",
    "TaskError",
    "Tool",
    "ToolCall",
    "Trajectory",
    "Turn",
    "WriteError",
    "compare",
    "doctor",
    "dry_run",
    "evaluate",
    "export_adapter",
    "forget",
    "import_logs",
    "kinds",
    "migrate",
    "models",
    "offer_task",
    "promote",
    "rollback",
    "score",
    "serve_bridge",
    "serve_dashboard",
    "serve_model",
    "simulate",
    "suites",
    "sweep",
    "train",
    "watch",
    "windows",
    "write_dataset",
]

# Each name is imported on first use, since most commands load torch, which takes seconds.
_HOMES = {
    "core.episodes": "Chat Episode Group Message Outcome Problem RecordedCall "
    "Recording Tool ToolCall Turn",
    "core.errors": "ConfigError DataError ModelError RatoonError RunError RunInterruptedError "
    "ServiceError TaskError WriteError",
    "core.task": "Policy Reply Split Task",
    "core.trajectories": "Action Call Cohort Step Trajectory",
    "rewards.functions": "Reward",
    "commands.atropos": "offer_task",
    "commands.chat": "Conversation",
    "commands.dashboard": "serve_dashboard",
    "commands.dataset": "write_dataset",
    "commands.doctor": "doctor",
    "commands.evaluate": "compare evaluate",
    "commands.export": "export_adapter",
    "commands.forget": "forget",
    "commands.kinds": "kinds",
    "commands.recorder": "Recorder",
    "commands.registry": "models promote rollback",
    "commands.score": "score",
    "commands.serve": "serve_bridge serve_model",
    "commands.simulate": "simulate",
    "commands.store": "import_logs migrate windows",
    "commands.suites": "suites",
    "commands.train": "dry_run sweep train",
    "commands.watch": "watch",
}

logging.getLogger(__name__).addHandler(PrintableLog())

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        for module, names in _HOMES.items():
            if name in names.split():
                return getattr(import_module(f"ratoon.{module}"), name)
        raise AttributeError(f"module 'ratoon' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
