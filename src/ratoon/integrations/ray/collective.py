"""The learners' process group: gloo between CPUs, and NCCL between GPUs."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch

from ratoon.core.errors import ServiceError
from ratoon.integrations.ray.cluster import LOOPBACK

dist: Any = torch.distributed  # whose classes depend on the build, and so have no types


class CollectiveError(ServiceError):
    """A member of the group has gone or is late. The group cannot be used again."""


@dataclass(frozen=True)
class Meeting:
    """Where the members find each other."""

    addresses: tuple[str, ...]
    """The one that each rank listens on."""
    port: int
    """That of rank 0's store."""
    timeout: timedelta


def host(addresses: list[str], timeout: timedelta) -> tuple[object, Meeting]:
    """Open a meeting for the machines with these addresses. It lasts as long as the store."""
    family = socket.AF_INET6 if ":" in addresses[0] else socket.AF_INET
    listener = socket.create_server((addresses[0], 0), family=family)  # torch's is on all addresses
    port = listener.getsockname()[1]
    store = dist.TCPStore(
        addresses[0], port, is_master=True, timeout=timeout, master_listen_fd=listener.detach()
    )
    return store, Meeting(tuple(addresses), port, timeout)


class Collective:
    """One member's end of a group, apart from any default group that the program has.

    Every call must be made by all members, and fails after the meeting's timeout. A member that
    fails closes its connections, so those that wait for it fail at once.
    """

    def __init__(self, meeting: Meeting, rank: int, device: torch.device) -> None:
        self.rank = rank
        self._timeout = meeting.timeout
        self._group: Any = None
        with self._failing():
            store = dist.TCPStore(meeting.addresses[0], meeting.port, timeout=meeting.timeout)
            self._group = (_nccl if device.type == "cuda" else _gloo)(store, meeting, rank)

    def broadcast(self, tensor: torch.Tensor) -> None:
        """Fill the tensor with rank 0's."""
        with self._failing():
            self._group.broadcast(tensor, 0).wait(self._timeout)

    def reduce(self, tensor: torch.Tensor) -> None:
        """Make rank 0's tensor the sum of all. The others are left with rubbish."""
        with self._failing():
            self._group.reduce(tensor, 0).wait(self._timeout)

    def close(self) -> None:
        group, self._group = self._group, None
        if group:
            group.abort()

    @contextmanager
    def _failing(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            self.close()
            raise CollectiveError(f"The learners lost touch: {error}") from error


def _gloo(store: object, meeting: Meeting, rank: int) -> Any:
    gloo = dist.ProcessGroupGloo
    options = gloo._Options()  # the only way to choose the address
    options._devices = [gloo.create_device(hostname=meeting.addresses[rank])]
    options._timeout = meeting.timeout
    return gloo(store, rank, len(meeting.addresses), options)


def _nccl(store: object, meeting: Meeting, rank: int) -> Any:
    # By default, torch answers a lost member by ending the process, or while connecting by hanging.
    os.environ["TORCH_NCCL_BLOCKING_WAIT"] = os.environ["TORCH_NCCL_USE_COMM_NONBLOCKING"] = "1"
    os.environ["TORCH_NCCL_NONBLOCKING_TIMEOUT"] = f"{meeting.timeout.total_seconds():.0f}"
    if meeting.addresses[rank] == LOOPBACK:
        os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = meeting.timeout
    return dist.ProcessGroupNCCL(store, rank, len(meeting.addresses), options)
