"""From a settled source to finished shards: one pass over the data, or more for a shuffle or split."""

from __future__ import annotations

import itertools
import logging
import math
import warnings
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from fractions import Fraction
from functools import partial
from typing import Any

from mmaptool.conversion import planning, shuffle
from mmaptool.conversion.carrying import carry_over
from mmaptool.conversion.heap import trim_heap
from mmaptool.conversion.planning import Estimate
from mmaptool.conversion.report import Account, Conversion, DiskRoom, Skips
from mmaptool.conversion.target import OutputTarget, Staged, default_shard_bytes
from mmaptool.conversion.unit import Receipt, Stage, Unit, run_unit
from mmaptool.conversion.unit_folder import UPLOAD_MEMORY, is_journal
from mmaptool.conversion.workers import MemoryNeed, Work, Workers
from mmaptool.files import fs
from mmaptool.inputs.dataset import ShardSource
from mmaptool.inputs.source import Part, Source, survey_here
from mmaptool.inputs.splits import OneSplit
from mmaptool.schema import rows as counted
from mmaptool.schema.picks import GROUP
from mmaptool.store.checksum import RunningChecksum, checksum_bytes
from mmaptool.store.extents import StoredField
from mmaptool.store.manifest import Manifest, Shard
from mmaptool.store.schema import FieldSpec
from mmaptool.store.writer import ShardLayout, no_header
from mmaptool.units import parse_dtype

# An estimate from a sample may be well off, so it refuses a conversion only when the disk is clearly too small.
_ESTIMATE_TRUST = 0.75
_log = logging.getLogger(__name__)


