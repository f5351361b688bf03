"""The settings of a run that is spread over several processes or machines."""

from typing import Annotated

from pydantic import AfterValidator

from ratoon.workflows.settings.base import Count, CountOrZero, Settings


def _address(text: str) -> str:
    host, _, port = text.rpartition(":")
    if text != "local" and not (host and "/" not in host and port.isdecimal()):
        raise ValueError("give the head's host:port, or local")
    return text


class ClusterConfig(Settings):
    """The settings of a run on Ray."""

    workers: Count | None = None
    """Have this many Ray processes play the task, while the updates go on."""
    learners: Count = 1
    """Processes that share each update. All but this one run on Ray."""
    ray_address: Annotated[str, AfterValidator(_address)] = "local"
    """The HOST:PORT of a Ray cluster's head, or local to start Ray on this machine."""
    max_staleness: CountOrZero = 1
    """With --workers: the most steps that the weights which play may lag. 0 for no overlap."""

    @property
    def on_ray(self) -> bool:
        return bool(self.workers) or self.learners > 1
