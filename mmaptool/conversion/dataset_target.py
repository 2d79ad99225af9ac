"""Writing a dataset, or a folder of splits, as the output."""

from __future__ import annotations

import logging
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any

from mmaptool.conversion.checksums import ChecksumCache
from mmaptool.conversion.options import AUTO, RunOptions, WriteOptions
from mmaptool.conversion.precedent import changed_rule
from mmaptool.conversion.publishing import (
    first_wrong_size,
    keep_modes,
    placeholder_moves,
    refuse_spoilt_work,
    shard_moves,
    with_final_paths,
)
from mmaptool.conversion.recipe import Recipe
from mmaptool.conversion.report import Conversion, Outcome
from mmaptool.conversion.sizing import Estimate, default_shard_bytes
from mmaptool.conversion.target import FirstRows, OutputTarget, Staged
from mmaptool.errors import DamagedError, InputError, MmaptoolError, UsageError
from mmaptool.files import fs
from mmaptool.files.outputs import Output, refuse_non_folder, refuse_overwriting
from mmaptool.files.state import State
from mmaptool.inputs.options import ReadOptions
from mmaptool.schema.widening import merge_fields
from mmaptool.shell import quoted, quoted_path
from mmaptool.store.compact import compact
from mmaptool.store.integrity import check_manifest, refuse
from mmaptool.store.manifest import (
    MANIFEST_NAME,
    SHARD_NAME,
    SPARE_MANIFEST,
    STATE_NAME,
    Manifest,
    datasets_in,
    is_dataset,
    read_manifest,
)
from mmaptool.store.schema import FieldSpec
from mmaptool.store.writer import ShardLayout, no_header, npy_header
from mmaptool.units import format_count

_FORCE_HINT = "add --force to replace it, or --append to add rows"

_log = logging.getLogger(__name__)


class _Different(UsageError):
    """The output is not what this command makes."""


