"""The backend for Tinker's cloud. Importing it needs the `tinker` extra."""

from ratoon.backends.tinker.backend import TinkerBackend
from ratoon.backends.tinker.service import TinkerService

__all__ = ["TinkerBackend", "TinkerService"]
