"""Who runs a conversion's work: threads here, since every heavy step releases the GIL and threads share one heap."""

from __future__ import annotations

import logging
import threading
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Executor, Future, ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple, TypeVar

from mmaptool.conversion.heap import give_back_memory
from mmaptool.conversion.options import RunOptions
from mmaptool.errors import UsageError
from mmaptool.files import fs
from mmaptool.inputs.source import Part, Source
from mmaptool.machine.system.cores import usable_cores
from mmaptool.schema.rows import NeedsMemory
from mmaptool.units import MiB, format_size

Result = TypeVar("Result")
# Is told of each activity and its bytes, and gives a function that any thread calls with the bytes that it has done.
Progress = Callable[[str, int], Callable[[int], None]]

DEFAULT_MAX_MEMORY = 256 * MiB
_INTERPRETER_MEMORY = 32 * MiB  # CPython with numpy and the command line, measured at 27
_DOWNLOAD_MEMORY = 8 * MiB  # a reply, and what is read ahead
_log = logging.getLogger(__name__)


def no_progress(activity: str, total: int) -> Callable[[int], None]:
    return lambda size: None


def in_order(
    executor: Executor, calls: Iterable[Callable[[], Result]], ahead: Callable[[], int]
) -> Generator[Result, None, None]:
    """The calls' results in order, with at most `ahead()` of them under way or waiting."""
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


class TaskPool:
    """The threads that run tasks, shared by the units under way, so that a last unit alone still uses every core."""

    def __init__(self, jobs: int, on_advance: Callable[[int], None] = lambda size: None, *, waiting: int = 1) -> None:
        """Each caller may have `waiting` tasks beyond its share of the jobs."""
        self._waiting = waiting
        self.advance = on_advance
        self._jobs = jobs
        self._threads = ThreadPoolExecutor(jobs, "task")
        self._callers: set[object] = set()
        self._stopping = threading.Event()

    def run(self, calls: Iterable[Callable[[], Result]]) -> Generator[Result, None, None]:
        self._callers.add(caller := object())
        try:
            yield from in_order(self._threads, calls, lambda: -(-self._jobs // len(self._callers)) + self._waiting)
        finally:
            self._callers.remove(caller)

    def check(self) -> None:
        """Raise if the conversion has ended."""
        if self._stopping.is_set():
            raise CancelledError

    def stop(self) -> None:
        self._stopping.set()
        self._threads.shutdown(cancel_futures=True)


Work = Callable[[TaskPool], Result]


class MemoryNeed(NamedTuple):
    """The memory that some work takes."""

    base: int
    per_job: int
    alone: bool = False  # one piece at a time, which still has all the jobs

    @classmethod
    def of(cls, source: Source, parts: Iterable[Part], *, extra: int = 0) -> MemoryNeed:
        extra += _DOWNLOAD_MEMORY * fs.is_url(source.inputs[0].path if source.inputs else "")
        return cls(source.base_memory, source.job_memory + extra, any(part.alone for part in parts))


class Workers:
    """Runs work on this machine, within the memory budget."""

    def __init__(self, options: RunOptions, progress: Progress) -> None:
        self.options, self.progress = options, progress
        self._budget = options.max_memory or DEFAULT_MAX_MEMORY
        self._longest: NeedsMemory | None = None

    def within_budget(self, source: Source, attempt: Callable[..., Result], *arguments: Any) -> Result:
        """Try again, with more memory for each of fewer jobs, whenever a long record turns up."""
        room = self._budget - _INTERPRETER_MEMORY
        while not self.options.scheduler:
            allowed = self._longest.memory if self._longest else 0
            source.limit_memory(room, allowed)
            try:
                return attempt(*arguments)
            except NeedsMemory as need:
                _log.debug("%s takes %s", need.what, format_size(need.memory))
                if need.memory > (most := room - source.base_memory):
                    raise self._refusal(need, source.base_memory + need.memory) from None
                # With some to spare, or records that grow longer would each start another attempt.
                self._longest = NeedsMemory(need.what, max(need.memory, min(most, allowed * 3 // 2)))
            give_back_memory()
        return attempt(*arguments)

    def _refusal(self, need: NeedsMemory, memory: int) -> UsageError:
        enough = 2 ** (_INTERPRETER_MEMORY + memory).bit_length()  # what comes later may well need more
        return UsageError(
            f"{need.what} may take {format_size(need.memory)}, which does not fit in {format_size(self._budget)} "
            "beside the rest",
            f"give --max-memory {enough // MiB}MiB",
        )

    def run(
        self, activity: str, work: Sequence[tuple[Work[Result], int]], need: MemoryNeed, *, writes: bool = True
    ) -> Generator[Result, None, None]:
        """The results, in order, of pieces of work of known sizes."""
        jobs = self._count_jobs(need.base, need.per_job)
        _log.debug("%s: %d pieces of work on %d jobs, with %s", activity, len(work), jobs, need)
        show = self.progress(activity, sum(size for _, size in work))
        lane = threading.local()

        def advance(size: int) -> None:
            size = min(size, lane.left)
            lane.left -= size
            show(size)

        def counted(piece: Work[Result], size: int) -> Result:
            lane.left = size
            result = piece(pool)
            advance(size)
            return result

        pool = TaskPool(jobs, advance, waiting=0 if self._longest else 1)
        lanes = ThreadPoolExecutor(1 if need.alone else jobs, "unit")
        try:
            yield from in_order(lanes, (partial(counted, *pair) for pair in work), lambda: 8 * jobs)
        finally:
            lanes.shutdown(wait=False, cancel_futures=True)
            pool.stop()
            # Nothing may still be writing when the lock is let go. A survey of one huge part is not worth the wait.
            lanes.shutdown(wait=writes)

    def survey(self, source: Source, function: Callable[[Part], Result], parts: Sequence[Part]) -> Iterator[Result]:
        work = [(partial(_apply, function, part), part.size) for part in parts]
        return self.run("Surveying", work, MemoryNeed.of(source, parts), writes=False)

    def _count_jobs(self, base: int, each: int) -> int:
        budget = self._budget
        base += fs.client_memory()
        affordable = (budget - _INTERPRETER_MEMORY - base) // each
        wanted = self.options.jobs or usable_cores()
        needed = f"--max-memory {-(-(_INTERPRETER_MEMORY + base + each * wanted) // MiB)}MiB"
        least = f"--max-memory {-(-(_INTERPRETER_MEMORY + base + each) // MiB)}MiB"
        if affordable < 1 and self._longest:
            raise self._refusal(self._longest, base + each)
        if affordable < 1 and self.options.max_memory:
            raise UsageError(f"this conversion cannot run in {format_size(budget)}", f"give {least}")
        if affordable < 1:
            warnings.warn(f"this conversion may take more than {format_size(budget)}; it needs {least}", stacklevel=1)
        elif self.options.jobs and affordable < wanted > 1:
            warnings.warn(f"{format_size(budget)} has no room for {wanted} jobs; they need {needed}", stacklevel=1)
        return max(1, min(wanted, affordable))

    def close(self) -> None:
        pass


def _apply(function: Callable[[Part], Result], part: Part, pool: TaskPool) -> Result:
    return function(part)
