"""What made an output: its options, and its inputs, which are known by their checksums and quickly by their stamps."""

from __future__ import annotations

import gzip
import itertools
import json
import os
import re
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from mmaptool import __version__
from mmaptool.conversion.like import Conformed
from mmaptool.conversion.options import WriteOptions, changed_from_defaults, flag
from mmaptool.conversion.planning import group_by_size
from mmaptool.conversion.report import Skips
from mmaptool.conversion.workers import MemoryNeed, TaskPool, Work, Workers
from mmaptool.errors import InputError, UsageError
from mmaptool.files import fs
from mmaptool.files.fs import Stamp
from mmaptool.inputs.finding import shared_start
from mmaptool.inputs.input_source import InputSource
from mmaptool.inputs.options import ReadOptions
from mmaptool.inputs.reader import Input
from mmaptool.inputs.source import Source
from mmaptool.store import integrity
from mmaptool.store.checksum import checksum_bytes, checksum_file
from mmaptool.store.compact import MANY, NameIndex, as_json, checksum_of, compact, in_chunks
from mmaptool.store.manifest import SHARD_NAME, InputList
from mmaptool.units import MiB, format_count

# A larger file is hashed in blocks, so that many workers can share it, close in time to converting the same bytes.
BLOCK_BYTES = 256 * MiB
_LEAST_BLOCK_WEIGHT = BLOCK_BYTES // 4096  # so that no piece of work holds more than that many small files
# A file changed this shortly before its stamp was taken could change again within the same tick of a coarse clock.
_SETTLING_NS = 2 * 10**9
_IMAGE_HOLDERS = ("image", "tar", "zip", "parquet", "arrow")


