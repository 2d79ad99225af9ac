"""This is one worker of a DataLoader, started and set up as torch does it, which reads the batches it is told to."""

from __future__ import annotations

import gc
import itertools
import multiprocessing
import multiprocessing.connection
import os
import pickle
import random
import signal
import sys
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy
import torch
from torch.utils.data import Dataset, IterableDataset

from . import batches, child, memory
from .records import Reading

_DEEPEST = 4
_MOST_POSTED, _MOST_TENSORS_POSTED = 600, 64  # sending takes about a millisecond for each tensor
is_worker = False  # in this process


class WorkerError(Exception):
    """A WorkerError is a failure in a worker. `described` is its exception, as `child.describe` gives it."""

    def __init__(self, described: dict[str, Any]) -> None:
        self.described = described


@dataclass
class WorkerInputs:
    """WorkerInputs are what torch sends to a worker."""

    dataset: Any
    collate: Callable[[Any], Any]
    start: Callable[[int], None] | None = None
    batch_size: int | None = None  # None where the Dataset gives whole batches
    drop_last: bool = False
    number: int = 0
    workers: int = 0


class BatchMaker:
    """A BatchMaker does a worker's job. A key is what the sampler gave, pickled, or None for a stream's next batch."""

    def __init__(self, source: WorkerInputs, send: Callable[[batches.Contents], None], queue: Any = None) -> None:
        """Set up to make batches as a DataLoader worker does, and note the memory now, as the baseline for growth.

        `send` hands a batch to the script's process. `queue` is a real one, to imitate how torch frees batches.
        """
        self.source, self.send, self._queue = source, send, queue
        self._posted = 0
        self.stream: Iterator[Any] | None = None
        self.largest = 0
        self.flaws: dict[str, list[str]] = {}
        self._freed, self._anonymous = memory.freed(), memory.anonymous()

    def make(self, key: bytes | None, *, inspect: bool = False) -> Any:
        """Fetch and collate one batch just as torch's worker would, so that its memory can be measured.

        `key` is the sampler's pickled indices, or None for a stream, at whose end StopIteration is raised. With
        `inspect`, note what would keep the first sample from being pinned.
        """
        dataset, size = self.source.dataset, self.source.batch_size
        if key is None:
            self.stream = self.stream or iter(dataset)
            samples = list(itertools.islice(self.stream, size)) if size else next(self.stream)
            if size and (not samples or (self.source.drop_last and len(samples) < size)):
                raise StopIteration
        elif not size:
            samples = dataset[pickle.loads(key)]
        elif getattr(dataset, "__getitems__", None):
            samples = dataset.__getitems__(pickle.loads(key))
        else:
            samples = [dataset[index] for index in pickle.loads(key)]
        if inspect and size and isinstance(samples, list):
            self.flaws = dict(batches.flaws(samples[0], "sample")) | self.flaws
        return self.source.collate(samples)

    def restart(self) -> None:
        """Go back to the start of a stream, for a new pass."""
        self.stream = None

    def deliver(self, key: bytes | None) -> None:
        """Make one batch and send it, or send nothing at a stream's end."""
        with suppress(StopIteration):
            self.send(batches.Contents(self.make(key), keep=True))

    def measure(self, keys: list[bytes | None], deadline: float) -> dict[str, Any]:
        """Make these batches in the worker until the deadline, and return their sizes and the memory that it took.

        The largest so far is sent to the script's process, to be trained on as the worst case. Some also go through a
        real queue, so that the heap fragments as a real worker's does.
        """
        sizes: list[int] = []
        answer: dict[str, Any] = {"sizes": sizes, "ended": False, "largest": (0, [], 0)}
        window = memory.Window()
        for key in keys:
            try:
                batch = self.make(key, inspect=not sizes)
            except StopIteration:
                answer["ended"] = True
                break
            contents = batches.Contents(batch)
            size = sum(contents.parts) + contents.piped
            if not sizes:
                self.flaws = dict(batches.flaws(batch, "batch")) | self.flaws
            sizes.append(size)
            answer["largest"] = max(answer["largest"], (size, contents.parts, contents.piped))
            if size > self.largest * 1.02:
                self.largest = size
                self.send(batches.Contents(batch, keep=True))
            is_posted = self._may_post(contents)
            del contents  # so that the queue's thread is what frees the batch, as in a real worker
            if is_posted:
                self._queue.put((len(sizes), batch))
            del batch
            if is_posted:
                self._await_delivery()
            if time.time() > deadline:
                break
        peak, reading = window.peak(), self.reading()
        return answer | {"reading": reading, "making": peak - reading.anonymous}

    def _may_post(self, contents: batches.Contents) -> bool:
        """Return whether to send this batch through a real queue as well.

        There it is freed by another thread, which in time leaves holes in the heap, as it does in a real worker.
        """
        is_sendable = len(contents.parts) <= _MOST_TENSORS_POSTED and "batch device" not in self.flaws
        return self._queue is not None and is_sendable and self._posted < _MOST_POSTED

    def _await_delivery(self) -> None:
        """Wait until the parent has taken the batch that was put in the queue."""
        self._posted += 1
        self._queue.join()

    def reading(self) -> Reading:
        """Return this worker's memory now, as one point in a series that shows whether it grows with the samples read.

        Freed memory that malloc keeps is counted apart, since it would look like a leak.
        """
        freed, status = memory.freed() - self._freed, memory.status()
        anonymous = memory.anonymous(status)
        freed = max(min(freed, anonymous - self._anonymous), 0)
        return Reading(
            samples=0,  # the surveyor counts them
            own=memory.own(os.getpid()) - freed,
            anonymous=anonymous - freed,
            freed=freed,
            tables=status.get("VmPTE", 0),
            descriptors=memory.descriptors(),
            mappings=memory.mappings(),
            handed_out=memory.allocated()[0],
        )

    def look(self) -> dict[str, Any]:
        """Return clues to why the worker grows, such as the lengths of the Dataset's lists, and what it reserves."""
        status, files = memory.status(), filter(os.path.isfile, reversed(memory.open_paths()))
        return {
            "lengths": dict(itertools.islice(_lengths(self.source.dataset, "self"), 200)),
            "newest_file": next((path for path in files if not path.startswith(str(child.scratch()))), None),
            "address_space": status.get("VmPeak", 0),
            "writable": status.get("VmData", status["RssAnon"]),
            "collections": [generation["collections"] for generation in gc.get_stats()],
            "flaws": self.flaws,
        }

    def collect(self) -> int:
        """Run a full garbage collection, and return the copy-on-write bytes that it cost this forked worker.

        A real worker pays that sooner or later, and a short measurement would miss it.
        """
        before = memory.own(os.getpid())
        gc.collect()
        return max(memory.own(os.getpid()) - before, 0)