class Passes:
    def __init__(self, source: Source, target: OutputTarget, workers: Workers, *, thorough: bool) -> None:
        self._source, self._target, self._workers, self._writing = source, target, workers, target.writing
        self._parts = source.settle(partial(workers.survey, source), thorough=thorough)
        asked = source.options.dtype
        if asked and not any(spec.is_numeric or spec.dtype == parse_dtype(asked) for spec in source.fields):
            warnings.warn("--dtype has no effect, since no field is plain numbers", stacklevel=1)
        is_ordered = not (self._writing.shuffle or source.options.split_by or self._writing.is_split_by_name)
        if self._writing.split and is_ordered and "labels" in source.recipe():
            warnings.warn("--split cuts the files in order, which may be class by class; add --shuffle", stacklevel=1)
        stored = target.stored_fields(OneSplit(source, (), 0))
        groups = [spec for spec in source.fields if spec.name == GROUP]
        self._scratch_layout = ShardLayout((*stored, *groups), no_header, checksums=False)
        self._estimate = planning.estimate_output(source, self._parts, self._scratch_layout)
        self._layout = target.layout(stored, self._estimate)
        needs_count = (
            self._writing.split and not self._writing.is_split_by_name and planning.known_rows(self._parts) is None
        )
        self._needs_scratch = bool(self._writing.shuffle or needs_count or groups)
        _log.debug("%d parts, %s, shards of up to %d bytes", len(self._parts), self._estimate, self._layout.max_bytes)
        self.skips = Skips()

    def forecast(self, already_written: int = 0) -> Conversion:
        """The output that is to be expected, and whether the disk holds it."""
        estimate, layout = self._estimate, self._layout
        splits = {
            name: range(round(estimate.rows * share)) for name, share in self._named_shares().items()
        } or self._split(estimate.rows)
        shard_rows = layout.rows_per_shard(estimate.row_bytes)
        shards = sum(max(1, math.ceil(len(rows) / shard_rows)) for rows in splits.values())
        size = estimate.nbytes + shards * layout.empty_bytes
        needed = max(0, size * max(self._target.copies, 1 + self._needs_scratch) - already_written)
        needed, free = self._target.local_disk(needed, size // shards)
        disk = DiskRoom(needed, free, free >= needed * (1 if estimate.exact else _ESTIMATE_TRUST))
        rows = {name: len(rows) for name, rows in splits.items() if name}
        path = self._target.path
        return Conversion("planned", path, layout.fields, estimate.rows, size, shards, rows, estimate.exact, disk=disk)

    def write(self, work: str, side_work: Sequence[tuple[Work[Any], int]], begun: list[Stage]) -> Staged:
        """`side_work` reads the inputs too, so it is spread through the first pass, to share its cached pages.

        Each pass is added to `begun`, whose last may be that of an earlier attempt, with narrower fields.
        """
        self._work, self._side_work, self._begun = work, side_work, begun
        if not self._writing.is_split_by_name:
            return Staged(work, self._layout, self._write(self._parts, self._estimate))
        shards = {}
        for name, share in self._named_shares().items():
            parts = [part for part in self._parts if part.split == name]
            shards[name] = self._write(parts, self._estimate.scaled(share), name)[name]
        return Staged(work, self._layout, shards)

    def account(self, staged: Staged) -> Account:
        tally, shards = self.skips.tally, [shard for own in staged.shards.values() for shard in own]
        tokens = [
            shard.files[spec.name]["values"].data_bytes // spec.dtype.itemsize
            for spec in self._layout.fields
            if spec.tokenizer
            for shard in shards
        ]

        def by_name(prefix: str) -> dict[str, int]:
            return {key.removeprefix(prefix): count for key, count in tally.items() if key.startswith(prefix)}

        return Account(
            rows_read=tally.get(counted.READ, 0),
            rows_written=sum(shard.rows for shard in shards),
            blank_rows=tally.get(counted.BLANK, 0),
            bad_rows=tally.get(counted.BAD_ROWS, 0),
            bad_files=tally.get(counted.BAD_FILES, 0),
            columns_left_out=list(self._source.columns_left_out()),
            cells_filled=by_name(counted.FILLED),
            unknown_categories=by_name(counted.UNKNOWN),
            tokens=sum(tokens) if tokens else None,
        )

    def _named_shares(self) -> dict[str, float]:
        """For --split auto: each split's share of the rows or, where those are unknown, of the bytes."""
        is_known = planning.known_rows(self._parts) is not None
        amounts = {name: 0 for name, _ in self._writing.split if self._writing.is_split_by_name}
        for part in self._parts if amounts else ():
            amounts[part.split] += (part.rows or 0) if is_known else part.size
        return {name: amount / max(1, sum(amounts.values())) for name, amount in amounts.items()}

    def _write(self, parts: list[Part], estimate: Estimate, label: str = "") -> dict[str, list[Shard]]:
        """The parts of all splits or, with a `label`, of that one."""
        source, activity = self._source, "Converting"
        self._scratch: str | None = None
        self._label = label
        if self._needs_scratch and (parts or not label):
            source, parts = (self._shuffled if self._writing.shuffle else self._counted)(parts, estimate)
            estimate, activity = planning.measure_scratch(parts, self._layout), "Writing shards"
        if self._source.options.split_by:
            shards = self._write_groups(source, parts, estimate)
        else:
            units = {label: self._cut(parts, self._layout, estimate)} if label else self._cut_in_order(parts, estimate)
            shards = self._run(activity, Stage(source, self._layout, self._work), units)[1]
        self._drop_scratch()
        return shards

    def _write_groups(self, source: Source, parts: list[Part], estimate: Estimate) -> dict[str, list[Shard]]:
        """Each split takes its own rows from a pass over them all."""
        shares, shards = dict(self._writing.split), dict[str, list[Shard]]()
        for place, (name, share) in enumerate(shares.items()):
            stage = Stage(OneSplit(source, list(shares.values()), place), self._layout, self._work)
            units = self._cut(OneSplit.parts(parts), self._layout, estimate.scaled(float(Fraction(share))))
            shards |= self._run(f"Writing {name}", stage, {name: units})[1]
        return shards

    def _counted(self, parts: list[Part], estimate: Estimate) -> tuple[Source, list[Part]]:
        """A split needs the number of rows, which only converting them tells."""
        layout = replace(self._scratch_layout, max_bytes=default_shard_bytes(estimate))
        source = ShardSource(
            self._run_to_scratch("Converting", Stage(self._source, layout, self._work), parts, estimate)
        )
        return source, source.settle(survey_here, thorough=True)

    def _shuffled(self, parts: list[Part], estimate: Estimate) -> tuple[Source, list[Part]]:
        seed = self._writing.seed
        run_layout = replace(self._scratch_layout, max_bytes=shuffle.RUN_BYTES, max_rows=shuffle.RUN_ROWS)
        memory = shuffle.shuffling_memory(run_layout.fields)
        stage = Stage(self._source, run_layout, self._work, partial(shuffle.RunWriter, seed), memory)
        stored = self._run_to_scratch("Converting", stage, parts, estimate)
        runs = [segment.rows for segment in stored[0].segments]
        layout = replace(self._scratch_layout, max_bytes=default_shard_bytes(estimate))
        for level in itertools.count(1):
            source = shuffle.MergeSource(stored, runs, seed, level)
            parts, runs = source.settle(survey_here, thorough=True), source.merged_runs
            if len(runs) == 1:
                break
            estimate = planning.measure_scratch(parts, layout)
            stored = self._run_to_scratch("Shuffling", Stage(source, layout, self._work), parts, estimate)
        return source, parts

    def _run_to_scratch(self, activity: str, stage: Stage, parts: list[Part], estimate: Estimate) -> list[StoredField]:
        folder, shards = self._run(activity, stage, {"": self._cut(parts, stage.layout, estimate)})
        self._drop_scratch()
        self._scratch = folder
        trim_heap()  # the next pass has blocks of other sizes
        return Manifest(stage.layout.fields, tuple(shards[""])).locate(self._work)

    def _split(self, rows: int) -> dict[str, range]:
        shares = dict(self._writing.split) or {"": "1"}
        return dict(zip(shares, planning.split_rows(rows, list(shares.values())), strict=True))

    def _cut(self, parts: list[Part], layout: ShardLayout, estimate: Estimate) -> list[Unit]:
        rows = planning.known_rows(parts)
        if rows is None:
            return planning.cut_by_size(parts, layout, estimate)
        return planning.cut_by_rows(parts, range(rows), layout, estimate, "")

    def _cut_in_order(self, parts: list[Part], estimate: Estimate) -> dict[str, list[Unit]]:
        if not self._writing.split:
            return {"": self._cut(parts, self._layout, estimate)}
        ranges = self._split(planning.known_rows(parts) or 0)
        return {
            name: planning.cut_by_rows(parts, own, self._layout, estimate, f"{name}-") for name, own in ranges.items()
        }

    def _folder_for(self, layout: ShardLayout, units: dict[str, list[Unit]]) -> str:
        """Named after the plan, so that no receipt is ever taken for that of another cut."""
        fields = [_identity(spec) for spec in layout.fields]
        plan = repr((fields, layout.max_bytes, layout.max_rows, self._scratch and fs.name(self._scratch)))
        plan += repr((self._label, *units))
        plan += "".join(repr((unit.name, unit.size, unit.skip, unit.rows, len(unit.parts))) for unit in _flat(units))
        return fs.join(self._work, f"pass-{checksum_bytes(plan.encode(errors='replace'))[:12]}")

    def _run(self, activity: str, stage: Stage, units: dict[str, list[Unit]]) -> tuple[str, dict[str, list[Shard]]]:
        stage = replace(stage, folder=self._folder_for(stage.layout, units))
        fs.make_folder(stage.folder)
        for earlier in self._begun[-1:]:
            as_it_was = replace(stage.layout, fields=earlier.layout.fields)
            if stage.folder != earlier.folder == self._folder_for(as_it_was, units):
                _log.debug("the rows written so far are widened")
                carry_over(earlier, stage)
        self._begun.append(stage)
        if fs.is_url(stage.folder):
            layout = replace(stage.layout, durable=False)
            stage = replace(stage, layout=layout, writer_memory=stage.writer_memory + UPLOAD_MEMORY)
        work = _interleave([(partial(run_unit, stage, unit), unit.size) for unit in _flat(units)], self._side_work)
        parts = (part for unit in _flat(units) for part in unit.parts)
        # The input's libraries stay loaded through the later passes.
        need = MemoryNeed.of(stage.source, parts, extra=stage.writer_memory)._replace(base=self._source.base_memory)
        with closing(self._workers.run(activity, work, need)) as running:
            results = list(running)
        fs.refresh(self._work)
        self._side_work = ()
        receipts = (result for result in results if isinstance(result, Receipt))
        shards = {name: self._collect(list(itertools.islice(receipts, len(own)))) for name, own in units.items()}
        return stage.folder, {
            name: [_within(fs.name(stage.folder), each) for each in own] for name, own in shards.items()
        }

    def _drop_scratch(self) -> None:
        """Free the disk that a finished pass took. Its journals stay, so that a resumed run plans the same."""
        if folder := self._scratch:
            paths = [fs.join(folder, path) for path in fs.sizes_under(folder) if not is_journal(path)]
            list(fs.ask_each(fs.remove, paths, folder))

    def _collect(self, receipts: Sequence[Receipt]) -> list[Shard]:
        for receipt in receipts:
            self.skips.add(receipt.skips.first, receipt.skips.count, receipt.skips.tally)
        shards = [shard for receipt in receipts for shard in receipt.shards]
        return [shard for shard in shards if shard.rows] or shards[:1]


def _identity(spec: FieldSpec) -> tuple[FieldSpec, str]:
    """With a checksum for the categories, whose names may take many MiB."""
    digest = RunningChecksum()
    for name in spec.categories or ():
        digest.update(repr(name).encode(errors="replace"))
    return replace(spec, categories=None), digest.hexdigest()


def _flat(units: dict[str, list[Unit]]) -> list[Unit]:
    return [unit for own in units.values() for unit in own]


def _interleave(
    main: Sequence[tuple[Work[Any], int]], side: Sequence[tuple[Work[Any], int]]
) -> list[tuple[Work[Any], int]]:
    """Both in their own order, evenly mixed. Only `main` counts towards progress."""
    placed = [(index / len(main), 0, pair) for index, pair in enumerate(main)]
    placed += [(index / len(side), 1, (work, 0)) for index, (work, _) in enumerate(side)]
    return [pair for *_, pair in sorted(placed, key=lambda entry: entry[:2])]


def _within(folder: str, shard: Shard) -> Shard:
    """With paths from the work folder, in which the pass has its own."""
    files = {
        name: {role: replace(file, path=f"{folder}/{file.path}") for role, file in roles.items()}
        for name, roles in shard.files.items()
    }
    return Shard(shard.rows, files)
