"""The contract of a format: it recognises a file, cuts it into pieces, and lists their blocks. It does nothing else.

Pieces may go to different machines. Listing a piece's blocks is the work that must be done in order, such as
decompressing; the blocks are then read on a pool of threads. Both cuts depend on the inputs and options alone, which is
why any number of workers gives the same files. Shard boundaries and shuffles follow from them, so they never change.

A reader raises InputError for what it cannot read. Whether that ends the run is not its concern.
"""

from __future__ import annotations

import functools
import importlib
import operator
import re
import sys
import typing
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Generic

import numpy as np

from mmaptool.errors import InputError
from mmaptool.files import fs
from mmaptool.inputs.options import ReadOptions
from mmaptool.inputs.partitions import Partitions, partitions_as_text
from mmaptool.schema.picks import mentioned
from mmaptool.schema.rows import Records, Request, TableRow, Value
from mmaptool.schema.widening import ColumnType
from mmaptool.store.extents import StoredField
from mmaptool.store.schema import FieldSpec
from mmaptool.units import KiB, MiB

if TYPE_CHECKING or sys.version_info < (3, 11):  # Elsewhere, importing typing_extensions would slow every start.
    from typing_extensions import NamedTuple, TypeVar

    Rows = TypeVar("Rows", default=Records)
else:
    from typing import NamedTuple

    Rows = typing.TypeVar("Rows")

PART_BYTES = 16 * MiB  # of input, where it can be cut. It is small, since a task is a whole number of parts.
BATCH_BYTES = 4 * MiB  # of rows that are in memory together
JOB_MEMORY = 6 * BATCH_BYTES  # the most that one block being read and two waiting batches usually hold
_PART_FILES = 4096  # the most files in a part, so that tiny files make many parts too
_OBJECT_BYTES = 256  # what Python spends on holding a value, however small


class Probe(NamedTuple):
    """What a file's format is recognised by."""

    path: str
    size: int
    compression: str | None
    head: bytes  # the first few KiB, decompressed
    suffix: str  # in lower case, without that of any compression: ".csv" for a.CSV.gz


class Format(NamedTuple):
    """A row of the registry. Its module is loaded only for a file that has its `magic` or passes its `may_be`."""

    name: str
    module: str  # in this package, with a `READER`
    suffixes: tuple[str, ...] = ()  # They decide only when no format knows the content.
    magic: re.Pattern[bytes] | None = None
    recognises_folder: Callable[[str], bool] | None = None  # for a folder that is one input
    may_be: Callable[[Probe], bool] | None = None  # for a file that can be in this format without the magic

    @property
    def reader(self) -> type[Reader]:
        return _load_reader(self.module)


@functools.cache
def _load_reader(module: str) -> type[Reader]:
    reader: type[Reader] = importlib.import_module(f"{__package__}.{module}").READER
    return reader


# It is never changed, but a frozen one takes five times as long to make, which each pass over a long list does anew.
@dataclass(slots=True, unsafe_hash=True)
class Input:
    """An input is one file, or one folder that is read as a whole, such as a dataset."""

    path: str
    format: Format
    size: int  # 0 for a folder
    root: str | None = None  # the folder, or the fixed start of the glob, that it was found under
    error: InputError | None = None  # why its format could not be told, if it is to be skipped
    split: str = ""  # the one that its name gives it, with --split auto
    metadata: str | None = None  # the table of labels that was found with an image or a recording
    start: int = 0  # Its rows before this offset in its decompressed bytes are not read, since the output has them.

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as a plain tuple, which is several times faster than a dataclass's own way, for lists of millions."""
        return Input, _fields_of_input(self)


_fields_of_input = operator.attrgetter(*Input.__slots__)


class Piece(NamedTuple):
    """A piece is a range of one input that can be read on its own. Its reader decides what `start` and `stop` count."""

    item: Input
    size: int  # bytes of input, which its blocks' sizes should add up to
    rows: int | None = None  # only if certain; shards then come out exactly full
    start: int = 0
    stop: int | None = None
    detail: Any = None  # the reader's own plain data


