"""What samples for a server, where requests come and go one at a time."""

from pathlib import Path
from typing import Protocol

from ratoon.core.backend import Completion, Request, Sampling


class Listener(Protocol):
    """Hears one answer as it is drawn. It is also the handle by which that answer is cancelled."""

    def on_token(self, token: int) -> None:
        """The answer has another token."""

    def on_end(self, outcome: Completion | Exception) -> None:
        """The answer is whole, or has failed. Nothing follows."""


class LiveSampler(Protocol):
    """A model whose batch requests join and leave between steps. One thread at a time may call it.

    It starts with no versions. Nothing that was computed under one version serves another.
    """

    @property
    def context_length(self) -> int:
        """The most tokens that a prompt and its answer may hold together."""

    def load(self, version: str, adapter: Path | None) -> None:
        """Give a name to a PEFT adapter or, with None, to the base model.

        Raises:
            ModelError: The adapter is damaged or does not fit. Nothing has changed.
        """

    def unload(self, version: str) -> None:
        """Forget a name, if it is known. Answers that were begun under it still finish."""

    def begin(self, request: Request, sampling: Sampling, version: str, listener: Listener) -> None:
        """Put an answer in line, under the weights that have this name now.

        Raises:
            ModelError: The version is not loaded, or the model cannot read the prompt.
        """

    def cancel(self, listener: Listener) -> None:
        """Drop an answer, unless it has ended. Its listener hears no more."""

    def step(self) -> None:
        """Take the answers further, most by one token. One that fails ends alone."""
