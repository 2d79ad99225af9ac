"""A survey reads a DataLoader through one worker, to learn what its batches and each of its workers take."""

from __future__ import annotations

import itertools
import math
import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from . import child, frames, memory
from .batches import Parcel
from .clock import local_ranks
from .holdings import holdings
from .order import Order, spread
from .records import Holding, HoldingKind, LoaderSurvey, Reading
from .worker import Worker, WorkerError, WorkerInputs, source_of

MiB = 2**20
_HARMLESS_COPY = 32 * MiB  # a larger pickle is worked out, not made
_LEAST_HOLDING = 4096  # small here may be large with --data-scale
_ENOUGH_ALIKE = 16_384  # samples, after which a Dataset that shows nothing, and cannot be finished, is left
_NEIGHBOURS = 32  # on each side of the largest batch
_FRAGMENTATION = 1.5  # reading out of order costs the heap up to this much, which is no spike of the Dataset's
_MOST_SIZES = 20_000
_ENOUGH_DRAWS = 10  # of each sample, on average, after which hardly any has been missed
_FORK_PATIENCE = 10.0  # seconds, for a loader without workers, whose Dataset may not survive a fork


@dataclass(frozen=True)
class Budget:
    """A Budget says when a survey has to stop."""

    deadline: float  # infinite to read everything
    growth: int  # the most that the worker may grow by


class _Effort(NamedTuple):
    """An _Effort is what a worker took to make some batches, with the sizes of the largest of them."""

    size: int
    in_tensors: int
    took: int


