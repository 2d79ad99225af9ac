"""This module follows the loops that the script is in, one inside another, and skips their steps.

A loop is a pass over a DataLoader, a `for` over a range, or an unseen one such as a `while`, which shows only in that
training comes round again. When a loop goes round, every loop that began inside its last step is over.
"""

from __future__ import annotations

import itertools
import math
import zlib
from collections.abc import Callable, Collection
from dataclasses import asdict, dataclass, field
from typing import NamedTuple

from . import child, frames
from .clock import Clock, agree
from .meter import Meter
from .pacing import Pacer, Site
from .records import Round, Skip

_ALWAYS_ASKED = 64  # steps, after which a loop is paced even if no update has come
_NO_END = -1


@dataclass(eq=False)
class Loop:
    """A Loop is one run of a loop. `left` gives the steps to come, and `skip` passes over so many of them."""

    start: Start
    left: Callable[[], float] = lambda: math.inf
    skip: Callable[[int], None] = lambda _: None
    stop: Callable[[], None] | None = None  # ends a loop of no known length
    ran: int = 0
    skipped: int = 0
    is_outer: bool = False  # a whole pass, or a loop that skipped, lies inside one of its steps
    has_trained: bool = False
    site: Site = field(init=False)
    pacer: Pacer = field(init=False)
    run: int = 0  # among those of its site
    updates: int = 0  # the optimizers' count, when it last went round
    positions: dict[int, int] = field(default_factory=dict)  # of the open passes, when it was last paced


class Start(NamedTuple):
    """A Start is the moment at which a loop began. One that began later has a greater serial."""

    serial: int
    stretch: int
    model_calls: int
    backward_passes: int
    updates: int


