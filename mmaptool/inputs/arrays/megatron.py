"""Megatron's PREFIX.bin of bare tokens and PREFIX.idx, and fairseq's look-alike.

The index is little-endian and unaligned: the magic, a u64 version, a u8 type code, u64 S (sequences), u64 D (documents
plus one), then i32[S] lengths in tokens, i64[S] offsets in bytes, i64[D] sequence numbers at which documents start,
and perhaps i8[S] modes. fairseq has the same magic and version, but neither D nor what follows the offsets.
"""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from mmaptool.errors import DamagedError, InputError, UsageError
from mmaptool.files import fs
from mmaptool.inputs.arrays.dense import InFile, checked_extent, read_rows
from mmaptool.inputs.arrays.reader import FETCH_AGAIN, ArrayReader, Member, Read, short_file
from mmaptool.inputs.compression import open_plain
from mmaptool.inputs.reader import Probe
from mmaptool.store.columns import Ragged, offsets_of
from mmaptool.store.extents import Extent, Segment
from mmaptool.store.schema import INDEX_DTYPE, FieldSpec
from mmaptool.units import format_dtype

MAGIC = b"MMIDIDX\0\0"
LEGACY_MAGIC = b"TNTIDX\0\0"
HEADER = struct.Struct("<9sQBQQ")
DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 6: "<f8", 7: "<f4", 8: "<u2"}
MAX_SEQUENCE_TOKENS = 2**31 - 1
_UINT16_VOCABULARY = 65500  # where Megatron's own writer moves to int32
_FAIRSEQ_DTYPES = DTYPES | {7: "<f8", 9: "<u4", 10: "<u8"}
_FAIRSEQ_HEADER_BYTES = HEADER.size - 8
_CHUNK_ENTRIES = 2**17


def token_dtype(dtype: np.dtype[Any], vocab_size: int | None) -> np.dtype[Any]:
    """The type that Megatron keeps such tokens in. It has no code for uint32 or uint64."""
    if dtype.kind not in "iu":
        raise UsageError(f"Megatron files hold token ids, not {format_dtype(dtype)}", "tokenize text with --tokenizer")
    if vocab_size is not None:
        return np.dtype("<u2" if vocab_size < _UINT16_VOCABULARY else "<i4")
    return np.dtype(f"<{dtype.kind if dtype.itemsize <= 2 else 'i'}{dtype.itemsize}")


def write_index(
    file: IO[bytes], dtype: np.dtype[Any], rows: int, lengths: Callable[[], Iterable[NDArray[np.int64]]]
) -> None:
    """The index of `rows` documents of one sequence each. `lengths` is called twice, and gives them in chunks."""
    code = next(code for code, name in DTYPES.items() if dtype == name)
    file.write(HEADER.pack(MAGIC, 1, code, rows, rows + 1))
    row = 0
    for chunk in lengths():
        if (too_long := chunk > MAX_SEQUENCE_TOKENS).any():
            raise InputError(
                f"row {row + too_long.argmax()} has more than the {MAX_SEQUENCE_TOKENS:,} tokens that Megatron allows",
                "cut it into several documents",
            )
        file.write(chunk.astype("<i4").tobytes())
        row += len(chunk)
    position = 0
    for chunk in lengths():
        sizes = chunk.astype(np.int64) * dtype.itemsize
        file.write((position + np.cumsum(sizes) - sizes).astype("<i8").tobytes())
        position += int(sizes.sum())
    for first in range(0, rows + 1, _CHUNK_ENTRIES):
        file.write(np.arange(first, min(rows + 1, first + _CHUNK_ENTRIES), dtype="<i8").tobytes())


def _read_header(index: str) -> tuple[int, int, int]:
    with open_plain(index) as file:
        header = file.read(HEADER.size)
    if header.startswith(LEGACY_MAGIC):
        raise InputError(f"{index} is a legacy TNTIDX index", "preprocess the text again with --dataset-impl mmap")
    magic, version, code, count, boundary_count = HEADER.unpack(header.ljust(HEADER.size, b"\0"))
    if (magic, version) != (MAGIC, 1) or len(header) < _FAIRSEQ_HEADER_BYTES:
        raise DamagedError(f"{index} has no whole Megatron header of version 1", FETCH_AGAIN)
    return code, count, boundary_count


