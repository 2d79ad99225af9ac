"""Images, decoded with Pillow. Each file is a row."""

from __future__ import annotations

import contextlib
import functools
import io
import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mmaptool.errors import InputError, UsageError
from mmaptool.files import fs
from mmaptool.inputs.content import compression_of, is_prose
from mmaptool.inputs.intake import TINY_BYTES
from mmaptool.inputs.options import ReadOptions
from mmaptool.inputs.reader import Description, Input, Pending, Probe
from mmaptool.inputs.registry import IMAGE_SUFFIXES
from mmaptool.inputs.samples import colour, picture
from mmaptool.inputs.samples.decoder import Decoder, Members
from mmaptool.inputs.samples.encoded import Encoded
from mmaptool.inputs.samples.loose import MediaReader
from mmaptool.inputs.samples.mask import align, decode_mask, is_named_like_mask, looks_like_mask
from mmaptool.inputs.samples.picture import Size
from mmaptool.inputs.samples.plain_png import plain_png_pixels
from mmaptool.inputs.samples.rates import first_sound_sample
from mmaptool.inputs.samples.resizing import Scaling, resized_ids, scaling_for, scaling_of, shrink_jpeg
from mmaptool.schema.picks import mentioned, typed_as
from mmaptool.schema.rows import Request
from mmaptool.shell import quoted
from mmaptool.store.schema import FieldSpec

_ENDINGS = {"JPEG": b"\xff\xd9", "PNG": b"IEND\xaeB`\x82", "GIF": b"\0;"}  # of a file that is whole
_ONE_DEPTH = "convert images of 8 and of 16 bits separately, or leave out such files with --skip-bad"
_QUALITY = 90
_LONGEST_JPEG_SIDE = 65500
_FULL_RANGE = 2**14  # 16-bit colours that all stay below this may be a sensor's 10, 12 or 14 bits


