"""How an outside system joins a training run, which knows none of them by name."""

from contextlib import ExitStack
from typing import Any

from ratoon.config.settings import Config, Limits, Settings


class Extension(Settings):
    """Its fields are its settings. Every run calls its methods, in the order below.

    Each does nothing unless those settings ask for the system. ``plan`` is the run's `Plan`, and
    ``session`` its `Session`.
    """

    def prepare(self, config: Config) -> Config:
        """Change the run's settings before anything is made of them."""
        return config

    def limits(self, config: Any) -> Limits | None:
        """The settings that it fixes. It may also refuse the run's, which it is given whole."""
        return None

    def check(self, plan: Any) -> None:
        """Refuse what could not start, without starting it. A dry run ends after this."""

    def connect(self, plan: Any, stack: ExitStack) -> None:
        """Begin what must come before the weights are read. It ends with ``stack``."""

    def join(self, session: Any) -> None:
        """Take over a part of the run, such as its sampler, or listen to its metrics."""

    @property
    def shares_work(self) -> bool:
        """Whether other processes do some of the updates' work, whose pace is then unknown."""
        return False
