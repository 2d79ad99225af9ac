"""Gathering the samples of `mmaptool.write` into columns, with as little work as possible for each value."""

from __future__ import annotations

import functools
import struct
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from operator import attrgetter, iadd, itemgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mmaptool.inputs.reader import BATCH_BYTES, Pending, Sample
from mmaptool.inputs.samples.objects import EXACT_IN_FLOAT64, as_dict, as_member, key_error
from mmaptool.schema.assembly import collate
from mmaptool.schema.cast import flat_values
from mmaptool.schema.rows import Typed
from mmaptool.schema.widening import ColumnType
from mmaptool.store.columns import Column, Ragged, offsets_of

_NUMBER_DTYPES = frozenset(np.dtype(code) for code in "?bhilqBHILQefd")
# These cannot change once they are yielded, so they need no copy, and become an array a column at a time.
_NUMBERS = frozenset({bool, int, float, *(dtype.type for dtype in _NUMBER_DTYPES)})
_LARGE_ARRAY = 2**12  # values, from which an array costs more to copy than to handle
_TELLING_SHAPES = 3  # Two lengths make a field ragged, and an empty list may come besides.
_ITEM_BYTES = 40  # of a number in a list
_VALUE_BYTES = 100  # about what Python spends on holding a value, besides its content


def gather(samples: Iterator[object]) -> Iterator[Gathered]:
    """Yield samples about a batch at a time. Each is copied at once, since a generator may fill its buffer again."""
    rows: list[dict[str, Any]] = []
    first = size = 0
    ndarray = np.ndarray  # It is looked up once, since the loop below runs for every value.
    for item in samples:
        row = item.copy() if type(item) is dict else as_dict(item)
        for name, value in row.items():
            kind = type(value)
            if kind in _NUMBERS:
                continue
            if kind is ndarray:
                row[name] = value.copy()
                size += value.nbytes
            elif kind is str:
                size += len(value)
            elif kind is list and _holds_plain_numbers(value):
                row[name] = tuple(value)  # Unlike a list, it is soon left out of the garbage collector's rounds.
                size += _ITEM_BYTES * len(value)
            else:
                member = row[name] = as_member(value, name, f"sample {first + len(rows)}")
                size += member.nbytes if isinstance(member, np.ndarray) else len(member)
        rows.append(row)
        size += _VALUE_BYTES * (len(row) + 1)
        if size >= BATCH_BYTES:
            yield Gathered(first, rows)
            first, rows, size = first + len(rows), [], 0
    if rows:
        yield Gathered(first, rows)


def _holds_plain_numbers(values: list[Any]) -> bool:
    """Return whether a list has only Python's numbers. A tensor among them, which may yet change, shows in the sum."""
    try:
        return not values or (type(values[0]) in (int, float) and type(sum(values)) in (int, float))
    except (ArithmeticError, RuntimeError, TypeError, ValueError):
        return False


@dataclass(frozen=True)
class Gathered:
    """Gathered holds samples from number `first` on. A value is a sample's member, or a copy still to be checked."""

    first: int
    rows: Sequence[Mapping[str, Any]]

    @functools.cached_property
    def _places(self) -> list[str]:
        return [f"sample {number}" for number in range(self.first, self.first + len(self.rows))]

    def first_names(self) -> list[str]:
        """Return the fields of the first sample."""
        error = key_error(self.rows[0], f"sample {self.first}")
        if error:
            raise error
        return list(self.rows[0])

    def columns(
        self, names: Sequence[str], known: Mapping[str, ColumnType], *, only: bool, hint: str
    ) -> dict[str, Typed]:
        """Return a column for each name, with the type that is `known` from earlier samples, widened if need be.

        Raise if a sample lacks one of the names or, with `only`, has others.
        """
        try:
            values = {name: list(map(itemgetter(name), self.rows)) for name in names}
        except KeyError:
            values = {}
        if not values or (only and set(map(len, self.rows)) != {len(names)}):
            for row, where in zip(self.rows, self._places, strict=True):
                Sample(where, 0, row, key_error(row, where)).load(names, only=only, hint=hint)
        return {
            name: self._at_once(name, own, known) or self._one_by_one(name, own, known) for name, own in values.items()
        }

    def _at_once(self, name: str, values: list[Any], known: Mapping[str, ColumnType]) -> Typed | None:
        """Return a field's values as a column, if they are all alike and need no cast. Otherwise return None."""
        joined = _joined(values)
        if not joined:
            return None
        column, shapes = joined
        examples = [shapes.index(shape) for shape in list(dict.fromkeys(shapes))[:_TELLING_SHAPES]] or [0]
        places = [f"sample {self.first + row}" for row in examples]
        members = [{name: _loaded(values[row], name, where)} for row, where in zip(examples, places, strict=True)]
        common = collate(members, places, known, {})[name].type
        if common.spec.dtype != flat_values(column).dtype or (common.spec.kind == "text") != isinstance(values[0], str):
            return None
        if isinstance(column, Ragged) and common.spec.kind == "fixed":
            return Typed(common, column.values.reshape(len(values), *common.spec.fixed_shape))
        return Typed(common, column)

    def _one_by_one(self, name: str, values: list[Any], known: Mapping[str, ColumnType]) -> Typed:
        """Return any field's values as a column. Raise for the first that cannot be stored."""
        members = [{name: _loaded(value, name, where)} for value, where in zip(values, self._places, strict=True)]
        return collate(members, self._places, known, {})[name]


