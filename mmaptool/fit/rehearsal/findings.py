"""The verdict on a measured job: each limit, what in the script is to blame, and what is not known."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from mmaptool.findings import Code, Finding, Fix, Verdict, worst
from mmaptool.fit.inside.records import Holding, Kind, LoaderSurvey
from mmaptool.fit.plan.verdict import Peak, Report
from mmaptool.fit.rehearsal.job import LoaderSetting, MeasuredJob
from mmaptool.fit.rehearsal.sizes import MeasuredLoader
from mmaptool.machine.limits import fixes
from mmaptool.machine.limits.capacity import MOST_WORKERS, Capacity, capacity
from mmaptool.machine.limits.checks import Check, check_limits
from mmaptool.machine.limits.machine import limits_used
from mmaptool.machine.limits.needs import Needs, greatest
from mmaptool.units import MiB, format_count, format_size

_WORTH_NAMING = 16 * MiB
_MOST_NAMED = 5
_LEAST_MARGIN = 0.03  # of each limit, at the most workers
_MOST_EPOCHS = 10_000
_MEMORY = (Code.HOST_OOM_KILL, Code.COMMIT_LIMIT, Code.HOST_ALLOC_REFUSED, Code.ADDRESS_SPACE)


@dataclass(frozen=True)
class LoaderReport:
    survey: LoaderSurvey
    coverage: float | None
    capacity: Capacity

    def to_dict(self) -> dict[str, Any]:
        survey = self.survey
        options = {"workers": survey.workers, "batch_size": survey.batch_size, "prefetch": survey.prefetch}
        measured = {"batch_bytes": survey.batch_bytes, "coverage": self.coverage}
        return {"dataset": survey.dataset, **options, **measured, **self.capacity.to_dict()}


@dataclass(frozen=True)
class ScriptReport(Report):
    loaders: tuple[LoaderReport, ...] = ()
    ranks: int = 1

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"loaders": [loader.to_dict() for loader in self.loaders]}


def judge(job: MeasuredJob) -> ScriptReport:
    checks = _checks(job)
    capacities, together = _capacities(job)
    loaders = tuple(
        LoaderReport(each.survey, each.coverage, most) for each, most in zip(job.loaders, capacities, strict=True)
    )
    met = [_with_ways_out(check, job, _changes(loaders, together=together)) for check in checks if check.is_troubled]
    least = (
        Verdict.FITS if job.is_script else Verdict.TIGHT
    )  # for growth: a Dataset alone does not say how long it is read
    causes = [*_loop_growth(job, checks, least), *_kept_batches(job, checks, least)]
    for loader in job.loaders:
        causes += [*_copies(job, loader, checks), *_growth(job, loader, checks, least), *_pinning(job, loader)]
    if not job.is_script and any(
        cause.code == Code.PICKLED_DATA and cause.verdict == Verdict.FAILS for cause in causes
    ):
        met = [limit for limit in met if limit.code not in _MEMORY]  # its message has the limit
    findings = [*_combine(causes, met), *_doubts(job, checks)]
    return ScriptReport(
        tuple(sorted(findings, key=lambda finding: -finding.verdict.severity)),
        Peak(job.needs.ram, job.needs.shm),
        tuple(checks),
        tuple(dict.fromkeys(_notes(job))),
        tuple(dict.fromkeys(_assumptions(job))),
        fullest=job.fullest,
        target=limits_used(job.host),
        loaders=loaders,
        ranks=job.ranks,
    )


def _checks(job: MeasuredJob) -> list[Check]:
    return check_limits(job.needs, job.host, job.ranks)


def _is_passed(job: MeasuredJob) -> bool:
    return any(check.finding.verdict == Verdict.FAILS for check in _checks(job))


def _capacities(job: MeasuredJob) -> tuple[list[Capacity], bool]:
    """Of each loader, with the others as they are; or, if none can make the job fit alone, of all of them together."""
    job = replace(job, is_wary=True)
    alone = [_capacity(job, loader) for loader in job.loaders]
    if len(alone) == 1 or all(found.max_workers is not None for found in alone):
        return alone, False

    def capped(most: int) -> MeasuredJob:
        settings = {
            each.survey.place: LoaderSetting(min(each.survey.workers, most), each.survey.batch_size)
            for each in job.loaders
        }
        return replace(job, settings=settings)

    most = greatest(max(each.survey.workers for each in job.loaders), lambda most: not _is_passed(capped(most)))
    job, together = capped(most or 0), []
    for loader in job.loaders:
        together.append(_capacity(job, loader))
        job = job.with_setting(
            loader, min(together[-1].max_workers or 0, loader.survey.workers), loader.survey.batch_size
        )
    return together, all(found.max_workers is None for found in alone)


def _capacity(job: MeasuredJob, loader: MeasuredLoader) -> Capacity:
    survey = loader.survey

    def needs_of(workers: int, batch_size: int) -> Needs | None:
        return None if workers and survey.obstacle else job.with_setting(loader, workers, batch_size).needs

    options = {"workers": survey.workers, "batch_size": survey.batch_size, "ranks": job.ranks}
    found = capacity(needs_of, job.host, **options, samples=survey.epoch_samples)

    def leaves_room(workers: int) -> bool:
        fullness = [
            max(check.fullness for check in _checks(job.with_setting(loader, count, survey.batch_size)))
            for count in (workers, workers + 1)
        ]
        return fullness[0] <= 1 - _LEAST_MARGIN and fullness[1] <= 1

    if not found.max_workers or survey.obstacle:
        return found
    # Measured workers can be so light that the usual margin would hold many. Room for one more is then margin enough.
    return replace(found, max_workers=greatest(MOST_WORKERS, leaves_room, found.max_workers + 1) or found.max_workers)


def _changes(loaders: tuple[LoaderReport, ...], *, together: bool) -> list[Fix]:
    """To the loaders' options, after which the job fits."""
    if len(loaders) == 1:
        survey = loaders[0].survey
        found = loaders[0].capacity.fixes(survey.workers, survey.batch_size)
        return [Fix(f"{fix.text}, at {survey.made_at}") if survey.made_at else fix for fix in found]
    changes = []
    for option, present in (("workers", "num_workers"), ("batch_size", "batch_size")):
        lower = [
            f"{present}={most} for {each.survey.dataset} ({each.survey.made_at})"
            for each in loaders
            if (most := getattr(each.capacity, f"max_{option}")) is not None and most < getattr(each.survey, option)
        ]
        if lower and (option == "workers" or not together):
            changes.append(Fix(f"use {' and '.join(lower)}"))
    return changes


