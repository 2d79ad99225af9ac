"""The wording of what a dataset or a file holds."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any

from mmaptool.units import format_count, format_size

if TYPE_CHECKING:
    from mmaptool.inputs.describe import Summary
    from mmaptool.store.schema import FieldSpec

FIELDS_SHOWN = 100
_NAMES_SHOWN = 5


def headline(summary: Summary) -> str:
    """Return the first line of the output, such as "npy: 100 rows, 928 B in 1 file"."""
    if summary.rows is not None:
        rows = format_count(summary.rows, "row")
    elif "lengths" in summary.details:
        rows = "members of unequal length"
    else:
        rows = "rows not counted (--stats counts them)"
    is_dataset = summary.format == "dataset"
    pieces = format_count(summary.shards, "shard") if is_dataset else format_count(len(summary.files), "file")
    return f"{summary.format}: {rows}, {format_size(summary.bytes)} in {pieces}"


def field_rows(fields: Sequence[FieldSpec], lengths: Mapping[str, int]) -> list[tuple[str, str, str]]:
    """Return the name, the type and the notes of each of the first fields. `lengths` has any row counts that differ."""
    return [(spec.name, str(spec), _field_notes(spec, lengths)) for spec in fields[:FIELDS_SHOWN]]


def fields_left_out(fields: Sequence[FieldSpec]) -> str:
    """Say how many fields of a very wide table are not shown, if any."""
    more = len(fields) - FIELDS_SHOWN
    return f"and {more:,} more, which `mmaptool inspect --json` lists" if more > 0 else ""


def _field_notes(spec: FieldSpec, lengths: Mapping[str, int]) -> str:
    """Return the remark beside a field's type in `inspect`: its own row count, vocabulary, columns or categories."""
    if spec.name in lengths:
        return format_count(lengths[spec.name], "row")
    if spec.tokenizer:
        return f"vocabulary of {spec.tokenizer.get('vocab_size')}"
    for label, names in (("columns", spec.columns), ("categories", spec.categories)):
        if names is not None:
            notes = f"{label}: {', '.join(names[:_NAMES_SHOWN])}"
            if len(names) > _NAMES_SHOWN:
                notes += f" and {len(names) - _NAMES_SHOWN:,} more"
            return notes
    return ""


def shortened(text: str, most: int) -> str:
    return text if len(text) <= most else text[: most - 3] + "..."


def series_of(name: str, stats: Mapping[str, Any]) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """Yield the label and statistics of each line that one field gets in the table of `inspect --stats`.

    There is one for its values, one for its rows' lengths if they vary, and one for each named column.
    """
    if "min" in stats:
        yield name, stats
    if "lengths" in stats:
        yield f"{name} (length)", stats["lengths"]
    for column, values in stats.get("columns", {}).items():
        yield f"{name}.{column}", values


def format_number(number: Any) -> str:
    if number is None:
        return ""
    is_fraction = isinstance(number, Real) and not isinstance(number, Integral)
    return f"{number:.5g}" if is_fraction else str(number)
