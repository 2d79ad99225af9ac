"""The names and the renames by which finished shards take their places in a dataset."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from mmaptool.files import fs
from mmaptool.files.outputs import copy_mode
from mmaptool.store.checksum import checksum_file
from mmaptool.store.manifest import (
    MANIFEST_NAME,
    PLACEHOLDER_MANIFEST,
    SHARD_NAME,
    Manifest,
    Shard,
    folder_names,
    shard_name,
)
from mmaptool.store.schema import FieldSpec
from mmaptool.store.writer import spoilt_work


def with_final_paths(shard: Shard, index: int, fields: Sequence[FieldSpec], suffix: str) -> Shard:
    """Return a shard of the work folder with the final paths of its files, as the manifest will list them.

    Each name holds `index`, the shard's place in the dataset, and the file's checksum.
    """
    folders = folder_names([spec.name for spec in fields])
    files = {
        spec.name: {
            role: replace(file, path=f"{folders[spec.name]}/{shard_name(index, spec, role, file.xxh3_128, suffix)}")
            for role, file in shard.files[spec.name].items()
        }
        for spec in fields
        if spec.name in shard.files  # With --add, it has only the new ones.
    }
    return Shard(shard.rows, files)


def shard_moves(work: str, staged: Sequence[Shard], folder: str, named: Sequence[Shard]) -> Iterator[tuple[str, str]]:
    """Yield the renames that publish shards, from their paths in the work folder to their `named` paths in `folder`.

    A local file that is already there with the same checksum is left alone, as a reader may have it mapped.
    """
    is_local = fs.storage_of(folder).is_local
    for before, after in zip(staged, named, strict=True):
        for source, file in zip(before, after, strict=True):
            target = fs.join(folder, file.path)
            if not (is_local and fs.is_file(target) and checksum_file(target) == file.xxh3_128):
                yield fs.join(work, source.path), target


def first_wrong_size(folder: fs.PathName, shards: Sequence[Shard]) -> str | None:
    """Return the path of the first of some shards' files that is missing or of another size than is listed.

    It is a check for damage that is cheap enough for every run, since it reads no data.
    """
    for shard in shards:
        for file in shard:
            path = fs.join(folder, file.path)
            if not fs.is_file(path) or fs.size(path) != file.bytes:
                return path
    return None


def refuse_spoilt_work(work: str, shards: Sequence[Shard]) -> None:
    """Raise if a finished shard has been changed or removed while it waited in the work folder."""
    spoilt = first_wrong_size(work, shards)
    if spoilt:
        raise spoilt_work(spoilt)


def placeholder_moves(work: str, root: str, splits: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Yield the moves that replace each old split's manifest with a placeholder, which cannot be opened.

    Splits are replaced one at a time, and meanwhile a new train split could share rows with an old val split.
    """
    for number, name in enumerate(splits):
        scratch = fs.join(work, f"{number}-placeholder")
        fs.write(scratch, PLACEHOLDER_MANIFEST)
        yield scratch, fs.join(root, name, MANIFEST_NAME)


def keep_modes(folder: str, old: Manifest, moves: Sequence[tuple[str, str]]) -> None:
    """Give new files the permissions of the `old` dataset's in a folder, so that a private dataset stays private."""
    old_manifest, old_shard = fs.join(folder, MANIFEST_NAME), fs.join(folder, next(old.files()).path)
    for source, target in moves:
        copy_mode(old_shard if SHARD_NAME.fullmatch(fs.name(target)) else old_manifest, source)
