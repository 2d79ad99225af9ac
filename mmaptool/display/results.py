"""What `print` and a notebook show for each kind of result. Each loads only its own wording."""

from __future__ import annotations

import html
from typing import TYPE_CHECKING, cast

from mmaptool.conversion.report import Conversion
from mmaptool.display.table import plain
from mmaptool.displayed import Displayed
from mmaptool.machine.system.facts import Host
from mmaptool.reading.dataset import Dataset
from mmaptool.units import format_count

if TYPE_CHECKING:
    from mmaptool.fit.judge.report import Report

_FIELDS_PRINTED = 20


def summary_of(result: Displayed) -> str:
    """Return the few lines that `print` shows."""
    if isinstance(result, Dataset):
        lines = _dataset_lines(result)
    elif isinstance(result, Conversion):
        from mmaptool.display import conversion

        lines = [conversion.headline(result), *_aligned(conversion.field_rows(result)), *conversion.remarks(result)]
    elif isinstance(result, Host):
        from mmaptool.display import host

        text = host.describe(result)
        lines = [text.headline, *text.conclusions]
    else:
        lines = _verdict_lines(cast("Report", result))
    return "\n".join(map(plain, lines))


def _dataset_lines(dataset: Dataset) -> list[str]:
    from mmaptool.display.data import field_rows

    storage = dataset._own_storage()
    if storage.origin is None:
        return [repr(dataset)]
    specs = [reader.spec for reader in storage.readers.values()]
    rows = field_rows(specs[:_FIELDS_PRINTED], {})
    lines = [f"{format_count(len(dataset), 'row')} of {format_count(len(specs), 'field')}", *_aligned(rows)]
    return lines if len(rows) == len(specs) else [*lines, "  ..."]


def _aligned(fields: list[tuple[str, str, str]]) -> list[str]:
    """Return a line for each field's name, type and notes, in columns."""
    name_width, type_width = (max(len(row[column]) for row in fields) for column in (0, 1))
    return [f"  {name:{name_width}}  {kind:{type_width}}  {notes}".rstrip() for name, kind, notes in fields]


def _verdict_lines(report: Report) -> list[str]:
    """Return the verdict, and each finding with its first fix."""
    from mmaptool.display.verdict import describe

    text = describe(report)
    lines = [f"{text.verdict.upper()}: {text.reason}"]
    for finding in text.findings:
        lines.append(f"{finding.label}: {'; '.join(finding.paragraphs)}")
        lines += [f"  {fix.label}: {fix.text}" for fix in finding.fixes[:1]]
    return lines


def fragment_of(result: Displayed) -> str:
    """Return the HTML that a notebook shows."""
    if isinstance(result, Dataset):
        from mmaptool.display.data_page import render_dataset

        return render_dataset(result)
    if isinstance(result, Conversion):
        return f"<pre>{html.escape(summary_of(result))}</pre>"
    if isinstance(result, Host):
        from mmaptool.display import host, pages

        return pages.render("host.html", title=None, text=host.describe(result))
    from mmaptool.display.verdict_page import render_verdict

    return render_verdict(cast("Report", result))
