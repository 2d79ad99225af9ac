"""A variant is a measured job as it would run: on some host, with so many ranks, workers and epochs, perhaps cured."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from mmaptool.fit.inside.records import Holding, HoldingKind
from mmaptool.fit.rehearsal.loading import Loading
from mmaptool.fit.rehearsal.measurement import Growth, LoaderRecord, Measurement
from mmaptool.fit.rehearsal.sizes import MeasuredLoader
from mmaptool.machine.limits.under_run import with_open_files_raised
from mmaptool.machine.system.facts import Host
from mmaptool.units import MiB

WORTH_NAMING = 16 * MiB


def measured_loaders(measurement: Measurement, data_scale: float) -> tuple[MeasuredLoader, ...]:
    """Return a measurement's DataLoaders ready to judge: each named for the report, and scaled by --data-scale."""
    records = measurement.loaders
    return tuple(
        MeasuredLoader(record, name, data_scale) for record, name in zip(records, _names(records), strict=True)
    )


def _names(loaders: Sequence[LoaderRecord]) -> list[str]:
    """Return a distinct name for each DataLoader in the report: its Dataset's class, with its purpose or a number."""
    classes = [each.surveys[0].source or each.surveys[0].dataset for each in loaders]
    names = []
    for loader, name in zip(loaders, classes, strict=True):
        purpose = loader.phase if loader.phase in ("train", "evaluate") else None
        if name in ("Tensor", "TensorRows", "list", "ndarray", "range", "Dataset"):  # these say nothing of the data
            names.append(f"the {purpose} loader" if purpose else "the loader")
        else:
            names.append(f"{name} ({purpose})" if purpose and classes.count(name) > 1 else name)
    counts, seen = Counter(names), Counter[str]()
    numbered = []
    for name in names:
        seen[name] += 1
        numbered.append(f"{name} #{seen[name]}" if counts[name] > 1 else name)
    return numbered


