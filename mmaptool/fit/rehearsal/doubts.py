"""Doubts are what is not known of a measured job and could change the answer. Its notes are here too."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from mmaptool.findings import Code, Finding, Fix, Verdict
from mmaptool.fit.inside.records import HoldingKind
from mmaptool.fit.judge.cures import Problem, with_figure
from mmaptool.fit.judge.limits import assess, fails
from mmaptool.fit.rehearsal import causes, gpu_report
from mmaptool.fit.rehearsal.job import MeasuredJob
from mmaptool.fit.rehearsal.sizes import MeasuredLoader
from mmaptool.fit.rehearsal.variant import WORTH_NAMING
from mmaptool.machine.limits.checks import Check
from mmaptool.machine.limits.needs import greatest
from mmaptool.units import format_count, format_size

_MOST_EPOCHS = 10_000


def unseen(job: MeasuredJob) -> list[Finding]:
    """Return an `unknown` finding for each part of the job that `check` did not see run, which rules out `fits`."""
    measurement = job.measurement
    reasons = list(measurement.unseen)
    for growth in measurement.growths.values():
        if growth.is_certain and not growth.has_known_end and growth.ceiling is None:
            reasons.append(f"the loop at {growth.line} keeps something of each step, and its end is not known")
    for loader in job.loaders:
        if loader.survey.shm_files and loader.coverage is None:
            reasons.append(f"{loader.name} fills /dev/shm with files, and has no known end")
    remedies = tuple(map(Fix, measurement.remedies))
    found = [Finding(Code.HOST_OOM_KILL, Verdict.UNKNOWN, reason, fixes=remedies) for reason in reasons]
    if measurement.is_script:
        found += gpu_report.unseen(job)
    return found


def bad_luck(job: MeasuredJob, checks: Sequence[Check]) -> Iterator[Finding]:
    """Yield a `tight` finding for each limit that the job fits as measured, and would exceed in the worst case.

    A short run can miss a rare large batch or a slow leak, and the user should hear of that risk.
    """
    if any(map(fails, checks)):
        return
    wary = job.at_worst()
    for check in filter(fails, assess(wary)):
        reasons = list(_unread(job, wary))
        ways = list(_run_if_it_works(wary, check))
        if reasons and not all(each.survey.has_read_epoch for each in job.loaders):
            ways.append(Fix("read every sample: mmaptool check --full"))
        if check.finding.code in causes.MEMORY:
            reasons += _of_memory(job, wary)
            if wary.holes - job.holes >= WORTH_NAMING:
                reasons.append(f"malloc may come to keep {format_size(wary.holes)} that the workers have freed")
        reasons = reasons or ["batches vary in size, and several of the largest may come in a row"]
        message = "\n".join([*reasons, f"then the job {check.finding.message}"])
        yield replace(check.finding, verdict=Verdict.TIGHT, message=message, fixes=(*ways, *check.finding.fixes))


def _run_if_it_works(wary: MeasuredJob, check: Check) -> Iterator[Fix]:
    """Yield `mmaptool run` if the job then has its margin under this limit, and passes none even with bad luck."""
    for cure in wary.cures_by_run(check.finding.code):
        usual = replace(wary, is_wary=False, adds_run=True)
        if Problem(check.finding).is_gone_in(usual) and not any(map(fails, assess(cure.job))):
            yield with_figure(cure, check.name).fix


def _unread(job: MeasuredJob, wary: MeasuredJob) -> Iterator[str]:
    """Yield the sentences that explain why a loader may take more than was measured: unread samples, or slow growth.

    `wary` is the same job in the worst case.
    """
    for usual, worst in zip(job.loadings, wary.loadings, strict=True):
        loader = usual.loader
        if worst.scale > usual.scale:
            read = f"{loader.name} was read in part ({describe_coverage(loader)})"
            if loader.survey.has_read_epoch:
                read += ", as its sampler drew no more in an epoch"
            yield f"{read}, and its batches vary widely: the rest may hold some {worst.scale:.0f} times as large"
        if worst.allocated > usual.allocated:
            rate = format_size(loader.growth.allocated.rate)
            yield f"private memory grew by {rate} a sample of {loader.name}, and may go on doing so"


def _of_memory(job: MeasuredJob, wary: MeasuredJob) -> Iterator[str]:
    """Yield the sentences that explain why the script's own process may take more than was measured.

    `wary` is the same job in the worst case, where slight growth goes on and malloc keeps what was freed.
    """
    measurement = job.measurement
    if measurement.released >= WORTH_NAMING:
        yield f"the start-up freed {format_size(measurement.released)} in small blocks, which malloc may keep"
    for key, growth in measurement.growths.items():
        if wary.kept_bytes(key) - job.kept_bytes(key) >= WORTH_NAMING:
            yield f"the loop at {growth.line} grew by {format_size(growth.size)} a step, and may go on doing so"
        elif growth.copies is None and wary.kept_bytes(key) >= WORTH_NAMING:
            yield f"the loop at {growth.line} may copy the {format_size(wary.kept_bytes(key))} that it keeps"


def describe_coverage(loader: MeasuredLoader) -> str:
    """Say how much of a loader's data was read, as in "12% of the samples", for a message that doubts the rest."""
    survey, coverage, read = loader.as_measured, loader.coverage, loader.samples_read
    if coverage is None:
        return format_count(read, "sample")
    if coverage >= 1:
        return f"all {format_count(min(read, survey.length or read), 'sample')}"
    return f"{min(coverage, 0.99) * 100:.2g}% of the samples"


