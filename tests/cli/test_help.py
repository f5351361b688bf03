"""Every command that the help or the manual shows must be one that Ratoon takes."""

import re
import shlex
from itertools import takewhile
from pathlib import Path

import pytest

import ratoon
from ratoon.cli.commands import COMMANDS
from ratoon.cli.parsing import parse
from ratoon.training.settings import TrainConfig

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("examples/*.sh"))]


def commands_in(script):
    """The words after each ``ratoon`` that begins a command."""
    for line in script.replace("\\\n", " ").splitlines():
        if found := re.search(r"(?:^\s*(?:\w+=\S+ )*|uv run |[|&;] )ratoon (.*)", line):
            words = shlex.split(found[1], comments=True)
            yield list(takewhile(lambda word: not re.match(r"\d?[|&<>]", word), words))


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_is_listed_and_its_help_has_an_example_that_parses(cli, name):
    assert f"\n  {name} " in cli("--help").out
    page = cli(name, "--help").out
    examples = list(commands_in(re.search(r"(?s)\nExamples?:\n(.*?)\n\n", page)[1]))

    assert {words[0] for words in examples} == {name}
    assert all(callable(parse(words)) for words in examples)


def test_the_help_has_every_setting_with_its_default(cli):
    page = " ".join(cli("help", "train").out.split())

    flags = [f" --{name.replace('_', '-')}" for name in TrainConfig.model_fields]
    assert [flag for flag in flags if not re.search(f"{flag}[ ,]", page)] == []
    assert "--lora-rank N The rank of a new adapter. Default: 16." in page
    assert "--lora, --no-lora" in page


@pytest.mark.parametrize("name", ["promote", "compare", "watch", "atropos"])
def test_the_help_does_not_offer_a_flag_that_the_command_refuses(cli, name):
    assert "\n  --adapter " not in cli(name, "--help").out


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_manual_uses_only_commands_and_flags_that_exist(page):
    text = page.read_text()
    scripts = [text] if page.suffix == ".sh" else re.findall(r"(?s)```sh\n(.*?)```", text)
    commands = [words for script in scripts for words in commands_in(script)]

    assert all("--help" in words or callable(parse(words)) for words in commands)
    assert set(re.findall(r"`ratoon (\w+)", text)) <= {*COMMANDS, "COMMAND"}


def test_every_public_name_can_be_imported():
    assert all(getattr(ratoon, name) for name in ratoon.__all__)
    assert set(ratoon.__all__) <= set(dir(ratoon))
