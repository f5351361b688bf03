"""The backend for Apple silicon. Importing it needs the `mlx` extra."""

from ratoon.backends.mlx.backend import MlxBackend
from ratoon.backends.mlx.loading import detect

__all__ = ["MlxBackend", "detect"]
