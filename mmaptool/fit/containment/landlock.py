"""Landlock, by which a process gives up the right to write anywhere but in chosen places."""

from __future__ import annotations

import os
import struct
from collections.abc import Sequence
from contextlib import suppress

from mmaptool.fit.containment import libc
from mmaptool.fit.containment.terms import SHM, SOCKET_FOLDER

_CREATE, _ADD_RULE, _RESTRICT = 444, 445, 446
_ASK_VERSION, _BENEATH = 1, 1
_WRITE_FILE, _MAKE_SOCKET, _MOVE, _TRUNCATE = 1 << 1, 1 << 9, 1 << 13, 1 << 14
_REMOVE_AND_MAKE = 0x1FF0  # the two rights to remove, and the seven to make
_SIGNALS = 1 << 1
MOVES_SINCE, _TRUNCATES_SINCE, _SIGNALS_SINCE = 2, 3, 6  # the versions that know of each


def version() -> int:
    """Return 0 where there is no Landlock."""
    with suppress(OSError):
        return libc.call("syscall", _CREATE, None, 0, _ASK_VERSION)
    return 0


def confine_writes(writable: Sequence[str]) -> None:
    """What this leaves open, such as modes, times, and other people's files in /dev/shm, is for the broker."""
    known, to_files = _WRITE_FILE | _REMOVE_AND_MAKE, _WRITE_FILE
    if version() >= MOVES_SINCE:
        known |= _MOVE
    if version() >= _TRUNCATES_SINCE:
        known, to_files = known | _TRUNCATE, to_files | _TRUNCATE
    ruleset = _ruleset(known)
    for path in (*writable, SHM):
        _allow(ruleset, path, known if os.path.isdir(path) else to_files)
    for path in ("/dev", "/proc"):  # CUDA writes to both
        _allow(ruleset, path, to_files)
    for output in ("/proc/self/fd/1", "/proc/self/fd/2"):
        _allow(ruleset, output, to_files)
    _allow(ruleset, SOCKET_FOLDER, _MAKE_SOCKET)
    _restrict(ruleset)


def confine_signals() -> None:
    """Where the kernel can, keep a script's `pkill` from processes that are not the run's."""
    if version() >= _SIGNALS_SINCE:
        _restrict(_ruleset(0))


def _ruleset(file_rights: int) -> int:
    attributes = struct.pack("QQQ", file_rights, 0, _SIGNALS if version() >= _SIGNALS_SINCE else 0)
    return libc.call("syscall", _CREATE, attributes, len(attributes), 0)


def _allow(ruleset: int, path: str, rights: int) -> None:
    with suppress(OSError):  # it is missing, or is a pipe, which needs no rule
        libc.call("syscall", _ADD_RULE, ruleset, _BENEATH, struct.pack("=Qi", rights, os.open(path, os.O_PATH)), 0)


def _restrict(ruleset: int) -> None:
    libc.give_up_new_privileges()
    libc.call("syscall", _RESTRICT, ruleset, 0)
