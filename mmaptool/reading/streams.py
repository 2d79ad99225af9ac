"""A field's values end to end, as the stream of steps that windows are cut from."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mmaptool.reading import Indices
from mmaptool.reading.readers import FieldReader, ValueStream, scan


def stream_of(reader: FieldReader) -> ValueStream:
    """Return a field's values as one stream: the stored one if there is any, and otherwise one made of its rows."""
    stored = reader.stream()
    return RowStream(reader) if stored is None else stored


class RowStream:
    """A RowStream is a ValueStream that reads through rows. For ragged rows it keeps each start, at 8 bytes a row."""

    def __init__(self, reader: FieldReader) -> None:
        """Present any reader's rows as one flat stream of values, to cut windows from.

        Ragged rows' sizes are read now.
        """
        self._reader = reader
        self._row_size = math.prod(reader.spec.fixed_shape)
        self._bounds: Indices | None = None
        if reader.spec.kind != "fixed":
            sizes = [reader.row_shapes(rows).prod(axis=1) for rows in scan(reader.rows)]
            self._bounds = np.concatenate([[0], *sizes]).cumsum(dtype=np.int64)

    def __len__(self) -> int:
        return self._reader.rows * self._row_size if self._bounds is None else int(self._bounds[-1])

    def run(self, start: int, stop: int) -> NDArray[Any]:
        """Return a range of the stream's values, from whichever rows it crosses."""
        if self._bounds is None:
            first, skipped = divmod(start, self._row_size)
            values: NDArray[Any] = self._reader.run(first, -(-stop // self._row_size)).reshape(-1)
            return values[skipped : skipped + stop - start]
        rows = np.arange(self._bounds.searchsorted(start, "right") - 1, self._bounds.searchsorted(stop), dtype=np.int64)
        starts, stops = np.maximum(self._bounds[rows], start), np.minimum(self._bounds[rows + 1], stop)
        return np.concatenate(self._reader.take_parts(rows, starts - self._bounds[rows], stops - starts))

    def take_runs(self, starts: Indices, length: int) -> NDArray[Any]:
        """Return the `length` values at each start, as a batch of windows."""
        runs = np.empty((len(starts), length), self._reader.spec.dtype)
        for position, start in enumerate(starts.tolist()):
            runs[position] = self.run(start, start + length)
        return runs

    def prefetch(self, starts: Indices, lengths: Indices) -> None:
        """Do nothing. Neighbours in this stream are not neighbours on the disk, so there is nothing to gain."""