@dataclass(frozen=True)
class Variant:
    """A Variant is a measurement with all that the judge may vary: the host, the options, and the cures applied."""

    measurement: Measurement
    loaders: tuple[MeasuredLoader, ...]
    machine: Host
    ranks: int
    epochs: int | None = None  # in place of the script's own
    data_scale: float = 1
    reserve: int = 0
    collate_is_assumed: bool = False  # `dry-run --dataset` was given no DataLoader
    options: Mapping[int, tuple[int, int]] = field(default_factory=dict)  # a loader's workers and batch size
    is_wary: bool = False  # all that is uncertain turns out badly

    # Cures.
    maps_data: bool = False
    shares_in_place: bool = False  # with shared_tensor, in place of share_memory_()
    shares_objects: bool = False  # with shared_list or shared_dict
    clones: bool = False  # what it keeps of a batch
    stacks: bool = False  # the tensors of a batch into one
    adds_run: bool = False  # `mmaptool run` is put before the command
    frugal_loops: frozenset[str] = frozenset()  # they keep nothing
    frugal_loaders: frozenset[int] = frozenset()
    uncopied_loaders: frozenset[int] = frozenset()

    @property
    def is_under_run(self) -> bool:
        """Return whether the job has the cures of `mmaptool run`, which are for Linux."""
        return self.machine.platform == "linux" and (self.adds_run or self.measurement.is_under_run)

    @cached_property
    def host(self) -> Host:
        """Return the machine as the job finds it, with its limit of open files raised if the job does that."""
        has_own_loader = any(each.survey.has_cures and each.survey.workers for each in self.loaders)
        return with_open_files_raised(self.machine) if self.is_under_run or has_own_loader else self.machine

    @property
    def tensors_avoid_shm(self) -> bool:
        """Return whether the tensors that the script shares are memfds. The file_system strategy rules that out."""
        return self.is_under_run and all(each.survey.keeps_descriptors for each in self.loaders)

    @property
    def lacks_gpu(self) -> bool:
        """Return whether the job will have a GPU, and the script was run without one."""
        return self.measurement.gpus == "stand-in" or (self.host.has_gpu and self.measurement.gpus == "none")

    @cached_property
    def script_epochs(self) -> float:
        """Return the epochs that the script itself trains for."""
        passes = [max(each.passes, 1) for each in self.measurement.loaders if each.phase == "train"]
        return max(passes, default=self.measurement.epochs)

    @property
    def _epoch_ratio(self) -> float:
        """Return the epochs that are asked about, as a multiple of the script's own."""
        return self.epochs / self.script_epochs if self.epochs else 1

    @cached_property
    def loadings(self) -> tuple[Loading, ...]:
        """Return each loader as this variant would run it."""
        return tuple(map(self._loading, range(len(self.loaders))))

    def _loading(self, index: int) -> Loading:
        """Return one measured DataLoader as it would run with the workers, batch size, epochs and fixes being tried."""
        loader = self.loaders[index]
        workers, batch_size = self.options.get(index) or (loader.survey.workers, loader.survey.batch_size)
        epochs = max(loader.record.passes, 1) * self._epoch_ratio
        if not self.measurement.is_script and loader.survey.persistent and not loader.growth.leaks:
            epochs = 10_000  # a Dataset alone does not say how long it is read, so its cache is taken to fill
        return Loading(
            loader,
            self.host,
            workers,
            batch_size,
            self.ranks,
            epochs,
            lacks_gpu=self.lacks_gpu,
            is_wary=self.is_wary,
            keeps_nothing=index in self.frugal_loaders,
            copies_nothing=index in self.uncopied_loaders,
            is_cured=self.is_under_run or (loader.survey.has_cures and self.host.platform == "linux"),
            is_stacked=self.stacks,
        )

    def data_in_ram(self, has_read: Collection[Loading] | None = None) -> Iterator[tuple[Holding, bool]]:
        """Yield each large array or list that the script holds, once, to be named, scaled, or mapped by a fix.

        Each comes with whether spawned workers make torch move it to shared memory. With `has_read`, a loader that was
        made late in the job counts only if it is among those.
        """
        seen = set()
        for loading in self.loadings:
            exists = has_read is None or loading.survey.is_from_start_up or any(each is loading for each in has_read)
            if not exists:
                continue
            survey = loading.loader.as_measured
            for holding in survey.holdings:
                is_large = holding.size * self.data_scale >= WORTH_NAMING or holding.kind == HoldingKind.TENSOR
                if holding.kind != HoldingKind.MAPPED and is_large and holding.size and holding.address not in seen:
                    seen.add(holding.address)
                    is_moved = holding.kind == HoldingKind.TENSOR and survey.is_worked_out and loading.workers > 0
                    yield holding, is_moved
        for holding in self.measurement.arrays:
            # A Dataset often holds a variable's array, or slices of it.
            is_held = any(0 <= address - holding.address < holding.size for address in seen)
            if not is_held and holding.size * self.data_scale >= WORTH_NAMING:
                yield holding, False

    def steps_kept(self, growth: Growth) -> float:
        """Return how many steps' worth of a loop's leak the real job holds at its end, to multiply the rate by.

        It allows for more data, other ranks and more epochs than were measured.
        """
        steps = float(growth.steps)
        if growth.loader is not None:
            steps *= self.data_scale
            ranks_run = len(self.measurement.loaders[growth.loader].surveys)
            if ranks_run > 1:  # the ranks divide the data among them
                steps *= ranks_run / self.ranks
        elif not (growth.is_outer or self.loaders):  # it cuts its own batches, so its steps are taken to be an epoch
            steps *= self.data_scale
        spans_the_job = growth.lasts or (growth.loader is None and growth.runs == 1)
        if spans_the_job and growth.phase != "other":  # every run adds to it, and more epochs make more runs
            steps *= max(growth.runs * self._epoch_ratio, 1)
        return steps

    def _batch_ratio(self, growth: Growth) -> float:
        """Return this variant's batch size as a multiple of the measured one, for the loader that the loop reads."""
        loading = None if growth.loader is None else self.loadings[growth.loader]
        return loading.batch_size / loading.survey.batch_size if loading else 1

    def kept_bytes(self, key: str) -> int:
        """Return the bytes that the loop `key` leaks over the whole real job, extrapolated from the steps that ran.

        A smaller batch makes more steps, and each may keep as much as before. Growth that may be only a warm-up is
        extrapolated just in the worst case.
        """
        growth = self.measurement.growths[key]
        if key in self.frugal_loops:
            return 0
        steps = self.steps_kept(growth) * max(1 / self._batch_ratio(growth), 1)
        if not (growth.is_certain or self.is_wary):
            steps = min(steps, growth.measured_steps)
        size = int(growth.size * steps)
        return size if growth.ceiling is None else min(size, growth.ceiling)

    def kept_batches(self, key: str) -> Iterator[tuple[Loading, int, int]]:
        """Yield each loader whose batches the loop `key` holds on to, with the tensors and bytes in the real job.

        They are counted apart from other leaks, since a worker's tensor takes /dev/shm and a descriptor.
        """
        growth = self.measurement.growths[key]
        steps = 0 if key in self.frugal_loops else self.steps_kept(growth)
        for each in growth.batches:
            loading = self.loadings[each.place]
            # The rehearsal served the largest batch, and the real job keeps those of every size.
            size = min(each.size, each.batches * float(loading.loader.sizes.mean()))
            yield loading, int(each.tensors * steps / self._batch_ratio(growth)), int(size * steps)
