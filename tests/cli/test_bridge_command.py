import json
import os
import signal
import socket
import subprocess
import sys

import httpx


def test_the_command_serves_until_interrupted_even_with_an_event_stream_open():
    command = [sys.executable, "-m", "ratoon", "bridge", "--json", "--difficulty", "hard"]
    env = os.environ | {"SIMULATION_BRIDGE_PORT": "0", "SIMULATION_BRIDGE_TOKEN": "s3cret"}
    with subprocess.Popen(
        command, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as server:
        try:
            url = json.loads(server.stdout.readline())["url"]
            with httpx.Client(base_url=url, trust_env=False) as http:
                assert http.post("/init").status_code == 401
                http.headers["Authorization"] = "Bearer s3cret"
                npc = http.post("/init").json()["npcIds"][0]
                assert http.get(f"/scenario/{npc}").json()["ticksLeft"] == 6
                with http.stream("GET", "/trajectories/stream"):
                    server.send_signal(signal.SIGINT)
                    assert server.communicate(timeout=30) == (b"", b"")
        finally:
            server.kill()
    assert url.startswith("http://127.0.0.1:")
    assert server.returncode == 0


def test_a_host_that_others_can_reach_needs_a_token(cli, monkeypatch):
    monkeypatch.delenv("SIMULATION_BRIDGE_TOKEN", raising=False)
    monkeypatch.setattr("ratoon.commands.serve.listen", None)
    finished = cli("bridge", "--host", "0.0.0.0")
    assert finished.code == 2
    assert "set SIMULATION_BRIDGE_TOKEN" in finished.err


def test_a_port_that_is_taken_is_named(cli):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        finished = cli("bridge", "--port", port := taken.getsockname()[1])
    assert finished.code == 1
    assert f"Cannot listen on port {port}" in finished.err


def test_a_port_that_is_no_number_is_a_usage_error(cli, monkeypatch):
    monkeypatch.setenv("SIMULATION_BRIDGE_PORT", "many")
    finished = cli("bridge")
    assert finished.code == 2
    assert "SIMULATION_BRIDGE_PORT stands for --port" in finished.err
