"""Fingerprints of the user's tasks and rewards, which a suite cannot hold but can recognise."""

import ast
import inspect
import textwrap
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ratoon.core.errors import ConfigError, describe
from ratoon.core.seeds import fingerprint
from ratoon.rewards import Reward
from ratoon.workflows.setup.user_code import Reference, name_of


def code_of(settings: Mapping[str, Any]) -> list[Any]:
    """The task and then each reward, as the names or the objects that were given."""
    rewards = settings.get("reward", ())
    return [settings["task"], *(rewards if isinstance(rewards, list | tuple) else [rewards])]


def code_fingerprint(code: object) -> str:
    """Blind to comments, to layout and to where a file lies. Nothing is run.

    That of a ``file.py:name`` covers the whole file, and the modules beside it that it imports.
    That of an object covers only its own function or class.
    """
    if isinstance(code, str) and ".py:" not in code:
        return code  # a built-in task
    if isinstance(code, str):
        reference = Reference.parse(code, "of the form file.py:name")
        weight = 1.0 if reference.weight is None else reference.weight
        return fingerprint([reference.name, weight, *_sources(reference.file, set())])
    thing, weight = (code.function, code.weight) if isinstance(code, Reward) else (code, 1.0)
    named = thing if inspect.isroutine(thing) or inspect.isclass(thing) else type(thing)
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(named)))
    except (OSError, TypeError, SyntaxError):
        raise ConfigError(
            f"The source of {name_of(thing)} cannot be read, so a suite could not tell if it "
            "changed. Define it in a file, and give it as file.py:name."
        ) from None
    return fingerprint([float(weight), ast.unparse(tree)])


def _sources(file: Path, seen: set[Path]) -> Iterator[str]:
    seen.add(file)
    try:
        tree = ast.parse(file.read_bytes())
    except OSError as error:
        raise ConfigError(f"Cannot read {file}: {error.strerror}.") from None
    except (SyntaxError, ValueError) as error:
        raise ConfigError(f"{file} failed to load: {describe(error)}") from None
    yield ast.unparse(tree)
    for module in _imports(tree):
        neighbour = file.parent / f"{module}.py"
        if neighbour not in seen and neighbour.is_file():
            yield from _sources(neighbour, seen)


def _imports(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module:
            yield node.module
