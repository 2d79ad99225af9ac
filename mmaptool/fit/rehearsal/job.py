"""From what was measured of a script to what it takes with any workers, batch size, ranks and epochs."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from mmaptool.fit import costs
from mmaptool.fit.inside.records import Kept, Kind, Loop
from mmaptool.fit.plan import demand
from mmaptool.fit.plan.demand import Kind as Memory
from mmaptool.fit.plan.demand import Phase, Use
from mmaptool.fit.rehearsal.heap import LARGEST_KEPT, frayed
from mmaptool.fit.rehearsal.sizes import RISK, WARY_RISK, MeasuredLoader
from mmaptool.machine.limits.needs import BatchQueue, Needs, nccl_shm, pinned_block
from mmaptool.machine.system.facts import Host
from mmaptool.units import MiB, format_count

_KERNEL_PROCESS = MiB // 2  # a process's stacks and mapping records, which a cgroup is charged for
_RARE = 4  # a batch this many times the usual one
_BRIEF = "one more batch, for a moment"  # the next has arrived, and the loop still holds the last
_THREAD = costs.THREAD_STACK + costs.MALLOC_ARENA


@dataclass(frozen=True)
class LoaderSetting:
    workers: int
    batch_size: int


@dataclass(frozen=True)
class MeasuredJob:
    """`loop` is of the neediest rank. `epochs` is None unless the user said how many."""

    loaders: tuple[MeasuredLoader, ...]
    loop: Loop
    host: Host
    ranks: int
    ranks_run: int
    startup: int  # all processes at their fullest, before the first batch
    others: int  # the launcher, and whatever else is neither a rank nor a worker
    shm: int  # what the script itself shares, in /dev/shm
    shared: int  # and outside it
    has_gpu_here: bool = False
    reserve: int = 0
    epochs: int | None = None
    settings: Mapping[int, LoaderSetting] = field(default_factory=dict)  # by place, instead of the script's
    is_script: bool = True  # and not a Dataset alone
    collate_is_assumed: bool = False
    is_wary: bool = False  # of what the part that was not read may hold

    def setting(self, loader: MeasuredLoader) -> LoaderSetting:
        survey = loader.survey
        return self.settings.get(survey.place) or LoaderSetting(survey.workers, survey.batch_size)

    def with_setting(self, loader: MeasuredLoader, workers: int, batch_size: int) -> MeasuredJob:
        return replace(self, settings={**self.settings, loader.survey.place: LoaderSetting(workers, batch_size)})

    @property
    def training(self) -> MeasuredLoader:
        return next((each for each in self.loaders if each.survey.place == self.loop.loader), self.loaders[0])

    @property
    def repeats(self) -> bool:
        """Whether there is a second epoch, whose workers are forked from a process that has trained."""
        return (self.epochs or self.loop.epochs) != 1

    @property
    def lacks_gpu(self) -> bool:
        """Whether the target has a GPU, and the script was run without one."""
        return self.host.has_gpu and not self.has_gpu_here

    def epoch_samples(self, loader: MeasuredLoader) -> float:
        """Of one rank. Without a known end, as many as were read."""
        survey = loader.survey
        samples = survey.epoch_samples or survey.samples_read
        return samples * self.ranks_run / self.ranks if self.ranks_run > 1 else samples

    def epoch_batches(self, loader: MeasuredLoader) -> int | None:
        is_known = loader.survey.epoch_samples is not None
        return math.ceil(self.epoch_samples(loader) / self.setting(loader).batch_size) if is_known else None

    def different_samples(self, loader: MeasuredLoader) -> float:
        """That one worker comes to read in its life. A new order in each epoch brings it all of them in the end."""
        survey, workers = loader.survey, self.setting(loader).workers
        share = max(self.epoch_samples(loader) / max(workers, 1), self.setting(loader).batch_size)
        if survey.is_ordered or (workers and not survey.persistent) or not survey.length or survey.is_stream:
            return share
        return survey.length * (1 - max(1 - share / survey.length, 0) ** (self.epochs or self.loop.epochs or math.inf))

    def kept_samples(self, loader: MeasuredLoader) -> float:
        """That add to one worker's cache or leak."""
        if not loader.growth.leaks:
            return self.different_samples(loader)
        workers = self.setting(loader).workers
        lives = (self.epochs or 1) if loader.survey.persistent or not workers else 1
        return self.epoch_samples(loader) / max(workers, 1) * lives

    def allocated(self, loader: MeasuredLoader) -> int:
        """What one worker's cache or leak comes to."""
        growth, samples = loader.growth, self.kept_samples(loader)
        if not (growth.is_certain or self.is_wary):
            samples = min(samples, growth.allocated.samples[-1])
        return growth.allocated.at(samples)

    def holes(self, loader: MeasuredLoader) -> int:
        """What one worker has freed, and malloc keeps: a hole in its heap is often too small for the next sample."""
        survey, growth, workers = loader.survey, loader.growth, self.setting(loader).workers
        lives = (self.epochs or self.loop.epochs or math.inf) if survey.persistent or not workers else 1
        life = self.epoch_samples(loader) / max(workers, 1) * lives if survey.epoch_samples else math.inf
        # Past what was read, holes go on opening only between things that are kept.
        keeps = bool(growth.allocated.rate) and (growth.is_certain or self.is_wary)
        seen = growth.holes.at(self.kept_samples(loader) if keeps else min(life, survey.samples_read))
        if survey.is_ordered:  # the survey began with both ends, and only one worker gets the very largest batch
            seen = int(seen * loader.sizes[: max(workers, 1)].mean() / max(loader.sizes[0], 1))
        if not workers:
            return seen
        setting = self.setting(loader)
        return max(seen, frayed(loader, life, setting.batch_size, self.scale(loader), at_worst=self.is_wary))

    def copies(self, loader: MeasuredLoader) -> int:
        """What one worker copies of the Dataset."""
        survey = loader.survey
        if survey.pickles:
            return survey.held(Kind.MAPPED, Kind.BUFFER, Kind.OBJECTS)
        if survey.tried is None:
            return survey.held(Kind.OBJECTS)
        return min(loader.growth.copied.at(self.different_samples(loader)), survey.held(Kind.OBJECTS))

    def worker(self, loader: MeasuredLoader) -> int:
        """One of them between two batches, without its copies and its growth."""
        survey, growth, samples = loader.survey, loader.growth, self.different_samples(loader)
        tables = growth.tables.at(samples) + _KERNEL_PROCESS
        if survey.is_worked_out:
            fresh = (
                survey.fresh + costs.CUDA_BUILD * self.lacks_gpu if survey.fresh else demand.torch_process(self.host)
            )
            return fresh + tables
        if survey.tried is None:
            return costs.FORKED_WORKER + tables
        libraries = costs.CUDA_BUILD * self.lacks_gpu * survey.pickles
        return max(growth.copied.at(samples) - self.copies(loader), 0) + survey.collection + tables + libraries

    def scale(self, loader: MeasuredLoader) -> float:
        """A batch, over the largest that was measured."""
        is_doubtful = self.is_wary and loader.varies and not loader.is_complete
        unseen = min(max(loader.spread, 2), 4) if is_doubtful else 1
        return self.setting(loader).batch_size / loader.survey.batch_size * unseen

    def batches(self, loader: MeasuredLoader, count: int) -> float:
        """So many in a row, in units of the largest that was measured."""
        scale, epochs = self.scale(loader), self.epochs or self.loop.epochs or 1
        ratio = self.setting(loader).batch_size / loader.survey.batch_size
        window = loader.window(count, self.ranks, (WARY_RISK if self.is_wary else RISK) / epochs)
        if ratio > 1:
            # The larger a padded batch, the likelier that it holds one of the longest samples.
            return min(window * ratio, count) * scale
        # A batch that is large for one sample's sake is no smaller for having fewer.
        return max(window * scale, min(count, 1) * (1 - 1 / loader.spread) * (window < 0.5 * count))

    def in_flight(self, loader: MeasuredLoader) -> int:
        """The batches that are prefetched or in use."""
        count = self.setting(loader).workers * loader.survey.prefetch + max(self.loop.held, 1)
        per_epoch = self.epoch_batches(loader)
        return count if per_epoch is None else min(count, per_epoch)

    def pins(self, loader: MeasuredLoader) -> bool:
        return loader.survey.pin_memory and self.host.has_gpu and self.host.platform != "macos"

    def queue(self, loader: MeasuredLoader) -> BatchQueue:
        parts = tuple(math.ceil(part * self.scale(loader)) for part in loader.survey.parts)
        return BatchQueue(parts, self.setting(loader).workers, loader.survey.prefetch, page_size=self.host.page_size)

    def _shm_kind(self) -> Memory:
        return "shm" if self.host.platform == "linux" else "shared"

    def _batch_use(self, loader: MeasuredLoader, what: str, count: int) -> Iterator[Use]:
        units, queue = self.batches(loader, count), self.queue(loader)
        if queue.workers:
            rounding = queue.shared_batch - sum(queue.parts)
            yield Use(what, int(units * sum(loader.survey.parts)) + count * rounding, self._shm_kind())
        yield Use(what, int(units * (loader.survey.piped if queue.workers else loader.survey.batch_bytes)))

    def _workers(self, loader: MeasuredLoader, *, at_work: bool) -> Iterator[Use]:
        survey, workers = loader.survey, self.setting(loader).workers
        whose = f" of {survey.dataset}" * (len(self.loaders) > 1)
        if workers and not (at_work or survey.persistent):
            return
        yield Use(f"{format_count(workers, 'worker')} ({survey.start_method}){whose}", workers * self.worker(loader))
        yield Use(f"what workers copy{whose or ' of the Dataset'}", workers * self.copies(loader))
        yield Use(f"what reading{whose} leaves behind", max(workers, 1) * self.allocated(loader))
        busy = min(workers, self.epoch_batches(loader) or workers)
        # Each worker meets a rare large batch sooner or later, and malloc may keep what that took.
        units = busy * self.scale(loader) if self.is_wary and loader.spread > _RARE else self.batches(loader, busy)
        yield Use("samples being collated", int(units * (survey.busy + survey.piped)))
        yield Use("samples being collated", survey.spike * at_work)
        yield Use("holes in the heap", max((busy or 1) * self.holes(loader) - int(max(units, 1) * survey.busy), 0))
        if not workers:
            tables = loader.growth.tables
            yield Use("page tables", tables.at(self.different_samples(loader)) - tables.amounts[0], "kernel")
        else:
            queue = self.queue(loader)
            yield Use("semaphores", queue.shm - queue.length * queue.shared_batch, self._shm_kind())

    def most_in_flight(self, loader: MeasuredLoader) -> int:
        """With the one that arrives while the loop holds the last. Only the training loop is seen to let go."""
        count, lets_go = self.in_flight(loader), loader is self.training and not self.loop.held
        return count + (self.setting(loader).workers > 0 and not lets_go and count != self.epoch_batches(loader))

    def _reading(self, loader: MeasuredLoader, *, is_waiting: bool) -> Iterator[Use]:
        survey, count = loader.survey, self.in_flight(loader)
        if is_waiting and loader is not self.training and not self.loop.held:
            count = min(count, self.setting(loader).workers * survey.prefetch)
        yield from self._workers(loader, at_work=True)
        whose = f" of {survey.dataset}" * (len(self.loaders) > 1)
        yield from self._batch_use(loader, f"{count:,} {'batch' if count == 1 else 'batches'}{whose} in flight", count)
        workers = self.setting(loader).workers
        kept = survey.piped + sum(part for part in survey.parts if part <= LARGEST_KEPT)
        if not workers:
            yield Use("what malloc keeps of the last batch", int(self.batches(loader, 1) * kept))
        if self.most_in_flight(loader) > count and not is_waiting:
            yield from self._brief(loader)
        if loader is not self.training:
            yield Use(f"the order{whose}", survey.order_bytes)

    def _brief(self, loader: MeasuredLoader) -> Iterator[Use]:
        count = self.in_flight(loader)
        for fewer, more in zip(*(self._batch_use(loader, _BRIEF, each) for each in (count, count + 1)), strict=True):
            yield replace(more, size=max(more.size - fewer.size, 0))

    def _pinned(self) -> Iterator[Use]:
        """torch keeps each pinned block for reuse, so they stay when the loader rests."""
        for loader in filter(self.pins, self.loaders):
            count = self.in_flight(loader) + 1
            yield Use(f"{count:,} pinned batches", count * sum(map(pinned_block, self.queue(loader).parts)), "pinned")

    def _step(self, rest: int, peak: int, forward: int) -> int:
        """A step's peak at the training loader's batch size. Only what the forward pass takes is sure to shrink."""
        scale = self.scale(self.training)
        return int(peak + (scale - 1) * (max(peak - rest, forward) if scale > 1 else min(forward, peak - rest)))

    def process(self, active: MeasuredLoader | None) -> int:
        """The training process, at its fullest while this loader is read."""
        loop = self.loop
        peak = max(loop.peak, loop.rest + loop.forward * (loop.updates == 1))
        size = self._step(loop.rest, peak, loop.forward) if active else loop.rest
        if active and not self.setting(active).workers:
            size = max(size, loop.rest + int(self.batches(active, 1) * active.survey.making))
        gradients = loop.parameters * (self.ranks > 1 and self.ranks_run == 1 and not loop.gpu_peak)
        return size + gradients + (costs.CUDA_BUILD + costs.CUDA_CONTEXT) * self.lacks_gpu + _KERNEL_PROCESS

    def steps_of(self, loader: MeasuredLoader) -> int:
        return (self.epoch_batches(loader) or self.loop.steps) * (self.epochs or 1)

    def loop_steps(self) -> int:
        """Of loaders that are read in step, the shorter may be cycled."""
        return max(self.steps_of(each) for each in self.loaders if each is self.training or self._is_in_step(each))

    def _is_in_step(self, loader: MeasuredLoader) -> bool:
        return loader.survey.place in self.loop.beside and loader.survey.place in self.loop.left_open

    def loader_of(self, kept: Kept) -> MeasuredLoader:
        return next(each for each in self.loaders if each.survey.place == kept.place)

    def _kept(self, loader: MeasuredLoader) -> tuple[int, int]:
        """The tensors of its batches that the script comes to keep, and their bytes."""
        tensors = size = 0.0
        for kept in (each for each in self.loop.kept if each.place == loader.survey.place):
            more_batches = loader.survey.batch_size / self.setting(loader).batch_size
            tensors += kept.tensors * (self.steps_of(loader) if kept.is_per_step else more_batches)
            size += kept.size * (self.steps_of(loader) * self.scale(loader) if kept.is_per_step else 1)
        return int(tensors), int(size + tensors * self.host.page_size / 2)

    def _resident(self, active: MeasuredLoader | None) -> Iterator[Use]:
        loop = self.loop
        yield Use("the script, with its model", self.process(active))
        yield Use("what malloc may keep of the start-up", loop.released * self.is_wary)
        yield Use("--reserve", self.reserve)
        # It may keep outputs, which grow with the batch.
        steps = self.loop_steps() * max(self.setting(self.training).batch_size / self.training.survey.batch_size, 1)
        yield Use("what the loop keeps of each step", int(loop.growth * max(steps - loop.steps, 0)))
        yield from self._pinned()
        for loader in self.loaders:
            kind = self._shm_kind() if self.setting(loader).workers else "private"
            yield Use("the batches that the script keeps", self._kept(loader)[1], kind)
            if loader.survey.is_worked_out and self.setting(loader).workers:
                moved = loader.survey.held(Kind.TENSOR)
                yield Use("tensors moved to shared memory for the workers", moved, self._shm_kind())
                yield Use("the script, with its model", -moved * (active is not None))

    def _running(self, active: MeasuredLoader) -> Iterator[Use]:
        loop, training = self.loop, self.training
        yield from self._resident(active)
        is_midway = active.survey.place in loop.beside
        waiting = [each for each in self.loaders if each.survey.place in loop.left_open] + [training] * is_midway
        together = [active, *waiting]
        for loader in self.loaders:
            if loader in together:
                yield from self._reading(loader, is_waiting=not (loader is active or self._is_in_step(loader)))
            else:
                yield from self._workers(loader, at_work=loop.lingers and loader is training)
        workers, survey = self.setting(training).workers, training.survey
        forks = workers and not survey.pickles
        again = self.repeats and not survey.persistent
        if forks and (training in together or survey.persistent or loop.lingers):
            yield Use("pages rewritten since the fork", loop.stale_later if again else loop.stale)
        if training not in together:
            yield from self._batch_use(training, "the last batch of training", 1)
        elif forks and again and self.is_script:
            # A forked worker keeps every batch that the loop held at the fork.
            last = max(self.loaders, key=lambda each: self.scale(each) * each.survey.batch_bytes)
            yield from self._batch_use(last, "batches held since a fork", 1)
        for loader in self.loaders if self.repeats else ():
            survey = loader.survey
            if loader is not training and survey.persistent and not survey.pickles and self.setting(loader).workers:
                yield from self._batch_use(training, "batches held since a fork", 1)

    def _starting(self, loader: MeasuredLoader) -> Iterator[Use]:
        """Pickling holds the copy twice in the sender, until the last worker has its own."""
        yield from self._resident(None)
        yield Use(
            "workers, with a copy each", self.setting(loader).workers * (self.worker(loader) + self.copies(loader))
        )
        yield Use("the pickle being sent to a worker", self.copies(loader))

    def _phase(self, name: str, of_one_rank: Iterator[Use]) -> Phase:
        more = self.ranks / self.ranks_run
        uses = [replace(use, size=use.size * self.ranks) for use in of_one_rank]
        uses.append(Use("the launcher and its helpers", self.others))
        uses.append(Use("what the script shares", int(self.shm * more), self._shm_kind()))
        uses.append(Use("what the script shares", int(self.shared * more), "shared"))
        if self.host.has_gpu and (self.lacks_gpu or (self.loop.gpu_peak and self.ranks != self.ranks_run)):
            uses.append(Use("NCCL's buffers", nccl_shm(self.ranks), self._shm_kind()))
        merged: dict[tuple[str, Memory], int] = {}
        for use in uses:
            merged[use.what, use.kind] = merged.get((use.what, use.kind), 0) + use.size
        uses = [Use(what, size, kind) for (what, kind), size in merged.items() if size > 0]
        return Phase(name, tuple(sorted(uses, key=lambda use: -use.size)))

    @cached_property
    def phases(self) -> list[Phase]:
        """They never add up."""
        ranks_only = max(self.startup - self.others, (self.loop.aside + self.reserve) * self.ranks_run)
        found = [Phase("starting up", (Use("the script", self.others + ranks_only * self.ranks // self.ranks_run),))]
        for loader in self.loaders:
            if loader.survey.pickles and self.setting(loader).workers:
                found.append(self._phase("starting the workers", self._starting(loader)))
            name = "training" if loader is self.training else f"reading {loader.survey.dataset}"
            found.append(self._phase(name, self._running(loader)))
        return found

    @property
    def fullest(self) -> Phase:
        return max(reversed(self.phases), key=Phase.total)

    @cached_property
    def needs(self) -> Needs:
        loop = self.loop
        in_shm = max(self.phases, key=lambda phase: phase.total("shm"))
        shm = in_shm.total("shm")
        brief = sum(use.size for use in in_shm.uses if (use.what, use.kind) == (_BRIEF, "shm"))
        per_loader = [self._of_processes(loader) for loader in self.loaders]
        most = {name: max(getattr(each, name) for each in per_loader) for name in vars(Needs())}
        gpu = self._step(loop.gpu_rest, loop.gpu_peak, loop.gpu_peak - loop.gpu_rest) + loop.gpu_context
        totals = {"ram": self.fullest.total(), "shm": shm, "brief_shm": brief, "gpu": gpu if loop.gpu_peak else 0}
        return Needs(**most | totals | {"pinned": self.fullest.total("pinned")})

    def _of_processes(self, loader: MeasuredLoader) -> Needs:
        """What is reserved and held open, in the training process or in a worker of this loader."""
        loop, survey, growth = self.loop, loader.survey, loader.growth
        workers, queue, samples = self.setting(loader).workers, self.queue(loader), self.different_samples(loader)
        # Each tensor of a batch from a worker is a segment, open and mapped.
        tensors = len(survey.parts)
        kept = sum(self._kept(each)[0] for each in self.loaders if self.setting(each).workers)
        received = (self.in_flight(loader) + 1) * tensors * bool(workers) + kept
        sent = (survey.prefetch + 1) * tensors
        files, maps = growth.descriptors.at(samples), growth.mappings.at(samples)

        batch = int(self.scale(loader) * survey.making)
        unread = max(self.allocated(loader) - growth.allocated.amounts[-1], 0)
        unsent = self.copies(loader) * survey.is_worked_out
        worker = survey.writable + unread + unsent + batch + 2 * costs.THREAD_STACK
        worker_space = survey.address_space + unread + unsent
        worker_space += (2 * _THREAD + survey.prefetch * queue.shared_batch) * bool(workers)

        added = self.reserve + self.process(loader) - self.process(None) - (loop.peak - loop.rest)
        added += workers * costs.THREAD_STACK if workers else self.allocated(loader) + 2 * batch
        pickling = int(self.copies(loader) * (2 + costs.PICKLE_BUFFER_SLACK)) * (survey.pickles and workers > 0)
        arenas = min(workers, costs.ARENAS_PER_CORE * (self.host.cpus or 1)) * costs.MALLOC_ARENA
        own_space = loop.address_space + added + pickling + arenas + received // max(tensors, 1) * queue.shared_batch

        libraries = costs.CUDA_BUILD_WINDOWS_COMMIT * (self.host.platform == "windows" and self.lacks_gpu)
        of_a_rank = loop.writable + added + pickling // 2 + workers * worker + (workers + 1) * libraries
        return Needs(
            commit=self.ranks * of_a_rank + self.fullest.total("shm", "shared", "pinned") + self.others,
            address_space=max(own_space, worker_space),
            writable=max(loop.writable + added + pickling, worker * bool(workers)),
            descriptors=max(loop.descriptors + received, files + sent) + workers * costs.DESCRIPTORS_PER_WORKER,
            mappings=max(loop.mappings + received, maps + sent) + workers * costs.MAPPINGS_PER_WORKER,
            segment=queue.needs().segment,
            request=self.copies(loader) * bool(pickling),
            brief_descriptors=max(self.in_flight(loader) - 1, 0) * tensors * (files < loop.descriptors + received),
        )


def neediest(loops: list[Loop]) -> Loop:
    """One rank that takes the most of everything."""
    loop = max(loops, key=lambda loop: loop.peak)
    amounts = [
        name for name, value in vars(loop).items() if type(value) in (int, float) and name not in ("loader", "epochs")
    ]
    unmeasured = list(dict.fromkeys(itertools.chain(*(each.unmeasured for each in loops))))
    spared = list(dict.fromkeys(itertools.chain(*(each.spared for each in loops))))
    most = {name: max(getattr(each, name) for each in loops) for name in amounts}
    kept = max((each.kept for each in loops), key=lambda kept: sum(each.size for each in kept))
    return replace(loop, **most, unmeasured=unmeasured, spared=spared, kept=kept)
