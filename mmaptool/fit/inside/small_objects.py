"""The bytes that Python's small objects take. They lie outside malloc, and fill old holes before they take new pages.

So a leak of floats or strings shows nowhere else until it comes to some MiB, which slow steps do not reach.
"""

from __future__ import annotations

import ctypes
import math
import re
import sys
import time

_IN_USE = re.compile(rb"# bytes in allocated blocks\s*=\s*([\d,]+)")
_SPARE_TUPLES = re.compile(rb"(\d+) free \d+-sized PyTupleObjects \* (\d+) bytes each")
_HEADER_BYTES = _ALIGNMENT = 16  # The report leaves out the garbage collector's header.
_REPORT_BYTES = 2**15
_REST = 20  # times as long as a count took, since one walks the whole heap


class SmallObjects:
    """SmallObjects reads the report of Python's allocator, which is only ever printed to C's stderr. It needs glibc."""

    def __init__(self, libc: ctypes.CDLL) -> None:
        self._libc, self._report = libc, ctypes.create_string_buffer(_REPORT_BYTES)
        libc.fmemopen.restype = ctypes.c_void_p
        self._stream = ctypes.c_void_p(libc.fmemopen(self._report, ctypes.c_size_t(_REPORT_BYTES), b"w"))
        self._stderr = ctypes.c_void_p.in_dll(libc, "stderr")
        self._bytes, self._next_count = 0, 0.0

    def in_use(self) -> int:
        """Return their bytes as last counted, or 0 if Python has another allocator."""
        began = time.monotonic()
        if began >= self._next_count and self._stream:
            self._bytes = self._count()
            self._next_count = began + _REST * (time.monotonic() - began)
        return self._bytes

    def _count(self) -> int:
        self._libc.rewind(self._stream)
        usual, self._stderr.value = self._stderr.value, self._stream.value
        try:
            sys._debugmallocstats()
        finally:
            self._stderr.value = usual
        self._libc.fflush(self._stream)
        report = self._report.value
        found = _IN_USE.search(report)
        return int(found[1].replace(b",", b"")) - _spare_bytes(report) if found else 0


def _spare_bytes(report: bytes) -> int:
    """Return the bytes of the tuples that Python keeps for reuse. They pile up for thousands of steps, like a leak."""
    spare = _SPARE_TUPLES.findall(report)
    return sum(int(count) * math.ceil((int(size) + _HEADER_BYTES) / _ALIGNMENT) * _ALIGNMENT for count, size in spare)
