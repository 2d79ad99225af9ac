"""Rows in memory: an ndarray for a fixed field, and `Ragged` for any other."""

from __future__ import annotations

import math
import mmap
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from mmaptool.store.schema import BYTE_DTYPE, INDEX_DTYPE


@dataclass(frozen=True)
class Ragged:
    """Ragged holds rows of different lengths. Row i is `values[offsets[i]:offsets[i + 1]]`, and offsets start at 0."""

    values: NDArray[Any]
    offsets: NDArray[np.int64]
    shapes: NDArray[np.int64] | None = None  # one per row, where rows have several dimensions

    @classmethod
    def from_rows(cls, rows: Sequence[NDArray[Any]]) -> Ragged:
        """Return one or more rows, of the same dtype and number of dimensions, as a column."""
        shapes = np.array([row.shape for row in rows], INDEX_DTYPE) if rows[0].ndim > 1 else None
        return cls(np.concatenate([row.ravel() for row in rows]), offsets_of([row.size for row in rows]), shapes)

    @classmethod
    def from_bytes(cls, rows: Sequence[bytes]) -> Ragged:
        return cls(np.frombuffer(b"".join(rows), BYTE_DTYPE), offsets_of([len(row) for row in rows]))

    @classmethod
    def from_fixed(cls, rows: NDArray[Any]) -> Ragged:
        """Return the rows of one array as a ragged column, for a field whose other rows have other shapes."""
        shapes = np.tile(np.array(rows.shape[1:], INDEX_DTYPE), (len(rows), 1)) if rows.ndim > 2 else None
        return cls(rows.ravel(), np.arange(len(rows) + 1, dtype=INDEX_DTYPE) * rows[:1].size, shapes)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, rows: slice | NDArray[np.integer[Any]]) -> Ragged:
        """Return a run of rows as a view, or a copy of the rows at non-negative indices."""
        shapes = None if self.shapes is None else self.shapes[rows]
        if isinstance(rows, slice):
            start, stop, _ = rows.indices(len(self))
            offsets = self.offsets[start : stop + 1]
            return Ragged(self.values[offsets[0] : offsets[-1]], offsets - offsets[0], shapes)
        starts = self.offsets[rows]
        lengths = self.offsets[rows + 1] - starts
        offsets = offsets_of(lengths)
        if offsets[-1] >= _ARROW_VALUES:
            return Ragged(_take_with_arrow(self, rows, int(offsets[-1])), offsets, shapes)
        return Ragged(self.values[np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1])], offsets, shapes)

    def row(self, index: int) -> NDArray[Any]:
        flat = self.values[self.offsets[index] : self.offsets[index + 1]]
        return flat if self.shapes is None else flat.reshape(self.shapes[index])

    @property
    def nbytes(self) -> int:
        """Return the bytes that these rows add to a shard, which already has the first offset."""
        return self.values.nbytes + self.offsets[1:].nbytes + (0 if self.shapes is None else self.shapes.nbytes)


Column: TypeAlias = NDArray[Any] | Ragged
Columns: TypeAlias = Mapping[str, Column]

_ARROW_VALUES = 2**18  # From here, a gather saves enough time to be worth importing pyarrow.
_TAKEN_BYTES = 2**19  # by Arrow at a time, so that its buffer is reused and no fresh pages are faulted in
_OWN_PAGES_BYTES = 6 * 2**20  # above the size of a batch, which malloc reuses well


def offsets_of(lengths: Sequence[int] | NDArray[Any]) -> NDArray[np.int64]:
    """Return where rows of these lengths start when they lie end to end, and where the last one stops."""
    offsets = np.zeros(len(lengths) + 1, INDEX_DTYPE)
    np.cumsum(lengths, dtype=INDEX_DTYPE, out=offsets[1:])
    return offsets


def _take_with_arrow(column: Ragged, rows: NDArray[np.integer[Any]], count: int) -> NDArray[Any]:
    """Return the `count` values of some rows end to end. Arrow copies rows whole, which is far faster than numpy."""
    import pyarrow as pa
    import pyarrow.compute

    values, indices = np.ascontiguousarray(column.values), np.ascontiguousarray(rows, np.int64)
    gathered, done = allocate((count,), values.dtype), 0
    buffers = [None, pa.py_buffer(column.offsets * values.itemsize), pa.py_buffer(values.view(np.uint8))]
    source = pa.Array.from_buffers(pa.large_binary(), len(column), buffers)
    for some in np.array_split(indices, min(len(indices), 1 + gathered.nbytes // _TAKEN_BYTES)):
        if len(some) == 1:  # A row may be huge, so it is not copied twice.
            piece = column.row(some[0]).ravel()
        else:
            places = pa.Array.from_buffers(pa.int64(), len(some), [None, pa.py_buffer(some)])
            taken = pyarrow.compute.take(source, places, memory_pool=pa.system_memory_pool())
            piece = np.frombuffer(taken.buffers()[2] or b"", values.dtype)
        gathered[done : done + len(piece)] = piece
        done += len(piece)
    return gathered


def concatenate(pieces: Sequence[Any]) -> Column:
    """Join one or more columns of one field end to end. A single one is not copied."""
    first: Column = pieces[0]
    if len(pieces) == 1:
        return first
    if not isinstance(first, Ragged):
        return _join(pieces)
    return Ragged(
        _join([piece.values for piece in pieces]),
        offsets_of(_join([np.diff(piece.offsets) for piece in pieces])),
        None if first.shapes is None else _join([piece.shapes for piece in pieces]),
    )


def _join(arrays: Sequence[NDArray[Any]]) -> NDArray[Any]:
    return np.concatenate(arrays, out=allocate((sum(map(len, arrays)), *arrays[0].shape[1:]), arrays[0].dtype))


def allocate(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Return an empty array. A large one goes back to the system when it is dropped, where malloc would keep it."""
    size = math.prod(shape) * dtype.itemsize
    if size < _OWN_PAGES_BYTES:
        return np.empty(shape, dtype)
    pages = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    with suppress(AttributeError, OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    return np.ndarray(shape, dtype, pages)


def count_rows(columns: Columns) -> int:
    return next(map(len, columns.values()), 0)


def count_bytes(columns: Columns) -> int:
    return sum(column.nbytes for column in columns.values())


def select_rows(columns: Columns, rows: slice | NDArray[np.integer[Any]]) -> dict[str, Column]:
    return {name: column[rows] for name, column in columns.items()}


def widen_bfloat16(values: NDArray[Any]) -> NDArray[np.float32]:
    """Return the same numbers as float32, whose upper half a bfloat16 is."""
    bits: NDArray[np.uint32] = np.left_shift(values.view("<u2"), 16, dtype=np.uint32)
    return bits.view(np.float32)
