"""A remote object as a file that can seek."""

from __future__ import annotations

import io
from typing import Any

from mmaptool.errors import RemoteError
from mmaptool.files.remote.service import RemoteObject
from mmaptool.units import KiB, MiB

# A request takes as long as some MiB do, so reading on in order asks for more each time. A header costs only the least.
_LEAST_REQUEST = 16 * KiB
_MOST_AHEAD = 4 * MiB
_GROWTH = 8
_LARGEST_REQUEST = 16 * MiB


def read_range(found: RemoteObject, url: str, start: int, stop: int) -> bytes:
    data = found.read(start, stop)
    if len(data) != stop - start:
        cause = f"{url} gave {len(data):,} bytes where {stop - start:,} were asked for"
        raise RemoteError(cause, "if it was replaced while it was read, run the command again")
    return data


class RemoteFile(io.RawIOBase):
    """No read is short, but at the end."""

    def __init__(self, url: str, found: RemoteObject) -> None:
        self.name, self._found = url, found
        self._position = self._start = 0
        self._held = memoryview(b"")  # from `_start`

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if (position := offset + (0, self._position, self._found.size)[whence]) < 0:
            raise OSError(f"{self.name} has nothing before its start")
        self._position = position
        return position

    def readall(self) -> bytes:
        return self.read(max(0, self._found.size - self._position))

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer).cast("B")
        count = max(0, min(len(target), self._found.size - self._position))
        target = target[:count]
        while target:
            if not 0 <= self._position - self._start < len(self._held):
                self._fetch(len(target))
            piece = self._held[self._position - self._start :][: len(target)]
            target[: len(piece)] = piece
            target = target[len(piece) :]
            self._position += len(piece)
        return count

    def _fetch(self, wanted: int) -> None:
        goes_on = 0 <= self._position - self._start - len(self._held) <= _LEAST_REQUEST
        ahead = min(_MOST_AHEAD, _GROWTH * len(self._held)) if goes_on else 0
        stop = min(self._found.size, self._position + min(_LARGEST_REQUEST, max(wanted, ahead, _LEAST_REQUEST)))
        self._start, self._held = self._position, memoryview(b"")
        self._held = memoryview(read_range(self._found, self.name, self._position, stop))

    def close(self) -> None:
        self._held = memoryview(b"")
        super().close()