def _lengths(owner: object, name: str, depth: int = 0) -> Iterator[tuple[str, int]]:
    """Yield the name and length of each list, dict or set in a Dataset, so that one that keeps growing can be named.

    Datasets that this one wraps are searched too.
    """
    for key, value in list(getattr(owner, "__dict__", {}).items()):
        if isinstance(value, list | dict | set | deque):
            yield f"{name}.{key}", len(value)
            if isinstance(value, list) and value and isinstance(value[0], Dataset):
                key, value = f"{key}[0]", value[0]
        if depth < _DEEPEST and isinstance(value, Dataset):
            yield from _lengths(value, f"{name}.{key}", depth + 1)


class Worker:
    """A Worker runs a `BatchMaker` in a process of its own or, with no start method, in this one.

    `parcel` is the last batch that it sent.
    """

    def __init__(self, source: WorkerInputs, method: str | None, *, is_surveyed: bool = False) -> None:
        """Start the one process that stands in for a DataLoader's workers, by the start `method`, if there is one.

        One that `is_surveyed` is being measured, and also sends batches through a queue, as torch's workers do.
        """
        self.method = method
        self._queue: Any = None
        self.parcel: batches.Parcel | None = None
        self._process: Any = None
        if method is None:
            self._maker = BatchMaker(source, self._keep)
            return
        context: Any = multiprocessing.get_context(method)
        self._connection, theirs = context.Pipe()
        self._queue = context.JoinableQueue() if is_surveyed and source.workers else None
        process = context.Process(target=_serve, args=(source, theirs, self._queue, is_surveyed), daemon=True)
        with theirs, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            process.start()
        self._process = process
        child.emit(ours=process.pid)

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process else None

    def _keep(self, contents: batches.Contents) -> None:
        """Take a batch from a maker in this very process."""
        self.parcel = batches.Parcel(contents.piped, contents.parts, contents.pieces())

    def ask(self, name: str, *arguments: Any, patience: float | None = None) -> Any:
        """Make a remote call to the stand-in DataLoader worker, such as "measure" or "deliver", and return its result.

        A batch that it sends meanwhile is kept in `parcel`. Raise WorkerError if the call fails, if the process dies,
        or if it is silent for `patience` seconds.
        """
        if self.method is None:
            try:
                return getattr(self._maker, name)(*arguments)
            except Exception as error:
                raise WorkerError(child.describe(error)) from None
        try:
            with suppress(ConnectionError):  # its error is still to be read
                self._connection.send((name, arguments))
            while self._await_message(patience):
                kind, answer = self._connection.recv()
                if kind == "error":
                    raise WorkerError(answer)
                if kind == "answer":
                    return answer
                piped, parts = answer
                self.parcel = batches.Parcel(piped, parts, iter(self._connection.recv_bytes, None))
            ending = "gave no batch"
        except (EOFError, ConnectionError):
            self._process.join(5)
            code = self._process.exitcode or 0
            ending = f"was ended by signal {signal.Signals(-code).name}" if code < 0 else f"ended with status {code}"
        raise WorkerError(child.describe(ChildProcessError(f"a worker {ending}")))

    def _await_message(self, patience: float | None) -> bool:
        """Wait up to `patience` seconds for the worker's reply, and return whether it came.

        Batches on its queue are only there to imitate torch's traffic, so they are taken and dropped, or it would
        block.
        """
        sources = [self._connection, self._queue._reader] if self._queue else [self._connection]
        while True:
            ready = multiprocessing.connection.wait(sources, patience)
            if not ready:
                return False
            if self._connection in ready:
                return True
            self._queue.get()
            self._queue.task_done()

    def close(self) -> None:
        """Kill the stand-in DataLoader worker, if it has a process, to free its memory for what follows."""
        if self._process:
            process, self._process = self._process, None
            process.kill()
            process.join()
            self._connection.close()
            self._queue = None


