"""Thumbnails and short clips, as data URLs for a page to hold."""

from __future__ import annotations

import base64
import colorsys
import io
import wave
from contextlib import suppress
from importlib.util import find_spec
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mmaptool.inputs.samples.picture import image_type, pillow

_THUMBNAIL_SIDE = 224
_MOST_PIXELS = 2**26  # A file may claim any size, and would take that much memory to decode.
_LEAST_SIDE = 8  # A smaller array is more likely a few numbers than a picture.
_CHANNELS = (1, 3, 4)
CLIP_FRAMES = 160_000  # ten seconds of speech
_GOLDEN_RATIO = 0.618  # Hues that are this far apart stay distinct for many ids.


def can_draw() -> bool:
    return find_spec("PIL") is not None


def as_picture(values: NDArray[Any]) -> NDArray[Any] | None:
    """Return a row as height × width × channels if it has the shape of an image, and otherwise None."""
    if values.ndim == 2 and values.dtype.kind in "bu":
        values = values[..., None]
    if values.ndim != 3 or values.dtype.kind not in "buif":
        return None
    if values.shape[2] not in _CHANNELS:
        values = values.transpose(1, 2, 0)
    return values if values.shape[2] in _CHANNELS and min(values.shape[:2]) >= _LEAST_SIDE else None


def thumbnail_of_pixels(picture: NDArray[Any]) -> Any:
    """Return a small RGB image. Any type but uint8 is stretched from its least value to its greatest."""
    step = max(1, max(picture.shape[:2]) // (2 * _THUMBNAIL_SIDE))
    picture = picture[::step, ::step, :3]
    if picture.dtype != np.uint8:
        floats = np.nan_to_num(picture.astype(np.float64), posinf=0, neginf=0)
        picture = ((floats - floats.min()) / (np.ptp(floats) or 1) * 255).astype(np.uint8)
    return _shrunk(pillow().fromarray(np.ascontiguousarray(np.broadcast_to(picture, (*picture.shape[:2], 3)))))


def thumbnail_of_file(content: bytes) -> tuple[Any, tuple[int, int]] | None:
    """Return a small RGB image of an image file, with the file's height and width, or None if it is no image."""
    found = image_type(content[:64])
    if not found:
        return None
    library = pillow()
    with suppress(OSError, ValueError, SyntaxError, library.DecompressionBombError):
        image = library.open(io.BytesIO(content), formats=[found])
        size = image.height, image.width
        if image.height * image.width <= _MOST_PIXELS:
            image.draft("RGB", (_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
            return _shrunk(image.convert("RGB")), size
    return None


def _shrunk(image: Any) -> Any:
    image.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
    return image


def colour_of(class_id: int) -> tuple[int, ...]:
    """Return the RGB colour in which a mask's id is drawn. The background, 0, is black."""
    brightness = 1 if class_id else 0
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(class_id * _GOLDEN_RATIO % 1, 0.85, brightness))


def with_mask(thumbnail: Any, mask: NDArray[Any]) -> Any:
    """Return a thumbnail with a mask of any size laid over it, each id in its own colour."""
    rows = np.arange(thumbnail.height) * mask.shape[0] // thumbnail.height
    columns = np.arange(thumbnail.width) * mask.shape[1] // thumbnail.width
    ids, places = np.unique(mask[np.ix_(rows, columns)], return_inverse=True)
    colours = np.array([colour_of(int(each)) for each in ids], np.uint8)[places.reshape(len(rows), len(columns))]
    return pillow().blend(thumbnail, pillow().fromarray(colours), 0.55)


def image_url(image: Any) -> str:
    """Return an image as a data URL. A tiny one is shown enlarged, where a JPEG's blur would show."""
    content, kind = io.BytesIO(), "png" if max(image.size) < _THUMBNAIL_SIDE // 2 else "jpeg"
    image.save(content, kind, quality=85)
    return _data_url(f"image/{kind}", content.getvalue())


def decode_sound(content: bytes) -> tuple[NDArray[Any], int, int] | None:
    """Return the first frames of a sound file's bytes, its rate and its count of frames, or None if they are none."""
    if not find_spec("soundfile"):
        return None
    import soundfile

    with suppress(soundfile.SoundFileError), soundfile.SoundFile(io.BytesIO(content)) as file:
        return file.read(CLIP_FRAMES, "float32", always_2d=True), file.samplerate, file.frames
    return None


def sound_url(frames: NDArray[Any], rate: int) -> str:
    """Return frames × channels, of floats or of signed integers, as the data URL of a mono WAV file."""
    full_scale = 1 if frames.dtype.kind == "f" else np.iinfo(frames.dtype).max + 1
    mono = np.nan_to_num(frames.mean(axis=1, dtype=np.float64) / full_scale).clip(-1, 1)
    content = io.BytesIO()
    with wave.open(content, "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        file.writeframes((mono * 32767).round().astype("<i2").tobytes())
    return _data_url("audio/wav", content.getvalue())


def _data_url(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"
