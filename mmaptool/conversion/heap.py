"""What glibc's allocator keeps of the blocks that a conversion frees. Elsewhere, these do nothing."""

import ctypes
import gc
import sys
from typing import Any

from mmaptool.machine.system.cores import usable_cores
from mmaptool.units import MiB

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


def _glibc() -> Any:
    return libc if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim") else None


def reuse_batches() -> None:
    """For a process of our own, before it has threads.

    Left alone, each thread's heap keeps the most that it ever held, or else returns a batch's pages and at once faults
    them in again. Here two cores share a heap, which keeps a few batches and nothing larger.
    """
    if libc := _glibc():
        libc.mallopt(_M_ARENA_MAX, max(1, usable_cores() // 2))
        libc.mallopt(_M_MMAP_THRESHOLD, 6 * MiB)
        libc.mallopt(_M_TRIM_THRESHOLD, 16 * MiB)


def trim_heap() -> None:
    if libc := _glibc():
        libc.malloc_trim(0)


def give_back_memory() -> None:
    """The failed attempt's frames hold the record. And glibc keeps freed blocks of up to 32 MiB for each thread."""
    gc.collect()
    if libc := _glibc():
        libc.mallopt(_M_MMAP_THRESHOLD, 4 * MiB)
        libc.mallopt(_M_TRIM_THRESHOLD, 8 * MiB)
    trim_heap()
