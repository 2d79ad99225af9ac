"""One writer at a time in a bucket, where there is neither a lock nor a conditional write.

A writer makes an object of its own, and then lists the folder. A listing shows every write that has finished, so of two
that do this at once, at least one sees the other and steps back. The holder rewrites its object as it works; one that
has not for a minute, by the bucket's clock, is taken for dead. On the holder's own machine, a local lock tells at once.
"""

from __future__ import annotations

import itertools
import logging
import os
import random
import tempfile
import threading
import time
import warnings
from contextlib import suppress
from pathlib import Path

from mmaptool.conversion.state import busy
from mmaptool.errors import MmaptoolError, RemoteError
from mmaptool.files import fs, locks
from mmaptool.files.remote import objects

_PREFIX = "lease-"
_EXPIRY_SECONDS = 60
_RENEWAL_SECONDS = 10
_PAUSES = (0.05, 0.1, 0.2, 0.5, 1.0, 2.0)  # between looks at another's lease; the last repeats
_log = logging.getLogger(__name__)


class Lease:
    def __init__(self, folder: str, output: str) -> None:
        self._folder, self._output = folder, output
        self._renewing, self._ended = threading.Lock(), threading.Event()
        self._acquire()
        threading.Thread(target=self._keep_renewing, name="lease", daemon=True).start()

    def _acquire(self) -> None:
        seen: dict[str, int] = {}
        for attempt in itertools.count():
            self._name = _PREFIX + os.urandom(12).hex()  # new each time, or a contender would pass for a holder
            self._witness = locks.hold(_witness_of(self._name))
            try:
                self._write()
                if (rivals := self._rivals()) == {}:
                    return
            except BaseException:
                self._withdraw()
                raise
            self._withdraw()
            for name, written in (rivals or {}).items():
                if name in seen and (seen[name] != written or _witness_of(name).exists()):
                    raise busy(self._output)
            seen = rivals or {}
            if attempt == len(_PAUSES):
                waiting = f"waiting up to {_EXPIRY_SECONDS} s to see whether another machine is still writing"
                warnings.warn(f"{waiting} {self._output}", stacklevel=1)
            _pause(attempt)

    def confirm(self) -> None:
        """Raise unless this is still the only writer, as it then is for most of a minute."""
        seen: dict[str, int] = {}
        for attempt in itertools.count():
            rivals = self._rivals() if self._renew() else None
            if rivals is None or any(seen.setdefault(name, written) != written for name, written in rivals.items()):
                raise MmaptoolError(
                    f"another conversion took over {self._output} while this one was paused or cut off",
                    "wait for it to end, and run the command again",
                )
            if not rivals:
                return
            _pause(attempt)  # for a contender to step back

    def release(self) -> None:
        self._ended.set()
        with self._renewing:
            self._withdraw()

    def _write(self) -> None:
        objects.put(fs.join(self._folder, self._name), [b"\n"])

    def _renew(self) -> bool:
        with self._renewing:
            if is_held := not self._ended.is_set() and self._name in self._leases():
                self._write()
        return is_held

    def _keep_renewing(self) -> None:
        while not self._ended.wait(_RENEWAL_SECONDS):
            with suppress(RemoteError, OSError, RuntimeError):  # `confirm` tells whether that came to matter
                self._renew()

    def _leases(self) -> dict[str, int]:
        entries = objects.service(self._folder).entries(self._folder, recursive=False)
        return {name: entry.modified_ns for name, entry in entries.items() if name.startswith(_PREFIX)}

    def _rivals(self) -> dict[str, int] | None:
        """When each other lease was written, once those of the dead are removed. None if this one is gone."""
        leases = self._leases()
        if (now := leases.pop(self._name, None)) is None:
            return None
        for name, written in list(leases.items()):
            if now - written > _EXPIRY_SECONDS * 10**9 or locks.is_abandoned(_witness_of(name)):
                _log.debug("removing the lease %s, whose holder is dead", name)
                self._remove(name)
                del leases[name]
        return leases

    def _withdraw(self) -> None:
        self._witness.close()
        with suppress(RemoteError):  # the witness then stays, and tells the next run not to wait
            self._remove(self._name)

    def _remove(self, name: str) -> None:
        fs.remove(fs.join(self._folder, name))
        with suppress(OSError):
            _witness_of(name).unlink()


def _witness_of(lease: str) -> Path:
    return Path(tempfile.gettempdir(), f"mmaptool-{lease}")


def _pause(attempt: int) -> None:
    time.sleep(_PAUSES[min(attempt, len(_PAUSES) - 1)] * random.SystemRandom().uniform(0.5, 1.5))
