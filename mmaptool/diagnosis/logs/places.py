"""Where a job ran, from the marks that a scheduler or a container leaves in its log."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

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


class Place:
    def __init__(self) -> None:
        self._unseen = {*_PER_CPU}.union(*_MARKS.values())

    def reading(self, blocks: Iterable[str]) -> Iterator[str]:
        for block in blocks:
            self._unseen = {mark for mark in self._unseen if mark not in block}
            yield block

    @property
    def environment(self) -> Environment | None:
        found = (name for name, marks in _MARKS.items() if not self._unseen.issuperset(marks))
        return "slurm" if self.limits.slurm else next(found, None)

    @property
    def limits(self) -> Limits:
        """Of no size, which a log seldom gives. sbatch refuses --mem beside --mem-per-cpu."""
        return Limits(slurm=None if self._unseen.issuperset(_PER_CPU) else Allocation(0, "--mem-per-cpu"))
