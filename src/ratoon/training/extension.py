"""The hooks by which an integration, such as Ray or vLLM, takes part in a training run."""

from contextlib import ExitStack
from typing import Any

from ratoon.config.settings import Config, Limits, Settings


class Extension(Settings):
    """Its fields are its settings. Every run calls its methods, in the order below.

    Each does nothing unless those settings ask for the system. ``plan`` is the run's `Plan`, and
    ``session`` its `Session`.
    """

    def prepare(self, config: Config) -> Config:
        """Change the run's settings before the run is planned."""
        return config

    def limits(self, config: Any) -> Limits | None:
        """The settings that the extension forces. It may also raise on the run's ``config``."""
        return None

    def check(self, plan: Any) -> None:
        """Refuse what could not start, without starting it. A dry run ends after this."""

    def connect(self, plan: Any, stack: ExitStack) -> None:
        """Do any setup needed before the model loads. Register its cleanup on ``stack``."""

    def join(self, session: Any) -> None:
        """Take over a part of the run, such as its sampler, or listen to its metrics."""

    @property
    def shares_work(self) -> bool:
        """Whether other processes share the training work, which makes its speed unpredictable."""
        return False
