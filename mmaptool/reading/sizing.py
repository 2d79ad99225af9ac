"""How large the loader's batches are. It needs no torch, so that `plan` can ask too."""

from __future__ import annotations

import math
import weakref
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from mmaptool.errors import UsageError
from mmaptool.reading import Indices
from mmaptool.store.schema import FieldSpec

if TYPE_CHECKING:
    from mmaptool.reading.readers import FieldReader
    from mmaptool.reading.storage import Storage

_INT64 = np.dtype(np.int64)
_SAMPLED_ROWS = 256
_LARGEST_KEPT = 2**14


def tensor_dtype(spec: FieldSpec, *, windows: bool = False) -> np.dtype[Any]:
    """Embeddings and losses want int64, and torch can do little with uint16, uint32 or dates."""
    holds_ids = spec.tokenizer or spec.categories or spec.name == "tokens" or windows
    is_awkward = spec.dtype.kind in "mM" or spec.dtype in (np.uint16, np.uint32)
    return _INT64 if is_awkward or (holds_ids and spec.dtype.kind in "iu") else spec.dtype


def batch_parts(rows: Any, batch_size: int, *, pad: bool = False, max_tokens: int | None = None) -> tuple[int, ...]:
    """The bytes of each tensor in the largest batch that the loader can make of a dataset, a field or a view.

    Text and bytes make no tensors. With `max_tokens`, a `batch_size` above 1 caps the rows. The first call reads the
    length of every ragged row, and later ones nothing.
    """
    storage: Storage = rows._own_storage()
    count = min(batch_size, storage.rows)
    if max_tokens is not None:
        extremes = [_extremes(reader) for reader in budgeted(storage)]
        check_budget(max(each.hull[0] for each in extremes), max_tokens)
        most = max_tokens // max(1, *(each.shortest for each in extremes))
        count = min(most, count if batch_size > 1 else storage.rows)

    def values(reader: FieldReader) -> int:
        if reader.spec.kind == "fixed":
            return count * math.prod(reader.spec.fixed_shape)
        found = _extremes(reader)
        padded = min(count * found.hull[0], max_tokens or 2**63) * math.prod(found.hull[1:])
        largest = found.sizes[:count]
        return padded if pad or not count else min(padded, int(largest.sum() + largest[-1] * (count - len(largest))))

    numeric = [reader for reader in storage.readers.values() if reader.spec.kind in ("fixed", "ragged")]
    return tuple(values(each) * tensor_dtype(each.spec, windows=each.holds_windows).itemsize for each in numeric)


def budgeted(storage: Storage) -> list[FieldReader]:
    """The fields whose longest row in a batch counts against `max_tokens`."""
    if readers := [reader for reader in storage.readers.values() if reader.spec.kind == "ragged"]:
        return readers
    raise UsageError("max_tokens is for rows that vary in length, and these do not", "use batch_size")


def check_budget(longest: int, max_tokens: int) -> None:
    if longest > max_tokens:
        raise UsageError(
            f"a row has {longest:,} tokens, which is more than max_tokens={max_tokens}",
            "raise max_tokens to the longest row, or use packed(), which cuts long documents",
        )


def typical_row_bytes(storage: Storage) -> int:
    rows = spread_rows(storage.rows, _SAMPLED_ROWS)
    sizes = (
        int(each.row_shapes(rows).prod(axis=1).sum()) * each.spec.dtype.itemsize for each in storage.readers.values()
    )
    return max(1, sum(sizes) // max(1, len(rows)))


def spread_rows(rows: int, count: int) -> Indices:
    """As many rows, or all, from the first to the last."""
    count = min(rows, count)
    return np.arange(count, dtype=np.int64) * (rows - 1) // max(1, count - 1)


class _Extremes(NamedTuple):
    hull: list[int]  # the greatest length along each dimension
    shortest: int  # along the first
    sizes: Indices  # of the largest rows, in falling order


_known: weakref.WeakKeyDictionary[FieldReader, _Extremes] = weakref.WeakKeyDictionary()


def _extremes(reader: FieldReader) -> _Extremes:
    from mmaptool.reading.readers import scan  # `plan` seldom gets here, and starts sooner without it

    if reader not in _known:
        source = reader.distinct()
        hull, shortest, sizes = np.zeros(len(reader.spec.shape), np.int64), 2**63, np.zeros(0, np.int64)
        for rows in scan(source.rows):
            shapes = source.row_shapes(rows)
            hull, shortest = np.maximum(hull, shapes.max(axis=0)), min(shortest, int(shapes[:, 0].min()))
            sizes = np.sort(np.append(sizes, shapes.prod(axis=1)))[-_LARGEST_KEPT:]
        # Where rows repeat, a batch may hold the largest several times.
        _known[reader] = _Extremes(hull.tolist(), shortest, sizes[::-1] if source is reader else sizes[-1:])
    return _known[reader]
