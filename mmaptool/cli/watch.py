"""`mmaptool watch`: run a command, and report its memory and why it died."""

from __future__ import annotations

import json
import os
import signal
import sys
import textwrap
from bisect import bisect_left
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import typer

from mmaptool.cli.render import (
    VERDICT_STYLES,
    can_print,
    console,
    plain,
    print_fixes,
    print_json,
    print_table,
    print_warning,
)
from mmaptool.errors import UsageError
from mmaptool.units import format_duration, format_size

if TYPE_CHECKING:
    from mmaptool.diagnosis.watch.watch import WatchReport

# Whatever follows the command's name is the command's own.
SETTINGS = {"context_settings": {"allow_interspersed_args": False}}
CHART_WIDTH = 36
SIZES = {
    "ram": "RAM, not reclaimable",
    "private": "  private",
    "shared": "  shared",
    "shm": "    in /dev/shm",
    "page_tables": "  page tables",
    "file_backed": "page cache, reclaimable",
    "gpu": "GPU, all its users",
}
COUNTS = {"descriptors": "open files", "mappings": "mappings", "processes": "processes"}


def command(
    words: Annotated[list[str] | None, typer.Argument(metavar="COMMAND", help="The command to run, after --.")] = None,
    pid: Annotated[int | None, typer.Option(metavar="N", help="Attach to a running process, until Ctrl-C.")] = None,
    report: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Save the report in this file as JSON, and keep it up to date while the job runs."
        ),
    ] = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print the report as JSON. The command's stdout goes to stderr.")
    ] = False,
) -> None:
    """Run a command; report its peak memory, leaks and why it died.

    Every process of the job is sampled, and each page is counted once. The command keeps its streams, its signals and
    its exit code; warnings and the summary go to stderr.

    Example: mmaptool watch --report memory.json -- python train.py
    """
    from mmaptool.diagnosis.watch.watch import watch_command, watch_process

    if bool(words) == (pid is not None):
        raise UsageError("watch needs either a command or --pid", "mmaptool watch -- python train.py")
    if report:
        _check_writable(report)
    save = partial(_save_atomically, report) if report and _is_replaceable(report) else None
    if pid is None:
        result = watch_command(
            words or (), partial(warn, "watch"), save, stdout=sys.stderr.fileno() if as_json else None
        )
    else:
        result = watch_process(pid, partial(warn, "watch"), save)
    if report:
        _save(result, report)
    if as_json:
        print_json(result.to_dict())
    else:
        print_summary("watch", result, stderr=pid is None)
    exit_as(result)


def exit_as(result: WatchReport) -> NoReturn:
    """Exit with the watched command's own status, so that scripts and schedulers see what they would without us."""
    status = result.status or 0
    if not status and result.stopped_by:
        status = 128 + result.stopped_by
    # Windows's own failures have the top bit set, and Python's exit takes a signed number.
    raise typer.Exit(status - 2**32 if status >= 2**31 else status)


def _check_writable(report: Path) -> None:
    """Raise UsageError if the report cannot be written. That is best learned before a run that may take days."""
    if report.exists():
        is_writable = not report.is_dir() and os.access(report, os.W_OK)
    else:
        is_writable = report.parent.is_dir() and os.access(report.parent, os.W_OK)
    if not is_writable:
        raise UsageError(f"cannot write the report to {report}", "name a file in a folder that exists and is yours")


def _is_replaceable(report: Path) -> bool:
    """Tell whether the report is a plain file that a rename may replace, unlike a pipe or a link like /dev/stdout."""
    return not report.is_symlink() and (report.is_file() or not report.exists())


def _save_atomically(report: Path, result: WatchReport) -> None:
    """Save the report so far by writing it aside and renaming it, so that a kill at any moment leaves it whole."""
    aside = report.with_name(f".{report.name}.{os.getpid()}")
    with suppress(OSError):
        try:
            aside.write_text(json.dumps(result.to_dict()) + "\n", encoding="utf-8")
            aside.replace(report)
        finally:
            aside.unlink(missing_ok=True)


