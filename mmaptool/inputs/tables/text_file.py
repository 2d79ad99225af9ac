"""This module reads a text file as blocks of UTF-8 that end where a record does, whatever its compression."""

from __future__ import annotations

import codecs
import functools
import itertools
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from mmaptool.errors import InputError
from mmaptool.files import fs
from mmaptool.inputs.content import JUDGED_LINES, Stream, as_utf8, encoding_of, guess_encoding
from mmaptool.inputs.options import ReadOptions
from mmaptool.inputs.reader import Piece
from mmaptool.schema.rows import NeedsMemory, Request
from mmaptool.units import KiB, MiB, format_size

MAX_RECORD_BYTES = 32 * MiB  # a job holds a record several times over; the longest novels take 10 MiB
BLOCK_BYTES = 2 * MiB  # what a block parses into, up to 8 bytes for every 2 of text, should stay near the CPU
LONG_BYTES = 3 * MiB  # no block is so long unless a record is
SAMPLE_BYTES = 64 * KiB
WINDOW_BYTES = 256 * KiB  # that stay in the CPU's cache while several of numpy's comparisons pass over them
REMEMBERED_FILES = 10_000  # for so many, a reader keeps what it found out about how they are written

_PEEK_BYTES = 4 * KiB
_FEW_LINES = 10  # So few never reach as far as a cut, and counting lines takes time.
_LINE_END = re.compile(rb"\r\n?|\n")
_IS_ALPHANUMERIC = np.array([bytes([byte]).isalnum() for byte in range(256)])


def count_lines(data: bytes) -> int:
    """Return the number of line ends, be they LF, CR or CR LF."""
    feeds = data.count(b"\n")
    if b"\r" not in data:
        return feeds
    return feeds + data.count(b"\r") - data.count(b"\r\n")


def last_line_end(data: bytes, stop: int | None = None) -> int:
    """Return the offset just past the last line end, or 0. A final CR does not count, as its LF may be yet to come."""
    stop = len(data) if stop is None else stop
    last_feed = data.rfind(b"\n", 0, stop)
    last_return = data.rfind(b"\r", last_feed + 1, max(0, stop - 1))
    return max(last_feed, last_return) + 1


def after_lines(data: bytes, count: int) -> bytes:
    """Return the text below its first `count` lines."""
    ends = [match.end() for match in itertools.islice(_LINE_END.finditer(data), count)]
    return data[max(ends, default=0) :] if len(ends) == count else b""


def may_hold_minus_zero(data: bytes, decimal_mark: str = ".") -> bool:
    """Return whether the text may hold the integer -0.

    Parsed as an integer it loses its sign, which a float keeps. So its column cannot be turned into floats afterwards.
    """
    text = np.frombuffer(data, np.uint8)
    for start in range(0, len(text), WINDOW_BYTES):
        window = text[start : start + WINDOW_BYTES + 2]
        found = (window[:-2] == ord("-")) & (window[1:-1] == ord("0")) & (window[2:] != ord(decimal_mark))
        found[1:] &= window[:-3] - np.uint8(ord("0")) > 9  # Dates have a digit before their dashes.
        if not found.any():
            continue
        signs = start + np.flatnonzero(found)
        before, after = text[signs - 1], text[signs + 2]
        follows_word = (signs > 0) & _IS_ALPHANUMERIC[before]  # as in 2024-01-31 and 1e-05
        is_not_zero = (after >= ord("1")) & (after <= ord("9"))
        if not (follows_word | is_not_zero).all():
            return True
    return data.endswith(b"-0")


class Position(NamedTuple):
    """A Position says where a block of text lies in its file."""

    path: str
    size: int  # of the file's own bytes that the block took
    first_line: Callable[[], int]  # counted only when an error needs it
    is_last: bool  # of the range that was asked for

    def name_line(self, line: int) -> str:
        """Return "a.csv, line 12" for a line of the block, counted from 0."""
        return f"{self.path}, line {self.first_line() + line}"


