"""Trained weights in the forms that other runtimes read, each checked as it was written."""

from ratoon.export.check import Agreement
from ratoon.export.exporter import Export, Format, export
from ratoon.export.trained import Trained

__all__ = ["Agreement", "Export", "Format", "Trained", "export"]
