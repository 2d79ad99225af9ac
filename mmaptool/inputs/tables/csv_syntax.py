"""Where the records and cells of delimited text begin and end. The rules are RFC 4180's, as Arrow applies them."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from mmaptool.inputs.tables.text_file import last_line_end
from mmaptool.schema.rows import MAX_COLUMNS

_QUOTED = rb'"[^"]*(?:""[^"]*)*"'
_QUOTE = ord('"')


class Record(NamedTuple):
    line: int  # from 0, in the text that was split
    cells: list[bytes]  # as written, with any quotes and padding; none if it is empty or has a problem
    problem: str | None = None
    has_stray_quote: bool = False  # that would have joined it to the next lines


@dataclass(frozen=True)
class Syntax:
    delimiter: bytes = b","  # a space stands for any run of spaces and tabs
    quoted: bool = True  # quotes are not plain text
    padded: bool = False  # spaces may come before an opening quote

    @property
    def blanks(self) -> bytes:
        return b" " if self.delimiter == b"\t" else b" \t"

    def open_quote(self, data: bytes, position: int) -> int | None:
        """Where the quoted cell that holds the position starts, if there is one.

        A run of quotes matters only if it is odd. At the start of a cell it then opens or closes, and anywhere else
        it closes or is plain text. So the search runs backwards and seldom far, and it is exact if `data` starts
        outside quotes or has such a closing quote before the position.
        """
        toggles = []
        while self.quoted and (stop := data.rfind(b'"', 0, position) + 1):
            position = stop - 1
            while position and data[position - 1] == _QUOTE:
                position -= 1
            if (stop - position) % 2:
                if not self._starts_cell(data, position):
                    break
                toggles.append(position)
        return toggles[0] if len(toggles) % 2 else None

    def _starts_cell(self, data: bytes, position: int) -> bool:
        while self.padded and position and data[position - 1] in self.blanks:
            position -= 1
            if self.delimiter == b" ":
                return True
        return not position or data[position - 1] in self.delimiter + b"\r\n"

    def last_end(self, data: bytes) -> int:
        """Just past the last line end that is outside quotes, or 0."""
        end = last_line_end(data)
        while end and (opening := self.open_quote(data, end)) is not None:
            end = last_line_end(data, opening + 1)
        return end

    def records(self, data: bytes) -> Iterator[Record]:
        """Slow, but it takes any text, and knows its lines."""
        lines = data.splitlines(keepends=True)
        line = start = 0
        while line < len(lines):
            text, taken = lines[line].rstrip(b"\r\n"), 1
            cells, problem, is_stray = self._split_plain(text), None, False
            if self.quoted and b'"' in text:
                found = self._split_quoted(data, start)
                spanned = data[start : found[1]].splitlines() if found else []
                if found and not (is_stray := self._are_rows(spanned, len(found[0]))):
                    cells, taken = found[0], len(spanned)
                elif self.delimiter == b"\t":  # tab-separated text seldom means its quotes
                    cells = [quote(cell) for cell in cells]
                elif found := self._split_quoted(_with_doubled_quotes(text), 0):
                    cells = found[0]
                else:
                    cells, problem = [], "a quoted cell is not closed, or text follows its closing quote"
            elif b'"' in text:
                cells = [quote(cell) for cell in cells]
            start += sum(map(len, lines[line : line + taken]))
            yield Record(line, cells if text.strip(self.blanks + self.delimiter) else [], problem, is_stray)
            line += taken

    def _are_rows(self, lines: list[bytes], width: int) -> bool:
        """Whether the lines that a quoted cell spans between tabs are each a whole row without it."""
        is_spanning = self.delimiter == b"\t" and len(lines) > 1 and width > 1
        return is_spanning and all(line.count(b"\t") == width - 1 for line in lines if line)

    def _split_plain(self, text: bytes) -> list[bytes]:
        return text.split(None if self.delimiter == b" " else self.delimiter, MAX_COLUMNS)

    def _split_quoted(self, data: bytes, position: int) -> tuple[list[bytes], int] | None:
        cells = []
        while match := self._cell.match(data, position):
            cells.append(match[1])
            position = match.end()
            if match[2] is None or len(cells) > MAX_COLUMNS:
                return cells, position
        return None

    @functools.cached_property
    def _cell(self) -> re.Pattern[bytes]:
        """A cell, and the delimiter after it or else the end of the line."""
        delimiter, blank = re.escape(self.delimiter), b"[%b]*" % self.blanks
        if self.delimiter == b" ":
            return re.compile(rb'[ \t]*(%b|[^" \t\r\n][^ \t\r\n]*)(?:[ \t]*(?![^\r\n])|([ \t]))' % _QUOTED)
        before = blank if self.padded else b""
        cell = rb'%b%b%b|(?!%b")[^%b\r\n]*' % (before, _QUOTED, blank, before, delimiter)
        return re.compile(rb"(%b)(?:(%b)|(?![^\r\n]))" % (cell, delimiter))

    def content(self, cell: bytes) -> bytes:
        """A cell without its quotes or padding."""
        bare = cell.strip(self.blanks)
        is_quoted = (bare if self.padded else cell).startswith(b'"')
        return bare[1:-1].replace(b'""', b'"') if is_quoted else bare


def _with_doubled_quotes(line: bytes) -> bytes:
    """Spark and MySQL escape a quote, and a backslash, with a backslash."""
    return re.sub(rb'\\(["\\])', lambda match: b'""' if match[1] == b'"' else match[1], line)


def quote(text: bytes) -> bytes:
    return b'"%b"' % text.replace(b'"', b'""')
