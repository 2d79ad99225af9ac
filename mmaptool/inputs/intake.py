"""Any readers' inputs as parts, and a part as groups of rows. With --skip-bad, what cannot be read becomes a note."""

from __future__ import annotations

import bisect
import functools
import itertools
import os
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

from mmaptool.errors import DamagedError, InputError
from mmaptool.files import fs
from mmaptool.inputs.options import ReadOptions
from mmaptool.inputs.reader import TASK_BYTES, Block, Input, Outline, Piece, Reader, Sample
from mmaptool.inputs.source import Part, Survey
from mmaptool.schema.assembly import collate
from mmaptool.schema.rows import BAD_FILES, BAD_ROWS, BLANK, READ, Batch, Records, Request, TableRow, Typed
from mmaptool.schema.widening import ColumnType
from mmaptool.store.checksum import checksum_file
from mmaptool.store.columns import concatenate
from mmaptool.store.compact import compact
from mmaptool.units import KiB, format_count

_INPUTS_PER_CUT = 256  # however small they are, so that progress shows
_TINY_BYTES = 16 * KiB


class Gap(NamedTuple):
    """Bytes of input that give no rows, and the note on them if they were skipped."""

    size: int
    note: str | None = None
    rows: int = 0
    weight: int = 0


class Listed(NamedTuple):
    item: Input
    content: Block | Sample | Gap

    @property
    def weight(self) -> int | None:
        return self.content.weight


Weighed = TypeVar("Weighed", Listed, Sample)


class Expected(NamedTuple):
    """What rows are held against as they are read."""

    names: Sequence[str]  # of a sample's members that are wanted
    types: Mapping[str, ColumnType]
    check_names: Callable[[Sequence[str], Input], None]


