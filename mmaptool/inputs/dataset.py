"""Reading rows that are already in shards: a dataset as an input, or what an earlier pass wrote."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mmaptool.errors import UsageError
from mmaptool.files import fs
from mmaptool.inputs.lineage import LINEAGE, lineage_of
from mmaptool.inputs.reader import (
    BATCH_BYTES,
    JOB_MEMORY,
    PART_BYTES,
    Block,
    Description,
    Format,
    Input,
    Outline,
    Piece,
    Reader,
)
from mmaptool.inputs.source import Memory, Part, Source
from mmaptool.schema import FULL_SCALE_OF
from mmaptool.schema.coding import IDS_OF
from mmaptool.schema.rows import Batch, Records, Request, Typed
from mmaptool.schema.widening import ColumnType
from mmaptool.store.columns import Column, Ragged, count_rows, offsets_of
from mmaptool.store.extents import Segment, StoredField, read_array, read_offsets, read_rows
from mmaptool.store.manifest import MANIFEST_NAME, VERSION, Manifest, read_manifest

_UNKNOWN_CODE = "unknown_code"


class _ShardRows(NamedTuple):
    """The fields of one shard, as a piece's detail."""

    types: Mapping[str, ColumnType]
    segments: Mapping[str, Segment]
    first: int  # row, in its dataset


class DatasetReader(Reader):
    """It reads a dataset as an input. A piece is a run of one shard's rows, and its detail is that shard."""

    has_headers = True
    maps_in_place = True

    @staticmethod
    def files(path: str) -> list[str]:
        """Return the manifest alone, since it holds the checksums of the shards."""
        if not fs.is_file(fs.join(path, MANIFEST_NAME)):
            read_manifest(path)  # Its error says why there is none.
        return [fs.join(path, MANIFEST_NAME)]

    def _folders(self) -> Sequence[str]:
        """Return the datasets that the rows come from."""
        return [item.path for item in self.inputs]

    def recipe(self) -> Mapping[str, Any]:
        """Record that an input has a code for unknown categories, so that its copy keeps that code free too."""
        inherits = any(has_unknown_code(read_manifest(folder)) for folder in self._folders())
        return {_UNKNOWN_CODE: True} if inherits else {}

    def conventions(self, item: Input) -> dict[str, Any]:
        """Pass on what the inputs' values mean and how they were made, so that their copy is held to it too."""
        lineages = [lineage_of(read_manifest(folder)) for folder in self._folders()]
        lineage = {name: value for each in reversed(lineages) for name, value in each.items()}
        return {key: value for key, value in {"meaning": self._meaning, LINEAGE: lineage}.items() if value}

    @cached_property
    def _meaning(self) -> dict[str, Any]:
        """Return the units and sample rates that the input datasets record, for their copy to record too.

        Raise if two of them disagree, since their values could not share a field.
        """
        meaning: dict[str, Any] = {}
        for folder, own in self._meanings():
            for subject, value in own.items():
                if meaning.setdefault(subject, value) != value:
                    cause = f"{folder} has {value} as {subject}, and an earlier input has {meaning[subject]}"
                    raise UsageError(cause, "convert them apart")
        return meaning

    def _meanings(self) -> Iterator[tuple[str, Mapping[str, Any]]]:
        return ((folder, meaning_in(read_manifest(folder))) for folder in self._folders())

    def cut(self, item: Input, request: Request) -> Outline:
        """Divide a dataset into pieces that workers read apart, and list its shards' checksums to be verified first."""
        manifest = read_manifest(item.path)
        available = [spec.name for spec in manifest.fields]
        wanted = request.among(available)
        self._refuse_raw_ids(item.path, manifest, wanted)
        outline = _outline(item, [field for field in manifest.locate(item.path) if field.spec.name in wanted])
        return outline._replace(names=available, checksums=checksums_of(item.path, manifest, wanted))

    def _refuse_raw_ids(self, folder: str, manifest: Manifest, wanted: Sequence[str]) -> None:
        """Raise if a dataset has plain ids in a field where another input has their codes."""
        names = (name for spec in manifest.fields if spec.name in wanted for name in spec.columns or [spec.name])
        coded = coded_names(manifest)
        for name in (name for name in names if IDS_OF + name in self._meaning and name not in coded):
            cause = f"{name!r} of {folder} was not coded by --vocabulary or --hash, as that of another input was"
            raise UsageError(cause, "convert it with --like that input first")

    def starts_part(self, piece: Piece, run: Sequence[Piece], run_bytes: int) -> bool:
        return True

    def blocks(self, piece: Piece, request: Request) -> Iterator[Block]:
        return _blocks(piece, splits_rows=request.splits_rows)

    def describe(self, item: Input) -> Description:
        manifest = read_manifest(item.path)
        return Description(manifest.fields, manifest.rows, {"version": VERSION})

    def locate(self, item: Input) -> list[StoredField]:
        return read_manifest(item.path).locate(item.path)


