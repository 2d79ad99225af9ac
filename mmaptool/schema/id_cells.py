"""Reading cells as ids, in one form whatever format they came from."""

from __future__ import annotations

import ast
import json
import re
from dataclasses import replace

import numpy as np
import pyarrow as pa

from mmaptool.schema import spelling
from mmaptool.schema.cells import (
    Cells,
    Mask,
    bytes_of,
    compute,
    is_binary,
    is_text,
    matches,
    nulls_of,
    number_array,
    strings,
    text_array,
    values_of,
)
from mmaptool.schema.evidence import Evidence, extremes
from mmaptool.schema.vectors import as_lists, holds_lists

_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_ITEM = re.compile(rf"""{_QUOTED}|[^\[\],\s'"]+""")
_LIST = rf"^\s*\[\s*(?:(?:{_ITEM.pattern})\s*(?:,\s*)?)*\]\s*$"
_SIMPLE_ITEM = r"""[^\[\],\s'"\\]+"""
_SIMPLE_LIST = rf"""^\[(?:(?:'{_SIMPLE_ITEM}'|"{_SIMPLE_ITEM}")(?:,\s*|\s+|\]$))*\]?$"""
_MISSING_ITEMS = ("None", "null", "nan", "NaN")  # in a list, and not in quotes
_SEVERAL_ITEMS = rf"^\s*\[\s*(?:-?[0-9]+|{_QUOTED})(?:[,\s]+(?:-?[0-9]+|{_QUOTED}))+\s*\]\s*$"
ABBREVIATED = r"""^\s*\[.*[0-9'],?\s+\.\.\.,?\s+[-0-9']"""  # as numpy prints over 1,000 items
_BY_SAVETXT = r"^-?[0-9]\.[0-9]{18}e\+(?:0[0-9]|1[0-4])$"
_BRACKETED_WORD = r"^\[[A-Za-z_]+\]$"  # such as [deleted] or [PAD], which is more likely an id than a list


def as_ids(cells: Cells) -> tuple[pa.Array, Mask]:
    """Return cells as text or integers, with nulls where they are missing, and the mask of those that are no ids."""
    values = cells.values
    none = np.zeros(len(values), np.bool_)
    if cells.is_coded:
        codes = values_of(values)
        is_unnamed = nulls_of(values) | (codes < 0) | (codes >= len(cells.order))
        values = strings(cells.order).take(number_array(codes, is_unnamed))
    if pa.types.is_integer(values.type):
        return values, none
    if is_text(values.type) or is_binary(values.type):
        rows = bytes_of(values)
        text = text_array(rows, rows.offsets[1:] == rows.offsets[:-1])
        if cells.notation and cells.notation.decimal == ",":
            text = compute().replace_substring_regex(text, r"^(-?[0-9]+),0$", r"\1")
        return without_point_zero(text), none
    if pa.types.is_floating(values.type):  # pandas turns a column of integers into floats if it has a gap.
        floats = values_of(values)
        gaps = nulls_of(values) | np.isnan(floats)
        is_exact = (floats == np.trunc(floats)) & (np.abs(floats) < 2 ** (np.finfo(floats.dtype).nmant + 1))
        return number_array(np.where(is_exact, floats, 0).astype(np.int64), gaps), ~(is_exact | gaps)
    return pa.nulls(len(values), pa.large_string()), ~nulls_of(values)


def without_point_zero(ids: pa.Array) -> pa.Array:
    """Return text with 42.0 as 42. pandas writes whole numbers so in a column that has a gap, and np.savetxt always."""
    if not (bytes_of(ids).values == ord(".")).any():
        return ids
    if compute().match_substring(ids, "e+").true_count:
        cells = zip(ids.to_pylist(), matches(ids, _BY_SAVETXT), strict=True)
        ids = strings([str(float(cell)) if is_by_savetxt else cell for cell, is_by_savetxt in cells])
    if compute().ends_with(ids, ".0").true_count:
        return compute().replace_substring_regex(ids, r"^(-?[0-9]+)\.0$", r"\1")
    return ids


def evidence_on_ids(cells: Cells, rows: int) -> Evidence:
    """Return what a block shows of a column of ids, which is only whether it holds lists, and how long they are."""
    has_ids = bool(cells.lengths) or as_ids(cells)[0].null_count < len(cells.values)
    if holds_lists(cells):
        text = cells.values
        lists, starts_like_list = lists_of_ids(cells)[0], matches(text, r"^\s*\[")
        are_most = 2 * np.count_nonzero(starts_like_list) > np.count_nonzero(~_is_gap(text))
        is_surely_one = matches(text, _SEVERAL_ITEMS).any()
        if is_surely_one or (are_most and (starts_like_list & ~matches(text, _BRACKETED_WORD)).any()):
            cells = lists
    return Evidence(rows if has_ids else 0, lengths=tuple(map(extremes, cells.lengths)), refusal=cells.refusal)


def lists_of_ids(cells: Cells) -> tuple[Cells, Mask]:
    """Parse text like [1, 2] or ['a', 'b'] into lists, and return the mask of the cells that are not lists or gaps."""
    text = cells.values
    letters = bytes_of(text).values.tobytes()
    if b"'" not in letters and b'"' not in letters:
        lists, others = as_lists(cells)
        if any(word.encode() in letters for word in _MISSING_ITEMS):
            is_missing = values_of(compute().is_in(lists.values, value_set=strings(_MISSING_ITEMS)))
            lists = replace(lists, values=text_array(bytes_of(lists.values), is_missing))
        return lists, others
    is_gap = _is_gap(text)
    if (matches(text, _SIMPLE_LIST) | is_gap).all():  # Without their quotes, these items still stay apart.
        unquoted = compute().replace_substring(compute().replace_substring(text, "'", ""), '"', "")
        return as_lists(replace(cells, values=unquoted))
    is_list = matches(text, _LIST)
    rows = [_ITEM.findall(cell) if is_one else [] for cell, is_one in zip(text.to_pylist(), is_list, strict=True)]
    items = strings([_unquoted(item) for row in rows for item in row])
    lengths = np.array(list(map(len, rows)), np.int64)
    return Cells(items, (lengths,), null_lists=bool(is_gap.any())), ~(is_list | is_gap)


def _is_gap(text: pa.Array) -> Mask:
    return nulls_of(text) | matches(text, spelling.whole_cell(spelling.NOT_A_NUMBER, spelling.MARKER))


def _unquoted(item: str) -> str | None:
    """Return the text of one item of a list, which JSON or Python may have put in quotes, or None."""
    if item[0] not in "'\"":
        return None if item in _MISSING_ITEMS else item
    if "\\" not in item:
        return item[1:-1]
    try:
        text: str = json.loads(item) if item[0] == '"' else ast.literal_eval(item)
        text.encode()
    except (SyntaxError, ValueError):  # The backslash is no escape, and so is part of the id.
        return item[1:-1]
    return text
