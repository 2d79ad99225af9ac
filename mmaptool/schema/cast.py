"""Casts that lose nothing silently: floats may round, and every other change of value is an error."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mmaptool.errors import InputError
from mmaptool.schema import Model
from mmaptool.schema.rows import Batch, Locate
from mmaptool.store.columns import Column, Ragged, count_rows, widen_bfloat16
from mmaptool.store.schema import FieldSpec
from mmaptool.units import bfloat16, format_dtype

_NUMBER_KINDS = "biufc"
_SPELLED_AT_ONCE = 4096
_OTHER_TYPE = "choose a type that holds it, with --dtype or --field COLUMNS:TYPE"


class LossError(ValueError):
    """The value at this flat index would not survive a cast."""

    def __init__(self, index: int, value: Any, reason: str) -> None:
        super().__init__(index, value, reason)
        self.index, self.value, self.reason = index, value, reason

    def __str__(self) -> str:
        return f"{self.value} {self.reason}"


def cast(values: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Return the values as `dtype`, perhaps the same array. Raise LossError if more than a float's rounding is lost."""
    if values.dtype == dtype:
        return values
    if not values.size:
        return np.empty(values.shape, dtype)
    if values.dtype == bfloat16():
        return cast(widen_bfloat16(values), dtype)
    if dtype == bfloat16():
        return _to_bfloat16(values)
    if values.dtype.names == dtype.names and np.can_cast(values.dtype, dtype, "equiv"):
        return values.astype(dtype)
    with np.errstate(all="ignore"):
        if values.dtype.kind in _NUMBER_KINDS and dtype.kind in _NUMBER_KINDS:
            return _cast_numbers(values, dtype)
        if values.dtype.kind != dtype.kind or dtype.kind == "V":
            raise LossError(0, values.flat[0], f"is {values.dtype}, which cannot become {dtype}")
        result = values.astype(dtype)
        changed = (result.astype(values.dtype) != values) & (values == values)  # NaT equals nothing
        _refuse(values, changed, f"would be cut short as {dtype}")
        return result


def is_narrower_float(dtype: np.dtype[Any], other: np.dtype[Any]) -> bool:
    """Return whether `dtype` is a float of less precision than the float `other`, so that a cast to it may round."""
    if not all(each.kind in "fc" or each == bfloat16() for each in (dtype, other)) or dtype == other:
        return False
    return dtype == bfloat16() or not np.can_cast(np.float32 if other == bfloat16() else other, dtype)


def _refuse_rounded_floats(values: NDArray[Any], narrow: NDArray[Any]) -> None:
    """Raise LossError for the first of some floats that lost digits when they were cast to the `narrow` ones.

    A value counts as kept if it still prints the same. So 0.1 may become a float32, though that is not equal to the
    float64 0.1.
    """
    wide, near = (widen_bfloat16(each) if each.dtype == bfloat16() else each for each in (values, narrow))
    unequal = np.flatnonzero((wide != near) & ~missing_in(wide))
    for start in range(0, len(unequal), _SPELLED_AT_ONCE):
        places = unequal[start : start + _SPELLED_AT_ONCE]
        is_lost = near.take(places).astype(str).astype(wide.dtype) != wide.take(places)
        if is_lost.any():
            index = int(places[is_lost.argmax()])
            reason = f"would be rounded to {float(near.flat[index])} as {format_dtype(narrow.dtype)}"
            raise LossError(index, wide.flat[index], reason)


def missing_in(values: NDArray[Any]) -> NDArray[np.bool_]:
    """Return the mask of the values that are NaN or NaT."""
    values = widen_bfloat16(values) if values.dtype == bfloat16() else values
    return np.asarray(values != values)


def refuse_rounding(whole: NDArray[Any], dtype: np.dtype[Any]) -> None:
    """Raise LossError if a cast to `dtype` would round any of these integers, which are held as floats or NaN.

    Fractions may be rounded, but a rounded id or count would be a wrong one.
    """
    if dtype == bfloat16():
        exact_bits = 8
    elif dtype.kind in "fc":
        exact_bits = np.finfo(dtype).nmant + 1
    else:
        return
    if exact_bits >= 53:  # They are held as float64, so this dtype is no worse.
        return
    is_large = np.abs(whole) > 2**exact_bits
    if is_large.any():
        rounded = cast(np.where(is_large, whole, 0), dtype)
        changed = is_large & ((widen_bfloat16(rounded) if dtype == bfloat16() else rounded) != whole)
        if changed.any():
            index = int(changed.argmax())
            raise LossError(index, f"{whole.flat[index]:.0f}", f"cannot be held exactly by {format_dtype(dtype)}")


