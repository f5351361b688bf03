import socket
import subprocess
import sys
from contextlib import suppress
from unittest import mock

import psutil
import pytest

import ratoon
from ratoon.services import processes
from ratoon.services.processes import running
from tests.serving import eventually

STUBBORN_FAMILY = ["sh", "-c", "trap '' TERM; sleep 60 & echo $$ $!; wait"]


def family(log):
    eventually(lambda: log.exists() and log.read_text())
    return [int(number) for number in log.read_text().split()]


def is_alive(number):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(number).status() != psutil.STATUS_ZOMBIE
    return False


def test_the_whole_group_ends_with_the_block(tmp_path, monkeypatch):
    monkeypatch.setattr(processes, "GRACE_SECONDS", 0.2)
    with suppress(KeyboardInterrupt), running("It", STUBBORN_FAMILY, tmp_path / "log"):
        members = family(tmp_path / "log")
        assert all(map(is_alive, members))
        raise KeyboardInterrupt
    eventually(lambda: not any(map(is_alive, members)), 20)


def test_the_whole_group_ends_when_ctrl_c_cuts_its_grace_short(tmp_path):
    with suppress(KeyboardInterrupt), running("It", STUBBORN_FAMILY, tmp_path / "log") as service:
        members = family(tmp_path / "log")
        service.process.wait = mock.Mock(side_effect=[KeyboardInterrupt, 0])
    del service.process.wait
    service.process.wait(20)
    eventually(lambda: not any(map(is_alive, members)), 20)


def test_the_whole_group_ends_when_the_run_is_killed(tmp_path):
    program = f"""
import pathlib, time
from ratoon.services.processes import running
with running("It", {STUBBORN_FAMILY!r}, pathlib.Path({str(tmp_path / "log")!r})):
    print(flush=True)
    time.sleep(60)
"""
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as run:
        run.stdout.readline()
        members = family(tmp_path / "log")
        run.kill()
    eventually(lambda: not any(map(is_alive, members)), 20)


def test_a_listener_of_another_process_does_not_make_it_ready(tmp_path):
    with (
        socket.create_server(("127.0.0.1", 0)) as other,
        running("It", ["sleep", "60"], tmp_path / "log") as service,
        pytest.raises(ratoon.ServiceError, match=r"not ready within 0\.3 s"),
    ):
        service.wait_for(other.getsockname()[1], lambda: True, 0.3)


def test_a_failed_start_gives_the_end_of_its_log(tmp_path):
    command = ["sh", "-c", "seq 10000; echo no model; exit 2"]
    with (
        pytest.raises(ratoon.ServiceError, match=r"(?s)code 2\..*10000\nno model$") as failure,
        running("It", command, tmp_path / "log") as service,
    ):
        service.wait_for(1, lambda: True, 30)
    assert len(str(failure.value)) < 3000