class Surveyor:
    """A Surveyor fills a `LoaderSurvey` in. `largest` is then the largest batch, and `pace` the seconds for a batch."""

    def __init__(self, survey: LoaderSurvey) -> None:
        """Prepare to measure one DataLoader. `survey` has its settings, and gets the results."""
        self.survey = survey
        self.is_even = True  # its batches are all of about one size
        self.largest: Parcel | None = None
        self.pace = 0.0
        self.spent_keys: list[bytes] = []  # of a sampler that can be read only once
        self._budget = Budget(math.inf, 0)
        self._sizes: dict[int, int] = {}  # of the batches that were read, by position
        self._efforts: list[_Effort] = []
        self._worker: Worker

    def run(self, loader: Any, on_first_batch: Callable[[], Budget], *, whole: bool) -> None:
        """Measure a DataLoader's batch sizes and worker memory through one worker, from which any number is predicted.

        `on_first_batch` gives the time and growth allowed. If the user's code raises, so does this, and the results so
        far are kept.
        """
        self.loader, self._on_first_batch = loader, on_first_batch
        try:
            self._run(whole=whole)
        finally:
            self.loader = None  # it must die when the script lets go of it
            vars(self).pop("_worker", None)

    def _run(self, *, whole: bool) -> None:
        """Measure the loader: list an epoch's batches, start one worker, read as many as time allows, and sum up."""
        survey = self.survey
        self._choose_start_method(self._find_holdings())
        order = None if survey.is_stream else Order(self.loader, whole=whole)
        if order:
            survey.batches, survey.batch_size, survey.order_bytes = order.batches, order.batch_size, order.held
            survey.is_ordered = order.is_ascending
            self.spent_keys = list(order.keys) if order.is_single_use else []
            if not order.count:
                survey.coverage = 1.0
                return
        # With this beside it, the worker's own pages are those that it wrote, and not those that this process does.
        snapshot = memory.IdleFork()
        try:
            self._start(order)
            self._read(order)
        finally:
            snapshot.close()
            if hasattr(self, "_worker"):
                self._worker.close()
            self._summarise(order)
            survey.helpers = _helper_bytes() if survey.pickles and survey.workers else 0

    def _find_holdings(self) -> list[Holding]:
        """Return the memory in the Dataset that each worker would get, and keep the largest parts to name in fixes."""
        carried = (self.loader.dataset, self.loader.collate_fn)
        held = holdings(*carried, pickled=True)
        if not self.survey.pickles:
            # Fork copies Python objects whatever __getstate__ says. The arrays are kept, to say what spawn would do.
            held = [item for item in held if item.kind in (HoldingKind.MAPPED, HoldingKind.BUFFER, HoldingKind.TENSOR)]
            held += [item for item in holdings(*carried, pickled=False) if item.kind == HoldingKind.OBJECTS]
        notable = [item for item in held if item.size >= _LEAST_HOLDING or item.kind == HoldingKind.UNPICKLABLE]
        self.survey.holdings = notable[:100]
        return held

    def _choose_start_method(self, held: list[Holding]) -> None:
        """Choose fork or spawn for the worker that is measured, and note anything that would break spawn on the target.

        The target's method is used if the Dataset is small. Spawning would copy a large one, so then the worker is
        forked and the copy's size is calculated.
        """
        survey, methods = self.survey, multiprocessing.get_all_start_methods()
        survey.tried = "fork" if memory.DETAILED or (survey.workers and "fork" in methods) else None
        if not survey.pickles:
            return
        method = survey.start_method if survey.start_method in methods else "spawn"
        stuck = next((item for item in held if item.kind == HoldingKind.UNPICKLABLE), None)
        if stuck:
            survey.obstacle = f"{stuck.attribute} is a {stuck.type_name}, which cannot be sent to a worker"
        elif not _guards_main():
            survey.obstacle = 'each worker would run the script again, as it has no `if __name__ == "__main__":`'
        elif survey.workers and survey.held(*HoldingKind) <= _HARMLESS_COPY:
            survey.tried = method
        elif survey.workers:
            bare = Worker(WorkerInputs(None, list), method)
            reading = bare.ask("reading")
            survey.fresh = reading.own + reading.tables
            bare.close()

    def _start(self, order: Order | None) -> None:
        """Start the worker that is measured, take its baseline memory, and time its first batch.

        A loader that has no workers may not survive a fork, so if that fails, it is read in this process instead.
        """
        survey = self.survey
        is_optional = survey.tried is not None and not survey.workers
        self._worker = Worker(source_of(self.loader), survey.tried, is_surveyed=True)
        try:
            self._before = self._worker.ask("look")
            survey.readings = [self._worker.ask("reading")]
            began = time.time()
            self._measure(order, [0], patience=_FORK_PATIENCE if is_optional else None)
        except WorkerError as error:
            if not is_optional:
                raise
            self._worker.close()
            survey.tried, survey.obstacle = None, f"a forked worker could not read it: {error.described['text'][:200]}"
            self._start(order)
            return
        self._budget, self.pace = self._on_first_batch(), time.time() - began

    def _measure(
        self, order: Order | None, positions: list[int], *, is_new: bool = True, patience: float | None = None
    ) -> Any:
        """Have the worker make the epoch's batches at these positions, and record their sizes and its memory.

        Return its answer, with the number of `samples` read. Batches that are read only as a follow-up are not
        `is_new`, and do not count towards the sizes and the growth.
        """
        survey = self.survey
        keys = [order.key(position) if order else None for position in positions]
        answer = self._worker.ask("measure", keys, self._budget.deadline, patience=patience)
        if self._worker.parcel and self._worker.parcel.size > (self.largest.size if self.largest else 0):
            self.largest = self._worker.parcel
        size, parts, piped = answer["largest"]
        if size > survey.batch_bytes:
            survey.parts, survey.piped = parts, piped
        self._efforts.append(_Effort(size, sum(parts), max(answer["making"], size)))
        read = keys[: len(answer["sizes"])]
        answer["samples"] = sum(order.samples(key) if order and key else survey.batch_size for key in read)
        if is_new:
            self._sizes.update(zip(positions, answer["sizes"], strict=False))
            survey.samples_read += answer["samples"]
            survey.readings.append(replace(answer["reading"], samples=survey.samples_read))
        return answer

    def _read(self, order: Order | None) -> None:
        """Read batches from all over the epoch, to find the largest and see whether the worker's memory grows.

        It stops when time is up or enough is known. Some batches are then read again, to tell a leak from a cache, and
        so are the largest one's neighbours, which would be prefetched with it.
        """
        survey, began = self.survey, time.time()
        # The rest of the time is for the largest batch's neighbours, and for telling a leak from a cache.
        deadline = began + (self._budget.deadline - began) * (0.75 if order else 1)
        positions: Iterator[int] = itertools.islice(spread(order.count), 1, None) if order else itertools.count(1)
        has_ended = False
        earlier = latest = self._before  # the last two looks at the worker
        while time.time() + self.pace < deadline and not has_ended and not self._has_seen_enough(began, deadline):
            # A reading takes some milliseconds, so they grow rarer.
            count = min(len(self._sizes) // 4 + 1, 4096, int(1 / max(self.pace, 1e-6)) + 1)
            chunk = list(itertools.islice(positions, count))
            if not chunk:
                break
            has_ended = self._measure(order, chunk)["ended"]
            self.pace = (time.time() - began) / max(len(self._sizes) - 1, 1)
            earlier, latest = latest, self._worker.ask("look")
            self._note(earlier, latest)
        after = self._worker.ask("look")
        self._note(earlier, after)
        is_complete = has_ended or (order is not None and len(self._sizes) == order.batches)
        if survey.tried == "fork" and not is_complete and _heads_for_full_collection(self._before, after):
            survey.collection = self._worker.ask("collect")
        if order:
            self._read_again(order)
            self._read_neighbours(order)
        elif has_ended:
            self._read_other_shards()

    def _note(self, earlier: dict[str, Any], now: dict[str, Any]) -> None:
        """Record clues to why the worker grows, such as the Dataset's attribute that gained most items since `earlier`.

        The report uses them to name the cause of a leak.
        """
        survey = self.survey
        rises = {name: length - earlier["lengths"].get(name, 0) for name, length in now["lengths"].items()}
        grown = [name for name, rise in rises.items() if rise > 0]
        if grown:
            survey.grown_attribute = max(grown, key=rises.__getitem__)
        survey.flaws = now["flaws"]
        if now["newest_file"] != self._before["newest_file"]:
            survey.newest_file = now["newest_file"]
        survey.address_space, survey.writable = now["address_space"], now["writable"]

    def _growth(self) -> int:
        """Return the bytes that the worker has grown by since its first batch."""
        return _rise(self.survey.readings[1], self.survey.readings[-1])

    def _has_seen_enough(self, began: float, deadline: float) -> bool:
        """Return whether to stop measuring a loader early, to spare this machine's memory or the user's time.

        It stops if the worker has grown too much, or if a Dataset too long to finish shows level memory and even
        batches.
        """
        survey = self.survey
        if self._growth() > self._budget.growth:
            return True
        if survey.samples_read < _ENOUGH_ALIKE or not math.isfinite(deadline):
            return False
        samples = survey.epoch_samples or survey.length or math.inf
        seconds_for_all = (time.time() - began) * samples / survey.samples_read
        earlier, last = survey.readings[-4:][0], survey.readings[-1]
        is_level = last.own - earlier.own < MiB // 4 and last.descriptors <= earlier.descriptors
        sizes = sorted(self._sizes.values())
        is_alike = sizes[-1] < sizes[min(1, len(sizes) - 1)] * 1.01  # the smallest may be the epoch's last
        return seconds_for_all > 4 * (deadline - began) and is_level and is_alike

    def _read_again(self, order: Order) -> None:
        """Tell a leak from a cache, if the worker has grown: only a leak grows when the same batches are read again."""
        survey = self.survey
        if self._growth() > MiB and time.time() < self._budget.deadline:
            before = self._worker.ask("reading")
            count = len(self._sizes) // 8 + 2
            positions = list(self._sizes)[-count:][:4096]
            answer = self._measure(order, positions, is_new=False)
            rate = _rise(before, answer["reading"]) / max(answer["samples"], 1)
            survey.grows_again = rate > self._growth() / survey.samples_read / 4

    def _read_neighbours(self, order: Order) -> None:
        """Read the batches around the largest. Sorted data has its largest side by side, and so in flight together."""
        top = max(self._sizes, key=self._sizes.__getitem__)
        near = sorted(
            range(max(top - _NEIGHBOURS, 0), min(top + _NEIGHBOURS + 1, order.count)), key=lambda at: abs(at - top)
        )
        unread = [position for position in near if position not in self._sizes]
        known = dict(self._sizes)
        if unread and time.time() + self.pace < self._budget.deadline and self._growth() <= self._budget.growth:
            known.update(zip(unread, self._measure(order, unread, is_new=False)["sizes"], strict=False))
        self.survey.stretch = _sizes_in_a_row(known, top)

    def _read_other_shards(self) -> None:
        """Read the other workers' shares of an IterableDataset, as time allows, since a larger batch may be in any."""
        survey, shards = self.survey, 1
        survey.stretch, survey.batches = list(self._sizes.values()), len(self._sizes) * max(survey.workers, 1)
        while shards < survey.workers and time.time() < self._budget.deadline:
            self._worker.close()
            self._worker = Worker(source_of(self.loader, shards), survey.tried)
            while time.time() < self._budget.deadline:
                answer = self._measure(None, [0] * 256, is_new=False)
                self._sizes.update(enumerate(answer["sizes"], len(self._sizes)))
                survey.samples_read += answer["samples"]
                if answer["ended"]:
                    shards += 1
                    break
        survey.batches = max(survey.batches, len(self._sizes))
        survey.coverage = shards / max(survey.workers, 1)
        survey.length = survey.length or survey.batches * survey.batch_size

    def _share_of_epoch(self, order: Order) -> float:
        """Return the share of an epoch that was read, or nearly all if each sample has been drawn often enough.

        A sampler that draws with replacement may make an epoch of many times the Dataset.
        """
        survey = self.survey
        of_enough = survey.samples_read / (_ENOUGH_DRAWS * (survey.length or math.inf))
        return max(len(self._sizes) / (order.batches or 1), min(of_enough, 0.99))

    def _summarise(self, order: Order | None) -> None:
        """Reduce the raw measurements of a loader to the few figures from which its memory is predicted.

        Those are how much was read, what making a batch takes, and the sizes of the batches.
        """
        survey, sizes = self.survey, self._sizes
        if not sizes:
            return
        self._summarise_coverage(order)
        self._summarise_efforts()
        survey.stretch = survey.stretch or _sizes_in_a_row(sizes, max(sizes, key=sizes.__getitem__))
        survey.stretch = _around_largest(survey.stretch)
        ranked = sorted(sizes.values(), reverse=True)
        survey.sizes = ranked[:: len(ranked) // _MOST_SIZES + 1]
        self.is_even = ranked[max(len(ranked) - 2, 0)] > 0.98 * ranked[0]  # the last of an epoch may be short
        self._sizes = {}

    def _summarise_coverage(self, order: Order | None) -> None:
        """Work out the share of the Dataset that was read, since what went unread leaves a doubt in the verdict."""
        survey = self.survey
        if order:
            share = order.share_of_dataset(len(self._sizes)) * local_ranks()
            if share + 2 * survey.batch_size / (survey.length or 1) >= 1:
                share = 1  # a pass leaves out the last few samples with drop_last
            survey.coverage = min(self._share_of_epoch(order), share) if order.batches else None
        elif survey.coverage is None and survey.length:
            survey.batches = -(-survey.length // survey.batch_size)
            survey.coverage = min(survey.samples_read / survey.length, 0.99)

    def _summarise_efforts(self) -> None:
        """Work out the memory that a worker takes to make the largest batch, both usually and in a rare spike.

        Every worker needs the usual amount at once, so the two are kept apart.
        """
        survey, largest = self.survey, max(self._efforts)
        scaled = [each.took * largest.size / each.size for each in self._efforts if 2 * each.size >= largest.size]
        # The heap fragments as it goes. The readings have that, so then only the least effort counts here.
        holes = max(reading.freed for reading in survey.readings)
        survey.making = int(min(scaled) if holes > MiB else statistics.median_high(scaled))
        survey.busy = max(survey.making - largest.in_tensors, 0)
        most = max(each.took for each in self._efforts)
        survey.spike = max(most - holes - int(_FRAGMENTATION * survey.making), 0)


def _rise(earlier: Reading, later: Reading) -> int:
    """Return how much a worker has grown. At first it only fills pages that it has already."""
    return max(later.anonymous - earlier.anonymous, later.handed_out - earlier.handed_out)


def _heads_for_full_collection(before: dict[str, Any], after: dict[str, Any]) -> bool:
    """Return whether, between two looks, the worker collected its middle generation but not yet its oldest."""
    _, middle_before, oldest_before = before["collections"]
    _, middle_after, oldest_after = after["collections"]
    return bool(middle_after > middle_before and oldest_after == oldest_before)


def _guards_main() -> bool:
    """Return whether the script has an `if __name__ == "__main__":`, without which spawned workers would run it again.

    Any use of `__name__` at its top level is taken for one.
    """
    main = sys.modules["__main__"]
    tops = [
        frame.f_code for frame in frames.stack() if frame.f_globals is vars(main) and frame.f_code.co_name == "<module>"
    ]
    return not (tops and getattr(main, "__file__", None)) or "__name__" in tops[-1].co_names


def _helper_bytes() -> int:
    """Return the memory of multiprocessing's fork server and resource tracker, which a real job pays for too.

    A fork server that has imported the script holds all of torch.
    """
    if not memory.DETAILED:
        return 0
    server = getattr(sys.modules.get("multiprocessing.forkserver"), "_forkserver", None)
    tracker = getattr(sys.modules.get("multiprocessing.resource_tracker"), "_resource_tracker", None)
    total = 0
    for pid in filter(None, (getattr(server, "_forkserver_pid", None), getattr(tracker, "_pid", None))):
        child.emit(ours=pid)
        with suppress(OSError):
            status = memory.status(pid)
            total += memory.anonymous(status) + status.get("VmPTE", 0)
    return total


def _sizes_in_a_row(sizes: dict[int, int], top: int) -> list[int]:
    """Return the sizes of the consecutive batches around `top`, as a loader prefetches them together."""
    first = last = top
    while first - 1 in sizes:
        first -= 1
    while last + 1 in sizes:
        last += 1
    return [sizes[position] for position in range(first, last + 1)]


def _around_largest(sizes: list[int]) -> list[int]:
    """Return no more than `_MOST_SIZES` of the sizes on each side of the largest."""
    top = sizes.index(max(sizes))
    return sizes[max(top - _MOST_SIZES, 0) : top + _MOST_SIZES]
