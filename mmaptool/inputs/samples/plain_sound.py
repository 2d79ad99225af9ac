"""The two commonest headers of recordings. Opening a short clip with libsndfile takes longer than reading it.

Anything unusual is left to libsndfile.
"""

from __future__ import annotations

import re
import struct
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

HEADER_BYTES = 44
_PCM_16_WAV = re.compile(rb"RIFF....WAVEfmt \x10\0\0\0\x01\0.{12}\x10\0data....", re.DOTALL)
_WAV_NUMBERS = struct.Struct("<22xHI4xH6xI")  # channels, rate, bytes in a frame, and bytes of sound
_FLAC = re.compile(rb"fLaC[\0\x80]\0\0\x22.{10}(.{8})", re.DOTALL)
_MOST_CHANNELS, _HIGHEST_RATE = 8, 2**20


class SoundHeader(NamedTuple):
    """What the header of a recording says. It has the attributes of soundfile's `SoundFile` that describe one."""

    format: str
    frames: int
    channels: int
    samplerate: int


def plain_header(head: bytes, file_size: int) -> SoundHeader | None:
    """Return the header of a FLAC file that states its length, or of a WAV that holds 16-bit PCM and nothing else."""
    if _PCM_16_WAV.match(head):
        channels, rate, frame_bytes, size = _WAV_NUMBERS.unpack_from(head)
        is_usual = 0 < channels <= _MOST_CHANNELS and 0 < rate < _HIGHEST_RATE and frame_bytes == 2 * channels
        if is_usual and size == file_size - HEADER_BYTES and not size % frame_bytes:
            return SoundHeader("WAV", size // frame_bytes, channels, rate)
    elif match := _FLAC.match(head):
        # There are 20 bits for the rate, 3 for the channels, 5 for the depth and 36 for the frames.
        bits = int.from_bytes(match[1], "big")
        rate, channels, frames = bits >> 44, (bits >> 41 & 7) + 1, bits & 2**36 - 1
        if rate and frames:
            return SoundHeader("FLAC", frames, channels, rate)
    return None


def wav_samples(content: bytes, header: SoundHeader) -> NDArray[Any]:
    """Return the samples in a plain WAV's bytes, as float32 frames × channels."""
    integers = np.ndarray((header.frames, header.channels), "<i2", content, HEADER_BYTES)
    samples = integers.astype(np.float32)
    samples *= np.float32(2**-15)
    return samples
