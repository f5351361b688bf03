"""The ``dataset`` command."""

from typing import TYPE_CHECKING, Annotated, Any

from ratoon.cli.running import Json, Settings, run, stated
from ratoon.workflows.settings.dataset import DatasetConfig

if TYPE_CHECKING:
    from ratoon.workflows.logs.dataset import DatasetResult

_NAMES_SHOWN = 8


def dataset(
    *, as_json: Json = False, settings: Annotated[DatasetConfig | None, Settings] = None
) -> int:
    """Write logs as chats, CSV, preference pairs, single calls or whole trajectories.

    Example: `ratoon dataset --data examples/logs --format chat --output chats.jsonl`
    """
    from ratoon.workflows.logs.dataset import write_dataset

    given = stated(settings)
    return run(lambda p: write_dataset(progress=p, **given), _show, as_json)


def _show(result: "DatasetResult") -> None:
    print(f"Rows written to {result.output}: {result.written}.")
    for name, value in result.diversity.items():
        if value:
            print(f"  {name.replace('_', ' '):<18}{_figures(value)}")


def _figures(value: Any) -> str:
    if not isinstance(value, dict):
        return f"{value:g}" if isinstance(value, float) else str(value)
    # A name comes from a log, and must hold no control character for the terminal to obey.
    shown = [f"{k if k.isprintable() else repr(k)} {_figures(v)}" for k, v in value.items()]
    return ", ".join(shown[:_NAMES_SHOWN] + ["..."] * (len(shown) > _NAMES_SHOWN))
