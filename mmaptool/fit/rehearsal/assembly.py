"""Puts the reports of all the command's processes together, into one measurement.

Processes that train at the same time are the ranks of one program. A shell script may run several programs in turn.
"""

from __future__ import annotations

import bisect
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import astuple, replace

from mmaptool.fit.inside.records import Model
from mmaptool.fit.rehearsal.measurement import Growth, LoaderRecord, Measurement, PhaseName, Scene, SharedTensor
from mmaptool.fit.rehearsal.recorder import Process, Recorder, Sample
from mmaptool.fit.rehearsal.scenes import Surroundings, Timeline, key_of, merged


def assemble(recorder: Recorder, *, has_ended: bool) -> Measurement:
    programs = _programs(recorder.rehearsed)
    measurement = Measurement([], has_ended=has_ended, ranks=max(map(len, programs), default=1))
    since = 0.0
    for ranks in programs:
        around = _surroundings(recorder, ranks)
        timelines = [Timeline(rank, around, has_ended=has_ended) for rank in ranks]
        measurement.scenes.append(_start_up(recorder, ranks, timelines, since))
        _add_program(measurement, ranks, timelines)
        measurement.epochs = max(measurement.epochs, timelines[0].epochs)
        since = max(rank.ends[-1] for rank in ranks)
    rehearsed = {process.pid for process in recorder.rehearsed}
    afterwards = [each for each in recorder.samples if each.time > since and not rehearsed & each.look.private.keys()]
    if afterwards:
        scene = _from_samples("other" if programs else "start-up", afterwards, recorder)
        scene.is_notable = not programs or scene.others > min(each.peak for each in measurement.scenes)
        measurement.scenes.append(scene)
    if programs:
        _add_whole(measurement, recorder)
    return measurement


def _programs(processes: Sequence[Process]) -> list[list[Process]]:
    programs: list[list[Process]] = []
    for process in processes:
        if programs and process.began < max(rank.ends[-1] for rank in programs[-1]):
            programs[-1].append(process)
        else:
            programs.append([process])
    return programs


def _surroundings(recorder: Recorder, ranks: list[Process]) -> Surroundings:
    """The processes that are neither ranks nor the rehearsal's own."""
    known = recorder.ours | {rank.pid for rank in ranks}
    others = []
    for sample in recorder.samples:
        private = sample.look.private
        total = sum(size for pid, size in private.items() if pid not in known)
        for rank in ranks:
            # A rank's own figure has all the pages that it shares with its forks, so they must not count again.
            forks = [pid for pid in private if recorder.forks.get(pid) == rank.pid and pid not in known]
            if forks and rank.pid in private:
                sharers = len(forks) + sum(pid in recorder.ours for pid in private)
                rest = _rest_at(rank, sample.time)
                share = max(rest - private[rank.pid], 0) / sharers
                total -= sum(int(min(share, private[pid])) for pid in forks)
        others.append(total)
    shm = [sample.look.usage.shm + sample.shm_files for sample in recorder.samples]
    return Surroundings([sample.time for sample in recorder.samples], others, shm)


def _rest_at(process: Process, time: float) -> int:
    return process.stretches[min(bisect.bisect(process.ends, time), len(process.ends) - 1)].rest


def _from_samples(phase: PhaseName, samples: Sequence[Sample], recorder: Recorder) -> Scene:
    """A moment at which nothing is rehearsed, so that all the command's memory counts as it was sampled."""

    def private(sample: Sample) -> int:
        look = sample.look
        sizes = [size for pid, size in look.private.items() if pid not in recorder.ours]
        return sum(sizes) + max(look.surges.values(), default=0)

    fullest = max(samples, key=lambda sample: private(sample) + sample.look.shared + sample.shm_files)
    scene = Scene(phase, None, 0, 0, others=private(fullest))
    scene.shm = max(sample.look.usage.shm + sample.shm_files for sample in samples)
    scene.shared = fullest.look.shared - fullest.look.usage.shm
    for name in ("writable", "address_space", "descriptors", "mappings"):
        setattr(scene, name, max(getattr(sample.look.usage, name) for sample in samples))
    return scene


def _start_up(recorder: Recorder, ranks: list[Process], timelines: list[Timeline], since: float) -> Scene:
    """Ranks that start up side by side may all peak at once."""
    began = max(rank.began for rank in ranks)
    samples = [each for each in recorder.samples if since <= each.time <= ranks[0].began] or recorder.samples[:1]
    scene = _from_samples("start-up", samples, recorder) if samples else Scene("start-up", None, 0, 0)
    launcher = _surroundings(recorder, ranks).during(began, began)[0]
    own = [max(timeline.start_up, rank.stretches[0].rest) for rank, timeline in zip(ranks, timelines, strict=True)]
    scene.peak = scene.other_ranks = max(sum(own), scene.others - launcher) // len(ranks)
    scene.rest, scene.others, scene.ranks = min(ranks[0].stretches[0].rest, scene.peak), launcher, len(ranks)
    return scene


