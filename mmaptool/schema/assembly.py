"""From a block's typed columns, or from single samples, to rows of the chosen fields."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mmaptool.errors import InputError
from mmaptool.schema import Rules
from mmaptool.schema.cast import conform_column, missing_in, relabel
from mmaptool.schema.choice import Choice, can_be_missing
from mmaptool.schema.rows import BAD_ROWS, FILLED, Batch, Records, Typed, Value, WrongGuess
from mmaptool.schema.widening import ColumnType
from mmaptool.store.columns import Column, Ragged, select_rows
from mmaptool.store.schema import INDEX_DTYPE, FieldSpec

# `[]` has no type and any number of dimensions: an image without boxes, among rows of n × 4.
EMPTY_LIST: NDArray[Any] = np.empty(0)


class Assembly:
    """Of one block. If the choices were `guessed`, a value that a survey might have made room for is a `WrongGuess`."""

    def __init__(self, rows: Records, rules: Rules, *, guessed: bool) -> None:
        self._rows = rows
        self._rules = rules
        self._guessed = guessed
        self._left_out: dict[int, str] = {}
        self._tally: Counter[str] = Counter()

    def batch(self, choices: Sequence[Choice]) -> Batch:
        rows = self._rows
        columns = (
            {choice.spec.name: self._with_own_fills(self._field(choice), choice) for choice in choices}
            if rows.count
            else {}
        )
        if not self._left_out:
            return Batch(columns, rows.locate, (), rows.unfinished, self._tally)
        kept = np.delete(np.arange(rows.count), list(self._left_out))
        skipped = [note for _, note in sorted(self._left_out.items())]
        self._tally[BAD_ROWS] = len(skipped)
        return Batch(select_rows(columns, kept), lambda row: rows.locate(int(kept[row])), skipped, tally=self._tally)

    def _leave_out(self, row: int, error: InputError) -> None:
        self._left_out.setdefault(row, self._rules.skip(error))

    def _field(self, choice: Choice) -> Column:
        if not choice.pick.packed:
            return self._typed(choice.types[0], choice.spec, choice)
        members = [
            self._typed(known, FieldSpec(known.spec.name, dtype=choice.spec.dtype), choice) for known in choice.types
        ]
        return np.stack([member for member in members if not isinstance(member, Ragged)], axis=1)

    def _typed(self, known: ColumnType, spec: FieldSpec, choice: Choice) -> Column:
        column = self._rows.columns[known.spec.name]
        assert isinstance(column, Typed)
        found, values = column
        if found != known:
            if known + found != known:
                cause = f"{self._rows.locate(0)}: the rows from here on differ from those read a moment ago"
                hint = "inputs must not change, and a reader must yield the same samples each time"
                raise WrongGuess() if self._guessed else InputError(cause, hint)
            values = _empty_rows(len(values), spec) if found.blank else relabel(values, found.spec, known.spec)
        name, fill = known.spec.name, choice.fill_for(known.spec.name)
        if fill is None or found.spec.dtype.kind != "f" or can_be_missing(spec.dtype):
            return conform_column(values, spec, self._rows.locate, self._rules.model)
        gaps = missing_in(_flat(values))
        integers = conform_column(_with_flat(values, np.where(gaps, 0, _flat(values))), spec, self._rows.locate)
        self._fill(name, _flat(integers), gaps.reshape(_flat(integers).shape), fill)
        return integers

    def _with_own_fills(self, column: Column, choice: Choice) -> Column:
        """A column's own fill takes the place of NaN and NaT too."""
        if not (choice.own_fills and can_be_missing(choice.spec.dtype)):
            return column
        values = _flat(column).copy()
        for name, fill in choice.own_fills.items():
            own = values[:, choice.pick.columns.index(name)] if choice.pick.packed else values
            self._fill(name, own, missing_in(own), fill)
        return _with_flat(column, values)

    def _fill(self, name: str, values: NDArray[Any], gaps: NDArray[np.bool_], fill: str) -> None:
        if count := int(np.count_nonzero(gaps)):
            from mmaptool.schema.decoding import decode_fill

            values[gaps] = decode_fill(fill, values.dtype)
            self._tally[FILLED + name] += count


def _flat(column: Column) -> NDArray[Any]:
    return column.values if isinstance(column, Ragged) else column


def _with_flat(column: Column, values: NDArray[Any]) -> Column:
    return replace(column, values=values) if isinstance(column, Ragged) else values


def _empty_rows(rows: int, spec: FieldSpec) -> Ragged:
    """A column of empty lists, in a field whose other rows gave it a type and dimensions."""
    shape = np.array([length or 0 for length in spec.shape], INDEX_DTYPE)
    shapes = np.tile(shape, (rows, 1)) if "shapes" in spec.roles else None
    return Ragged(np.empty(0, spec.dtype), np.zeros(rows + 1, INDEX_DTYPE), shapes)


def collate(
    samples: Sequence[Mapping[str, Value]],
    places: Sequence[str],
    known: Mapping[str, ColumnType],
    categories: Mapping[str, tuple[str, ...]],
) -> dict[str, Typed]:
    """Samples of the same names as columns, in the types `known` so far, widened to hold them."""
    columns = {}
    for name in samples[0]:
        values = [sample[name] for sample in samples]
        examples: dict[object, int] = {}
        for row, value in enumerate(values):
            examples.setdefault(_signature(value), row)
        first, *others = (_type_of(name, values[row], places[row], categories.get(name)) for row in examples.values())
        common = sum(others, known.get(name, first) + first)
        columns[name] = Typed(common, _column_of(values, places, common.spec))
    return columns


def _signature(value: Value) -> object:
    if value is EMPTY_LIST:
        return None
    return (value.dtype, value.shape) if isinstance(value, np.ndarray) else type(value)


def _type_of(name: str, value: Value, where: str, categories: tuple[str, ...] | None) -> ColumnType:
    if isinstance(value, str | bytes):
        spec = FieldSpec.text(name) if isinstance(value, str) else FieldSpec.blob(name)
    elif value is EMPTY_LIST:
        spec = FieldSpec(name, "ragged", value.dtype, (None,))
    else:
        spec = FieldSpec(name, "fixed", value.dtype.newbyteorder("<"), value.shape, categories=categories)
    return ColumnType(spec, where, inferred=True, blank=value is EMPTY_LIST)


def _column_of(values: Sequence[Any], places: Sequence[str], spec: FieldSpec) -> Column:
    if spec.kind in ("text", "bytes"):
        return Ragged.from_bytes([value.encode() for value in values] if spec.kind == "text" else values)
    rows = [
        value if value.dtype == spec.dtype and value is not EMPTY_LIST else _fitted(value, where, spec)
        for value, where in zip(values, places, strict=True)
    ]
    if len(rows) == 1:  # perhaps a huge one, which must not be copied
        return rows[0][None] if spec.kind == "fixed" else Ragged.from_fixed(rows[0][None])
    return np.array(rows, spec.dtype) if spec.kind == "fixed" else Ragged.from_rows(rows)


def _fitted(value: NDArray[Any], where: str, spec: FieldSpec) -> NDArray[Any]:
    if value is EMPTY_LIST:
        return np.empty([length or 0 for length in spec.shape], spec.dtype)
    column = conform_column(value[None], replace(spec, kind="fixed", shape=value.shape), lambda _: where)
    assert not isinstance(column, Ragged)
    return column.reshape(value.shape)
