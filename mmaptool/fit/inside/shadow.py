"""A shadow of the file system: a tree in which each real file or folder is a link, until it is about to change.

The shadow of /a/b is ROOT/a/b. A link that stands in for something is told from the user's own links by the `/.` that
starts its target.
"""

from __future__ import annotations

import errno
import os
import shutil
import stat
import tempfile
from collections.abc import Sequence
from contextlib import suppress

_MARK = os.sep + "."
_MOST_LINKS = 40  # as in Linux
KERNEL_FOLDERS = ("/dev", "/proc", "/sys")  # paths in these are never led into the shadow


def place_in(root: str, path: str) -> str:
    """Return the place, in the tree at `root`, of an absolute path."""
    drive, rest = os.path.splitdrive(path)
    return os.path.normpath(root + os.sep + drive.replace(":", "") + rest)


def origin_of(place: str) -> str | None:
    """Return the real path that this place stands in for, or None if it is anything but a stand-in."""
    with suppress(OSError):
        return origin_in(os.readlink(place))
    return None


def origin_in(target: str) -> str | None:
    """Return the real path in a link's target, if that is a stand-in's."""
    drive, rest = os.path.splitdrive(target)
    return drive + rest.removeprefix(_MARK) if rest.startswith(_MARK + os.sep) else None


def is_within(path: str, folders: Sequence[str]) -> bool:
    """Whether the path is one of the folders, or lies below one."""
    return any(path == folder or path.startswith(folder.rstrip(os.sep) + os.sep) for folder in folders)


def open_way(root: str, path: str, *, real: Sequence[str], follow: bool = True, pid: int | None = None) -> str:
    """Resolve an absolute path, and make each folder of the shadow on its way the shadow's own.

    A stand-in at its end is left in place, and one for a `real` folder is followed. /proc/self is that of `pid`.
    """
    drive, rest = os.path.splitdrive(path)
    reached, names, links = drive + os.sep, _names(rest), 0
    while names:
        name = names.pop()
        step = os.path.normpath(os.path.join(reached, name))
        if pid and step in ("/proc/self", "/proc/thread-self"):
            step = f"/proc/{pid}"
        origin = origin_of(step)
        if origin and is_within(step, [os.path.dirname(root)]) and not is_within(origin, real):
            if not names:
                return step
            if os.path.isdir(step):
                make_own(root, step)
        if (names or follow) and os.path.islink(step):
            links += 1
            if links > _MOST_LINKS:
                raise OSError(errno.ELOOP, "too many links", path)
            drive, target = os.path.splitdrive(os.readlink(step))
            names += _names(target)
            if target.startswith(os.sep):
                reached = drive + os.sep
        else:
            reached = step
    return reached


def _names(path: str) -> list[str]:
    """Return the path's parts, the last one first."""
    return [name for name in reversed(path.replace("/", os.sep).split(os.sep)) if name]


def stand_in(place: str, path: str, *, is_folder: bool) -> None:
    drive, rest = os.path.splitdrive(path)
    os.symlink(drive + _MARK + rest, place, is_folder)


def fill(root: str, place: str, folder: str) -> None:
    """Give an empty folder of the shadow an entry for everything in the real one."""
    with suppress(PermissionError), os.scandir(folder) as entries:
        for entry in entries:
            ours = os.path.join(place, entry.name)
            if entry.is_symlink():
                target = os.readlink(entry.path)
                is_led = os.path.isabs(target) and not is_within(target, KERNEL_FOLDERS)
                os.symlink(place_in(root, target) if is_led else target, ours)
            else:
                stand_in(ours, entry.path, is_folder=entry.is_dir())


def make_own(root: str, place: str, *, keep_contents: bool = True) -> None:
    """Replace a stand-in with a copy of its file, or with a folder of further stand-ins."""
    origin = origin_of(place)
    if origin is None:
        return
    mode = os.stat(origin).st_mode
    if not stat.S_ISDIR(mode) and not stat.S_ISREG(mode):
        return
    # It is built aside, since other processes may be reading through the link.
    with tempfile.TemporaryDirectory(dir=os.path.dirname(root)) as aside:
        new = os.path.join(aside, "new")
        if stat.S_ISDIR(mode):
            os.mkdir(new, stat.S_IMODE(mode) | stat.S_IRWXU)
            fill(root, new, origin)
            os.unlink(place)
        else:
            shutil.copyfile(origin if keep_contents else os.devnull, new)
            copy_status(origin, new)
        os.replace(new, place)


def copy_status(origin: str, place: str) -> None:
    status = os.stat(origin)
    os.utime(place, ns=(status.st_atime_ns, status.st_mtime_ns))
    os.chmod(place, stat.S_IMODE(status.st_mode))