def _with_ways_out(check: Check, job: MeasuredJob, changes: list[Fix]) -> Finding:
    finding, lines = check.finding, [check.finding.message]
    if finding.code == Code.SHM_FULL:
        lines = [line for loader in job.loaders for line in _in_shm(job, loader)]
        lines += [f"the script's own files and segments there take {format_size(job.shm)}"] * (job.shm >= _WORTH_NAMING)
        lines.append(f"the job {finding.message}")
        if any(_held(loader.survey, Kind.TENSOR) and _pickles(loader.survey) for loader in job.loaders):
            changes = [Fix("allocate it with mmaptool.torch.shared_tensor, which /dev/shm does not bound"), *changes]
    ways = (*finding.fixes, *changes) if check.settable else (*changes, *finding.fixes)
    return replace(finding, message="\n".join(lines), fixes=ways or fixes.advice(finding.code))


def _in_shm(job: MeasuredJob, loader: MeasuredLoader) -> Iterator[str]:
    survey = loader.survey
    for tensor in _held(survey, Kind.TENSOR) * _pickles(survey):
        yield f"{_describe(tensor)}, moved to /dev/shm for the workers"
    if survey.workers and survey.parts:
        size = "up to " * loader.varies + format_size(sum(survey.parts))
        yield f"a batch of {survey.dataset} is {size}, and {job.most_in_flight(loader)} can be in /dev/shm at once"


