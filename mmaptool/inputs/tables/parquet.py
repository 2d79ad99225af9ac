"""This module reads Parquet, in bounded memory whatever the size of its row groups."""

from __future__ import annotations

import contextlib
import functools
import mmap
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from operator import add
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from mmaptool.errors import InputError
from mmaptool.files import fs
from mmaptool.inputs import lakehouse
from mmaptool.inputs.content import read_start
from mmaptool.inputs.reader import BATCH_BYTES, PART_BYTES, Block, Input, Outline, Piece, Probe
from mmaptool.inputs.small_files import Loaded, is_worth_loading
from mmaptool.inputs.tables.columnar import SAMPLE_ROWS, FlatSchema, bytes_per_row, reading
from mmaptool.inputs.tables.embedded import EmbeddingReader
from mmaptool.inputs.tables.lanes import Lane, Spill, Ticket, redeem
from mmaptool.inputs.tables.pandas_metadata import named_ranges
from mmaptool.schema.cells import cells_of, members, nulls_of, values_of, whole
from mmaptool.schema.rows import Records, Request
from mmaptool.store.compact import as_json, checksum_of
from mmaptool.units import KiB, MiB

_OPEN_BYTES = 104 * MiB  # of decoders at once; further columns are decoded ahead, a lane at a time, into a file
_LANE_BYTES = 8 * MiB  # of decoders
_PAGE_BYTES = 1 * MiB  # what writers aim at, for pages of data and for dictionaries
_LIGHT_BYTES = 1 * MiB  # a smaller piece is not worth opening to ask what memory it takes
_COLUMN_BYTES = 6 * KiB  # for each column: its part of the footer, its types, and its array in each batch
_WIDE_COLUMNS = 1000  # opening takes time and memory for each column, so with more the lanes share one reader
_LANES = 8  # at least, if there are as many columns
_MAX_BATCH_ROWS = 2**16
_PROBED_ROWS = 256
_MILLISECONDS_IN_RANGE = 2**63 // 10**6  # of a count of nanoseconds
_VALUE_BYTES = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4}  # otherwise 8


@dataclass
class _Columns:
    """_Columns are some of the columns that Parquet stores, one for each leaf of a field's type, and their cost."""

    leaves: list[int] = field(default_factory=list)
    memory: int = 0  # of their decoders
    row_bytes: float = 0  # once decoded
    repeats_text: bool = False  # through a dictionary

    def __add__(self, other: _Columns) -> _Columns:
        """Return two sets of Parquet columns as one, with their costs in memory added up."""
        return _Columns(
            self.leaves + other.leaves,
            self.memory + other.memory,
            self.row_bytes + other.row_bytes,
            self.repeats_text or other.repeats_text,
        )


class _Shared(NamedTuple):
    """_Shared is the layout that serves a request for all the files with one schema."""

    request: Request
    stored: pq.ParquetSchema
    schema: pa.Schema
    layout: FlatSchema


_last = threading.local()  # Its `shared` is that of the small file that this thread listed last.


