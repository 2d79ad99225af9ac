"""What a trial reads off the machine while it runs."""

from __future__ import annotations

import functools
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import astuple, dataclass, field
from pathlib import Path
from typing import Any

from mmaptool.findings import Code
from mmaptool.machine.limits.room import RamGauge
from mmaptool.machine.system import processes, procfs

SHM = Path("/dev/shm")
_LONGEST_FOLDER = 52  # multiprocessing puts its sockets 50 characters deeper, and their paths may have 103


@dataclass(frozen=True)
class Usage:
    """Named as in `Needs`: the first three are over all processes, and the rest of the neediest."""

    ram: int = 0
    shm: int = 0
    commit: int = 0
    address_space: int = 0
    writable: int = 0
    descriptors: int = 0
    mappings: int = 0

    def greatest(self, other: Usage) -> Usage:
        return Usage(*map(max, astuple(self), astuple(other)))


@dataclass(frozen=True)
class Look:
    """One look at the run. `surges` is what a process held beyond its `private` memory, since the look before."""

    usage: Usage = Usage()
    shared: int = 0  # in /dev/shm or not
    private: dict[int, int] = field(default_factory=dict)
    surges: dict[int, int] = field(default_factory=dict)
    heaps: dict[int, int] = field(default_factory=dict)  # malloc's own, without the large blocks that it maps

    def to_fields(self) -> list[Any]:
        return [
            astuple(self.usage),
            self.shared,
            *(list(each.items()) for each in (self.private, self.surges, self.heaps)),
        ]

    @classmethod
    def from_fields(cls, fields: list[Any]) -> Look:
        return cls(Usage(*fields[0]), fields[1], *map(dict, fields[2:]))


class Meter:
    def __init__(self) -> None:
        self._before: dict[int, dict[str, int]] = {}

    def sample(self, pids: Iterable[int]) -> Look:
        tree = processes.measure(pids)
        each = [(part.address_space, part.data, part.descriptors, part.mappings) for part in tree.processes]
        commit = sum(part.data for part in tree.processes) + tree.shared
        # Reading the processes one by one can count a batch that has just ended together with the one that follows it.
        excess = max(tree.shm - _shm_used(), 0) if tree.shm else 0
        before, self._before = self._before, {part.pid: _status(part.pid) for part in tree.processes}
        now = self._before
        private = {part.pid: part.private + part.page_tables for part in tree.processes}
        surges = {pid: surge for pid in before.keys() & now.keys() if (surge := _surge(before[pid], now[pid])) > 0}
        shared = tree.shared - excess
        usage = Usage(sum(private.values()) + shared, tree.shm - excess, commit, *map(max, zip(*each, strict=True)))
        return Look(usage, shared, private, surges, {pid: _heap(pid) for pid in private})


def _status(pid: int) -> dict[str, int]:
    with suppress(OSError):
        return procfs.sizes(procfs.read(pid, "status")) if processes.DETAILED else {}
    return {}


def _heap(pid: int) -> int:
    maps = b""
    with suppress(OSError), open(f"/proc/{pid}/maps", "rb") as file:
        maps = file.read(8192)  # it follows the program
    return sum(int(end, 16) - int(start, 16) for start, end in re.findall(rb"(?m)^(\w+)-(\w+) .*\[heap\]$", maps))


def _surge(before: dict[str, int], now: dict[str, int]) -> int:
    """By the kernel's high-water mark, which counts the pages of files too."""
    if "RssAnon" not in before or now.get("VmHWM", 0) <= before["VmHWM"]:
        return 0
    backed = max(status["RssFile"] + status["RssShmem"] for status in (before, now))
    return now["VmHWM"] - backed - now["RssAnon"]


def _shm_used() -> int:
    space = shutil.disk_usage(SHM)
    return space.used if space.total else sys.maxsize


_ram_gauge = functools.cache(RamGauge)


def ram_room() -> int:
    return _ram_gauge().room()


def shm_room() -> int | None:
    """None where /dev/shm sets no limit."""
    with suppress(OSError):
        if sys.platform == "linux" and (space := shutil.disk_usage(SHM)).total:
            return space.free
    return None


def rooms() -> dict[Code, int]:
    """What is left of each limit that other people's processes depend on as well."""
    left = {Code.HOST_OOM_KILL: ram_room()}
    if sys.platform == "win32":
        from mmaptool.machine.system import windows

        return {Code.COMMIT_LIMIT: windows.memory_status().ullAvailPageFile, **left}
    if sys.platform == "linux":
        from mmaptool.machine.system import linux

        with suppress(OSError, KeyError, ValueError):
            if (commit := linux.commit()).enforced and commit.room is not None:
                left[Code.COMMIT_LIMIT] = commit.room
    return left


def folder_on_disk() -> str:
    """A temporary folder, and if possible not a tmpfs, where a stand-in file's pages could not be reclaimed."""
    usual = tempfile.gettempdir()
    if sys.platform != "win32":
        for folder in (usual, "/var/tmp", "/tmp"):
            if len(folder) <= _LONGEST_FOLDER and os.access(folder, os.W_OK) and not is_in_memory(folder):
                return folder
    return usual


def is_in_memory(folder: str | Path) -> bool:
    return sys.platform == "linux" and procfs.file_id(os.stat(folder))[0] in procfs.tmpfs_devices()
