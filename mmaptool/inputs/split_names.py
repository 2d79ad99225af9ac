"""The split, such as train or val, that the name of a file or folder gives."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterable

from mmaptool.files import fs

SPLIT_WORD = re.compile(
    r"(?<![a-z])(train(?:ing)?|test(?:ing)?|val(?:id(?:ation)?)?|dev|eval(?:uation)?)(?![a-z])", re.IGNORECASE
)


def split_named(name: str) -> str | None:
    """Return the split in a name: `train` for train2017 or en_train-0000.parquet, and None for train_test.csv."""
    found = {match.lower() for match in SPLIT_WORD.findall(name)}
    return sys.intern(found.pop()) if len(found) == 1 else None


def splits_of_tables(paths: Iterable[str]) -> list[str]:
    """Return the splits that the names of some tables of labels give, in order and each once."""
    return list(dict.fromkeys(filter(None, map(split_of_table, paths))))


def split_of_table(path: str) -> str:
    """Return the split that a table of labels gives its rows by its own name, as train.tsv does, or else ""."""
    return split_named(fs.name(path)) or ""
