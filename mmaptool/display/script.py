"""The wording of what only a rehearsed script has: its loaders, phases, GPU, files and baseline."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from mmaptool.display.capacity import describe_capacity
from mmaptool.fit.rehearsal.report import Change, LoaderReport, PhaseReport, ScriptReport
from mmaptool.units import MiB, format_count, format_size

GPU_PARTS, PHASES, BASELINE = "on the GPU, at its peak", "the peak of each phase", "since the baseline"
_MOST_FILES = 6  # of each kind; the JSON has them all


class Listing(NamedTuple):
    title: str
    items: list[str]


def summary(report: ScriptReport) -> Iterator[str]:
    """Yield the lines under the verdict of `check`, which tell the user what that verdict rests on.

    They give each DataLoader's settings, the rows read, the most workers or largest batch that fit, and GPU memory.
    """
    if report.ranks > 1:
        yield f"in each of {report.ranks} ranks:"
    for each in report.loaders:
        survey = each.loader.as_measured
        where = f" at {survey.made_at}" if survey.made_at else ""
        batches = f"batches of {survey.batch_size:,}, up to {format_size(survey.batch_bytes)}"
        yield f"{each.loader.name}{where}: {format_count(survey.workers, 'worker')}, {batches}"
        yield f"- read {_describe_rows_read(each)}"
        capacity = describe_capacity(each.capacity, each.setting)
        if report.is_script and not each.loader.record.phase:
            yield "- the script made it, and did not read it"
        elif capacity:
            yield f"- {capacity}"
    gpu = report.gpu
    if gpu and gpu.needed:
        where = "a stand-in for the" if gpu.stand_in else "a real GPU, for the"
        yield f"{format_size(gpu.needed)} of GPU memory, measured on {where} {gpu.name or 'GPU'}"
        if gpu.smallest_gpu:
            yield f"- the smallest known GPU that should do is {gpu.smallest_gpu}; check with --gpu to be sure"


def _describe_rows_read(report: LoaderReport) -> str:
    """Say how much of a loader's data `check` read, as in "all 400 rows" or "64 rows of 400", since it may sample."""
    loader = report.loader
    read, rows = loader.samples_read, loader.as_measured.length
    if (loader.coverage or 0) >= 1:
        return f"all {format_count(min(read, rows or read), 'row')}"
    if rows:
        return f"{format_count(read, 'row')} of {rows:,}"
    return format_count(read, "row")


def listings(report: ScriptReport) -> Iterator[Listing]:
    """Yield the GPU's memory by use, each phase's peak and the changes since --baseline, as lines of text."""
    if report.gpu and report.gpu.needed:
        yield Listing(GPU_PARTS, [f"{part}: {format_size(size)}" for part, size in gpu_parts(report)])
    peaks = []
    for phase in report.phases:
        shm = f", with {format_size(phase.shm)} in /dev/shm" if phase.shm >= MiB else ""
        on_gpu = f", and {format_size(phase.gpu)} on the GPU" if phase.gpu else ""
        peaks.append(f"{phase_name(report, phase)}: {format_size(phase.ram)}{shm}{on_gpu}")
    yield Listing(PHASES, peaks)
    if report.changes:
        changes = [f"{change.what}: {' to '.join(sizes_of(change))}" for change in report.changes]
        yield Listing(BASELINE, [f"verdict: {report.baseline_verdict} to {report.verdict}", *changes])


def gpu_parts(report: ScriptReport) -> list[tuple[str, int]]:
    """Return what takes the GPU's memory at its peak, largest first, down to a MiB."""
    parts = (report.gpu.parts if report.gpu else None) or {}
    by_size = sorted(parts.items(), key=lambda each: -each[1])
    return [(part.replace("_", " "), size) for part, size in by_size if size >= MiB]


def phase_name(report: ScriptReport, phase: PhaseReport) -> str:
    return f"{phase.name}, {phase.loader}" if phase.loader and len(report.loaders) > 1 else phase.name


def sizes_of(change: Change) -> list[str]:
    """Return the amount in the baseline, and the amount now."""
    return ["none" if size is None else format_size(size) for size in (change.before, change.after)]


def touched_files(report: ScriptReport) -> Iterator[str]:
    """Yield a line for the files that a real run would create, one for those it would change, and so on."""
    files = report.files
    for verb, paths in (("create", files.created), ("change", files.changed), ("remove", files.removed)):
        if paths:
            more = f", and {len(paths) - _MOST_FILES:,} more" if len(paths) > _MOST_FILES else ""
            yield f"a real run would {verb} {', '.join(paths[:_MOST_FILES])}{more}"
