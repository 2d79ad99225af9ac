"""What a column's values say of its type, in a form that adds up over blocks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np

from mmaptool.errors import InputError
from mmaptool.schema.hints import pasted
from mmaptool.schema.widening import ColumnType

MAX_CATEGORIES = 200_000  # their names are in the manifest, which every reader loads


class Word(NamedTuple):
    """A cell that is no number, kept as an example to show the user."""

    text: str
    row: int  # in its block
    place: str | None = None


@dataclass(frozen=True)
class Evidence:
    """Evidence is what some rows say of one column's type."""

    rows: int = 0  # that have the column at all
    typed: ColumnType | None = None  # all that there is to say of a typed column; the rest is about cells
    numbers: int = 0
    words: int = 0  # all else that is no gap, dates and truth values too
    gaps: int = 0
    dtypes: frozenset[np.dtype[Any]] = frozenset()  # that the numbers need
    kinds: frozenset[np.dtype[Any] | str] = frozenset()  # of the words: a dtype, "text", "bytes" or "category"
    # What else has been seen, in any cell:
    #   of numbers: "negative"; or "declared", where the file gives their type
    #   of gaps: "marker", for one spelled like NA; "null", for one among categories
    #   of dates: "zoned" or "local", and the orders of day and month from `spelling`
    #   of text: "numeral" for numbers in quotes, or else "word"; and "date" or "truth", where most cells are those
    signs: frozenset[str] = frozenset()
    lengths: tuple[frozenset[int], ...] = ()  # the least and greatest of the lists at each depth
    categories: frozenset[str] = frozenset()
    order: tuple[str, ...] = ()  # of the categories, if the input gives one
    word: Word | None = None  # the first, or the first that makes the column text
    refusal: str | None = None

    def __add__(self, later: Evidence) -> Evidence:
        """Return the evidence of these rows and some later ones together.

        Blocks are looked at one by one, and a column's type is chosen from their sum.
        """
        depths = [own | more for own, more in zip_longest(self.lengths, later.lengths, fillvalue=frozenset[int]())]
        has_new_categories = not later.categories <= self.categories  # Otherwise a large set need not be copied.
        becomes_text = "text" in later.kinds - self.kinds
        return Evidence(
            rows=self.rows + later.rows,
            typed=self.typed + later.typed if self.typed and later.typed else self.typed or later.typed,
            numbers=self.numbers + later.numbers,
            words=self.words + later.words,
            gaps=self.gaps + later.gaps,
            dtypes=self.dtypes | later.dtypes,
            kinds=self.kinds | later.kinds,
            signs=self.signs | later.signs,
            lengths=tuple(extremes(np.array(list(lengths))) for lengths in depths),
            categories=self.categories | later.categories if has_new_categories else self.categories,
            order=_merged_order(self.order, later.order),
            word=later.word if becomes_text else self.word or later.word,
            refusal=self.refusal or later.refusal,
        )

    @property
    def is_numeric(self) -> bool:
        """Return whether the column is to be read as numbers: over 99% of it is, or it holds nothing else.

        A stray word in it is then reported as a bad cell, and does not turn the whole column into text.
        """
        if self.numbers:
            return self.numbers > 99 * self.words
        return not (self.kinds or self.typed) and (bool(self.dtypes) or "marker" not in self.signs)


_NOTHING = Evidence()


class Questions(NamedTuple):
    """The questions say what there is to learn of each column that is read."""

    settled: frozenset[str] = frozenset()  # nothing, as the user has said what they are
    lenient: frozenset[str] = frozenset()  # the user says that they are numbers
    categories: frozenset[str] = frozenset()
    date_format: str | None = None
    ids: frozenset[str] = frozenset()  # only whether they hold lists


@dataclass
class Profile:
    """A profile is the evidence on every column, over a run of rows."""

    rows: int = 0
    columns: dict[str, Evidence] = field(default_factory=dict)
    keys: dict[str, dict[str, None]] = field(default_factory=dict)  # by file, where each record names its own
    locate: Callable[[int], str] | None = None  # if the rows are one block. It is slow, so it is asked once a column

    @classmethod
    def empty(cls, names: Sequence[str]) -> Profile:
        """Return the profile of no rows, which fixes the order of these columns."""
        return cls(0, dict.fromkeys(names, Evidence()))

    def add(self, later: Profile) -> None:
        """Add the evidence of later rows to this. Raise if a column comes to have too many categories."""
        self.rows += later.rows
        for path, names in later.keys.items():
            self.keys[path] = self.keys.get(path, {}) | names
        for name, evidence in later.columns.items():
            known = self.columns.get(name, _NOTHING)
            if later.locate and evidence.word and evidence.numbers and not known.word:
                # This is the first word among numbers, whose line the user may be shown.
                evidence = replace(evidence, word=evidence.word._replace(place=later.locate(evidence.word.row)))
            self.columns[name] = evidence if known == _NOTHING else known + evidence
            if len(self.columns[name].categories) > MAX_CATEGORIES:
                raise InputError(
                    f"column {name!r} has more than {MAX_CATEGORIES:,} categories, the most that a field may have",
                    f"if they are ids, list them in a file and give --vocabulary {pasted(name, 'COLUMN', '=FILE')}, "
                    f"or hash them with --hash {pasted(name, 'COLUMN', '=N')}; "
                    f"or keep them as text with --field {pasted(name, 'COLUMN', ':text')}",
                )


def _merged_order(earlier: tuple[str, ...], later: tuple[str, ...]) -> tuple[str, ...]:
    """Return the order of categories that two files give together.

    A file may list only the categories that it uses. Where two orders differ in any other way, new names go last.
    """
    if earlier == later or not later:
        return earlier
    known = set(earlier)
    return later if tuple(filter(known.__contains__, later)) == earlier else tuple(dict.fromkeys(earlier + later))


def extremes(lengths: Any) -> frozenset[int]:
    """Return the least and the greatest of some lengths, which is all it takes to tell whether they vary."""
    return frozenset((int(lengths.min()), int(lengths.max())) if len(lengths) else ())
