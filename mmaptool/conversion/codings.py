"""The options --vocabulary and --hash: opening them, recording them, and taking them over from an earlier dataset."""

from __future__ import annotations

import functools
import itertools
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from mmaptool.errors import InputError, UsageError
from mmaptool.files import fs
from mmaptool.inputs.dataset import meaning_of
from mmaptool.inputs.options import ReadOptions
from mmaptool.inputs.reader import Input
from mmaptool.inputs.vocabulary import Vocabulary
from mmaptool.schema.coding import IDS_OF, Coding
from mmaptool.schema.hints import shortened
from mmaptool.schema.id_hashing import MOST_BUCKETS, Buckets
from mmaptool.shell import quoted
from mmaptool.store.compact import compact
from mmaptool.store.manifest import Manifest
from mmaptool.units import parse_shape

VOCABULARY, HASH = "--vocabulary", "--hash"


def with_codings(reading: ReadOptions, earlier: Sequence[Sequence[str]] = ()) -> ReadOptions:
    """Return the options with each --vocabulary and --hash opened as a coding, in place of its argument.

    `earlier` has the flag, columns and value of each coding that made the dataset of --append or --like. Those are
    taken over, for the columns that the user has not named again.
    """
    if reading.unknown == "add" and not reading.precedent:
        raise UsageError(
            "--unknown add cannot add to a vocabulary, since its file is never changed",
            "add the new ids at the end of the file, or give them all one more code with --unknown last",
        )
    given = [_split(VOCABULARY, each) for each in reading.vocabulary] + [_split(HASH, each) for each in reading.hash]
    named = {name for _, columns, _ in given for name in columns.split(",")}
    inherited = [(flag, columns, value) for flag, columns, value in earlier if not named >= set(columns.split(","))]
    open_once = functools.cache(Vocabulary)

    def open_coding(flag: str, columns: str, value: str, is_inherited: bool) -> Coding:
        if flag == HASH:
            return Coding(flag, columns, value, _buckets(columns, value), is_inherited=is_inherited)
        if not fs.is_file(value):
            whose = ", the vocabulary that the dataset was made with," if is_inherited else ""
            raise InputError(f"{value}{whose} is not a file", f"give its path, as {flag} {quoted(f'{columns}=FILE')}")
        vocabulary = open_once(value)
        first_cells = [cell.strip('" ') for cell in re.split("[,;\t]", vocabulary.id_of(0))]
        has_header = any(_is_header(cell, columns.split(",")) for cell in first_cells)
        if has_header and len(first_cells) > 1:
            cause = f"{value} is a table of {len(first_cells)} columns, and a vocabulary has only an id on each line"
            raise InputError(cause, "save its column of ids alone, without a header")
        if has_header:
            cause = f"{value} starts with the name of a column, which would take the code 0 and shift all the others"
            raise InputError(cause, "save the vocabulary without a header")
        return Coding(flag, columns, value, vocabulary, reading.unknown == "last", is_inherited)

    codings = [open_coding(*each, False) for each in given] + [open_coding(*each, True) for each in inherited]
    return replace(reading, vocabulary=(), hash=(), codings=tuple(codings))


def _is_header(line: str, columns: Sequence[str]) -> bool:
    """Return whether a vocabulary's first line names a column, as `item`, `Item ID` and `movieId` do."""
    is_named_id = re.fullmatch(r"(?i:ids?|[a-z_ ]+[_ ]id)|[a-z]+I[dD]", line) is not None
    return is_named_id or line.casefold() in map(str.casefold, columns)


def _split(flag: str, argument: str) -> tuple[str, str, str]:
    """Return an argument's flag, columns and value. A URL loses its password and query, which are never recorded."""
    columns, _, value = argument.partition("=") if flag == VOCABULARY else argument.rpartition("=")
    if not (columns and value) or "://" in columns:  # A URL's query has an = too, and may be a secret.
        example = "item,history=items.txt" if flag == VOCABULARY else "user=100000"
        raise UsageError(f"{flag} needs a column, then =, and then its value", f"write it like {flag} {example}")
    return flag, columns, os.path.expanduser(fs.parse(value)) if flag == VOCABULARY else value


def _buckets(columns: str, value: str) -> Buckets:
    try:
        (size,) = parse_shape(value)
    except ValueError:
        size = 0
    if not 1 <= size <= MOST_BUCKETS:
        cause = f"{HASH} {columns}={value} does not give a number of buckets"
        raise UsageError(cause, f"give a whole number from 1 to {MOST_BUCKETS:,}")
    return Buckets(size)


def without_vocabularies(inputs: Sequence[Input], codings: Sequence[Coding]) -> Sequence[Input]:
    """Return the inputs without any vocabulary that was found beside them in a folder, where it would pass for rows."""
    paths = {fs.resolve(coding.value) for coding in codings if coding.flag == VOCABULARY}
    names = set(map(fs.name, paths))

    def is_vocabulary(item: Input) -> bool:
        return item.root is not None and fs.name(item.path) in names and fs.resolve(item.path) in paths

    return compact(itertools.filterfalse(is_vocabulary, inputs)) or inputs


def refuse_if_no_id_is_known(
    reading: ReadOptions, read_as: Mapping[str, Any], written: Manifest, unknown: Mapping[str, int]
) -> None:
    """Raise if --unknown last gave every id of a field the unknown code, which means that the vocabulary is misread.

    `unknown` counts such ids by field. Rows that follow an earlier dataset may well be all new.
    """
    meaning = meaning_of([read_as])
    for spec in () if reading.precedent or reading.map else written.fields:
        count = sum(shard.files[spec.name]["values"].data_bytes for shard in written.shards) // spec.dtype.itemsize
        if count and unknown.get(spec.name) == count:
            coding = next(each for each in reading.codings if each.coder.record == meaning.get(IDS_OF + spec.name))
            assert isinstance(coding.coder, Vocabulary)
            first = shortened(coding.coder.id_of(0))
            raise InputError(
                f"no id of {spec.name!r} is in {coding.value}, whose first line is {first!r}",
                "write one id on each line, spelled as in the data, with no quotes and no other columns",
            )


def recorded_options(codings: Sequence[Coding]) -> dict[str, Any]:
    """Return the codings as the options that make a dataset up to date. A vocabulary counts by content, not by path."""
    options: dict[str, Any] = {}
    for coding in codings:
        options.setdefault(coding.flag.lstrip("-"), {})[coding.columns] = coding.coder.record
    return options
