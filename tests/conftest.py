import os
import sys
from collections import Counter
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec

import pytest
from hypothesis import settings

import ratoon
from ratoon.cli.app import main
from tests.runs import code, write_jsonl
from tests.tools import NOT_INSTALLED, OLD_TINKER, QLORA, TOOLS, program, require, skyrl

os.environ.setdefault("OMP_NUM_THREADS", "1")  # each worker has one core
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["WANDB_MODE"] = "offline"
os.environ["WANDB_ERROR_REPORTING"] = "false"
os.environ["TINKER_BASE_URL"] = "http://127.0.0.1:9"
os.environ["TINKER_TELEMETRY"] = "0"
for variable in ("DATABASE_URL", "TINKER_API_KEY", "ATROPOS_API_URL", "VLLM_PORT"):
    os.environ.pop(variable, None)
# Without bytecode, each process that a test starts spends most of its time compiling torch.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
for tool in ("llama", "ollama", "node", "geckodriver"):
    os.environ["PATH"] += f"{os.pathsep}{TOOLS / tool / 'bin'}"
sys.path[:0] = [str(OLD_TINKER), str(QLORA)]

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """Begin with the files that take longest, so that no worker is left with one at the end."""
    real = {item.path for item in items if item.get_closest_marker("real_model")}
    sizes = Counter(item.path for item in items)
    items.sort(key=lambda item: (item.path not in real, -sizes[item.path], item.path))


def pytest_terminal_summary(terminalreporter):
    reasons = (report.longrepr[2] for report in terminalreporter.stats.get("skipped", ()))
    missing = Counter(text.partition(NOT_INSTALLED)[2] for text in reasons if NOT_INSTALLED in text)
    if missing:
        terminalreporter.section("skipped, because this machine lacks", yellow=True)
        for name, count in sorted(missing.items()):
            terminalreporter.line(f"{name}: {count} test{'s' * (count > 1)}")
        terminalreporter.line(".ci/run installs what is missing, and runs these tests too.")


@pytest.fixture(scope="session")
def chromium():
    return program("chromium", "Chromium")


@pytest.fixture
def bitsandbytes():
    require(find_spec("bitsandbytes"), "bitsandbytes")


@pytest.fixture(scope="session")
def tiny_models(tmp_path_factory):
    """Maps an architecture's name to the folder of a tiny model."""
    from tests.models import make_model

    return cache(lambda name: make_model(tmp_path_factory.mktemp(name), name))


@pytest.fixture(scope="session")
def tiny_families(tmp_path_factory):
    """Maps a name in `tests.families.FAMILIES` to the folder of a tiny checkpoint."""
    from tests.families import tiny_family

    return cache(lambda name: tiny_family(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="session")
def tiny_model(tiny_models):
    return tiny_models("llama")


@pytest.fixture(scope="session")
def postgres():
    """A running `tests.postgres.Cluster`."""
    from tests.postgres import Cluster

    with Cluster() as cluster:
        yield cluster


@pytest.fixture(params=["sqlite", "postgresql"])
def database_url(request, tmp_path):
    """An empty database of each kind."""
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path / 'store.sqlite'}"
    return request.getfixturevalue("postgres").new_database()


@pytest.fixture(scope="session")
def tinker_url(tiny_model, tmp_path_factory):
    with skyrl(tiny_model, tmp_path_factory.mktemp("skyrl")) as url:
        yield url


@pytest.fixture
def on_tinker(tinker_url, monkeypatch):
    """Points the SDK at a local server of the tiny model."""
    monkeypatch.setenv("TINKER_BASE_URL", tinker_url)
    monkeypatch.setenv("TINKER_API_KEY", "tml-local")


@pytest.fixture(scope="session")
def chats(tmp_path_factory):
    """30 chats with one answer, which split into 22 to train, 2 to validate and 6 to test."""
    rows = [{"prompt": f"Q{n}", "response": "yes", "number": n} for n in range(30)]
    return write_jsonl(tmp_path_factory.mktemp("data") / "chats.jsonl", rows)


@pytest.fixture(scope="session")
def new_chats(tmp_path_factory):
    """Enough others for a verdict on a loss."""
    rows = [{"prompt": f"New {n}", "response": "yes"} for n in range(200)]
    return write_jsonl(tmp_path_factory.mktemp("data") / "new.jsonl", rows)


@pytest.fixture(scope="session")
def sft(tiny_model, chats):
    """The settings of a short supervised run."""
    return {
        "task": "chat",
        "data": chats,
        "model": tiny_model,
        "backend": "cpu",
        "precision": "float32",
        "max_tokens": 4,
        "steps": 2,
        "lr": 0.01,
    }


@pytest.fixture(scope="session")
def grpo(sft):
    """The settings of a short GRPO run, whose groups are never tied."""
    return sft | {"reward": code("checksum"), "batch_size": 2, "group_size": 4}


@pytest.fixture(scope="session")
def sft_run(sft, tmp_path_factory):
    """A finished supervised run. Tests must leave it as it is."""
    return ratoon.train(**sft | {"steps": 12}, output=tmp_path_factory.mktemp("sft") / "run")


@pytest.fixture
def run(tmp_path):
    """Where the test's run goes."""
    return tmp_path / "run"


@dataclass(frozen=True)
class Finished:
    code: int
    out: str
    err: str


@pytest.fixture
def cli(capfd, tmp_path, monkeypatch):
    """Runs the command in this process, in an empty folder. A traceback fails the test."""
    monkeypatch.chdir(tmp_path)

    def cli(*arguments):
        capfd.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return Finished(stop.value.code, *capfd.readouterr())

    return cli
