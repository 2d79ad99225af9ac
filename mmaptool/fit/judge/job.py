"""What the judge asks of a job, whether it was described or measured."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

from mmaptool.findings import Code, Finding, Fix
from mmaptool.fit.judge.costs import Costs
from mmaptool.machine.limits.checks import Check
from mmaptool.machine.system.facts import Host


@dataclass(frozen=True)
class LoaderSetting:
    """The options of one loader that the judge may change, to find the most that fit."""

    workers: int
    batch_size: int
    samples: int | None = None  # in an epoch, which bounds a batch
    where: str = ""  # how the user finds it, such as "at train.py:12"; it ends the text of a fix
    workers_option: str = "num_workers="  # as the user writes them, with the number to follow
    batch_size_option: str = "batch_size="
    is_batch_size_known: bool = True  # False where too little was measured to say what another batch size takes


@dataclass(frozen=True)
class Cure:
    """A change to the job, and the job after it. The judge offers it only if it works, with the need after it."""

    fix: Fix
    job: Job
    is_costly: bool = False  # more trouble than running with fewer workers, and so offered after that
    precedes_raising: bool = False  # offered before a larger /dev/shm or commit limit that takes an administrator


class Job(Protocol):
    @property
    def host(self) -> Host: ...

    @property
    def settings(self) -> Sequence[LoaderSetting]: ...

    @property
    def costs(self) -> Costs: ...

    def with_setting(self, loader: int, workers: int, batch_size: int) -> Job:
        """The same job, with other options for the loader at this index of `settings`."""

    def at_worst(self) -> Job:
        """The job if all that is uncertain about it turns out badly. The most workers that fit allow for that."""

    def mistakes(self) -> Iterable[Finding]:
        """What fails however much room there is, such as a Dataset that cannot be sent to a worker."""

    def causes(self, checks: Sequence[Check]) -> Iterable[Finding]:
        """What in the job is to blame for its needs. One with a limit's code and verdict replaces that limit's."""

    def cures(self, code: Code) -> Iterable[Cure]:
        """Changes that may cure this failure, other than to a loader's workers and batch size. The cheapest first."""
