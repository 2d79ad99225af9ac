"""This module parses a run of small CSV files as one block, if they are plainly written like the first input.

Finding a file's dialect takes longer than parsing a hundred of its rows. A file that leaves any doubt is read alone.
"""

from __future__ import annotations

import re

from mmaptool.inputs.tables.csv_dialect import Dialect
from mmaptool.inputs.tables.csv_sample import is_value
from mmaptool.inputs.tables.csv_syntax import Syntax
from mmaptool.inputs.tables.csv_totals import find_totals
from mmaptool.inputs.tables.text_file import SAMPLE_BYTES, TextFile
from mmaptool.schema.rows import INDEX_NAME, Locate, Records, Request

_STARTS_WITH_VALUE = re.compile(rb'[\n,\t][ "]*(?:[-+.,]|\xe2\x88\x92)*[0-9]')
_DECIMAL_COMMA = re.compile(rb",[0-9]")
_AMBIGUOUS_POINT, _SURE_POINT = re.compile(rb"\.[0-9]{3}\s"), re.compile(rb"\.(?:[0-9]{1,2}|[0-9]{4,})\s")
_THOUSANDS = re.compile(rb'"\s*-?[0-9]{1,3},[0-9]{3}'), re.compile(rb"\xa0[0-9]{3}"), re.compile(rb"\xaf[0-9]{3}")


def header_to_share(file: TextFile, dialect: Dialect) -> bytes | None:
    """Return a file's first line if it is the plain header of plain CSV, so that it vouches for files that have it."""
    has_doubts = dialect.notes or dialect.faults or dialect.doubtful_header
    has_plain_numbers = dialect.decimal == "." and not dialect.grouped
    is_plain = dialect.syntax in (Syntax(b","), Syntax(b"\t")) and has_plain_numbers and not dialect.spare_cells
    if has_doubts or not (is_plain and file.can_seek and dialect.encoding == "utf-8"):
        return None
    if not dialect.has_header or dialect.lines_above != 1 or len(dialect.names) < 2:
        return None
    header, line_feed, _ = file.head(SAMPLE_BYTES).partition(b"\n")
    starts_unnamed = header.startswith((dialect.syntax.delimiter, b'""'))
    may_number_rows = starts_unnamed or any(map(INDEX_NAME.fullmatch, dialect.names))
    return header + line_feed if line_feed and b"\r" not in header[:-1] and not may_number_rows else None


class CsvRuns:
    """CsvRuns joins the files that start with the `header` of the first input, which is `file` in this `dialect`."""

    def __init__(self, file: TextFile, dialect: Dialect, header: bytes) -> None:
        self._file, self._dialect, self._header = file, dialect, header

    def parse(self, text: bytes, request: Request, locate: Locate) -> Records | None:
        """Parse the rows of several files, or return None if those must be read one by one."""
        from mmaptool.inputs.tables.csv_parser import CsvParser  # It loads pyarrow.

        if _may_group_thousands(text):
            return None
        return CsvParser(self._file, self._dialect, request).parse_if_regular(text, locate)

    def _may_mark_otherwise(self, rows: bytes) -> bool:
        """Return whether some number has a comma, or only a point that other files' commas would put in doubt."""
        return bool(_DECIMAL_COMMA.search(rows) or (_AMBIGUOUS_POINT.search(rows) and not _SURE_POINT.search(rows)))

    def rows_of(self, text: bytes) -> bytes:
        """Return the lines below a file's header, or nothing if the file needs a closer look."""
        if not text.startswith(self._header):
            return b""
        rows = text[len(self._header) :]
        first_row = rows[: rows.find(b"\n")]
        delimiter = self._dialect.syntax.delimiter
        cells = (cell.strip(b'"\r').decode(errors="replace") for cell in first_row.split(delimiter))
        may_be_units = not any(map(is_value, cells)) and bool(_STARTS_WITH_VALUE.search(rows))
        may_be_padded = first_row.partition(delimiter)[2].startswith(b" ")
        # Between tabs, a quote may be text, and a comma may be a decimal mark.
        is_open_to_doubt = delimiter == b"\t" and (b'"' in rows or self._may_mark_otherwise(rows))
        if may_be_units or may_be_padded or is_open_to_doubt:
            return b""
        has_open_quote = self._dialect.syntax.open_quote(rows, len(rows)) is not None
        return b"" if has_open_quote or find_totals(rows, self._dialect) is not None else rows


def _may_group_thousands(text: bytes) -> bool:
    """Return whether some number may be like "1,234.5", which changes how the rest of its file is read."""
    return (b'"' in text or not text.isascii()) and any(pattern.search(text) for pattern in _THOUSANDS)
