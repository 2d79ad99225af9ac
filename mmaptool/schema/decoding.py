"""Decoding cells as numbers, dates or truth values, and weighing what they say of their column's type."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from mmaptool.errors import UsageError
from mmaptool.schema import spelling
from mmaptool.schema.cast import LossError, cast
from mmaptool.schema.cells import (
    EXACT_FLOATS,
    Cells,
    Mask,
    Notation,
    bytes_of,
    compute,
    dtype_of,
    is_binary,
    is_text,
    mask_array,
    matches,
    nulls_of,
    strings,
    text_array,
    values_of,
    where,
)
from mmaptool.schema.dates import is_date, respell
from mmaptool.schema.evidence import Evidence, Questions, Word, extremes
from mmaptool.schema.hints import MOST_SHOWN
from mmaptool.schema.id_cells import evidence_on_ids
from mmaptool.schema.rows import Typed
from mmaptool.schema.spelling import DAY_FIRST, MONTH_FIRST, whole_cell
from mmaptool.schema.vectors import as_lists, holds_lists
from mmaptool.store.columns import Ragged

_JUDGED_BYTES = 1024
# From the finest, each unit of time with the sign that a cell needs it.
_TIME_UNITS = {"ns": r"\.[0-9]{7}", "us": r"\.[0-9]{4}", "ms": r"\.", "s": ":"}
# No number or gap starts with a letter, but for those like inf, NaN and null.
_STARTS_WORD = np.array([bytes([byte]).isalpha() and byte not in b"iInN" for byte in range(256)])
_SWAP_MARKS = bytes.maketrans(b",.", b".,")


@dataclass(frozen=True)
class Decoded:
    """Decoded cells.

    Each is a value, a gap (a missing cell) or a word (anything else). Gaps and words are 0 in `values`.
    """

    values: NDArray[Any]
    gaps: Mask
    words: Mask
    lost: tuple[int, ...] = ()  # integers that had to be rounded, and numbers that overflowed
    zoned: bool = False  # the text gave time zones, and the values are in UTC
    orders: frozenset[str] = frozenset()  # of day and month, that the text allows

    @property
    def count(self) -> int:
        """Return how many cells are values."""
        return len(self.values) - int(np.count_nonzero(self.gaps | self.words))


def with_gaps(columns: Mapping[str, Typed | Cells], spellings: Sequence[str]) -> Mapping[str, Typed | Cells]:
    """Return the columns with nulls for the cells that --na names.

    A number is one however it is written: -999 is -999.0 too.
    """
    if not spellings:
        return columns
    texts = strings(spellings)
    parsed = [decode_numbers(Cells(texts.slice(place, 1)), lenient=False) for place in range(len(texts))]
    numbers = [each.values[0].item() for each in parsed if each.count]
    return {
        name: _with_gaps(cells, texts, numbers) if isinstance(cells, Cells) else cells
        for name, cells in columns.items()
    }


def _with_gaps(cells: Cells, texts: pa.Array, numbers: Sequence[float]) -> Cells:
    """Apply --na to one column: make null each cell that is one of the `texts`, or equals one of the `numbers`."""
    values, dtype = cells.values, dtype_of(cells.values.type)
    found, decoded = np.zeros(len(values), np.bool_), None
    if is_text(values.type):
        found = values_of(compute().is_in(compute().ascii_trim_whitespace(values), value_set=texts.cast(values.type)))
        decoded = decode_numbers(cells, lenient=False) if numbers and cells.notation else None
    elif dtype is not None and dtype.kind in "iuf":
        decoded = decode_typed(values)
    if decoded:
        with np.errstate(over="ignore"):
            for number in numbers:
                found = found | ((decoded.values == number) & ~(decoded.gaps | decoded.words))
    if not found.any():
        return cells
    return replace(cells, values=compute().if_else(mask_array(found), pa.nulls(len(values), values.type), values))


def decode_typed(array: pa.Array) -> Decoded:
    """Return an Arrow array that needs no parsing in the form that the parsers give: values, and a mask of nulls."""
    values, gaps = values_of(array), nulls_of(array)
    if array.null_count:
        values = values.copy()
        values[gaps] = 0
    return Decoded(values, gaps, np.zeros(len(array), np.bool_), zoned=_has_zone(array))


def _has_zone(array: pa.Array) -> bool:
    return bool(getattr(array.type, "tz", None))


def first_rounded(text: pa.Array, values: NDArray[Any]) -> int | None:
    """Return the index of the first decimal that lost digits in becoming a float, so that it can be refused.

    A float64 keeps any 15 digits, so only longer numbers are compared.
    """
    is_long = matches(text, r"[1-9](?:\.?[0-9]){14,}\.?[1-9]")
    for index in np.flatnonzero(is_long).tolist():
        if Decimal(str(values[index])) != Decimal(text[index].as_py()):
            return int(index)
    return None


def decode_numbers(cells: Cells, *, lenient: bool) -> Decoded:
    """Parse text as numbers. If `lenient`, the user asked for numbers, so 007 and a JSON string of digits count."""
    notation = cells.notation or Notation()
    text = _with_decimal_points(cells.values) if notation.decimal == "," else cells.values
    rows = bytes_of(text)
    candidates = np.diff(rows.offsets) > 0
    if not lenient:
        candidates &= ~(_has_leading_zero(text, rows) | cells.quoted)
    if _seem_plain(rows, candidates):
        with contextlib.suppress(pa.ArrowInvalid):
            return _spread(cells.values, candidates, *_parse_numbers(where(text, candidates)))

    # Some cells are no numbers, or are spelled in a way that Arrow does not read.
    patterns = [spelling.NUMBER, spelling.GROUPED_NUMBER] if notation.grouped else [spelling.NUMBER]
    candidates &= matches(text, whole_cell(*patterns))
    numbers = where(text, candidates)
    if notation.grouped:
        numbers = compute().replace_substring_regex(numbers, spelling.GROUP_MARKS, "")
    numbers = compute().ascii_ltrim(compute().ascii_trim_whitespace(numbers), "+")
    numbers = compute().replace_substring(numbers, spelling.MINUS, "-")
    return _spread(cells.values, candidates, *_parse_numbers(numbers))


def _with_decimal_points(text: pa.Array) -> pa.Array:
    """Swap commas and points, so that 1.234,5 becomes 1,234.5."""
    rows = bytes_of(text)
    return text_array(replace(rows, values=np.frombuffer(rows.values.tobytes().translate(_SWAP_MARKS), np.uint8)))


def _has_leading_zero(text: pa.Array, rows: Ragged) -> Mask:
    """Return the mask of cells like the postcode 01234. The slow pattern runs only if some cell starts like one."""
    starts = rows.offsets[:-1][np.diff(rows.offsets) > 1]
    first, second = rows.values[starts], rows.values[starts + 1]
    if ((first <= ord(" ")) | ((first == ord("0")) & (second >= ord("0")))).any():
        return matches(text, whole_cell(spelling.CODE))
    return np.zeros(len(text), np.bool_)


def _seem_plain(rows: Ragged, allowed: Mask) -> bool:
    """Return whether a direct cast is worth a try: it is much faster than a pattern, but slower if it fails."""
    if not allowed.any():
        return True
    first = rows.row(int(allowed.argmax()))[:_JUDGED_BYTES].tobytes()
    return bool(re.fullmatch(f"-?{spelling.DIGITS}".encode(), first, re.IGNORECASE)) and not _without(rows, b"+-.eE")


def _without(rows: Ragged, signs: bytes) -> bytes:
    """Return what is left of all the rows' bytes without their digits and these signs."""
    if rows.values.min(initial=ord("0")) >= ord("0") and rows.values.max(initial=0) <= ord("9"):  # This is quicker.
        return b""
    return rows.values.tobytes().translate(None, b"0123456789" + signs)


