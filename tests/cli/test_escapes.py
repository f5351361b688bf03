"""Escape codes in data are shown as text, on every way to the terminal."""

import io
import subprocess
import sys

import pytest

import ratoon
from ratoon.cli.terminal import showing_progress, stderr
from tests.runs import write_jsonl

CODES = "\x1b]2;owned\x07\x9b2J\r"
SHOWN = r"\x1b]2;owned\x07\x9b2J\x0d"


def test_an_error(cli, tmp_path):
    row = {"prompt": "Anyone?", "response": f"<action>{CODES}.</action>"}
    path = write_jsonl(tmp_path / "cases.jsonl", [row])
    finished = cli("train", "--task", "should-respond", "--data", path)
    assert finished.code == 1
    assert SHOWN.lower() in finished.err.lower()
    assert finished.err.replace("\n", "").isprintable()


def test_a_models_answer(cli, tiny, monkeypatch):
    monkeypatch.setattr(ratoon.Conversation, "say", lambda _, text, on_text, *__: on_text(CODES))
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hi"))
    assert cli("chat", *tiny).out == f"{SHOWN}\n"


def test_progress_bars(monkeypatch, capsys):
    monkeypatch.setattr(stderr, "_force_terminal", True)
    monkeypatch.setattr(stderr, "is_interactive", True)
    with showing_progress() as progress:
        progress(CODES, 1, 2, CODES)
    shown = capsys.readouterr().err
    assert "owned" in shown
    assert "\x1b]" not in shown


@pytest.mark.parametrize(
    "code",
    [
        "logging.getLogger('ratoon.tasks').warning('%s', CODES)",
        "ratoon.doctor = lambda: logging.getLogger('uvicorn').error(CODES) or []; main(['doctor'])",
        "ratoon.doctor = lambda: exec('raise RuntimeError(CODES)'); main(['doctor'])",
    ],
    ids=["a notice in a script", "another library's log", "a traceback"],
)
def test_what_python_itself_prints(code, tmp_path):
    start = f"import logging, ratoon; from ratoon.cli.app import main; CODES = {CODES!a}"
    command = [sys.executable, "-c", f"{start}\n{code}"]
    shown = subprocess.run(command, capture_output=True, cwd=tmp_path, check=False).stderr.decode()
    assert shown.count(SHOWN) == 1
    assert "\x1b" not in shown
