"""`mmaptool copy`: a dataset's bytes from one place to another, checked on the way.

A shard's name holds its checksum, so each goes straight to its place beside those of any old dataset, whole or not at
all. The manifests follow in a commit, as a conversion's do. Resuming is passing over the shards that are there.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from mmaptool.conversion.dataset_target import DatasetTarget
from mmaptool.conversion.options import RunOptions, WriteOptions
from mmaptool.conversion.workers import Progress, in_order
from mmaptool.errors import NoRoomError, UsageError
from mmaptool.files import fs
from mmaptool.files.outputs import parse_output
from mmaptool.files.state import State
from mmaptool.inputs.finding import splits_in
from mmaptool.store import integrity
from mmaptool.store.manifest import MANIFEST_NAME, Manifest, ShardFile, is_dataset, read_manifest
from mmaptool.units import MiB, format_count, format_size

_LARGE_FILES_AT_ONCE = 4
_CHUNKS_AT_ONCE = 8  # over all files, downloads and uploads together: this bounds the memory
_SMALL_FILES_AT_ONCE = 16
_SMALL_BYTES = 2 * MiB


@dataclass(frozen=True)
class CopyReport:
    """What a copy holds in all, and how much of that had to be sent."""

    source: str
    destination: str
    rows: int
    bytes: int
    files: int
    copied_bytes: int
    copied_files: int
    changed: bool

    def to_dict(self) -> dict[str, Any]:
        """Return the report as `copy --json` prints it."""
        figures = {name: value for name, value in vars(self).items() if name != "changed"}
        return {"status": "copied" if self.changed else "unchanged", **figures}


class _Transfer(NamedTuple):
    source: str
    target: str
    file: ShardFile


@fs.remembering()
def copy(source: fs.PathName, destination: fs.PathName, running: RunOptions, progress: Progress) -> CopyReport:
    """Copy a dataset, or a folder of splits, sending only the files that the destination lacks."""
    source, destination = fs.parse(source), parse_output(destination)
    if fs.resolve(source) == fs.resolve(destination):
        raise UsageError(f"{source} is both the source and the destination", "copy it elsewhere")
    manifests = _read_manifests(source)
    target = DatasetTarget(destination, WriteOptions(split=tuple((name, "") for name in manifests if name)), running)
    target.refuse_clashes([fs.join(source, name, MANIFEST_NAME) for name in manifests])
    transfers = [
        _Transfer(fs.join(source, name, file.path), fs.join(target.output.root, name, file.path), file)
        for name, (manifest, _) in manifests.items()
        for file in manifest.files()
    ]
    with target.locked() as state:
        target.look()
        is_same = _holds_the_same(target, state, manifests)
        needed = _missing(transfers, state, running, progress)
        if needed or not is_same:
            _refuse_unless_room(target, sum(each.file.bytes for each in needed))
            with state.working({"copy": True}, resumable=False) as work:
                target.commit(state, work, _send(needed, state, work, progress), manifests)
    rows, size = sum(manifest.rows for manifest, _ in manifests.values()), sum(each.file.bytes for each in transfers)
    sent = sum(each.file.bytes for each in needed)
    return CopyReport(source, destination, rows, size, len(transfers), sent, len(needed), bool(needed) or not is_same)


def _read_manifests(source: str) -> dict[str, tuple[Manifest, bytes]]:
    """Return each split's manifest with its very bytes, since a later release may have added keys to it."""
    if not fs.exists(source):
        raise UsageError(f"{source} does not exist", "check the path")
    if fs.is_folder(source):
        fs.list_ahead(source)
    folders = splits_in([source]) or {"": source}
    if "" in folders and not is_dataset(source):
        raise UsageError(f"{source} is not a dataset", "`mmaptool convert` makes one, wherever it is to lie")
    manifests = {}
    for name, folder in folders.items():
        manifests[name] = read_manifest(folder), fs.read(fs.join(folder, MANIFEST_NAME))
        integrity.refuse(integrity.check_manifest(folder))
    return manifests


def _holds_the_same(target: DatasetTarget, state: State, manifests: Mapping[str, tuple[Manifest, bytes]]) -> bool:
    """Return whether the destination already has just the source's manifests, so that the copy may have nothing to do.

    Raise if it holds other data that the options do not allow a copy to replace.
    """
    held = {name: fs.read(fs.join(target.output.root, name, MANIFEST_NAME)) for name in target.existing}
    wanted = {name: content for name, (_, content) in manifests.items()}
    loss = None if target.running.force else _loss(target, [manifest for manifest, _ in manifests.values()])
    if loss:
        raise UsageError(f"{target.output.path} {loss}", "add --force to replace it")
    if not (target.running.force or target.running.update):
        if not held.items() <= wanted.items():
            raise UsageError(f"{target.output.path} holds another dataset", "add --update to replace it")
        if state.unfinished_jobs():
            raise UsageError(
                f"{target.output.path} holds an unfinished conversion", "finish it, or add --update to drop it"
            )
    return held == wanted


