"""`--labels`, and a folder's own metadata.csv: tables with a row for each file, whose other columns become fields.

One pass finds each file's row. The cells are then handed on as they were read, so that they get their types as those of
any table do. Memory grows with neither the number of files nor the size of the tables.
"""

from __future__ import annotations

import bisect
import functools
import itertools
import threading
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from mmaptool.errors import InputError, UsageError
from mmaptool.files import fs
from mmaptool.inputs.options import ReadOptions
from mmaptool.inputs.reader import Block, Sample
from mmaptool.inputs.samples.label_matching import NO_FILE, SEVERAL_FILES, FileFinder
from mmaptool.inputs.samples.label_table import SpilledTable, as_text, read_table
from mmaptool.inputs.split_names import split_of_table, splits_of_tables
from mmaptool.schema.picks import mentioned
from mmaptool.schema.rows import Records, Request, TableRow, unique_names
from mmaptool.store.checksum import checksum_file
from mmaptool.store.compact import NameIndex, compact, compact_array, in_chunks
from mmaptool.units import MiB

TABLE_MEMORY = 48 * MiB  # pyarrow's own, and a block that is being parsed
_FAULTS_AT_ONCE = 1024
_FAULT_BYTES = 1024  # of memory, roughly
_NO_ROW = -1
_REPEATED = -3  # a problem beside NO_FILE and SEVERAL_FILES
_PROBLEMS = {
    NO_FILE: ("which is not among the inputs", "add the file, or leave out such rows with --skip-bad"),
    SEVERAL_FILES: ("which could be any of several files", "write its folder too, as in cat/1.jpg"),
    _REPEATED: ("as an earlier row does", "give each file one row; in JSON Lines, a cell can hold a list of numbers"),
}
_spilling = threading.Lock()


class _Table(NamedTuple):
    path: str  # as it was given, for messages
    location: str  # its absolute path, for a worker with another working folder
    key: str  # the column of file names
    first: int  # the number of its first row, counting on from the earlier tables
    split: str  # the one that its name gives, if any


class _Side(NamedTuple):
    """A _Side is the tables that have some columns in common. Each file has one row on each side."""

    paths: list[str]
    columns: set[str]
    row_numbers: Any  # an array, by file


class _Unmatched(NamedTuple):
    """An _Unmatched row is one that --skip-bad leaves out, because it gets no file."""

    number: int
    problem: int  # NO_FILE or _REPEATED