class ParquetReader(EmbeddingReader):
    """A ParquetReader cuts files between row groups. A piece is a range of those, and its detail is its first row."""

    @staticmethod
    def recognises(probe: Probe) -> bool:
        # Binary Thrift follows the magic, which tells it from a CSV whose first column is named PAR1.
        rest_of_line = probe.head[4:64].decode("latin-1").partition("\n")[0]
        return not rest_of_line.strip().isprintable()

    def details(self, item: Input) -> dict[str, Any]:
        return {"row_groups": _read_metadata(item.path, fs.stamp(item.path)).num_row_groups}

    def cut(self, item: Input, request: Request) -> Outline:
        """Cut a file into pieces that can be read in parallel: runs of row groups, of PART_BYTES or more.

        A piece's size is estimated from its share of the rows.
        """
        metadata = _read_metadata(item.path, fs.stamp(item.path))
        counts = [metadata.row_group(group).num_rows for group in range(metadata.num_row_groups)]
        total_rows = max(1, sum(counts))
        pieces: list[Piece] = []
        first_group = first_row = rows = 0
        for stop_group, count in enumerate(counts, 1):
            rows += count
            size = _share(item.size, first_row, first_row + rows, total_rows)
            if size >= PART_BYTES or stop_group == len(counts):
                pieces.append(Piece(item, size, rows, first_group, stop_group, first_row))
                first_group, first_row, rows = stop_group, first_row + rows, 0
        return Outline(pieces or [Piece(item, item.size, rows=0, start=0, stop=0, detail=0)])

    def layout(self, item: Input) -> FlatSchema:
        return _RowGroups(item.path).layout(Request(frozenset()))

    def recipe(self) -> Mapping[str, Any]:
        """Return what decides the rows besides the files' contents, so that a change to it is not called up to date.

        That is the partitions, and an Iceberg table's columns, which can be renamed or dropped without touching a file
        of rows.
        """
        current = lakehouse.names_by_id(self.inputs[0].path)
        columns = {"table_columns": checksum_of(as_json(current.items()))} if current else {}
        return {**super().recipe(), **columns}

    def held_memory(self, piece: Piece, request: Request) -> int:
        """Return the memory that a large piece's decoders hold, so that the jobs can be fitted to the budget."""
        with contextlib.suppress(InputError):  # it is met again in its turn
            if piece.rows and piece.size > _LIGHT_BYTES:
                return _RowGroups(piece.item.path).memory(piece, self.table_request(request))
        return 0

    def table_blocks(self, piece: Piece, request: Request) -> Iterator[Block]:
        # --skip-bad passes over a block at a time, so there each file keeps its own.
        if is_worth_loading(self, piece, request) and not self.options.skip_bad:
            with contextlib.suppress(InputError):  # It is met again when the file is read alone.
                file = _SmallFile(piece.item)
                shared = _last.shared = file.shared(request, getattr(_last, "shared", None))
                block = shared and file.load(piece, shared.layout)
                if block:
                    return iter([block])
        return _RowGroups(piece.item.path).blocks(piece, request)


def _share(size: int, start: int, stop: int, total_rows: int) -> int:
    """Return the bytes of `size` that a range of rows stands for, rounded so that adjoining ranges add up to it."""
    return size * stop // total_rows - size * start // total_rows