def _parse_numbers(text: pa.Array) -> tuple[NDArray[Any], list[int]]:
    """Parse numbers as int64, uint64 or float64, whichever is the first to hold them all.

    Also return the indices of those that float64 rounded though they are integers, or that overflowed.
    """
    if not _without(bytes_of(text), b"+-"):
        integers = compute().ascii_ltrim(text, "+") if _has_plus(text) else text
        for kind in (pa.int64(), pa.uint64()):
            with contextlib.suppress(pa.ArrowInvalid):
                return values_of(integers.cast(kind)), []
    values = values_of(text.cast(pa.float64()))
    is_large = np.abs(values) >= EXACT_FLOATS
    if not is_large.any():
        return values, []
    is_integer, has_overflowed = matches(text, r"^[-+]?[0-9]+$"), np.isinf(values) & matches(text, "[0-9]")
    suspects = is_large & (is_integer | has_overflowed)
    written = zip(np.flatnonzero(suspects).tolist(), where(text, suspects).to_pylist(), strict=True)
    return values, [index for index, cell in written if f"{abs(values[index]):.0f}" != cell.lstrip("+-0")]


def _has_plus(text: pa.Array) -> bool:
    """Return whether some integer has a plus sign, which Arrow does not read, and none has a second sign after it."""
    data = bytes_of(text).values.tobytes()
    return b"+" in data and b"++" not in data and b"+-" not in data