def _serve(source: WorkerInputs, connection: Any, queue: Any, is_surveyed: bool) -> None:
    """Run the main loop of the process that stands in for a DataLoader worker: make and measure batches on request.

    It goes on until a call fails, which is reported to the parent, or until the process is killed.
    """

    def send(contents: batches.Contents) -> None:
        connection.send(("batch", (contents.piped, contents.parts)))
        for piece in contents.pieces():
            connection.send_bytes(piece)

    try:
        _become_worker(source)
        if is_surveyed:
            memory.trim()  # or it would grow unseen, into what its parent had freed
        if queue:
            queue._on_queue_feeder_error = lambda error, _batch: connection.send(("error", child.describe(error)))
        maker = BatchMaker(source, send, queue)
        while True:
            name, arguments = connection.recv()
            connection.send(("answer", getattr(maker, name)(*arguments)))
    except BaseException as error:
        with suppress(OSError):
            connection.send(("error", child.describe(error)))
    finally:
        os._exit(1)


def _become_worker(source: WorkerInputs) -> None:
    """Set this process up as torch does a DataLoader worker, so that the user's Dataset behaves as it would there.

    That is one thread, its seeds, its WorkerInfo and `worker_init_fn`.
    """
    from torch.utils.data._utils import worker as torch_worker

    global is_worker
    is_worker = True
    memory.resume_collections()
    if sys.platform != "win32":
        import resource

        # The limit to judge by is the target's, and this shows how far past it the Dataset goes.
        with suppress(ValueError, OSError):
            _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    torch.set_num_threads(1)
    if not source.workers:
        return
    batches.avoid_shm()
    seed = torch.initial_seed() % 2**62 + source.number
    random.seed(seed)
    torch.manual_seed(seed)
    numpy.random.seed(seed % 2**32)
    info = torch_worker.WorkerInfo(id=source.number, num_workers=source.workers, seed=seed, dataset=source.dataset)
    torch_worker._worker_info = info
    if source.start:
        source.start(source.number)


def source_of(loader: Any, number: int = 0, workers: int | None = None) -> WorkerInputs:
    """Return what torch would give the loader's worker of this `number`, so that our own worker can stand in for it.

    `workers` overrides how many it is told there are. As the only one, it reads the whole of a stream.
    """
    if loader.batch_sampler is None:
        batch_size = None
    elif isinstance(loader.dataset, IterableDataset):
        batch_size = loader.batch_size
    else:
        batch_size = 1  # any number will do, since each key lists its own rows
    return WorkerInputs(
        dataset=loader.dataset,
        collate=loader.collate_fn,
        start=loader.worker_init_fn,
        batch_size=batch_size,
        drop_last=loader.drop_last,
        number=number,
        workers=loader.num_workers if workers is None else workers,
    )
