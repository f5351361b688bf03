"""The manual's page of settings. To write it anew: python -m tests.promises.settings_page"""

from collections import defaultdict
from pathlib import Path

from ratoon.cli.commands import COMMANDS
from ratoon.cli.help import arguments_of, usage_of

PAGE = Path(__file__).parents[2] / "docs" / "settings.md"
TRAINING = {"train", "sweep", "watch"}
GROUPS = {
    "the task commands": TRAINING | {"eval", "compare", "suites", "promote", "atropos"},
    "the training commands": TRAINING,
}
INTRODUCTION = """# Settings

A setting has one name everywhere: `--lora-rank` as a flag, and `lora_rank` in a TOML file and in
Python. Flags override the file, which overrides the task's defaults, which override those below.
`ratoon COMMAND --help` lists one command's flags and its other arguments. This page is generated
from the same source. Where a flag is listed again for one command, that entry holds for it.

The training commands are `train`, `sweep` and `watch`. The task commands are those, `eval`,
`compare`, `suites`, `promote` and `atropos`.
"""


def in_words(commands):
    for name, group in GROUPS.items():
        if group <= set(commands):
            return ", ".join([name, *(f"`{c}`" for c in commands if c not in group)])
    return ", ".join(f"`{command}`" for command in commands)


def page():
    commands = defaultdict(list)
    for command in COMMANDS:
        for title, arguments in arguments_of(command).items():
            for argument in arguments if title != "Arguments" else ():
                commands[title, *usage_of(argument)].append(command)
    subjects, commands_with = defaultdict(dict), defaultdict(list)
    for (title, typed, meaning), takers in commands.items():
        subjects[title][typed, meaning] = takers
        commands_with[typed] += takers
    blocks = [INTRODUCTION]
    for title, flags in subjects.items():
        widest = [c for c in COMMANDS if any(c in takers for takers in flags.values())]
        lines = [f"## {title}", "", f"For {in_words(widest)}.", ""]
        for (typed, meaning), takers in flags.items():
            lacking = [c for c in widest if c not in commands_with[typed]]
            only = f" Only for {', '.join(takers)}." if len(takers) < len(lacking) else ""
            but = f" Not for {', '.join(lacking)}." if lacking else ""
            lines.append(f"- `{typed}`: {meaning}{only or but}")
        blocks.append("\n".join(lines) + "\n")
    return "\n".join(blocks)


if __name__ == "__main__":
    PAGE.write_text(page())
