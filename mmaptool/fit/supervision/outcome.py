"""What a supervised run says about the host's limits."""

from __future__ import annotations

import re
import signal
from dataclasses import asdict, replace
from operator import attrgetter

from mmaptool.diagnosis.logs.explain import possible_causes
from mmaptool.findings import Code, Finding, Fix, Verdict
from mmaptool.fit.supervision.supervisor import Run
from mmaptool.machine.limits import fixes
from mmaptool.machine.limits.checks import Check, blame, check_limits
from mmaptool.machine.limits.needs import Needs
from mmaptool.machine.system import processes
from mmaptool.machine.system.facts import Host
from mmaptool.units import format_size


def checks_after(run: Run, host: Host, here: Host, predicted: Needs, ranks: int = 1) -> list[Check]:
    """Set each limit of `host` against what was measured `here`. If the run ended on one, that one comes first.

    A run that ended early measured only part, and another system counts otherwise, so the prediction stands in.
    """
    measured = _measurements(run)
    if not (run.finished and processes.DETAILED and (host.platform, host.has_gpu) == (here.platform, here.has_gpu)):
        measured = {name: max(amount, getattr(predicted, name)) for name, amount in measured.items()}
    needs = replace(predicted, **measured)
    checks = check_limits(needs, host, ranks)
    blamed = None if run.finished else _failed_check(run, host, checks, check_limits(needs, here, ranks))
    return checks if blamed is None else [blamed, *(check for check in checks if check.name != blamed.name)]


def met_a_limit(run: Run, here: Host, predicted: Needs) -> bool:
    """Say whether a limit explains why the run did not finish."""
    measured = {name: max(amount, getattr(predicted, name)) for name, amount in _measurements(run).items()}
    return _code(run, check_limits(replace(predicted, **measured), here)) is not None


def measured_by_limit(run: Run, host: Host) -> dict[str, int | None]:
    checks = check_limits(Needs(**_measurements(run)), host)
    return {check.name: check.finding.needed for check in checks if processes.DETAILED or check.name == "RAM"}


def _measurements(run: Run) -> dict[str, int]:
    return asdict(run.peak) if processes.DETAILED else {"ram": run.peak.ram}


def symptom(run: Run) -> str:
    """Say how a run failed, in one line."""
    if run.error:
        # A worker's exception arrives with its traceback in the text, and its own words last.
        last = (run.error["text"].partition("\nhint: ")[0].strip().splitlines() or [""])[-1]
        return last if re.match(r"[\w.]+Error: ", last) else f"{run.error['type']}: {last}".removesuffix(": ")
    if run.returncode and -run.returncode in set(signal.Signals):
        return f"the process was ended by signal {signal.Signals(-run.returncode).name}"
    return ": ".join([f"the process ended with status {run.returncode}", *run.output[-1:]])


def _failed_check(run: Run, host: Host, checks: list[Check], own: list[Check]) -> Check | None:
    """`own` is the same needs against the machine that the run was on."""
    code = _code(run, own)
    if code is None:
        return None
    fallback = Check(code.value, Finding(code, Verdict.FAILS, "", fixes=fixes.fixes_for(code, host)))
    check, met = (
        max((check for check in each if check.finding.code == code), key=attrgetter("fullness"), default=fallback)
        for each in (checks, own)
    )
    verdict, expected, raising = Verdict.FAILS, check.finding.verdict, check.finding.fixes
    progress = f"while {run.step}, with {format_size(run.peak.ram)} of RAM in use"
    if run.timed_out:
        happened = f"the time limit was reached {progress}"
    elif run.stopped:
        # Stopping just short of the limit, or short of swap, is what a tight fit looks like.
        verdict = expected if expected == Verdict.TIGHT else Verdict.FAILS
        wanted = f" for the next {format_size(run.stopped['wanted'])}" if run.stopped["wanted"] else ""
        happened = f"stopped {progress}: {format_size(run.stopped['room'])} of {met.name} was left{wanted}"
    else:
        happened = f"failed {progress}: {symptom(run)}"
    has_more = met is not fallback and (
        check is fallback or (check.finding.available or 0) > (met.finding.available or 0)
    )
    if (run.timed_out or has_more) and (check is fallback or expected != Verdict.FAILS):
        verdict = Verdict.UNKNOWN
        if not run.timed_out:
            happened = f"this machine has less than the target, and the run {happened}"
        raising = (Fix("allow more time with --timeout" if run.timed_out else "try it on a machine like the target"),)
    message = f"{check.finding.message}\n{happened}" if expected != Verdict.FITS and check.finding.message else happened
    finding = replace(check.finding, verdict=verdict, message=message, fixes=raising)
    return replace(check, finding=finding, settable=check.settable or verdict == Verdict.UNKNOWN)


def _code(run: Run, checks: list[Check]) -> Code | None:
    if run.timed_out:
        return Code.HOST_OOM_KILL
    if run.stopped:
        return Code(run.stopped["code"])
    causes = possible_causes("\n".join([*([run.error["traceback"]] if run.error else run.output), symptom(run)]))
    # The run writes nothing but a sparse file, so a full device is /dev/shm wherever the words allow it.
    return blame(Code.SHM_FULL if causes[:2] == [Code.DISK_FULL, Code.SHM_FULL] else next(iter(causes), None), checks)
