"""Rows that are already in shards: a dataset as input, or what a conversion wrote a moment ago."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from mmaptool.files import fs
from mmaptool.inputs.options import ReadOptions
from mmaptool.inputs.reader import PART_BYTES, TASK_BYTES, Block, Description, Format, Input, Outline, Piece, Reader
from mmaptool.inputs.source import Part, Source, Survey, Task
from mmaptool.schema.rows import Batch, Records, Request, Typed
from mmaptool.schema.widening import ColumnType
from mmaptool.store.columns import Column, Ragged, count_rows
from mmaptool.store.extents import Segment, StoredField, read_array, read_offsets, read_rows
from mmaptool.store.manifest import MANIFEST_NAME, VERSION, Manifest, read_manifest

_UNKNOWN_CODE = "unknown_code"


class _ShardRows(NamedTuple):
    types: Mapping[str, ColumnType]
    segments: Mapping[str, Segment]
    first: int  # row, in its dataset


class ShardReader(Reader):
    """A piece's detail is its shard."""

    has_headers = True

    def outline(self, item: Input, stored: Sequence[StoredField]) -> Outline:
        types, pieces, first = {field.spec.name: ColumnType(field.spec, item.path) for field in stored}, [], 0
        for segments in zip(*(field.segments for field in stored), strict=True):
            shard, count = _ShardRows(types, dict(zip(types, segments, strict=True)), first), segments[0].rows
            size = sum(segment.nbytes for segment in segments)
            step = max(1, count * 4 * PART_BYTES // max(size, 1))
            for start in range(0, count, step):
                rows = min(step, count - start)
                pieces.append(Piece(item, size * rows // count, rows, start, start + rows, shard))
            first += count
        return Outline(pieces, types)

    def starts_part(self, piece: Piece, run: Sequence[Piece], run_bytes: int) -> bool:
        return True

    def blocks(self, piece: Piece, request: Request) -> Iterator[Block]:
        segments: Mapping[str, Segment] = piece.detail.segments
        for start, stop, size in _block_bounds(piece):
            only, *others = segments.values()
            if size > PART_BYTES and request.splits_rows and not others and only.offsets and not only.shapes:
                yield from _split_row(piece, start)
            else:
                yield Block(partial(_read, piece, start, stop), size, stop - start)


class DatasetReader(ShardReader):
    maps_in_place = True

    @staticmethod
    def files(path: str) -> list[str]:
        if not fs.is_file(fs.join(path, MANIFEST_NAME)):
            read_manifest(path)  # says why there is none
        return [fs.join(path, MANIFEST_NAME)]  # which holds its shards' checksums

    def recipe(self) -> Mapping[str, Any]:
        inherits = any(has_unknown_code(read_manifest(item.path)) for item in self.inputs)
        return {_UNKNOWN_CODE: True} if inherits else {}

    def cut(self, item: Input, request: Request) -> Outline:
        manifest = read_manifest(item.path)
        names = request.among(available := [spec.name for spec in manifest.fields])
        files = [file for shard in manifest.shards for name in names for file in shard.files[name].values()]
        outline = self.outline(item, [field for field in manifest.locate(item.path) if field.spec.name in names])
        return outline._replace(
            names=available, checksums=[(fs.join(item.path, file.path), file.bytes, file.xxh3_128) for file in files]
        )

    def describe(self, item: Input) -> Description:
        manifest = read_manifest(item.path)
        return Description(manifest.fields, manifest.rows, {"version": VERSION})

    def locate(self, item: Input) -> list[StoredField]:
        return read_manifest(item.path).locate(item.path)


READER = DatasetReader


def has_unknown_code(manifest: Manifest) -> bool:
    """Whether --unknown last made it, or a dataset that it came from. No append may give that code to a category."""
    history = (conversion["options"] for conversion in manifest.conversions)
    return any(options.get("unknown") == "last" or _UNKNOWN_CODE in options for options in history)


class ShardSource(Source):
    """Rows as they are stored, and unchecked."""

    def __init__(self, stored: Sequence[StoredField], path: str = "the converted rows") -> None:
        super().__init__([Input(path, Format("dataset", "dataset"), 0)], ReadOptions())
        self.fields = tuple(field.spec for field in stored)
        self._stored, self._reader = stored, ShardReader(self.inputs, self.options)

    def settle(self, survey: Survey, *, thorough: bool) -> list[Part]:
        stored, self._stored = self._stored, ()  # the parts carry what a worker needs
        pieces = self._reader.outline(self.inputs[0], stored).pieces
        return [Part((piece.item.path,), piece.size, piece.rows, piece) for piece in pieces]

    def tasks(self, part: Part) -> Iterator[Task]:
        blocks = self._reader.blocks(part.detail, Request(splits_rows=True))
        return (Task(partial(_as_batch, block), block.size, block.rows) for block in blocks)


def _as_batch(block: Block) -> Batch:
    rows = block.read()
    columns = {name: column.values for name, column in rows.columns.items()}
    return Batch(columns, rows.locate, (), rows.unfinished)


def _rows(piece: Piece, start: int, columns: Mapping[str, Column], *, unfinished: bool = False) -> Records:
    shard: _ShardRows = piece.detail
    typed = {name: Typed(shard.types[name], column) for name, column in columns.items()}
    return Records(
        count_rows(columns),
        (),
        typed,
        lambda row: f"{piece.item.path}, row {shard.first + start + row}",
        unfinished=unfinished,
    )


def _read(piece: Piece, start: int, stop: int) -> Records:
    return _rows(
        piece, start, {name: read_rows(segment, start, stop) for name, segment in piece.detail.segments.items()}
    )


def _split_row(piece: Piece, row: int) -> Iterator[Block]:
    """One row that is too large to hold, such as the tokens of a whole corpus."""
    ((name, segment),) = piece.detail.segments.items()
    first, end = read_offsets(segment, row, row + 1).tolist()
    step = TASK_BYTES // segment.values.dtype.itemsize

    def read(start: int) -> Records:
        values = Ragged.from_rows([read_array(segment.values, start, min(start + step, end))])
        return _rows(piece, row, {name: values}, unfinished=start + step < end)

    return (Block(partial(read, start), TASK_BYTES, streamed=True) for start in range(first, end, step))


def _block_bounds(piece: Piece) -> Iterator[tuple[int, int, int]]:
    """Starts, stops and sizes of runs of about TASK_BYTES."""
    ragged = [segment for segment in piece.detail.segments.values() if segment.offsets]
    fixed = [segment.values for segment in piece.detail.segments.values() if not segment.offsets]
    row_bytes = sum(math.prod(extent.shape[1:]) * extent.dtype.itemsize for extent in fixed) + 8 * len(ragged)
    step = max(1, TASK_BYTES // max(row_bytes, 1))
    for start in range(piece.start, piece.stop or 0, step):
        count = min(step, (piece.stop or 0) - start)
        if not ragged:
            yield start, start + count, count * row_bytes
            continue
        ends = np.arange(count + 1, dtype=np.int64) * row_bytes
        for segment in ragged:
            ends += read_offsets(segment, start, start + count) * segment.values.dtype.itemsize
        first = 0
        while first < count:
            last = max(first + 1, int(np.searchsorted(ends, ends[first] + TASK_BYTES, "right")) - 1)
            yield start + first, start + last, int(ends[last] - ends[first])
            first = last
