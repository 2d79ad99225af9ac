"""JSON Lines, JSON arrays, and JSON objects one after another."""

from __future__ import annotations

import functools
import re
import warnings
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Any

from mmaptool.errors import DamagedError
from mmaptool.files import fs
from mmaptool.inputs.compression import inner_suffix
from mmaptool.inputs.encoding import head_as_text
from mmaptool.inputs.reader import PART_BYTES, Block, Input, Outline, Piece, Probe
from mmaptool.inputs.registry import format_named
from mmaptool.inputs.tables import TableReader, json_syntax
from mmaptool.inputs.tables.json_document import JsonDocument, JsonExcerpt, JsonMember, read_document
from mmaptool.inputs.tables.text_file import SAMPLE_BYTES, TextFile, last_line_end
from mmaptool.schema.picks import mentioned
from mmaptool.schema.rows import Request
from mmaptool.units import MiB

BLOCK_BYTES = 1 * MiB  # as Python objects, it takes up to 30 times as much
_OBJECT = rb'\s*(?:\[\s*)?\{\s*"(?:[^"\\\n]|\\.)*"\s*:'
_NUMBERS = rb"\s*\[[\s\[]*-?\d[-+.eE\d]*\s*,[-+.eE\d\s,\[\]]*\Z"


class JsonReader(TableReader):
    """A piece is a range of bytes."""

    columns_vary = True
    job_memory = 32 * MiB

    @staticmethod
    def recognises(probe: Probe) -> bool:
        text = head_as_text(probe.head)
        return bool(
            text
            and (probe.suffix in format_named("json").suffixes or re.match(_OBJECT, text) or re.match(_NUMBERS, text))
        )

    def _open(self, item: Input) -> tuple[TextFile, json_syntax.Style]:
        file = TextFile(item.path, self.options.encoding)
        head = b"".join(file.head(SAMPLE_BYTES).splitlines(keepends=True)[self.options.skip_rows :])
        named_lines = inner_suffix(item.path) in (".jsonl", ".ndjson")
        style = json_syntax.style_of(head, named_lines=named_lines)
        may_be_one = head.lstrip().startswith(b"{") and not (
            self.options.skip_rows or (named_lines and style == "lines")
        )
        document = read_document(item.path, self.options.encoding, fs.stamp(item.path)) if may_be_one else None
        if document is None:
            return file, style
        if member := self._records_in(document):
            return JsonExcerpt(item.path, self.options.encoding, member), "array"
        return file, "stream"

    def _records_in(self, document: JsonDocument) -> JsonMember | None:
        """The list that holds the rows, unless the object is one row, as where each sample has a file."""
        others = {member.key for member in document.members if not member.holds_records}
        picked = {key for name in mentioned(self.options.field) for key in (name, name.partition(".")[0])}
        is_chat = self.options.chat and any(member.key in ("messages", "prompt") for member in document.members)
        if is_chat or (len(self.among) > 1 and others & picked):
            return None
        member = document.records()
        if member and others:
            warnings.warn(f"the rows are the records in {member.key!r}; the keys beside it are left out", stacklevel=1)
        if not member and len(self.among) == 1 and all(each.opening[:1] in b"[{" for each in document.members):
            warnings.warn(
                f"{document.path} is one JSON object, with the keys {document.keys}, and becomes one row; "
                "if it holds many, save them as a list of records, or with a record on each line",
                stacklevel=1,
            )
        return member

    def details(self, item: Input) -> dict[str, Any]:
        return {"records": self._open(item)[1]}

    def cut(self, item: Input, request: Request) -> Outline:
        cuts = []
        if item.size > PART_BYTES:
            file, style = self._open(item)
            starts = (
                range(PART_BYTES - SAMPLE_BYTES, item.size - SAMPLE_BYTES, PART_BYTES)
                if file.can_seek and style == "lines"
                else ()
            )
            cuts = [start + end for start in starts if (end := last_line_end(file.read(start, start + SAMPLE_BYTES)))]
        return Outline(
            [Piece(item, stop - start, None, start, stop) for start, stop in pairwise([0, *cuts, item.size])]
        )

    def table_blocks(self, piece: Piece, request: Request) -> Iterator[Block]:
        from mmaptool.inputs.tables.json_parser import (
            JsonParser,  # it loads pyarrow, which knowing a file does not need
        )

        file, style = self._open(piece.item)
        parser, is_first, is_closed = JsonParser(file.path, style, request), True, style != "array"

        def opened(data: bytes) -> bytes:
            return data.replace(b"[", b" ", 1) if style == "array" and is_first else data

        size, above = SAMPLE_BYTES if request.sample else BLOCK_BYTES, 0 if piece.start else self.options.skip_rows or 0
        for text in file.blocks(
            piece.start, piece.stop, size, lambda data: json_syntax.last_end(opened(data), style), above
        ):
            parser.claim(text)
            data = opened(text.data)
            if text.is_last and not is_closed and data.rstrip().endswith(b"]"):
                data, is_closed = data.rstrip()[:-1], True
            is_first = False
            yield Block(functools.partial(parser.parse, replace(text, data=data)), text.size)
        if not is_closed:
            raise DamagedError(f"{file.path} ends before its array is closed", "fetch or export it again")


READER = JsonReader
