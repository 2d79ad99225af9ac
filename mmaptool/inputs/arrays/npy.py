"""numpy's .npy: a magic string, a version, the header's length, a Python dict literal, then the values."""

from __future__ import annotations

import ast
import functools
import io
import os
import re
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.lib.format import descr_to_dtype

from mmaptool.errors import DamagedError, InputError
from mmaptool.files import fs
from mmaptool.inputs.arrays.damage import FETCH_AGAIN
from mmaptool.inputs.arrays.dense import checked_extent, in_fortran_order, sole_member
from mmaptool.inputs.arrays.members import Member
from mmaptool.inputs.arrays.reader import READS_HELD, ArrayReader, weight_in_batch
from mmaptool.inputs.content import Stream, read_start
from mmaptool.inputs.reader import BATCH_BYTES, Block, Input, Outline, Piece
from mmaptool.inputs.small_files import Loaded, is_worth_loading
from mmaptool.schema.rows import Locate, Records, Request, Typed
from mmaptool.schema.widening import ColumnType
from mmaptool.store.extents import Extent
from mmaptool.store.schema import FieldSpec
from mmaptool.units import KiB

MAGIC = b"\x93NUMPY"
# Room for records of over 20,000 fields. Parsing a header takes some hundreds of times its size in memory.
MAX_HEADER_BYTES = 512 * KiB
_VERSIONS = {(1, 0): (2, "latin-1"), (2, 0): (4, "latin-1"), (3, 0): (4, "utf-8")}  # bytes of the length, encoding
_USUAL_HEADER_BYTES = 128
_PYTHON2_LONG = re.compile(r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")|(?<=\d)L""")


def read_extent(path: fs.PathName) -> Extent:
    """Return the array that an uncompressed file's header describes, even if the file is too short for it."""
    with fs.open(path) as file:
        return read_header(file, os.fspath(path))


def read_header(stream: io.BufferedIOBase, name: str) -> Extent:
    """Read a .npy header from a stream, and return its array. The offset counts from where the stream stood."""
    start = stream.read(len(MAGIC) + 2)
    if not start.startswith(MAGIC):
        raise DamagedError(
            f"{name} has no .npy header" if start else f"{name} is empty",
            "if it is headerless, as np.memmap and dolma write them, give --raw-dtype and --raw-shape",
        )
    version = tuple(start[len(MAGIC) :])
    if version not in _VERSIONS:
        raise DamagedError(f"{name} is of the unknown .npy version {'.'.join(map(str, version))}", FETCH_AGAIN)
    length_bytes, encoding = _VERSIONS[version[0], version[1]]
    length = int.from_bytes(stream.read(length_bytes), "little")
    if length > MAX_HEADER_BYTES:
        raise InputError(f"{name} has a header of {length:,} bytes, and the limit is {MAX_HEADER_BYTES:,}")
    header = stream.read(length)
    if len(header) < max(length, 1):
        raise DamagedError(f"{name} ends inside its header", FETCH_AGAIN)
    try:
        dtype, shape, fortran_order = _parse_header(header.decode(encoding))
    except (LookupError, MemoryError, OverflowError, RecursionError, SyntaxError, TypeError, ValueError) as error:
        raise DamagedError(f"{name} has a corrupt .npy header: {str(error)[:200]}", FETCH_AGAIN) from error
    if dtype.hasobject:
        raise InputError(
            f"{name} holds pickled Python objects, which cannot be mapped and are never loaded",
            "if you trust it, load it yourself and pass its rows to mmaptool.write",
        )
    if not dtype.itemsize:
        raise InputError(f"{name} holds values of {dtype}, which have no size")
    extent = checked_extent(name, len(start) + length_bytes + length, dtype, shape)
    return in_fortran_order(extent) if fortran_order else extent


@functools.lru_cache(maxsize=16)  # a folder of small files mostly repeats one header
def _parse_header(text: str) -> tuple[np.dtype[Any], tuple[int, ...], bool]:
    """Return the dtype, the shape and whether the order is Fortran's. Raise ValueError if one is invalid."""
    if "L" in text:  # Python 2 wrote long integers as 3L. Quoted names match too, and are kept as they are
        text = _PYTHON2_LONG.sub(lambda match: match[1] or "", text)
    header = ast.literal_eval(text)
    if not isinstance(header, dict) or header.keys() != {"descr", "fortran_order", "shape"}:
        raise ValueError("expected the keys descr, fortran_order and shape")
    dtype, shape, fortran_order = descr_to_dtype(header["descr"]), header["shape"], header["fortran_order"]
    if not isinstance(shape, tuple) or any(type(length) is not int for length in shape):
        raise ValueError(f"{shape!r} is not a shape")
    if not isinstance(fortran_order, bool) or dtype.shape:
        raise ValueError(f"the order {fortran_order!r} or the dtype {dtype} is not one that numpy writes")
    return dtype, shape, fortran_order