@dataclass(frozen=True)
class Recipe:
    inputs: Sequence[Input]
    source: Source
    writing: WriteOptions

    @classmethod
    def open(
        cls, inputs: Sequence[Input], reading: ReadOptions, writing: WriteOptions, among: Sequence[Input] = ()
    ) -> Recipe:
        if reading.image_size and not any(item.format.name in _IMAGE_HOLDERS for item in inputs):
            raise UsageError(f"--image-size is for image files, and {inputs[0].path} holds none", "leave it out")
        # The model describes the last step's fields, and the groups of --split-by are among those of --map.
        first = replace(reading, model=None) if reading.tokenizer or reading.map else reading
        first = replace(first, split_by=None) if reading.map else first
        source: Source
        if reading.chat:
            from mmaptool.inputs.text.chat import ChatSource

            source = ChatSource(inputs, first)
        elif reading.tokenizer:
            from mmaptool.inputs.text.tokens import open_tokenized

            source = open_tokenized(inputs, first)
        else:
            source = InputSource(inputs, first, among=among)
        if reading.map:
            from mmaptool.inputs.mapping import MapSource

            source = MapSource(source, reading, reading.map)
        return cls(inputs, Conformed(source, reading, reading.model) if reading.model else source, writing)

    @cached_property
    def stamps(self) -> Sequence[Stamp]:
        return compact(_stamps_of(self.source.files()))

    @cached_property
    def options(self) -> dict[str, Any]:
        """As they read back from JSON."""
        options = changed_from_defaults(self.source.options) | changed_from_defaults(self.writing)
        options["input_formats"] = sorted({item.format.name for item in self.inputs})
        if self.writing.is_split_by_name:  # moving a file to another split changes no file's content
            words = (" " * (place > 0) + item.split for place, item in enumerate(self.inputs))
            options["splits"] = checksum_of(map(str.encode, words))
        return dict(json.loads(json.dumps(options | dict(self.source.recipe()))))

    def refuse_altered_datasets(self) -> None:
        """Or the damage would get fresh checksums. The shards of a whole dataset are checked as its source settles."""
        for item in self.inputs:
            if item.format.name == "dataset":
                integrity.refuse(integrity.check_manifest(item.path))
        shards = (item.path for item in self.inputs if SHARD_NAME.fullmatch(fs.name(item.path)))
        # A date and a commit make such a name too, but shards count from 0.
        is_field = cache(lambda folder: any(fs.each_match("00000000-*", under=folder)))
        for path in shards:
            integrity.refuse(integrity.check_named_shard(path) if is_field(fs.parent(path)) else None)

    def check_unchanged(self) -> None:
        fs.refresh()
        for before, now in zip(self.stamps, _stamps_of(each.path for each in self.stamps), strict=True):
            if now != before:
                raise InputError(f"{before.path} changed while it was being converted", "run the command again")

    def job(self, *, appending: bool) -> dict[str, Any]:
        """All that must be the same for a run to take up another's work."""
        versions = {"mmaptool": __version__, "numpy": np.__version__}
        job = {"options": self.options, "stamps": [*self.stamps[:MANY]], "versions": versions, "appending": appending}
        if len(self.stamps) > MANY:
            job["all_stamps"] = checksum_of(as_json(self.stamps))
        return job

    def record(self, checksums: Sequence[str], skips: Skips) -> dict[str, Any]:
        """The manifest's entry."""
        inputs = InputList(lambda: as_json(zip((each.size for each in self.stamps), checksums, strict=True)))
        skipped = {"skipped_count": skips.count, "skipped": self._without_folders(skips.first)} if skips.count else {}
        return {"options": self.options, "inputs": inputs, **skipped}

    def _without_folders(self, notes: Sequence[str]) -> list[str]:
        """Where the inputs lie must not change a manifest's bytes."""
        folders = compact(folder for folder, _ in itertools.groupby(os.path.dirname(item.path) for item in self.inputs))
        if any(map(fs.is_url, folders)):
            common = shared_start(map(fs.parts, folders))
            prefixes = [fs.join(*common)] if common else sorted(set(folders), key=len, reverse=True)
            return [re.sub("|".join(re.escape(f"{each}/") for each in prefixes), "", note) for note in notes]
        with suppress(ValueError):  # on different drives, or some relative and some not
            folders = [os.path.commonpath([os.path.commonpath(chunk) for chunk in in_chunks(folders)])]
        for folder in sorted(set(folders) - {"", os.sep}, key=len, reverse=True):
            notes = [note.replace(os.path.join(folder, ""), "") for note in notes]
        return list(notes)

    def change_since_job(self, job: Mapping[str, Any]) -> str:
        if change := self.changed_option(job["options"]):
            return change
        if change := self.changed_input([list(each) for each in self.stamps[:MANY]], job["stamps"]):
            return change
        if job.get("all_stamps") != self.job(appending=False).get("all_stamps"):
            return "an input has changed"
        if job["versions"] != self.job(appending=False)["versions"]:
            return "it ran with " + " and ".join(f"{name} {version}" for name, version in job["versions"].items())
        return "it was appending" if job["appending"] else "it was not appending"

    def changed_option(self, recorded: Mapping[str, Any]) -> str | None:
        for name in self.options | dict(recorded):
            before, now = recorded.get(name), self.options.get(name)
            if before != now:
                is_option = hasattr(self.writing, name) or hasattr(self.source.options, name)
                return (
                    f"{flag(name) if is_option else name.replace('_', ' ')} was {_show(before)} and is now {_show(now)}"
                )
        return None

    def changed_input(self, now: Sequence[object], recorded: Sequence[object]) -> str | None:
        """Both lists hold something that tells each input's content, in order."""
        changed = next((each for each, a, b in zip(self.stamps, now, recorded, strict=False) if a != b), None)
        if len(now) != len(recorded):
            first = changed or next(iter(self.stamps[len(recorded) : len(recorded) + 1]), None)
            counts = f"it had {format_count(len(recorded), 'input file')}, and now has {len(now):,}"
            return counts + (f"; the first to differ is {first.path}" if first else "")
        return f"the input {changed.path} has changed" if changed else None


def _stamps_of(paths: Iterable[str]) -> Iterator[Stamp]:
    return (stamp for chunk in in_chunks(paths, MANY) for stamp in fs.ask_each(fs.stamp, chunk, chunk[0]))


def _show(value: Any) -> str:
    return "not given" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


class _FileBlock(NamedTuple):
    path: str
    start: int
    size: int


