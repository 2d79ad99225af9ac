"""Printing the answer of plan, dry-run and check."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable
from typing import NoReturn

import typer

from mmaptool.cli.render import VERDICT_STYLES, console, draw_table, plain, print_json
from mmaptool.display.verdict import FixText, VerdictText, describe
from mmaptool.findings import Verdict
from mmaptool.fit.judge.report import Report


def answer(report: Report, *, json: bool, strict: bool) -> NoReturn:
    """End `plan`, `dry-run` or `check`: print the report, and exit 0 if the job fits or 1 if not, for scripts and CI.

    With `strict`, a tight or unknown verdict exits 1 too.
    """
    if json:
        print_json(report.to_dict())
    else:
        _print_report(describe(report))
    passing = (Verdict.FITS,) if strict else (Verdict.FITS, Verdict.TIGHT, Verdict.UNKNOWN)
    raise typer.Exit(0 if report.verdict in passing else 1)


def _print_report(text: VerdictText) -> None:
    """Print the report for a person, from the verdict down to the assumptions."""
    from rich.text import Text

    console().print(Text.assemble((text.verdict.upper(), f"bold {VERDICT_STYLES[text.verdict]}"), f": {text.reason}"))
    if text.summary:
        _print_wrapped("  ", text.summary)
    if text.limits:
        print()
        draw_table(text.limits, meter_width=16)
    for finding in text.findings:
        print()
        _print_wrapped(f"{finding.label}: ", finding.paragraphs, style=f"bold {VERDICT_STYLES[finding.verdict]}")
        for fix in finding.fixes:
            _print_fix(fix)
    if text.uses:
        print()
        draw_table(text.uses)
    if text.listings:
        print()
    for title, items in text.listings:
        _print_wrapped("", [f"{title}:"])
        for item in items:
            _print_wrapped("  ", [item])
    for line in text.files:
        _print_wrapped("", [line])
    print()
    for label, remark in text.remarks:
        _print_wrapped(f"{label}: ", [remark])


def _print_fix(fix: FixText) -> None:
    """Print a fix. It may hold a command, so it is never wrapped; only its result moves to the next line."""
    from rich.text import Text

    output, label, text = console(), f"{fix.label:>5}: ", plain(fix.text)
    if fix.result and len(label + text) > output.width:
        text = plain(fix.change) + "\n" + " " * len(label) + plain(fix.result)
    output.print(Text.assemble((label, "bold cyan"), text))


def _print_wrapped(label: str, paragraphs: Iterable[str], style: str = "dim") -> None:
    """Print one entry of a verdict's report, such as `note: ...`, wrapped to the terminal with a hanging indent."""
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
