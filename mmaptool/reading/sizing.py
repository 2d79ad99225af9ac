"""How large the loader's batches are. It needs no torch, so that `plan` can ask too."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from mmaptool.errors import UsageError
from mmaptool.reading import Indices
from mmaptool.store.schema import FieldSpec

if TYPE_CHECKING:
    from mmaptool.reading.readers import FieldReader
    from mmaptool.reading.storage import Storage

_INT64 = np.dtype(np.int64)
_SAMPLED_ROWS = 256


def tensor_dtype(spec: FieldSpec, *, windows: bool = False) -> np.dtype[Any]:
    """Embeddings and losses want int64, and torch can do little with uint16, uint32 or dates."""
    holds_ids = spec.tokenizer or spec.categories or spec.name == "tokens" or windows
    is_awkward = spec.dtype.kind in "mM" or spec.dtype in (np.uint16, np.uint32)
    return _INT64 if is_awkward or (holds_ids and spec.dtype.kind in "iu") else spec.dtype


def padded_row_bytes(reader: FieldReader) -> int:
    """What the loader makes of a ragged row that is padded to the longest. It reads the length of every row."""
    from mmaptool.reading.readers import scan  # `plan` seldom gets here, and starts sooner without it

    hull = np.zeros(len(reader.spec.shape), np.int64)
    for rows in scan(reader.rows):
        hull = np.maximum(hull, reader.row_shapes(rows).max(axis=0))
    return math.prod([*hull.tolist(), tensor_dtype(reader.spec).itemsize])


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
