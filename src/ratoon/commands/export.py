"""Writing a trained model for other runtimes."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from ratoon.config.plugins import require_extra
from ratoon.core.errors import ConfigError
from ratoon.core.files import check_place, sync, writing
from ratoon.core.progress import Progress, no_progress
from ratoon.evaluation.trained_on import read_trained_on, write_trained_on
from ratoon.export.exporter import Agreement, Format, Trained, export
from ratoon.export.folders import MergedFormat, MlxFormat, PeftFormat
from ratoon.export.settings import ExportConfig, ExportFormat
from ratoon.export.source import find_trained

_ADAPTERS: dict[str, Callable[[Trained], Format]] = {"peft": PeftFormat, "mlx": MlxFormat}


@dataclass(frozen=True)
class ExportResult:
    """What was written, and how closely it follows the trained model when it is read back."""

    output: Path
    format: ExportFormat
    dtype: str | None
    """Of a whole model's weights. An adapter's are copied as they are."""
    files: tuple[Path, ...]
    check: Agreement
    refused: tuple[str, ...] = ()

    def summary(self) -> dict[str, Any]:
        """As ``--json`` prints it."""
        return {
            "output": str(self.output),
            "format": self.format,
            "dtype": self.dtype,
            "files": [str(file) for file in self.files],
            "check": asdict(self.check) | {"limit": self.check.limit},
        }


def export_adapter(
    adapter: str | Path | int, *, progress: Progress = no_progress, **settings: Any
) -> ExportResult:
    """Write trained weights for another runtime. Nothing appears unless it passes its check.

    Every format but GGUF keeps ``trained_on.json``. A killed export may leave a hidden ``.partial``
    folder, which can be deleted.

    Args:
        adapter: The folder of a run, of an adapter of PEFT or mlx-lm, or of a whole model. Or a
            version in the registry: its number, ``"NAME@3"`` or ``"NAME@live"``.
        **settings: Those of `ExportConfig`.

    Example:
        >>> export_adapter("runs/first", format="gguf", output="first-gguf").check.error
    """
    config = ExportConfig.read(settings)
    output = _checked_output(config)
    loose = config.format == "gguf" and output.suffix == ".gguf"
    targets = [output.with_suffix(".Modelfile"), output] if loose else [output]
    _check_unused(targets, may_be_folder=not loose)

    output.parent.mkdir(parents=True, exist_ok=True)
    with (
        writing(output),
        TemporaryDirectory(".partial", f".{output.name}.", output.parent) as scratch,
    ):
        trained = find_trained(adapter, config, Path(scratch))
        form = _format(config, trained, output.name if loose else "model.gguf")
        draft = Path(scratch, "export")
        marks = read_trained_on(trained.adapter, trained.model)
        written = export(trained, form, draft, config.dtype, progress)
        if marks and config.format != "gguf":
            write_trained_on(draft, marks)
        for path in filter(Path.is_file, draft.rglob("*")):
            sync(path)
        _check_unused(targets, may_be_folder=not loose)
        sources = [draft / "Modelfile", draft / output.name] if loose else [draft]
        for source, target in zip(sources, targets, strict=True):
            source.rename(target)
    files = tuple(targets if loose else sorted(output.iterdir()))
    dtype = None if config.format in _ADAPTERS else written.dtype
    return ExportResult(output, config.format, dtype, files, written.agreement)


def _checked_output(config: ExportConfig) -> Path:
    if config.output is None:
        raise ConfigError("Say where to write with --output.")
    if config.format in _ADAPTERS and config.dtype:
        raise ConfigError("--dtype is for --format merged or gguf. An adapter is copied as it is.")
    if config.format != "gguf" and config.output.suffix == ".gguf":
        raise ConfigError(f"To write {config.output}, add --format gguf.")
    if config.format == "gguf":
        require_extra("gguf", "--format gguf")
    check_place(config.output.expanduser())
    return config.output.expanduser().resolve()


def _check_unused(targets: list[Path], *, may_be_folder: bool) -> None:
    for path in targets:
        if path.exists() and not (may_be_folder and path.is_dir() and not any(path.iterdir())):
            raise ConfigError(
                f"{path} already exists, and is never overwritten. Choose another --output."
            )


def _format(config: ExportConfig, trained: Trained, gguf_name: str) -> Format:
    if config.format == "gguf":
        from ratoon.export.gguf_file import GgufFormat

        return GgufFormat(trained, gguf_name)
    return _ADAPTERS.get(config.format, MergedFormat)(trained)
