"""Which part of an image `decode_images` keeps, so that a row's images and masks can all be cut alike."""

from __future__ import annotations

import math
import random
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mmaptool.inputs.samples.picture import Size

# These are the defaults of torchvision's RandomResizedCrop.
_SHARES_OF_AREA = 0.08, 1.0
_NARROWEST, _WIDEST = 3 / 4, 4 / 3
_ATTEMPTS = 10

Box = tuple[int, int, int, int]  # left, top, right, bottom


class Crop(NamedTuple):
    """A Crop cuts `box` from an image of the size `original`, may flip it, scales it, and keeps its central square."""

    original: Size
    box: Box
    is_flipped: bool
    scaled: Size

    def cut(self, image: NDArray[Any]) -> NDArray[Any]:
        """Return a view of the box, which is flipped if it should be."""
        left, top, right, bottom = self.box
        return image[top:bottom, left:right][:, :: -1 if self.is_flipped else 1]

    def square(self) -> tuple[slice, slice]:
        """Return the rows and the columns of the scaled image that are kept."""
        side = min(self.scaled)
        top, left = (round((length - side) / 2) for length in self.scaled)
        return slice(top, top + side), slice(left, left + side)

    def of_mask(self, mask: NDArray[Any]) -> NDArray[Any]:
        """Return the crop of a mask by nearest neighbour, which blends no class ids."""
        mask = self.cut(mask)
        for axis, (length, kept) in enumerate(zip(self.scaled, self.square(), strict=True)):
            mask = mask.take((2 * np.arange(kept.start, kept.stop) + 1) * mask.shape[axis] // (2 * length), axis)
        return mask


def centre_crop(original: Size, size: int) -> Crop:
    """Return the crop of torchvision's `Resize(size)` and then `CenterCrop(size)`."""
    height, width = (int(size * side / min(original)) for side in original)
    return Crop(original, (0, 0, original[1], original[0]), False, (height, width))


def random_crops(originals: list[Size], size: int, seed: str | int) -> list[Crop]:
    """Return the crop of `RandomResizedCrop(size)` and then `RandomHorizontalFlip()` for each of one row's images.

    It is drawn for the first. The others get the same flip, and a box at the same shares of their sides.
    """
    chance = random.Random(seed)  # Python promises the same values of `random` and `uniform` in every version.
    height, width = originals[0]
    left, top, right, bottom = _random_box(width, height, chance)
    is_flipped, crops = chance.random() < 0.5, []
    for high, wide in originals:
        near = left * wide // width, top * high // height
        far = math.ceil(right * wide / width), math.ceil(bottom * high / height)
        crops.append(Crop((high, wide), (*near, *far), is_flipped, (size, size)))
    return crops


def _random_box(width: int, height: int, chance: random.Random) -> Box:
    """Draw a box of a random area and shape within an image. If none fits, return the largest one at the centre."""
    for _ in range(_ATTEMPTS):
        area = width * height * chance.uniform(*_SHARES_OF_AREA)
        ratio = math.exp(chance.uniform(math.log(_NARROWEST), math.log(_WIDEST)))
        wide, high = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if 0 < wide <= width and 0 < high <= height:
            left, top = int(chance.random() * (width - wide + 1)), int(chance.random() * (height - high + 1))
            return left, top, left + wide, top + high
    wide, high = min(width, round(height * _WIDEST)), min(height, round(width / _NARROWEST))
    left, top = (width - wide) // 2, (height - high) // 2
    return left, top, left + wide, top + high
