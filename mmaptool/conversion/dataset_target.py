"""A dataset, or a folder of splits, as the output."""

from __future__ import annotations

import logging
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from mmaptool.conversion.appending import new_inputs
from mmaptool.conversion.options import RunOptions, WriteOptions
from mmaptool.conversion.planning import Estimate
from mmaptool.conversion.recipe import ChecksumCache, Recipe
from mmaptool.conversion.report import Conversion
from mmaptool.conversion.state import State
from mmaptool.conversion.target import (
    OutputTarget,
    Staged,
    default_shard_bytes,
    refuse_non_folder,
    refuse_overwriting,
    state_folder_in,
)
from mmaptool.errors import DamagedError, InputError, UsageError
from mmaptool.files import fs
from mmaptool.inputs.options import ReadOptions
from mmaptool.inputs.source import Source
from mmaptool.schema.widening import merge_fields
from mmaptool.store.checksum import checksum_file
from mmaptool.store.compact import compact
from mmaptool.store.integrity import check_manifest, check_size, refuse
from mmaptool.store.manifest import (
    MANIFEST_NAME,
    SPARE_MANIFEST,
    STATE_NAME,
    Manifest,
    Shard,
    datasets_in,
    folder_names,
    is_dataset,
    read_manifest,
    shard_name,
)
from mmaptool.store.schema import FieldSpec
from mmaptool.store.writer import ShardLayout, no_header, npy_header, spoilt_work
from mmaptool.units import format_count

_FORCE_HINT = "add --force to replace it, or --append to add rows"
_log = logging.getLogger(__name__)


class _Different(UsageError):
    """The output is not what this command makes."""