class ImageDecoder(Decoder):
    noun = "image"
    suffixes = IMAGE_SUFFIXES

    def __init__(self, options: ReadOptions) -> None:
        super().__init__(options)
        self._colour_bits: dict[str, int] = {}  # 8 or 16, as each field's first image has them
        self._starts_with_mask: dict[str, bool] = {}  # whether the first image of each field of JPEGs looks like one

    @staticmethod
    def knows(head: bytes) -> bool:
        return picture.image_type(head) is not None

    def of_file(self, item: Input) -> Encoded:
        """Return an image file. A tiny one is read whole now, which costs no more than reading its header."""
        encoded = super().of_file(item)
        if item.size > TINY_BYTES or not fs.storage_of(item.path).is_local:
            return encoded
        content = encoded.start(item.size)
        return encoded if compression_of(content) else Encoded(item.path, content, item.size)

    def members(self, name: str | None, encoded: Encoded, request: Request, images: Mapping[str, Encoded]) -> Members:
        """Return an image as a value of its sample, to be decoded later, with the memory that this will take.

        It loads as pixels, as a mask's class ids, as a JPEG or as the file's own bytes, as the request asks. A field's
        first image decides whether its colour has 8 or 16 bits.
        """
        name, options = name or self.noun, self.options
        if name in request.encoded:
            if options.image_size:
                warnings.warn(f"{name!r} is kept as bytes, so --image-size does not apply to it", stacklevel=1)
            as_bytes = functools.partial(self._as_bytes, name, encoded, request, images)
            return {name: Pending(as_bytes, encoded.memory + encoded.size)}
        if name not in self._colour_bits:
            with contextlib.suppress(InputError), picture.opened(encoded) as image:
                self._colour_bits[name] = 16 if picture.is_deep_colour(image) else 8
        if name in request.jpeg and name not in self._starts_with_mask:
            with contextlib.suppress(InputError), picture.opened(encoded) as image:
                self._starts_with_mask[name] = looks_like_mask(image, encoded, name)
        bits = self._colour_bits.get(name, 8)

        def load() -> NDArray[Any] | bytes:
            if name in request.masks:
                return decode_mask(encoded, options, align(encoded, images, request, options))
            if name in request.jpeg:
                return b"" if request.types_only else self._as_jpeg(name, encoded)
            with picture.opened(encoded) as image:
                if request.types_only and picture.no_data_of(image) is None:
                    dtype = _decoded_dtype(image, bits)  # The header tells the type, so nothing is decoded.
                    return np.zeros(_decoded_shape(image, options), dtype)
                return decode_image(image, encoded, options, name, bits)

        is_plain = not (name in request.masks or name in request.jpeg or request.types_only or request.sample)
        if is_plain and isinstance(encoded.content, bytes) and encoded.size <= TINY_BYTES and request.wants(name):
            tiny = self._decoded_if_tiny(name, encoded, bits)
            if tiny:
                return {name: tiny}
        memory = encoded.memory + _count_decoded_bytes(encoded, options) * bits // 8
        return {name: Pending(load, memory, functools.partial(_count_working_bytes, encoded, options))}

    def _decoded_if_tiny(self, name: str, encoded: Encoded, bits: int) -> Pending | None:
        """Decode a tiny image at once, while it is open, since opening it again takes about as long as decoding it.

        Return None for a larger one, and for a damaged one, whose error is raised when it is loaded.
        """
        content, options = encoded.read(), self.options
        if bits == 8 and not (options.image_size or options.short_side or is_named_like_mask(name)):
            plain = plain_png_pixels(content, TINY_BYTES)
            if plain is not None:
                return Pending(lambda: plain, encoded.memory + plain.nbytes)
        try:
            with picture.opened(encoded) as image:
                size = _count_pixel_bytes(image.size, options)
                if max(size, 3 * math.prod(image.size)) > TINY_BYTES:
                    return None
                pixels = decode_image(image, encoded, options, name, bits)
        except InputError:
            return None
        return Pending(lambda: pixels, encoded.memory + size * bits // 8)

    def _as_bytes(self, name: str, encoded: Encoded, request: Request, images: Mapping[str, Encoded]) -> bytes:
        """Return an image file as it is. Raise if that leaves --short-side with no image of the sample to shrink."""
        if self.options.short_side and all(each in request.encoded for each in filter(request.wants, images)):
            raise UsageError(
                f"{name!r} is kept as bytes, so --short-side cannot shrink it",
                f"to shrink the images and encode them again, give --field {quoted(f'{name}:jpeg')}",
            )
        return _checked_bytes(encoded, thoroughly=self.options.skip_bad)

    def _as_jpeg(self, name: str, encoded: Encoded) -> bytes:
        """Return an image as an upright RGB JPEG. One that is so already is kept, since encoding again loses detail."""
        options = self.options
        with picture.opened(encoded) as image:
            if picture.pixel_dtype(image) != np.uint8 or picture.is_deep_colour(image):
                raise InputError(
                    f"{encoded.where}: its pixels have more than 8 bits, which a JPEG cannot hold",
                    "leave out :jpeg, or leave out such files with --skip-bad",
                )
            scaling = scaling_of(image, options)
            is_plain_jpeg = image.format == "JPEG" and image.mode == "RGB" and not picture.is_turned(image)
            has_its_size = not scaling or scaling.size == image.size[::-1]
            if is_plain_jpeg and has_its_size and not options.quality:
                return _checked_bytes(encoded, thoroughly=options.skip_bad)
            exact_size = shrink_jpeg(image, scaling)
            picture.load(image, encoded.where)
            if looks_like_mask(image, encoded, name):
                self._object_to_mask(name, encoded)
            image = _upright_rgb(image, scaling, exact_size)
        if max(image.size) > _LONGEST_JPEG_SIDE:
            cause = f"{encoded.where}: a side of over {_LONGEST_JPEG_SIDE:,} pixels is too long for a JPEG"
            raise InputError(cause, "leave out :jpeg, or leave out such files with --skip-bad")
        jpeg = io.BytesIO()
        image.save(jpeg, "JPEG", quality=options.quality or _QUALITY, comment=b"")
        return jpeg.getvalue()

    def _object_to_mask(self, name: str, encoded: Encoded) -> None:
        """Refuse to make a JPEG of a mask. Among photos, an image of few colours is a drawing, and gets a warning."""
        if is_named_like_mask(name) or self._starts_with_mask.get(name):
            raise InputError(
                f"{encoded.where}: it looks like a mask, and a JPEG would change its class ids",
                f"give --field {quoted(f'{name}:mask')}, or leave out :jpeg, or leave out such files with --skip-bad",
            )
        warnings.warn(f"{name!r} has some images of very few colours, whose edges a JPEG blurs", stacklevel=1)

    def meaning(self) -> dict[str, int]:
        """Return the depth of colour in each field of which an image has been met."""
        return {f"the bits in each colour of {name}": bits for name, bits in self._colour_bits.items()}

    def change_in(self, images: Iterable[tuple[str, Encoded]]) -> str | None:
        """Return how some of these images are now decoded otherwise than by the first revision, or None.

        That revision gave Pillow's plain RGB, so a dataset that it made of them is not up to date. Each image comes
        with its field's name.
        """
        picked = mentioned(self.options.field)
        takes_all = not picked or any("*" in name for name in picked)
        masks, undecoded = typed_as("mask", self.options.field), typed_as("bytes", self.options.field)
        for name, encoded in images:
            if name in undecoded or not (takes_all or name in picked):
                continue
            with contextlib.suppress(InputError), picture.opened(encoded) as image:
                if name in masks:
                    if picture.is_lossy(image, encoded):
                        return "masks with lossy compression are now refused"
                elif picture.is_deep_colour(image):
                    return "16-bit colour is now kept"
                elif picture.no_data_of(image) is not None:
                    return "the missing pixels of a GeoTIFF are now NaN"
                elif colour.is_transparent(image):
                    return "transparent images are now laid on a plain ground"
                elif self.options.image_size and looks_like_mask(image, encoded, name):
                    return "images that look like masks are now resized without blending"
        return None


class ImageReader(MediaReader):
    decoder_type = ImageDecoder
    revision = 2
    _decoder: ImageDecoder

    @staticmethod
    def recognises(probe: Probe) -> bool:
        """Return whether a file is an image, by its first bytes, or is a failed download of one."""
        image_type = picture.image_type(probe.head)
        if not image_type:
            # A failed download leaves an error page under an image's name: a corrupt image, which can be skipped.
            return probe.suffix in IMAGE_SUFFIXES and is_prose(probe.head, probe.suffix)
        # A table's first cells can be `P1 2 3`, and headerless values can begin like a JPEG or TIFF.
        has_weak_magic = image_type in ("PPM", "TIFF", "JPEG")
        return not (has_weak_magic and probe.suffix in (".txt", ".csv", ".tsv", ".bin", ".raw", ".dat"))

    def conventions(self, item: Input) -> dict[str, Any]:
        first_sound_sample(self)
        return {"meaning": self._decoder.meaning()}

    def changed_since(self, revision: int, fields: Sequence[FieldSpec]) -> str | None:
        return self._decoder.change_in(self._files_by_field())

    def describe(self, item: Input) -> Description:
        with picture.opened(Encoded(item.path, item.path)) as image:
            spec = FieldSpec("image", "fixed", _decoded_dtype(image), _decoded_shape(image, self.options))
            return Description([spec], 1, {"encoding": image.format, "mode": image.mode})


READER = ImageReader


def decode_image(image: Any, encoded: Encoded, options: ReadOptions, name: str, bits: int) -> NDArray[Any]:
    """Decode an opened image into the upright pixels that are stored: RGB of these `bits`, or grey if that is deeper.

    It is resized as the options ask. One that looks like a mask of class ids, by its pixels or by `name`, its field's,
    is resized without blending.
    """
    dtype = picture.pixel_dtype(image)
    if picture.is_deep_colour(image):
        return _resized(_deep_colour(encoded, bits), options)
    if bits > 8:
        raise InputError(f"{encoded.where}: it is not in 16-bit colour, as the first image is", _ONE_DEPTH)
    scaling = scaling_of(image, options)
    exact_size = shrink_jpeg(image, scaling)
    picture.load(image, encoded.where)
    may_hold_ids = looks_like_mask(image, encoded, name)
    if dtype != np.uint8:
        upright = picture.upright(image, picture.orientation_of(image))
        pixels = _with_gaps(np.asarray(upright).astype(dtype, copy=False), image)
        return resized_ids(pixels, options) if may_hold_ids else _resized(pixels, options)
    if may_hold_ids:
        hint = f"to have class ids in place of their colours, give --field {quoted(f'{name}:mask')}"
        warnings.warn(f"{name!r} has images that look like masks; {hint}", stacklevel=1)
        return resized_ids(np.asarray(_upright_rgb(image)), options)
    return np.asarray(_upright_rgb(image, scaling, exact_size))


def _upright_rgb(image: Any, scaling: Scaling | None = None, exact_size: tuple[float, float] | None = None) -> Any:
    """Convert a loaded 8-bit image to RGB, scale it, and then turn it upright, which is quicker once it is small."""
    orientation = picture.orientation_of(image)
    image = colour.as_rgb(image)
    if scaling:
        image = scaling.before_turning(orientation).of_image(image, exact_size)
    return picture.upright(image, orientation)


def _resized(pixels: NDArray[Any], options: ReadOptions) -> NDArray[Any]:
    scaling = scaling_for((pixels.shape[0], pixels.shape[1]), options)
    return scaling.of_pixels(pixels) if scaling else pixels


def _deep_colour(encoded: Encoded, bits: int) -> NDArray[Any]:
    """Decode an image in 16-bit colour, for a field of these `bits`, which its first image decided.

    For 8 bits, the low byte is dropped. An image whose values are all small would turn black, and is refused.
    """
    pixels = colour.deep_rgb(encoded)
    if bits > 8:
        return pixels
    if 0 < pixels.max() < _FULL_RANGE:
        cause = (
            f"{encoded.where}: its 16-bit values end at {pixels.max()}, and the first image's 8 bits would lose them"
        )
        raise InputError(cause, _ONE_DEPTH)
    return np.asarray(pixels >> 8, np.uint8)


def _with_gaps(pixels: NDArray[Any], image: Any) -> NDArray[Any]:
    """Return a GeoTIFF's pixels with NaN in place of its no-data value, which would pass for a measurement.

    Integers stay so if no pixel is missing.
    """
    marker = picture.no_data_of(image)
    if marker is None:
        return pixels
    is_float = pixels.dtype.kind == "f"
    gaps = pixels == (pixels.dtype.type(marker) if is_float else marker)
    if not gaps.any():
        return pixels
    dtype = np.float32 if is_float or picture.bits_of(image) <= 16 else np.float64
    floats = pixels.astype(dtype)
    floats[gaps] = np.nan
    return floats


def _checked_bytes(encoded: Encoded, *, thoroughly: bool) -> bytes:
    """Return an image file's bytes, for a field that keeps them encoded. Raise if the file is found to be damaged.

    Decoding is slow, so that is done as a check only if `thoroughly`, or if the file seems to be cut short.
    """
    content = encoded.read()
    image_type = picture.image_type(content)
    is_short_webp = image_type == "WEBP" and int.from_bytes(content[4:8], "little") + 8 > len(content)
    if thoroughly or is_short_webp or not image_type or not content.endswith(_ENDINGS.get(image_type, b"")):
        picture.check_whole(Encoded(encoded.where, content))
    return content


def _decoded_dtype(image: Any, bits: int = 16) -> np.dtype[Any]:
    """Return the dtype that `decode_image` would give an image with no missing pixels."""
    return np.dtype("<u2") if bits > 8 and picture.is_deep_colour(image) else picture.pixel_dtype(image)


def _decoded_shape(image: Any, options: ReadOptions) -> tuple[int, ...]:
    """Return the shape that `decode_image` would give."""
    scaling = scaling_of(image, options)
    size = scaling.size if scaling else picture.upright_size(image)
    return (*size, 3) if picture.pixel_dtype(image) == np.uint8 else size


def _count_decoded_bytes(encoded: Encoded, options: ReadOptions) -> int:
    """Estimate a decoded image's bytes from its header, so that batches fit in memory. Decoding reports any damage."""
    if options.image_size:
        return 3 * math.prod(options.image_size)
    with contextlib.suppress(InputError), picture.opened(encoded) as image:
        return _count_pixel_bytes(image.size, options)
    return 0


def _count_pixel_bytes(size: Size, options: ReadOptions) -> int:
    scaling = scaling_for(size, options)
    return 3 * math.prod(scaling.size if scaling else size)


def _count_working_bytes(encoded: Encoded, options: ReadOptions) -> int:
    """Estimate the memory that decoding takes: four bytes a stored pixel, however small the result."""
    with contextlib.suppress(InputError), picture.opened(encoded) as image:
        shrink_jpeg(image, scaling_of(image, options))
        return 4 * int(math.prod(image.size))
    return 0
