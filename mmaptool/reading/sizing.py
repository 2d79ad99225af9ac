"""The sizes and dtypes of the loader's batches. This module needs no torch, so that `plan` can use it too."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from mmaptool.errors import UsageError
from mmaptool.reading import Indices
from mmaptool.reading.meanings import TOKEN_TYPES
from mmaptool.store.schema import FieldSpec

if TYPE_CHECKING:
    from mmaptool.reading.readers import FieldReader
    from mmaptool.reading.storage import Storage

_INT64 = np.dtype(np.int64)
_SAMPLED_ROWS = 256


def tensor_dtype(spec: FieldSpec, *, windows: bool = False) -> np.dtype[Any]:
    """Return the dtype in which the loader gives a field.

    Ids become int64, which embeddings and losses want. So do uint16, uint32 and dates, with which torch can do little.
    """
    holds_ids = spec.tokenizer or spec.categories or spec.name == "tokens" or windows
    holds_ids = holds_ids or spec.name.rpartition(".")[2] == TOKEN_TYPES
    is_awkward = spec.dtype.kind in "mM" or spec.dtype in (np.uint16, np.uint32)
    return _INT64 if is_awkward or (holds_ids and spec.dtype.kind in "iu") else spec.dtype


def padded_row_bytes(reader: FieldReader) -> int:
    """Return the bytes of a ragged row once it is padded to the field's longest. This reads every row's length."""
    from mmaptool.reading.readers import scan  # `plan` seldom gets here, and starts sooner without it

    longest = np.zeros(len(reader.spec.shape), np.int64)
    for rows in scan(reader.rows):
        longest = np.maximum(longest, reader.row_shapes(rows).max(axis=0))
    return math.prod([*longest.tolist(), tensor_dtype(reader.spec).itemsize])


def ragged_readers(storage: Storage) -> list[FieldReader]:
    """Return the fields whose longest row in a batch counts against `max_tokens`. There must be at least one."""
    readers = [reader for reader in storage.readers.values() if reader.spec.kind == "ragged"]
    if not readers:
        raise UsageError("max_tokens is for rows that vary in length, and these do not", "use batch_size")
    return readers


def check_budget(longest: int, max_tokens: int) -> None:
    """Raise if the longest row is over `max_tokens`, since no batch could then hold it."""
    if longest > max_tokens:
        raise UsageError(
            f"a row has {longest:,} tokens, which is more than max_tokens={max_tokens}",
            "raise max_tokens to the longest row, or use packed(), which cuts long documents",
        )


def typical_row_bytes(storage: Storage) -> int:
    """Estimate the mean bytes of a row, over all fields, from a sample, to size a block shuffle's reads by."""
    rows = spread_rows(storage.rows, _SAMPLED_ROWS)
    sizes = (
        int(each.row_shapes(rows).prod(axis=1).sum()) * each.spec.dtype.itemsize for each in storage.readers.values()
    )
    return max(1, sum(sizes) // max(1, len(rows)))


def spread_rows(rows: int, count: int) -> Indices:
    """Return `count` row numbers spread evenly from the first row to the last, or all of them if there are fewer."""
    count = min(rows, count)
    return np.arange(count, dtype=np.int64) * (rows - 1) // max(1, count - 1)
