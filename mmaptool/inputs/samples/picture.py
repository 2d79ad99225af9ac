"""An image file as Pillow opens it: what its header says, and what Pillow would get wrong."""

from __future__ import annotations

import contextlib
import functools
import importlib
import math
import re
import struct
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from mmaptool.errors import InputError, require
from mmaptool.inputs.registry import IMAGE_MAGIC
from mmaptool.inputs.samples.encoded import Encoded
from mmaptool.units import MiB

HEAD_BYTES = 64
MAX_PIXELS = 178_956_970  # where Pillow takes a file for a decompression bomb; 512 MiB as RGB
KEEP_ENCODED = "keep such files as they are with --field NAME:bytes, or decode them with --reader"
_MAX_PNG_NOTE_BYTES = 16 * MiB  # of a colour profile or a text, unpacked. Pillow's own limit is 1 MiB.

Size = tuple[int, int]  # height, width

_ORIENTATION_TAG = 0x0112
# For each EXIF orientation, the member of Pillow's Transpose that undoes it.
_UPRIGHT = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}
SIDEWAYS = (5, 6, 7, 8)
# What Pillow commonly notes of a PNG or JPEG, none of which can hold an orientation.
_PLAIN_NOTES = {"dpi", "gamma", "srgb", "chromaticity", "icc_profile", "progressive", "progression", "adobe"}
_PLAIN_NOTES |= {"adobe_transform", "comment", "jfif", "jfif_version", "jfif_unit", "jfif_density"}
# TIFF's tags.
_BITS, _PHOTOMETRIC, _BANDS, _PLANAR, _SAMPLE_FORMAT, _GDAL_NO_DATA = 258, 262, 277, 284, 339, 42113
_DEPTH = re.compile(r";(\d+)")
_DEEP_LAYOUT = re.compile("(?:RGBA?|LA);16[BLN]")  # those in which both bytes of a colour can be had
_SWAPPED_TWICE = ("I;16BS", "I;32BS", "F;32BF")  # by libtiff, and then by Pillow


@functools.cache
def pillow() -> Any:
    """Return the PIL.Image module, or raise an error that says how to install it."""
    module = require("PIL.Image", extra="images", purpose="reading images")
    png: Any = importlib.import_module("PIL.PngImagePlugin")
    png.MAX_TEXT_CHUNK = max(png.MAX_TEXT_CHUNK, _MAX_PNG_NOTE_BYTES)
    return module


def image_type(head: bytes) -> str | None:
    """Return Pillow's name for the format that starts with these bytes, or None if it is not one that is read."""
    match = IMAGE_MAGIC.match(head)
    return match.lastgroup if match else None


def checked_type(head: bytes) -> str:
    """Return Pillow's name for the format that starts with these bytes. Raise ValueError if there is none."""
    found = image_type(head)
    if not found:
        raise ValueError("it is of no known type" if head else "it is empty")
    return found


@contextlib.contextmanager
def opened(encoded: Encoded) -> Iterator[Any]:
    """Open an image with Pillow, without decoding it. Raise InputError if it is damaged, huge or would be misread."""
    with encoded.decoding("image") as file:
        found = checked_type(file.read(HEAD_BYTES))
        try:
            image = pillow().open(file, formats=[found])
        except pillow().DecompressionBombError:
            raise _too_large(encoded.where) from None
        except (pillow().UnidentifiedImageError, KeyError):
            if found == "TIFF":
                cause = "its TIFF header is damaged, or it has 64-bit values or more bands than Pillow reads"
                raise encoded.damaged("image", cause, f"if it is sound, {KEEP_ENCODED}") from None
            raise ValueError(f"its {found} header is damaged, or of a kind that Pillow does not support") from None
        if math.prod(image.size) > MAX_PIXELS:
            raise _too_large(encoded.where)
        _check_frames(image, encoded.where)
        if image.format == "TIFF":
            _check_tiff(image, encoded.where)
        if is_deep_colour(image) and not _DEEP_LAYOUT.fullmatch(layout_of(image)[0]):
            raise _misread(encoded.where, "colours of over 8 bits")
        yield image


def _too_large(where: str) -> InputError:
    return InputError(f"{where}: it has over {MAX_PIXELS:,} pixels, the limit", "cut it into tiles")


def _check_frames(image: Any, where: str) -> None:
    """Refuse an animation, or a TIFF of several pages."""
    if image.format != "MPO" and getattr(image, "is_animated", False):  # a phone's extra frames are previews
        frames = f"{image.n_frames} {'pages' if image.format == 'TIFF' else 'frames'}"
        hint = f"{KEEP_ENCODED}, or leave them out with --skip-bad"
        raise InputError(f"{where}: it has {frames}, and a row holds one image", hint)


def _check_tiff(image: Any, where: str) -> None:
    """Refuse a TIFF that Pillow would misread, or of which it would lose bands."""
    tags, bands = image.tag_v2, image.tag_v2.get(_BANDS, 1)
    is_compressed = image.tile[0][0] == "libtiff"
    if is_compressed and layout_of(image)[0] in _SWAPPED_TWICE:
        raise _misread(where, "compressed big-endian values")
    if bands > 1 and tags.get(_PLANAR) == 2 and bits_of(image) > 8:
        raise _misread(where, "16-bit bands that are stored one after another")
    if bands > len(image.getbands()) or image.mode == "RGBX":
        raise _misread(where, f"{bands} bands")
    if tags.get(_PHOTOMETRIC) == 0 and bits_of(image) > 8:
        warnings.warn("a TIFF says that 0 is white; with more than 8 bits, its values stay as stored", stacklevel=1)