class Labels:
    """Labels give each input file its row of a table. `names` are the fields that the rows add."""

    def __init__(self, paths: Sequence[str], files: Sequence[str], own: Sequence[str], options: ReadOptions) -> None:
        """Match the rows of the tables at `paths` with `files`. `own` names the fields that files have already."""
        self._options = options
        finder = FileFinder(files, exact=not options.labels)
        if len(paths) > 1:  # A split's table may have only its header, which does not show the column of file names.
            paths = [path for path in paths if not _is_only_a_header(path, finder, options)] or paths
        self.checksums = [checksum_file(path) for path in paths]
        self._file_indexes = NameIndex(files)
        self._file_count = len(files)
        self._sides: list[_Side] = []
        self._tables: list[_Table] = []
        self._spilled: dict[object, SpilledTable] = {}
        self._hint = "add a row for it, or leave out such files with --only-labelled"
        self._optional: set[str] = set()  # columns that are fields only on request, such as pandas' index
        self._columns: dict[str, None] = {}  # an ordered set
        # A skipped row is reported with the file of the row above it, and so just once, however the work is split.
        self._skipped = compact(self._match(paths, finder))
        self._skipped_below = NameIndex(str(above) for above, _ in self._skipped)
        self._field_names = self._name_fields(own)
        self.names = tuple(self._field_names.values())
        self.splits = splits_of_tables(options.labels) or [""]

    def _name_fields(self, own: Sequence[str]) -> dict[str, str]:
        """Return the field's name for each column of the labels that is kept.

        The column that names the files, and an index, are kept only if --field asks. A name changes only where it would
        clash with `own`, the fields that the files give.
        """
        parents = {name[:end] for name in self._columns for end, mark in enumerate(name) if mark == "."}
        columns = [name for name in self._columns if name not in parents]  # a `meta` that is null, beside `meta.url`
        hidden = self._optional | {table.key for table in self._tables}
        asked = mentioned(self._options.field)
        kept = [name for name in columns if name not in hidden or (name in asked and name not in own)]
        return dict(zip(kept, unique_names([*own, *kept])[len(own) :], strict=True))

    def __getstate__(self) -> dict[str, Any]:
        """Leave the mapped tables out of a pickle. A worker reads them again for itself."""
        return vars(self) | {"_spilled": {}}

    def _match(self, paths: Sequence[str], finder: FileFinder) -> Iterator[tuple[int, _Unmatched | InputError]]:
        """Read the tables of labels once, to record their columns and which row belongs to each input file.

        A row that names no file, or repeats one, is an error. With --skip-bad it is yielded instead, with the index of
        the last file matched before it, beside which it is later reported.
        """
        number = above = 0
        for path in paths:
            first_cells = _first_cells(path, self._options)
            key = finder.choose_column(path, first_cells)
            row_numbers = self._side_for(path, first_cells.keys() - {key}).row_numbers
            folder = fs.absolute(fs.parent(path))
            self._tables.append(_Table(path, fs.absolute(path), key, number, split_of_table(path)))
            if finder.find(key, folder)[0] != NO_FILE:  # the header itself names a file
                self._hint = "if its first line is no header, add --no-header"
            for rows in read_table(path, self._options, Request(frozenset([key]), text=frozenset([key]))):
                self._columns |= dict.fromkeys(rows.names)
                self._optional |= rows.optional
                for fault in rows.faults:
                    self._options.skip(fault)
                    yield above, fault
                for row, cell in enumerate(as_text(rows, key)):
                    file_index, _ = finder.find(cell, folder)
                    is_found = file_index >= 0
                    if is_found and row_numbers[file_index] == _NO_ROW:
                        row_numbers[file_index] = number + row
                        above = file_index
                        continue
                    problem = _REPEATED if is_found else file_index
                    if not self._options.skip_bad or problem == SEVERAL_FILES:
                        raise _unmatched_error(rows.locate(row), cell, problem)
                    yield above, _Unmatched(number + row, problem)
                number += rows.count

    def _side_for(self, path: str, columns: set[str]) -> _Side:
        """Add a table of labels to its side, a group of tables that together have one row for each file.

        Tables that share a column continue each other, as train.csv and test.csv do. One with other columns starts a
        new side, whose rows are joined to the others'. Folders' own metadata tables are all on one side.
        """
        is_alike = (not (self._options.labels and columns and each.columns.isdisjoint(columns)) for each in self._sides)
        side = next(itertools.compress(self._sides, is_alike), None)
        if side is None:
            side = _Side([], set(), compact_array(itertools.repeat(_NO_ROW, self._file_count), "int64"))
            self._sides.append(side)
        side.paths.append(path)
        side.columns.update(columns)
        return side

    def numbers_of(self, path: str) -> list[int]:
        """Return the number of the file's row on each side, which is -1 where it has none."""
        file_index = next(self._file_indexes.places(path))
        return [int(side.row_numbers[file_index]) for side in self._sides]

    def split_of(self, path: str) -> str | None:
        """Return the split that the name of a file's table gives it, or "" if that gives none, or None with no row."""
        numbers = self.numbers_of(path)
        if _NO_ROW in numbers:
            return None
        return next(filter(None, (self._table_of(number).split for number in numbers)), "")

    def attach(self, sample: Sample, path: str, request: Request) -> Iterator[Block | Sample]:
        """Yield a file's sample with its row of labels attached, or marked as bad if it has none."""
        numbers = self.numbers_of(path)
        names = (*sample.members, *self.names)
        if _NO_ROW in numbers:
            first, *others = self._sides[numbers.index(_NO_ROW)].paths
            tables = f"{first} or the other tables" if others else first
            damage = InputError(f"{sample.where}: it has no row in {tables}", self._hint)
            yield sample._replace(damage=sample.damage or damage, row=TableRow(Records(0, (), {}, str), 0, names))
        else:
            where = f"{sample.where} in {' and '.join(self._table_of(number).path for number in numbers)}"
            row = _side_by_side([self._row(number, request) for number in numbers])
            yield sample._replace(where=where, row=row._replace(names=names))
        yield from self.skipped_below(path)

    def skipped_below(self, path: str) -> Iterator[Block]:
        """Yield blocks with no rows, which report the rows that --skip-bad left out just below that of this file."""
        if not self._skipped:
            return
        file_index = next(self._file_indexes.places(path))
        faults = (self._error_for(self._skipped[each][1]) for each in self._skipped_below.places(str(file_index)))
        for chunk in in_chunks(faults, _FAULTS_AT_ONCE):
            only_faults = functools.partial(Records, 0, (), {}, str, chunk)
            yield Block(only_faults, size=0, rows=0, weight=_FAULT_BYTES * len(chunk))

    def _error_for(self, skipped: _Unmatched | InputError) -> InputError:
        """Return the error that says why a row of labels was skipped. Only its number was kept, so it is read again."""
        if isinstance(skipped, InputError):
            return skipped
        rows, row, *_ = self._row(skipped.number, None)
        table = self._table_of(skipped.number)
        cell = as_text(rows, table.key, slice(row, row + 1))[0]
        return _unmatched_error(f"{table.path}, row {skipped.number - table.first}", cell, skipped.problem)

    def _table_of(self, number: int) -> _Table:
        """Return the table that holds the row with this number."""
        return self._tables[bisect.bisect_right(self._tables, number, key=lambda table: table.first) - 1]

    def _row(self, number: int, request: Request | None) -> TableRow:
        """Return a row of labels by its number, with the requested columns, or with only its file's name if no request.

        The tables are read into a scratch file once for each distinct request.
        """
        asked = request and (request.columns, request.text, request.verbatim)
        with _spilling:
            if asked not in self._spilled:
                self._spilled[asked] = SpilledTable(self._read(request))
        return self._spilled[asked].row(number)

    def _read(self, request: Request | None) -> Iterator[Records]:
        """Yield all the tables' blocks, with the requested columns under their fields' names.

        Raise UsageError if a table has changed since its rows were matched.
        """
        wanted = {name: field for name, field in self._field_names.items() if request and request.wants(field)}
        text = frozenset(name for name, field in wanted.items() if request and field in request.text)
        verbatim = frozenset(name for name, field in wanted.items() if request and field in request.verbatim)
        for table, checksum in zip(self._tables, self.checksums, strict=True):
            if checksum_file(table.location) != checksum:
                raise UsageError(f"{table.path} changed while it was being converted", "run the command again")
            table_request = Request(frozenset([*wanted, table.key]), text=text | {table.key}, verbatim=verbatim)
            # The path as given is used where it still works, or each warning would appear under both spellings.
            path = table.path if fs.absolute(table.path) == table.location else table.location
            for rows in read_table(path, self._options, table_request):
                columns = {field: rows.columns[name] for name, field in wanted.items() if name in rows.columns}
                yield replace(rows, columns=columns) if request else rows


