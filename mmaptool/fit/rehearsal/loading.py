"""What one measured loader takes with any number of workers, batch size, ranks and epochs."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from mmaptool.fit.inside.records import Kind, LoaderSurvey
from mmaptool.fit.judge import constants
from mmaptool.fit.judge.costs import Footprint, LoaderCosts, Use
from mmaptool.fit.judge.footprints import cuda_libraries
from mmaptool.fit.judge.needs import torch_process
from mmaptool.fit.rehearsal.sizes import RISK, WARY_RISK, MeasuredLoader
from mmaptool.machine.system.facts import Host
from mmaptool.units import MiB, format_count

KERNEL_PROCESS = MiB // 2  # a process's stacks and mapping records, which a cgroup is charged for
_LARGEST_KEPT = 32 * MiB  # malloc returns a larger block as soon as it is freed: glibc's DEFAULT_MMAP_THRESHOLD_MAX
_RARE = 4  # a batch this many times the usual one


@dataclass(frozen=True)
class Loading:
    """One loader of one rank, as the job would run it. The last four fields are cures that have been applied."""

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
    has_no_holes: bool = False
    is_stacked: bool = False

    @property
    def survey(self) -> LoaderSurvey:
        return self.loader.survey

    @cached_property
    def epoch_samples(self) -> float | None:
        """That one rank reads in a pass. The script may leave a pass early, or end one that has no end of its own."""
        survey, record = self.survey, self.loader.record
        samples, ranks_run = survey.epoch_samples, len(record.surveys)
        if record.served and not (samples and record.served + 2 >= (self.loader.as_measured.batches or 0)):
            return record.served * survey.batch_size
        return samples * ranks_run / self.ranks if samples and ranks_run > 1 else samples

    @property
    def epoch_batches(self) -> int | None:
        """That the workers are asked for, even if the script leaves the pass early."""
        samples, ranks_run = self.survey.epoch_samples, len(self.loader.record.surveys)
        if samples is None:
            return None
        return math.ceil((samples * ranks_run / self.ranks if ranks_run > 1 else samples) / self.batch_size)

    @property
    def _share(self) -> float:
        """The samples that one worker reads in a pass. Without a known end, as many as were surveyed."""
        return max((self.epoch_samples or self.survey.samples_read) / max(self.workers, 1), self.batch_size)

    @property
    def _lives(self) -> float:
        """The passes that one worker lives through."""
        return max(self.epochs, 1) if self.survey.persistent or not self.workers else 1

    @cached_property
    def different_samples(self) -> float:
        """That one worker comes to read in its life. A new order in each epoch brings it all of them in the end."""
        survey = self.survey
        if not survey.length or survey.is_stream:
            return self._share
        if survey.is_ordered:
            return min(self._share, survey.length)
        return float(survey.length * (1 - max(1 - self._share / survey.length, 0) ** self._lives))

    @property
    def kept_samples(self) -> float:
        """The samples that add to one worker's cache or leak."""
        return self._share * self._lives if self.loader.growth.leaks else self.different_samples

    @cached_property
    def allocated(self) -> int:
        """What one worker's cache or leak comes to."""
        growth, samples = self.loader.growth, self.kept_samples
        if self.keeps_nothing:
            return 0
        if not (growth.is_certain or self.is_wary):
            samples = min(samples, growth.allocated.samples[-1])
        return growth.allocated.at(samples)

    @cached_property
    def holes(self) -> int:
        """What one worker has freed, and malloc keeps: a hole in its heap is often too small for the next sample."""
        survey, growth = self.survey, self.loader.growth
        if self.has_no_holes:
            return 0
        life = self._share * self._lives if self.epoch_samples else math.inf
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
        """What one worker copies of the Dataset."""
        survey = self.survey
        if self.copies_nothing:
            return 0
        if survey.pickles:
            return survey.held(Kind.MAPPED, Kind.BUFFER, Kind.OBJECTS)
        if survey.tried is None:
            return survey.held(Kind.OBJECTS)
        return min(self.loader.growth.copied.at(self.different_samples), survey.held(Kind.OBJECTS))

    @cached_property
    def interpreter(self) -> int:
        """One worker between two batches, without its copies, its growth and its page tables."""
        survey, growth = self.survey, self.loader.growth
        if survey.is_worked_out:
            return (survey.fresh or torch_process(self.host)) + KERNEL_PROCESS
        if survey.tried is None:
            return constants.FORKED_WORKER + KERNEL_PROCESS
        copied = growth.copied.at(self.different_samples)
        of_the_dataset = survey.held(Kind.OBJECTS)
        if survey.pickles:  # the worker that was measured was sent the data that is here
            copied = growth.copied.at(min(self.different_samples, survey.samples_read))
            of_the_dataset = self.loader.as_measured.held(Kind.OBJECTS, Kind.MAPPED, Kind.BUFFER)
        return max(copied - of_the_dataset, 0) + survey.collection + growth.tables.amounts[0] + KERNEL_PROCESS

    @property
    def page_tables(self) -> int:
        """What one reader adds to them by touching mapped files. They are never reclaimed."""
        tables = self.loader.growth.tables
        return max(tables.at(self.different_samples) - tables.amounts[0], 0)

    @cached_property
    def scale(self) -> float:
        """A batch, over the largest that was measured."""
        loader = self.loader
        is_doubtful = self.is_wary and loader.varies and not loader.is_complete
        unseen = min(max(loader.spread, 2), 4) if is_doubtful else 1
        return self.batch_size / self.survey.batch_size * unseen

    def in_a_row(self, count: int) -> float:
        """So many batches in a row, in units of the largest."""
        loader, ratio = self.loader, self.batch_size / self.survey.batch_size
        window = loader.window(count, self.ranks, (WARY_RISK if self.is_wary else RISK) / max(self.epochs, 1))
        if ratio > 1:
            # The larger a padded batch, the likelier that it holds one of the longest samples.
            return min(window * ratio, count)
        if count and window < count / 2:
            # A batch that is large for one sample's sake is no smaller for having fewer.
            return max(window, (1 - 1 / loader.spread) / self.scale)
        return window

    @cached_property
    def parts(self) -> tuple[int, ...]:
        parts = (sum(self.survey.parts),) if self.is_stacked else self.survey.parts
        return tuple(math.ceil(part * self.scale) for part in parts)

    def costs(self, *, name: str, waiting: int | None, in_use: int, overlaps: bool) -> LoaderCosts:
        survey = self.survey
        return LoaderCosts(
            self.workers,
            survey.prefetch,
            self.parts,
            math.ceil(survey.piped * self.scale),
            name,
            waiting,
            in_use,
            overlaps,
            self.in_a_row,
            survey.pin_memory,
            survey.keeps_descriptors,
            tuple(self._uses(f" of {name}" if name else "", is_at_work=waiting != 0, in_use=in_use + overlaps)),
            self._footprint,
            assumed=cuda_libraries(self.host) if self.lacks_gpu else Footprint(),
            is_forked=not survey.pickles,
        )

    def _uses(self, whose: str, *, is_at_work: bool, in_use: int) -> Iterator[Use]:
        survey, workers = self.survey, self.workers
        yield Use(f"{format_count(workers, 'worker')} ({survey.start_method}){whose}", workers * self.interpreter)
        yield Use(f"what workers copy{whose or ' of the Dataset'}", workers * self.copies)
        if workers:
            yield from self.lasting_uses(whose)
            if self.lacks_gpu and survey.pickles:
                yield Use("CUDA's libraries", workers * constants.CUDA_BUILD, is_assumed=True)
        if not workers:
            small = survey.piped + sum(part for part in survey.parts if part <= _LARGEST_KEPT)
            kept = max(self.holes - int(self.scale * survey.making), 0) + int(self.scale * small)
            yield Use("what malloc keeps of the last batch", kept)
            return
        busy = min(workers, self.epoch_batches or workers)
        # Each worker meets a rare large batch sooner or later, and malloc may keep what that took.
        batches = busy if self.is_wary and self.loader.spread > _RARE else self.in_a_row(busy)
        collating = int(batches * self.scale * (survey.busy + survey.piped)) if is_at_work else 0
        if not self.is_wary:  # all workers are busy at once only while the loop waits for them, and holds no batch
            collating = max(collating - int(sum(self.parts) * in_use * self.in_a_row(busy) / busy), 0)
        yield Use("samples being collated", collating + (survey.spike if is_at_work else 0))
        yield Use("holes in the workers' heaps", max(busy * self.holes - collating, 0))

    def lasting_uses(self, whose: str) -> Iterator[Use]:
        """What reading leaves in each process that reads. Without workers, it stays after the pass is over."""
        readers = max(self.workers, 1)
        yield Use(f"what reading{whose} leaves behind", readers * self.allocated)
        yield Use("page tables", readers * self.page_tables, "kernel")

    @cached_property
    def _footprint(self) -> Footprint:
        survey, growth = self.survey, self.loader.growth
        unread = max(self.allocated - growth.allocated.amounts[-1], 0)
        unsent = self.copies if survey.is_worked_out else 0
        writable = survey.writable + unread + unsent + int(self.scale * survey.making)
        return Footprint(writable, max(survey.address_space - survey.writable, 0), *self.open_counts)

    @property
    def open_counts(self) -> tuple[int, int]:
        """The descriptors and the mappings of a process that reads."""
        growth = self.loader.growth
        samples = 0 if self.keeps_nothing else self.different_samples
        return growth.descriptors.at(samples), growth.mappings.at(samples)
