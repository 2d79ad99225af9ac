"""The meter measures the script's own process, and reports each stretch of it from one step of a loop to the next."""

from __future__ import annotations

import time
import weakref
from collections.abc import Callable
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import torch

from . import batches, child, memory
from .clock import Clock
from .records import GpuUse, Held, Model, Round, Stretch, Work

if TYPE_CHECKING:
    from .gpu.stand_in import StandIn

_ORDER: tuple[Work, ...] = ("none", "forward", "evaluate", "train", "save")  # a stretch is named for the last of these
_CALLS_IN_A_SPIKE = 32  # after so many more calls of a model, what follows is no longer the end of a loop
_COUNTING_INTERVAL = 0.25  # seconds between counts of descriptors and mappings, which take a while


class Meter:
    """A Meter counts what the script does, and finds the peak of each stretch, leaving out the rehearsal's own work."""

    def __init__(self, clock: Clock, gpu: StandIn | None) -> None:
        """Start measuring the script's own process. `gpu` is the simulated GPU, if the script runs on one."""
        self._clock, self._gpu = clock, gpu
        self._gpu_use: GpuUse | None = None  # as it was last reported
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
        """Reset the peaks for a new stretch, the time from one step of the script's loops to the next."""
        self.work: Work = "none"
        self._began, self._start = time.time(), memory.anonymous()
        self._peak = self._forward = self._spike = 0
        self._busy = 0.0

    def note(self, work: Work) -> None:
        """Note that the script does this work in the present stretch, which is named for the most telling kind."""
        self.work = max(self.work, work, key=_ORDER.index)

    def pause(self) -> None:
        """Stop measuring until `resume`, so that `check`'s own work is not counted as the script's memory or time."""
        window, self._window = self._window, None
        if window:
            peak = window.peak()
            self._peak = max(self._peak, peak)
            self._busy += window.seconds()
            if self._spike_calls and not self._is_in_model:
                self._spike = max(self._spike, peak - window.start)

    def resume(self) -> None:
        """Start measuring the script again."""
        if self._spike_calls and self._is_exact:
            memory.trim()  # or the spike could hide in memory that malloc had kept
        self._window = memory.Window()

    def watch_for_spike(self, *, is_exact: bool) -> None:
        """Watch for a brief rise outside any model, as when a loop ends and what it kept is joined into one array."""
        self._spike_calls, self._is_exact = _CALLS_IN_A_SPIKE, is_exact

    def enter_model(self, work: Work) -> None:
        """Note that a forward pass, backward pass or update begins, so that the memory is put down to that work.

        A rise during it is the model's, and is not taken for a spike at a loop's end.
        """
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
        """Note that the model's work has ended, so that a rise from here on counts as a spike outside the model."""
        if self._spike_calls and self._window:
            self.pause()
            self.resume()
        self._is_in_model = False

    def end_stretch(self, round_of_loop: Round | None = None) -> None:
        """Send the supervisor the memory of the script's step that ends now, and start measuring the next.

        `round_of_loop` says which loop's step it was, if any. The meter must be paused.
        """
        child.emit(stretch=asdict(self._measure_stretch(round_of_loop)))
        if self.work == "train":
            self._clock.note_step(self._busy)
        if self.work != "none":
            self._report_model()
        if self._gpu:
            self._report_gpu(self._gpu, round_of_loop)
        if round_of_loop and (round_of_loop.left is None or round_of_loop.left > 1) and round_of_loop.ran > 1:
            self._spike_calls = 0  # another loop is well under way
        self.stretches += 1
        self._begin_stretch()

    def _measure_stretch(self, round_of_loop: Round | None) -> Stretch:
        """Return the script's own memory during the step that is ending: its peak, what remains, and its open files.

        Batches, and what Datasets have left in this process, are left out, since they are added for the real workers
        later.
        """
        status = memory.status()
        tables = status.get("VmPTE", 0)
        rest = memory.anonymous(status) + tables
        peak = max(self._peak + tables, rest)
        if time.time() > self._counted_at + _COUNTING_INTERVAL or not round_of_loop or not round_of_loop.left:
            self._counts, self._counted_at = (memory.descriptors(), memory.mappings()), time.time()
        descriptors, mappings = self._counts
        handed_out, elsewhere = memory.allocated()
        return Stretch(
            work=self.work,
            loader=self.reading,
            began=self._began,
            peak=peak - self.of_datasets,
            rest=rest - self.of_datasets,
            forward=self._forward,
            spike=self._spike,
            handed_out=handed_out - self.of_datasets,
            elsewhere=elsewhere,
            shared=max(status.get("RssShmem", 0) - batches.mapped_bytes(), 0),
            writable=status.get("VmData", rest) + peak - rest,
            address_space=status.get("VmSize", 0) + peak - rest - batches.mapped_bytes(),
            descriptors=descriptors,
            mappings=max(mappings - batches.mapped_blocks(), 0),
            passes=[each.state() for each in self.passes],
            held=self.held(),
            round=round_of_loop,
        )

    def note_skip(self, site: str, steps: int) -> None:
        """Tell the stand-in for the GPU, if there is one, that a loop skips so many steps."""
        if self._gpu:
            self._gpu.note_skip(site, steps)

    def _report_gpu(self, gpu: StandIn, round_of_loop: Round | None) -> None:
        """End the step on the simulated GPU, and send the supervisor its memory figures if they have changed."""
        gpu.end_stretch(self.work if self.stretches else "start-up", round_of_loop)
        use = gpu.use()
        if use != self._gpu_use:
            self._gpu_use = use
            child.emit(gpu=asdict(use))

    def _report_model(self) -> None:
        """Send the supervisor the size of the model's weights and a real GPU's memory, if they have changed."""
        model = Model(len(self.optimizers), min(self.updates, 1), self._model.parameters)
        if (model.optimizers, model.updates) != (self._model.optimizers, self._model.updates):
            groups = [group for optimizer in self.optimizers for group in optimizer.param_groups]
            weights = {id(weight): weight for group in groups for weight in group["params"]}
            model.parameters = max(
                model.parameters, sum(each.numel() * each.element_size() for each in weights.values())
            )
        if not self._gpu and torch.cuda.is_initialized():
            device = max(range(torch.cuda.device_count()), key=torch.cuda.max_memory_reserved)
            model.gpu_rest, model.gpu_peak = torch.cuda.memory_allocated(device), torch.cuda.max_memory_reserved(device)
            model.gpu_allocated = torch.cuda.max_memory_allocated(device)
            free, total = torch.cuda.mem_get_info(device)
            model.gpu_outside = max(total - free - torch.cuda.memory_reserved(device), 0)
        if model != self._model:
            self._model = model
            child.emit(model=asdict(model))
