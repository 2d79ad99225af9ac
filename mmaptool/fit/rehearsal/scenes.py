"""This module turns the stretches of one process into its scenes: the fullest moment among those that are alike."""

from __future__ import annotations

import bisect
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from mmaptool.fit.inside.records import Held, Stretch
from mmaptool.fit.rehearsal.keeping import FoundGrowth, Series, find_growths
from mmaptool.fit.rehearsal.measurement import Growth, PhaseName, Scene, Workers
from mmaptool.fit.rehearsal.recorder import Process
from mmaptool.fit.rehearsal.runs import is_outer, loop_runs, true_count
from mmaptool.units import MiB

_NOTABLE_RISE = 32 * MiB  # between two phases
_MAXIMA = ("peak", "rest", "forward", "others", "shm", "shared", "writable", "address_space", "descriptors", "mappings")


@dataclass
class Surroundings:
    """Surroundings are what the rest of the command held, privately and in /dev/shm, at each of these times."""

    times: list[float]
    others: list[int]
    shm: list[int]

    def during(self, began: float, ended: float) -> tuple[int, int]:
        """Return the most of each between two times, counting the last sample before the first time too."""
        first = max(bisect.bisect_right(self.times, began) - 1, 0)
        last = max(bisect.bisect_right(self.times, ended), first + 1)
        return max(self.others[first:last], default=0), max(self.shm[first:last], default=0)


class Timeline:
    """A Timeline has the scenes and growths of one process. Its loaders still go by the places that it gave them."""

    def __init__(self, process: Process, around: Surroundings, *, has_ended: bool) -> None:
        """Reduce the thousands of steps that one process reported to what is judged: its leaks, and its peaks.

        A leak, or growth, is what a loop keeps of each step. A peak, or scene, is the fullest moment of each kind,
        without those leaks. `around` has the memory of the command's other processes.
        """
        self._stretches = stretches = process.stretches
        self.loader_phases = _loader_phases(stretches)
        phases, series = self._phases(), Series(stretches)
        self._sites = loop_runs(stretches)
        found = find_growths(series, self._sites, stretches, phases, process.skips, has_ended=has_ended)
        self.growths: dict[str, Growth] = {site: each.growth for site, each in found.items()}
        for key, growth in self.growths.items():
            site = key.partition("/")[0]
            first_step = stretches[self._sites[site][0].marks[0]]
            if first_step.loader in process.endless:
                growth.has_known_end = False
        moments = []
        for index, phase in enumerate(phases):
            if phase != "start-up":
                scene = self._scene(index, phase, series, found)
                scene.others, scene.shm = around.during(stretches[index].began, process.ends[index])
                scene.shared = max(scene.shared - scene.shm, 0)
                moments += [scene, *self._joining(scene, index, series, found)]
        self.scenes = merged(moments)
        starting = [stretch for stretch, phase in zip(stretches, phases, strict=True) if phase == "start-up"]
        self.start_up = max((stretch.peak for stretch in starting), default=0)

    def _phases(self) -> list[PhaseName]:
        """Label each of the script's steps as start-up, train, evaluate, save or other, to find each one's peak.

        A step that ran no model takes the phase of its loader, or else follows from the one before.
        """
        phases: list[PhaseName] = []
        trains = any(stretch.work == "train" for stretch in self._stretches)
        for stretch in self._stretches:
            starting = [each.place for each in stretch.passes if not each.position]  # their workers fill their queues
            place = next(iter(starting), -1) if stretch.loader is None else stretch.loader
            of_loader = self.loader_phases.get(place)
            earlier = phases[-1] if phases else "start-up"
            if stretch.work in ("train", "evaluate", "save"):
                phases.append(stretch.work)
            elif of_loader:
                phases.append(of_loader)
            elif stretch.work == "forward":
                phases.append("train" if trains else "evaluate")
            elif earlier == "start-up" and not stretch.passes:
                phases.append("start-up")
            else:  # metrics are worked out after the last batch
                phases.append("evaluate" if earlier == "evaluate" else "other")
        return phases

    def _scene(self, index: int, phase: PhaseName, series: Series, found: dict[str, FoundGrowth]) -> Scene:
        """Return a snapshot of the script's memory at one step, without its leaks, as a candidate for a peak.

        It notes which workers, batches and leaks were alive, so that the judge can add them back at their real size.
        """
        stretch = self._stretches[index]
        # Between steps, malloc keeps much that the next step reuses, and that a larger batch would not add to.
        ends = slice(max(index - 1, 0), index + 1)
        needed = series.handed_out[ends] + series.elsewhere[ends] if stretch.handed_out else series.rest[ends]
        rest = min(series.rest[ends].max(), needed.max(), series.peak[index])
        scene = Scene(phase, stretch.loader, int(series.peak[index]), int(max(rest, 0)), stretch.forward)
        passes = sorted(stretch.passes, key=lambda each: (each.place, -each.number))
        scene.workers = [Workers(each.place, each.waiting) for each in passes]
        scene.held = [
            Held(place, *map(float, table[:, index])) for place, table in series.held.items() if table[0, index] > 0
        ]
        scene.growths = [site for site, each in found.items() if each.alive[index]]
        rise = stretch.peak - self._stretches[index - 1].rest if index else 0
        scene.is_notable = phase != "other" or stretch.loader is not None or rise > _NOTABLE_RISE
        scene.writable, scene.address_space = int(series.writable[index]), int(series.address_space[index])
        scene.shared, scene.descriptors, scene.mappings = stretch.shared, stretch.descriptors, stretch.mappings
        return scene

    def _joining(self, scene: Scene, index: int, series: Series, found: dict[str, FoundGrowth]) -> Iterable[Scene]:
        """Yield an extra peak for a step in which the script copies all that a loop kept, as a final torch.cat does.

        At that moment it holds what it needs between steps, and no step's activations.
        """
        for site, each in found.items():
            if each.joined_in == index:
                before = int(series.rest[max(index - 1, 0)])
                yield replace(scene, phase=each.growth.phase, peak=min(before, scene.peak), forward=0, joins=site)

    @property
    def epochs(self) -> int:
        """Return the rounds of the longest loop around others, which is what a script with no loader has for epochs."""
        outer = [runs[0] for runs in self._sites.values() if len(runs) == 1 and is_outer(runs[0], self._sites)]
        return max((run.steps for run in outer), default=1)

    def passes(self, place: int) -> float:
        """Return how many epochs over this loader the real job makes, skipped or not, to extrapolate leaks."""
        first_seen: dict[int, int] = {}
        for index, stretch in enumerate(self._stretches):
            for each in stretch.passes:
                if each.place == place and each.position:
                    first_seen.setdefault(each.number, index)
        return true_count(list(first_seen.values()), self._sites)

    def served(self, place: int) -> int:
        """Return the batches in this loader's longest pass, including those that were skipped."""
        return max(
            (each.position for stretch in self._stretches for each in stretch.passes if each.place == place), default=0
        )


