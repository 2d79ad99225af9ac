"""This module turns the typed batches of Parquet and Arrow files into rows, and pyarrow's errors into ours."""

from __future__ import annotations

import contextlib
import json
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from mmaptool.errors import DamagedError
from mmaptool.inputs import lakehouse
from mmaptool.inputs.content import open_plain
from mmaptool.inputs.tables.pandas_metadata import named_ranges, period_frequency, period_starts
from mmaptool.schema.cells import (
    as_json,
    bytes_of,
    cells_of,
    dtype_of,
    is_binary,
    is_text,
    member_names,
    members,
    nulls_of,
    number_array,
    values_of,
    whole,
)
from mmaptool.schema.rows import INDEX_NAME, Locate, Matrices, Records, Request, check_width, unique_names

SAMPLE_ROWS = 1024
_OFFSET_BYTES = 4
_MOST_GROWTH = 16  # of a batch beyond its usual size, should all its rows repeat the longest text


class FlatSchema:
    """A FlatSchema presents an Arrow schema's fields as columns, with one for each member of a struct."""

    def __init__(self, schema: pa.Schema, path: str, request: Request, count_rows: Callable[[], int]) -> None:
        """Work out the flat columns of a Parquet or Arrow file, and which of its fields must be read for a request.

        Nested records become columns like `image.bytes`. `count_rows` is called only for an index that pandas stored as
        a range.
        """
        current = lakehouse.names_by_id(path) if any(map(_field_id, schema)) else None
        groups = [list(_leaves(field, "", current)) for field in schema]
        check_width(sum(map(len, groups)), path)
        leaves = [leaf for group in groups for leaf in group if leaf]
        fields = dict(zip(unique_names([name for name, _ in leaves]), (field for _, field in leaves), strict=True))
        names = iter(fields)
        self._groups = [[next(names) if leaf else None for leaf in group] for group in groups]  # each field's columns
        self._ranges = {name: each for name, each in named_ranges(schema, count_rows).items() if name not in fields}
        self.names = (*fields, *self._ranges)
        self.periods = {name: frequency for name, field in fields.items() if (frequency := period_frequency(field))}
        indexes = [name for name in fields if INDEX_NAME.fullmatch(name)]
        numbering = (name for name in indexes if pa.types.is_integer(fields[name].type) and name not in self.periods)
        self._optional = frozenset(numbering)
        self.indexes = [*self._ranges, *(name for name in indexes if name not in self._optional)]  # that hold data
        # The indices of the fields that have a wanted column.
        self.wanted = [
            place for place, group in enumerate(self._groups) if any(map(request.wants, filter(None, group)))
        ]
        if not self.wanted and len(schema) and any(map(request.wants, self._ranges)):
            self.wanted = [0]  # Its batches tell how many rows there are.
        self._types = [schema.field(place).type for place in self.wanted]
        self._path = path
        self._request = request
        self._classes = _class_names(schema)
        # Ids and dictionaries can mean something else in each file, even where the schemas are equal.
        has_dictionaries = any("dictionary" in str(kind) for kind in self._types)
        self.suits_other_files = not (has_dictionaries or any(map(_field_id, schema)))
        for place in self.wanted:
            _warn_of_time_zone(schema.field(place))

    def no_rows(self) -> Records:
        return self.rows([pa.nulls(0, kind) for kind in self._types], 0, 0)

    def rows(self, arrays: Sequence[pa.Array], first: int, count: int) -> Records:
        """Turn one Arrow batch into records by column, the form that every reader gives.

        There is an array for each `wanted` field. The `count` rows are numbered from `first`, for errors.
        """
        return self._records(arrays, first, count, lambda row: f"{self._path}, row {first + row}")

    def joined_rows(self, tables: Sequence[pa.Table], count: int, locate: Locate) -> Records:
        """Turn the `wanted` fields of several whole files with this schema into the records of one block."""
        return self._records(list(map(whole, pa.concat_tables(tables).columns)), 0, count, locate)

    def _records(self, arrays: Sequence[pa.Array], first: int, count: int, locate: Locate) -> Records:
        columns = {
            name: member
            for place, array in zip(self.wanted, arrays, strict=True)
            for name, member in zip(self._groups[place], members(array), strict=True)
            if name and self._request.wants(name)
        }
        for name in filter(self._request.wants, self._ranges):
            part = self._ranges[name][first : first + count]
            columns[name] = number_array(np.arange(part.start, part.stop, part.step, dtype=np.int64))
        periods = {
            name: period_starts(columns.pop(name), each) for name, each in self.periods.items() if name in columns
        }
        matrices = _take_matrices(columns, self._request)
        for name in self._request.verbatim.intersection(columns):
            columns[name] = as_json(columns[name], strings_too=self._request.joins_strings)
        cells = {name: cells_of(array) for name, array in columns.items()} | periods
        for name, names in self._classes.items():
            if name in cells and pa.types.is_integer(columns[name].type):
                cells[name] = replace(cells[name], order=names)
        return Records(count, self.names, cells, locate, (), matrices, optional=self._optional)


def _field_id(field: pa.Field) -> int | None:
    number = (field.metadata or {}).get(b"PARQUET:field_id")
    return int(number) if number and number.isdigit() else None


