"""The histograms, class counts and missing values of a page, from the samples of each split."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from mmaptool.display.data import format_number, series_of, shortened
from mmaptool.display.table import Cell, Meter, Table
from mmaptool.inspection.sampling import FieldSample
from mmaptool.store.schema import FieldSpec
from mmaptool.units import format_count

Samples = Mapping[str, FieldSample]  # of one field, by split. An output with no splits has the one name "".
_CLASSES_SHOWN = 30
_NAME_CHARACTERS = 80


class Histogram(NamedTuple):
    title: str
    bins: list[tuple[float, str]]  # each one's height, as a share of the highest, and its range and count in words
    start: str
    end: str
    caption: str


def histograms(spec: FieldSpec, samples: Samples) -> Iterator[Histogram]:
    """Yield a histogram of a field's values, its rows' lengths and its named columns, each for every split in turn."""
    by_label: dict[str, list[Histogram]] = {}
    for split, sample in samples.items():
        for label, statistics in _series(spec, sample):
            if statistics["min"] is not None and not sample.classes:
                title = f"{label}, in {split}" if split else label
                by_label.setdefault(label, []).append(_histogram(shortened(title, _NAME_CHARACTERS), statistics))
    return (each for of_splits in by_label.values() for each in of_splits)


def _series(spec: FieldSpec, sample: FieldSample) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """Yield the label and the statistics of each histogram of a field. Named columns stand in for the whole."""
    statistics = {"columns": sample.statistics["columns"]} if "columns" in sample.statistics else sample.statistics
    return series_of(spec.name, statistics | ({"lengths": sample.lengths} if sample.lengths else {}))


def _histogram(title: str, statistics: Mapping[str, Any]) -> Histogram:
    """Return the histogram of some statistics. Dates have only a range."""
    low, high, mean = (format_number(statistics.get(key)) for key in ("min", "max", "mean"))
    caption = f"from {low} to {high}" + (f", mean {mean}" if mean else "")
    if "histogram" not in statistics:
        return Histogram(title, [], "", "", caption)
    start, width, counts = (statistics["histogram"][key] for key in ("start", "bin_width", "counts"))
    edges = [_edge(start + number * width) for number in range(len(counts) + 1)]
    bins = [
        (count / max(counts), f"{edges[number]} up to {edges[number + 1]}: {count:,}")
        for number, count in enumerate(counts)
    ]
    return Histogram(title, bins, edges[0], edges[-1], caption)


def _edge(value: float) -> str:
    return f"{value:,.0f}" if value.is_integer() and abs(value) < 10**12 else format_number(value)


def class_counts(spec: FieldSpec, samples: Samples) -> tuple[Table, str]:
    """Return how often each of the commonest classes comes in each split, and a remark on the others."""
    totals: Counter[str | None] = Counter(dict.fromkeys(spec.categories or (), 0))
    for sample in samples.values():
        totals.update(sample.classes)
    counted = {split: sample for split, sample in samples.items() if sample.classes}
    rows = []
    for name, _ in totals.most_common(_CLASSES_SHOWN):
        row: list[Cell] = ["(unknown)" if name is None else shortened(name or "(empty)", _NAME_CHARACTERS)]
        for sample in counted.values():
            row += [f"{sample.classes[name]:,}", Meter(sample.classes[name] / max(sample.classes.values()))]
        rows.append(row)
    header = [shortened(spec.name, _NAME_CHARACTERS), *(title for split in counted for title in (split or "rows", ""))]
    remarks = [f"These are the commonest of {len(totals):,} classes."] if len(totals) > len(rows) else []
    for split, sample in counted.items():
        absent = len(totals.keys() - sample.classes.keys() - {None})
        if absent and sample.is_whole:
            remarks.append(f"Classes with no row in {split or 'the data'}: {absent:,}.")
    return Table(rows, header, right=range(1, len(header), 2)), " ".join(remarks)


def missing_values(fields: Sequence[tuple[FieldSpec, Samples]]) -> Table:
    """Return the NaNs, infinities, unknown classes and empty rows of each field that has any, by split."""
    rows = []
    for spec, samples in fields:
        by_split = [dict(_gaps(spec, sample)) for sample in samples.values()]
        for label, kind in dict.fromkeys(key for gaps in by_split for key in gaps):
            counts = (gaps.get((label, kind), "0") for gaps in by_split)
            rows.append([shortened(label, _NAME_CHARACTERS), kind, *counts])
    splits = [split or "count" for split in fields[0][1]] if fields else []
    return Table(rows, ["", "", *splits], right=range(2, 2 + len(splits)))


def _gaps(spec: FieldSpec, sample: FieldSample) -> Iterator[tuple[tuple[str, str], str]]:
    """Yield the label and the kind of each gap that a sample has, with its count and share in words."""
    found = [(spec.name, "empty rows", sample.empty_rows, sample.rows_measured)]
    found.append((spec.name, "missing or unknown", sample.classes[None], sample.classes.total()))
    found.append((spec.name, "unknown ids", sample.unknown_ids, sample.statistics.get("count", 0)))
    for label, statistics in _series(spec, sample):
        total = statistics["count"] + statistics["nan"] + statistics["infinite"]
        found.append((label, "missing dates" if spec.dtype.kind == "M" else "NaN", statistics["nan"], total))
        found.append((label, "infinite", statistics["infinite"], total))
    for label, kind, count, total in found:
        if count:
            yield (label, kind), f"{count:,} ({100 * count / total:.3g}%)"


def extent_of(sample: FieldSample) -> str:
    """Say how much of a field was read for its figures."""
    return "all" if sample.is_whole else format_count(sample.rows, "row")
