"""A suite as the store keeps it. It is JSON, so reading one runs no code."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import TypeAdapter, ValidationError

from ratoon.core.episodes import Problem
from ratoon.core.errors import ConfigError, DataError, TaskError
from ratoon.core.faults import first_fault
from ratoon.core.seeds import fingerprint
from ratoon.core.task import Metric
from ratoon.market import Scenario
from ratoon.store import Store

FORMAT_VERSION = 1


@dataclass(frozen=True)
class SavedSuite:
    """Problems in full, with all else that decides how a policy scores on them."""

    name: str
    metric: Metric
    seed: int
    settings: dict[str, Any]
    """Those that it fixes, as it was saved with them."""
    problems: tuple[Problem, ...]
    scenarios: tuple[Scenario, ...]
    """The worlds that trading problems name."""
    code: tuple[str, ...]
    """A fingerprint of the task's code, and then one of each reward's."""
    from_python: bool
    """Whether any of that code was given as an object, which no file name leads back to."""
    rules: str
    """A fingerprint of the archetypes that score it, and of what the simulator makes of it."""
    release: str
    """The version of Ratoon that saved it."""
    version: int = FORMAT_VERSION

    def record(self) -> dict[str, Any]:
        """The suite as JSON values.

        Raises:
            TaskError: A problem would not come back as it is.
        """
        for problem in self.problems:
            if not _survives_json(problem.row):
                raise TaskError(
                    f"The problem {problem.id} cannot be saved. Its row may hold only text, "
                    "finite numbers, booleans, None, lists, and dicts whose keys are text."
                )
        return dict(json.loads(json.dumps(_SUITE.dump_python(self, warnings=False))))

    @staticmethod
    def read(record: Mapping[str, Any], origin: str) -> "SavedSuite":
        check_version(record, origin)
        try:
            return _SUITE.validate_python(record)
        except ValidationError as error:
            raise damaged(error, origin) from None


_SUITE = TypeAdapter(SavedSuite)


def read_suite(store: Store, name: str) -> SavedSuite:
    """The suite of this name, or a `ConfigError` that lists the others."""
    if (saved := store.evidence.suite(name)) is None:
        names = ", ".join(store.evidence.suite_names())
        others = f"which has: {names}." if names else "nor any other. See: ratoon suites --help"
        raise ConfigError(f"There is no suite {name!r} in {store.name}, {others}")
    return SavedSuite.read(saved.content, f"The suite {name}")


def check_version(record: Mapping[str, Any], origin: str) -> None:
    """Refuse a suite or an evaluation in a format that this release does not know."""
    if record.get("version") != FORMAT_VERSION:
        raise DataError("was written by a newer Ratoon. Upgrade to open it.", origin)


def damaged(error: ValidationError, origin: str) -> DataError:
    """The first fault of a stored record."""
    fault = first_fault(error)
    return DataError(f"is damaged: {fault.problem}", origin, fault.field)


def _survives_json(value: Mapping[str, Any]) -> bool:
    try:
        return fingerprint(json.loads(json.dumps(value, allow_nan=False))) == fingerprint(value)
    except (TypeError, ValueError, RecursionError):
        return False
