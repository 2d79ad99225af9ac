"""Arrays end to end, read as one. Callers have checked every row number."""

from __future__ import annotations

import bisect
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mmaptool.reading import Indices
from mmaptool.reading.mapping import LateArray, Piece
from mmaptool.reading.paging import SCAN_BYTES, Pager, read_ahead
from mmaptool.reading.span import Gather, Span

_BATCHES_PER_PROBE, _ROWS_PER_PROBE = 8, 512  # Both must pass between two probes of whether views are cached.
_MOST_GATHERS = 1024  # Padded batches need one for each width.
_MOST_BUCKETS = 2**17  # 1 MiB of table, which a CPU's cache still holds


class Locator:
    """A Locator finds the shard that holds each row, given the shards' lengths, none of which may be 0.

    A binary search would cost as much as the gather itself, so it divides, or looks in a table, where it can.
    """

    def __init__(self, lengths: Sequence[int]) -> None:
        """Prepare to find the shard of any row quickly, given the shards' lengths.

        Equal shards need only a division. Others get a lookup table if that is small, or else a binary search.
        """
        self.bounds = [0, *itertools.accumulate(lengths)]
        self.starts = np.array(self.bounds[:-1], np.int64)
        self.ends = np.array(self.bounds[1:], np.int64)
        shortest = min(lengths[:-1], default=self.bounds[-1] or 1)
        self._width = np.array(shortest, np.int64)  # numpy converts a Python int at each call
        self._is_even = all(length == shortest for length in lengths[:-1]) and max(lengths, default=0) <= shortest
        self._buckets: Indices | None = None
        if not self._is_even and self.bounds[-1] // shortest <= _MOST_BUCKETS:
            self._buckets = self.ends.searchsorted(np.arange(0, self.bounds[-1], shortest), "right")

    def find_one(self, row: int) -> int:
        return bisect.bisect_right(self.bounds, row) - 1

    def find(self, rows: Indices) -> Indices:
        """Return the number of the shard that holds each of these rows."""
        if self._is_even:
            return rows // self._width
        if self._buckets is None:
            return self.ends.searchsorted(rows, "right")
        # No shard is shorter than a bucket, so a row is in its bucket's first shard or in the next.
        shards = self._buckets.take(rows // self._width)
        shards += rows >= self.ends.take(shards)
        return shards


class Stack:
    """A Stack reads a list of arrays, its pieces, as one array with their rows end to end.

    What it returns is in `dtype`, whatever the pieces' byte order. `in_memory` says that all pieces are mapped.
    """

    def __init__(self, pieces: Sequence[Piece], dtype: np.dtype[Any], row_shape: tuple[int, ...]) -> None:
        self.pieces = [piece for piece in pieces if len(piece)]
        self.dtype = dtype
        self.row_shape = row_shape
        self.locator = Locator([len(piece) for piece in self.pieces])
        self.is_native = all(piece.dtype == dtype for piece in self.pieces)
        self._arrays = [piece for piece in self.pieces if isinstance(piece, np.ndarray) and piece.size]
        self.in_memory = len(self._arrays) == len(self.pieces) > 0
        self._scan_rows = SCAN_BYTES / (math.prod(row_shape) * dtype.itemsize or 1)
        self._next_row = 0
        self._batches_to_probe = self._rows_to_probe = 0
        self._gathers: dict[int | None, Gather] = {}
        self._late = [piece for piece in self.pieces if isinstance(piece, LateArray)]

    def __len__(self) -> int:
        return self.locator.bounds[-1]

    @functools.cached_property
    def _span(self) -> Span | None:
        """Return the span through which one call gathers from all the pieces, or None if they do not allow one."""
        covered = self.in_memory and Span.covers(self._arrays)
        return Span(self._arrays, self.locator.starts, self._pager) if covered else None

    @functools.cached_property
    def _pager(self) -> Pager:
        return Pager(self._arrays if self.in_memory else ())

    @property
    def is_spanned(self) -> bool:
        """Tell whether one call gathers from all the pieces, as `take_in`, `take_runs_in` and `take_bytes` need."""
        return self._span is not None

    def mapped(self, piece: int, *, scan: bool) -> NDArray[Any]:
        """Return a mapped piece to be indexed directly, with the kernel's readahead on only for a scan."""
        self._pager.expect(piece, scan=scan)
        return self._arrays[piece]

    def _settle(self) -> None:
        """Switch to reading a remote field as a local one, once all of it has been fetched."""
        late = self._late  # another thread may clear it
        if late and late[0].is_settled:
            arrays = [piece.mapped() for piece in late]
            self.pieces, self._arrays, self._late = [*arrays], [array for array in arrays if array.size], []
            self.in_memory = len(self._arrays) == len(arrays)
            for name in ("_pager", "_span"):
                vars(self).pop(name, None)

    def run(self, start: int, stop: int) -> NDArray[Any]:
        """Return consecutive rows: a view if one shard has them all in the right byte order, and otherwise a copy.

        Reads that follow each other, or are long, turn the kernel's readahead on.
        """
        if self._late:
            self._settle()
        bounds = self.locator.bounds
        first = bisect.bisect_right(bounds, start) - 1
        scan = start == self._next_row or stop - start >= self._scan_rows
        self._next_row = stop
        if start < stop <= bounds[min(first + 1, len(self.pieces))] and self.is_native:
            self._pager.expect(first, scan=scan)
            return self.pieces[first][start - bounds[first] : stop - bounds[first]]
        rows = np.empty((stop - start, *self.row_shape), self.dtype)
        for number in range(first, bisect.bisect_left(bounds, stop)):
            self._pager.expect(number, scan=scan)
            low, high = max(start, bounds[number]), min(stop, bounds[number + 1])
            rows[low - start : high - start] = self.pieces[number][low - bounds[number] : high - bounds[number]]
        return rows

    def runs(self, starts: Indices, stops: Indices) -> list[NDArray[Any]]:
        """Return the rows from each start to its stop, as a list of arrays.

        A remote shard is fetched and mapped once for all of its runs, and then let go, since the cache may be small.
        """
        self._settle()
        late = self._late
        if not late:
            return list(map(self.run, starts.tolist(), stops.tolist()))
        runs = [np.empty((0, *self.row_shape), self.dtype)] * len(starts)
        filled = np.flatnonzero(stops > starts)
        for number, positions in self._by_piece(starts[filled]):
            piece, first, crossing = late[number], self.locator.bounds[number], []
            array = piece.mapped()
            for place in filled[positions].tolist():
                if stops[place] - first <= len(piece):
                    runs[place] = piece.detach(array[starts[place] - first : stops[place] - first])
                else:
                    crossing.append(place)
            del array  # its room in the cache may be needed for the next
            for place in crossing:
                runs[place] = self.run(int(starts[place]), int(stops[place]))
        return runs

    def take(self, rows: Indices) -> NDArray[Any]:
        """Return a copy of these rows, in one numpy call if the shards can be read as one array."""
        span = self._span
        if span is None or not len(rows):
            return self._take_by_piece(rows)
        slots = rows if len(self.pieces) == 1 else span.slots(rows, self.locator.find(rows))
        return self._copy(span, slots, None)

    def take_runs(self, starts: Indices, length: int) -> NDArray[Any]:
        """Return a copy of the `length` rows at each start, as for a batch of windows.

        Runs that lie within one shard are gathered in one call, and those that cross shards one by one.
        """
        span = self._span
        pieces = self.locator.find(starts)
        whole = self.locator.ends.take(pieces) - starts >= length if span else np.zeros(len(starts), bool)
        if span and np.count_nonzero(whole) == len(starts) > 0:
            return self.take_runs_in(pieces, starts, length)
        runs = np.empty((len(starts), length, *self.row_shape), self.dtype)
        if span and whole.any():
            runs[whole] = self.take_runs_in(pieces[whole], starts[whole], length)
        others = np.flatnonzero(~whole)
        for position, run in zip(others.tolist(), self.runs(starts[others], starts[others] + length), strict=True):
            runs[position] = run
        return runs

    def take_in(self, pieces: Indices, rows: Indices) -> NDArray[Any]:
        """Return a copy of the rows on each line of `rows` in turn. Each must lie in the piece of its column."""
        span = self._span
        assert span
        return self._copy(span, span.slots(rows, pieces).ravel(), None)

    def take_runs_in(self, pieces: Indices, starts: Indices, length: int) -> NDArray[Any]:
        """Return a copy of the `length` rows at each start, which the caller knows to lie in the piece beside it."""
        span = self._span
        assert span
        return self._copy(span, span.slots(starts, pieces), length)

    def take_bytes(self, pieces: Indices, starts: Indices, lengths: Indices) -> list[bytes]:
        """Return runs of a stack of bytes as `bytes` objects. Each must lie in the piece beside it."""
        span = self._span
        assert span
        slots = span.slots(starts, pieces)
        firsts, sizes = slots, lengths
        if np.count_nonzero(lengths) < len(lengths):
            firsts, sizes = slots[lengths > 0], lengths[lengths > 0]
        if len(firsts):  # Touching the start, middle and end of each first lets the waits for memory or disk overlap.
            self._copy(span, firsts, None, sizes)
            span.touch(firsts + (sizes >> 1))
            span.touch(firsts + sizes - 1)
        return span.as_bytes(slots, slots + lengths)

    def count_batch_of_views(self, rows: int) -> bool:
        """Count a batch of ragged rows, which are given as views, and tell whether to prefetch it with `warm`.

        Making views reads nothing, so only `warm` can notice that the data is not cached. Every few batches probe.
        """
        self._batches_to_probe -= 1
        self._rows_to_probe -= rows
        if self._batches_to_probe > 0 or self._rows_to_probe > 0:
            return self._pager.cold_batches > 0
        self._batches_to_probe, self._rows_to_probe = _BATCHES_PER_PROBE, _ROWS_PER_PROBE
        return True

    def warm(self, starts: Indices, lengths: Indices) -> None:
        """Bring these runs of rows into the page cache together, before views of them are read and fault one by one.

        Each must lie within one shard.
        """
        starts, lengths = starts[lengths > 0], lengths[lengths > 0]
        span = self._span
        if span and len(starts):
            self._copy(span, span.slots(starts, self.locator.find(starts)), None, lengths * span.stride)

    def prefetch(self, starts: Indices, lengths: Indices) -> None:
        """Start to bring these runs of rows from the disk for a later batch, each as far as its shard goes.

        Do not wait.
        """
        starts, lengths = starts[lengths > 0], lengths[lengths > 0]
        span = self._span
        if span and len(starts):
            pieces = self.locator.find(starts)
            addresses = span.origin + span.slots(starts, pieces) * span.step
            lengths = np.minimum(lengths, self.locator.ends.take(pieces) - starts)
            read_ahead(addresses, addresses + lengths * span.stride)

    def _copy(self, span: Span, slots: Indices, run: int | None, wanted_bytes: Indices | None = None) -> NDArray[Any]:
        """Copy the row, or the `run` rows, at each index of the array that spans the shards, in native byte order."""
        gather = self._gathers.get(run)
        if gather is None:
            if len(self._gathers) >= _MOST_GATHERS:
                self._gathers = {}
            gather = self._gathers[run] = Gather(span, run)
        rows = gather.copy(slots, wanted_bytes)
        return rows if self.is_native else rows.astype(self.dtype)

    def _take_by_piece(self, rows: Indices) -> NDArray[Any]:
        """Copy the rows one shard at a time, which is the slow way, for shards that cannot be read as one array."""
        self._settle()
        taken = np.empty((len(rows), *self.row_shape), self.dtype)
        for piece, positions in self._by_piece(rows):
            taken[positions] = self.pieces[piece][rows[positions] - self.locator.bounds[piece]]
        return taken

    def _by_piece(self, rows: Indices) -> Iterator[tuple[int, Indices]]:
        """Group rows by shard, so that each is visited once: give its number, and its rows' places in `rows`."""
        order = rows.argsort()
        pieces, firsts = np.unique(self.locator.find(rows[order]), return_index=True)
        return zip(pieces.tolist(), np.split(order, firsts)[1:], strict=True)
