"""Pacing decides how much of a loop runs. A quick one runs whole. A slow one runs until it is measured, then skips."""

from __future__ import annotations

import array
import itertools
import math
from collections import deque
from dataclasses import dataclass, field

from . import counters, memory
from .clock import Clock
from .holdings import holdings
from .milestones import MATTERS, Milestones, Visits

# Seconds that a loop may take and still run whole.
_FIRST_TIME = 4.0
_WITHOUT_A_MODEL = 10.0  # such a pass may be building a vocabulary, by which the model is then sized
_AROUND_OTHER_LOOPS = 12.0
_ALL_REPEATS = 8.0  # shared among the later rounds of the loops around it
_LEAST_REPEAT, _MOST_REPEAT = 0.3, 1.5
_TO_CONFIRM_A_LEAK = 20.0  # for slow steps that each keep a little; more if a step takes over a second
_MILESTONES = 5.0  # for the steps at one loop's milestones, in all its runs

_MEASURED_STEPS = 8  # enough to tell growth from warming up
_READINGS = 3  # of the script's numbers: a counter rises by the same amount twice
_SHORT = 8  # a loop of so few steps is part of one step, as in gradient accumulation, and always runs whole
_STEPS_AT_A_MILESTONE = 3
_UNKNOWN_REPEATS = 20
_GROWTH, _NEW_GROWTH = 2**12, 2**15  # bytes in one period: at all, and beyond what is usual
_CLEAR_RISE = 3 * 2**18  # in half of the measured steps. It is enough for the verdict to take a leak as certain.
_LEAST_LEAK = 512  # bytes in one period; Python's own caches take nearly so much in the first steps
_SLOW_STEP = 0.05  # seconds, beside which reading the numbers costs nothing


@dataclass
class Site:
    """A Site is one loop in the script's source, with what is known of it from the times that it has run."""

    name: str
    line: str
    runs: int = 0
    is_measured: bool = False
    pace: float = 0  # seconds for a step
    period: int = 1  # steps from one update of the weights to the next; only whole periods are skipped
    rates: dict[str, int] | None = None  # by how much each counter rises in a period
    constants: dict[str, int] = field(default_factory=dict)
    visits: Visits = field(default_factory=dict)
    growth: float | None = None  # bytes in a usual period
    updates_outside: bool = False  # it has run backward passes to its end, and no update came
    seconds_at_milestones: float = 0
    longest_run: int = 0  # of a pass, before a loop around it went round


