"""Decides how much of a loop runs. A quick one runs whole. A slow one runs until it is measured, and then skips."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from . import counters, memory
from .clock import Clock
from .holdings import holdings

# Seconds that a loop may take and still run whole.
_FIRST_TIME = 4.0
_WITHOUT_A_MODEL = 10.0  # such a pass may be building a vocabulary, by which the model is then sized
_AROUND_OTHER_LOOPS = 12.0
_ALL_REPEATS = 8.0  # shared among the later rounds of the loops around it
_LEAST_REPEAT, _MOST_REPEAT = 0.3, 1.5
_MILESTONES = 5.0  # for the steps at a loop's milestones

_MEASURED_STEPS = 8  # enough to tell growth from warming up
_READINGS = 3  # of the script's numbers: a counter rises by the same amount twice
_SHORT = 8  # a loop of so few steps is part of one step, as in gradient accumulation, and always runs whole
_STEPS_AT_A_MILESTONE = 3
_UNKNOWN_REPEATS = 20
_GROWTH = 2**20
_SLOW_STEP = 0.05  # seconds, beside which reading the numbers costs nothing


@dataclass
class Site:
    """What is known of one loop of the script from the times that it has run."""

    name: str
    line: str
    runs: int = 0
    is_measured: bool = False
    pace: float = 0  # seconds for a step
    period: int = 1  # steps from one update of the weights to the next; only whole periods are skipped
    rates: dict[str, int] | None = None  # by how much each counter rises in a period
    constants: dict[str, int] = field(default_factory=dict)
    updates_outside: bool = False  # it has run backward passes to its end, and no update came
    seconds_at_milestones: float = 0
    longest_run: int = 0  # of a pass, before a loop around it went round


@dataclass
class Pacer:
    """Follows one run of a loop. It is asked between two steps, and only after an update if the loop trains."""

    site: Site
    clock: Clock
    reached: dict[str, int]  # the greatest value that each step counter has had, in any loop
    is_repeat: bool
    is_hurried: bool = False  # it will not run whole
    has_given_up: bool = False  # skipping does not end it
    _first: tuple[float, int] | None = None  # the time and the steps run, when it was first asked
    _hurried_at: int = 0
    _memory: int = 0  # at that time
    _last_skip: float | None = None  # when it last chose how far to skip
    _written: dict[str, int] = field(default_factory=dict)  # to the counters, at that time
    _readings: list[tuple[int, dict[str, int]]] = field(default_factory=list)

    def should_hurry(self, ran: int, left: float, *, repeats: float, is_outer: bool, has_model: bool) -> bool:
        """`left` steps are to come, and the loops around this one will go round `repeats` more times."""
        self._first = self._first or (self.clock.now(), ran)
        elapsed, timed = self.clock.now() - self._first[0], ran - self._first[1]
        if timed:
            self.site.pace = elapsed / timed
        if ran + left <= _SHORT and not is_outer:
            return False
        whole = 2 * elapsed if math.isinf(left) else elapsed + left * self.site.pace
        return whole > self._allowance(repeats, is_outer=is_outer, has_model=has_model)

    def _allowance(self, repeats: float, *, is_outer: bool, has_model: bool) -> float:
        if self.is_repeat:
            share = _ALL_REPEATS / (_UNKNOWN_REPEATS if math.isinf(repeats) else max(repeats, 1))
            return self.clock.allow(min(max(share, _LEAST_REPEAT), _MOST_REPEAT))
        if is_outer:
            return self.clock.allow(_AROUND_OTHER_LOOPS)
        return self.clock.allow(_FIRST_TIME if has_model else _WITHOUT_A_MODEL)

    def hurry(self, ran: int) -> None:
        self.is_hurried, self._hurried_at, self._memory = True, ran, sum(memory.allocated())

    def measure_again(self, ran: int) -> None:
        self.site.rates, self._readings, self._last_skip = None, [], None
        self._first = (self.clock.now(), ran)
        self.hurry(ran)

    @property
    def has_grown(self) -> bool:
        return sum(memory.allocated()) > self._memory + _GROWTH

    def read_numbers(self, ran: int) -> None:
        """Learn the loop's counters, unless they are known or the loop is too quick to need them."""
        site = self.site
        if site.rates is not None or not (self.is_hurried or site.pace > _SLOW_STEP or ran == site.runs == 1):
            return
        values = {path: number.value for path, number in counters.read().items()}
        self._readings = [*self._readings, (ran, values)][-_READINGS:]
        if len(self._readings) < _READINGS:
            return
        (first, oldest), (second, older), (third, newest) = self._readings
        if second - first == third - second:
            earlier, later = counters.rises(oldest, older), counters.rises(older, newest)
            site.period = third - second
            site.rates = {path: rise for path, rise in later.items() if rise > 0 and earlier.get(path) == rise}
            site.constants = {path: newest[path] for path, rise in later.items() if not rise and not earlier.get(path)}
            self._readings = []

    def has_seen_enough(self, ran: int, *, is_outer: bool) -> bool:
        """Whether a hurried loop may begin to skip."""
        assert self._first
        if self._last_skip is not None:
            return True
        if ran <= self.site.longest_run:
            return False
        elapsed = self.clock.now() - self._first[0]
        if self.site.rates is None:
            return ran >= _MEASURED_STEPS and elapsed > 4 * self.clock.allow(
                _AROUND_OTHER_LOOPS if is_outer else _FIRST_TIME
            )
        if self.is_repeat or is_outer:
            return ran >= 2
        steps, allowance = (ran - self._hurried_at) // self.site.period, self.clock.allow(_FIRST_TIME)
        return (steps >= _MEASURED_STEPS and elapsed > allowance / 2) or (
            steps >= _READINGS and elapsed > 2 * allowance
        )

    def periods_to_skip(self, left: float) -> float:
        """Up to the next milestone or the last step. It is infinite where neither is in sight."""
        site = self.site
        now = self.clock.now()
        site.seconds_at_milestones += now - (self._last_skip or now)
        self._last_skip, time_left = now, self.clock.allow(_MILESTONES) - site.seconds_at_milestones
        affordable = time_left / max(site.pace * site.period * _STEPS_AT_A_MILESTONE, 1e-6)
        periods = math.inf if math.isinf(left) else max(left - 1, 0) // site.period
        nearest, numbers = periods, counters.read()
        # A variable that is set anew in each step, from something out of reach, cannot be moved on.
        undone = {path for path, value in self._written.items() if path in numbers and numbers[path].value < value}
        site.rates = site.rates and {path: rate for path, rate in site.rates.items() if path not in undone}
        for path, rate in (site.rates or {}).items():
            counts_steps = rate in (1, site.period) or path in self.reached
            if counts_steps and path in numbers and numbers[path].owner is not None:
                value = numbers[path].value
                self.reached[path] = lowest = max(self.reached.get(path, 0), value)
                ahead = counters.milestones(
                    site.constants, lowest=lowest, highest=value + rate * (periods + 1), most=affordable
                )
                if ahead:
                    nearest = min(nearest, max(ahead[0] - 1 - value, 0) // rate)
        return nearest

    def filling_buffers(self) -> list[tuple[float, float]]:
        """For each buffer that the loop is filling, the bytes that a step adds, and the steps that fill it."""
        numbers, found = counters.read(), []
        for path, rate in (self.site.rates or {}).items():
            buffer = numbers[path].buffer if path in numbers else None
            if buffer and len(buffer.items):
                size = sum(each.size for each in holdings(buffer.items, pickled=False)) / len(buffer.items)
                found.append((size * rate / self.site.period, buffer.capacity / rate * self.site.period))
        return found

    def skip(self, periods: int) -> None:
        self._written = counters.move_on(counters.read(), self.site.rates or {}, periods)
