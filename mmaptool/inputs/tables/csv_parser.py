"""This module parses a block of delimited text into columns, with Arrow.

Arrow reads some irregular text wrongly, and says nothing. So each block gets a few quick looks, before and after it is
parsed. If they find anything, `csv_repair` mends the lines in question and Arrow parses the block again.
"""

from __future__ import annotations

import codecs
import functools
import re
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.csv
from numpy.typing import NDArray

from mmaptool.errors import InputError
from mmaptool.inputs.content import from_cp1252
from mmaptool.inputs.tables.csv_dialect import Dialect
from mmaptool.inputs.tables.csv_syntax import Syntax
from mmaptool.inputs.tables.text_file import (
    SAMPLE_BYTES,
    WINDOW_BYTES,
    Position,
    TextFile,
    claim_memory,
    count_lines,
    may_hold_minus_zero,
)
from mmaptool.schema import Rules
from mmaptool.schema.cells import (
    EXACT_FLOATS,
    Cells,
    Notation,
    bytes_of,
    compute,
    is_utf8,
    matches,
    may_hold_zero,
    nulls_of,
    whole,
)
from mmaptool.schema.hints import retyping, shortened
from mmaptool.schema.rows import Locate, Matrices, Records, Request, WrongGuess

if TYPE_CHECKING:
    from mmaptool.inputs.tables.csv_repair import Repaired

_COPIES = 6  # the most of a long record that a job holds, as measured
_PLAIN_NUMBER = re.compile(rb"-?(?:0|[1-9][0-9]*)(?P<fraction>[.,][0-9]+(?:[eE][-+]?[0-9]+)?)?")
_BYTES_PER_NUMBER = 24  # A line with more than this for each of its numbers is mostly text.
_GAPS = ["", "NA", "NaN", "nan", "N/A", "NULL", "null"]  # the commonest; a block with any other is read as text


