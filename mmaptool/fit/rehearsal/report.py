"""A script's report is the verdict on its measurement, with what `check` shows beside the judge's own report."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any

from mmaptool.findings import Code, Finding, Verdict
from mmaptool.fit.containment.changes import FileChanges
from mmaptool.fit.judge import verdict
from mmaptool.fit.judge.costs import Use
from mmaptool.fit.judge.cures import TriedFix
from mmaptool.fit.judge.job import LoaderSetting
from mmaptool.fit.judge.needs import phases
from mmaptool.fit.judge.report import Report
from mmaptool.fit.rehearsal import causes, doubts
from mmaptool.fit.rehearsal.gpu_report import GpuReport, gpu_report, is_in_doubt, with_advice
from mmaptool.fit.rehearsal.job import MeasuredJob
from mmaptool.fit.rehearsal.measurement import PhaseName, Scene
from mmaptool.fit.rehearsal.sizes import MeasuredLoader
from mmaptool.machine.limits.capacity import Capacity


@dataclass(frozen=True)
class LoaderReport:
    """A LoaderReport is one of the script's loaders, with its options and the most that they could be."""

    loader: MeasuredLoader
    setting: LoaderSetting
    capacity: Capacity

    def to_dict(self) -> dict[str, Any]:
        """Return this loader's entry in the command's JSON."""
        loader, survey = self.loader, self.loader.as_measured
        return {
            "dataset": survey.dataset,
            "name": loader.name,
            "phase": loader.record.phase,
            "workers": survey.workers,
            "batch_size": survey.batch_size,
            "prefetch": survey.prefetch,
            "batch_bytes": survey.batch_bytes,
            "rows": survey.length,
            "rows_read": loader.samples_read,
            "coverage": loader.coverage,
            **self.capacity.to_dict(),
        }


