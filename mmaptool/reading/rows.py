"""What datasets and fields have in common: rows that are chosen by numpy's rules, or taken in batches."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from mmaptool.errors import UsageError
from mmaptool.reading import Indices
from mmaptool.reading.order import Schedule, Shuffle
from mmaptool.reading.single import checked_row
from mmaptool.reading.storage import Storage
from mmaptool.reading.views import Subset

if TYPE_CHECKING:
    from typing_extensions import Self

_SIGNED, _UNSIGNED = np.dtype(np.int64), np.dtype(np.uint64)


class Indexed(ABC):
    """Indexed is the base of Dataset and Field, and gives both their iteration, subsets and batches."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __getitem__(self, key: Any) -> Any: ...

    @abstractmethod
    def _copy(self, rows: Indices) -> Any:
        """Return rows that are known to exist, in memory of their own."""

    @abstractmethod
    def _own_storage(self) -> Storage:
        """Return a storage that holds this object's fields and no others."""

    @abstractmethod
    def _over(self, storage: Storage) -> Self:
        """Return an object of this class over `storage`, which is a view of `_own_storage()`."""

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        """Return a stock DataLoader's list of samples in one gather. They are writable, so torch does not warn."""
        return unbind(self._copy(np.asarray(choose_rows(np.array(indices, np.int64), len(self)))))

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def subset(self, rows: Any) -> Self:
        """Return a view of the rows that a slice, an index array or a mask chooses, in that order. Nothing is read."""
        chosen = range(len(self))[rows] if isinstance(rows, slice) else choose_rows(rows, len(self))
        if isinstance(chosen, int) or (isinstance(chosen, np.ndarray) and chosen.ndim != 1):
            raise UsageError("a subset takes a slice, a mask, or a flat list of row numbers", "for one row, use [row]")
        return self._over(Storage.opened(Subset(self._own_storage(), chosen)))

    def batches(
        self,
        batch_size: int,
        *,
        shuffle: Shuffle = True,
        seed: int = 0,
        epoch: int = 0,
        start: int = 0,
        rank: int = 0,
        world_size: int = 1,
        drop_last: bool = False,
    ) -> Batches:
        """Return one epoch of writable batches, shuffled in constant memory: fully, or by "blocks" for a slow disk.

        `seed` and `epoch` decide the order, and `start` skips that many batches without reading them. Ranks get
        disjoint rows in the same number of batches. In a shuffled epoch, `len(self) % world_size` rows sit out.
        """
        schedule = Schedule(self._own_storage(), batch_size, shuffle, seed, epoch, start, rank, world_size, drop_last)
        return Batches(schedule, self._copy)


class Batches:
    """Batches iterates over one epoch. Its `len` is the number of batches left."""

    def __init__(self, schedule: Schedule, read: Callable[[Indices], Any]) -> None:
        self._rows = iter(schedule)
        self._left = len(schedule)
        self._read = read

    def __len__(self) -> int:
        return self._left

    def __iter__(self) -> Batches:
        return self

    def __next__(self) -> Any:
        rows = next(self._rows)
        self._left -= 1
        return self._read(rows)


def unbind(batch: Any) -> list[Any]:
    """Split a batch, which may be a dict by field, into a list of samples."""
    if isinstance(batch, dict):
        return [dict(zip(batch, row, strict=True)) for row in zip(*map(unbind, batch.values()), strict=True)]
    return list(batch)


def choose_rows(key: Any, length: int) -> int | range | Indices:
    """Turn an index into a row, a run or an array of rows, each from 0 to `length - 1`, or raise IndexError."""
    if type(key) is np.ndarray and key.dtype is _SIGNED and key.ndim == 1 and len(key):
        unsigned = key.view(_UNSIGNED)  # negatives become huge, so one comparison checks both ends
        if unsigned.item(unsigned.argmax()) < length:  # a quarter of the time of `max`
            return key
    if isinstance(key, int | np.integer) and not isinstance(key, bool):
        return checked_row(int(key), length)
    if isinstance(key, slice) or key is Ellipsis:
        rows = range(length)[slice(None) if key is Ellipsis else key]
        if rows.step == 1:
            return range(rows.start, rows.start + len(rows))
        return np.arange(rows.start, rows.stop, rows.step, dtype=_SIGNED)
    return _choose_by_array(key, length)


def _choose_by_array(key: Any, length: int) -> int | Indices:
    """Turn a mask, or a list or array of integers, into checked row numbers."""
    array = np.asarray(key)
    if array.dtype.kind == "b":
        if array.shape != (length,):
            raise IndexError(f"expected a mask of the shape ({length},), found {array.shape}")
        return np.flatnonzero(array)
    if not array.size and (array.dtype.kind in "iu" or not isinstance(key, np.ndarray)):
        return array.astype(_SIGNED)
    if array.dtype.kind not in "iu" or isinstance(key, tuple):
        found = f"an array of {key.dtype}" if isinstance(key, np.ndarray) else type(key).__name__
        raise IndexError(f"rows are chosen by an integer, a slice, or an array of integers or booleans; found {found}")
    if not array.ndim:
        return checked_row(int(array), length)
    lowest = int(array.min())
    checked_row(lowest, length)
    checked_row(int(array.max()), length)
    rows = array.astype(_SIGNED)
    if lowest < 0:
        rows[rows < 0] += length
    return rows
