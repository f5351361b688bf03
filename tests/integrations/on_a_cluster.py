"""Starts a Ray head, trains on it, and then makes the same run again from an early checkpoint.

It is run by `tests.namespace`, with a config file and a folder.
"""

import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import ratoon
from ratoon.core.errors import ConfigError
from ratoon.integrations.ray.cluster import connected
from ratoon.services.processes import running

PORT = 6379
RESUMED_AT = 5


def copy_as_of(step, run, copy):
    shutil.copytree(run, copy)
    shutil.rmtree(copy / "adapter")
    for checkpoint in (copy / "checkpoints").glob("step-*"):
        if checkpoint.name != f"step-{step:06d}":
            shutil.rmtree(checkpoint)


def lose_most_of_a_crew(address):
    with connected(address, {}):
        from ratoon.integrations.ray.pool import ActorPool

        crew = ActorPool("clerk", 5, lambda: 41, {"CPU": 0}, remote_timeout=120)
        crew.wait_until_loaded()
        pids = [crew.start(lambda _: (os.getpid(), None))()[0] for _ in range(5)]
        crew._kind = crew._kind.options(num_cpus=99)  # new members find no place to run
        for lost in pids[:3], pids[3:4]:
            for pid in lost:
                os.kill(pid, signal.SIGKILL)
            answers = {crew.start(lambda held: (held + 1, None))()[0] for _ in range(2)}
        print("The crew answers", *answers)


def main(config, folder):
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    os.environ |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    ray = sys.executable, "-m", "ray.scripts.scripts"
    subprocess.run([*ray, "get-auth-token", "--generate"], check=True, capture_output=True)
    head = [
        *(*ray, "start", "--head", "--block"),
        *(f"--port={PORT}", "--num-cpus=2", "--include-dashboard=false"),
    ]
    log, address = folder / "ray.log", f"127.0.0.1:{PORT}"
    with running("Ray", head, log) as service:
        service.wait_for(PORT, lambda: "Ray runtime started" in log.read_text(), 120)
        try:
            ratoon.train(config, ray_address=address, workers=3, output=folder / "too large")
        except ConfigError as error:
            print(error)

        ratoon.train(config, ray_address=address, output=folder / "whole")
        calls = [path.stat().st_size for path in folder.glob("calls-*")]
        (folder / "calls").write_text(str(sum(calls)))

        copy_as_of(RESUMED_AT, folder / "whole", folder / "resumed")
        ratoon.train(output=folder / "resumed", resume=True)
        lose_most_of_a_crew(address)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
