"""Recordings, decoded with soundfile. Each file is a row of frames × channels, with its sample rate."""

from __future__ import annotations

import contextlib
import functools
import io
import math
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mmaptool.errors import InputError, UsageError, require
from mmaptool.files import fs
from mmaptool.inputs.content import is_prose
from mmaptool.inputs.options import ReadOptions
from mmaptool.inputs.reader import BATCH_BYTES, Description, Input, Pending, Probe
from mmaptool.inputs.registry import AUDIO_MAGIC, AUDIO_SUFFIXES
from mmaptool.inputs.samples.decoder import Decoder, Members
from mmaptool.inputs.samples.encoded import Encoded
from mmaptool.inputs.samples.loose import MediaReader
from mmaptool.inputs.samples.plain_sound import HEADER_BYTES, SoundHeader, plain_header, wav_samples
from mmaptool.inputs.samples.rates import RATE, rate_conventions
from mmaptool.inputs.samples.sound_form import FLOAT32, INT16, SoundForm
from mmaptool.inputs.samples.sound_headers import whole_recording
from mmaptool.schema.rows import Request
from mmaptool.shell import quoted
from mmaptool.store.schema import FieldSpec
from mmaptool.units import KiB, MiB

_MP3_FRAME = re.compile(rb"\xff[\xe2\xe3\xf2\xf3\xfa\xfb]")  # sign enough in a column of media
_LOUDEST = 2  # A file of floats that goes beyond this is on another scale, and has not merely overshot.
_IN_MEMORY_BYTES = 16 * MiB  # a longer recording is decoded to a temporary file: an hour of stereo takes 1.2 GiB
_MOST_RATIO = 1000  # soxr's time and memory grow with the ratio of the rates, which a damaged header can make huge.
_SHORT_BYTES = 64 * KiB
_UNKNOWN_FRAMES = 2**63 - 1  # libsndfile's count for a FLAC that was written to a pipe


class AudioDecoder(Decoder):
    noun = "audio"
    suffixes = AUDIO_SUFFIXES
    extras = (RATE,)

    def __init__(self, options: ReadOptions) -> None:
        super().__init__(options)
        self._first_rates: dict[str, int] = {}
        self._forms: dict[str, SoundForm] = {}

    @staticmethod
    def knows(head: bytes) -> bool:
        return bool(AUDIO_MAGIC.match(head) or _MP3_FRAME.match(head))

    def members(self, name: str | None, encoded: Encoded, request: Request, images: Mapping[str, Encoded]) -> Members:
        """Return the recording, which is decoded when loaded, and the rate that it is stored at, which is read now.

        Without --sample-rate, a second rate is refused unless each row keeps its own.
        """
        name, rate_name = self.names(name)
        form = self._form_of(name, request)
        start = _start_of(encoded)
        plain = plain_header(start, encoded.size)
        try:
            header = plain or _read_header(encoded)
        except InputError as error:
            return dict.fromkeys((name, rate_name), Pending.refused(error))
        rate = form.rate or header.samplerate
        memory = encoded.memory + min(_stored_bytes(header, form), _IN_MEMORY_BYTES)
        first_rate = self._first_rates.setdefault(name, rate)
        if rate != first_rate and request.wants(name) and not (request.wants(rate_name) or name in request.encoded):
            keep = "leave it out of --drop" if self.options.drop else f"add --field {quoted(rate_name)}"
            raise UsageError(
                f"{encoded.where} has the sample rate {rate}, an earlier one has {first_rate}, and none is resampled",
                f"give --sample-rate {first_rate}; or, to keep each one's rate, {keep}",
            )
        if name in request.encoded:
            recording = Pending(functools.partial(self._checked_bytes, encoded), encoded.memory + encoded.size)
        elif plain and plain.format == "WAV" and len(start) == encoded.size and rate == plain.samplerate:
            (samples,) = form.convert([wav_samples(start, plain)], plain.channels, rate)
            recording = Pending(lambda: samples, memory)
        else:
            recording = Pending(functools.partial(decode_sound, encoded, form, is_plain=bool(plain)), memory)
        return {name: recording, rate_name: np.array(rate, np.int64)}

    def _form_of(self, name: str, request: Request) -> SoundForm:
        """Return the form in which a field stores its recordings. Raise if an option is for one that stays encoded."""
        if name in request.encoded and (self.options.sample_rate or self.options.mono):
            option = "--sample-rate" if self.options.sample_rate else "--mono"
            raise UsageError(
                f"{name!r} is kept as bytes, so {option} cannot change it",
                f"for 16-bit samples, give --field {quoted(f'{name}:int16')}; or leave out {option}",
            )
        if name not in self._forms:
            self._forms[name] = SoundForm.of(name, self.options)
        return self._forms[name]

    def _checked_bytes(self, encoded: Encoded) -> bytes:
        """Return a recording's bytes. With --skip-bad, it is first decoded to find any damage."""
        if self.options.skip_bad:
            decode_sound(encoded, SoundForm())
        return encoded.read()