class Outline(NamedTuple):
    """An outline is what is known of an input before its rows are read."""

    pieces: Sequence[Piece]
    types: Mapping[str, ColumnType] = {}  # of the wanted columns, if it declares them
    job_memory: int = 0
    checksums: Sequence[tuple[str, int, str]] = ()  # the path, size and xxh3-128 of files that must match them
    names: Sequence[str] = ()  # of all its columns, if it declares the types of only some


class Block(NamedTuple, Generic[Rows]):
    """A block is a few MiB of rows that are yet to be read: `Records` from a reader, or a `Batch` from a source.

    `read` is called once at most, on any thread, perhaps after the listing has ended.
    """

    read: Callable[[], Rows]
    size: int  # bytes of input, for progress and estimates
    rows: int | None = None  # only if certain; it can then be passed over without being read
    weight: int | None = None  # if it is small, its share of the BATCH_BYTES that are read together
    streamed: bool = False  # It holds a stretch of one huge row.


class Pending(NamedTuple):
    """A value that is yet to be decoded. `load` raises InputError if it cannot be."""

    load: Callable[[], Value]
    memory: int  # of what is held for it, and of the result
    measure_work: Callable[[], int] = int  # what loading takes on top; it is slow, so only a few values are asked

    @classmethod
    def refused(cls, error: InputError) -> Pending:
        """Return a value that cannot be read. Its error is raised only if --field keeps it."""

        def load() -> Value:
            raise error

        return cls(load, 0)


class Sample(NamedTuple):
    """A sample is one row, which a format whose rows come one at a time lists in place of a block."""

    where: str
    size: int  # bytes of input
    members: Mapping[str, Pending | Value]
    damage: InputError | None = None
    row: TableRow | None = None  # the row of a table that holds its other columns

    @property
    def names(self) -> Sequence[str]:
        return self.row.names if self.row else list(self.members)

    @property
    def weight(self) -> int:
        """Return the memory that the sample takes once it is decoded."""
        return sum(map(_memory_of, self.members.values())) + (self.row.memory if self.row else 0)

    def job_memory(self) -> int:
        """Return what a job needs for such samples: one is copied into its column, and two may wait to be written."""
        work = [member.measure_work() for member in self.members.values() if isinstance(member, Pending)]
        return JOB_MEMORY + 3 * self.weight + max(work, default=0)

    def load(self, names: Sequence[str], *, only: bool, hint: str) -> dict[str, Value]:
        """Decode the sample's members with these names, such as an image and its label, and no others, to save time.

        Every row needs the same fields, so raise if one is missing or, with `only`, if there are others.
        """
        if self.damage:
            raise self.damage
        members = {name: self.members[name] for name in names if name in self.members}
        lacks_some, has_others = len(members) < len(names), len(members) < len(self.members)
        if not self.row and (lacks_some or (only and has_others)):
            raise InputError(
                f"{self.where}: expected the fields {', '.join(names)}, found {', '.join(self.members)}", hint
            )
        return {name: member.load() if isinstance(member, Pending) else member for name, member in members.items()}


def _memory_of(member: Pending | Value) -> int:
    if isinstance(member, Pending):
        return member.memory
    return _OBJECT_BYTES + (member.nbytes if isinstance(member, np.ndarray) else len(member))


@dataclass(frozen=True)
class Description:
    """What headers, or a small sample, tell of a file."""

    fields: Sequence[FieldSpec]
    rows: int | None  # None if only reading it all would tell, or if its members disagree
    details: Mapping[str, Any] = field(default_factory=dict)  # JSON, shown by `inspect`


