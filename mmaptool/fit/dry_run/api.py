"""`mmaptool dry-run`: tries a plan out."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from typing import Any

from mmaptool.errors import MmaptoolError, UsageError
from mmaptool.findings import Verdict
from mmaptool.fit.plan import demand, verdict
from mmaptool.fit.plan.footprint import predict
from mmaptool.fit.plan.verdict import Peak, Report
from mmaptool.fit.supervision import outcome
from mmaptool.fit.supervision.supervisor import DEFAULT_TIMEOUT, python_module, supervise
from mmaptool.machine.system import processes
from mmaptool.machine.system.facts import Host

MOST_PROCESSES = 1024


def dry_run(
    planned: Report,
    host: Host,
    here: Host,
    *,
    source: Mapping[str, Any] | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    on_step: Callable[[str], None] = lambda _: None,
) -> Report:
    """Run `here` what was planned for `host`. `source` holds the arguments for `mmaptool.open`."""
    work = planned.workload
    assert work
    if planned.cache:
        raise UsageError("a dry run reads only local files", "use `mmaptool plan`, or `mmaptool copy` the data here")
    if work.data.damage:
        return replace(planned, notes=(*planned.notes, "nothing was run, since the data is damaged"))
    if (count := work.loader.ranks * (work.loader.workers + 1)) > MOST_PROCESSES:
        raise UsageError(f"a dry run starts at most {MOST_PROCESSES} processes, not {count:,}", "use `mmaptool plan`")
    task = {"workload": asdict(work), "source": source, "torch_size": demand.torch_process(host)}
    task["pinned"] = predict(work.with_loader(ranks=1), host).pinned
    run = supervise(
        python_module("mmaptool.fit.dry_run.stand_in"), task, timeout=timeout, ranks=work.loader.ranks, on_step=on_step
    )
    checks = outcome.checks_after(run, host, here, predict(work, host), work.loader.ranks)
    findings = verdict.findings(work, host, checks)
    is_explained = run.finished or outcome.met_a_limit(run, here, predict(work, host))
    if not is_explained and all(one.verdict != Verdict.FAILS for one in findings):
        raise MmaptoolError(
            f"the dry run could not go on while {run.step}: {outcome.symptom(run)}",
            "no memory limit explains this; `mmaptool plan` answers without running anything",
        )
    notes = [*dict.fromkeys(event["note"] for event in run.events if "note" in event), *planned.notes]
    if not processes.DETAILED:
        notes.append("only private memory can be measured on this system, so the margins come from the prediction")
    return replace(
        planned,
        findings=findings,
        peak=Peak(run.peak.ram, run.peak.shm),
        limits=tuple(checks),
        notes=tuple(notes),
        predicted=planned,
        measured=outcome.measured_by_limit(run, host),
    )