class Intake:
    def __init__(self, inputs: Sequence[Input], options: ReadOptions, among: Sequence[Input]) -> None:
        self._unknown = compact(item for item in inputs if item.error)
        self.inputs = compact(item for item in inputs if not item.error) if self._unknown else inputs
        if not self.inputs:
            raise next(item.error for item in inputs if item.error)
        refuse_mixture(self.inputs)
        self._options = options
        self.record_memory: int | None = None
        formats = {item.format.name: item.format for item in self.inputs}
        make = functools.cache(
            lambda kind: kind(self.inputs, options, compact(item for item in among if not item.error))
        )
        self.readers: dict[str, Reader] = {name: make(each.reader) for name, each in formats.items()}
        self.first = self.reader(self.inputs[0])  # which speaks for its family
        # Headers of tiny local files are all Python's work, and threads that take turns at it only slow each other.
        is_tiny = sum(item.size or TASK_BYTES for item in self.inputs) < _TINY_BYTES * len(self.inputs)
        self.in_turn = is_tiny and self.first.has_headers and not fs.is_url(self.inputs[0].path)

    def reader(self, item: Input) -> Reader:
        return self.readers[item.format.name]

    def files(self) -> Sequence[str]:
        read = (path for item in self.inputs for path in self.reader(item).files(item.path))
        return compact(itertools.chain(read, (item.path for item in self._unknown)))

    def outlines(self, survey: Survey, request: Request) -> Iterator[Outline]:
        """Of each input. Those that are skipped whole have a piece that says why."""
        runs = (self.inputs[first : first + _INPUTS_PER_CUT] for first in range(0, len(self.inputs), _INPUTS_PER_CUT))
        parts = [Part((run[0].path,), sum(item.size for item in run), None, run, self.in_turn) for run in runs]
        return itertools.chain.from_iterable(survey(functools.partial(self._cut, request), parts))

    def _cut(self, request: Request, part: Part) -> list[Outline]:
        outlines = []
        for item in part.detail:
            try:
                outlines.append(self.reader(item).cut(item, request))
            except InputError as error:
                outlines.append(Outline([self._skipped(item, error)]))
        return outlines

    def _skipped(self, item: Input, error: InputError) -> Piece:
        return Piece(item, item.size, 0, detail=Gap(item.size, self._note(item, error)))

    def _note(self, item: Input, error: InputError) -> str:
        note = self._options.skip(error)
        if note.startswith((f"{item.path},", f"{item.path}:", os.path.join(item.path, ""))):
            return note
        return f"{item.path}: {note.removeprefix(item.path).lstrip()}"

    def gather(self, pieces: Iterable[Piece]) -> list[Part]:
        """Each part's detail is a slice of the list of all pieces."""
        reader, is_certain = self.first, self.first.has_headers or not self._options.skip_bad
        kept = compact(pieces)
        # Where no cut between units of known rows can miss them.
        gaps = (piece for piece in kept if isinstance(piece.detail, Gap)) if is_certain else ()
        last = compact(itertools.chain(gaps, (self._skipped(item, item.error) for item in self._unknown if item.error)))
        if is_certain and last:
            kept = compact(piece for piece in kept if not isinstance(piece.detail, Gap))
        parts, run, run_bytes = list[Part](), list[Piece](), 0
        for place, piece in enumerate(kept):
            if run and (piece.item.split != run[0].item.split or reader.starts_part(piece, run, run_bytes)):
                parts.append(_part(kept[place - len(run) : place], is_certain))
                run, run_bytes = [], 0
            run.append(piece)
            run_bytes += max(piece.size, reader.least_piece_bytes)
        rest = kept[len(kept) - len(run) :]
        return parts + [_part(each, is_certain or each is last) for each in (rest, last) if each]

    def entries(self, parts: Iterable[Part], request: Request) -> Generator[Listed, None, None]:
        request = replace(request, record_memory=self.record_memory)
        for piece in (piece for part in parts for piece in part.detail):
            if isinstance(piece.detail, Gap):
                yield Listed(piece.item, piece.detail)
                continue
            reader, listed, note = self.reader(piece.item), 0, None
            content: Block | Sample | None = None
            try:
                for content in reader.blocks(piece, request):
                    listed += content.size
                    yield Listed(piece.item, _read_if_tiny(content) if self.in_turn else content)
            except InputError as error:
                if reader.has_headers or (isinstance(content, Block) and content.streamed):
                    raise  # its rows have been counted, or a row has been begun
                note = self._note(piece.item, error) + "; the rest of the file is skipped" * bool(listed)
            if note or (listed < piece.size and not reader.has_headers):
                yield Listed(piece.item, Gap(max(0, piece.size - listed), note))

    def count_rows(self, group: Sequence[Listed]) -> int | None:
        if self._options.skip_bad and not self.first.has_headers:
            return None
        return total_rows(1 if isinstance(content, Sample) else content.rows for _, content in group)

    def read(self, group: Sequence[Listed], expected: Expected) -> tuple[list[Records], Batch]:
        """The rows, and a batch without any that tells what was read and what was skipped."""
        blocks, samples, places, table_rows = [], [], [], []
        notes: list[str] = []
        tally: Counter[str] = Counter()
        for item, content in group:
            try:
                if isinstance(content, Sample):
                    only, hint = self._options.takes_all, self.first.incomplete_hint
                    if content.row:
                        expected.check_names(content.names, item)
                    samples.append(content.load(expected.names, only=only, hint=hint))
                    places.append(content.where)
                    table_rows += [content.row] if content.row else []
                elif isinstance(content, Block):
                    rows = content.read()
                    expected.check_names(rows.names, item)
                    notes += map(self._options.skip, rows.faults)
                    blocks.append(rows)
                    tally[BAD_ROWS] += len(rows.faults)
                    tally[BLANK] += rows.blank
                elif content.note:
                    notes.append(content.note)
                    tally[BAD_FILES] += 1
            except InputError as error:
                if self.first.has_headers:
                    raise
                lost = f" ({content.rows:,} rows)" if isinstance(content, Block) and (content.rows or 0) > 1 else ""
                notes.append(self._note(item, error) + lost)
                count = 1 if isinstance(content, Sample) else content.rows
                tally[BAD_FILES if count is None else BAD_ROWS] += 1 if count is None else count
        if self.first.has_headers and len(blocks) > 1:
            blocks = [_joined(list(run)) for _, run in itertools.groupby(blocks, _types_of)]
        if samples:
            columns = collate(samples, places, expected.types, self.first.categories())
            rows = Records(len(samples), (), columns, places.__getitem__)
            blocks += _with_cells(rows, table_rows) if table_rows else [rows]
        tally[READ] = sum(rows.count - rows.unfinished for rows in blocks) + tally[BAD_ROWS] + tally[BLANK]
        return blocks, Batch({}, str, notes, tally=tally)


