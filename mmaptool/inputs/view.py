"""Reading an open dataset, or a view of one, as the input of `mmaptool.convert`."""

from __future__ import annotations

import functools
import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mmaptool.files import fs
from mmaptool.inputs.dataset import DatasetReader, checksums_of, runs_of_rows
from mmaptool.inputs.open_rows import OpenField, OpenRows
from mmaptool.inputs.reader import PART_BYTES, Block, Format, Input, Outline, Piece
from mmaptool.schema.coding import IDS_OF
from mmaptool.schema.rows import Records, Request, Typed
from mmaptool.schema.widening import ColumnType
from mmaptool.store.checksum import RunningChecksum
from mmaptool.store.columns import Column, Ragged
from mmaptool.store.integrity import check_manifest, refuse
from mmaptool.store.manifest import is_dataset, read_manifest

VIEW = "view"  # the format's name, and the recorded option that tells one view from another
INPUT = Input("the view", Format(VIEW, "view"), 0)
_ROWS_SAMPLED = 1024  # for the mean size of a row
_ROWS_MEASURED_AT_ONCE = 2**16
_MOST_VERIFIED = 10  # times the size of a view, or converting a few rows of a huge dataset would read all of it


class ViewReader(DatasetReader):
    """It reads the view that the options hold. A piece is a range of its rows, and its detail is the wanted fields."""

    maps_in_place = False

    @property
    def _view(self) -> OpenRows:
        assert self.options.view is not None
        return self.options.view

    @staticmethod
    def files(path: str) -> list[str]:
        return []

    def _folders(self) -> Sequence[str]:
        return [folder for folder in self._view.folders() if folder]

    def _meaning_of_ids(self) -> dict[str, Any]:
        """Return how the view's own fields were coded. It may leave out others of the same names."""
        readers = self._view.readers
        return {
            IDS_OF + (readers[name].spec.columns or [name])[place]: record
            for name, records in self._view.codings().items()
            for place, record in records.items()
        }

    def _meanings(self) -> Iterator[tuple[str, Mapping[str, Any]]]:
        for folder, meaning in super()._meanings():
            yield folder, {subject: value for subject, value in meaning.items() if not subject.startswith(IDS_OF)}
        yield INPUT.path, self._meaning_of_ids()

    def recipe(self) -> Mapping[str, Any]:
        return {**super().recipe(), VIEW: self._checksum()}

    def _checksum(self) -> str:
        """Return what tells these rows from any others, so that a repeated conversion adds nothing twice.

        Datasets have checksums of their own. Plain files and shared memory have none, so their rows are read.
        """
        readers = self._view.readers
        specs = {name: field.spec.to_dict() for name, field in readers.items()}
        digest = RunningChecksum(json.dumps([self._view.fingerprint, specs]).encode())
        for field in () if all(self._view.folders()) else readers.values():
            for start, stop, _ in _block_bounds([field], 0, field.rows):
                column = _read_column(field, start, stop)
                arrays = [column.values, column.offsets, column.shapes] if isinstance(column, Ragged) else [column]
                for array in arrays:
                    digest.update(b"" if array is None else array.tobytes())
        return digest.hexdigest()

    def cut(self, item: Input, request: Request) -> Outline:
        """Divide the rows into pieces of about PART_BYTES, judging by a sample of them."""
        readers = self._view.readers
        wanted = {name: readers[name] for name in request.among(list(readers))}
        count = next(iter(readers.values())).rows
        sample = np.arange(0, count, max(1, count // _ROWS_SAMPLED))
        row_bytes = max(1, _bytes_of_rows(list(wanted.values()), sample).sum() // max(len(sample), 1))
        edges = [*range(0, count, max(1, PART_BYTES // row_bytes)), count]
        pieces = [
            Piece(item, int((stop - start) * row_bytes), stop - start, start, stop, tuple(wanted))
            for start, stop in itertools.pairwise(edges)
        ]
        checksums = self._checksums_beneath(list(wanted), int(count * row_bytes))
        return Outline(pieces, {name: self._type_of(name) for name in wanted}, 0, checksums, list(readers))

    def _checksums_beneath(self, names: Sequence[str], view_bytes: int) -> list[tuple[str, int, str]]:
        """Return the files to verify first, so that damage gets no fresh checksums. A cache verifies remote ones."""
        checksums = []
        for folder in dict.fromkeys(self._view.paths()):
            if fs.storage_of(folder).is_local and is_dataset(folder):
                refuse(check_manifest(folder))
                manifest = read_manifest(folder)
                stored = [spec.name for spec in manifest.fields]
                # A view such as `packed` names its fields anew.
                checksums += checksums_of(folder, manifest, names if set(names) <= set(stored) else stored)
        is_affordable = sum(size for _, size, _ in checksums) <= max(_MOST_VERIFIED * view_bytes, PART_BYTES)
        return checksums if is_affordable else []

    def _type_of(self, name: str) -> ColumnType:
        return ColumnType(self._view.readers[name].spec, INPUT.path)

    def blocks(self, piece: Piece, request: Request) -> Iterator[Block]:
        fields = [self._view.readers[name] for name in piece.detail]
        for start, stop, size in _block_bounds(fields, piece.start, piece.stop or 0):
            yield Block(functools.partial(self._read, piece.detail, start, stop), size, stop - start)

    def _read(self, names: Sequence[str], start: int, stop: int) -> Records:
        readers = self._view.readers
        columns = {name: Typed(self._type_of(name), _read_column(readers[name], start, stop)) for name in names}
        return Records(stop - start, (), columns, lambda row: f"{INPUT.path}, row {start + row}")


READER = ViewReader


def _read_column(field: OpenField, start: int, stop: int) -> Column:
    taken = field.take(np.arange(start, stop, dtype=np.int64))
    return np.asarray(taken) if field.spec.kind == "fixed" else Ragged.from_rows(taken)


def _bytes_of_rows(fields: Sequence[OpenField], rows: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return how many bytes each of these rows takes in all the fields, without reading any value."""
    sizes = np.full(len(rows), sum(field.spec.row_bytes for field in fields), np.int64)
    for field in fields:
        if field.spec.kind != "fixed":
            sizes += field.row_shapes(rows).prod(axis=1) * field.spec.dtype.itemsize
    return sizes


def _block_bounds(fields: Sequence[OpenField], start: int, stop: int) -> Iterator[tuple[int, int, int]]:
    """Yield the start, stop and size of each run of rows that takes about BATCH_BYTES."""
    for first in range(start, stop, _ROWS_MEASURED_AT_ONCE):
        rows = np.arange(first, min(first + _ROWS_MEASURED_AT_ONCE, stop), dtype=np.int64)
        yield from runs_of_rows(_bytes_of_rows(fields, rows), first)