def _spread(text: pa.Array, found: Mask, values: NDArray[Any], lost: list[int] | None = None) -> Decoded:
    """Return a parser's result for a whole column, given the `values` of only the cells that it `found` valid.

    Each other cell is marked as a gap if it spells a missing value, or else as a word, which is not of this type.
    """
    gaps = np.zeros(len(text), np.bool_)
    if len(values) < len(text):
        others = where(text, ~found)
        gaps[~found] = nulls_of(others) | matches(others, whole_cell(spelling.NOT_A_NUMBER, spelling.MARKER))
        parsed, values = values, np.zeros(len(text), values.dtype)
        values[found] = parsed
    return Decoded(values, gaps, ~(found | gaps), tuple(np.flatnonzero(found)[lost].tolist()) if lost else ())


def decode_truths(cells: Cells, *, lenient: bool) -> Decoded:
    """Parse text as true or false. Unless `lenient`, a JSON string is a word even if it says "true"."""
    found = matches(cells.values, whole_cell(spelling.TRUTH))
    if not lenient:
        found &= np.logical_not(cells.quoted)
    return _spread(cells.values, found, matches(where(cells.values, found), "(?i)true"))


def decode_dates(cells: Cells, date_format: str | None, order: str | None) -> Decoded:
    """Parse text as dates in any known spelling. `order` says whether day or month comes first in 03/04/2024."""
    if not date_format:
        decoded = _decode_iso(cells)
        if not decoded.words.any():
            return decoded
    respelled = respell(cells.values, date_format, order)
    return replace(_decode_iso(Cells(respelled.text)), orders=respelled.orders)


def _decode_iso(cells: Cells) -> Decoded:
    """Parse ISO 8601 dates, in the coarsest unit that holds every digit.

    The first date decides whether they have time zones, and any of the other kind is marked as a word.
    """
    lengths = np.diff(bytes_of(cells.values).offsets)
    if ((lengths == len("2024-01-31")) | (lengths == 0)).all():  # So it is, too, if there are no cells.
        with contextlib.suppress(pa.ArrowInvalid):
            return _spread(cells.values, lengths > 0, values_of(where(cells.values, lengths > 0).cast(pa.date32())))
    forms, form_of_cell = _forms_of(cells.values)
    are_dates = matches(forms, whole_cell(spelling.DATE))
    has_zone = matches(forms, rf"(?i){spelling.TIME}{spelling.ZONE}")
    zoned = bool(are_dates.any() and has_zone[are_dates.argmax()])
    are_dates &= has_zone == zoned
    found, forms = are_dates.take(form_of_cell), where(forms, are_dates)
    text = where(cells.values, found)
    if matches(forms, r"^\s|\s$|[a-z/U]").any():  # Arrow does not read these spellings.
        text = compute().replace_substring(compute().ascii_upper(compute().ascii_trim_whitespace(text)), "/", "-")
        text = compute().replace_substring_regex(text, " ?UTC", "Z") if zoned else text
    unit = next((unit for unit, sign in _TIME_UNITS.items() if matches(forms, sign).any()), None)
    kind = pa.timestamp(unit, "UTC" if zoned else None) if unit else pa.date32()
    try:
        values = values_of(text.cast(kind))
    except pa.ArrowInvalid:  # Some date does not exist, such as the 30th of February.
        coded = text.dictionary_encode()
        is_real = np.array([_casts(date, kind) for date in coded.dictionary])[values_of(coded.indices)]
        found[found] = is_real
        values = values_of(where(text, is_real).cast(kind))
    return replace(_spread(cells.values, found, values), zoned=zoned)