class CsvParser:
    """A CsvParser parses the blocks of one file, on any number of threads."""

    def __init__(self, file: TextFile, dialect: Dialect, request: Request) -> None:
        """Work out once, for all of a file's blocks, which columns to parse and which Arrow may parse as numbers."""
        self._file, self._dialect, self._request = file, dialect, request
        self._names = [name for name in dialect.names if request.wants(name)]
        self._spare_names = [f" {place}" for place in range(dialect.spare_cells)]  # no real name starts with a space
        self._verbatim = frozenset() if dialect.syntax.padded else request.verbatim
        dtypes = {name: request.numbers[name] for name in self._names if name in request.numbers}
        # Arrow would round text straight to a narrower float, which can differ from rounding its float64.
        self._number_types = {name: pa.from_numpy_dtype(dtype) for name, dtype in dtypes.items() if dtype.itemsize == 8}
        self._matrices = [names for names in request.matrices if self._number_types.keys() >= set(names)]
        self._untyped = set(self._names).difference(request.numbers, request.text)
        self._optional = dialect.numbering

    def claim_memory(self, data: bytes, position: Position) -> None:
        """Raise NeedsMemory if a block has too long a record. Asked as blocks are listed, it stops reading ahead."""
        claim_memory(data, position, self._request, lambda data: _COPIES * len(data))

    def no_rows(self, faults: Sequence[InputError] = ()) -> Records:
        return Records(0, self._dialect.names, {}, lambda _: self._file.path, faults, optional=self._optional)

    def parse(self, data: bytes, position: Position, faults: Sequence[InputError]) -> Records:
        """Parse a block of CSV text into records by column.

        Arrow parses it as it is if it is regular, which is fast, and otherwise after its lines have been mended.
        `faults` are the errors of lines that were taken out of it already.
        """
        if not (self._names and data):
            return self.no_rows(faults)
        guess = None
        is_valid = is_utf8(data)
        if not (is_valid or self._file.is_encoding_sure):
            guess = self._file.likely_encoding()
        if guess == "cp1252":
            data, guess = from_cp1252(data, position.path), None
            is_valid = is_utf8(data)
        repaired = functools.cache(
            lambda: self._repair(data, position, None if guess == "utf-8" else guess)
        )  # it also knows each row's line
        parsed = self._parse_if_regular(data) if is_valid else None
        blank_rows = 0
        if parsed is None:
            parsed = self._parse(b"".join(repaired().records), has_quotes=True)
            faults, blank_rows = [*faults, *repaired().faults], repaired().blank_rows
        records = self._records(*parsed, lambda row: position.name_line(repaired().lines[row]))
        return replace(records, faults=faults, blank=blank_rows)

    def parse_if_regular(self, data: bytes, locate: Locate) -> Records | None:
        """Parse a block that is UTF-8 and needs no mending, or return None."""
        parsed = self._parse_if_regular(data) if self._names and is_utf8(data) else None
        return parsed and self._records(*parsed, locate)

    def _records(self, table: pa.Table, matrices: Matrices, locate: Locate) -> Records:
        packed, notation = set().union(*matrices), Notation(self._dialect.decimal, self._dialect.grouped)
        columns = {name: Cells(whole(table[name]), notation=notation) for name in self._names if name not in packed}
        return Records(table.num_rows, self._dialect.names, columns, locate, (), matrices, optional=self._optional)

    def _repair(self, data: bytes, position: Position, guess: str | None) -> Repaired:
        """Mend the lines of a block that Arrow would misread, and warn of any columns whose spaces were trimmed."""
        from mmaptool.inputs.tables.csv_repair import repair  # most files never need it

        repaired = repair(data, position, self._dialect, self._verbatim, guess)
        for name in sorted(repaired.trimmed):
            self._warn_of_trimming(name)
        return repaired

    def _parse_if_regular(self, data: bytes) -> tuple[pa.Table, Matrices] | None:
        """Parse a block as it is, or return None if it has lines that must be repaired first."""
        syntax = self._dialect.syntax
        has_quotes = syntax.quoted and b'"' in data
        if has_quotes and not _are_quotes_regular(data, syntax):
            return None
        if syntax.delimiter == b" " and _is_aligned(data):
            if has_quotes:
                return None
            data = b"\n".join(b" ".join(line.split()) for line in data.splitlines())
        try:
            table, matrices = self._parse(data, has_quotes=has_quotes)
        except pa.ArrowInvalid:  # a line has too few or too many cells
            return None
        if self._has_blank_rows(table, data):
            return None
        for place, (name, kind) in enumerate(zip(self._names, table.schema.types, strict=False)):
            if kind == pa.string() and name not in self._verbatim and _is_padded(whole(table.column(place))):
                if has_quotes:  # Arrow does not tell which spaces were inside them
                    return None
                self._warn_of_trimming(name)
                table = table.set_column(place, name, compute().ascii_trim(table[name], syntax.blanks.decode()))
        return table, matrices

    def _has_blank_rows(self, table: pa.Table, data: bytes) -> bool:
        """Return whether a block has lines of delimiters alone, or empty lines where a row is one cell.

        Those are no data. Arrow would keep or drop them uncounted, so the block must be repaired first.
        """
        is_one_column = len(self._dialect.names) == 1
        if is_one_column and len(table) < count_lines(data) and re.search(rb"(?:^|\n)\r?\n|\r\r", data):
            return True
        blank_line = rb"(?:^|[\r\n])[ \t%b]+(?![^\r\n])" % re.escape(self._dialect.syntax.delimiter)
        return _has_empty_row(table) and bool(re.search(blank_line, data))

    def _warn_of_trimming(self, name: str) -> None:
        """Warn that a text column lost the spaces around its cells, which may have been meant, and say how to keep
        them.
        """
        if name in self._request.text and self._request.wants(name) and not self._dialect.syntax.padded:
            how = retyping(name, "text", Rules())
            note = f"spaces around cells of column {shortened(name)!r} are dropped; {how} keeps them"
            warnings.warn(note, stacklevel=1)

    def _parse(self, data: bytes, *, has_quotes: bool) -> tuple[pa.Table, Matrices]:
        """Parse a block that needs no mending into a table, and into matrices for the columns that a field packs.

        Arrow parses the numbers where that is safe, which is fastest. Otherwise every column stays text.
        """
        table, matrices = self._parse_numbers(data, has_quotes) or (self._read_csv(data, has_quotes, {}), {})
        if any(_may_be_minus_zero(whole(table[name])) for name in self._request.may_widen.intersection(self._names)):
            self._check_for_minus_zero(data, has_quotes)
        return table, matrices

    def _parse_numbers(self, data: bytes, has_quotes: bool) -> tuple[pa.Table, Matrices] | None:
        """Have Arrow parse a block's numbers. Return None unless that gives what `schema` would make of the text."""
        number_types = self._number_types | self._guess_types(data)
        if not self._matrices and data.find(b"\n") > _BYTES_PER_NUMBER * len(number_types):
            # Among much text, casting a few integers afterwards costs less than searching all of it for codes.
            number_types = {name: kind for name, kind in number_types.items() if not pa.types.is_integer(kind)}
        if not number_types:
            return None
        try:
            table = self._read_csv(data, has_quotes, number_types)
        except pa.ArrowInvalid:  # a cell is no number
            return None
        matrices = _matrices_in(table, self._matrices)
        return (table, matrices) if _are_numbers_right(table, matrices, data, self._dialect.syntax) else None

    def _guess_types(self, data: bytes) -> dict[str, pa.DataType]:
        """Return a type for each column that the request leaves open, and that starts with a number in this block.

        A survey asks for no types, and takes half as long if its numbers come parsed.
        """
        if not self._untyped:
            return {}
        first_row = self._dialect.syntax.record_at(data[:SAMPLE_BYTES], 0, 0)
        types = {}
        for name, cell in zip(self._dialect.names, first_row.cells, strict=False):
            number = _PLAIN_NUMBER.fullmatch(cell)
            if number and name in self._untyped:
                types[name] = pa.float64() if number["fraction"] else pa.int64()
        return types

    def _check_for_minus_zero(self, data: bytes, has_quotes: bool) -> None:
        """Raise WrongGuess if a column that was guessed to hold integers has a -0.

        As an integer it would lose its sign, which matters if later rows turn the column into floats.
        """
        if not may_hold_minus_zero(data, self._dialect.decimal):
            return
        table = self._read_csv(data, has_quotes, {})
        for name in self._request.may_widen.intersection(self._names):
            if matches(whole(table[name]), r"^\s*-0+\s*$").any():
                raise WrongGuess

    def _read_csv(self, data: bytes, has_quotes: bool, number_types: dict[str, pa.DataType]) -> pa.Table:
        """Return the wanted columns, as text unless they have a number type. A spare cell must be empty."""
        if not data or data.startswith(codecs.BOM_UTF8):  # Arrow would refuse the one, and drop the other
            data = b"\n" + data
        names = [*self._dialect.names, *self._spare_names]
        reading = pyarrow.csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=names)
        parsing = pyarrow.csv.ParseOptions(
            delimiter=self._dialect.syntax.delimiter.decode(),
            quote_char='"' if has_quotes else False,
            newlines_in_values=has_quotes,
        )
        types = dict.fromkeys(self._names, pa.string()) | number_types | dict.fromkeys(self._spare_names, pa.null())
        conversion = pyarrow.csv.ConvertOptions(
            check_utf8=False,
            column_types=types,
            null_values=_GAPS,
            decimal_point=self._dialect.decimal,
            include_columns=list(types),
        )
        return pyarrow.csv.read_csv(pa.py_buffer(data), reading, parsing, conversion)


