"""`decode_images`: encoded images become one tensor, on threads.

Pillow reads each header, and decodes whatever is not a plain JPEG. simplejpeg decodes those to the same pixels, but
straight into an array. torch resizes them, with the same filter as Pillow's and several times as fast. All three let go
of the GIL meanwhile.
"""

from __future__ import annotations

import os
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
from mmaptool.torch.crops import Crop, centre_crop, random_crops
from mmaptool.torch.masks import cropped_masks, is_mask, refuse_encoded_mask
from mmaptool.torch.provenance import BytesRows

_MOST_THREADS = 16  # More would only wait for the GIL.

Pixels = NDArray[np.uint32]  # Each holds red, green, blue and a spare byte, the layout that torch resizes fastest.
_PIXEL = np.dtype("<u4")


@dataclass(frozen=True)
class ImageDecoder:
    """An ImageDecoder is the transform that `decode_images` returns."""

    size: int
    augment: bool

    def __call__(self, batch: Any) -> Any:
        """Return the batch with each field of encoded images as one tensor, and any masks cropped alike."""
        fields = batch if isinstance(batch, Mapping) else {"": batch}
        encoded = {name: rows for name, rows in fields.items() if _is_list_of_bytes(rows)}
        if not encoded:
            raise UsageError(
                "decode_images found no field of bytes in the batch",
                "convert the images with --field image:jpeg, or leave out decode_images if they are stored as pixels",
            )
        images = {name: rows for name, rows in encoded.items() if _holds_images(rows)}
        if not images:
            return batch
        for name, rows in images.items():
            refuse_encoded_mask(name, rows)
        pixels, crops = self._decode_fields(list(images.values()))
        done = dict(zip(images, map(torch.from_numpy, pixels), strict=True))
        done |= {name: cropped_masks(name, rows, crops) for name, rows in fields.items() if is_mask(name, rows, crops)}
        return {**batch, **done} if isinstance(batch, Mapping) else done[""]

    def _decode_fields(self, fields: list[list[bytes]]) -> tuple[list[NDArray[np.uint8]], list[list[Crop]]]:
        """Return the pixels of each field of images, and the crops of each row's images.

        Each thread takes the next row that is left, and writes its images into their places.
        """
        count, named = len(fields[0]), list(map(_with_names, fields))
        pixels = [np.empty((count, 3, self.size, self.size), np.uint8) for _ in fields]
        crops: list[list[Crop]] = [[]] * count
        seeds, rows_left = _seeds(fields[0]) if self.augment else None, iter(range(count))

        def decode_the_rest() -> None:
            for row in rows_left:
                images = [_decode(field[row]) for field in named]
                sizes = [(image.shape[0], image.shape[1]) for image in images]
                if seeds:
                    crops[row] = random_crops(sizes, self.size, seeds[row])
                else:
                    crops[row] = [centre_crop(each, self.size) for each in sizes]
                for image, crop, field in zip(images, crops[row], pixels, strict=True):
                    _split(_cropped(image, crop), field[row])

        threads = min(_count_threads(), count)
        with ThreadPoolExecutor(threads) as pool:
            others = [pool.submit(decode_the_rest) for _ in range(threads - 1)]
            decode_the_rest()  # This thread takes part, which is quicker than starting one more and waiting for it.
            for other in others:
                other.result()
        return pixels, crops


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


def _cropped(image: Pixels, crop: Crop) -> Pixels:
    return _resized(crop.cut(image), *crop.scaled)[crop.square()]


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
