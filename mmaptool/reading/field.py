"""The Field: one named array of a dataset."""

from __future__ import annotations

import operator
import reprlib
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from mmaptool.errors import UsageError
from mmaptool.reading import Indices
from mmaptool.reading.decoding import copy, read
from mmaptool.reading.order import whole_number
from mmaptool.reading.readers import FieldReader
from mmaptool.reading.rows import Indexed, choose_rows
from mmaptool.reading.storage import Storage
from mmaptool.reading.views import Selection
from mmaptool.reading.windows import Window
from mmaptool.store.schema import Kind
from mmaptool.units import MiB, bfloat16, format_count

_BFLOAT16 = bfloat16()
_CHUNK_BYTES = 16 * MiB  # of whole rows, held at once while they are compared or columns are picked from them
_TEXTS_AT_ONCE = 1024


class Field(Indexed):
    """A Field is indexed like an array. Fixed rows come as one, ragged rows as a list, and others as `str` or `bytes`.

    Comparisons go element by element, and a category may be given by its name: `ds["pet"] == "cat"`.
    """

    def __init__(self, storage: Storage, name: str, window: Window | None = None) -> None:
        self._storage = storage
        self._name = name
        self._window = window

    @property
    def _reader(self) -> FieldReader:
        return self._storage.reader(self._name, self._window)

    @property
    def name(self) -> str:
        return self._name

    @property
    def kind(self) -> Kind:
        """Return `fixed`, `ragged`, `text` or `bytes`."""
        return self._reader.spec.kind

    @property
    def dtype(self) -> np.dtype[Any]:
        """Return the dtype of the values as they are read, which is float32 for bfloat16, since numpy lacks that."""
        return np.dtype(np.float32) if self._reader.spec.dtype == _BFLOAT16 else self._reader.spec.dtype

    @property
    def shape(self) -> tuple[int | None, ...]:
        """Return the number of rows, followed by the shape of one row, with None where that varies."""
        return (len(self), *self._reader.spec.shape)

    @property
    def columns(self) -> tuple[str, ...] | None:
        """Return the names of the table columns that are packed into each row, or None."""
        return self._reader.spec.columns

    @property
    def categories(self) -> tuple[str, ...] | None:
        """Return the names that a category field's codes stand for, or None."""
        return self._reader.spec.categories

    def windows(self, length: int, *, stride: int | None = None, within_rows: bool = False) -> Field:
        """Return the field as one stream, cut into rows of `length` steps that start `stride` (or `length`) apart.

        A step is a token, a frame of a recording, an entry along a ragged row's first axis, or any other whole row.
        With `within_rows`, each row is a series along its first axis, and no window crosses from one row to the next.
        """
        if self._reader.holds_windows or self.kind in ("text", "bytes"):
            holds = "windows" if self._reader.holds_windows else self.kind
            raise UsageError(f"{self._name!r} holds {holds}, not a stream of numbers", "convert text with --tokenizer")
        sizes = whole_number("length", length, 1), whole_number("stride", length if stride is None else stride, 1)
        window: Window = (*sizes, "within rows") if within_rows else sizes
        count = self._storage.reader(self._name, window).rows  # A field that cannot be cut is refused here.
        if within_rows and len(self) and not count:
            raise UsageError(
                f"no row of {self._name!r} has {length:,} steps, so there would be no windows",
                "within_rows needs a whole series in each row; for a row for each step, see the guide to time series",
            )
        return Field(self._storage, self._name, window)

    def __len__(self) -> int:
        return self._reader.rows

    def __getitem__(self, key: Any) -> Any:
        """Return the rows that an index, a slice or an array selects.

        A tuple goes on to index within them, as in numpy.
        """
        if type(key) is int and self._window is None:
            single = self._storage.single_fields.get(self._name) or self._storage.open_single_field(self._name)
            return single.read(key)
        if type(key) is tuple or key is None:
            return self._index_by_tuple(np.index_exp[key])
        if isinstance(key, np.integer):
            return self[int(key)]
        reader = self._storage.reader(self._name, self._window)
        return read(reader, choose_rows(key, reader.rows))

    def _copy(self, rows: Indices) -> Any:
        return copy(self._reader, rows)

    def _own_storage(self) -> Storage:
        return Storage(Selection(self._storage, (self._name,), self._window))

    def _over(self, storage: Storage) -> Field:
        return Field(storage, self._name)

    def __eq__(self, other: object) -> NDArray[np.bool_]:  # type: ignore[override]
        return self._compare(operator.eq, other)

    def __ne__(self, other: object) -> NDArray[np.bool_]:  # type: ignore[override]
        return self._compare(operator.ne, other)

    def __lt__(self, other: object) -> NDArray[np.bool_]:
        return self._compare(operator.lt, other)

    def __le__(self, other: object) -> NDArray[np.bool_]:
        return self._compare(operator.le, other)

    def __gt__(self, other: object) -> NDArray[np.bool_]:
        return self._compare(operator.gt, other)

    def __ge__(self, other: object) -> NDArray[np.bool_]:
        return self._compare(operator.ge, other)

    __hash__ = object.__hash__

    def _compare(self, compare: Callable[[Any, Any], Any], other: Any) -> NDArray[np.bool_]:
        """Compare the field with `other` element by element, as in `field == 3`, which gives a mask to select rows by.

        Only a bounded number of rows is read at a time, since the field may not fit in memory.
        """
        if self.kind == "ragged" or (isinstance(other, Field) and other.kind == "ragged"):
            raise UsageError("rows that vary in length cannot be compared as an array", "compare them one by one")
        if isinstance(other, Field) and self.categories and other.categories not in (None, self.categories):
            raise UsageError(f"{self._name!r} and {other.name!r} give their codes to different categories")
        if self.kind != "fixed":
            if not isinstance(other, Field):
                other = np.asarray(other, object)
        elif isinstance(other, str) and self.dtype.kind != "U":
            other = self._value_named(other)
        shape = getattr(other, "shape", None) or np.shape(other)
        own_ndim = len(self.shape) if self.kind == "fixed" else 1
        if len(shape) > own_ndim and not isinstance(other, Field):  # the whole field is broadcast
            return np.asarray(compare(np.asarray(self), other))
        by_row = isinstance(other, Field) or (len(shape) == own_ndim and shape[0] != 1)
        if by_row and len(other) != len(self):
            raise UsageError(f"{self._name!r} has {len(self)} rows, and cannot be compared with {len(other)}")
        step = self._rows_per_chunk() if self.kind == "fixed" else _TEXTS_AT_ONCE
        chunks = (slice(start, start + step) for start in range(0, max(len(self), 1), step))
        return np.concatenate([compare(_array(self[rows]), other[rows] if by_row else other) for rows in chunks])

    def _rows_per_chunk(self) -> int:
        return max(1, _CHUNK_BYTES // (self._reader.spec.row_bytes or 1))

    def _value_named(self, name: str) -> Any:
        """Return the date or the category code that a string stands for.

        numpy would find the string itself unequal to every number, and say nothing.
        """
        if self.dtype.kind == "M":
            return np.datetime64(name)
        if name not in (self.categories or ()):
            hint = f"its categories are {reprlib.repr(self.categories)}" if self.categories else None
            raise UsageError(f"{self._name!r} holds {self.dtype}, and no category {name!r}", hint)
        return (self.categories or ()).index(name)

    def _index_by_tuple(self, key: tuple[Any, ...]) -> Any:
        """Serve an index of several parts, such as `field[rows, :3]`, as numpy would, but reading only those rows."""
        before, chooser, after = _split_at_rows(key, len(self.shape))
        rows = choose_rows(chooser, len(self))
        if self.kind == "ragged" and isinstance(rows, int) and not before:
            return self[rows][after]
        if self.kind != "fixed":
            raise IndexError(f"{self._name!r} is {self.kind}, so choose its rows first and then index each")
        if isinstance(rows, int):
            return self[rows : rows + 1][(*before, 0, *after)]
        if not isinstance(chooser, slice):
            # The rows are gathered flat, and an index of the same shape as `rows` then puts them back in it.
            in_order = np.arange(np.size(rows)).reshape(np.shape(rows))
            return self[np.ravel(rows)][(*before, in_order, *after)]
        # Picking columns from a long slice goes chunk by chunk, so that the whole rows are never all in memory.
        run, key = range(len(self))[chooser], (*before, slice(None), *after)
        step = self._rows_per_chunk()
        if len(run) <= step or not _keeps_rows_first(key):
            return self[chooser][key]
        chunks = (self[_as_slice(run[start : start + step])][key].copy() for start in range(0, len(run), step))
        return np.concatenate(list(chunks))

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        """Return every row as one array, which is a copy in RAM unless one mapped file holds them all."""
        array = np.asarray(_array(self[:]), dtype)
        if copy is False and array.flags.writeable and array.size:
            raise ValueError(f"{self._name!r} cannot be made one array without a copy")
        return array.copy() if copy and not array.flags.writeable else array

    def __repr__(self) -> str:
        if self._storage.origin is None:
            return f"<mmaptool.Field {self._name!r}, closed>"
        return f"<mmaptool.Field {self._name!r}: {format_count(len(self), 'row')} of {self._reader.spec}>"


def _array(rows: NDArray[Any] | list[Any]) -> NDArray[Any]:
    """Return a list of rows as an array of objects, and an array as it is."""
    return np.fromiter(rows, object, len(rows)) if isinstance(rows, list) else rows


def _split_at_rows(key: tuple[Any, ...], ndim: int) -> tuple[tuple[Any, ...], Any, tuple[Any, ...]]:
    """Split a numpy index into the parts before the one that chooses rows, that part, and the parts after it.

    Only those rows then need to be read, and numpy applies the rest.
    """
    indexed = len([part for part in key if part is not None and part is not Ellipsis])
    for place, part in enumerate(key):
        if part is Ellipsis and indexed < ndim:
            return key[:place], slice(None), key[place:]
        if part is not None and part is not Ellipsis:
            return key[:place], part, key[place + 1 :]
    return key, slice(None), ()


def _keeps_rows_first(key: tuple[Any, ...]) -> bool:
    """Tell whether an index that slices the rows leaves them as the first axis, so that it can be applied in chunks.

    numpy moves the axes of index arrays to the front when they are apart.
    """
    choosers = [part for part in key if not (isinstance(part, slice) or part is None or part is Ellipsis)]
    return isinstance(key[0], slice) and (len(choosers) < 2 or not any(map(np.ndim, choosers)))


def _as_slice(rows: range) -> slice:
    return slice(rows.start, None if rows.stop < 0 else rows.stop, rows.step)
