"""Parsing many small text files as one block, which saves most of what each of them costs."""

from __future__ import annotations

import codecs
import functools
import itertools
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from mmaptool.errors import InputError
from mmaptool.files import fs
from mmaptool.inputs.content import COMPRESSION_SUFFIXES
from mmaptool.inputs.reader import Block, Piece, TableReader
from mmaptool.schema.rows import Locate, Records, Request, join_locators
from mmaptool.units import KiB

_SMALL_BYTES = 256 * KiB
_MANY_FILES = 16  # With fewer, joining them saves nothing that anyone would notice.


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
