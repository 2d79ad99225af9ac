"""The wording of the answer of `plan`, `dry-run` and `check`: the verdict, need against room, and the fixes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mmaptool.display.capacity import describe_capacity
from mmaptool.display.table import Cell, Meter, Table
from mmaptool.findings import Code, Finding, Fix, Verdict
from mmaptool.fit.judge.costs import Phase, Use
from mmaptool.fit.judge.cures import TriedFix
from mmaptool.fit.judge.job import LoaderSetting
from mmaptool.fit.judge.report import Report
from mmaptool.fit.plan.verdict import PlanReport
from mmaptool.machine.limits.checks import Check
from mmaptool.units import MiB, format_count, format_size

_KINDS = {"private": "", "shm": "/dev/shm", "shared": "shared", "pinned": "pinned", "kernel": "kernel"}


class FixText(NamedTuple):
    label: str  # "fix" for the first, and "or" for the others
    text: str
    change: str  # The text is this and then the result, which only a fix that was tried has.
    result: str


class FindingText(NamedTuple):
    label: str
    verdict: Verdict
    paragraphs: list[str]
    fixes: list[FixText]


@dataclass(frozen=True)
class VerdictText:
    """A VerdictText is a report in words, in the order in which it is shown."""

    verdict: Verdict
    reason: str
    summary: Sequence[str]  # what was judged. A line that starts with "- " belongs to the one before it.
    limits: Table | None
    findings: Sequence[FindingText]
    uses: Table | None
    listings: Sequence[tuple[str, Sequence[str]]]  # each with its title
    files: Sequence[str]
    remarks: Sequence[tuple[str, str]]  # each with its label, such as "note"


def describe(report: Report) -> VerdictText:
    """Put a report into words."""
    plan = report if isinstance(report, PlanReport) else None
    summary, listings, files = ([*_summary(plan)], [], []) if plan else _of_script(report)
    return VerdictText(
        report.verdict,
        _reason(report),
        list(filter(None, summary)),
        _limits(report, plan) if report.limits else None,
        list(_findings(report)),
        _uses(report.fullest, "predicted" if plan and plan.predicted else "RAM") if report.fullest else None,
        listings,
        files,
        list(_remarks(report, plan)),
    )


def _of_script(report: Report) -> tuple[list[str], list[tuple[str, list[str]]], list[str]]:
    """Return the summary, the listings and the files of a report that is no plan. A plan never loads this code."""
    from mmaptool.display import script
    from mmaptool.fit.rehearsal.report import ScriptReport

    assert isinstance(report, ScriptReport)
    if not report.is_script:
        return [*script.summary(report)], [], []
    return [*script.summary(report)], [*script.listings(report)], [*script.touched_files(report)]


def _reason(report: Report) -> str:
    """Return what follows the verdict: the codes of the findings that decided it, or the peak if the job fits."""
    if report.verdict == Verdict.FITS:
        return f"{format_size(report.peak.ram)} of RAM at the peak"
    return ", ".join(dict.fromkeys(_label(each) for each in report.findings if each.verdict == report.verdict))


def _summary(plan: PlanReport) -> Iterator[str]:
    """Yield the lines under a plan's verdict that restate its data and loader, so that the user sees what was judged.

    They also give the most workers and the largest batch that would fit, and each split's own verdict.
    """
    work = plan.workload
    data, loader = work.data, work.loader
    files = f" in {data.files:,} files" if data.files > 1 else ""
    yield f"{format_count(data.rows, 'row')}, {format_size(data.size)}{files}, as {work.layout.name}"
    workers = f"{format_count(loader.workers, 'worker')} ({loader.start_method})" if loader.workers else "no workers"
    ranks = f", in each of {loader.ranks} ranks" if loader.ranks > 1 else ""
    yield f"{workers}{ranks}; sample {format_size(work.sample_size)}, batch {format_size(work.batch_bytes)}"
    yield describe_capacity(plan.capacity, LoaderSetting(loader.workers, loader.batch_size, work.samples))
    for name, split in plan.splits.items():
        yield f"{name}/ alone: {split.verdict.value}, {format_size(split.peak.ram)} of RAM at the peak"


def _limits(report: Report, plan: PlanReport | None) -> Table:
    """Return the table behind a verdict: what the job needs of each limit, such as RAM, beside what is available.

    A dry run's shows both the measured need and the predicted one.
    """
    if plan and plan.predicted:
        predicted = {check.name: check.finding.needed for check in plan.predicted.limits}
        columns = {"measured": dict(plan.measured), "predicted": predicted}
    else:
        columns = {"needs": {check.name: check.finding.needed for check in report.limits}}
    columns["room"] = {check.name: check.finding.available for check in report.limits}
    rows: list[list[Cell]] = []
    for check in sorted(report.limits, key=_order):
        figures = [check.amount(column[check.name]) if check.name in column else "-" for column in columns.values()]
        verdict = check.finding.verdict.value
        rows.append([check.name, Meter(check.fullness, verdict), *figures, verdict])
    return Table(rows, header=["", "", *columns, ""], right=range(2, 2 + len(columns)))


def _order(check: Check) -> tuple[int, bool, bool]:
    """Return the key that sorts limits: the worst first, and then RAM, other sizes, and counts."""
    return -check.finding.verdict.severity, check.name != "RAM", check.counted


def _uses(phase: Phase, heading: str) -> Table:
    """Return what takes the memory at the job's peak, down to a MiB, so that the user sees what to cut."""
    rows = [(format_size(use.size), use.what, remark_on(use)) for use in phase.uses if use.size >= MiB]
    return Table(rows, header=(heading, f"at the peak, while {phase.name}", ""), right=[0])


