"""Running one task, which is the same function on any worker. Running it again is harmless, and carries on."""

from __future__ import annotations

import itertools
import logging
import time
from collections.abc import Callable, Generator, Mapping, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from mmaptool.conversion.nonfinite import count_nonfinite
from mmaptool.conversion.workers import BlockPool
from mmaptool.errors import InputError
from mmaptool.files import fs
from mmaptool.files.journals import Journal, open_journal
from mmaptool.inputs.reader import Block
from mmaptool.inputs.source import Part, Source
from mmaptool.schema.cast import conform
from mmaptool.schema.rows import Batch, Contradiction
from mmaptool.store.columns import count_rows, select_rows
from mmaptool.store.manifest import Shard
from mmaptool.store.writer import ShardLayout, ShardProgress, ShardWriter
from mmaptool.units import MiB

# A shard that is larger or slower than this is synced on the way, which bounds both lost work and dirty pages.
_CHECKPOINT_BYTES = 512 * MiB
_CHECKPOINT_SECONDS = 20
# A disk empties its own cache only at a sync. If that is left to the end of a shard, every core waits for it.
_SYNC_AHEAD_BYTES = 24 * MiB
_NOTES_KEPT = 10_000  # The rest are only counted, so that a file of nothing but bad lines cannot fill the memory.

_log = logging.getLogger(__name__)


class Task(NamedTuple):
    """A task is a slice of the input that becomes its own shards: these parts, less `skip` rows, up to `rows`."""

    name: str
    parts: tuple[Part, ...]
    size: int  # bytes of input
    skip: int = 0
    rows: int | None = None
    shard_rows: tuple[int, ...] = ()  # of each of its shards, if they must match those of a dataset


@dataclass(frozen=True)
class Pass:
    """A pass reads all the rows of a source once, and writes them as shards. This is what its tasks share."""

    source: Source
    layout: ShardLayout
    make_writer: Callable[[ShardLayout, Path, ShardProgress | None], ShardWriter] = ShardWriter
    writer_memory: int = 0
    is_last: bool = False  # It writes the output's own shards, and not scratch.
    folder: str = ""  # It is named once the pass has been cut into tasks.


class Cursor(NamedTuple):
    """Where a task's reading goes on: at this block of this part, less `row` rows."""

    part: int
    block: int
    row: int


@dataclass
class Ledger:
    """A ledger counts what was read, and keeps the first notes on what --skip-bad passed over."""

    count: int = 0  # of all the notes
    first: list[str] = field(default_factory=list)
    tally: dict[str, int] = field(default_factory=dict)  # as in `Batch`

    def add(self, notes: Sequence[str], count: int, tally: Mapping[str, int]) -> None:
        """Add a tally and `count` notes, of which `notes` are the first."""
        self.count += count
        self.first += notes[: _NOTES_KEPT - len(self.first)]
        self.tally |= {key: self.tally.get(key, 0) + more for key, more in tally.items() if more}


@dataclass
class Receipt:
    """A receipt is how far a task has come, as the entries of its journal add up."""

    shards: list[Shard] = field(default_factory=list)
    ledger: Ledger = field(default_factory=Ledger)
    open_shard: ShardProgress | None = None
    cursor: Cursor | None = None
    done: bool = False

    def apply(self, entry: Mapping[str, Any]) -> None:
        """Add one entry of a task's journal. Replaying them all tells a resumed task where to go on."""
        self.cursor = Cursor(*entry["cursor"]) if entry["cursor"] else None
        self.done = self.cursor is None
        self.ledger.add(entry["ledger"]["first"], entry["ledger"]["count"], entry["ledger"]["tally"])
        self.open_shard = ShardProgress(**entry["open_shard"]) if "open_shard" in entry else None
        if "shard" in entry:
            self.shards.append(Shard.from_dict(entry["shard"]))


