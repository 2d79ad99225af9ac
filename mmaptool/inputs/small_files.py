"""Reading many small files as one block, which saves most of what each of them costs."""

from __future__ import annotations

import codecs
import functools
import itertools
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from mmaptool.errors import InputError
from mmaptool.files import fs
from mmaptool.inputs.content import COMPRESSION_SUFFIXES, is_measuring
from mmaptool.inputs.reader import Block, Piece, Reader, TableReader
from mmaptool.schema.rows import Locate, Records, Request, join_locators
from mmaptool.units import KiB

_SMALL_BYTES = 256 * KiB
_MANY_FILES = 16  # With fewer, joining them saves nothing that anyone would notice.


@dataclass(slots=True)
class Loaded:
    """Loaded is the `read` of a block that is a whole binary file, whose content is in memory already.

    Neighbouring files that share their `decode` become records together.
    """

    path: str
    rows: int
    content: Any
    decode: Callable[[Sequence[Any], int, Locate], Records]  # takes some files' contents, and their number of rows

    def __call__(self) -> Records:
        return read_together([self])


def is_worth_loading(reader: Reader, piece: Piece, request: Request) -> bool:
    """Return whether a piece is one of many small local files, and may be read whole while its blocks are listed."""
    item = piece.item
    is_small = piece.size == item.size <= _SMALL_BYTES and len(reader.inputs) >= _MANY_FILES
    return (
        is_small and bool(piece.rows) and not (request.sample or is_measuring()) and fs.storage_of(item.path).is_local
    )


def read_together(files: Sequence[Loaded]) -> Records:
    """Return the rows of some files that share their `decode`. An error names a row by its own file."""
    counts = [file.rows for file in files]
    locate = join_locators([functools.partial(_row_of, file.path) for file in files], counts)
    return files[0].decode([file.content for file in files], sum(counts), locate)


def _row_of(path: str, row: int) -> str:
    return f"{path}, row {row}"


def decoder_of(content: object) -> object:
    """Return what a block must share with its neighbours to be read with them, or None if it is read alone."""
    return content.read.decode if isinstance(content, Block) and isinstance(content.read, Loaded) else None


def one_block(blocks: Iterable[Any]) -> Block:
    """Return one block in place of some for which `decoder_of` is the same."""
    files, sizes = zip(*((block.read, block.size) for block in blocks), strict=True)
    return Block(functools.partial(read_together, files), sum(sizes), sum(file.rows for file in files))


class SmallFile(NamedTuple):
    """A SmallFile is listed in place of a file's blocks. It is opened only when its whole group is read."""

    piece: Piece
    request: Request
    rows: None = None

    @property
    def size(self) -> int:
        return self.piece.size

    @property
    def weight(self) -> int:
        """Return its share of a group's memory. Text takes about twice its size once it is parsed."""
        return 2 * self.size


class JoiningReader(TableReader):
    """The base of the readers that parse small files together. A file that leaves any doubt is read alone."""

    @abstractmethod
    def lines_to_join(self, text: bytes, request: Request) -> bytes:
        """Return the lines of a whole file that hold its rows, or nothing if it needs a closer look."""

    @abstractmethod
    def parse_joined(self, lines: bytes, request: Request, locate: Locate) -> Records | None:
        """Parse the lines of several files, or return None unless they are regular."""

    def may_join(self, piece: Piece) -> bool:
        """Return whether a piece is a whole file that is worth offering to `joined`, without opening it."""
        item = piece.item
        is_small = item.size <= _SMALL_BYTES and not item.path.lower().endswith(COMPRESSION_SUFFIXES)
        adds_nothing = not (self._partitions or self.options.na)
        return is_small and adds_nothing and not item.start and len(self.inputs) >= _MANY_FILES

    def joined(self, pieces: Sequence[Piece], request: Request) -> Iterator[tuple[Piece, Block | None]]:
        """Yield the first piece of each run of like files with their one block, and each other piece with None."""
        lines = ((piece, self._lines_of(piece.item.path, request)) for piece in pieces)
        for are_alike, pairs in itertools.groupby(lines, lambda pair: bool(pair[1])):
            run, texts = zip(*pairs, strict=True)
            records = self.parse_joined(b"".join(texts), request, self._locator(run, request)) if are_alike else None
            if records:
                yield run[0], Block(functools.partial(_as_they_are, records), sum(piece.size for piece in run))
            else:
                yield from ((piece, None) for piece in run)

    def _lines_of(self, path: str, request: Request) -> bytes:
        try:
            text = fs.read(path).removeprefix(codecs.BOM_UTF8)
        except (InputError, OSError):  # The error is met again when the file is read alone.
            return b""
        return self.lines_to_join(text if text.endswith(b"\n") else text + b"\n", request)

    def _locator(self, run: Sequence[Piece], request: Request) -> Locate:
        """Return a function that names a row of some joined files. It reads them one by one, once it is asked."""

        @functools.cache
        def by_file() -> Locate:
            blocks = [block.read() for piece in run for block in self.table_blocks(piece, request)]
            return join_locators([records.locate for records in blocks], [records.count for records in blocks])

        return lambda row: by_file()(row)


def _as_they_are(records: Records) -> Records:
    return records
