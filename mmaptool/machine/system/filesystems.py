"""What kind of filesystem a path lies on."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Sequence
from typing import Literal, NamedTuple

Medium = Literal["local", "memory", "network", "bucket"]

_MOUNTS = "/proc/self/mounts"
_MEDIA: dict[Medium, tuple[str, ...]] = {
    "bucket": ("mountpoint-s3", "gcsfuse", "s3fs", "goofys", "geesefs", "blobfuse", "blobfuse2", "rclone"),
    "network": (
        *("nfs", "nfs4", "cifs", "smb3", "smbfs", "afpfs", "afs", "webdav", "davfs", "sshfs", "9p"),
        *("lustre", "gpfs", "beegfs", "ceph", "ceph-fuse", "glusterfs", "wekafs", "panfs", "pvfs2", "dvs", "daos"),
        *("juicefs", "alluxio-fuse", "quobyte", "mfs"),
    ),
    "memory": ("tmpfs", "ramfs"),
}


class Filesystem(NamedTuple):
    type: str  # as `mount` names it, without "fuse."
    mount: str
    medium: Medium

    @property
    def is_remote(self) -> bool:
        return self.medium in ("network", "bucket")


def filesystem_of(path: str) -> Filesystem | None:
    """The path need not exist. None if the system does not tell."""
    path = os.path.join(os.path.realpath(path), "")
    if path.startswith("\\\\"):
        return Filesystem("smb", os.path.splitdrive(path)[0], "network")
    try:
        mounts = [mount for mount in _mounts() if path.startswith(os.path.join(mount[1], ""))]
    except OSError:
        return None
    if not mounts:
        return None
    # Of two on one folder, the later hides the earlier.
    device, folder, kind, options = max(reversed(mounts), key=lambda mount: len(mount[1]))
    # Mountpoint for S3 is plain "fuse", and gives its name as the device.
    kind = device if device in _MEDIA["bucket"] else kind.removeprefix("fuse.")
    usual: Medium = "network" if "remote" in options.split(",") else "local"  # as Windows marks a mapped drive
    return Filesystem(kind, folder, next((medium for medium, kinds in _MEDIA.items() if kind in kinds), usual))


def _mounts() -> list[Sequence[str]]:
    """Each one's device, folder, type and options. On Linux, psutil would add a tenth to a small conversion's time."""
    if sys.platform != "linux":
        import psutil

        return [mount[:4] for mount in psutil.disk_partitions(all=True)]
    with open(_MOUNTS, "rb") as table:
        rows = [os.fsdecode(line).split(" ")[:4] for line in table]
    return [[re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), word) for word in row] for row in rows]