def _combine(causes: list[Finding], met: list[Finding]) -> list[Finding]:
    """A limit, and the cause that it is put down to, make one finding. The copies have a code of their own."""
    findings = list(causes)
    for limit in met:
        same = [at for at, cause in enumerate(causes) if (cause.code, cause.verdict) == (limit.code, limit.verdict)]
        for at in same[:1]:
            findings[at] = replace(causes[at], fixes=(*causes[at].fixes, *limit.fixes))
        findings += [limit] * (not same)
    return findings


def _nearest(checks: list[Check], *codes: Code) -> Finding:
    found = [check for check in checks if check.finding.code in codes]
    nearest = max(found, key=lambda check: (check.finding.verdict.severity, check.fullness), default=None)
    return nearest.finding if nearest else Finding(codes[0], Verdict.FITS, "")


def _share_of_blame(limit: Finding, size: float) -> Verdict:
    """The limit's verdict, if this much is a real part of its need."""
    return limit.verdict if size > 0.1 * (limit.needed or 0) else Verdict.FITS


def _pickles(survey: LoaderSurvey) -> bool:
    return survey.workers > 0 and survey.pickles


def _held(survey: LoaderSurvey, *kinds: Kind) -> list[Holding]:
    return [each for each in survey.holdings if each.kind in kinds and each.size >= _WORTH_NAMING][:_MOST_NAMED]


def _describe(holding: Holding) -> str:
    size = format_size(holding.size)
    if holding.kind == Kind.OBJECTS:
        return f"{holding.attribute} is a {size} {holding.type_name} of {round(holding.count - 1):,} Python objects"
    if holding.count > 1 and "[*]" in holding.attribute:
        return f"{holding.attribute} are {size} in {format_count(round(holding.count), holding.type_name)}"
    return f"{holding.attribute} is a {size} {holding.type_name}"


def _copies(job: MeasuredJob, loader: MeasuredLoader, checks: list[Check]) -> Iterator[Finding]:
    survey = loader.survey
    copied = _held(survey, Kind.OBJECTS, *(Kind.MAPPED, Kind.BUFFER) * _pickles(survey))
    if survey.workers and survey.obstacle:
        message = f"{survey.start_method} cannot start the workers of {survey.dataset}: {survey.obstacle}"
        yield Finding(Code.PICKLED_DATA, Verdict.FAILS, message, fixes=(Fix("mend that, or use num_workers=0"),))
    if not survey.workers or not copied:
        return
    readers, limit = survey.workers * job.ranks, _nearest(checks, *_MEMORY)
    workers = f"each of {readers} workers" if readers > 1 else "the worker"
    how = f"copied to {workers}" if _pickles(survey) else f"copied page by page into {workers} as they are read"
    lines = [*(f"{_describe(holding)}, {how}" for holding in copied), f"with the copies, the job {limit.message}"]
    ways_out = dict.fromkeys([*map(_way_out, copied), Fix("use no workers", ("--workers", "0"))])
    verdict = _share_of_blame(limit, readers * job.copies(loader))
    yield Finding(Code.PICKLED_DATA, verdict, "\n".join(lines), limit.needed, limit.available, tuple(ways_out))


def _way_out(holding: Holding) -> Fix:
    if holding.kind == Kind.OBJECTS:
        return Fix(f"keep {holding.attribute} in numpy arrays, or write it with mmaptool.write and use mmaptool.open")
    map_lazily, share = fixes.advice(Code.PICKLED_DATA)[:2]
    return map_lazily if holding.kind == Kind.MAPPED else share


