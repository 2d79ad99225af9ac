"""Sizing the output, and cutting the input into units. Nothing here depends on workers or free memory."""

from __future__ import annotations

import bisect
import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import TypeVar

from mmaptool.conversion.unit import Unit, read_batch
from mmaptool.errors import InputError
from mmaptool.inputs.compression import measuring
from mmaptool.inputs.source import Part, Source
from mmaptool.schema.rows import WrongGuess
from mmaptool.store.columns import count_bytes, count_rows
from mmaptool.store.writer import ShardLayout
from mmaptool.units import KiB, MiB

Item = TypeVar("Item")
Result = TypeVar("Result")

_SAMPLE_BYTES = 256 * KiB
_SAMPLE_TASKS = 64
_LEAST_UNIT_BYTES = 32 * MiB  # of output; below it, a unit's set-up and its last, short shard begin to count
_SHARD_FILL = 0.97  # where rows are estimated, a unit aims under a shard, or its overflow would be a tiny one
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Estimate:
    rows: int
    nbytes: int  # without headers
    exact: bool

    @property
    def row_bytes(self) -> float:
        return self.nbytes / max(self.rows, 1)

    def scaled(self, share: float) -> Estimate:
        return Estimate(round(self.rows * share), round(self.nbytes * share), self.exact)


def guess_first(
    attempt: Callable[[bool], Result], *, may_guess: bool = True, revise: Callable[[WrongGuess], bool] | None = None
) -> Result:
    """Try with types guessed from a sample. If the data contradicts them, `revise` them or make a thorough survey."""
    while may_guess:
        try:
            return attempt(False)
        except WrongGuess as error:
            _log.debug("the guess from a sample was wrong: %s", error)
            may_guess = bool(revise and revise(error))
    try:
        return attempt(True)
    except WrongGuess as error:
        raise InputError(
            f"the input contradicts what a full survey of it found: {error}", "did it change while it was read?"
        ) from None


def known_rows(parts: Sequence[Part]) -> int | None:
    counts = [part.rows for part in parts if part.rows is not None]
    return sum(counts) if len(counts) == len(parts) else None


@measuring()
def estimate_output(source: Source, parts: Sequence[Part], layout: ShardLayout) -> Estimate:
    """By arithmetic where that is possible, and otherwise by converting a little of the input."""
    rows, size = known_rows(parts), sum(part.size for part in parts)
    all_fixed = all(spec.kind == "fixed" for spec in layout.fields)
    if rows is not None and all_fixed:
        return Estimate(rows, rows * layout.row_bytes, exact=True)
    read = made = made_rows = 0
    tasks = (task for part in parts for task in source.tasks(part))
    for task in itertools.islice(tasks, _SAMPLE_TASKS):
        batch = read_batch(source, layout, task)
        read += task.size
        made += count_bytes(batch.columns)
        made_rows += count_rows(batch.columns) - batch.unfinished
        if read and max(read, made) >= _SAMPLE_BYTES:
            break
    scale = size / max(read, 1)
    return Estimate(round(made_rows * scale) if rows is None else rows, round(made * scale), exact=False)


def measure_scratch(parts: Sequence[Part], layout: ShardLayout) -> Estimate:
    """For the parts of an earlier pass, whose rows are already as they will be stored."""
    rows = sum(part.rows or 0 for part in parts)
    return Estimate(rows, max(rows * layout.row_bytes, sum(part.size for part in parts)), exact=True)


def split_rows(rows: int, fractions: Sequence[str]) -> list[range]:
    """Consecutive ranges that cover the rows, in the given proportions."""
    edges = [0, *(round(rows * reached) for reached in itertools.accumulate(map(Fraction, fractions)))]
    return list(itertools.starmap(range, itertools.pairwise(edges)))


def cut_by_rows(parts: Sequence[Part], rows: range, layout: ShardLayout, estimate: Estimate, label: str) -> list[Unit]:
    """For parts of known rows: units of whole shards. No part is cut twice, so none is read more than twice."""
    starts = [0, *itertools.accumulate(part.rows or 0 for part in parts)]
    shard_rows = layout.rows_per_shard(estimate.row_bytes)
    if any(spec.kind != "fixed" for spec in layout.fields) and shard_rows < layout.max_rows:
        shard_rows = max(1, int(shard_rows * _SHARD_FILL))
    least_rows = max(shard_rows, _LEAST_UNIT_BYTES / max(estimate.row_bytes, 1))
    edges = [rows.start]
    for end in starts[1:]:
        reach = min(end, rows.stop - 1) - edges[-1]
        if reach >= least_rows:
            edges.append(edges[-1] + reach - reach % shard_rows)
    units: list[Unit] = []
    for start, stop in itertools.pairwise([*edges, rows.stop]):
        # The first unit takes any empty parts before its rows, and the last those after, for what they may report.
        first = bisect.bisect_right(starts, start) - 1 if start else 0
        last = bisect.bisect_left(starts, stop) if stop < starts[-1] else len(parts)
        own = tuple(parts[first:last]) if stop > start or not starts[-1] else ()
        size = sum(part.size for part in own) * (stop - start) // max(starts[last] - starts[first], 1)
        to_end = stop == starts[-1]
        units.append(
            Unit(f"{label}{len(units):06d}", own, size, start - starts[first], None if to_end else stop - start)
        )
    return units


def cut_by_size(parts: Sequence[Part], layout: ShardLayout, estimate: Estimate) -> list[Unit]:
    """For parts of unknown rows: units that should each fill a whole number of shards, nearly."""
    shard_bytes = min(layout.max_bytes, layout.max_rows * max(estimate.row_bytes, 1))
    unit_bytes = shard_bytes * (-(-_LEAST_UNIT_BYTES // shard_bytes) - 1 + _SHARD_FILL)
    input_bytes = unit_bytes * sum(part.size for part in parts) / max(estimate.nbytes, 1)
    groups = group_by_size(parts, lambda part: part.size, input_bytes)
    return [
        Unit(f"{number:06d}", tuple(group), sum(part.size for part in group)) for number, group in enumerate(groups)
    ]


def group_by_size(items: Sequence[Item], size_of: Callable[[Item], int], most: float) -> Iterator[Sequence[Item]]:
    """Slices of consecutive items, at least one."""
    start = total = 0
    for place, size in enumerate(map(size_of, items)):
        if place > start and total + size > most:
            yield items[start:place]
            start, total = place, 0
        total += size
    yield items[start:]
