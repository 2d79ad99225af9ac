"""A shadow of the file system: a tree in which each real file or folder is a link, until it is about to change.

The shadow of /a/b is ROOT/a/b. A link that stands in for something is told from the user's own links by the `/.` that
starts its target.
"""

from __future__ import annotations

import os
import shutil
import stat
import tempfile
from contextlib import suppress

_MARK = os.sep + "."


def place_in(root: str, path: str) -> str:
    """Return the place, in the tree at `root`, of an absolute path."""
    drive, rest = os.path.splitdrive(path)
    return os.path.normpath(root + os.sep + drive.replace(":", "") + rest)


def origin_of(place: str) -> str | None:
    """Return the real path that this place stands in for, or None if it is anything but a stand-in."""
    with suppress(OSError):
        drive, target = os.path.splitdrive(os.readlink(place))
        if target.startswith(_MARK + os.sep):
            return drive + target.removeprefix(_MARK)
    return None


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
                os.symlink(place_in(root, target) if os.path.isabs(target) else target, ours)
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
            with open(new, "wb"):
                if keep_contents:
                    shutil.copyfile(origin, new)
            copy_status(origin, new)
        os.replace(new, place)


def copy_status(origin: str, place: str) -> None:
    status = os.stat(origin)
    os.utime(place, ns=(status.st_atime_ns, status.st_mtime_ns))
    os.chmod(place, stat.S_IMODE(status.st_mode))
