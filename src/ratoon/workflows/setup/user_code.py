"""Finding a user's task or reward by ``file.py:name``."""

import importlib.util
import inspect
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from ratoon.core.errors import ConfigError, describe
from ratoon.core.seeds import derive_seed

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


class UserCode:
    """Runs each file once, as a module that can import its neighbours."""

    def __init__(self) -> None:
        self._modules: dict[Path, ModuleType] = {}

    def load(self, reference: Reference) -> object:
        if reference.file not in self._modules:
            self._modules[reference.file] = _run(reference.file)
        module = self._modules[reference.file]
        if not hasattr(module, reference.name):
            own = [n for n, v in vars(module).items() if inspect.getmodule(v) is module]
            listing = ", ".join(own) or "nothing"
            raise ConfigError(f"{reference.file} defines no {reference.name!r}. It has: {listing}.")
        return getattr(module, reference.name)


def name_of(thing: object) -> str:
    """How a saved config refers to an object that was passed from Python."""
    named = thing if inspect.isroutine(thing) or inspect.isclass(thing) else type(thing)
    file = getattr(inspect.getmodule(named), "__file__", None) or "<python>"
    return f"{file}:{getattr(named, '__qualname__', '')}"


def _run(file: Path) -> ModuleType:
    if not file.is_file():
        raise ConfigError(f"{file} does not exist.")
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
