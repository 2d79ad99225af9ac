"""The segmentation masks in a batch of images, which must be cropped and flipped as their images are."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from mmaptool.errors import UsageError
from mmaptool.inputs.samples import picture
from mmaptool.inputs.samples.mask import is_named_like_mask
from mmaptool.reading.meanings import TOKEN_FIELDS, marks_tokens
from mmaptool.shell import quoted
from mmaptool.torch.crops import Crop

_LEAST_PICTURE_SIDE = 16  # Boxes and key points have a side of a few values.
_IF_NO_MASK = "if it is no mask, call decode_images from your own transform, on the field of images alone"


def refuse_encoded_mask(name: str, rows: Sequence[bytes]) -> None:
    """Raise if a field of encoded images seems to hold masks, whose class ids would be blended. A JPEG holds none."""
    if is_named_like_mask(name) and any(picture.image_type(row) not in (None, "JPEG") for row in rows):
        raise UsageError(
            f"{name!r} is named like a mask, and decoding it as an image would blend its class ids",
            f"convert it with --field {quoted(f'{name}:mask')}; {_IF_NO_MASK}",
        )


def is_mask(name: str, rows: Any, crops: Sequence[Sequence[Crop]]) -> bool:
    """Tell whether a field holds masks, given the crops of each row's images.

    Its rows must be integers of height × width. Since other data has that form too, the field must also be named like
    a mask, or have a row that covers its image or is large enough to be a picture.
    """
    is_batch = isinstance(rows, list | tuple) or getattr(rows, "ndim", 0) == 3
    if not is_batch or len(rows) != len(crops) or not all(map(_is_grid_of_integers, rows)):
        return False
    is_picture_sized = any(min(row.shape) >= _LEAST_PICTURE_SIDE for row in rows)
    if (is_named_like_mask(name) or is_picture_sized) and not (marks_tokens(name) or name in TOKEN_FIELDS):
        return True
    pairs = ((row.shape, crop.original) for row, own in zip(rows, crops, strict=True) for crop in own)
    return any(shape[0] >= height and shape[1] >= width for shape, (height, width) in pairs)


def _is_grid_of_integers(row: Any) -> bool:
    if isinstance(row, torch.Tensor):
        return row.ndim == 2 and not (row.is_floating_point() or row.is_complex())
    return isinstance(row, np.ndarray) and row.ndim == 2 and row.dtype.kind in "biu"


def cropped_masks(name: str, rows: Any, crops: Sequence[Sequence[Crop]]) -> torch.Tensor:
    """Return a field's masks as one tensor, each cut like its row's images, or raise if one has another size."""
    cropped = []
    for row, own in zip(rows, crops, strict=True):
        for crop in own:
            if tuple(row.shape) != crop.original:
                sizes = "{} × {}, but its image is {} × {}".format(*row.shape, *crop.original)
                raise UsageError(
                    f"a mask of {name!r} is {sizes}, so the two cannot be cropped alike",
                    f"do not pad it, and convert it with its images by --field {quoted(f'{name}:mask')}; {_IF_NO_MASK}",
                )
        cropped.append(own[0].of_mask(np.asarray(row)))
    return torch.from_numpy(np.stack(cropped))