def _forms_of(text: pa.Array) -> tuple[pa.Array, NDArray[Any]]:
    """Return the distinct cells once every digit is 0, in the order that they come in, and which one each cell has.

    Patterns are slow, and a column of dates has only a few forms.
    """
    rows = bytes_of(text)
    digits = rows.values - np.uint8(ord("0"))
    digits *= digits <= 9
    forms, length = rows.values - digits, int(rows.offsets[1])
    if (np.diff(rows.offsets) == length).all() and np.array_equal(forms[length:], forms[: len(forms) - length]):
        return text_array(Ragged(forms, rows.offsets[:2])), np.zeros(len(text), np.intp)
    coded = text_array(Ragged(forms, rows.offsets)).dictionary_encode()
    return coded.dictionary, values_of(coded.indices)


def _casts(cell: pa.Scalar, kind: pa.DataType) -> bool:
    """Return whether Arrow can cast one cell to a type. A failed cast of an array does not say which cell failed."""
    try:
        cell.cast(kind)
    except pa.ArrowInvalid:
        return False
    return True


def decode_fill(fill: str, dtype: np.dtype[Any]) -> NDArray[Any]:
    """Return the value of --fill in a field's dtype, be it written as a number, a truth value or a date."""
    cells = Cells(strings([fill]))
    for decoded in (decode_numbers(cells, lenient=True), decode_truths(cells, lenient=True), _decode_iso(cells)):
        with contextlib.suppress(LossError):
            if decoded.count and not decoded.lost:
                return cast(decoded.values, dtype)
    raise UsageError(f"--fill {fill} is not a value of {dtype}", "choose another value, or another type")


def evidence_on(name: str, cells: Cells, rows: int, questions: Questions) -> Evidence:
    """Sum up what one block's cells show of their column's type. The sums of all blocks decide its field.

    `questions` says which columns need no look, since --field gave their type, and whose categories to collect.
    """
    if name in questions.ids:
        return evidence_on_ids(cells, rows)
    lenient = name in questions.lenient
    if lenient and holds_lists(cells):
        cells, _ = as_lists(cells)
    evidence = Evidence() if name in questions.settled else weigh(cells, questions.date_format, lenient=lenient)
    if cells.categorical or name in questions.categories:
        signs = frozenset(["null"] if cells.values.null_count else [])
        evidence += Evidence(categories=frozenset(() if cells.is_coded else _names(cells.values)), signs=signs)
    # A block of nothing but gaps does not tell whether the column holds lists, so it counts as lacking the column.
    is_all_gaps = cells.is_null or (lenient and evidence.gaps == rows and not evidence.dtypes)
    rows_with_column = 0 if is_all_gaps and not cells.lengths else rows
    lengths = tuple(map(extremes, cells.lengths))
    return replace(evidence, rows=rows_with_column, lengths=lengths, order=cells.order, refusal=cells.refusal)


def _names(values: pa.Array) -> Sequence[str]:
    """Return the distinct values of a column as text, for its categories."""
    names = values.unique().drop_null().cast(pa.large_binary() if is_binary(values.type) else pa.large_string())
    # Bytes that are no UTF-8 are refused later, with their row.
    return [name.decode(errors="replace") if isinstance(name, bytes) else name for name in names.to_pylist()]


def weigh(cells: Cells, date_format: str | None = None, *, lenient: bool = False) -> Evidence:
    """Count the numbers, missing cells and other cells in a column, and note their dtypes, to choose its type by."""
    values = cells.values
    if is_text(values.type) and (cells.notation or lenient):
        return _weigh_text(cells, date_format, lenient)
    gaps, dtype = values.null_count, dtype_of(values.type)
    if cells.is_null:
        return Evidence(gaps=gaps)
    if dtype is not None and dtype.kind in "iuf":
        signs = {"declared"} if cells.notation is None else _sign_of(values_of(values)[~nulls_of(values)])
        return Evidence(numbers=len(values) - gaps, gaps=gaps, dtypes=frozenset([dtype]), signs=frozenset(signs))
    kind: np.dtype[Any] | str
    if dtype is not None:
        kind = dtype
    elif cells.categorical:
        kind = "category"
    else:
        kind = "text" if is_text(values.type) else "bytes"
    signs = {"zoned" if _has_zone(values) else "local"} if dtype is not None and dtype.kind == "M" else set()
    return Evidence(words=len(values) - gaps, gaps=gaps, kinds=frozenset([kind]), signs=frozenset(signs))


