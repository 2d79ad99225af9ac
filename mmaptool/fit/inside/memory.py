"""These functions measure a single process. Only Linux tells all of it; elsewhere psutil gives the private part."""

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
from .small_objects import SmallObjects

DETAILED = sys.platform == "linux"
_SIZE = re.compile(rb"^(\w+):\s+(\d+) kB", re.MULTILINE)
_HEAP = re.compile(rb"\[heap\]\nSize:\s+(\d+).*?\nRss:\s+(\d+)", re.DOTALL)
_is_paused = False


def status(pid: int | str = "self") -> dict[str, int]:
    """Return a process's memory figures, such as RssAnon and VmPTE, in bytes, from which `check` measures a script.

    They come from /proc/PID/status. On other systems there is only this process's RssAnon.
    """
    if not DETAILED:
        return {"RssAnon": _private()}
    with open(f"/proc/{pid}/status", "rb") as file:
        sizes = {name.decode(): int(size) * 1024 for name, size in _SIZE.findall(file.read())}
    return {"RssAnon": sizes.get("VmRSS", 0)} | sizes  # gVisor does not tell the kinds apart


def _private() -> int:
    """Return this process's private bytes, on a system without /proc."""
    import psutil

    process: Any = psutil.Process()
    return int(process.memory_info().private if sys.platform == "win32" else process.memory_full_info().uss)


def anonymous(sizes: dict[str, int] | None = None) -> int:
    """Return the bytes that no file backs, in RAM or swap, from a `status` or else of this process now."""
    sizes = sizes or status()
    return sizes["RssAnon"] + sizes.get("VmSwap", 0)


def own(pid: int) -> int:
    """Return a process's anonymous memory that no other shares, which is what one more forked worker would cost.

    It is added up mapping by mapping, since the kernel's own sum would count a freshly written file's pages too.
    """
    if not DETAILED:
        return _private()
    total = private = 0
    with open(f"/proc/{pid}/smaps", "rb") as file:
        for line in file:
            if line.startswith((b"Private_Clean:", b"Private_Dirty:")):
                private += int(line.split()[1])
            elif line.startswith(b"Anonymous:"):
                total += min(private, int(line.split()[1]))
                private = 0
    return total * 1024


def descriptors() -> int:
    """Count this process's open descriptors, or return 0 on Windows."""
    return 0 if sys.platform == "win32" else len(os.listdir("/dev/fd"))


def mappings() -> int:
    """Count this process's memory mappings, to compare with vm.max_map_count, or return 0 if that is unknown."""
    if not DETAILED:
        return 0
    with open("/proc/self/maps", "rb") as file:
        return sum(1 for _ in file)


def open_paths() -> list[str]:
    """Return the paths that this process has open, newest last, to name the file if a Dataset leaks descriptors.

    The list is empty if the system does not tell.
    """
    if not DETAILED:
        return []
    paths = []
    for number in sorted(map(int, os.listdir("/proc/self/fd"))):
        with suppress(OSError):
            paths.append(os.readlink(f"/proc/self/fd/{number}"))
    return paths


@functools.cache
def _libc() -> Any:
    return ctypes.CDLL(None) if DETAILED else None


def trim() -> None:
    """Give freed memory back to the kernel."""
    release = getattr(_libc(), "malloc_trim", None)
    if release:
        release(0)


@contextmanager
def collections_paused() -> Iterator[None]:
    """Pause the garbage collector while we make many objects.

    They could bring on a full collection, which writes to the pages that forked workers share.
    """
    global _is_paused
    was_enabled = gc.isenabled()
    if was_enabled:
        _is_paused = True
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            resume_collections()


def resume_collections() -> None:
    """End a pause. A worker that is forked during one calls this, to collect as the script's own workers would."""
    global _is_paused
    if _is_paused:
        _is_paused = False
        gc.enable()


class _MallocCounts(ctypes.Structure):
    """_MallocCounts is glibc's struct mallinfo2. Only the fields that are read here have real names."""

    _fields_ = tuple((name, ctypes.c_size_t) for name in ("heap", "a", "b", "c", "mapped", "d", "e", "used", "f", "g"))


def _malloc_counts() -> Any:
    """Return glibc's mallinfo2, which tells memory in use from freed memory that would look like a leak.

    Without it, give freed memory back instead, and return zeros.
    """
    count = getattr(_libc(), "mallinfo2", None)
    if count:
        count.restype = _MallocCounts
        return count()
    trim()
    return _MallocCounts()


@functools.cache
def _small_objects() -> SmallObjects:
    return SmallObjects(_libc())


def allocated() -> tuple[int, int]:
    """Return the bytes that malloc and Python have handed out, which is exact, and the rest, which goes by pages.

    What malloc keeps of freed memory is in neither.
    """
    counts = _malloc_counts()
    objects = _small_objects().in_use() if counts.heap else 0
    return counts.used + counts.mapped + objects, anonymous() - counts.heap - counts.mapped - objects


def in_use() -> int:
    """Return the bytes that this process really uses, without the freed memory that malloc keeps."""
    return sum(allocated())


def freed() -> int:
    """Return the bytes in RAM that malloc keeps for reuse. They creep up for thousands of samples, as a leak does."""
    counts = _malloc_counts()
    if not counts.heap:
        return 0
    # Of the main thread's heap, the kernel tells how much is in RAM. Other threads' heaps are taken to be, whole.
    with open("/proc/self/smaps", "rb") as file:
        absent = sum(int(size) - int(resident) for size, resident in _HEAP.findall(file.read())) * 1024
    return int(counts.heap - counts.used - absent)


class Window:
    """A Window finds the most memory that this process takes from now on.

    The kernel keeps the mark, so it misses none.
    """

    def __init__(self) -> None:
        """Reset the kernel's high-water mark of this process's memory, so that `peak` covers only what follows."""
        if DETAILED:
            with suppress(OSError), open("/proc/self/clear_refs", "wb", buffering=0) as file:
                file.write(b"5")  # this resets the high-water mark
        self._start, self._began = status(), time.monotonic()
        self.start = anonymous(self._start)

    def seconds(self) -> float:
        """Return the time since the window was opened."""
        return time.monotonic() - self._began

    def peak(self) -> int:
        """Return this process's peak anonymous memory since this object was made, even one that sampling misses."""
        now = status()
        ends = max(self.start, anonymous(now))
        if now.get("VmHWM", 0) <= self._start.get("VmHWM", 0):
            return ends
        # The mark counts the pages of files as well.
        file_backed = max(sizes.get("RssFile", 0) + sizes.get("RssShmem", 0) for sizes in (self._start, now))
        return max(ends, now["VmHWM"] - file_backed)


class IdleFork:
    """An IdleFork is a child that does nothing, and so keeps the old copy of each page that its parent rewrites."""

    def __init__(self) -> None:
        """Fork a child that only sleeps, to measure the copy-on-write memory that forked workers would keep alive."""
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
        """Kill the idle child, and return the bytes of old pages that it alone kept as its parent rewrote them.

        Forked DataLoader workers would keep the same. Pages that `sibling`, a real worker forked with it, has rewritten
        too are left out.
        """
        pid, self.pid = self.pid, 0
        if not pid or sys.platform != "linux":
            return 0
        before = 0
        with suppress(OSError):
            before = own(sibling or pid)
        with suppress(OSError):
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
            if sibling:  # the old pages that the two shared have now become the sibling's own
                return max(own(sibling) - before, 0)
        return 0 if sibling else before
