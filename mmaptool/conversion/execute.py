"""Executing a plan: one pass over the data, or more for a shuffle or a split, which ends in finished shards."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial
from typing import Any

from mmaptool.conversion import shuffle, sizing
from mmaptool.conversion.carrying import carry_over
from mmaptool.conversion.report import Account
from mmaptool.conversion.settle import ConversionPlan
from mmaptool.conversion.sizing import Estimate
from mmaptool.conversion.steps.one_split import keep_one_split
from mmaptool.conversion.target import Staged
from mmaptool.conversion.task import Ledger, Pass, Receipt, Task, run_task
from mmaptool.conversion.workers import SizedWork, Workers, trim_heap
from mmaptool.files import fs
from mmaptool.files.journals import is_journal
from mmaptool.files.state import PASS_PREFIX
from mmaptool.inputs.dataset import shard_source
from mmaptool.inputs.source import Source
from mmaptool.schema.rows import BAD_FILES, BAD_ROWS, BLANK, FILLED, INFINITE, NAN, READ, TRUNCATED, UNKNOWN
from mmaptool.store.checksum import RunningChecksum, checksum_bytes
from mmaptool.store.extents import StoredField
from mmaptool.store.manifest import Manifest, Shard
from mmaptool.store.schema import FieldSpec
from mmaptool.store.writer import ShardLayout

TasksBySplit = Mapping[str, Sequence[Task]]  # "" stands for an output or a pass that has no splits
ShardsBySplit = dict[str, list[Shard]]

_log = logging.getLogger(__name__)


@dataclass
class WorkFolder:
    """The folder that a conversion's passes write in. It outlasts a plan, whose rows the next one may take over."""

    path: str
    last_pass: Pass | None = None


def execute(plan: ConversionPlan, work: WorkFolder, workers: Workers, side_work: Sequence[SizedWork[Any]]) -> Staged:
    """Write a plan's shards in the work folder, or raise a `Contradiction` if some rows do not fit the plan.

    `side_work` reads the inputs too, so it is spread through the first pass, to share that pass's cached pages.
    """
    execution = _Execution(plan, work, workers, side_work)
    shards: ShardsBySplit = {}
    for name, share in plan.named_shares.items():
        source = replace(plan.source, parts=[part for part in plan.source.parts if part.split == name])
        shards |= execution.write(source, plan.estimate.scaled(share), name)
    if not plan.named_shares:
        shards = execution.write(plan.source, plan.estimate)
    ledger = execution.ledger
    return Staged(work.path, plan.layout, shards, ledger.count, ledger.first, _account(plan, ledger, shards))


