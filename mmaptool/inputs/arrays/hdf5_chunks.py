"""Decompressing the chunks of a gzipped HDF5 dataset, which h5py does on one thread and with a slower zlib."""

from __future__ import annotations

import itertools
import math
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np
from numpy.typing import NDArray

_DEFLATE, _SHUFFLE = 1, 2  # HDF5's codes for those filters
_zlib = import_module("isal.isal_zlib" if find_spec("isal") else "zlib")  # isal is built for x86 and ARM alone.


def filters_of(dataset: Any) -> list[tuple[int, bytes]]:
    """Return the code and the name of each filter that a dataset's chunks went through, in order."""
    pipeline = dataset.id.get_create_plist()
    return [(code, name) for code, _, _, name in map(pipeline.get_filter, range(pipeline.get_nfilters()))]


def is_deflated(dataset: Any) -> bool:
    """Return whether a dataset has just the filters that `read_deflated` undoes."""
    return [code for code, _ in filters_of(dataset)] in ([_DEFLATE], [_SHUFFLE, _DEFLATE])


def read_deflated(dataset: Any, start: int, stop: int) -> NDArray[Any]:
    """Return `dataset[start:stop]`, for a gzipped dataset whose values are laid out as numpy's are."""
    chunk_shape, dtype, is_shuffled = dataset.chunks, dataset.dtype, dataset.shuffle
    lows, highs = (start, *[0] * (dataset.ndim - 1)), (stop, *dataset.shape[1:])
    rows = np.empty((stop - start, *highs[1:]), dtype)
    by_axis = [_chunks_along(*axis) for axis in zip(lows, highs, chunk_shape, strict=True)]
    for overlaps in itertools.product(*by_axis):
        corner, in_chunk, in_rows = zip(*overlaps, strict=True)
        content = _inflate(dataset, corner, math.prod(chunk_shape) * dtype.itemsize)
        if content is None:
            return np.asarray(dataset[start:stop])
        if is_shuffled:
            content = _unshuffle(content, dtype.itemsize)
        rows[in_rows] = content.view(dtype).reshape(chunk_shape)[in_chunk]
    return rows


def _chunks_along(low: int, high: int, length: int) -> list[tuple[int, slice, slice]]:
    """List the chunks that cover `low` to `high` on one axis.

    Each comes as where it starts, the part of it that is wanted, and where that part goes in the result.
    """
    overlaps = []
    for corner in range(low - low % length, high, length):
        first, last = max(corner, low), min(corner + length, high)
        overlaps.append((corner, slice(first - corner, last - corner), slice(first - low, last - low)))
    return overlaps


def _inflate(dataset: Any, corner: tuple[int, ...], size: int) -> NDArray[np.uint8] | None:
    """Return the `size` bytes of one chunk, or None to leave it to h5py, which fills in or reports what is amiss."""
    try:
        skipped_filters, compressed = dataset.id.read_direct_chunk(corner)
        stream = _zlib.decompressobj()
        content = stream.decompress(compressed, size + 1)  # The bound keeps a corrupt chunk from filling the memory.
    except (OSError, RuntimeError, _zlib.error):  # It was never written, or it is damaged.
        return None
    is_whole = stream.eof and len(content) == size and not skipped_filters
    return np.frombuffer(content, np.uint8) if is_whole else None


def _unshuffle(content: NDArray[np.uint8], itemsize: int) -> NDArray[np.uint8]:
    """Undo the shuffle filter, which stores the first bytes of all the values, then their second bytes, and so on."""
    values = np.empty((len(content) // itemsize, itemsize), np.uint8)
    for place, plane in enumerate(content.reshape(itemsize, -1)):
        values[:, place] = plane  # This is several times as fast as one transpose.
    return values.reshape(-1)
