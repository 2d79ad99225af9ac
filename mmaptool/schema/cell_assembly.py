"""Assembling a block's cells into rows of the chosen fields."""

from __future__ import annotations

import functools
import re
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from mmaptool.errors import InputError
from mmaptool.schema import decoding, spelling
from mmaptool.schema.assembly import OWN_FIELD_HINT, Assembly
from mmaptool.schema.cast import LossError, cast, hint_for_loss, refuse_rounding
from mmaptool.schema.cells import (
    Cells,
    Mask,
    bytes_of,
    cells_of_column,
    compute,
    dtype_of,
    is_binary,
    is_text,
    is_valid,
    is_valid_text,
    mask_array,
    nulls_of,
    number_array,
    strings,
    values_of,
)
from mmaptool.schema.choice import INT64, UINT64, Choice, can_be_missing
from mmaptool.schema.decoding import Decoded
from mmaptool.schema.hints import hint_for_date, hint_for_gap, hint_for_word, pasted, retyping, shortened
from mmaptool.schema.rows import FILLED, NewCategory, Typed, WrongGuess
from mmaptool.schema.vectors import as_lists, holds_lists
from mmaptool.store.columns import Column, Ragged, offsets_of
from mmaptool.store.schema import FieldSpec
from mmaptool.units import format_dtype

_EXPECTED = {"b": "true or false", "M": "a date like 2024-01-31", "m": "a duration"}
_EVEN_LISTS = "make the lists within each row equally long and deep, or leave the column out with --field"


