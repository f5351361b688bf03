"""All that the manual promises. To pin what is new: python -m tests.promises.surface"""

import dataclasses
import inspect
import re
from importlib import import_module
from pathlib import Path
from unittest.mock import MagicMock

from fastapi import FastAPI

from ratoon.cli.commands import COMMANDS
from ratoon.cli.parsing import parser_of
from ratoon.dashboard.app import dashboard
from ratoon.integrations.atropos.generation import generate_app
from ratoon.integrations.babylon.server import bridge_app
from ratoon.serve.api import api_app

PINNED = Path(__file__).with_name("surface.txt")
MANUAL = Path(__file__).parents[2] / "docs" / "reference.md"


def pinned():
    """Pairs of an owner, such as a function or a command, and one thing that it offers."""
    lines = (line.partition(": ") for line in PINNED.read_text().splitlines())
    return {(owner, offer) for owner, _, offers in lines for offer in offers.split()}


def documented():
    """Each module in the manual's table of Python names, with the names that the row lists."""
    table = MANUAL.read_text().partition("## Python names")[2].partition("\n## ")[0]
    rows = re.findall(r"^\| `(ratoon[\w.]*)` \| ([^|]+)", table, re.MULTILINE)
    return [(module, re.findall(r"`(\w+)`", names)) for module, names in rows]


def present():
    return {*_python(), *_flags(), *_routes()}


def _python():
    for module, names in documented():
        for name in names:
            owner, thing = f"{module}.{name}", getattr(import_module(module), name)
            yield module, name
            if inspect.isclass(thing) and thing.__module__.startswith("ratoon"):
                yield from _members(owner, thing)
            elif inspect.isfunction(thing):
                yield from _parameters(owner, thing)
                result = inspect.signature(thing).return_annotation
                if dataclasses.is_dataclass(result):
                    yield from (pin for pin in _members(f"{owner}()", result) if pin[1][0] == ".")


def _members(owner, kind):
    if dataclasses.is_dataclass(kind):
        yield from ((owner, f".{field.name}") for field in dataclasses.fields(kind))
    for base in (base for base in kind.__mro__ if base.__module__.startswith("ratoon")):
        for name in vars(base):
            member = getattr(kind, name, None)
            if not name.startswith("_"):
                yield owner, f".{name}"
            own = not name.startswith("_") or name in ("__init__", "__call__")
            if (
                own
                and (inspect.isfunction(member) or inspect.ismethod(member))
                and not issubclass(kind, tuple)
            ):
                yield from _parameters(f"{owner}.{name}", member)


def _parameters(owner, function):
    """Each one's name, its place if it has one, and whether it may be left out."""
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        name = parameter.name
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            yield owner, "*" if parameter.kind == parameter.VAR_POSITIONAL else "**"
        elif name != "self":
            yield owner, name if parameter.kind == parameter.KEYWORD_ONLY else f"{place}:{name}"
            if parameter.default is not parameter.empty:
                yield owner, f"{name}="


def _flags():
    for command in COMMANDS:
        for argument in parser_of(command).assemble_argument_collection():
            if argument.show and not argument.children:
                yield from ((f"$ ratoon {command}", name) for name in argument.names)
                for choice in argument.get_choices() or ():
                    yield f"$ ratoon {command}", f"{argument.name}={choice}"


def _routes():
    anything = MagicMock()
    apps = {
        "serve": api_app(anything, anything, anything, FastAPI()),
        "serve /dashboard": dashboard(anything, Path(), "default", anything),
        "bridge": bridge_app(),
        "train --task atropos": generate_app(anything, anything),
    }
    for name, app in apps.items():
        while not hasattr(app, "routes"):
            app = app._app
        for route in app.routes:
            for method in getattr(route, "methods", ()):
                yield f"HTTP {name}", f"{method}{route.path}"


if __name__ == "__main__":
    offers = {}
    for owner, offer in sorted(pinned() | present()):
        offers.setdefault(owner, []).append(offer)
    PINNED.write_text("".join(f"{owner}: {' '.join(each)}\n" for owner, each in offers.items()))
