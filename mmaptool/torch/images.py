"""`decode_images`: encoded images become one tensor, on threads.

Pillow reads each header, and decodes whatever is not a plain JPEG. simplejpeg decodes those to the same pixels, but
straight into an array. torch resizes them, with the same filter as Pillow's and several times as fast. All three let go
of the GIL meanwhile.
"""

from __future__ import annotations

import math
import os
import random
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import simplejpeg
import torch
from numpy.typing import NDArray

from mmaptool.errors import InputError, UsageError
from mmaptool.inputs.samples import colour, picture
from mmaptool.inputs.samples.encoded import Encoded
from mmaptool.machine.system.cores import usable_cores
from mmaptool.torch.provenance import BytesRows

# These are the defaults of torchvision's RandomResizedCrop.
_SHARES_OF_AREA = 0.08, 1.0
_NARROWEST, _WIDEST = 3 / 4, 4 / 3
_ATTEMPTS = 10

_MOST_THREADS = 16  # More would only wait for the GIL.

Box = tuple[int, int, int, int]  # left, top, right, bottom
Pixels = NDArray[np.uint32]  # Each holds red, green, blue and a spare byte, the layout that torch resizes fastest.
_PIXEL = np.dtype("<u4")


@dataclass(frozen=True)
class ImageDecoder:
    """An ImageDecoder is the transform that `decode_images` returns."""

    size: int
    augment: bool

    def __call__(self, batch: Any) -> Any:
        """Return the batch with each field of encoded images as one tensor."""
        fields = batch if isinstance(batch, Mapping) else {"": batch}
        encoded = {name: rows for name, rows in fields.items() if _is_list_of_bytes(rows)}
        if not encoded:
            raise UsageError(
                "decode_images found no field of bytes in the batch",
                "convert the images with --field image:jpeg, or leave out decode_images if they are stored as pixels",
            )
        decoded = {name: self._decode_field(rows) for name, rows in encoded.items() if _holds_images(rows)}
        return {**batch, **decoded} if isinstance(batch, Mapping) else decoded.get("", batch)

    def _decode_field(self, rows: list[bytes]) -> torch.Tensor:
        """Decode one field of a batch. Each thread takes the next row that is left, and writes it into its place."""
        pixels = np.empty((len(rows), 3, self.size, self.size), np.uint8)
        work = iter(
            list(zip(_with_names(rows), _seeds(rows) if self.augment else [None] * len(rows), pixels, strict=True))
        )

        def decode_the_rest() -> None:
            for encoded, seed, place in work:
                image = _decode(encoded)
                _split(_centre(image, self.size) if seed is None else _augmented(image, self.size, seed), place)

        threads = min(_count_threads(), len(rows))
        with ThreadPoolExecutor(threads) as pool:
            others = [pool.submit(decode_the_rest) for _ in range(threads - 1)]
            decode_the_rest()  # This thread takes part, which is quicker than starting one more and waiting for it.
            for other in others:
                other.result()
        return torch.from_numpy(pixels)


def _is_list_of_bytes(rows: Any) -> bool:
    return isinstance(rows, list | tuple) and len(rows) > 0 and isinstance(rows[0], bytes)


def _holds_images(rows: list[bytes]) -> bool:
    """Tell whether a field holds images. Its first rows are asked too, since all of a small batch may be corrupt."""
    if any(map(picture.image_type, rows)):
        return True
    return isinstance(rows, BytesRows) and any(map(picture.image_type, rows.first_rows()))


def _with_names(rows: list[bytes]) -> list[Encoded]:
    """Return each image with the words that name it in an error."""
    if isinstance(rows, BytesRows):
        return [Encoded(f"row {row} of {rows.name!r}", each) for row, each in zip(rows.numbers, rows, strict=True)]
    return [Encoded(f"image {place} of the batch", each) for place, each in enumerate(rows)]


def _seeds(rows: list[bytes]) -> list[Any]:
    """Return the seed of each image's crop. Where the loader's epoch is not known, torch's generator gives them."""
    if isinstance(rows, BytesRows) and rows.epoch_seed is not None:
        return [f"crop {rows.epoch_seed} {row}" for row in rows.numbers]
    return torch.randint(2**62, (len(rows),), device="cpu").tolist()


def _count_threads() -> int:
    """Return this process's share of the cores, among the machine's ranks and the loader's workers."""
    worker = torch.utils.data.get_worker_info()
    processes = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) * (worker.num_workers if worker else 1)
    return max(1, min(usable_cores() // processes, _MOST_THREADS))


def _decode(encoded: Encoded) -> Pixels:
    """Return an image upright and in 8-bit RGB, or raise an error that names it."""
    try:
        with picture.opened(encoded) as image:
            if image.format == "JPEG" and image.mode != "CMYK" and not picture.is_turned(image):
                with suppress(ValueError):  # It refuses even harmless flaws, so Pillow has the last word.
                    return _as_pixels(simplejpeg.decode_jpeg(encoded.content, "RGBX"))
            dtype = picture.pixel_dtype(image)
            picture.load(image, encoded.where)
            image = picture.upright(image, picture.orientation_of(image))
            if dtype == np.uint16:  # Pillow would clip these values at 255.
                image = picture.pillow().fromarray((np.asarray(image) >> 8).astype(np.uint8))
            elif dtype != np.uint8:
                raise InputError(f"{encoded.where}: its pixels are {dtype}, which uint8 cannot hold")
            return _as_pixels(np.array(colour.as_rgb(image).convert("RGBX")))
    except InputError as error:  # Its own hint would name options of `convert`.
        raise type(error)(
            error.cause, "leave that row out with subset(), or replace its file and convert again"
        ) from None


def _as_pixels(channels: NDArray[np.uint8]) -> Pixels:
    """View an array of height × width × 4 bytes as one number for each pixel."""
    return channels.view(_PIXEL)[..., 0]


def _centre(image: Pixels, size: int) -> Pixels:
    """Return what torchvision's `Resize(size)` and then `CenterCrop(size)` give."""
    height, width = (int(size * side / min(image.shape)) for side in image.shape)
    top, left = round((height - size) / 2), round((width - size) / 2)
    return _resized(image, height, width)[top : top + size, left : left + size]


def _augmented(image: Pixels, size: int, seed: str | int) -> Pixels:
    """Return what torchvision's `RandomResizedCrop(size)` and then `RandomHorizontalFlip()` give, for this seed."""
    chance = random.Random(seed)  # Python promises the same values of `random` and `uniform` in every version.
    left, top, right, bottom = _random_box(image.shape[1], image.shape[0], chance)
    crop = image[top:bottom, left:right]
    return _resized(crop[:, ::-1] if chance.random() < 0.5 else crop, size, size)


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


def _resized(image: Pixels, height: int, width: int) -> Pixels:
    """Return a copy of an image at another size, by bilinear resampling with antialiasing."""
    channels = torch.from_numpy(image.copy().view(np.uint8).reshape(1, *image.shape, 4).transpose(0, 3, 1, 2))
    resized = torch.nn.functional.interpolate(channels, (height, width), mode="bilinear", antialias=True)
    return _as_pixels(np.ascontiguousarray(resized.numpy()[0].transpose(1, 2, 0)))


def _split(image: Pixels, planes: NDArray[np.uint8]) -> None:
    """Move an image's red, green and blue into three planes. Shifting is quicker than copying every fourth byte."""
    for plane in planes:
        np.copyto(plane, image, casting="unsafe")
        image >>= np.uint32(8)
