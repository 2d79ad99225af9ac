"""A uniform shuffle of more rows than memory holds, with sequential reads and writes.

The first pass writes runs, each shuffled in memory. A merge then deals every row of a group of runs to a random block,
and shuffles each block. Since a run is already in random order, dealing it only takes deciding how many of its rows
each block gets, and a block is one slice of every run. Merged groups are runs again, until one is left.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from mmaptool.errors import InputError
from mmaptool.files import fs
from mmaptool.inputs.reader import Block
from mmaptool.inputs.source import Memory, Part, Source
from mmaptool.schema.rows import Batch
from mmaptool.store.columns import Column, Columns, allocate, concatenate, count_bytes, count_rows
from mmaptool.store.extents import StoredField, read_rows
from mmaptool.store.manifest import Shard
from mmaptool.store.schema import FieldSpec
from mmaptool.store.writer import ShardLayout, ShardProgress, ShardWriter
from mmaptool.units import MiB

RUN_BYTES = 16 * MiB
RUN_ROWS = 2**19  # a permutation takes eight bytes a row
FAN_IN = 512  # keeps each read of a merge to 32 KiB or more, on average
_MOVED_BYTES = 1 * MiB  # of a run's fixed rows are written or read at a time, so that they are never held twice


def shuffling_memory(fields: Sequence[FieldSpec]) -> int:
    """Return the memory for one run or block: its slices, the result, a join of ragged slices, and the order."""
    copies = 2 if all(spec.kind == "fixed" for spec in fields) else 3
    return copies * RUN_BYTES + 8 * MiB


def _rows_at_a_time(row_bytes: int) -> int:
    return max(1, _MOVED_BYTES // max(1, row_bytes))


def _generator(*key: int) -> np.random.RandomState:
    """Return a random stream for a key. RandomState's are frozen, where Generator's may change with numpy's version."""
    return np.random.RandomState(np.random.PCG64(np.random.SeedSequence(key[0], spawn_key=key[1:])))


def _inverse(places: NDArray[np.int64]) -> NDArray[np.int64]:
    """Given the place that each row goes to, return the row that goes to each place."""
    order = np.empty_like(places)
    order[places] = np.arange(len(places))
    return order


def _scattered(pieces: Iterable[Column], places: NDArray[np.int64], spec: FieldSpec) -> Column:
    """Join pieces of a column in shuffled order, where `places` gives each row's position in the result.

    Rows of a fixed shape are copied straight there, so that memory holds them only once.
    """
    if spec.kind != "fixed":
        return concatenate(list(pieces))[_inverse(places)]
    rows = allocate((len(places), *spec.fixed_shape), spec.dtype)
    start = 0
    for piece in pieces:
        rows[places[start : start + len(piece)]] = piece
        start += len(piece)
    return rows


class RunWriter(ShardWriter):
    """A RunWriter holds a shard's rows in memory until it is full, and then writes them in random order."""

    def __init__(self, seed: int, layout: ShardLayout, stem: Path, resume: ShardProgress | None) -> None:
        """Allocate room for one run of a shuffle. `resume` is ignored, since a run is written whole or not at all."""
        super().__init__(layout, stem)
        self._key = seed, 0, int(stem.parent.name), int(stem.name)
        most = layout.rows_per_shard(layout.row_bytes)
        self._fixed = {
            spec.name: allocate((most, *spec.fixed_shape), spec.dtype) for spec in layout.fields if spec.kind == "fixed"
        }
        self._ragged: dict[str, list[Column]] = {spec.name: [] for spec in layout.fields if spec.kind != "fixed"}
        self._held_bytes = 0

    @property
    def nbytes(self) -> int:
        return super().nbytes + self._held_bytes

    def append(self, columns: Columns, *, unfinished: bool = False) -> None:
        """Hold rows in memory until `finish` shuffles them. A row that spans batches is too large for that."""
        if unfinished:
            raise InputError(
                "one row is too large to shuffle in bounded memory",
                "a text file is one document: cut it into several, or shuffle its windows when you read them",
            )
        for name, column in columns.items():
            if name in self._fixed:
                self._fixed[name][self.rows : self.rows + len(column)] = column
            else:
                self._ragged[name].append(column)
        self._held_bytes += count_bytes(columns)
        self.rows += count_rows(columns)

    def sync(self) -> None:
        """Return no progress, since nothing is written before the run is full."""
        return

    def finish(self) -> Shard:
        """Write the held rows in random order, as one run for a shuffle to merge.

        The seed and the run's name decide the order, so that it is the same on any worker.
        """
        rows = self.rows
        order = _inverse(_generator(*self._key).permutation(rows))
        for spec in self.layout.fields if rows else ():
            if spec.name in self._ragged:
                super().append({spec.name: concatenate(self._ragged.pop(spec.name))[order]})
                continue
            held, step = self._fixed.pop(spec.name), _rows_at_a_time(spec.row_bytes)
            for start in range(0, rows, step):
                super().append({spec.name: held.take(order[start : start + step], axis=0)})
        self.rows = rows  # Each field was appended on its own, and so counted the rows again.
        return super().finish()


