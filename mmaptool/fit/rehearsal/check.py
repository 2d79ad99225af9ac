"""Measures the user's own code: a whole command for `mmaptool check`, or one Dataset for `dry-run --dataset`."""

from __future__ import annotations

import importlib.util
import math
import os
import re
import shutil
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import psutil

from mmaptool.errors import MissingExtraError, MmaptoolError, UsageError
from mmaptool.findings import Code, Finding, Verdict, worst
from mmaptool.fit import inside
from mmaptool.fit.inside.child import EVENTS
from mmaptool.fit.inside.records import Kind, LoaderSurvey, Loop
from mmaptool.fit.inside.startup import SITECUSTOMIZE
from mmaptool.fit.plan.verdict import Peak
from mmaptool.fit.plan.workload import Loader
from mmaptool.fit.rehearsal import findings
from mmaptool.fit.rehearsal.findings import LoaderReport, ScriptReport
from mmaptool.fit.rehearsal.job import MeasuredJob, neediest
from mmaptool.fit.rehearsal.sizes import MeasuredLoader
from mmaptool.fit.supervision import gauge, outcome
from mmaptool.fit.supervision.gauge import Look
from mmaptool.fit.supervision.supervisor import DEFAULT_TIMEOUT, Observer, Run, python_module, supervise
from mmaptool.machine.limits.capacity import Capacity
from mmaptool.machine.limits.machine import choose_start_method, limits_used
from mmaptool.machine.limits.needs import Needs
from mmaptool.machine.system import processes
from mmaptool.machine.system.facts import Host
from mmaptool.units import GiB, format_count

_SECONDS, _DATASET_SECONDS = 50.0, 36.0  # after the first batch, by default
_OVERTIME = 5.0  # past those, the script is taken to hang
_STRAGGLERS = 10.0  # seconds for the other ranks once one is done, since they may be waiting for it
_SHELLS = ("sh", "bash", "dash", "zsh", "make")
_SEES = (
    "check needs Python 3.10 or later, without -I, -E or -S, and comes in through PYTHONPATH: "
    'add to that, as in PYTHONPATH="src:$PYTHONPATH", and do not replace it'
)
_FRAME = re.compile(r'^ *File "(?P<file>[^"]+)", line \d+, in .*(?:\n {4}[^ ^~].*)?', re.MULTILINE)
_NOT_THEIRS = re.compile(r"^<|[/\\](?:mmaptool|(?:site|dist)-packages)[/\\]|[/\\]lib[/\\](?:python|multiproc)", re.I)


@dataclass
class _Reports(Observer):
    """Gathers what each rank reports, and knows when there is no more to wait for."""

    ranks: int = 1
    has_site: bool = True
    makers: set[int] = field(default_factory=set)  # the processes that made a loader
    at_first_batch: dict[int, Look] = field(default_factory=dict)
    startup: int = 0
    later_shm: int = 0  # the most that was held open or mapped, once the start-up was over
    startups: dict[int, int] = field(default_factory=dict)
    heaps: dict[int, int] = field(default_factory=dict)  # each process's largest, while it started
    surveys: dict[int, dict[int, LoaderSurvey]] = field(default_factory=dict)  # by place, then by process
    loops: dict[int, Loop] = field(default_factory=dict)
    deadline: float = math.inf
    last_news: float = 0
    is_wrapped: bool = False  # a shell started the script, and may have more to run
    folder: Path = Path()

    def prepare(self, folder: Path) -> dict[str, str]:
        self.folder = folder
        if not self.has_site:
            return {}
        (folder / "site").mkdir()
        (folder / "site/sitecustomize.py").write_text(SITECUSTOMIZE.format(package=inside.__file__), "utf-8")
        return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder / "site"), os.environ.get("PYTHONPATH")]))}

    def see(self, run: Run, event: dict[str, Any]) -> None:
        if event and "sample" not in event:
            self.last_news = time.time()
        if "sample" in event:
            sample = run.latest
            if not self.at_first_batch:
                self._refuse_unseen(sample)
                self.startup = max(self.startup, sample.usage.ram + max(sample.surges.values(), default=0))
            else:
                self.later_shm = max(self.later_shm, sample.usage.shm)
            for pid in sample.private.keys() - self.at_first_batch.keys():
                self.startups[pid] = max(self.startups.get(pid, 0), sample.private[pid] + sample.surges.get(pid, 0))
                self.heaps[pid] = max(self.heaps.get(pid, 0), sample.heaps[pid])
        elif "made" in event:
            self.makers.add(event["pid"])
        elif "began" in event:
            self.at_first_batch[event["pid"]], self.ranks = run.latest, max(self.ranks, event["began"])
            self.is_wrapped |= any(name in _SHELLS for _, name in _lineage(event["pid"], run.latest))
        elif "deadline" in event:
            self.deadline = min(self.deadline, event["deadline"] + _OVERTIME)
        elif "survey" in event:
            survey = LoaderSurvey.from_fields(event["survey"])
            self.surveys.setdefault(survey.place, {})[event["pid"]] = survey
        elif "loop" in event:
            self.loops[event["pid"]] = Loop.from_fields(event["loop"])

    def _refuse_unseen(self, sample: Look) -> None:
        """A Python that loads torch without our sitecustomize would train to its end, and save."""
        for pid in filter(_has_loaded_torch, sample.private if self.has_site else ()):
            reports = [(self.folder / EVENTS / str(each)).exists() for each, _ in _lineage(pid, sample)]
            if reports and not any(reports):
                raise MmaptoolError("the command started a Python that check cannot see into, so it was stopped", _SEES)

    def is_done(self, run: Run) -> bool:
        if time.time() > self.deadline:
            run.timed_out = not self.loops
            return True
        # A rank that has not finished may be waiting for one that has, for ever. But one that is reading will report.
        is_reading = any(pid not in each for each in self.surveys.values() for pid in self.at_first_batch)
        has_waited = not is_reading and time.time() > self.last_news + _STRAGGLERS
        expected = max(self.ranks, len(self.makers | self.at_first_batch.keys()))
        return bool(self.loops) and (len(self.loops) >= expected or has_waited)

    def job(self, run: Run, host: Host, here: Host) -> MeasuredJob | None:
        """As far as it was measured. None before any batch was."""
        loaders = [MeasuredLoader(list(each.values())) for _, each in sorted(self.surveys.items())]
        if not any(loader.survey.sizes for loader in loaders):
            return None
        ranks_run, samples = max(self.ranks, len(self.at_first_batch)), self.at_first_batch.values()
        sizes = [sample.private.get(pid, 0) for pid, sample in self.at_first_batch.items()]
        loop = neediest(list(self.loops.values()) or [Loop(rest=max(sizes), peak=max(sizes))])
        # Taken before any worker of ours exists. A rank that is yet to make its loader is among them, and is left out.
        ranks = self.makers | self.at_first_batch.keys()
        others = sum(size for pid, size in next(iter(samples)).private.items() if pid not in ranks)
        shared = max(sample.shared - sample.usage.shm for sample in samples)
        startup = self.startup
        if ranks_run > 1:
            startup = max(startup, others + sum(self.startups.get(pid, 0) for pid in ranks))
        loop.released = max(
            self.heaps.get(pid, 0) - look.heaps.get(pid, 0) for pid, look in self.at_first_batch.items()
        )
        shm = max(run.peak.shm, max(self.later_shm, *(sample.usage.shm for sample in samples)) + loop.loose_shm)
        return MeasuredJob(tuple(loaders), loop, host, ranks_run, ranks_run, startup, others, shm, shared, here.has_gpu)


