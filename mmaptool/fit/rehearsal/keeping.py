"""This module finds what each loop keeps of its steps, and takes that out of the series that were measured.

What is left is the memory that the script has whatever the length of its loops. The judge then adds each growth back,
at the true length. Inner loops come first, so that an outer one is not blamed for what they keep.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from mmaptool.fit.inside.records import Held, Skip, Stretch
from mmaptool.fit.rehearsal.measurement import Growth, PhaseName
from mmaptool.fit.rehearsal.runs import LoopRun, is_outer, true_runs
from mmaptool.units import KiB, MiB

Array = NDArray[np.float64]

_LEAST_MARKS = 4  # that a rate is taken from
_NOISE, _BEYOND_DOUBT = 48 * KiB, MiB  # of all the growth that was seen
_DRIFT = 64  # bytes a step, of which the rehearsal itself takes some
_LONG_RUN = 64  # marks, over which the holes that kept blocks pin in the heap show as a trend too
_MOST_COPIES = 4  # a greater spike at a loop's end has some other cause


class Series:
    """A Series has each measure of a process as an array, with one value for each stretch."""

    def __init__(self, stretches: Sequence[Stretch]) -> None:
        """Turn the script's memory at each step into one array for each measure, in which to look for leaks."""

        def of(name: str) -> Array:
            return np.array([getattr(stretch, name) for stretch in stretches], float)

        self.peak, self.rest, self.spike, self.writable = of("peak"), of("rest"), of("spike"), of("writable")
        self.handed_out, self.elsewhere, self.address_space = of("handed_out"), of("elsewhere"), of("address_space")
        # For each loader: the tensors of its batches that are alive, their bytes, and the same in batches.
        self.held: dict[int, Array] = {}
        for index, stretch in enumerate(stretches):
            for each in stretch.held:
                table = self.held.setdefault(each.place, np.zeros((3, len(stretches))))
                table[:, index] = each.tensors, each.size, each.batches

    @property
    def live(self) -> Array:
        """Return the memory that is really in use, without what malloc keeps of freed blocks."""
        return self.handed_out + self.elsewhere


@dataclass
class FoundGrowth:
    """A FoundGrowth is a growth, with the stretches in which its memory is there."""

    growth: Growth
    alive: NDArray[np.bool_]  # in each stretch
    joined_in: int | None = None  # the stretch in which it was copied


