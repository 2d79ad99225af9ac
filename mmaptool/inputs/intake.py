"""The inputs of a conversion with their readers, and how they are cut into parts."""

from __future__ import annotations

import functools
import itertools
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from mmaptool.errors import DamagedError, InputError
from mmaptool.files import fs
from mmaptool.inputs.options import ReadOptions
from mmaptool.inputs.reader import BATCH_BYTES, Format, Input, Outline, Piece, Reader, WholeFileReader
from mmaptool.inputs.source import Memory, Part, Survey
from mmaptool.schema.rows import Request
from mmaptool.schema.widening import ColumnType
from mmaptool.shell import quoted
from mmaptool.store.checksum import checksum_file
from mmaptool.store.compact import compact
from mmaptool.units import KiB, format_count

_INPUTS_PER_CUT = 256  # They are outlined this many at a time, however small they are, so that progress shows.
TINY_BYTES = 16 * KiB


class Skipped(NamedTuple):
    """Bytes of input that give no rows. The note says why, if --skip-bad passed over them."""

    size: int
    note: str | None = None
    rows: int = 0
    weight: int = 0


@dataclass
class Headers:
    """What the headers of all the inputs declare, added up. It stays empty for formats that declare nothing."""

    types: dict[str, ColumnType] = field(default_factory=dict)  # of the wanted columns
    names: tuple[str, ...] = ()  # of all the columns
    job_memory: int = 0

    def add(self, outline: Outline) -> None:
        """Merge in the types that one more input's header declares, widening them so that one field holds all the rows.

        Raise if it has other fields. The types of an empty array count only while there are no others.
        """
        self.job_memory = max(self.job_memory, outline.job_memory)
        found = outline.types
        if not found or found == self.types:
            return
        if not self.types or _first(self.types).blank:
            self.types = dict(found)
            self.names = tuple(outline.names or found)
        elif found.keys() == self.types.keys():
            self.types = {name: known + found[name] for name, known in self.types.items()}
        elif not _first(found).blank:
            raise InputError(
                f"{_first(found).where} has the fields {', '.join(found)}, "
                f"but {_first(self.types).where} has {', '.join(self.types)}",
                "pick those that they share with --field, or convert them separately",
            )


def _first(types: Mapping[str, ColumnType]) -> ColumnType:
    return next(iter(types.values()))


