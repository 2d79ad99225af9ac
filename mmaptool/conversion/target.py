"""What a conversion needs to know of its output, be it a dataset or a plain file."""

from __future__ import annotations

import os
import shutil
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mmaptool.conversion.options import RunOptions, WriteOptions
from mmaptool.conversion.planning import Estimate
from mmaptool.conversion.recipe import ChecksumCache, Recipe
from mmaptool.conversion.report import Conversion
from mmaptool.conversion.state import State, hold_state
from mmaptool.errors import NoRoomError, UsageError
from mmaptool.files import fs, urls
from mmaptool.files.remote.service import read_only
from mmaptool.inputs.options import ReadOptions
from mmaptool.inputs.source import Source
from mmaptool.machine.system.cores import usable_cores
from mmaptool.machine.system.filesystems import filesystem_of
from mmaptool.store.manifest import Shard
from mmaptool.store.schema import FieldSpec
from mmaptool.store.writer import ShardLayout
from mmaptool.units import MiB

_DEFAULT_SHARD_BYTES = 256 * MiB
_DEFAULT_MOST_SHARDS = 4096  # far below any limit on mappings, even with several files to a shard


@dataclass(frozen=True)
class Staged:
    """Finished shards that wait in a work folder."""

    work: str  # the shards' paths start here
    layout: ShardLayout
    shards: Mapping[str, Sequence[Shard]]  # by split, with "" for an output that has none; one or more in each


class OutputTarget(ABC):
    root: str  # the folder that its files go in
    state_folder: str
    keeps_checksums: bool
    copies = 1  # how many times over the disk holds the output, at the most, as it is published

    def __init__(self, path: str, writing: WriteOptions, running: RunOptions) -> None:
        self.path, self.writing, self.running = path, writing, running
        if fs.is_url(path):
            return
        folder = fs.parent(path)
        while not fs.exists(folder) and folder != fs.parent(folder):
            folder = fs.parent(folder)
        refuse_non_folder(folder)

    def local_disk(self, needed: int, shard_bytes: int) -> tuple[int, int]:
        """What an output of this size takes on this machine's disk, and what is free there."""
        if fs.is_url(self.state_folder):  # each job holds the shard that it is writing
            jobs = 0 if self.running.scheduler else self.running.jobs or usable_cores()
            return min(needed, jobs * shard_bytes), shutil.disk_usage(tempfile.gettempdir()).free
        return needed, shutil.disk_usage(next(each for each in Path(self.state_folder).parents if each.exists())).free

    @abstractmethod
    def refuse_clashes(self, inputs: Sequence[fs.PathName]) -> None:
        """Raise if writing here could harm an input, or a file that is someone else's."""

    @abstractmethod
    def look(self) -> None:
        """Note what is there. Called under the lock, unless the run is dry."""

    @abstractmethod
    def already_made(self, recipe: Recipe, cache: ChecksumCache) -> Conversion | None:
        """The output, if this recipe made it. Raises if something else is there, and may not be replaced."""

    def left_to_do(self, recipe: Recipe, reading: ReadOptions, cache: ChecksumCache) -> Recipe | Conversion:
        """The recipe less the inputs that were appended before, or the output as it stands if that is all of them."""
        return recipe

    @abstractmethod
    def stored_fields(self, source: Source) -> tuple[FieldSpec, ...]:
        """A settled source's fields as this output holds them."""

    @abstractmethod
    def layout(self, fields: tuple[FieldSpec, ...], estimate: Estimate) -> ShardLayout: ...

    @abstractmethod
    def publish(self, state: State, staged: Staged, record: Mapping[str, Any]) -> Conversion: ...


def state_folder_in(root: str, name: str) -> str:
    """A URL wherever files are best written whole: in a bucket, be it mounted or not."""
    may_be_mounted = not fs.is_url(root) and os.name != "nt"  # where no type tells, and asking wakes every drive
    is_mounted = may_be_mounted and (found := filesystem_of(root)) and found.medium == "bucket"
    return fs.join(urls.MOUNT + root if is_mounted else root, name)


@contextmanager
def hold_output(state_folder: str, root: str, output: str) -> Iterator[State]:
    hold = hold_state
    if fs.is_url(state_folder):
        from mmaptool.conversion.remote_state import hold_remote_state

        hold = hold_remote_state
    try:
        with hold(state_folder, root, output) as state:
            yield state
    except OSError as error:
        if error.errno not in fs.NO_ROOM:
            raise
        where = f" by way of {tempfile.gettempdir()} (TMPDIR)" * fs.is_url(state_folder)
        raise NoRoomError(
            f"there is no room to write {output}{where}: {error.strerror}",
            "make room and run the same command: it carries on from what is finished",
        ) from error


def output_path(output: fs.PathName) -> str:
    if output == "":  # an unset shell variable, which would be taken for the working folder
        raise UsageError("the output's name is empty", "name a folder or a file")
    if (path := fs.parse(output)).startswith((*urls.WEB, urls.HUB)):
        raise read_only(path)
    return os.path.expanduser(path)


def default_shard_bytes(estimate: Estimate) -> int:
    size = _DEFAULT_SHARD_BYTES
    while estimate.nbytes > size * _DEFAULT_MOST_SHARDS:
        size *= 2
    return size


def refuse_non_folder(path: str) -> None:
    if fs.exists(path) and not fs.is_folder(path):
        found = "a file" if fs.exists(fs.resolve(path)) else "a link that leads nowhere"
        raise UsageError(f"{path} is {found}, where the output needs a folder", "write elsewhere")


def refuse_overwriting(outputs: Sequence[str], inputs: Sequence[fs.PathName]) -> None:
    """By identity, so that no link or other spelling of a path gets past."""

    def identity(path: fs.PathName) -> object:
        return fs.status(path).identity or fs.resolve(path)

    existing = {identity(path) for path in outputs if fs.is_file(path)}
    for path in inputs if existing else ():
        if identity(path) in existing:
            raise UsageError(f"{path} is both an input and the output", "an input is never changed: write elsewhere")
