"""Reading parts as records, whatever their format. With --skip-bad, what cannot be read becomes a note."""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias, TypeVar

from mmaptool.errors import InputError
from mmaptool.inputs.content import is_measuring
from mmaptool.inputs.intake import TINY_BYTES, Intake, Skipped, total_rows
from mmaptool.inputs.reader import BATCH_BYTES, Block, Input, Piece, Sample
from mmaptool.inputs.small_files import JoiningReader, SmallFile, decoder_of, one_block
from mmaptool.inputs.source import Part
from mmaptool.schema.assembly import collate
from mmaptool.schema.inquiry import Inquiry
from mmaptool.schema.picks import columns_of
from mmaptool.schema.rows import (
    BAD_FILES,
    BAD_ROWS,
    BLANK,
    READ,
    Batch,
    Records,
    Request,
    Typed,
    Value,
    WrongGuess,
    join_locators,
)
from mmaptool.schema.widening import ColumnType
from mmaptool.store.columns import concatenate

Item = TypeVar("Item")
Entry: TypeAlias = tuple[Input, "Block | Sample | SmallFile | Skipped"]  # what a reader listed, and its input


@dataclass(frozen=True)
class RecordReader:
    """A RecordReader lists and reads an intake's records, and holds them against what is known of their columns."""

    intake: Intake
    record_memory: int | None = None  # as in `Request`
    inquiry: Inquiry | None = None  # None until the names of the columns are known
    types: Mapping[str, ColumnType] = field(default_factory=dict)  # of the typed columns, so far
    is_guess: bool = False  # The columns come from a sample, so others are a contradiction.

    def entries(self, parts: Iterable[Part], request: Request) -> Generator[Entry, None, None]:
        """Yield the blocks and samples of some parts in order, undecoded, so that other threads can decode them."""
        options = self.intake.options
        is_prose = bool(options.tokenizer) and not options.chat  # The brackets of a list's JSON would become tokens.
        request = replace(request, record_memory=self.record_memory, joins_strings=not is_prose)
        may_join = self.intake.first_reader.has_cells and not (request.sample or is_measuring())
        for part in parts:
            for piece in part.detail:
                reader = self.intake.reader(piece.item) if may_join and piece.detail is None else None
                if isinstance(reader, JoiningReader) and reader.may_join(piece):
                    yield piece.item, SmallFile(piece, request)
                else:
                    yield from self._entries_of(piece, request)

    def opened(self, group: Sequence[Entry]) -> Iterator[Entry]:
        """Yield a group's entries, with blocks in place of its small files: one for many, where they are alike."""
        for small_format, entries in itertools.groupby(group, _format_if_small):
            if not small_format:
                yield from _with_loaded_files_joined(entries)
                continue
            files = [content for _, content in entries if isinstance(content, SmallFile)]
            reader, request = self.intake.reader(files[0].piece.item), files[0].request
            assert isinstance(reader, JoiningReader)
            for piece, block in reader.joined([file.piece for file in files], request):
                yield from [(piece.item, block)] if block else self._entries_of(piece, request)

    def _entries_of(self, piece: Piece, request: Request) -> Iterator[Entry]:
        """Yield the undecoded blocks or samples of one piece of a file, each with the input that it is from.

        Bytes that give none, as when --skip-bad passes over damage, come as `Skipped`, so that the progress adds up.
        """
        if isinstance(piece.detail, Skipped):
            yield piece.item, piece.detail
            return
        reader = self.intake.reader(piece.item)
        listed_bytes, note = 0, None
        content: Block | Sample | None = None
        try:
            for content in reader.blocks(piece, request):
                listed_bytes += content.size
                yield piece.item, _read_if_tiny(content) if self.intake.is_read_in_turn else content
        except InputError as error:
            if reader.has_headers or (isinstance(content, Block) and content.streamed):
                raise  # It is too late to skip: the rows have been counted, or a row has been begun.
            note = self.intake.note_on(piece.item, error)
            if listed_bytes:
                note += "; the rest of the file is skipped"
        if note or (listed_bytes < piece.size and not reader.has_headers):
            yield piece.item, Skipped(max(0, piece.size - listed_bytes), note)

    def groups(self, part: Part, request: Request) -> Iterator[list[Entry]]:
        """List a part's entries in the groups that are read together."""
        return in_groups(self.entries([part], request), weight_of_entry)

    def count_rows(self, group: Sequence[Entry]) -> int | None:
        """Return the rows that a group will give, or None if only reading it would tell."""
        if self.intake.options.skip_bad and not self.intake.first_reader.has_headers:
            return None
        return total_rows(_rows_in(content) for _, content in group)

    def read(self, group: Sequence[Entry]) -> tuple[list[Records], Batch]:
        """Decode a group of blocks and samples into columns. This is where --skip-bad turns an error into a note.

        Return the records, and an empty batch that carries the notes and the counts of rows for the final report.
        """
        blocks: list[Records] = []
        samples: list[tuple[Sample, dict[str, Value]]] = []
        notes: list[str] = []
        tally: Counter[str] = Counter()
        for item, content in self.opened(group):
            try:
                if isinstance(content, Sample):
                    samples.append((content, self._load(item, content)))
                elif isinstance(content, Block):
                    records = content.read()
                    self._check_names(records.names, records.optional, item)
                    notes += map(self.intake.options.skip, records.faults)
                    blocks.append(records)
                    tally.update({BAD_ROWS: len(records.faults), BLANK: records.blank})
                elif isinstance(content, Skipped) and content.note:
                    notes.append(content.note)
                    tally[BAD_FILES] += 1
            except InputError as error:
                if self.intake.first_reader.has_headers:
                    raise  # It is too late to skip, since the rows have been counted.
                lost = _rows_in(content)
                note = self.intake.note_on(item, error)
                notes.append(f"{note} ({lost:,} rows)" if lost and lost > 1 else note)
                tally.update({BAD_FILES: 1} if lost is None else {BAD_ROWS: lost})

        if self.intake.first_reader.has_headers and len(blocks) > 1:
            blocks = [_joined(list(run)) for _, run in itertools.groupby(blocks, _types_of)]
        if samples:
            blocks += self._collate(samples)
        whole_rows = sum(records.count - 1 if records.unfinished else records.count for records in blocks)
        tally[READ] = whole_rows + tally[BAD_ROWS] + tally[BLANK]
        return blocks, Batch({}, str, notes, tally=tally)

    @functools.cached_property
    def _wanted_names(self) -> list[str]:
        """Return the names of the columns that some field is made from, in the input's order."""
        if not (self.inquiry and self.inquiry.is_resolved):
            return []
        picked = columns_of(self.inquiry.picks)
        return [name for name in self.inquiry.names if name in picked]

    def _load(self, item: Input, sample: Sample) -> dict[str, Value]:
        """Decode the wanted members of a sample."""
        if sample.row:
            self._check_names(sample.names, sample.row.table.optional, item)
        hint = self.intake.first_reader.incomplete_hint
        return sample.load(self._wanted_names, only=self.intake.options.takes_all, hint=hint)

    def _collate(self, loaded: Sequence[tuple[Sample, dict[str, Value]]]) -> list[Records]:
        """Turn decoded samples, such as images, from rows into columns, which is how the later steps take them.

        If the samples have rows in a table, such as their labels, that table's columns are joined on.
        """
        places = [sample.where for sample, _ in loaded]
        columns = collate([values for _, values in loaded], places, self.types, self.intake.first_reader.categories())
        records = Records(len(loaded), (), columns, places.__getitem__)
        table_rows = [sample.row for sample, _ in loaded if sample.row]
        if not table_rows:
            return [records]
        from mmaptool.schema.joining import join_rows  # It loads pyarrow, which samples alone do not need.

        return join_rows(records, table_rows)

    def _check_names(self, names: Sequence[str], optional: frozenset[str], item: Input) -> None:
        """Raise if a file's columns differ from those of the first, since all of a dataset's rows have the same fields.

        Where each row names its own columns, as in JSON, a difference only means that the guess from the first rows was
        wrong, and `WrongGuess` has all the rows surveyed.
        """
        inquiry = self.inquiry
        if not inquiry or not names or names == inquiry.names:
            return
        if not self.intake.reader(item).columns_vary:
            inquiry.check_file(item.path, names, optional)
        elif self.is_guess:
            has_new_names = not inquiry.ignores_others and not set(names) <= set(inquiry.names)
            if has_new_names or inquiry.lacks_essentials(names):
                raise WrongGuess


