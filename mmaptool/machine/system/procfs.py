"""What one Linux process maps and holds open. Each reader raises OSError once the process is gone or is not ours."""

from __future__ import annotations

import functools
import os
import re
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from mmaptool.units import KiB

DELETED = " (deleted)"
BLOCK = 512  # the unit of st_blocks, on every filesystem

# A file's device and inode, which stay the same however it is reached and after it has been unlinked.
FileId = tuple[int, int]

_MAPPED_FILE = rb"\n([0-9a-f]+)-([0-9a-f]+) ...(%s) ([0-9a-f]+) ([0-9a-f]+):([0-9a-f]+) (\d+) +([/\[].*)"
_ANY, _SHARED = re.compile(_MAPPED_FILE % b"."), re.compile(_MAPPED_FILE % b"s")
_SHARED_PSS = re.compile(_MAPPED_FILE % b"s" + rb"\n(?:.*\n)*?Pss: +(\d+)")


class Mapping(NamedTuple):
    """`end` is the offset in the file at which the mapping ends."""

    file: FileId
    path: str
    end: int


def read(pid: int, name: str) -> bytes:
    with open(f"/proc/{pid}/{name}", "rb") as file:
        return file.read()


def sizes(content: bytes) -> dict[str, int]:
    """The `Name: 12 kB` lines of a file in /proc, in bytes."""
    rows = [line.split() for line in content.splitlines() if line.endswith(b" kB")]
    return {os.fsdecode(row[0][:-1]): int(row[1]) * KiB for row in rows if len(row) == 3 and row[1].isdigit()}


def mappings(maps: bytes, *, shared_only: bool) -> list[Mapping]:
    """The mappings of files in the content of /proc/PID/maps."""
    return [_mapping(row) for row in (_SHARED if shared_only else _ANY).findall(b"\n" + maps) if row[6] != b"0"]


def shares_of_mappings(pid: int) -> Iterator[tuple[FileId, int]]:
    """For each shared mapping, its resident bytes divided among the processes that map them."""
    for row in _SHARED_PSS.findall(b"\n" + read(pid, "smaps")):
        yield _mapping(row).file, int(row[8]) * KiB


def _mapping(row: tuple[bytes, ...]) -> Mapping:
    start, stop, _, offset, major, minor, inode, path = row[:8]
    file = (os.makedev(int(major, 16), int(minor, 16)), int(inode))
    return Mapping(file, os.fsdecode(path), int(offset, 16) + int(stop, 16) - int(start, 16))


def descriptors(pid: int) -> list[str]:
    """A link for each open descriptor."""
    return [f"/proc/{pid}/fd/{number}" for number in os.listdir(f"/proc/{pid}/fd")]


def open_files(links: list[str], prefixes: tuple[str, ...]) -> Iterator[tuple[str, os.stat_result]]:
    """The regular files whose paths start so. Others are left untouched, since a stat can hang on a network mount."""
    for link in links:
        with suppress(FileNotFoundError, ProcessLookupError):
            path = os.readlink(link)
            if path.startswith(prefixes) and stat.S_ISREG((status := os.stat(link)).st_mode):
                yield path, status


def file_id(status: os.stat_result) -> FileId:
    return status.st_dev, status.st_ino


@functools.cache
def tmpfs_devices() -> frozenset[int]:
    """A file on one of these is in RAM for good, and not a cache of anything."""
    mounts = re.findall(rb"^\d+ \d+ (\d+):(\d+) .* - (?:tmpfs|ramfs) ", read(os.getpid(), "mountinfo"), re.MULTILINE)
    return frozenset(os.makedev(int(major), int(minor)) for major, minor in mounts)


@functools.cache
def shm_prefix() -> str:
    """How /proc spells a path in /dev/shm, which some distributions link to /run/shm."""
    return f"{Path('/dev/shm').resolve()}/"
