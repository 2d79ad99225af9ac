"""The simplest kind of PNG, whose chunks are found here. Pillow's search for them slows a tiny one by half."""

from __future__ import annotations

import contextlib
import re
import struct
import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mmaptool.inputs.samples import picture

# The signature, a header for 8-bit RGB that is not interlaced, and the start of the pixels.
_START = re.compile(rb"\x89PNG\r\n\x1a\n\0\0\0\rIHDR.{8}\x08\x02\0\0\0.{8}IDAT", re.DOTALL)
_NUMBERS = struct.Struct(">16xII5xII4x")  # the width, the height, the header's CRC, and the bytes of pixels
_HEADER = slice(12, 29)
_END = b"\0\0\0\0IEND\xaeB`\x82"
_CRC_BYTES = 4


def plain_png_pixels(content: bytes, most_bytes: int) -> NDArray[Any] | None:
    """Decode a PNG that holds one chunk of RGB pixels and nothing else. Return None for any other, or a larger one."""
    if not _START.match(content):
        return None
    width, height, crc, size = _NUMBERS.unpack_from(content)
    is_plain = content[_NUMBERS.size + size + _CRC_BYTES :] == _END and zlib.crc32(content[_HEADER]) == crc
    if is_plain and 0 < 3 * width * height <= most_bytes:
        with contextlib.suppress(ValueError):  # It is damaged, which the usual way reports.
            pixels = content[_NUMBERS.size : _NUMBERS.size + size]
            image = picture.pillow().frombytes("RGB", (width, height), pixels, "zip", "RGB")
            return np.ndarray((height, width, 3), np.uint8, image.tobytes())
    return None
