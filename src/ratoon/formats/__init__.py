"""Readers for the files that users bring: chats, preference pairs and agents' logs."""

from ratoon.formats.babylon import to_babylon_row
from ratoon.formats.files import read_chats, read_preferences, read_records
from ratoon.formats.logged import Logged, calls_of, parse_trajectory, to_trajectory
from ratoon.formats.logs import read_trajectories
from ratoon.formats.rows import COLUMN_ROLES

__all__ = [
    "COLUMN_ROLES",
    "Logged",
    "calls_of",
    "parse_trajectory",
    "read_chats",
    "read_preferences",
    "read_records",
    "read_trajectories",
    "to_babylon_row",
    "to_trajectory",
]