class Reader(ABC):
    """A reader is made once for all the inputs of a conversion, then pickled, and shared by threads.

    Making one is cheap. Only `blocks` must be written for a new format.
    """

    family = ""  # Formats of one family can be converted together. Without one, a format stands alone.
    revision = 1  # Raise it whenever the same file and options come to give other rows. The manifest records it.
    has_headers = False  # `cut` knows for sure whether an input can be read, and how many rows it has.
    has_cells = False  # Its columns are `Cells`, whose types only all the rows together tell.
    columns_vary = False  # Each row names its own columns, so only reading them all tells which there are.
    is_columnar = False  # One column can be read without the work of reading the others.
    maps_in_place = False  # It has `locate`.
    job_memory = JOB_MEMORY
    base_memory = 0  # held however many jobs run
    least_piece_bytes = 16 * KiB  # Opening a file takes about as long as reading this much of one.
    incomplete_hint = "every sample needs the same fields; --field keeps only those that it names"

    def __init__(self, inputs: Sequence[Input], options: ReadOptions, among: Sequence[Input] = ()) -> None:
        self.inputs = inputs
        self.options = options
        self.among = among or inputs  # all the inputs that were given, of which an --append may read only some

    @staticmethod
    def recognises(probe: Probe) -> bool:
        """Take a closer look at a file that passed the registry's quick one, and return whether it is this format."""
        return True

    @staticmethod
    def files(path: str) -> list[str]:
        """Return every file that an input's rows come from."""
        return [path]

    def cut(self, item: Input, request: Request) -> Outline:
        """Cut an input into pieces; by default, one. If a cut was guessed wrongly, `blocks` raises `WrongCut`."""
        return Outline([Piece(item, item.size)])

    def starts_part(self, piece: Piece, run: Sequence[Piece], run_bytes: int) -> bool:
        """Return whether a piece should start a new part, and not join the `run` of pieces before it."""
        return run_bytes + piece.size > PART_BYTES

    @abstractmethod
    def blocks(self, piece: Piece, request: Request) -> Iterator[Block | Sample]:
        """Yield a piece's rows, in order and lazily. A file that names its columns has a block even with no rows."""

    def held_memory(self, piece: Piece, request: Request) -> int:
        """Return the memory that is held while a piece is open, however many of its blocks are being read."""
        return 0

    def categories(self) -> Mapping[str, tuple[str, ...]]:
        """Return the names for the codes in samples' members, such as the classes of a label."""
        return {}

    def count_labelled(self) -> Iterator[tuple[Input, dict[str | None, int]]]:
        """Yield each input with how many of its files the tables of labels name, by the split that those tables give.

        The split is "" for a table whose name gives none, and None for the files that have no row.
        """
        raise NotImplementedError

    def recipe(self) -> Mapping[str, Any]:
        """Return whatever decides the rows besides the files' bytes and the options, as JSON without paths.

        Labels that are taken from folder names are an example. An output is up to date only while this is the same.
        """
        return {}

    def conventions(self, item: Input) -> dict[str, Any]:
        """Return how an input's values are understood, as JSON for the manifest: a decimal mark, units or a rate.

        Under "meaning" is what must be the same in all the rows of a dataset, each by a phrase that a message can
        use, as in {"the units of t2m": "K"}. --append and --like refuse input that differs in one of those.
        """
        return {}

    def changed_since(self, revision: int, fields: Sequence[FieldSpec]) -> str | None:
        """Say how these inputs are read otherwise now than by an earlier `revision`, which made these fields of them.

        Return a clause such as "packed values are now unpacked", or None if their rows would be the same.
        """
        return None

    def context(self, item: Input) -> str:
        """Return what an input's place adds to its rows, such as its partition or class, without the path to there.

        Files with the same bytes are the same input only if this is the same too.
        """
        return ""

    def can_start_at(self, item: Input, offset: int) -> bool:
        """Return whether an input can be read with this `Input.start`, because a row starts there."""
        return False

    def describe(self, item: Input) -> Description | None:
        """Return the fields that an input's header declares, or None if they must be taken from its first rows."""
        return None

    def details(self, item: Input) -> dict[str, Any]:
        """Return what `inspect` shows beside the fields of an input that `describe` cannot describe."""
        return {}

    def locate(self, item: Input) -> list[StoredField]:
        """Return where an input's rows lie in its files, so that they can be mapped."""
        raise InputError(
            f"{item.path} is {item.format.name}, which cannot be read in place", "`mmaptool convert` it first"
        )