@dataclass(frozen=True)
class PhaseReport:
    """A PhaseReport has the most that the job takes in one phase. `loader` names the one that it reads."""

    name: PhaseName
    loader: str | None
    ram: int
    shm: int
    gpu: int | None
    ram_uses: tuple[Use, ...] = ()  # what each of those two peaks is made of
    shm_uses: tuple[Use, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        return {"name": self.name, "loader": self.loader, "ram": self.ram, "shm": self.shm, "gpu": self.gpu}


@dataclass(frozen=True)
class Change:
    """A Change is an amount in the baseline and now. It is None where one of the two has no such thing."""

    what: str
    before: int | None
    after: int | None


@dataclass(frozen=True)
class ScriptReport(Report):
    """A ScriptReport is what `mmaptool.check` returns."""

    loaders: tuple[LoaderReport, ...] = ()
    ranks: int = 1
    phases: tuple[PhaseReport, ...] = ()
    gpu: GpuReport | None = None
    unseen: tuple[str, ...] = ()
    files: FileChanges = field(default_factory=FileChanges)
    changes: tuple[Change, ...] | None = None  # since the baseline, if one was given
    baseline_verdict: Verdict | None = None
    is_script: bool = True

    def to_dict(self) -> dict[str, Any]:
        """Return the command's JSON. That of `dry-run --dataset` has one loader's capacity in place of the phases."""
        answer = super().to_dict() | {"loaders": [loader.to_dict() for loader in self.loaders]}
        if not self.is_script:
            return answer | (self.loaders[0].capacity if self.loaders else Capacity()).to_dict()
        answer |= {
            "phases": [phase.to_dict() for phase in self.phases],
            "gpu": asdict(self.gpu) if self.gpu else None,
            "unseen": list(self.unseen),
            "files": {kind: list(paths) for kind, paths in asdict(self.files).items()},
        }
        if self.changes is not None:
            answer["baseline"] = [asdict(each) for each in self.changes]
        return answer


def judge(job: MeasuredJob) -> ScriptReport:
    """Return the report of `check`: the verdict that `plan` would give, plus what only a measured script has.

    That is its doubts, phases, loaders and files. The most workers and batch that fit are withheld where too little ran
    to vouch for them.
    """
    measurement, judged = job.measurement, verdict.judge(job)
    not_run = doubts.unseen(job)
    found = [*_with_ways_out(job, judged.findings), *not_run, *doubts.bad_luck(job, judged.limits)]
    found = [with_advice(job, finding) for finding in found]
    capacities = judged.capacities
    if not measurement.has_ended:  # what did not run can only lower them
        pairs = zip(capacities, job.settings, strict=True)
        capacities = tuple(each if (each.max_workers or 0) < setting.workers else Capacity() for each, setting in pairs)
    if measurement.is_script and is_in_doubt(job):
        capacities = tuple(map(_if_batch_is_lower, capacities, job.settings))
    assumed = list(doubts.assumptions(job))
    memory_fixes = [fix for each in found if each.code in (*causes.MEMORY, Code.GPU_OOM) for fix in each.fixes]
    if any(isinstance(fix, TriedFix) and fix.lowers_batch_size for fix in memory_fixes):
        assumed.append("what a step takes shrinks with its batch; check again once you have changed the batch size")
    judged = replace(
        judged,
        findings=verdict.worst_first(found),
        notes=tuple(dict.fromkeys([*doubts.notes(job, judged.peak.ram), *judged.notes])),
        assumptions=tuple(dict.fromkeys([*assumed, *judged.assumptions])),
        capacities=capacities,
    )
    return ScriptReport(
        **{part.name: getattr(judged, part.name) for part in fields(Report)},
        loaders=tuple(map(LoaderReport, job.loaders, job.settings, capacities)),
        ranks=job.ranks,
        phases=tuple(_phases(job)),
        gpu=gpu_report(job),
        unseen=tuple(each.message for each in not_run),
        files=measurement.files,
        is_script=measurement.is_script,
    )


def _if_batch_is_lower(capacity: Capacity, setting: LoaderSetting) -> Capacity:
    """Return the capacity without its largest batch, unless that shows the present batch to be too large."""
    return capacity if (capacity.max_batch_size or 0) < setting.batch_size else replace(capacity, max_batch_size=None)


def _with_ways_out(job: MeasuredJob, findings: tuple[Finding, ...]) -> Iterator[Finding]:
    """Yield the findings, making sure that each has a fix to show, by borrowing from another of the same failure."""
    copies_fail = any((each.code, each.verdict) == (Code.PICKLED_DATA, Verdict.FAILS) for each in findings)
    for finding in findings:
        if copies_fail and finding.code in causes.MEMORY and not job.measurement.is_script:
            continue  # the finding of the copies has the limit
        if finding.fixes:
            yield finding
        elif finding.code == Code.PICKLED_DATA:
            ways = [fix for loading in job.loadings for fix in causes.ways_not_to_copy(loading)]
            yield replace(finding, fixes=tuple(dict.fromkeys(ways)))
        else:
            twin = next((each for each in findings if each.code == finding.code and each.fixes), finding)
            yield replace(finding, fixes=twin.fixes)


def _phases(job: MeasuredJob) -> Iterator[PhaseReport]:
    """Yield the peak memory of each phase, such as training or saving, in order, for that list in `check`'s report.

    A moment between two phases counts for the earlier.
    """
    found: dict[tuple[PhaseName, str | None], PhaseReport] = {}
    key: tuple[PhaseName, str | None] = ("start-up", None)
    for (scene, _), phase in zip(job.stages, phases(job.costs, job.host), strict=True):
        loader = _loader_name(job, scene)
        if scene.is_notable and not (loader is None and scene.phase == key[0]):
            key = (scene.phase, loader)
        peaks = found.get(key) or PhaseReport(*key, 0, 0, job.gpu_need.by_phase.get(key[0]))
        if phase.total() > peaks.ram:
            peaks = replace(peaks, ram=phase.total(), ram_uses=phase.uses)
        if phase.total("shm") > peaks.shm:
            peaks = replace(
                peaks, shm=phase.total("shm"), shm_uses=tuple(use for use in phase.uses if use.kind == "shm")
            )
        found[key] = peaks
    yield from found.values()


def _loader_name(job: MeasuredJob, scene: Scene) -> str | None:
    """Return the name of the loader in use at one of the script's peaks, to label that phase in the report, or None.

    Between batches, it is one that has live workers and serves the same phase.
    """
    if scene.loader is not None and scene.phase != "save":
        return job.loaders[scene.loader].name
    if scene.phase not in ("train", "evaluate"):
        return None
    alive = [job.loaders[each.loader] for each in scene.workers]
    return next((each.name for each in alive if each.record.phase == scene.phase), None)
