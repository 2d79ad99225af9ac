"""Running one unit: the same function on every executor. Running it again is harmless, and carries on."""

from __future__ import annotations

import itertools
import logging
import time
from collections.abc import Callable, Generator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from mmaptool.conversion.report import Skips
from mmaptool.conversion.unit_folder import UnitFolder, open_unit_folder
from mmaptool.conversion.workers import TaskPool
from mmaptool.errors import InputError
from mmaptool.files import fs
from mmaptool.inputs.source import Part, Source, Task
from mmaptool.schema.cast import conform
from mmaptool.schema.rows import Batch, NeedsMemory, WrongGuess
from mmaptool.store.columns import count_rows, select_rows
from mmaptool.store.manifest import Shard
from mmaptool.store.writer import ShardLayout, ShardProgress, ShardWriter
from mmaptool.units import MiB

# A shard that is larger or slower than this is synced on the way, which bounds both lost work and dirty pages.
_CHECKPOINT_BYTES = 512 * MiB
_CHECKPOINT_SECONDS = 20
# A disk empties its own cache only at a sync. If that is left to the end of a shard, every core waits for it.
_SYNC_AHEAD_BYTES = 24 * MiB
_log = logging.getLogger(__name__)


class Unit(NamedTuple):
    """A slice of the input that becomes its own shards: these parts, less `skip` rows, up to `rows`."""

    name: str
    parts: tuple[Part, ...]
    size: int  # bytes of input
    skip: int = 0
    rows: int | None = None


@dataclass(frozen=True)
class Stage:
    """What the units of one pass over the data share."""

    source: Source
    layout: ShardLayout
    folder: str
    make_writer: Callable[[ShardLayout, Path, ShardProgress | None], ShardWriter] = ShardWriter
    writer_memory: int = 0


class Cursor(NamedTuple):
    """Where reading goes on: at this task of this part, less `row` rows."""

    part: int
    task: int
    row: int


@dataclass
class Receipt:
    shards: list[Shard] = field(default_factory=list)
    skips: Skips = field(default_factory=Skips)
    open_shard: ShardProgress | None = None
    cursor: Cursor | None = None
    done: bool = False


class Journal:
    """Each entry is made durable after the data that it vouches for."""

    def __init__(self, folder: UnitFolder) -> None:
        self.folder = folder
        self.receipt = Receipt()
        for entry in folder.entries():
            self._apply(entry)

    def record(self, cursor: Cursor | None, skips: Skips, shard: Shard | ShardProgress) -> None:
        """Note a finished shard or the progress of an open one. Without a cursor, the unit is done."""
        state = (
            {"shard": asdict(self.folder.keep(shard))} if isinstance(shard, Shard) else {"open_shard": asdict(shard)}
        )
        entry = {"cursor": cursor, "skips": asdict(skips), **state}
        self.folder.append(entry)
        self._apply(entry)

    def _apply(self, entry: dict[str, Any]) -> None:
        receipt = self.receipt
        receipt.cursor = Cursor(*entry["cursor"]) if entry["cursor"] else None
        receipt.done = receipt.cursor is None
        receipt.skips.add(entry["skips"]["first"], entry["skips"]["count"], entry["skips"].get("tally", {}))
        receipt.open_shard = ShardProgress(**entry["open_shard"]) if "open_shard" in entry else None
        if "shard" in entry:
            receipt.shards.append(Shard.from_dict(entry["shard"]))


def run_unit(stage: Stage, unit: Unit, pool: TaskPool) -> Receipt:
    with open_unit_folder(fs.join(stage.folder, unit.name)) as folder:
        journal = Journal(folder)
        if journal.receipt.cursor or journal.receipt.done:
            _log.debug("unit %s carries on from %s", unit.name, journal.receipt.cursor or "its end")
        if not journal.receipt.done:
            with ThreadPoolExecutor(1, "sync") as background:
                _UnitWriter(stage, unit, journal, background).write_all(pool)
        return journal.receipt


def read_batch(source: Source, layout: ShardLayout, task: Task) -> Batch:
    """A task's rows, exactly as they are stored."""
    return conform(task.run(), source.fields, layout.fields)