class Loops:
    """Loops are all those that are running in one process.

    `whole` names the sites that must not skip. With `evaluates_whole`, only loops that train may skip.
    """

    def __init__(self, meter: Meter, clock: Clock, *, whole: Collection[str], evaluates_whole: bool) -> None:
        """Start with no loops known. `whole` names those that must never skip steps.

        With `evaluates_whole`, as for --full, only loops that train may skip.
        """
        self._meter, self._clock, self._whole, self._evaluates_whole = meter, clock, whole, evaluates_whole
        self.running: list[Loop] = []  # the outermost first
        self._serials = itertools.count(0, 2)  # an unseen loop goes between two
        self._sites: dict[str, Site] = {}
        self._reached: dict[str, int] = {}
        self._trained_at: dict[str, Start] = {}  # the calls that have trained since a loop around them went round
        self._unseen: dict[str, Loop] = {}

    def now(self) -> Start:
        """Return the present moment, as the start of a loop that may be beginning."""
        meter = self._meter
        return Start(next(self._serials), meter.stretches, meter.model_calls, meter.backward_passes, meter.updates)

    def site(self, kind: str) -> Site:
        """Return the record of the loop at the script's current line, which keeps what its earlier runs taught."""
        name = f"{zlib.crc32(frames.call_path().encode()):x}-{kind}"
        if name not in self._sites:
            self._sites[name] = Site(name, frames.users_line())
        return self._sites[name]

    def enter(self, loop: Loop, site: Site) -> Loop:
        """Start following one of the script's loops, so that its steps can be measured and skipped, and return it.

        `site` is its place in the source. Any earlier run of it there is over.
        """
        for earlier in [each for each in self.running if each.site is site]:
            self._leave(earlier)
        site.runs += 1
        loop.site, loop.run, loop.updates = site, site.runs, loop.start.updates
        loop.pacer = Pacer(site, self._clock, self._reached)
        self.running = sorted([*self.running, loop], key=lambda each: each.start.serial)
        return loop

    def _leave(self, loop: Loop) -> None:
        """Stop following a loop that has ended. If it went round a few times, later runs of it need less measuring."""
        self.running.remove(loop)
        if loop.ran > 2:
            loop.site.is_measured = True
        self._forget_training_in(loop)

    def _forget_training_in(self, loop: Loop) -> None:
        """Forget the calls that have trained inside this loop, so that their next time is not taken for a new loop."""
        self._trained_at = {call: at for call, at in self._trained_at.items() if at.serial < loop.start.serial}

    def end(self, loop: Loop, *, is_a_pass: bool = False) -> None:
        """Note that the script has left a loop, and what that shows of the loops around it.

        If it trained with no optimizer step, the update comes outside it. If it `is_a_pass` over a DataLoader, the
        loops around it are over epochs.
        """
        if loop in self.running:
            self._leave(loop)
            if loop.has_trained and self._meter.updates == loop.start.updates:
                loop.site.updates_outside = True
        if is_a_pass:
            self._mark_outer(loop)

    def _mark_outer(self, inner: Loop) -> None:
        """Mark each loop around this one as one whose steps are epochs, or the like."""
        for loop in self.running:
            if loop.start.serial < inner.start.serial:
                loop.is_outer = True

    def go_round(self, loop: Loop, *, around: Loop | None = None) -> None:
        """Handle the end of one step of a script's loop: report its memory, and skip steps if the loop is too slow.

        This is how `check` gets through a long training run in minutes. A `while` loop is noticed only once its next
        step is under way, and `around` is then the inner loop that has begun and goes on.
        """
        meter, last_kept = self._meter, around.start.serial if around else math.inf
        for inner in [each for each in self.running if loop.start.serial < each.start.serial < last_kept]:
            self._leave(inner)
        self._forget_training_in(loop)
        loop.ran += 1
        begins_training = not loop.has_trained and meter.backward_passes > loop.start.backward_passes
        if begins_training:
            loop.has_trained = True
        has_updated = meter.updates > loop.updates
        loop.updates = meter.updates
        # Under gradient accumulation, steps are alike only at the same point of the cycle.
        is_boundary = has_updated or loop.site.updates_outside or not (loop.has_trained and meter.optimizers)
        left, site = loop.left(), loop.site
        meter.end_stretch(
            Round(
                site=site.name,
                line=site.line,
                serial=loop.start.serial,
                first_stretch=loop.start.stretch,
                ran=loop.ran,
                skipped=loop.skipped,
                left=None if math.isinf(left) else int(left),
                is_boundary=is_boundary,
                is_hurried=loop.pacer.is_hurried,
            )
        )
        if begins_training and loop not in self._unseen.values():
            self.note_training(site.name, around=loop)
        if begins_training and loop.pacer.is_hurried and not loop.pacer.is_repeat:
            loop.pacer.measure_again(loop.ran)  # as when a replay buffer has filled enough to learn from
        may_skip = site.name not in self._whole and (loop.has_trained or not self._evaluates_whole)
        if may_skip and left and (is_boundary or loop.ran % _ALWAYS_ASKED == 0):
            self._pace(loop, is_boundary=is_boundary)
        if loop.left() <= 1 and loop.ran > 2:
            meter.watch_for_spike(is_exact=loop.skipped > 0 and loop.pacer.has_grown)

    def _pace(self, loop: Loop, *, is_boundary: bool) -> None:
        """Skip ahead in a loop that is too slow to run whole, once enough of its steps have been measured.

        Such a loop is called hurried. All ranks take the same decision, or they would wait for each other for ever.
        """
        pacer, question, left = loop.pacer, f"{loop.site.name}-{loop.run}-{loop.ran}", loop.left()
        if not pacer.is_hurried:
            outer = [each for each in self.running if each.start.serial < loop.start.serial]
            repeats = math.prod(max(each.left(), 1) for each in outer)
            has_model = self._meter.model_calls > loop.start.model_calls
            hurries = pacer.should_hurry(loop.ran, left, repeats=repeats, is_outer=loop.is_outer, has_model=has_model)
            if agree(f"{question}-hurry", int(hurries)):
                pacer.hurry(loop.ran)
        if is_boundary:
            pacer.read_numbers(loop.ran)
        earlier, loop.positions = loop.positions, self._positions()
        if not pacer.is_hurried or pacer.has_given_up:
            return
        periods: float = 0
        if pacer.has_seen_enough(loop.ran, left, is_outer=loop.is_outer):
            periods = pacer.periods_to_skip(loop.ran, loop.ran + loop.skipped, left)
        periods = agree(question, _NO_END if math.isinf(periods) else int(periods))
        if periods == _NO_END:
            self._run_out(loop)
        elif periods:
            self._skip(loop, periods, earlier)

    def _positions(self) -> dict[int, int]:
        """Return how far each open pass has got, by its key."""
        return {each.key: each.position for each in self._meter.passes}

    def _skip(self, loop: Loop, periods: int, earlier: dict[int, int]) -> None:
        """Jump a loop ahead, and move the script's counters, clock and loaders on as if those steps had run.

        A period is the steps between two optimizer updates. `earlier` has each open loader's position one period ago,
        which gives its pace. The skip is reported, so that any growth can be extrapolated over it.
        """
        site, steps = loop.site, periods * loop.site.period
        buffers = [] if loop.skipped else loop.pacer.filling_buffers()
        loop.skip(steps)
        loop.skipped += steps
        self._meter.note_skip(site.name, steps)
        loop.pacer.skip(periods, loop.ran + loop.skipped)
        self._clock.skipped += steps * site.pace
        # A pass that this loop draws from, with next(), moves on as well.
        for each in list(self._meter.passes):
            if each.key in earlier and each.position == loop.positions[each.key]:
                each.skip((each.position - earlier[each.key]) * periods)
        loop.positions = self._positions()
        self._mark_outer(loop)
        skip = Skip(site.name, site.line, steps, steps * site.pace, loop.has_trained, buffers)
        skip.leaks = [
            (each.kept[-1], each.periods * site.period, len(each.kept)) for each in site.visits.values() if each.leaks
        ]
        child.emit(skip=asdict(skip))

    def _run_out(self, loop: Loop) -> None:
        """Give up skipping through a loop of unknown length, since no step at which it might stop has ended it.

        One over a loader is stopped outright. Any other has to run all its steps, and that is reported.
        """
        loop.pacer.has_given_up = True
        if loop.stop:
            loop.stop()
        else:
            loop.skipped = 0  # it does not go by its counters, so all its steps really run
            child.emit(not_skipped=loop.site.name)

    def note_training(self, call: str, *, around: Loop | None = None) -> None:
        """Note a training step at this call, to detect a loop that we cannot hook, such as a `while`.

        If the script trained here before, and no known loop has gone round since, then such a loop has.
        """
        earlier = self._trained_at.get(call)
        if earlier:
            unseen = self._unseen.get(call)
            if unseen is None or unseen not in self.running:
                unseen = self._unseen[call] = self.enter(Loop(earlier), self.site("unseen"))
            self.go_round(unseen, around=around)
        now = around.start if around else self.now()
        self._trained_at[call] = now._replace(serial=now.serial - 1)
