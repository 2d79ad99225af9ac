"""This module turns each scene of a measurement into a stage of the job's costs, as the job would run on the target."""

from __future__ import annotations

import math
from collections.abc import Iterator

from mmaptool.fit.inside.records import Holding, HoldingKind
from mmaptool.fit.judge import constants
from mmaptool.fit.judge.costs import Footprint, LoaderCosts, Stage, Use
from mmaptool.fit.judge.footprints import cuda_libraries
from mmaptool.fit.judge.needs import shm_kind
from mmaptool.fit.rehearsal.loading import KERNEL_PROCESS, Loading
from mmaptool.fit.rehearsal.measurement import Growth, Scene
from mmaptool.fit.rehearsal.variant import WORTH_NAMING, Variant

SCRIPT = "the script, with its model"
_DOING = {"start-up": "starting up", "train": "training", "evaluate": "evaluating", "save": "saving"}


def stages_of(job: Variant) -> Iterator[tuple[Scene, Stage]]:
    """Turn each peak that was measured, a scene, into the memory that the real job takes then, a stage. Yield both.

    A stage is added wherever spawned workers first start, since sending them the Dataset can be a peak of its own.
    """
    has_read: set[int] = set()
    for scene in job.measurement.scenes:
        for index in sorted({each.loader for each in scene.workers} - has_read):
            has_read.add(index)
            if job.loadings[index].workers and job.loadings[index].survey.pickles:
                yield scene, _Builder(job, scene, has_read).starting_workers(job.loadings[index])
        yield scene, _Builder(job, scene, has_read).stage()


