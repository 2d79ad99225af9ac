"""From a workload and a host to a report: findings with ways out that were checked to work, and remarks."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from mmaptool.findings import Code, Finding, Fix, Verdict, worst
from mmaptool.fit.judge import constants
from mmaptool.fit.plan import demand, footprint
from mmaptool.fit.plan.demand import Phase
from mmaptool.fit.plan.workload import LAYOUTS, Workload
from mmaptool.machine.limits import fixes
from mmaptool.machine.limits.capacity import Capacity, capacity
from mmaptool.machine.limits.checks import Check, check_limits
from mmaptool.machine.limits.machine import limits_used
from mmaptool.machine.limits.needs import Needs, greatest
from mmaptool.machine.system.cgroup import least
from mmaptool.machine.system.facts import Host, release_of
from mmaptool.units import GiB, MiB, format_count, format_size

MOST_FIXES = 4
_MEMORY_CODES = (Code.HOST_OOM_KILL, Code.HOST_ALLOC_REFUSED, Code.COMMIT_LIMIT, Code.ADDRESS_SPACE)


@dataclass(frozen=True)
class Peak:
    """`ram` is all that cannot be reclaimed, over all processes. `shm` is the part in /dev/shm."""

    ram: int
    shm: int


@dataclass(frozen=True)
class Report:
    """In a dry run `peak` is measured, as are `limits` where the run got that far, and `predicted` holds the plan."""

    findings: tuple[Finding, ...]  # what is wrong, the worst first
    peak: Peak
    limits: tuple[Check, ...] = ()  # every limit that applies
    notes: tuple[str, ...] = ()
    assumptions: tuple[str, ...] = ()
    workload: Workload | None = None
    fullest: Phase | None = None  # where the bytes go at the peak
    alternatives: Mapping[str, Verdict] = field(default_factory=dict, hash=False)
    predicted: Report | None = None
    measured: Mapping[str, int | None] = field(default_factory=dict, hash=False)  # by the name of the limit
    capacity: Capacity | None = None
    target: Mapping[str, int | None] | None = field(default=None, hash=False)  # the limits that were used
    splits: Mapping[str, Report] = field(default_factory=dict, hash=False)  # of a folder of them, each on its own
    cache: Mapping[str, int | None] | None = field(default=None, hash=False)  # of remote shards

    @property
    def verdict(self) -> Verdict:
        return worst(finding.verdict for finding in self.findings)

    def to_dict(self) -> dict[str, Any]:
        answer = {
            "verdict": self.verdict.value,
            "peak": asdict(self.peak),
            **(self.capacity.to_dict() if self.capacity else {}),
            **({"target": dict(self.target)} if self.target else {}),
            **({"cache": dict(self.cache)} if self.cache else {}),
            "findings": [finding.to_dict() for finding in self.findings],
            "alternatives": {name: verdict.value for name, verdict in self.alternatives.items()},
            "limits": [check.to_dict() for check in self.limits],
            "uses": [use.to_dict() for use in self.fullest.uses] if self.fullest else [],
            "workload": self.workload.to_dict() if self.workload else None,
            "notes": list(self.notes),
            "assumptions": list(self.assumptions),
            **({"splits": {name: each.to_dict() for name, each in self.splits.items()}} if self.splits else {}),
            "warnings": [],
        }
        return answer | ({"predicted": asdict(self.predicted.peak)} if self.predicted else {})


def report(work: Workload, host: Host) -> Report:
    """Reads nothing, so a saved host gets the same answer on any machine."""
    phases, checks = demand.phases(work, host), assess(work, host)
    fullest = max(reversed(phases), key=lambda phase: phase.total())
    return Report(
        findings(work, host, checks),
        Peak(fullest.total(), max(phase.total("shm") for phase in phases)),
        tuple(checks),
        tuple(_notes(work, host, phases[-1].total())),
        tuple(_assumptions(work, host)),
        work,
        fullest,
        alternatives(work, host),
        capacity=_capacity(work, host),
        target=limits_used(host),
    )


def _capacity(work: Workload, host: Host) -> Capacity:
    def needs_of(workers: int, batch_size: int) -> Needs | None:
        changed = work.with_loader(workers=workers, batch_size=batch_size)
        return None if any(_mistakes(changed, host)) else footprint.predict(changed, host)

    workers, batch_size, ranks = work.loader.workers, work.loader.batch_size, work.loader.ranks
    return capacity(needs_of, host, workers=workers, batch_size=batch_size, ranks=ranks, samples=work.samples)


def assess(work: Workload, host: Host) -> list[Check]:
    return check_limits(footprint.predict(work, host), host, work.loader.ranks)


def alternatives(work: Workload, host: Host) -> dict[str, Verdict]:
    return {
        name: worst(finding.verdict for finding in _problems(replace(work, layout=layout), host))
        for name, layout in LAYOUTS.items()
    }


def findings(work: Workload, host: Host, checks: list[Check]) -> tuple[Finding, ...]:
    """What is wrong, the worst first. `checks` may hold measurements in place of predictions."""
    troubled = [check for check in checks if check.is_troubled]
    mistakes = [*_mistakes(work, host), *_pickled_data(work, host, checks)]
    failing = sum(finding.verdict == Verdict.FAILS for finding in (*mistakes, *(check.finding for check in troubled)))
    found = [
        replace(mistake, fixes=(*_changes(work, host, mistake.code)[: MOST_FIXES - 1], *mistake.fixes[:1]))
        for mistake in mistakes
    ]
    for check in troubled:
        raising, changes = check.finding.fixes, _changes(work, host, check.finding.code)[: MOST_FIXES - 1]
        # Raising one limit is the least trouble, but only where that is all that it takes.
        is_enough = check.settable and failing <= 1
        # Outside a container, raising these takes an administrator, and shared_array needs nobody's leave.
        if check.name in ("/dev/shm", "commit") and changes and changes[0].options == ("--layout", "shared-array"):
            is_enough = is_enough and host.environment in ("docker", "kubernetes")
        ways = (*raising, *changes) if is_enough else (*changes, *raising)
        found.append(replace(check.finding, fixes=ways or fixes.advice(check.finding.code)))
    return tuple(sorted(found, key=lambda finding: -finding.verdict.severity))


def _problems(work: Workload, host: Host) -> list[Finding]:
    checks = assess(work, host)
    troubled = [check.finding for check in checks if check.is_troubled]
    return [*_mistakes(work, host), *_pickled_data(work, host, checks), *troubled]


def _mistakes(work: Workload, host: Host) -> Iterator[Finding]:
    """What is wrong with the workload itself, and that no setting of the host is the fix for."""
    loader = work.loader
    if work.data.damage:
        yield Finding(Code.FILE_TRUNCATED, Verdict.FAILS, work.data.damage, fixes=fixes.advice(Code.FILE_TRUNCATED))
    if work.layout.home == "gpu" and loader.pin_memory:
        message = "pin_memory=True fails on tensors that are already on the GPU: only dense CPU tensors can be pinned"
        yield Finding(Code.PIN_CUDA_TENSOR, Verdict.FAILS, message, fixes=fixes.advice(Code.PIN_CUDA_TENSOR))
    if (
        work.layout.name == "torch-shm"
        and loader.pickles
        and loader.start_method == "forkserver"
        and host.platform == "linux"
    ):
        # The worker's queues take some of them.
        needed, most = work.data.files + 4, constants.FORKSERVER_DESCRIPTORS - 1
        if needed > most:
            message = f"a tensor for each file needs {needed:,} descriptors, and the fork server passes at most {most}"
            yield Finding(Code.OPEN_FILES, Verdict.FAILS, message, needed, most, (Fix("share one large tensor"),))
    if work.layout.home == "gpu" and loader.workers and loader.start_method == "fork":
        message = "the data is on the GPU, and CUDA cannot start again in a forked worker"
        yield Finding(Code.CUDA_AFTER_FORK, Verdict.FAILS, message, fixes=fixes.advice(Code.CUDA_AFTER_FORK))


def _pickled_data(work: Workload, host: Host, checks: Iterable[Check]) -> Iterator[Finding]:
    """As bad as the worst that the copies alone are to blame for."""
    if not work.copies_data:
        return
    loader, size = work.loader, work.data.size
    uncopied = replace(work, layout=replace(work.layout, pickled=False))
    anyway = {(check.name, check.finding.verdict) for check in assess(uncopied, host)}
    blamed = [
        check.finding
        for check in checks
        if check.finding.code in _MEMORY_CODES and (check.name, check.finding.verdict) not in anyway
    ]
    verdict = worst(finding.verdict for finding in blamed)
    room = least(*(finding.available for finding in blamed))
    whom = "the worker" if loader.workers == 1 else f"each of {loader.workers:,} workers"
    message = f"{loader.start_method} pickles the Dataset, which copies all {format_size(size)} into {whom}, "
    message += "and once more on the way"
    copies = size * (loader.workers + 1) * loader.ranks
    yield Finding(Code.PICKLED_DATA, verdict, message, copies, room, fixes.advice(Code.PICKLED_DATA))


def _changes(work: Workload, host: Host, code: Code) -> list[Fix]:
    """Changes to the workload after which this problem is gone, and nothing else fails."""

    def cures(changed: Workload) -> bool:
        return not any(found.code == code or found.verdict == Verdict.FAILS for found in _problems(changed, host))

    if cures(work):
        return []  # a measurement contradicts the model, so the model's word for a change is worth nothing
    most = _capacity(work, host)  # past it, curing this problem would leave another limit tight
    highest = least(work.loader.workers - 1, most.max_workers)
    workers = greatest(highest or 0, lambda count: cures(work.with_loader(workers=count)))
    fewer = [] if workers is None else [most.fewer_workers(workers)]
    # Whoever holds the data in RAM meant to, so the layout that keeps it there comes first.
    in_ram = work.layout.home in ("shm", "private")
    layouts = [
        Fix(f"use {LAYOUTS[name].code} (--layout {name})", ("--layout", name))
        for name in (("shared-array", "mmap", "mmaptool") if in_ram else ("mmap", "mmaptool", "shared-array"))
        if cures(replace(work, layout=LAYOUTS[name]))
    ]
    others = [*_fewer_files(work, cures), *_smaller_batches(work, most, cures), *_other_start(work, host, cures)]
    if workers and code != Code.PICKLED_DATA:
        return [*fewer, *layouts[:1], *others, *layouts[1:]]
    return [*layouts[:1], *others, *layouts[1:], *fewer]


def _smaller_batches(work: Workload, most: Capacity, cures: Callable[[Workload], bool]) -> Iterator[Fix]:
    highest = least(work.loader.batch_size - 1, most.max_batch_size)
    if size := greatest(highest or 0, lambda size: cures(work.with_loader(batch_size=size)), lowest=1):
        yield most.smaller_batch(size)


def _other_start(work: Workload, host: Host, cures: Callable[[Workload], bool]) -> Iterator[Fix]:
    method = "fork" if work.loader.pickles else "spawn"
    if host.platform == "linux" and cures(work.with_loader(start_method=method)):
        yield Fix(f'start the workers with multiprocessing_context="{method}"', ("--start-method", method))


def _fewer_files(work: Workload, cures: Callable[[Workload], bool]) -> Iterator[Fix]:
    data = work.data

    def merged(files: int) -> Workload:
        return replace(work, data=replace(data, files=files, largest_file=-(-data.size // files)))

    if data.files > 1 and cures(merged(1)):
        files = greatest(data.files - 1, lambda files: cures(merged(files)), lowest=1) or 1
        # Each field has its own files, and a shard is seldom exactly full.
        shard = max(1 << (2 * data.size * len(data.row_parts) // files).bit_length(), MiB)
        text = f"merge the data into {format_count(files, 'file')} or fewer: mmaptool convert --shard-size "
        yield Fix(text + fixes.spell(shard), () if data.paths else ("--files", str(files)))


def _notes(work: Workload, host: Host, ram: int) -> Iterator[str]:
    loader, size = work.loader, work.data.size
    yield from host.target.notes if host.target else ()
    yield from work.data.notes
    if work.layout.home == "files" and not work.copies_data and host.ram.usable is not None:
        cache = host.ram.usable - ram
        if 0 < cache < size:
            share = f"{cache / size:.0%}" if 100 * cache >= size else "under 1%"
            yield f"{format_size(cache)} of the data ({share}) can stay cached; the rest is read from disk each epoch"
    if (tables := demand.page_tables(work, host)) >= GiB and work.layout.home != "gpu":
        yield f"page tables reach {format_size(tables)} in each process that reads the data, and are not reclaimed"
    if loader.pin_memory and not demand.pins(work, host) and work.layout.home != "gpu":
        yield "pin_memory does nothing without a CUDA GPU, so it is not counted; plan for one with --gpu-memory"
    if loader.workers > 1 and loader.start_method == "forkserver" and release_of(host.python) >= (3, 14, 1):
        saved = format_size(loader.ranks * (loader.workers - 1) * demand.torch_process(host))
        yield f"run as `python script.py`, the workers share the fork server's imports, which saves up to {saved}"
    if work.layout.home == "gpu" and loader.pickles:
        yield "data on the GPU wants num_workers=0: each worker adds a CUDA context"


def _assumptions(work: Workload, host: Host) -> Iterator[str]:
    process = format_size(demand.torch_process(host))
    if host.has_gpu:
        context = format_size(constants.CUDA_CONTEXT)
        yield f"Python with torch for CUDA takes {process}, and a CUDA context {context}; neither was measured"
    else:
        yield f"Python with torch takes {process}, as measured for the CPU build on Linux"
    if not work.reserve:
        yield "the model and the rest of the script take nothing; give their size with --reserve"
    if work.loader.workers and work.layout.home != "gpu":
        yield "the loop is at some time slower than the workers, so that their queue fills"
    if work.layout.home in ("memfd", "shm") and work.layout.name != "torch-shm":
        yield "the shared memory is filled in place, not from a loaded copy"
    if work.loader.ranks > 1 and work.layout.home != "files":
        yield "all ranks attach one copy" if work.layout.name == "python-shm" else "each rank loads all the data"
    if work.layout.name == "mmap-copy":
        yield "nothing is written to the mapping; each page written is a private copy more"
    if footprint.second_section(work, host):
        yield "Windows charges a SharedMemory twice while it is opened: inferred from CPython's source, and untested"
    if demand.nccl(work, host):
        yield "NCCL's buffers are as large as public reports give for GPUs without NVLink"
    if why := host.platform == "windows" and host.why_unknown("limits.job"):
        yield f"no job object limits its memory, though that could not be read: {why}"
    if host.platform != "linux":
        yield f"the rules for {host.platform} come from its documentation, not from runs"
