"""Keeping freed memory for the next tensors, on a CPU.

By default glibc hands it back to the system after each pass, and the next pass faults every page
in again.
"""

import ctypes
import platform

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3

MOST_KEPT = 2**30
LARGEST_REUSED = 2**25
"""The most that glibc allows."""


def keep_freed_memory() -> None:
    """This holds for the whole process."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_TRIM_THRESHOLD, MOST_KEPT)
        libc.mallopt(M_MMAP_THRESHOLD, LARGEST_REUSED)
