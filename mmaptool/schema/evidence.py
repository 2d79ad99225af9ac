"""What a column's values say of its type, in a form that adds up over blocks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np

from mmaptool.errors import InputError
from mmaptool.schema.widening import ColumnType

MAX_CATEGORIES = 200_000  # their names are in the manifest, which every reader loads


class Word(NamedTuple):
    """A cell to show the user."""

    text: str
    row: int  # in its block
    place: str | None = None


@dataclass(frozen=True)
class Evidence:
    rows: int = 0  # that have the column at all
    typed: ColumnType | None = None  # all that there is to say of a typed column; the rest is about cells
    numbers: int = 0
    words: int = 0  # all else that is no gap, dates and truth values too
    gaps: int = 0
    dtypes: frozenset[np.dtype[Any]] = frozenset()  # that the numbers need
    kinds: frozenset[np.dtype[Any] | str] = frozenset()  # of the words: a dtype, "text", "bytes" or "category"
    # Of numbers: "negative", "declared". Of gaps: "marker", "null". Of dates: "zoned", "local", and the orders of day
    # and month. Of text: "numeral" for numbers in quotes and else "word", and "date" or "truth" where most cells are.
    signs: frozenset[str] = frozenset()
    lengths: tuple[frozenset[int], ...] = ()  # the least and greatest of the lists at each depth
    categories: frozenset[str] = frozenset()
    order: tuple[str, ...] = ()  # of the categories, if the input gives one
    word: Word | None = None  # the first, or the first that makes the column text
    refusal: str | None = None

    def __add__(self, later: Evidence) -> Evidence:
        depths = [both | more for both, more in zip_longest(self.lengths, later.lengths, fillvalue=frozenset[int]())]
        return Evidence(
            self.rows + later.rows,
            self.typed + later.typed if self.typed and later.typed else self.typed or later.typed,
            self.numbers + later.numbers,
            self.words + later.words,
            self.gaps + later.gaps,
            self.dtypes | later.dtypes,
            self.kinds | later.kinds,
            self.signs | later.signs,
            tuple(extremes(np.array(list(lengths))) for lengths in depths),
            self.categories if later.categories <= self.categories else self.categories | later.categories,
            _merged_order(self.order, later.order),
            later.word if "text" in later.kinds - self.kinds else self.word or later.word,
            self.refusal or later.refusal,
        )

    @property
    def is_numeric(self) -> bool:
        """Over 99% numbers, or nothing that could be anything else."""
        if self.numbers:
            return self.numbers > 99 * self.words
        return not (self.kinds or self.typed) and (bool(self.dtypes) or "marker" not in self.signs)


_NOTHING = Evidence()


class Questions(NamedTuple):
    """What there is to learn of the columns that are read."""

    settled: frozenset[str] = frozenset()  # nothing, as the user has said what they are
    lenient: frozenset[str] = frozenset()  # the user says that they are numbers
    categories: frozenset[str] = frozenset()
    date_format: str | None = None


@dataclass
class Profile:
    """The evidence on a run of rows."""

    rows: int = 0
    columns: dict[str, Evidence] = field(default_factory=dict)
    keys: dict[str, dict[str, None]] = field(default_factory=dict)  # by file, where each record names its own
    locate: Callable[[int], str] | None = None  # if the rows are one block. It is slow, so it is asked once a column

    @classmethod
    def empty(cls, names: Sequence[str]) -> Profile:
        return cls(0, dict.fromkeys(names, Evidence()))

    def add(self, later: Profile) -> None:
        self.rows += later.rows
        for path, names in later.keys.items():
            self.keys[path] = self.keys.get(path, {}) | names
        for name, evidence in later.columns.items():
            known = self.columns.get(name)
            if later.locate and evidence.word and evidence.numbers and not (known and known.word):
                evidence = replace(evidence, word=evidence.word._replace(place=later.locate(evidence.word.row)))
            total = self.columns[name] = known + evidence if known and known != _NOTHING else evidence
            if len(total.categories) > MAX_CATEGORIES:
                raise InputError(
                    f"column {name!r} has more than {MAX_CATEGORIES:,} categories, the most that a field may have",
                    "keep it as text, with --field COLUMN:text",
                )


def _merged_order(earlier: tuple[str, ...], later: tuple[str, ...]) -> tuple[str, ...]:
    """A file may list only the categories that it uses. Where two differ otherwise, new names go last."""
    if earlier == later or not later:
        return earlier
    known = set(earlier)
    return later if tuple(filter(known.__contains__, later)) == earlier else tuple(dict.fromkeys(earlier + later))


def extremes(lengths: Any) -> frozenset[int]:
    return frozenset((int(lengths.min()), int(lengths.max())) if len(lengths) else ())
