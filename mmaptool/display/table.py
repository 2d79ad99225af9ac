"""A table that can be drawn on a terminal or on a page."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias


class Meter(NamedTuple):
    """A Meter is a bar that shows how full something is. A verdict gives it a colour."""

    fraction: float
    verdict: str = ""


class Remark(NamedTuple):
    """A Remark is a cell of faint text, after an `alert` that stands out."""

    text: str
    alert: str = ""


Cell: TypeAlias = str | Meter | Remark


class Table(NamedTuple):
    rows: Sequence[Sequence[Cell]]
    header: Sequence[str] = ()
    right: Sequence[int] = ()  # the columns of numbers, which are aligned to the right


def plain(text: object) -> str:
    """Return the text with control characters spelled out, so that it cannot drive the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))
