"""A command's help, with its flags sorted by subject."""

import inspect
import shutil
import textwrap
from collections.abc import Iterator
from typing import Any, get_args

from cyclopts import Argument

from ratoon.cli.parsing import command_of, parser_of

_FLAG_WIDTH = 28
_SPECIAL = {"--columns": "PART=NAME,...", "--reward-range": "LEAST MOST"}
_PLACEHOLDERS = {"Path": "PATH", "int": "N", "float": "X", "str": "TEXT", "dict": "JSON"}


def help_of(name: str) -> str:
    """What `ratoon NAME --help` prints."""
    width, subjects = min(max(shutil.get_terminal_size().columns, 60), 110), arguments_of(name)
    places = [_place(one) for one in subjects["Arguments"] if not one.name.startswith("-")]
    blocks = [" ".join(["Usage: ratoon", name, *places, "[FLAGS]"])]
    for text in str(inspect.getdoc(command_of(name)[0])).partition("Args:")[0].split("\n\n"):
        if text.strip():  # an example stays as it is, so that it can be copied
            blocks.append(text if text.startswith("Example") else textwrap.fill(text, width))
    for title, listed in subjects.items():
        blocks.append("\n".join([f"{title}:", *(x for one in listed for x in _entry(one, width))]))
    return "\n\n".join(blocks)


def arguments_of(name: str) -> dict[str, list[Argument]]:
    """A command's own arguments, and then its flags under the heading of the class of each."""
    settings = command_of(name)[1]
    arguments = parser_of(name).assemble_argument_collection(parse_docstring=True)
    left = {one.field_info.name: one for one in arguments if one.show and not one.keys}
    subjects = {"Arguments": [left.pop(n) for n in [*left] if n not in settings.model_fields]}
    classes = [base for kind in (settings, *settings.PARTS) for base in kind.__mro__]
    found = {
        kind: [
            left.pop(n)
            for n in inspect.get_annotations(kind)
            if n in left.keys() - settings.unlisted()
        ]
        for kind in dict.fromkeys(classes)
        if kind.__doc__
    }
    for kind in sorted(found, key=lambda kind: not vars(kind).get("LISTED_FIRST")):
        if found[kind]:
            title = str(kind.__doc__).partition("\n")[0].removesuffix(".")
            subjects.setdefault(title, []).extend(found[kind])
    return subjects


def usage_of(argument: Argument) -> tuple[str, str]:
    """How an argument is typed, and what it means."""
    name, default = argument.name, argument.field_info.default
    notes = [" ".join((argument.parameter.help or "").split())]
    if choices := argument.get_choices():
        notes.append(f"One of: {', '.join(choices)}.")
    if argument.is_flag():
        name = f"{name}, --no-{name[2:]}" if default is True else name
        notes += ["On by default."] if default is True else []
    elif name.startswith("-"):
        special = "CHOICE" if choices else _SPECIAL.get(name)
        name += " " + (special or _placeholder(argument.hint))
        if default not in (None, (), {}):
            notes.append(f"Default: {f'{default:g}' if isinstance(default, float) else default}.")
    return name, " ".join(notes)


def _entry(argument: Argument, width: int) -> Iterator[str]:
    name, meaning = usage_of(argument)
    lines = textwrap.wrap(meaning, width - _FLAG_WIDTH - 2, break_on_hyphens=False)
    if len(name) > _FLAG_WIDTH - 2:
        yield f"  {name}"
        name = ""
    for number, line in enumerate(lines):
        yield f"  {'' if number else name:<{_FLAG_WIDTH}}{line}"


def _place(argument: Argument) -> str:
    if argument.is_var_positional():
        return f"[{argument.name}...]"
    return argument.name if argument.required else f"[{argument.name}]"


def _placeholder(hint: Any) -> str:
    """For the type of one value, inside whatever makes it optional, bounded or repeatable."""
    return _PLACEHOLDERS.get(getattr(hint, "__name__", "")) or _placeholder(get_args(hint)[0])
