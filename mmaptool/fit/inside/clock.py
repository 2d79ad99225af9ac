"""This module keeps the time that a rehearsal has, and lets its ranks agree on what to do with it."""

from __future__ import annotations

import math
import os
import time
import zlib

import torch

from . import child

_COMFORTABLE = 30.0  # seconds; with less than this left, every allowance shrinks in proportion


class Clock:
    """A Clock gives the rehearsal `seconds` from its first batch, and more if a step takes over a second."""

    def __init__(self, seconds: float, hard_deadline: float) -> None:
        """Set the time that `check` allows the script: `seconds` from its first batch, up to `hard_deadline`."""
        self._seconds, self._hard_deadline = seconds, hard_deadline
        self._started: float | None = None
        self.slowness = 1.0  # the seconds of the slowest training step, if that is over one
        self.skipped = 0.0  # seconds that the skipped steps would have taken
        self.ours = 0.0  # seconds spent on surveys, which are no part of any loop's pace

    @property
    def deadline(self) -> float:
        """Return the time by which the rehearsal must end."""
        if self._started is None:
            return self._hard_deadline
        return min(self._started + self._seconds * self.slowness, self._hard_deadline)

    def start(self) -> None:
        """Start the clock unless it is running, and tell the supervisor the deadline."""
        if self._started is None:
            self._started = time.time()
            child.emit(deadline=self.deadline)

    def note_step(self, seconds: float) -> None:
        """Put the deadline back if a training step that took so long is the slowest yet."""
        if seconds > 1.1 * self.slowness:
            self.slowness = seconds
            child.emit(deadline=self.deadline)

    def now(self) -> float:
        """Return the present time, less what the rehearsal has spent on its own surveys."""
        return time.time() - self.ours

    def allow(self, seconds: float) -> float:
        """Return so many seconds, or fewer as the deadline nears."""
        left = max(self.deadline - time.time(), 0)
        return seconds if math.isinf(left) else seconds * min(left / _COMFORTABLE, 1)


def local_ranks() -> int:
    """Return the number of ranks on this machine.

    torchrun and Accelerate say it. Lightning's launcher and torch's spawn give only the size of the whole world.
    """
    if os.environ.get("LOCAL_WORLD_SIZE"):
        return int(os.environ["LOCAL_WORLD_SIZE"])
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_world_size()
    return 1


def agree(question: str, answer: int) -> int:
    """Return the answer of the first rank to come to this question, so that all ranks act alike.

    Ranks that skipped different steps would wait for each other for ever.
    """
    if local_ranks() == 1:
        return answer
    job = os.environ.get("TORCHELASTIC_RUN_ID", "") + os.environ.get("MASTER_PORT", "")
    path = child.scratch() / f"agreed-{zlib.crc32(job.encode()):x}-{question}"
    try:
        with path.open("x") as file:
            file.write(f"{answer}\n")
        return answer
    except FileExistsError:
        while not path.read_text().endswith("\n"):
            time.sleep(0.001)
        return int(path.read_text())