class Intake:
    """An Intake holds a conversion's inputs and a reader for each of their formats. Making one reads no rows.

    `among` are all the inputs that were given, if only some of them are to be read, as in an --append.
    """

    def __init__(self, inputs: Sequence[Input], options: ReadOptions, among: Sequence[Input] = ()) -> None:
        """Make one reader for each format among the inputs, and set aside the files that --skip-bad passes over.

        An --append reads only the new `inputs`. It passes all that the user named as `among`, so that partitions and
        labels are inferred from the whole set.
        """
        self.options = options
        self._given, self._among = inputs, among
        formats: dict[str, Format] = {}
        total_bytes = errors = 0
        for item in inputs:
            if item.error:
                errors += 1
            else:
                formats[item.format.name] = item.format
                total_bytes += item.size or BATCH_BYTES
        self._unreadable = compact(item for item in inputs if item.error) if errors else []
        self.inputs = compact(item for item in inputs if not item.error) if self._unreadable else inputs
        if not self.inputs:
            raise next(item.error for item in inputs if item.error)
        classes = {name: each.reader for name, each in formats.items()}
        if len({each.family or name for name, each in classes.items()}) > 1:
            raise _mixture_error(self.inputs)

        readable_among = compact(item for item in among if not item.error)
        readers = {each: each(self.inputs, options, readable_among) for each in dict.fromkeys(classes.values())}
        self.readers: dict[str, Reader] = {name: readers[each] for name, each in classes.items()}
        self.first_reader = self.reader(self.inputs[0])  # It speaks for all, since they are of one family.

        # Tiny local files are nearly all Python's work, and threads that take turns at it only slow each other.
        are_tiny = total_bytes < TINY_BYTES * len(self.inputs)
        is_quick = self.first_reader.has_headers or isinstance(self.first_reader, WholeFileReader)
        self.storage = fs.storage_of(self.inputs[0].path)
        self.is_read_in_turn = are_tiny and is_quick and self.storage.is_local

    def with_options(self, options: ReadOptions) -> Intake:
        """Return an intake that reads the same inputs with other options."""
        return Intake(self._given, options, self._among)

    def reader(self, item: Input) -> Reader:
        return self.readers[item.format.name]

    def files(self) -> Sequence[str]:
        """Return every file that the rows depend on, including those that are skipped as unreadable."""
        return compact(path for _, path in self._each_file())

    def owners(self) -> Iterator[Input]:
        """Yield the input that each of `files` belongs to."""
        return (item for item, _ in self._each_file())

    def _each_file(self) -> Iterator[tuple[Input, str]]:
        yield from ((item, path) for item in self.inputs for path in self.reader(item).files(item.path))
        yield from ((item, item.path) for item in self._unreadable)

    def context(self, item: Input) -> str:
        return "" if item.error else self.reader(item).context(item)

    def can_start_at(self, item: Input, offset: int) -> bool:
        return self.reader(item).can_start_at(item, offset)

    def note_on(self, item: Input, error: InputError) -> str:
        """Return the line that tells the user why --skip-bad passed over a file, starting with its path.

        Without --skip-bad, raise the error.
        """
        note = self.options.skip(error)
        if note.startswith((f"{item.path},", f"{item.path}:", os.path.join(item.path, ""))):
            return note
        return f"{item.path}: {note.removeprefix(item.path).lstrip()}"

    def cut(self, survey: Survey, memory: Memory, *, exact: bool) -> tuple[list[Part], Headers]:
        """Divide the inputs into parts that workers can read in parallel, and return those with the headers' types.

        Unless the cuts must be `exact`, a reader may guess where a record ends, which saves reading a file through.
        """
        request = Request(rules=self.options, exact=exact, whole=self.options.skip_bad)
        headers = Headers()

        def pieces() -> Iterator[Piece]:
            """Yield every input's pieces, while collecting its types and verifying any checksums that it has."""
            for outline in self._outlines(request, survey, memory):
                headers.add(outline)
                if outline.checksums:
                    _verify(outline.checksums, survey, memory)
                yield from outline.pieces

        return self._gather(compact(pieces())), headers

    def _outlines(self, request: Request, survey: Survey, memory: Memory) -> Iterator[Outline]:
        """Yield what each input's header says of its types and its pieces, before any rows are read.

        Many headers are slow to read one by one, so the workers share that job.
        """
        runs = (self.inputs[first : first + _INPUTS_PER_CUT] for first in range(0, len(self.inputs), _INPUTS_PER_CUT))
        parts = [Part(run[0].path, sum(item.size for item in run), None, run, self.is_read_in_turn) for run in runs]
        outline_run = functools.partial(self._outline_run, request)
        if self.first_reader.has_headers and len(self.inputs) > 1:
            return itertools.chain.from_iterable(survey(outline_run, parts, memory))
        return itertools.chain.from_iterable(map(outline_run, parts))

    def _outline_run(self, request: Request, run: Part) -> list[Outline]:
        """Ask the reader for the types and pieces of each input in one batch of them, as one worker's job.

        With --skip-bad, an unreadable file gets a single empty piece that says why, so that it is still reported.
        """
        outlines = []
        for item in run.detail:
            try:
                outlines.append(self.reader(item).cut(item, request))
            except InputError as error:
                outlines.append(Outline([self._skipped_piece(item, error)]))
        return outlines

    def _skipped_piece(self, item: Input, error: InputError) -> Piece:
        return Piece(item, item.size, 0, detail=Skipped(item.size, self.note_on(item, error)))

    def _gather(self, pieces: Sequence[Piece]) -> list[Part]:
        """Group consecutive pieces into parts, each one worker's job, so that tiny files do not each cost a job.

        A piece is a file, or a range of one. No part spans two splits. Each part's `detail` is its pieces.
        """
        reader = self.first_reader
        rows_are_certain = reader.has_headers or not self.options.skip_bad
        skipped = compact(self._skipped_piece(item, item.error) for item in self._unreadable if item.error)
        if rows_are_certain and self.options.skip_bad and any(map(_is_skipped, pieces)):
            # Tasks are then cut by counting rows, which could pass over a piece that has none. So those go last.
            skipped = compact(itertools.chain(filter(_is_skipped, pieces), skipped))
            pieces = compact(itertools.filterfalse(_is_skipped, pieces))

        parts: list[Part] = []
        run: list[Piece] = []
        run_bytes = 0
        for index, piece in enumerate(pieces):
            if run and (piece.item.split != run[0].item.split or reader.starts_part(piece, run, run_bytes)):
                parts.append(_part_of(run, pieces[index - len(run) : index], rows_are_certain))
                run, run_bytes = [], 0
            run.append(piece)
            run_bytes += max(piece.size, reader.least_piece_bytes)
        if run:
            parts.append(_part_of(run, pieces[len(pieces) - len(run) :], rows_are_certain))
        if skipped:
            parts.append(_part_of(skipped, skipped, rows_are_certain=True))
        return parts