def steady_rate(steps: Array, amounts: Array, least: float) -> float:
    """Return the bytes or items that a loop leaks in each step, or 0 if the growth is not steady enough to be a leak.

    It must show in each third of the steps, and come to `least` in all, so that a warm-up or noise does not count.
    """
    thirds = [(len(steps) - 1) * part // 3 for part in range(4)]
    first, second, third = ((amounts[b] - amounts[a]) / (steps[b] - steps[a]) for a, b in itertools.pairwise(thirds))
    is_steady = min(second, third) > max(second, third) / 3 and first > third / 8
    rate = float(min(np.median([first, second, third]), (second + third) / 2))
    return rate if is_steady and rate * (steps[-1] - steps[0]) >= least else 0


def find_growths(
    series: Series,
    sites: dict[str, list[LoopRun]],
    stretches: Sequence[Stretch],
    phases: Sequence[PhaseName],
    skips: Sequence[Skip],
    *,
    has_ended: bool,
) -> dict[str, FoundGrowth]:
    """Find the memory that each of the script's loops keeps per step, so it can be extrapolated over skipped steps.

    Return it by loop, and subtract it from `series`, which is left with what does not depend on the loops' lengths.
    Inner loops go first. What a loop keeps only every so many steps has a key of its own, `SITE/STEPS`.
    """
    found = {}
    innermost_first = sorted(sites.items(), key=lambda item: -item[1][0].serial)
    for site, runs in innermost_first:
        run = max(runs, key=lambda run: run.ran)
        own_skips = [skip for skip in skips if skip.site == site]
        # A short run that was neither cut nor read to its end is a few batches that another loop has drawn.
        is_drawn_from = not run.skipped and run.rounds[-1].left not in (0, 1, None) and run.ran <= _LONG_RUN
        if is_drawn_from and not _is_running(run, stretches):
            continue
        blank = _blank(run, stretches, phases)
        blank.steps, blank.runs = max(each.steps for each in runs), true_runs(site, sites)
        blank.is_outer = is_outer(run, sites)
        if not has_ended and _is_running(runs[-1], stretches):
            left = runs[-1].rounds[-1].left
            blank.steps = max(blank.steps, runs[-1].steps + (left or 0))
            blank.has_known_end = left is not None
        growth = _steady_growth(series, run, blank, own_skips)
        if growth:
            found[site] = _take_out(series, growth, runs, stretches)
        leak = _greatest_rare_leak(own_skips, growth, sum(not each.skipped for each in run.rounds))
        if leak:
            size, every, seen = leak
            # What the steps that ran have kept is in the series already, so only the rest is carried.
            rare = replace(blank, size=size / every, steps=max(round(blank.steps - seen * every), 0), lasts=True)
            rare.is_certain, rare.measured_steps = size * seen >= _BEYOND_DOUBT, 0
            found[f"{site}/{every:g}"] = FoundGrowth(rare, np.arange(len(stretches)) >= run.first)
    return found


def _greatest_rare_leak(skips: Sequence[Skip], steady: Growth | None, steps: int) -> tuple[float, float, float] | None:
    """Return a loop's worst occasional leak, such as at each evaluation: its bytes, every how many steps, and visits.

    Return None if the `steady` growth, which was measured over `steps` in a row, explains them all. Tests such as
    `% 100` and `% 500` meet in one step and see the same memory, so only the greatest counts.
    """
    if not skips:
        return None
    rate = steady.size if steady else 0
    leaks = [
        (size, every, seen)
        for size, every, seen in skips[-1].leaks
        if size > 8 * rate and not (3 * every <= steps and size <= 2 * every * rate)
    ]
    return max(reversed(leaks), key=lambda leak: leak[0] / leak[1], default=None)


def _steady_growth(series: Series, run: LoopRun, blank: Growth, skips: Sequence[Skip]) -> Growth | None:
    """Return the leak that one run of a loop shows from step to step, as a filled-in copy of `blank`, or None.

    A leak may start late, so each unbroken series of steps is measured, and the greatest counts.
    """
    if len(run.marks) < _LEAST_MARKS:
        return _of_a_few_epochs(series, run, replace(blank)) if blank.is_outer and blank.runs == 1 else None
    buffers = [buffer for skip in skips for buffer in skip.buffers]
    each = (_measure(series, run, chosen, replace(blank, batches=[]), buffers) for chosen in _steady_marks(run))
    return max(filter(None, each), key=lambda growth: growth.size, default=None)


def _is_running(run: LoopRun, stretches: Sequence[Stretch]) -> bool:
    """Return whether the run was still under way at the last stretch: no loop around it has gone round since."""
    later = (stretch.round for stretch in stretches[run.last + 1 :] if stretch.round)
    return run.rounds[-1].left != 0 and all(each.serial > run.serial for each in later)


def _steady_marks(run: LoopRun) -> Iterator[list[int]]:
    """Yield lists of a loop's steps, by index, that are alike enough to measure a leak across.

    Each is consecutive steps after the warm-up. The first is from before any skip. A later one is long enough only if
    memory began to grow there, so that more steps were run.
    """
    rounds = run.rounds
    alike = [at for at, each in enumerate(rounds) if each.is_boundary]
    if len(alike) <= _LEAST_MARKS:
        alike = list(range(len(rounds)))
    first, *later = (list(row) for _, row in itertools.groupby(alike, key=lambda at: rounds[at].skipped))
    if len(first) < _LEAST_MARKS:
        first = alike
    hurried = [at for at in first if rounds[at].is_hurried]  # from then on, every batch is the largest
    yield _after_warming_up(hurried if len(hurried) > _LEAST_MARKS else first)
    for row in later:
        if len(row) > 2 * _LEAST_MARKS:
            yield _after_warming_up(row)


def _after_warming_up(row: list[int]) -> list[int]:
    """Return the rounds without the first fifth or the first two, as far as that leaves enough to take a rate from."""
    warming_up = max(len(row) // 5, 2)
    spare = max(len(row) - _LEAST_MARKS, 0)
    return row[min(warming_up, spare) :]


def _blank(run: LoopRun, stretches: Sequence[Stretch], phases: Sequence[PhaseName]) -> Growth:
    """Return an empty record of a leak for one run of a loop, with its line and phase, for measuring to fill in."""
    within = phases[run.first : run.last + 1]
    phase: PhaseName = "other"
    if "train" in within:
        phase = "train"
    elif "evaluate" in within:
        phase = "evaluate"
    growth = Growth(run.rounds[0].line, phase, 0, [], run.steps, measured_steps=run.ran)
    growth.loader = _loader_of(run, stretches)
    return growth


def _of_a_few_epochs(series: Series, run: LoopRun, growth: Growth) -> Growth | None:
    """Measure a leak from an epoch loop that ran only two or three times, or return None unless each rose clearly.

    So few show no trend, but `--epochs` may carry them far. The result is `growth`, filled in.
    """
    rises = np.diff(series.live[run.marks])
    if not len(rises) or rises.min() < _BEYOND_DOUBT:
        return None
    growth.size = float(rises[-1])
    growth.is_certain = bool(len(rises) > 1 and rises.min() > rises.max() / 2)
    return growth


def _measure(
    series: Series, run: LoopRun, chosen: list[int], growth: Growth, buffers: Sequence[tuple[float, float]]
) -> Growth | None:
    """Measure what a loop leaks per step over its `chosen` steps, into `growth`. Return that, or None if nothing grew.

    It finds both the script's own memory and the loaders' batches that are kept. Growth that only fills a buffer, such
    as one of `buffers`, gets a ceiling, so that it is not extrapolated for ever.
    """
    marks = [run.marks[at] for at in chosen]
    steps = np.array([run.rounds[at].ran for at in chosen], float)
    span = float(steps[-1] - steps[0])
    handed_out = steady_rate(steps, series.handed_out[marks], max(_NOISE, _DRIFT * span))
    size = max(handed_out, steady_rate(steps, series.live[marks], _NOISE if handed_out else _BEYOND_DOUBT))
    growth.is_certain = size * span >= _BEYOND_DOUBT or not size
    if size and len(marks) >= _LONG_RUN:
        size = max(size, steady_rate(steps, series.rest[marks], 8 * _BEYOND_DOUBT))
    growth.size = size
    first = run.rounds[chosen[0]]
    if first.skipped:  # it began to grow late, and the rate is taken out of every step that ran
        growth.steps = max(growth.steps - first.skipped, run.ran)
    for place, table in series.held.items():
        tensors = steady_rate(steps, table[0, marks], 2)
        if tensors:
            size_rate, batch_rate = (table[1:, marks[-1]] - table[1:, marks[0]]) / span
            growth.batches.append(Held(place, tensors, max(float(size_rate), 0), max(float(batch_rate), 0)))
    if buffers and sum(rate for rate, _ in buffers) > size / 2:
        growth.ceiling = int(size * max(steps for _, steps in buffers))
    elif size and handed_out < size / 4 and series.writable[marks[-1]] - series.writable[marks[0]] < size * span / 4:
        # It touches memory that it had reserved, as np.zeros does, and can fill no more than that.
        growth.ceiling = int(series.writable[marks[0]] - series.rest[marks[0]] + size * steps[0])
    return growth if size or growth.batches else None


def _loader_of(run: LoopRun, stretches: Sequence[Stretch]) -> int | None:
    """Return the number of the loader of which this loop read one whole epoch, or None.

    Such a loop gets longer with more data, and so does what it leaks.
    """
    at_first = {(each.place, each.number): each.position for each in stretches[run.marks[0]].passes}
    for each in stretches[run.last].passes:
        moved = each.position - at_first.get((each.place, each.number), each.position)
        batches_in_a_step = moved / max(run.ran - 1, 1)
        is_at_its_end = each.waiting is not None and each.waiting <= batches_in_a_step + 1
        if moved >= run.ran - 2 and is_at_its_end:
            return each.place
    return None


def _take_out(series: Series, growth: Growth, runs: list[LoopRun], stretches: Sequence[Stretch]) -> FoundGrowth:
    """Subtract a loop's leak from the measured memory, so that it can be added back later at the loop's true length.

    To do so, find when the script frees it, and whether it piles up from run to run. Return it with those times.
    """
    count = len(stretches)
    longest = max(runs, key=lambda run: run.ran)
    if growth.size:
        # What was handed out is exact. The rest moves by a MiB or two between runs, which would hide a small leak.
        is_handed_out = np.ptp(series.handed_out[longest.marks]) >= growth.size * longest.ran / 4
        level, rate = series.handed_out if is_handed_out else series.live, growth.size
    else:  # it keeps only batches, so their tensors are what is followed
        level, rate = series.held[growth.batches[0].place][0].copy(), growth.batches[0].tensors
    piles_up = len(runs) > 1 and _piles_up(level, rate, runs)
    if piles_up and growth.size * sum(run.ran for run in runs) >= _BEYOND_DOUBT:
        growth.is_certain = True
    kept = np.zeros(count)
    alive = np.zeros(count, bool)
    for run, following in itertools.zip_longest(runs, runs[1:]):
        end = following.first if following else count
        freed = np.flatnonzero(level[run.last + 1 : end] < level[run.last] - rate * run.ran / 2)
        growth.lasts = piles_up if len(runs) > 1 else not len(freed)
        if growth.lasts:
            end = count
        elif len(freed):
            end = run.last + 1 + int(freed[0])
        ran = [each.ran for each in run.rounds]
        kept[run.first : end] += np.interp(np.arange(run.first, end), [run.first - 1, *run.marks], [0, *ran])
        alive[run.first : end + 1] = True  # it was still there at the peak of the stretch in which it was freed
    found = FoundGrowth(growth, alive)
    if growth.size:
        _find_copies(series, found, longest, stretches)
    _subtract(series, growth, kept)
    return found


def _piles_up(level: Array, rate: float, runs: list[LoopRun]) -> bool:
    """Return whether what a loop keeps outlasts each run of it, and so adds up over the epochs.

    `level` is the memory over time, and `rate` is what one step keeps.
    """
    starts = [level[run.marks[min(1, len(run.marks) - 1)]] for run in runs]
    pairs = zip(itertools.pairwise(starts), runs, strict=False)
    rises = [later - earlier >= rate * run.ran / 2 for (earlier, later), run in pairs]
    mostly_rises = 2 * int(sum(rises)) > len(rises)  # Other memory may happen to be freed between two runs.
    # Between two runs, a fall by just what the first has kept shows that a rise has some other cause.
    falls = -np.diff(level[runs[0].last : runs[1].marks[0] + 1])
    is_dropped = bool(np.any(abs(falls / (rate * runs[0].ran) - 1) < 0.1))
    return mostly_rises and not is_dropped


def _subtract(series: Series, growth: Growth, kept: Array) -> None:
    """Remove a loop's leak from each measure of memory, so that it is not counted twice once it is extrapolated.

    `kept` has how many steps' worth of it was alive at each point.
    """
    at_end = kept * growth.size
    if growth.ceiling is not None:
        at_end = np.minimum(at_end, growth.ceiling)
    at_start = np.concatenate([[0], at_end[:-1]])
    for amounts in (series.rest, series.handed_out):
        amounts -= at_end
    for amounts in (series.peak, series.writable, series.address_space):
        amounts -= np.maximum(at_start, at_end)
    for each in growth.batches:
        table = series.held[each.place]
        table -= np.outer([each.tensors, each.size, each.batches], kept)
        np.maximum(table, 0, out=table)


def _find_copies(series: Series, found: FoundGrowth, run: LoopRun, stretches: Sequence[Stretch]) -> None:
    """Detect whether the script copies all that a loop kept, as a final torch.cat does, since that can be the peak.

    A spike of a few times that size, just as the loop ends, is taken for such copies. Their number and time go in
    `found`.
    """
    growth, end = found.growth, run.last + 1
    while end < len(stretches) - 1 and not stretches[end].round and stretches[end + 1].work != "save":
        end += 1
    end = min(end, len(stretches) - 1)
    at = run.last + int(np.argmax(series.spike[run.last : end + 1]))
    kept = growth.size * run.ran
    copies = int(series.spike[at] / kept + 0.25)
    if copies > _MOST_COPIES or not growth.is_certain:
        growth.copies = None if growth.phase != "train" and run.skipped else 0
    else:
        growth.copies = copies
    if growth.copies != 0:
        found.joined_in = at
        found.alive[run.last : at + 1] = True
