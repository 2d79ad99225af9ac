"""Parquet, in bounded memory whatever the size of its row groups."""

from __future__ import annotations

import contextlib
import functools
import mmap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from mmaptool.errors import InputError
from mmaptool.files import fs
from mmaptool.inputs.reader import PART_BYTES, TASK_BYTES, Block, Input, Outline, Piece, Probe
from mmaptool.inputs.tables.columnar import SAMPLE_ROWS, FlatSchema, reading
from mmaptool.inputs.tables.embedded import EmbeddingReader
from mmaptool.inputs.tables.lanes import Lane, Spill, Ticket, redeem
from mmaptool.schema.cells import cells_of, members, nulls_of, values_of, whole
from mmaptool.schema.rows import Records, Request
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
_VALUE_BYTES = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4}  # otherwise 8


@dataclass
class _Columns:
    """Some of those that Parquet stores, which has one for each leaf of a field's type."""

    leaves: list[int] = field(default_factory=list)
    memory: int = 0  # of their decoders
    row_bytes: float = 0
    repeats_text: bool = False  # through a dictionary

    def __add__(self, other: _Columns) -> _Columns:
        sizes = self.memory + other.memory, self.row_bytes + other.row_bytes
        return _Columns(self.leaves + other.leaves, *sizes, self.repeats_text or other.repeats_text)


class ParquetReader(EmbeddingReader):
    """A piece is a range of row groups, and its detail the number of its first row."""

    @staticmethod
    def recognises(probe: Probe) -> bool:
        # Binary Thrift follows the magic, which tells it from a CSV whose first column is named PAR1.
        return not probe.head[4:64].decode("latin-1").partition("\n")[0].strip().isprintable()

    def details(self, item: Input) -> dict[str, Any]:
        return {"row_groups": _read_metadata(item.path, fs.stamp(item.path)).num_row_groups}

    def cut(self, item: Input, request: Request) -> Outline:
        metadata = _read_metadata(item.path, fs.stamp(item.path))
        counts = [metadata.row_group(group).num_rows for group in range(metadata.num_row_groups)]
        size, total = item.size, max(1, sum(counts))
        pieces: list[Piece] = []
        start = first = rows = 0
        for stop, count in enumerate(counts, 1):
            rows += count
            share = size * (first + rows) // total - size * first // total
            if share >= PART_BYTES or stop == len(counts):
                pieces.append(Piece(item, share, rows, start, stop, first))
                start, first, rows = stop, first + rows, 0
        return Outline(pieces or [Piece(item, size, 0, 0, 0, 0)])

    def held_memory(self, piece: Piece, request: Request) -> int:
        with contextlib.suppress(InputError):  # it is met again in its turn
            if piece.rows and piece.size > _LIGHT_BYTES:
                return _RowGroups(piece.item.path).memory(piece, self.table_request(request))
        return 0

    def table_blocks(self, piece: Piece, request: Request) -> Iterator[Block]:
        return _RowGroups(piece.item.path).blocks(piece, request)