class DatasetTarget(OutputTarget):
    """The output is a dataset, or a folder with a dataset for each split. The name "" stands for having no splits."""

    keeps_checksums = True

    def __init__(self, path: str, writing: WriteOptions, running: RunOptions) -> None:
        """Note where the dataset goes. What is there already is not read until `look`, which runs under the lock."""
        self._path, self._root = path, fs.absolute(path)
        self.output = Output.at(path, self._root, STATE_NAME)
        self._writing, self.running = writing, running
        self._splits = [name for name, _ in writing.split] or [""]
        self._is_raw = writing.format == "raw"
        self._input_files: Sequence[fs.PathName] = ()
        self.existing: dict[str, Manifest] = {}  # by split
        self.damaged: dict[str, DamagedError] = {}

    def refuse_clashes(self, inputs: Sequence[fs.PathName]) -> None:
        """Raise if the output's path holds anything but a dataset, so that a mistyped -o harms no one's files."""
        refuse_non_folder(self._path)
        fs.list_ahead(self._root)
        for name in self._splits:
            folder, manifest = fs.join(self._path, name), fs.join(self._path, name, MANIFEST_NAME)
            refuse_non_folder(folder)
            if fs.exists(manifest) and not is_dataset(folder):
                raise UsageError(f"{manifest} belongs to something else", "write elsewhere")
        if not self.running.force and self._holds_other_things():
            raise UsageError(
                f"{self._path} is not empty, and is not a dataset",
                "write elsewhere, or add --force to write beside what is there",
            )
        self._input_files = inputs  # `look` compares them with the old shards, once those are known.

    def _holds_other_things(self) -> bool:
        """Return whether the folder has visible files, and no sign that a conversion made it."""
        has_files = any(not name.startswith(".") and name != "lost+found" for name in fs.names(self._path))
        return has_files and not any(is_dataset(fs.join(self._path, name)) for name in ["", *self._splits])

    @contextmanager
    def locked(self) -> Iterator[State]:
        """Keep other writers out of the output and out of each split, since one can be written alone, as OUT/train."""
        with self.output.hold(SHARD_NAME) as state, ExitStack() as split_locks:
            parent = Output.at(fs.parent(self._path), fs.parent(self._root), STATE_NAME)
            if parent.has_unfinished_commit(self.output):
                with parent.hold(SHARD_NAME):  # This finishes the commit of all the splits, of which this is one.
                    pass
            # In a bucket a lock takes several requests, so only those that exist are locked there.
            wanted = self._splits if self.output.storage.is_local else []
            for name in filter(None, dict.fromkeys([*wanted, *self._splits_there()])):
                split = Output.at(fs.join(self._path, name), fs.join(self._root, name), STATE_NAME)
                split_locks.callback(split.remove_if_empty)
                split_locks.enter_context(split.hold(SHARD_NAME))
            yield state

    def _splits_there(self) -> Iterator[str]:
        """Yield the names of the splits already in the output's folder that this run may replace, and so must lock."""
        for name in datasets_in(self._root):
            with suppress(MmaptoolError):
                if name in self._splits or name in read_manifest(fs.join(self._root, name)).split_names:
                    yield name

    def look(self) -> None:
        """Read the manifests already at the output, and raise if appending to them or replacing them is unsafe."""
        fs.list_ahead(self._root)
        for name in dict.fromkeys(["", *self._splits, *datasets_in(self._root)]):
            self._look_at(name)
        if self.running.append:
            self._check_appendable()
        else:
            refuse_overwriting(self._old_files(), self._input_files)

    def _look_at(self, name: str) -> None:
        """Read the manifest of the split `name`, and note it in `existing` or `damaged` if this run would replace it.

        Those two decide later whether the output is up to date, and which old files to remove.
        """
        is_target = name in ("", *self._splits)
        folder = fs.join(self._path, name)
        if fs.exists(fs.join(folder, MANIFEST_NAME)) and is_dataset(folder):
            try:
                manifest = read_manifest(folder)
            except DamagedError as error:
                if is_target:
                    self.damaged[name] = error
                return
            # A split of an earlier run is replaced too, but not a dataset that only happens to lie here.
            if is_target or name in manifest.split_names:
                self.existing[name] = manifest
        elif is_target and self._has_lost_manifest(name):
            self.damaged[name] = DamagedError(
                f"{folder} holds the shards of a dataset, and its manifest is missing",
                f"restore it with `mmaptool convert {quoted_path(folder)} -o {quoted(folder)}`, "
                "or replace the dataset with --force",
            )

    def _spare_manifest(self, name: str) -> Manifest | None:
        """Return the copy of a split's manifest that lies in its state folder, if that is there and sound.

        It tells which shards are ours when the manifest itself is lost or damaged.
        """
        if fs.exists(fs.join(self._root, name, SPARE_MANIFEST)):
            with suppress(InputError, UsageError):
                return read_manifest(fs.join(self._root, name), SPARE_MANIFEST)
        return None

    def _has_lost_manifest(self, name: str) -> bool:
        """Return whether a split that has no manifest still has some of the shards that its spare one lists."""
        spare = self._spare_manifest(name)
        return spare is not None and any(fs.exists(fs.join(self._root, name, file.path)) for file in spare.files())

    def _check_appendable(self) -> None:
        """Raise unless --append can add to the dataset, which must be undamaged and have this command's splits."""
        if self.damaged:
            raise next(iter(self.damaged.values()))
        if not self.existing:
            return
        if set(self.existing) != set(self._splits):
            has = "no splits" if "" in self.existing else f"the splits {', '.join(self.existing)}"
            hint = _how_it_was_split(next(iter(self.existing.values())))
            if self._writing.is_split_by_name and "" not in self.existing:
                hint = "convert a new split on its own, into a folder beside the others and with --like one of them"
            raise UsageError(f"{self._path} has {has}", hint)
        refuse_overwriting([fs.join(self._root, name, MANIFEST_NAME) for name in self.existing], self._input_files)
        self._check_extendable()

    def _check_extendable(self) -> None:
        """Raise unless the splits are sound enough to gain rows or fields, and note whether their shards are raw."""
        self._refuse_damage()
        for name in self._splits:  # An altered manifest would get a fresh checksum.
            refuse(check_manifest(fs.join(self._path, name)))
        self.existing = {name: self.existing[name] for name in self._splits}
        self._is_raw = next(self.existing[self._splits[0]].files()).path.endswith(".bin")
        if self._writing.format not in (None, "raw" if self._is_raw else "npy"):
            raise UsageError(f"the shards of {self._path} are not {self._writing.format}", "leave out --format")

    def _refuse_damage(self) -> None:
        """Raise if a manifest is damaged, or lists a shard that is missing or of the wrong size.

        A damaged dataset must be neither appended to nor called up to date.
        """
        if self.damaged:
            raise next(iter(self.damaged.values()))
        for name, manifest in self.existing.items():
            path = first_wrong_size(fs.join(self._path, name), manifest.shards)
            if path:
                raise DamagedError(f"{path} is missing or of the wrong size", "convert again with --force")

    def _old_files(self) -> list[str]:
        """Return the files that earlier conversions wrote here, which are the only ones that this one may delete.

        Where a manifest is lost, its spare copy lists them.
        """
        manifests = dict(self.existing)
        for name in {"", *self._splits} - set(manifests):
            spare = self._spare_manifest(name)
            if spare:
                manifests[name] = spare
        return self._files_of(manifests)

    def _files_of(self, manifests: Mapping[str, Manifest]) -> list[str]:
        """Return the paths of some splits' files. The manifests come first, so that they are removed first."""
        files = [(name, own) for name in manifests for own in (MANIFEST_NAME, SPARE_MANIFEST)]
        files += [(name, file.path) for name, manifest in manifests.items() for file in manifest.files()]
        return [fs.join(self._root, *file) for file in files]

    def already_made(self, recipe: Recipe, cache: ChecksumCache) -> Conversion | None:
        """Return a report if the output is already what this recipe makes, or None if there is converting to do.

        So running a command again costs little. Raise if the output holds something else, unless --force or --update
        allows it to be replaced.
        """
        replaces_anyway = self.running.force and not self.running.update
        if replaces_anyway or self.running.append or not (self.existing or self.damaged):
            return None
        try:
            self._refuse_different(recipe, cache)
        except (_Different, DamagedError) as difference:
            if not self.running.update:
                raise
            _log.debug("converting again, because %s", difference.cause)
            if not self.running.force:
                from mmaptool.conversion.losses import refuse_dropping_rows

                spares = filter(None, map(self._spare_manifest, self.damaged))
                for manifest in [*self.existing.values(), *spares]:
                    refuse_dropping_rows(self._path, manifest, recipe, cache)
            return None
        missing = [name for name in self._splits if name not in self.existing]
        if (
            missing
            and not self.running.force
            and any(len(manifest.conversions) > 1 or manifest.additions for manifest in self.existing.values())
        ):
            raise UsageError(
                f"{fs.join(self._path, missing[0])} is missing, "
                "and making it again would drop the rows or fields that were added to the others",
                "add --force to start over",
            )
        return None if missing else self._as_it_stands()

    def _refuse_different(self, recipe: Recipe, cache: ChecksumCache) -> None:
        """Raise unless every split that exists is sound, and was first made from this recipe's options and inputs.

        An output that passes is up to date. The error names the first difference.
        """
        self._refuse_damage()
        for manifest in self.existing.values():
            if not (manifest.conversions and (recipe.stamps or recipe.reading.view)):
                raise _Different(f"{self._path} already holds a dataset", _FORCE_HINT)
            made = manifest.conversions[0]
            change = recipe.changed_option(made["options"]) or changed_rule(recipe.intake, manifest)
            if not change:
                recorded = compact(checksum for _, checksum in made["inputs"])
                change = recipe.changed_input(cache.checksums(recipe.stamps), recorded)
            if change:
                raise _Different(f"{self._path} holds a different conversion: {change}", _FORCE_HINT)

    def left_to_do(self, recipe: Recipe, cache: ChecksumCache, first_rows: FirstRows) -> Recipe | Conversion:
        """Return the recipe without the inputs that were appended before, so that --append adds no row twice.

        If nothing is left, return the report on the unchanged dataset. `first_rows` reads the start of a file that was
        rewritten, to check that the dataset does not hold those rows.
        """
        if not self._appending_to:
            return recipe
        if recipe.reading.view:
            history = (made["options"] for each in self._appending_to.values() for made in each.conversions)
            is_there = any(options.get("view") == recipe.options["view"] for options in history)
            return self._as_it_stands() if is_there else recipe
        from mmaptool.conversion.appending import find_addition
        from mmaptool.conversion.overlap import refuse_repeated_rows

        addition = find_addition(recipe, self._appending_to.values(), cache)
        if not addition.inputs:
            return self._as_it_stands()
        stored = [manifest.locate(fs.join(self._root, name)) for name, manifest in self._appending_to.items()]
        paths_by_row = {
            row: item.path
            for item in addition.rewritten
            for row in first_rows(Recipe.open([item], recipe.reading, recipe.writing, among=recipe.inputs))
        }
        refuse_repeated_rows(paths_by_row, self._path, stored)
        passed_over = len(recipe.inputs) - len(addition.inputs)
        if not (passed_over or addition.grown_from):
            return recipe
        if passed_over:
            warnings.warn(f"passing over {format_count(passed_over, 'input')} already there", stacklevel=1)
        rest = Recipe.open(addition.inputs, recipe.reading, recipe.writing, among=recipe.inputs)
        return replace(rest, grown_from=addition.grown_from)

    def rows_held(self) -> dict[str, int]:
        return {name: manifest.rows for name, manifest in self._appending_to.items()}

    def _as_it_stands(self) -> Conversion:
        return report_on("unchanged", self._path, {name: self.existing[name] for name in self._splits})

    @property
    def _appending_to(self) -> dict[str, Manifest]:
        """Return the manifests that new rows are added to, by split; none unless this is an append."""
        return self.existing if self.running.append else {}

    @property
    def _keeps_old_shards(self) -> bool:
        return self.running.append

    @property
    def _suffix(self) -> str:
        return ".bin" if self._is_raw else ".npy"

    def stored_fields(self, fields: tuple[FieldSpec, ...], reading: ReadOptions) -> tuple[FieldSpec, ...]:
        """Return the fields to write. With --append they must fit the dataset's own, since its shards never change."""
        if not self._appending_to:
            return fields
        held, *others = (manifest.fields for manifest in self._appending_to.values())
        if any(other != held for other in others):
            raise UsageError(f"the splits of {self._path} have different fields", "append to each on its own")
        return merge_fields(held, fields, (self._path, "the input"), widen=False)

    def layout(self, fields: tuple[FieldSpec, ...], estimate: Estimate) -> ShardLayout:
        """Return the shards' header and limits: those of --shard-size and --shard-rows, or a size that suits the
        output.
        """
        size, rows = self._writing.shard_size, self._writing.shard_rows
        # With --shard-rows alone, shards hold just that many, whatever their size.
        default_size = sys.maxsize - 1 if rows else default_shard_bytes(estimate)
        header = no_header if self._is_raw else npy_header
        layout = ShardLayout(fields, header, size or default_size, rows or sys.maxsize)
        if size and layout.empty_bytes + layout.row_bytes > size:
            hint = f"give --shard-size {layout.empty_bytes + layout.row_bytes} or more"
            raise UsageError(f"a shard of {size:,} bytes cannot hold one row", hint)
        return layout

    def publish(self, state: State, staged: Staged, record: Mapping[str, Any]) -> Conversion:
        """Make the finished shards the dataset, or add them to it, in one commit that survives a crash.

        Each split gets a new manifest, whose history ends with `record`, the entry for this conversion.
        """
        moves: list[tuple[str, str]] = []
        manifests = {}
        fields, suffix = staged.layout.fields, self._suffix
        fs.list_ahead(staged.work)
        for name, new in staged.shards.items():
            refuse_spoilt_work(staged.work, new)
            old = self._appending_to.get(name)
            kept = [shard for shard in old.shards if shard.rows] if old else []
            added = [shard for shard in new if shard.rows or not kept]  # A dataset has a shard even with no rows.
            named = [with_final_paths(shard, index, fields, suffix) for index, shard in enumerate(added, len(kept))]
            moves += shard_moves(staged.work, added, fs.join(self._root, name), named)
            own_record = {**record, "rows": sum(shard.rows for shard in added)}
            history = (*old.conversions, own_record) if old else (own_record,)
            manifests[name] = Manifest(fields, (*kept, *named), history, old.additions if old else ())
            if name and not manifests[name].rows:
                warnings.warn(f"the split {name} has no rows", stacklevel=1)
        if self.running.update and not self.running.force:
            from mmaptool.conversion.losses import refuse_fewer_rows

            refuse_fewer_rows(self._path, self.existing.values(), manifests.values())
            # Where names decide the splits, each has files of its own, and another's growth does not make up for them.
            for name in self.existing.keys() - {""} if self._writing.is_split_by_name else ():
                after = [manifests[name]] if name in manifests else []
                refuse_fewer_rows(fs.join(self._path, name), [self.existing[name]], after)
        self._commit_manifests(state, staged.work, moves, manifests)
        return report_on("appended" if self._appending_to else "converted", self._path, manifests)

    def _commit_manifests(
        self, state: State, work: str, moves: Sequence[tuple[str, str]], manifests: Mapping[str, Manifest]
    ) -> None:
        by_folder = sorted(moves, key=lambda move: fs.parts(fs.parent(move[1])))  # Each is then synced once.
        self.commit(state, work, by_folder, {name: (manifest, None) for name, manifest in manifests.items()})

    def commit(
        self,
        state: State,
        work: str,
        shards: Sequence[tuple[str, str]],
        manifests: Mapping[str, tuple[Manifest, bytes | None]],
    ) -> None:
        """Move the shards into place, then each split's manifest, and remove what these replace.

        The manifests go last, so that a reader never finds one whose shards are missing. A manifest that is being
        copied comes with its very bytes.
        """
        moves = list(shards)
        if not self._keeps_old_shards and len({*self.existing, *manifests}) > 1:
            moves += placeholder_moves(work, self._root, self.existing)
        for own in (SPARE_MANIFEST, MANIFEST_NAME):
            for number, (name, (manifest, content)) in enumerate(manifests.items()):
                scratch = fs.join(work, f"{number}-{fs.name(own)}")
                with fs.creating(scratch) as file:
                    file.writelines([content] if content else manifest.to_json())
                moves.append((scratch, fs.join(self._root, name, own)))
        if self.output.storage.is_local and self.existing:
            name, old = next(iter(self.existing.items()))
            keep_modes(fs.join(self._root, name), old, moves)
        current = set(self._files_of({name: manifest for name, (manifest, _) in manifests.items()}))
        replaced = [path for path in self._old_files() if path not in current]
        state.commit(moves, replaced + state.expected_besides(current))


def _how_it_was_split(manifest: Manifest) -> str:
    """Return the hint for an append that was not given the dataset's own --split."""
    shares = next((made["options"]["split"] for made in manifest.conversions if "split" in made["options"]), None)
    if not shares:
        return "leave out --split"
    is_by_name = any(share == AUTO for _, share in shares)
    return "append with " + quoted("--split", AUTO if is_by_name else ",".join(map("=".join, shares)))


def report_on(status: Outcome, output: str, manifests: Mapping[str, Manifest]) -> Conversion:
    """Return the totals that `convert` reports to the user, summed over the manifests of the output's splits."""
    return Conversion(
        status,
        output,
        fields=next(iter(manifests.values())).fields,
        rows=sum(manifest.rows for manifest in manifests.values()),
        bytes=sum(manifest.nbytes for manifest in manifests.values()),
        shards=sum(len(manifest.shards) for manifest in manifests.values()),
        splits={name: manifest.rows for name, manifest in manifests.items() if name},
    )
