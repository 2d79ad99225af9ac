"""MNIST's IDX: two zero bytes, a type, the number of dimensions, their lengths, then the values. All big-endian."""

from __future__ import annotations

import math
import struct

import numpy as np

from mmaptool.errors import DamagedError
from mmaptool.files import fs
from mmaptool.inputs.arrays.dense import MAX_DIMENSIONS, checked_extent, sole_member
from mmaptool.inputs.arrays.reader import FETCH_AGAIN, ArrayReader, Member
from mmaptool.inputs.compression import Stream
from mmaptool.inputs.reader import Probe

_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def _shape(head: bytes) -> tuple[int, ...]:
    """Empty unless this is a header."""
    if len(head) < 4 or head[0] or head[1] or head[2] not in _DTYPES or head[3] > MAX_DIMENSIONS:
        return ()
    return struct.unpack_from(f">{head[3]}I", head, 4) if len(head) >= 4 + 4 * head[3] else ()


class IdxReader(ArrayReader):
    @staticmethod
    def recognises(probe: Probe) -> bool:
        if not (shape := _shape(probe.head)):
            return False
        # Four bytes are a weak sign, so the size must agree, where it is known, or else the name.
        size = 4 + 4 * len(shape) + math.prod(shape) * np.dtype(_DTYPES[probe.head[2]]).itemsize
        return size == probe.size or bool(probe.compression) or "idx" in fs.name(probe.path).lower()

    def members(self, path: str) -> list[Member]:
        with Stream(path) as stream:
            head = stream.read(4 + 4 * MAX_DIMENSIONS)
        if not (shape := _shape(head)):
            raise DamagedError(f"{path} has no IDX header", FETCH_AGAIN)
        extent = checked_extent(path, 4 + 4 * len(shape), np.dtype(_DTYPES[head[2]]), shape)
        return [sole_member("data", extent, stream.compression)]


READER = IdxReader
