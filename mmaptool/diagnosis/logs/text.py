"""The reading of a log, however it is compressed, encoded and decorated, into blocks and rows of plain text."""

from __future__ import annotations

import codecs
import io
import itertools
import json
import re
import warnings
from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from mmaptool.errors import DamagedError, InputError
from mmaptool.inputs.content import Stream, encoding_of
from mmaptool.shell import quoted_path
from mmaptool.units import KiB, format_size

_BLOCK = 128 * KiB
# A longer line is treated as if it had been wrapped, which bounds the work for each match.
_LONGEST_ROW = 2000
_LINE_END_BLOCKS = 4  # are searched at each end of an enormous line

# Colour and cursor codes, also as CI systems and syslog spell them, and the NULs that a crash leaves.
_ESCAPES = ("\x1b", "\ufffd[", "^[", "#033", "\0")
_ESCAPE = re.compile(r"(?:\x1b|\ufffd|\^\[|#033)\[[\d;?]{0,40}[A-Za-z]|\x1b\][^\x07\x1b\n]{0,300}(?:\x07|\x1b\\)|\0+")

_TIME = r"\d\d:\d\d:\d\d(?:[.,]\d+)?(?:Z|[+-]\d\d:?\d\d)?"
_PREFIX = re.compile(
    rf"""(?:(?:
        \s{{0,3}}(?P<task>\d{{1,5}}):(?=\s)                          # srun --label
      | \[(?!Err|WinE|enforce)[^][]{{1,80}}\](?:<std\w+>)?:?         # [rank0]:, [12:00:00], mpirun's [1,0]<stderr>:
      | \([\w.-]{{1,60}}\ pid=[^)]{{1,60}}\)                         # Ray and vLLM
      | (?:\d{{4}}[-/]\d\d[-/]\d\d[T\ ]|[A-Z][a-z]{{2}}\ +\d+\ |\d\d-\d\d\ )?{_TIME}:?
      | std(?:out|err)\ [FP](?=\ )                                   # Kubernetes
      | (?:INFO|DEBUG|ERROR|WARN(?:ING)?)(?=\ )
      | [\w.-]{{1,40}}\ +\|(?=\ ) | [|│-](?=\ )                      # docker compose, separators, rich's boxes
    )\ ?){{0,8}}""",
    re.VERBOSE,
)
_RANK = re.compile(r"(?:rank|default|pid=|\[\d+,)\s?(\d+)", re.IGNORECASE)
_JSON_KEYS = ("log", "message", "msg", "MESSAGE", "textPayload")


class LogRow(NamedTuple):
    """A LogRow is what a terminal shows on one line. A progress bar puts many rows on one numbered line of the log."""

    line: int
    prefix: str
    text: str
    rank: str


def read_blocks(stream: io.BufferedReader, path: str | None) -> Iterator[bytes]:
    """Yield a log as UTF-8, a block at a time, so that one of any size is searched in constant memory.

    It is decompressed, the NULs that a crash leaves are removed, and cuts are at line ends where there are any.
    """
    bytes(8 * _BLOCK)  # Once glibc has freed so much at once, it reuses each block's pages, and does not return them.
    chunks, pending = _read_bytes(stream, path), b""
    first = next(chunks, b"")
    chunks, encoding = itertools.chain([first], chunks), encoding_of(first)
    if not encoding.startswith("utf-8"):
        chunks = map(str.encode, codecs.iterdecode(chunks, encoding, "replace"))
    for data in chunks:
        pending += data.removeprefix(codecs.BOM_UTF8)
        if len(pending) >= _BLOCK:
            cut = max(pending.rfind(b"\n"), pending.rfind(b"\r")) + 1 or len(pending)
            yield _without_nuls(pending[:cut])
            pending = pending[cut:]
    yield _without_nuls(pending)


def _without_nuls(block: bytes) -> bytes:
    return block.translate(None, b"\0") if b"\0" in block else block


def as_text(block: bytes) -> str:
    """Return part of a log as plain text, without colour codes. It is slow, so only what may hold an error is given."""
    return _without_escapes(block.decode(errors="replace"))