def _is_skipped(piece: Piece) -> bool:
    return isinstance(piece.detail, Skipped)


def _part_of(pieces: Sequence[Piece], stored: Sequence[Piece], rows_are_certain: bool) -> Part:
    """Return the part for some pieces. It keeps them as they are `stored`, which saves memory but is slow to read."""
    rows = total_rows(piece.rows for piece in pieces) if rows_are_certain else None
    last = pieces[-1].item
    return Part(last.path, sum(piece.size for piece in pieces), rows, stored, split=last.split)


def total_rows(counts: Iterable[int | None]) -> int | None:
    """Return the sum of some counts of rows, or None if any is unknown, as a CSV file's is until it is read."""
    total = 0
    for count in counts:
        if count is None:
            return None
        total += count
    return total


def _mixture_error(inputs: Sequence[Input]) -> InputError:
    """Return the error for inputs in formats that cannot be converted together, such as images and tables."""
    examples: dict[str, Input] = {}
    for item in inputs:
        examples.setdefault(item.format.name, item)
    counts = Counter(item.format.name for item in inputs).most_common()
    found = "; ".join(
        f"{format_count(count, f'{name} input')}, such as {examples[name].path}" for name, count in counts
    )
    commonest_suffix = fs.suffix(examples[counts[0][0]].path)
    hint = f"pick one kind with a pattern such as {quoted(f'FOLDER/**/*{commonest_suffix}')}, or give --from"
    table = examples.get("csv") or examples.get("json")
    if table and examples.keys() & {"image", "audio"}:
        hint = f"if that table labels the files, give --labels {quoted(table.path)}; otherwise {hint}"
    return InputError(f"the inputs are in formats that cannot be mixed: {found}", hint)


def _verify(checksums: Sequence[tuple[str, int, str]], survey: Survey, memory: Memory) -> None:
    """Raise unless each file has its checksum. Damage would otherwise get fresh checksums that vouch for it."""
    found = survey(_checksum_if_present, [Part(path, size) for path, size, _ in checksums], memory)
    for (path, _, expected), checksum in zip(checksums, found, strict=True):
        if checksum != expected:
            problem = "is missing" if checksum is None else "does not match its checksum"
            raise DamagedError(f"{path} {problem}", "`mmaptool verify` lists the damage to a dataset")


def _checksum_if_present(part: Part) -> str | None:
    return checksum_file(part.path) if fs.is_file(part.path) else None
