"""Measures the training process between one batch and the next."""

from __future__ import annotations

import itertools
import math
import mmap
import os
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from . import memory
from .records import Kept, Loop

_LEAST_GROWTH = 2**17  # bytes a step; less cannot be told from warming up, in so few steps
_SETTLED = 6  # steps, before which growth is not looked for
_LEAST_MARKS = 4  # that a rate is taken from
_FEW_BATCHES = 4  # a loop may hold so many without collecting them
_LATER_FORKS = (2, 8)  # updates after which it is forked again: once it has the optimizer's state, and once settled


class _Mark(NamedTuple):
    step: int
    in_malloc: int
    elsewhere: int
    batches: dict[int, tuple[int, int]]  # the tensors that are alive and their bytes, by the loader's place


class LoopGauge:
    def __init__(self) -> None:
        self.loop = Loop()
        # The tensors of the batches that it was given, by the loader's place.
        self.alive: dict[int, weakref.WeakSet[mmap.mmap]] = defaultdict(weakref.WeakSet)
        self.optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self.backward_passes = 0
        self._window: memory.Window | None = None
        self._step_start = self._marked_updates = 0
        self._marks: list[_Mark] = []
        self._marks_between: list[_Mark] = []  # of the steps that follow no update
        self._snapshots: list[memory.IdleFork] = []

    @property
    def work(self) -> int:
        return self.backward_passes + self.loop.updates

    @property
    def has_settled(self) -> bool:
        return sum(mark.step >= _SETTLED for mark in self._marks) >= _LEAST_MARKS

    def on_backward(self) -> None:
        self.backward_passes += 1
        if self._window:
            self.loop.forward = max(self.loop.forward, memory.anonymous() - self._step_start)

    def on_update(self, *_: object) -> None:
        self.loop.updates += 1

    def resume(self) -> None:
        """The script has the floor."""
        self._window, self._step_start = memory.Window(), memory.anonymous()

    def pause(self, *, in_step: bool) -> None:
        loop, status, window, self._window = self.loop, memory.status(), self._window, None
        tables = status.get("VmPTE", 0)
        loop.rest = memory.anonymous(status) + tables
        peak = window.peak() + tables if window else loop.rest
        if in_step:
            loop.peak = max(loop.peak, peak)
        else:
            loop.aside = max(loop.aside, peak)
        loop.address_space = max(loop.address_space, status.get("VmSize", 0) + peak - loop.rest)
        loop.writable = max(loop.writable, status.get("VmData", loop.rest) + peak - loop.rest)
        loop.descriptors, loop.has_trained = memory.descriptors(), self.work > 0

    @contextmanager
    def adding(self) -> Iterator[None]:
        """What is allocated within would be there in every step."""
        window, before, loop = memory.Window(), memory.anonymous(), self.loop
        yield
        kept = max(memory.anonymous() - before, 0)
        loop.aside = max(loop.aside, window.peak())
        loop.rest, loop.peak = loop.rest + kept, loop.peak + kept

    def fork(self) -> None:
        """Stand where the workers of the first epoch would, in place of any that came before."""
        for snapshot in self._snapshots:
            snapshot.close()
        self._snapshots, self._marks, self._marks_between = [memory.IdleFork()], [], []

    def count_step(self, largest: int, tensors: int) -> None:
        """`largest` and `tensors` describe the largest batch."""
        loop = self.loop
        loop.steps += 1
        sizes = [len(block) for blocks in self.alive.values() for block in blocks]
        batches = {place: (len(blocks), sum(map(len, blocks))) for place, blocks in self.alive.items()}
        mark = _Mark(loop.steps, *memory.allocated(), batches)
        # Under gradient accumulation, steps are best compared at the same point of the cycle.
        if self.optimizers and loop.updates == self._marked_updates:
            self._marks_between.append(mark)
        else:
            self._marked_updates = loop.updates
            self._marks.append(mark)
            if len(self._marks) in _LATER_FORKS:
                self._close_later()
                self._snapshots.append(memory.IdleFork())
        held = min(math.ceil(len(sizes) / tensors), math.ceil(sum(sizes) / largest - 0.05) + 1) if tensors else 1
        loop.held = max(loop.held, held) if loop.steps > 1 else held

    def end_pass(self, place: int, tensors: int) -> None:
        """Note what a pass that was no training has collected. A batch of it has so many tensors."""
        if len(blocks := self.alive[place]) > _FEW_BATCHES * tensors:
            kept = Kept(place, len(blocks), sum(map(len, blocks)), is_per_step=False)
            earlier = [each for each in self.loop.kept if each.place == place]
            self.loop.kept = [each for each in self.loop.kept if each.place != place]
            self.loop.kept.append(max([kept, *earlier], key=lambda each: each.size))
            blocks.clear()

    def _close_later(self) -> None:
        if len(self._snapshots) > 1:
            self.loop.stale_later = max(self.loop.stale_later, self._snapshots.pop().close())

    def finish(self) -> Loop:
        """Call it once no worker is left, or the snapshots would share their pages with it."""
        loop = self.loop
        self._close_later()
        loop.stale = sum(snapshot.close() for snapshot in self._snapshots)
        loop.stale_later = max(loop.stale_later, loop.stale)
        loop.mappings = memory.mappings()
        if not self.has_settled and len(self._marks_between) > len(self._marks):
            self._marks = self._marks_between  # the cycles were too long for enough of them
        loop.has_settled = self.has_settled
        loop.growth = self._rate(lambda mark: mark.in_malloc, _LEAST_GROWTH, _SETTLED)
        loop.growth += self._rate(lambda mark: mark.elsewhere, _LEAST_GROWTH, _SETTLED)
        if kept := [each for each in map(self._kept_of_each_step, self.alive) if each.tensors]:
            loop.kept, loop.held = loop.kept + kept, 1
        weights = {id(w): w for each in self.optimizers for group in each.param_groups for w in group["params"]}
        loop.parameters = sum(weight.numel() * weight.element_size() for weight in weights.values())
        if torch.cuda.is_initialized():
            self._read_gpu()
        return loop

    def _kept_of_each_step(self, place: int) -> Kept:
        tensors = self._rate(lambda mark: mark.batches.get(place, (0, 0))[0], 0.5, 0)
        return Kept(place, tensors, self._rate(lambda mark: mark.batches.get(place, (0, 0))[1], 0, 0), is_per_step=True)

    def _rate(self, amount: Callable[[_Mark], int], least: float, first_step: int) -> float:
        """For each step, if it grew in each third of the steps."""
        marks = [mark for mark in self._marks if mark.step >= first_step]
        if len(marks) < _LEAST_MARKS:
            return 0
        thirds = [marks[(len(marks) - 1) * part // 3] for part in range(4)]
        rates = [(amount(b) - amount(a)) / (b.step - a.step) for a, b in itertools.pairwise(thirds)]
        return float(sorted(rates)[1]) if min(rates) >= max(least, max(rates) / 8 if least else 0) else 0

    def _read_gpu(self) -> None:
        loop = self.loop
        device = max(range(torch.cuda.device_count()), key=torch.cuda.max_memory_reserved)
        loop.gpu_rest, loop.gpu_peak = torch.cuda.memory_allocated(device), torch.cuda.max_memory_reserved(device)
        free, total = torch.cuda.mem_get_info(device)
        loop.gpu_context = max(total - free - torch.cuda.memory_reserved(device), 0)


def local_ranks() -> int:
    """As torchrun and Accelerate say it. Lightning's launcher and torch's spawn give only the whole world's size."""
    is_joined = torch.distributed.is_available() and torch.distributed.is_initialized()
    return int(os.environ.get("LOCAL_WORLD_SIZE") or (torch.distributed.get_world_size() if is_joined else 1))
