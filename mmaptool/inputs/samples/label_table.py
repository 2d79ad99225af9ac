"""A table of labels, read by its own format's reader and kept in a scratch file for random access to its rows."""

from __future__ import annotations

import bisect
import itertools
import mmap
import pickle
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from mmaptool.errors import InputError
from mmaptool.files import fs
from mmaptool.inputs import registry
from mmaptool.inputs.options import ReadOptions
from mmaptool.inputs.reader import Block, Input, reader_for
from mmaptool.schema.rows import Records, Request, TableRow, Typed

_ALIGNMENT = 64  # what Arrow expects of a buffer


def read_table(path: str, options: ReadOptions, request: Request) -> Iterator[Records]:
    """Yield the rows of a table of labels in blocks, through its format's reader.

    Raise InputError if it is no table.
    """
    options = replace(options, from_format=None, field=(), labels=(), tokenizer=None)
    options = replace(options, image_size=None, short_side=None, sample_rate=None, mono=False)
    found = registry.detect(path, options)
    item = Input(path, registry.format_named("csv") if found.name == "text" else found, fs.size(path))
    reader = reader_for(item, options)
    refusal = InputError(f"{path} is no table of labels", "give a CSV, JSON Lines or Parquet file")
    if not reader.has_cells:
        raise refusal
    for piece in reader.cut(item, Request(exact=True)).pieces:
        for block in reader.blocks(piece, request):
            if not isinstance(block, Block):
                raise refusal
            yield block.read()


def as_text(rows: Records, name: str, span: slice = slice(None)) -> list[str | None]:
    """Return a column of a table of labels as text, to be matched against the files' names.

    Nulls, and all cells of a column that cannot hold file names, give None.
    """
    from mmaptool.schema.cells import is_binary, is_valid

    cells, count = rows.columns.get(name), len(range(rows.count)[span])
    if cells is None or isinstance(cells, Typed) or cells.lengths or cells.refusal or is_binary(cells.values.type):
        return [None] * count
    text = cells.values[span].cast("large_string")
    return list(text.to_pylist()) if is_valid(text) else [None] * count


class SpilledTable:
    """A SpilledTable gives any row of a table by its number, from a mapped file and so in little memory."""

    def __init__(self, blocks: Iterable[Records]) -> None:
        from mmaptool.schema.joining import row_memory  # it loads pyarrow, which images alone do not need

        self._blocks = [(rows, row_memory(rows)) for rows in _spill(blocks)]
        self._starts = [*itertools.accumulate((rows.count for rows, _ in self._blocks), initial=0)]

    def row(self, number: int) -> TableRow:
        index = bisect.bisect_right(self._starts, number) - 1
        rows, memory = self._blocks[index]
        return TableRow(rows, number - self._starts[index], (), memory)


def _spill(blocks: Iterable[Records]) -> list[Records]:
    """Move the blocks' data to a temporary file and return them mapped from it, so that a large table takes no RAM.

    Pickle's out-of-band buffers separate the data from the rest. The pickles never leave this process.
    """
    pickled_blocks: list[tuple[int, bytes, list[slice]]] = []
    with tempfile.TemporaryFile() as file:
        file.write(bytes(_ALIGNMENT))  # an empty file cannot be mapped

        def write(buffer: pickle.PickleBuffer) -> None:
            start = file.tell()
            file.write(buffer.raw())
            spans.append(slice(start, file.tell()))
            file.write(bytes(-file.tell() % _ALIGNMENT))

        for rows in blocks:
            spans: list[slice] = []
            pickled_blocks.append((rows.count, pickle.dumps(dict(rows.columns), 5, buffer_callback=write), spans))
        file.flush()
        mapped = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))

    def columns(pickled: bytes, spans: list[slice]) -> Any:
        return pickle.loads(pickled, buffers=[mapped[span] for span in spans])

    return [Records(count, (), columns(pickled, spans), str) for count, pickled, spans in pickled_blocks if count]
