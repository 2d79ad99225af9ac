"""This module models how a worker grows as it reads, and how far it would get beyond what the survey read."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mmaptool.fit.inside.records import HoldingKind, LoaderSurvey, Reading
from mmaptool.fit.judge import constants
from mmaptool.units import MiB

_PAGE = 4096
_MOST_DOUBLINGS = 3  # a heap's holes level off once there is one for every block that is asked for
BEYOND_DOUBT = 8 * MiB  # less growth than this, with no attribute to blame, may be a library warming up


@dataclass(frozen=True)
class Curve:
    """A Curve is an amount, by the number of different samples that a worker has read."""

    samples: list[int]
    amounts: list[int]
    least: int  # growth that is not noise
    ceiling: float = float("inf")

    @cached_property
    def rate(self) -> float:
        """Return how much a worker grows with each sample, to extrapolate a leak, or 0 if the growth is not steady.

        It must have risen in each of the last three quarters of the reading. The first is left for warming up.
        """
        read = self.samples[-1]
        if len(self.samples) < 4:
            return 0
        marks = np.interp([read * part / 4 for part in range(1, 5)], self.samples, self.amounts)
        rises = [end - start for start, end in itertools.pairwise(marks)]
        is_steady = sum(rises) >= self.least and min(rises) > sum(rises) / 12
        return float(sum(rises[1:]) / (read / 2)) if is_steady else 0

    @cached_property
    def _highs(self) -> list[int]:
        """Return the greatest amount so far, at each reading."""
        return list(itertools.accumulate(self.amounts, max))

    def at_slowing(self, samples: float) -> int:
        """Extrapolate to this many samples an amount that levels off, as a worker's heap fragmentation does.

        Beyond what was read, it rises by as much for each doubling of the samples as in the last one seen.
        """
        read = self.samples[-1]
        if samples <= read or not read:
            return int(np.interp(samples, self.samples, self._highs))
        rise = self._highs[-1] - float(np.interp(read / 2, self.samples, self._highs))
        return int(self._highs[-1] + rise * min(math.log2(samples / read), _MOST_DOUBLINGS))

    def at(self, samples: float) -> int:
        """Return the amount after so many samples, if it goes on rising at its steady rate up to its ceiling."""
        beyond = self.rate * max(samples - self.samples[-1], 0)
        seen = float(np.interp(samples, self.samples, self._highs))
        return int(max(seen, min(seen + beyond, self.ceiling)))


class WorkerGrowth:
    """A WorkerGrowth has a curve for each thing that a survey's worker took more of as it read."""

    def __init__(self, survey: LoaderSurvey) -> None:
        """Split a measured worker's readings into one curve for each kind of growth, as each extrapolates differently.

        They are new allocations, heap fragmentation, pages copied from its parent, page tables, descriptors and
        mappings.
        """
        self.survey = survey
        readings = survey.readings or [Reading(0, 0, 0, 0, 0, 0, 0)]
        first = readings[0]

        def curve(amount: Callable[[Reading], int], least: int, ceiling: float = float("inf")) -> Curve:
            return Curve([reading.samples for reading in readings], list(map(amount, readings)), least, ceiling)

        def copied(reading: Reading) -> int:
            """Return the worker's own pages, without those that it has newly allocated since its first reading."""
            return reading.own - (reading.anonymous - first.anonymous)

        self.allocated = curve(lambda reading: reading.anonymous - first.anonymous, MiB)
        if survey.grown_attribute and not self.allocated.rate:
            # The few samples that a slow Dataset has kept may lie in pages that the worker had already.
            exact = curve(lambda reading: reading.handed_out - first.handed_out, MiB // 4)
            self.allocated = exact if exact.rate else self.allocated
        # What it kept for a while and then freed, such as a shuffle buffer, is in the high mark of the above.
        highs = itertools.accumulate((reading.anonymous for reading in readings), max)
        holes = [max(each.anonymous + each.freed - high, 0) for each, high in zip(readings, highs, strict=True)]
        self.holes = Curve(self.allocated.samples, holes, MiB)
        # Its start-up, and the pages of its parent's that it goes on to write: at most those of the Dataset's objects.
        self.copied = curve(copied, MiB, copied(readings[min(1, len(readings) - 1)]) + survey.held(HoldingKind.OBJECTS))
        most_tables = survey.address_space * constants.PAGE_TABLE_ENTRY / _PAGE
        self.tables = curve(lambda reading: reading.tables, MiB // 16, most_tables)
        self.descriptors = curve(lambda reading: reading.descriptors, 8)
        self.mappings = curve(lambda reading: reading.mappings, 64)

    @property
    def is_certain(self) -> bool:
        """Return whether the growth is surely the Dataset's, and not a library warming up."""
        return self.allocated.amounts[-1] >= (MiB if self.survey.grown_attribute else BEYOND_DOUBT)

    @property
    def leaks(self) -> bool:
        """Return whether memory grows with every read, and not only with each new sample as a cache does."""
        return bool(self.allocated.rate) and self.survey.grows_again
