"""One column of one block, as Arrow holds it, with its lists taken apart.

Arrays pass to and from numpy through their buffers: pyarrow's own conversions import pandas wherever it is installed,
which takes longer than many a whole conversion.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from mmaptool.store.columns import Column, Ragged, offsets_of

Mask: TypeAlias = NDArray[np.bool_]

EXACT_FLOATS = 2**53  # float64 holds every integer up to here
MAX_DEPTH = 32  # of lists and records within one another; also the most dimensions that numpy 1 gives an array


class Notation(NamedTuple):
    """A notation says how numbers are written in text."""

    decimal: str = "."
    grouped: bool = False  # thousands may be set apart


@dataclass(frozen=True)
class Cells:
    """Cells are one column of one block, whose values may be missing or be text that stands for another type."""

    values: pa.Array  # of a type that numpy has, or text, binary or null
    lengths: tuple[NDArray[np.int64], ...] = ()  # of the lists at each depth, outermost first
    notation: Notation | None = None  # if the values are text that may stand for another type
    quoted: Mask | bool = False  # which of those are JSON strings, and so no numbers unless the user says they are
    is_exact: bool = False  # the text is that of a decimal type, all of whose digits are meant
    categorical: bool = False
    order: tuple[str, ...] = ()  # of the categories, if the file gives one. Values that are integers index it
    null_lists: bool = False  # some were null, and now have the length 0
    refusal: str | None = None  # why no field can hold the column: "holds maps"

    @property
    def is_null(self) -> bool:
        """Return whether the column has no type at all, because every cell is null."""
        return bool(pa.types.is_null(self.values.type))

    @property
    def is_coded(self) -> bool:
        """Return whether the values are codes for the file's own list of categories."""
        return bool(self.order and pa.types.is_integer(self.values.type))

    def row_of(self, index: int, depth: int | None = None) -> int:
        """Return the row that holds the value with this index or, given a `depth`, the list with it.

        The values of a column of lists are flat, and an error must name the row.
        """
        for lengths in reversed(self.lengths[:depth]):
            index = int(np.searchsorted(np.cumsum(lengths), index, "right"))
        return index


def refused(reason: str) -> Cells:
    """Return cells that no field can hold. The reason is raised only if a field needs the column."""
    return Cells(pa.nulls(0), refusal=reason)


def member_names(name: str, kind: pa.DataType) -> Iterator[str]:
    """Yield the names of the columns in a field. Each member of a record is one, named like `image.bytes`."""
    if pa.types.is_struct(kind):
        for member in kind:
            yield from member_names(f"{name}.{member.name}", member.type)
    else:
        yield name


def members(array: pa.Array) -> Iterator[pa.Array]:
    """Yield an array for each column in a field, by flattening its records, in the order of `member_names`."""
    if pa.types.is_struct(array.type):
        for member in array.flatten():
            yield from members(member)
    else:
        yield array


def cells_of(array: pa.Array) -> Cells:
    """Return any Arrow array as cells of a plain type: lists are taken apart, and encodings are undone.

    Decoding then has few of Arrow's many types to deal with. A type that no field can hold gives cells that say why,
    so that it is an error only if the column is wanted.
    """
    kind = array.type
    if dtype_of(kind) is not None or is_text(kind) or is_binary(kind) or pa.types.is_null(kind):
        return Cells(array)
    if isinstance(kind, pa.FixedShapeTensorType):
        return _tensors(array)
    if isinstance(kind, pa.BaseExtensionType):
        return cells_of(array.storage)
    if pa.types.is_dictionary(kind):
        if pa.types.is_string_view(kind.value_type):  # as polars writes them, and Arrow cannot decode
            names = array.dictionary.cast(pa.large_string())
            return cells_of(pa.DictionaryArray.from_arrays(array.indices, names, ordered=kind.ordered))
        is_named = is_text(kind.value_type)
        order = tuple(array.dictionary.drop_null().to_pylist()) if is_named and kind.ordered else ()
        return replace(cells_of(array.dictionary_decode()), categorical=is_named, order=order)
    if pa.types.is_decimal(kind):  # through text, so that floats are the nearest and integers exact
        return Cells(array.cast(pa.string()), notation=Notation(), is_exact=True)
    if pa.types.is_string_view(kind):
        return Cells(array.cast(pa.large_string()))
    if pa.types.is_binary_view(kind) or pa.types.is_fixed_size_binary(kind):
        return Cells(array.cast(pa.large_binary()))
    if _is_list(kind):
        return _lists(array)
    if pa.types.is_map(kind):
        return refused("holds maps")
    return refused("holds lists of records" if pa.types.is_struct(kind) else f"is of the type {kind}")