READER = DatasetReader


def checksums_of(folder: str, manifest: Manifest, names: Sequence[str]) -> list[tuple[str, int, str]]:
    """Return the path, size and checksum of each file of these fields of a dataset."""
    files = (file for shard in manifest.shards for name in names for file in shard.files[name].values())
    return [(fs.join(folder, file.path), file.bytes, file.xxh3_128) for file in files]


def has_unknown_code(manifest: Manifest) -> bool:
    """Return whether --unknown last made this dataset, or one that it came from.

    The code after its last category then stands for any unknown name, and no append may give it to a new one.
    """
    history = (conversion["options"] for conversion in (*manifest.conversions, *manifest.additions))
    return any(options.get("unknown") == "last" or _UNKNOWN_CODE in options for options in history)


def meaning_of(readings: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """Return all that some `read_as` entries say must be the same in every row, such as units."""
    formats = (conventions for read_as in readings for conventions in read_as.get("formats", {}).values())
    return {subject: value for conventions in formats for subject, value in conventions.get("meaning", {}).items()}


def meaning_in(manifest: Manifest) -> dict[str, Any]:
    """Return what must be the same in all a dataset's rows. A recording that --map made floats has no full scale."""
    meaning = meaning_of(each.get("read_as", {}) for each in (*manifest.conversions, *manifest.additions))
    rescaled = {FULL_SCALE_OF + spec.name for spec in manifest.fields if spec.dtype.kind == "f"}
    return {subject: value for subject, value in meaning.items() if subject not in rescaled}


def coded_names(manifest: Manifest) -> set[str]:
    """Return the fields and columns of a dataset that --vocabulary or --hash has coded."""
    return {subject.removeprefix(IDS_OF) for subject in meaning_in(manifest) if subject.startswith(IDS_OF)}


def shard_source(stored: Sequence[StoredField], path: str = "the converted rows") -> Source:
    """Return a source of rows that lie in shards. They come as they are stored, and no checksum is compared."""
    item = Input(path, Format("dataset", "dataset"), 0)
    parts = [Part(path, piece.size, piece.rows, piece) for piece in _outline(item, stored).pieces]
    return Source(tuple(field.spec for field in stored), parts, _batches, Memory(0, JOB_MEMORY))


def _batches(part: Part) -> Iterator[Block[Batch]]:
    for block in _blocks(part.detail, splits_rows=True):
        yield Block(partial(_as_batch, block), block.size, block.rows)


def _as_batch(block: Block) -> Batch:
    records = block.read()
    columns = {name: column.values for name, column in records.columns.items()}
    return Batch(columns, records.locate, unfinished=records.unfinished)


def _outline(item: Input, stored: Sequence[StoredField]) -> Outline:
    """Divide stored shards into ranges of rows, of a few times PART_BYTES each, for workers to read in parallel."""
    types = {field.spec.name: ColumnType(field.spec, item.path) for field in stored}
    pieces, first_row = [], 0
    for segments in zip(*(field.segments for field in stored), strict=True):
        shard = _ShardRows(types, dict(zip(types, segments, strict=True)), first_row)
        count, size = segments[0].rows, sum(segment.nbytes for segment in segments)
        step = max(1, count * 4 * PART_BYTES // max(size, 1))
        for start in range(0, count, step):
            rows = min(step, count - start)
            pieces.append(Piece(item, size * rows // count, rows, start, start + rows, shard))
        first_row += count
    return Outline(pieces, types)


def _blocks(piece: Piece, *, splits_rows: bool) -> Iterator[Block]:
    """Yield a range of a shard's rows as blocks of a few MiB, each read on demand, which bounds the memory.

    With `splits_rows`, one huge row, such as a corpus's tokens, comes in several blocks, if its field is the only one
    and has one dimension.
    """
    first, *others = piece.detail.segments.values()
    can_split = splits_rows and not others and first.offsets and not first.shapes
    for start, stop, size in _block_bounds(piece):
        if can_split and size > PART_BYTES:
            yield from _split_row(piece, start)
        else:
            yield Block(partial(_read, piece, start, stop), size, stop - start)


def _rows(piece: Piece, start: int, columns: Mapping[str, Column], *, unfinished: bool = False) -> Records:
    """Wrap columns that were read from row `start` of a piece's shard, so that an error can name their rows."""
    shard: _ShardRows = piece.detail
    typed = {name: Typed(shard.types[name], column) for name, column in columns.items()}

    def locate(row: int) -> str:
        return f"{piece.item.path}, row {shard.first + start + row}"

    return Records(count_rows(columns), (), typed, locate, unfinished=unfinished)


def _read(piece: Piece, start: int, stop: int) -> Records:
    return _rows(
        piece, start, {name: read_rows(segment, start, stop) for name, segment in piece.detail.segments.items()}
    )


def _split_row(piece: Piece, row: int) -> Iterator[Block]:
    """Return the blocks of one row that is too large to hold, such as the tokens of a whole corpus."""
    ((name, segment),) = piece.detail.segments.items()
    first, end = read_offsets(segment, row, row + 1).tolist()
    step = BATCH_BYTES // segment.values.dtype.itemsize

    def read(start: int) -> Records:
        values = Ragged.from_rows([read_array(segment.values, start, min(start + step, end))])
        return _rows(piece, row, {name: values}, unfinished=start + step < end)

    return (Block(partial(read, start), BATCH_BYTES, streamed=True) for start in range(first, end, step))


def _block_bounds(piece: Piece) -> Iterator[tuple[int, int, int]]:
    """Yield the start, stop and size of each run of a piece's rows that takes about BATCH_BYTES.

    Ragged rows differ in size, so their offsets are read to keep each block within that memory.
    """
    ragged = [segment for segment in piece.detail.segments.values() if segment.offsets]
    fixed = [segment.values for segment in piece.detail.segments.values() if not segment.offsets]
    row_bytes = sum(math.prod(extent.shape[1:]) * extent.dtype.itemsize for extent in fixed) + 8 * len(ragged)
    step = max(1, BATCH_BYTES // max(row_bytes, 1))
    for start in range(piece.start, piece.stop or 0, step):
        count = min(step, (piece.stop or 0) - start)
        if not ragged:
            yield start, start + count, count * row_bytes
            continue
        sizes = np.full(count, row_bytes, np.int64)
        for segment in ragged:
            sizes += np.diff(read_offsets(segment, start, start + count)) * segment.values.dtype.itemsize
        yield from runs_of_rows(sizes, start)


def runs_of_rows(sizes: NDArray[np.int64], start: int) -> Iterator[tuple[int, int, int]]:
    """Group the rows from `start`, which have these sizes, into runs of about BATCH_BYTES.

    Yield the start, stop and size of each run.
    """
    ends, first = offsets_of(sizes), 0
    while first < len(sizes):
        last = max(first + 1, int(np.searchsorted(ends, ends[first] + BATCH_BYTES, "right")) - 1)
        yield start + first, start + last, int(ends[last] - ends[first])
        first = last
