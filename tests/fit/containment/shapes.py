"""Command prefixes under which mmaptool finds only one shape of containment, or none.

    subprocess.run([*SHAPES["deny"](), sys.executable, "-m", "mmaptool", "check", ...])

Each function skips the test where its shape cannot be had. Run as a script, this file makes the named system calls
fail, as Docker's default profile does for `unshare`, and then becomes the command.
"""

import ctypes
import errno
import functools
import os
import platform
import struct
import subprocess
import sys

NUMBERS = {
    "x86_64": {"unshare": 272, "landlock": 444},
    "aarch64": {"unshare": 97, "landlock": 444},
}


def without(*calls):
    if sys.platform != "linux" or platform.machine() not in NUMBERS:
        _skip("needs Linux")
    return [sys.executable, "-I", "-S", __file__, ",".join(calls)]


def redirect():
    if sys.platform != "linux" or not _can_unshare():
        _skip("needs user namespaces")
    return []


def deny():
    prefix = without("unshare")
    if ctypes.CDLL(None).syscall(444, None, 0, 1) < 1:
        _skip("needs Landlock")
    return prefix


def none():
    return without("unshare", "landlock") if sys.platform == "linux" else []


SHAPES = {"redirect": redirect, "deny": deny}


@functools.cache
def _can_unshare():
    return subprocess.run("unshare -rmn true", shell=True, capture_output=True).returncode == 0


def _skip(reason):
    import pytest

    pytest.skip(reason)


def _forbid(calls):
    steps = [(0x20, 0, 0, 0)]  # load the call's number
    for call in calls:
        steps += [(0x15, 0, 1, NUMBERS[platform.machine()][call]), (0x06, 0, 0, 0x50000 | errno.EPERM)]
    steps.append((0x06, 0, 0, 0x7FFF0000))  # allow the rest
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    prctl = ctypes.CDLL(None).prctl
    assert prctl(38, 1, 0, 0, 0) == 0  # no new privileges
    assert prctl(22, 2, struct.pack("HP", len(steps), ctypes.addressof(code)), 0, 0) == 0


if __name__ == "__main__":
    _forbid(sys.argv[1].split(","))
    os.execvp(sys.argv[2], sys.argv[2:])
