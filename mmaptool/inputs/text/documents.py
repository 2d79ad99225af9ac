"""Plain text. A file is one row, and one that is too large to hold is passed on in pieces."""

from __future__ import annotations

import functools
import itertools
from collections import deque
from collections.abc import Iterator

from mmaptool.files import fs
from mmaptool.inputs.compression import SUFFIXES, Stream
from mmaptool.inputs.encoding import as_utf8, is_prose
from mmaptool.inputs.reader import TASK_BYTES, Block, Description, Input, Outline, Piece, Probe, WholeFileReader
from mmaptool.schema.rows import Records, Request, Typed
from mmaptool.schema.widening import ColumnType
from mmaptool.store.columns import Ragged
from mmaptool.store.schema import FieldSpec
from mmaptool.units import MiB

WHOLE_DOCUMENT_BYTES = 16 * MiB  # a larger one is streamed
_USUAL_COMPRESSION = 5
_CHUNK_BYTES = MiB  # small enough to stay in the CPU's cache from reading to tokenizing

_TYPES = {"text": ColumnType(FieldSpec.text("text"), "a text file")}


class TextReader(WholeFileReader):
    job_memory = 0  # it follows from the files' sizes

    @staticmethod
    def recognises(probe: Probe) -> bool:
        return is_prose(probe.head, probe.suffix)

    def describe(self, item: Input) -> Description:
        return Description([_TYPES["text"].spec], 1)

    def cut(self, item: Input, request: Request) -> Outline:
        expansion = _USUAL_COMPRESSION if fs.suffix(item.path).lower() in SUFFIXES else 1
        held = 0 if item.size > WHOLE_DOCUMENT_BYTES else min(item.size * expansion, WHOLE_DOCUMENT_BYTES)
        return Outline([Piece(item, item.size, 1)], _TYPES, 3 * (2 * _CHUNK_BYTES + held))

    def blocks(self, piece: Piece, request: Request) -> Iterator[Block]:
        path, is_large = piece.item.path, piece.size > WHOLE_DOCUMENT_BYTES
        with Stream(path) as stream:
            chunks = self._chunks(stream)
            start, is_whole = ([], False) if is_large else _read_start(chunks)
            if is_whole or not request.splits_rows:
                text = b"".join(itertools.chain(_drain(start), chunks))
                yield Block(functools.partial(_rows, path, text), piece.size, 1, len(text) * TASK_BYTES // _CHUNK_BYTES)
                return
            if request.whole:
                with Stream(path) as again:
                    deque(self._chunks(again), maxlen=0)
            done = read = 0
            for chunk in itertools.chain(_drain(start), chunks):
                read += len(chunk)
                # The start of a compressed file has been read ahead, and its progress is spread over that much text.
                reached = (
                    stream.consumed
                    if is_large
                    else stream.consumed * min(read, WHOLE_DOCUMENT_BYTES) // WHOLE_DOCUMENT_BYTES
                )
                yield Block(functools.partial(_rows, path, chunk, unfinished=True), reached - done, streamed=True)
                done = reached
            yield Block(functools.partial(_rows, path, b""), max(piece.size - done, 0), streamed=True)

    def _chunks(self, stream: Stream) -> Iterator[bytes]:
        return as_utf8(iter(functools.partial(stream.read, _CHUNK_BYTES), b""), self.options.encoding, stream.path)


READER = TextReader


def _rows(path: str, text: bytes, *, unfinished: bool = False) -> Records:
    return Records(
        1, (), {"text": Typed(_TYPES["text"], Ragged.from_bytes([text]))}, lambda _: path, unfinished=unfinished
    )


def _read_start(chunks: Iterator[bytes]) -> tuple[list[bytes], bool]:
    """As much as a whole document may be, and whether that was all."""
    start = []
    for chunk in chunks:
        start.append(chunk)
        if sum(map(len, start)) > WHOLE_DOCUMENT_BYTES:
            return start, False
    return start, True


def _drain(chunks: list[bytes]) -> Iterator[bytes]:
    while chunks:
        yield chunks.pop(0)