def _side_by_side(rows: Sequence[TableRow]) -> TableRow:
    """Join one file's rows from several tables of labels into one row that has all their columns."""
    if len(rows) == 1:
        return rows[0]
    from mmaptool.schema.joining import join_rows  # It loads pyarrow, which images alone do not need.

    joined = Records(1, (), {}, str)
    for row in rows:
        (joined,) = join_rows(joined, [row])
    return TableRow(joined, 0, (), sum(row.memory for row in rows))


def _is_only_a_header(path: str, finder: FileFinder, options: ReadOptions) -> bool:
    """Return whether a table has no rows, and its first line names no file."""
    columns, folder = _first_cells(path, options), fs.absolute(fs.parent(path))
    return not any(columns.values()) and all(finder.find(name, folder)[0] == NO_FILE for name in columns)


def _first_cells(path: str, options: ReadOptions) -> dict[str, list[str | None]]:
    """Return the first cells of each column of a table of labels, as text, to find the one that names the files."""
    names = next(
        (rows.names for rows in read_table(path, options, Request(frozenset(), sample=True)) if rows.names), ()
    )
    faults: list[InputError] = []
    for rows in read_table(path, options, Request(text=frozenset(names), sample=True)):
        if rows.count:
            return {name: as_text(rows, name) for name in names}
        faults += rows.faults[:1]
    if faults:  # No row could be read, as when a title was taken for the header.
        raise faults[0]
    return {name: [] for name in names}


def _unmatched_error(where: str, cell: object, problem: int) -> InputError:
    reason, hint = _PROBLEMS[problem]
    return InputError(f"{where}: it names {str(cell or '')[:200]!r}, {reason}", hint)
