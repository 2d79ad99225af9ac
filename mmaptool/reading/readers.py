"""The contract for reading a field's stored rows, and the reader of fixed ones. Callers check every row number."""

from __future__ import annotations

import dataclasses
import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from mmaptool.errors import UsageError
from mmaptool.reading import Indices
from mmaptool.reading.mapping import FileArray, LateArray, Piece
from mmaptool.reading.stack import Stack
from mmaptool.store.schema import FieldSpec

_INDEX = np.dtype(np.int64)
_SCANNED_AT_ONCE = 2**16


class ValueStream(Protocol):
    """A ValueStream is all of a field's values, end to end, whatever rows they are in."""

    def __len__(self) -> int: ...

    def run(self, start: int, stop: int) -> NDArray[Any]:
        """Return the values from `start` up to `stop`."""

    def take_runs(self, starts: Indices, length: int) -> NDArray[Any]:
        """Return a copy of the `length` values at each start, one run on each line."""

    def prefetch(self, starts: Indices, lengths: Indices) -> None:
        """Start to bring these runs from the disk, and do not wait."""


class MappedRows(NamedTuple):
    """MappedRows are rows of one shard that can be indexed directly. Ragged ones have offsets, which are unchecked."""

    values: NDArray[Any]
    offsets: memoryview | None = None


class FieldReader(ABC):
    """A FieldReader reads the rows of one field, of files or of a view.

    Fixed rows need only `spec`, `rows` and `take`.
    """

    spec: FieldSpec
    rows: int
    holds_windows = False

    @abstractmethod
    def take(self, rows: Indices) -> Any:
        """Return fixed rows as one new array, and any others as a list of arrays, which may be views."""

    def row(self, index: int) -> Any:
        return self.run(index, index + 1)[0]

    def run(self, start: int, stop: int) -> Any:
        """Return the consecutive rows from `start` up to `stop`, in the form that `take` gives."""
        return self.take(np.arange(start, stop, dtype=np.int64))

    def row_shapes(self, rows: Indices) -> Indices:
        """Return the shape of each row, one on each line, without reading any value."""
        return np.broadcast_to(np.array(self.spec.fixed_shape, _INDEX), (len(rows), len(self.spec.shape)))

    def take_parts(self, rows: Indices, starts: Indices, lengths: Indices) -> list[NDArray[Any]]:
        """Return a run of values from within each row, with the start and the length beside it."""
        runs = zip(self.take(rows), starts.tolist(), lengths.tolist(), strict=True)
        return [row.reshape(-1)[start : start + length] for row, start, length in runs]

    def take_runs(self, rows: Indices, starts: Indices, length: int) -> NDArray[Any]:
        """Return a copy of `length` values from within each row, from the start beside it, one run on each line."""
        parts = self.take_parts(rows, starts, np.full_like(rows, length))
        return np.array(parts, self.spec.dtype).reshape(len(rows), length)

    def take_bytes(self, rows: Indices) -> list[bytes]:
        """Return the bytes of each of these rows of a text or bytes field."""
        return [row.tobytes() for row in self.take(rows)]

    def take_padded(self, rows: Indices, pad: Any, dtype: np.dtype[Any]) -> NDArray[Any]:
        """Return ragged rows as one array of `dtype`, each filled out with `pad` to the largest."""
        return pad_rows(self.take(rows), pad, dtype)

    def shard_starts(self) -> Sequence[int]:
        """Return the first row of each shard that `mapped_from` may serve."""
        return ()

    def mapped_from(self, first: int, *, scan: bool) -> MappedRows | None:
        """Return the rows from `first` to the end of its shard, or None if they cannot be indexed directly.

        `scan` says whether they will be read in order, so that the kernel should read ahead.
        """
        return None

    def stream(self) -> ValueStream | None:
        """Return the stored values as one stream, or None if they do not lie end to end anywhere."""
        return None

    def expect(self, batches: Indices) -> None:  # noqa: B027
        """Take the hint that each line of `batches` will be asked for soon."""

    def prefetch(self, rows: Indices) -> None:  # noqa: B027
        """Start to bring these rows from the disk, and do not wait. A reader may ignore this."""


def scan(rows: int, first: int = 0) -> Iterator[Indices]:
    """Yield the row numbers from `first` up to `rows`, in arrays of bounded size."""
    for start in range(first, rows, _SCANNED_AT_ONCE):
        yield np.arange(start, min(start + _SCANNED_AT_ONCE, rows), dtype=np.int64)


def pad_rows(rows: Sequence[NDArray[Any]], pad: Any, dtype: np.dtype[Any]) -> NDArray[Any]:
    """Return rows of different shapes as one array, each filled out to the longest along every axis."""
    longest = map(max, zip(*(row.shape for row in rows), strict=True))
    padded = np.full((len(rows), *longest), pad, dtype)
    for place, row in enumerate(rows):
        padded[place][slice(len(row)) if row.ndim == 1 else tuple(map(slice, row.shape))] = row
    return padded


class FixedReader(FieldReader):
    """A FixedReader reads stored rows that all have one shape."""

    def __init__(self, spec: FieldSpec, pieces: Sequence[Piece]) -> None:
        self.spec = native(spec)
        self.values = Stack(pieces, self.spec.dtype, self.spec.fixed_shape)
        self.rows = len(self.values)

    def take(self, rows: Indices) -> NDArray[Any]:
        return self.values.take(rows)

    def run(self, start: int, stop: int) -> NDArray[Any]:
        return self.values.run(start, stop)

    def row(self, index: int) -> Any:
        return self.values.run(index, index + 1)[0]

    def shard_starts(self) -> Sequence[int]:
        return self.values.locator.bounds[:-1]

    def mapped_from(self, first: int, *, scan: bool) -> MappedRows | None:
        if not (self.values.in_memory and self.values.is_native):
            return None
        shard = self.values.locator.find_one(first)
        return MappedRows(self.values.mapped(shard, scan=scan)[first - self.values.locator.bounds[shard] :])

    def prefetch(self, rows: Indices) -> None:
        self.values.prefetch(rows, np.ones_like(rows))

    def take_runs(self, rows: Indices, starts: Indices, length: int) -> NDArray[Any]:
        return self._flat.take_runs(rows * math.prod(self.values.row_shape) + starts, length)

    @functools.cached_property
    def _flat(self) -> Stack:
        return self.stream()

    def stream(self) -> Stack:
        if not self.spec.shape:
            return self.values
        return Stack([self._flatten(piece) for piece in self.values.pieces], self.spec.dtype, ())

    def _flatten(self, piece: Piece) -> Piece:
        """Return one file's array as a flat stream of values, to cut windows from, without copying it.

        Raise UsageError if its values do not lie in order.
        """
        if isinstance(piece, FileArray) and piece.extent.strides is None:
            return FileArray(dataclasses.replace(piece.extent, shape=(math.prod(piece.shape),)), piece.version)
        if isinstance(piece, LateArray):
            return piece.flattened()
        if isinstance(piece, np.ndarray) and piece.flags.c_contiguous:
            return piece.reshape(-1)
        raise UsageError(f"the values of {self.spec.name!r} do not lie in order in the file", "convert it first")


def native(spec: FieldSpec) -> FieldSpec:
    """Return the spec with its dtype in this machine's byte order."""
    return spec if spec.dtype.isnative else dataclasses.replace(spec, dtype=spec.dtype.newbyteorder("="))
