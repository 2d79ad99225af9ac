"""This module parses a run of small CSV files as one block, if they are plainly written like the first input.

Finding a file's dialect takes longer than parsing a hundred of its rows. A file that leaves any doubt is read alone.
"""

from __future__ import annotations

import codecs
import functools
import itertools
import re
from collections.abc import Callable, Iterator, Sequence

from mmaptool.errors import InputError
from mmaptool.files import fs
from mmaptool.inputs.reader import Block, Piece
from mmaptool.inputs.tables.csv_dialect import Dialect
from mmaptool.inputs.tables.csv_sample import is_value
from mmaptool.inputs.tables.csv_syntax import Syntax
from mmaptool.inputs.tables.csv_totals import find_totals
from mmaptool.inputs.tables.text_file import SAMPLE_BYTES, TextFile
from mmaptool.schema.rows import INDEX_NAME, Locate, Records, Request, join_locators

_THOUSANDS = re.compile(rb'"\s*-?[0-9]{1,3},[0-9]{3}'), re.compile(rb"\xa0[0-9]{3}"), re.compile(rb"\xaf[0-9]{3}")


def header_to_share(file: TextFile, dialect: Dialect) -> bytes | None:
    """Return a file's first line if it is the plain header of plain CSV, so that it vouches for files that have it."""
    has_doubts = dialect.notes or dialect.faults or dialect.doubtful_header
    is_plain = dialect.syntax == Syntax() and dialect.decimal == "." and not (dialect.grouped or dialect.spare_cells)
    if has_doubts or not (is_plain and file.can_seek and dialect.encoding == "utf-8"):
        return None
    if not dialect.has_header or dialect.lines_above != 1 or len(dialect.names) < 2:
        return None
    header, line_feed, _ = file.head(SAMPLE_BYTES).partition(b"\n")
    may_number_rows = header.startswith((b",", b'""')) or any(map(INDEX_NAME.fullmatch, dialect.names))
    return header + line_feed if line_feed and b"\r" not in header[:-1] and not may_number_rows else None


class CsvRuns:
    """CsvRuns joins the files that start with the `header` of the first input, which is `file` in this `dialect`."""

    def __init__(self, file: TextFile, dialect: Dialect, header: bytes) -> None:
        self._file, self._dialect, self._header = file, dialect, header

    def joined(
        self, pieces: Sequence[Piece], request: Request, blocks_of: Callable[[Piece], Iterator[Block]]
    ) -> Iterator[Block | Piece]:
        """Do the work of `JoinsSmallFiles.joined`. `blocks_of` reads a file alone, to find an error's line."""
        from mmaptool.inputs.tables.csv_parser import CsvParser  # It loads pyarrow.

        parser = CsvParser(self._file, self._dialect, request)
        bodies = ((piece, self._rows_of(piece.item.path)) for piece in pieces)
        for are_alike, pairs in itertools.groupby(bodies, lambda pair: bool(pair[1])):
            run, texts = zip(*pairs, strict=True)
            text = b"".join(texts)
            records = None
            if are_alike and not _may_group_thousands(text):
                records = parser.parse_if_regular(text, _locator(run, blocks_of))
            if records:
                yield Block(functools.partial(_as_it_is, records), sum(piece.size for piece in run))
            else:
                yield from run

    def _rows_of(self, path: str) -> bytes:
        """Return the lines below a file's header, or nothing if the file needs a closer look."""
        try:
            text = fs.read(path).removeprefix(codecs.BOM_UTF8)
        except (InputError, OSError):  # The error is met again when the file is read alone.
            return b""
        if not text.startswith(self._header):
            return b""
        rows = text[len(self._header) :] if text.endswith(b"\n") else text[len(self._header) :] + b"\n"
        first_row = rows[: rows.find(b"\n")]
        # A row without a value may be one of units, and one with spaces after its commas may be padded.
        cells = (cell.strip(b'"\r').decode(errors="replace") for cell in first_row.split(b","))
        if not any(map(is_value, cells)) or first_row.partition(b",")[2].startswith(b" "):
            return b""
        has_open_quote = self._dialect.syntax.open_quote(rows, len(rows)) is not None
        return b"" if has_open_quote or find_totals(rows, self._dialect) is not None else rows


def _may_group_thousands(text: bytes) -> bool:
    """Return whether some number may be like "1,234.5", which changes how the rest of its file is read."""
    return (b'"' in text or not text.isascii()) and any(pattern.search(text) for pattern in _THOUSANDS)


def _as_it_is(records: Records) -> Records:
    return records


def _locator(run: Sequence[Piece], blocks_of: Callable[[Piece], Iterator[Block]]) -> Locate:
    """Return a function that names a row of some joined files. It reads them again one by one, when it is asked."""

    @functools.cache
    def by_file() -> Locate:
        blocks = [block.read() for piece in run for block in blocks_of(piece)]
        return join_locators([records.locate for records in blocks], [records.count for records in blocks])

    return lambda row: by_file()(row)
