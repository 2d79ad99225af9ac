"""Everything that the launcher must know to contain one command."""

from __future__ import annotations

import json
import os
from dataclasses import asdict, dataclass

REDIRECT, DENY, NONE = "redirect", "deny", "none"
SHM = "/dev/shm"
SOCKET_FOLDER = "/tmp"  # where scripts name their sockets; the deny shape lets them, and removes them afterwards


@dataclass(frozen=True)
class Terms:
    """Every path is absolute, and has no link in it."""

    shape: str
    command: list[str]
    folder: str  # where the command starts
    scratch: str
    write: list[str]  # the folders that the user allowed
    network: bool
    canary: str  # a folder outside all that may be written; empty if everything may be
    addresses: list[str]  # this machine's own
    divert: bool = False

    @property
    def writable(self) -> list[str]:
        return [self.scratch, *self.write]

    @property
    def layer(self) -> str:
        """The folder in which the command's changes land, each under its own absolute path."""
        return layer_in(self.scratch, self.shape)

    @property
    def private_shm(self) -> str:
        """The folder that a redirected command sees as /dev/shm."""
        return os.path.join(SHM, os.path.basename(self.scratch))

    @property
    def refusals(self) -> str:
        """The journal of the paths that were refused. An empty entry stands for the network."""
        return os.path.join(self.scratch, "refused")

    def to_json(self) -> str:
        return json.dumps(asdict(self))


def layer_in(scratch: str, shape: str) -> str:
    return os.path.join(scratch, "upper" if shape == REDIRECT else "shadow")
