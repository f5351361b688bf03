"""The settings of `dashboard`."""

from pathlib import Path
from typing import Annotated

from pydantic import Field

from ratoon.store.settings import Name, StoreConfig


class DashboardConfig(StoreConfig):
    """What is shown, and where."""

    runs: Path = Path("runs")
    """The folder of the runs to show."""
    name: Name = "default"
    """The --name of the server whose kinds of call are shown."""
    host: Annotated[str, Field(min_length=1)] = "127.0.0.1"
    """The address to listen on. Beyond this machine, RATOON_API_KEY must be set."""
    port: Annotated[int, Field(ge=0, lt=2**16)] = 8001
    """0 takes any that is free."""
