"""The recorder gathers what the rehearsed processes report, and knows when there is no more to wait for."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from mmaptool.errors import MmaptoolError
from mmaptool.fit import inside
from mmaptool.fit.inside.child import EVENTS
from mmaptool.fit.inside.records import GpuUse, Held, Holding, LoaderSurvey, Model, OpenPass, Round, Skip, Stretch
from mmaptool.fit.inside.startup import SITECUSTOMIZE
from mmaptool.fit.rehearsal.measurement import SharedTensor
from mmaptool.fit.rehearsal.saved import decode
from mmaptool.fit.supervision.gauge import Sample
from mmaptool.fit.supervision.supervisor import Observer, Run

SEES = (
    "check needs Python 3.10 or later, without -I, -E or -S, and comes in through PYTHONPATH: "
    'add to that, as in PYTHONPATH="src:$PYTHONPATH", and do not replace it'
)
_OVERTIME = 4.0  # seconds past its deadline, after which the script is taken to hang
_DOING = {"train": "training", "forward": "training", "evaluate": "evaluating", "save": "saving"}


class TimedSample(NamedTuple):
    """A TimedSample is one of the guard's samples, with its time and the run's loose files in /dev/shm."""

    time: float
    sample: Sample
    shm_files: int

    @property
    def shm(self) -> int:
        """Return all that the run had in /dev/shm."""
        return self.sample.usage.shm + self.shm_files


@dataclass
class Process:
    """A Process holds what one process of the script has reported. Its loaders go by the places that it gave them."""

    pid: int
    began: float = math.inf  # when its start-up was over
    ranks: int = 1
    is_under_run: bool = False
    versions: dict[str, str] = field(default_factory=dict)
    stretches: list[Stretch] = field(default_factory=list)
    ends: list[float] = field(default_factory=list)  # of each stretch
    surveys: dict[int, LoaderSurvey] = field(default_factory=dict)
    replaced: dict[int, int] = field(default_factory=dict)  # loaders that changed after their survey, and into which
    endless: set[int] = field(default_factory=set)  # loaders whose pass was stopped before an end that is not known
    stale: dict[int, int] = field(default_factory=dict)
    skips: list[Skip] = field(default_factory=list)
    arrays: list[Holding] = field(default_factory=list)
    shared_tensors: list[SharedTensor] = field(default_factory=list)
    model: Model = field(default_factory=Model)
    gpu_use: GpuUse | None = None  # of the stand-in


@dataclass
class Recorder(Observer):
    """A Recorder observes a rehearsal, and sorts its events by process and by kind."""

    on_progress: Callable[[str], None] = lambda _: None
    has_site: bool = True  # the command is the user's, and is entered through sitecustomize
    processes: dict[int, Process] = field(default_factory=dict)
    samples: list[TimedSample] = field(default_factory=list)
    ours: set[int] = field(default_factory=set)  # the rehearsal's own workers
    forks: dict[int, int] = field(default_factory=dict)  # the script's own, with their parents
    out_of_time: str | None = None  # the line at which the script was, if that is known
    doing: str = "starting up"
    rollout: str | None = None  # the line of a loop whose length may hang on what the model has learnt
    asks_for_cores: bool = False
    gpu_obstacle: str | None = None  # why the CPU had to stand in for the GPU
    is_bare: bool = False  # `dry-run --dataset` was given a Dataset, and no DataLoader
    _deadlines: dict[int, float] = field(default_factory=dict)
    _is_surveying: bool = False  # `doing` is the survey of a loader
    _folder: Path = Path()

    @property
    def rehearsed(self) -> list[Process]:
        """Return the processes that read a loader or ran a model in a loop, in the order in which they began to."""
        begun = (each for each in self.processes.values() if each.stretches)
        return sorted(begun, key=lambda each: each.began)

    def prepare(self, folder: Path) -> dict[str, str]:
        """Write the sitecustomize by which `check` gets into the user's unmodified script.

        Return the variables for the script's environment.
        """
        self._folder = folder
        if not self.has_site:
            return {}
        (folder / "site").mkdir()
        (folder / "site/sitecustomize.py").write_text(SITECUSTOMIZE.format(package=inside.__file__), "utf-8")
        return {
            "PYTHONPATH": os.pathsep.join(filter(None, [str(folder / "site"), os.environ.get("PYTHONPATH")])),
            # On a busy machine, torch's threads would spin for one another, and few steps would be measured.
            "OMP_WAIT_POLICY": os.environ.get("OMP_WAIT_POLICY", "passive"),
        }

    def see(self, run: Run, event: dict[str, Any]) -> None:
        """Collect one event that the checked script or its supervisor sent, to build the measurement from.

        Facts about the whole run are kept here, and the rest under the process that sent them.
        """
        if "sample" in event:
            self.samples.append(TimedSample(event["time"], run.latest, event.get("shm_files", 0)))
            self._refuse_unseen(run.latest)
        elif "ours" in event:
            self.ours.add(event["ours"])
        elif "forked_from" in event:
            self.forks[event["pid"]] = event["forked_from"]
        elif "deadline" in event:
            self._deadlines[event["pid"]] = event["deadline"]
        elif "out_of_time" in event:
            self.out_of_time = event["out_of_time"]
        elif "step" in event:
            self._show(event["step"], is_survey="is_survey" in event)
        elif "asks_for_cores" in event:
            self.asks_for_cores = True
        elif "rollout" in event:
            self.rollout = event["rollout"]
        elif "gpu_obstacle" in event:
            self.gpu_obstacle = event["gpu_obstacle"]
        elif "is_bare" in event:
            self.is_bare = event["is_bare"]
        elif event:
            self._note(self.processes.setdefault(event["pid"], Process(event["pid"])), event)
        run.events.clear()  # there may be many thousands, and all that is needed is kept here

    def _note(self, process: Process, event: dict[str, Any]) -> None:
        """Store an event, such as a step's memory or a skip, under the process of the checked script that sent it."""
        if "stretch" in event:
            stretch = _stretch(event["stretch"])
            process.stretches.append(stretch)
            process.ends.append(event["time"])
            self._show_stretch(stretch)
        elif "began" in event:
            process.began, process.ranks = event["time"], event["began"]
            process.versions = {"python": event["python"], "torch": event["torch"]}
        elif "is_under_run" in event:
            process.is_under_run = event["is_under_run"]
        elif "survey" in event:
            survey = decode(LoaderSurvey, event["survey"])
            process.surveys[survey.place] = survey
        elif "stale" in event:
            place, size = event["stale"]
            process.stale[place] = max(process.stale.get(place, 0), size)
        elif "skip" in event:
            process.skips.append(decode(Skip, event["skip"]))
        elif "not_skipped" in event:
            process.skips = [skip for skip in process.skips if skip.site != event["not_skipped"]]
        elif "model" in event:
            process.model = decode(Model, event["model"])
        elif "gpu" in event:
            process.gpu_use = decode(GpuUse, event["gpu"])
        elif "arrays" in event:
            process.arrays = [decode(Holding, each) for each in event["arrays"]]
        elif "shares" in event:
            process.shared_tensors.append(SharedTensor(*event["shares"]))
        elif "replaced" in event:
            process.replaced[event["replaced"]] = event["by"]
        elif "endless" in event:
            process.endless.add(event["endless"])

    def _show_stretch(self, stretch: Stretch) -> None:
        """Update the progress line, such as "training", from what the script did in the step that it just reported."""
        if stretch.work in _DOING:
            self._show(_DOING[stretch.work])
        elif stretch.loader is not None and self._is_surveying:
            self._show("taking batches")

    def _show(self, doing: str, *, is_survey: bool = False) -> None:
        """Note what the script is doing, for the progress line and for errors, and show it only if it has changed."""
        self._is_surveying = is_survey
        if doing != self.doing:
            self.doing = doing
            self.on_progress(doing)

    def _refuse_unseen(self, sample: Sample) -> None:
        """Raise MmaptoolError if a Python has loaded torch without our hooks, since it would train unmeasured."""
        if not self.has_site or self._deadlines:  # the first deadline shows that the hooks are at work
            return
        for pid in filter(_has_loaded_torch, sample.private):
            reports = [(self._folder / EVENTS / str(each)).exists() for each in _lineage(pid, sample)]
            if reports and not any(reports):
                raise MmaptoolError("the command started a Python that check cannot see into, so it was stopped", SEES)

    def is_done(self, run: Run) -> bool:
        """Tell the supervisor whether to end the run: the script has used up its time, or hangs past its deadline."""
        running = [deadline for pid, deadline in self._deadlines.items() if pid in run.latest.private]
        if self.out_of_time is None and running and time.time() > max(running) + _OVERTIME:
            self.out_of_time = ""
        return self.out_of_time is not None


def _stretch(fields: dict[str, Any]) -> Stretch:
    """Rebuild the record of one step's memory from the JSON that the script's process sent.

    There are thousands, from our own code, so they are not validated as a saved file is.
    """
    stretch = Stretch(**fields)
    stretch.passes = [OpenPass(**each) for each in fields["passes"]]
    stretch.held = [Held(**each) for each in fields["held"]]
    stretch.round = Round(**fields["round"]) if fields["round"] else None
    return stretch


def _has_loaded_torch(pid: int) -> bool:
    with suppress(OSError):
        return b"/libtorch_python" in Path(f"/proc/{pid}/maps").read_bytes()
    return False


def _lineage(pid: int, sample: Sample) -> list[int]:
    """Return the ids of a process and its ancestors in the run, to see whether any has our hooks.

    The list is empty if the process is gone.
    """
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        return [each.pid for each in (process, *process.parents()) if each.pid in sample.private]
    return []
