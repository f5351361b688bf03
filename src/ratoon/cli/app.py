"""The ``ratoon`` command."""

import io
import json
import logging
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, NoReturn

from cyclopts import App, CycloptsError, Parameter
from dotenv import load_dotenv
from pydantic import ValidationError

import ratoon
from ratoon.cli import (
    atropos,
    bridge,
    compare,
    dataset,
    export,
    registry,
    score,
    serve,
    simulate,
    store,
    suites,
    sweep,
    tables,
    watch,
)
from ratoon.cli.old_flags import translate
from ratoon.cli.running import FAILED, USAGE_ERROR, Json, Settings, Stop, Switch, run, stated
from ratoon.cli.terminal import Notices, stderr
from ratoon.workflows.settings.exam import EvalConfig
from ratoon.workflows.settings.layers import explain
from ratoon.workflows.settings.model import ModelConfig
from ratoon.workflows.settings.train import TrainConfig

app = App(
    name="ratoon",
    help="Train an LLM agent from what it did, and show with statistics whether it got better.",
    default_parameter=Parameter(negative_iterable=(), negative_none=()),
    result_action="return_value",
)


@app.command
def train(
    config: Path | None = None,
    /,
    *,
    resume: Switch = False,
    dry_run: Switch = False,
    as_json: Json = False,
    stop: Stop = None,
    settings: Annotated[TrainConfig | None, Settings] = None,
) -> int:
    """Train a model, and test it against its starting point on unseen problems.

    Example: `ratoon train --task chat --data chats.jsonl --epochs 2`

    Args:
        config: A TOML file of settings. Flags override it.
        resume: Go on with the run in --output.
        dry_run: Check the settings and the data, and print the resolved config.
    """
    given = {"config": config, "resume": resume, **_given(settings, stop)}
    if dry_run:
        return run(lambda p: ratoon.dry_run(progress=p, **given), tables.show_dry_run, as_json)
    return run(lambda p: ratoon.train(progress=p, **given), tables.show_training, as_json)


@app.command(name="eval")
def evaluate(
    *,
    as_json: Json = False,
    stop: Stop = None,
    settings: Annotated[EvalConfig | None, Settings] = None,
) -> int:
    """Score a model or an adapter, with a 95% interval.

    Example: `ratoon eval --task should-respond --adapter runs/first/adapter`

    With --suite, the score is kept, and held against the suite's baseline.
    """
    given = _given(settings, stop)
    return run(lambda p: ratoon.evaluate(progress=p, **given), suites.show_evaluation, as_json)


@app.command
def chat(
    *,
    system: str | None = None,
    lines: Switch = False,
    as_json: Json = False,
    stop: Stop = None,
    settings: Annotated[ModelConfig | None, Settings] = None,
) -> int:
    """Talk to a model. Piped input is one message.

    Example: `echo "Hello" | ratoon chat --adapter runs/first/adapter`

    Args:
        system: The system message.
        lines: Take each line of piped input as a turn of its own.
    """
    conversation = ratoon.Conversation(system, **_given(settings, stop))
    for message in filter(None, map(str.strip, _messages(lines))):
        if as_json:
            conversation.say(message)
        else:
            conversation.say(message, lambda text: print(text, end="", flush=True))
            print()
    if as_json:
        print(json.dumps({"messages": conversation.messages}))
    return 0


@app.command
def doctor(*, as_json: Json = False) -> int:
    """Say what this machine can run.

    Example: `ratoon doctor --json`
    """
    checks = ratoon.doctor()
    if as_json:
        print(json.dumps({"checks": [vars(check) for check in checks]}))
    else:
        tables.show_checks(checks)
    return 0


app.command(store.import_logs, name="import")
app.command(store.migrate)
app.command(store.windows)
app.command(score.score)
app.command(dataset.dataset)
app.command(simulate.simulate)
app.command(sweep.sweep)
app.command(bridge.bridge)
app.command(atropos.atropos)
app.command(compare.compare)
app.command(suites.suites)
app.command(registry.models)
app.command(registry.promote)
app.command(registry.rollback)
app.command(serve.serve)
app.command(watch.watch)
app.command(export.export)


def main(arguments: list[str] | None = None) -> NoReturn:
    """Run a command, and turn the errors that a user can mend into a message and an exit code."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    logger, notices = logging.getLogger("ratoon"), Notices()
    logger.setLevel(logging.INFO)
    logger.addHandler(notices)
    try:
        for file in (".env.local", ".env"):  # what is already set stays
            load_dotenv(file, encoding="utf-8-sig")
        words = translate(sys.argv[1:] if arguments is None else arguments)
        sys.exit(app(words, exit_on_error=False, print_error=False))
    except CycloptsError as error:
        cause = error.__cause__
        _fail(explain(cause) if isinstance(cause, ValidationError) else error, USAGE_ERROR)
    except ratoon.ConfigError as error:
        _fail(error, USAGE_ERROR)
    except (ratoon.RatoonError, OSError, UnicodeError) as error:
        _fail(error, FAILED)
    finally:
        logger.removeHandler(notices)


def _fail(error: Exception, code: int) -> NoReturn:
    stderr.print(f"Error: {error}", style="red")
    sys.exit(code)


def _given(settings: ModelConfig | None, stop: list[str] | None) -> dict[str, Any]:
    return {**stated(settings), "stop": stop}


def _messages(by_line: bool) -> Iterator[str]:
    if not sys.stdin.isatty():
        yield from sys.stdin if by_line else [sys.stdin.read()]
        return
    stderr.print("Type a message. Ctrl-D ends the chat.")
    try:
        while True:
            yield stderr.input("> ")
    except EOFError:
        stderr.print()