class LongLines:
    """Searching a line takes far longer than searching as many short ones, so only the ends of an enormous one are."""

    def __init__(self) -> None:
        self._passed_over = 0  # bytes

    def shorten(self, blocks: Iterable[bytes]) -> Iterator[bytes]:
        """Yield a log's blocks, without the middle of any enormous line, which would take too long to search."""
        unbroken = 0
        last: deque[bytes] = deque()
        for block in filter(None, blocks):
            unbroken = 0 if block.endswith((b"\n", b"\r")) else unbroken + 1
            last.append(block)
            if unbroken <= _LINE_END_BLOCKS:
                yield from last
                last.clear()
            elif len(last) > _LINE_END_BLOCKS:
                middle = last.popleft()
                if b" " in middle:  # Without words, as in a notebook's encoded image, there is no message to miss.
                    self._passed_over += len(middle)
        yield from last

    def report(self, path: str | None, *, has_findings: bool) -> None:
        """Warn of what was passed over. Raise InputError if nothing was found, since the failure may lie there."""
        if not self._passed_over:
            return
        cause = f"{format_size(self._passed_over)} in the middle of an enormous line were not searched"
        if not has_findings:
            reading = f"gzip -cdf {quoted_path(path)} | " if path else ""
            raise InputError(
                f"{cause}, and the rest shows no failure", f"wrap it: {reading}fold -w 2000 | mmaptool explain"
            )
        warnings.warn(cause, stacklevel=1)


def _read_bytes(file: io.BufferedReader, path: str | None) -> Iterator[bytes]:
    """Yield the log's decompressed bytes. If it is damaged, yield what comes before the damage, and warn."""
    name = path or "the log"
    if file.peek().startswith(b"PK\3\4"):
        unpacking = f"unzip -p {quoted_path(path or 'LOG')}"
        raise InputError(f"{name} is a zip file", f"unpack it into a pipe: {unpacking} | mmaptool explain")
    try:
        with Stream(name, file) as stream:
            yield from iter(lambda: stream.read1(_BLOCK), b"")
    except DamagedError as error:
        # A job that is killed leaves its compressed log unfinished, and what it did write is still worth reading.
        warnings.warn(f"{name} could be read only in part: {error.__cause__}", stacklevel=2)


def _without_escapes(text: str) -> str:
    """Return text without colour and cursor codes."""
    return _ESCAPE.sub("", text) if any(escape in text for escape in _ESCAPES) else text


def split_rows(text: str, first_line: int) -> list[LogRow]:
    """Split log text into the rows that a terminal would show, with prefixes such as `[rank0]:` or a time set apart.

    A prefix would otherwise break up a message that spans rows. Blank rows are dropped.
    """
    rows = []
    for number, line in enumerate(text.split("\n"), first_line):
        for part in _unquoted(line).splitlines():
            match = _PREFIX.match(part)
            assert match, "every part of the pattern is optional"
            prefix, body = match[0], part[match.end() :].rstrip(" \t│")
            named_rank = _RANK.search(prefix)
            rank = named_rank[1] if named_rank else match["task"] or ""
            for start in range(0, len(body), _LONGEST_ROW):
                rows.append(LogRow(number, prefix, body[start : start + _LONGEST_ROW], rank))
    return rows


def without_prefixes(text: str) -> str:
    """Return the text of all the rows that `split_rows` would give, end to end, in far less time."""
    if '"' in text:
        text = "\n".join(map(_unquoted, text.split("\n")))
    prefixes = filter(None, map(_PREFIX.match, text.splitlines()))
    return "".join([prefix.string[prefix.end() :].rstrip(" \t│") for prefix in prefixes])


def _unquoted(line: str) -> str:
    """Return the text inside a line of a JSON log or a notebook, so that it can be searched as any other log is.

    Any other line is returned as it is.
    """
    if not line.lstrip().startswith(('{"', '"')):
        return line
    try:
        value = json.loads(line.rstrip().removesuffix(","))
    except (ValueError, RecursionError):
        return line
    if isinstance(value, dict):
        # The message comes last, next to the one on the following line. A traceback may be under any other key.
        message = [value[key] for key in _JSON_KEYS if isinstance(value.get(key), str)]
        others = [text for text in value.values() if isinstance(text, str) and " " in text and text not in message]
        value = "\n".join(others + message) if message else line
    return _without_escapes(value)
