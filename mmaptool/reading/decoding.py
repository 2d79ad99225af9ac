"""Stored rows as the user gets them: arrays, `str` or `bytes`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from mmaptool.errors import DamagedError
from mmaptool.reading import Indices
from mmaptool.reading.readers import FieldReader
from mmaptool.store.columns import widen_bfloat16
from mmaptool.store.schema import FieldSpec
from mmaptool.units import bfloat16

_BFLOAT16 = bfloat16()


def read(reader: FieldReader, rows: int | range | Indices) -> Any:
    """Return one row, a run or an array of rows, decoded as the user gets them. They may be views of the files."""
    spec = reader.spec
    if isinstance(rows, int):
        return _decode(spec, reader.row(rows))
    if isinstance(rows, range):
        if spec.kind != "fixed":
            return read(reader, np.arange(rows.start, rows.stop, dtype=np.int64))
        stored = reader.run(rows.start, rows.stop)
    elif rows.ndim > 1 and spec.kind == "fixed":
        return read(reader, rows.ravel()).reshape(*rows.shape, *spec.fixed_shape)
    elif rows.ndim > 1:
        return [read(reader, line) for line in rows]
    elif spec.kind in ("text", "bytes"):
        return _decode_all(spec, reader.take_bytes(rows))
    else:
        stored = reader.take(rows)
    if spec.dtype.names is None:
        return stored
    return _decode(spec, stored) if spec.kind == "fixed" else [_decode(spec, row) for row in stored]


def row_reader(reader: FieldReader) -> Callable[[int], Any]:
    """Return the function that gives one row as `read` does. It is the reader's own if nothing needs decoding."""
    needs_decoding = reader.spec.kind in ("text", "bytes") or reader.spec.dtype.names
    return functools.partial(read, reader) if needs_decoding else reader.row


def copy(reader: FieldReader, rows: Indices) -> Any:
    """Return the rows as `read` does, but writable and in memory of their own."""
    batch = read(reader, rows)
    return [row.copy() for row in batch] if reader.spec.kind == "ragged" else batch


def _decode(spec: FieldSpec, stored: Any) -> Any:
    """Convert stored values to what the user gets: `bytes`, `str`, or float32 for bfloat16."""
    if spec.kind in ("text", "bytes"):
        return _decode_all(spec, [stored.tobytes()])[0]
    if spec.dtype.names and spec.dtype == _BFLOAT16:
        widened = widen_bfloat16(np.atleast_1d(stored))
        return widened.copy() if stored.shape else widened[0]
    return stored


def _decode_all(spec: FieldSpec, rows: list[bytes]) -> list[bytes] | list[str]:
    """Return the rows of a bytes field as they are, and those of a text field as `str`."""
    try:
        return list(map(bytes.decode, rows)) if spec.kind == "text" else rows
    except UnicodeDecodeError as error:
        raise DamagedError(f"a row of {spec.name!r} is not UTF-8: {error}", "run `mmaptool verify`") from None
