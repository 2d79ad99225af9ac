"""This module finds the row of totals with which a spreadsheet's table may end."""

from __future__ import annotations

import re

from mmaptool.inputs.tables.csv_dialect import Dialect
from mmaptool.inputs.tables.csv_sample import is_value, sample_rows
from mmaptool.inputs.tables.text_file import BLOCK_BYTES, last_line_end

_LABEL = re.compile(r"(?:grand )?(?:totals?|totale|totaal|sum|summe|gesamt):?", re.IGNORECASE)
_LABEL_STEMS = (b"tota", b"sum", b"gesamt")  # These are far quicker to look for.


def find_totals(data: bytes, dialect: Dialect, previous: bytes = b"") -> int | None:
    """Return the offset of a row like `Total,12,7.5` that ends the last block of a file, or None if none does.

    Spreadsheets add such rows, and they are no data. If the last block is that row alone, the rows above it are taken
    from the `previous` one.
    """
    last_line_bytes = len(data) - last_line_end(data, len(data) - 2)
    if last_line_bytes > BLOCK_BYTES:
        return None  # far too long for one, and for the copies that looking takes
    data = data.rstrip(b"\r\n \t" + dialect.syntax.delimiter)
    start = last_line_end(data)
    last_line = data[start:].lower()
    if not any(stem in last_line for stem in _LABEL_STEMS):
        return None
    rows = sample_rows(data[start:], dialect.syntax)
    cells = {column: cell for row in rows for column, cell in enumerate(row.at(range(row.width))) if cell}
    if len(cells) < 2:
        return None
    label = cells.pop(min(cells))
    if not _LABEL.fullmatch(label) or not all(map(is_value, cells.values())):
        return None
    earlier = data[:start] or previous
    is_usual_value = re.search(rb"(?<!\w)%b(?! ?\w)" % re.escape(label.encode()), earlier)
    if is_usual_value or dialect.syntax.open_quote(data, start) is not None:
        return None
    above = sample_rows(earlier, dialect.syntax)
    is_whole_row = len(cells) + 1 == len(dialect.names)
    columns = ((cell, [each for row in above for each in row.at([column])]) for column, cell in cells.items())
    if is_whole_row and all(_is_no_sum(cell, terms, dialect) for cell, terms in columns):
        return None
    return start


def _is_no_sum(total: str, terms: list[str], dialect: Dialect) -> bool:
    """Return whether a number cannot be the sum of a column that has these terms, as one of them is larger.

    A last row that is labelled like a total may then be data after all.
    """
    thousands = "," if dialect.decimal == "." else "."
    try:
        cells = [cell.replace(thousands, "").replace(",", ".") for cell in (total, *filter(is_value, terms))]
        number, *others = map(float, cells)
    except ValueError:
        return False
    return bool(others) and min(others) >= 0 and number < max(others)
