"""The file of --vocabulary, which has an id on each line, as a compact index from ids to their line numbers."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from mmaptool.errors import InputError
from mmaptool.files import fs
from mmaptool.inputs.content import Stream, as_utf8
from mmaptool.schema.cells import bytes_of, compute, matches, text_array, values_of, where
from mmaptool.schema.hints import shortened
from mmaptool.schema.id_cells import without_point_zero
from mmaptool.schema.id_hashing import as_text, fingerprints, in_chunks
from mmaptool.schema.id_index import KeyIndex, RepeatedKeyError
from mmaptool.store.checksum import RunningChecksum
from mmaptool.store.columns import Ragged
from mmaptool.units import KiB, MiB

_CHUNK_BYTES = 512 * KiB
_LONGEST_LINE = 1 * MiB
_MOST_DIGITS = 19  # uint64 holds any number of so many
_NO_NUMBER = np.uint64(2**64 - 1)  # It has 20 digits, so no vocabulary of numbers holds it.
_ONE_ID_A_LINE = "a vocabulary is a text file with one id on each line"

_loading = threading.Lock()


class Vocabulary:
    """A Vocabulary is the coder of --vocabulary. An id's code is the number of its line, from 0.

    It keeps no text: an id takes 16 bytes if all are whole numbers, and otherwise 24.
    """

    def __init__(self, path: str) -> None:
        self._path, self._absolute_path = path, fs.absolute(path)
        keys, self._checksum = _read_keys(path, _numbers) or _read_keys(path, _fingerprints) or (None, "")
        if keys is None:
            raise InputError(f"{path} holds no ids", _ONE_ID_A_LINE)
        try:
            self._index = KeyIndex(keys)
        except RepeatedKeyError as error:
            first, second = error.args
            raise InputError(
                f"{path}, line {second + 1}: the id {shortened(self.id_of(second))!r} is on line {first + 1} too",
                "give each id one line, since the line's number is its code",
            ) from None
        self.size, self.memory = len(keys), self._index.nbytes

    @property
    def record(self) -> dict[str, Any]:
        return {"size": self.size, "xxh3_128": self._checksum}

    def codes(self, ids: pa.Array) -> NDArray[np.int64]:
        keys_of = _keys_among_numbers if self._index.keys.shape[1] == 1 else _fingerprints
        return in_chunks(lambda some: self._index.find(keys_of(_tidied(some))), ids)

    def extends(self, record: Mapping[str, Any]) -> bool:
        """Return whether the file starts with all the lines of the vocabulary that has this record."""
        checksum, lines_left = RunningChecksum(), record["size"]
        for ids in _lines(self._path):
            if lines_left > 0:
                checksum.update(_as_clean_file(ids.slice(0, lines_left)))
            lines_left -= len(ids)
        return lines_left <= 0 and checksum.hexdigest() == record.get("xxh3_128")

    def id_of(self, code: int) -> str:
        """Return the id that has a code. It is slow, since the file is read again."""
        for ids in _lines(self._path):
            if code < len(ids):
                return str(ids[code])
            code -= len(ids)
        raise _changed(self._path)

    def __reduce__(self) -> tuple[Any, ...]:
        """Send a cluster only the path and the checksum. Each worker reads the file once, for all its tasks."""
        return _on_worker, (self._absolute_path, self._checksum)


def _on_worker(path: str, checksum: str) -> Vocabulary:
    with _loading:
        return _loaded(path, checksum)


@functools.lru_cache(maxsize=64)
def _loaded(path: str, checksum: str) -> Vocabulary:
    vocabulary = Vocabulary(path)
    if vocabulary.record["xxh3_128"] != checksum:
        raise _changed(path)
    return vocabulary


def _changed(path: str) -> InputError:
    return InputError(f"{path} changed while it was being read", "run the command again")


def _read_keys(
    path: str, keys_of: Callable[[pa.Array], NDArray[np.uint64] | None]
) -> tuple[NDArray[np.uint64], str] | None:
    """Return the key of each id in a file with the ids' checksum, or None if it is empty or `keys_of` refuses some."""
    chunks, checksum = [], RunningChecksum()
    for ids in _lines(path):
        some = keys_of(ids)
        if some is None:
            return None
        chunks.append(some)
        checksum.update(_as_clean_file(ids))
    if not chunks:
        return None
    stop = sum(map(len, chunks))
    keys = np.empty((stop, chunks[0].shape[1]), np.uint64)
    while chunks:  # Each is freed once it is copied, where `concatenate` would hold all the keys twice.
        start = stop - len(chunks[-1])
        keys[start:stop], stop = chunks.pop(), start
    return keys, checksum.hexdigest()


