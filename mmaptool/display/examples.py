"""Some rows of a dataset, each value in the form that shows it best: a picture, a clip, decoded tokens or text."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mmaptool.display import media, tokens
from mmaptool.display.data import FIELDS_SHOWN, shortened
from mmaptool.inputs.samples.picture import image_type
from mmaptool.inputs.text.tokenizer import Tokenizer
from mmaptool.inspection.browsing import Browsable
from mmaptool.reading.meanings import IGNORED, MASK_FIELDS, holds_tokens, marks_tokens
from mmaptool.reading.readers import FieldReader
from mmaptool.schema import SAMPLE_RATE_OF
from mmaptool.store.columns import widen_bfloat16
from mmaptool.store.schema import FieldSpec
from mmaptool.units import MiB, bfloat16, format_count, format_size

_MEDIA_BYTES = 3 * MiB  # of all the data URLs of a page
_LARGEST_ROW = 2**26  # values of an image or a file that is decoded
_CHARACTERS_IN_A_ROW = 6000  # which its fields share
_MOST_CHARACTERS, _FEWEST_CHARACTERS = 1200, 80  # of one value
_CHARACTERS_IN_A_TOKEN = 2
_NUMBERS_SHOWN = 6
_MOST_MASK_IDS = 64  # An array of more distinct values is more likely a depth map.
_USUAL_RATE, _RATES = 16_000, range(1000, 768_001)
_MOST_CHANNELS = 8


@dataclass
class Value:
    """A Value is one field of one row. It has an `image`, a `sound`, `spans` of tokens, or only its `text`."""

    name: str
    text: str = ""
    image: str = ""
    sound: str = ""
    spans: Sequence[tuple[str, bool]] = ()
    legend: Sequence[tuple[int, tuple[int, ...]]] = ()  # each id of a mask, with its colour


class Example(NamedTuple):
    title: str
    values: list[Value]


@dataclass
class Gallery:
    """A Gallery makes the examples of one page, and keeps their pictures and clips within its size."""

    tokenizers: Mapping[str, Tokenizer | None]  # by field
    notes: dict[str, None] = field(default_factory=dict)  # on what could not be shown, each once
    _bytes_left: int = _MEDIA_BYTES

    def example(self, data: Browsable, row: int, title: str) -> Example:
        return Example(title, list(_Row(self, data, row).values()))

    def admitted(self, url: str) -> str:
        """Return a data URL if the page has room for it, and otherwise nothing."""
        if len(url) > self._bytes_left:
            self.notes["Some pictures or clips are left out, to keep the page small."] = None
            return ""
        self._bytes_left -= len(url)
        return url


class _Row:
    """A _Row turns each field of one row into a `Value`. It reads only the start of a long one."""

    def __init__(self, gallery: Gallery, data: Browsable, row: int) -> None:
        self._gallery, self._data, self._rows = gallery, data, np.array([row], np.int64)
        self._readers = dict(list(data.readers.items())[:FIELDS_SHOWN])
        self._characters = min(_MOST_CHARACTERS, max(_FEWEST_CHARACTERS, _CHARACTERS_IN_A_ROW // len(self._readers)))
        self._photo: Any = None  # the thumbnail that a mask is laid over
        self._merged: set[str] = set()  # the fields that are shown as part of another

    def values(self) -> Iterator[Value]:
        """Yield the values in the order of their fields. Masks are made last, since they need the image."""
        masks_last = sorted(self._readers.values(), key=lambda reader: len(reader.spec.shape) == 2)
        made = {reader.spec.name: self._value(reader) for reader in masks_last}
        return (made[name] for name in self._readers if name not in self._merged)

    def _shape(self, reader: FieldReader) -> tuple[int, ...]:
        return tuple(reader.row_shapes(self._rows)[0].tolist())

    def _start(self, reader: FieldReader, count: int) -> NDArray[Any]:
        """Return the first `count` values of the row, flat."""
        if reader.spec.kind == "fixed":
            values = reader.run(self._rows[0], self._rows[0] + 1).reshape(-1)[:count]
        else:
            length = np.array([min(count, math.prod(self._shape(reader)))])
            (values,) = reader.take_parts(self._rows, np.zeros_like(length), length)
        return widen_bfloat16(values) if values.dtype == bfloat16() else np.asarray(values)

    def _value(self, reader: FieldReader) -> Value:
        """Return one field's value, in the first form that suits it."""
        spec, shape = reader.spec, self._shape(reader)
        if spec.kind == "text":
            text = self._start(reader, 4 * self._characters + 4).tobytes().decode(errors="replace")
            return Value(spec.name, shortened(text, self._characters))
        if spec.kind == "bytes":
            return self._file(reader, shape[0])
        if holds_tokens(spec) and spec.dtype.kind in "iu" and len(shape) <= 1:
            return self._tokens(reader, math.prod(shape))
        if self._is_sound(spec, shape):
            channels = math.prod(shape[1:])
            frames = self._start(reader, media.CLIP_FRAMES * channels).reshape(-1, channels)
            return self._clip(spec.name, frames, self._rate_of(spec.name), shape[0])
        is_drawable = len(shape) in (2, 3) and math.prod(shape) <= _LARGEST_ROW and not marks_tokens(spec.name)
        picture = self._picture(spec.name, self._start(reader, _LARGEST_ROW).reshape(shape)) if is_drawable else None
        return picture or Value(spec.name, self._numbers(reader, shape))

    def _numbers(self, reader: FieldReader, shape: tuple[int, ...]) -> str:
        """Return a single value, or the first few of an array with its shape. Categories go by their names."""
        values, names = self._start(reader, _NUMBERS_SHOWN), reader.spec.categories
        if names is not None:
            words = [names[code] if 0 <= code < len(names) else "(unknown)" for code in map(int, values)]
        else:
            words = [f"{value:.6g}" if values.dtype.kind == "f" else str(value) for value in values]
        text = shortened(", ".join(words), self._characters)
        if math.prod(shape) > len(values):
            return f"[{text}, ...] of {' × '.join(map(str, shape))}"
        return f"[{text}]" if shape else text

    def _can_draw(self) -> bool:
        if not media.can_draw():
            self._gallery.notes["Images are shown once Pillow is installed: pip install pillow"] = None
        return media.can_draw()

    def _picture(self, name: str, values: NDArray[Any]) -> Value | None:
        """Return an image, or a mask laid over the row's image, or None if the array is neither."""
        size = " × ".join(map(str, values.shape))
        if self._photo and values.ndim == 2 and values.dtype.kind in "biu" and values.size:
            ids = np.unique(values).astype(np.int64).tolist()
            if len(ids) <= _MOST_MASK_IDS or "mask" in name:
                url = self._gallery.admitted(media.image_url(media.with_mask(self._photo, values)))
                return Value(name, size, url, legend=[(each, media.colour_of(each)) for each in ids[:_MOST_MASK_IDS]])
        picture = media.as_picture(values)
        if picture is None or not self._can_draw():
            return None
        return self._thumbnail(name, media.thumbnail_of_pixels(picture), size)

    def _thumbnail(self, name: str, thumbnail: Any, text: str) -> Value:
        self._photo = self._photo or thumbnail
        return Value(name, text, self._gallery.admitted(media.image_url(thumbnail)))

    def _file(self, reader: FieldReader, size: int) -> Value:
        """Return a row of bytes as the image or the recording that it holds, or else as its size and first bytes."""
        name, content = reader.spec.name, self._start(reader, _LARGEST_ROW if size <= _LARGEST_ROW else 8).tobytes()
        image = media.thumbnail_of_file(content) if image_type(content[:64]) and self._can_draw() else None
        if image:
            thumbnail, (height, width) = image
            return self._thumbnail(name, thumbnail, f"{height} × {width}, {format_size(size)}")
        sound = media.decode_sound(content)
        return self._clip(name, *sound) if sound else Value(name, f"{format_size(size)}: {content[:8].hex(' ')}")

    def _rate_field(self, name: str) -> FieldReader | None:
        found = self._data.readers.get(f"{name}.sample_rate") or self._data.readers.get("sample_rate")
        return found if found and found.spec.dtype.kind in "iu" and not found.spec.shape else None

    def _rate_of(self, name: str) -> int | None:
        """Return the sample rate of a recording, from the row's own field or from what the dataset records."""
        rates = self._rate_field(name)
        rate = int(self._start(rates, 1)[0]) if rates else self._data.meaning.get(SAMPLE_RATE_OF + name)
        return rate if isinstance(rate, int) else None

    def _is_sound(self, spec: FieldSpec, shape: tuple[int, ...]) -> bool:
        """Return whether a field holds recordings: it is named so, or is frames × channels with a sample rate."""
        has_frames = len(shape) in (1, 2) and 0 < math.prod(shape[1:]) <= _MOST_CHANNELS and spec.dtype.kind in "fi"
        return has_frames and (spec.name == "audio" or (len(shape) == 2 and self._rate_of(spec.name) is not None))

    def _clip(self, name: str, frames: NDArray[Any], rate: int | None, frames_in_all: int) -> Value:
        if rate is None or rate not in _RATES:
            rate = _USUAL_RATE
            self._gallery.notes[f"No sample rate is stored for {name}, so it plays at {rate:,} Hz."] = None
        text = f"{frames_in_all / rate:,.1f} s at {rate:,} Hz, {format_count(frames.shape[1], 'channel')}"
        if frames_in_all > len(frames):
            text += f"; the first {len(frames) / rate:.1f} s play"
        return Value(name, text, sound=self._gallery.admitted(media.sound_url(frames, rate)))

    def _tokens(self, reader: FieldReader, count: int) -> Value:
        """Return the text of a row of tokens, with those marked that its loss mask or its labels train on."""
        name, ids = reader.spec.name, self._start(reader, self._characters // _CHARACTERS_IN_A_TOKEN)
        is_trained, text = np.zeros(len(ids), bool), f"length {count:,}"
        loss_masks = [each for each in MASK_FIELDS if each != "attention_mask"]
        for mask_name in [f"{name}.loss_mask", *loss_masks, "labels"]:
            mask = self._data.readers.get(mask_name)
            if mask and self._shape(mask) == self._shape(reader) and mask.spec.dtype.kind in "biu":
                marks = self._start(mask, len(ids))
                is_trained = marks != IGNORED if mask_name == "labels" else marks != 0
                text += f"; {mask_name} marks the highlighted text for training"
                self._merged.add(mask_name)
                break
        spans = tokens.spans(ids, is_trained, self._gallery.tokenizers.get(name))
        return Value(name, text, spans=[*spans, (" ...", False)] if count > len(ids) else spans)
