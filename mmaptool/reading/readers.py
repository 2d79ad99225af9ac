"""The contract for reading a field's stored rows, and the readers of files. Callers have checked every row number."""

from __future__ import annotations

import dataclasses
import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from mmaptool.errors import DamagedError, UsageError
from mmaptool.reading import Indices
from mmaptool.reading.mapping import FileArray, LateArray, Piece
from mmaptool.reading.stack import Locator, Stack
from mmaptool.store.extents import Extent, StoredField
from mmaptool.store.schema import FieldSpec

Opener: TypeAlias = Callable[[Sequence[Extent]], list[Piece]]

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


class FixedReader(FieldReader):
    """A FixedReader reads stored rows that all have one shape."""

    def __init__(self, spec: FieldSpec, pieces: Sequence[Piece]) -> None:
        self.spec = _native(spec)
        self.values = Stack(pieces, self.spec.dtype, self.spec.fixed_shape)
        self.rows = len(self.values)

    def take(self, rows: Indices) -> NDArray[Any]:
        return self.values.take(rows)

    def run(self, start: int, stop: int) -> NDArray[Any]:
        return self.values.run(start, stop)

    def row(self, index: int) -> Any:
        return self.values.run(index, index + 1)[0]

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


class RaggedReader(FieldReader):
    """A RaggedReader reads stored rows that vary in length, including text and bytes.

    Offsets and shapes are checked as they are used, since checking them all would read them all. `firsts` has the
    place in `values` at which each segment begins.
    """

    def __init__(self, stored: StoredField, opener: Opener) -> None:
        """Open a field whose rows vary in length: each shard's values, the rows' offsets in them, and any shapes."""
        self.spec = _native(stored.spec)
        self.rows = stored.rows
        self._segments = [segment for segment in stored.segments if segment.rows]
        self._locator = Locator([segment.rows for segment in self._segments])
        self._pieces = opener([segment.values for segment in self._segments])
        self.values = Stack(self._pieces, self.spec.dtype, ())
        self._sizes = np.array([len(piece) for piece in self._pieces], _INDEX)
        self.firsts = self._sizes.cumsum() - self._sizes
        # Most offsets count values, but some formats count bytes.
        units = [self.spec.dtype.itemsize if segment.offsets_in_bytes else 1 for segment in self._segments]
        self._units = np.array(units, _INDEX) if max(units, default=1) > 1 else None
        offsets = opener([segment.offsets for segment in self._segments if segment.offsets])
        self._offsets = Stack(self._with_ends(offsets, units), _INDEX, ())
        shapes = [segment.shapes for segment in self._segments if segment.shapes]
        self.shapes = Stack(opener(shapes), _INDEX, (len(self.spec.shape),)) if shapes else None

    def _with_ends(self, offsets: Sequence[Piece], units: Sequence[int]) -> list[Piece]:
        """Return each file's offsets, followed by the end of its last row where the format leaves that out.

        Every row then runs from its own offset to the next.
        """
        pieces: list[Piece] = []
        for segment, piece, unit in zip(self._segments, offsets, units, strict=True):
            pieces.append(piece)
            if len(piece) == segment.rows:
                pieces.append(np.array([segment.values.shape[0] * unit], _INDEX))
        return pieces

    def stream(self) -> Stack:
        return self.values

    def row(self, index: int) -> NDArray[Any]:
        """Return one ragged row, by its offsets, which are checked first since a damaged index could point anywhere."""
        segment = self._locator.find_one(index)
        start, stop = self._offsets.run(index + segment, index + segment + 2).tolist()
        unit = 1 if self._units is None else int(self._units[segment])
        if not 0 <= start <= stop <= self._sizes[segment] * unit or start % unit or stop % unit:
            raise self._damage(index, f"runs from {start} to {stop}")
        first = int(self.firsts[segment])
        flat = self.values.run(first + start // unit, first + stop // unit)
        return flat if self.shapes is None else self._shaped(index, flat, self.shapes.run(index, index + 1)[0].tolist())

    def take(self, rows: Indices) -> list[NDArray[Any]]:
        """Return these ragged rows as a list of arrays, each in its own shape."""
        flat = self._slices(*self.locate(rows))
        if self.shapes is None:
            return flat
        return list(map(self._shaped, rows.tolist(), flat, self.shapes.take(rows).tolist()))

    def take_parts(self, rows: Indices, starts: Indices, lengths: Indices) -> list[NDArray[Any]]:
        segments, firsts, _ = self.locate(rows)
        return self._slices(segments, firsts + starts, firsts + starts + lengths)

    def take_runs(self, rows: Indices, starts: Indices, length: int) -> NDArray[Any]:
        segments, firsts, _ = self.locate(rows)
        return self.values.take_runs(self.firsts.take(segments) + firsts + starts, length)

    def _slices(self, segments: Indices, starts: Indices, stops: Indices) -> list[NDArray[Any]]:
        """Return the values of several ragged rows, each from its start to its stop in its shard, which `segments`
        numbers.

        They are views if the files are mapped, and are prefetched together if they seem not to be cached.
        """
        if self.values.in_memory and self.values.is_native:
            should_warm = self.values.count_batch_of_views()
            if should_warm:
                self.values.warm(self.firsts.take(segments) + starts, stops - starts)
            if isinstance(self._pieces[0], LateArray):  # they have all been fetched since
                self._pieces = [piece.mapped() if isinstance(piece, LateArray) else piece for piece in self._pieces]
            pieces, runs = self._pieces, zip(segments.tolist(), starts.tolist(), stops.tolist(), strict=True)
            return [pieces[segment][start:stop] for segment, start, stop in runs]
        firsts = self.firsts.take(segments)
        return self.values.runs(firsts + starts, firsts + stops)

    def row_shapes(self, rows: Indices) -> Indices:
        """Return the shape of each of these rows from the index alone, without reading their values."""
        if self.shapes is not None:
            return self.shapes.take(rows)
        _, starts, stops = self.locate(rows)
        return (stops - starts)[:, None]

    def prefetch(self, rows: Indices) -> None:
        segments, starts, stops = self.locate(rows)
        self.values.prefetch(self.firsts.take(segments) + starts, stops - starts)

    def locate(self, rows: Indices) -> tuple[Indices, Indices, Indices]:
        """Return the shard that each ragged row is in, and where the row starts and stops among that shard's values.

        Raise DamagedError if the stored offsets could not be right.
        """
        segments = self._locator.find(rows)
        entries = rows + segments  # each segment has one offset more than it has rows
        found = bounds = self._offsets.take(np.concatenate((entries, entries + 1))).reshape(2, -1)
        if self._units is not None:
            bounds, remainders = np.divmod(found, self._units.take(segments))
            bounds[remainders != 0] = -1
        starts, stops = bounds[0], bounds[1]
        bad = (starts < 0) | (stops < starts) | (stops > self._sizes.take(segments))
        if np.count_nonzero(bad):
            raise self._damage(int(rows[bad][0]), "runs from {} to {}".format(*found.T[bad][0]))
        return segments, starts, stops

    def _shaped(self, index: int, flat: NDArray[Any], shape: list[int]) -> NDArray[Any]:
        """Give a row's values their stored shape, or raise DamagedError if it does not fit them."""
        if math.prod(shape) != len(flat) or min(shape) < 0:
            raise self._damage(index, f"has the shape {tuple(shape)} but {len(flat)} values")
        return flat.reshape(shape)

    def _damage(self, index: int, what: str) -> DamagedError:
        """Return the error for a row whose stored offsets or shape are impossible. `what` says how."""
        values = self._segments[self._locator.find_one(index)].values
        return DamagedError(
            f"row {index} of {self.spec.name!r} {what}, in the {values.shape[0]} values of {values.path}",
            "its index is damaged; `mmaptool verify` names the file",
        )


def open_readers(fields: Sequence[StoredField], opener: Opener) -> dict[str, FieldReader]:
    """Return a reader for each stored field, by name. `opener` turns a field's extents into arrays."""
    readers: dict[str, FieldReader] = {}
    for field in fields:
        if field.spec.kind == "fixed":
            readers[field.spec.name] = FixedReader(field.spec, opener([segment.values for segment in field.segments]))
        else:
            readers[field.spec.name] = RaggedReader(field, opener)
    return readers


def _native(spec: FieldSpec) -> FieldSpec:
    """Return the spec with its dtype in this machine's byte order."""
    return spec if spec.dtype.isnative else dataclasses.replace(spec, dtype=spec.dtype.newbyteorder("="))
