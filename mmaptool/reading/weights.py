"""`weights`: an epoch of rows that are drawn independently, each in proportion to its weight.

The row at a position of the epoch depends only on the weights, the seed, the epoch and that position. So ranks get
independent draws, and a checkpoint needs no random state.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from mmaptool.errors import InputError, UsageError
from mmaptool.reading import Indices
from mmaptool.reading.field import Field
from mmaptool.reading.order import Schedule
from mmaptool.reading.permutations import uniform_at

_MOST_BLOCKS = 2**22  # Their totals take 32 MiB.
_VALUES_AT_ONCE = 2**17


class Weights:
    """Weights finds the row at which the running total of the weights passes a given value.

    Only the total before each block of rows is kept, which bounds the memory. The weights within a block are read
    again for each draw. A block is a single row unless there are millions.
    """

    def __init__(self, values: Field | NDArray[Any], rows: int) -> None:
        """Read the weights once, to check them, add them up, and make the `digest` by which a checkpoint knows them."""
        _check_form(values, rows)
        self._values, self._rows = values, rows
        self._block_rows = max(1, -(-rows // _MOST_BLOCKS))
        self._blocks_at_once = max(1, _VALUES_AT_ONCE // self._block_rows)
        self._totals = np.zeros(-(-rows // self._block_rows) + 1)
        digest = xxhash.xxh3_64()
        for block in range(0, len(self._totals) - 1, self._blocks_at_once):
            first = block * self._block_rows
            chunk = np.ascontiguousarray(values[first : first + self._blocks_at_once * self._block_rows], "<f8")
            _check_values(chunk, first)
            digest.update(chunk.data)
            self._add_up(chunk, block)
        self.digest = digest.hexdigest()
        if not self._totals[-1]:
            raise InputError("every weight is 0, so no row can be drawn", "give at least one row a weight above 0")
        if self._totals[-1] == math.inf:
            raise InputError("the weights add up to more than a float can hold", "divide them by the largest")

    def _add_up(self, chunk: NDArray[np.float64], block: int) -> None:
        """Extend the totals by the blocks in a chunk of weights.

        They are added one by one, as in `_find_within`, so that both round alike.
        """
        if len(chunk) % self._block_rows:
            chunk = np.pad(chunk, (0, -len(chunk) % self._block_rows))
        blocks = chunk.reshape(-1, self._block_rows)
        totals = self._totals[block : block + len(blocks) + 1]
        with np.errstate(over="ignore"):
            totals[1:] = blocks.cumsum(axis=1)[:, -1] if self._block_rows > 1 else chunk
            totals.cumsum(out=totals)

    def rows_at(self, shares: NDArray[np.float64]) -> Indices:
        """Return the row that lies at each of these shares of the total weight, which are from 0 up to 1."""
        order = shares.argsort()  # Searches in ascending order miss the CPU's cache far less often.
        targets = np.minimum(shares.take(order) * self._totals[-1], np.nextafter(self._totals[-1], 0))
        found = self._totals.searchsorted(targets, "right") - 1
        if self._block_rows > 1:
            for start in range(0, len(found), self._blocks_at_once):
                part = slice(start, start + self._blocks_at_once)
                found[part] = self._find_within(found[part], targets[part])
        rows = np.empty(len(found), np.int64)
        rows[order] = found
        return rows

    def _find_within(self, blocks: Indices, targets: NDArray[np.float64]) -> Indices:
        """Return the row of each block at which the running total passes the target beside it."""
        rows = np.arange(self._block_rows)[:, None] + blocks * self._block_rows  # Each column is a block.
        totals = self._values[np.minimum(rows, self._rows - 1)].astype(np.float64, copy=False)
        totals[rows >= self._rows] = 0
        totals.cumsum(axis=0, out=totals)
        totals += self._totals.take(blocks)
        if (totals[-1] != self._totals.take(blocks + 1)).any():
            raise UsageError("the weights were changed after the loader was made", "make a new loader for new weights")
        found: Indices = rows[0] + (totals <= targets).sum(axis=0)
        return found


def _check_form(values: Field | NDArray[Any], rows: int) -> None:
    """Raise unless there is one number for each row."""
    if isinstance(values, Field) and (values.kind != "fixed" or values.categories):
        holds = "categories" if values.categories else f"{values.kind} rows"
        hint = "give an array with one number for each row"
        if values.categories:
            hint += "; 1 / numpy.bincount(codes)[codes] draws each class equally often"
        raise UsageError(f"{values.name!r} holds {holds}, which cannot be weights", hint)
    if values.dtype.kind not in "biuf" or values.shape != (rows,):
        raise UsageError(
            f"weights must be {rows:,} numbers, but they are {values.dtype} of the shape {values.shape}",
            "give one number for each row of what the loader reads",
        )


def _check_values(chunk: NDArray[np.float64], first: int) -> None:
    """Raise if any of these weights, which begin at the row `first`, is negative, infinite or NaN."""
    if not 0 <= chunk.min() <= chunk.max() < math.inf:
        place = np.flatnonzero(~np.isfinite(chunk) | (chunk < 0))[0]
        raise InputError(
            f"the weight of row {first + place} is {chunk[place]}, but a weight must be finite and not negative",
            "give the weight 0 to a row that should never be drawn",
        )


@dataclass(frozen=True)
class _Draws:
    """_Draws maps the positions of one epoch to rows."""

    weights: Weights
    seed: str

    def __getitem__(self, positions: Indices) -> Indices:
        return self.weights.rows_at(uniform_at(positions, self.seed))


@dataclass(frozen=True)
class WeightedSchedule(Schedule):
    """A WeightedSchedule is a Schedule whose epoch has as many draws by weight as there are rows."""

    weights: Weights = field(kw_only=True)

    @classmethod
    def of(cls, plain: Schedule, values: Field | NDArray[Any]) -> WeightedSchedule:
        """Return the schedule with its rows drawn by these weights."""
        if plain.shuffle == "blocks":
            raise UsageError(
                "weights draws rows from all over, and shuffle='blocks' from a few places", "leave one of them out"
            )
        weights = Weights(values, plain.storage.rows)
        return cls(plain.storage, plain.batch_size, True, plain.seed, drop_last=plain.drop_last, weights=weights)

    def describe(self) -> dict[str, Any]:
        return {**super().describe(), "weights": self.weights.digest}

    def _order(self) -> _Draws:
        return _Draws(self.weights, f"weights {self.seed} {self.epoch}")