def remark_on(use: Use) -> str:
    """Say where some memory lies, unless it is a process's own, and whether its size is only assumed."""
    return ", ".join(filter(None, [_KINDS[use.kind], "assumed" if use.is_assumed else ""]))


def _findings(report: Report) -> Iterator[FindingText]:
    """Yield each finding with those of its fixes that no earlier finding has shown."""
    shown: set[str] = set()
    for finding in report.findings:
        new = [fix for fix in finding.fixes if _change(fix) not in shown]
        fixes = [
            FixText("or" if number else "fix", fix.text, _change(fix), fix.result if isinstance(fix, TriedFix) else "")
            for number, fix in enumerate(new)
        ]
        yield FindingText(_label(finding), finding.verdict, finding.message.split("\n"), fixes)
        shown.update(map(_change, finding.fixes))


def _label(finding: Finding) -> str:
    """Return the word that a finding is printed under, which is usually its code.

    Doubts and harmless growth have no code of their own, and that of running out of RAM would read as a prediction.
    """
    if finding.code == Code.HOST_OOM_KILL:
        if finding.verdict == Verdict.FITS:
            return "growth"
        if finding.verdict == Verdict.UNKNOWN and finding.needed is None:
            return "not measured"
    return finding.code


def _change(fix: Fix) -> str:
    """Return what the fix changes, without its result: one change may cure several limits, with a figure for each."""
    return fix.change if isinstance(fix, TriedFix) else fix.text


def _remarks(report: Report, plan: PlanReport | None) -> Iterator[tuple[str, str]]:
    """Yield the last lines of a report: the other layouts that would fit, the notes, and the assumptions."""
    if plan and plan.verdict != Verdict.FITS:
        others = {name: verdict for name, verdict in plan.alternatives.items() if name != plan.workload.layout.name}
        fitting = [name for name, verdict in others.items() if verdict == Verdict.FITS]
        yield "other layouts that fit", ", ".join(fitting) or "none"
    yield from (("note", note) for note in report.notes)
    yield from (("assumes", assumption) for assumption in report.assumptions)
