"""The checksums of input files: computing them in parallel, and remembering them by the files' stamps."""

from __future__ import annotations

import gzip
import itertools
import json
import math
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mmaptool.conversion.sizing import group_by_size
from mmaptool.conversion.workers import BlockPool, SizedWork, Workers
from mmaptool.errors import InputError
from mmaptool.files import fs
from mmaptool.files.fs import Stamp
from mmaptool.inputs.content import Stream, read_start
from mmaptool.inputs.source import Memory
from mmaptool.store.checksum import RunningChecksum, checksum_bytes, checksum_file
from mmaptool.store.compact import NameIndex, as_json, checksum_of, compact, in_chunks
from mmaptool.units import MiB

# A larger file is hashed in spans, so that many workers can share it, close in time to converting the same bytes.
SPAN_BYTES = 256 * MiB
_LEAST_SPAN_WEIGHT = SPAN_BYTES // 4096  # So no item of work holds more than that many small files.
# A file changed this shortly before its stamp was taken could change again within the same tick of a coarse clock.
_CLOCK_TICK_NS = 2 * 10**9
_LINE_ENDS = tuple(b"\r\n")


_Span = tuple[str, int, int]  # a path, a start and a size; a named tuple takes several times as long to store


class Hashing:
    """The work of hashing some files. With a `folder`, each result is left there for this run or a later one."""

    def __init__(self, stamps: Sequence[Stamp], folder: str | None = None) -> None:
        self._stamps, self._folder = stamps, folder
        spans = compact(span for stamp in stamps for span in _spans_of(stamp))
        groups = group_by_size(spans, lambda span: max(span[2], _LEAST_SPAN_WEIGHT), SPAN_BYTES)
        self._groups = [(group, sum(size for _, _, size in group)) for group in groups if group]

    def work(self) -> list[SizedWork[Any]]:
        """Return the work for the workers to run."""
        run = _hash_into_folder if self._folder else _hash_spans
        return [(partial(run, group, self._folder), size) for group, size in self._groups]

    def checksums(self, results: Iterable[list[str]] | None = None) -> Sequence[str]:
        """Return each file's checksum, from the results of the work or else from what it left in the folder.

        The work hashes a large file in several spans, whose checksums are combined here.
        """
        results = results or (_hash_spans(group, self._folder) for group, _ in self._groups)
        digests = itertools.chain.from_iterable(results)
        span_counts = (math.ceil(stamp.size / SPAN_BYTES) or 1 for stamp in self._stamps)
        return compact(_of_file(list(itertools.islice(digests, count))) for count in span_counts)


def _of_file(spans: Sequence[str]) -> str:
    """Return a file's checksum, from those of its spans."""
    return spans[0] if len(spans) == 1 else checksum_bytes("".join(spans).encode())


def _spans_of(file: Stamp) -> list[_Span]:
    """Cut a file into the spans that are hashed apart. An empty file has one."""
    if file.size <= SPAN_BYTES:
        return [(file.path, 0, file.size)]
    starts = range(0, file.size, SPAN_BYTES)
    return [(file.path, start, min(SPAN_BYTES, file.size - start)) for start in starts]


def _hash_spans(spans: Sequence[_Span], folder: str | None, pool: BlockPool | None = None) -> list[str]:
    """Return the checksum of each span, a range of bytes in an input file.

    With a `folder`, the results are saved there and reused, so that a resumed conversion does not hash them again.
    """
    saved = fs.join(folder, f"checksums-{checksum_of(as_json(spans))}") if folder else None
    if saved:
        with suppress(FileNotFoundError, ValueError):
            return list(json.loads(fs.read(saved)))
    digests = []
    for path, start, size in spans:
        if pool:
            pool.check()
        is_small = not start and 0 < size <= _LEAST_SPAN_WEIGHT
        digests.append(checksum_bytes(read_start(path, size)) if is_small else checksum_file(path, start, size))
    if saved:
        fs.write(saved, json.dumps(digests).encode(), durably=False)  # If it is torn, it is no JSON and is made again.
    return digests


def _hash_into_folder(spans: Sequence[_Span], folder: str | None, pool: BlockPool) -> None:
    """Hash spans and return nothing, since a pass holds the results of its work until its end."""
    _hash_spans(spans, folder, pool)


class Start(NamedTuple):
    """The first bytes of a file's decompressed content, with the checksum that they would have as a file."""

    size: int
    checksum: str
    is_whole: bool


def checksums_of_starts(path: str, sizes: NDArray[np.int64]) -> Iterator[Start]:
    """Yield the checksums of a file's first bytes, by which --append recognises an earlier file that has since grown.

    `sizes` are the sorted sizes of the earlier files. A checksum is yielded for each that falls next to a line end. A
    compressed file is hashed as its decompressed content, and the whole of that is yielded last. Any other file is read
    no further than the sizes need.
    """
    finished: list[str] = []  # the checksums of whole spans
    digest, position = RunningChecksum(), 0

    chunk_bytes = math.gcd(SPAN_BYTES, MiB)  # so that no chunk lies in two spans

    def checksum() -> str:
        return _of_file([*finished, digest.hexdigest()])

    with Stream(path, in_bulk=True) as stream:
        if not stream.compression:
            sizes = sizes[: sizes.searchsorted(fs.size(path))]
        last_byte = b"\0"
        while (stream.compression or position <= sizes.max(initial=-1)) and (chunk := stream.read(chunk_bytes)):
            # A start is yielded only once a byte is seen to follow it.
            offsets = sizes[sizes.searchsorted(position) : sizes.searchsorted(position + len(chunk))] - position
            text = np.frombuffer(last_byte + chunk, np.uint8)
            at_line_ends = offsets[np.isin(text[offsets], _LINE_ENDS) | np.isin(text[offsets + 1], _LINE_ENDS)]
            if at_line_ends[:1].tolist() == [0] and position:
                yield Start(position, checksum(), is_whole=False)
            if position and position % SPAN_BYTES == 0:
                finished.append(digest.hexdigest())
                digest.reset()
            done = 0
            for offset in at_line_ends[at_line_ends > 0].tolist():
                digest.update(chunk[done:offset])
                done = offset
                yield Start(position + offset, checksum(), is_whole=False)
            digest.update(chunk[done:])
            position, last_byte = position + len(chunk), chunk[-1:]
        if stream.compression:
            yield Start(position, checksum(), is_whole=True)


