"""Sets a job against each limit of its host. An assumption alone never fails it."""

from __future__ import annotations

from mmaptool.findings import Code, Verdict, worst
from mmaptool.fit.judge.costs import Costs, Footprint, Memory
from mmaptool.fit.judge.job import Job
from mmaptool.fit.judge.needs import needs, phases
from mmaptool.machine.limits.checks import Check, check_limits
from mmaptool.machine.system.facts import Host


def assess(job: Job) -> list[Check]:
    """Return every limit that applies. One that is passed only with what is assumed is tight."""
    costs, host = job.costs, job.host
    checks = check_limits(needs(costs, host), host, costs.ranks)
    if not any(map(fails, checks)):
        return checks
    certain = {check.name: check for check in check_limits(needs(costs, host, with_assumed=False), host, costs.ranks)}
    return [_excused(check, certain.get(check.name), costs, host) for check in checks]


def fails(check: Check) -> bool:
    return check.finding.verdict == Verdict.FAILS


def _excused(check: Check, certain: Check | None, costs: Costs, host: Host) -> Check:
    if not fails(check) or (certain and fails(certain)):
        return check
    verdict = worst([Verdict.TIGHT, certain.finding.verdict]) if certain else Verdict.TIGHT
    assumed = (check.finding.needed or 0) - (certain.finding.needed or 0 if certain else 0)
    names = ", ".join(_assumed(check.finding.code, costs, host))
    return check.judged(verdict, f"; but {check.amount(assumed)} of that is assumed ({names}), so it may fit")


def _assumed(code: Code, costs: Costs, host: Host) -> list[str]:
    """Name what is assumed of the need for a limit."""
    if code == Code.GPU_OOM:
        return ["CUDA's context"]
    has_libraries = any(
        stage.assumed != Footprint() or any(loader.assumed != Footprint() for loader in stage.loaders)
        for stage in costs.stages
    )
    names = ["CUDA's libraries"] if has_libraries and code in (Code.ADDRESS_SPACE, Code.COMMIT_LIMIT) else []
    kinds: tuple[Memory, ...] = ("private", "shm", "shared", "pinned", "kernel")
    if code in (Code.SHM_FULL, Code.OPEN_FILES, Code.MAP_COUNT, Code.ADDRESS_SPACE, Code.COMMIT_LIMIT):
        kinds = ("shm", "shared")
    for phase in phases(costs, host):
        names += [use.what for use in phase.uses if use.is_assumed and use.kind in kinds]
    return list(dict.fromkeys(names)) or ["CUDA's context"]
