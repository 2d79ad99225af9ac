"""What has changed between two measurements that were judged for the same host."""

from __future__ import annotations

from mmaptool.fit.rehearsal.report import Change, ScriptReport
from mmaptool.units import MiB

# Two rehearsals of one script differ by about this much.
_NOISE, _LEAST = 0.03, 4 * MiB


def changes(before: ScriptReport, after: ScriptReport) -> tuple[Change, ...]:
    """The peak comes first, whether or not it has changed. Then comes whatever else has, the greatest rise first."""
    old, new = _amounts(before), _amounts(after)
    found = [Change(what, old.get(what), new.get(what)) for what in {**new, **old}]
    found = sorted(filter(_is_real, found), key=lambda each: (each.before or 0) - (each.after or 0))
    return Change("RAM at the peak", before.peak.ram, after.peak.ram), *found


def _amounts(report: ScriptReport) -> dict[str, int]:
    amounts = {"/dev/shm at the peak": report.peak.shm}
    for phase in report.phases:
        what = f"RAM in {phase.name}"
        amounts[what] = max(amounts.get(what, 0), phase.ram)
    for each in report.loaders:
        amounts[f"a batch of {each.loader.name}"] = each.loader.survey.batch_bytes
    for use in report.fullest.uses if report.fullest else ():
        amounts[use.what] = amounts.get(use.what, 0) + use.size
    return amounts


def _is_real(change: Change) -> bool:
    before, after = change.before or 0, change.after or 0
    least = _LEAST // 64 if change.what.startswith("a batch") else _LEAST
    return abs(after - before) > max(_NOISE * max(before, after), least)
