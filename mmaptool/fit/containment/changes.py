"""What a real run would have done to the user's files, read from the layer in which the changes landed."""

from __future__ import annotations

import os
import stat
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from mmaptool.fit.inside.shadow import is_within, origin_of, place_in

_CREATED, _CHANGED, _REMOVED = range(3)


@dataclass(frozen=True)
class FileChanges:
    """The paths are sorted, and are relative to the working folder when they lie in it.

    A new folder is named only if it is empty. A folder that was removed is named without what it held.
    """

    created: tuple[str, ...] = ()
    changed: tuple[str, ...] = ()
    removed: tuple[str, ...] = ()


@dataclass(frozen=True)
class Layer:
    """The upper layer of the overlays, or a shadow."""

    root: str
    is_shadow: bool  # a shadow's folder has an entry for everything, and an overlay's only for what changed
    began: int  # as `st_ctime_ns`, before the layer was made; a later real file is someone else's
    ready: int  # likewise, once it was made; an earlier copy in it is untouched
    noise: Sequence[str]  # folders whose changes are of no interest

    def changes(self, working_folder: str) -> FileChanges:
        top = working_folder if sys.platform == "win32" else "/"  # there, nothing else has a shadow
        found: tuple[list[str], ...] = ([], [], [])
        for kind, path in self._compare_folder(top, self.is_shadow):
            is_inside = is_within(path, [working_folder])
            found[kind].append(os.path.relpath(path, working_folder) if is_inside else path)
        return FileChanges(*(tuple(sorted(paths)) for paths in found))

    def _compare_folder(self, folder: str, is_complete: bool) -> Iterator[tuple[int, str]]:
        ours = place_in(self.root, folder)
        names = _names(ours)
        is_complete = is_complete or _is_opaque(ours)
        if is_complete:
            names |= _names(folder)
        for name in names - {"__pycache__"}:
            path = os.path.join(folder, name)
            if path not in self.noise:
                yield from self._compare(path, is_complete)

    def _compare(self, path: str, is_complete: bool) -> Iterator[tuple[int, str]]:
        ours = place_in(self.root, path)
        if origin_of(ours) == path:
            return
        now, before = _status(ours), _status(path)
        if now is None or stat.S_ISCHR(now.st_mode):  # an overlay marks a removal with a device
            if before and (now or before.st_ctime_ns < self.began):
                yield _REMOVED, path
        elif stat.S_ISDIR(now.st_mode):
            if not before and not _names(ours):
                yield _CREATED, path
            yield from self._compare_folder(path, is_complete)
        elif not before:
            yield _CREATED, path
        elif max(now.st_ctime_ns, now.st_mtime_ns) >= self.ready and _signature(ours, now) != _signature(path, before):
            yield _CHANGED, path


def _signature(path: str, status: os.stat_result) -> object:
    if stat.S_ISLNK(status.st_mode):
        return os.path.basename(os.readlink(path))  # a shadow gives the user's links another beginning
    return status.st_mode, status.st_size, status.st_mtime_ns


def _status(path: str) -> os.stat_result | None:
    with suppress(OSError):
        return os.lstat(path)
    return None


def _names(folder: str) -> set[str]:
    with suppress(OSError):
        return set(os.listdir(folder))
    return set()


def _is_opaque(folder: str) -> bool:
    """Whether an overlay's folder was removed and made again, and so hides all that the real one holds."""
    if sys.platform == "linux":
        for space in ("user", "trusted"):
            with suppress(OSError):
                return os.getxattr(folder, f"{space}.overlay.opaque") == b"y"
    return False