class _Execution:
    """It runs the passes of one plan. Each pass but the last writes scratch shards, which the next one reads."""

    def __init__(
        self, plan: ConversionPlan, work: WorkFolder, workers: Workers, side_work: Sequence[SizedWork[Any]]
    ) -> None:
        self._plan, self._work, self._workers, self._side_work = plan, work, workers, side_work
        self._scratch_folder: str | None = None  # of the last pass that wrote scratch shards
        self._named_split = ""
        self.ledger = Ledger()

    def write(self, source: Source, estimate: Estimate, named_split: str = "") -> ShardsBySplit:
        """Write the source's rows as the output's shards, and return those by split.

        A shuffle, or a split of rows that are not yet counted, first writes them all to scratch shards. With --split
        auto, this is called once for each `named_split`, with only that split's inputs.
        """
        plan, activity = self._plan, "Converting"
        self._scratch_folder, self._named_split = None, named_split
        if plan.needs_scratch and (source.parts or not named_split):
            source = self._shuffle(source, estimate) if plan.writing.shuffle else self._count(source, estimate)
            estimate, activity = sizing.measure_scratch(source.parts, plan.layout), "Writing shards"

        if plan.shard_rows:
            sizing.refuse_other_length(source.parts, plan.shard_rows[named_split], named_split)
            tasks = {named_split: sizing.cut_to_match(source.parts, plan.shard_rows[named_split], estimate)}
            shards = self._run(activity, Pass(source, plan.layout, is_last=True), tasks)
        elif plan.keeps_groups:
            shards = self._write_by_group(source, estimate)
        elif plan.writing.split and not named_split:
            ranges = sizing.split_rows(sizing.known_rows(source.parts) or 0, plan.writing.split, plan.rows_held)
            tasks = {
                name: sizing.cut_by_rows(source.parts, rows, plan.layout, estimate, f"{name}-")
                for name, rows in ranges.items()
            }
            shards = self._run(activity, Pass(source, plan.layout, is_last=True), tasks)
        else:
            tasks = {named_split: sizing.cut_into_tasks(source.parts, plan.layout, estimate)}
            shards = self._run(activity, Pass(source, plan.layout, is_last=True), tasks)
        self._drop_scratch()
        return shards

    def _write_by_group(self, source: Source, estimate: Estimate) -> ShardsBySplit:
        """Write the splits of --split-by, where rows that share a value must stay together.

        A split is then no range of rows, so each takes a pass over them all and keeps its own.
        """
        layout, shares = self._plan.layout, dict(self._plan.writing.split)
        shards: ShardsBySplit = {}
        for index, (name, share) in enumerate(shares.items()):
            own = keep_one_split(source, list(shares.values()), index)
            tasks = sizing.cut_into_tasks(own.parts, layout, estimate.scaled(float(Fraction(share))))
            shards |= self._run(f"Writing {name}", Pass(own, layout, is_last=True), {name: tasks})
        return shards

    def _count(self, source: Source, estimate: Estimate) -> Source:
        """Write all the rows to scratch, and return them from there. A split needs to know how many there are."""
        layout = replace(self._plan.scratch_layout, max_bytes=sizing.default_shard_bytes(estimate))
        return shard_source(self._run_to_scratch("Converting", Pass(source, layout), estimate))

    def _shuffle(self, source: Source, estimate: Estimate) -> Source:
        """Return the source's rows in random order, by way of the disk, since they may not fit in memory.

        As in an external sort, they are written as shuffled runs, which are merged until one merge is left. That last
        merge happens as the returned source is read.
        """
        seed, scratch_layout = self._plan.writing.seed, self._plan.scratch_layout
        run_layout = replace(scratch_layout, max_bytes=shuffle.RUN_BYTES, max_rows=shuffle.RUN_ROWS)
        first_pass = Pass(
            source, run_layout, partial(shuffle.RunWriter, seed), shuffle.shuffling_memory(run_layout.fields)
        )
        stored = self._run_to_scratch("Converting", first_pass, estimate)
        runs = [segment.rows for segment in stored[0].segments]
        layout = replace(scratch_layout, max_bytes=sizing.default_shard_bytes(estimate))
        for level in itertools.count(1):
            merge = shuffle.Merge(stored, runs, seed, level)
            source, runs = merge.source(), merge.merged_runs
            if len(runs) == 1:
                break
            estimate = sizing.measure_scratch(source.parts, layout)
            stored = self._run_to_scratch("Shuffling", Pass(source, layout), estimate)
        return source

    def _run_to_scratch(self, activity: str, this_pass: Pass, estimate: Estimate) -> list[StoredField]:
        """Write the rows to temporary shards, for the next pass of a shuffle or split to read, and return where they
        lie.

        The temporary shards of the pass before are deleted, to bound the disk that is used.
        """
        tasks = {"": sizing.cut_into_tasks(this_pass.source.parts, this_pass.layout, estimate)}
        shards = self._run(activity, this_pass, tasks)[""]
        self._drop_scratch()
        self._scratch_folder = self._folder_for(this_pass.layout, tasks)
        trim_heap()  # The next pass has blocks of other sizes.
        return Manifest(this_pass.layout.fields, tuple(shards)).locate(self._work.path)

    def _run(self, activity: str, this_pass: Pass, tasks: TasksBySplit) -> ShardsBySplit:
        """Run one pass over the data on the workers, and return its shards by split, with paths from the work folder.

        `activity` labels the progress bar. The first pass also hashes the inputs, while their pages are cached.
        """
        storage = fs.storage_of(self._work.path)
        this_pass = replace(
            this_pass,
            source=replace(this_pass.source, parts=()),  # Each task carries its own, so a cluster is not sent them all.
            layout=replace(this_pass.layout, durable=storage.is_local),
            folder=self._folder_for(this_pass.layout, tasks),
        )
        fs.make_folder(this_pass.folder)
        self._take_over_narrower_rows(this_pass, tasks)
        self._work.last_pass = this_pass

        all_tasks = [task for own in tasks.values() for task in own]
        work = _interleave([(partial(run_task, this_pass, task), task.size) for task in all_tasks], self._side_work)
        # The input's libraries stay loaded through the later passes, so the base memory is that of the first.
        per_job = this_pass.source.memory.per_job + this_pass.writer_memory + storage.write_memory
        memory = self._plan.source.memory._replace(per_job=per_job)
        alone = any(part.alone for task in all_tasks for part in task.parts)
        with closing(self._workers.run(activity, work, memory, alone=alone)) as running:
            receipts = iter([result for result in running if isinstance(result, Receipt)])
        fs.refresh(self._work.path)
        self._side_work = ()
        return {
            name: self._collect(list(itertools.islice(receipts, len(own))), this_pass) for name, own in tasks.items()
        }

    def _take_over_narrower_rows(self, this_pass: Pass, tasks: TasksBySplit) -> None:
        """Reuse the last attempt's shards if it failed only because a field of integers turned out to hold floats.

        Rewriting that field is quicker than reading the input again.
        """
        earlier = self._work.last_pass
        if earlier is None or earlier.folder == this_pass.folder:
            return
        if earlier.folder == self._folder_for(replace(this_pass.layout, fields=earlier.layout.fields), tasks):
            _log.debug("the rows written so far are widened")
            carry_over(earlier, this_pass)

    def _folder_for(self, layout: ShardLayout, tasks: TasksBySplit) -> str:
        """Return the folder that a pass writes in, named by a hash of all that decides its shards.

        So a resumed run finds its earlier work there, and a run with another plan never does.
        """
        scratch = fs.name(self._scratch_folder) if self._scratch_folder else None
        all_tasks = (task for own in tasks.values() for task in own)
        cuts = [(task.name, task.size, task.skip, task.rows, len(task.parts), *task.shard_rows) for task in all_tasks]
        fields = [_identity(spec) for spec in layout.fields]
        description = repr((fields, layout.max_bytes, layout.max_rows, scratch, self._named_split, list(tasks), cuts))
        return fs.join(self._work.path, PASS_PREFIX + checksum_bytes(description.encode(errors="replace"))[:12])

    def _drop_scratch(self) -> None:
        """Free the disk that a finished pass took. Its journals stay, so that a resumed run plans the same."""
        folder = self._scratch_folder
        if folder:
            paths = [fs.join(folder, path) for path in fs.sizes_under(folder) if not is_journal(path)]
            list(fs.ask_each(fs.remove, paths, folder))

    def _collect(self, receipts: Sequence[Receipt], this_pass: Pass) -> list[Shard]:
        """Return the shards that some tasks wrote, and add their counts of read and skipped rows to the run's totals.

        Empty shards are dropped, unless all are empty: even a dataset with no rows has one shard.
        """
        for receipt in receipts:
            self.ledger.add(receipt.ledger.first, receipt.ledger.count, receipt.ledger.tally)
        shards = [shard for receipt in receipts for shard in receipt.shards]
        shards = [shard for shard in shards if shard.rows] or shards[:1]
        return [shard.with_paths(lambda path: f"{fs.name(this_pass.folder)}/{path}") for shard in shards]


