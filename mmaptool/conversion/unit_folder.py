"""Where a unit keeps its shards, and the lines of the journal that vouches for them."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

from mmaptool.files import fs
from mmaptool.files.locks import scratch_folder, try_lock
from mmaptool.store.manifest import Shard, ShardFile
from mmaptool.units import MiB

JOURNAL_NAME = "journal"
UPLOAD_MEMORY = 2 * fs.CHUNK_BYTES  # the last part of a file, which is copied, and small files that go together
_SMALL_BYTES = MiB // 2
_LOCK_POLL_SECONDS = 0.1


class DiskFolder:
    """Shards are written in place. The journal is JSON lines, of which a torn last one never counted."""

    def __init__(self, local: Path, journal: IO[bytes]) -> None:
        self.local, self._journal = local, journal

    def entries(self) -> Iterator[Any]:
        intact = self._journal.seek(0)
        for line in self._journal:
            try:
                yield json.loads(line if line.endswith(b"\n") else b"")
            except ValueError:
                break
            intact += len(line)
        if self._journal.seek(0, 2) > intact:
            self._journal.truncate(intact)

    def keep(self, shard: Shard) -> Shard:
        return shard

    def append(self, entry: Any) -> None:
        fs.sync_folder(self.local)
        self._journal.write(json.dumps(entry).encode() + b"\n")
        fs.sync(self._journal)


class BucketFolder:
    """Each shard is written here, uploaded and deleted. Each line of the journal is an object.

    Two workers may run one unit at once. Their lines agree in all but their files' names, so either's will do.
    """

    def __init__(self, local: Path, url: str) -> None:
        self.local, self._url = local, url
        self._attempt, self._lines = os.urandom(4).hex(), 0

    def entries(self) -> Iterator[Any]:
        names = fs.sizes_under(self._url)
        while (name := self._next_name) in names:
            try:
                yield json.loads(fs.read(fs.join(self._url, name)))
            except ValueError:
                break
            self._lines += 1

    @property
    def _next_name(self) -> str:
        return f"{JOURNAL_NAME}-{self._lines:06d}"

    def keep(self, shard: Shard) -> Shard:
        list(fs.ask_each(self._upload, [file for file in shard if file.bytes < _SMALL_BYTES], self._url))
        list(map(self._upload, [file for file in shard if file.bytes >= _SMALL_BYTES]))
        files = {
            name: {role: replace(file, path=f"{file.path}.{self._attempt}") for role, file in roles.items()}
            for name, roles in shard.files.items()
        }
        return Shard(shard.rows, files)

    def _upload(self, file: ShardFile) -> None:
        name = file.path.rpartition("/")[2]
        fs.upload(self.local / name, fs.join(self._url, f"{name}.{self._attempt}"))
        (self.local / name).unlink()

    def append(self, entry: Any) -> None:
        fs.write(fs.join(self._url, self._next_name), json.dumps(entry).encode())
        self._lines += 1


UnitFolder = DiskFolder | BucketFolder


@contextmanager
def open_unit_folder(path: str) -> Iterator[UnitFolder]:
    if fs.is_url(path):
        with scratch_folder() as scratch:
            (scratch / fs.name(path)).mkdir()
            yield BucketFolder(scratch / fs.name(path), path)
        return
    fs.make_folder(path)
    with Path(path, JOURNAL_NAME).open("a+b") as file:
        while not try_lock(file):  # another runs it, such as a worker that the scheduler has wrongly given up for dead
            time.sleep(_LOCK_POLL_SECONDS)
        yield DiskFolder(Path(path), file)


def is_journal(path: str) -> bool:
    return path.rpartition("/")[2].startswith(JOURNAL_NAME)