def _growth(job: MeasuredJob, loader: MeasuredLoader, checks: list[Check], least: Verdict) -> Iterator[Finding]:
    survey, growth = loader.survey, loader.growth
    holder = survey.grown_attribute or survey.dataset
    too = f", and {survey.grown_attribute} grows too" * bool(survey.grown_attribute)
    is_endless = survey.epoch_samples is None
    for curve, code, subject in (
        (growth.descriptors, Code.OPEN_FILES, "open descriptors"),
        (growth.mappings, Code.MAP_COUNT, "mappings"),
    ):
        limit = _nearest(checks, code)
        if curve.rate or (limit.verdict != Verdict.FITS and curve.amounts[-1] > curve.amounts[0] + curve.least):
            newest = f"; the last file opened is {survey.newest_file}" * bool(survey.newest_file)
            message = f"{subject} grow as more of {survey.dataset} is read{too}{newest}"
            message += f"\na process {limit.message}" * bool(limit.message)
            way_out = Fix(f"close each file after reading it, keep only a few open in {holder}, or use mmaptool.open")
            verdict = worst([limit.verdict, Verdict.UNKNOWN if is_endless else least])
            yield replace(limit, verdict=verdict, message=message, fixes=(way_out,))
            # Each file that is kept open brings its mapping and buffers along, which need no finding of their own.
            if _nearest(checks, *_MEMORY).verdict == Verdict.FITS:
                return
    if not growth.allocated.rate:
        return
    limit = _nearest(checks, *_MEMORY)
    verdict = _share_of_blame(limit, job.allocated(loader) * max(survey.workers, 1) * job.ranks)
    lines = [f"private memory grows by {format_size(growth.allocated.rate)} a sample of {survey.dataset}{too}"]
    if is_endless:
        lines.append("the stream has no known end; give the Dataset a __len__, or use --full")
    elif growth.leaks:
        lines.append(f"after {format_count(job.epochs or 1, 'epoch')}, the job {limit.message}")
    else:
        share = job.different_samples(loader) / (survey.length or 1)
        reader = "worker" if survey.workers else "rank"
        lines.append(f"each {reader} ends up with {share:.0%} of the samples, and the job {limit.message}")
    way_out = Fix(f"keep no samples in {holder}, or only a few; a mapped file is cached by the kernel anyway")
    if growth.is_certain or least != Verdict.FITS or is_endless:
        verdict = worst([verdict, Verdict.UNKNOWN if is_endless and growth.is_certain else least])
        yield replace(limit, verdict=verdict, message="\n".join(lines), fixes=(way_out,))


def _loop_growth(job: MeasuredJob, checks: list[Check], least: Verdict) -> Iterator[Finding]:
    loop, steps = job.loop, job.loop_steps()
    least = Verdict.UNKNOWN if job.epoch_batches(job.training) is None else least
    if loop.growth:
        limit = _nearest(checks, *_MEMORY)
        message = f"the training loop keeps {format_size(loop.growth)} of each step"
        message += f"\nafter {steps:,} steps, the job {limit.message}"
        way_out = Fix("keep loss.item() and not the loss, and keep no outputs from step to step")
        yield replace(
            limit,
            verdict=worst([least, _share_of_blame(limit, loop.growth * steps)]),
            message=message,
            fixes=(way_out,),
        )


def _kept_batches(job: MeasuredJob, checks: list[Check], least: Verdict) -> Iterator[Finding]:
    limit = _nearest(checks, Code.OPEN_FILES, Code.SHM_FULL, Code.MAP_COUNT, *_MEMORY)
    for kept in job.loop.kept:
        loader, tensors = job.loader_of(kept), format_count(round(kept.tensors), "tensor")
        what, whose = f"{tensors} ({format_size(kept.size)})", f"{loader.survey.dataset} ({loader.survey.made_at})"
        if kept.is_per_step:
            message = f"the training loop keeps {what} of each batch of {whose}"
            message += f"\nafter {job.steps_of(loader):,} steps, the job {limit.message}"
        else:
            message = f"the script keeps {what} of a pass over {whose}\nwith them, the job {limit.message}"
        is_endless = kept.is_per_step and job.epoch_batches(loader) is None
        way_out = Fix("clone() what you keep of a batch: a worker's tensor holds a segment and a descriptor")
        verdict = worst([Verdict.UNKNOWN if is_endless else least, limit.verdict])
        yield replace(limit, verdict=verdict, message=message, fixes=(way_out,))