class _Form:
    """A _Form is what the files with one header and size share, so that it is worked out only once for them all."""

    def __init__(self, extent: Extent) -> None:
        self.offset, self.rows, self.nbytes = extent.offset, extent.shape[0], extent.nbytes
        self.spec = FieldSpec("data", "fixed", extent.dtype, extent.shape[1:])

    def types(self, path: str) -> dict[str, ColumnType]:
        return {"data": ColumnType(self.spec, path, rigid=True)}

    def decode(self, contents: Sequence[tuple[str, bytes]], rows: int, locate: Locate) -> Records:
        """Return the rows of some files, given the path of each and the bytes of its values."""
        paths, values = zip(*contents, strict=True)
        array = np.frombuffer(bytearray().join(values), self.spec.dtype).reshape(rows, *self.spec.fixed_shape)
        return Records(rows, (), {"data": Typed(self.types(paths[0])["data"], array)}, locate)


@functools.lru_cache(maxsize=1024)
def _form_of(header: bytes, size: int) -> _Form | None:
    """Return the form of a file that starts so, or None unless it is a sound and plain array of numbers in C order."""
    try:
        extent = read_header(io.BytesIO(header), "")
    except InputError:  # The file is then read alone, and any error names it.
        return None
    is_plain = extent.dtype.kind in "biufc" and extent.nbytes and not extent.strides
    return _Form(extent) if is_plain and extent.offset == len(header) and extent.end == size else None


class NpyReader(ArrayReader):
    _checked: Request | None = None  # the last request that was found to suit a .npy file's one array

    def cut(self, item: Input, request: Request) -> Outline:
        """Cut a file as any array is cut. A small one with a header that has been met before needs no closer look."""
        is_small = item.size <= BATCH_BYTES and fs.storage_of(item.path).is_local
        form = _form_of(read_start(item.path, _USUAL_HEADER_BYTES), item.size) if is_small else None
        if form and request is self._checked:
            piece = Piece(item, item.size, form.rows, 0, form.rows, form.rows)
            return Outline([piece], form.types(item.path), READS_HELD * BATCH_BYTES, names=("data",))
        outline = super().cut(item, request)
        self._checked = request
        return outline

    def blocks(self, piece: Piece, request: Request) -> Iterator[Block]:
        """Yield a piece's blocks. A small file is read at once, to be joined with its neighbours of the same form."""
        path = piece.item.path
        if request.wants("data") and is_worth_loading(self, piece, request):
            content = read_start(path, piece.size + 1)
            form = _form_of(content[:_USUAL_HEADER_BYTES], len(content))
            if form and form.rows == piece.rows and form.nbytes * request.growth <= BATCH_BYTES:
                loaded = Loaded(path, form.rows, (path, content[form.offset :]), form.decode)
                return iter([Block(loaded, piece.size, form.rows, weight_in_batch(form.nbytes * request.growth))])
        return super().blocks(piece, request)

    def members(self, path: str) -> list[Member]:
        """Return the one array of a .npy file, as its header describes it."""
        with Stream(path) as stream:
            extent = read_header(stream, path)
        if extent.dtype == np.dtype("V2") and not extent.strides:
            _warn_of_bfloat16(extent)
        return [sole_member("data", extent, stream.compression)]


def _warn_of_bfloat16(extent: Extent) -> None:
    """Warn that untyped 2-byte values are probably bfloat16, and give the options that read them so."""
    options = ["--raw-dtype bfloat16"]
    if len(extent.shape) > 1:
        options.append(f"--raw-shape {','.join(map(str, extent.shape[1:]))}")
    options.append(f"--raw-offset {extent.offset}")
    warnings.warn(
        "a .npy file holds 2-byte values of no type, as np.save writes bfloat16; to read them so, give "
        + " ".join(options),
        stacklevel=1,
    )


READER = NpyReader