class WholeFileReader(Reader):
    """The base of the formats whose files are never cut, and may be tiny."""

    least_piece_bytes = 0

    def starts_part(self, piece: Piece, run: Sequence[Piece], run_bytes: int) -> bool:
        return run_bytes >= PART_BYTES or len(run) == _PART_FILES


class TableReader(Reader):
    """The base of the formats of tables. It adds the columns that folders' names give, and the gaps that --na names."""

    family = "tables"
    revision = 2
    has_cells = True
    base_memory = 32 * MiB  # pyarrow's own, and what its allocator keeps

    @abstractmethod
    def table_blocks(self, piece: Piece, request: Request) -> Iterator[Block]:
        """Yield a piece's rows as `blocks` does, but with just the columns and cells that the file holds."""

    @functools.cached_property
    def _partitions(self) -> Partitions | None:
        """Return the partitions of all the inputs, or None if no folder is named like one."""
        if not any("=" in fs.parent(item.path) for item in self.among):
            return None
        folders = (fs.parent(item.path) for item in self.among)
        return Partitions(folders, named=(item.root or fs.parent(item.path) for item in self.among))

    def recipe(self) -> Mapping[str, Any]:
        return self._partitions.recipe(item.path for item in self.inputs) if self._partitions else {}

    def changed_since(self, revision: int, fields: Sequence[FieldSpec]) -> str | None:
        """Say so if an earlier release stored a zero-padded partition, such as `zip=01`, as a number.

        It is now text, so that dataset is out of date and cannot be appended to. Otherwise return None.
        """
        codes = self._partitions.codes if self._partitions else frozenset()
        picked = set(mentioned(self.options.field))  # whose type the user may have given
        numbers = {name for spec in fields if spec.is_numeric for name in spec.columns or [spec.name]}
        changed = sorted(codes & numbers - picked)
        return f"the partition {changed[0]} is now text, which keeps its zeros" if changed else None

    def context(self, item: Input) -> str:
        return partitions_as_text(item.path)

    def blocks(self, piece: Piece, request: Request) -> Iterator[Block | Sample]:
        return self.completed_blocks(piece, request)

    def completed_blocks(self, piece: Piece, request: Request) -> Iterator[Block]:
        """Return a table's blocks with what all table formats share, so that no reader has to do it itself.

        Columns are added for Hive folders such as `year=2023`, and cells that --na names become missing.
        """
        if not (self._partitions or self.options.na):
            return self.table_blocks(piece, request)
        own = replace(request, matrices=()) if self.options.na else request  # Gaps are found among cells.
        if self._partitions and request.columns and request.columns <= set(self._partitions.names):
            own = replace(own, columns=None)  # Only the file's own columns tell how many rows it has.
        complete = functools.partial(self._complete, piece.item.path, request)
        return (block._replace(read=functools.partial(complete, block)) for block in self.table_blocks(piece, own))

    def _complete(self, path: str, request: Request, block: Block) -> Records:
        """Read a block, add the columns that its Hive folders give, and mark the cells that --na names as missing."""
        from mmaptool.schema.decoding import with_gaps  # It loads pyarrow, which recognising a file does not need.

        rows = block.read()
        if self._partitions:
            rows = self._partitions.added_to(rows, path, request)
        columns = {name: cells for name, cells in rows.columns.items() if request.wants(name)}
        return replace(rows, columns=with_gaps(columns, self.options.na))


def reader_for(item: Input, options: ReadOptions) -> Reader:
    """Return a reader for one input alone, or raise the error that kept its format from being told."""
    if item.error:
        raise item.error
    return item.format.reader([item], options)
