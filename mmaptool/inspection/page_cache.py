"""How much of some files is in the page cache, learned without reading them."""

from __future__ import annotations

import bisect
import itertools
import mmap
import os
import sys
from collections.abc import Sequence

import numpy as np

from mmaptool.files import fs
from mmaptool.inputs.describe import DataFile
from mmaptool.units import MiB

# Asking about every page of a terabyte takes seconds, so past this many windows an even sample stands for the rest.
_WINDOWS = 256
_WINDOW_BYTES = 4 * MiB


def cached_bytes(files: Sequence[DataFile]) -> int | None:
    """None where the system does not tell."""
    if any(fs.is_url(file.path) for file in files):
        return None
    ends = list(itertools.accumulate(file.size for file in files))
    try:
        if sum(-(-file.size // _WINDOW_BYTES) for file in files) <= _WINDOWS:
            windows = [(file, start) for file in files for start in range(0, file.size, _WINDOW_BYTES)]
            return round(sum(_share(file, start) * min(_WINDOW_BYTES, file.size - start) for file, start in windows))
        shares = 0.0
        for number in range(_WINDOWS):
            place = ends[-1] * (2 * number + 1) // (2 * _WINDOWS)
            index = bisect.bisect_right(ends, place)
            inside = place - ends[index] + files[index].size
            shares += _share(files[index], inside - inside % _WINDOW_BYTES)
        return round(ends[-1] * shares / _WINDOWS)
    except (OSError, ValueError):
        return None


def _share(file: DataFile, start: int) -> float:
    if sys.platform == "win32":
        raise OSError("Windows has no such call")
    import ctypes

    length = min(_WINDOW_BYTES, file.size - start)
    pages = np.zeros(-(-length // mmap.PAGESIZE), np.uint8)
    with fs.open(file.path, buffered=False) as opened:
        may_write = os.geteuid() in (0, os.fstat(opened.fileno()).st_uid) or os.access(file.path, os.W_OK)
        if sys.platform == "linux" and not may_write:
            raise OSError("Linux calls every page cached to those who may not write the file")
        with mmap.mmap(opened.fileno(), length, offset=start, access=mmap.ACCESS_READ) as window:
            address = ctypes.c_void_p(np.frombuffer(window, np.uint8).ctypes.data)
            if ctypes.CDLL(None).mincore(address, ctypes.c_size_t(length), ctypes.c_void_p(pages.ctypes.data)):
                raise OSError("mincore failed")
    return np.count_nonzero(pages & 1) / len(pages)