class AudioReader(MediaReader):
    decoder_type = AudioDecoder
    revision = 2

    @staticmethod
    def recognises(probe: Probe) -> bool:
        """Return whether a file is a recording, by its first bytes, or is a failed download of one."""
        # A failed download leaves an error page under a recording's name.
        return bool(AUDIO_MAGIC.match(probe.head)) or (
            probe.suffix in AUDIO_SUFFIXES and is_prose(probe.head, probe.suffix)
        )

    def conventions(self, item: Input) -> dict[str, Any]:
        return rate_conventions(self)

    def changed_since(self, revision: int, fields: Sequence[FieldSpec]) -> str | None:
        """Return how a recording is now read otherwise than by the release that made a dataset, or None if none is.

        Such a dataset is not up to date, and must not be appended to.
        """
        for _, encoded in self._files_by_field():
            try:
                with encoded.decoding("audio file") as file:
                    if whole_recording(file) is not file:
                        return "a recording whose size was left 0 is now read whole"
            except InputError:
                if not self.options.skip_bad:
                    return "a recording that is cut short is now refused"
        return None

    def describe(self, item: Input) -> Description:
        """Return a recording's fields, encoding and sample rate for `inspect`, from its header alone."""
        with _open_sound(Encoded(item.path, item.path)) as sound:
            frames = None if sound.frames == _UNKNOWN_FRAMES else sound.frames
            audio = FieldSpec("audio", dtype=FLOAT32).with_shape((frames, sound.channels))
            details = {"encoding": f"{sound.format} {sound.subtype}", "sample_rate": sound.samplerate}
            return Description([audio, FieldSpec(RATE, dtype=np.dtype("<i8"))], 1, details)


READER = AudioReader


def _start_of(encoded: Encoded) -> bytes:
    """Return the bytes in which to look for a plain header. A short WAV is read whole, which costs little more."""
    if isinstance(encoded.content, str) and not fs.storage_of(encoded.content).is_local:
        return b""  # A further request would cost more than it saves.
    is_short_wav = encoded.size <= _SHORT_BYTES and (encoded.memory or encoded.where.lower().endswith(".wav"))
    return encoded.start(encoded.size if is_short_wav else HEADER_BYTES)


def decode_sound(encoded: Encoded, form: SoundForm, *, is_plain: bool = False) -> NDArray[Any]:
    """Return a recording in this form, as frames × channels. A long one is mapped from a temporary file.

    The header of one that `is_plain` has been checked already.
    """
    with (_open_plain if is_plain else _open_sound)(encoded) as sound:
        blocks = form.convert(_read_blocks(sound, form, encoded.where), sound.channels, sound.samplerate)
        _, channels = form.shape(0, sound.channels, sound.samplerate)
        if _stored_bytes(sound, form) > _IN_MEMORY_BYTES or sound.frames == _UNKNOWN_FRAMES:
            return _through_a_file(blocks, channels, form.dtype)
        first, *others = list(blocks) or [np.empty((0, channels), form.dtype)]
        return np.concatenate([first, *others]) if others else first


