"""The contract of a format: it recognises a file, cuts it into pieces, and yields their rows. It does nothing else.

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
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from mmaptool.errors import InputError
from mmaptool.inputs.options import ReadOptions
from mmaptool.schema.rows import Records, Request, TableRow, Value
from mmaptool.schema.widening import ColumnType
from mmaptool.store.extents import StoredField
from mmaptool.store.schema import FieldSpec
from mmaptool.units import KiB, MiB

PART_BYTES = 16 * MiB  # of input, where it can be cut: small, since a unit of work is a whole number of parts
TASK_BYTES = 4 * MiB  # of rows in memory
JOB_MEMORY = 6 * TASK_BYTES  # the most that one running task and two waiting batches usually hold
_PART_FILES = 4096  # so that tiny files, too, make many parts
_OBJECT_BYTES = 256  # what Python spends on holding a value, however small


class Probe(NamedTuple):
    """What a file is known by."""

    path: str
    size: int
    compression: str | None
    head: bytes  # the first few KiB, decompressed
    suffix: str  # in lower case, without that of any compression: ".csv" for a.CSV.gz


class Format(NamedTuple):
    """A row of the registry. Its module is loaded only once a file has its `magic`."""

    name: str
    module: str  # in this package, with a `READER`
    suffixes: tuple[str, ...] = ()  # they decide only when no format knows the content
    magic: re.Pattern[bytes] | None = None
    recognises_folder: Callable[[str], bool] | None = None  # a folder that is one input

    @property
    def reader(self) -> type[Reader]:
        return _load_reader(self.module)

    def recognises(self, probe: Probe) -> bool:
        return (self.magic is None or bool(self.magic.match(probe.head))) and self.reader.recognises(probe)


@functools.cache
def _load_reader(module: str) -> type[Reader]:
    found: type[Reader] = importlib.import_module(f"{__package__}.{module}").READER
    return found


@dataclass(frozen=True, slots=True)
class Input:
    path: str
    format: Format
    size: int  # 0 for a folder
    root: str | None = None  # the folder, or the fixed start of the glob, that it was found under
    error: InputError | None = None  # why its format could not be told, if it is to be skipped
    split: str = ""  # that its name gives it, with --split auto
    metadata: str | None = None  # the table of labels that was found with an image or a recording

    def __reduce__(self) -> tuple[Any, ...]:
        """Several times faster than a dataclass's own, for lists of millions."""
        return Input, _fields_of_input(self)


_fields_of_input = operator.attrgetter(*Input.__slots__)


class Piece(NamedTuple):
    """A range of one input that can be read on its own. What `start` and `stop` count is up to its reader."""

    item: Input
    size: int  # bytes of input, which its blocks' sizes should add up to
    rows: int | None = None  # only if certain; shards then come out exactly full
    start: int = 0
    stop: int | None = None
    detail: Any = None  # the reader's own plain data


class Outline(NamedTuple):
    """What is known of an input before its rows are read."""

    pieces: Sequence[Piece]
    types: Mapping[str, ColumnType] = {}  # of the wanted columns, if it declares them
    job_memory: int = 0
    checksums: Sequence[tuple[str, int, str]] = ()  # the path, size and xxh3-128 of files that must match them
    names: Sequence[str] = ()  # of all its columns, if it declares the types of only some


class Block(NamedTuple):
    """`read` is called once at most, on any thread, perhaps after the listing has ended."""

    read: Callable[[], Records]
    size: int  # bytes of input, for progress and estimates
    rows: int | None = None  # only if certain; it can then be passed over without being read
    weight: int | None = None  # if it is small: its share of the TASK_BYTES that are read together
    streamed: bool = False  # a piece of one huge row


class Pending(NamedTuple):
    """A value yet to be decoded. `load` raises InputError if it cannot be."""

    load: Callable[[], Value]
    memory: int  # of what is held for it, and of the result
    measure_work: Callable[[], int] = int  # what loading takes on top; slower, so it is asked of a few only

    @classmethod
    def refused(cls, error: InputError) -> Pending:
        """A value that cannot be read, which matters only if --field keeps it."""

        def load() -> Value:
            raise error

        return cls(load, 0)


