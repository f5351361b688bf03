"""All that programs may rely on. To pin what is new: python -m tests.promises.surface"""

import dataclasses
import inspect
from importlib import import_module
from pathlib import Path
from unittest.mock import MagicMock

from fastapi import FastAPI
from pydantic import BaseModel

from ratoon.cli.commands import COMMANDS
from ratoon.cli.parsing import parser_of
from ratoon.serve.api import api_app
from ratoon.serve.bridge import bridge_app
from ratoon.serve.generate import generate_app
from ratoon.workflows.serving.dashboard import dashboard

PINNED = Path(__file__).with_name("surface.txt")
PACKAGES = "evaluation export formats market rewards services store tokens"
TAUGHT = {
    "ratoon.core.actions": ["Decision"],
    "ratoon.core.observations": ["Observation"],
    "ratoon.core.replies": ["parse_reply"],
    "ratoon.rewards.chat_models": ["EndpointModel"],
    "ratoon.rollout.client": ["run_agent"],
}
"""What the manual and the examples take from inner modules."""


def pinned():
    """Pairs of an owner, such as a function or a command, and one thing that it offers."""
    lines = (line.partition(": ") for line in PINNED.read_text().splitlines())
    return {(owner, offer) for owner, _, offers in lines for offer in offers.split()}


def present():
    return {*_python(), *_flags(), *_routes()}


def _python():
    packages = ["ratoon", *(f"ratoon.{name}" for name in PACKAGES.split())]
    public = {package: import_module(package).__all__ for package in packages}
    for module, names in (public | TAUGHT).items():
        for name in names:
            owner, thing = f"{module}.{name}", getattr(import_module(module), name)
            yield module, name
            if inspect.isclass(thing) and thing.__module__.startswith("ratoon"):
                yield from _members(owner, thing)
            elif inspect.isfunction(thing):
                yield from _parameters(owner, thing)


def _members(owner, kind):
    if issubclass(kind, BaseModel):
        yield from ((owner, f".{name}") for name in kind.model_fields)
    elif dataclasses.is_dataclass(kind):
        yield from ((owner, f".{field.name}") for field in dataclasses.fields(kind))
    for base in (base for base in kind.__mro__ if base.__module__.startswith("ratoon")):
        for name in vars(base):
            member = getattr(kind, name, None)
            if not name.startswith(("_", "model_")):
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