def _joined(values: list[Any]) -> tuple[Column, list[Any]] | None:
    """Join values of one type end to end. Return them with each one's shape, where shapes can differ, or else None."""
    kind, *others = set(map(type, values))
    if others:
        return None
    if kind is str:
        with suppress(UnicodeEncodeError):  # A lone surrogate is reported when the values are taken one by one.
            return Ragged.from_bytes(list(map(str.encode, values))), []
    if kind in _NUMBERS:
        with suppress(struct.error):
            return (
                _packed(values, "q" if kind is int else "d") if kind in (int, float) else np.array(values, kind)
            ), []
    if kind is tuple:
        return _joined_lists(values)
    return _joined_arrays(values) if kind is np.ndarray and values[0].size < _LARGE_ARRAY else None


def _joined_arrays(arrays: list[Any]) -> tuple[Column, list[Any]] | None:
    """Join arrays of one dtype, if they have one shape or one dimension, and return them with any shapes that vary."""
    dtypes, shapes = list(map(attrgetter("dtype"), arrays)), list(map(attrgetter("shape"), arrays))
    if dtypes[0] not in _NUMBER_DTYPES or dtypes.count(dtypes[0]) < len(arrays) or not shapes[0]:
        return None
    if shapes.count(shapes[0]) == len(arrays):
        return Ragged.from_fixed(np.concatenate(arrays).reshape(len(arrays), *shapes[0])), []
    if set(map(len, shapes)) == {1}:
        return Ragged(np.concatenate(arrays), offsets_of(list(map(len, arrays)))), shapes
    return None


def _joined_lists(lists: list[Any]) -> tuple[Ragged, list[int]] | None:
    """Join lists of numbers, and return them with their lengths. Return None if any number might be changed."""
    with suppress(ValueError, TypeError, OverflowError):
        numbers = _as_array(functools.reduce(iadd, lists, []))
        if numbers.dtype == np.int64 or (
            numbers.dtype == np.float64 and not (np.abs(numbers) >= EXACT_IN_FLOAT64).any()
        ):
            # Only a few lists are asked for their type, so they must all start with the same kind of number.
            kinds = set(map(type, map(itemgetter(0), filter(None, lists))))
            lengths = list(map(len, lists))
            return (Ragged(numbers, offsets_of(lengths)), lengths) if len(kinds) == 1 else None
    return None


def _as_array(numbers: list[Any]) -> NDArray[Any]:
    """Return what `np.array` would, and in less time if all the numbers are Python's own integers."""
    with suppress(struct.error), np.errstate(all="ignore"):
        packed = _packed(numbers, "q")
        if numbers and type(sum(numbers)) is int:  # One of numpy's or torch's would give the sum its own type.
            return packed
    return np.array(numbers)


def _packed(numbers: list[Any], code: str) -> NDArray[Any]:
    """Return Python's numbers as int64 for the code "q", or as float64 for "d". struct is quicker at it than numpy."""
    packed = struct.Struct(f"{len(numbers)}{code}").pack(*numbers)
    return np.frombuffer(packed, np.int64 if code == "q" else np.float64)


def _loaded(value: Any, name: str, where: str) -> Any:
    """Return a gathered value as an array, text or bytes, or raise the reason why it cannot be stored."""
    kind = type(value)
    if kind is tuple:  # It is the copy of a list, which is what an error must call it.
        value = list(value)
    is_unchecked = (
        kind in _NUMBERS or kind in (tuple, str) or (kind is np.ndarray and value.dtype not in _NUMBER_DTYPES)
    )
    member = as_member(value, name, where) if is_unchecked else value
    return member.load() if isinstance(member, Pending) else member
