"""`Dataset.share`: every field copied into one block of shared memory."""

from __future__ import annotations

import pickle
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mmaptool.errors import DamagedError
from mmaptool.machine.shm.arrays import SharedBlock
from mmaptool.reading.codings import Codings
from mmaptool.reading.ragged import RaggedReader, open_readers
from mmaptool.reading.readers import FieldReader, scan
from mmaptool.reading.storage import Origin, Readers, Storage
from mmaptool.reading.streams import stream_of
from mmaptool.store.extents import Extent, Segment, StoredField
from mmaptool.units import MiB

_ALIGNMENT = 64
_COPY_BYTES = 4 * MiB


@dataclass(frozen=True)
class _SharedFields(Origin):
    """_SharedFields is the origin of a dataset in shared memory.

    The pickled list of its fields follows the data in the block, since columns' names would make a handle large.
    """

    block: SharedBlock
    list_offset: int
    identity: object
    coded: Codings

    def open(self) -> Readers:
        memory = self.block.bytes(writable=False)
        fields = pickle.loads(memory[self.list_offset :].data)
        return open_readers(fields, lambda extents: [_view(memory, extent) for extent in extents])

    def identify(self, readers: Readers) -> object:
        return self.identity

    def codings(self) -> Codings:
        return self.coded


def share(storage: Storage) -> Storage:
    """Copy every field into one block of shared memory, unless it is there already, and return a storage over that.

    DataLoader workers then all read the one copy in RAM.
    """
    readers = storage.readers
    if isinstance(storage.origin, _SharedFields):
        return Storage(storage.origin, readers)
    layout = _Placement()
    fields = [layout.add(reader) for reader in readers.values()]
    listed = np.frombuffer(pickle.dumps(fields), np.uint8)
    block = SharedBlock.allocate(layout.size + len(listed))
    memory = block.bytes(writable=True)
    memory[layout.size :] = listed
    for reader, field in zip(readers.values(), fields, strict=True):
        _fill(memory, field.segments[0], reader)
    return Storage(_SharedFields(block, layout.size, storage.identity, storage.codings()))


class _Placement:
    """A _Placement lays out arrays one after another in a block that is yet to be allocated, of `size` bytes."""

    def __init__(self) -> None:
        self.size = 0

    def add(self, reader: FieldReader) -> StoredField:
        """Reserve room for a field's arrays in the block of shared memory, and return where they will lie."""
        spec = reader.spec
        if spec.kind == "fixed":
            return StoredField(spec, (Segment(reader.rows, self._extent(spec.dtype, reader.rows, *spec.fixed_shape)),))
        values, offsets = self._extent(spec.dtype, len(stream_of(reader))), self._extent(np.int64, reader.rows + 1)
        shapes = self._extent(np.int64, reader.rows, len(spec.shape)) if "shapes" in spec.roles else None
        return StoredField(spec, (Segment(reader.rows, values, offsets, shapes),))

    def _extent(self, dtype: Any, *shape: int) -> Extent:
        extent = Extent("shared memory", self.size, np.dtype(dtype), shape)
        self.size = -(-extent.end // _ALIGNMENT) * _ALIGNMENT
        return extent


def _view(memory: NDArray[np.uint8], extent: Extent) -> NDArray[Any]:
    return np.ndarray(extent.shape, extent.dtype, memory, extent.offset)


def _fill(memory: NDArray[np.uint8], segment: Segment, reader: FieldReader) -> None:
    """Copy a field into the shared memory reserved for it: its values, and for ragged rows their offsets and shapes."""
    values = _view(memory, segment.values)
    source = stream_of(reader) if segment.offsets else reader
    step = max(1, _COPY_BYTES // (values[:1].nbytes or 1))
    for start in range(0, len(values), step):
        values[start : start + step] = source.run(start, min(start + step, len(values)))
    if segment.offsets is None:
        return
    offsets = _view(memory, segment.offsets)
    for rows in scan(reader.rows):
        shapes = reader.row_shapes(rows)
        offsets[rows + 1] = offsets[rows[0]] + shapes.prod(axis=1).cumsum()
        if segment.shapes:
            _view(memory, segment.shapes)[rows] = shapes
        if isinstance(reader, RaggedReader):
            # The values were copied as one stream, which is right only if the stored rows follow with no gaps.
            segments, starts, stops = reader.locate(rows)
            if (offsets.take([rows, rows + 1]) != reader.firsts[segments] + [starts, stops]).any():
                raise DamagedError(f"{reader.spec.name!r} has values that belong to no row", "run `mmaptool verify`")
