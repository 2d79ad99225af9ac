"""Opening any inputs so that a page can pick rows from them."""

from __future__ import annotations

import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mmaptool.errors import InputError, UsageError
from mmaptool.files import fs
from mmaptool.inputs.dataset import meaning_in
from mmaptool.inputs.describe import Summary
from mmaptool.inputs.label_files import LABELLED_FORMATS
from mmaptool.inputs.options import ReadOptions
from mmaptool.inspection.scan import scan
from mmaptool.reading import Indices, opening
from mmaptool.reading.readers import FieldReader
from mmaptool.reading.storage import Storage
from mmaptool.schema.coding import IDS_OF
from mmaptool.schema.rows import Batch, join_batches
from mmaptool.store.columns import Column, Ragged, count_bytes, count_rows
from mmaptool.store.manifest import read_manifest
from mmaptool.store.schema import FieldSpec
from mmaptool.units import MiB

_BYTES_READ = 32 * MiB  # of rows, from inputs that can only be read in order
_FILES_READ = 200  # of many images or recordings


@dataclass(frozen=True)
class Browsable:
    """Browsable is rows that can be read in any order: all of the data's, or else some that were read into memory."""

    readers: Mapping[str, FieldReader]
    folders: Sequence[str] = ()  # of the datasets that they come from
    meaning: Mapping[str, Any] = field(default_factory=dict)  # such as sample rates, as those datasets record it
    is_whole: bool = True  # Otherwise they are only the first rows.
    is_shuffled: bool = False  # The files were read in random order.

    @property
    def rows(self) -> int:
        return min((reader.rows for reader in self.readers.values()), default=0)

    def unknown_id(self, name: str) -> int | None:
        """Return the code after the last line of a field's vocabulary, or None if it has no vocabulary."""
        record = self.meaning.get(IDS_OF + name)
        return record.get("size") if isinstance(record, dict) else None


def of_storage(storage: Storage) -> Browsable:
    """Return the rows of an open dataset or a view."""
    folders = [folder for folder in storage.folders() if folder]
    meaning: dict[str, Any] = {}
    for folder in folders:
        with suppress(InputError):  # The files that are mapped outlast a manifest that has been removed.
            meaning |= meaning_in(read_manifest(folder))
    return Browsable(storage.readers, folders, meaning)


def of_inputs(summary: Summary, options: ReadOptions) -> Browsable:
    """Return all the rows of inputs that can be mapped, and some of those of any others."""
    inputs = list(summary.inputs)
    if summary.format in ("dataset", "npy", "raw") and fs.storage_of(inputs[0].path).is_local:
        raw: dict[str, Any] = {"dtype": options.raw_dtype, "row_shape": options.raw_shape, "offset": options.raw_offset}
        with suppress(InputError, UsageError):  # A compressed file, for example, has to be read in order.
            return of_storage(opening.open([item.path for item in inputs], **raw)._own_storage())
    is_shuffled = summary.format in LABELLED_FORMATS and len(inputs) > 1
    if is_shuffled:  # The first files would all be of one class.
        inputs = random.Random(0).sample(inputs, min(len(inputs), _FILES_READ))
    readers: dict[str, FieldReader] = {}
    are_all = len(inputs) == len(summary.inputs)
    for some, has_ended in scan(inputs, options, _read_first_rows):
        readers |= some
        are_all = are_all and has_ended
    return Browsable(readers, is_whole=are_all, is_shuffled=is_shuffled)


def _read_first_rows(fields: Sequence[FieldSpec], batches: Iterator[Batch]) -> tuple[dict[str, FieldReader], bool]:
    """Return readers of the first rows, and whether those are all that there are."""
    held, size, has_ended = [], 0, True
    for batch in batches:
        held.append(batch)
        size += count_bytes(batch.columns)
        if size >= _BYTES_READ or batch.unfinished:
            has_ended = False
            break
    columns = join_batches(held).columns
    return {spec.name: _HeldReader(spec, columns[spec.name]) for spec in fields if count_rows(columns)}, has_ended


class _HeldReader(FieldReader):
    """A _HeldReader reads a column that is in memory."""

    def __init__(self, spec: FieldSpec, column: Column) -> None:
        self.spec, self.rows, self._column = spec, len(column), column

    def take(self, rows: Indices) -> Any:
        if isinstance(self._column, Ragged):
            return list(map(self._column.row, rows.tolist()))
        return self._column[rows]

    def row_shapes(self, rows: Indices) -> Indices:
        if not isinstance(self._column, Ragged):
            return super().row_shapes(rows)
        if self._column.shapes is None:
            return np.diff(self._column.offsets)[rows, None]
        return self._column.shapes[rows]