def notes(job: MeasuredJob, peak: int) -> Iterator[str]:
    """Yield the notes under the verdict of `check`: what the user should know, though it is no failure now.

    One is the epoch at which a leak would meet a limit. `peak` is the job's most RAM, in bytes.
    """
    measurement = job.measurement
    yield from gpu_report.notes(job)
    last = _last_epoch(job)
    if last:
        yield f"at this growth, a limit is reached after {format_count(last, 'epoch')}"
    for loading in job.loadings:
        survey, name = loading.survey, loading.loader.name
        if survey.is_stream and (loading.loader.coverage or 0) < 1:
            yield f"{name} is a stream, so only its start could be read"
        if loading.workers and survey.pickles and survey.tried == "fork":
            yield f"the copies that {survey.start_method} makes were worked out, not made"
        if loading.workers and not survey.pickles:
            for holding in causes.held(loading, HoldingKind.MAPPED, HoldingKind.BUFFER):
                yield f"{causes.describe(holding)}: fork shares it, but spawn would copy it to each worker"
        if survey.obstacle and not loading.workers:
            yield f"{name} can have no workers: {survey.obstacle}"
        if survey.pin_memory and "batch numpy" in survey.flaws:
            yield f"{survey.flaws['batch numpy'][0]} is a numpy array, which the DataLoader passes on unpinned"
    mapped = max((each.survey.held(HoldingKind.MAPPED) for each in job.loadings), default=0)
    cache = (job.host.ram.usable or 0) - peak
    if 0 < cache < mapped:
        share = f"{cache / mapped:.0%}" if 100 * cache >= mapped else "under 1%"
        yield f"{format_size(cache)} of the mapped data ({share}) can stay cached; the rest is read from disk"
    if measurement.platform != "linux":
        yield "only private memory can be measured on this system, and not its brief peaks"


def _last_epoch(job: MeasuredJob) -> int | None:
    """Return how many epochs a leaking job can finish before it meets a limit, to warn of a longer run.

    Return None if nothing grows, or if no limit is ever reached.
    """
    grows = any(each.lasts and each.is_certain for each in job.measurement.growths.values())
    if not (grows or any(each.growth.leaks for each in job.loaders)):
        return None
    last = greatest(_MOST_EPOCHS, lambda epochs: not any(map(fails, assess(replace(job, epochs=epochs)))), 1)
    return last if last != _MOST_EPOCHS else None


def assumptions(job: MeasuredJob) -> Iterator[str]:
    """Yield the `assumes:` lines of `check`'s report: how the short run here was extrapolated to the real job."""
    measurement = job.measurement
    if measurement.skipped:
        yield f"the skipped steps take as much memory as those that ran ({'; '.join(measurement.skipped)})"
    if job.data_scale != 1:
        yield f"the target's data is {job.data_scale:g} times what is here, and like it"
    if job.ranks != measurement.ranks:
        yield f"each of {job.ranks} ranks takes what the {format_count(measurement.ranks, 'rank')} here did"
    if job.lacks_gpu:
        yield "CUDA's libraries and context take what they do on Linux, beside all that was measured here"
    yield from gpu_report.assumptions(job)
