"""`ratoon dashboard`, which serves the pages without a model."""

import json
import signal
import subprocess
import sys
import tarfile
from pathlib import Path

import httpx
import pytest

import ratoon
from tests import promises
from tests.dashboard.dashboards import add_call, every_page, showing
from tests.promises.stored import empty_home

KEY = "a-long-enough-secret"
WITHOUT_TORCH = """
import atexit, sys
from ratoon.cli.app import main
atexit.register(lambda: print(sorted({"torch", "transformers"} & sys.modules.keys())))
main(["dashboard", "--port", "0", "--json"])
"""


def test_all_that_the_first_release_stored_opens_without_torch():
    stored = Path(next(iter(promises.__path__)), "stored-1.tar.xz")
    with empty_home() as home, tarfile.open(stored) as archive:
        archive.extractall(home, filter="data")
        ratoon.migrate()
        command = [sys.executable, "-c", WITHOUT_TORCH]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
            try:
                url = json.loads(server.stdout.readline())["url"]
                pages = every_page(url)
            finally:
                server.send_signal(signal.SIGINT)
            assert (server.stdout.read().strip(), server.wait()) == ("[]", 0)

    assert url.startswith("http://127.0.0.1:")
    assert {"model", "window", "trajectory", "suite"} <= {
        httpx.URL(page).path.split("/")[2] for page in pages
    }


def test_it_has_the_guards_of_serve(tmp_path, monkeypatch):
    with pytest.raises(ratoon.ConfigError, match="set RATOON_API_KEY"):
        ratoon.serve_dashboard(host="0.0.0.0")
    with pytest.raises(ratoon.RatoonError, match="There is no store"):
        ratoon.serve_dashboard(database_url=f"sqlite:///{tmp_path / 'mistyped'}", port=0)

    with showing(tmp_path) as site, httpx.Client(base_url=site.url, trust_env=False) as http:
        assert http.get("/", follow_redirects=True).status_code == 200
        for headers in ({"Host": "other.example"}, {"Origin": "http://other.example"}):
            for method in ("GET", "POST"):
                assert http.request(method, "/dashboard/", headers=headers).status_code == 403

    monkeypatch.setenv("RATOON_API_KEY", KEY)
    with showing(tmp_path) as site, httpx.Client(base_url=site.url, trust_env=False) as http:
        for auth, status in [(None, 401), (("", "wrong"), 401), (("", KEY), 200)]:
            assert http.get("/dashboard/models", auth=auth).status_code == status

        add_call(site.store, id="c")
        for origin, auth, status in [
            ("http://other.example", ("", KEY), 403),
            (site.url, None, 401),
            (site.url, ("", KEY), 200),
        ]:
            sent = {"json": {"call": "c", "verdict": "bad"}, "headers": {"Origin": origin}}
            assert http.post("/dashboard/call/correct", auth=auth, **sent).status_code == status