def _has_loaded_torch(pid: int) -> bool:
    with suppress(OSError):
        return b"/libtorch_python" in Path(f"/proc/{pid}/maps").read_bytes()
    return False


def _lineage(pid: int, sample: Look) -> list[tuple[int, str]]:
    """A process and its ancestors within the run, with their names."""
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        return [(each.pid, each.name()) for each in (process, *process.parents()) if each.pid in sample.private]
    return []


def _task(host: Host, seconds: float, *, full: bool = False, is_script: bool = True) -> dict[str, Any]:
    return {
        "start_method": choose_start_method(None, host),
        "only_spawn": host.platform == "windows",
        "seconds": seconds,
        "full": full,
        "growth": min(gauge.ram_room() // 4, 64 * GiB if full else GiB),
        "is_script": is_script,
    }


def check(
    command: Sequence[str],
    machine: Callable[[int], Host],
    here: Host,
    *,
    ranks: int | None = None,
    epochs: int | None = None,
    timeout: float | None = None,
    full: bool = False,
    stdout: int = 1,
) -> ScriptReport:
    """Run the command here, and judge it for the host that `machine` gives for so many ranks."""
    program = shutil.which(command[0])
    if program is None:
        raise UsageError(f"cannot run {command[0]!r}", "give a program and its arguments: -- python train.py")
    seconds = math.inf if full or timeout is not None else _SECONDS
    limit = timeout if timeout is not None else math.inf if full else DEFAULT_TIMEOUT
    seen, task = _Reports(), _task(machine(ranks or 1), seconds, full=full)
    run = supervise([program, *command[1:]], task, timeout=limit, stdout=stdout, observer=seen)
    host = machine(ranks or max(seen.ranks, len(seen.at_first_batch)))
    job = seen.job(run, host, here)
    job = job and replace(job, ranks=ranks or job.ranks, epochs=epochs)
    if job and seen.loops and not (run.error or run.stopped):
        return _with_caveats(findings.judge(job), job, is_wrapped=seen.is_wrapped)
    if run.timed_out or run.finished or (seen.loops.keys() and not run.interrupted):
        raise _unfinished(run, seen)
    return _cut_short(run, seen, job, host, here)


def dry_run_dataset(
    target: str,
    loader: Loader,
    named: Sequence[str],
    host: Host,
    here: Host,
    *,
    reserve: int = 0,
    timeout: float = DEFAULT_TIMEOUT,
    on_step: Callable[[str], None] = lambda _: None,
) -> ScriptReport:
    """Call `module:name` or `file.py:name` in a supervised child, and read the Dataset or DataLoader it gives.

    A DataLoader keeps its own options, but for those of `loader` that are `named`.
    """
    if importlib.util.find_spec("torch") is None:
        raise MissingExtraError("--dataset needs torch, which is not installed", 'pip install "mmaptool[torch]"')
    task = _task(host, _DATASET_SECONDS, is_script=False) | {"target": target, "named": list(named)}
    task["loader"] = asdict(loader)
    seen = _Reports(has_site=False)
    run = supervise(
        python_module("mmaptool.fit.rehearsal.factory"), task, timeout=timeout, observer=seen, on_step=on_step
    )
    for survey in (survey for each in seen.surveys.values() for survey in each.values()):
        if survey.workers and survey.obstacle:
            hint = "open it on first use in __getitem__, or leave it out in __getstate__"
            raise MmaptoolError(f"your Dataset cannot be sent to a worker: {survey.obstacle}", hint)
    job = seen.job(run, host, here)
    is_bare = any(event.get("is_bare") for event in run.events)
    job = job and replace(job, ranks=loader.ranks, reserve=reserve, is_script=False, collate_is_assumed=is_bare)
    if not (job and seen.loops and not run.interrupted):
        report = _cut_short(run, seen, job, host, here)
    else:
        report = findings.judge(job)
        # A file is mapped so as not to be in RAM, and that a copy of it fits was worked out, not tried.
        is_copied = job.training.survey.pickles and job.training.survey.held(Kind.MAPPED)
        least = {Code.PICKLED_DATA: Verdict.TIGHT} if is_copied else {}
        found = [
            replace(one, verdict=worst([one.verdict, least.get(one.code, Verdict.FITS)])) for one in report.findings
        ]
        report = replace(report, findings=tuple(found))
    return replace(report, capacity=report.loaders[0].capacity if report.loaders else Capacity())


def _with_caveats(report: ScriptReport, job: MeasuredJob, *, is_wrapped: bool) -> ScriptReport:
    loop = job.loop
    taken = f"{format_count(loop.steps, 'step')} of its loop" + ", in which no model was trained" * (
        not loop.has_trained
    )
    notes = [*report.notes, f"the script's start-up ran, and {taken}; it was then killed"]
    if is_wrapped:
        notes.append("whatever the shell would run after this script was not seen; check that on its own")
    if not processes.DETAILED:
        notes.append("only private memory can be measured on this system, and not its brief peaks")
    return replace(report, notes=tuple(notes))


def _cut_short(run: Run, seen: _Reports, job: MeasuredJob | None, host: Host, here: Host) -> ScriptReport:
    """A run that met a limit of this machine. Any other failure is raised."""
    report = findings.judge(job) if job else None
    needs = job.needs if job else Needs()
    if not outcome.met_a_limit(run, here, needs):
        raise _their_error(run, seen)
    checks = outcome.checks_after(run, host, here, needs)
    ending = checks[0].finding
    found = [one for one in report.findings if one.verdict != Verdict.FITS] if report else []
    found = found or [check.finding for check in checks[1:] if check.is_troubled]
    same = next((one for one in found if one.code == ending.code), None)
    if same:
        message = f"{same.message}\n{ending.message.splitlines()[-1]}"
        ending = replace(same, verdict=worst([same.verdict, ending.verdict]), message=message)
    every: list[Finding] = sorted(
        [ending, *(one for one in found if one is not same)], key=lambda one: -one.verdict.severity
    )
    # What was not measured can only lower these.
    loaders = tuple(LoaderReport(each.survey, each.coverage, Capacity()) for each in report.loaders) if report else ()
    peak = Peak(run.peak.ram, max(run.peak.shm, needs.shm))
    return ScriptReport(tuple(every), peak, target=limits_used(host), loaders=loaders)


def _unfinished(run: Run, seen: _Reports) -> MmaptoolError:
    if run.timed_out:
        doing = f"while {run.step}" if seen.at_first_batch else "before it asked a DataLoader for a batch"
        return MmaptoolError(
            f"the script hangs, or is slow: the time ran out {doing}", "allow more with --timeout SECONDS"
        )
    if seen.at_first_batch:
        return MmaptoolError(
            "the script's DataLoaders gave no batch", "check the paths that it reads, from this folder"
        )
    what = "never read from its DataLoader" if seen.makers else "made no DataLoader"
    hint = f"check sees only torch's DataLoader, so try `mmaptool watch`. Also, {_SEES}"
    return MmaptoolError(f"the command ran to its end, and {what}", hint)


def _their_error(run: Run, seen: _Reports) -> MmaptoolError:
    doing = run.step if seen.at_first_batch or not seen.has_site else "starting up"
    if not run.error:
        return MmaptoolError(
            f"while {doing}, {outcome.symptom(run)}", "no memory limit explains this; fix it and run again"
        )
    frames = [frame[0] for frame in _FRAME.finditer(run.error["traceback"]) if not _NOT_THEIRS.search(frame["file"])]
    lines = [f"your code raised an exception while {doing}", *"\n".join(frames[-3:]).splitlines(), outcome.symptom(run)]
    return MmaptoolError("\n".join(lines), "this is not a memory failure; fix it and run again")