def as_json(array: pa.Array, *, strings_too: bool) -> pa.Array:
    """Return lists of records, and perhaps those of strings, as JSON text, so that a text field can keep them.

    Any other array is returned as it is. Arrow gives each record every key, so the null ones are left out again.
    """
    items = array.type
    while _is_list(items) or pa.types.is_dictionary(items):
        items = items.value_type
    holds_strings = is_text(items) or pa.types.is_string_view(items) or pa.types.is_null(items)
    if not (_is_list(array.type) and (pa.types.is_struct(items) or (strings_too and holds_strings))):
        return array

    def present(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: present(each) for key, each in value.items() if each is not None}
        return list(map(present, value)) if isinstance(value, list) else value

    rows = array.to_pylist()
    return strings([None if row is None else json.dumps(present(row), ensure_ascii=False, default=str) for row in rows])


def cells_of_column(column: Column) -> Cells:
    """Return a typed column of text or of single numbers as cells, so that it can be made a category."""
    if isinstance(column, Ragged):
        return Cells(text_array(column))
    return Cells(number_array(column.astype(column.dtype.newbyteorder("="))))


def _lists(array: pa.Array) -> Cells:
    """Flatten an Arrow array of lists into their items and their lengths, which is how ragged rows are stored."""
    items = cells_of(_items_of(array))
    if len(items.lengths) + 1 >= MAX_DEPTH:
        return refused(f"holds lists more than {MAX_DEPTH} deep")
    if pa.types.is_fixed_size_list(array.type):
        lengths = np.full(len(array), array.type.list_size, np.int64)
    else:
        lengths = np.diff(values_of(array.offsets)).astype(np.int64) if len(array) else np.empty(0, np.int64)
    lengths[nulls_of(array)] = 0
    return replace(items, lengths=(lengths, *items.lengths), null_lists=items.null_lists or array.null_count > 0)


def _items_of(lists: pa.Array) -> pa.Array:
    """Return the items of lists end to end. With no nulls they are a slice, which needs no pyarrow.compute."""
    if lists.null_count or not len(lists) or pa.types.is_fixed_size_list(lists.type):
        return lists.flatten()
    offsets = values_of(lists.offsets)
    return lists.values.slice(offsets[0], offsets[-1] - offsets[0])


def _tensors(array: pa.Array) -> Cells:
    """Return Arrow's fixed-shape tensors as the cells of nested lists, so that they are decoded as any lists are."""
    order = array.type.permutation
    if order and order != sorted(order):
        return refused("holds tensors with permuted dimensions")
    cells = _lists(array.storage)
    first, *others = array.type.shape or [1]
    lengths = [np.where(cells.lengths[0] > 0, np.int64(first), 0)]
    for length in others:
        lengths.append(np.full(lengths[-1].sum(), length, np.int64))
    return replace(cells, lengths=tuple(lengths))


def compute() -> Any:
    """Return pyarrow.compute. It is imported only here, as that is slow and typed numbers have no need of it."""
    import pyarrow.compute

    return pyarrow.compute


def matches(text: pa.Array, pattern: str) -> Mask:
    """Return the mask of the cells in which a regular expression is found. A null has no match."""
    found: Mask = values_of(compute().match_substring_regex(text, pattern))
    return found & ~nulls_of(text)


def may_hold_zero(array: pa.Array) -> bool:
    """Return whether a column may have a zero: it is integers with one among them, or is of any other type."""
    return not pa.types.is_integer(array.type) or not values_of(array).all()


def is_valid(array: pa.Array) -> bool:
    """Return whether an array passes Arrow's full validation, which for text means that it is UTF-8."""
    try:
        array.validate(full=True)
    except pa.ArrowInvalid:
        return False
    return True


def is_valid_text(array: pa.Array) -> bool:
    """Return whether every cell of an array of text is UTF-8.

    They are if all their bytes together are, and none starts within a character. Arrow is slower on each cell apart.
    """
    rows = bytes_of(array)
    if rows.values.max(initial=0) < 0x80:
        return True
    starts = rows.offsets[: np.searchsorted(rows.offsets, len(rows.values))]
    is_continuation = rows.values.take(starts) >> 6 == 0b10
    return not is_continuation.any() and is_valid(text_array(Ragged(rows.values, offsets_of([len(rows.values)]))))


def is_utf8(data: bytes) -> bool:
    """Return whether bytes are valid UTF-8. Arrow checks that without making a copy, as decoding would."""
    return data.isascii() or is_valid(text_array(Ragged(np.frombuffer(data, np.uint8), offsets_of([len(data)]))))


def _is_list(kind: pa.DataType) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def is_text(kind: pa.DataType) -> bool:
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind))


def is_binary(kind: pa.DataType) -> bool:
    return bool(pa.types.is_binary(kind) or pa.types.is_large_binary(kind))


