"""The commands that train a model, talk to it and export it."""

import json
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ratoon
from ratoon.cli.terminal import (
    Json,
    Switch,
    run,
    show_labels,
    show_standings,
    show_table,
    stderr,
    takes,
)

if TYPE_CHECKING:
    from ratoon.commands.export import ExportResult
    from ratoon.commands.train import DryRun, SweepResult
    from ratoon.training.run import TrainResult


@takes("ratoon.training.settings:TrainConfig")
def train(
    config: Path | None = None,
    /,
    *,
    resume: Switch = False,
    dry_run: Switch = False,
    as_json: Json = False,
    **settings: Any,
) -> int:
    """Train a model, and test it against its starting point on unseen problems.

    Examples:
      ratoon train --data tickets.csv
      ratoon train --task should-respond --output runs/first
      ratoon train --output runs/first --resume

    Args:
        config: A TOML file of settings. Flags override it.
        resume: Go on with the run in --output.
        dry_run: Check the settings and the data, and print the resolved config.
    """
    settings |= {"config": config, "resume": resume}
    if dry_run:
        return run(lambda p: ratoon.dry_run(progress=p, **settings), _show_dry_run, as_json)
    return run(lambda p: ratoon.train(progress=p, **settings), _show_train, as_json)


def _show_train(result: "TrainResult") -> None:
    show_table(result.evidence.table())
    show_table(result.evidence.slice_table())
    show_labels(result.evidence.last)
    for sentence in (result.evidence.conclusion, *result.evidence.baselines):
        print(sentence)
    print(f"Weights: {result.adapter}")
    if result.best_checkpoint:
        print(f"Best on validation: {result.best_checkpoint}")
    print(f"Report: {result.report}")


def _show_dry_run(result: "DryRun") -> None:
    print(result.config.to_toml())
    print("# Problems: " + ", ".join(f"{n} {split}" for split, n in result.problems.items()))
    if result.teacher_calls is not None:
        calls = "at least " * result.teacher_may_get_more + f"{result.teacher_calls:,}"
        print(f"# Calls to the teacher, for answers that are not yet kept: {calls}")
    if result.judge_calls is not None:
        print(f"# Calls to the judge, without retries: at most {result.judge_calls:,}")
    if result.tokens:
        counts = (f"{count:,} to {name}" for name, count in vars(result.tokens).items())
        print(f"# Tokens, for one turn and the longest answers: about {', '.join(counts)}")


@takes("ratoon.training.settings:TrainConfig")
def sweep(
    config: Path | None = None, /, *, resume: Switch = False, as_json: Json = False, **settings: Any
) -> int:
    """Train an adapter for each archetype in turn, by default for all, and compare them.

    Example:
      ratoon sweep --archetype trader,degen --output runs/roles

    Args:
        config: A TOML file of settings. Flags override it.
        resume: Go on with the sweep in --output, given the same settings.
    """
    return run(
        lambda p: ratoon.sweep(config, resume=resume, progress=p, **settings),
        _show_sweep,
        as_json,
        failed=lambda result: result.failures,
    )


def _show_sweep(result: "SweepResult") -> None:
    if result.runs:
        show_standings("Archetype", {name: run.evidence.last for name, run in result.runs.items()})
        print(f"Runs: {result.output}")
    for name, cause in result.failures.items():
        print(f"{name} failed: {cause}")


@takes("ratoon.commands.settings:ChatConfig")
def chat(
    *, system: str | None = None, lines: Switch = False, as_json: Json = False, **settings: Any
) -> int:
    """Talk to a model. Piped input is one message.

    A classifier answers each message with a label, a tab and its probability.

    Example:
      echo "Hello" | ratoon chat --adapter runs/first

    Args:
        system: The system message.
        lines: Take each line of piped input as a turn of its own.
    """
    conversation = ratoon.Conversation(system, **settings)
    probabilities = []
    for message in map(str.strip, _messages(lines)):
        if not message:
            print(end="\n" * (lines and not as_json))  # so that answers stay beside their lines
            continue
        show = partial(print, end="", flush=True)
        conversation.say(message, *(() if as_json else (show, partial(show, file=sys.stderr))))
        if (probability := conversation.probability) is not None:
            probabilities.append(probability)
        if not as_json:
            print("" if probability is None else f"\t{probability:.4f}")
    if not (sys.stdin.isatty() or any(m["role"] == "user" for m in conversation.messages)):
        stderr.print("The input was empty, so there was nothing to answer.")
    if as_json:
        of_labels = {"probabilities": probabilities} if probabilities else {}
        print(json.dumps({"messages": conversation.messages} | of_labels))
    return 0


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


@takes("ratoon.export.settings:ExportConfig")
def export(adapter: str, /, *, as_json: Json = False, **settings: Any) -> int:
    """Write a trained model for PEFT, transformers, llama.cpp or Ollama, and check it.

    Example:
      ratoon export runs/first --format gguf --output first-gguf

    Args:
        adapter: The folder of a run, an adapter or a whole model. Or NAME@3, or NAME@live.
    """
    return run(
        lambda p: ratoon.export_adapter(adapter, progress=p, **settings), _show_export, as_json
    )


def _show_export(result: "ExportResult") -> None:
    size = sum(file.stat().st_size for file in result.files) / 1e6
    facts = filter(None, [result.format, result.dtype, f"{size:,.1f} MB"])
    print(f"Wrote {result.output} ({', '.join(facts)}).")
    print(f"Read back, it {result.check.in_words}.")
