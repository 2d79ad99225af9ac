"""Measures the script's own process, and reports each stretch of it from one step of a loop to the next."""

from __future__ import annotations

import time
import weakref
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import torch

from . import batches, child, memory
from .clock import Clock
from .records import Held, Model, Round, Stretch, Work

_ORDER: tuple[Work, ...] = ("none", "forward", "evaluate", "train", "save")  # a stretch is named for the last of these
_CALLS_IN_A_SPIKE = 32  # after so many more calls of a model, what follows is no longer the end of a loop
_COUNTING_INTERVAL = 0.25  # seconds between counts of descriptors and mappings, which take a while


class Meter:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self.held: Callable[[], list[Held]] = list
        self.passes: weakref.WeakSet[Any] = weakref.WeakSet()  # that are open, or have workers
        self.reading: int | None = None  # the place of the loader that served the last batch, while its pass is open
        self.optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self.stretches = self.model_calls = self.backward_passes = self.updates = self.passes_ended = 0
        self.of_datasets = 0  # what reading in this process has left in it; the surveys count that
        self._model = Model()
        self._window: memory.Window | None = memory.Window()
        self._counts, self._counted_at = (0, 0), 0.0
        self._spike_calls = 0
        self._is_exact = self._is_in_model = False
        self._begin_stretch()

    def _begin_stretch(self) -> None:
        self.work: Work = "none"
        self._began, self._start = time.time(), memory.anonymous()
        self._peak = self._forward = self._spike = 0
        self._busy = 0.0

    def note(self, work: Work) -> None:
        self.work = max(self.work, work, key=_ORDER.index)

    def pause(self) -> None:
        """What happens until `resume` is the rehearsal's own work."""
        window, self._window = self._window, None
        if window:
            peak = window.peak()
            self._peak = max(self._peak, peak)
            self._busy += window.seconds()
            if self._spike_calls and not self._is_in_model:
                self._spike = max(self._spike, peak - window.start)

    def resume(self) -> None:
        if self._spike_calls and self._is_exact:
            memory.trim()  # or the spike could hide in memory that malloc had kept
        self._window = memory.Window()

    def watch_for_spike(self, *, is_exact: bool) -> None:
        """A loop is at its last step, and what it kept may now be joined into one array, which takes a copy."""
        self._spike_calls, self._is_exact = _CALLS_IN_A_SPIKE, is_exact

    def enter_model(self, work: Work) -> None:
        """A forward pass, a backward pass or an update begins."""
        self.model_calls += 1
        self.note(work)
        if work == "train":
            self._forward = max(self._forward, memory.anonymous() - self._start)
            self._is_in_model = True  # so that computing the loss is not taken for a spike
        if self._spike_calls and self._window:
            self.pause()
            self._spike_calls -= 1
            self._window = memory.Window()
        self._is_in_model = True

    def leave_model(self) -> None:
        if self._spike_calls and self._window:
            self.pause()
            self.resume()
        self._is_in_model = False

    def end_stretch(self, round_of_loop: Round | None = None) -> None:
        """Call it while paused."""
        status = memory.status()
        tables = status.get("VmPTE", 0)
        rest = memory.anonymous(status) + tables
        peak = max(self._peak + tables, rest)
        if time.time() > self._counted_at + _COUNTING_INTERVAL or not round_of_loop or not round_of_loop.left:
            self._counts, self._counted_at = (memory.descriptors(), memory.mappings()), time.time()
        stretch = Stretch(self.work, self.reading, self._began, peak, rest, self._forward, self._spike)
        stretch.in_malloc, stretch.elsewhere = memory.allocated()
        for name in ("peak", "rest", "in_malloc"):
            setattr(stretch, name, getattr(stretch, name) - self.of_datasets)
        stretch.shared = max(status.get("RssShmem", 0) - batches.mapped_bytes(), 0)
        stretch.writable = status.get("VmData", rest) + peak - rest
        stretch.address_space = status.get("VmSize", 0) + peak - rest - batches.mapped_bytes()
        stretch.descriptors, stretch.mappings = self._counts[0], max(self._counts[1] - batches.mapped_blocks(), 0)
        stretch.passes, stretch.held, stretch.round = [each.state() for each in self.passes], self.held(), round_of_loop
        child.emit(stretch=asdict(stretch))
        if self.work == "train":
            self._clock.note_step(self._busy)
        if self.work != "none":
            self._report_model()
        if round_of_loop and (round_of_loop.left is None or round_of_loop.left > 1) and round_of_loop.ran > 1:
            self._spike_calls = 0
        self.stretches += 1
        self._begin_stretch()

    def _report_model(self) -> None:
        model = Model(len(self.optimizers), min(self.updates, 1), self._model.parameters)
        if (model.optimizers, model.updates) != (self._model.optimizers, self._model.updates):
            groups = [group for optimizer in self.optimizers for group in optimizer.param_groups]
            weights = {id(weight): weight for group in groups for weight in group["params"]}
            model.parameters = max(
                model.parameters, sum(each.numel() * each.element_size() for each in weights.values())
            )
        if torch.cuda.is_initialized():
            device = max(range(torch.cuda.device_count()), key=torch.cuda.max_memory_reserved)
            model.gpu_rest, model.gpu_peak = torch.cuda.memory_allocated(device), torch.cuda.max_memory_reserved(device)
            free, total = torch.cuda.mem_get_info(device)
            model.gpu_outside = max(total - free - torch.cuda.memory_reserved(device), 0)
        if model != self._model:
            self._model = model
            child.emit(model=asdict(model))
