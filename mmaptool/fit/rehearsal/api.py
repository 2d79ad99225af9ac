"""`mmaptool.check` says whether the user's own training command fits a host."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any, NoReturn

from mmaptool.errors import UsageError
from mmaptool.fit.containment.permissions import Permissions
from mmaptool.fit.plan.workload import check_count
from mmaptool.fit.rehearsal import saved
from mmaptool.fit.rehearsal.baseline import changes
from mmaptool.fit.rehearsal.ending import with_limit_met
from mmaptool.fit.rehearsal.gpu_choice import model_of, stand_ins_needed
from mmaptool.fit.rehearsal.job import MeasuredJob
from mmaptool.fit.rehearsal.measurement import Measurement
from mmaptool.fit.rehearsal.rehearse import Attempt, rehearse
from mmaptool.fit.rehearsal.report import ScriptReport, judge
from mmaptool.fit.rehearsal.variant import measured_loaders
from mmaptool.machine.limits.machine import choose_start_method, machine
from mmaptool.machine.system.facts import Host

Path = str | os.PathLike[str]
Size = str | int

_GREATEST_SCALE = 10**9


def check(
    command: Sequence[Path] = (),
    *,
    memory: Size | None = None,
    shm_size: Size | None = None,
    gpu: str | None = None,
    gpu_memory: Size | None = None,
    platform: str | None = None,
    host: Host | Mapping[str, Any] | Path | None = None,
    target: Path | None = None,
    cpus: int | None = None,
    ranks: int | None = None,
    epochs: int | None = None,
    data_scale: float = 1,
    timeout: float | None = None,
    full: bool = False,
    allow_write: Path | Iterable[Path] = (),
    allow_network: bool = False,
    uncontained: bool = False,
    save: Path | None = None,
    from_file: Path | None = None,
    baseline: Path | None = None,
    html: Path | None = None,
    stdout: int = 1,
    on_progress: Callable[[str], None] = lambda _: None,
    **unknown: NoReturn,  # a type checker refuses any, and so does the first line below
) -> ScriptReport:
    """Rehearse the command here, or read its measurement `from_file`, and judge it for this host or the one given.

    The keywords are the options of `mmaptool check`, and the result's `to_dict()` is that command's JSON. The
    command's own output goes to the descriptor `stdout`, and `on_progress` is told of each phase as it begins.
    """
    if unknown:
        hint = "see `mmaptool check --help`; --from is from_file, and for --strict use the result's verdict"
        raise UsageError(f"check has no option {next(iter(unknown))!r}", hint)
    words = _check_options(command, from_file, ranks, epochs, data_scale, timeout)
    limits: dict[str, Any] = {
        "memory": memory,
        "shm_size": shm_size,
        "gpu": gpu,
        "gpu_memory": gpu_memory,
        "platform": platform,
        "cpus": cpus,
    }
    here = machine()

    def job_of(measurement: Measurement) -> MeasuredJob:
        """Return the measured job on the target, whose limits may depend on how many ranks the command started."""
        count = ranks or measurement.ranks
        base = here if host is None and target is None else host
        judged = machine(base, target=target, ranks=count, **limits)
        return MeasuredJob(measurement, measured_loaders(measurement, data_scale), judged, count, epochs, data_scale)

    there = machine(host, target=target, ranks=ranks or 1, **limits)
    shows_cores = cpus is not None or host is not None or bool(there.target and there.target.cpus)
    earlier = None if baseline is None else saved.load(baseline)
    if save is not None:
        saved.check_writable(save)
    if html is not None:
        from mmaptool.display import pages, verdict_page

        pages.check_destination(html)
    if from_file is not None:
        measurement, run = saved.load(from_file), None
    else:
        attempt = Attempt(
            Permissions(_folders(allow_write), allow_network, uncontained),
            start_method=choose_start_method(None, there) if host or there.platform != here.platform else None,
            only_spawn=there.platform == "windows",
            cpus=_cores_to_show(there, cpus) if shows_cores else None,
            stands_in_for_gpus=stand_ins_needed(there, here),
            gpu=model_of(there),
            full=full,
        )
        measurement, run = rehearse(words, attempt, here, timeout=timeout, stdout=stdout, on_progress=on_progress)
    if save is not None:
        saved.save(measurement, save)
    if from_file is not None:
        measurement = _for_another_machine(measurement, there, shows_cores=shows_cores)
    job = job_of(measurement)
    report = judge(job)
    if run is not None:
        report = with_limit_met(report, job, run, here)
    if earlier is not None:
        before = judge(job_of(earlier))
        report = replace(report, changes=changes(before, report), baseline_verdict=before.verdict)
    if html is not None:
        verdict_page.save_verdict_page(html, report, words)
    return report


def _cores_to_show(there: Host, cpus: int | None) -> int | None:
    """Return the cores that the script is told of: those that --cpus or --target allow, or else all the host's."""
    if (cpus or there.target) and there.usable_cores:
        return there.usable_cores
    return there.cpus


def _check_options(
    command: Sequence[Path],
    from_file: Path | None,
    ranks: int | None,
    epochs: int | None,
    data_scale: float,
    timeout: float | None,
) -> list[str]:
    """Raise UsageError for any option that makes no sense, and return the command's words as text."""
    if isinstance(command, str | os.PathLike):
        raise UsageError("the command must be a list of words", 'write it as ["python", "train.py"]')
    if bool(command) == (from_file is not None):
        cause = "--from judges a saved measurement, and runs no command" if command else "there is no command to check"
        raise UsageError(cause, "give either a command, as in -- python train.py, or --from FILE")
    for name, count in (("ranks", ranks), ("epochs", epochs)):
        if count is not None:
            check_count(name, count, 1)
    if not (isinstance(data_scale, Real) and 0 < data_scale <= _GREATEST_SCALE):
        raise UsageError(f"--data-scale is {data_scale!r}", "give the target's rows over those here, such as 100")
    if timeout is not None and not (isinstance(timeout, Real) and 0 < timeout <= math.inf):
        raise UsageError(f"--timeout is {timeout!r}", "give a number of seconds above 0")
    return [str(word) for word in command]


def _folders(paths: Path | Iterable[Path]) -> tuple[str, ...]:
    """Return one path, or several, as a tuple of strings."""
    if isinstance(paths, str | os.PathLike):
        paths = [paths]
    return tuple(os.fspath(path) for path in paths)


def _for_another_machine(measurement: Measurement, there: Host, *, shows_cores: bool) -> Measurement:
    """Return a saved measurement with a doubt added for each way in which the target is unlike where it was made.

    `check --from` runs nothing, and a script that sees other cores, or spawns its workers where they were forked, may
    do what was never measured.
    """
    unseen, remedies = list(measurement.unseen), list(measurement.remedies)
    surveys = [survey for loader in measurement.loaders for survey in loader.surveys[:1] if survey.workers]
    cores = there.usable_cores or there.cpus
    if shows_cores and measurement.asks_for_cores and cores != measurement.cpus:
        unseen.append(f"the script asks how many cores there are, and was told {measurement.cpus}, not {cores}")
    if there.platform != "linux" and any(not survey.pickles for survey in surveys):
        unseen.append(f"its workers were forked, and {there.platform} spawns them")
    if len(unseen) > len(measurement.unseen):
        remedies.append("rehearse it for this target: give the command in place of --from")
    return replace(measurement, unseen=unseen, remedies=remedies)
