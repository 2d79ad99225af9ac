"""What a reader is asked for, the records that it gives, and the batch that is made of those."""

from __future__ import annotations

import bisect
import itertools
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from mmaptool.errors import InputError, UsageError
from mmaptool.schema import Rules
from mmaptool.schema.picks import columns_of, resolve_picks
from mmaptool.schema.widening import ColumnType
from mmaptool.store.columns import Column, Columns, concatenate, count_rows

if TYPE_CHECKING:
    from mmaptool.schema.cells import Cells
    from mmaptool.schema.evidence import Profile

Value: TypeAlias = NDArray[Any] | str | bytes  # of one sample
Locate: TypeAlias = Callable[[int], str]  # names a row for an error: "a.csv, line 12". It may be slow
Matrices: TypeAlias = Mapping[tuple[str, ...], NDArray[Any]]

MAX_COLUMNS = 100_000  # each costs a few KiB for every job; whole-genome expression tables have 60,000
# The names that pandas and Dask give to an index without one. Of whole numbers, it only numbers the rows.
INDEX_NAME = re.compile(r"__index_level_[0-9]+__|__null_dask_index__|Unnamed: 0(?:\.[0-9]+)?")


class Doubt(UsageError):
    """A file can be read in two ways. The `likelier` is given as options, for the commands that only show a file."""

    def __init__(self, cause: str, hint: str, **likelier: Any) -> None:
        super().__init__(cause, hint)
        self.likelier = likelier


class Contradiction(Exception):
    """The input is not as it was settled. This is no error of the user's: the conversion is settled again."""


class WrongGuess(Contradiction):
    """Some rows do not fit the types that were guessed from a sample."""

    # If integers need only become floats: the sample with those rows added, from which to guess again.
    wider_sample: Profile | None = None


class NewCategory(Contradiction):
    """A row has a category that was not among those that were collected."""


class WrongCut(Contradiction):
    """A file was cut where a record seemed to end, and that was within one."""


class NeedsMemory(Contradiction):
    """Reading on would take more memory than was set aside for one job."""

    def __init__(self, what: str, memory: int) -> None:
        super().__init__(what, memory)
        self.what = what
        self.memory = memory


@dataclass(frozen=True)
class Request:
    """A request tells a reader which columns to read, and what is known of their use. A reader may ignore all of it."""

    columns: frozenset[str] | None = None  # None is all
    rules: Rules | None = None  # in place of `columns`, before any names are known
    text: frozenset[str] = frozenset()  # needed as they are written
    verbatim: frozenset[str] = frozenset()  # and with any spaces around them
    ids: frozenset[str] = frozenset()  # of `text`, those for which integers will do as well
    joins_strings: bool = True  # a list of strings in a `verbatim` column is wanted as its JSON
    masks: frozenset[str] = frozenset()  # images of class ids
    encoded: frozenset[str] = frozenset()  # needed as the bytes that they are, and not decoded
    jpeg: frozenset[str] = frozenset()  # images that are needed as the bytes of a JPEG
    numbers: Mapping[str, np.dtype[Any]] = field(default_factory=dict)  # likely to parse as these
    matrices: tuple[tuple[str, ...], ...] = ()  # of those, ones that are only wanted side by side, with NaN for gaps
    ignores_others: bool = False  # not even the names of other columns matter
    sample: bool = False  # only a few rows from the start will be used
    types_only: bool = False  # of typed columns, only the dtypes and shapes will be used
    exact: bool = False  # a cut must not be a guess
    whole: bool = False  # a file whose rows cannot be taken back must fail before it gives any
    growth: int = 1  # how many times larger casting can make a block
    splits_rows: bool = False  # a huge row may come in pieces
    may_widen: frozenset[str] = frozenset()  # guessed to be integers, so what was read may yet be cast to floats
    record_memory: int | None = None  # what has been set aside for a job that meets a long record; None is no limit

    def wants(self, name: str) -> bool:
        return self.columns is None or name in self.columns

    def among(self, names: Sequence[str]) -> list[str]:
        """Return those of a file's columns that are wanted."""
        is_wanted = columns_of(resolve_picks(names, self.rules)).__contains__ if self.rules else self.wants
        return list(filter(is_wanted, names))


