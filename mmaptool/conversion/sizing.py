"""Sizing the output, and cutting the input into tasks. Nothing here depends on the workers or on free memory."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import TypeVar

from mmaptool.conversion.task import Task, read_as_stored
from mmaptool.errors import InputError
from mmaptool.inputs.content import measuring
from mmaptool.inputs.source import Part, Source
from mmaptool.store.columns import count_bytes, count_rows
from mmaptool.store.writer import ShardLayout
from mmaptool.units import KiB, MiB, format_count

Item = TypeVar("Item")

_SAMPLE_BYTES = 256 * KiB
_SAMPLE_BLOCKS = 64
_LEAST_TASK_BYTES = 32 * MiB  # of output. Below this, a task's set-up and its last, short shard begin to count.
_SHARD_FILL = 0.97  # Where rows are estimated, a task aims under a shard, or its overflow would be a tiny shard.
_DEFAULT_SHARD_BYTES = 256 * MiB
_DEFAULT_MOST_SHARDS = 4096  # This is far below any limit on mappings, even with several files to a shard.


@dataclass(frozen=True)
class Estimate:
    """The expected size of an output."""

    rows: int
    nbytes: int  # without headers
    exact: bool

    @property
    def row_bytes(self) -> float:
        return self.nbytes / max(self.rows, 1)

    def scaled(self, share: float) -> Estimate:
        """Return the estimate for a share of the rows."""
        return Estimate(round(self.rows * share), round(self.nbytes * share), self.exact)


def known_rows(parts: Sequence[Part]) -> int | None:
    """Return the rows in all the parts, or None if those of any part are unknown."""
    counts = [part.rows for part in parts if part.rows is not None]
    return sum(counts) if len(counts) == len(parts) else None


@measuring()
def estimate_output(source: Source, layout: ShardLayout) -> Estimate:
    """Size the output by arithmetic where that is possible, and otherwise by converting a little of the input.

    The estimate decides the size of shards and tasks, and whether the disk has room.
    """
    rows = known_rows(source.parts)
    if rows is not None and all(spec.kind == "fixed" for spec in layout.fields):
        return Estimate(rows, rows * layout.row_bytes, exact=True)
    bytes_read = bytes_made = rows_made = bytes_skipped = blocks_read = 0
    for block in (block for part in source.parts for block in source.blocks(part)):
        batch = read_as_stored(block, source, layout)
        if batch.skipped and not count_rows(batch.columns):  # Bad input says nothing of the rest.
            bytes_skipped += block.size
            continue
        blocks_read += 1
        bytes_read += block.size
        bytes_made += count_bytes(batch.columns)
        rows_made += count_rows(batch.columns) - int(batch.unfinished)
        if blocks_read == _SAMPLE_BLOCKS or (bytes_read and max(bytes_read, bytes_made) >= _SAMPLE_BYTES):
            break
    scale = max(0, sum(part.size for part in source.parts) - bytes_skipped) / max(bytes_read, 1)
    return Estimate(round(rows_made * scale) if rows is None else rows, round(bytes_made * scale), exact=False)


def measure_scratch(parts: Sequence[Part], layout: ShardLayout) -> Estimate:
    """Size the output from the parts that an earlier pass wrote, whose rows are already as they will be stored."""
    rows = sum(part.rows or 0 for part in parts)
    return Estimate(rows, max(rows * layout.row_bytes, sum(part.size for part in parts)), exact=True)


def default_shard_bytes(estimate: Estimate) -> int:
    """Return the usual size of a shard, doubled as often as it takes to keep a huge output to a few thousand."""
    size = _DEFAULT_SHARD_BYTES
    while estimate.nbytes > size * _DEFAULT_MOST_SHARDS:
        size *= 2
    return size


def split_rows(rows: int, split: Sequence[tuple[str, str]], held: Mapping[str, int]) -> dict[str, range]:
    """Return each split's consecutive range of the rows, by its share. With no splits, "" has them all.

    A share is rounded up or down as the rows that are `held` already need, so that small appends reach every split.
    """
    shares = dict(split) or {"": "1"}
    total = rows + sum(held.values())
    edges, reached, held_so_far = [0], Fraction(0), 0
    for name, share in shares.items():
        reached += Fraction(share)
        held_so_far += held.get(name, 0)
        ideal = round(total * reached) - held_so_far
        edges.append(max(edges[-1], math.floor(rows * reached), min(ideal, math.ceil(rows * reached))))
    return {name: range(start, stop) for name, (start, stop) in zip(shares, itertools.pairwise(edges), strict=True)}


def cut_into_tasks(parts: Sequence[Part], layout: ShardLayout, estimate: Estimate) -> list[Task]:
    """Cut all the parts' rows into tasks: by counting rows if they are known, and otherwise by the input's bytes.

    Tasks write their own shards, so they can run in parallel and be resumed one by one.
    """
    rows = known_rows(parts)
    if rows is None:
        return _cut_by_size(parts, layout, estimate)
    return cut_by_rows(parts, range(rows), layout, estimate, "")


def cut_by_rows(parts: Sequence[Part], rows: range, layout: ShardLayout, estimate: Estimate, prefix: str) -> list[Task]:
    """Divide a range of rows, such as one split's, into tasks that run in parallel and each write whole shards.

    Every part's count of rows must be known. The tasks' names start with `prefix`.
    """
    part_ends = list(itertools.accumulate(part.rows or 0 for part in parts))
    return _tasks_between(_task_edges(part_ends, rows, layout, estimate), parts, prefix)


def refuse_other_length(parts: Sequence[Part], shard_rows: Sequence[int], split: str) -> None:
    """Raise unless the counted rows that --add brings are as many as the dataset's, or as those of its `split`."""
    found, expected = known_rows(parts) or 0, sum(shard_rows)
    if found != expected:
        owner = f"the split {split}" if split else "the dataset"
        raise InputError(
            f"{owner} has {format_count(expected, 'row')}, and the input gives {found:,}",
            "--add needs one row for each of the dataset's, in the same order",
        )