def whole_content(path: str) -> list[Start]:
    """Return the size and checksum of what a compressed file holds, by which it is recognised if it is recompressed.

    The list has that one entry, or is empty if the file is not compressed or is damaged.
    """
    with suppress(InputError):
        return list(checksums_of_starts(path, np.empty(0, np.int64)))
    return []


class ChecksumCache:
    """It keeps the checksums of the files last converted, so that an unchanged file need not be read to compare it.

    Each entry is a stamp's fields followed by the checksum.
    """

    def __init__(self, state_folder: str, workers: Workers, name: str = "inputs") -> None:
        self._path, self._workers = fs.join(state_folder, f"{name}.jsonl.gz"), workers
        self._trusted_before_ns = time.time_ns() - _CLOCK_TICK_NS

    @cached_property
    def of_contents(self) -> ChecksumCache:
        """Return the cache beside this one, which has checksums of what compressed files hold."""
        return ChecksumCache(fs.parent(self._path), self._workers, "contents")

    def known(self, stamps: Sequence[Stamp]) -> Sequence[str | None]:
        """Return the checksum that an earlier run saved for each file, or None where the file is new or has changed.

        A change is told by the file's stamp, such as its size and times, so nothing has to be read.
        """
        entries = compact(self._entries())
        if not entries:
            return compact(None for _ in stamps)
        index = NameIndex(repr(entry[:-1]) for entry in entries)
        places = (index.first(repr(list(stamp))) for stamp in stamps)
        return compact(None if place is None else entries[place][-1] for place in places)

    def checksums(self, stamps: Sequence[Stamp]) -> Sequence[str]:
        """Return each file's checksum, to compare it with a manifest's. Only new or changed files are read."""
        known = self.known(stamps)
        unknown = compact(stamp for stamp, checksum in zip(stamps, known, strict=True) if not checksum)
        hashing = Hashing(unknown)
        with closing(self._workers.run("Comparing", hashing.work(), Memory(0, MiB), alone=False)) as results:
            fresh = iter(hashing.checksums(results))
        checksums = compact(checksum or next(fresh) for checksum in known)
        if unknown:
            self._remember_unchanged(stamps, checksums)
        return checksums

    def _remember_unchanged(self, stamps: Sequence[Stamp], checksums: Sequence[str]) -> None:
        """Remember the files that are new, or have only a new stamp.

        One with other bytes keeps its entry until it is converted, since an append needs to know what it held.
        """
        paths, versions = NameIndex(path for path, _ in self.files()), NameIndex(map(repr, self.files()))
        is_kept = compact(
            stamp.path not in paths or repr((stamp.path, checksum)) in versions
            for stamp, checksum in zip(stamps, checksums, strict=True)
        )
        if any(is_kept):
            self.remember(compact(itertools.compress(stamps, is_kept)), compact(itertools.compress(checksums, is_kept)))

    def remember(self, stamps: Sequence[Stamp], checksums: Sequence[str]) -> None:
        """Save these files' checksums, so that the next run need not read them. Older entries for their paths go."""
        if self._workers.options.dry_run:
            return
        replaced = NameIndex(stamp.path for stamp in stamps) if fs.exists(self._path) else ()
        older = (entry for entry in self._entries() if entry[0] not in replaced)
        with fs.replacing(self._path) as file, gzip.open(file, "wt", compresslevel=1) as lines:
            for chunk in in_chunks(itertools.chain(older, map(self._entry, stamps, checksums))):
                lines.write(json.dumps(chunk) + "\n")

    def _entry(self, stamp: Stamp, checksum: str) -> tuple[object, ...]:
        """Return the cache's entry for a file. One that changed a moment ago gets an entry that never matches.

        It could change again within one tick of the clock, and its times would not show it.
        """
        if max(stamp.mtime_ns, stamp.ctime_ns) >= self._trusted_before_ns:
            stamp = stamp._replace(ctime_ns=-1)
        return *stamp, checksum

    def files(self) -> Iterator[tuple[str, str]]:
        """Yield the path and the checksum of each file that the cache has."""
        return ((entry[0], entry[-1]) for entry in self._entries())

    def first_paths(self) -> Callable[[str], str | None]:
        """Return a function that finds an earlier input's path by its checksum, since a manifest records no paths.

        It answers from the cache as it is now, whatever is saved later.
        """
        entries = compact(self._entries())
        index = NameIndex(entry[-1] for entry in entries)
        return lambda checksum: next((entries[place][0] for place in index.places(checksum)), None)

    def _entries(self) -> Iterator[list[Any]]:
        """Yield the cache's entries. A missing or damaged cache is no error, since the files can be hashed again."""
        with suppress(EOFError, OSError, ValueError, zlib.error), fs.open(self._path) as file, gzip.open(file) as lines:
            for line in lines:
                yield from json.loads(line)
