"""Running the same work on a Dask cluster that shares a filesystem or a bucket. It is sent only plans and receipts."""

from __future__ import annotations

import pickle
import threading
import warnings
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from mmaptool import __version__
from mmaptool.conversion.options import RunOptions
from mmaptool.conversion.workers import MemoryNeed, Progress, Result, TaskPool, Work, Workers, in_order
from mmaptool.errors import MmaptoolError, require
from mmaptool.files import fs

_CONNECT_SECONDS = 10
_PENDING = 4096  # pieces of work handed to the scheduler at a time
_SHARED_HINT = "every worker needs the inputs and the output at the same paths, on a shared filesystem or in a bucket"


class Cluster(Workers):
    """`shared` are files that a worker must see before it is trusted with anything."""

    def __init__(self, options: RunOptions, progress: Progress, shared: Sequence[fs.PathName]) -> None:
        super().__init__(options, progress)
        self._distributed = require("distributed", extra="dask", purpose="--scheduler")
        self._shared = [str(path) for path in shared]
        try:
            self._client = self._distributed.Client(options.scheduler, timeout=_CONNECT_SECONDS, set_as_default=False)
        except (OSError, ValueError) as error:
            raise MmaptoolError(
                f"no Dask scheduler answers at {options.scheduler}: {error}", "give the address that it printed"
            ) from error

    def run(
        self, activity: str, work: Sequence[tuple[Work[Result], int]], need: MemoryNeed, *, writes: bool = True
    ) -> Generator[Result, None, None]:
        has_workers = bool(self._client.nthreads())
        show = self.progress(activity if has_workers else "Waiting for workers", sum(size for _, size in work))
        gate = _make_gate(__version__, self._shared)
        # Sent as bytes, so that the scheduler needs no mmaptool and a worker is checked before it loads our classes.
        calls = (partial(gate, pickle.dumps(partial(_run_alone, piece))) for piece, _ in work)
        replies = in_order(self._client.get_executor(pure=False), calls, lambda: _PENDING)
        try:
            for (refusal, outcome), (_, size) in zip(replies, work, strict=True):
                if refusal:
                    raise MmaptoolError(refusal, outcome or _SHARED_HINT)
                result, error, messages = pickle.loads(outcome)
                for message in messages:
                    warnings.warn(message, stacklevel=1)
                if error:
                    raise error
                show(size)
                yield result
        except self._distributed.KilledWorker as error:
            raise MmaptoolError(
                f"worker after worker died on the same unit: {error}", "see their logs; the same command carries on"
            ) from error
        finally:
            replies.close()

    def close(self) -> None:
        self._client.close()


def _make_gate(version: str, shared: Sequence[str]) -> Callable[[bytes], tuple[str | None, Any]]:
    """A closure is sent by value, so this one runs even where mmaptool is missing."""

    def gate(work: bytes) -> tuple[str | None, Any]:
        import pickle
        import socket

        worker = f"the worker on {socket.gethostname()}"
        try:
            from mmaptool import __version__ as found
        except ImportError:
            found = "none"
        if found != version:
            return f"{worker} has mmaptool version {found}, not {version}", "install the same version everywhere"
        from mmaptool.errors import RemoteError
        from mmaptool.files.fs import exists

        try:
            if hidden := [path for path in shared if not exists(path)]:
                return f"{worker} cannot see {hidden[0]}", None
            return None, pickle.loads(work)()
        except FileNotFoundError as error:
            return f"{worker} cannot see {error.filename}", None
        except RemoteError as error:
            return f"on {worker}, {error.cause}", error.hint

    return gate


class _WarningRecorder:
    """A process has one hook for warnings, so the pieces that a worker runs at once share one recording."""

    def __init__(self) -> None:
        self._lock, self._recording, self._pieces = threading.Lock(), ExitStack(), 0
        self._caught: list[warnings.WarningMessage] = []

    @contextmanager
    def collect(self, messages: list[str]) -> Iterator[None]:
        with self._lock:
            if not self._pieces:
                self._caught = self._recording.enter_context(warnings.catch_warnings(record=True))
                warnings.simplefilter("default", UserWarning)
            self._pieces += 1
        try:
            yield
        finally:
            with self._lock:
                self._pieces -= 1
                if not self._pieces:
                    self._recording.close()
                while self._caught:
                    messages.append(str(self._caught.pop(0).message))


_recorder = _WarningRecorder()


def _run_alone(piece: Work[Any]) -> bytes:
    """One thread to a piece: Dask fills a worker's cores. Errors come back as values, which Dask does not log."""
    pool, result, failure = TaskPool(1), None, None
    messages: list[str] = []
    with _recorder.collect(messages), fs.remembering():
        try:
            result = piece(pool)
        except MmaptoolError as error:
            failure = error
        finally:
            pool.stop()
    return pickle.dumps((result, failure, messages))
