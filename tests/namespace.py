"""A network that has only loopback. Ray asks cloud metadata addresses as it starts."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

_ENTER = [
    *("unshare", "-n" if os.geteuid() == 0 else "-rn"),
    *("sh", "-c", 'PATH="$PATH:/usr/sbin:/sbin" ip link set lo up && exec "$@"', "sh"),
]


def python_in_namespace(*arguments, **variables):
    """Run Python there, or skip the test if no such network can be made."""
    try:
        subprocess.run([*_ENTER, "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError) as error:
        pytest.skip(f"Ray runs only in a network namespace, which needs unshare and ip: {error}")
    # Ray's sockets need a shorter path than pytest's folders have.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        return subprocess.run(
            [*_ENTER, sys.executable, *map(str, arguments)],
            cwd=Path(__file__).parents[1],
            env=os.environ | {"HOME": home, "RAY_TMPDIR": home} | variables,
            capture_output=True,
            text=True,
        )
