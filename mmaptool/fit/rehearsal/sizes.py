"""How much a loader's batches take when several are in flight, from the sizes that its ranks saw."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from mmaptool.fit.inside.records import Kind, LoaderSurvey
from mmaptool.fit.rehearsal.growth import WorkerGrowth
from mmaptool.fit.rehearsal.measurement import LoaderRecord

# That chance puts more bytes in flight, at some point of the run: than the peak, and than the most workers allow for.
RISK, WARY_RISK = 0.5, 0.02
_SHUFFLES, _MOST_SHUFFLED = 400, 1000  # an epoch of more batches is drawn from, not shuffled
_LEVELS = 128  # that sizes are rounded to, for drawing
_LONGEST_WINDOW = 512  # batches; longer ones are in proportion


class MeasuredLoader:
    """One loader, with the sizes that all its ranks saw. The target's data is `data_scale` times what was here."""

    def __init__(self, record: LoaderRecord, name: str, data_scale: float = 1) -> None:
        surveys = record.surveys
        self.record, self.name, self.data_scale = record, name, data_scale
        self.as_measured = max(surveys, key=lambda survey: (len(survey.readings) > 1, survey.batch_bytes))
        self.survey = _scaled(self.as_measured, data_scale)
        self.growth = WorkerGrowth(self.survey)
        shares = [survey.coverage for survey in surveys]
        self.coverage = None if None in shares else sum(filter(None, shares)) / len(shares)
        self.sizes = np.sort([size for survey in surveys for size in survey.sizes] or [0])[::-1]
        self._pooled = len(surveys)
        self._windows: dict[tuple[int, int, float], float] = {}

    @property
    def is_complete(self) -> bool:
        return self.coverage is not None and self.coverage >= 1 >= self.data_scale

    @cached_property
    def spread(self) -> float:
        """The largest batch over a usual one."""
        return float(self.sizes[0] / max(self.sizes[(len(self.sizes) - 1) // 2], 1))

    @property
    def varies(self) -> bool:
        # The smallest may be no more than an epoch's last.
        return bool(self.sizes[0] > 1.25 * self.sizes[max(len(self.sizes) - 1 - self._pooled, 0)])

    def window(self, count: int, ranks: int, risk: float) -> float:
        """The most that `count` batches in a row take in each rank, in units of the largest batch.

        `risk` is the chance that an epoch has more.
        """
        if count <= 0 or not self.sizes[0] or self.sizes[len(self.sizes) * 9 // 10] > 0.99 * self.sizes[0]:
            return max(count, 0)
        if count * ranks > _LONGEST_WINDOW and count > 1:
            fewer = max(_LONGEST_WINDOW // ranks, 1)
            return self.window(fewer, ranks, risk) * count / fewer
        if (key := (count, ranks, risk)) not in self._windows:
            self._windows[key] = min(self._window(*key) / max(self.survey.batch_bytes, 1), count)
        return self._windows[key]

    def _window(self, count: int, ranks: int, risk: float) -> float:
        stretch = np.array(self.survey.stretch or [self.sizes[0]], float)
        seen = min(count, len(stretch))
        observed = float(np.convolve(stretch, np.ones(seen), "valid").max()) * count / seen
        # Where neighbours are more alike than chance would have them, every rank meets its largest batches at once.
        if (self.survey.is_ordered and self.is_complete) or observed > self._by_chance(count, WARY_RISK):
            return observed
        return self._by_chance(count * ranks, risk) / ranks

    def _by_chance(self, count: int, risk: float) -> float:
        """The most that so many batches in a row come to in an epoch, if their order is random."""
        if self.is_complete and count < len(self.sizes) <= _MOST_SHUFFLED:
            # A rare sample comes once in an epoch, and drawing at random would have it twice.
            return float(np.quantile((self._totals[:, count:] - self._totals[:, :-count]).max(axis=1), 1 - risk))
        unit = self.sizes[0] / _LEVELS
        odds = np.bincount(np.rint(self.sizes / unit).astype(int), minlength=_LEVELS + 1) / len(self.sizes)
        length = count * _LEVELS + 1
        tail = np.cumsum(np.fft.irfft(np.fft.rfft(odds, length) ** count, length)[::-1])[::-1]
        draws = self.survey.batches or 100 * len(self.sizes)
        return float(np.flatnonzero(tail > max(risk / draws, 1e-12))[-1] * unit)

    @cached_property
    def _totals(self) -> NDArray[np.float64]:
        """Running totals of the epoch's batches, in many orders."""
        orders = np.random.default_rng(0).permuted(np.tile(self.sizes, (_SHUFFLES, 1)), axis=1)
        return np.cumsum(np.pad(orders, ((0, 0), (1, 0))), axis=1, dtype=np.float64)


def _scaled(survey: LoaderSurvey, scale: float) -> LoaderSurvey:
    if scale == 1:
        return survey
    return replace(
        survey,
        length=survey.length and math.ceil(survey.length * scale),
        batches=survey.batches and math.ceil(survey.batches * scale),
        order_bytes=int(survey.order_bytes * scale),
        address_space=survey.address_space + int(survey.held(Kind.MAPPED) * (scale - 1)),
        holdings=[replace(each, size=each.size * scale) for each in survey.holdings],
    )
