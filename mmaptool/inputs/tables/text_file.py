"""A text file as blocks of UTF-8 that end where a record does, whatever its compression and encoding."""

from __future__ import annotations

import codecs
import functools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from mmaptool.errors import InputError
from mmaptool.files import fs
from mmaptool.inputs.compression import Stream
from mmaptool.inputs.encoding import as_utf8, encoding_of, from_cp1252
from mmaptool.schema.rows import NeedsMemory, Request, WrongGuess
from mmaptool.units import KiB, MiB, format_size

MAX_RECORD_BYTES = 32 * MiB  # a job holds a record several times over; the longest novels take 10 MiB
BLOCK_BYTES = 2 * MiB  # what a block parses into, up to 8 bytes for every 2 of text, should stay near the CPU
SAMPLE_BYTES = 64 * KiB

_MINUS_ZERO = re.compile(rb"-(?<!\w-)0+(?![\w.])")
_PEEK_BYTES = 4 * KiB
_LONG_BYTES = 3 * MiB  # no block is so long unless a record is


def count_lines(data: bytes) -> int:
    """How many line ends there are, of any kind."""
    return data.count(b"\n") + (data.count(b"\r") - data.count(b"\r\n") if b"\r" in data else 0)


def last_line_end(data: bytes, stop: int | None = None) -> int:
    """Just past the last line end, or 0. A final CR does not count, as its LF may be yet to come."""
    stop = len(data) if stop is None else stop
    feed = data.rfind(b"\n", 0, stop)
    return max(feed, data.rfind(b"\r", feed + 1, max(0, stop - 1))) + 1


@dataclass(frozen=True)
class Text:
    data: bytes
    size: int  # of the file's own bytes
    first_line: Callable[[], int]  # counted only when an error needs it
    is_last: bool  # of the range that was asked for

    def check_zeros(self, request: Request) -> None:
        """An integer loses the sign of -0, which a float would have kept, so only a survey can tell how to read it."""
        if request.may_widen and _MINUS_ZERO.search(self.data):
            raise WrongGuess

    def claim(self, request: Request, path: str, memory: Callable[[bytes], int]) -> None:
        """Raise if this has a long record, and the next way of reading it takes more memory than is set aside."""
        is_limited = len(self.data) > _LONG_BYTES and request.record_memory is not None
        if is_limited and (needed := memory(self.data)) > (request.record_memory or 0):
            place = f"{path}, from line {self.first_line()}"
            raise NeedsMemory(f"{place}: a record of about {format_size(len(self.data))}", needed)


class TextFile:
    def __init__(self, path: str, encoding: str | None) -> None:
        self.path = path
        self.size = fs.size(path)
        with Stream(path) as stream:
            head = stream.read(_PEEK_BYTES)
        self._is_compressed = stream.compression is not None
        self._mark_bytes = len(codecs.BOM_UTF8) * head.startswith(codecs.BOM_UTF8)
        self._is_declared = bool(encoding or self._mark_bytes)
        self.encoding = encoding_of(head, encoding)

    @property
    def can_seek(self) -> bool:
        return self.encoding == "utf-8" and not self._is_compressed

    def read(self, start: int, stop: int) -> bytes:
        with fs.open(self.path, buffered=False) as file:
            file.seek(start)
            return file.read(stop - start)

    def head(self, size: int) -> bytes:
        head = bytearray()
        for data, _ in self._chunks(0, None, size):
            head += data
            if len(head) >= size:
                break
        return bytes(head)

    def blocks(
        self, start: int, stop: int | None, size: int, last_end: Callable[[bytes], int], skipped_lines: int = 0
    ) -> Iterator[Text]:
        """`last_end` finds the end of the last whole record in bytes that start with a record, or gives 0."""
        rest, offset, line, owed = b"", start or self._mark_bytes, 1, 0
        chunks = self._chunks(start, stop, size)
        for data, consumed in chunks:
            owed += consumed
            parts, length = [rest, data], len(data)
            while length < len(rest) and (more := next(chunks, None)):  # doubling keeps a long record linear
                parts.append(more[0])
                length, owed = length + len(more[0]), owed + more[1]
            data = b"".join(parts) if rest else data
            parts.clear()
            more = None
            if line <= skipped_lines:
                lines = data[: last_line_end(data)].splitlines(keepends=True)[: skipped_lines + 1 - line]
                above = sum(map(len, lines))
                data, offset, line = data[above:], offset + above, line + len(lines)
            end = last_end(data) if line > skipped_lines else 0
            data, rest = data[:end], data[end:]  # so that a long record is held only once
            if end:
                yield Text(data, owed, self._line_counter(offset, line), False)
                offset, owed = offset + end, 0
                line += 0 if self.can_seek else count_lines(data)
            if len(rest) > MAX_RECORD_BYTES:
                raise InputError(
                    f"{self.path}, line {self._line_counter(offset, line)()}: the record is longer than "
                    f"{format_size(MAX_RECORD_BYTES)}, the most that one may be",
                    "look there for a quote or bracket that is never closed",
                )
        if rest or owed:
            yield Text(rest if line > skipped_lines else b"", owed, self._line_counter(offset, line), True)

    def _line_counter(self, offset: int, line: int) -> Callable[[], int]:
        return functools.cache(lambda: self._line_at(offset)) if self.can_seek else lambda: line

    def _line_at(self, offset: int) -> int:
        lines = _lines_before(fs.stamp(self.path))
        while (step := len(lines)) <= offset // BLOCK_BYTES:
            lines[step] = lines[step - 1] + self._count((step - 1) * BLOCK_BYTES, step * BLOCK_BYTES)
        step = offset // BLOCK_BYTES
        return 1 + lines[step] + self._count(step * BLOCK_BYTES, offset)

    def _count(self, start: int, stop: int) -> int:
        data = self.read(start, stop + 1)  # a CR LF across the end counts with what follows
        return count_lines(data) - count_lines(data[stop - start :])

    def _chunks(self, start: int, stop: int | None, size: int) -> Iterator[tuple[bytes, int]]:
        """UTF-8 without a byte-order mark, and how many of the file's bytes each chunk took."""
        if self.can_seek:
            stop = self.size if stop is None else stop
            while start < stop:
                end = min(start + size, stop)
                if end < stop:  # a chunk that ends with a record is never copied
                    end += self.read(end, min(end + size // 32, stop)).find(b"\n") + 1
                yield self.read(start or self._mark_bytes, end), end - start
                start = end
            return
        consumed = 0
        with Stream(self.path, in_bulk=size > SAMPLE_BYTES) as stream:
            chunks = iter(functools.partial(stream.read, size), b"")
            for text in chunks if self.encoding == "utf-8" else as_utf8(chunks, self.encoding, self.path):
                yield text if consumed else text.removeprefix(codecs.BOM_UTF8), stream.consumed - consumed
                consumed = stream.consumed

    def recoded(self, data: bytes) -> bytes:
        """Bytes that are not UTF-8, recoded if they read well as cp1252 and the file never claimed otherwise."""
        return data if self._is_declared else from_cp1252(data, self.path) or data


@functools.lru_cache(maxsize=16)
def _lines_before(stamp: fs.Stamp) -> dict[int, int]:
    """The line ends before each multiple of BLOCK_BYTES, filled in as far as errors have needed."""
    return {0: 0}