class DatasetTarget(OutputTarget):
    keeps_checksums = True

    def __init__(self, path: str, writing: WriteOptions, running: RunOptions) -> None:
        super().__init__(path, writing, running)
        self.root = fs.absolute(path)
        self.state_folder = state_folder_in(self.root, STATE_NAME)
        self.splits = [name for name, _ in writing.split] or [""]
        self.existing: dict[str, Manifest] = {}  # by split
        self.damaged: dict[str, DamagedError] = {}
        self._is_raw = writing.format == "raw"

    def refuse_clashes(self, inputs: Sequence[fs.PathName]) -> None:
        refuse_non_folder(self.path)
        fs.list_ahead(self.root)
        for folder in (fs.join(self.path, name) for name in self.splits):
            refuse_non_folder(folder)
            if fs.exists(manifest := fs.join(folder, MANIFEST_NAME)) and not is_dataset(folder):
                raise UsageError(f"{manifest} belongs to something else", "write elsewhere")
        if not self.running.force and self._holds_other_things():
            raise UsageError(
                f"{self.path} is not empty, and is not a dataset",
                "write elsewhere, or add --force to write beside what is there",
            )
        self._inputs = inputs

    def _holds_other_things(self) -> bool:
        visible = any(not name.startswith(".") and name != "lost+found" for name in fs.names(self.path))
        return visible and not any(is_dataset(fs.join(self.path, name)) for name in ["", *self.splits])

    def look(self) -> None:
        fs.list_ahead(self.root)
        for name in dict.fromkeys(["", *self.splits, *datasets_in(self.root)]):
            ours = name in ("", *self.splits)
            if fs.exists(fs.join(self.root, name, MANIFEST_NAME)) and is_dataset(fs.join(self.root, name)):
                try:
                    manifest = read_manifest(fs.join(self.path, name))
                except DamagedError as error:
                    self.damaged |= {name: error} if ours else {}
                    continue
                # Any other dataset that happens to lie in this folder is not ours to replace.
                if ours or name in manifest.split_names:
                    self.existing[name] = manifest
            elif ours and self._has_lost_manifest(name):
                self.damaged[name] = DamagedError(
                    f"{fs.join(self.path, name)} holds the shards of a dataset, and its manifest is missing",
                    "restore it with `mmaptool convert FOLDER -o FOLDER`, or replace the dataset with --force",
                )
        if self.running.append:
            self._look_to_append()
        else:
            refuse_overwriting(self._old_files(), self._inputs)

    def _has_lost_manifest(self, name: str) -> bool:
        with suppress(InputError, UsageError):
            spare = read_manifest(fs.join(self.root, name), SPARE_MANIFEST)
            return any(fs.exists(fs.join(self.root, name, file.path)) for file in spare.files())
        return False

    def _look_to_append(self) -> None:
        self._refuse_damage()
        if not self.existing:
            return
        if set(self.existing) != set(self.splits):
            has = f"the splits {', '.join(self.existing)}" if "" not in self.existing else "no splits"
            raise UsageError(f"{self.path} has {has}", "append with the same --split that made it")
        refuse_overwriting([fs.join(self.root, name, MANIFEST_NAME) for name in self.existing], self._inputs)
        for name in self.splits:  # appending would seal it afresh
            refuse(check_manifest(fs.join(self.path, name)))
        self.existing = {name: self.existing[name] for name in self.splits}
        self._is_raw = next(self.existing[self.splits[0]].files()).path.endswith(".bin")
        if self.writing.format not in (None, "raw" if self._is_raw else "npy"):
            raise UsageError(f"the shards of {self.path} are not {self.writing.format}", "leave out --format")

    def _refuse_damage(self) -> None:
        for error in self.damaged.values():
            raise error
        for name, manifest in self.existing.items():
            if path := _first_wrong_size(fs.join(self.path, name), manifest.shards):
                raise DamagedError(f"{path} is missing or of the wrong size", "convert again with --force")

    def _old_files(self) -> list[str]:
        """What earlier conversions wrote here, manifests first. The spare tells that where a manifest is lost."""
        manifests = dict(self.existing)
        for name in {"", *self.splits} - set(manifests):
            with suppress(InputError, UsageError):
                manifests[name] = read_manifest(fs.join(self.root, name), SPARE_MANIFEST)
        return self._files_of(manifests)

    def _files_of(self, manifests: Mapping[str, Manifest]) -> list[str]:
        files = [(name, own) for name in manifests for own in (MANIFEST_NAME, SPARE_MANIFEST)]
        files += [(name, file.path) for name, each in manifests.items() for file in each.files()]
        return [fs.join(self.root, *file) for file in files]

    def already_made(self, recipe: Recipe, cache: ChecksumCache) -> Conversion | None:
        if self.running.force or self.running.append or not (self.existing or self.damaged):
            return None
        try:
            return self._unless_different(recipe, cache)
        except (_Different, DamagedError) as difference:
            if not self.running.update:
                raise
            _log.debug("converting again, because %s", difference.cause)
            return None

    def _unless_different(self, recipe: Recipe, cache: ChecksumCache) -> Conversion | None:
        self._refuse_damage()
        for manifest in self.existing.values():
            if not (manifest.conversions and recipe.stamps):
                raise _Different(f"{self.path} already holds a dataset", _FORCE_HINT)
            made = manifest.conversions[0]
            change = recipe.changed_option(made["options"])
            recorded = compact(checksum for _, checksum in made["inputs"])
            change = change or recipe.changed_input(cache.checksums(recipe.stamps), recorded)
            if change:
                raise _Different(f"{self.path} holds a different conversion: {change}", _FORCE_HINT)
        missing = [name for name in self.splits if name not in self.existing]
        if missing and any(len(manifest.conversions) > 1 for manifest in self.existing.values()):
            lost = fs.join(self.path, missing[0])
            raise UsageError(
                f"{lost} is missing, and making it again would drop the rows appended to the others",
                "add --force to start over",
            )
        return None if missing else self._as_it_stands()

    def left_to_do(self, recipe: Recipe, reading: ReadOptions, cache: ChecksumCache) -> Recipe | Conversion:
        if not self.appending_to:
            return recipe
        inputs, new = recipe.inputs, new_inputs(recipe, next(iter(self.appending_to.values())), cache)
        if len(new) == len(inputs):
            return recipe
        if not new:
            return self._as_it_stands()
        warnings.warn(f"passing over {format_count(len(inputs) - len(new), 'input')} already there", stacklevel=1)
        return Recipe.open(new, reading, self.writing, among=inputs)

    def _as_it_stands(self) -> Conversion:
        return Conversion.of_datasets("unchanged", self.path, {name: self.existing[name] for name in self.splits})

    @property
    def appending_to(self) -> dict[str, Manifest]:
        return self.existing if self.running.append else {}

    def stored_fields(self, source: Source) -> tuple[FieldSpec, ...]:
        if not self.appending_to:
            return source.fields
        held, *others = (manifest.fields for manifest in self.appending_to.values())
        if any(other != held for other in others):
            raise UsageError(f"the splits of {self.path} have different fields", "append to each on its own")
        return merge_fields(held, source.fields, (self.path, "the input"), widen=False)

    def layout(self, fields: tuple[FieldSpec, ...], estimate: Estimate) -> ShardLayout:
        size, rows = self.writing.shard_size, self.writing.shard_rows
        # With --shard-rows alone, shards hold just that many, whatever their size.
        default_size = sys.maxsize - 1 if rows else default_shard_bytes(estimate)
        layout = ShardLayout(
            fields, no_header if self._is_raw else npy_header, size or default_size, rows or sys.maxsize
        )
        if size and (least := layout.empty_bytes + layout.row_bytes) > size:
            raise UsageError(f"a shard of {size:,} bytes cannot hold one row", f"give --shard-size {least} or more")
        return layout

    def publish(self, state: State, staged: Staged, record: Mapping[str, Any]) -> Conversion:
        moves: list[tuple[str, str]] = []
        manifests = {}
        fs.list_ahead(staged.work)
        for name, new in staged.shards.items():
            if path := _first_wrong_size(staged.work, new):
                raise spoilt_work(path)
            old = self.appending_to.get(name)
            kept = [shard for shard in old.shards if shard.rows] if old else []
            added = [shard for shard in new if shard.rows or not kept]
            named = [self._named(shard, index, staged.layout.fields) for index, shard in enumerate(added, len(kept))]
            moves += _moves(staged.work, added, fs.join(self.root, name), named)
            history = (*old.conversions, record) if old else (record,)
            manifests[name] = Manifest(staged.layout.fields, (*kept, *named), history)
            if name and not manifests[name].rows:
                warnings.warn(f"the split {name} has no rows", stacklevel=1)
        moves.sort(key=lambda move: fs.parts(fs.parent(move[1])))
        self.commit(state, staged.work, moves, {name: (each, None) for name, each in manifests.items()})
        return Conversion.of_datasets("appended" if self.appending_to else "converted", self.path, manifests)

    def commit(
        self,
        state: State,
        work: str,
        shards: Sequence[tuple[str, str]],
        manifests: Mapping[str, tuple[Manifest, bytes | None]],
    ) -> None:
        """Move the shards into place, then each split's manifest, and remove what these replace.

        A manifest that is being copied comes with its very bytes.
        """
        moves = list(shards)
        for own in (SPARE_MANIFEST, MANIFEST_NAME):
            for number, (name, (manifest, content)) in enumerate(manifests.items()):
                moves.append((fs.join(work, f"{number}-{fs.name(own)}"), fs.join(self.root, name, own)))
                with fs.creating(moves[-1][0]) as file:
                    file.writelines([content] if content else manifest.to_json())
        current = set(self._files_of({name: manifest for name, (manifest, _) in manifests.items()}))
        state.commit(
            moves, [path for path in self._old_files() if path not in current] + state.expected_besides(current)
        )

    def _named(self, shard: Shard, index: int, fields: Sequence[FieldSpec]) -> Shard:
        folders = folder_names([spec.name for spec in fields])
        suffix = ".bin" if self._is_raw else ".npy"
        files = {
            spec.name: {
                role: replace(file, path=f"{folders[spec.name]}/{shard_name(index, spec, role, file.xxh3_128, suffix)}")
                for role, file in shard.files[spec.name].items()
            }
            for spec in fields
        }
        return Shard(shard.rows, files)


def _moves(staging: str, staged: Sequence[Shard], folder: str, named: Sequence[Shard]) -> Iterator[tuple[str, str]]:
    for before, after in zip(staged, named, strict=True):
        for source, file in zip(before, after, strict=True):
            # A sound shard that is already in place stays, as a reader may have it mapped.
            target = fs.join(folder, file.path)
            if fs.is_url(target) or not (fs.is_file(target) and checksum_file(target) == file.xxh3_128):
                yield fs.join(staging, source.path), target


def _first_wrong_size(folder: fs.PathName, shards: Sequence[Shard]) -> str | None:
    problems = (check_size(fs.join(folder, file.path), file) for shard in shards for file in shard)
    return next((problem.path for problem in problems if problem), None)
