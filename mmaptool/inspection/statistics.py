"""Ranges, gaps and histograms of fields, in one pass and constant memory."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mmaptool.schema.rows import Batch
from mmaptool.store.columns import Column, Ragged, count_rows, widen_bfloat16
from mmaptool.store.schema import FieldSpec
from mmaptool.units import bfloat16

_MAX_BINS = 16
_MAX_COLUMNS = 64  # a table of more is measured only as a whole
_MAX_CATEGORIES = 20
_VALUES_AT_ONCE = 2**16  # their float64 copies then stay in the CPU's cache


class _Histogram:
    """Bins as wide as a power of two, so that they merge exactly when the range grows."""

    def __init__(self, *, whole: bool) -> None:
        self._exponent = 0 if whole else -1074
        self._counts: Counter[int] = Counter()

    def add(self, values: NDArray[np.float64], low: float, high: float) -> None:
        """`low` and `high` bound every value so far."""
        exponent = max(self._exponent, math.frexp(max(-low, high))[1] - 52) if low or high else self._exponent
        while _bin(high, exponent) - _bin(low, exponent) >= _MAX_BINS:
            exponent += 1
        merged: Counter[int] = Counter()
        for number, count in self._counts.items():
            merged[number >> (exponent - self._exponent)] += count
        first = _bin(low, exponent)
        counts = np.bincount((np.floor(np.ldexp(values, -exponent)) - first).astype(np.intp))
        merged.update({first + index: count for index, count in enumerate(counts.tolist()) if count})
        self._exponent, self._counts = exponent, merged

    def to_dict(self) -> dict[str, Any]:
        numbers = range(min(self._counts), max(self._counts) + 1)
        start, width = (
            math.ldexp(max(number, -(2 ** (1023 - self._exponent))), self._exponent) for number in (numbers[0], 1)
        )
        return {"start": start, "bin_width": width, "counts": [self._counts[number] for number in numbers]}


def _bin(value: float, exponent: int) -> int:
    return math.floor(math.ldexp(value, -exponent))


class _Figures:
    """What is known of a stream of numbers or times. Infinities and gaps count towards nothing else."""

    def __init__(self) -> None:
        self._count = self._gaps = self._infinite = 0
        self._mean = self._squares = 0.0
        self._low: Any = None
        self._high: Any = None
        self._histogram: _Histogram | None = None

    def add(self, values: NDArray[Any]) -> None:
        flat = values.reshape(-1)
        with np.errstate(all="ignore"):
            for start in range(0, len(flat), _VALUES_AT_ONCE):
                self._add(flat[start : start + _VALUES_AT_ONCE])

    def _add(self, values: NDArray[Any]) -> None:
        if values.dtype.kind in "fmM" and not (finite := np.isfinite(values)).all():
            gaps = int(np.isnan(values).sum())
            self._gaps += gaps
            self._infinite += len(values) - gaps - int(finite.sum())
            values = values[finite]
        if not len(values):
            return
        low, high = values.min(), values.max()
        self._low, self._high = (min(low, self._low), max(high, self._high)) if self._count else (low, high)
        before, self._count = self._count, self._count + len(values)
        if values.dtype.kind in "mM" or not math.isfinite(float(self._high) / 2 - float(self._low) / 2):
            self._histogram = None
            return
        wide = values.astype(np.float64)
        self._histogram = self._histogram or _Histogram(whole=values.dtype.kind != "f")
        self._histogram.add(wide, float(self._low), float(self._high))
        # Chan's update, which keeps its precision where the mean dwarfs the spread.
        mean = wide.mean()
        step = mean - self._mean
        wide -= mean
        self._mean += step * len(wide) / self._count
        self._squares += np.square(wide, out=wide).sum() + step * (step * (before * len(wide) / self._count))

    def to_dict(self) -> dict[str, Any]:
        result = {"count": self._count, "nan": self._gaps, "infinite": self._infinite}
        result |= {"min": self._low, "max": self._high}
        if self._histogram is None:
            return result
        mean, std = (
            float(each) if math.isfinite(each) else None for each in (self._mean, (self._squares / self._count) ** 0.5)
        )
        return result | {"mean": mean, "std": std, "histogram": self._histogram.to_dict()}


class _FieldFigures:
    def __init__(self, spec: FieldSpec) -> None:
        self._spec = spec
        self._values, self._lengths = _Figures(), _Figures()
        self._columns: defaultdict[str, _Figures] = defaultdict(_Figures)
        self._categories: Counter[int] = Counter()
        self._open_length = 0  # of a row that the next batch continues
        measurable = spec.dtype.kind in "biufmM" or spec.dtype == bfloat16()
        self._has_values = measurable and spec.kind in ("fixed", "ragged") and spec.categories is None

    def add(self, column: Column, unfinished: bool) -> None:
        if isinstance(column, Ragged):
            lengths = np.diff(column.offsets)
            lengths[0] += self._open_length
            self._open_length = int(lengths[-1]) if unfinished else 0
            self._lengths.add(lengths[: len(lengths) - unfinished])
        values = column.values if isinstance(column, Ragged) else column
        values = widen_bfloat16(values) if values.dtype == bfloat16() else values
        if self._has_values:
            self._values.add(values)
        elif self._spec.categories is not None:
            codes, counts = np.unique(values, return_counts=True)
            self._categories.update(dict(zip(codes.tolist(), counts.tolist(), strict=True)))
        for name, part in self._parts(values):
            if part.dtype.kind in "biufmM":
                self._columns[name].add(part)

    def _parts(self, values: NDArray[Any]) -> list[tuple[str, NDArray[Any]]]:
        if self._spec.columns and len(self._spec.columns) <= _MAX_COLUMNS:
            return list(zip(self._spec.columns, values.T, strict=False))
        if values.dtype.kind == "c":
            return [("real", values.real), ("imaginary", values.imag)]
        return [(name, values[name]) for name in (values.dtype.names or ())[:_MAX_COLUMNS]]

    def to_dict(self) -> dict[str, Any]:
        result = self._values.to_dict() if self._has_values else {}
        if self._spec.kind != "fixed":
            result["lengths"] = self._lengths.to_dict()
        if self._columns:
            result["columns"] = {name: values.to_dict() for name, values in self._columns.items()}
        if (names := self._spec.categories) is not None:
            known = Counter({names[code]: count for code, count in self._categories.items() if 0 <= code < len(names)})
            result["commonest"] = dict(known.most_common(_MAX_CATEGORIES))
            result["nan"] = self._categories.total() - known.total()
        return result


def measure(fields: Sequence[FieldSpec], batches: Iterator[Batch]) -> tuple[Sequence[FieldSpec], int, dict[str, Any]]:
    """The fields, their number of rows, and each one's figures. A minimum or maximum is of the field's own type."""
    measures, rows = {spec.name: _FieldFigures(spec) for spec in fields}, 0
    for batch in batches:
        rows += count_rows(batch.columns) - batch.unfinished
        for name, field in measures.items():
            field.add(batch.columns[name], batch.unfinished)
    return fields, rows, {name: field.to_dict() for name, field in measures.items()}
