"""Images whose pixels are class ids, which no conversion of colour or smoothing may touch."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mmaptool.errors import InputError
from mmaptool.inputs.options import ReadOptions
from mmaptool.inputs.samples import picture
from mmaptool.inputs.samples.encoded import Encoded
from mmaptool.inputs.samples.picture import Size
from mmaptool.inputs.samples.resizing import Scaling, resized_ids, scaling_for
from mmaptool.schema.rows import Request

MASK_NAME = re.compile(r"mask|label|annot|seg(?:ment|s?\b|_)|trimap|ground.?truth|(?<![a-z])gt", re.IGNORECASE)
_FEW_IDS = 64
_TURNED = range(2, 9)  # the EXIF orientations that rotate or flip an image
_VOID = 255  # the id that is usually given to pixels of no class


class Alignment(NamedTuple):
    """An Alignment is what a mask takes from its image, so that the two line up."""

    orientation: int | None = None  # of EXIF, if the mask must be turned with the image
    scaling: Scaling | None = None


def decode_mask(encoded: Encoded, options: ReadOptions, alignment: Alignment) -> NDArray[Any]:
    """Return a mask's class ids, upright, as height × width. With a palette, the ids are its indices."""
    with picture.opened(encoded) as image:
        if picture.is_lossy(image, encoded):
            raise InputError(
                f"{encoded.where}: a mask holds class ids, and the lossy compression of this one has changed them",
                "export the masks as PNG; or leave out :mask, and round the shades to ids yourself with --map",
            )
        dtype = picture.pixel_dtype(image)
        greatest = picture.greatest_value(image) if image.mode == "L" or image.format == "PPM" else None
        if dtype.kind == "f" or picture.is_deep_colour(image):
            what = "floats" if dtype.kind == "f" else "16-bit colours"
            raise InputError(f"{encoded.where}: a mask holds class ids, and this holds {what}", picture.KEEP_ENCODED)
        picture.load(image, encoded.where)
        upright = picture.upright(image, alignment.orientation or picture.orientation_of(image))
        ids = _one_band(upright, encoded.where).astype(dtype, copy=False)
    if greatest and greatest < np.iinfo(dtype).max:  # Pillow has stretched 4-bit ids, say, to the range of 8 bits
        ids = np.rint(ids * np.float32(greatest / np.iinfo(dtype).max)).astype(dtype)
    return alignment.scaling.of_ids(ids) if alignment.scaling else resized_ids(ids, options)


def _one_band(image: Any, where: str) -> NDArray[Any]:
    """Return a mask's class ids as one channel, though it may be saved as RGB greys or drawn in its alpha channel.

    Raise InputError if it is in colour, which gives no ids.
    """
    pixels = np.asarray(image)
    if pixels.ndim == 2:
        return pixels
    first_band, last_band = pixels[..., 0], pixels[..., -1]
    if image.mode not in ("LA", "PA") and (pixels[..., 1:3] != pixels[..., :1]).any():
        raise InputError(
            f"{where}: a mask holds class ids, and this holds colours, with no palette to number them",
            f"save the ids as a grey or palette PNG; or {picture.KEEP_ENCODED}",
        )
    is_drawn_in_alpha = "A" in image.mode and np.ptp(last_band) and not np.ptp(first_band)
    return last_band if is_drawn_in_alpha else np.ascontiguousarray(first_band)


def align(mask: Encoded, images: Mapping[str, Encoded], request: Request, options: ReadOptions) -> Alignment:
    """Return how a mask must be turned and scaled to line up with one of its sample's images.

    Raise InputError if that cannot be told, or if their proportions differ and they are to be cropped, since the crops
    would then cover different regions.
    """
    if len(images) < 2:
        return Alignment()
    not_photos = request.masks | request.encoded
    photos = [encoded for name, encoded in images.items() if request.wants(name) and name not in not_photos]
    with picture.opened(mask) as image:
        has_orientation = picture.orientation_of(image) is not None
        mask_size = picture.upright_size(image)
    for photo in photos:
        with picture.opened(photo) as image:
            orientation = None if has_orientation else picture.orientation_of(image)
            photo_size = picture.upright_size(image)
        stored_size = photo_size[::-1] if orientation in picture.SIDEWAYS else photo_size
        fits_upright = _have_same_proportions(mask_size, photo_size)
        fits_as_stored = orientation in _TURNED and _have_same_proportions(mask_size, stored_size)
        if fits_upright and fits_as_stored:
            raise InputError(
                f"{mask.where}: its image has the EXIF orientation {orientation}, so the mask fits it in two ways",
                f"save the mask with the orientation 1 if it was drawn upright, and otherwise with {orientation}; "
                "or leave out such samples with --skip-bad",
            )
        if fits_upright or fits_as_stored:
            return Alignment(orientation if fits_as_stored else None, scaling_for(photo_size, options))
    if photos and options.image_size:
        raise InputError(
            f"{mask.where}: the mask is {mask_size[0]}x{mask_size[1]} and its image {photo_size[0]}x{photo_size[1]}, "
            "so their crops differ",
            "give them the same proportions, or leave out such samples with --skip-bad",
        )
    return Alignment()


def _have_same_proportions(first: Size, second: Size) -> bool:
    """Return whether two sizes have one aspect ratio, allowing for a pixel of rounding."""
    return abs(first[0] * second[1] - first[1] * second[0]) <= max(*first, *second)


@functools.lru_cache
def is_named_like_mask(name: str) -> bool:
    """Return whether a field has a name such as `masks` or `seg.png`."""
    return MASK_NAME.search(name) is not None


def looks_like_mask(image: Any, encoded: Encoded, name: str) -> bool:
    """Return whether an image seems to hold class ids, which must not be blended when it is resized.

    The sign is that it has few values. Less will do if `name`, its field's, is like "mask".
    """
    if picture.is_lossy(image, encoded) or image.mode == "F":
        return False
    if is_named_like_mask(name):
        return image.mode not in ("RGB", "RGBA") or image.getcolors(_FEW_IDS) is not None
    if image.mode.startswith("I"):
        values = np.asarray(image)
        return bool(np.all((values >= -1) & (values < _FEW_IDS) | (values == _VOID)))
    if image.mode not in ("L", "P"):
        return False
    used = [value for _, value in image.getcolors(_FEW_IDS) or ()]
    return len(used) > 1 and all(value < _FEW_IDS or value == _VOID or image.mode == "P" for value in used)
