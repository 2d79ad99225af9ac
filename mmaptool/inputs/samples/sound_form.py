"""The form in which recordings are stored, as --sample-rate, --mono and `:int16` ask, and bringing samples to it."""

from __future__ import annotations

import contextlib
import fnmatch
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mmaptool.errors import UsageError, require
from mmaptool.inputs.options import ReadOptions
from mmaptool.schema.picks import mentioned, stated_type
from mmaptool.units import parse_dtype

FLOAT32, INT16 = np.dtype("float32"), np.dtype("int16")
FULL_SCALE = 2**15
_HIGHEST_RATE = 1_000_000


class SoundForm(NamedTuple):
    """A SoundForm says how a field stores recordings. By default they keep their rate and channels, as floats."""

    rate: int | None = None
    is_mono: bool = False
    dtype: np.dtype[Any] = FLOAT32

    @classmethod
    def of(cls, name: str, options: ReadOptions) -> SoundForm:
        """Return the form that the options ask for the recordings that an input calls `name`."""
        if (options.sample_rate or 0) > _HIGHEST_RATE:
            raise UsageError(f"--sample-rate is over the limit of {_HIGHEST_RATE:,}", "give it in hertz, such as 16000")
        return cls(options.sample_rate, options.mono, INT16 if _is_asked_as_int16(name, options) else FLOAT32)

    def shape(self, frames: int, channels: int, rate: int) -> tuple[int, int]:
        """Return the frames and channels that a recording has once it is in this form."""
        return (2 * frames * (self.rate or rate) + rate) // (2 * rate), 1 if self.is_mono else channels

    def convert(self, blocks: Iterable[NDArray[Any]], channels: int, rate: int) -> Iterator[NDArray[Any]]:
        """Yield a recording's blocks of float32 frames × channels in this form. How it is cut changes no sample."""
        if self.is_mono and channels > 1:
            blocks, channels = map(_averaged, blocks), 1
        if self.rate not in (None, rate):
            blocks = self._resampled(blocks, channels, rate)
        return map(_as_int16, blocks) if self.dtype == INT16 else iter(blocks)

    def _resampled(self, blocks: Iterable[NDArray[Any]], channels: int, rate: int) -> Iterator[NDArray[Any]]:
        soxr = require("soxr", extra="audio", purpose="resampling audio")
        resampler = soxr.ResampleStream(rate, self.rate, channels)
        yield from map(resampler.resample_chunk, blocks)
        yield resampler.resample_chunk(np.empty((0, channels), FLOAT32), last=True)


def _averaged(block: NDArray[Any]) -> NDArray[Any]:
    """Return the mean of the channels. Adding them up one by one is many times faster than numpy's mean of each row."""
    first, *others = block.T
    return np.asarray(sum(others, first) / np.float32(block.shape[1]))[:, None]


def _as_int16(block: NDArray[Any]) -> NDArray[Any]:
    """Scale floats to 16-bit PCM. Lossy codecs and resampling overshoot a little, so they are clipped."""
    scaled = block * np.float32(FULL_SCALE)
    np.rint(scaled, out=scaled)
    return np.asarray(scaled.clip(-FULL_SCALE, FULL_SCALE - 1, out=scaled), INT16)


def _is_asked_as_int16(name: str, options: ReadOptions) -> bool:
    """Return whether --field, or else the dataset of --append or --like, has a recording as 16-bit integers."""
    as_int16 = [argument for argument in options.field if _is_for_int16(argument)]
    if not any(fnmatch.fnmatchcase(name, pattern) for pattern in mentioned(as_int16)):
        return any((spec.name, spec.dtype) == (name, INT16) for spec in (options.model.fields if options.model else ()))
    if name in mentioned([argument for argument in options.field if argument not in as_int16]):
        raise UsageError(f"--field takes {name!r} both as int16 and otherwise", "convert it once for each")
    return True


def _is_for_int16(argument: str) -> bool:
    with contextlib.suppress(UsageError):  # What follows a colon may be a kind such as `text`, or part of a name.
        return parse_dtype(stated_type(argument)) == INT16
    return False
