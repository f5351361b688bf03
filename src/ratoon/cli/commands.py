"""The list of commands. It imports none of them, so that `ratoon --help` answers at once."""

import difflib
from typing import NamedTuple

from ratoon.core.errors import ConfigError


class Command(NamedTuple):
    function: str
    """As ``module:name`` in this package."""
    summary: str


_SECTIONS = {
    "Train": {
        "train": Command("train:train", "Train a model, and test it against its starting point"),
        "sweep": Command("train:sweep", "Train an adapter for each archetype"),
        "chat": Command("train:chat", "Talk to a model"),
        "export": Command("train:export", "Write a model for PEFT, MLX, llama.cpp or Ollama"),
    },
    "Measure": {
        "eval": Command("measure:evaluate", "Score a model, with a 95% interval"),
        "compare": Command("measure:compare", "Test whether one model is better than another"),
        "suites": Command("measure:suites", "Save problems to test on, or list their scores"),
    },
    "Use logs": {
        "import": Command("logs:import_logs", "Put agents' logs into the store"),
        "windows": Command("logs:windows", "List what is ready to train on"),
        "score": Command("logs:score", "Rank trajectories, and show their rewards"),
        "dataset": Command("logs:dataset", "Write logs as chats, pairs or trajectories"),
        "forget": Command("logs:forget", "Delete a user's calls, or old ones, from the store"),
        "migrate": Command("logs:migrate", "Create or upgrade the store's tables"),
    },
    "Serve and keep improving": {
        "serve": Command("serve:serve", "Answer OpenAI clients, and keep their calls"),
        "dashboard": Command("serve:dashboard", "Show runs and calls, and take corrections"),
        "watch": Command("serve:watch", "Train on new logs, and promote what is better"),
        "kinds": Command("serve:kinds", "List the recurring calls, and which are taken over"),
        "models": Command("serve:models", "List the versions of each model"),
        "promote": Command("serve:promote", "Make an adapter live, if it is measurably better"),
        "rollback": Command("serve:rollback", "Go back to the previous live version"),
    },
    "Other": {
        "simulate": Command("other:simulate", "Play the simulated market, and write its logs"),
        "bridge": Command("other:bridge", "Serve that market behind Babylon's bridge protocol"),
        "atropos": Command("other:atropos", "Offer a task to an Atropos trainer"),
        "doctor": Command("other:doctor", "Say what this machine can run"),
    },
}
COMMANDS = {name: command for section in _SECTIONS.values() for name, command in section.items()}


def find_command(name: str) -> Command:
    """The command of that name, or an error with the nearest."""
    if name in COMMANDS:
        return COMMANDS[name]
    if name.startswith("-"):
        raise ConfigError(f"A command goes before {name}. `ratoon --help` lists the commands.")
    near = difflib.get_close_matches(name.lower(), COMMANDS)
    advice = f"Did you mean {near[0]}?" if near else "`ratoon --help` lists the commands."
    raise ConfigError(f"There is no command {name!r}. {advice}")


def overview() -> str:
    """What `ratoon --help` prints."""
    lines = [
        "Usage: ratoon COMMAND [FLAGS]",
        "",
        "Train an LLM agent from what it did, and show with statistics whether it got better.",
    ]
    for title, section in _SECTIONS.items():
        lines += ["", title, *(f"  {name:<11}{each.summary}" for name, each in section.items())]
    lines += ["", "Example:", "  ratoon train --task should-respond", ""]
    lines += ["`ratoon COMMAND --help` lists its flags, and `ratoon --version` gives the release."]
    return "\n".join(lines)
