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
from mmaptool.schema.picks import mentioned
from mmaptool.schema.rows import Records, Request, TableRow, unique_names
from mmaptool.store.checksum import checksum_file
from mmaptool.store.compact import NameIndex, compact, compact_array, in_chunks
from mmaptool.units import MiB

TABLE_MEMORY = 48 * MiB  # pyarrow's own, and a block that is being parsed
_FAULTS_AT_ONCE = 1024
_REPEATED = -3
_PROBLEMS = {
    NO_FILE: ("which is not among the inputs", "add the file, or leave out such rows with --skip-bad"),
    SEVERAL_FILES: ("which could be any of several files", "write its folder too, as in cat/1.jpg"),
    _REPEATED: ("as an earlier row does", "give each file one row; in JSON Lines, a cell can hold a list of numbers"),
}
_spilling = threading.Lock()


class _Table(NamedTuple):
    path: str
    location: str  # for a worker with another working folder
    key: str  # the column of file names
    first: int  # the number of its first row, among those of all the tables


class _Unmatched(NamedTuple):
    """A row that gets no file."""

    number: int
    problem: int


class Labels:
    def __init__(self, paths: Sequence[str], files: Sequence[str], own: Sequence[str], options: ReadOptions) -> None:
        """`own` are the names of the fields that the files have without labels."""
        self._options = options
        self.checksums = [checksum_file(path) for path in paths]
        self._places = NameIndex(files)
        self._numbers = compact_array(itertools.repeat(-1, len(files)), "int64")
        self._tables: list[_Table] = []
        self._spilled: dict[object, SpilledTable] = {}
        self._hint = "add a row for it, or leave out such files with --skip-bad"
        self._optional: set[str] = set()  # such as pandas' index
        self._columns: dict[str, None] = {}
        # What --skip-bad leaves out is told with the file of the row above, and so just once, however files are split.
        self._skipped = compact(self._match(paths, FileFinder(files, exact=not options.labels)))
        self._skipped_below = NameIndex(str(above) for above, _ in self._skipped)
        parents = {name[:end] for name in self._columns for end, mark in enumerate(name) if mark == "."}
        columns = [name for name in self._columns if name not in parents]  # a `meta` that is null, beside `meta.url`
        hidden, asked = self._optional | {table.key for table in self._tables}, mentioned(options.field)
        kept = [name for name in columns if name not in hidden or (name in asked and name not in own)]
        self._renamed = dict(zip(kept, unique_names([*own, *kept])[len(own) :], strict=True))
        self.names = tuple(self._renamed.values())

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_spilled": {}}

    def _match(self, paths: Sequence[str], finder: FileFinder) -> Iterator[tuple[int, _Unmatched | InputError]]:
        """Find each row's file. Gives the rows that are left out, each with the place of the file above it."""
        number = above = 0
        for path in paths:
            key, folder = finder.choose_column(path, _first_cells(path, self._options)), fs.absolute(fs.parent(path))
            self._tables.append(_Table(path, fs.absolute(path), key, number))
            if finder.find(key, folder)[0] != NO_FILE:
                self._hint = "if its first line is no header, add --no-header"
            for rows in read_table(path, self._options, Request(frozenset([key]), text=frozenset([key]))):
                self._columns |= dict.fromkeys(rows.names)
                self._optional |= rows.optional
                for fault in rows.faults:
                    self._options.skip(fault)
                    yield above, fault
                for row, cell in enumerate(as_text(rows, key)):
                    place, _ = finder.find(cell, folder)
                    if place >= 0 and self._numbers[place] < 0:
                        self._numbers[above := place] = number + row
                    elif self._options.skip_bad and place != SEVERAL_FILES:
                        yield above, _Unmatched(number + row, _REPEATED if place >= 0 else place)
                    else:
                        raise _unmatched(rows.locate(row), cell, _REPEATED if place >= 0 else place)
                number += rows.count

    def number_of(self, path: str) -> int:
        """Of the file's row, or -1."""
        return int(self._numbers[next(self._places.places(path))])

    def attach(self, sample: Sample, path: str, request: Request) -> Iterator[Block | Sample]:
        """A file's sample with its row, and then any rows below that are left out."""
        place = next(self._places.places(path))
        number, names = int(self._numbers[place]), (*sample.members, *self.names)
        if number < 0:
            tables = self._tables[0].path if len(self._tables) == 1 else f"any {fs.name(self._tables[0].path)}"
            damage = InputError(f"{sample.where}: it has no row in {tables}", self._hint)
            yield sample._replace(damage=sample.damage or damage, row=TableRow(Records(0, (), {}, str), 0, names))
        else:
            where = f"{sample.where} in {self._table_of(number).path}"
            yield sample._replace(where=where, row=self._row(number, request)._replace(names=names))
        faults = (self._fault(self._skipped[each][1]) for each in self._skipped_below.places(str(place)))
        for some in in_chunks(faults, _FAULTS_AT_ONCE):
            yield Block(functools.partial(Records, 0, (), {}, str, some), 0, 0, _FAULTS_AT_ONCE * len(some))

    def _fault(self, skipped: _Unmatched | InputError) -> InputError:
        if isinstance(skipped, InputError):
            return skipped
        (rows, row, *_), table = self._row(skipped.number, None), self._table_of(skipped.number)
        cell = as_text(rows, table.key, slice(row, row + 1))[0]
        return _unmatched(f"{table.path}, row {skipped.number - table.first}", cell, skipped.problem)

    def _table_of(self, number: int) -> _Table:
        return self._tables[bisect.bisect_right(self._tables, number, key=lambda table: table.first) - 1]

    def _row(self, number: int, request: Request | None) -> TableRow:
        """Without a request, it has just the name of its file."""
        asked = request and (request.columns, request.text, request.verbatim)
        with _spilling:
            if asked not in self._spilled:
                self._spilled[asked] = SpilledTable(self._read(request))
        return self._spilled[asked].row(number)

    def _read(self, request: Request | None) -> Iterator[Records]:
        wanted = {name: new for name, new in self._renamed.items() if request and request.wants(new)}
        text = frozenset(name for name, new in wanted.items() if request and new in request.text)
        verbatim = frozenset(name for name, new in wanted.items() if request and new in request.verbatim)
        for table, checksum in zip(self._tables, self.checksums, strict=True):
            if checksum_file(table.location) != checksum:
                raise UsageError(f"{table.path} changed while it was being converted", "run the command again")
            own = Request(frozenset([*wanted, table.key]), text=text | {table.key}, verbatim=verbatim)
            # By the same name if it can be, or each warning would be given under both.
            path = table.path if fs.absolute(table.path) == table.location else table.location
            for rows in read_table(path, self._options, own):
                columns = {new: rows.columns[name] for name, new in wanted.items() if name in rows.columns}
                yield replace(rows, columns=columns) if request else rows


def _first_cells(path: str, options: ReadOptions) -> dict[str, list[str | None]]:
    names = next(
        (rows.names for rows in read_table(path, options, Request(frozenset(), sample=True)) if rows.names), ()
    )
    blocks = read_table(path, options, Request(text=frozenset(names), sample=True))
    rows = next((rows for rows in blocks if rows.count), None)
    return {name: as_text(rows, name) if rows else [] for name in names}


def _unmatched(where: str, cell: object, problem: int) -> InputError:
    reason, hint = _PROBLEMS[problem]
    return InputError(f"{where}: it names {str(cell or '')[:200]!r}, {reason}", hint)