class Typed(NamedTuple):
    """A typed column's values are already what they will be stored as, but for a cast."""

    type: ColumnType
    values: Column


@dataclass(frozen=True)
class Records:
    """Records are one block's rows as a reader gives them, by the input's own columns."""

    count: int
    names: Sequence[str]  # of every column there is, read or not; none if the outline has declared them
    columns: Mapping[str, Typed | Cells]
    locate: Locate
    faults: Sequence[InputError] = ()  # records that are not among the rows, since they could not be read
    matrices: Matrices = field(default_factory=dict)  # any of `Request.matrices`, in place of their columns
    unfinished: bool = False  # a piece of one huge row of the only column, which the next block continues
    blank: int = 0  # records with nothing in them, such as lines of delimiters alone, which are not among the rows
    optional: frozenset[str] = frozenset()  # of the names, those that are left out unless --field spells them out


class TableRow(NamedTuple):
    """The row of a table that belongs to a sample, such as an image's labels."""

    table: Records
    number: int
    names: Sequence[str]  # of every column there is, those of the sample that it goes with too
    memory: int = 0  # its share of the table's


@dataclass(frozen=True)
class Batch:
    """A batch is some rows by the output's fields, with the notes and counts of how they were read."""

    columns: Columns  # may be empty, if there are no rows
    locate: Locate
    skipped: Sequence[str] = ()  # what --skip-bad passed over, each as "where: why"
    unfinished: bool = False  # as in `Records`
    tally: Counter[str] = field(default_factory=Counter)  # by the keys below, for the conversion's account


# What a tally counts. Those on the second line are followed by the name of a column or field.
READ, BLANK, BAD_ROWS, BAD_FILES = "read", "blank", "bad rows", "bad files"
FILLED, UNKNOWN, TRUNCATED, NAN, INFINITE = "filled ", "unknown ", "truncated ", "nan ", "infinite "


def join_locators(locators: Sequence[Locate], counts: Sequence[int]) -> Locate:
    """Return a function that says where in the input a row of joined batches came from, for error messages.

    Each batch has its own function in `locators`, and its number of rows in `counts`.
    """
    starts = list(itertools.accumulate(counts, initial=0))

    def locate(row: int) -> str:
        run = bisect.bisect_right(starts, row) - 1
        return locators[run](row - starts[run])

    return locate


def join_batches(batches: Sequence[Batch]) -> Batch:
    """Join batches of the same fields end to end, with their notes and tallies."""
    filled = [batch for batch in batches if count_rows(batch.columns)]
    names = filled[0].columns if filled else ()
    tally: Counter[str] = Counter()
    for batch in batches:
        tally.update(batch.tally)
    return Batch(
        columns={name: concatenate([batch.columns[name] for batch in filled]) for name in names},
        locate=join_locators([batch.locate for batch in filled], [count_rows(batch.columns) for batch in filled]),
        skipped=[note for batch in batches for note in batch.skipped],
        unfinished=any(batch.unfinished for batch in filled),
        tally=tally,
    )


def check_width(columns: int, path: str) -> None:
    """Raise if a table has more columns than the limit."""
    if columns > MAX_COLUMNS:
        raise InputError(
            f"{path} has more than {MAX_COLUMNS:,} columns, the most that a table may have",
            "save wide rows as one list column, or as .npy",
        )


def unique_names(names: Sequence[str]) -> tuple[str, ...]:
    """Return a table's column names made distinct and not empty, so that each can name a field.

    An empty one becomes `column_3`, by its place, and a second `x` becomes `x_2`.
    """
    given = set(names)
    unique: dict[str, None] = {}
    uses: dict[str, int] = {}
    for place, name in enumerate(names, 1):
        stem = candidate = name or f"column_{place}"
        while candidate in unique or (candidate != name and candidate in given):
            uses[stem] = uses.get(stem, 1) + 1
            candidate = f"{stem}_{uses[stem]}"
        unique[candidate] = None
    return tuple(unique)
