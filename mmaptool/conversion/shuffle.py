"""A uniform shuffle of more rows than memory holds, with sequential reads and writes.

The first pass writes runs, each shuffled in memory. A merge then deals every row of a group of runs to a random block,
and shuffles each block. Since a run is already in random order, dealing it only takes deciding how many of its rows
each block gets, and a block is one slice of every run. Merged groups are runs again, until one is left.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from mmaptool.errors import InputError
from mmaptool.files import fs
from mmaptool.inputs.options import ReadOptions
from mmaptool.inputs.source import Part, Source, Survey, Task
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
_WRITTEN_BYTES = 1 * MiB  # of a run's fixed rows at a time, so that they are never held twice


def shuffling_memory(fields: Sequence[FieldSpec]) -> int:
    """For one run or block: its pieces, the result, ragged pieces joined in between, and the permutation."""
    copies = 2 if all(spec.kind == "fixed" for spec in fields) else 3
    return copies * RUN_BYTES + 8 * MiB


def _generator(*key: int) -> np.random.RandomState:
    """RandomState's streams are frozen, where Generator's may change with numpy's version."""
    return np.random.RandomState(np.random.PCG64(np.random.SeedSequence(key[0], spawn_key=key[1:])))


def _inverse(places: NDArray[np.int64]) -> NDArray[np.int64]:
    """For each place, the row that goes there."""
    order = np.empty_like(places)
    order[places] = np.arange(len(places))
    return order


def _scattered(pieces: Iterable[Column], places: NDArray[np.int64], spec: FieldSpec) -> Column:
    """The pieces' rows, each at its place. Fixed rows go straight there, so that they are held only once."""
    if spec.kind != "fixed":
        return concatenate(list(pieces))[_inverse(places)]
    rows = allocate((len(places), *spec.fixed_shape), spec.dtype)
    start = 0
    for piece in pieces:
        rows[places[start : (start := start + len(piece))]] = piece
    return rows


def _drained(pieces: list[Column]) -> Iterator[Column]:
    pieces.reverse()
    while pieces:
        yield pieces.pop()


class RunWriter(ShardWriter):
    """Holds a shard's rows until it is full, and writes them in random order."""

    def __init__(self, seed: int, layout: ShardLayout, stem: Path, resume: ShardProgress | None) -> None:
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
        return None

    def finish(self) -> Shard:
        rows = self.rows
        order = _inverse(_generator(*self._key).permutation(rows))
        for spec in self.layout.fields if rows else ():
            if spec.name in self._ragged:
                super().append({spec.name: concatenate(list(_drained(self._ragged[spec.name])))[order]})
                continue
            held, step = self._fixed.pop(spec.name), max(1, _WRITTEN_BYTES // max(1, spec.row_bytes))
            for start in range(0, rows, step):
                super().append({spec.name: held.take(order[start : start + step], axis=0)})
        self.rows = rows
        return super().finish()


@dataclass(frozen=True)
class _MergeBlock:
    group: int
    index: int
    count: int  # of blocks in the group


class MergeSource(Source):
    """The rows of shuffled runs, with each `FAN_IN` of them merged into one."""

    def __init__(self, stored: Sequence[StoredField], runs: Sequence[int], seed: int, level: int) -> None:
        super().__init__((), ReadOptions())
        self.fields = tuple(field.spec for field in stored)
        self.job_memory = shuffling_memory(self.fields) + RUN_BYTES  # and the block that is being written
        self._stored = stored
        self._key = seed, level
        self._shard_starts = np.cumsum([0, *(segment.rows for segment in stored[0].segments)], dtype=np.int64)
        self._run_starts = np.cumsum([0, *runs], dtype=np.int64)
        self._runs = np.array(runs, np.int64)
        self.merged_runs = [sum(runs[first : first + FAN_IN]) for first in range(0, len(runs), FAN_IN)]

    def settle(self, survey: Survey, *, thorough: bool) -> list[Part]:
        segments = [segment for field in self._stored for segment in field.segments]
        row_bytes = sum(segment.nbytes for segment in segments) / max(sum(self.merged_runs), 1)
        parts = []
        for group, rows in enumerate(self.merged_runs):
            count = 1 + int(max(rows * row_bytes / RUN_BYTES, rows / RUN_ROWS))
            for block in (_MergeBlock(group, index, count) for index in range(count)):
                block_rows = int(self._slices(block)[1].sum())
                parts.append(Part((segments[0].values.path,), int(block_rows * row_bytes), block_rows, block))
        return parts

    def tasks(self, part: Part) -> Iterator[Task]:
        if part.rows:
            yield Task(partial(self._read, part.detail), part.size, part.rows)

    def _slices(self, block: _MergeBlock) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The start and length of the block's slice of each run, found by halving, so that no table is kept."""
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
        starts, counts = self._slices(block)
        spans = [span for pair in zip(starts.tolist(), counts.tolist(), strict=True) for span in self._spans(*pair)]
        places = _generator(*self._key, block.group, block.index).permutation(int(counts.sum()))
        columns = {
            field.spec.name: _scattered(
                fs.ask_each(partial(_read_span, field), spans, field.segments[0].values.path), places, field.spec
            )
            for field in self._stored
        }
        return Batch(columns, "shuffled row {}".format)

    def _spans(self, start: int, count: int) -> Iterator[tuple[int, int, int]]:
        """The shards that hold these rows, each with its own start and stop."""
        stop = start + count
        for shard in itertools.count(int(self._shard_starts.searchsorted(start, "right")) - 1):
            if start >= stop:
                return
            first, end = self._shard_starts[shard : shard + 2].tolist()
            yield shard, start - first, min(stop, end) - first
            start = end


def _read_span(field: StoredField, span: tuple[int, int, int]) -> Column:
    return read_rows(field.segments[span[0]], *span[1:])


def _binomial(generator: np.random.RandomState, trials: NDArray[np.int64], chance: float) -> NDArray[np.int64]:
    """In steps, since RandomState counts in a C long, which has 32 bits on Windows."""
    successes = np.zeros_like(trials)
    while trials.any():
        step = np.minimum(trials, 2**30)
        successes += generator.binomial(step.astype(np.int32), chance)
        trials = trials - step
    return successes
