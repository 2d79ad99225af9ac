"""Members whose rows have one shape and lie in a run of bytes: in a file, or in a compressed stream."""

from __future__ import annotations

import functools
import io
import math
import mmap
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mmaptool.errors import DamagedError, InputError
from mmaptool.files import fs
from mmaptool.inputs.arrays.reader import FETCH_AGAIN, Member, Read, long_file, short_file
from mmaptool.inputs.compression import Stream
from mmaptool.inputs.reader import TASK_BYTES
from mmaptool.store.extents import Extent, Segment
from mmaptool.store.schema import FieldSpec
from mmaptool.units import KiB, MiB

MAX_DIMENSIONS = 32  # numpy 1's limit
_MAX_BYTES = 2**63 - 1
_COPY_BYTES = 1 * MiB
# In Fortran order a task takes a run of values from every column. Shorter runs than this cost less through a mapping.
_WORTH_A_READ = 16 * KiB
_FORTRAN_TASK_BYTES = 16 * MiB
_WINDOW_BYTES = 32 * MiB

Opener = Callable[[], AbstractContextManager[io.BufferedIOBase]]


def checked_extent(path: str, offset: int, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Extent:
    """The array that a header describes. A single value is one row."""
    size = math.prod(filter(None, shape)) * dtype.itemsize
    if len(shape) > MAX_DIMENSIONS or min(shape, default=0) < 0 or offset + size > _MAX_BYTES:
        raise DamagedError(f"{path} describes an array of the impossible shape {str(shape)[:200]}", FETCH_AGAIN)
    return Extent(path, offset, dtype, shape or (1,))


def in_fortran_order(extent: Extent) -> Extent:
    if not extent.nbytes or sum(length > 1 for length in extent.shape) < 2:
        return extent  # both orders are the same
    strides = tuple(math.prod(extent.shape[:axis]) * extent.dtype.itemsize for axis in range(len(extent.shape)))
    return replace(extent, strides=strides)


def sole_member(name: str, extent: Extent, compression: str | None) -> Member:
    """The array that fills the rest of a file, which may be compressed."""
    if compression:
        return Streamed(name, extent, functools.partial(Stream, extent.path))
    return InFile(name, extent, ends_file=True)


def _read_array(file: io.IOBase, extent: Extent, offset: int, shape: tuple[int, ...]) -> NDArray[Any]:
    """Values from `offset` bytes into the extent, read straight into the array that is returned."""
    values = np.empty(shape, extent.dtype)
    file.seek(extent.offset + offset)
    _fill(file, values, extent.path)
    return values


def _fill(file: Any, values: NDArray[Any], name: str) -> None:
    left = values.reshape(-1).view(np.uint8).data
    while left:
        count = file.readinto(left)
        if not count:
            raise DamagedError(f"{name} ended early while it was being read", FETCH_AGAIN)
        left = left[count:]


def _whole_rows(extent: Extent, size: int) -> int:
    rows, present = extent.shape[0], min(max(0, size - extent.offset), extent.nbytes)
    if extent.strides:  # a row is whole only if it reaches the last column
        return max(0, rows + (present - extent.nbytes) // extent.dtype.itemsize)
    return present * rows // max(1, extent.nbytes)


def _short(extent: Extent, size: int) -> DamagedError:
    whole = _whole_rows(extent, size)
    return short_file(extent.path, size=size, needed=extent.end, whole_rows=whole, rows=extent.shape[0])


class _Dense(Member):
    """`extent` is in C order, or in Fortran order if it has strides."""

    def __init__(self, name: str, extent: Extent) -> None:
        super().__init__(FieldSpec(name, "fixed", extent.dtype, extent.shape[1:]), extent.shape[0])
        self.extent = extent

    @property
    def task_bytes(self) -> int:
        if not self.extent.strides:
            return TASK_BYTES
        return min(max(TASK_BYTES, math.prod(self.extent.shape[1:]) * _WORTH_A_READ), _FORTRAN_TASK_BYTES)


class InFile(_Dense):
    def __init__(self, name: str, extent: Extent, *, ends_file: bool = False) -> None:
        super().__init__(name, extent)
        self._ends_file = ends_file

    def check(self) -> None:
        size = fs.size(self.extent.path)
        if size < self.extent.end:
            raise _short(self.extent, size)
        if size > self.extent.end and self._ends_file:
            with fs.open(self.extent.path) as file:
                file.seek(self.extent.end)
                raise long_file(self.extent.path, file.read(16))

    def read_through(self) -> None:
        self.check()  # any bytes are values

    def whole_rows(self, size: int) -> int:
        return _whole_rows(self.extent, size)

    def segment(self) -> Segment:
        return Segment(self.extent.shape[0], self.extent)

    def open(self) -> AbstractContextManager[Read]:
        return nullcontext(functools.partial(read_rows, self.extent))


def read_rows(extent: Extent, start: int, stop: int) -> NDArray[Any]:
    with fs.open(extent.path, buffered=False) as file:
        return _read_rows(file, extent, start, stop)


def _read_rows(file: io.IOBase, extent: Extent, start: int, stop: int) -> NDArray[Any]:
    rows, *row_shape = extent.shape
    columns, itemsize = math.prod(row_shape), extent.dtype.itemsize
    if not extent.strides:
        return _read_array(file, extent, start * columns * itemsize, (stop - start, *row_shape))
    if stop - start == rows:
        return _read_array(file, extent, 0, extent.shape[::-1]).T
    runs = np.empty((columns, stop - start), extent.dtype)
    if (stop - start) * itemsize >= _WORTH_A_READ or fs.is_url(getattr(file, "name", None)):
        for column, run in enumerate(runs):
            file.seek(extent.offset + (column * rows + start) * itemsize)
            _fill(file, run, extent.path)
    else:
        step = max(1, _WINDOW_BYTES // (rows * itemsize))
        for column in range(0, columns, step):
            offset = extent.offset + (column * rows + start) * itemsize
            _copy_mapped(file, offset, rows * itemsize, runs[column : column + step])
    return runs.reshape(*row_shape[::-1], stop - start).T


def _copy_mapped(file: io.IOBase, offset: int, stride: int, runs: NDArray[Any]) -> None:
    lead = offset % mmap.ALLOCATIONGRANULARITY
    length = lead + (len(runs) - 1) * stride + runs[0].nbytes
    with mmap.mmap(file.fileno(), length, offset=offset - lead, access=mmap.ACCESS_READ) as window:
        runs[:] = np.ndarray(runs.shape, runs.dtype, window, lead, (stride, runs.itemsize))


class Streamed(_Dense):
    """An array that fills the rest of a stream. If not `counted`, its length is whatever the stream holds."""

    in_order = True

    def __init__(self, name: str, extent: Extent, opener: Opener, *, counted: bool = True) -> None:
        super().__init__(name, extent)
        self._opener = opener
        if not counted:
            self.rows = None

    def count_rows(self) -> int:
        if self.rows is None:
            with self._opener() as stream:
                size = _pass_over(stream, _MAX_BYTES)
            self.extent = fill_with_rows(self.extent, size)
            self.rows = self.extent.shape[0]
            if size != self.extent.end:
                raise _short(self.extent, size)
        return self.rows

    def expect_rows(self, rows: int) -> None:
        if self.rows is None:
            self.rows, self.extent = rows, replace(self.extent, shape=(rows, *self.extent.shape[1:]))

    @contextmanager
    def open(self) -> Iterator[Read]:
        self.count_rows()
        with self._opener() as stream:
            reader = _StreamReader(stream, self.extent)
            if not self.extent.strides:
                yield reader.read
            elif self.extent.nbytes <= self.task_bytes:
                whole = reader.take(self.extent.shape[::-1]).T
                yield lambda start, stop: whole[start:stop]
            else:
                with _spilled(reader) as file:
                    yield functools.partial(_read_rows, file, replace(self.extent, offset=0))


def fill_with_rows(extent: Extent, size: int) -> Extent:
    """The extent with as many rows as it takes to cover a file of this size."""
    row_bytes = math.prod(extent.shape[1:]) * extent.dtype.itemsize
    return replace(extent, shape=(max(0, -((extent.offset - size) // row_bytes)), *extent.shape[1:]))


class _StreamReader:
    def __init__(self, stream: io.BufferedIOBase, extent: Extent) -> None:
        self._stream, self.extent = stream, extent
        self._position = _pass_over(stream, extent.offset)
        if self._position < extent.offset:
            raise _short(extent, self._position)

    def read(self, start: int, stop: int) -> NDArray[Any]:
        return self.take((stop - start, *self.extent.shape[1:]))

    def take(self, shape: tuple[int, ...]) -> NDArray[Any]:
        data, size = bytearray(), math.prod(shape) * self.extent.dtype.itemsize
        for piece in self.pieces(size):  # grown as bytes arrive, since the header may lie about their number
            data += piece
        return np.frombuffer(data, self.extent.dtype).reshape(shape)

    def pieces(self, size: int) -> Iterator[bytes]:
        while size:
            piece = self._stream.read(min(size, _COPY_BYTES))
            if not piece:
                raise _short(self.extent, self._position)
            self._position += len(piece)
            size -= len(piece)
            yield piece
        # Reading past the end is also what makes a decompressor compare its checksum.
        if self._position == self.extent.end and (following := self._stream.read(16)):
            raise long_file(self.extent.path, following)


@contextmanager
def _spilled(reader: _StreamReader) -> Iterator[Any]:
    """The array in a temporary file: in Fortran order, even the first row needs the end of the stream."""
    import shutil
    import tempfile

    extent, folder = reader.extent, tempfile.gettempdir()
    if shutil.disk_usage(folder).free < extent.nbytes:
        raise InputError(
            f"{extent.path} is in Fortran order, and {folder} has no room to unpack its {extent.nbytes:,} bytes",
            "set TMPDIR to a folder on a larger disk",
        )
    # Read without a buffer, because on Windows mapping a file moves its position behind the buffer's back.
    with tempfile.TemporaryFile(buffering=0) as file:
        with open(file.fileno(), "wb", closefd=False) as writer:
            writer.writelines(reader.pieces(extent.nbytes))
        yield file


def _pass_over(stream: io.BufferedIOBase, size: int) -> int:
    passed = 0
    while piece := stream.read(min(size - passed, _COPY_BYTES)):
        passed += len(piece)
    return passed