def _leaves(field: pa.Field, prefix: str, current: Mapping[int, str] | None) -> Iterator[tuple[str, pa.Field] | None]:
    """Flatten a field of nested records, and yield the dotted name and the field of each column in it.

    An Iceberg table may have renamed columns since the file was written, so `current` has their names by id. A column
    that it has dropped is None.
    """
    name = field.name if current is None else current.get(_field_id(field) or 0)
    if name is None:
        yield from (None for _ in member_names("", field.type))
    elif pa.types.is_struct(field.type):
        for member in field.type:
            yield from _leaves(member, f"{prefix}{name}.", current)
    else:
        yield prefix + name, field


def decoded_bytes(array: pa.Array) -> tuple[int, int]:
    """Return the bytes that an array takes once its dictionaries are undone, and those of their longest entry.

    A small dictionary-encoded batch can be huge when decoded, so batches are sized by this.
    """
    kind = array.type
    if pa.types.is_dictionary(kind):
        entries = array.dictionary
        if not len(entries) or not (is_text(entries.type) or is_binary(entries.type)):
            return array.nbytes, 0
        lengths = np.diff(bytes_of(entries).offsets)
        used = lengths.take(values_of(array.indices)[~nulls_of(array)], mode="clip")
        return int(used.sum()) + _OFFSET_BYTES * len(array), int(lengths.max())
    if "dictionary" not in str(kind) or isinstance(kind, pa.BaseExtensionType) or pa.types.is_map(kind):
        return array.nbytes, 0
    parts = array.flatten()
    sizes = list(map(decoded_bytes, parts if pa.types.is_struct(kind) else [parts]))
    return sum(size for size, _ in sizes), max(longest for _, longest in sizes)


def bytes_per_row(batch: pa.RecordBatch) -> float:
    """Return how many bytes to allow for each row once it is decoded, so that batches can be sized to fit memory.

    Other rows may use the longest entry of the batch's dictionaries, so that counts too.
    """
    sizes = list(map(decoded_bytes, batch.columns))
    longest = max((longest for _, longest in sizes), default=0)
    return max(sum(size for size, _ in sizes) / max(1, len(batch)), longest / _MOST_GROWTH)


def _class_names(schema: pa.Schema) -> dict[str, tuple[str, ...]]:
    """Return the names of the classes of each column that is a Hugging Face ClassLabel."""
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        labels = {name: each for name, each in features.items() if isinstance(each, dict)}
        return {
            name: tuple(map(str, each["names"])) for name, each in labels.items() if each.get("_type") == "ClassLabel"
        }
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError):  # none, or not as `datasets` has it
        return {}


def _warn_of_time_zone(field: pa.Field) -> None:
    """Warn if a field has a time zone, which numpy cannot store."""
    zone = getattr(field.type, "tz", None)
    if zone and zone.upper() not in ("UTC", "ETC/UTC", "GMT", "Z", "+00:00"):
        warnings.warn(f"column {field.name!r} is in the time zone {zone}, and is stored in UTC", stacklevel=1)


@contextlib.contextmanager
def reading(path: str, title: str) -> Iterator[None]:
    """Turn what pyarrow finds wrong with a file into an error that names it."""
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        if isinstance(error, MemoryError) or getattr(error, "errno", None):
            raise
        open_plain(path).close()
        reason = str(error).strip().partition("\n")[0]
        raise DamagedError(f"{path} is not a sound {title} file: {reason}", "fetch or export it again") from error


def _take_matrices(columns: dict[str, pa.Array], request: Request) -> Matrices:
    """Have Arrow put side by side the columns that a field packs, which is faster than decoding each.

    Return the matrices that it could build, and remove their columns from `columns`.
    """
    matrices = {}
    for names in request.matrices:
        matrix = _side_by_side([columns.get(name) for name in names], request.numbers[names[0]])
        if matrix is not None:
            matrices[names] = matrix
            for name in names:
                del columns[name]
    return matrices


def _side_by_side(arrays: list[pa.Array], dtype: np.dtype[Any]) -> NDArray[Any] | None:
    """Return columns as one matrix of `dtype` with NaN for gaps, or None if they must be checked one by one."""
    if any(array is None for array in arrays) or not len(arrays[0]):
        return None
    has_gaps = any(array.null_count for array in arrays)
    if has_gaps and dtype.kind != "f":
        return None
    kind = pa.from_numpy_dtype(dtype)
    for other_kind in {array.type for array in arrays} - {kind}:
        other = dtype_of(other_kind)
        if other is None or other.kind not in "iuf" or not np.can_cast(other, dtype):
            return None
    try:
        arrays = [array if array.type == kind else array.cast(kind) for array in arrays]
        batch = pa.RecordBatch.from_arrays(arrays, [""] * len(arrays))
        # Column by column, since turning it around costs less once it is cast to a narrower type.
        matrix: NDArray[Any] = batch.to_tensor(null_to_nan=has_gaps, row_major=False).to_numpy()
    except pa.ArrowException:  # an integer too long for a float, or a type that Arrow cannot do this with
        return None
    return matrix
