"""The memory of single processes. Only Linux tells all of it; elsewhere psutil gives the private part."""

from __future__ import annotations

import ctypes
import functools
import gc
import os
import re
import signal
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from . import child

DETAILED = sys.platform == "linux"
_SIZE = re.compile(rb"^(\w+):\s+(\d+) kB", re.MULTILINE)
_HEAP = re.compile(rb"\[heap\]\nSize:\s+(\d+).*?\nRss:\s+(\d+)", re.DOTALL)
_is_paused = False


def status(pid: int | str = "self") -> dict[str, int]:
    if not DETAILED:
        return {"RssAnon": _private()}
    with open(f"/proc/{pid}/status", "rb") as file:
        sizes = {name.decode(): int(size) * 1024 for name, size in _SIZE.findall(file.read())}
    return {"RssAnon": sizes.get("VmRSS", 0)} | sizes  # gVisor does not tell the kinds apart


def _private() -> int:
    import psutil

    process: Any = psutil.Process()
    return int(process.memory_info().private if sys.platform == "win32" else process.memory_full_info().uss)


def anonymous(sizes: dict[str, int] | None = None) -> int:
    """What no file backs."""
    sizes = sizes or status()
    return sizes["RssAnon"] + sizes.get("VmSwap", 0)


def own(pid: int) -> int:
    """The anonymous pages that no other process has. The kernel's own sum would count a freshly written file's too."""
    if not DETAILED:
        return _private()
    total = private = 0
    with open(f"/proc/{pid}/smaps", "rb") as file:
        for line in file:
            if line.startswith((b"Private_Clean:", b"Private_Dirty:")):
                private += int(line.split()[1])
            elif line.startswith(b"Anonymous:"):
                total, private = total + min(private, int(line.split()[1])), 0
    return total * 1024


def descriptors() -> int:
    return 0 if sys.platform == "win32" else len(os.listdir("/dev/fd"))


def mappings() -> int:
    if not DETAILED:
        return 0
    with open("/proc/self/maps", "rb") as file:
        return sum(1 for _ in file)


def open_paths() -> list[str]:
    """The newest last."""
    paths = []
    for number in sorted(map(int, os.listdir("/proc/self/fd"))) if DETAILED else ():
        with suppress(OSError):
            paths.append(os.readlink(f"/proc/self/fd/{number}"))
    return paths


@functools.cache
def _libc() -> Any:
    return ctypes.CDLL(None) if DETAILED else None


def trim() -> None:
    """Give freed memory back to the kernel."""
    if release := getattr(_libc(), "malloc_trim", None):
        release(0)


@contextmanager
def collections_paused() -> Iterator[None]:
    """While we make many objects. They could bring on a full collection, which writes to pages that workers share."""
    global _is_paused
    was_enabled = gc.isenabled()
    _is_paused |= was_enabled
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            resume_collections()


def resume_collections() -> None:
    """A worker that is forked during a pause calls this, to collect as the script's own workers would."""
    global _is_paused
    if _is_paused:
        _is_paused = False
        gc.enable()


class _MallocCounts(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_size_t) for name in ("heap", "a", "b", "c", "mapped", "d", "e", "used", "f", "g"))


def _malloc_counts() -> Any:
    if count := getattr(_libc(), "mallinfo2", None):
        count.restype = _MallocCounts
        return count()
    trim()
    return _MallocCounts()


def allocated() -> tuple[int, int]:
    """What malloc has handed out, and what lies outside malloc. Neither moves as freed memory is kept for reuse."""
    counts = _malloc_counts()
    return counts.used + counts.mapped, anonymous() - counts.heap - counts.mapped


def in_use() -> int:
    return sum(allocated())


def freed() -> int:
    """What malloc keeps for reuse, in RAM. It creeps up for thousands of samples, just as a leak does."""
    counts = _malloc_counts()
    if not counts.heap:
        return 0
    # Of the main thread's heap, the kernel tells how much is in RAM. Other threads' heaps are taken to be, whole.
    with open("/proc/self/smaps", "rb") as file:
        absent = sum(int(size) - int(resident) for size, resident in _HEAP.findall(file.read())) * 1024
    return int(counts.heap - counts.used - absent)


class Window:
    """The most memory that this process takes from now on. The kernel keeps the mark, so no moment is missed."""

    def __init__(self) -> None:
        if DETAILED:
            with suppress(OSError), open("/proc/self/clear_refs", "wb", buffering=0) as file:
                file.write(b"5")
        self._start, self._began = status(), time.monotonic()
        self.start = anonymous(self._start)

    def seconds(self) -> float:
        return time.monotonic() - self._began

    def peak(self) -> int:
        now = status()
        ends = max(self.start, anonymous(now))
        if now.get("VmHWM", 0) <= self._start.get("VmHWM", 0):
            return ends
        # The mark counts the pages of files as well.
        backed = max(sizes.get("RssFile", 0) + sizes.get("RssShmem", 0) for sizes in (self._start, now))
        return max(ends, now["VmHWM"] - backed)


class IdleFork:
    """A forked process that does nothing, and so keeps the old copy of each page that this one goes on to write."""

    def __init__(self) -> None:
        self.pid = 0
        if sys.platform == "linux":
            with suppress(OSError), warnings.catch_warnings():
                warnings.simplefilter("ignore")  # that threads may deadlock a child, which this one never meets
                self.pid = os.fork()
                if not self.pid:
                    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
                    while True:
                        time.sleep(3600)
                child.emit(ours=self.pid)

    def close(self, sibling: int | None = None) -> int:
        """Return the size of those copies, less the pages that a `sibling`, forked with it, has rewritten too."""
        size, pid, self.pid = 0, self.pid, 0
        if pid and sys.platform == "linux":
            with suppress(OSError):
                size = -own(sibling) if sibling else own(pid)
            with suppress(OSError):
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)
                size += own(sibling) if sibling else 0
        return max(size, 0)
