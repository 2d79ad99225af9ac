"""This module parses a block of JSON records into columns, with Arrow.

Arrow is told what types to expect, from the block's first records. A block that does not keep to them goes to
`json_irregular`.
"""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa
import pyarrow.json

from mmaptool.inputs.tables import json_irregular, json_syntax
from mmaptool.inputs.tables.json_syntax import MAX_CELLS, Style
from mmaptool.inputs.tables.text_file import LONG_BYTES, SAMPLE_BYTES, Position, claim_memory, may_hold_minus_zero
from mmaptool.schema.cells import (
    EXACT_FLOATS,
    MAX_DEPTH,
    Cells,
    Notation,
    cells_of,
    is_text,
    is_utf8,
    is_valid,
    may_hold_zero,
    member_names,
    members,
    nulls_of,
    values_of,
    whole,
)
from mmaptool.schema.rows import INDEX_NAME, Locate, Records, Request, WrongGuess
from mmaptool.units import KiB

_MODEL_BYTES = 8 * KiB  # of each block, from which Arrow is told what to expect
_STEP_BYTES = 384 * KiB  # Arrow is a tenth quicker on steps that stay in the CPU's cache than on a whole block
_PROSE_BYTES = 32  # With more for each comma, records are mostly text, and joining the steps costs more than they save.
_DECODER = json.JSONDecoder(object_pairs_hook=json_syntax.without_repeats)
_ARROW_TYPES = {str: pa.string(), bool: pa.bool_(), int: pa.int64(), float: pa.float64()}


class _Irregular(ValueError):
    """Arrow cannot read a block, or would change what it says."""