class _Builder:
    """A _Builder makes the stage of one scene. `has_read` are the loaders that the script has come to by then."""

    def __init__(self, job: Variant, scene: Scene, has_read: set[int]) -> None:
        """Prepare to predict the real job's memory at one measured peak. `has_read` are the loaders in use by then."""
        self.job, self.scene = job, scene
        self.loadings = [job.loadings[index] for index in sorted(has_read)]
        self.reading = None if scene.loader is None else job.loadings[scene.loader]
        self.shm = shm_kind(job.host)

    def stage(self) -> Stage:
        """Return all that one rank of the real job holds at this measured peak, by use, for the judge to add up."""
        peak = self._mean_peak()
        own = [*self._script(peak), *self._growths(), *self._held()]
        uses, footprint = [*own, *self._surroundings()], self._footprint(own)
        assumed = cuda_libraries(self.job.host) if self.job.lacks_gpu else Footprint()
        return Stage(self._name(), tuple(uses), footprint, tuple(self._loaders()), assumed=assumed)

    def _name(self) -> str:
        """Return what the script is doing at this peak, to complete the report's heading "at the peak, while ..."."""
        scene = self.scene
        if scene.joins:
            return f"joining what the loop at {self.job.measurement.growths[scene.joins].line} kept"
        if scene.phase in _DOING:
            return _DOING[scene.phase]
        return f"reading {self.reading.loader.name}" if self.reading else "doing other work"

    def starting_workers(self, loading: Loading) -> Stage:
        """Predict the memory while spawned workers are sent a pickle of the Dataset, which can be the job's peak.

        Each worker has a copy, and the sender holds the pickle as well.
        """
        workers = Use("workers, with a copy each", loading.workers * (loading.interpreter + loading.copies))
        own = list(self._script(self.scene.rest))
        uses, footprint = [*own, *self._surroundings()], self._footprint(own)
        footprint += Footprint(int(loading.copies * (2 + constants.PICKLE_BUFFER_SLACK)))
        sending = Use("the pickle being sent to a worker", loading.copies)
        return Stage("starting the workers", (*uses, workers, sending), footprint)

    def _mean_peak(self) -> int:
        """Return the script's own peak at this moment, averaged over the ranks, at the batch size being tried.

        It is a mean because the judge multiplies it by the ranks.
        """
        scene, reading, ranks = self.scene, self.reading, self.job.ranks
        peak = scene.peak if scene.ranks == 1 else (scene.peak + (ranks - 1) * scene.other_ranks) // ranks
        if reading and not scene.joins and scene.phase != "save":
            step = max(peak - scene.rest, 0)
            # All of a step may grow with the batch, but only its forward pass is sure to shrink.
            forward = step if scene.phase == "evaluate" else min(scene.forward, step)
            peak += int((reading.scale - 1) * (step if reading.scale > 1 else forward))
            if not reading.workers:
                making = int(reading.in_a_row(1) * reading.scale * reading.survey.making)
                peak = max(peak, scene.rest + making)
        return peak

    def _script(self, peak: int) -> Iterator[Use]:
        """Split the `peak` bytes of the script's own process into labelled rows, so that the report can name its data.

        Each large array gets a row, which --data-scale and fixes can change. The rest is the script with its model.
        """
        job, scene, measurement = self.job, self.scene, self.job.measurement
        if not scene.peak:
            return
        is_start_up = scene.phase == "start-up"
        brief = peak - scene.rest  # held only at the peak, and so no lasting data
        unnamed = peak + KERNEL_PROCESS
        for holding, moved in job.data_in_ram(self.loadings):
            size = int(min(holding.size, max(unnamed - brief - constants.TORCH_PROCESS // 2, 0)))
            unnamed -= size
            # Data that was just loaded is often there twice, as a list and as an array, or before and after a cast.
            second_copy = min(max(brief, 0), size, unnamed) if is_start_up else 0
            unnamed -= second_copy
            yield from self._data(holding, size + second_copy, moved=moved and not is_start_up)
        if job.shares_in_place and is_start_up:
            unnamed -= min(self._shared_tensors(), max(brief, 0))
        if measurement.gpus == "stand-in" and not measurement.gpu_use and not is_start_up:
            on_device = min(max(unnamed - measurement.scenes[0].rest, 0) + measurement.model.parameters, unnamed)
            unnamed -= on_device
            yield Use("the model and its steps, which a GPU would hold", on_device, is_assumed=True)
        yield Use(SCRIPT, unnamed)
        yield Use("--reserve", job.reserve)
        if not is_start_up:
            yield from self._added_on_target()

    def _added_on_target(self) -> Iterator[Use]:
        """Yield the memory that the script takes in the real job and did not here, such as CUDA's libraries."""
        job, scene, measurement = self.job, self.scene, self.job.measurement
        if job.is_wary:
            yield Use("what malloc may keep of the start-up", measurement.released)
        is_on_gpu = measurement.gpus == "real" or (measurement.gpu_use and measurement.gpu_use.allocated)
        if job.ranks > 1 and scene.ranks == 1 and not is_on_gpu:
            yield Use("the gradients that ranks exchange", measurement.model.parameters, is_assumed=True)
        if job.lacks_gpu:
            yield Use("CUDA's libraries and context", constants.CUDA_BUILD + constants.CUDA_CONTEXT, is_assumed=True)
        yield from self._of_loaders()

    def _data(self, holding: Holding, size: int, *, moved: bool) -> Iterator[Use]:
        """Yield what one of the script's large arrays takes in the real job, as a labelled row, scaled by --data-scale.

        It lies in RAM, or is `moved` to shared memory for workers. If a fix that maps it is being tried, only its page
        tables count.
        """
        job = self.job
        size = int(size * job.data_scale)
        if holding.kind != HoldingKind.OBJECTS and job.maps_data:
            readers = max(sum(max(each.workers, 1) for each in self.loadings), 1)
            yield Use("page tables", readers * size * constants.PAGE_TABLE_ENTRY // job.host.page_size, "kernel")
        elif moved:
            kind = shm_kind(job.host, avoids_shm=job.shares_in_place or job.tensors_avoid_shm)
            yield Use(f"{holding.attribute}, moved for the workers", size, kind)
        else:
            is_surely_data = holding.size >= WORTH_NAMING or holding not in job.measurement.arrays
            yield Use(f"{holding.attribute}, a {holding.type_name}", size, is_assumed=not is_surely_data)
            if job.shares_objects and holding.kind == HoldingKind.OBJECTS:
                # The objects' memory may stay with the process, and their pickles are at most as large.
                yield Use(f"{holding.attribute}, shared", size, "shared")

    def _of_loaders(self) -> Iterator[Use]:
        """Yield the memory that loaders add to the script's own process in the real job, beyond what was measured.

        That is a Dataset's cache or leak if it has no workers, and a longer shuffle order for more data.
        """
        for loading in self.loadings:
            survey = loading.survey
            if not loading.workers:
                yield from loading.lasting_uses(f" of {loading.loader.name}" if len(self.job.loadings) > 1 else "")
            if loading is self.reading:
                yield Use("the order of the samples", survey.order_bytes - loading.loader.as_measured.order_bytes)

    def _growths(self) -> Iterator[Use]:
        """Yield what the script's leaking loops hold at this peak, extrapolated to the steps of the real job.

        That includes the batches that they keep, and any copy that is being made of it all.
        """
        job = self.job
        for key in self.scene.growths:
            growth = job.measurement.growths[key]
            size, what = job.kept_bytes(key), f"what the loop at {growth.line} keeps"
            yield Use(what, size)
            if key == self.scene.joins:
                yield Use(f"copies of {what}", size * self._copies_of(growth))
            for loading, tensors, size in job.kept_batches(key):
                what = f"the batches that the loop at {growth.line} keeps"
                if loading.workers and not job.clones:
                    # Each tensor is a segment, which wastes half a page on average.
                    yield Use(what, size + tensors * job.host.page_size // 2, loading.batch_kind)
                else:
                    yield Use(what, size)

    def _copies_of(self, growth: Growth) -> int:
        """Return how many copies are made of a growth at its loop's end. If that is not known, a wary job takes one."""
        if growth.copies is not None:
            return growth.copies
        return 1 if self.job.is_wary else 0

    def _held(self) -> Iterator[Use]:
        """Yield the memory of batches that the script still holds after their epoch, which no loader's queue counts."""
        queued = {each.loader for each in self.scene.workers if each.waiting != 0}
        for held in self.scene.held:
            loading = self.job.loadings[held.place]
            if held.place not in queued:
                size = int(held.size * loading.batch_size / loading.survey.batch_size)
                kind = loading.batch_kind if loading.workers else "private"
                yield Use(f"the last batches of {loading.loader.name}", size, kind)

    def _surroundings(self) -> Iterator[Use]:
        """Yield the job's memory outside a rank's own process, such as its launcher and files in /dev/shm.

        The judge multiplies by the ranks, so what exists only once is divided among them.
        """
        job, scene = self.job, self.scene
        what = "the launcher and other processes" if scene.peak else "the command"
        yield Use(what, scene.others // job.ranks)
        if job.adds_run:
            yield Use("mmaptool run", constants.RUN_PROCESS // job.ranks)
        sharers = scene.ranks if scene.peak else job.ranks
        in_place = min(self._taken_out_of_shm(), scene.shm // sharers)
        yield Use("what the script shares", scene.shm // sharers - in_place, self.shm)
        yield Use("what the script shares", scene.shared + in_place, "shared")
        yield Use("files that reading leaves in /dev/shm", sum(map(unread_shm_files, self.loadings)), self.shm)
        for index in {each.loader for each in self.scene.workers}:
            loading = self.job.loadings[index]
            if loading.workers and not loading.survey.pickles:
                yield Use("pages rewritten since the workers were forked", loading.loader.record.stale)
        helpers = [each.survey.helpers for each in self.loadings if each.workers]
        yield Use("multiprocessing's helpers", max(helpers, default=0))

    def _shared_tensors(self) -> int:
        """Return one rank's part of what `share_memory_()` moved."""
        tensors = self.job.measurement.shared_tensors
        return sum(each.size // self.scene.ranks if each.is_of_launcher else each.size for each in tensors)

    def _taken_out_of_shm(self) -> int:
        """Return the bytes of shared tensors that were measured in /dev/shm, and that the fix being tried moves out.

        `mmaptool run` and shared_tensor both do. The bytes still take RAM, so the caller counts them elsewhere.
        """
        job = self.job
        if job.measurement.is_under_run:
            return 0
        shared = self._shared_tensors()
        if job.tensors_avoid_shm:
            surveys = [each.as_measured for each in job.loaders]
            sent = [each.held(HoldingKind.TENSOR) for each in surveys if each.pickles and not each.is_worked_out]
            return max([shared, *sent])  # they may be the same tensors
        return shared if job.shares_in_place else 0

    def _loaders(self) -> Iterator[LoaderCosts]:
        """Yield the costs of each DataLoader that is active at this peak, so that its workers and queue are counted.

        For each, it works out how many batches are left in the real epoch, and how many the script is holding.
        """
        scene, has_several = self.scene, len(self.job.loadings) > 1
        held = {each.place: math.ceil(each.batches - 0.05) for each in scene.held}
        seen: set[int] = set()
        for each in scene.workers:
            loading, is_newest = self.job.loadings[each.loader], each.loader not in seen
            seen.add(each.loader)
            holds = held.get(each.loader, 0) if is_newest and each.waiting != 0 else 0
            is_read = is_newest and loading is self.reading and each.waiting != 0
            if not (loading.workers or holds or is_read):
                continue
            waiting = each.waiting
            if waiting:
                waiting = loading.epoch_batches if is_read else math.ceil(waiting * self.job.data_scale) + holds
            in_use = max(holds, 1) if is_read else holds
            is_full = waiting is not None and loading.workers * loading.survey.prefetch + in_use >= waiting
            overlaps = is_read and holds > 0 and loading.workers > 0 and not is_full
            name = loading.loader.name if has_several else ""
            yield loading.costs(name=name, waiting=waiting, in_use=in_use, overlaps=overlaps)

    def _footprint(self, uses: list[Use]) -> Footprint:
        """Predict the main process's address space, descriptors and mappings, to check against its limits.

        It starts from what was measured, and adds whatever `uses` has beyond the measured peak, and any kept batches.
        """
        job, scene = self.job, self.scene
        private = sum(use.size for use in uses if use.kind == "private" and not use.is_assumed)
        added = private - scene.peak
        descriptors, mappings = scene.descriptors, scene.mappings
        for key in scene.growths:
            for loading, tensors, _ in job.kept_batches(key):
                if loading.workers and not job.clones:
                    mappings += tensors
                    if loading.keeps_descriptors:
                        descriptors += tensors
        for loading in self.loadings:
            if not loading.workers:
                own_descriptors, own_mappings = loading.open_counts
                descriptors, mappings = max(descriptors, own_descriptors), max(mappings, own_mappings)
        return Footprint(scene.writable + added, max(scene.address_space - scene.writable, 0), descriptors, mappings)


def unread_shm_files(loading: Loading) -> int:
    """Return what the Dataset's files in /dev/shm would grow by, if all of it were read."""
    loader = loading.loader
    written, coverage = loader.survey.shm_files, loader.as_measured.coverage
    return int(written * loader.data_scale / coverage) - written if coverage else 0