class Pacer:
    """A Pacer follows one run of a loop. It is asked between two steps, and only after an update if the loop trains."""

    def __init__(self, site: Site, clock: Clock, reached: dict[str, int]) -> None:
        """Start timing one run of a script's loop, to decide whether it can run whole or has to skip steps.

        `site` has what earlier runs of it taught. `reached` has the greatest value of each step counter, in any loop.
        """
        self.site, self._clock, self._reached = site, clock, reached
        self.is_repeat = site.is_measured
        self.is_hurried = False  # it will not run whole
        self.has_given_up = False  # skipping does not end it
        self.milestones = Milestones(site.visits)
        self._first: tuple[float, int] | None = None  # the time and the steps run, when it was first asked
        self._hurried_at = self._memory_when_hurried = 0
        self._repeats = 1.0  # of the loops around it
        self._readings: list[tuple[int, dict[str, int]]] = []
        self._last_asked: float | None = None  # when `periods_to_skip` was last called
        self._written: dict[str, int] = {}  # to the counters, at the last skip
        self._memory_since_skip: list[int] = []
        self._memory_when_measured: deque[int] = deque(maxlen=_MEASURED_STEPS - 2)
        self._handed_out_when_measured = array.array("q")  # A list's own numbers would look like a leak.

    def should_hurry(self, ran: int, left: float, *, repeats: float, is_outer: bool, has_model: bool) -> bool:
        """Return whether this loop is too slow for `check` to run whole, and so must skip steps. Update its pace too.

        `ran` steps are done, `left` are to come, and the loops around this one will go round `repeats` more times.
        """
        self._first = self._first or (self._clock.now(), ran)
        self._repeats = _UNKNOWN_REPEATS if math.isinf(repeats) else max(repeats, 1)
        first_time, first_ran = self._first
        elapsed, timed = self._clock.now() - first_time, ran - first_ran
        if timed:
            self.site.pace = elapsed / timed
        if ran + left <= _SHORT and not is_outer:
            return False
        whole = 2 * elapsed if math.isinf(left) else elapsed + left * self.site.pace
        return whole > self._allowance(is_outer=is_outer, has_model=has_model)

    def _allowance(self, *, is_outer: bool, has_model: bool) -> float:
        """Return the seconds that a loop may take before `check` starts to skip its steps.

        A loop that was measured before gets little. One around other loops, or with no model in it, gets more.
        """
        if self.is_repeat:
            share = _ALL_REPEATS / self._repeats
            return self._clock.allow(min(max(share, _LEAST_REPEAT), _MOST_REPEAT))
        if is_outer:
            return self._clock.allow(_AROUND_OTHER_LOOPS)
        return self._clock.allow(_FIRST_TIME if has_model else _WITHOUT_A_MODEL)

    def hurry(self, ran: int) -> None:
        """Note that from this step on, the loop is being measured so that it can skip."""
        self.is_hurried, self._hurried_at, self._memory_when_hurried = True, ran, memory.in_use()
        del self._handed_out_when_measured[:]

    def measure_again(self, ran: int) -> None:
        """Forget the loop's counters and pace, since its steps have changed from here on."""
        self.site.rates, self._readings, self._last_asked = None, [], None
        self._first = (self._clock.now(), ran)
        self.hurry(ran)

    @property
    def has_grown(self) -> bool:
        """Return whether memory rose in each of the last steps measured, as when a loop collects its outputs."""
        levels = self._memory_when_measured
        if len(levels) <= _READINGS:
            return False
        return all(later > earlier + _GROWTH for earlier, later in itertools.pairwise(levels))

    def _may_be_leaking(self, left: float) -> bool:
        """Return whether memory rose of late at a rate that would matter, but by too little to rule out a warm-up."""
        levels = self._handed_out_when_measured[len(self._handed_out_when_measured) // 2 :]
        rise, periods = levels[-1] - levels[0], max(len(levels) - 1, 1)
        return _LEAST_LEAK * periods < rise < _CLEAR_RISE and rise / periods * self._periods_to_come(left) > MATTERS

    def _periods_to_come(self, left: float) -> float:
        """Return about how many periods the loop has before it, in this run with `left` steps and in all later ones."""
        return left / self.site.period * self._repeats

    def read_numbers(self, ran: int) -> None:
        """Find which of the script's integers count this loop's steps, since skipping has to advance them.

        Over three readings, one that rises evenly is a counter, and one that stays is a constant, such as a step to
        save at. Nothing is done if they are known, or if the loop is too quick to need them.
        """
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

    def has_seen_enough(self, ran: int, left: float, *, is_outer: bool) -> bool:
        """Return whether enough steps of a slow loop have really run to tell its growth, so that skipping can start."""
        assert self._first
        if self._last_asked is not None:
            return True
        handed_out, elsewhere = memory.allocated()
        self._memory_when_measured.append(handed_out + elsewhere)
        self._handed_out_when_measured.append(handed_out)
        if ran <= self.site.longest_run:
            return False
        elapsed = self._clock.now() - self._first[0]
        allowance = self._clock.allow(_AROUND_OTHER_LOOPS if is_outer else _FIRST_TIME)
        if self.site.rates is None:
            return ran >= _MEASURED_STEPS and elapsed > 4 * allowance
        if self.is_repeat:
            return True
        patience = _TO_CONFIRM_A_LEAK * self._clock.slowness + (_AROUND_OTHER_LOOPS if is_outer else 0)
        if self._may_be_leaking(left) and elapsed < self._clock.allow(patience):
            return False
        if is_outer:
            return True
        periods = (ran - self._hurried_at) // self.site.period + 1
        has_enough_periods = periods >= _MEASURED_STEPS and elapsed > allowance / 2
        has_taken_too_long = periods > _READINGS and elapsed > 2 * allowance
        return has_enough_periods or has_taken_too_long

    def periods_to_skip(self, ran: int, position: int, left: float) -> float:
        """Return how far this loop can skip without missing its last step, or one at which it evaluates or saves.

        It counts in periods between optimizer updates, and is infinite if no such step is in sight. It is 0 when the
        next period has to run: to see what the script tests its counters against, or because memory has begun to grow.
        """
        site, now, is_first = self.site, self._clock.now(), self._last_asked is None
        site.seconds_at_milestones += now - (self._last_asked or now)
        self._last_asked = now
        time_left = self._clock.allow(_MILESTONES) - site.seconds_at_milestones
        numbers = counters.read()
        if site.rates:
            # A variable that is set anew in each step, from something out of reach, cannot be moved on.
            undone = {path for path, value in self._written.items() if path in numbers and numbers[path].value < value}
            site.rates = {path: rate for path, rate in site.rates.items() if path not in undone}
        self.milestones.periods_to_come = self._periods_to_come(left)
        has_probed = self.milestones.stop_probing(numbers, site.rates or {})
        periods = math.inf if math.isinf(left) else max(left - 1, 0) // site.period
        affordable = time_left / max(site.pace * site.period * _STEPS_AT_A_MILESTONE, 1e-6)
        nearest = min(
            periods,
            self.milestones.periods_to_next(position // site.period),
            self._periods_to_constant(numbers, periods, affordable),
        )
        is_growing = self._watch_for_new_growth(ran)
        if is_growing or not nearest:
            return 0
        if not has_probed and (is_first or affordable > 1):
            self.milestones.probe(numbers, site.rates or {}, position // site.period)
            return 0
        return nearest

    def _periods_to_constant(self, numbers: dict[str, counters.Number], periods: float, affordable: float) -> float:
        """Return the periods until a step counter reaches a constant such as `max_steps`, where skipping has to pause.

        It is infinite if none will. Watching the counters misses what compiled code or a later step compares them with,
        so likely constants are visited too, as many as are `affordable`.
        """
        site, nearest = self.site, math.inf
        for path, rate in (site.rates or {}).items():
            counts_steps = rate in (1, site.period) or path in self._reached
            if counts_steps and path in numbers and numbers[path].owner is not None:
                value = numbers[path].value
                self._reached[path] = lowest = max(self._reached.get(path, 0), value)
                highest = value + rate * (periods + 1)
                constants = counters.likely_schedules(site.constants, lowest, highest, most=affordable)
                if constants:
                    nearest = min(nearest, max(constants[0] - 1 - value, 0) // rate)
        return nearest

    def _watch_for_new_growth(self, ran: int) -> bool:
        """Return whether memory has begun to grow faster, so that more steps must run to measure it before skipping.

        A leak may start late, as after a warm-up. Each call also records the memory in use.
        """
        site, levels = self.site, self._memory_since_skip
        levels.append(memory.in_use())
        if site.growth is None:
            site.growth = (levels[0] - self._memory_when_hurried) * site.period / max(ran - self._hurried_at, 1)
        if len(levels) < 2 or levels[-1] - levels[-2] <= 2 * max(site.growth, 0) + _NEW_GROWTH:
            return False
        if len(levels) > _MEASURED_STEPS:
            site.growth = levels[-1] - levels[-2]
        return len(levels) <= _MEASURED_STEPS

    def filling_buffers(self) -> list[tuple[float, float]]:
        """Return the bytes that a step adds, and the steps until it is full, for each replay buffer being filled.

        Such growth stops, so it must not be extrapolated as a leak.
        """
        numbers, found = counters.read(), []
        for path, rate in (self.site.rates or {}).items():
            buffer = numbers[path].buffer if path in numbers else None
            if buffer and len(buffer.items):
                size = sum(each.size for each in holdings(buffer.items, pickled=False)) / len(buffer.items)
                found.append((size * rate / self.site.period, buffer.capacity / rate * self.site.period))
        return found

    def skip(self, periods: int, position: int) -> None:
        """Advance the script's step counters by `periods`, so that it behaves as if the skipped steps had run.

        `position` is the number of steps that are then done.
        """
        numbers, rates = counters.read(), self.site.rates or {}
        self.milestones.stop_probing(numbers, rates)  # another rank may have chosen to skip while this one probed
        later = {path: numbers[path].value + rates[path] * periods for path in rates.keys() & numbers.keys()}
        self._written = counters.write(numbers, later)
        self.milestones.periods_to_next(position // self.site.period)
        self._memory_since_skip = []