@dataclass(frozen=True)
class _MergeBlock:
    """One of the blocks that a group of runs is dealt into."""

    group: int
    index: int
    count: int  # of blocks in the group


class Merge:
    """A Merge reads shuffled runs so that each `FAN_IN` of them come out as one shuffled run.

    `runs` are the runs' lengths, in the order that their rows are `stored`. `level` counts the merges so far.
    """

    def __init__(self, stored: Sequence[StoredField], runs: Sequence[int], seed: int, level: int) -> None:
        self._stored = stored
        self._key = seed, level
        self._shard_starts = np.cumsum([0, *(segment.rows for segment in stored[0].segments)], dtype=np.int64)
        self._run_starts = np.cumsum([0, *runs], dtype=np.int64)
        self._runs = np.array(runs, np.int64)
        fixed_bytes = max((field.spec.row_bytes for field in stored if field.spec.kind == "fixed"), default=0)
        self._span_rows = _rows_at_a_time(fixed_bytes)
        self.merged_runs = [sum(runs[first : first + FAN_IN]) for first in range(0, len(runs), FAN_IN)]

    def source(self) -> Source:
        """Return the shuffled rows for the next pass to read, cut into blocks that each fit in one job's memory."""
        fields = tuple(field.spec for field in self._stored)
        segments = [segment for field in self._stored for segment in field.segments]
        row_bytes = sum(segment.nbytes for segment in segments) / max(sum(self.merged_runs), 1)
        parts = []
        for group, rows in enumerate(self.merged_runs):
            count = 1 + int(max(rows * row_bytes / RUN_BYTES, rows / RUN_ROWS))
            for index in range(count):
                block = _MergeBlock(group, index, count)
                block_rows = self._count_rows(block)
                parts.append(Part(segments[0].values.path, int(block_rows * row_bytes), block_rows, block))
        per_job = shuffling_memory(fields) + RUN_BYTES  # A job also holds the block that is being written.
        return Source(fields, parts, self._blocks, Memory(0, per_job))

    def _blocks(self, part: Part) -> Iterator[Block[Batch]]:
        """Yield the part's one block, unless it has no rows. A later step may have made `part.rows` unknown."""
        rows = self._count_rows(part.detail)
        if rows:
            yield Block(partial(self._read, part.detail), part.size, rows)

    def _count_rows(self, block: _MergeBlock) -> int:
        _, lengths = self._slices(block)
        return int(lengths.sum())

    def _slices(self, block: _MergeBlock) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Return which rows of each shuffled run go to one block of the merge, as a start and a length for each run.

        The range of blocks is halved again and again, and each time a seeded draw says how many of each run's rows go
        to the lower half. So every block finds its own slices, and no table of them all is kept.
        """
        runs = slice(block.group * FAN_IN, (block.group + 1) * FAN_IN)
        starts, counts = self._run_starts[:-1][runs], self._runs[runs]
        low, high = 0, block.count
        while high - low > 1:
            middle = (low + high) // 2
            lower = _binomial(_generator(*self._key, block.group, low, high), counts, (middle - low) / (high - low))
            if block.index < middle:
                counts, high = lower, middle
            else:
                starts, counts, low = starts + lower, counts - lower, middle
        return starts, counts

    def _read(self, block: _MergeBlock) -> Batch:
        """Make one block of the shuffled output: read its share of each run, and mix those rows in memory."""
        starts, counts = self._slices(block)
        spans = [span for pair in zip(starts.tolist(), counts.tolist(), strict=True) for span in self._spans(*pair)]
        places = _generator(*self._key, block.group, block.index).permutation(int(counts.sum()))
        columns = {}
        for field in self._stored:
            slices = fs.ask_each(partial(_read_span, field), spans, field.segments[0].values.path)
            columns[field.spec.name] = _scattered(slices, places, field.spec)
        return Batch(columns, "shuffled row {}".format)

    def _spans(self, start: int, count: int) -> Iterator[tuple[int, int, int]]:
        """Cut `count` rows from `start` into short spans, and yield each one's shard and its range there."""
        stop = start + count
        while start < stop:
            shard = int(self._shard_starts.searchsorted(start, "right")) - 1
            first, end = self._shard_starts[shard : shard + 2].tolist()
            end = min(end, stop, start + self._span_rows)
            yield shard, start - first, end - first
            start = end


def _read_span(field: StoredField, span: tuple[int, int, int]) -> Column:
    return read_rows(field.segments[span[0]], *span[1:])


def _binomial(generator: np.random.RandomState, trials: NDArray[np.int64], chance: float) -> NDArray[np.int64]:
    """Draw binomial counts in steps, since RandomState counts in a C long, which has 32 bits on Windows."""
    successes = np.zeros_like(trials)
    while trials.any():
        step = np.minimum(trials, 2**30)
        successes += generator.binomial(step.astype(np.int32), chance)
        trials = trials - step
    return successes