def _cast_numbers(values: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Cast between kinds of number, refusing an overflow, a lost imaginary part and a rounded integer."""
    if values.dtype.kind == "c" and dtype.kind != "c":
        _refuse(values, values.imag != 0, f"would lose its imaginary part as {dtype}")
        values = values.real
    if values.dtype.kind == "b":
        return values.astype(dtype)
    if dtype.kind in "biu":
        return _to_integers(values, dtype)
    result = values.astype(dtype, order="C")  # In the order that it is stored, which saves a table a copy.
    infinite = np.isinf(result)
    if infinite.any():
        _refuse(values, infinite & ~np.isinf(values), f"is too large for {dtype}")
    if values.dtype.kind in "iu" and max(-int(values.min()), int(values.max())) > 2 ** (np.finfo(dtype).nmant + 1):
        _refuse_inexact(values, result.real, dtype)
    return result


def _to_integers(values: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Cast to an integer or bool dtype, refusing NaN, fractions and values that are out of range."""
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    out_of_range = f"is outside the range of {dtype}, {low} to {high}"
    if values.dtype.kind == "f":
        _refuse(values, np.isnan(values), f"has no place in {dtype}")
        _refuse(values, values != np.trunc(values), f"would lose its fraction as {dtype}")
        wide = values.astype(np.promote_types(values.dtype, np.float64), copy=False)
        _refuse(values, (wide < float(low)) | (wide >= float(high + 1)), out_of_range)  # both bounds are exact
    elif int(values.min()) < low or int(values.max()) > high:
        own, scalar = np.iinfo(values.dtype), values.dtype.type
        _refuse(values, (values < scalar(max(low, own.min))) | (values > scalar(min(high, own.max))), out_of_range)
    return values.astype(dtype)


def _to_bfloat16(values: NDArray[Any]) -> NDArray[Any]:
    """Round to bfloat16, which numpy lacks, by keeping the upper half of each float32. Ties go to even."""
    singles = cast(values, np.dtype(np.float32))
    bits = singles.view(np.uint32)
    nearest_even = (bits + np.uint32(0x7FFF) + ((bits >> np.uint32(16)) & np.uint32(1))) >> np.uint32(16)
    result = np.where(np.isnan(singles), np.uint32(0x7FC0), nearest_even).astype("<u2").view(bfloat16())
    rounded = widen_bfloat16(result)
    _refuse(values, np.isinf(rounded) & ~np.isinf(singles), "is too large for bfloat16")
    if values.dtype.kind in "iu":
        _refuse_inexact(values, rounded, bfloat16())
    return result


def _refuse_inexact(integers: NDArray[Any], floats: NDArray[Any], dtype: np.dtype[Any]) -> None:
    """Raise LossError if any of the integers was rounded when it became its float.

    numpy does that silently, and a rounded id or count would be a wrong one.
    """
    wide = floats.astype(np.promote_types(floats.dtype, np.float64))
    # Casting back a float that was rounded up past the integer type's end could give anything, the original included.
    rounded_past_end = wide >= float(np.iinfo(integers.dtype).max + 1)
    with np.errstate(invalid="ignore"):
        changed = rounded_past_end | (wide.astype(integers.dtype) != integers)
    _refuse(integers, changed, f"cannot be held exactly by {format_dtype(dtype)}")


def _refuse(values: NDArray[Any], lost: NDArray[np.bool_], reason: str) -> None:
    """Raise LossError for the first value that the mask marks as `lost`, if there is one."""
    if lost.any():
        index = int(lost.argmax())
        raise LossError(index, values.flat[index], reason)


def hint_for_loss(model: Model | None) -> str:
    """Return the advice for a value that its field cannot hold. The type may be a model's, and not the user's."""
    return f"the type is that of {model.path}, so convert that again too, and {_OTHER_TYPE}" if model else _OTHER_TYPE


def conform(
    batch: Batch, fields: Sequence[FieldSpec], stored: Sequence[FieldSpec] | None = None, model: Model | None = None
) -> Batch:
    """Cast a batch of `fields` to the exact form in which it is written to disk.

    With --append or --like, that form is the fields `stored` of the existing dataset, the `model`. The user has not
    asked for a cast to those, so it must not even round a float.
    """
    if not count_rows(batch.columns):
        return replace(batch, columns={})
    own = {spec.name: spec for spec in fields}
    columns = {
        spec.name: conform_column(relabel(batch.columns[spec.name], own[spec.name], spec), spec, batch.locate, model)
        for spec in stored or fields
    }
    for spec in stored if stored and model else ():
        if is_narrower_float(spec.dtype, own[spec.name].dtype):
            given = relabel(batch.columns[spec.name], own[spec.name], spec)
            _check_not_rounded(given, columns[spec.name], spec, batch.locate)
    if len({len(column) for column in columns.values()}) > 1:
        lengths = ", ".join(f"{name} has {len(column)}" for name, column in columns.items())
        raise InputError(f"{batch.locate(0)}: the fields have unequal numbers of rows: {lengths}")
    return replace(batch, columns=columns)


def _check_not_rounded(given: Column, stored: Column, spec: FieldSpec, locate: Locate) -> None:
    """Raise if floats were rounded to fit the narrower field of an existing dataset, which the user did not ask for."""
    try:
        _refuse_rounded_floats(flat_values(given).ravel(), flat_values(stored).ravel())
    except LossError as loss:
        dtype = format_dtype(spec.dtype)
        hint = f"allow that with --dtype {dtype} or --field COLUMNS:{dtype}, or convert all the data again"
        raise InputError(f"{_place_of(loss, given, spec, locate)}: {loss}", hint) from None


def flat_values(column: Column) -> NDArray[Any]:
    """Return all the values of a column as one array, whether it is ragged or not."""
    return column.values if isinstance(column, Ragged) else column


def relabel(column: Column, spec: FieldSpec, target: FieldSpec) -> Column:
    """Return a column of `spec` with the category codes and the order of columns that `target` has.

    Two inputs may number the same categories, or order the same columns, differently. In one field they must agree.
    """
    if spec is target:
        return column
    if isinstance(column, Ragged):
        return replace(column, values=flat_values(relabel(column.values, spec, target)))
    if spec.categories is not None and target.categories is not None and spec.categories != target.categories:
        # The code after the last stands for any name that is not among them.
        codes, unknown = {name: code for code, name in enumerate(target.categories)}, len(target.categories)
        recoded = np.array([*(codes.get(name, unknown) for name in spec.categories), unknown]).take(column, mode="clip")
        return np.where(column < 0, column, recoded)
    if spec.columns and target.columns and spec.columns != target.columns and column.ndim > 1:
        places = {name: place for place, name in enumerate(spec.columns)}
        return column[:, [places[name] for name in target.columns]]
    return column


def conform_column(column: Column, spec: FieldSpec, locate: Locate, model: Model | None = None) -> Column:
    """Return a column as its field stores it: contiguous, of its dtype, and fixed or ragged. Raise if it cannot be."""
    _check_shapes(column, spec, locate)
    try:
        if isinstance(column, Ragged):
            values = np.ascontiguousarray(cast(column.values, spec.dtype))
            if spec.kind == "fixed":
                return values.reshape(len(column), *spec.fixed_shape)
            return replace(column, values=values)
        values = np.ascontiguousarray(cast(column, spec.dtype))
        return values if spec.kind == "fixed" else Ragged.from_fixed(values)
    except LossError as loss:
        raise InputError(f"{_place_of(loss, column, spec, locate)}: {loss}", hint_for_loss(model)) from None


def _place_of(loss: LossError, column: Column, spec: FieldSpec, locate: Locate) -> str:
    """Return the row and the column or field of a value that a cast would change, for the error message."""
    if isinstance(column, Ragged):
        row, index_in_row = int(np.searchsorted(column.offsets, loss.index, "right")) - 1, 0
    else:
        row, index_in_row = divmod(loss.index, column[:1].size)
    name = f"column {spec.columns[index_in_row]!r}" if spec.columns else f"field {spec.name!r}"
    return f"{locate(row)}, {name}"


def _check_shapes(column: Column, spec: FieldSpec, locate: Locate) -> None:
    """Raise for the first row whose shape the field cannot hold."""
    if not isinstance(column, Ragged):
        if column.shape[1:] == spec.shape:
            return
        shapes = np.array([column.shape[1:]], np.int64)
    else:
        shapes = np.diff(column.offsets)[:, None] if column.shapes is None else column.shapes
    wrong = np.full(len(shapes), shapes.shape[1] != len(spec.shape))
    for lengths, expected in zip(shapes.T, spec.shape, strict=False):
        if expected is not None:
            wrong |= lengths != expected
    if wrong.any():
        row = int(wrong.argmax())
        raise InputError(
            f"{locate(row)}, field {spec.name!r}: expected a row of {spec}, found shape {tuple(shapes[row].tolist())}",
            "convert inputs of different shapes separately",
        )