def _identity(spec: FieldSpec) -> tuple[FieldSpec, str]:
    """Return a short form of a field, to hash into the name of a pass's folder.

    A checksum stands for its categories, whose names may take many MiB.
    """
    digest = RunningChecksum()
    for name in spec.categories or ():
        digest.update(repr(name).encode(errors="replace"))
    return replace(spec, categories=None), digest.hexdigest()


def _interleave(main: Sequence[SizedWork[Any]], side: Sequence[SizedWork[Any]]) -> list[SizedWork[Any]]:
    """Mix two lists of work evenly, each in its own order. Only `main` keeps its sizes, and so counts as progress.

    So an input is hashed, as `side` work, at about the time that it is converted, and is read from disk once.
    """
    by_share = [(index / len(main), (work, size)) for index, (work, size) in enumerate(main)]
    by_share += [(index / len(side), (work, 0)) for index, (work, _) in enumerate(side)]
    return [sized for _, sized in sorted(by_share, key=lambda entry: entry[0])]


def _account(plan: ConversionPlan, ledger: Ledger, shards: ShardsBySplit) -> Account:
    """Return how many rows were read, written, skipped and filled, so that the user can see that none went missing."""
    written = [shard for own in shards.values() for shard in own]
    token_counts = [
        shard.files[spec.name]["values"].data_bytes // spec.dtype.itemsize
        for spec in plan.layout.fields
        if spec.tokenizer
        for shard in written
    ]

    def counts_by_name(prefix: str) -> dict[str, int]:
        return {key.removeprefix(prefix): count for key, count in ledger.tally.items() if key.startswith(prefix)}

    return Account(
        rows_read=ledger.tally.get(READ, 0),
        rows_written=sum(shard.rows for shard in written),
        blank_rows=ledger.tally.get(BLANK, 0),
        bad_rows=ledger.tally.get(BAD_ROWS, 0),
        bad_files=ledger.tally.get(BAD_FILES, 0),
        columns_left_out=list(plan.source.columns_left_out),
        cells_filled=counts_by_name(FILLED),
        unknown_categories=counts_by_name(UNKNOWN),
        rows_truncated=counts_by_name(TRUNCATED),
        nan_values=counts_by_name(NAN),
        infinite_values=counts_by_name(INFINITE),
        tokens=sum(token_counts) if token_counts else None,
    )