def _with_loaded_files_joined(entries: Iterable[Entry]) -> Iterator[Entry]:
    """Yield the entries, with one block in place of each run of like files that are in memory already."""
    for decoder, run in itertools.groupby(entries, lambda entry: decoder_of(entry[1])):
        if decoder:
            items, blocks = zip(*run, strict=True)
            yield items[0], one_block(blocks)
        else:
            yield from run


def _format_if_small(entry: Entry) -> str | None:
    item, content = entry
    return item.format.name if isinstance(content, SmallFile) else None


def _rows_in(content: Block | Sample | SmallFile | Skipped) -> int | None:
    return 1 if isinstance(content, Sample) else content.rows


def _read_if_tiny(content: Block | Sample) -> Block | Sample:
    """Read a tiny block at once, on the thread that has just read its header. Handing it over would cost more."""
    if isinstance(content, Sample) or content.weight is None or content.weight > TINY_BYTES or decoder_of(content):
        return content
    records = content.read()
    return content._replace(read=lambda: records)


def _types_of(records: Records) -> dict[str, ColumnType]:
    return {name: column.type for name, column in records.columns.items() if isinstance(column, Typed)}


def _joined(blocks: Sequence[Records]) -> Records:
    """Join small arrays of the same types, since assembling takes as long for a few rows as for thousands."""
    counts = [records.count for records in blocks]
    columns = {
        name: Typed(column_type, concatenate([records.columns[name].values for records in blocks]))
        for name, column_type in _types_of(blocks[0]).items()
    }
    locate = join_locators([records.locate for records in blocks], counts)
    return replace(blocks[0], count=sum(counts), columns=columns, locate=locate)


def weight_of_entry(entry: Entry) -> int | None:
    return entry[1].weight


def in_groups(
    items: Iterable[Item], weight_of: Callable[[Item], int | None], most: int | None = None
) -> Iterator[list[Item]]:
    """Batch consecutive small items until they weigh `most` bytes, so that tiny files are not handled one by one.

    `most` is BATCH_BYTES by default. An item whose weight is None is large, and goes alone.
    """
    most = most or BATCH_BYTES
    group: list[Item] = []
    total = 0
    for item in items:
        weight = weight_of(item)
        if group and weight is None:
            yield group
            group = []
        group.append(item)
        total += most if weight is None else weight
        if total >= most:
            yield group
            group, total = [], 0
    if group:
        yield group