def cut_to_match(parts: Sequence[Part], shard_rows: Sequence[int], estimate: Estimate) -> list[Task]:
    """Divide all the rows into tasks whose shards have exactly these numbers of rows, as --add needs.

    Every part's count of rows must be known. No part is divided twice, since each task that shares one has to read it.
    """
    part_ends = list(itertools.accumulate(part.rows or 0 for part in parts))
    shard_starts = [0, *itertools.accumulate(shard_rows)]
    least_rows = _LEAST_TASK_BYTES / max(estimate.row_bytes, 1)
    firsts = [0]  # the first shard of each task
    for shard, row in enumerate(shard_starts[1:-1], 1):
        task_start = shard_starts[firsts[-1]]
        is_in_a_later_part = bisect.bisect_right(part_ends, row) > bisect.bisect_right(part_ends, task_start)
        if is_in_a_later_part and row - task_start >= least_rows:
            firsts.append(shard)
    bounds = [*firsts, len(shard_rows)]
    tasks = _tasks_between([shard_starts[shard] for shard in bounds], parts, "")
    spans = zip(tasks, itertools.pairwise(bounds), strict=True)
    return [task._replace(shard_rows=tuple(shard_rows[first:stop])) for task, (first, stop) in spans]


def _tasks_between(edges: Sequence[int], parts: Sequence[Part], prefix: str) -> list[Task]:
    """Return a task for the rows between each two neighbouring row numbers."""
    starts = [0, *itertools.accumulate(part.rows or 0 for part in parts)]
    total = starts[-1]
    tasks: list[Task] = []
    for start, stop in itertools.pairwise(edges):
        # The first task takes any empty parts before its rows, and the last those after, for what they may report.
        first = bisect.bisect_right(starts, start) - 1 if start else 0
        last = bisect.bisect_left(starts, stop) if stop < total else len(parts)
        own = tuple(parts[first:last]) if stop > start or not total else ()
        size = sum(part.size for part in own) * (stop - start) // max(starts[last] - starts[first], 1)
        count = None if stop == total else stop - start
        tasks.append(Task(f"{prefix}{len(tasks):06d}", own, size, skip=start - starts[first], rows=count))
    return tasks


def _task_edges(part_ends: Sequence[int], rows: range, layout: ShardLayout, estimate: Estimate) -> list[int]:
    """Return the row numbers at which to divide `rows` among parallel tasks, so that each fills whole shards.

    `part_ends` are the rows at which the input's parts end. No part is divided twice, since every task that shares a
    part has to read it.
    """
    shard_rows = layout.rows_per_shard(estimate.row_bytes)
    if any(spec.kind != "fixed" for spec in layout.fields) and shard_rows < layout.max_rows:
        shard_rows = max(1, int(shard_rows * _SHARD_FILL))
    least_rows = max(shard_rows, _LEAST_TASK_BYTES / max(estimate.row_bytes, 1))
    edges = [rows.start]
    for end in part_ends:
        available = min(end, rows.stop - 1) - edges[-1]
        if available >= least_rows:
            edges.append(edges[-1] + available - available % shard_rows)
    return [*edges, rows.stop]


def _cut_by_size(parts: Sequence[Part], layout: ShardLayout, estimate: Estimate) -> list[Task]:
    """Divide the input among parallel tasks by its bytes, for formats such as CSV whose rows are not yet counted.

    Each task should nearly fill a whole number of shards, so that few shards come out tiny.
    """
    shard_bytes = min(layout.max_bytes, layout.max_rows * max(estimate.row_bytes, 1))
    full_shards = math.ceil(_LEAST_TASK_BYTES / shard_bytes) - 1
    output_bytes = shard_bytes * (full_shards + _SHARD_FILL)
    input_bytes = output_bytes * sum(part.size for part in parts) / max(estimate.nbytes, 1)
    groups = group_by_size(parts, lambda part: part.size, input_bytes)
    return [
        Task(f"{number:06d}", tuple(group), sum(part.size for part in group)) for number, group in enumerate(groups)
    ]


def group_by_size(items: Sequence[Item], size_of: Callable[[Item], int], most: float) -> Iterator[Sequence[Item]]:
    """Batch consecutive items into units of work whose sizes add up to no more than `most`.

    A larger item is a batch of its own. There is always at least one batch, even if it is empty.
    """
    start = total = 0
    for index, size in enumerate(map(size_of, items)):
        if index > start and total + size > most:
            yield items[start:index]
            start, total = index, 0
        total += size
    yield items[start:]
