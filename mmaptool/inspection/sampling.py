"""Measuring a bounded sample of each field, so that a page of any dataset is made in seconds."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mmaptool.inspection.statistics import measure
from mmaptool.reading import Indices
from mmaptool.reading.readers import FieldReader
from mmaptool.schema.rows import Batch
from mmaptool.store.schema import FieldSpec

_VALUES_READ = 2**24  # over all the fields and splits of a page
_RUNS_READ = 2048  # likewise. Each run of rows may cost a seek of the disk.
_FEWEST_RUNS = 8
_ROWS_MEASURED = 2**20  # for the lengths of ragged rows
_MOST_CLASSES, _LONGEST_CLASS = 30, 128  # Text of so few values, each of so few bytes, is counted as classes.
_LONG_ROW = 4  # Of a row that is over this many times its share of a sample, only the start is read.


@dataclass
class FieldSample:
    """A FieldSample is what some rows of one field hold. The statistics are those of `inspect --stats`."""

    rows: int  # that were read
    is_whole: bool  # These are all the rows, from start to end.
    statistics: dict[str, Any] = field(default_factory=dict)
    lengths: dict[str, Any] | None = None  # the statistics of the rows' lengths, if those vary
    rows_measured: int = 0  # for their lengths
    empty_rows: int = 0  # among those
    unknown_ids: int = 0
    # By name, for categories and for text of a few short values. None stands for any code that has no name.
    classes: Counter[str | None] = field(default_factory=Counter)


def spread_runs(total: int, count: int, runs: int) -> Indices:
    """Return up to `count` of `total` row numbers, in evenly spaced runs from the first row to the last."""
    if count >= total:
        return np.arange(total, dtype=np.int64)
    runs = min(runs, count)
    starts = np.linspace(0, total - count // runs, runs).astype(np.int64)
    return (starts[:, None] + np.arange(count // runs)).ravel()


def sample_field(reader: FieldReader, fields_in_all: int, unknown_id: int | None = None) -> FieldSample:
    """Measure all of a small field, or else evenly spaced runs of its rows.

    The work is shared among `fields_in_all`, which counts each field once for each split. `unknown_id` is
    the code that stands for any id that the field's vocabulary lacks.
    """
    spec, most_values = reader.spec, _VALUES_READ // fields_in_all
    runs = max(_FEWEST_RUNS, _RUNS_READ // fields_in_all)
    if not reader.rows:
        return FieldSample(0, is_whole=True)
    if spec.kind == "fixed":
        return _sample_fixed(reader, most_values, runs, unknown_id)

    measured = spread_runs(reader.rows, min(most_values, _ROWS_MEASURED), runs)
    shapes = reader.row_shapes(measured)
    sample = FieldSample(len(measured), len(measured) == reader.rows)
    sizes = shapes.prod(axis=1)
    if spec.kind == "ragged":
        is_whole = sample.is_whole and sizes.sum() <= most_values
        rows = measured if is_whole else spread_runs(reader.rows, int(most_values / max(1, sizes.mean())) or 1, runs)
        lengths = reader.row_shapes(rows).prod(axis=1)
        if not is_whole:
            lengths = lengths.clip(max=_LONG_ROW * most_values // len(rows))
        values = np.concatenate(reader.take_parts(rows, np.zeros_like(rows), lengths))
        sample = _measured(spec, values, len(rows), unknown_id, is_whole=bool(is_whole))
    elif spec.kind == "text" and sizes.max() <= _LONGEST_CLASS:
        rows = spread_runs(reader.rows, most_values // _LONGEST_CLASS, runs)
        texts = Counter(reader.take_bytes(rows))
        if len(texts) <= min(_MOST_CLASSES, len(rows) // 2):
            sample = FieldSample(len(rows), len(rows) == reader.rows)
            sample.classes.update({text.decode(errors="replace"): count for text, count in texts.items()})
    sample.lengths = _statistics(FieldSpec("", dtype=shapes.dtype), shapes[:, 0])
    sample.rows_measured, sample.empty_rows = len(measured), int(np.count_nonzero(sizes == 0))
    return sample


def _sample_fixed(reader: FieldReader, most_values: int, runs: int, unknown_id: int | None) -> FieldSample:
    row_values = math.prod(reader.spec.fixed_shape)
    if row_values > most_values:
        return _measured(reader.spec, reader.row(0).reshape(-1)[:most_values], 1, unknown_id, is_whole=False)
    rows = spread_runs(reader.rows, most_values // max(1, row_values), runs)
    return _measured(reader.spec, reader.take(rows), len(rows), unknown_id, is_whole=len(rows) == reader.rows)


def _measured(
    spec: FieldSpec, values: NDArray[Any], rows: int, unknown_id: int | None, *, is_whole: bool
) -> FieldSample:
    """Return the sample that some values make, which come as rows or as one flat array."""
    if spec.categories is not None:
        sample = FieldSample(rows, is_whole)
        codes, counts = np.unique(values, return_counts=True)
        for code, count in zip(codes.tolist(), counts.tolist(), strict=True):
            sample.classes[spec.categories[code] if 0 <= code < len(spec.categories) else None] += count
        return sample
    columns = spec.columns if values.ndim == 2 else None
    flat_spec = FieldSpec(spec.name, "fixed", spec.dtype, values.shape[1:], columns)
    unknown_ids = 0 if unknown_id is None else int(np.count_nonzero(values == unknown_id))
    return FieldSample(rows, is_whole, _statistics(flat_spec, values), unknown_ids=unknown_ids)


def _statistics(spec: FieldSpec, values: NDArray[Any]) -> dict[str, Any]:
    statistics: dict[str, Any] = measure([spec], iter([Batch({spec.name: values}, str)])).statistics[spec.name]
    return statistics
