"""A Report is the judge's answer."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from mmaptool.displayed import Displayed
from mmaptool.findings import Finding, Verdict, worst
from mmaptool.fit.judge.costs import Phase
from mmaptool.machine.limits.capacity import Capacity
from mmaptool.machine.limits.checks import Check


@dataclass(frozen=True)
class Peak:
    """A Peak has in `ram` all that cannot be reclaimed, over all processes, and in `shm` the part in /dev/shm."""

    ram: int
    shm: int


@dataclass(frozen=True)
class Report(Displayed):
    """A Report says whether a job fits a host, why not, and how to make it fit."""

    findings: tuple[Finding, ...]  # what is wrong, the worst first
    peak: Peak
    limits: tuple[Check, ...] = ()  # every limit that applies
    notes: tuple[str, ...] = ()
    assumptions: tuple[str, ...] = ()
    fullest: Phase | None = None  # where the bytes go at the peak
    target: Mapping[str, int | None] | None = field(default=None, hash=False)  # the limits that were used
    capacities: tuple[Capacity, ...] = ()  # of each loader

    @property
    def verdict(self) -> Verdict:
        """Return the worst verdict of any finding."""
        return worst(finding.verdict for finding in self.findings)

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON that all commands share. Only `plan` and `dry-run` fill `alternatives` and `workload`."""
        target = {"target": dict(self.target)} if self.target else {}
        return {
            "verdict": self.verdict.value,
            "peak": asdict(self.peak),
            **target,
            "findings": [finding.to_dict() for finding in self.findings],
            "alternatives": {},
            "limits": [check.to_dict() for check in self.limits],
            "uses": [use.to_dict() for use in self.fullest.uses] if self.fullest else [],
            "workload": None,
            "notes": list(self.notes),
            "assumptions": list(self.assumptions),
            "warnings": [],
        }
