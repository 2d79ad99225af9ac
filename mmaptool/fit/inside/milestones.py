"""Milestones are the steps of a loop at which the script does something else, and which must therefore really run."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from . import counters, memory
from .schedules import Probe, Schedule, Test

MATTERS = 2**26  # bytes that a leak comes to in the whole job
_KEEPS = 2**20  # bytes; a recurring step that leaves this much behind is visited again
_NOISE = 2**15  # So is one that leaves more than this, if it comes so often that this matters.
_MOST_VISITS = 5


@dataclass
class Recurring:
    """A Recurring is something that is done every so many periods. `kept` has the bytes that each visit left behind."""

    periods: float
    least: float  # that a visit must keep to count
    kept: list[int] = field(default_factory=list)

    @property
    def is_known(self) -> bool:
        """Return whether it needs no more visits: the last one kept little, or there have been enough."""
        return bool(self.kept) and (self.kept[-1] < self.least or len(self.kept) >= _MOST_VISITS)

    @property
    def leaks(self) -> bool:
        """Return whether it still kept memory at the last of many visits."""
        return len(self.kept) >= _MOST_VISITS and self.kept[-1] >= self.least


Visits = dict[Test, Recurring]


class Milestones:
    """Milestones are those still to come in one run of a loop. Positions are in periods, including skipped ones."""

    def __init__(self, visits: Visits) -> None:
        self._visits = visits
        self._due: dict[Test, int] = {}
        self._before: dict[Test, tuple[int, int]] = {}  # the memory that was allocated as each visit began
        self._schedule: Schedule | None = None
        self._probed_at = 0
        self.periods_to_come = 1.0

    def probe(self, numbers: Mapping[str, counters.Number], rates: Mapping[str, int], position: int) -> None:
        """Replace the script's step counters, for one period, with ints that record tests such as `step % 500`.

        That reveals the steps at which it evaluates or saves, which must not be skipped.
        """
        self._schedule, self._probed_at = Schedule(), position
        paths = rates.keys() & numbers.keys()
        counters.write(numbers, {path: self.probing(numbers[path].value, rates[path]) for path in paths})

    def probing(self, value: int, rate: int) -> int:
        """Return a probe for a counter that rises at this rate, or the plain value unless this period is probed."""
        return Probe(value, {self._schedule: rate}) if self._schedule else value

    def stop_probing(self, numbers: Mapping[str, counters.Number], rates: Mapping[str, int]) -> bool:
        """Put plain ints back in the script's counters, and note the special steps that tests on them revealed.

        A test such as `step % 500 == 0` marks a step that must really run. Return whether any probes were in place.
        """
        schedule, self._schedule = self._schedule, None
        if not schedule:
            return False
        schedule.is_open = False
        counters.write(numbers, {path: numbers[path].value for path in rates.keys() & numbers.keys()})
        for test, (periods, every) in schedule.due.items():
            is_recurring = test.modulus > 0
            if is_recurring:
                least = min(max(MATTERS * every / max(self.periods_to_come, 1), _NOISE), _KEEPS)
                recurring = self._visits.setdefault(test, Recurring(every, least))
                if recurring.is_known:
                    continue
            if not is_recurring or every > 2:  # what comes in every other step has been seen
                self._due.setdefault(test, self._probed_at + periods)
        return True

    def periods_to_next(self, position: int) -> float:
        """Return how far a loop may skip before its next milestone, a step at which the script evaluates or saves.

        It counts in periods between optimizer updates, and stops one short, as the script may test `step + 1`. Memory
        is noted around a milestone that is being passed, to see whether it leaks.
        """
        for test, due in list(self._due.items()):
            if due - 1 <= position <= due:
                self._before.setdefault(test, memory.allocated())
            elif position > due:
                self._complete(test, due)
        return min((max(due - 1 - position, 0) for due in self._due.values()), default=math.inf)

    def _complete(self, test: Test, due: int) -> None:
        """Record the memory that a special step, such as an evaluation, left behind, to tell whether it leaks.

        If it recurs and the answer is still open, its next occurrence is scheduled to run too.
        """
        del self._due[test]
        before, recurring = self._before.pop(test, None), self._visits.get(test)
        if recurring:
            if before is not None:
                recurring.kept.append(_kept_since(before))
            if not recurring.is_known:
                self._due[test] = due + max(round(recurring.periods), 1)


def _kept_since(before: tuple[int, int]) -> int:
    """Return the bytes that have been allocated since then. What is counted by pages is too coarse for a small rise."""
    now = memory.allocated()
    in_all = sum(now) - sum(before)
    return in_all if in_all >= _KEEPS else now[0] - before[0]