def _true_dtype(dtype: np.dtype[Any], lengths: Extent, pointers: Extent, size: int) -> np.dtype[Any]:
    """Forks disagree on which code is which float, and the first sequence's size settles it."""
    if dtype.kind != "f" or not lengths.shape[0]:
        return dtype
    length, end = _entry(lengths, 0), _entry(pointers, 1) if pointers.shape[0] > 1 else size
    return np.dtype(f"<f{end // length}") if length and end in (4 * length, 8 * length) else dtype


def _entry(extent: Extent, index: int) -> int:
    return int(read_rows(extent, index, index + 1)[0])


def _count_up_to(extent: Extent, value: int) -> int:
    """How many entries of an ascending array are at most `value`."""
    low, high = 0, extent.shape[0]
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if _entry(extent, middle) <= value else (low, middle)
    return low


def _steps(extent: Extent) -> Iterator[NDArray[np.int64]]:
    for start in range(0, extent.shape[0], _CHUNK_ENTRIES):
        yield np.diff(read_rows(extent, start, min(extent.shape[0], start + _CHUNK_ENTRIES + 1)))


class _Sequences(Member):
    def __init__(
        self, tokens: str, dtype: np.dtype[Any], lengths: Extent, pointers: Extent, boundaries: Extent | None
    ) -> None:
        super().__init__(FieldSpec("tokens", "ragged", dtype, (None,)), lengths.shape[0])
        self._size = fs.size(tokens)
        self._values = Extent(tokens, 0, dtype, (self._size // dtype.itemsize,))
        self._lengths, self._pointers, self._boundaries = lengths, pointers, boundaries

    @property
    def row_bytes(self) -> int:
        return self.spec.row_bytes + self._size // max(1, self.count_rows())

    def rows_within(self, start: int, budget: int) -> int:
        lengths = read_rows(self._lengths, start, min(self.count_rows(), start + _CHUNK_ENTRIES))
        sizes = np.maximum(lengths.astype(np.int64), 0) * self.spec.dtype.itemsize + self.spec.row_bytes
        return int(np.searchsorted(np.cumsum(sizes), budget, "right"))

    def check(self) -> None:
        rows, needed = self.count_rows(), 0
        if rows:
            needed = _entry(self._pointers, rows - 1) + _entry(self._lengths, rows - 1) * self.spec.dtype.itemsize
        if needed == self._size:
            return
        self._check_index()  # the fault may be the index's
        if needed > self._size:
            whole = _count_up_to(self._pointers, self._size) - 1
            raise short_file(self._values.path, size=self._size, needed=needed, whole_rows=whole, rows=rows)
        raise DamagedError(f"{self._values.path} has {self._size:,} bytes, but its index lists {needed:,}", FETCH_AGAIN)

    def read_through(self) -> None:
        self.check()
        self._check_index()

    def _check_index(self) -> None:
        rows, boundaries = self.count_rows(), self._boundaries
        for start in range(0, rows, _CHUNK_ENTRIES):
            self._offsets(start, min(rows, start + _CHUNK_ENTRIES))
        if boundaries and boundaries.shape[0]:
            ends = _entry(boundaries, 0), _entry(boundaries, boundaries.shape[0] - 1)
            if ends != (0, rows) or any((steps < 0).any() for steps in _steps(boundaries)):
                raise DamagedError(f"{boundaries.path}: its documents do not run from 0 to {rows}", FETCH_AGAIN)

    def _offsets(self, start: int, stop: int) -> NDArray[np.int64]:
        """Where the rows start and the last ends, in tokens. The index says it twice, and both must agree."""
        lengths = read_rows(self._lengths, start, stop)
        pointers = read_rows(self._pointers, start, min(self.count_rows(), stop + 1))
        itemsize = self.spec.dtype.itemsize
        offsets = offsets_of(lengths) + (max(0, pointers[0]) // itemsize if start else 0)
        if (negative := lengths < 0).any():
            row = int(negative.argmax())
            raise DamagedError(f"{self._lengths.path}, row {start + row}: its length is {lengths[row]}", FETCH_AGAIN)
        if (wrong := pointers != offsets[: len(pointers)] * itemsize).any():
            row = int(wrong.argmax())
            expected, found = int(offsets[row]) * itemsize, int(pointers[row])
            raise DamagedError(
                f"{self._pointers.path}, row {start + row}: expected the offset {expected}, found {found}",
                "its writer summed the offsets in 32 bits; write the index again with a newer one"
                if (expected - found) % 2**32 == 0
                else FETCH_AGAIN,
            )
        return offsets

    def _read(self, start: int, stop: int) -> Ragged:
        offsets = self._bounded_offsets(start, stop)
        return Ragged(read_rows(self._values, int(offsets[0]), int(offsets[-1])), offsets - offsets[0])

    def _bounded_offsets(self, start: int, stop: int) -> NDArray[np.int64]:
        offsets = self._offsets(start, stop)
        if not 0 <= offsets[0] <= offsets[-1] <= self._values.shape[0]:
            raise DamagedError(f"{self._pointers.path}, row {stop - 1}: it ends past its .bin file", FETCH_AGAIN)
        return offsets

    def open(self) -> AbstractContextManager[Read]:
        return nullcontext(self._read)

    def split_row(self, row: int, budget: int) -> list[Callable[[], Ragged]]:
        first, end = map(int, self._bounded_offsets(row, row + 1))
        step = max(1, budget // self.spec.dtype.itemsize)
        return [functools.partial(self._piece, low, min(end, low + step)) for low in range(first, end, step)]

    def _piece(self, low: int, high: int) -> Ragged:
        return Ragged(read_rows(self._values, low, high), offsets_of([high - low]))

    def segment(self) -> Segment:
        return Segment(self.count_rows(), self._values, self._pointers, offsets_in_bytes=True)


class _DocumentStarts(Member):
    """Which sequences start a document, where documents were cut into sentences."""

    derived = True

    def __init__(self, boundaries: Extent, rows: int) -> None:
        super().__init__(FieldSpec("starts_document", "fixed", np.dtype(bool)), rows)
        self._boundaries = replace(boundaries, shape=(boundaries.shape[0] - 1,))

    def _read(self, start: int, stop: int) -> NDArray[np.bool_]:
        first, last = (_count_up_to(self._boundaries, row - 1) for row in (start, stop))
        return np.isin(np.arange(start, stop), read_rows(self._boundaries, first, max(first, last)))

    def rows_within(self, start: int, budget: int) -> int:
        return min(budget, _CHUNK_ENTRIES)

    def open(self) -> AbstractContextManager[Read]:
        return nullcontext(self._read)


class MegatronReader(ArrayReader):
    @staticmethod
    def files(path: str) -> list[str]:
        """The index and the tokens, given either."""
        prefix = path.removesuffix(fs.suffix(path))
        return [f"{prefix}.idx", path] if fs.suffix(path) == ".bin" else [path, f"{prefix}.bin"]

    @staticmethod
    def recognises(probe: Probe) -> bool:
        head = probe.head
        if probe.suffix == ".bin" and fs.is_file(index := MegatronReader.files(probe.path)[0]):
            with fs.open(index) as file:
                head = file.read(len(MAGIC))
        return head.startswith((MAGIC, LEGACY_MAGIC))

    def members(self, path: str) -> list[Member]:
        index, tokens = self.files(path)
        for file in (index, tokens):
            if not fs.is_file(file):
                raise DamagedError(f"{file} is missing", "Megatron's .bin and .idx go together, under one prefix")
        code, count, boundary_count = _read_header(index)
        size = fs.size(index)
        is_fairseq = size == _FAIRSEQ_HEADER_BYTES + 12 * count
        dtypes = _FAIRSEQ_DTYPES if is_fairseq else DTYPES
        if code not in dtypes:
            raise DamagedError(f"{index} has the unknown type code {code}", FETCH_AGAIN)
        lengths = checked_extent(index, _FAIRSEQ_HEADER_BYTES if is_fairseq else HEADER.size, np.dtype("<i4"), (count,))
        pointers = checked_extent(index, lengths.end, INDEX_DTYPE, (count,))
        boundaries = checked_extent(index, pointers.end, INDEX_DTYPE, (0 if is_fairseq else boundary_count,))
        modes = checked_extent(index, boundaries.end, np.dtype("i1"), (count,))
        if size < boundaries.end:
            raise short_file(index, size=size, needed=boundaries.end)
        if size not in (boundaries.end, modes.end):
            raise DamagedError(f"{index} has {size:,} bytes, but its header describes {boundaries.end:,}", FETCH_AGAIN)
        dtype = _true_dtype(np.dtype(dtypes[code]), lengths, pointers, fs.size(tokens))
        members: list[Member] = [_Sequences(tokens, dtype, lengths, pointers, None if is_fairseq else boundaries)]
        if not is_fairseq and boundary_count != count + 1 and any((steps > 1).any() for steps in _steps(boundaries)):
            members.append(_DocumentStarts(boundaries, count))
        if size > boundaries.end:
            members.append(InFile("mode", modes))
        return members


READER = MegatronReader
