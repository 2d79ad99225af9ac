"""The wording of what a conversion wrote, or would write."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from mmaptool.units import format_count, format_size

if TYPE_CHECKING:
    from mmaptool.conversion.report import Account, Conversion, DiskRoom
    from mmaptool.store.schema import FieldSpec

_FIELDS_SHOWN = 40
_NAMES_SHOWN = 4
_VERBS = {
    "converted": "Wrote",
    "appended": "Appended to",
    "added": "Added fields to",
    "unchanged": "Up to date:",
    "rebuilt": "Rebuilt the manifest of",
    "planned": "Would write",
}


def headline(result: Conversion) -> str:
    """Return the first line, such as "Wrote out: 100 rows, 928 B in 1 shard"."""
    size = f"{format_count(result.rows, 'row')}, {format_size(result.bytes)} in {format_count(result.shards, 'shard')}"
    total = "now " if result.status == "appended" else _about(result)
    return f"{_VERBS[result.status]} {result.output}: {total}{size}"


def field_rows(result: Conversion) -> list[tuple[str, str, str]]:
    """Return the name, the type and the notes of each of the first fields."""
    return [(spec.name, str(spec), _labels(spec)) for spec in result.fields[:_FIELDS_SHOWN]]


def remarks(result: Conversion) -> Iterator[str]:
    """Yield the lines below the fields: the splits, the account, and for a dry run the room on the disk."""
    if len(result.fields) > _FIELDS_SHOWN:
        yield f"  and {len(result.fields) - _FIELDS_SHOWN:,} more fields; --json lists them all"
    if result.splits:
        yield "Splits: " + ", ".join(f"{name} {_about(result)}{rows:,}" for name, rows in result.splits.items())
    if result.account:
        yield from _account_lines(result.account)
    if result.disk:
        needs = f"{_about(result)}{format_size(result.disk.needed)} of {format_size(result.disk.free)} free"
        yield f"Disk: needs {needs}; {_disk_verdict(result.disk)}"


def _about(result: Conversion) -> str:
    return "" if result.exact else "about "


def _disk_verdict(disk: DiskRoom) -> str:
    if disk.needed <= disk.free:
        return "it fits"
    return "it may not fit" if disk.fits else "it does not fit"


def _account_lines(account: Account) -> Iterator[str]:
    """Yield the lines after a conversion that say what was read, left out or filled in, so that no loss is unseen."""
    rows = f"Read {format_count(account.rows_read, 'row')}, wrote {account.rows_written:,}"
    if account.tokens is not None:
        rows += f", with {format_count(account.tokens, 'token')}"
    lost = {
        "blank row": account.blank_rows,
        "bad row": account.bad_rows,
        "bad file": account.bad_files,
        "unlabelled file": account.unlabelled_files,
    }
    left_out = ", ".join(format_count(count, noun) for noun, count in lost.items() if count)
    yield f"{rows}; left out {left_out}" if left_out else rows
    if account.columns_left_out:
        yield f"Columns left out: {_some(account.columns_left_out)}"
    if account.files_left_out:
        yield f"Files left out: {_some(account.files_left_out)}"
    for title, counts in (
        ("Cells filled", account.cells_filled),
        ("Unknown categories or ids", account.unknown_categories),
        ("Rows truncated", account.rows_truncated),
        ("NaN values", account.nan_values),
        ("Infinite values", account.infinite_values),
    ):
        if counts:
            yield f"{title}: {_some([f'{count:,} in {name}' for name, count in counts.items()])}"


def _some(names: Sequence[str]) -> str:
    """Join names with commas, leaving out the middle of a long list."""
    return ", ".join(names if len(names) <= _NAMES_SHOWN else [*names[: _NAMES_SHOWN - 1], "...", names[-1]])


def _labels(spec: FieldSpec) -> str:
    """Return a few of a field's column or category names, to print beside its type after a conversion."""
    if spec.columns:
        return f"columns: {_some(spec.columns)}"
    return f"categories: {_some(spec.categories)}" if spec.categories else ""