def _may_be_minus_zero(column: pa.Array) -> bool:
    """Return whether some cell of a column may have been written as -0, be it parsed already or still text."""
    return b"-0" in bytes_of(column).values.tobytes() if column.type == pa.string() else may_hold_zero(column)


def _are_numbers_right(table: pa.Table, matrices: Matrices, data: bytes, syntax: Syntax) -> bool:
    """Return whether Arrow has not rounded a long integer, overflowed, or taken a word like 007 for a number.

    If it may have, the block is parsed again as text, which is slower but exact.
    """
    types = dict(zip(table.column_names, table.schema.types, strict=True))
    floats = [name for name, kind in types.items() if pa.types.is_floating(kind)]
    arrays = [matrix for matrix in matrices.values() if matrix.dtype.kind == "f"]
    unpacked = tuple(set(floats).difference(*matrices))
    if unpacked:
        arrays += _matrices_in(table, [unpacked]).values()
    filled_cells = sum(len(table) - table[name].null_count for name in floats)
    # None of those mistakes gives a number with a fraction, and this look costs far less than one at the text.
    with_fractions = sum(np.count_nonzero(np.floor(array) < array) for array in arrays)
    if with_fractions == filled_cells and not any(map(pa.types.is_integer, types.values())):
        return True
    small = sum(np.count_nonzero(np.abs(array) < EXACT_FLOATS) for array in arrays)
    return small == filled_cells and not _may_hold_codes(data, syntax)