def may_be_numeric(cells: Cells) -> bool:
    """Return False if first letters alone show that 1% of some cells are words. It is far quicker than `weigh`."""
    if not is_text(cells.values.type):
        return True
    rows = bytes_of(cells.values)
    firsts = rows.values[rows.offsets[:-1][np.diff(rows.offsets) > 0]]
    return 100 * int(np.count_nonzero(_STARTS_WORD[firsts])) < len(firsts)


def _sign_of(numbers: Any) -> set[str]:
    """Return the sign "negative" if any number is, since that rules out an unsigned dtype."""
    return {"negative"} if numbers.min(initial=0) < 0 else set()


def _weigh_text(cells: Cells, date_format: str | None, lenient: bool) -> Evidence:
    """Count the numbers and missing cells in a column of text, as evidence for its type.

    Any other cells are looked at again, since they may be dates or truth values.
    """
    decoded = decode_numbers(cells, lenient=lenient)
    signs = _sign_of(decoded.values)
    if decoded.gaps.any():
        markers = matches(cells.values, whole_cell(spelling.MARKER)) | (cells.quoted & ~nulls_of(cells.values))
        if (markers & decoded.gaps).any():
            signs.add("marker")
    evidence = Evidence(
        numbers=decoded.count,
        words=int(np.count_nonzero(decoded.words)),
        gaps=int(np.count_nonzero(decoded.gaps)),
        dtypes=frozenset([decoded.values.dtype] if decoded.count else []),
        signs=frozenset(signs),
    )
    if not evidence.words:
        return evidence
    quoted = cells.quoted if isinstance(cells.quoted, bool) else cells.quoted[decoded.words]
    words = _weigh_words(Cells(where(cells.values, decoded.words), quoted=quoted), date_format, lenient)
    assert words.word
    row = cells.row_of(int(np.flatnonzero(decoded.words)[words.word.row]))
    return evidence + replace(words, word=words.word._replace(row=row))


def _weigh_words(words: Cells, date_format: str | None, lenient: bool) -> Evidence:
    """Find whether cells that are no numbers are all truth values, all dates or just text, to type their column.

    The first cell tells which to try. The evidence keeps an example, for the warning if the column stays text.
    """
    first, signs = _start_of(words, 0), {"word"}
    if re.match(whole_cell(spelling.TRUTH), first):
        decoded = decode_truths(words, lenient=lenient)
    elif is_date(first, date_format):
        order = spelling.date_order(date_format)
        decoded = decode_dates(words, date_format, order or DAY_FIRST)
        if not order and MONTH_FIRST in decoded.orders:
            decoded = decode_dates(words, date_format, MONTH_FIRST)
        if not order:
            signs |= decoded.orders
    else:
        is_quoted = np.all(words.quoted) and re.match(whole_cell(spelling.NUMBER), first)
        is_numerals = is_quoted and not decode_numbers(Cells(words.values), lenient=False).words.any()
        return _text_evidence(words, 0, {"numeral"} if is_numerals else signs)
    if not decoded.words.any():
        signs.add("zoned" if decoded.zoned else "local")
        return replace(_text_evidence(words, 0, signs), kinds=frozenset([decoded.values.dtype]))
    if 2 * decoded.count < len(words.values):
        return _text_evidence(words, 0, signs)
    signs.add("date" if decoded.values.dtype.kind == "M" else "truth")
    return _text_evidence(words, int(decoded.words.argmax()), signs)


def _start_of(words: Cells, index: int) -> str:
    """Return enough of a cell to tell a number or a date. All of a long one could take four times its size."""
    return bytes_of(words.values.slice(index, 1)).values[:_JUDGED_BYTES].tobytes().decode(errors="ignore")


def _text_evidence(words: Cells, shown: int, signs: set[str]) -> Evidence:
    """Return the evidence that a column is text, with the word at the index `shown` as the example for the user."""
    word = Word(_start_of(words, shown)[:MOST_SHOWN], shown)
    return Evidence(kinds=frozenset(["text"]), signs=frozenset(signs), word=word)
