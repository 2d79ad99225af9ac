"""One array over the address range of many, so that a gather across shards is a single numpy call."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from time import perf_counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mmaptool.machine.system.addresses import Memory
from mmaptool.reading import Indices
from mmaptool.reading.mapping import c_strides
from mmaptool.reading.paging import SUSPICIOUS_SECONDS, WARM_BATCHES, Pager

_CACHE_LINE = 64


class Span:
    """A Span is the range of addresses from a field's first mapped piece to its last, cut into slots of `step` bytes.

    Every row starts at a slot. Slots between the pieces are not mapped, so only checked rows may become slots.
    """

    def __init__(self, pieces: Sequence[NDArray[Any]], first_rows: Indices, pager: Pager) -> None:
        """Treat the addresses of many mapped shards as one array, so that a batch is gathered in a single numpy call.

        That array's entries are called slots. `first_rows` has the number of each shard's first row.
        """
        self.pieces = pieces
        self.pager = pager
        starts, ends = np.array(pager.regions, np.int64).T
        self.origin = int(starts.min())
        self.size = int(ends.max()) - self.origin
        self.stride = _stride(pieces)
        self.step = math.gcd(self.stride, *(starts - self.origin).tolist())  # the bytes from one slot to the next
        self._slots_per_row = self.stride // self.step
        self._shifts = (starts - self.origin) // self.step - first_rows * self._slots_per_row
        self.touch = np.asarray(Memory(self.origin, self.size, owner=pieces))[:: self.step].__getitem__
        self._chars = bytes_at(self.origin)

    @staticmethod
    def covers(pieces: Sequence[NDArray[Any]]) -> bool:
        """Tell whether these mapped shards can be read as one array, which makes gathering a batch a single call.

        They must have one dtype and stride, with no gap inside a row.
        """
        stride, dtype = _stride(pieces), pieces[0].dtype
        return all(
            piece.dtype == dtype and piece[:1].flags.c_contiguous and (len(piece) == 1 or piece.strides[0] == stride)
            for piece in pieces
        )

    def slots(self, rows: Indices, pieces: Indices) -> Indices:
        """Turn row numbers into indices of the one array that spans all the shards. `pieces` has each row's shard."""
        slots: Indices = self._shifts.take(pieces) + (rows if self._slots_per_row == 1 else rows * self._slots_per_row)
        return slots

    def as_bytes(self, starts: Indices, stops: Indices) -> list[bytes]:
        """Return the bytes from each start to its stop, for a span whose slots are bytes."""
        chars = self._chars
        return [chars[start:stop] for start, stop in zip(starts.tolist(), stops.tolist(), strict=True)]


class Gather:
    """A Gather copies the row at each slot of a span, or the `run` rows that start there."""

    def __init__(self, span: Span, run: int | None = None) -> None:
        """Prepare to copy rows, or runs of `run` rows, from many mapped shards through one view over them all."""
        self._span = span
        self._pager = span.pager
        first = span.pieces[0]
        shape = first.shape[1:]
        self._item_bytes, *strides = c_strides(first.shape, first.dtype)
        if run is not None:
            shape, strides = (run, *shape), [span.stride, *strides]
            self._item_bytes += (run - 1) * span.stride
        memory = np.asarray(Memory(span.origin, span.size, owner=span.pieces))
        slots = (span.size - self._item_bytes) // span.step + 1
        view: NDArray[Any] = np.ndarray((slots, *shape), first.dtype, memory, strides=(span.step, *strides))
        # Only methods are kept: a debugger that printed these arrays would read the gaps.
        self._index = view.__getitem__
        # `take` is the faster, but it would begin by copying any other array whole.
        self._take = view.take if view.flags.c_contiguous and view.flags.aligned else None
        # A copy waits for each row's page-table walk in turn. Reading one byte of each first lets the CPU overlap them.
        self._touch = span.touch if self._item_bytes > _CACHE_LINE else None

    def copy(self, slots: Indices, wanted_bytes: Indices | None = None) -> NDArray[Any]:
        """Copy a batch out of the mapped shards, prefetching it from disk if recent batches were not cached.

        `slots` are its rows' indices in the array that spans all the shards.

        `wanted_bytes` is how much will be read from each slot on, if that is more than is copied here.
        """
        pager = self._pager
        pager.calm_batches += 1
        if pager.calm_batches == WARM_BATCHES:
            pager.withdraw_advice()
        if pager.cold_batches > 0:
            starts = slots * self._span.step + self._span.origin
            pager.prefetch(starts, starts + (self._item_bytes if wanted_bytes is None else wanted_bytes))
        began = perf_counter()
        if self._touch:
            self._touch(slots)
        rows = self._take(slots, 0) if self._take else self._index(slots)
        if perf_counter() - began > SUSPICIOUS_SECONDS:
            pager.look_for_faults(len(slots))
        return rows


def bytes_at(address: int) -> Any:
    """Return a pointer whose slices are `bytes` at once, where an array's would first be views.

    It checks no bounds, and does not keep the memory mapped, so the caller must do both.
    """
    return ctypes.cast(address, ctypes.POINTER(ctypes.c_char))


def _stride(pieces: Sequence[NDArray[Any]]) -> int:
    """Return the bytes from one row to the next. A piece of a single row does not show that."""
    return next((piece.strides[0] for piece in pieces if len(piece) > 1), pieces[0][:1].nbytes)
