"""The size that --image-size or --short-side gives an image, and scaling pixels and class ids to it."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mmaptool.inputs.options import ReadOptions
from mmaptool.inputs.samples import picture
from mmaptool.inputs.samples.picture import SIDEWAYS, Size


class Scaling(NamedTuple):
    """A Scaling brings an image to `size`. If it `crops`, the image covers that size and its centre is kept."""

    size: Size
    crops: bool

    def before_turning(self, orientation: Any) -> Scaling:
        """Return the scaling of an image that is turned upright afterwards."""
        return self._replace(size=self.size[::-1]) if orientation in SIDEWAYS else self

    def of_image(self, image: Any, exact_size: tuple[float, float] | None = None) -> Any:
        """Scale one of Pillow's images with a bicubic filter.

        `exact_size` is its width and height before rounding, if it is a JPEG that was decoded at a smaller size.
        """
        height, width = self.size
        full_width, full_height = exact_size or image.size
        left = top = 0.0
        if self.crops:
            scale = min(full_width / width, full_height / height)
            left, top = max(0, (full_width - width * scale) / 2), max(0, (full_height - height * scale) / 2)
        box = (left, top, full_width - left, full_height - top)
        return image.resize((width, height), picture.pillow().Resampling.BICUBIC, box)

    def of_pixels(self, pixels: NDArray[Any]) -> NDArray[Any]:
        """Scale pixels of any depth. Pillow resamples over 8 bits only in a single band of 32."""
        if pixels.ndim > 2:
            return np.dstack([self.of_pixels(band) for band in np.moveaxis(pixels, -1, 0)])
        is_float = pixels.dtype.kind == "f"
        band = picture.pillow().fromarray(pixels.astype(np.float32 if is_float else np.int32))
        resized = np.asarray(self.of_image(band))
        if pixels.dtype.kind == "u":
            resized = resized.clip(0, np.iinfo(pixels.dtype).max)  # Bicubic resampling overshoots at edges.
        return resized.astype(pixels.dtype, copy=False)

    def of_ids(self, ids: NDArray[Any]) -> NDArray[Any]:
        """Scale a mask, giving each new pixel the id that is nearest to its centre.

        Blending, as for an image, would make up ids between the classes.
        """
        scales = [old / new for old, new in zip(ids.shape[:2], self.size, strict=True)]
        if self.crops:
            scales = [min(scales)] * 2
        rows, columns = (
            (old / 2 + (np.arange(new) + 0.5 - new / 2) * scale).astype(np.intp)
            for old, new, scale in zip(ids.shape[:2], self.size, scales, strict=True)
        )
        resized: NDArray[Any] = ids[np.ix_(rows, columns)]
        return resized


def scaling_for(size: Size, options: ReadOptions) -> Scaling | None:
    """Return the scaling that the options ask for an upright image of this size, or None if it stays as it is."""
    if options.image_size:
        return Scaling(options.image_size, crops=True)
    short_side, (height, width) = options.short_side, size
    if not short_side or min(size) <= short_side:
        return None
    # The longer side is rounded down, as by torchvision's Resize.
    return Scaling((height * short_side // min(size), width * short_side // min(size)), crops=False)


def scaling_of(image: Any, options: ReadOptions) -> Scaling | None:
    """Return the scaling for one of Pillow's images. Its orientation is read only if that matters."""
    return scaling_for(picture.upright_size(image) if options.short_side else image.size, options)


def resized_ids(ids: NDArray[Any], options: ReadOptions) -> NDArray[Any]:
    """Return an array of class ids at the size that the options ask for."""
    scaling = scaling_for((ids.shape[0], ids.shape[1]), options) if ids.ndim > 1 and ids.size else None
    return scaling.of_ids(ids) if scaling else ids


def shrink_jpeg(image: Any, scaling: Scaling | None) -> tuple[float, float] | None:
    """Make a JPEG decode at a half, a quarter or an eighth of its size, which is faster, if that is still enough.

    Return its new width and height before they were rounded up, or None if it was left as it is.
    """
    if not scaling or image.format not in ("JPEG", "MPO"):
        return None
    drafted = image.draft(None, scaling.before_turning(picture.orientation_of(image)).size[::-1])
    if not drafted:
        return None
    _mode, (_left, _top, width, height) = drafted
    return width, height