class CellAssembly(Assembly):
    """An Assembly that also decodes cells: text that stands for numbers or dates, nulls, and lists."""

    def _field(self, choice: Choice) -> Column:
        """Return one field's rows, by decoding a block's cells as numbers, categories, text or lists.

        Columns that the reader has already typed, or put side by side in a matrix, need only the base class's cast.
        """
        if choice.types or choice.pick.columns in self._rows.matrices:
            return super()._field(choice)
        if choice.pick.packed:
            return self._packed(choice)
        name, categories = choice.pick.columns[0], choice.spec.categories
        cells = self._cells(name, choice)
        if cells.is_coded and categories is not None:
            return self._coded(name, cells, categories, choice)
        if categories is not None and not choice.reads:
            return self._in_rows(name, cells, choice, lambda: _codes(self._text(name, cells, choice), categories))
        if not choice.reads:
            return bytes_of(self._text(name, cells, choice))
        is_text_to_decode = choice.pick.type and is_text(cells.values.type) and not cells.lengths
        if is_text_to_decode and (choice.spec.shape or holds_lists(cells)):
            cells = self._lists_in(name, cells)
        if cells.null_lists:
            warnings.warn(f"column {name!r} has missing lists, which become empty rows", stacklevel=1)
        return self._shaped(name, self._values(name, cells, choice.reads[0], choice), cells, choice.spec)

    def _in_rows(self, name: str, cells: Cells, choice: Choice, find_codes: Callable[[], NDArray[Any]]) -> Column:
        """Return the codes of a column's categories or ids as rows, which are lists if its cells are."""
        lacks_lists = len(cells.lengths) < len(choice.spec.shape)  # Its nulls are then missing lists, with no code.
        if cells.null_lists:
            warnings.warn(f"column {name!r} has missing lists, which become empty rows", stacklevel=1)
        codes = np.zeros(len(cells.values), np.int64) if lacks_lists else find_codes()
        return self._shaped(name, codes, cells, choice.spec)

    def _coded(self, name: str, cells: Cells, categories: tuple[str, ...], choice: Choice) -> NDArray[Any]:
        """Return the codes of a column that its file already stores as categories, renumbered to match the field's.

        Files may list their categories in different orders. If the field's list was guessed from the first rows and
        this file's differs, `WrongGuess` has the conversion plan again.
        """
        if cells.order != categories[: len(cells.order)]:
            if self._guessed:
                raise WrongGuess
            cells = _recoded(cells, categories)
        if choice.reads:
            return self._values(name, cells, choice.reads[0], choice)
        codes = decoding.decode_typed(cells.values)
        if not codes.gaps.any():
            return codes.values
        self._tally[FILLED + name] += cells.values.null_count
        return np.where(codes.gaps, categories.index(choice.fill_for(name) or ""), codes.values)

    def _lists_in(self, name: str, cells: Cells) -> Cells:
        """Parse text such as "[0.1, 0.2]", which is how a CSV file holds a vector, into cells of lists.

        Raise for a cell that is no list and is not missing.
        """
        lists, others = as_lists(cells)
        if others.any():
            row = int(others.argmax())
            reason = f"expected a list like [0.1, 0.2], found {shown(cells, row)}"
            raise self._unfit(name, row, reason, hint_for_gap(str(cells.values[row])))
        return lists if lists.lengths[0].any() else replace(lists, values=pa.nulls(0))

    def _shaped(self, name: str, values: NDArray[Any], cells: Cells, spec: FieldSpec) -> Column:
        """Fold the flat values of a column of lists back into rows: one array if the field is fixed, or else ragged.

        Raise for a list whose depth or length the field cannot hold.
        """
        depths, rows = list(cells.lengths), self._rows.count
        if len(depths) > len(spec.shape) or (len(depths) < len(spec.shape) and not cells.is_null):
            raise self._unfit(name, 0, f"expected lists {len(spec.shape)} deep, found {len(depths)} deep", _EVEN_LISTS)
        if len(depths) < len(spec.shape):  # What is null here is a list in other blocks.
            depths.append(np.zeros(len(values), np.int64))
            values = values[:0]
        for depth, (lengths, expected) in enumerate(zip(depths, spec.shape, strict=False)):
            if expected is not None and (lengths != expected).any():
                wrong = int((lengths != expected).argmax())
                reason = f"expected a list of {expected}, found one of {lengths[wrong]}"
                raise self._unfit(name, cells.row_of(wrong, depth), reason, _EVEN_LISTS)
        if spec.kind == "fixed":
            return values.reshape(rows, *spec.fixed_shape)
        if len(spec.shape) == 1:
            return Ragged(values, offsets_of(depths[0]))
        shapes = self._row_shapes(name, depths, cells, spec)
        return Ragged(values, offsets_of(shapes.prod(axis=1)), shapes)

    def _row_shapes(
        self, name: str, depths: Sequence[NDArray[np.int64]], cells: Cells, spec: FieldSpec
    ) -> NDArray[np.int64]:
        """Return the shape of each row of nested lists, which a ragged field stores beside its values.

        `depths` has the lengths of the lists at each depth. Raise if a row is no rectangle, and so no array.
        """
        shapes = np.tile(np.array([length or 0 for length in spec.shape], np.int64), (self._rows.count, 1))
        lists_per_row = np.ones(self._rows.count, np.int64)  # at the depth that has been reached
        for depth, lengths in enumerate(depths):
            has_lists = lists_per_row > 0
            first_lists = offsets_of(lists_per_row)[:-1][has_lists]
            shapes[has_lists, depth] = lengths[first_lists]
            is_unlike_first = np.repeat(shapes[:, depth], lists_per_row) != lengths
            if is_unlike_first.any():
                row = cells.row_of(int(is_unlike_first.argmax()), depth)
                raise self._unfit(name, row, "its lists are of unequal length", _EVEN_LISTS)
            lists_per_row = lists_per_row * shapes[:, depth]
        return shapes

    def _cells(self, name: str, choice: Choice) -> Cells:
        """Return the block's cells of a column, for decoding. They are all null if the block lacks it, as JSON may.

        Raise if they are of a kind that the field cannot hold, such as lists where single values are needed.
        """
        cells = self._rows.columns.get(name) or Cells(pa.nulls(self._rows.count))
        if isinstance(cells, Typed):  # picked as a category
            cells = cells_of_column(cells.values)
        if cells.refusal or (cells.lengths and (choice.pick.packed or choice.spec.kind in ("text", "bytes"))):
            raise self._unfit(name, 0, f"it {cells.refusal or 'holds lists'}", "leave the column out with --field")
        return cells

    def _packed(self, choice: Choice) -> NDArray[Any]:
        """Return a field that packs several columns of numbers into one vector a row, by decoding each in turn."""
        columns = np.empty((len(choice.pick.columns), self._rows.count), choice.spec.dtype)
        for index, (name, read) in enumerate(zip(choice.pick.columns, choice.reads, strict=True)):
            columns[index] = self._values(name, self._cells(name, choice), read, choice)
        return np.ascontiguousarray(columns.T)

    def _values(self, name: str, cells: Cells, read: np.dtype[Any], choice: Choice) -> NDArray[Any]:
        """Turn a column's cells into the values that its field stores, raising for any that would change on the way.

        They are parsed as `read`, the dtype that suits the input, and then cast to the field's, which the user may have
        chosen. Last, the missing cells are filled in.
        """
        decoded = _decode(cells, read, choice, self._rules.date_format)
        if decoded.words.any():
            self._refuse_words(name, cells, decoded.words, read, choice)
        if decoded.count and not _fits(decoded, read, cells, choice):
            expected = f"{read} with a time zone" if choice.zoned else read
            found = f"{decoded.values.dtype} with a time zone" if decoded.zoned else decoded.values.dtype
            raise self._unfit(
                name, 0, f"expected {expected}, found {found}", "convert inputs of different types separately"
            )
        if cells.is_exact and read.kind == "f" and not self._is_cast_asked_for(choice):
            self._refuse_rounded_decimals(name, cells, decoded.values)
        for index in decoded.lost:
            self._refuse_loss(name, cells, index, decoded.values[index], choice)

        values, gaps, dtype = decoded.values, decoded.gaps, choice.spec.dtype
        if values.dtype.kind == "f" and not can_be_missing(dtype):
            gaps = gaps | np.isnan(values)
            values = np.where(gaps, 0, values)
        try:
            if read.kind != "M":  # Dates go straight to the field's unit, since a finer one spans fewer years.
                values = cast(values, read)
            if name in choice.integers:
                refuse_rounding(values, dtype)
            values = cast(values, dtype)
        except LossError as loss:
            raise self._unfit(name, cells.row_of(loss.index), str(loss), self._hint_for_loss(name, choice)) from None
        return self._with_gaps_filled(name, values, gaps, cells, choice) if gaps.any() else values

    def _with_gaps_filled(
        self, name: str, values: NDArray[Any], gaps: Mask, cells: Cells, choice: Choice
    ) -> NDArray[Any]:
        """Return the values with NaN or NaT in the gaps, or else with --fill. Raise if neither will do."""
        values, dtype, fill = values.copy(), choice.spec.dtype, choice.fill_for(name)
        if can_be_missing(dtype):
            values[gaps] = np.array(["NaT"], dtype) if dtype.kind in "mM" else cast(np.array([np.nan]), dtype)
        elif fill is not None:
            self._fill(name, values, gaps, fill)
        else:
            reason = f"the cell is missing, and {format_dtype(dtype)} has no NaN"
            example = pasted(name, "COLUMN", "=false" if dtype.kind == "b" else "=0")
            as_floats = retyping(name, "float32" if dtype.kind == "b" else "float64", self._rules)
            hint = f"give such cells a value, as with --fill {example}, or make them NaN with {as_floats}"
            raise self._unfit(name, cells.row_of(int(gaps.argmax())), reason, hint)
        return values

    def _hint_for_loss(self, name: str, choice: Choice) -> str:
        """Return the advice for a value that the field's dtype cannot hold, by how that dtype came to be chosen."""
        if choice.spec.dtype == "datetime64[ns]":
            return f"nanoseconds span the years 1678 to 2262; give {retyping(name, 'datetime64[us]', self._rules)}"
        if choice.pick.type or self._rules.dtype:
            return hint_for_loss(self._rules.model)
        if choice.reads[0].kind in "iu":
            return "gaps made it float64; keep it whole with --fill VALUE, or keep it as text with --field COLUMN:text"
        return OWN_FIELD_HINT

    def _refuse_words(self, name: str, cells: Cells, words: Mask, read: np.dtype[Any], choice: Choice) -> None:
        """Raise for the `words`, the cells that neither parse as `read` nor are missing. --skip-bad drops their rows.

        If the type was only guessed from the first rows, `WrongGuess` has it chosen again from all of them instead.
        """
        # No survey would find room for a word in a column that the user calls numeric.
        if self._guessed and not (choice.pick.type and read.kind in "iuf"):
            raise WrongGuess
        lacks_date_order = read.kind == "M" and not choice.date_order
        for index in np.flatnonzero(words).tolist():
            row, expected = cells.row_of(index), _EXPECTED.get(read.kind, "a number")
            reason = f"{self._place(name, row)}: expected {expected}, found {shown(cells, index)}"
            word = str(cells.values[index])
            if lacks_date_order and re.match(spelling.whole_cell(spelling.OTHER_DATES[0]), word):
                raise InputError(f"{reason}, and the column does not tell day from month", hint_for_date(word))
            self._leave_out(row, InputError(reason, self._hint_for_word(name, word, read, cells, index)))

    def _hint_for_word(self, name: str, word: str, read: np.dtype[Any], cells: Cells, index: int) -> str:
        """Return the advice for a cell that is not a value of the dtype `read`."""
        if read.kind in "iuf":
            is_string = cells.quoted if isinstance(cells.quoted, bool) else bool(cells.quoted[index])
            return hint_for_word(name, word, self._rules, is_string=is_string, is_numeric=True)
        cure = hint_for_date(word) if read.kind == "M" else hint_for_gap(word)
        return f"{cure}; or leave out such rows with --skip-bad"

    def _refuse_loss(self, name: str, cells: Cells, index: int, value: float, choice: Choice) -> None:
        """Raise for a number in the input that float64 could not hold exactly, such as a long id.

        An integer beyond 64 bits may be rounded if the user chose the type, since no type could hold it.
        """
        beyond_integers = np.isfinite(value) and abs(value) > 2**64
        if not (beyond_integers and (choice.pick.type or self._rules.dtype)):
            reason = f"{shown(cells, index)} cannot be held exactly by float64"
            raise self._unfit(name, cells.row_of(index), reason, OWN_FIELD_HINT)

    def _is_cast_asked_for(self, choice: Choice) -> bool:
        return bool(self._rules.dtype or (choice.pick.type and choice.pick.may_round))

    def _refuse_rounded_decimals(self, name: str, cells: Cells, values: NDArray[Any]) -> None:
        """Raise for a value of a decimal type that has more digits than float64 tells apart."""
        index = decoding.first_rounded(cells.values, values)
        if index is not None:
            as_text, as_floats = (retyping(name, kind, self._rules) for kind in ("text", "float64"))
            reason = f"{shown(cells, index)} has more digits than float64 holds"
            raise self._unfit(name, cells.row_of(index), reason, f"keep them with {as_text}, or round with {as_floats}")

    def _text(self, name: str, cells: Cells, choice: Choice) -> pa.Array:
        """Return a column as valid text, or as bytes for a field of bytes. Missing text becomes --fill, or empty."""
        values, is_blob = cells.values, choice.spec.kind == "bytes"
        if self._guessed and not choice.pick.type and cells.notation and not is_blob and decoding.may_be_numeric(cells):
            evidence = decoding.weigh(cells, self._rules.date_format)
            if evidence.numbers and evidence.is_numeric:
                raise WrongGuess
        if not (is_binary(values.type) if is_blob else is_text(values.type)):
            if not (choice.pick.type or cells.is_null):
                reason = f"expected {choice.spec.kind} as in other files, found {values.type}"
                raise self._unfit(name, 0, reason, "give the column one type, with --field COLUMN:TYPE")
            values = values.cast(pa.large_string(), safe=False)
        if not is_blob and not is_valid_text(values):
            row = next(row for row in range(len(values)) if not is_valid(values.slice(row, 1)))
            raise self._unfit(name, row, "expected text, found bytes that are not UTF-8", "leave out its type")
        if values.null_count and not is_blob:
            fill = choice.fill_for(name)
            self._tally[FILLED + name] += values.null_count
            if fill is None:
                warnings.warn(f"column {name!r} has missing text, which becomes empty; see --fill", stacklevel=1)
            values = compute().coalesce(values.cast(pa.large_string()), strings([fill or ""])[0])
        return values


