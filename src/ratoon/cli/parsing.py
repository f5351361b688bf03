"""Parsing a command line, and setting up logging and the environment for the command."""

import inspect
import logging
import os
import sys
from collections.abc import Callable, Sequence
from functools import partial, reduce
from operator import or_
from pkgutil import resolve_name
from types import GenericAlias, UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from cyclopts import App, CycloptsError, Parameter, UnusedCliTokensError
from dotenv import load_dotenv

from ratoon.cli.commands import find_command
from ratoon.cli.terminal import Notices
from ratoon.config.settings import Settings
from ratoon.core.errors import ConfigError
from ratoon.integrations.elizaos.old_trainer import translate

logger = logging.getLogger(__name__)


def command_of(name: str) -> tuple[Callable[..., int], type[Settings]]:
    """A command's function, and the class of its settings."""
    command = resolve_name(f"ratoon.cli.{find_command(name).function}")
    return command, resolve_name(command.settings) if vars(command) else Settings


def parser_of(name: str) -> App:
    """A parser of the command's own arguments, with a flag for each of its settings."""
    command, settings = command_of(name)
    own = [p for p in inspect.signature(command).parameters.values() if p.kind != p.VAR_KEYWORD]
    flags = [
        inspect.Parameter(
            setting,
            inspect.Parameter.KEYWORD_ONLY,
            default=field.get_default(call_default_factory=True),
            annotation=Annotated[
                _unconstrained(field.annotation), Parameter(help=field.description)
            ],
        )
        for setting, field in settings.model_fields.items()
    ]

    def with_flags(*arguments: Any, **given: Any) -> int:
        return command(*arguments, **given)

    with_flags.__doc__ = command.__doc__
    with_flags.__annotations__ = {parameter.name: parameter.annotation for parameter in own + flags}
    vars(with_flags)["__signature__"] = inspect.Signature(own + flags)
    return App(
        name=f"ratoon {name}",
        default_command=with_flags,
        default_parameter=Parameter(negative_iterable=(), negative_none=()),
        help_flags=(),
        version_flags=(),
    )


def _unconstrained(hint: Any) -> Any:
    """A type without its bounds, which the library checks and explains better than the parser."""
    if get_origin(hint) is Annotated:
        return _unconstrained(get_args(hint)[0])
    if get_origin(hint) in (Union, UnionType):
        return reduce(or_, map(_unconstrained, get_args(hint)))
    if get_origin(hint) is tuple:
        return GenericAlias(tuple, tuple(map(_unconstrained, get_args(hint))))
    return hint


def parse(words: Sequence[str]) -> Callable[[], int]:
    """Read a command and its flags. Nothing is done until the result is called."""
    name, *flags = translate(words)
    texts: dict[str, Any] = {}
    for setting, extract in (("columns", _without_columns), ("stop", _without_stops)):
        if setting in command_of(name)[1].model_fields:
            flags, texts[setting] = extract(flags)
    try:
        command, bound, _ = parser_of(name).parse_args(
            flags, exit_on_error=False, print_error=False
        )
    except CycloptsError as error:
        said = str(error)
        if isinstance(error, UnusedCliTokensError):
            said = f"No flag comes before: {' '.join(error.unused_tokens or ())}"
        raise ConfigError(f"{said}\nSee: ratoon {name} --help") from None
    return partial(command, *bound.args, **{k: v for k, v in texts.items() if v}, **bound.kwargs)


def _without_columns(flags: Sequence[str]) -> tuple[list[str], str]:
    """Set aside each ``part=column`` after any --columns, however many words they take."""
    others, pairs, inside = [], [], False
    for word in flags:
        name, _, joined = word.partition("=")
        if name == "--columns":
            pairs.append(joined)
        elif inside and not word.startswith("-") and ("=" in word or not pairs[-1]):
            pairs[-1] += f" {word}"
        else:
            others.append(word)
        inside = name == "--columns" or (inside and word not in others[-1:])
    return others, " ".join(pairs).strip() or " " * len(pairs)


def _without_stops(flags: Sequence[str]) -> tuple[list[str], list[str]]:
    """Set aside the texts of --stop, since the parser reads "[1]" as JSON and "---" as a flag."""
    others, stops, words = [], [], iter(flags)
    for word in words:
        name, is_joined, text = word.partition("=")
        if name == "--stop" and (stop := text if is_joined else next(words, None)) is not None:
            stops.append(stop)
        else:
            others.append(word)
    return others, stops


def execute(words: Sequence[str]) -> int:
    """Run a command line, and return its exit code."""
    logger, notices = logging.getLogger("ratoon"), Notices()
    logger.setLevel(logging.INFO)
    logger.addHandler(notices)
    logging.lastResort = Notices(logging.WARNING)  # for the logs of other libraries
    try:
        _set_environment()
        return parse(words)()
    finally:
        logger.removeHandler(notices)


def _set_environment() -> None:
    """Load .env files and set defaults, without overriding variables that are already set."""
    for file in (".env.local", ".env"):
        try:
            load_dotenv(file, encoding="utf-8-sig")
        except ValueError:  # UTF-16, as PowerShell writes it, fails to decode or holds NULs
            raise ConfigError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    if not sys.stderr.isatty():  # transformers obeys it too, and its bars would litter a log
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
