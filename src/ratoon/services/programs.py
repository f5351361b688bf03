"""Running a short-lived program of the user's, and ending all that it starts."""

import asyncio
import os
import re
import shlex
import shutil
import signal
import subprocess
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, closing, contextmanager, suppress

import psutil

from ratoon.core.errors import ConfigError, hide_passwords

KEPT_BYTES = 65_536
DRAIN_SECONDS = 1

# Kills its own group when its stdin closes, which happens even if this process dies by SIGKILL.
_GROUP_LEADER = ["/bin/sh", "-c", "trap '' HUP INT TERM; read _; kill -s KILL 0"]


def read_command(text: str, flag: str, example: str) -> list[str]:
    """The words of a command that was given as a setting. No shell reads it."""
    if re.search(r"(?i)api[-_]?key|-password\b", text) or hide_passwords(text) != text:
        raise ConfigError(
            f"{flag} is saved with the run, so pass passwords and keys in the environment."
        )
    try:
        command = shlex.split(text)
    except ValueError as error:
        raise ConfigError(f"{flag} is not a command: {error}.") from None
    if not (command and shutil.which(command[0])):
        raise ConfigError(f"{flag} must begin with a program, as in '{example}'.")
    return command


class Program(asyncio.SubprocessProtocol):
    """What a program has done so far.

    Attributes:
        stdout: The last `KEPT_BYTES` of its standard output.
        stderr: The same of its standard error.
        exited: Gets the exit code, or minus the signal that killed it.
        closed: Is done once it has exited and all its output has been read.
    """

    def __init__(self) -> None:
        self.stdout, self.stderr = bytearray(), bytearray()
        self.exited: asyncio.Future[int | None] = asyncio.Future()
        self.closed: asyncio.Future[None] = asyncio.Future()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert isinstance(transport, asyncio.SubprocessTransport)
        self._transport = transport

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        kept = self.stdout if fd == 1 else self.stderr
        kept += data
        del kept[:-KEPT_BYTES]

    def process_exited(self) -> None:
        self.exited.set_result(self._transport.get_returncode())

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set_result(None)


@asynccontextmanager
async def started(
    command: Sequence[str], stdin: bytes, environment: Mapping[str, str]
) -> AsyncIterator[Program]:
    """Start a program, and kill it with all that it started, however this block or process ends."""
    with _process_group() as group:
        transport, program = await asyncio.get_running_loop().subprocess_exec(
            Program, *command, env=environment, process_group=group
        )
        with closing(transport):
            try:
                pipe = transport.get_pipe_transport(0)
                assert isinstance(pipe, asyncio.WriteTransport)
                pipe.write(stdin)
                pipe.close()
                yield program
                if program.exited.done():  # a filter such as tee may still be writing
                    await asyncio.wait([program.closed], timeout=DRAIN_SECONDS)
            finally:
                if not program.exited.done():
                    _kill_tree(transport.get_pid())
                _kill_group(group)
                await asyncio.wait([program.closed], timeout=DRAIN_SECONDS)


@contextmanager
def _process_group() -> Iterator[int]:
    """A new group, which the terminal's Ctrl-C does not reach."""
    with subprocess.Popen(_GROUP_LEADER, stdin=subprocess.PIPE, process_group=0) as leader:
        try:
            yield leader.pid
        finally:
            _kill_group(leader.pid)


def _kill_group(group: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(group, signal.SIGKILL)


def _kill_tree(pid: int) -> None:
    """For the processes that have left the group, as an MCP client's servers do."""
    with suppress(psutil.Error):
        root = psutil.Process(pid)
        if root.ppid() == os.getpid():  # or it has just ended, and its id is another's
            for process in (root, *root.children(recursive=True)):
                with suppress(psutil.Error):
                    process.kill()
