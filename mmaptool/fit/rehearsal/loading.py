"""A loading is what one measured loader takes with any number of workers, batch size, ranks and epochs."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from mmaptool.fit.inside.records import HoldingKind, LoaderSurvey
from mmaptool.fit.judge import constants
from mmaptool.fit.judge.costs import Footprint, LoaderCosts, Memory, Use
from mmaptool.fit.judge.footprints import cuda_libraries
from mmaptool.fit.judge.needs import shm_kind, torch_process
from mmaptool.fit.rehearsal.sizes import RISK, WARY_RISK, MeasuredLoader
from mmaptool.machine.system.facts import Host
from mmaptool.units import MiB, format_count

KERNEL_PROCESS = MiB // 2  # a process's stacks and mapping records, which a cgroup is charged for
_LARGEST_KEPT = 32 * MiB  # malloc returns a larger block as soon as it is freed: glibc's DEFAULT_MMAP_THRESHOLD_MAX
_RARE = 4  # a batch this many times the usual one


@dataclass(frozen=True)
class Loading:
    """A Loading is one loader of one rank, as the job would run it.

    Its last four fields are cures that were applied.
    """

    loader: MeasuredLoader
    host: Host
    workers: int
    batch_size: int
    ranks: int
    epochs: float  # passes over it
    lacks_gpu: bool = False  # the target has CUDA's libraries, and this machine had not
    is_wary: bool = False  # of what the part that was not read may hold, and of chance
    keeps_nothing: bool = False
    copies_nothing: bool = False
    is_cured: bool = False  # its workers are, by `mmaptool run` or by being mmaptool's own
    is_stacked: bool = False

    @property
    def survey(self) -> LoaderSurvey:
        return self.loader.survey

    @property
    def avoids_shm(self) -> bool:
        """Return whether its batches are memfds. Under the file_system strategy, that takes ample descriptors."""
        limit = self.host.limits.open_files.soft
        has_descriptors = limit is None or limit >= constants.AMPLE_OPEN_FILES
        return self.is_cured and (self.survey.keeps_descriptors or has_descriptors)

    @property
    def keeps_descriptors(self) -> bool:
        """Return whether each tensor from a worker holds a descriptor."""
        return self.survey.keeps_descriptors or self.avoids_shm

    @property
    def batch_kind(self) -> Memory:
        """Return the kind of memory that a worker's batch is."""
        return shm_kind(self.host, avoids_shm=self.avoids_shm)

    @cached_property
    def epoch_samples(self) -> float | None:
        """Return the samples that one rank reads in an epoch, over which growth is extrapolated, or None if unknown.

        The script may leave an epoch early, or end a stream that has no end of its own.
        """
        served = self.loader.record.served
        if served:
            read_it_all = self.survey.epoch_samples and served + 2 >= (self.loader.as_measured.batches or 0)
            if not read_it_all:
                return served * self.survey.batch_size
        return self._whole_epoch

    @property
    def _whole_epoch(self) -> float | None:
        """Return the samples in one rank's epoch. If several ranks were measured, they divide the data among them."""
        samples, ranks_run = self.survey.epoch_samples, len(self.loader.record.surveys)
        return samples * ranks_run / self.ranks if samples and ranks_run > 1 else samples

    @property
    def epoch_batches(self) -> int | None:
        """Return the batches that the workers are asked for in a pass, even if the script leaves it early."""
        samples = self._whole_epoch
        return None if samples is None else math.ceil(samples / self.batch_size)

    @property
    def _worker_samples(self) -> float:
        """Return the samples that one worker reads in a pass. Without a known end, it is as many as were surveyed."""
        return max((self.epoch_samples or self.survey.samples_read) / max(self.workers, 1), self.batch_size)

    @property
    def _worker_passes(self) -> float:
        """Return the passes that one worker lives through."""
        return max(self.epochs, 1) if self.survey.persistent or not self.workers else 1

    @cached_property
    def different_samples(self) -> float:
        """Return how many distinct samples one worker reads in its life, which is what a cache in the Dataset grows to.

        With shuffling, a persistent worker comes to see nearly all of them.
        """
        survey = self.survey
        if not survey.length or survey.is_stream:
            return self._worker_samples
        if survey.is_ordered:
            return min(self._worker_samples, survey.length)
        missed_in_a_pass = max(1 - self._worker_samples / survey.length, 0)
        return float(survey.length * (1 - missed_in_a_pass**self._worker_passes))

    @property
    def kept_samples(self) -> float:
        """Return the samples that add to one worker's memory: every read for a leak, and each new one for a cache."""
        return self._worker_samples * self._worker_passes if self.loader.growth.leaks else self.different_samples

    @cached_property
    def allocated(self) -> int:
        """Return the bytes that a cache or leak in the Dataset comes to in one worker, over the whole job.

        Growth that may be only a warm-up is extrapolated just in the worst case, `is_wary`.
        """
        growth, samples = self.loader.growth, self.kept_samples
        if self.keeps_nothing:
            return 0
        if not (growth.is_certain or self.is_wary):
            samples = min(samples, growth.allocated.samples[-1])
        return growth.allocated.at(samples)

    @cached_property
    def holes(self) -> int:
        """Predict one worker's heap fragmentation over the whole job: freed bytes that malloc keeps in RAM.

        A worker whose heap is trimmed, as under `mmaptool run`, keeps what making one batch takes and only a little
        more.
        """
        if self.is_cured and self.workers:
            return min(self._untrimmed_holes, int(self.scale * self.survey.making) + constants.HEAP_SLACK)
        return self._untrimmed_holes

    @property
    def _untrimmed_holes(self) -> int:
        """Predict the freed bytes that malloc keeps in a worker whose heap is never trimmed, and so fragments.

        They grow with a leak, and otherwise level off. The worst case, `is_wary`, allows for more than was seen.
        """
        survey, growth = self.survey, self.loader.growth
        life = self._worker_samples * self._worker_passes if self.epoch_samples else math.inf
        if growth.allocated.rate and (growth.is_certain or self.is_wary):
            return growth.holes.at(self.kept_samples)  # they go on opening between the things that are kept
        if self.is_wary:  # they open by chance: a real worker may have them sooner, or one batch's worth more
            later = growth.holes.at_slowing(max(life, min(survey.samples_read, 2 * life)))
            usual_batch = int(self.scale * survey.making / self.loader.spread) if self.workers else 0
            return max(later, growth.holes.at_slowing(life) + usual_batch)
        seen = growth.holes.at_slowing(life)
        if survey.is_ordered:  # the survey began with both ends, and only one worker gets the very largest batch
            return int(seen * self.loader.sizes[: max(self.workers, 1)].mean() / max(self.loader.sizes[0], 1))
        return seen

    @cached_property
    def copies(self) -> int:
        """Return the bytes of the Dataset that each worker duplicates, which multiply with the number of workers.

        A spawned worker gets a pickle of it all. A forked one copies only the pages of the Python objects that it
        touches.
        """
        survey = self.survey
        if self.copies_nothing:
            return 0
        if survey.pickles:
            return survey.held(HoldingKind.MAPPED, HoldingKind.BUFFER, HoldingKind.OBJECTS)
        if survey.tried is None:
            return survey.held(HoldingKind.OBJECTS)
        return min(self.loader.growth.copied.at(self.different_samples), survey.held(HoldingKind.OBJECTS))

    @cached_property
    def interpreter(self) -> int:
        """Return the fixed cost of one more worker: its Python and libraries, without the Dataset or any leak.

        It is measured if a worker could be started as on the target, and otherwise comes from constants.
        """
        survey, growth = self.survey, self.loader.growth
        if survey.is_worked_out:
            return (survey.fresh or torch_process(self.host)) + KERNEL_PROCESS
        if survey.tried is None:
            return constants.FORKED_WORKER + KERNEL_PROCESS
        copied = growth.copied.at(self.different_samples)
        of_the_dataset = survey.held(HoldingKind.OBJECTS)
        if survey.pickles:  # the worker that was measured was sent the data that is here
            copied = growth.copied.at(min(self.different_samples, survey.samples_read))
            of_the_dataset = self.loader.as_measured.held(HoldingKind.OBJECTS, HoldingKind.MAPPED, HoldingKind.BUFFER)
        return max(copied - of_the_dataset, 0) + survey.collection + growth.tables.amounts[0] + KERNEL_PROCESS

    @property
    def page_tables(self) -> int:
        """Return the page tables that one reader adds by touching mapped files. They are never reclaimed."""
        tables = self.loader.growth.tables
        return max(tables.at(self.different_samples) - tables.amounts[0], 0)

    @cached_property
    def scale(self) -> float:
        """Return how many times the measured largest batch this job's is, by which another batch size is predicted.

        The worst case, `is_wary`, allows for larger ones among the samples that were not read, if their sizes vary.
        """
        loader = self.loader
        is_doubtful = self.is_wary and loader.varies and not loader.is_complete
        unseen = min(max(loader.spread, 2), 4) if is_doubtful else 1
        return self.batch_size / self.survey.batch_size * unseen

    def in_a_row(self, count: int) -> float:
        """Return the most that `count` consecutive batches take, in units of the largest, to size the prefetch queue.

        Where sizes vary, taking every batch as the largest would overstate the need.
        """
        loader, ratio = self.loader, self.batch_size / self.survey.batch_size
        risk = WARY_RISK if self.is_wary else RISK
        window = loader.window(count, self.ranks, risk / max(self.epochs, 1))
        if ratio > 1:
            # The larger a padded batch, the likelier that it holds one of the longest samples.
            return min(window * ratio, count)
        if count and window < count / 2:
            # A batch that is large for one sample's sake is no smaller for having fewer.
            return max(window, (1 - 1 / loader.spread) / self.scale)
        return window

    @cached_property
    def parts(self) -> tuple[int, ...]:
        """Return the bytes of each tensor of this job's largest batch."""
        parts = (sum(self.survey.parts),) if self.is_stacked else self.survey.parts
        return tuple(math.ceil(part * self.scale) for part in parts)

    def costs(self, *, name: str, waiting: int | None, in_use: int, overlaps: bool) -> LoaderCosts:
        """Return what this measured DataLoader takes at one moment of the job, in the form that the judge adds up.

        `waiting` batches are left in its epoch, and the loop holds `in_use`. With `overlaps`, one more arrives
        meanwhile.
        """
        survey = self.survey
        whose = f" of {name}" if name else ""
        held_by_loop = in_use + 1 if overlaps else in_use
        return LoaderCosts(
            workers=self.workers,
            prefetch=survey.prefetch,
            parts=self.parts,
            piped=math.ceil(survey.piped * self.scale),
            name=name,
            waiting=waiting,
            in_use=in_use,
            overlaps=overlaps,
            in_a_row=self.in_a_row,
            pin_memory=survey.pin_memory,
            keeps_descriptors=self.keeps_descriptors,
            avoids_shm=self.avoids_shm,
            uses=tuple(self._uses(whose, is_at_work=waiting != 0, in_use=held_by_loop)),
            worker=self._footprint,
            assumed=cuda_libraries(self.host) if self.lacks_gpu else Footprint(),
            is_forked=not survey.pickles,
        )

    def _uses(self, whose: str, *, is_at_work: bool, in_use: int) -> Iterator[Use]:
        """Yield the memory of a loader's workers, apart from queued batches, as labelled rows for the job's total.

        That is their interpreters, copies of the Dataset, leaks, collating and fragmentation. `whose` is "" or names
        the loader, as " of X", and the loop holds `in_use` batches.
        """
        survey, workers = self.survey, self.workers
        if not workers:
            small = survey.piped + sum(part for part in survey.parts if part <= _LARGEST_KEPT)
            kept = max(self.holes - int(self.scale * survey.making), 0) + int(self.scale * small)
            yield Use("what malloc keeps of the last batch", kept)
            return
        yield Use(f"{format_count(workers, 'worker')} ({survey.start_method}){whose}", workers * self.interpreter)
        yield Use(f"what workers copy{whose or ' of the Dataset'}", workers * self.copies)
        yield from self.lasting_uses(whose)
        if self.lacks_gpu and survey.pickles:
            yield Use("CUDA's libraries", workers * constants.CUDA_BUILD, is_assumed=True)
        busy = min(workers, self.epoch_batches or workers)
        collating = 0
        if is_at_work:
            collating = self._collating(busy, in_use)
            yield Use("samples being collated", collating + survey.spike)
        yield Use("freed memory that workers keep", max(busy * self.holes - collating, 0))

    def _collating(self, busy: int, in_use: int) -> int:
        """Return the memory that `busy` workers need while they build batches, which is on top of the queued ones."""
        survey = self.survey
        # Each worker meets a rare large batch sooner or later, and malloc may keep what that took.
        batches = busy if self.is_wary and self.loader.spread > _RARE else self.in_a_row(busy)
        collating = int(batches * self.scale * (survey.busy + survey.piped))
        if self.is_wary:
            return collating
        # All workers are busy at once only while the loop waits for them, and so holds none of its `in_use` batches.
        return max(collating - int(sum(self.parts) * in_use * self.in_a_row(busy) / busy), 0)

    def lasting_uses(self, whose: str) -> Iterator[Use]:
        """Yield what reading leaves in each process that reads. Without workers, it stays after the pass is over."""
        readers = max(self.workers, 1)
        yield Use(f"what reading{whose} leaves behind", readers * self.allocated)
        yield Use("page tables", readers * self.page_tables, "kernel")

    @cached_property
    def _footprint(self) -> Footprint:
        """Return one worker's address space, descriptors and mappings in the real job, to check against its limits.

        That is as measured, plus its further growth, and any copy of the Dataset that the measured one was spared.
        """
        survey, growth = self.survey, self.loader.growth
        unread = max(self.allocated - growth.allocated.amounts[-1], 0)
        unsent = self.copies if survey.is_worked_out else 0
        writable = survey.writable + unread + unsent + int(self.scale * survey.making)
        return Footprint(writable, max(survey.address_space - survey.writable, 0), *self.open_counts)

    @property
    def open_counts(self) -> tuple[int, int]:
        """Return the descriptors and the mappings that a process which reads comes to have."""
        growth = self.loader.growth
        samples = 0 if self.keeps_nothing else self.different_samples
        return growth.descriptors.at(samples), growth.mappings.at(samples)