class _UnitWriter:
    def __init__(self, stage: Stage, unit: Unit, journal: Journal, background: ThreadPoolExecutor) -> None:
        self.stage, self.unit, self.journal = stage, unit, journal
        self._background = background
        self._syncing: Future[None] | None = None
        self.start = journal.receipt.cursor or Cursor(0, 0, unit.skip)
        self.to_drop = self.start.row
        self.skips = Skips()
        self.writer = self._open_shard(journal.receipt.open_shard)
        self.rows = sum(shard.rows for shard in journal.receipt.shards) + self.writer.rows

    def write_all(self, pool: TaskPool) -> None:
        tasks, reached = self._tasks(pool), None
        try:
            with closing(tasks), closing(pool.run(partial(self._read, *each) for each in tasks)) as batches:
                for cursor, size, batch in batches:
                    pool.check()
                    self._write(cursor, batch)
                    del batch  # or it would be held while the next ones are made
                    pool.advance(size)
                    if self.rows == self.unit.rows:
                        break
                    self._sync_if_due(reached := Cursor(cursor.part, cursor.task + 1, self.to_drop))
        except (WrongGuess, NeedsMemory, CancelledError):  # another attempt may follow, and carry on from here
            if reached and (progress := self.writer.sync()):
                self._record(reached, progress)
            raise
        if self.writer.row_is_open or self.unit.rows not in (None, self.rows):
            raise InputError(f"{self.unit.parts[-1].paths[-1]} ended early", "did it change while it was being read?")
        self._record(None, self.writer.finish())

    def _tasks(self, pool: TaskPool) -> Generator[tuple[Cursor, Task], None, None]:
        """From where the unit stands. Tasks known to hold only rows that are dropped are not run."""
        seeking = True
        for number, part in itertools.islice(enumerate(self.unit.parts), self.start.part, None):
            for index, task in enumerate(self.stage.source.tasks(part)):
                pool.check()
                cursor = Cursor(number, index, 0)
                if cursor < self.start._replace(row=0):
                    continue
                if seeking and task.rows and task.rows <= self.to_drop:
                    self.to_drop -= task.rows
                    continue
                seeking = False
                yield cursor, task

    def _read(self, cursor: Cursor, task: Task) -> tuple[Cursor, int, Batch]:
        return cursor, task.size, read_batch(self.stage.source, self.stage.layout, task)

    def _write(self, cursor: Cursor, batch: Batch) -> None:
        count = count_rows(batch.columns)
        row = min(self.to_drop, count)
        if row and row == count:
            self.to_drop -= count - batch.unfinished
            return
        self.to_drop -= row
        stop = count if self.unit.rows is None else min(count, row + self.unit.rows - self.rows)
        while row < stop:
            rest = batch.columns if (row, stop) == (0, count) else select_rows(batch.columns, slice(row, stop))
            taken = self.writer.room_for(rest, unfinished=batch.unfinished)
            if not taken:
                self._record(cursor._replace(row=row), self.writer.finish())
                self.writer = self._open_shard(None)
                continue
            self.writer.append(
                rest if row + taken == stop else select_rows(rest, slice(taken)), unfinished=batch.unfinished
            )
            self.rows += taken - batch.unfinished
            row += taken
        if stop == count:
            self.skips.add(batch.skipped, len(batch.skipped), batch.tally)

    def _open_shard(self, resume: ShardProgress | None) -> ShardWriter:
        stem = self.journal.folder.local / f"{len(self.journal.receipt.shards):06d}"
        writer = self.stage.make_writer(self.stage.layout, stem, resume)
        self._synced_ahead = writer.nbytes
        self._synced = self._synced_ahead, time.monotonic()
        return writer

    def _sync_if_due(self, cursor: Cursor) -> None:
        (size, moment), written = self._synced, self.writer.nbytes
        if written - size >= _CHECKPOINT_BYTES or time.monotonic() - moment >= _CHECKPOINT_SECONDS:
            if progress := self.writer.sync():
                self._record(cursor, progress)
            self._synced = written, time.monotonic()
        elif written - self._synced_ahead >= _SYNC_AHEAD_BYTES and (not self._syncing or self._syncing.done()):
            self._await_sync()
            self._syncing, self._synced_ahead = self._background.submit(self.writer.sync_ahead), written

    def _await_sync(self) -> None:
        """A failed write is reported to one sync only, which may be this one."""
        if self._syncing:
            self._syncing.result()

    def _record(self, cursor: Cursor | None, shard: Shard | ShardProgress) -> None:
        self._await_sync()
        self.journal.record(cursor, self.skips, shard)
        self.skips = Skips()