def _loss(target: DatasetTarget, wanted: Sequence[Manifest]) -> str | None:
    """Say why copying over the destination could lose rows, for the error that asks for --force, or return None."""
    if target.damaged:
        return "holds a dataset whose manifest is damaged, so that its rows cannot be counted"
    checksums = {file.xxh3_128 for manifest in wanted for file in manifest.files()}
    for manifest in target.existing.values():
        files = (file for shard in manifest.shards if shard.rows for file in shard)
        if len(manifest.conversions) > 1 and not all(file.xxh3_128 in checksums for file in files):
            return "was appended to, and the source lacks some of its shards"
        added = (
            file for shard in manifest.shards for name in manifest.added_names for file in shard.files[name].values()
        )
        if not all(file.xxh3_128 in checksums for file in added):
            return "was given fields with --add, and the source lacks some of them"
    held, rows = (sum(manifest.rows for manifest in each) for each in (target.existing.values(), wanted))
    return f"holds {format_count(held, 'row')}, and the source only {rows:,}" if rows < held else None


def _missing(transfers: Sequence[_Transfer], state: State, running: RunOptions, progress: Progress) -> list[_Transfer]:
    """Return the transfers whose files the destination lacks, or has in an altered form.

    Reading what a bucket holds costs as much as sending it again, so there a name and a size will do.
    """
    present = [each for each in transfers if not integrity.check_size(each.target, each.file)]
    trusts_names = not fs.storage_of(state.root).is_local and not running.force
    doubted = [each for each in present if not (trusts_names and _is_named_by_content(each.file))]
    show = progress("Comparing", sum(each.file.bytes for each in doubted))

    def is_altered(each: _Transfer) -> bool:
        problem = integrity.check_content(each.target, each.file)
        show(each.file.bytes)
        return problem is not None

    verdicts = _in_parallel([partial(is_altered, each) for each in doubted], _LARGE_FILES_AT_ONCE, threading.Event())
    sound = set(present) - {each for each, altered in zip(doubted, verdicts, strict=True) if altered}
    return [each for each in transfers if each not in sound]


def _is_named_by_content(file: ShardFile) -> bool:
    """Return whether a file's name holds its checksum. Ours all do, but the format lets another writer choose."""
    return file.xxh3_128[:12] in file.path


def _refuse_unless_room(target: DatasetTarget, size: int) -> None:
    """Raise if the destination's disk lacks `size` bytes, so that a copy fails at its start and not midway."""
    needed, free = target.output.disk_room(size, 0)
    if needed > free:
        cause = f"{target.output.path} needs {format_size(needed)} of disk, and {format_size(free)} is free"
        raise NoRoomError(cause, f"free {format_size(needed - free)}, or copy to another disk")


def _send(transfers: Sequence[_Transfer], state: State, work: str, progress: Progress) -> list[tuple[str, str]]:
    """Copy the files, and return the moves that are left for the commit.

    A file that is named by its content goes straight to its place. Any other could replace a file of the old dataset,
    so it waits in the work folder.
    """
    show, stopping = progress("Copying", sum(each.file.bytes for each in transfers)), threading.Event()
    state.expect([each.target for each in transfers])
    large_at_once = min(_LARGE_FILES_AT_ONCE, sum(1 for each in transfers if each.file.bytes > _SMALL_BYTES))

    def send(transfer: _Transfer, scratch: str, target: str) -> None:
        """Copy one file, checking it on the way. Only a few chunks are in flight, which bounds the memory."""
        remote_ends = [path for path in (transfer.source, target) if not fs.storage_of(path).is_local]
        chunks_ahead = max(1, _CHUNKS_AT_ONCE // max(1, large_at_once * len(remote_ends)))
        chunks = _watched(integrity.checked_chunks(transfer.source, transfer.file, ahead=chunks_ahead), show, stopping)
        fs.write_whole(target, chunks, scratch=scratch, in_flight=chunks_ahead)

    moves: list[tuple[str, str]] = []
    small: list[Callable[[], None]] = []
    large: list[Callable[[], None]] = []
    for number, each in enumerate(transfers):
        scratch = target = fs.join(work, str(number))
        if _is_named_by_content(each.file):
            target = state.writable_path(each.target)
        else:
            moves.append((scratch, each.target))
        calls = large if each.file.bytes > _SMALL_BYTES else small
        calls.append(partial(send, each, scratch, target))
    _in_parallel(small, _SMALL_FILES_AT_ONCE, stopping)
    _in_parallel(large, _LARGE_FILES_AT_ONCE, stopping)
    return moves


def _watched(chunks: Iterator[Any], show: Callable[[int], None], stopping: threading.Event) -> Iterator[Any]:
    """Pass chunks on while showing their progress, and stop once another file's copy has failed."""
    for chunk in chunks:
        if stopping.is_set():
            raise CancelledError
        show(len(chunk))
        yield chunk
        del chunk  # or it would be held while the next is read


def _in_parallel(calls: Sequence[Callable[[], Any]], jobs: int, stopping: threading.Event) -> list[Any]:
    """Run calls on threads and return their results. If one fails, set `stopping`, so that the others end early."""
    with ThreadPoolExecutor(jobs, "copy") as threads:
        try:
            return list(in_order(threads, calls, lambda: 4 * jobs))
        except BaseException:
            stopping.set()
            raise
