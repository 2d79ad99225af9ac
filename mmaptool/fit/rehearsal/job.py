"""The judge sees a measured script as a job: its costs, its settings, and the cures that it could take."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from mmaptool.findings import Code, Finding, Fix
from mmaptool.fit.inside.records import COMPILER, HoldingKind
from mmaptool.fit.judge.costs import Costs, Stage
from mmaptool.fit.judge.job import Cure, LoaderSetting
from mmaptool.fit.judge.needs import batches_in_flight
from mmaptool.fit.rehearsal import causes
from mmaptool.fit.rehearsal.gpu_need import GpuNeed, gpu_need
from mmaptool.fit.rehearsal.loading import Loading
from mmaptool.fit.rehearsal.measurement import Scene
from mmaptool.fit.rehearsal.stages import stages_of
from mmaptool.fit.rehearsal.variant import WORTH_NAMING, Variant
from mmaptool.machine.limits.checks import Check
from mmaptool.machine.limits.under_run import run_fix

_FOR_EVALUATION = ("eval", "val", "test", "predict")


@dataclass(frozen=True)
class MeasuredJob(Variant):
    """A MeasuredJob is a `Variant` that the judge can judge. It is a `Job`, which explains its public methods."""

    @cached_property
    def stages(self) -> list[tuple[Scene, Stage]]:
        """Return each stage of the job, with the scene that it was made from."""
        return list(stages_of(self))

    @cached_property
    def costs(self) -> Costs:
        """Return the measured script's memory at each stage, in the form that the judge compares with a host's limits.

        NCCL's buffers are added, unless the measured run would already have had them.
        """
        measurement = self.measurement
        has_nccl = self.host.has_gpu and (self.lacks_gpu or self.ranks != measurement.ranks)
        pickled = [each.copies for each in self.loadings if each.workers and each.survey.pickles]
        stages = tuple(stage for _, stage in self.stages)
        return Costs(
            stages,
            self.ranks,
            has_nccl=has_nccl,
            gpu=self.gpu_need.total - self.gpu_need.assumed,
            assumed_gpu=self.gpu_need.assumed,
            assumed_gpu_is="the gradients that ranks exchange",
            gpu_may_be_less=self._why_gpu_may_be_less(),
            request=max(pickled, default=0),
        )

    @cached_property
    def gpu_need(self) -> GpuNeed:
        """Return what each rank needs of its GPU, at the batch sizes that are asked about."""
        return gpu_need(self)

    def _why_gpu_may_be_less(self) -> str:
        """Return why the real job may need less of its GPU than the stand-in counted, or "" if it cannot."""
        use = self.measurement.gpu_use
        if use and any(COMPILER in what for what in use.unfollowed):
            return f"{COMPILER} may save some of that"
        return "that is an upper bound" if use and use.bounded else ""

    @cached_property
    def settings(self) -> tuple[LoaderSetting, ...]:
        return tuple(map(self._setting, self.loadings))

    def _setting(self, loading: Loading) -> LoaderSetting:
        """Return a loader's workers and batch size, with the script's flags or line for them, to name in a fix."""
        survey, is_for_training = loading.survey, loading.loader.record.phase != "evaluate"
        workers = _option(survey.workers_options, is_for_training)
        batch_size = _option(survey.batch_size_options, is_for_training)
        where = [f"for {loading.loader.name}"] if len(self.loaders) > 1 else []
        if survey.made_at and not (workers and batch_size):
            where.append(f"at {survey.made_at}")
        if not where and self.measurement.is_script:
            where.append("in the command")
        return LoaderSetting(
            workers=loading.workers,
            batch_size=loading.batch_size,
            samples=survey.epoch_samples,
            where=" ".join(where),
            workers_option=workers or "num_workers=",
            batch_size_option=batch_size or "batch_size=",
            is_batch_size_known=self.measurement.has_ended and loading.loader.record.phase is not None,
        )

    def with_setting(self, loader: int, workers: int, batch_size: int) -> MeasuredJob:
        return replace(self, options={**self.options, loader: (workers, batch_size)})

    def at_worst(self) -> MeasuredJob:
        return replace(self, is_wary=True)

    def mistakes(self) -> Iterable[Finding]:
        return causes.mistakes(self)

    def causes(self, checks: Sequence[Check]) -> Iterable[Finding]:
        """Return findings that name what in the script takes the memory, such as a leak or the batches in flight."""
        in_flight = dict.fromkeys((each.name for each in self.loaders), 0)
        for loader in (loader for stage in self.costs.stages for loader in stage.loaders):
            name = loader.name or self.loaders[0].name
            in_flight[name] = max(in_flight[name], batches_in_flight(loader))
        return causes.causes(self, checks, in_flight)

    def cures(self, code: Code) -> Iterator[Cure]:
        """Yield possible fixes to the script, each with the job as it would then be, for the judge to test."""
        yield from self.cures_by_run(code)
        yield from self._cures_of_loops()
        yield from self._cures_of_data(code)
        for index, loading in enumerate(self.loadings):
            yield from self._cures_of_loader(index, loading, code)

    def cures_by_run(self, code: Code) -> Iterator[Cure]:
        """Yield the cure of starting the command with `mmaptool run`, if this failure is of a kind that it is for."""
        if self.host.platform != "linux" or self.is_under_run:
            return
        cured = replace(self, adds_run=True)
        trims_heaps = code in causes.MEMORY and self.holes - cured.holes >= WORTH_NAMING
        if trims_heaps or code in (Code.SHM_FULL, Code.OPEN_FILES):
            yield Cure(run_fix(self.measurement.command), cured, is_first=True)

    @property
    def holes(self) -> int:
        """Return the freed memory that malloc keeps, in all the job's workers together."""
        return self.ranks * sum(each.workers * each.holes for each in self.loadings)

    def _cures_of_loops(self) -> Iterator[Cure]:
        """Yield fixes to test for loops that leak: to clone the batches that they keep, or to keep nothing.

        The second is tried only for the two loops that keep most.
        """
        growths = self.measurement.growths
        if any(growth.batches for growth in growths.values()):
            fix = Fix("clone() what you keep of a batch: a worker's tensor holds a segment and a descriptor")
            yield Cure(fix, replace(self, clones=True))
        leaks = [key for key in growths if growths[key].ceiling is None]  # a buffer can shrink, but not go
        for key in sorted(leaks, key=self.kept_bytes, reverse=True)[:2]:
            yield Cure(causes.frugal_loop(growths[key]), replace(self, frugal_loops=self.frugal_loops | {key}))

    def _cures_of_data(self, code: Code) -> Iterator[Cure]:
        """Yield fixes to test for a script that holds its data in RAM: to share it without a copy, or to map it."""
        held = sorted(self.data_in_ram(), key=lambda each: -each[0].size)
        to_share = [
            f"share_memory_() at {each.line}" for each in self.measurement.shared_tensors if each.size >= WORTH_NAMING
        ]
        to_share += [holding.attribute for holding, is_moved in held if is_moved and holding.size >= WORTH_NAMING]
        if to_share:
            fix = Fix(f"use mmaptool.torch.shared_tensor for {to_share[0]}: it needs no copy and no /dev/shm")
            yield Cure(fix, replace(self, shares_in_place=True), precedes_raising=True)
        arrays = [
            holding
            for holding, _ in held
            if holding.kind != HoldingKind.OBJECTS and holding.size * self.data_scale >= WORTH_NAMING
        ]
        if arrays and code != Code.PICKLED_DATA:
            names = " and ".join(dict.fromkeys(holding.attribute for holding in arrays[:3]))
            # Pickle copies a mapped array whole, so a worker that is not forked must map it itself.
            is_pickled = any(each.workers and each.survey.pickles for each in self.loadings)
            uncopied = frozenset(range(len(self.loaders))) if is_pickled else frozenset()
            mapped = replace(self, maps_data=True, uncopied_loaders=uncopied)
            if all(holding.kind == HoldingKind.BUFFER for holding in arrays):
                where = ", in __getitem__" if is_pickled else ""
                yield Cure(Fix(f'map {names} with np.load(..., mmap_mode="r"){where}'), mapped)
            yield Cure(Fix(f"store {names} with `mmaptool convert`, and read it with mmaptool.open"), mapped)

    def _cures_of_loader(self, index: int, loading: Loading, code: Code) -> Iterator[Cure]:
        """Yield fixes to test for one DataLoader, each with the job as it would then be.

        They are to stack a batch's many tensors, to stop a leak, and not to copy the Dataset.
        """
        survey, growth = loading.survey, loading.loader.growth
        if loading.workers and len(survey.parts) > causes.MANY_TENSORS:
            fix = Fix(f"stack or concatenate the {len(survey.parts):,} tensors of a batch in collate_fn")
            yield Cure(fix, replace(self, stacks=True))
        if growth.allocated.rate or growth.descriptors.rate or growth.mappings.rate:
            yield Cure(causes.frugal_loader(loading, code), replace(self, frugal_loaders=self.frugal_loaders | {index}))
        ways = causes.ways_not_to_copy(loading)
        if ways:
            kinds = causes.copied_kinds(loading)
            uncopied = self.uncopied_loaders | {index}
            cured = replace(self, uncopied_loaders=uncopied, shares_objects=HoldingKind.OBJECTS in kinds)
            # Sharing objects takes one line. An array takes a change to how the Dataset opens its data.
            yield Cure(ways[0], cured, is_costly=kinds[0] != HoldingKind.OBJECTS)


def _option(candidates: Sequence[str], is_for_training: bool) -> str | None:
    """Pick which of the script's flags, such as --batch-size or --eval-batch-size, set this loader, to name in a fix.

    It goes by whether the name speaks of evaluation. Return None if there are no candidates.
    """
    for candidate in candidates:
        is_for_evaluation = any(word in candidate for word in _FOR_EVALUATION)
        if is_for_evaluation != is_for_training:
            return candidate
    return candidates[0] if candidates else None
