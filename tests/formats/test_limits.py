"""Input past a limit is refused by a process that has little memory and little time."""

import gzip
import resource
import subprocess
import sys

import pytest

MEGABYTE = b"x" * 2**20
TOO_MUCH = {
    "a record of a gigabyte": (b'{"prompt": "', MEGABYTE, 1000, "longer than 10,000,000"),
    "a CSV file of a gigabyte": (b"prompt\n", MEGABYTE + b"\n", 1000, "250,000,000 characters"),
    "lists a million deep": (b'{"steps": ', b"[" * 10**6, 1, "more than 200 levels"),
    "objects a million deep": (b"", b'{"a":' * 10**6, 1, "more than 200 levels"),
}


def cap():
    resource.setrlimit(resource.RLIMIT_DATA, (900 * 10**6,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (60, 60))


@pytest.mark.parametrize("name", TOO_MUCH)
def test_it_is_refused_with_the_limit(tmp_path, name):
    start, part, times, message = TOO_MUCH[name]
    (tmp_path / "logs.gz").write_bytes(gzip.compress(start) + gzip.compress(part) * times)

    command = [sys.executable, "-m", "ratoon", "import", "logs.gz", "--dry-run"]
    done = subprocess.run(command, cwd=tmp_path, preexec_fn=cap, capture_output=True, text=True)

    assert done.returncode == 1
    assert message in " ".join((done.stdout + done.stderr).split())
    assert "Traceback" not in done.stderr
