"""From the user's own code to a task."""

import inspect
from collections.abc import Callable, Sequence

from ratoon.core.errors import ConfigError, TaskError, describe
from ratoon.core.task import Task
from ratoon.tasks.dataset import Files
from ratoon.tasks.function import FunctionTask


def build_own_task(found: object, name: str, files: Files | None) -> Task:
    """From an async function, a subclass of `Task`, or an instance of one."""
    if inspect.iscoroutinefunction(found):
        check_arguments(found, name, ["problem", "policy"])
        return FunctionTask(found, files)
    if inspect.isclass(found) and issubclass(found, Task):
        try:
            found = found()
        except Exception as error:
            raise TaskError(f"Cannot create {name}: {describe(error)}") from error
    if not isinstance(found, Task):
        raise ConfigError(
            f"{name} is neither a ratoon.Task nor an `async def name(problem, policy)`."
        )
    if files:
        raise ConfigError(f"{name} lists its own problems, so it takes no data files.")
    return found


def check_arguments(function: Callable[..., object], text: str, names: Sequence[str]) -> None:
    """Refuse a function that cannot be called with these arguments."""
    try:
        inspect.signature(function).bind(*names)
    except TypeError as error:
        raise ConfigError(f"{text} must be a function of ({', '.join(names)}): {error}") from error