def _decode(cells: Cells, read: np.dtype[Any], choice: Choice, date_format: str | None) -> Decoded:
    """Parse cells as the dtype `read`, with the decoder for dates, truth values or numbers.

    Cells of a type that cannot become it are all marked as words, so that the caller reports or skips them.
    """
    lenient = bool(choice.pick.type)
    if date_format and read.kind == "M" and pa.types.is_integer(cells.values.type):  # such as 20240131
        cells = Cells(cells.values.cast(pa.string()))
    values = cells.values
    if is_text(values.type) and (cells.notation or lenient) and read.kind != "m":
        if read.kind == "M":
            return decoding.decode_dates(cells, date_format, choice.date_order)
        if read.kind == "b":
            return decoding.decode_truths(cells, lenient=lenient)
        return decoding.decode_numbers(cells, lenient=lenient)
    dtype = dtype_of(values.type)
    if dtype is not None and (dtype.kind == read.kind or {dtype.kind, read.kind} <= set("iuf")):
        return decoding.decode_typed(values)
    gaps = nulls_of(values)
    return Decoded(np.zeros(len(values), read), gaps, ~gaps)


def _fits(decoded: Decoded, read: np.dtype[Any], cells: Cells, choice: Choice) -> bool:
    """Return whether a block's decoded values fit `read`, the dtype that was chosen for the whole column.

    They must be of that dtype or a narrower one, and agree with it on having a time zone. Files can differ in both.
    """
    dtype = decoded.values.dtype
    tells_zone = cells.notation or not is_text(cells.values.type)
    if tells_zone and read.kind == "M" and decoded.zoned != choice.zoned:
        return False
    return np.result_type(dtype, read) == read or bool(cells.notation and (dtype, read) == (INT64, UINT64))


