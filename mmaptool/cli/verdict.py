"""Shows the answer of plan and dry-run: the verdict, need against room, the fix, and then the detail."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable
from typing import TYPE_CHECKING, NoReturn

import typer

from mmaptool.cli.render import VERDICT_STYLES, bar, console, plain, print_fixes, print_json, print_table
from mmaptool.findings import Code, Finding, Fix, Verdict
from mmaptool.fit.plan.verdict import Report
from mmaptool.fit.plan.workload import Workload
from mmaptool.machine.limits.capacity import Capacity
from mmaptool.machine.limits.checks import Check
from mmaptool.units import MiB, format_count, format_size

if TYPE_CHECKING:
    from rich.text import Text

_KINDS = {"private": "", "shm": "/dev/shm", "shared": "shared", "pinned": "pinned", "kernel": "kernel"}


def answer(report: Report, *, json: bool, strict: bool, summary: Iterable[str] = ()) -> NoReturn:
    """`summary` is the lines under the headline, for a report that has no workload to describe."""
    if json:
        print_json(report.to_dict())
    else:
        _print_report(report, list(summary))
    passing = (Verdict.FITS,) if strict else (Verdict.FITS, Verdict.TIGHT, Verdict.UNKNOWN)
    raise typer.Exit(0 if report.verdict in passing else 1)


def _print_report(report: Report, summary: list[str]) -> None:
    from rich.text import Text

    codes = dict.fromkeys(_label(one) for one in report.findings if one.verdict == report.verdict != Verdict.FITS)
    why = ", ".join(codes) or f"{format_size(report.peak.ram)} of RAM at the peak"
    console().print(Text.assemble((report.verdict.upper(), f"bold {VERDICT_STYLES[report.verdict]}"), f": {why}"))
    summary = [*(_summary(report.workload) if report.workload else ()), *summary]
    if report.capacity:
        summary.append(describe_capacity(report.capacity))
    if any(summary):
        _print_wrapped("  ", filter(None, summary))
    for name, split in report.splits.items():
        _print_wrapped(
            "  ", [f"{name}/ alone: {split.verdict.value}, {format_size(split.peak.ram)} of RAM at the peak"]
        )
    if report.limits:
        print()
        _print_limits(report)
    shown: set[Fix] = set()
    for finding in report.findings:
        print()
        _print_finding(finding, shown)
    if report.fullest:
        print()
        rows = [(format_size(use.size), use.what, _KINDS[use.kind]) for use in report.fullest.uses if use.size >= MiB]
        header = ("predicted" if report.predicted else "RAM", f"at the peak, while {report.fullest.name}", "")
        print_table(rows, header=header, right=[0])
    print()
    _print_alternatives(report)
    for label, remarks in (("note: ", report.notes), ("assumes: ", report.assumptions)):
        for remark in remarks:
            _print_wrapped(label, [remark])


def _summary(work: Workload) -> list[str]:
    data, loader = work.data, work.loader
    workers = f"{format_count(loader.workers, 'worker')} ({loader.start_method})" if loader.workers else "no workers"
    files = f" in {data.files:,} files" * (data.files > 1)
    ranks = f", in each of {loader.ranks} ranks" * (loader.ranks > 1)
    return [
        f"{format_count(data.rows, 'row')}, {format_size(data.size)}{files}, as {work.layout.name}",
        f"{workers}{ranks}; sample {format_size(work.sample_size)}, batch {format_size(work.batch_bytes)}",
    ]


def describe_capacity(capacity: Capacity) -> str:
    workers, size = capacity.max_workers, capacity.max_batch_size
    most = [] if workers is None else [f"num_workers={workers}"]
    most += [] if size is None else [f"batch_size={size}"]
    return f"the most that fit: {', or '.join(most)}" if most else ""


def _print_limits(report: Report) -> None:
    columns = {"needs": {check.name: check.finding.needed for check in (report.predicted or report).limits}}
    if report.predicted:
        columns = {"measured": dict(report.measured), "predicted": columns["needs"]}
    columns["room"] = {check.name: check.finding.available for check in report.limits}
    rows: list[list[str | Text]] = []
    for check in sorted(report.limits, key=_order):
        figures = [check.amount(column[check.name]) if check.name in column else "-" for column in columns.values()]
        verdict = check.finding.verdict
        rows.append([check.name, bar(check.fullness, width=16, style=VERDICT_STYLES[verdict]), *figures, verdict.value])
    print_table(rows, header=["", "", *columns, ""], right=range(2, 2 + len(columns)))


def _order(check: Check) -> tuple[int, bool, bool]:
    return -check.finding.verdict.severity, check.name != "RAM", check.counted


def _label(finding: Finding) -> str:
    """A doubt has no code of its own, and that of running out of RAM would read as a prediction."""
    is_doubt = (finding.code, finding.verdict, finding.needed) == (Code.HOST_OOM_KILL, Verdict.UNKNOWN, None)
    return "not measured" if is_doubt else finding.code


def _print_finding(finding: Finding, shown: set[Fix]) -> None:
    _print_wrapped(f"{_label(finding)}: ", finding.message.split("\n"), style=f"bold {VERDICT_STYLES[finding.verdict]}")
    print_fixes(fix for fix in finding.fixes if fix not in shown)
    shown.update(finding.fixes)


def _print_alternatives(report: Report) -> None:
    if report.workload and report.verdict != Verdict.FITS:
        others = {name: verdict for name, verdict in report.alternatives.items() if name != report.workload.layout.name}
        fitting = [name for name, verdict in others.items() if verdict == Verdict.FITS]
        _print_wrapped("other layouts that fit: ", [", ".join(fitting) or "none"])


def _print_wrapped(label: str, paragraphs: Iterable[str], style: str = "dim") -> None:
    from rich.text import Text

    output, indent = console(), label
    lines = []
    for paragraph in paragraphs:
        wrapper = textwrap.TextWrapper(
            max(output.width, 40), indent, "  ", break_long_words=False, break_on_hyphens=False
        )
        lines += wrapper.wrap(plain(paragraph))
        indent = "  "
    output.print(Text.assemble((label, style), "\n".join(lines).removeprefix(label)))