class Hashing:
    """Work that hashes files, and leaves the results in `receipts`, for this run or a later one to find."""

    def __init__(self, stamps: Sequence[Stamp], receipts: str | None = None) -> None:
        self._stamps, self._receipts = stamps, receipts
        blocks = compact(block for each in stamps for block in _blocks(each))
        groups = group_by_size(blocks, lambda block: max(block.size, _LEAST_BLOCK_WEIGHT), BLOCK_BYTES)
        self._groups = [(group, sum(block.size for block in group)) for group in groups if group]

    def work(self) -> list[tuple[Work[Any], int]]:
        run = _leave_receipt if self._receipts else _hash_blocks
        return [(partial(run, group, self._receipts), size) for group, size in self._groups]

    def checksums(self, results: Iterable[list[str]] | None = None) -> Sequence[str]:
        """Each file's, from the results of the work, or else from its receipts."""
        results = results or (_hash_blocks(group, self._receipts) for group, _ in self._groups)
        digests = itertools.chain.from_iterable(results)
        by_file = ([next(digests) for _ in _blocks(each)] for each in self._stamps)
        return compact(own[0] if len(own) == 1 else checksum_bytes("".join(own).encode()) for own in by_file)


def _blocks(file: Stamp) -> list[_FileBlock]:
    starts = range(0, max(file.size, 1), BLOCK_BYTES)
    return [_FileBlock(file.path, start, min(BLOCK_BYTES, file.size - start)) for start in starts]


def _hash_blocks(blocks: Sequence[_FileBlock], receipts: str | None, pool: TaskPool | None = None) -> list[str]:
    receipt = receipts and fs.join(receipts, f"checksums-{checksum_of(as_json(blocks))}")
    if receipt:
        with suppress(FileNotFoundError, ValueError):
            return list(json.loads(fs.read(receipt)))
    digests = []
    for block in blocks:
        if pool:
            pool.check()
        digests.append(checksum_file(*block))
    if receipt:
        fs.write(receipt, json.dumps(digests).encode(), durably=False)  # if torn, it is no JSON, and is made again
    return digests


def _leave_receipt(blocks: Sequence[_FileBlock], receipts: str | None, pool: TaskPool) -> None:
    """It has no result, since those of a pass are held until its end."""
    _hash_blocks(blocks, receipts, pool)


class ChecksumCache:
    """The checksums of the files last converted, by their stamps."""

    def __init__(self, folder: str, workers: Workers) -> None:
        self._path, self._workers = fs.join(folder, "inputs.jsonl.gz"), workers
        self._settled_before = time.time_ns() - _SETTLING_NS

    def checksums(self, stamps: Sequence[Stamp]) -> Sequence[str]:
        known = compact(self._entries())
        index = NameIndex(repr(entry[:-1]) for entry in known)
        places = compact(index.first(repr([*each])) for each in stamps)
        unknown = compact(each for each, place in zip(stamps, places, strict=True) if place is None)
        hashing = Hashing(unknown)
        with closing(self._workers.run("Comparing", hashing.work(), MemoryNeed(0, MiB))) as results:
            fresh = iter(hashing.checksums(results))
        checksums = compact(next(fresh) if place is None else known[place][-1] for place in places)
        if unknown and not self._workers.options.dry_run:
            self.remember(stamps, checksums)
        return checksums

    def remember(self, stamps: Sequence[Stamp], checksums: Sequence[str]) -> None:
        def entry(stamp: Stamp, checksum: str) -> tuple[object, ...]:
            settled = max(stamp.mtime_ns, stamp.ctime_ns) < self._settled_before
            return *(stamp if settled else stamp._replace(ctime_ns=-1)), checksum  # or only its name counts

        paths = NameIndex(each.path for each in stamps) if fs.exists(self._path) else ()
        older = (each for each in self._entries() if each[0] not in paths)
        with fs.replacing(self._path) as file, gzip.open(file, "wt", compresslevel=1) as lines:
            for chunk in in_chunks(itertools.chain(older, map(entry, stamps, checksums))):
                lines.write(json.dumps(chunk) + "\n")

    def first_paths(self) -> Callable[[str], str | None]:
        """Gives the path that a checksum was first seen at, up to now."""
        known = compact(self._entries())
        index = NameIndex(entry[-1] for entry in known)
        return lambda checksum: next((known[place][0] for place in index.places(checksum)), None)

    def _entries(self) -> Iterator[list[Any]]:
        """Each a stamp and a checksum."""
        with suppress(EOFError, OSError, ValueError, zlib.error), fs.open(self._path) as file, gzip.open(file) as lines:
            for line in lines:
                yield from json.loads(line)
