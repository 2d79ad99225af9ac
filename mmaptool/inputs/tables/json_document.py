"""A JSON file that is one object: which list in it holds the records, or else what shape it has."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mmaptool.errors import InputError
from mmaptool.files import fs
from mmaptool.inputs.tables.json_syntax import marks_outside_strings
from mmaptool.inputs.tables.text_file import MAX_RECORD_BYTES, SAMPLE_BYTES, TextFile
from mmaptool.units import format_size

_MOST_MEMBERS = 1000  # beyond them it is a map, which no wrapper of a list is
_KEYS_SHOWN = 8
_KEY = re.compile(rb'\s*("(?:[^"\\]|\\.)*")\s*:\s*(\[\s*\{|\{\s*"[0-9]+"|.)', re.DOTALL)
_BLANKS = bytes(byte if byte in b"\r\n" else ord(" ") for byte in range(256))


class JsonMember(NamedTuple):
    key: str
    opening: bytes  # of its value: `[{` for records, `{"0"` for numbered members, or else one character
    start: int  # of its value, in the text as UTF-8
    stop: int

    @property
    def holds_records(self) -> bool:
        return self.opening.startswith(b"[") and self.opening.endswith(b"{")


@dataclass(frozen=True)
class JsonDocument:
    path: str
    members: tuple[JsonMember, ...]
    size: int

    @property
    def keys(self) -> str:
        shown = ", ".join(member.key for member in self.members[:_KEYS_SHOWN])
        return shown + ", ..." * (len(self.members) > _KEYS_SHOWN)

    def records(self) -> JsonMember | None:
        """The member that holds them, or None if the object is itself one record."""
        lists = [member for member in self.members if member.holds_records]
        if len(lists) == 1 and len(self.members) < _MOST_MEMBERS:
            return lists[0]
        if lists:
            raise self._refusal(
                "with several lists of records",
                f"save the one that you want as a file of its own, as with: jq '.[{json.dumps(lists[0].key)}]'",
            )
        if orient := self._pandas_orient():
            raise self._refusal(
                f"laid out as pandas' orient={orient!r}",
                f'read it with pandas.read_json(FILE, orient="{orient}"), and save it with '
                'to_json(NEW, orient="records", lines=True)',
            )
        if self.size > MAX_RECORD_BYTES:
            raise self._refusal(
                f"with no list of records, and longer than the {format_size(MAX_RECORD_BYTES)} that one record may be",
                "save it with a record on each line, as jq -c '.[]' does for an object of records",
            )
        return None

    def _pandas_orient(self) -> str | None:
        if {"columns", "data"} <= {member.key for member in self.members} <= {"columns", "index", "data"}:
            return "split"
        if not all(member.opening.startswith(b"{") for member in self.members):
            return None
        if all(len(member.opening) > 1 for member in self.members):
            return "columns"
        return "index" if all(member.key.isdecimal() for member in self.members) else None

    def _refusal(self, shape: str, hint: str) -> InputError:
        return InputError(f"{self.path} is one JSON object {shape}; its keys are {self.keys}", hint)


@functools.lru_cache(maxsize=16)
def read_document(path: str, encoding: str | None, stamp: fs.Stamp) -> JsonDocument | None:
    """None if it is anything but one whole object. Of JSON Lines, only the first record is read."""
    members: list[JsonMember] = []
    offset = depth = 0
    blocks = (text.data for text in TextFile(path, encoding).blocks(0, None, SAMPLE_BYTES, _last_comma))
    for data in blocks:
        places, marks, depths = marks_outside_strings(data, b",", depth)
        closed = np.flatnonzero(depths <= 0)
        count = closed[0] + 1 if len(closed) else len(places)
        is_edge = (depths[:count] == 1) & np.isin(marks[:count], list(b"{,")) | (depths[:count] == 0)
        for edge in [-1] * (depth == 1) + places[:count][is_edge][:_MOST_MEMBERS].tolist():
            if members and not members[-1].stop:
                members[-1] = members[-1]._replace(stop=offset + edge)
            found = _KEY.match(data, edge + 1)
            if found and len(members) < _MOST_MEMBERS:
                members.append(
                    JsonMember(found[1][1:-1].decode(errors="replace"), found[2], offset + found.start(2), 0)
                )
        if len(closed):
            end = int(places[closed[0]]) + 1
            is_alone = members and not data[end:].strip() and not any(rest.strip() for rest in blocks)
            return JsonDocument(path, tuple(members), offset + end) if is_alone else None
        offset, depth = offset + len(data), int(depths[-1]) if len(depths) else depth
    return None


def _last_comma(data: bytes) -> int:
    places, marks, _ = marks_outside_strings(data, b",")
    commas = places[marks == ord(",")]
    return int(commas[-1]) + 1 if len(commas) else 0


class JsonExcerpt(TextFile):
    """A file with all but one member's value blanked out. Its lines keep their numbers."""

    def __init__(self, path: str, encoding: str | None, member: JsonMember) -> None:
        super().__init__(path, encoding)
        self._member = member

    def _chunks(self, start: int, stop: int | None, size: int) -> Iterator[tuple[bytes, int]]:
        offset = 0
        for data, consumed in super()._chunks(start, stop, size):
            first, last = (max(0, edge - offset) for edge in (self._member.start, self._member.stop))
            offset += len(data)
            yield data[:first].translate(_BLANKS) + data[first:last], consumed
