"""Running a conversion's work on this machine, within a budget of memory.

The workers are threads, since every heavy step releases the GIL and threads share one heap.
"""

from __future__ import annotations

import ctypes
import gc
import logging
import math
import sys
import threading
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Executor, Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from mmaptool.conversion.options import RunOptions
from mmaptool.errors import UsageError
from mmaptool.files import fs
from mmaptool.inputs.source import Memory, Part
from mmaptool.machine.system.cores import usable_cores
from mmaptool.schema.rows import NeedsMemory
from mmaptool.units import MiB, format_size

Result = TypeVar("Result")
# It is told of each activity and its bytes, and returns a function that any thread calls with the bytes it has done.
Progress = Callable[[str, int], Callable[[int], None]]

DEFAULT_MAX_MEMORY = 256 * MiB
_INTERPRETER_MEMORY = 32 * MiB  # CPython with numpy and the command line, measured at 27
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8  # the parameters of glibc's mallopt

_log = logging.getLogger(__name__)


def no_progress(activity: str, total: int) -> Callable[[int], None]:
    """Stand in for a `Progress` where none is shown."""
    return lambda size: None


def in_order(
    executor: Executor, calls: Iterable[Callable[[], Result]], ahead: Callable[[], int]
) -> Generator[Result, None, None]:
    """Run calls on an executor and yield their results in order, with at most `ahead()` under way or waiting.

    Unlike `Executor.map`, it takes calls only as results are used, which bounds the memory.
    """
    pending: deque[Future[Result]] = deque()
    remaining = iter(calls)
    try:
        while True:
            try:
                pending.append(executor.submit(next(remaining)))
            except StopIteration:
                break
            except Exception:
                # The earliest error is the one reported, however far ahead the listing ran.
                while pending:
                    yield pending.popleft().result()
                raise
            while len(pending) >= ahead():
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        for future in pending:
            future.cancel()


class BlockPool:
    """The threads that read blocks. The tasks under way share them, so that a last task alone still uses every core.

    Each task may have `waiting` blocks beyond its share of the jobs. `advance` is told of the bytes that are done.
    """

    def __init__(self, jobs: int, advance: Callable[[int], None] = lambda size: None, *, waiting: int = 1) -> None:
        self.advance = advance
        self._jobs, self._waiting = jobs, waiting
        self._threads = ThreadPoolExecutor(jobs, "block")
        self._callers: set[object] = set()
        self._stopping = threading.Event()

    def run(self, calls: Iterable[Callable[[], Result]]) -> Generator[Result, None, None]:
        """Run one task's calls on its share of the threads, and yield their results in order.

        The task is counted while it runs, so that the threads are divided evenly among the tasks under way.
        """
        caller = object()
        self._callers.add(caller)
        try:
            yield from in_order(self._threads, calls, self._most_ahead)
        finally:
            self._callers.remove(caller)

    def _most_ahead(self) -> int:
        return math.ceil(self._jobs / len(self._callers)) + self._waiting

    def check(self) -> None:
        """Raise if the conversion has ended, so that a long task stops early."""
        if self._stopping.is_set():
            raise CancelledError

    def stop(self) -> None:
        """Drop the calls that have not started, and wait for those that have."""
        self._stopping.set()
        self._threads.shutdown(cancel_futures=True)


Work = Callable[[BlockPool], Result]
SizedWork = tuple[Work[Result], int]  # with its bytes of input, for the progress


@dataclass(frozen=True)
class Budget:
    """The private memory that a conversion may take, and how much of it the input's libraries hold in any case."""

    total: int
    base: int = 0

    @property
    def room(self) -> int:
        return self.total - _INTERPRETER_MEMORY

    def allow_for(self, need: NeedsMemory, earlier: NeedsMemory | None) -> NeedsMemory:
        """Return the memory to give each job in the next attempt, after a record proved too long for this one.

        `earlier` is what the last attempt gave. Raise if --max-memory has no room for even one such job.
        """
        most = self.room - self.base
        if need.memory > most:
            raise self.refusal(need, self.base + need.memory) from None
        # Some is added to spare, or records that grow longer would each start another attempt.
        grown = earlier.memory * 3 // 2 if earlier else 0
        return NeedsMemory(need.what, max(need.memory, min(most, grown)))

    def refusal(self, need: NeedsMemory, memory: int) -> UsageError:
        """Return the error for a record that is too large for the budget, with a --max-memory that would do.

        `memory` is all that one job would take with that record.
        """
        enough = 2 ** (_INTERPRETER_MEMORY + memory).bit_length()  # What comes later may well need more.
        return UsageError(
            f"{need.what} may take {format_size(need.memory)}, which does not fit in {format_size(self.total)} "
            "beside the rest",
            f"give --max-memory {enough // MiB}MiB",
        )