def _pinning(job: MeasuredJob, loader: MeasuredLoader) -> Iterator[Finding]:
    flaws = loader.survey.flaws if loader.survey.pin_memory else {}
    if flaw := flaws.get("batch device"):
        message = f"{flaw[0]} is on {flaw[1]}, and only CPU tensors can be pinned"
        yield Finding(Code.PIN_CUDA_TENSOR, Verdict.FAILS, message, fixes=fixes.advice(Code.PIN_CUDA_TENSOR))
    ways_out = fixes.advice(Code.OVERLAPPING_TENSOR)
    if flaw := flaws.get("batch overlap"):
        message = f"{flaw[0]} is an expand()ed tensor ({flaw[1]}), which cannot be pinned"
        yield Finding(Code.OVERLAPPING_TENSOR, Verdict.FAILS, message, fixes=ways_out)
    elif (flaw := flaws.get("sample overlap")) and job.collate_is_assumed:
        message = (
            f"{flaw[0]} is an expand()ed tensor ({flaw[1]}); torch's own collate_fn makes it dense, "
            "but it cannot be pinned with batch_size=None, or if yours keeps it"
        )
        check = Fix("return your DataLoader from the callable, so that its collate_fn is tried")
        yield Finding(Code.OVERLAPPING_TENSOR, Verdict.TIGHT, message, fixes=(*ways_out, check))


def _doubts(job: MeasuredJob, checks: list[Check]) -> Iterator[Finding]:
    """What was not measured, where it could change the answer."""
    for reason in job.loop.unmeasured:
        yield Finding(Code.HOST_OOM_KILL, Verdict.UNKNOWN, reason)
    if job.lacks_gpu and job.loop.has_trained:
        message = "the target has a GPU, and the script ran here without one, so its GPU memory was not measured"
        yield Finding(Code.GPU_OOM, Verdict.UNKNOWN, message, fixes=(Fix("run the check on a machine with a GPU"),))
    if any(check.finding.verdict == Verdict.FAILS for check in checks):
        return
    wary = replace(job, is_wary=True)
    for check in _checks(wary):
        if check.finding.verdict == Verdict.FAILS:
            reasons = list(_unread(job))
            has_more = bool(reasons) and not all(each.survey.has_read_epoch for each in job.loaders)
            ways_out = (Fix("read every sample: mmaptool check --full"),) * has_more
            if job.loop.released >= _WORTH_NAMING and check.finding.code in _MEMORY:
                reasons.append(
                    f"the start-up freed {format_size(job.loop.released)} in small blocks, which malloc may keep"
                )
            if _holes(wary) - _holes(job) >= _WORTH_NAMING and check.finding.code in _MEMORY:
                reasons.append(f"malloc may come to keep {format_size(_holes(wary))} that the workers have freed")
                ways_out += (Fix("have it give that back, at some cost in speed: MALLOC_MMAP_THRESHOLD_=65536"),)
            reasons = reasons or ["batches vary in size, and several of the largest may come in a row"]
            message = "\n".join([*reasons, f"then the job {check.finding.message}"])
            yield replace(
                check.finding, verdict=Verdict.TIGHT, message=message, fixes=(*ways_out, *check.finding.fixes)
            )
    if job.is_script and not job.epochs:
        yield from _later_epochs(job)


