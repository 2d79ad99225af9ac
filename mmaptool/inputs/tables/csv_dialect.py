"""What a delimited file's first records tell: where its table starts, its names and its decimals."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from mmaptool.errors import DamagedError, InputError, UsageError
from mmaptool.files import fs
from mmaptool.inputs.options import ReadOptions
from mmaptool.inputs.tables.csv_sample import (
    FEW_RECORDS,
    JUDGED_COLUMNS,
    SampledRow,
    choose_syntax,
    is_value,
    is_word,
    regular_rows,
    sample_rows,
    syntax_with,
    value_columns,
)
from mmaptool.inputs.tables.csv_syntax import Syntax
from mmaptool.inputs.tables.text_file import (
    BLOCK_BYTES,
    MAX_RECORD_BYTES,
    SAMPLE_BYTES,
    TextFile,
    count_lines,
    last_line_end,
)
from mmaptool.schema import spelling
from mmaptool.schema.hints import quoted
from mmaptool.schema.rows import check_width, unique_names
from mmaptool.schema.spelling import THIN_SPACES, whole_cell

_DELIMITER_NAMES = {"\\t": "\t", "tab": "\t", "space": " ", "comma": ",", "semicolon": ";", "pipe": "|"}
_GROUPED = {
    decimal: re.compile(rf"-?[1-9][0-9]{{0,2}}(?:[{group}{THIN_SPACES}][0-9]{{3}})+[{decimal}][0-9]+")
    for decimal, group in (".,", ",.")
}
_TWO_WAYS = re.compile(r"[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}")
_SPARK_PART = re.compile(r"part-[0-9]{5}")
_DATE_NAME = re.compile(r"(?i:(?:.*[ _])?(?:date|day))")
_SERIAL_DATE = re.compile(r"[34][0-9]{4}(?:\.[0-9]+)?")  # days since 1900: from 1982 to 2036


class UnsureNumber(NamedTuple):
    """One like 1,234, whose mark may be between thousands or before decimals."""

    cell: str
    place: str


@dataclass(frozen=True)
class Dialect:
    syntax: Syntax = field(default_factory=Syntax)
    names: tuple[str, ...] = ()
    spare: int = 0  # empty cells that end each record, after the named ones
    decimal: str = "."
    grouped: bool = False  # thousands are set apart
    has_header: bool = False
    lines_above: int = 0  # the first row of data
    notes: tuple[str, ...] = ()  # judgements that the user should hear of
    shows_decimal: bool = False  # some number leaves no doubt of the mark
    unsure_number: UnsureNumber | None = None
    has_index: bool = False  # its first column has no name, and numbers the rows
    faults: tuple[InputError, ...] = ()  # lines above the first row that the user must agree to leave out


def sniff_file(path: str, options: ReadOptions) -> Dialect:
    from mmaptool.schema.cells import is_utf8  # it loads pyarrow, which knowing a file does not need

    file, size = TextFile(path, options.encoding), SAMPLE_BYTES
    while len(head := file.head(size)) >= size - 3 and size <= MAX_RECORD_BYTES:  # a mark may be taken off
        unquoted = b"_".join(head.split(b'"')[::2]) if size < BLOCK_BYTES else head
        lines = unquoted.splitlines()[options.skip_rows :]
        found = sum(not line.startswith(b"#") for line in lines if line.strip())
        if found > (FEW_RECORDS if size < BLOCK_BYTES else 2):
            head = head[: last_line_end(head)]
            break
        size *= 4
    return sniff(head if is_utf8(head) else file.recoded(head), path, options)


def sniff(head: bytes, path: str, options: ReadOptions) -> Dialect:
    """`head` is the first whole lines of the file."""
    lines = head.splitlines(keepends=True)
    skipped = options.skip_rows or 0
    delimiter = _parse_delimiter(options.delimiter)
    if hint := re.match(rb'"?sep=([\t -!#-~])"?\s*$', b"".join(lines[skipped : skipped + 1])):  # for Excel
        skipped, delimiter = skipped + 1, delimiter or hint[1]
    head = b"".join(lines[skipped:])
    syntax = syntax_with(delimiter, head) if delimiter else choose_syntax(head)
    return _Sniffer(path, options, syntax, skipped).dialect(head)


def _parse_delimiter(given: str | None) -> bytes | None:
    if given is None:
        return None
    delimiter = _DELIMITER_NAMES.get(given.lower(), given).encode(errors="replace")
    if len(delimiter) != 1 or delimiter in b'"\r\n\0':
        raise UsageError(f"{given!r} cannot be a delimiter", "give one ASCII character, or `tab` or `space`")
    return delimiter


class _Sniffer:
    def __init__(self, path: str, options: ReadOptions, syntax: Syntax, skipped: int) -> None:
        self._path = path
        self._options = options
        self._syntax = syntax
        self._skipped = skipped
        self._notes: list[str] = []

    def dialect(self, head: bytes) -> Dialect:
        rows = sample_rows(head, self._syntax, self._options.na)
        self._check_first_record(head, rows)
        if not rows:
            return Dialect(self._syntax, (), lines_above=self._skipped)
        top = rows[0]
        rows, comment = self._without_comments(rows)
        first, *body = rows if self._options.skip_rows is not None else self._without_titles(rows)
        check_width(first.width, self._path)
        has_header = self._is_header(first, body) if self._options.header is None else self._options.header
        last_above, faults = first, self._units_below(first, body) if has_header else ()
        if faults:
            last_above, *body = body
        if has_header:
            names = _header_names(first, body)
        else:
            body = [first, *body]
            names = comment if len(comment) == first.width and self._options.header is None else [""] * first.width
        names = _without_spares(names, body)
        spare = max([0, *(row.width - len(names) for row in regular_rows(body))])
        above = last_above.record.line + has_header * (1 + count_lines(b"".join(last_above.record.cells)))
        above = self._skipped + above * (has_header or first is not top)  # any blank rows at the top are counted
        self._note_serial_dates(names, body)
        has_index = has_header and _is_index(names, body)
        found = Dialect(self._syntax, unique_names(names), spare, has_header=has_header, lines_above=above)
        return self._with_decimal(replace(found, notes=tuple(self._notes), has_index=has_index, faults=faults), body)

    def _place(self, line: int) -> str:
        return f"{self._path}, line {self._skipped + line + 1}"

    def _check_first_record(self, head: bytes, rows: Sequence[SampledRow]) -> None:
        """A broken record is not in the sample, but one at the very start must not pass for a title."""
        for record in self._syntax.records(head):
            if rows and record.line >= rows[0].record.line:
                return
            if record.problem and not head.splitlines()[record.line].startswith(b"#"):
                hint = "mend the line, or pass over it with --skip-rows"
                raise DamagedError(f"{self._place(record.line)}: {record.problem}", hint)

    def _without_comments(self, rows: list[SampledRow]) -> tuple[list[SampledRow], list[str]]:
        """The rows below any comments, and the last comment's words: np.savetxt puts the names there."""
        width = regular_rows([row for row in rows if not row.is_comment] or rows)[0].width

        def is_of_table(row: SampledRow) -> bool:  # as `#,name` and `#ff0000,red` may be
            is_prose = re.match(rb"#[# ]", self._syntax.delimiter.join(row.record.cells))
            return not row.is_comment or (row.width == width and not is_prose)

        start = next((index for index, row in enumerate(rows) if is_of_table(row)), len(rows) - 1)
        first, *others = rows[start - 1].at(range(rows[start - 1].width)) if start else ["#"]
        return rows[start:], [first.lstrip("# "), *others] if first.lstrip("# ") else others

    def _without_titles(self, rows: list[SampledRow]) -> list[SampledRow]:
        table = regular_rows(rows[len(rows) // 2 :])
        values = value_columns(table)
        start = next((n for n in range(1, len(rows)) if _starts_table(rows[n], rows[:n], table[0].width, values)), 0)
        if start:
            self._notes.append(
                f"{self._place(rows[start].record.line)}: the table is taken to start here, below a title; "
                "if it does not, give --skip-rows"
            )
        return rows[start:]

    def _is_header(self, first: SampledRow, body: Sequence[SampledRow]) -> bool:
        values = value_columns(body or [first])
        if any(map(is_word, first.at(values))):
            numbers = list(filter(is_value, first.at(values)))
            if 2 * len(numbers) >= len(values) and not _count_up(numbers):
                self._notes.append(
                    f"{self._place(first.record.line)} is taken as the header; if it is data, give --no-header, "
                    f"and --na {quoted(next(filter(is_word, first.at(values))))} if that means a missing cell"
                )
            return True
        if all(map(is_word, first.cells)) and body and all(first.width < row.width for row in body):
            return True
        words = [(place, cell) for place, cell in enumerate(first.cells) if is_word(cell)]
        recurs = any(row.at([place]) == [cell] for place, cell in words for row in body)
        if not values:
            is_header = bool(words) and not any(_is_other_date(cell) for _, cell in words)
            is_doubtful = recurs or (is_header and bool(_SPARK_PART.match(fs.name(self._path))))  # it writes none
        elif body and not recurs and _count_up(labels := [cell for cell in first.at(values) if cell]):
            # Years beside a name, or the numbers that pandas gives to columns, unless the rest is as whole as they are.
            stands_out = not first.cells[0] or not all(cell.isdecimal() for row in body for cell in row.cells)
            is_header, is_doubtful = stands_out and bool(words or labels[0] == "0"), bool(words or labels[0] == "0")
        else:
            is_header, is_doubtful = False, (bool(words) and not recurs) or _is_index(first.cells, body)
        if is_doubtful or (not is_header and _are_years_above_others(first, body)):
            taken, option = ("the header", "--no-header") if is_header else ("a row of data", "--header")
            self._notes.append(f"{self._place(first.record.line)} is taken as {taken}; if it is not, give {option}")
        return is_header

    def _units_below(self, header: SampledRow, body: Sequence[SampledRow]) -> tuple[InputError, ...]:
        """The fault that the first row is, if it is a second line of names or units."""
        if len(body) < 3 or header.width < 2 or any(map(is_value, body[0].cells)):
            return ()
        values, filled = value_columns(body), [place for place, cell in enumerate(body[0].cells) if cell]
        is_units = set(filled) <= set(values) and any(map(is_word, body[0].cells))
        if not (is_units or (len(values) > 1 and _is_all_words(body[0], values))):
            return ()
        return (
            InputError(
                f"{self._place(body[0].record.line)}: expected numbers, found a second line of names or units",
                f"leave it out with --skip-bad, or make it the header with --skip-rows "
                f"{self._skipped + body[0].record.line}",
            ),
        )

    def _note_serial_dates(self, names: Sequence[str], body: Sequence[SampledRow]) -> None:
        for place, name in enumerate(names[:JUDGED_COLUMNS]):
            cells = [cell for row in body for cell in row.at([place]) if cell] if _DATE_NAME.fullmatch(name) else []
            if cells and all(map(_SERIAL_DATE.fullmatch, cells)):
                self._notes.append(
                    f"column {name!r} stays numbers, though they may be a spreadsheet's days since 1900; "
                    "for dates, format it as dates there and export it again"
                )

    def _with_decimal(self, found: Dialect, rows: Sequence[SampledRow]) -> Dialect:
        if self._options.decimal is not None:
            if self._options.decimal not in (".", ","):
                raise UsageError(f"{self._options.decimal!r} is not a decimal mark", "--decimal takes . or ,")
            return replace(found, decimal=self._options.decimal, grouped=True)
        cells = {cell: row for row in reversed(rows) for cell in row.cells}
        # Between commas, a quoted "1,2" is as likely a list.
        marks = "." if self._syntax.delimiter == b"," else ".,"
        if shown := next((mark for mark in marks if any(_is_decimal(cell, mark) for cell in cells)), None):
            grouped = any(map(_GROUPED[shown].fullmatch, cells))  # like 1,234.5, where neither mark can be mistaken
            return replace(found, decimal=shown, shows_decimal=True, grouped=grouped)
        unsure = [cell for cell in reversed(cells) if marks != "." and _TWO_WAYS.fullmatch(cell)]
        if cell := next((cell for cell in unsure if "," in cell), unsure[0] if unsure else None):
            return replace(found, unsure_number=UnsureNumber(cell, self._place(cells[cell].record.line)))
        return found


def _is_all_words(row: SampledRow, places: Sequence[int]) -> bool:
    return bool(places) and places[-1] < row.width and all(is_word(row.cells[place]) for place in places)


def _starts_table(row: SampledRow, above: Sequence[SampledRow], width: int, values: Sequence[int]) -> bool:
    """Whether the rows above are a title: narrower than the table, or set apart from its header by an empty line."""
    if row.width < width or row.cells == above[0].cells:
        return False
    is_narrow = all(title.width < width for title in above)
    if not (is_narrow or _is_all_words(row, values)):
        return False
    filled = max(sum(map(bool, title.cells)) for title in above)
    is_apart = row.record.line > above[-1].record.line + 1
    if _is_all_words(row, values):
        is_second_table = len(above) > 1 and _is_all_words(above[0], values)
        return is_narrow or 2 * filled <= sum(map(bool, row.cells)) or (is_apart and not is_second_table)
    # Two cells below one may as well be numbers with decimal commas, or names with commas in them.
    return is_narrow and (is_apart or (filled == 1 and width > 2))


def _count_up(labels: Sequence[str]) -> bool:
    if len(labels) < 2 or not re.fullmatch("[0-9]{1,9}", labels[0]):
        return False
    return all(label == str(number) for number, label in enumerate(labels, int(labels[0])))


def _is_decimal(cell: str, mark: str) -> bool:
    """Whether the cell is a number with the mark in it, where that cannot be one between thousands."""
    if cell.count(mark) != 1 or not is_value(cell):
        return False
    last = max(cell.rfind("."), cell.rfind(","))
    return cell[last] == mark and not _TWO_WAYS.fullmatch(cell)


def _are_years_above_others(first: SampledRow, body: Sequence[SampledRow]) -> bool:
    is_year = re.compile("(?:19|20)[0-9]{2}").fullmatch
    return all(map(is_year, first.cells)) and bool(body) and not any(is_year(row.cells[0]) for row in body)


def _is_other_date(cell: str) -> bool:
    return any(re.match(whole_cell(pattern), cell) for pattern in spelling.OTHER_DATES)


def _is_index(names: Sequence[str], body: Sequence[SampledRow]) -> bool:
    """As pandas and R write by default. Row labels of any other kind may be data."""
    is_unnamed = len(names) > 1 and not names[0] and all(names[1:])
    return is_unnamed and bool(body) and all(row.cells[0].isdecimal() for row in body)


def _header_names(header: SampledRow, body: Sequence[SampledRow]) -> list[str]:
    """R quotes its names, and gives none to the row names that start each line."""
    starts = {row.cells[0] for row in body if row.width == header.width + 1 and row.record.cells[0].startswith(b'"')}
    has_row_names = len(starts) == len(body) and any(row.record.cells[-1] for row in body)
    return [""] * has_row_names + [name.strip() for name in header.written(range(header.width))]


def _without_spares(names: list[str], body: Sequence[SampledRow]) -> list[str]:
    """Spreadsheets and scripts leave delimiters at the ends of lines."""
    width = len(names)
    while width > 1 and not names[width - 1] and not any(any(row.at([width - 1])) for row in body):
        width -= 1
    return names[:width]
