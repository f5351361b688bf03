"""Readers for the data files that users bring: JSON lines, JSON arrays and CSV."""

from ratoon.formats.files import read_chats, read_records
from ratoon.formats.rows import ChatRow, Reading, Record

__all__ = ["ChatRow", "Reading", "Record", "read_chats", "read_records"]
