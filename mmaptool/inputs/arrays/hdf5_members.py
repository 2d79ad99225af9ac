"""HDF5 datasets as members, with their values as stored.

Contiguous ones are read as plain bytes, since h5py runs one thread at a time.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np

from mmaptool.errors import DamagedError, InputError, require
from mmaptool.files import fs
from mmaptool.inputs.arrays.damage import FETCH_AGAIN, short_file
from mmaptool.inputs.arrays.dense import InFile, checked_extent
from mmaptool.inputs.arrays.hdf5_chunks import filters_of, is_deflated, read_deflated
from mmaptool.inputs.arrays.members import Member, ReadRows, Refused
from mmaptool.inputs.reader import BATCH_BYTES
from mmaptool.store.columns import Column, Ragged
from mmaptool.store.schema import FieldSpec
from mmaptool.units import MiB

_MAX_BATCH_BYTES = 32 * MiB  # chunks that span more rows than this holds are decompressed more than once
_VARIABLE_ROWS_PER_BATCH = 2048  # their sizes are unknown until they are read
_MOST_UNWRITTEN_BYTES = 256 * MiB  # A smaller dataset is read however little of it has been written.
_LEAST_WRITTEN = 0.001
_TRUNCATED = re.compile(r"truncated file: eof = (\d+), .*stored_eof = (\d+)")


def load_h5py() -> Any:
    return require("h5py", extra="hdf5", purpose="reading HDF5")


@contextmanager
def open_file(path: str) -> Iterator[Any]:
    """Open a local or remote HDF5 file, and turn h5py's errors, then or while it is read, into InputError."""
    try:
        opened = nullcontext(path) if fs.storage_of(path).is_local else fs.open(path)
        with opened as source, load_h5py().File(source, "r") as file:
            yield file
    except InputError:
        raise
    except BlockingIOError as error:
        raise InputError(f"{path} is locked by a program that is writing it", "wait until that has ended") from error
    except (KeyError, OSError, RuntimeError, TypeError, ValueError) as error:
        if getattr(error, "errno", None):  # the system failed, which says nothing of the file
            raise
        sizes = _TRUNCATED.search(str(error))
        if sizes:
            raise short_file(path, size=fs.size(path), needed=int(sizes[2])) from error
        raise DamagedError(f"{path} cannot be read as HDF5: {error}", FETCH_AGAIN) from error


def stored_member(path: str, name: str, dataset: Any) -> Member:
    """Return the reader for an h5py dataset's values as they are stored, or one that says why it cannot be read.

    A contiguous dataset is read as plain bytes of the file, since h5py runs only one thread at a time.
    """
    reason = _why_unreadable(dataset)
    if reason:
        return refused(path, name, reason)
    variable_type = load_h5py().check_vlen_dtype(dataset.dtype)
    if variable_type in (str, bytes):
        return _VariableLength(path, dataset, FieldSpec.text(name))
    if variable_type is not None:
        return _VariableLength(path, dataset, FieldSpec(name, "ragged", np.dtype(variable_type.str), (None,)))
    offset = dataset.id.get_offset()  # None unless the dataset is contiguous
    shape = (*(dataset.shape or (1,)), *dataset.dtype.shape)
    extent = checked_extent(path, 0, _without_metadata(dataset.dtype.base), shape)
    has_numpys_layout = dataset.id.get_type() == load_h5py().h5t.py_create(dataset.dtype, logical=True)
    if offset is not None and has_numpys_layout and dataset.id.get_storage_size() == extent.nbytes > 0:
        return InFile(name, checked_extent(path, offset, extent.dtype, shape))
    spec = FieldSpec(name, "fixed", extent.dtype, shape[1:])
    if has_numpys_layout and not dataset.dtype.shape and is_deflated(dataset):
        return _Deflated(path, dataset, spec)
    return DatasetMember(path, dataset, spec)


def refused(path: str, name: str, reason: str) -> Refused:
    """Return a member that raises if it is picked. `reason` ends a sentence about the dataset."""
    return Refused(name, InputError(f"{path}, dataset {name!r}, {reason}", "pick the others with --field"))


def text_attribute(item: Any, name: str) -> str:
    """Return an attribute of a dataset or group as text, or "" if it is missing or is not text."""
    value = item.attrs.get(name, "")
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return value if isinstance(value, str) else ""


