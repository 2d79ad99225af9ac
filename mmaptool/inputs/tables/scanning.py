"""Regular blocks of CSV and JSON Lines as columns, through the C++ extension if it was built.

It gives what Arrow and Python would, several times as fast, and declines any block where that is in doubt.
"""

from __future__ import annotations

import importlib.util
import threading
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from mmaptool.schema.cells import Cells, Notation, is_utf8, number_array, text_array
from mmaptool.schema.rows import MAX_COLUMNS, Matrices, Request
from mmaptool.store.columns import Ragged, offsets_of

IS_BUILT = importlib.util.find_spec(f"{__package__}._scan") is not None
if IS_BUILT:
    from mmaptool.inputs.tables import _scan

_FRACTION, _GAP, _MINUS_ZERO, _OTHER = 1, 2, 4, 8  # what a column has been seen to hold
_thread = threading.local()


class Scanned(NamedTuple):
    rows: int
    columns: dict[str, Cells]
    matrices: Matrices


class CsvScanner:
    """For the blocks of one file."""

    def __init__(
        self, names: Sequence[str], spare: int, request: Request, notation: Notation, gaps: Iterable[str]
    ) -> None:
        self._places = {name: place for place, name in enumerate(names)}
        self._width = len(names) + spare
        self._request, self._notation = request, notation
        self._gap_lines = "".join(f"{gap}\n" for gap in gaps).encode()
        wanted = set(filter(request.wants, names))
        self._packed = {each: self._columns(each) for each in request.matrices if wanted.issuperset(each)}
        wanted.difference_update(*self._packed)
        self._text = wanted & request.text
        self._single = [name for name in names if name in wanted and name not in self._text]

    def _columns(self, names: Sequence[str]) -> NDArray[np.uint32]:
        return np.array([self._places[name] for name in names], np.uint32)

    def scan(self, data: bytes, delimiter: bytes, has_quotes: bool, verbatim: frozenset[str]) -> Scanned | None:
        """Only `verbatim` text may have spaces around it."""
        if not IS_BUILT or delimiter not in b",;|\t " or delimiter == self._notation.decimal.encode():
            return None
        starts = _room_for_starts(len(data) + 2)
        rows, is_ascii = _scan.split_csv(data, delimiter, has_quotes, self._width, starts)
        if not (rows and (is_ascii or is_utf8(data))):
            return None
        grid = data, starts[: rows * self._width + 1], rows, self._width, has_quotes
        spares = (_text(grid, place, is_verbatim=True) for place in range(len(self._places), self._width))
        if any(spare is None or spare.values.size for spare in spares):
            return None
        matrices = {}
        for names, places in self._packed.items():
            values, seen = self._numbers(grid, places)
            dtype = self._request.numbers[names[0]]
            if _is_doubtful(seen).any() or not (dtype == np.float64 or (dtype == np.int64 and not seen.any())):
                return None
            matrices[names] = values.astype(dtype, copy=False)
        values, seen = self._numbers(grid, self._columns(self._single))
        arrays = dict(zip(self._single, map(_number_column, values.T, seen.tolist()), strict=True))
        for name in [*self._text, *(name for name, array in arrays.items() if array is None)]:
            text = _text(grid, self._places[name], is_verbatim=name in verbatim)
            if text is None or name in self._request.numbers:  # Arrow reads more spellings of numbers, such as .5
                return None
            arrays[name] = text_array(text)
        return Scanned(rows, {name: Cells(array, notation=self._notation) for name, array in arrays.items()}, matrices)

    def _numbers(self, grid: _scan._Grid, places: NDArray[np.uint32]) -> tuple[NDArray[Any], NDArray[np.uint32]]:
        values, seen = np.empty((grid[2], len(places))), np.zeros(len(places), np.uint32)
        _scan.csv_numbers(grid, places, self._notation.decimal.encode(), self._gap_lines, values, seen)
        return values, seen


def _room_for_starts(count: int) -> NDArray[np.uint32]:
    """Each thread keeps its own: malloc would give fresh pages for so large an array, of which little is used."""
    if len(getattr(_thread, "starts", ())) < count:
        _thread.starts = np.empty(count + count // 16, np.uint32)  # blocks differ a little
    starts: NDArray[np.uint32] = _thread.starts
    return starts


def _text(grid: _scan._Grid, place: int, *, is_verbatim: bool) -> Ragged | None:
    offsets = np.empty(grid[2] + 1, np.int64)
    text = _scan.csv_text(grid, place, is_verbatim, offsets)
    return None if text is None else Ragged(np.frombuffer(text, np.uint8, offsets[-1]), offsets)


def _is_doubtful(seen: Any) -> Any:
    """Whether a column is not all numbers, or has a -0 among integers, whose sign depends on how it is read."""
    return (seen & _OTHER > 0) | (seen & (_MINUS_ZERO | _FRACTION) == _MINUS_ZERO)


def _number_column(values: NDArray[np.float64], seen: int) -> pa.Array | None:
    gaps = np.isnan(values) if seen & _GAP else None
    if _is_doubtful(seen) or (gaps is not None and gaps.all()):  # among text, NA is a word
        return None
    if not seen & _FRACTION:
        values = (values if gaps is None else np.where(gaps, 0, values)).astype(np.int64)
    return number_array(values, gaps)


def scan_json_lines(data: bytes, request: Request) -> tuple[int, tuple[str, ...], dict[str, Cells]] | None:
    """The number of records, their keys, and the wanted columns."""
    rows, members = _scan.json_lines(data, MAX_COLUMNS) if IS_BUILT else (0, [])
    if not rows or not is_utf8(data):
        return None
    names, columns = tuple(member[0].decode() for member in members), {}
    for name, (_, opening, seen, values, packed_lengths) in zip(names, members, strict=True):
        if not request.wants(name):
            continue
        lengths = np.frombuffer(packed_lengths, np.int64)
        if opening == b'"':
            array = text_array(Ragged(np.frombuffer(values, np.uint8), offsets_of(lengths)))
        elif not values or name in request.text or (array := _number_column(np.frombuffer(values), seen)) is None:
            return None
        columns[name] = Cells(array, (lengths,) if opening == b"[" else (), Notation(), quoted=True)
    return (rows, names, columns) if len(set(names)) == len(names) else None