class Workers:
    """Workers run lists of work on this machine, with as many jobs as the cores and the memory allow."""

    def __init__(self, options: RunOptions, progress: Progress) -> None:
        self.options, self.progress = options, progress
        self.budget = Budget(options.max_memory or DEFAULT_MAX_MEMORY)

    def run(
        self, activity: str, work: Sequence[SizedWork[Result]], memory: Memory, *, alone: bool, writes: bool = True
    ) -> Generator[Result, None, None]:
        """Run the work on as many threads as the cores and memory allow, show progress, and yield the results in order.

        With `alone`, the items run one at a time, and each has all the threads. With `writes`, stopping early waits for
        the items under way.
        """
        jobs = self._count_jobs(memory)
        _log.debug("%s: %d items of work on %d jobs, with %s", activity, len(work), jobs, memory)
        show = self.progress(activity, sum(size for _, size in work))
        this_thread = threading.local()

        def advance(size: int) -> None:
            """Show progress, but never more in all than the size of the work that this thread is running."""
            size = min(size, this_thread.bytes_left)
            this_thread.bytes_left -= size
            show(size)

        def run_with_progress(item: Work[Result], size: int) -> Result:
            """Run one item, and then move the progress bar by whatever of its size it did not report itself."""
            this_thread.bytes_left = size
            result = item(pool)
            advance(size)
            return result

        pool = BlockPool(jobs, advance, waiting=0 if memory.long_record else 1)
        threads = ThreadPoolExecutor(1 if alone else jobs, "task")
        try:
            yield from in_order(threads, (partial(run_with_progress, *each) for each in work), lambda: 8 * jobs)
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
            pool.stop()
            # Nothing may still be writing when the lock is let go. A survey of one huge part is not worth the wait.
            threads.shutdown(wait=writes)

    def survey(self, function: Callable[[Part], Result], parts: Sequence[Part], memory: Memory, /) -> Iterator[Result]:
        """Apply a function that only reads to each part, as a `Survey` does."""
        work = [(partial(_apply, function, part), part.size) for part in parts]
        return self.run("Surveying", work, memory, alone=any(part.alone for part in parts), writes=False)

    def _count_jobs(self, memory: Memory) -> int:
        """Return how many threads to run: one for each core, or --jobs, but no more than fit in --max-memory.

        Raise or warn if that has no room for one, or for those asked for.
        """
        base, total = memory.base + fs.client_memory(), format_size(self.budget.total)
        affordable = (self.budget.room - base) // max(1, memory.per_job)
        wanted = self.options.jobs or usable_cores()

        def option_for(jobs: int) -> str:
            return f"--max-memory {math.ceil((_INTERPRETER_MEMORY + base + memory.per_job * jobs) / MiB)}MiB"

        if affordable < 1:
            if memory.long_record:
                raise self.budget.refusal(memory.long_record, base + memory.per_job)
            if self.options.max_memory:
                raise UsageError(f"this conversion cannot run in {total}", f"give {option_for(1)}")
            warnings.warn(f"this conversion may take more than {total}; it needs {option_for(1)}", stacklevel=1)
        elif self.options.jobs and affordable < wanted:
            warnings.warn(f"{total} has no room for {wanted} jobs; they need {option_for(wanted)}", stacklevel=1)
        return max(1, min(wanted, affordable))

    def close(self) -> None:
        """Let go of the workers. Threads last only as long as each `run`, so here there is nothing to do."""


def _apply(function: Callable[[Part], Result], part: Part, pool: BlockPool) -> Result:
    return function(part)


def _glibc() -> Any:
    """Return the C library if it is glibc, whose allocator can be tuned, and otherwise None."""
    libc = ctypes.CDLL(None) if sys.platform == "linux" else None
    return libc if hasattr(libc, "malloc_trim") else None


def tune_heap(*, tokenizes: bool = False) -> None:
    """Make glibc keep a few batches for reuse and nothing larger. Call it in our own process, before any thread.

    Left alone, each thread's heap keeps the most that it ever held, or else returns a batch's pages and at once faults
    them in again. So threads share heaps, unless the conversion `tokenizes`: a tokenizer allocates for every word, and
    its threads would spend most of their time waiting for one another.
    """
    libc = _glibc()
    if libc:
        if not tokenizes:
            libc.mallopt(_M_ARENA_MAX, max(1, usable_cores() // 2))
        libc.mallopt(_M_MMAP_THRESHOLD, 6 * MiB)
        libc.mallopt(_M_TRIM_THRESHOLD, 16 * MiB)


def trim_heap() -> None:
    """Return the heap's free pages to the system, where glibc would keep them."""
    libc = _glibc()
    if libc:
        libc.malloc_trim(0)


def give_back_memory() -> None:
    """Return the memory of a failed attempt's huge record to the system, so that the next attempt stays in its budget.

    It also stops glibc from keeping freed blocks of up to 32 MiB for each thread.
    """
    gc.collect()
    libc = _glibc()
    if libc:
        libc.mallopt(_M_MMAP_THRESHOLD, 4 * MiB)
        libc.mallopt(_M_TRIM_THRESHOLD, 8 * MiB)
    trim_heap()
