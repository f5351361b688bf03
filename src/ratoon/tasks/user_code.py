"""A user's task or reward: finding it by ``file.py:name``, and telling whether it has changed."""

import ast
import importlib.util
import inspect
import re
import sys
import textwrap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from ratoon.config.plugins import TASKS
from ratoon.core.errors import ConfigError, describe
from ratoon.core.seeds import derive_seed, fingerprint
from ratoon.rewards.functions import Reward, wants_reasoning
from ratoon.rewards.trl import is_trl

TASK_CHOICES = f"{', '.join(TASKS)} or file.py:name"
_NUMBER = r"-?\d*\.?\d+(?:[eE][-+]?\d\d?)?"
_REFERENCE = re.compile(rf"(?P<file>.+\.py):(?P<name>[^\W\d]\w*)(?::(?P<weight>{_NUMBER}))?")


@dataclass(frozen=True)
class Reference:
    """A name in a Python file, with an optional weight."""

    file: Path
    name: str
    weight: float | None = None

    @classmethod
    def parse(cls, text: str, expected: str) -> "Reference":
        if not (found := _REFERENCE.fullmatch(text)):
            raise ConfigError(f"{text!r} is not {expected}.")
        weight = float(found["weight"]) if found["weight"] else None
        return cls(Path(found["file"]).expanduser().resolve(), found["name"], weight)

    def __str__(self) -> str:
        return f"{self.file}:{self.name}" + ("" if self.weight is None else f":{self.weight}")


class Passed(str):
    """The name of a task or reward that was passed from Python, which carries the object too.

    A config can thus hold only strings, like its saved form, and still deliver the object.
    """

    value: object

    def __str__(self) -> str:
        return self

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        """Another process gets only the name."""
        return str, (super().__str__(),)


def task_text(task: object) -> str | None:
    """A task as a config holds it."""
    if task is None:
        return None
    return _absolute(task) if isinstance(task, str) else _passed(name_of(task), task)


def reward_text(reward: object) -> str:
    """A reward as a config holds it."""
    if isinstance(reward, str):
        return _absolute(reward)
    function, weight = (
        (reward.function, reward.weight) if isinstance(reward, Reward) else (reward, 1.0)
    )
    return _passed(f"{name_of(function)}:{weight}", reward)


class UserCode:
    """Runs each file once, as a module that can import its neighbours."""

    def __init__(self) -> None:
        self._modules: dict[Path, ModuleType] = {}

    def task(self, text: str) -> object:
        """What ``--task`` names, if it is none of the registered ones."""
        if isinstance(text, Passed):
            return text.value
        return self.load(Reference.parse(text, f"a task: use {TASK_CHOICES}"))

    def rewards(self, texts: Sequence[str]) -> list[Reward]:
        """What ``--reward`` names, checked."""
        rewards: list[Reward] = []
        for text in texts:
            reward = self._reward(text)
            if not (callable(reward.function) and is_trl(reward.function)):
                own, function = ["messages", "reply", "row"], reward.function
                if callable(function) and wants_reasoning(function):
                    function = partial(function, reasoning="")
                check_arguments(function, text, own, " or (completions, **kwargs)")
            if any(other.name == reward.name for other in rewards):
                raise ConfigError(f"Two rewards are called {reward.name}; each needs its own name.")
            rewards.append(reward)
        return rewards

    def load(self, reference: Reference) -> object:
        if reference.file not in self._modules:
            self._modules[reference.file] = _run(reference.file)
        module = self._modules[reference.file]
        if not hasattr(module, reference.name):
            own = [n for n, v in vars(module).items() if inspect.getmodule(v) is module]
            listing = ", ".join(own) or "nothing"
            raise ConfigError(f"{reference.file} defines no {reference.name!r}. It has: {listing}.")
        return getattr(module, reference.name)

    def _reward(self, text: str) -> Reward:
        if not isinstance(text, Passed):
            reference = Reference.parse(text, "a reward: use file.py:name or file.py:name:weight")
            function: Any = self.load(reference)
            return Reward(
                reference.name, function, 1.0 if reference.weight is None else reference.weight
            )
        if isinstance(text.value, Reward):
            return text.value
        function = text.value
        named = getattr(function, "func", function)  # a partial has no name of its own
        return Reward(getattr(named, "__name__", type(named).__name__), function)


def name_of(thing: object) -> str:
    """How a saved config refers to an object that was passed from Python."""
    named = _definition(thing)
    file = getattr(inspect.getmodule(named), "__file__", None) or "<python>"
    return f"{file}:{getattr(named, '__qualname__', '')}"


def _definition(thing: object) -> Any:
    return thing if inspect.isroutine(thing) or inspect.isclass(thing) else type(thing)


def _run(file: Path) -> ModuleType:
    if not file.is_file():
        raise ConfigError(f"{file} does not exist.")
    script = sys.modules["__main__"]
    if Path(getattr(script, "__file__", "")).resolve() == file:
        return script  # which would start the same run again, if it ran once more
    spec = importlib.util.spec_from_file_location(f"ratoon_user_{derive_seed(str(file))}", file)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    if str(file.parent) not in sys.path:
        sys.path.append(str(file.parent))
    try:
        spec.loader.exec_module(module)
    except SystemExit:
        raise ConfigError(
            f'{file} exited as it was imported. Put its script under if __name__ == "__main__":'
        ) from None
    except Exception as error:
        raise ConfigError(f"{file} failed to load: {describe(error)}") from error
    return module


def check_arguments(
    function: Callable[..., object], text: str, names: Sequence[str], others: str = ""
) -> None:
    """Refuse a function that cannot be called with these arguments."""
    try:
        inspect.signature(function).bind(*names)
    except TypeError as error:
        forms = f"({', '.join(names)}){others}"
        raise ConfigError(f"{text} must be a function of {forms}: {error}") from error


def code_fingerprint(text: str) -> str:
    """Tells whether a task or a reward has changed, whatever its comments, layout and folder.

    For ``file.py:name`` it covers the whole file, and the modules beside it that it imports. For an
    object it covers only that function or class.
    """
    code = text.value if isinstance(text, Passed) else text
    if isinstance(code, str) and ".py:" not in code:
        return code  # a built-in task
    if isinstance(code, str):
        reference = Reference.parse(code, "of the form file.py:name")
        weight = 1.0 if reference.weight is None else reference.weight
        return fingerprint([reference.name, weight, *_sources(reference.file, set())])
    thing, weight = (code.function, code.weight) if isinstance(code, Reward) else (code, 1.0)
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(_definition(thing))))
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


def _absolute(text: str) -> str:
    is_reference = _REFERENCE.fullmatch(text) and not isinstance(text, Passed)
    return str(Reference.parse(text, "")) if is_reference else text


def _passed(name: str, value: object) -> Passed:
    text = Passed(_absolute(name))
    text.value = value
    return text