def _save(result: WatchReport, report: Path) -> None:
    """Write the final JSON of `watch --report`. A failure only warns, so that the job's exit code is kept."""
    try:
        report.write_text(json.dumps(result.to_dict(), indent=2) + "\n", encoding="utf-8")
    except OSError as error:
        warn("watch", f"the report could not be written to {report}: {error.strerror}")


def warn(command_name: str, message: str) -> None:
    """Print a warning. A closed stderr must not end the watching."""
    with suppress(OSError, SystemExit):
        print_warning(f"mmaptool {command_name}: {message}")


def print_summary(command_name: str, result: WatchReport, *, stderr: bool) -> None:
    """Print the peaks and the findings. A closed pipe, on which rich exits, must not replace the job's exit code."""
    with suppress(OSError, SystemExit):
        _print_summary(command_name, result, stderr=stderr)


def _print_summary(command_name: str, result: WatchReport, *, stderr: bool) -> None:
    """Print the report that ends `watch` or `run`: how the job ended, its peaks over time, leaks, and any fixes."""
    out = console(stderr=stderr)

    def say(text: str, style: str = "") -> None:
        out.print(textwrap.fill(plain(text), out.width, break_long_words=False, break_on_hyphens=False), style=style)

    out.print(f"\nmmaptool {command_name}: {_ending(result)} after {format_duration(result.seconds)}", style="bold")
    if result.timeline:
        rows = []
        for key, name in (SIZES | COUNTS).items():
            peak = result.peak[key]
            if peak:
                amount = format_size(peak) if key in SIZES else f"{peak:,}"
                rows.append((name, amount, _chart(result.timeline, key, peak)))
        print_table(rows, header=("", "peak", "from start to end"), right=(1,), stderr=stderr)
    for remark in filter(None, (result.remark, _trend(result))):
        say(remark)
    if result.status and not result.findings and not result.remark:
        say("No limit was seen to be near. If it printed an error about memory, `mmaptool explain` can read that.")
    for finding in result.findings:
        out.print()
        say(f"{finding.code}: {finding.message}", VERDICT_STYLES[finding.verdict])
        print_fixes(finding.fixes, stderr=stderr)


def _ending(result: WatchReport) -> str:
    """Say how the watched command ended, for the report's headline, naming the signal behind a code such as 137."""
    if result.status is None:
        return "detached" if result.stopped_by else "the process ended"
    if os.name == "posix" and result.status > 128:
        with suppress(ValueError):
            return f"ended by {signal.Signals(result.status - 128).name} (exit {result.status})"
    return f"exit {result.status:#x}" if result.status >= 2**31 else f"exit {result.status}"


def _trend(result: WatchReport) -> str:
    """Return the sentence in `watch`'s report on whether memory leaked, or on why that cannot be told.

    Leaks that are printed as findings are left out. A large page cache is explained, since it looks like a leak in RSS.
    """
    from mmaptool.diagnosis.watch.postmortem import describe_leak

    if not result.timeline:
        return "It ended before a sample."
    if result.growth is None:
        return "Too short a run, after its start-up, to tell whether anything leaks."
    if result.growth:
        return " ".join(map(describe_leak, result.leaks_without_finding))
    text = "No leak: nothing that it must keep grew steadily."
    cache, ram = result.peak["file_backed"] or 0, result.peak["ram"] or 0
    if cache > ram:
        text += (
            f" The {format_size(cache)} of mapped files counts in RSS, but is page cache that the kernel takes back."
        )
    return text


def _chart(timeline: list[dict[str, Any]], key: str, peak: int) -> str:
    """Draw one measure, such as RAM, over the run as a sparkline, so that `watch` shows growth at a glance.

    Each character is the highest value in a slice of time. A slice without a sample repeats the one before.
    """
    marks = "▁▂▃▄▅▆▇█" if can_print("▁▂▃▄▅▆▇█") else "_.,:-=+#"
    times, chart = [point["seconds"] for point in timeline], ""
    edges = [bisect_left(times, times[-1] * column / (CHART_WIDTH - 1)) for column in range(CHART_WIDTH)]
    for start, stop in zip(edges, [*edges[1:], len(times)], strict=True):
        points = timeline[start:stop] or [timeline[max(start - 1, 0)]]
        value = max(point[key] or 0 for point in points)
        chart += marks[round(value / peak * (len(marks) - 1))]
    return chart
