"""The reader of stored rows that vary in length, and the opening of a reader for each stored field."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from mmaptool.errors import DamagedError
from mmaptool.reading import Indices
from mmaptool.reading.mapping import LateArray, Piece
from mmaptool.reading.readers import FieldReader, FixedReader, MappedRows, native
from mmaptool.reading.stack import Locator, Stack
from mmaptool.store.extents import Extent, StoredField

Opener: TypeAlias = Callable[[Sequence[Extent]], list[Piece]]

_INDEX = np.dtype(np.int64)
_THIS_AND_NEXT = np.array([[0], [1]], _INDEX)
_FEW_ROWS = 32  # So many are found sooner one by one than by numpy's calls.


class RaggedReader(FieldReader):
    """A RaggedReader reads stored rows that vary in length, including text and bytes.

    Offsets and shapes are checked as they are used, since checking them all would read them all. `firsts` has the
    place in `values` at which each segment begins.
    """

    def __init__(self, stored: StoredField, opener: Opener) -> None:
        """Open a field whose rows vary in length: each shard's values, the rows' offsets in them, and any shapes."""
        self.spec = native(stored.spec)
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
        self._shards = self._plain_shards(offsets)

    def _plain_shards(self, offsets: Sequence[Any]) -> list[tuple[Any, Any]]:
        """Return each shard's values and offsets if the quick ways of reading apply, or else an empty list.

        They apply to flat rows in mapped shards, of which none is empty and all have their offsets in the usual form.
        """
        stacks_are_plain = all(each.in_memory and each.is_native for each in (self.values, self._offsets))
        one_piece_each = len(self.values.pieces) == len(self._offsets.pieces) == len(self._segments)
        if not (stacks_are_plain and one_piece_each and self.shapes is None and self._units is None):
            return []
        if not (
            self.values.is_spanned and self._offsets.is_spanned and all(each.flags.c_contiguous for each in offsets)
        ):
            return []
        return [(values, each.data.cast("B").cast("q")) for values, each in zip(self._pieces, offsets, strict=True)]

    def shard_starts(self) -> Sequence[int]:
        return self._locator.bounds[:-1]

    def mapped_from(self, first: int, *, scan: bool) -> MappedRows | None:
        if not self._shards:
            return None
        shard = self._locator.find_one(first)
        self._offsets.mapped(shard, scan=scan)
        offsets = self._shards[shard][1][first - self._locator.bounds[shard] :]
        return MappedRows(self.values.mapped(shard, scan=scan), offsets)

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
        should_warm = self.values.count_batch_of_views(len(rows))
        if self._shards and len(rows) <= _FEW_ROWS and not should_warm:
            return self._take_few(rows.tolist())
        flat = self._slices(*self.locate(rows), should_warm)
        if self.shapes is None:
            return flat
        return list(map(self._shaped, rows.tolist(), flat, self.shapes.take(rows).tolist()))

    def _take_few(self, rows: list[int]) -> list[NDArray[Any]]:
        """Return views of a few rows of plain shards. One with damaged offsets is left to `row`, which raises."""
        bounds, shards, taken = self._locator.bounds, self._shards, []
        for row in rows:
            shard = bisect_right(bounds, row) - 1
            (values, offsets), place = shards[shard], row - bounds[shard]
            start, stop = offsets[place], offsets[place + 1]
            taken.append(values[start:stop] if 0 <= start <= stop <= len(values) else self.row(row))
        return taken

    def take_bytes(self, rows: Indices) -> list[bytes]:
        if not self._shards or len(rows) <= _FEW_ROWS:
            return super().take_bytes(rows)
        segments, starts, stops = self.locate(rows)
        return self.values.take_bytes(segments, self.firsts.take(segments) + starts, stops - starts)

    def take_padded(self, rows: Indices, pad: Any, dtype: np.dtype[Any]) -> NDArray[Any]:
        """Gather as many values from each row's start as the longest has, and then overwrite those past its end."""
        if not self._shards:
            return super().take_padded(rows, pad, dtype)
        segments, starts, stops = self.locate(rows)
        lengths = stops - starts
        longest = lengths.item(lengths.argmax())
        sizes = self._sizes.take(segments)
        (near_end,) = (starts + longest > sizes).nonzero()
        if not longest or (len(near_end) and longest > sizes.take(near_end).min()):
            return super().take_padded(rows, pad, dtype)
        starts[near_end] = 0  # These would run past the ends of their shards, so they are copied one by one.
        runs = self.values.take_runs_in(segments, self.firsts.take(segments) + starts, longest)
        for place in near_end.tolist():
            runs[place, : lengths[place]] = self._take_few([rows.item(place)])[0]
        padded = runs.astype(dtype, copy=False)
        narrow = np.min_scalar_type(longest)
        np.copyto(padded, pad, where=np.arange(longest, dtype=narrow) >= lengths.astype(narrow)[:, None])
        return padded

    def take_parts(self, rows: Indices, starts: Indices, lengths: Indices) -> list[NDArray[Any]]:
        should_warm = self.values.count_batch_of_views(len(rows))
        if self._shards and len(rows) <= _FEW_ROWS and not should_warm:
            runs = zip(self._take_few(rows.tolist()), starts.tolist(), lengths.tolist(), strict=True)
            return [row[start : start + length] for row, start, length in runs]
        segments, firsts, _ = self.locate(rows)
        return self._slices(segments, firsts + starts, firsts + starts + lengths, should_warm)

    def take_runs(self, rows: Indices, starts: Indices, length: int) -> NDArray[Any]:
        segments, firsts, _ = self.locate(rows)
        return self.values.take_runs(self.firsts.take(segments) + firsts + starts, length)

    def _slices(self, segments: Indices, starts: Indices, stops: Indices, should_warm: bool) -> list[NDArray[Any]]:
        """Return the values from each start to its stop, in the shard that `segments` numbers.

        They are views if the files are mapped. With `should_warm`, they are first brought from the disk together.
        """
        if self.values.in_memory and self.values.is_native:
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
        if self._shards and len(rows) <= _FEW_ROWS:
            return np.array(list(map(len, self._take_few(rows.tolist()))), _INDEX)[:, None]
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
        entries = rows + segments + _THIS_AND_NEXT  # each segment has one offset more than it has rows
        if self._shards and len(rows):
            found = bounds = self._offsets.take_in(segments, entries).reshape(2, -1)
        else:
            found = bounds = self._offsets.take(entries.ravel()).reshape(2, -1)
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