def claim_memory(data: bytes, position: Position, request: Request, memory_for: Callable[[bytes], int]) -> None:
    """Raise NeedsMemory if the block has a long record, and parsing it takes more memory than a job is allowed.

    The conversion then starts again with fewer jobs, and more memory for each.
    """
    if len(data) <= LONG_BYTES or request.record_memory is None:
        return
    needed = memory_for(data)
    if needed > request.record_memory:
        place = f"{position.path}, from line {position.first_line()}"
        raise NeedsMemory(f"{place}: a record of about {format_size(len(data))}", needed)


class TextFile:
    """A TextFile gives a file's text as UTF-8. If the file is taken for UTF-8, its bytes are passed on unchecked."""

    def __init__(self, path: str, encoding: str | None) -> None:
        """Peek at a text file's first bytes, to learn its compression, any byte order mark, and its encoding."""
        self.path = path
        self.size = fs.size(path)
        with Stream(path) as stream:
            head = stream.read(_PEEK_BYTES)
        self._is_compressed = stream.compression is not None
        self._mark_bytes = len(codecs.BOM_UTF8) if head.startswith(codecs.BOM_UTF8) else 0
        self.encoding = encoding_of(head, encoding)
        self.is_encoding_sure = bool(encoding or self._mark_bytes) or self.encoding != "utf-8"

    @property
    def can_seek(self) -> bool:
        """Return whether offsets in the text are offsets in the file, so that it can be read from anywhere."""
        return self.encoding == "utf-8" and not self._is_compressed

    def likely_encoding(self) -> str | None:
        """Return "utf-8" if the file's first lines beyond ASCII are that, wherever they are, and else a guess."""
        return _likely_encoding(self.path, fs.stamp(self.path))

    def read(self, start: int, stop: int) -> bytes:
        """Return a range of the file's own bytes."""
        with fs.open(self.path, buffered=False) as file:
            file.seek(start)
            return file.read(stop - start)

    def head(self, size: int) -> bytes:
        """Return at least the first `size` bytes of the text, or all of it if it is shorter."""
        head = bytearray()
        for data, _ in self._chunks(0, None, size):
            head += data
            if len(head) >= size:
                break
        return bytes(head)

    def blocks(
        self, start: int, stop: int | None, size: int, last_end: Callable[[bytes], int], skipped_lines: int = 0
    ) -> Iterator[tuple[bytes, Position]]:
        """Yield a range of the file's text in blocks of about `size` bytes that end with a record, to be parsed apart.

        `last_end` is given text that starts with a record, and returns the end of the last whole one, or 0.
        """
        rest = b""  # the start of a record that the next chunk goes on with
        offset, line = start or self._mark_bytes, 1
        unreported = 0  # bytes of the file that are in no block's size yet
        blank_bytes = 0  # of the latest blocks, if they are nothing but white space
        chunks = self._chunks(start, stop, size)
        for data, consumed in chunks:
            unreported += consumed
            if rest:
                data, consumed = _joined(rest, data, chunks)
                unreported += consumed
            if line <= skipped_lines:
                skipped = data[: last_line_end(data)].splitlines(keepends=True)[: skipped_lines + 1 - line]
                skipped_bytes = sum(map(len, skipped))
                data, offset, line = data[skipped_bytes:], offset + skipped_bytes, line + len(skipped)
            end = last_end(data) if line > skipped_lines else 0
            data, rest = data[:end], data[end:]  # so that a long record is held only once
            blank_bytes = blank_bytes + len(data) if data.isspace() else 0
            if blank_bytes > MAX_RECORD_BYTES:
                raise too_many_empty_lines(self.path)
            if data:
                yield data, self._position(unreported, offset, line, is_last=False)
                offset, unreported = offset + end, 0
                if not self.can_seek:
                    line += count_lines(data)
            if len(rest) > MAX_RECORD_BYTES:
                raise InputError(
                    f"{self._position(0, offset, line, is_last=False).name_line(0)}: the record is longer than "
                    f"{format_size(MAX_RECORD_BYTES)}, the most that one may be",
                    "look there for a quote or bracket that is never closed",
                )
        if rest or unreported:
            last_record = rest if line > skipped_lines else b""
            yield last_record, self._position(unreported, offset, line, is_last=True)

    def starts_record(self, offset: int, last_end: Callable[[bytes], int]) -> bool:
        """Return whether the text before an offset in the decompressed bytes is whole records.

        If a file has grown since it was converted, only then can an append carry on from its old end.
        """
        try:
            tails = deque(self.blocks(0, offset, BLOCK_BYTES, last_end), maxlen=1)
        except InputError:  # as when the offset splits a character
            return False
        tail = tails[0][0] if tails else b""
        if last_end(tail + b"\n") <= len(tail):
            return False
        if not tail or tail.endswith((b"\n", b"\r")):
            return True
        character_bytes = len("ab".encode(self.encoding)) - len("a".encode(self.encoding))
        with Stream(self.path, in_bulk=True) as stream:
            deque(_read_up_to(stream, offset, BLOCK_BYTES), maxlen=0)
            return stream.read(character_bytes).replace(b"\0", b"") in (b"", b"\n", b"\r")

    def beginning(self, piece: Piece, lines_above: int) -> tuple[int, int]:
        """Return where reading a piece must begin, as the `start` and `skipped_lines` for `blocks`.

        The first piece skips the `lines_above` the file's first row, such as a header. In a file that has grown, it
        also skips the rows before `Input.start`, which are converted already.
        """
        offset = piece.item.start
        if piece.start > offset:
            return piece.start, 0
        if not offset:
            return 0, lines_above
        if not self.can_seek:
            blocks = self.blocks(0, offset, BLOCK_BYTES, last_line_end)
            return 0, max(lines_above, sum(len(data.splitlines()) for data, _ in blocks))
        # The offset may come before or within the line end of the last row that is left out.
        line_end = _LINE_END.search(self.read(offset - 1, offset + 2))
        if line_end:
            offset += line_end.end() - 1
        is_above_rows = lines_above and self._line_at(offset) <= lines_above
        return (0, lines_above) if is_above_rows else (offset, 0)

    def ranges(self, start: int, cuts: Iterable[int], lines_above: int) -> Iterator[tuple[int, int]]:
        """Return the byte ranges between some cuts, from `start` to the end of the file, to be read as pieces.

        Cuts among the `lines_above` the first row are dropped, since only the first piece skips those lines.
        """
        if lines_above > _FEW_LINES:
            cuts = itertools.dropwhile(lambda cut: self._line_at(cut) <= lines_above, cuts)
        return itertools.pairwise([start, *cuts, self.size])

    def _position(self, size: int, offset: int, line: int, *, is_last: bool) -> Position:
        """Return where a block lies in the file, for error messages.

        If the file can seek, its lines are counted only when an error needs the number, and `line` is not used.
        """
        if self.can_seek:
            return Position(self.path, size, functools.cache(lambda: self._line_at(offset)), is_last)
        return Position(self.path, size, lambda: line, is_last)

    def _line_at(self, offset: int) -> int:
        """Return the number of the line at an offset. Counts are kept, so that many errors cost only one pass."""
        lines_before = _lines_before_each_block(fs.stamp(self.path))
        block = offset // BLOCK_BYTES
        for earlier in range(len(lines_before) - 1, block):
            start = earlier * BLOCK_BYTES
            lines_before[earlier + 1] = lines_before[earlier] + self._count_lines(start, start + BLOCK_BYTES)
        return 1 + lines_before[block] + self._count_lines(block * BLOCK_BYTES, offset)

    def _count_lines(self, start: int, stop: int) -> int:
        """Return the number of line ends in a range of the file. A CR LF across `stop` counts with what follows."""
        data = self.read(start, stop + 1)
        return count_lines(data) - count_lines(data[stop - start :])

    def _chunks(self, start: int, stop: int | None, size: int) -> Iterator[tuple[bytes, int]]:
        """Yield chunks of UTF-8 without a byte order mark, each with the number of the file's bytes that it took."""
        if self.can_seek:
            return self._chunks_in_range(start, self.size if stop is None else stop, size)
        return self._chunks_from_start(stop, size)

    def _chunks_in_range(self, start: int, stop: int, size: int) -> Iterator[tuple[bytes, int]]:
        """Yield a byte range of an uncompressed UTF-8 file in chunks, each with the number of bytes that it took."""
        while start < stop:
            end = min(start + size, stop)
            if end < stop:  # go on to a nearby line end, since a chunk that ends with a record is never copied
                end += self.read(end, min(end + size // 32, stop)).find(b"\n") + 1
            yield self.read(start or self._mark_bytes, end), end - start
            start = end

    def _chunks_from_start(self, stop: int | None, size: int) -> Iterator[tuple[bytes, int]]:
        """Yield the text of a file that cannot seek, being compressed or not UTF-8, as chunks of UTF-8.

        Each comes with the number of the file's own bytes that it took, for progress.
        """
        consumed = 0
        with Stream(self.path, in_bulk=size > SAMPLE_BYTES) as stream:
            chunks = _read_up_to(stream, stop, size)
            if self.encoding != "utf-8":
                chunks = as_utf8(chunks, self.encoding, self.path)
            for text in chunks:
                if not consumed:
                    text = text.removeprefix(codecs.BOM_UTF8)
                yield text, stream.consumed - consumed
                consumed = stream.consumed


def too_many_empty_lines(path: str) -> InputError:
    return InputError(f"{path} has over {format_size(MAX_RECORD_BYTES)} of empty lines in a row", "take them out")


def encoding_for(path: str, options: ReadOptions) -> str | None:
    """Return the encoding to read a file in: --encoding, or else the one given for the dataset that it joins.

    The dataset's is not applied to a file that is plainly Unicode. None leaves it to be detected.
    """
    earlier: str | None = options.precedent.options.get("encoding") if options.precedent else None
    if options.encoding or not earlier:
        return options.encoding
    file = TextFile(path, None)
    if encoding_of(b"", earlier).startswith("utf") or file.is_encoding_sure or file.likely_encoding() == "utf-8":
        return None
    return earlier


@functools.lru_cache(maxsize=16)
def _likely_encoding(path: str, stamp: fs.Stamp) -> str | None:
    """Guess a file's encoding from its first lines that are not ASCII, which may lie far from its start.

    The `stamp` is only the key of the cache, so that a file that has changed is read again.
    """
    blocks = (data for data, _ in TextFile(path, None).blocks(0, None, WINDOW_BYTES, last_line_end))
    lines = (line for data in blocks if not data.isascii() for line in data.splitlines() if not line.isascii())
    sample = b""
    for line in itertools.islice(lines, JUDGED_LINES):
        sample += line + b"\n"
        if len(sample) > WINDOW_BYTES:
            break
    try:
        sample.decode()
    except UnicodeDecodeError:
        return guess_encoding(sample)
    return "utf-8"


def _read_up_to(stream: Stream, stop: int | None, size: int) -> Iterator[bytes]:
    """Yield a stream's first `stop` bytes, or all of them, in chunks of `size`."""
    if stop is None:
        return iter(functools.partial(stream.read, size), b"")
    return (stream.read(min(size, stop - start)) for start in range(0, stop, size))


def _joined(rest: bytes, chunk: bytes, chunks: Iterator[tuple[bytes, int]]) -> tuple[bytes, int]:
    """Return an unfinished record joined to the next chunk, and the bytes of the file that any further chunks took.

    Enough chunks are taken to double the record. Otherwise a long one would be copied and searched once for each.
    """
    parts, added, consumed = [rest, chunk], len(chunk), 0
    while added < len(rest):
        further = next(chunks, None)
        if further is None:
            break
        text, size = further
        parts.append(text)
        added += len(text)
        consumed += size
    return b"".join(parts), consumed


@functools.lru_cache(maxsize=16)
def _lines_before_each_block(stamp: fs.Stamp) -> dict[int, int]:
    """Return a file's table of the line ends before each multiple of BLOCK_BYTES, which its callers fill in."""
    return {0: 0}