def _read_blocks(sound: Any, form: SoundForm, where: str) -> Iterator[NDArray[Any]]:
    """Yield a recording as float32 in blocks, which stay small even if they are resampled to a higher rate."""
    growth = math.ceil((form.rate or sound.samplerate) / sound.samplerate)
    if form.rate and max(growth, sound.samplerate / form.rate) > _MOST_RATIO:
        cause = f"{where}: its sample rate of {sound.samplerate} is too far from {form.rate} to be resampled"
        raise InputError(cause, "give --sample-rate in hertz, such as 16000, or leave out such files with --skip-bad")
    block_frames = max(1, BATCH_BYTES // (sound.channels * FLOAT32.itemsize * growth))
    if _stored_bytes(sound, SoundForm()) * growth <= _IN_MEMORY_BYTES:
        block_frames = sound.frames
    frames = 0
    while frames < sound.frames and len(block := sound.read(block_frames, "float32", always_2d=True)):
        if form.dtype == INT16 and sound.subtype in ("FLOAT", "DOUBLE") and not np.abs(block).max() <= _LOUDEST:
            cause = f"{where}: it has samples that are NaN or far outside -1 to 1, which int16 cannot hold"
            raise InputError(cause, "leave out :int16, or leave out such files with --skip-bad")
        frames += len(block)
        yield block
    if _has_sure_length(sound) and frames < sound.frames:
        raise ValueError(f"expected {sound.frames:,} frames, found {frames:,}")


def _has_sure_length(sound: Any) -> bool:
    """Return whether a recording's header gives its exact length. That of an MP3 can be an estimate."""
    return bool(sound.format != "MP3" and sound.frames != _UNKNOWN_FRAMES)


@contextlib.contextmanager
def _open_sound(encoded: Encoded) -> Iterator[Any]:
    """Open a recording with soundfile. Raise DamagedError if it is unreadable or cut short."""
    with encoded.decoding("audio file") as file:
        whole = whole_recording(file)
        # Given a name, libsndfile reads the file itself; a file object makes it call back into Python.
        name = getattr(whole, "name", None)
        with _sound_file()(name if name and fs.storage_of(name).is_local else whole) as sound:
            if sound.format == "NIST" and (stated := _count_sphere_frames(encoded)) > sound.frames:
                raise ValueError(f"it is cut short: expected {stated:,} frames, found {sound.frames:,}")
            yield sound


@contextlib.contextmanager
def _open_plain(encoded: Encoded) -> Iterator[Any]:
    """Open a recording that is in memory or on a local disk, and whose header needs no further checks."""
    content = encoded.content
    try:
        with _sound_file()(io.BytesIO(content) if isinstance(content, bytes) else content) as sound:
            yield sound
    except Exception as error:
        encoded.report(error, "audio file")
        raise


@functools.cache
def _sound_file() -> Any:
    """Return soundfile's class for an open recording, changed to read straight through.

    Its own seeks after each read, which is slow, and fails at the end of a file of unknown length.
    """
    soundfile = require("soundfile", extra="audio", purpose="reading audio")
    return type("SoundStream", (soundfile.SoundFile,), {"seekable": lambda self: False})


def _read_header(encoded: Encoded) -> SoundHeader:
    with _open_sound(encoded) as sound:
        return SoundHeader(sound.format, sound.frames, sound.channels, sound.samplerate)


def _count_sphere_frames(encoded: Encoded) -> int:
    """Return the number of frames that a NIST SPHERE header states, or 0 if it states none."""
    stated = re.search(rb"\nsample_count -i (\d+)", encoded.head())
    return int(stated[1]) if stated else 0


def _stored_bytes(sound: Any, form: SoundForm) -> int:
    return math.prod(form.shape(sound.frames, sound.channels, sound.samplerate)) * form.dtype.itemsize


def _through_a_file(blocks: Iterable[NDArray[Any]], channels: int, dtype: np.dtype[Any]) -> NDArray[Any]:
    """Join the blocks of a recording that is too long for memory in a temporary file, and return that mapped."""
    frames = 0
    with tempfile.TemporaryFile() as file:
        for block in filter(len, blocks):
            file.write(block.data)
            frames += len(block)
        if not frames:  # An empty file cannot be mapped.
            return np.empty((0, channels), dtype)
        file.flush()
        return np.asarray(np.memmap(file, dtype, "r", shape=(frames, channels)))
