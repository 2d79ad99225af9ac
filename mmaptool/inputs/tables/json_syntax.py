"""This module knows how JSON lays out records: where each begins and ends, and what none may hold."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mmaptool.inputs.tables.text_file import count_lines, last_line_end
from mmaptool.schema.hints import shortened

# A record on each line; the items of one array; the members of one object; or values of several lines, one by one.
Style = Literal["lines", "array", "map", "stream"]
BRACKETS = {"array": (b"[", b"]"), "map": (b"{", b"}")}  # around the records, which then have commas between them
KEY_COLUMN, VALUE_COLUMN = b"_key", b"value"  # of a map. The second is for a member that is no object.

MAX_CELLS = 2**23  # in a block; only records whose keys are their own, as a map's are, come to so many

_FILLED_LINE = re.compile(rb"\S[^\r\n]*")
_MEMBER = re.compile(rb'("(?:[^"\\]|\\.)*")(\s*):(\s*)(.*)', re.DOTALL)
_LINE_ENDS_TO_TABS = bytes.maketrans(b"\r\n", b"\t\t")
_CHANGE_OF_DEPTH = np.zeros(256, np.int8)
_CHANGE_OF_DEPTH[list(b"[{")] = 1
_CHANGE_OF_DEPTH[list(b"]}")] = -1


class Marks(NamedTuple):
    """Marks are the brackets and separators of a JSON text that are outside its strings."""

    offsets: NDArray[np.int64]
    characters: NDArray[np.uint8]
    depths: NDArray[np.int32]  # how many brackets are open just past each


def style_of(head: bytes, *, named_lines: bool) -> Style:
    """Tell from its first bytes whether a JSON file is an "array", has "lines", or is a "stream" of longer values.

    That decides where it can be cut between records. `named_lines` is whether its suffix says JSON Lines.
    """
    head = head.lstrip()
    ends = _record_ends(head, "stream")
    first_end = ends[0] if ends else len(head)
    first, rest = head[:first_end], head[first_end:]
    if head.startswith(b"["):
        is_row = bool(rest.strip()) or (named_lines and not re.match(rb"\[\s*[{\]]", head))
        if not is_row:
            return "array"
    # One broken line of JSON Lines must not pass for a value that goes on, so that must be indented or valid.
    is_indented = re.match(rb"[\[{][ \t]*\r?\n", first) or re.match(rb"[^\n]*[,\[{]\r?\n[ \t]", first)
    if is_indented or (b"\n" in first.strip() and _is_json(first)):
        return "stream"
    return "lines"


def _is_json(data: bytes) -> bool:
    try:
        json.loads(data)
    except (RecursionError, ValueError):
        return False
    return True


def last_end(data: bytes, style: Style) -> int:
    """Return the offset just past the last whole JSON record and its separator, or 0, so that a block can end there.

    The brackets around the whole file must have been taken off.
    """
    if style == "lines":
        return last_line_end(data)
    ends = _record_ends(data, style)
    return ends[-1] if ends else 0


def _records(data: bytes, style: Style) -> Iterator[tuple[int, bytes]]:
    """Yield the offset and the text of each record that is not blank, without the white space or comma around it."""
    if style == "lines":
        yield from ((line.start(), line[0].rstrip()) for line in _FILLED_LINE.finditer(data))
        return
    comma_bytes = 1 if style in BRACKETS else 0
    for start, end in pairwise([0, *_record_ends(data, style), len(data) + comma_bytes]):
        stop = end - comma_bytes
        record = data[start:stop].lstrip()
        if record:
            yield stop - len(record), _as_record(record.rstrip()) if style == "map" else record.rstrip()


def _as_record(member: bytes) -> bytes:
    """Rewrite `"id": value`, from an object with a row under each key, as a record that has the key as a column.

    Its line ends are kept, so that errors give the right line.
    """
    found = _MEMBER.fullmatch(member)
    if not found:
        return b"{%b}" % member  # which is refused as it is parsed
    key, before, after, value = found.groups()
    start = b'{"%b":%b%b%b' % (KEY_COLUMN, key, before, after)
    if not value.startswith(b"{"):
        return b'%b,"%b":%b}' % (start, VALUE_COLUMN, value)
    return start + (b"," if value[1:].lstrip() != b"}" else b"") + value[1:]


def numbered_records(data: bytes, style: Style) -> Iterator[tuple[int, bytes]]:
    """Yield each JSON record's line, counted from 0, and its text, so that an error can say where it is."""
    line = counted = 0
    for offset, record in _records(data, style):
        line += count_lines(data[counted:offset])
        counted = offset
        yield line, record