class JsonParser:
    """A JsonParser parses the blocks of one file, on any number of threads."""

    def __init__(self, style: Style, request: Request) -> None:
        self._style, self._request = style, request

    def claim_memory(self, data: bytes, position: Position) -> None:
        """Raise NeedsMemory if a block has too long a record. Asked as blocks are listed, it stops reading ahead."""
        claim_memory(data, position, self._request, json_irregular.memory_to_read)

    def parse(self, data: bytes, position: Position) -> Records:
        """Parse a block of JSON records into columns: with Arrow, which is fast, or else with the standard library."""
        line_numbers = functools.cache(lambda: [line for line, _ in json_syntax.numbered_records(data, self._style)])
        records = self.parse_if_regular(data, lambda row: position.name_line(line_numbers()[row]))
        return records or self._checked(json_irregular.read_irregular(data, position, self._style, self._request), data)

    def parse_if_regular(self, data: bytes, locate: Locate) -> Records | None:
        """Parse a block with Arrow, or return None if Arrow would fail or misread it."""
        try:
            records = self._parse_with_arrow(data, locate)
        except (ValueError, RecursionError):  # which Arrow's own errors are too
            return None
        return self._checked(records, data)

    def _checked(self, records: Records, data: bytes) -> Records:
        """Return a block's records with any index of pandas marked as optional.

        Raise `WrongGuess` for a -0 in a column that was guessed to hold integers, which would lose its sign.
        """
        indexes = frozenset(filter(INDEX_NAME.fullmatch, records.names))
        if indexes:
            records = replace(records, optional=frozenset(name for name in indexes if _numbers_rows(name, data)))
        guessed = (records.columns[name].values for name in self._request.may_widen if name in records.columns)
        if any(map(may_hold_zero, guessed)) and may_hold_minus_zero(data):
            raise WrongGuess  # only a survey can tell whether it is an integer or a float
        return records

    def _parse_with_arrow(self, data: bytes, locate: Locate) -> Records:
        """Parse a block of JSON records with Arrow, which is the fast path.

        Raise ValueError wherever Arrow would fail or misread them, so that the caller falls back on the standard
        library.
        """
        if len(data) > LONG_BYTES:
            raise _Irregular("a record is longer than the 1 MB that Arrow takes")
        lines = data
        count = json_syntax.count_object_lines(lines) if self._style == "lines" else 0
        if not count:
            lines = json_syntax.as_lines(data, self._style)
            count = json_syntax.count_object_lines(lines)
        if not count or not is_utf8(lines):
            raise _Irregular("not every record is an object in UTF-8")
        first_lines_end = lines.find(b"\n", _MODEL_BYTES) + 1 or len(lines)
        model = lines[:first_lines_end]
        is_prose = len(model) > _PROSE_BYTES * model.count(b",")
        try:
            names, table = self._read_like(model, lines, count, len(lines) + 1 if is_prose else _STEP_BYTES)
        except pa.ArrowInvalid:  # perhaps a key or a fraction turns up only later, or a record outgrows a step
            names, table = self._read_like(lines, lines, count, len(lines) + 1)
        if len(table) != count:
            raise _Irregular("a line does not hold exactly one record")
        if json_syntax.may_hold_surrogates(lines) and not all(map(is_valid, table.columns)):
            raise _Irregular("a string holds half of a surrogate pair")
        return Records(count, names, self._columns(table), locate)

    def _read_like(self, model: bytes, lines: bytes, count: int, step: int) -> tuple[Sequence[str], pa.Table]:
        """Have Arrow parse `count` JSON lines, expecting the keys and types of the sample lines in `model`.

        Return the column names and the table. Arrow takes `step` bytes at a time.
        """
        names, parsing = self._expectations(model)
        if len(names) * count > MAX_CELLS:
            raise _Irregular("the records have too many keys")
        reading = pyarrow.json.ReadOptions(use_threads=False, block_size=step)
        return names, pyarrow.json.read_json(pa.py_buffer(lines), reading, parsing)

    def _expectations(self, model: bytes) -> tuple[Sequence[str], pyarrow.json.ParseOptions]:
        """Return the columns of some lines, and options that make Arrow expect their types in every record.

        Arrow is never left to infer types: it would take some strings for times, and crash on very deep lists.
        """
        request = self._request
        records = [_DECODER.decode(line.decode()) for line in model.removesuffix(b"\n").split(b"\n")]
        names = tuple(dict.fromkeys(name for record in records for name in json_irregular.values_by_column(record)))
        keys = {key for record in records for key in record}
        ignores_others = request.ignores_others and request.columns is not None and request.columns <= keys
        if ignores_others:
            records = [{key: value for key, value in record.items() if request.wants(key)} for record in records]
        return names, pyarrow.json.ParseOptions(
            explicit_schema=pa.schema(self._record_type(records, "", 0)),
            unexpected_field_behavior="ignore" if ignores_others else "error",
        )

    def _record_type(self, records: Sequence[dict[str, Any]], prefix: str, depth: int) -> pa.DataType:
        """Return the Arrow struct type that holds some sample records, so that Arrow need not infer one."""
        values_by_key: dict[str, list[Any]] = {}
        for record in records:
            for key, value in record.items():
                values_by_key.setdefault(key, []).append(value)
        return pa.struct({key: self._type(values, prefix + key, depth + 1) for key, values in values_by_key.items()})

    def _type(self, values: Sequence[Any], column: str, depth: int) -> pa.DataType:
        """Return the Arrow type that holds a column's sample values, for the schema that Arrow is told to expect.

        Raise if they are of mixed types, which only the slower parser can read.
        """
        present = [value for value in values if value is not None]
        types = set(map(type, present))
        is_floats = column in self._request.numbers and self._request.numbers[column].kind == "f"
        if types == {int, float} or (types == {int} and is_floats):
            types = {float}
        if len(types) > 1 or depth >= MAX_DEPTH:
            raise _Irregular("a column has no single type")
        if list in types and column in self._request.verbatim:
            raise _Irregular("a list is wanted as it was written")
        if list in types:
            return pa.list_(self._type([item for value in present for item in value], column, depth + 1))
        if dict in types:
            return self._record_type(present, f"{column}.", depth)
        return _ARROW_TYPES[types.pop()] if types else pa.null()

    def _columns(self, table: pa.Table) -> dict[str, Cells]:
        """Return the wanted columns of a table, with one for each member of an object."""
        columns = {}
        for field, column in zip(table.schema, table.columns, strict=True):
            for name, array in zip(member_names(field.name, field.type), members(whole(column)), strict=True):
                if name in columns:
                    raise _Irregular("a key with a dot has the name of a member")
                if self._request.wants(name):
                    columns[name] = self._cells(name, array)
        return columns

    def _cells(self, name: str, array: pa.Array) -> Cells:
        """Return a column that Arrow parsed as cells, or raise if that lost something, so that it is parsed again.

        Arrow keeps neither the spelling of a number or a list, nor all the digits of a long integer among floats.
        """
        cells = cells_of(array)
        are_whole_ids = name in self._request.ids and pa.types.is_integer(cells.values.type)
        if name in self._request.text and not (is_text(cells.values.type) or cells.is_null or are_whole_ids):
            raise _Irregular("a number is wanted as it was written")
        if name in self._request.verbatim and pa.types.is_list(array.type):
            raise _Irregular("a list is wanted as it was written")
        if cells.values.type == pa.float64() and not _are_exact(cells.values):
            raise _Irregular("a float may be an integer that lost digits")
        return replace(cells, notation=Notation(), quoted=True)


def _numbers_rows(key: str, data: bytes) -> bool:
    """Return whether a key of the first records holds a whole number that is too small for a time in ms."""
    return bool(re.search(rb'"%b"\s*:\s*[0-9]{1,10}\s*[,}]' % re.escape(key.encode()), data[:SAMPLE_BYTES]))


def _are_exact(floats: pa.Array) -> bool:
    """Return whether floats are too small to be integers that lost digits, or numbers that overflowed.

    Otherwise Arrow's result cannot be trusted, and the block is parsed again as text.
    """
    values = values_of(floats)
    if floats.null_count:
        values = values[~nulls_of(floats)]
    return bool(values.min(initial=0) > -EXACT_FLOATS and values.max(initial=0) < EXACT_FLOATS)
