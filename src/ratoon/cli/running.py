"""What all commands share: their common flags, and how a result is shown."""

import json
from collections.abc import Callable
from typing import Annotated, Any, Protocol, TypeVar

from cyclopts import Parameter
from pydantic import BaseModel

from ratoon.cli.terminal import showing_progress, stderr, stdout_to_stderr
from ratoon.core.progress import Progress

Settings = Parameter(name="*")
Json = Annotated[
    bool, Parameter(name="--json", negative=(), help="Print the result as one JSON object.")
]
Switch = Annotated[bool, Parameter(negative=())]


class Result(Protocol):
    @property
    def refused(self) -> tuple[str, ...]: ...

    def summary(self) -> dict[str, Any]: ...


R = TypeVar("R", bound=Result)


def stated(settings: BaseModel | None) -> dict[str, Any]:
    """The settings that were typed. Defaults stay out, or they would override a config file."""
    return settings.model_dump(exclude_unset=True) if settings else {}


def run(
    work: Callable[[Progress], R],
    show: Callable[[R], None],
    as_json: bool,
    failed: Callable[[R], object] = lambda _: False,
) -> int:
    """Do the work with progress on stderr, print its result, and return the exit code."""
    with stdout_to_stderr(), showing_progress() as progress:
        result = work(progress)
    if as_json:
        print(json.dumps(result.summary()))
    else:
        show(result)
    if result.refused:
        stderr.print(f"Records refused, as listed above: {len(result.refused)}.", style="yellow")
    return 1 if result.refused or failed(result) else 0
