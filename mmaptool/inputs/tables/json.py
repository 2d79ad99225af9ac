"""This module reads JSON Lines, JSON arrays, and JSON objects one after another."""

from __future__ import annotations

import contextlib
import functools
import json
import re
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from mmaptool.errors import DamagedError, InputError
from mmaptool.files import fs
from mmaptool.inputs.content import head_as_text, inner_suffix
from mmaptool.inputs.reader import PART_BYTES, Block, Input, Outline, Piece, Probe
from mmaptool.inputs.registry import format_named
from mmaptool.inputs.small_files import JoiningReader
from mmaptool.inputs.tables import json_syntax
from mmaptool.inputs.tables.json_document import JsonDocument, JsonExcerpt, JsonMember, read_document
from mmaptool.inputs.tables.text_file import (
    REMEMBERED_FILES,
    SAMPLE_BYTES,
    TextFile,
    after_lines,
    encoding_for,
    last_line_end,
)
from mmaptool.schema.hints import shortened
from mmaptool.schema.picks import mentioned
from mmaptool.schema.rows import Locate, Records, Request
from mmaptool.store.schema import FieldSpec
from mmaptool.units import MiB

BLOCK_BYTES = 1 * MiB  # as Python objects, it takes up to 30 times as much
_LINES_SUFFIXES = (".jsonl", ".ndjson")
_START_OF_OBJECT = rb'\s*(?:\[\s*)?\{\s*"(?:[^"\\\n]|\\.)*"\s*:'
_LISTS_OF_NUMBERS = rb"\s*\[[\s\[]*-?\d[-+.eE\d]*\s*,[-+.eE\d\s,\[\]]*\Z"


class _Layout(NamedTuple):
    """A _Layout says where a JSON file has its records."""

    style: json_syntax.Style
    encoding: str
    lines_above: int = 0
    member: JsonMember | None = None  # the list that holds them, if the file is one object
    note: str | None = None  # a judgement that the user should hear of


