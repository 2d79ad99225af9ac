"""The input of `mmaptool.write`: an iterable that can be read only once.

Its last sample may change a field's type or shape, so all of it goes to a scratch file before the fields are fixed.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mmaptool.errors import InputError
from mmaptool.inputs.idle_options import refuse_missing_media
from mmaptool.inputs.intake import Intake
from mmaptool.inputs.options import ReadOptions
from mmaptool.inputs.reader import Block, Format, Input, Outline, Piece, Reader
from mmaptool.inputs.samples.gathering import gather
from mmaptool.inputs.samples.objects import iterate_samples
from mmaptool.schema.rows import Records, Request, Typed
from mmaptool.schema.widening import ColumnType
from mmaptool.store.columns import Ragged
from mmaptool.store.extents import Extent, Segment, read_rows


class _Chunk(NamedTuple):
    """A _Chunk locates consecutive samples in the scratch file. Its types hold all the samples up to its last."""

    first: int
    rows: int
    size: int
    types: Mapping[str, ColumnType]
    segments: Mapping[str, Segment]


def sample_intake(samples: Iterable[Any], options: ReadOptions, folder: Path) -> Intake:
    """Wrap the samples given to `mmaptool.write` as an input, so that they are converted as a file would be.

    They can be read only once, so they go to a scratch file in `folder`, which the caller must remove.
    """
    refuse_missing_media((), options, "the input of `write`")
    intake = Intake([Input(str(folder / "samples"), Format("samples", "samples.spool"), 0)], options)
    assert isinstance(intake.first_reader, SpoolReader)
    intake.first_reader.samples = iterate_samples(samples, "samples")
    return intake


class SpoolReader(Reader):
    """A SpoolReader gives the samples of an iterable as one piece, whose `detail` lists its chunks."""

    has_headers = True
    samples: Iterator[object]

    @staticmethod
    def files(path: str) -> list[str]:
        return []

    def cut(self, item: Input, request: Request) -> Outline:
        """Write all the samples to the scratch file, widening the types on the way, and return it as one piece.

        The samples can be read only once, and the last may change a field's type, so none can be stored until all are
        seen.
        """
        chunks: list[_Chunk] = []
        types: dict[str, ColumnType] = {}
        rows = 0
        with open(item.path, "wb") as file:
            for samples in gather(self.samples):
                names = list(types) or request.among(samples.first_names())  # The first sample decides the fields.
                columns = samples.columns(names, types, only=self.options.takes_all, hint=self.incomplete_hint)
                start = file.tell()
                types = {name: column.type for name, column in columns.items()}
                segments = {name: _write(file, column.values) for name, column in columns.items()}
                chunks.append(_Chunk(rows, len(samples.rows), file.tell() - start, types, segments))
                rows += len(samples.rows)
        if not chunks:
            raise InputError("there are no samples", "a generator can be used only once: has it been read before?")
        return Outline([Piece(item, sum(chunk.size for chunk in chunks), rows, detail=chunks)], types)

    def blocks(self, piece: Piece, request: Request) -> Iterator[Block]:
        return (Block(functools.partial(_read, chunk), chunk.size, chunk.rows) for chunk in piece.detail)


READER = SpoolReader


def _write(file: IO[bytes], column: NDArray[Any] | Ragged) -> Segment:
    """Append a column of samples to the scratch file, and return where its arrays lie, to read them back by."""

    def append(array: NDArray[Any]) -> Extent:
        offset = file.tell()
        file.write(array.ravel().view(np.uint8).data)
        return Extent(file.name, offset, array.dtype, array.shape)

    if not isinstance(column, Ragged):
        return Segment(len(column), append(column))
    return Segment(
        len(column),
        append(column.values),
        append(column.offsets),
        None if column.shapes is None else append(column.shapes),
    )


def _read(chunk: _Chunk) -> Records:
    columns = {name: Typed(chunk.types[name], read_rows(each, 0, chunk.rows)) for name, each in chunk.segments.items()}
    return Records(chunk.rows, (), columns, lambda row: f"sample {chunk.first + row}")
