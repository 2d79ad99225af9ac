"""The script's files in /dev/shm: they take room there, and its own clean-up of them will never run."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from . import child, memory

_SHM = "/dev/shm/"
_USED_FILE = "used"


def record() -> None:
    """Those that it makes, for the guard to remove, and each entry of /dev/shm in which it opens any."""
    used: set[str] = set()

    def on_event(event: str, arguments: tuple[Any, ...]) -> None:
        if event not in ("open", "os.mkdir") or not isinstance(arguments[0], str | bytes | os.PathLike):
            return
        path = os.path.abspath(os.fsdecode(arguments[0]))
        if not path.startswith(_SHM):
            return
        if (event == "os.mkdir" or arguments[2] & os.O_CREAT) and not os.path.lexists(path):
            _add(child.MADE_FILE, path)
        if (entry := _SHM + path.removeprefix(_SHM).partition("/")[0]) not in used:
            used.add(entry)
            _add(_USED_FILE, entry)

    if memory.DETAILED:
        sys.addaudithook(on_event)


def _add(listing: str, path: str) -> None:
    with open(child.scratch() / listing, "ab") as file:
        file.write(os.fsencode(path) + b"\0")


def loose_size(*, since: float = 0) -> int:
    """Of the files in those entries that this process neither maps nor holds open, which the guard cannot see."""
    total = 0
    with suppress(FileNotFoundError), open("/proc/self/maps", "rb") as maps:
        entries = set((child.scratch() / _USED_FILE).read_bytes().split(b"\0")[:-1])
        held = {*map(os.fsencode, memory.open_paths()), *(line.split(None, 5)[-1].strip() for line in maps)}
        for path in (path for entry in entries for path in _files_in(entry) if path not in held):
            with suppress(OSError):
                status = os.lstat(path)
                total += status.st_blocks * 512 * (status.st_ctime >= since)
    return total


def _files_in(entry: bytes) -> Iterator[bytes]:
    yield entry
    for folder, _, names in os.walk(entry):
        yield from (os.path.join(folder, name) for name in names)
