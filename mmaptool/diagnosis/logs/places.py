"""Where a job ran, from the marks that a scheduler or a container leaves in its log."""

from __future__ import annotations

from collections.abc import Iterable

from mmaptool.machine.system.facts import Allocation, Environment, Limits

# A scheduler comes before the container that it starts.
_MARKS: dict[Environment, tuple[str, ...]] = {
    "slurm": ("slurmstepd", "srun: ", "StepId=", "SLURM_JOB", "#SBATCH", "OUT_OF_ME", "/slurm/"),
    "pbs": ("PBS: job killed",),
    "lsf": ("TERM_MEMLIMIT", "Sender: LSF"),
    "kubernetes": ("kubepods", "kubelet", "Last State:", "EmptyDir", "low on resource", " OOMKilled"),
    "docker": ('"OOMKilled"', "/docker-", "=/docker/"),
}
_PER_CPU = ("--mem-per-cpu", "SLURM_MEM_PER_CPU", "MinMemoryCPU")
_RUN = "mmaptool run: "  # It starts the line that `run` prints.


class Place:
    """A Place collects the marks in a log, and tells from them which scheduler or container ran the job."""

    def __init__(self) -> None:
        self._unseen = {*_PER_CPU, _RUN}.union(*_MARKS.values())

    def note_marks(self, text: str) -> None:
        """Note the marks in some of the log's lines."""
        self._unseen = {mark for mark in self._unseen if mark not in text}

    @property
    def environment(self) -> Environment | None:
        """Return the scheduler or container whose marks were seen, or None."""
        if self.limits.slurm:
            return "slurm"
        return next((name for name, marks in _MARKS.items() if self._saw_any(marks)), None)

    @property
    def limits(self) -> Limits:
        """Return limits that say only whether the job used --mem-per-cpu, beside which sbatch refuses --mem."""
        return Limits(slurm=Allocation(0, "--mem-per-cpu") if self._saw_any(_PER_CPU) else None)

    @property
    def is_under_run(self) -> bool:
        """Tell whether the job was started with `mmaptool run`."""
        return self._saw_any([_RUN])

    def _saw_any(self, marks: Iterable[str]) -> bool:
        return not self._unseen.issuperset(marks)
