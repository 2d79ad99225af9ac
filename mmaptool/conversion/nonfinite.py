"""Counting the NaN and infinite values that a conversion writes, for its account."""

from __future__ import annotations

from collections import Counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mmaptool.schema.rows import INFINITE, NAN
from mmaptool.store.columns import Columns, Ragged
from mmaptool.units import bfloat16

# The bits of infinity in the floats of 16 bits. Without its sign, any greater pattern is a NaN.
_INFINITY_BITS = {np.dtype("<f2"): 0x7C00, bfloat16(): 0x7F80}
_MAGNITUDE_BITS = 0x7FFF


def count_nonfinite(columns: Columns) -> Counter[str]:
    """Return a tally of the NaN and the infinite values in each field."""
    tally: Counter[str] = Counter()
    for name, column in columns.items():
        tally[NAN + name], tally[INFINITE + name] = _count(column.values if isinstance(column, Ragged) else column)
    return +tally


def _count(values: NDArray[Any]) -> tuple[int, int]:
    """Return how many of an array's values are NaN, and how many are infinite."""
    infinity = _INFINITY_BITS.get(values.dtype)
    if infinity:  # numpy is slow at float16, and has no bfloat16.
        magnitudes = values.view("<u2") & _MAGNITUDE_BITS
        return int(np.count_nonzero(magnitudes > infinity)), int(np.count_nonzero(magnitudes == infinity))
    if values.dtype.names:
        counts = [_count(values[member]) for member in values.dtype.names]
        return sum(nans for nans, _ in counts), sum(infinities for _, infinities in counts)
    if values.dtype.kind not in "fc":
        return 0, 0
    nonfinite = values.size - int(np.count_nonzero(np.isfinite(values)))
    nans = int(np.count_nonzero(np.isnan(values))) if nonfinite else 0
    return nans, nonfinite - nans