class _RowGroups:
    """_RowGroups decodes the row groups of one file into blocks, with a bounded number of decoders open at once."""

    def __init__(self, path: str) -> None:
        self.path, self._metadata = path, _read_metadata(path, fs.stamp(path))
        self._bookkeeping = _COLUMN_BYTES * self._metadata.num_columns
        self._open_bytes = max(_OPEN_BYTES // 8, _OPEN_BYTES - self._bookkeeping)

    @functools.cached_property
    def _shared_reader(self) -> pq.ParquetReader:
        return self._open()

    @functools.cached_property
    def _schema(self) -> pa.Schema:
        with reading(self.path, "Parquet"):
            return self._shared_reader.schema_arrow

    @functools.cached_property
    def _mapping(self) -> pa.Buffer:
        """Return the file mapped into memory. Reading it would take a copy of the largest page for each column."""
        with fs.open_arrow(self.path, mapped=True) as file:
            return file.read_buffer()

    def _open(self, *, pre_buffer: bool = False, dictionaries: Sequence[int] = ()) -> pq.ParquetReader:
        """Open the file with pyarrow: mapped if it is local, and through a bounded buffer if it is remote.

        Unlike a `ParquetFile`, the reader takes columns by number, and their names need not be unique.

        With `pre_buffer`, the reader serves only to check the footer. The columns numbered in `dictionaries` stay
        dictionary-encoded, so that their size can be measured safely.
        """
        buffer_size = 0
        if fs.storage_of(self.path).is_local:
            file = pa.BufferReader(self._mapping)
        elif pre_buffer:  # only the footer is being checked, so untouched pages stand in for a download
            file = pa.BufferReader(mmap.mmap(-1, fs.size(self.path), access=mmap.ACCESS_READ))
        else:
            file = fs.open_arrow(self.path)
            buffer_size = min(BATCH_BYTES, max(64 * KiB, 2 * BATCH_BYTES // max(1, self._metadata.num_columns)))
        # Arrow's own allocator keeps what other threads have freed, which comes to over 100 MiB for columns of text.
        reader = pq.ParquetReader(pa.system_memory_pool())
        reader.open(
            file,
            metadata=self._metadata,
            pre_buffer=pre_buffer,
            read_dictionary=dictionaries or None,
            buffer_size=buffer_size,
            page_checksum_verification=True,
            coerce_int96_timestamp_unit=_int96_unit(self.path, fs.stamp(self.path)),
        )
        return reader

    def _footer_reader(self) -> pq.ParquetReader:
        return self._open(pre_buffer=True)

    def layout(self, request: Request) -> FlatSchema:
        return FlatSchema(self._schema, self.path, request, lambda: self._metadata.num_rows)

    def memory(self, piece: Piece, request: Request) -> int:
        """Return the memory that is held while a piece is open."""
        fields = self._fields(piece, self.layout(request))
        return int(self._bookkeeping) + min(self._open_bytes, sum(columns.memory for columns in fields))

    def blocks(self, piece: Piece, request: Request) -> Iterator[Block]:
        """Yield a piece's rows as blocks of bounded size, which worker threads then decode.

        A Parquet column can only be decoded in order. So the columns are dealt into groups, the lanes, and each block
        holds a ticket for its batch from every lane. Threads can then work on different lanes at once.
        """
        layout = self.layout(request)
        if not (piece.rows and layout.wanted):
            yield Block(layout.no_rows, piece.size)
            return
        fields = self._fields(piece, layout)
        step = self._batch_rows(piece, fields, SAMPLE_ROWS if request.sample else _MAX_BATCH_ROWS)
        rows = min(step, piece.rows) if request.sample else piece.rows
        lanes = list(self._lanes(piece, fields, step, rows))
        for start in range(0, rows, step):
            stop = min(start + step, rows)
            tickets = [lane.ticket() for lane in lanes]
            read = functools.partial(self._read, layout, tickets, piece.detail + start, stop - start)
            yield Block(read, _share(piece.size, start, stop, piece.rows), stop - start)
        if rows > step:
            with contextlib.suppress(Exception):  # the block itself reports any failure
                redeem(tickets)  # so that these decoders are gone before the next piece has any

    def _fields(self, piece: Piece, layout: FlatSchema) -> list[_Columns]:
        """Return the Parquet columns of each wanted field, with the memory that decoding them takes in this piece.

        Batches are sized by that.
        """
        numbers, leaves = range(piece.start, piece.stop or 0), _leaves_by_field(self._schema)
        # pyarrow aborts the process if it is asked about a column whose entry in the footer is damaged. Preparing to
        # read no rows of it looks at the same entry, and raises an exception.
        with reading(self.path, "Parquet"):
            wanted = [leaf for place in layout.wanted for leaf in leaves[place]]
            reader = self._footer_reader()
            for first in range(0, len(wanted), _WIDE_COLUMNS):  # each has a decoder for a moment
                next(reader.iter_batches(0, numbers, wanted[first : first + _WIDE_COLUMNS], use_threads=False), None)
        groups = list(map(self._metadata.row_group, numbers))
        return [functools.reduce(add, (_weigh(leaf, groups) for leaf in leaves[place])) for place in layout.wanted]

    def _batch_rows(self, piece: Piece, fields: Sequence[_Columns], most: int) -> int:
        """Return how many rows, up to `most`, take about BATCH_BYTES once they are decoded."""
        row_bytes = sum(columns.row_bytes for columns in fields)
        piece_rows = piece.rows or 0
        probed = min(_PROBED_ROWS, piece_rows, int(BATCH_BYTES / max(row_bytes, 1)) + 1)
        groups = range(piece.start, piece.stop or 0)
        for columns in fields:
            # The footer counts a text that is repeated only once, however long it is, so a few rows are measured.
            if columns.repeats_text and piece_rows * columns.memory > BATCH_BYTES:
                with reading(self.path, "Parquet"):
                    reader = self._open(dictionaries=columns.leaves)
                    first_rows = _next_batch(reader.iter_batches(probed, groups, columns.leaves, use_threads=False))
                    row_bytes += max(0, bytes_per_row(first_rows) - columns.row_bytes)
        return max(1, min(most, int(BATCH_BYTES / max(row_bytes, 1))))

    def _lanes(self, piece: Piece, fields: Sequence[_Columns], step: int, rows: int) -> Iterator[Lane[pa.RecordBatch]]:
        """Deal the fields into lanes: groups of columns that are each decoded in order, and in parallel with the
        others.

        Lanes whose decoders would not fit in memory beside the rest are decoded at once, into a temporary file.
        """
        spill, held = None, 0
        for columns in _runs_for_lanes(fields):
            batches = self._batches(piece, columns.leaves, step, rows)
            held += columns.memory
            if held > self._open_bytes and rows > step:
                spill = spill or Spill()
                batches = spill.through(batches)
            yield Lane(batches)

    def _batches(self, piece: Piece, leaves: list[int], step: int, rows: int) -> Iterator[pa.RecordBatch]:
        """Yield the first `rows` of some columns in batches of exactly `step`, or fewer in the last.

        Different groups of columns are decoded apart, so their batches must line up to be joined into rows.
        """
        reader = self._shared_reader if self._metadata.num_columns > _WIDE_COLUMNS else self._open()
        batches = reader.iter_batches(step, range(piece.start, piece.stop or 0), leaves, use_threads=False)
        waiting: list[pa.RecordBatch] = []
        for start in range(0, rows, step):
            count = min(step, rows - start)
            while sum(map(len, waiting)) < count:  # pyarrow gives fewer where dictionaries change
                waiting.append(_next_batch(batches))
            if start + count == rows:
                del batches  # which frees the decoders before the last batch is used
            if len(waiting) == 1 and len(waiting[0]) == count:
                yield waiting.pop()
                continue
            table = pa.Table.from_batches(waiting)
            waiting = table.slice(count).to_batches() if len(table) > count else []
            yield pa.RecordBatch.from_arrays(list(map(whole, table.slice(0, count).columns)), table.column_names)

    def _read(self, layout: FlatSchema, tickets: list[Ticket[pa.RecordBatch]], first: int, count: int) -> Records:
        with reading(self.path, "Parquet"):
            return layout.rows([array for batch in redeem(tickets) for array in batch.columns], first, count)


class _SmallFile(_RowGroups):
    """A _SmallFile is decoded whole as it is listed, since only that tells how far its dictionaries expand."""

    def __init__(self, item: Input) -> None:
        self.path, self._mapping = item.path, pa.py_buffer(read_start(item.path, item.size))
        self._shared_reader = pq.ParquetReader(pa.system_memory_pool())
        with reading(self.path, "Parquet"):
            self._shared_reader.open(pa.BufferReader(self._mapping), pre_buffer=True, page_checksum_verification=True)
        self._metadata = self._shared_reader.metadata

    def _footer_reader(self) -> pq.ParquetReader:
        return self._shared_reader

    def shared(self, request: Request, last: _Shared | None) -> _Shared | None:
        """Return what this file has in common with its like, which is `last` if it is one of those, or else None."""
        if named_ranges(self._schema, lambda: self._metadata.num_rows):  # Such an index starts anew in each file.
            return None
        stored = self._metadata.schema
        is_like_last = last and last.request is request and last.stored.equals(stored)
        if last and is_like_last and last.schema.equals(self._schema, check_metadata=True):
            return last
        layout = self.layout(request)
        # The unit of INT96 times is chosen for each file.
        has_int96 = any(stored.column(leaf).physical_type == "INT96" for leaf in range(len(stored)))
        return _Shared(request, stored, self._schema, layout) if layout.suits_other_files and not has_int96 else None

    def load(self, piece: Piece, layout: FlatSchema) -> Block | None:
        """Return the file's one block, which can be joined with others, or None if it must be read like any file."""
        if not (layout.wanted and self._metadata.num_rows == piece.rows):
            return None
        fields = self._fields(piece, layout)
        if self._batch_rows(piece, fields, _MAX_BATCH_ROWS) < self._metadata.num_rows:
            return None
        with reading(self.path, "Parquet"):
            table = self._shared_reader.read_all([leaf for each in fields for leaf in each.leaves], use_threads=False)
        if len(table) != piece.rows:
            return None
        weight = 2 * table.get_total_buffer_size() + _COLUMN_BYTES * table.num_columns  # Joining makes a copy.
        return Block(Loaded(self.path, len(table), table, layout.joined_rows), piece.size, len(table), weight)


def _next_batch(batches: Iterator[pa.RecordBatch]) -> pa.RecordBatch:
    """Return pyarrow's next batch. The footer promised more rows, so running out means that the file is damaged."""
    batch = next(batches, None)
    if batch is None:
        raise pa.ArrowInvalid("it has fewer rows than its footer says")
    return batch


@functools.lru_cache(maxsize=2)
def _read_metadata(path: str, stamp: fs.Stamp) -> pq.FileMetaData:
    """Return a file's footer. The `stamp` is only the key of the cache, so that a changed file is read again."""
    with reading(path, "Parquet"), fs.open_arrow(path) as file:
        reader = pq.ParquetReader()  # `pq.read_metadata` also indexes the columns' names, which takes as long again.
        reader.open(file)
        return reader.metadata


@functools.lru_cache(maxsize=1024)
def _int96_unit(path: str, stamp: fs.Stamp) -> str:
    """Return the unit in which to read Spark's INT96 times: "ns", or "us" if some time is beyond nanoseconds.

    Those wrap around silently after the year 2262, and Spark's tables often hold 9999-12-31.
    """
    metadata = _read_metadata(path, stamp)
    leaves = [leaf for leaf in range(metadata.num_columns) if metadata.schema.column(leaf).physical_type == "INT96"]
    if not leaves:
        return "ns"
    with fs.open_arrow(path) as file:
        options = {"buffer_size": _PAGE_BYTES, "pre_buffer": False, "coerce_int96_timestamp_unit": "ms"}
        reader, groups = pq.ParquetFile(file, metadata=metadata, **options).reader, range(metadata.num_row_groups)
        for leaf in leaves:
            for batch in reader.iter_batches(_MAX_BATCH_ROWS, groups, [leaf], use_threads=False):
                times = cells_of(next(members(batch.column(0)))).values
                milliseconds = values_of(times)[~nulls_of(times)].view("i8") if len(times) else np.zeros(0)
                if abs(milliseconds).max(initial=0) >= _MILLISECONDS_IN_RANGE:
                    return "us"
    return "ns"


def _leaves_by_field(schema: pa.Schema) -> list[range]:
    """Return, for each field, the indices of the columns that Parquet stores for it."""
    edges = accumulate(map(_count_leaves, schema.types), initial=0)
    return [range(start, stop) for start, stop in pairwise(edges)]


def _count_leaves(kind: pa.DataType) -> int:
    """Return the number of columns that Parquet stores for a type: one for each plain type nested in it."""
    kind = getattr(kind, "storage_type", kind)  # that of an extension type
    return sum(_count_leaves(kind.field(place).type) for place in range(kind.num_fields)) or 1


def _weigh(leaf: int, groups: Sequence[pq.RowGroupMetaData]) -> _Columns:
    """Estimate the memory that one Parquet column takes to decode in some row groups, from the footer alone.

    That is the bytes of each decoded row, and what its decoder holds: its largest page and its dictionary.
    """
    column = _Columns([leaf])
    for group in groups:
        chunk = group.column(leaf)
        size = chunk.total_uncompressed_size
        decoded = max(size, chunk.num_values * _VALUE_BYTES.get(chunk.physical_type, 8))
        column.row_bytes = max(column.row_bytes, decoded / max(1, group.num_rows))
        pages = 2 if chunk.has_dictionary_page else 1
        column.memory = max(column.memory, pages * min(size, _PAGE_BYTES))
        if chunk.has_dictionary_page and chunk.physical_type == "BYTE_ARRAY":
            column.repeats_text = True
    return column


def _runs_for_lanes(fields: Sequence[_Columns]) -> Iterator[_Columns]:
    """Group the fields into lanes of like memory, which threads can decode in parallel.

    Small fields stay together, as each lane has a cost of its own.
    """
    most = min(_LANE_BYTES, max(_PAGE_BYTES, sum(columns.memory for columns in fields) // _LANES))
    lane = _Columns()
    for columns in fields:
        if lane.leaves and lane.memory + columns.memory > most:
            yield lane
            lane = _Columns()
        lane += columns
    yield lane


READER = ParquetReader