def shown(cells: Cells, index: int) -> str:
    """Return a cell in quotes for a message, cut short if it is long."""
    return repr(shortened(str(cells.values[index])))


@functools.lru_cache(maxsize=64)
def _codes_by_name(categories: tuple[str, ...]) -> dict[str, int]:
    return {name: code for code, name in enumerate(categories)}


def _codes(text: pa.Array, categories: tuple[str, ...]) -> NDArray[Any]:
    """Return the code of each cell's category, or raise `NewCategory` for a name that has none.

    Each of the block's own names is looked up once. Arrow would copy and hash all the categories for each block.
    """
    coded, known = text.dictionary_encode(), _codes_by_name(categories)
    codes = np.array([known.get(name, -1) for name in coded.dictionary.to_pylist()], np.int32)
    if (codes < 0).any():
        raise NewCategory
    return codes.take(values_of(coded.indices))


def _recoded(cells: Cells, categories: tuple[str, ...]) -> Cells:
    """Renumber a file's own category codes as places in `categories`, so that all files share one numbering.

    Codes that have no name, such as -1, stay.
    """
    codes = decoding.decode_typed(cells.values)
    places = _codes(strings(cells.order), categories)
    is_named = (codes.values >= 0) & (codes.values < len(places))
    values = np.where(is_named, places.take(codes.values, mode="clip"), codes.values).astype(codes.values.dtype)
    return replace(cells, values=compute().if_else(mask_array(codes.gaps), cells.values, number_array(values)))