class Sample(NamedTuple):
    """One row, in place of a block, from a format whose rows come one at a time."""

    where: str
    size: int  # bytes of input
    members: Mapping[str, Pending | Value]
    damage: InputError | None = None
    row: TableRow | None = None  # that holds its other columns

    @property
    def names(self) -> Sequence[str]:
        return self.row.names if self.row else list(self.members)

    @property
    def weight(self) -> int:
        return sum(map(_memory_of, self.members.values())) + (self.row.memory if self.row else 0)

    def job_memory(self) -> int:
        """A row is copied into its column, and two more may wait to be written."""
        work = [member.measure_work() for member in self.members.values() if isinstance(member, Pending)]
        return JOB_MEMORY + 3 * self.weight + max(work, default=0)

    def load(self, names: Sequence[str], *, only: bool, hint: str) -> dict[str, Value]:
        """The values of these members, which it must have, and perhaps `only` these."""
        if self.damage:
            raise self.damage
        members = {name: self.members[name] for name in names if name in self.members}
        if not self.row and (len(members) < len(names) or (only and len(members) < len(self.members))):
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
    """Made once for all the inputs of a conversion, then pickled, and shared by threads. Making one is cheap."""

    family = ""  # formats of one family can be converted together; without one, a format stands alone
    has_headers = False  # `cut` knows for sure whether an input can be read, and how many rows it has
    has_cells = False  # its columns are `Cells`, whose types only all the rows together tell
    columns_vary = False  # each row names its own, so only reading them all tells which there are
    maps_in_place = False  # it has `locate`
    job_memory = JOB_MEMORY
    base_memory = 0  # held however many jobs run
    least_piece_bytes = 16 * KiB  # opening a file takes about as long as reading this much of one
    incomplete_hint = "every sample needs the same fields; --field keeps only those that it names"

    def __init__(self, inputs: Sequence[Input], options: ReadOptions, among: Sequence[Input] = ()) -> None:
        """`among` are all the inputs that were given, if only some of them are to be read."""
        self.inputs, self.options, self.among = inputs, options, among or inputs

    @staticmethod
    def recognises(probe: Probe) -> bool:
        """A closer look at a file that has the format's magic, if it has one."""
        return True

    @staticmethod
    def files(path: str) -> list[str]:
        """Every file that an input's rows come from."""
        return [path]

    def cut(self, item: Input, request: Request) -> Outline:
        """A cut that is a guess is refuted by a block, with `WrongGuess`."""
        return Outline([Piece(item, item.size)])

    def starts_part(self, piece: Piece, run: Sequence[Piece], run_bytes: int) -> bool:
        """Whether a piece is better not gathered with the run before it."""
        return run_bytes + piece.size > PART_BYTES

    @abstractmethod
    def blocks(self, piece: Piece, request: Request) -> Iterator[Block | Sample]:
        """In order and lazily. A file that names its columns has a block even if it has no rows."""

    def held_memory(self, piece: Piece, request: Request) -> int:
        """What is held while the piece is open, however many of its blocks are being read."""
        return 0

    def categories(self) -> Mapping[str, tuple[str, ...]]:
        """The names for the codes in samples' members, such as a label."""
        return {}

    def recipe(self) -> Mapping[str, Any]:
        """JSON, without paths, for whatever else decides the rows, such as labels taken from folder names."""
        return {}

    def describe(self, item: Input) -> Description | None:
        """If headers tell the fields. Otherwise the first rows do, and `details` are added."""
        return None

    def details(self, item: Input) -> dict[str, Any]:
        return {}

    def locate(self, item: Input) -> list[StoredField]:
        """Where the rows lie, for mapping them."""
        raise InputError(
            f"{item.path} is {item.format.name}, which cannot be read in place", "`mmaptool convert` it first"
        )


class WholeFileReader(Reader):
    """For a format whose files are never cut, and may be tiny."""

    least_piece_bytes = 0

    def starts_part(self, piece: Piece, run: Sequence[Piece], run_bytes: int) -> bool:
        return run_bytes >= PART_BYTES or len(run) == _PART_FILES


def reader_for(item: Input, options: ReadOptions) -> Reader:
    if item.error:
        raise item.error
    return item.format.reader([item], options)