def _later_epochs(job: MeasuredJob) -> Iterator[Finding]:
    """Growth that one epoch has room for."""
    planned, last = job.loop.epochs, _last_epoch(job)
    if not last or (planned and planned <= last):
        return
    limit = max(_checks(replace(job, epochs=planned or last + 1)), key=lambda check: check.fullness).finding
    runs = f"runs {planned:,} epochs, and" if planned else f"does not show how long it runs, and in epoch {last + 1:,},"
    message = f"the script {runs} if the growth goes on it {limit.message}"
    way_out = Fix(f"judge them all: --epochs {planned or 'N'}")
    yield replace(limit, verdict=Verdict.TIGHT, message=message, fixes=(way_out,))


def _holes(job: MeasuredJob) -> int:
    return job.ranks * sum(job.setting(loader).workers * job.holes(loader) for loader in job.loaders)


def _unread(job: MeasuredJob) -> Iterator[str]:
    wary = replace(job, is_wary=True)
    for loader in job.loaders:
        if (scale := wary.scale(loader)) > 1:
            read = f"{loader.survey.dataset} was read in part ({describe_coverage(loader.survey, loader.coverage)})"
            read += ", as its sampler drew no more in an epoch" * loader.survey.has_read_epoch
            yield f"{read}, and its batches vary widely: the rest may hold some {scale:.0f} times as large"
        if wary.allocated(loader) > job.allocated(loader):
            rate = format_size(loader.growth.allocated.rate)
            yield f"private memory grew by {rate} a sample of {loader.survey.dataset}, and may go on doing so"


def _last_epoch(job: MeasuredJob) -> int | None:
    """The last that growth lets the job finish, if there is one."""
    keeps_batches = any(each.is_per_step for each in job.loop.kept)
    if not (job.loop.growth or keeps_batches or any(each.growth.allocated.rate for each in job.loaders)):
        return None
    last = greatest(_MOST_EPOCHS, lambda epochs: not _is_passed(replace(job, epochs=epochs)), 1)
    return last if last != _MOST_EPOCHS else None


def describe_coverage(survey: LoaderSurvey, coverage: float | None) -> str:
    if coverage is None:
        return format_count(survey.samples_read, "sample")
    return "every sample" if coverage >= 1 else f"{min(coverage, 0.99) * 100:.2g}% of the samples"


def _notes(job: MeasuredJob) -> Iterator[str]:
    if last := _last_epoch(job):
        yield f"at this growth, a limit is reached after {format_count(last, 'epoch')}"
    for loader in job.loaders:
        survey = loader.survey
        if survey.is_stream and not loader.is_complete:
            yield f"{survey.dataset} is a stream, so only its start could be read"
        if _pickles(survey) and survey.tried == "fork":
            yield f"the copies that {survey.start_method} makes were worked out, not made"
        if survey.workers and not _pickles(survey):
            for holding in _held(survey, Kind.MAPPED, Kind.BUFFER):
                yield f"{_describe(holding)}: fork shares it, but spawn and forkserver would copy it to each worker"
        if survey.obstacle and not survey.workers:
            yield f"{survey.dataset} can have no workers: {survey.obstacle}"
        if survey.pin_memory and (array := survey.flaws.get("batch numpy")):
            yield f"{array[0]} is a numpy array, which the DataLoader passes on unpinned"
    if job.loop.spared:
        yield f"the script was kept from writing {', '.join(job.loop.spared[:_MOST_NAMED])}"
    yield from job.host.target.notes if job.host.target else ()


def _assumptions(job: MeasuredJob) -> Iterator[str]:
    if job.loop.has_trained and not (job.loop.has_settled or job.loop.unmeasured):
        yield "the loop does not grow from step to step: it could not be run for long enough to tell"
    if len(job.loaders) > 1:
        yield "a step on another loader takes no more than a training step"
    for loader in job.loaders:
        if loader.survey.place in job.loop.beside:
            yield f"{loader.survey.dataset} is read while the training loader's queue is full"
    if job.ranks != job.ranks_run:
        yield f"each of {job.ranks} ranks takes what the {format_count(job.ranks_run, 'rank')} here did"
    if job.lacks_gpu:
        yield "CUDA's libraries and context take what they do on Linux, beside all that was measured here"