def run_task(this_pass: Pass, task: Task, pool: BlockPool) -> Receipt:
    """Write a task's shards, from wherever its journal says that an earlier run stopped."""
    with open_journal(fs.join(this_pass.folder, task.name)) as journal:
        receipt = Receipt()
        for entry in journal.entries():
            receipt.apply(entry)
        if receipt.cursor or receipt.done:
            _log.debug("task %s carries on from %s", task.name, receipt.cursor or "its end")
        if not receipt.done:
            with ThreadPoolExecutor(1, "sync") as background:
                _TaskWriter(this_pass, task, journal, receipt, background).write_all(pool)
        return receipt


def read_as_stored(block: Block[Batch], source: Source, layout: ShardLayout) -> Batch:
    """Read one of a source's blocks, and return its rows exactly as the layout's shards store them."""
    return conform(block.read(), source.fields, layout.fields)


class _TaskWriter:
    """It writes a task's rows into shards, and notes in the journal each point up to which they are durable."""

    def __init__(
        self, this_pass: Pass, task: Task, journal: Journal, receipt: Receipt, background: ThreadPoolExecutor
    ) -> None:
        """Set up to write from where `receipt` says that an interrupted run stopped, or else from the task's start."""
        self._pass, self._task, self._journal, self._receipt = this_pass, task, journal, receipt
        self._background = background
        self._syncing: Future[None] | None = None
        self._start = receipt.cursor or Cursor(0, 0, task.skip)
        self._rows_to_drop = self._start.row
        self._ledger = Ledger()  # since the journal's last entry
        self._writer = self._open_shard(receipt.open_shard)
        self._rows_written = sum(shard.rows for shard in receipt.shards) + self._writer.rows

    def write_all(self, pool: BlockPool) -> None:
        """Read the remaining blocks on the pool's threads, and write their rows in order.

        Progress is saved on the way, so that a crash or a second attempt does not start from nothing.
        """
        blocks, reached = self._remaining_blocks(pool), None
        reads = (partial(self._read, cursor, block) for cursor, block in blocks)
        try:
            with closing(blocks), closing(pool.run(reads)) as batches:
                for cursor, size, batch in batches:
                    pool.check()
                    self._write(cursor, batch)
                    del batch  # It would otherwise be held while the next ones are made.
                    pool.advance(size)
                    if self._rows_written == self._task.rows:
                        break
                    reached = Cursor(cursor.part, cursor.block + 1, self._rows_to_drop)
                    self._sync_if_due(reached)
        except (Contradiction, CancelledError):
            if reached:  # Another attempt may follow, and carry on from here.
                self._checkpoint(reached)
            raise
        if self._writer.row_is_open or self._task.rows not in (None, self._rows_written):
            raise InputError(f"{self._task.parts[-1].path} ended early", "did it change while it was being read?")
        self._record(None, self._writer.finish())

    def _remaining_blocks(self, pool: BlockPool) -> Generator[tuple[Cursor, Block[Batch]], None, None]:
        """Yield the blocks of input that this task has yet to write, each with its position.

        It passes over those that an interrupted run finished, and those known to hold only rows before the task's
        first.
        """
        is_seeking = True
        for part_index, part in itertools.islice(enumerate(self._task.parts), self._start.part, None):
            for block_index, block in enumerate(self._pass.source.blocks(part)):
                pool.check()
                if (part_index, block_index) < (self._start.part, self._start.block):
                    continue
                if is_seeking and block.rows and block.rows <= self._rows_to_drop:
                    self._rows_to_drop -= block.rows
                    continue
                is_seeking = False
                yield Cursor(part_index, block_index, 0), block

    def _read(self, cursor: Cursor, block: Block[Batch]) -> tuple[Cursor, int, Batch]:
        batch = read_as_stored(block, self._pass.source, self._pass.layout)
        if self._pass.is_last:
            batch = replace(batch, tally=batch.tally + count_nonfinite(batch.columns))
        return cursor, block.size, batch

    def _write(self, cursor: Cursor, batch: Batch) -> None:
        """Write those of a batch's rows that belong to this task, starting a new shard whenever one is full."""
        count = count_rows(batch.columns)
        open_rows = 1 if batch.unfinished else 0  # A row counts only once its last stretch has come.
        row = min(self._rows_to_drop, count)
        if row and row == count:
            self._rows_to_drop -= count - open_rows
            return
        self._rows_to_drop -= row
        stop = count if self._task.rows is None else min(count, row + self._task.rows - self._rows_written)
        while row < stop:
            rest = batch.columns if (row, stop) == (0, count) else select_rows(batch.columns, slice(row, stop))
            fitting = self._writer.room_for(rest, unfinished=batch.unfinished)
            if not fitting:
                self._record(cursor._replace(row=row), self._writer.finish())
                self._writer = self._open_shard(None)
                continue
            taken = rest if row + fitting == stop else select_rows(rest, slice(fitting))
            self._writer.append(taken, unfinished=batch.unfinished)
            self._rows_written += fitting - open_rows
            row += fitting
        if stop == count:  # A batch that two tasks share is counted by the one that has its end.
            self._ledger.add(batch.skipped, len(batch.skipped), batch.tally)

    def _open_shard(self, resume: ShardProgress | None) -> ShardWriter:
        """Return a writer for the task's next shard, which is new unless there is progress to `resume`.

        The counts of bytes and time that decide when to sync start again from here.
        """
        number, layout = len(self._receipt.shards), self._pass.layout
        if number < len(self._task.shard_rows):
            layout = replace(layout, max_rows=self._task.shard_rows[number])
        writer = self._pass.make_writer(layout, self._journal.local / f"{number:06d}", resume)
        self._synced_ahead_bytes = self._checkpoint_bytes = writer.nbytes
        self._checkpoint_time = time.monotonic()
        return writer

    def _sync_if_due(self, cursor: Cursor) -> None:
        """Save progress if a crash would now lose much work. Otherwise, flush in the background now and then.

        The flush leaves less for the next checkpoint to wait for.
        """
        written = self._writer.nbytes
        is_overdue = time.monotonic() - self._checkpoint_time >= _CHECKPOINT_SECONDS
        is_syncing = self._syncing is not None and not self._syncing.done()
        if is_overdue or written - self._checkpoint_bytes >= _CHECKPOINT_BYTES:
            self._checkpoint(cursor)
            self._checkpoint_bytes, self._checkpoint_time = written, time.monotonic()
        elif written - self._synced_ahead_bytes >= _SYNC_AHEAD_BYTES and not is_syncing:
            self._await_sync()
            self._syncing = self._background.submit(self._writer.sync_ahead)
            self._synced_ahead_bytes = written

    def _checkpoint(self, cursor: Cursor) -> None:
        """Sync the open shard and note its progress, if its writer can resume midway."""
        progress = self._writer.sync()
        if progress:
            self._record(cursor, progress)

    def _await_sync(self) -> None:
        """Wait for the sync in the background. The system reports a failed write to one sync only, perhaps that."""
        if self._syncing:
            self._syncing.result()

    def _record(self, cursor: Cursor | None, shard: Shard | ShardProgress) -> None:
        """Note a finished shard, or the progress of an open one, in the journal. With no cursor, the task is done.

        A run that resumes after a crash goes on from the last such note.
        """
        self._await_sync()
        entry: dict[str, Any] = {"cursor": cursor, "ledger": asdict(self._ledger)}
        if isinstance(shard, Shard):
            suffix = self._journal.keep({file.path.rpartition("/")[2]: file.bytes for file in shard})
            entry["shard"] = asdict(shard.with_paths(lambda path: path + suffix))
        else:
            entry["open_shard"] = asdict(shard)
        self._journal.append(entry)
        self._receipt.apply(entry)
        self._ledger = Ledger()