def _read_if_tiny(content: Block | Sample) -> Block | Sample:
    """By the thread that has just read its header, for which any other would wait at each call to the system."""
    if isinstance(content, Sample) or content.weight is None or content.weight > _TINY_BYTES:
        return content
    rows = content.read()
    return content._replace(read=lambda: rows)


def _part(pieces: Sequence[Piece], is_certain: bool) -> Part:
    rows = total_rows(piece.rows for piece in pieces) if is_certain else None
    size, item = sum(piece.size for piece in pieces), pieces[-1].item
    return Part((item.path,), size, rows, pieces, split=item.split)


def _types_of(rows: Records) -> dict[str, ColumnType]:
    return {name: column.type for name, column in rows.columns.items() if isinstance(column, Typed)}


def _joined(blocks: Sequence[Records]) -> Records:
    """Of small arrays of the same types. Assembling a block takes as long for a few rows as for thousands."""
    starts, locators = [0, *itertools.accumulate(rows.count for rows in blocks)], [rows.locate for rows in blocks]

    def locate(row: int) -> str:
        number = bisect.bisect_right(starts, row) - 1
        return locators[number](row - starts[number])

    columns = {
        name: Typed(known, concatenate([rows.columns[name].values for rows in blocks]))
        for name, known in _types_of(blocks[0]).items()
    }
    return replace(blocks[0], count=starts[-1], columns=columns, locate=locate)


def _with_cells(rows: Records, table_rows: Sequence[TableRow]) -> list[Records]:
    from mmaptool.schema.joining import join_rows  # it loads pyarrow

    return join_rows(rows, table_rows)


def in_groups(entries: Iterable[Weighed], most: int = TASK_BYTES) -> Iterator[list[Weighed]]:
    """Small blocks and samples together, and any other block alone."""
    group: list[Weighed] = []
    total = 0
    for entry in entries:
        weight = entry.weight
        if group and weight is None:
            yield group
            group = []
        group.append(entry)
        total += most if weight is None else weight
        if total >= most:
            yield group
            group, total = [], 0
    if group:
        yield group


def total_rows(counts: Iterable[int | None]) -> int | None:
    counts = list(counts)
    return None if None in counts else sum(count or 0 for count in counts)


def refuse_mixture(inputs: Sequence[Input]) -> None:
    examples: dict[str, Input] = {}
    for item in inputs:
        examples.setdefault(item.format.name, item)
    if len({item.format.reader.family or name for name, item in examples.items()}) == 1:
        return
    counts = Counter(item.format.name for item in inputs).most_common()
    found = "; ".join(
        f"{format_count(count, f'{name} input')}, such as {examples[name].path}" for name, count in counts
    )
    hint = f"pick one kind with a pattern such as 'FOLDER/**/*{fs.suffix(examples[counts[0][0]].path)}', or give --from"
    if examples.keys() & {"image", "audio"} and (table := examples.get("csv") or examples.get("json")):
        hint = f"if that table labels the files, give --labels {table.path}; otherwise {hint}"
    raise InputError(f"the inputs are in formats that cannot be mixed: {found}", hint)


def verify(checksums: Sequence[tuple[str, int, str]], survey: Survey) -> None:
    """Damage would otherwise come out with fresh checksums that vouch for it."""
    found = survey(_checksum_if_present, [Part((path,), size) for path, size, _ in checksums]) if checksums else ()
    for (path, _, expected), checksum in zip(checksums, found, strict=True):
        if checksum != expected:
            problem = "is missing" if checksum is None else "does not match its checksum"
            raise DamagedError(f"{path} {problem}", "`mmaptool verify` lists the damage to a dataset")


def _checksum_if_present(part: Part) -> str | None:
    return checksum_file(part.paths[0]) if fs.is_file(part.paths[0]) else None
