"""What a conversion needs of its output, be it a dataset or a plain file."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from mmaptool.conversion.checksums import ChecksumCache
from mmaptool.conversion.options import RunOptions
from mmaptool.conversion.recipe import Recipe
from mmaptool.conversion.report import Account, Conversion
from mmaptool.conversion.sizing import Estimate
from mmaptool.files import fs
from mmaptool.files.outputs import Output
from mmaptool.files.state import State
from mmaptool.inputs.options import ReadOptions
from mmaptool.store.manifest import SHARD_NAME, Shard
from mmaptool.store.schema import FieldSpec
from mmaptool.store.writer import ShardLayout

# It settles a recipe, and returns each field's bytes for the first few rows that it gives.
FirstRows = Callable[[Recipe], Sequence[tuple[bytes, ...]]]


@dataclass(frozen=True)
class Staged:
    """Finished shards that wait in a work folder to be published, and what became of the input on the way."""

    work: str  # The shards' paths start here.
    layout: ShardLayout
    shards: Mapping[str, Sequence[Shard]]  # by split, with "" for an output that has none; one or more in each
    skipped_count: int
    skipped: Sequence[str]  # the first notes of --skip-bad
    account: Account


class OutputTarget(ABC):
    """A target knows what is at the output, which fields and shards it can hold, and how to publish them."""

    output: Output
    running: RunOptions
    keeps_checksums: bool  # It records those of its inputs, and so can tell later whether it is up to date.
    copies = 1  # how many times over the disk holds the output, at the most, as it is published

    @abstractmethod
    def refuse_clashes(self, inputs: Sequence[fs.PathName]) -> None:
        """Raise if writing here could harm an input, or a file that is someone else's."""

    def locked(self) -> AbstractContextManager[State]:
        """Keep other writers out, and finish any commit that a crash interrupted."""
        return self.output.hold(SHARD_NAME)

    @abstractmethod
    def look(self) -> None:
        """Take note of what is at the output now. This is called under the lock, unless the run is dry."""

    @abstractmethod
    def already_made(self, recipe: Recipe, cache: ChecksumCache) -> Conversion | None:
        """Return the output if this recipe made it. Raise if something else is there, and may not be replaced."""

    def left_to_do(self, recipe: Recipe, cache: ChecksumCache, first_rows: FirstRows) -> Recipe | Conversion:
        """Return the recipe without the inputs that were appended before, or the output if that is all of them."""
        return recipe

    def rows_held(self) -> dict[str, int]:
        """Return the rows that each split has, and will keep."""
        return {}

    def shard_rows(self) -> dict[str, list[int]]:
        """Return how many rows each shard of each split must have, or nothing if the conversion may choose."""
        return {}

    @abstractmethod
    def stored_fields(self, fields: tuple[FieldSpec, ...], reading: ReadOptions) -> tuple[FieldSpec, ...]:
        """Return a source's fields as this output will hold them, or raise if it cannot."""

    @abstractmethod
    def layout(self, fields: tuple[FieldSpec, ...], estimate: Estimate) -> ShardLayout:
        """Return the header and the size of the shards that the stored fields are written in."""

    @abstractmethod
    def publish(self, state: State, staged: Staged, record: Mapping[str, Any]) -> Conversion:
        """Make the staged shards the output, in one commit. `record` is the manifest's entry for this conversion."""