def no_data_of(image: Any) -> float | None:
    """Return the number that marks a missing pixel in a GeoTIFF of grey with over 8 bits, if it has one."""
    if image.format != "TIFF" or pixel_dtype(image) == np.uint8:
        return None
    marker = float(image.tag_v2.get(_GDAL_NO_DATA, "nan"))
    return None if math.isnan(marker) else marker


def is_deep_colour(image: Any) -> bool:
    """Return whether an image that is not yet loaded has several bands of over 8 bits."""
    return bits_of(image) > 8 and pixel_dtype(image) == np.uint8


def is_lossy(image: Any, encoded: Encoded) -> bool:
    """Return whether an image's compression changes its pixels, in which case it cannot hold a mask's class ids."""
    if image.format == "WEBP":
        return b"VP8 " in encoded.head()
    return image.format in ("JPEG", "MPO", "AVIF") or image.info.get("compression") in ("jpeg", "tiff_jpeg")


def check_whole(encoded: Encoded) -> None:
    """Decode an image only to raise DamagedError if it is damaged. A TIFF may be sound though Pillow cannot open it."""
    with encoded.decoding("image") as file:
        found = checked_type(file.read(HEAD_BYTES))
        unjudged = [pillow().DecompressionBombError]
        if found == "TIFF":
            unjudged.append(pillow().UnidentifiedImageError)
        with contextlib.suppress(*unjudged):
            image = pillow().open(file, formats=[found])
            image.draft(None, (1, 1))
            image.load()


def load(image: Any, where: str) -> None:
    """Decode an image. Raise InputError if Pillow has given some value the wrong sign.

    Pillow takes all of a TIFF's 8-bit values for unsigned, and all its 32-bit ones for signed.
    """
    image.decodermaxblock = 2**20  # each block is a round trip through the GIL
    image.load()
    if image.format == "TIFF":
        is_signed = image.tag_v2.get(_SAMPLE_FORMAT, (1,))[0] == 2
        if image.mode == "L" and is_signed and image.getextrema()[1] > np.iinfo(np.int8).max:
            raise _misread(where, "negative 8-bit values")
        if image.mode == "I" and not is_signed and image.getextrema()[0] < 0:
            raise _misread(where, "32-bit values of 2,147,483,648 or more")


def _misread(where: str, what: str) -> InputError:
    return InputError(f"{where}: it has {what}, which Pillow misreads", KEEP_ENCODED)


def layout_of(image: Any) -> tuple[Any, ...]:
    """Return the arguments of Pillow's decoder, of which the first names the stored pixels, such as RGB;16B.

    Pillow forgets them once the image is loaded.
    """
    arguments = image.tile[0][3] if image.tile else ""
    return arguments if isinstance(arguments, tuple) else (arguments,)


def bits_of(image: Any) -> int:
    """Return the bits in each stored value of an image that is not yet loaded, or 8 if its header does not say.

    Pillow's mode does not tell: it opens 16-bit colour as plain RGB.
    """
    if image.format == "TIFF":
        return int(max(image.tag_v2.get(_BITS, (1,))))
    if image.format == "PPM":
        return greatest_value(image).bit_length()
    depth = _DEPTH.search(layout_of(image)[0]) if image.format == "PNG" else None
    return int(depth[1]) if depth else 8


def greatest_value(image: Any) -> int:
    """Return the stored value that Pillow stretches to white, for an image that is not yet loaded.

    A mask's class ids must be scaled back by it.
    """
    if image.format != "PPM":
        return (1 << bits_of(image)) - 1
    has_own_maximum = image.mode != "1" and image.tile and image.tile[0][0] != "raw"
    if has_own_maximum:
        return int(layout_of(image)[-1])
    return 65535 if image.mode == "I" else 255


def pixel_dtype(image: Any) -> np.dtype[Any]:
    """Return the dtype in which Pillow gives an image's pixels."""
    # Pillow opens 16-bit PGM, and in older versions PNG, in its 32-bit mode.
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM")):
        return np.dtype("<u2")
    return np.dtype({"I": "<i4", "F": "<f4"}.get(image.mode, "u1"))


def orientation_of(image: Any) -> Any:
    """Return an image's EXIF orientation, or None. Ask after loading, since Pillow turns a TIFF as it loads."""
    has_all_notes = image.format == "JPEG" or (image.format == "PNG" and not image.tile)  # A PNG's may come last.
    if has_all_notes and image.info.keys() <= _PLAIN_NOTES:
        return None
    try:
        return image.getexif().get(_ORIENTATION_TAG)
    except (SyntaxError, struct.error):  # a broken EXIF block does not harm the pixels
        return None


def is_turned(image: Any) -> bool:
    """Return whether an image's EXIF orientation rotates or flips it."""
    return orientation_of(image) in _UPRIGHT


def upright(image: Any, orientation: Any) -> Any:
    """Return the image rotated or flipped so as to undo this EXIF orientation."""
    return image.transpose(pillow().Transpose[_UPRIGHT[orientation]]) if orientation in _UPRIGHT else image


def upright_size(image: Any) -> Size:
    """Return an image's height and width as it is seen, once its EXIF orientation is applied."""
    # Pillow gives a TIFF's size already turned in some versions, and not in others.
    if image.format == "TIFF" and orientation_of(image) in SIDEWAYS:
        image.load()
    width, height = image.size
    return (width, height) if orientation_of(image) in SIDEWAYS else (height, width)