def _matrices_in(table: pa.Table, groups: Sequence[tuple[str, ...]]) -> dict[tuple[str, ...], NDArray[Any]]:
    """Return each group of numeric columns side by side, with NaN for gaps. Integers with gaps are left out.

    A field that packs many columns is built far faster from one matrix than column by column.
    """
    matrices = {}
    for names in groups:
        columns = table.select(names).combine_chunks()
        is_floats = columns.field(0).type == pa.float64()
        if len(table) and (is_floats or not any(column.null_count for column in columns.itercolumns())):
            # Column by column, since turning a matrix around costs less once it is cast to a narrower type.
            matrices[names] = columns.to_batches()[0].to_tensor(null_to_nan=is_floats, row_major=False).to_numpy()
    return matrices


def _has_empty_row(table: pa.Table) -> bool:
    """Return whether some row has, in every column, a null or text that is empty or starts with white space.

    It is a quick first test for blank lines, which spares most blocks a search of their text.
    """
    is_empty = np.ones(table.num_rows, np.bool_)
    for column in map(whole, table.itercolumns()):
        if column.type == pa.string():
            cells = bytes_of(column)
            has_text = np.diff(cells.offsets) > 0
            has_text[has_text] = cells.values[cells.offsets[:-1][has_text]] > ord(" ")
            is_empty &= ~has_text
        else:
            is_empty &= nulls_of(column)
        if not is_empty.any():
            return False
    return True


def _is_padded(column: pa.Array) -> bool:
    """Return whether some cell of a text column starts or ends with a space or a tab, and so needs trimming."""
    cells = bytes_of(column)
    has_text = np.diff(cells.offsets) > 0
    firsts, lasts = cells.offsets[:-1][has_text], cells.offsets[1:][has_text] - 1
    edges = cells.values[np.concatenate([firsts, lasts])]
    return bool(((edges == ord(" ")) | (edges == ord("\t"))).any())


def _are_quotes_regular(data: bytes, syntax: Syntax) -> bool:
    """Return whether each quote is at the edge of a quoted cell, or doubled inside one.

    Arrow misreads any other quote in silence, so a block that has one must be repaired first.
    """
    text = np.frombuffer(data, np.uint8)
    quotes = np.flatnonzero(text == ord('"'))
    if len(quotes) % 2:
        return False
    # Clipping makes a quote at either end of the text its own neighbour, which passes.
    neighbours = text.take(np.concatenate([quotes[::2] - 1, quotes[1::2] + 1]), mode="clip")
    if neighbours.tobytes().translate(None, syntax.delimiter + b'"\r\n'):
        return False
    if syntax.delimiter == b"\t":  # a tab inside quotes more often means a stray quote than a tab in the text
        quotes_before_each_tab = np.searchsorted(quotes, np.flatnonzero(text == ord("\t")))
        return not (quotes_before_each_tab % 2).any()
    return True


def _is_aligned(data: bytes) -> bool:
    """Return whether text has any white space besides line ends and one space between cells.

    Columns that are lined up with spaces do, and Arrow would read each extra space as an empty cell.
    """
    if b"\t" in data or data.startswith(b" ") or data.endswith(b" "):
        return True
    text = np.frombuffer(data, np.uint8)
    is_space, is_white = text == ord(" "), text <= ord(" ")
    return bool((is_space[1:-1] & (is_white[:-2] | is_white[2:])).any())


def _may_hold_codes(data: bytes, syntax: Syntax) -> bool:
    """Return whether a cell may be like 007 or 0x1F. Those are words, which Arrow would read as numbers."""
    if re.match(rb"0[0-9xX]", data):
        return True
    text, delimiter = np.frombuffer(data, np.uint8), syntax.delimiter[0]
    for start in range(0, len(text), WINDOW_BYTES):
        window = text[start : start + WINDOW_BYTES + 2]
        before, first, second = window[:-2], window[1:-1], window[2:]
        found = before <= ord('"')  # a line end, white space or a quote
        found |= before == delimiter
        found &= first == ord("0")
        found &= second >= ord("0")
        if not found.any():
            continue
        zeros = start + 1 + np.flatnonzero(found & (second != delimiter))
        thirds = text.take(zeros + 2, mode="clip").tobytes()
        if thirds.translate(None, b":/-".replace(syntax.delimiter, b"")):  # 08:30 and 01/02 are no such cells
            return True
    return False
