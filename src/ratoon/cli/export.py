"""The ``export`` command."""

from typing import TYPE_CHECKING, Annotated

import ratoon
from ratoon.cli.running import Json, Settings, run, stated
from ratoon.workflows.settings.export import ExportConfig

if TYPE_CHECKING:
    from ratoon.workflows.export import ExportResult


def export(
    adapter: str,
    /,
    *,
    as_json: Json = False,
    settings: Annotated[ExportConfig | None, Settings] = None,
) -> int:
    """Write a trained model for PEFT, transformers, llama.cpp or Ollama, and check it.

    Example:
      ratoon export runs/first --format gguf --output first-gguf

    Args:
        adapter: The folder of a run, an adapter or a whole model. Or NAME@3, or NAME@live.
    """
    given = stated(settings)
    return run(lambda p: ratoon.export_adapter(adapter, progress=p, **given), _show, as_json)


def _show(result: "ExportResult") -> None:
    size = sum(file.stat().st_size for file in result.files) / 1e6
    facts = filter(None, [result.format, result.dtype, f"{size:,.1f} MB"])
    print(f"Wrote {result.output} ({', '.join(facts)}).")
    print(f"Read back, it {result.check.in_words}.")
