"""Sample rates, which must be the same in all rows unless a field holds each row's own."""

from __future__ import annotations

import contextlib
from typing import Any

import numpy as np

from mmaptool.errors import InputError
from mmaptool.inputs.reader import Reader, Sample
from mmaptool.inputs.samples.sound_form import FULL_SCALE, INT16, SoundForm
from mmaptool.schema import FULL_SCALE_OF, SAMPLE_RATE_OF
from mmaptool.schema.picks import columns_of, resolve_picks
from mmaptool.schema.rows import Request

RATE = "sample_rate"
_NAMES_ONLY = Request(frozenset(), sample=True)


def rate_conventions(reader: Reader) -> dict[str, Any]:
    """Return the sample rate of each audio field that is resampled or has no field for its rate, for the manifest.

    Recordings of another rate can then be refused by --append, since nothing else would tell them apart. A field of
    16-bit PCM has its full scale recorded too, so that it is never mixed with floats.
    """
    sample = first_sound_sample(reader)
    if not sample:
        return {}
    picks = resolve_picks(sample.names, reader.options)
    is_resampled = bool(reader.options.sample_rate)
    meaning: dict[str, int] = {}
    for name, rate in sample.members.items():
        if not (_is_rate(name) and isinstance(rate, np.ndarray)):
            continue
        recording = name.removesuffix(RATE).removesuffix(".") or "audio"
        decoded = [pick.name for pick in picks if recording in pick.columns and pick.type != "bytes"]
        if is_resampled or name not in columns_of(picks):
            meaning |= {SAMPLE_RATE_OF + field: int(rate) for field in decoded}
        if SoundForm.of(recording, reader.options).dtype == INT16:
            meaning |= {FULL_SCALE_OF + field: FULL_SCALE for field in decoded}
    return {"meaning": meaning} if meaning else {}


def _is_rate(name: str) -> bool:
    return name.rpartition(".")[2] == RATE


def first_sound_sample(reader: Reader) -> Sample | None:
    """Return the first undamaged sample, whose sample rates stand for the input's, or None if there is none."""
    for item in reader.inputs:
        with contextlib.suppress(InputError):  # The error is met again when that input is read.
            for piece in reader.cut(item, _NAMES_ONLY).pieces:
                for sample in reader.blocks(piece, _NAMES_ONLY):
                    if not isinstance(sample, Sample):
                        return None
                    rates = [member for name, member in sample.members.items() if _is_rate(name)]
                    if not sample.damage and all(isinstance(rate, np.ndarray) for rate in rates):
                        return sample
    return None
