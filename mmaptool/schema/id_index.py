"""A hash table in two numpy arrays, which is searched for many keys at once.

A dict would take several times the memory and hold the GIL, and Arrow would build its table again for every block.
"""

from __future__ import annotations

import itertools

import numpy as np
from numpy.typing import NDArray

from mmaptool.schema.coding import NO_CODE
from mmaptool.schema.id_hashing import IDS_AT_ONCE, spread

_SLOTS_PER_KEY = 2
_SPARE_SLOTS = 1024  # With these, every search of a tiny table soon meets an empty slot too.


class RepeatedKeyError(ValueError):
    """Two rows have the same key. Its arguments are their numbers, the lower first."""


class KeyIndex:
    """A KeyIndex finds the row number of keys, which are rows of one or two 64-bit words.

    Each slot holds a row number or NO_CODE. A key whose own slot is taken goes 1 slot further, then 2 more, and so on.
    """

    def __init__(self, keys: NDArray[np.uint64]) -> None:
        self.keys = keys
        self._slots = np.full(_SLOTS_PER_KEY * len(keys) + _SPARE_SLOTS, NO_CODE, np.int32)
        for start in range(0, len(keys), IDS_AT_ONCE):
            self._insert(start, min(start + IDS_AT_ONCE, len(keys)))

    @property
    def nbytes(self) -> int:
        return self.keys.nbytes + self._slots.nbytes

    def _insert(self, start: int, stop: int) -> None:
        """Give each of these rows a slot. Where several try for an empty one, those that lose go on."""
        rows, places = np.arange(start, stop, dtype=np.int32), spread(self.keys[start:stop], len(self._slots))
        for step in itertools.count(1):
            holders = self._slots.take(places)
            self._slots[places] = np.where(holders == NO_CODE, rows, holders)
            holders = self._slots.take(places)
            losers = np.flatnonzero(holders != rows)
            if not len(losers):
                return
            rows, holders = rows.take(losers), holders.take(losers)
            is_repeat = ~_differ(self.keys.take(rows, axis=0), self.keys.take(holders, axis=0))
            if is_repeat.any():
                first = is_repeat.argmax()
                raise RepeatedKeyError(*sorted([int(rows[first]), int(holders[first])]))
            places = self._further(places.take(losers), step)

    def find(self, keys: NDArray[np.uint64]) -> NDArray[np.int32]:
        """Return the row number of each key, or NO_CODE for one that is not there."""
        places = spread(keys, len(self._slots))
        rows = holders = self._slots.take(places)
        searching = None  # the indices of the keys that are left, once some have been settled
        for step in itertools.count(1):
            unsettled = np.flatnonzero(_differ(self.keys.take(holders, axis=0), keys) & (holders != NO_CODE))
            if not len(unsettled):
                break
            searching = unsettled if searching is None else searching.take(unsettled)
            keys, places = keys.take(unsettled, axis=0), self._further(places.take(unsettled), step)
            rows[searching] = holders = self._slots.take(places)
        return rows

    def _further(self, places: NDArray[np.int64], step: int) -> NDArray[np.int64]:
        places += step
        places[places >= len(self._slots)] -= len(self._slots)
        return places


def _differ(keys: NDArray[np.uint64], others: NDArray[np.uint64]) -> NDArray[np.bool_]:
    """Return which rows differ in any word. Viewing a row's flags as one number is far quicker than `any`."""
    differs: NDArray[np.bool_] = (keys != others).view(f"u{keys.shape[1]}").ravel() != 0
    return differs
