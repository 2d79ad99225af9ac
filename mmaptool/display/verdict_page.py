"""The page of a verdict, with a chart of each kind of memory over the job's phases."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from mmaptool.display import pages, script
from mmaptool.display.table import Meter, Remark, Table
from mmaptool.display.verdict import describe, remark_on
from mmaptool.fit.judge.costs import Use
from mmaptool.fit.judge.report import Report
from mmaptool.fit.rehearsal.report import ScriptReport
from mmaptool.machine.limits.checks import Check
from mmaptool.shell import quoted
from mmaptool.units import format_size

Part = tuple[str, int, str]  # what takes some memory, how much, and a remark
_LEAST_SHARE = 0.005  # of a peak, for a part of it to be listed


class Bar(NamedTuple):
    phase: str
    size: str
    fraction: float  # of the chart's width
    is_over: bool
    is_peak: bool
    parts: Table | None


class Chart(NamedTuple):
    name: str
    limit: str
    limit_fraction: float | None
    bars: list[Bar]


def save_verdict_page(path: str | os.PathLike[str], report: Report, command: Sequence[str]) -> None:
    pages.save(path, render_verdict(report, title="mmaptool check", command=quoted(*command) if command else ""))


def render_verdict(report: Report, *, title: str | None = None, command: str = "") -> str:
    """Return the page of a report or, without a `title`, the same for a notebook."""
    charts, baseline = [], None
    if isinstance(report, ScriptReport) and report.is_script:
        charts = list(_charts(report))
        baseline = _baseline(report) if report.changes else None
    titles = {"phases": script.PHASES, "baseline": script.BASELINE}
    values = {"text": describe(report), "command": command, "charts": charts, "baseline": baseline, "titles": titles}
    return pages.render("verdict.html", title=title, **values)


def _charts(report: ScriptReport) -> Iterator[Chart]:
    """Yield a chart for RAM, for /dev/shm and for the GPU, but for any of them that the job never uses."""
    limits = {check.name: check for check in report.limits}
    names = [script.phase_name(report, phase) for phase in report.phases]
    on_gpu = [phase.gpu or 0 for phase in report.phases]
    gpu_parts = [(part, size, "") for part, size in script.gpu_parts(report)]
    by_memory = {
        "RAM": [(phase.ram, _parts(phase.ram_uses)) for phase in report.phases],
        "/dev/shm": [(phase.shm, _parts(phase.shm_uses)) for phase in report.phases],
        # The GPU's parts are known only at its one highest peak.
        "GPU memory": [(size, gpu_parts if size == max(on_gpu) else []) for size in on_gpu],
    }
    for name, peaks in by_memory.items():
        if any(size for size, _ in peaks):
            yield _chart(name, limits.get(name), names, peaks)


def _parts(uses: Sequence[Use]) -> list[Part]:
    return [(use.what, use.size, remark_on(use)) for use in sorted(uses, key=lambda use: -use.size)]


def _chart(name: str, limit: Check | None, phases: Sequence[str], peaks: Sequence[tuple[int, list[Part]]]) -> Chart:
    """Return the chart of one kind of memory, on a scale that holds both its limit and its highest peak."""
    room = limit.finding.available if limit else None
    sizes = [size for size, _ in peaks]
    scale, highest = max(*sizes, room or 0), sizes.index(max(sizes))
    bars = []
    for number, (phase, (size, parts)) in enumerate(zip(phases, peaks, strict=True)):
        rows = [
            (what, Meter(share / size), format_size(share), Remark(remark))
            for what, share, remark in parts
            if share > _LEAST_SHARE * size
        ]
        is_over = room is not None and size > room
        table = Table(rows, right=[2]) if rows else None
        bars.append(Bar(phase, format_size(size), size / scale, is_over, number == highest, table))
    if room is None:
        return Chart(name, "no limit is known", None, bars)
    return Chart(name, f"the line marks the limit, {format_size(room)}", room / scale, bars)


def _baseline(report: ScriptReport) -> Table:
    rows: list[tuple[str, ...]] = [("verdict", str(report.baseline_verdict), str(report.verdict), "")]
    for change in report.changes or ():
        rise = (change.after or 0) - (change.before or 0)
        rows.append((change.what, *script.sizes_of(change), ("-" if rise < 0 else "+") + format_size(abs(rise))))
    return Table(rows, header=("", "before", "now", "change"), right=(1, 2, 3))