def _loader_phases(stretches: Sequence[Stretch]) -> dict[int, PhaseName]:
    """Tell whether each loader is for training or evaluation, from what the script did with its batches.

    That names it in the report. It is for training if any batch was trained on, and loaders read in step are alike.
    """
    works: dict[int, set[str]] = {}
    positions: dict[tuple[int, int], int] = {}
    fresh: set[int] = set()  # the loaders that have served a batch since a model last ran
    for stretch in stretches:
        for each in stretch.passes:
            if each.position > positions.get((each.place, each.number), 0):
                fresh.add(each.place)
            positions[each.place, each.number] = each.position
        for place in fresh:
            works.setdefault(place, set()).add(stretch.work)
        if stretch.work == "forward" and stretch.loader is not None:
            fresh &= {stretch.loader}  # its backward pass may be yet to come
        elif stretch.work != "none" or stretch.loader is None:
            fresh = set()
    return {place: _phase_of_loader(done) for place, done in works.items()}


def _phase_of_loader(works: set[str]) -> PhaseName:
    """Return the phase of a loader whose batches were put to these kinds of work."""
    if "train" in works:
        return "train"
    return "evaluate" if works & {"forward", "evaluate"} else "other"


def key_of(scene: Scene) -> tuple[object, ...]:
    """Return what makes two scenes alike: their phase and loader, and the workers and growths that are alive."""
    workers = tuple((each.loader, each.waiting != 0) for each in scene.workers)
    return scene.phase, scene.loader, workers, tuple(scene.growths), scene.joins


def merged(moments: Iterable[Scene]) -> list[Scene]:
    """Reduce many snapshots of memory to the worst of each kind of moment, since only the peaks decide a fit."""
    scenes: dict[tuple[object, ...], Scene] = {}
    for moment in moments:
        scene = scenes.setdefault(key_of(moment), replace(moment))
        for name in _MAXIMA:
            setattr(scene, name, max(getattr(scene, name), getattr(moment, name)))
        scene.is_notable = scene.is_notable or moment.is_notable
        scene.workers = [
            max(pair, key=lambda each: each.waiting or 0) for pair in zip(scene.workers, moment.workers, strict=True)
        ]
        held = sorted([*scene.held, *moment.held], key=lambda each: each.batches)
        scene.held = list({each.place: each for each in held}.values())  # of each loader, the one with most batches
    return list(scenes.values())
