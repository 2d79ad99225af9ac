"""This module reads the blocks of JSON that Arrow cannot, with the standard library.

Arrow cannot hold a column of mixed types, keep a number as it was written, take a record that is no object or is over
1 MB long, or go on past a broken record and name its line.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from json.encoder import encode_basestring
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from mmaptool.errors import DamagedError, InputError
from mmaptool.inputs.tables import json_syntax
from mmaptool.inputs.tables.json_syntax import MAX_CELLS, Style
from mmaptool.inputs.tables.text_file import Position
from mmaptool.schema.cells import MAX_DEPTH, Cells, Notation, refused, strings
from mmaptool.schema.rows import Records, Request, check_width

_BARE_NAME = "data"  # of the column that holds records which are no objects
# A mark that no word follows, since one that a word follows is inside a string.
_BEFORE_VALUE = re.compile(rb"[,:\[](?! ?(?!true|false|null|NaN|Infinity)[A-Za-z\x80-\xff])")
_MEND = "mend the record, or leave out such records with --skip-bad"


class _Number(str):
    """A _Number is a JSON number as it was written, so that no digit is lost before its column has a type."""

    __slots__ = ()


def memory_to_read(data: bytes) -> int:
    """Estimate the memory that parsing a block of JSON in Python takes, so that a huge record can be planned for.

    The factors are measured: several copies of the text, and an object for each value.
    """
    is_ascii = data.isascii() and b"\\u" not in data
    copies = 6 if is_ascii else 10  # Python may spend four bytes on every character of a string
    return copies * len(data) + 300 * sum(1 for _ in _BEFORE_VALUE.finditer(data))


def read_irregular(data: bytes, position: Position, style: Style, request: Request) -> Records:
    """Parse a block of JSON records with the standard library, as the slow fallback where Arrow cannot.

    Each value is kept as text, to be typed later, and each record that is not valid becomes a fault with its line.
    """
    records, lines, faults = [], [], []
    for line, text in json_syntax.numbered_records(data, style):
        try:
            records.append(values_by_column(_decode(text)))
            lines.append(line)
        except ValueError as error:
            faults.append(_fault(error, position, line))
    names = tuple(dict.fromkeys(name for record in records for name in record))
    check_width(len(names), position.path)
    wanted = [name for name in names if request.wants(name)]
    if len(wanted) * len(records) > MAX_CELLS:
        raise InputError(
            f"{position.name_line(0)}: the records from here have {len(wanted):,} keys",
            "list the keys that you want with --field",
        )
    columns = {}
    for name in wanted:
        values = [record.get(name) for record in records]
        if name in request.verbatim:
            values = [_as_json(value) if _is_list_for_text(value, request) else value for value in values]
        columns[name] = _cells_from(values)
    return Records(len(records), names, columns, lambda row: position.name_line(lines[row]), faults)


def _fault(error: ValueError, position: Position, line: int) -> DamagedError:
    """Return the error for a JSON record that cannot be parsed, with its line in the file and the text at fault."""
    if not isinstance(error, json.JSONDecodeError):
        return DamagedError(f"{position.name_line(line)}: {error}", _MEND)
    found = error.doc[error.pos : error.pos + 20]
    reason = f"{error.msg.removesuffix(' at').lower()}, at {found!r}" if found else "the record ends too soon"
    return DamagedError(f"{position.name_line(line + error.lineno - 1)}: it is not JSON: {reason}", _MEND)


_DECODER = json.JSONDecoder(
    parse_float=_Number, parse_int=_Number, parse_constant=_Number, object_pairs_hook=json_syntax.without_repeats
)


def _decode(record: bytes) -> Any:
    """Return a record's value, or raise a ValueError that says what is wrong with it."""
    try:
        value = _DECODER.decode(record.decode())
        if b"\\ud" in record or b"\\uD" in record:
            json.dumps(value, ensure_ascii=False).encode()
    except RecursionError:
        raise ValueError(f"it is nested more than {MAX_DEPTH} deep") from None
    except UnicodeDecodeError:
        raise ValueError("it is not UTF-8") from None
    except UnicodeEncodeError:
        raise ValueError("it holds half of a surrogate pair, which is no character") from None
    return value


def values_by_column(record: Any) -> dict[str, Any]:
    """Flatten one JSON record into its values by column name, with names like `meta.url` for nested objects."""
    if not isinstance(record, dict):
        return {_BARE_NAME: record}
    if dict not in map(type, record.values()):
        return record
    return json_syntax.without_repeats(list(_flattened(record, "", 0)))


def _flattened(record: dict[str, Any], prefix: str, depth: int) -> Iterator[tuple[str, Any]]:
    """Yield each value of a nested JSON object with its dotted name, such as `meta.url`, which is its column."""
    if depth > MAX_DEPTH:
        raise ValueError(f"it is nested more than {MAX_DEPTH} deep")
    for key, value in record.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.", depth + 1)
        else:
            yield prefix + key, value


def _is_list_for_text(value: Any, request: Request, depth: int = 0) -> bool:
    """Return whether a list must be written out as JSON to go in a text field, as a chat's messages are.

    That is so for an empty list, one of records, and, if the request allows, one of strings.
    """
    if not isinstance(value, list):
        return False
    items = [item for item in value if item is not None]
    kinds = {dict, str} if request.joins_strings else {dict}
    if not items or not kinds.isdisjoint(map(type, items)):
        return True
    return depth < MAX_DEPTH and any(_is_list_for_text(item, request, depth + 1) for item in items)


def _as_json(value: Any, depth: int = 0) -> str:
    """Return a parsed value as JSON again, for a text field. Its numbers keep the spelling that they had."""
    if type(value) is str:
        return encode_basestring(value)
    if isinstance(value, _Number):
        return value
    if depth > MAX_DEPTH or not isinstance(value, (dict, list)):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, list):
        return "[" + ", ".join([_as_json(item, depth + 1) for item in value]) + "]"
    return (
        "{" + ", ".join([f"{encode_basestring(key)}: {_as_json(item, depth + 1)}" for key, item in value.items()]) + "}"
    )


def _cells_from(values: Sequence[Any]) -> Cells:
    """Turn one column's parsed JSON values into cells of text, whose type is then decided as a CSV column's is.

    Nested lists are flattened, and their lengths kept. A column that no field could hold gives cells that say why.
    """
    lengths: list[NDArray[np.int64]] = []
    has_null_lists = False
    types = set(map(type, values))
    while list in types:
        if types - {list, type(None)}:
            return refused("holds lists beside single values")
        if len(lengths) + 1 >= MAX_DEPTH:
            return refused(f"holds lists more than {MAX_DEPTH} deep")
        has_null_lists = has_null_lists or type(None) in types
        lengths.append(np.array([len(value or ()) for value in values], np.int64))
        values = [item for value in values for item in value or ()]
        types = set(map(type, values))
    if dict in types:
        return refused("holds lists of records")
    if types <= {type(None)}:
        return Cells(pa.nulls(len(values)), tuple(lengths), null_lists=has_null_lists)
    is_string = np.array([type(value) is str for value in values])
    if bool in types:
        values = [json.dumps(value) if isinstance(value, bool) else value for value in values]
    return Cells(strings(values), tuple(lengths), Notation(), is_string, null_lists=has_null_lists)