def _add_program(measurement: Measurement, ranks: list[Process], timelines: list[Timeline]) -> None:
    indexes: dict[tuple[str, str, int], int] = {}
    of_each_rank = []
    prefix = f"{len(measurement.scenes)}-"
    for rank, timeline in zip(ranks, timelines, strict=True):
        places = _add_loaders(measurement.loaders, indexes, rank, timeline)
        for site, growth in timeline.growths.items():
            renamed = _growth_with(places, growth)
            earlier = measurement.growths.get(prefix + site, renamed)
            measurement.growths[prefix + site] = max(earlier, renamed, key=lambda each: each.size * each.steps)
        of_each_rank.append(
            {key_of(scene): scene for scene in (_scene_with(places, prefix, each) for each in timeline.scenes)}
        )
    for scene in merged(scene for scenes in of_each_rank for scene in scenes.values()):
        # A rank that has no such moment, as when only the first one saves, waits with what it needs between steps.
        peaks = sorted(
            scenes[key_of(scene)].peak if key_of(scene) in scenes else max(each.rest for each in scenes.values())
            for scenes in of_each_rank
            if scenes
        )
        scene.other_ranks, scene.ranks = int(statistics.fmean(peaks[:-1] or peaks)), len(ranks)
        measurement.scenes.append(scene)


def _add_loaders(
    loaders: list[LoaderRecord], indexes: dict[tuple[str, str, int], int], rank: Process, timeline: Timeline
) -> dict[int, int]:
    """Return the index in `loaders` for each place of this rank. Ranks make the same loaders at the same lines."""
    places, made = {}, Counter[tuple[str, str]]()
    origins: dict[int, int] = {}  # a loader that has changed keeps its turn in the list
    for place, successor in rank.replaced.items():
        origins[successor] = origins.get(place, place)
    for place in sorted(rank.surveys, key=lambda place: (origins.get(place, place), place)):
        survey, served = rank.surveys[place], timeline.served(place)
        if not survey.sizes or (place in rank.replaced and not served):
            continue
        made[survey.made_at, survey.dataset] += 1
        key = (survey.made_at, survey.dataset, made[survey.made_at, survey.dataset])
        if key not in indexes:
            indexes[key] = len(loaders)
            loaders.append(LoaderRecord([]))
        record = loaders[indexes[key]]
        places[place] = indexes[key]
        record.surveys.append(survey)
        record.phase = record.phase or timeline.loader_phases.get(place)
        record.passes = max(record.passes, timeline.passes(place))
        record.served = None if place in rank.endless else max(record.served or 0, served)
        record.stale = max(record.stale, rank.stale.get(place, 0))
    return places


def _growth_with(places: dict[int, int], growth: Growth) -> Growth:
    batches = [replace(each, place=places[each.place]) for each in growth.batches if each.place in places]
    return replace(growth, batches=batches, loader=places.get(-1 if growth.loader is None else growth.loader))


def _scene_with(places: dict[int, int], prefix: str, scene: Scene) -> Scene:
    return replace(
        scene,
        loader=places.get(-1 if scene.loader is None else scene.loader),
        workers=[replace(each, loader=places[each.loader]) for each in scene.workers if each.loader in places],
        held=[replace(each, place=places[each.place]) for each in scene.held if each.place in places],
        growths=sorted(prefix + site for site in scene.growths),
        joins=scene.joins and prefix + scene.joins,
    )


def _add_whole(measurement: Measurement, recorder: Recorder) -> None:
    processes = recorder.rehearsed
    first = processes[0]
    measurement.asks_for_cores = recorder.asks_for_cores
    measurement.arrays, measurement.versions = first.arrays, dict(first.versions)
    measurement.model = Model(*map(max, zip(*(astuple(each.model) for each in processes), strict=True)))
    measurement.shared_tensors = list(_by_line(first.shared_tensors))
    heaps = [each.look.heaps.get(first.pid, 0) for each in recorder.samples if each.time <= first.began]
    measurement.released = max(heaps) - heaps[-1] if heaps else 0


def _by_line(tensors: Sequence[SharedTensor]) -> Iterator[SharedTensor]:
    sizes = Counter[str]()
    for each in tensors:
        sizes[each.line] += each.size
    return (SharedTensor(line, size) for line, size in sizes.most_common())