def _why_unreadable(dataset: Any) -> str | None:
    """Return why a dataset cannot be converted, as the end of a sentence, or None if it can be."""
    h5py = load_h5py()
    try:
        dtype = dataset.dtype
    except (TypeError, ValueError):
        return "has a type that numpy lacks"
    variable_type = h5py.check_vlen_dtype(dtype)
    if dataset.shape is None or not dtype.itemsize:
        return "has no values"
    if dataset.is_virtual or dataset.external:
        return "is kept in other files, which would be read as zeros if missing"
    is_text_or_ragged = variable_type in (str, bytes) or (variable_type is not None and variable_type.kind in "biufc")
    if dtype.hasobject and not is_text_or_ragged:
        return "holds references, or records with members of varying length"
    if dtype.hasobject and dataset.ndim > 1:
        return "has several values of varying length in each row"
    if math.prod(dataset.shape) * dtype.itemsize > _MOST_UNWRITTEN_BYTES and _written_share(dataset) < _LEAST_WRITTEN:
        return f"declares the shape {dataset.shape}, and almost none of it has been written"
    for code, label in filters_of(dataset):
        if not h5py.h5z.filter_avail(code):
            return f"needs the filter {code} ({label.decode('latin-1')[:40]}): set HDF5_PLUGIN_PATH to its folder"
    return None


def _written_share(dataset: Any) -> float:
    """Return the share of an HDF5 dataset that was really written, or more; the rest reads as its fill value.

    A tiny file can declare a huge dataset, which is refused by this.
    """
    size = math.prod(dataset.shape)
    stored_share: float = dataset.id.get_storage_size() / (size * dataset.dtype.itemsize)
    if not dataset.chunks or stored_share >= _LEAST_WRITTEN:
        return stored_share
    return float(dataset.id.get_num_chunks() * math.prod(dataset.chunks) / size)  # They may be compressed.


def _without_metadata(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return the dtype without the encodings and enumerations that h5py notes, which .npy cannot keep."""
    return np.lib.format.drop_metadata(dtype)  # type: ignore[no-any-return, attr-defined, unused-ignore]


class DatasetMember(Member):
    """A DatasetMember is read through h5py, as a chunked or compressed dataset must be."""

    def __init__(self, path: str, dataset: Any, spec: FieldSpec) -> None:
        super().__init__(spec, dataset.shape[0] if dataset.shape else 1)
        self._path, self._key = path, dataset.name
        self._chunk_rows = dataset.chunks[0] if dataset.chunks else 1

    @property
    def batch_bytes(self) -> int:
        """Return how many bytes of rows to read at once."""
        # A batch takes whole rows of chunks where it can, so that no chunk is decompressed twice.
        chunk_row_bytes = max(1, self._chunk_rows * self.row_bytes)
        chunk_rows_per_batch = max(1, BATCH_BYTES // chunk_row_bytes)
        return min(chunk_rows_per_batch * chunk_row_bytes, _MAX_BATCH_BYTES)

    @contextmanager
    def open(self) -> Iterator[ReadRows]:
        with open_file(self._path) as file:
            dataset = file[self._key]
            yield lambda start, stop: self._as_column(self._slice(dataset, start, stop), start)

    def _slice(self, dataset: Any, start: int, stop: int) -> Any:
        """Read these rows with h5py. A scalar dataset has one row."""
        return dataset[start:stop] if dataset.shape else [dataset[()]]

    def _as_column(self, rows: Any, start: int) -> Column:
        """Turn rows as h5py gives them into a column. `start` numbers the first, for error messages."""
        return np.asarray(rows, self.spec.dtype)


class _Deflated(DatasetMember):
    """A _Deflated member is gzipped. h5py only fetches its chunks, so that many threads can decompress them."""

    def _slice(self, dataset: Any, start: int, stop: int) -> Any:
        return read_deflated(dataset, start, stop)


class _VariableLength(DatasetMember):
    """A _VariableLength member has rows of text or of numbers, each of its own length."""

    def __init__(self, path: str, dataset: Any, spec: FieldSpec) -> None:
        super().__init__(path, dataset, spec)
        self._chunk_rows = 1
        self._file_bytes = fs.size(path)

    @property
    def row_bytes(self) -> int:
        # Such values are never compressed, so the file's size bounds theirs.
        return self.spec.row_bytes + self._file_bytes // max(1, self.count_rows())

    def rows_within(self, start: int, budget: int) -> int:
        return min(_VARIABLE_ROWS_PER_BATCH, super().rows_within(start, budget))

    def _as_column(self, rows: Any, start: int) -> Column:
        """Pack the rows into one ragged column. Raise InputError for text that is not UTF-8."""
        if self.spec.kind == "ragged":
            return Ragged.from_rows(list(rows))
        for number, row in enumerate(rows, start):
            try:
                row.decode()
            except UnicodeDecodeError as error:
                raise InputError(
                    f"{self._path}, row {number}, dataset {self.spec.name!r}: the text is not UTF-8: {error}",
                    "pick the others with --field, or decode it yourself with --reader",
                ) from None
        return Ragged.from_bytes(list(rows))