def dtype_of(kind: pa.DataType) -> np.dtype[Any] | None:
    """Return numpy's dtype for an Arrow type of fixed width, or None if it has none."""
    if pa.types.is_floating(kind):
        return np.dtype(f"f{kind.byte_width}")
    if pa.types.is_integer(kind) or pa.types.is_boolean(kind):
        return np.dtype(str(kind))
    if pa.types.is_timestamp(kind):
        return np.dtype(f"datetime64[{kind.unit}]")
    if pa.types.is_date(kind):
        return np.dtype("datetime64[D]" if pa.types.is_date32(kind) else "datetime64[ms]")
    if pa.types.is_duration(kind) or pa.types.is_time(kind):
        return np.dtype(f"timedelta64[{kind.unit}]")
    return None


def values_of(array: pa.Array) -> NDArray[Any]:
    """Return an Arrow array of fixed width in numpy, perhaps as a read-only view. Its nulls may hold anything.

    Arrow's own `to_numpy` would import pandas, which is slow.
    """
    dtype = dtype_of(array.type)
    assert dtype is not None
    if not len(array):
        return np.empty(0, dtype)
    if dtype.kind == "b":
        return _bits(array, 1)
    width = array.type.byte_width
    stored = dtype if width == dtype.itemsize else np.dtype(f"i{width}")
    return np.frombuffer(array.buffers()[1], stored, len(array), array.offset * width).astype(dtype, copy=False)


def nulls_of(array: pa.Array) -> Mask:
    """Return which cells of an Arrow array are null, as a numpy mask. It is read from the bitmap, which is quick."""
    if array.null_count in (0, len(array)):
        return np.full(len(array), array.null_count > 0)
    return ~_bits(array, 0)


def _bits(array: pa.Array, buffer: int) -> Mask:
    """Unpack one of an array's bitmaps: buffer 0 says which cells are valid, and buffer 1 holds booleans."""
    skipped_bytes, skipped_bits = divmod(array.offset, 8)
    packed = np.frombuffer(array.buffers()[buffer], np.uint8)[skipped_bytes:]
    return np.unpackbits(packed, count=skipped_bits + len(array), bitorder="little")[skipped_bits:].view(np.bool_)


def bytes_of(array: pa.Array) -> Ragged:
    """Return an Arrow array of text or binary as bytes and offsets, the form in which a field stores them.

    Null rows are empty. Nothing is copied, unless a null row has bytes to be dropped.
    """
    if not len(array):
        return Ragged.from_bytes([])
    _, offset_buffer, data = array.buffers()
    width = 4 if pa.types.is_string(array.type) or pa.types.is_binary(array.type) else 8
    offsets = np.frombuffer(offset_buffer, f"i{width}", len(array) + 1, array.offset * width).astype(np.int64)
    rows = Ragged(np.frombuffer(data or b"", np.uint8)[offsets[0] : offsets[-1]], offsets - offsets[0])
    if array.null_count:
        lengths, present = np.diff(offsets), ~nulls_of(array)
        if lengths[~present].any():
            return Ragged(rows.values[np.repeat(present, lengths)], offsets_of(np.where(present, lengths, 0)))
    return rows


def text_array(rows: Ragged, nulls: Mask | None = None) -> pa.Array:
    """Return rows of bytes as an Arrow array of text, without copying or checking them."""
    validity = None if nulls is None else _packed(~nulls)
    buffers = [validity, pa.py_buffer(rows.offsets), pa.py_buffer(rows.values)]
    return pa.Array.from_buffers(pa.large_string(), len(rows), buffers)


def number_array(values: NDArray[Any], nulls: Mask | None = None) -> pa.Array:
    """Return numpy's numbers as an Arrow array, without copying them."""
    buffers = [None if nulls is None else _packed(~nulls), pa.py_buffer(np.ascontiguousarray(values))]
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), buffers)


def strings(texts: Sequence[str | None]) -> pa.Array:
    """Return Python strings, or None for nulls, as an Arrow array."""
    rows = Ragged.from_bytes([text.encode() if text else b"" for text in texts])
    return text_array(rows, np.array([text is None for text in texts], np.bool_))


def where(array: pa.Array, mask: Mask) -> pa.Array:
    """Return the cells of an Arrow array that a numpy mask selects, with no copy if that is all of them."""
    if mask.all():
        return array
    return array.filter(mask_array(mask))


def mask_array(mask: Mask) -> pa.Array:
    """Return a numpy mask as an Arrow array of booleans."""
    return pa.Array.from_buffers(pa.bool_(), len(mask), [None, _packed(mask)])


def _packed(mask: Mask) -> pa.Buffer:
    """Return a mask as Arrow's bitmap."""
    return pa.py_buffer(np.packbits(mask, bitorder="little"))


def whole(column: pa.ChunkedArray) -> pa.Array:
    """Return a chunked column as one array, which is a copy only if it has several chunks."""
    if column.num_chunks == 1:
        return column.chunk(0)
    return pa.concat_arrays(column.chunks) if column.num_chunks else pa.nulls(0, column.type)
