"""The output of --add, which is further fields of a dataset that exists.

The new fields are cut into files at the same rows as the dataset's shards. So no old file changes, the format stays the
same, and replacing the manifest adds the fields all at once.
"""

from __future__ import annotations

import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from mmaptool.conversion.checksums import ChecksumCache
from mmaptool.conversion.dataset_target import DatasetTarget, report_on
from mmaptool.conversion.lining_up import check_order
from mmaptool.conversion.options import RunOptions, WriteOptions
from mmaptool.conversion.publishing import refuse_spoilt_work, shard_moves, with_final_paths
from mmaptool.conversion.recipe import Recipe
from mmaptool.conversion.report import Conversion
from mmaptool.conversion.sizing import Estimate
from mmaptool.conversion.target import Staged
from mmaptool.errors import UsageError
from mmaptool.files import fs
from mmaptool.files.state import State
from mmaptool.inputs.options import ReadOptions
from mmaptool.shell import quoted
from mmaptool.store.compact import as_json, checksum_of, compact
from mmaptool.store.manifest import MANIFEST_NAME, Shard
from mmaptool.store.schema import FieldSpec
from mmaptool.store.writer import ShardLayout


class AddingTarget(DatasetTarget):
    """The output is a dataset, or a folder of splits, that keeps all its rows and gains fields."""

    def __init__(self, path: str, writing: WriteOptions, running: RunOptions) -> None:
        super().__init__(path, writing, running)
        self._identity = ""  # of this run's inputs and options, once `already_made` has worked it out

    @property
    def _keeps_old_shards(self) -> bool:
        return True

    def look(self) -> None:
        for name in self._splits:
            self._look_at(name)
        if len(self.existing) + len(self.damaged) < len(self._splits):
            raise UsageError(f"{self._path} changed as this conversion started", "run the command again")
        self._check_extendable()

    def already_made(self, recipe: Recipe, cache: ChecksumCache) -> Conversion | None:
        """Return a report if the same inputs and options have added their fields before, unless --force is given."""
        # The dataset itself is the usual input of --map. Its manifest changes with each addition, but its rows do not.
        own = {fs.resolve(fs.join(self._root, name, MANIFEST_NAME)) for name in self._splits}
        others = compact(
            stamp
            for stamp in recipe.stamps
            if fs.name(stamp.path) != MANIFEST_NAME or fs.resolve(stamp.path) not in own
        )
        checksums = cache.checksums(others)
        self._identity = checksum_of([*as_json([recipe.options]), *as_json(checksums)])
        by_split = ([addition["identity"] for addition in each.additions] for each in self.existing.values())
        is_made = all(self._identity in identities for identities in by_split)
        if is_made and not self.running.force:
            return self._as_it_stands()
        for name, manifest in self.existing.items():
            check_order(fs.join(self._path, name), manifest, recipe, others, checksums, force=self.running.force)
        return None

    def shard_rows(self) -> dict[str, list[int]]:
        return {name: [shard.rows for shard in manifest.shards] for name, manifest in self.existing.items()}

    def stored_fields(self, fields: tuple[FieldSpec, ...], reading: ReadOptions) -> tuple[FieldSpec, ...]:
        """Return the new fields, or raise if a name is taken. With --force, one that was added before is replaced."""
        for manifest in self.existing.values():
            held = {spec.name for spec in manifest.fields}
            for name in (spec.name for spec in fields if spec.name in held):
                if name not in manifest.added_names or not self.running.force:
                    hint = _hint_for_taken(name, reading, can_replace=name in manifest.added_names)
                    raise UsageError(f"{self._path} already has a field named {name!r}", hint)
        return fields

    def layout(self, fields: tuple[FieldSpec, ...], estimate: Estimate) -> ShardLayout:
        """Return shards of no bound in size, since `shard_rows` decides where each ends."""
        return replace(super().layout(fields, estimate), max_bytes=sys.maxsize)

    def publish(self, state: State, staged: Staged, record: Mapping[str, Any]) -> Conversion:
        """Put the new fields' files beside the old ones, and list them all in each split's manifest, in one commit."""
        names = [spec.name for spec in staged.layout.fields]
        addition = {"fields": names, "options": record["options"], "read_as": record["read_as"]}
        moves: list[tuple[str, str]] = []
        manifests = {}
        fs.list_ahead(staged.work)
        for split, new in staged.shards.items():
            refuse_spoilt_work(staged.work, new)
            old = self.existing[split].without_fields(names)
            fields = (*old.fields, *staged.layout.fields)
            named = [with_final_paths(shard, index, fields, self._suffix) for index, shard in enumerate(new)]
            moves += shard_moves(staged.work, new, fs.join(self._root, split), named)
            assert [shard.rows for shard in named] == self.shard_rows()[split]
            shards = tuple(
                Shard(held.rows, {**held.files, **added.files}) for held, added in zip(old.shards, named, strict=True)
            )
            earlier = old.additions
            if len(old.fields) < len(
                self.existing[split].fields
            ):  # A function may have read the field that is replaced.
                earlier = tuple({**each, "identity": ""} if "map" in each["options"] else each for each in earlier)
            additions = (*earlier, addition | {"identity": self._identity})
            manifests[split] = replace(old, fields=fields, shards=shards, additions=additions)
        self._commit_manifests(state, staged.work, moves, manifests)
        return report_on("added", self._path, manifests)


def _hint_for_taken(name: str, reading: ReadOptions, *, can_replace: bool) -> str:
    """Return how to get past a field's name that the dataset already has."""
    if reading.map:
        hint = "have the function return only new fields"
    else:
        hint = f"give the new field another name, as in {quoted('--field', f'NAME={name}')}"
    return f"{hint}, or add --force to replace the old one" if can_replace else hint
