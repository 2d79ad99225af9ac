"""The time that a rehearsal has, and how its ranks agree on what to do with it."""

from __future__ import annotations

import math
import os
import time
import zlib

import torch

from . import child

_COMFORTABLE = 30.0  # seconds; with less than this left, every allowance shrinks in proportion


class Clock:
    """It starts at the first batch. `seconds` are for steps of up to a second, and slower ones get more."""

    def __init__(self, seconds: float, hard_deadline: float) -> None:
        self._seconds, self._hard_deadline = seconds, hard_deadline
        self._started: float | None = None
        self._slowness = 1.0
        self.skipped = 0.0  # seconds that the skipped steps would have taken
        self.ours = 0.0  # seconds spent on surveys, which are no part of any loop's pace

    @property
    def deadline(self) -> float:
        if self._started is None:
            return self._hard_deadline
        return min(self._started + self._seconds * self._slowness, self._hard_deadline)

    def start(self) -> None:
        if self._started is None:
            self._started = time.time()
            child.emit(deadline=self.deadline)

    def note_step(self, seconds: float) -> None:
        if seconds > 1.1 * self._slowness:
            self._slowness = seconds
            child.emit(deadline=self.deadline)

    def now(self) -> float:
        """The time as the script would have spent it."""
        return time.time() - self.ours

    def allow(self, seconds: float) -> float:
        """So many seconds, or fewer as the deadline nears."""
        left = max(self.deadline - time.time(), 0)
        return seconds if math.isinf(left) else seconds * min(left / _COMFORTABLE, 1)


def local_ranks() -> int:
    """As torchrun and Accelerate say it. Lightning's launcher and torch's spawn give only the whole world's size."""
    is_joined = torch.distributed.is_available() and torch.distributed.is_initialized()
    return int(os.environ.get("LOCAL_WORLD_SIZE") or (torch.distributed.get_world_size() if is_joined else 1))


def agree(question: str, answer: int) -> int:
    """The answer of the first rank to be asked. Ranks that skipped different steps would wait for each other."""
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
