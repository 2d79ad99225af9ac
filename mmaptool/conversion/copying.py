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
from pathlib import Path
from typing import Any, NamedTuple

from mmaptool.conversion.dataset_target import DatasetTarget
from mmaptool.conversion.options import RunOptions, WriteOptions
from mmaptool.conversion.state import State
from mmaptool.conversion.target import hold_output, output_path
from mmaptool.conversion.workers import Progress, in_order
from mmaptool.errors import NoRoomError, UsageError
from mmaptool.files import fs
from mmaptool.inputs.finding import splits_in
from mmaptool.store import integrity
from mmaptool.store.manifest import MANIFEST_NAME, Manifest, ShardFile, is_dataset, read_manifest
from mmaptool.units import MiB, format_size

_LARGE_FILES_AT_ONCE = 4
_CHUNKS_AT_ONCE = 8  # over all files, downloads and uploads together: this bounds the memory
_SMALL_FILES_AT_ONCE = 16
_SMALL_BYTES = 2 * MiB


@dataclass(frozen=True)
class CopyReport:
    source: str
    destination: str
    rows: int
    bytes: int
    files: int
    copied_bytes: int
    copied_files: int
    changed: bool

    def to_dict(self) -> dict[str, Any]:
        figures = {name: value for name, value in vars(self).items() if name != "changed"}
        return {"status": "copied" if self.changed else "unchanged", **figures}


class _Transfer(NamedTuple):
    source: str
    target: str
    file: ShardFile


@fs.remembering()
def copy(source: fs.PathName, destination: fs.PathName, running: RunOptions, progress: Progress) -> CopyReport:
    source, destination = fs.parse(source), output_path(destination)
    if fs.resolve(source) == fs.resolve(destination):
        raise UsageError(f"{source} is both the source and the destination", "copy it elsewhere")
    manifests = _read_manifests(source)
    target = DatasetTarget(destination, WriteOptions(split=tuple((name, "") for name in manifests if name)), running)
    target.refuse_clashes([fs.join(source, name, MANIFEST_NAME) for name in manifests])
    transfers = [
        _Transfer(fs.join(source, name, file.path), fs.join(target.root, name, file.path), file)
        for name, (manifest, _) in manifests.items()
        for file in manifest.files()
    ]
    with hold_output(target.state_folder, target.root, destination) as state:
        state.finish_commit()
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
    """By split, each with its very bytes, since a later release may have added keys."""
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
    """Raises if it holds something else, which may not be replaced."""
    held = {name: fs.read(fs.join(target.root, name, MANIFEST_NAME)) for name in target.existing}
    wanted = {name: content for name, (_, content) in manifests.items()}
    if not (target.running.force or target.running.update):
        if target.damaged or not held.items() <= wanted.items():
            raise UsageError(f"{target.path} holds another dataset", "add --update to replace it")
        if state.unfinished_jobs():
            raise UsageError(f"{target.path} holds an unfinished conversion", "finish it, or add --update to drop it")
    return held == wanted


def _missing(transfers: Sequence[_Transfer], state: State, running: RunOptions, progress: Progress) -> list[_Transfer]:
    """Reading what a bucket holds costs as much as sending it again, so there a name and a size will do."""
    present = [each for each in transfers if not integrity.check_size(each.target, each.file)]
    trusts = fs.is_url(state.root) and not running.force
    doubted = [each for each in present if not (trusts and _is_named_by_content(each.file))]
    show = progress("Comparing", sum(each.file.bytes for each in doubted))

    def is_altered(each: _Transfer) -> bool:
        problem = integrity.check_content(each.target, each.file)
        show(each.file.bytes)
        return problem is not None

    verdicts = _in_parallel([partial(is_altered, each) for each in doubted], _LARGE_FILES_AT_ONCE, threading.Event())
    sound = set(present) - {each for each, altered in zip(doubted, verdicts, strict=True) if altered}
    return [each for each in transfers if each not in sound]


def _is_named_by_content(file: ShardFile) -> bool:
    """As all are that mmaptool names. The format lets another writer choose."""
    return file.xxh3_128[:12] in file.path


def _refuse_unless_room(target: DatasetTarget, size: int) -> None:
    needed, free = target.local_disk(size, 0)
    if needed > free:
        cause = f"{target.path} needs {format_size(needed)} of disk, and {format_size(free)} is free"
        raise NoRoomError(cause, f"free {format_size(needed - free)}, or copy to another disk")


def _send(transfers: Sequence[_Transfer], state: State, work: str, progress: Progress) -> list[tuple[str, str]]:
    """Gives the moves that are left for the commit: those that could replace a file of the old dataset."""
    show, stopping = progress("Copying", sum(each.file.bytes for each in transfers)), threading.Event()
    state.expect([each.target for each in transfers])
    large_files = min(_LARGE_FILES_AT_ONCE, sum(each.file.bytes > _SMALL_BYTES for each in transfers))
    moves: list[tuple[str, str]] = []
    small, large = list[Callable[[], None]](), list[Callable[[], None]]()

    def send(each: _Transfer, scratch: str, target: str) -> None:
        depth = max(1, _CHUNKS_AT_ONCE // max(1, large_files * (fs.is_url(each.source) + fs.is_url(target))))
        content = _watched(integrity.checked_chunks(each.source, each.file, ahead=depth), show, stopping)
        if fs.is_url(target):
            fs.write_chunks(target, content, depth)
            return
        with fs.creating(scratch) as file:
            file.writelines(content)
        if target != scratch:
            fs.publish([(Path(scratch), fs.name(target))], fs.parent(target))

    for number, each in enumerate(transfers):
        scratch, is_direct = fs.join(work, str(number)), _is_named_by_content(each.file)
        moves += [] if is_direct else [(scratch, each.target)]
        call = partial(send, each, scratch, state.place(each.target) if is_direct else scratch)
        (large if each.file.bytes > _SMALL_BYTES else small).append(call)
    _in_parallel(small, _SMALL_FILES_AT_ONCE, stopping)
    _in_parallel(large, _LARGE_FILES_AT_ONCE, stopping)
    return moves


def _watched(chunks: Iterator[Any], show: Callable[[int], None], stopping: threading.Event) -> Iterator[Any]:
    for chunk in chunks:
        if stopping.is_set():
            raise CancelledError
        show(len(chunk))
        yield chunk
        del chunk  # or it would be held while the next is read


def _in_parallel(calls: Sequence[Callable[[], Any]], jobs: int, stopping: threading.Event) -> list[Any]:
    with ThreadPoolExecutor(jobs, "copy") as threads:
        try:
            return list(in_order(threads, calls, lambda: 4 * jobs))
        except BaseException:
            stopping.set()
            raise
