"""The readers of a field's windows: those that run on across its rows, and those that each lie within one."""

from __future__ import annotations

import math
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from mmaptool.errors import UsageError
from mmaptool.reading import Indices
from mmaptool.reading.meanings import holds_tokens
from mmaptool.reading.readers import FieldReader, scan
from mmaptool.reading.streams import stream_of
from mmaptool.store.schema import FieldSpec

# A window's length and stride. The tuple is printed into a view's fingerprint, so saved states depend on its form.
Window: TypeAlias = tuple[int, int] | tuple[int, int, Literal["within rows"]]


def open_windows(source: FieldReader, window: Window, *, is_audio: bool) -> FieldReader:
    """Return the reader of a field's windows."""
    length, stride, *within_rows = window
    if not within_rows:
        is_sequence = source.spec.kind != "fixed" or is_audio or holds_tokens(source.spec)
        return _StreamWindows(source, _step_shape(source, is_sequence=is_sequence), length, stride)
    if not source.spec.shape:
        raise UsageError(
            f"within_rows needs a whole series in each row, but a row of {source.spec.name!r} is a single value",
            "store each series as one row, such as a list in Parquet or JSON Lines, or leave out within_rows",
        )
    return _RowWindows(source, _step_shape(source, is_sequence=True), length, stride)


def _step_shape(reader: FieldReader, *, is_sequence: bool) -> tuple[int, ...]:
    """Return the shape of one step along which windows are cut, or () if a step is a single value.

    A row that is a sequence has its steps along its first axis. Any other row is one step.
    """
    shape = reader.spec.shape[1:] if is_sequence else reader.spec.shape
    step = _common_step(reader) if None in shape else tuple(length for length in shape if length is not None)
    return step if math.prod(step) > 1 else ()


def _common_step(reader: FieldReader) -> tuple[int, ...]:
    """Return the shape that all ragged rows have after their first axis, or raise UsageError if they differ in it."""
    common: tuple[int, ...] = ()
    for rows in scan(reader.rows):
        steps = reader.row_shapes(rows)[:, 1:]
        common = common or tuple(steps[0].tolist())
        others = steps[(steps != common).any(axis=1)]
        if len(others):
            one, other = sorted([common, tuple(others[0].tolist())])
            raise UsageError(
                f"windows run along the first axis of {reader.spec.name!r}, and after it some rows have the shape "
                f"{one} and others {other}",
                "take a subset() of the rows that are alike",
            )
    return common


class _Windows(FieldReader):
    """_Windows are rows of `length` steps that start `stride` steps apart.

    `step` is the shape of one step: nothing for a token, or the columns or channels of one moment.
    """

    holds_windows = True

    def __init__(self, source: FieldReader, step: tuple[int, ...], length: int, stride: int) -> None:
        spec = source.spec
        self._shape = (length, *step)
        self.spec = FieldSpec(spec.name, "fixed", spec.dtype, self._shape, None, spec.categories, spec.tokenizer)
        self._length = length * math.prod(step)  # This counts values, as does the stride.
        self._stride = stride * math.prod(step)

    def _count_in(self, values: Any) -> Any:
        """Return the number of whole windows in a run of so many values."""
        return np.maximum(0, (values - self._length) // self._stride + 1)


class _StreamWindows(_Windows):
    """_StreamWindows are cut from all of a field's values, end to end."""

    def __init__(self, source: FieldReader, step: tuple[int, ...], length: int, stride: int) -> None:
        super().__init__(source, step, length, stride)
        self._stream = stream_of(source)
        self.rows = int(self._count_in(len(self._stream)))

    def row(self, index: int) -> NDArray[Any]:
        return self._stream.run(index * self._stride, index * self._stride + self._length).reshape(self._shape)

    def take(self, rows: Indices) -> NDArray[Any]:
        runs = self._stream.take_runs(rows * self._stride, self._length)
        return runs if len(self._shape) == 1 else runs.reshape(len(rows), *self._shape)

    def prefetch(self, rows: Indices) -> None:
        self._stream.prefetch(rows * self._stride, np.full_like(rows, self._length))


class _RowWindows(_Windows):
    """_RowWindows are cut from each row on its own. Only the number of each row's first window is kept."""

    def __init__(self, source: FieldReader, step: tuple[int, ...], length: int, stride: int) -> None:
        super().__init__(source, step, length, stride)
        self._source = source
        self._firsts = np.zeros(source.rows + 1, np.int64)
        for rows in scan(source.rows):
            counts = self._count_in(source.row_shapes(rows).prod(axis=1))
            self._firsts[rows + 1] = self._firsts[rows[0]] + counts.cumsum()
        self.rows = int(self._firsts[-1])

    def take(self, rows: Indices) -> NDArray[Any]:
        series = self._firsts.searchsorted(rows, "right") - 1
        starts = (rows - self._firsts.take(series)) * self._stride
        return self._source.take_runs(series, starts, self._length).reshape(len(rows), *self._shape)
