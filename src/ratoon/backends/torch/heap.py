"""What memory a process keeps between passes on a CPU. These settings hold for all of it."""

import ctypes
import gc
import os
import platform

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3

MOST_KEPT = 2**30
LARGEST_REUSED = 2**25
"""The most that glibc allows."""

KERNELS_KEPT = 64
"""A pass needs about ten, and all its layers share them."""


def keep_freed_memory() -> None:
    """By default glibc hands it back after each pass, and the next faults every page in again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_TRIM_THRESHOLD, MOST_KEPT)
        libc.mallopt(M_MMAP_THRESHOLD, LARGEST_REUSED)


def release_memory() -> None:
    """Once a model or an adapter is done with, hand back what it took.

    Its parts refer to each other, and Python may not look for such old cycles for days. What is
    then free lies in gaps of the heap, which glibc hands back only when it is asked.
    """
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def keep_few_kernels() -> None:
    """oneDNN compiles one for each number of rows, and by default keeps 1,024: hundreds of MB.

    Keeping fewer costs some speed. It takes effect only before the first product.
    """
    for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):  # its own, and torch's
        os.environ.setdefault(cache, str(KERNELS_KEPT))