def _as_clean_file(ids: pa.Array) -> bytes:
    """Return ids with a line feed after each, so that their checksum does not depend on how the file was saved."""
    rows = bytes_of(ids)
    return np.insert(rows.values, rows.offsets[1:], ord("\n")).tobytes()


def _lines(path: str) -> Iterator[pa.Array]:
    """Yield a file's ids, some thousands at a time. Raise for an empty line, unless no id follows it."""
    count, has_ended = 0, False
    for text in _whole_lines(path):
        ends = np.flatnonzero(np.frombuffer(text, np.uint8) == ord("\n"))
        offsets = np.concatenate([[0], ends - np.arange(len(ends))])
        ids = _tidied(text_array(Ragged(np.frombuffer(text.replace(b"\n", b""), np.uint8), offsets)))
        ids = without_point_zero(ids)
        is_filled = np.diff(bytes_of(ids).offsets) > 0
        filled = 0 if has_ended else len(ids) if is_filled.all() else int(is_filled.argmin())
        count += filled
        if is_filled[filled:].any():
            raise InputError(f"{path}, line {count + 1}: the line is empty", "take it out, or give it an id")
        has_ended = filled < len(ids)
        if filled:
            yield ids.slice(0, filled)


def _whole_lines(path: str) -> Iterator[bytes]:
    """Yield a text file as UTF-8, in chunks of lines that each end with a line feed."""
    rest = b""
    with Stream(path, in_bulk=True) as stream:
        for chunk in as_utf8(iter(functools.partial(stream.read, _CHUNK_BYTES), b""), None, path):
            text = rest + chunk
            end = max(text.rfind(b"\n"), text.rfind(b"\r", 0, -1)) + 1  # A line feed may follow a last CR.
            text, rest = text[:end], text[end:]
            if b"\0" in chunk or len(rest) > _LONGEST_LINE:
                raise InputError(f"{path} is no list of ids", _ONE_ID_A_LINE)
            if text:
                yield _with_line_feeds(text)
    if rest:
        yield _with_line_feeds(rest + b"\n")


def _with_line_feeds(text: bytes) -> bytes:
    return text.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in text else text


def _tidied(ids: pa.Array) -> pa.Array:
    """Return ids without the spaces around them."""
    if pa.types.is_integer(ids.type) or bytes_of(ids).values.min(initial=255) > ord(" "):
        return ids
    return compute().ascii_trim_whitespace(ids)


def _fingerprints(ids: pa.Array) -> NDArray[np.uint64]:
    return fingerprints(bytes_of(as_text(ids)))


def _numbers(ids: pa.Array) -> NDArray[np.uint64] | None:
    """Return text as keys of one word, or None unless it is all whole numbers, with no sign or leading zero."""
    rows = bytes_of(ids)
    lengths = np.diff(rows.offsets)
    if (
        lengths.min() < 1
        or lengths.max() > _MOST_DIGITS
        or rows.values.min() < ord("0")
        or rows.values.max() > ord("9")
    ):
        return None
    if ((rows.values.take(rows.offsets[:-1]) == ord("0")) & (lengths > 1)).any():
        return None
    return values_of(ids.cast(pa.uint64()))[:, None]


def _keys_among_numbers(ids: pa.Array) -> NDArray[np.uint64]:
    """Return the keys with which to look for any ids in a vocabulary of whole numbers."""
    if pa.types.is_integer(ids.type):
        numbers = values_of(ids)
        keys = numbers.astype(np.uint64)[:, None]
        if numbers.min() < 0:
            keys[numbers < 0] = _NO_NUMBER
        return keys
    parsed = _numbers(ids)
    if parsed is not None:
        return parsed
    is_number = matches(ids, rf"^(?:0|[1-9][0-9]{{0,{_MOST_DIGITS - 1}}})$")
    keys = np.full((len(ids), 1), _NO_NUMBER)
    keys[is_number, 0] = values_of(where(ids, is_number).cast(pa.uint64()))
    return keys