class _RowGroups:
    """Those of one file."""

    def __init__(self, path: str) -> None:
        self.path, self._metadata = path, _read_metadata(path, fs.stamp(path))
        self._bookkeeping = _COLUMN_BYTES * self._metadata.num_columns
        self._open_bytes = max(_OPEN_BYTES // 8, _OPEN_BYTES - self._bookkeeping)

    @functools.cached_property
    def _shared_file(self) -> pq.ParquetFile:
        return self._open()

    @functools.cached_property
    def _schema(self) -> pa.Schema:
        with reading(self.path, "Parquet"):
            return self._shared_file.schema_arrow

    @functools.cached_property
    def _mapping(self) -> pa.Buffer:
        """Pages are decoded where they lie. Reading would take a copy of the largest for each column."""
        with fs.open_arrow(self.path, mapped=True) as file:
            return file.read_buffer()

    def _open(self, *, pre_buffer: bool = False) -> pq.ParquetFile:
        buffer_size = 0
        if not fs.is_url(self.path):
            file = pa.BufferReader(self._mapping)
        elif pre_buffer:  # only the footer is being checked, so untouched pages stand in for a download
            file = pa.BufferReader(mmap.mmap(-1, fs.size(self.path), access=mmap.ACCESS_READ))
        else:
            file = fs.open_arrow(self.path)
            buffer_size = min(TASK_BYTES, max(64 * KiB, 2 * TASK_BYTES // max(1, self._metadata.num_columns)))
        return pq.ParquetFile(
            file,
            metadata=self._metadata,
            pre_buffer=pre_buffer,
            buffer_size=buffer_size,
            page_checksum_verification=True,
            coerce_int96_timestamp_unit=_int96_unit(self.path, fs.stamp(self.path)),
        )

    def memory(self, piece: Piece, request: Request) -> int:
        fields = self._fields(piece, FlatSchema(self._schema, self.path, request))
        return int(self._bookkeeping) + min(self._open_bytes, sum(columns.memory for columns in fields))

    def blocks(self, piece: Piece, request: Request) -> Iterator[Block]:
        layout = FlatSchema(self._schema, self.path, request)
        if not (piece.rows and layout.wanted):
            yield Block(layout.no_rows, piece.size)
            return
        fields = self._fields(piece, layout)
        step = self._batch_rows(piece, fields, SAMPLE_ROWS if request.sample else _MAX_BATCH_ROWS)
        rows = min(step, piece.rows) if request.sample else piece.rows
        lanes = list(self._lanes(piece, fields, step, rows))
        for start in range(0, rows, step):
            stop, tickets = min(start + step, rows), [lane.ticket() for lane in lanes]
            size = piece.size * stop // piece.rows - piece.size * start // piece.rows
            yield Block(
                functools.partial(self._read, layout, tickets, piece.detail + start, stop - start), size, stop - start
            )
        if rows > step:
            with contextlib.suppress(Exception):  # the block itself reports any failure
                redeem(tickets)  # so that these decoders are gone before the next piece has any

    def _fields(self, piece: Piece, layout: FlatSchema) -> list[_Columns]:
        numbers, leaves = range(piece.start, piece.stop or 0), _leaves_by_field(self._schema)
        # pyarrow aborts the process if it is asked about a column whose entry in the footer is damaged. Preparing to
        # read no rows of it looks at the same entry, and raises an exception.
        with reading(self.path, "Parquet"):
            wanted = [leaf for place in layout.wanted for leaf in leaves[place]]
            reader = self._open(pre_buffer=True).reader
            for first in range(0, len(wanted), _WIDE_COLUMNS):  # each has a decoder for a moment
                next(reader.iter_batches(0, numbers, wanted[first : first + _WIDE_COLUMNS], use_threads=False), None)
        groups = list(map(self._metadata.row_group, numbers))
        return [sum((_weigh(leaf, groups) for leaf in leaves[place]), _Columns()) for place in layout.wanted]

    def _batch_rows(self, piece: Piece, fields: Sequence[_Columns], most: int) -> int:
        row_bytes = sum(columns.row_bytes for columns in fields)
        probed = min(_PROBED_ROWS, piece.rows or 0, int(TASK_BYTES / max(row_bytes, 1)) + 1)
        # The footer counts a text that is repeated only once, however long it is.
        for columns in (columns for columns in fields if columns.repeats_text and (piece.rows or 0) > probed):
            with reading(self.path, "Parquet"):
                first_rows = next(self._batches(piece, columns.leaves, probed, probed))
            row_bytes += max(0, first_rows.nbytes / probed - columns.row_bytes)
        return max(1, min(most, int(TASK_BYTES / max(row_bytes, 1))))

    def _lanes(self, piece: Piece, fields: Sequence[_Columns], step: int, rows: int) -> Iterator[Lane[pa.RecordBatch]]:
        spill, held = functools.cache(Spill), 0
        for columns in _deal(fields):
            batches = self._batches(piece, columns.leaves, step, rows)
            held += columns.memory
            yield Lane(spill().through(batches) if held > self._open_bytes and rows > step else batches)

    def _batches(self, piece: Piece, leaves: list[int], step: int, rows: int) -> Iterator[pa.RecordBatch]:
        """Each of `step` rows, but for the last, before which the decoders are freed."""
        # The public `iter_batches` takes names, which need not be unique.
        file = self._shared_file if self._metadata.num_columns > _WIDE_COLUMNS else self._open()
        batches = file.reader.iter_batches(step, range(piece.start, piece.stop or 0), leaves, use_threads=False)
        waiting: list[pa.RecordBatch] = []
        for start in range(0, rows, step):
            count = min(step, rows - start)
            while sum(map(len, waiting)) < count:  # pyarrow gives fewer where dictionaries change
                waiting.append(next(batches, None))
                if waiting[-1] is None:
                    raise pa.ArrowInvalid("it has fewer rows than its footer says")
            if start + count == rows:
                del batches
            if len(waiting) == 1 and len(waiting[0]) == count:
                yield waiting.pop()
                continue
            table = pa.Table.from_batches(waiting)
            waiting = table.slice(count).to_batches() if len(table) > count else []
            yield pa.RecordBatch.from_arrays(list(map(whole, table.slice(0, count).columns)), table.column_names)

    def _read(self, layout: FlatSchema, tickets: list[Ticket[pa.RecordBatch]], first: int, count: int) -> Records:
        with reading(self.path, "Parquet"):
            return layout.rows([array for batch in redeem(tickets) for array in batch.columns], first, count)


@functools.lru_cache(maxsize=2)
def _read_metadata(path: str, stamp: fs.Stamp) -> pq.FileMetaData:
    with reading(path, "Parquet"), fs.open_arrow(path) as file:
        return pq.read_metadata(file)


@functools.lru_cache(maxsize=1024)
def _int96_unit(path: str, stamp: fs.Stamp) -> str:
    """Spark's times are nanoseconds, which wrap around without a word after 2262, as at its usual 9999-12-31."""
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
                if len(times) and abs(values_of(times)[~nulls_of(times)].view("i8")).max(initial=0) >= 2**63 // 10**6:
                    return "us"
    return "ns"


def _leaves_by_field(schema: pa.Schema) -> list[range]:
    leaves = [range(0)]
    for kind in schema.types:
        leaves.append(range(leaves[-1].stop, leaves[-1].stop + _count_leaves(kind)))
    return leaves[1:]


def _count_leaves(kind: pa.DataType) -> int:
    kind = getattr(kind, "storage_type", kind)
    return sum(_count_leaves(kind.field(place).type) for place in range(kind.num_fields)) or 1


def _weigh(leaf: int, groups: Sequence[pq.RowGroupMetaData]) -> _Columns:
    """A decoder holds the largest page that it has met, and the dictionary."""
    column = _Columns([leaf])
    for group in groups:
        chunk = group.column(leaf)
        size = chunk.total_uncompressed_size
        decoded = max(size, chunk.num_values * _VALUE_BYTES.get(chunk.physical_type, 8))
        column.row_bytes = max(column.row_bytes, decoded / max(1, group.num_rows))
        column.memory = max(column.memory, min(size, _PAGE_BYTES) * (1 + chunk.has_dictionary_page))
        column.repeats_text |= chunk.has_dictionary_page and chunk.physical_type == "BYTE_ARRAY"
    return column


def _deal(fields: Sequence[_Columns]) -> Iterator[_Columns]:
    """Runs of fields. Small ones stay together, as each lane has a cost of its own."""
    most = min(_LANE_BYTES, max(_PAGE_BYTES, sum(columns.memory for columns in fields) // _LANES))
    lane = _Columns()
    for columns in fields:
        if lane.leaves and lane.memory + columns.memory > most:
            yield lane
            lane = _Columns()
        lane += columns
    yield lane


READER = ParquetReader