class JsonReader(JoiningReader):
    """A JsonReader cuts JSON Lines at line ends, and reads any other JSON in order. A piece is a range of bytes."""

    columns_vary = True
    job_memory = 32 * MiB

    @staticmethod
    def recognises(probe: Probe) -> bool:
        """Return whether a file is JSON records: by its suffix, or else by how its text starts."""
        text = head_as_text(probe.head)
        if not text:
            return False
        if probe.suffix in format_named("json").suffixes:
            return True
        return bool(re.match(_START_OF_OBJECT, text) or re.match(_LISTS_OF_NUMBERS, text))

    def conventions(self, item: Input) -> dict[str, Any]:
        """Return, as JSON, how an input is read."""
        layout = self._layout(item.path)
        return {"records": layout.style, "encoding": layout.encoding}

    def details(self, item: Input) -> dict[str, Any]:
        return {"records": self._layout(item.path).style}

    def changed_since(self, revision: int, fields: Sequence[FieldSpec]) -> str | None:
        """Return how a JSON input is now read otherwise than by the release that made `fields`, or None if it is not.

        Such a dataset is not up to date, and must not be appended to.
        """
        item = next(item for item in self.inputs if item.format.name == "json")
        has_keys = any(spec.name == json_syntax.KEY_COLUMN.decode() for spec in fields)
        with contextlib.suppress(InputError):  # The error is met again if that input is read.
            if self._layout(item.path).style == "map" and not has_keys:
                return f"each member of the object in {item.path} is now a row"
        return super().changed_since(revision, fields)

    def can_start_at(self, item: Input, offset: int) -> bool:
        style = self._layout(item.path).style
        last_end = functools.partial(json_syntax.last_end, style=style)
        return style not in json_syntax.BRACKETS and self._file(item.path).starts_record(offset, last_end)

    def cut(self, item: Input, request: Request) -> Outline:
        """Cut a large JSON Lines file at line ends, so that its pieces can be parsed in parallel.

        Any other layout, and a file that cannot seek, stays in one piece.
        """
        if item.size <= PART_BYTES or self._layout(item.path).style != "lines":
            return super().cut(item, request)
        file = self._file(item.path)
        if not file.can_seek:
            return super().cut(item, request)
        ranges = file.ranges(
            item.start, _line_ends_between_parts(file, item.start), self._layout(item.path).lines_above
        )
        return Outline([Piece(item, stop - start, None, start, stop) for start, stop in ranges])

    def table_blocks(self, piece: Piece, request: Request) -> Iterator[Block]:
        """Yield a piece of a JSON file as blocks of whole records, each to be parsed later, on a worker thread.

        The brackets around an array of records are taken off, so that each block can be parsed on its own.
        """
        # It loads pyarrow, which recognising a file does not need.
        from mmaptool.inputs.tables.json_parser import JsonParser

        path, encoding = piece.item.path, encoding_for(piece.item.path, self.options)
        layout = self._layout(path)
        file = JsonExcerpt(path, encoding, layout.member) if layout.member else TextFile(path, encoding)
        parser = JsonParser(layout.style, request)
        opening, closing = json_syntax.BRACKETS.get(layout.style, (b"", b""))
        awaits_opening = awaits_closing = bool(opening)

        def without_opening(data: bytes) -> bytes:
            return data.replace(opening, b" ", 1) if awaits_opening else data

        def last_end(data: bytes) -> int:
            return json_syntax.last_end(without_opening(data), layout.style)

        block_bytes = SAMPLE_BYTES if request.sample else BLOCK_BYTES
        start, lines_above = file.beginning(piece, layout.lines_above)
        for data, position in file.blocks(start, piece.stop, block_bytes, last_end, lines_above):
            parser.claim_memory(data, position)
            data, awaits_opening = without_opening(data), False
            if awaits_closing and position.is_last and data.rstrip().endswith(closing):
                data, awaits_closing = data.rstrip()[:-1], False
            yield Block(functools.partial(parser.parse, data, position), position.size)
        if awaits_closing:
            raise DamagedError(f"{path} ends before its array is closed", "fetch or export it again")

    def may_join(self, piece: Piece) -> bool:
        earlier = self.options.precedent.options if self.options.precedent else {}
        reads_otherwise = any(earlier.get(name) or getattr(self.options, name) for name in ("encoding", "skip_rows"))
        return super().may_join(piece) and piece.item.path.endswith(_LINES_SUFFIXES) and not reads_otherwise

    def lines_to_join(self, text: bytes, request: Request) -> bytes:
        """Return JSON Lines, unless their first record lacks a picked key: a whole file that does is an error."""
        if self.options.takes_all:
            return text if text.startswith(b"{") else b""
        wanted = {name.partition(".")[0] for name in request.columns or ()}
        first_line = text[: text.index(b"\n")]
        has_members = all(b'"%b"' % name.rpartition(".")[2].encode() in first_line for name in request.columns or ())
        return text if wanted and has_members and wanted <= _keys_of_first_line(first_line) else b""

    def parse_joined(self, lines: bytes, request: Request, locate: Locate) -> Records | None:
        from mmaptool.inputs.tables.json_parser import JsonParser  # It loads pyarrow.

        return JsonParser("lines", request).parse_if_regular(lines, locate)

    def _file(self, path: str) -> TextFile:
        return TextFile(path, encoding_for(path, self.options))

    def _layout(self, path: str) -> _Layout:
        """Return a file's layout, which is remembered, and warn of whatever is doubtful about it."""
        layout = self._known_layouts.get(path) or self._find_layout(path)
        if len(self._known_layouts) < REMEMBERED_FILES:
            self._known_layouts[path] = layout
        if layout.note:
            warnings.warn(layout.note, stacklevel=1)
        return layout

    @functools.cached_property
    def _known_layouts(self) -> dict[str, _Layout]:
        return {}

    def _find_layout(self, path: str) -> _Layout:
        """Work out where a JSON file's rows are: its lines, an array, the members of one object, or a list inside it.

        A file that is one object is the hard case, since it may be one row or hold many. The options and the other
        inputs help to tell.
        """
        file = self._file(path)
        head = file.head(SAMPLE_BYTES)
        lines_above = self._lines_above(head)
        head = after_lines(head, lines_above)
        named_lines = inner_suffix(path) in _LINES_SUFFIXES
        style = json_syntax.style_of(head, named_lines=named_lines)
        is_surely_lines = named_lines and style == "lines"
        if is_surely_lines or lines_above or not head.lstrip().startswith(b"{"):
            return _Layout(style, file.encoding, lines_above)
        document = self._document(path)
        if document is None:
            return _Layout(style, file.encoding)
        if self._is_one_row(document):
            return _Layout("stream", file.encoding)
        if not self._has_keys_of_other_rows(document) and document.is_map(encoding_for(path, self.options)):
            return _Layout("map", file.encoding)
        member = document.list_of_records()
        if not member:
            if len(self.among) == 1 and not (named_lines or self.options.precedent):
                document.refuse_columns()
            return _Layout("stream", file.encoding)
        note = f"the rows are the records in {shortened(member.key)!r}; the keys beside it are left out"
        return _Layout("array", file.encoding, 0, member, note if len(document.members) > 1 else None)

    def _document(self, path: str) -> JsonDocument | None:
        return read_document(path, encoding_for(path, self.options), fs.stamp(path))

    def _lines_above(self, head: bytes) -> int:
        """Return how many lines to skip at the top of a file: --skip-rows, or that of the dataset that it joins.

        The dataset's is not applied if the file starts with a record like those below, which would be lost.
        """
        if self.options.skip_rows is not None or not self.options.precedent:
            return self.options.skip_rows or 0
        count: int = self.options.precedent.options.get("skip_rows", 0)
        if not count or head.lstrip().startswith(b"["):
            return 0
        first, below = _keys_of_first_line(head), _keys_of_first_line(after_lines(head, count))
        return 0 if first and (first & below or not below) else count

    def _is_one_row(self, document: JsonDocument) -> bool:
        """Return whether a file that is one JSON object is a single row, and no container of many rows.

        It is if it is a conversation for --chat, or if it is one of several inputs and --field names one of its keys,
        as where each sample has a file of its own.
        """
        if self.options.chat and any(member.key in ("messages", "prompt") for member in document.members):
            return True
        plain_keys = {member.key for member in document.members if not member.holds_records}
        return len(self.among) > 1 and bool(plain_keys & self._picked_keys)

    @functools.cached_property
    def _picked_keys(self) -> set[str]:
        """Return the keys of a record that --field names."""
        return {key for name in mentioned(self.options.field) for key in (name, name.partition(".")[0])}

    def _has_keys_of_other_rows(self, document: JsonDocument) -> bool:
        """Return whether a JSON object's keys are names of columns, and not ids that each lead to a row.

        They are if --field names one, if another input has the same keys, or if the dataset that it joins was read so.
        """
        keys = {member.key for member in document.members}
        precedent = self.options.precedent
        earlier = precedent.conventions("json").get("records") if precedent else None
        if earlier or keys & self._picked_keys:
            return earlier != "map"
        others = (item.path for item in self.among if item.format.name == "json" and item.path != document.path)
        other = next(map(self._document, others), None)
        return other is not None and keys == {member.key for member in other.members}


def _keys_of_first_line(text: bytes) -> set[str]:
    """Return the keys of the JSON object on the first line, or none, which tells a record from a title."""
    try:
        record = json.loads(text.partition(b"\n")[0])
    except (RecursionError, ValueError):
        return set()
    return set(record) if isinstance(record, dict) else set()


def _line_ends_between_parts(file: TextFile, offset: int) -> Iterator[int]:
    """Yield the offsets at which to cut a JSON Lines file for parallel reading: a line end about every PART_BYTES."""
    for target in range(offset + PART_BYTES, file.size, PART_BYTES):
        start = target - SAMPLE_BYTES
        end = last_line_end(file.read(start, target))
        if end:
            yield start + end


READER = JsonReader