def as_lines(data: bytes, style: Style) -> bytes:
    """Return the records as JSON Lines. A line end inside a string becomes a tab, which is no more valid there."""
    return b"\n".join(record.translate(_LINE_ENDS_TO_TABS) for _, record in _records(data, style))


def count_object_lines(data: bytes) -> int:
    """Return the number of lines, or 0 unless each starts with `{`. Only such text is given to Arrow's parser."""
    text = np.frombuffer(data, np.uint8)
    later_starts = np.flatnonzero(text[:-1] == ord("\n")) + 1
    if data.startswith(b"{") and (text[later_starts] == ord("{")).all():
        return 1 + len(later_starts)
    return 0


def may_hold_surrogates(data: bytes) -> bool:
    """Return whether the text may escape half of a surrogate pair, which neither Arrow nor Python always refuses."""
    if b"\\" not in data:
        return False
    text = np.frombuffer(data, np.uint8)  # Python's own search for three bytes is slow, and holds the GIL.
    escapes = np.flatnonzero(text[:-2] == ord("\\"))
    return bool(np.isin(text[escapes[text[escapes + 1] == ord("u")] + 2], list(b"dD")).any())


def without_repeats(members: list[tuple[str, Any]]) -> dict[str, Any]:
    """Return a JSON object's members as a dict.

    Raise ValueError for a repeated key, whose first value would be lost.
    """
    by_key = dict(members)
    if len(by_key) < len(members):
        counts = Counter(key for key, _ in members)
        repeated = next(key for key, count in counts.items() if count > 1)
        raise ValueError(f"the key {shortened(repeated)!r} is given twice")
    return by_key


def _record_ends(data: bytes, style: Style) -> list[int]:
    """Return the offset just past each top-level comma or line end, which is where JSON records part.

    It serves layouts in which a record may span lines, so that brackets must be counted.
    """
    separator = b"," if style in BRACKETS else b"\n"
    marks = find_marks(data, separator)
    is_between_records = (marks.characters == ord(separator)) & (marks.depths == 0)
    ends: list[int] = (marks.offsets[is_between_records] + 1).tolist()
    return ends


def find_marks(data: bytes, separator: bytes, depth: int = 0) -> Marks:
    """Find the brackets and separators that are outside strings in some JSON, and the depth of nesting at each.

    That shows where records end, far faster than parsing would. The text starts outside a string, with `depth` brackets
    open.
    """
    if b"\\" in data:  # an escaped quote ends no string
        data = data.replace(b"\\\\", b"__").replace(b'\\"', b"__")
    is_mark = bytes(byte in b'"[]{}' + separator for byte in range(256))
    offsets = np.flatnonzero(np.frombuffer(data.translate(is_mark), np.bool_))
    characters = np.frombuffer(data, np.uint8)[offsets]
    is_quote = characters == ord('"')
    is_outside_strings = ~(np.logical_xor.accumulate(is_quote) | is_quote)
    offsets, characters = offsets[is_outside_strings], characters[is_outside_strings]
    return Marks(offsets, characters, depth + np.cumsum(_CHANGE_OF_DEPTH[characters], dtype=np.int32))
