"""This module reads delimited text: CSV, TSV, and columns of numbers between spaces."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Iterator, Sequence, Set
from typing import Any

from mmaptool.errors import InputError
from mmaptool.inputs.content import head_as_text
from mmaptool.inputs.reader import PART_BYTES, Block, Input, Outline, Piece, Probe
from mmaptool.inputs.registry import format_named
from mmaptool.inputs.small_files import JoiningReader
from mmaptool.inputs.tables.csv_agreement import Agreement
from mmaptool.inputs.tables.csv_dialect import Dialect, sniff
from mmaptool.inputs.tables.csv_precedent import Follower, conventions_of
from mmaptool.inputs.tables.csv_runs import CsvRuns, header_to_share
from mmaptool.inputs.tables.csv_sample import looks_like_table
from mmaptool.inputs.tables.csv_totals import find_totals
from mmaptool.inputs.tables.text_file import (
    BLOCK_BYTES,
    MAX_RECORD_BYTES,
    REMEMBERED_FILES,
    SAMPLE_BYTES,
    TextFile,
    count_lines,
    encoding_for,
)
from mmaptool.schema.rows import INDEX_NAME, Doubt, Locate, Records, Request, WrongCut
from mmaptool.store.compact import compact
from mmaptool.store.schema import FieldSpec
from mmaptool.units import MiB


class CsvReader(JoiningReader):
    """A CsvReader cuts delimited files where records end. A piece is a range of bytes.

    The pieces of a large file carry its dialect as their detail, so that another machine need not find it again.
    """

    job_memory = 32 * MiB

    @staticmethod
    def recognises(probe: Probe) -> bool:
        """Return whether a file is delimited text: by its suffix, or else by whether its start looks like a table."""
        text = head_as_text(probe.head)
        if not text:
            return False
        if probe.suffix in format_named("csv").suffixes:
            return True
        return looks_like_table(text, only_numbers=probe.suffix in (".txt", ".md"))

    def conventions(self, item: Input) -> dict[str, Any]:
        """Return, as JSON, how an input is read."""
        return conventions_of(self._dialect(item.path), item.path, self.options)

    def changed_since(self, revision: int, fields: Sequence[FieldSpec]) -> str | None:
        """Name a corrected rule that gives one of these CSV files other rows than an earlier release did, if any does.

        The dataset that the release made, with these `fields`, is then out of date and must not be appended to.
        """
        stored = {name for spec in fields for name in spec.columns or [spec.name]}
        for item in self.inputs:
            if item.format.name == "csv":
                with contextlib.suppress(InputError):  # The error is met again if that input is read.
                    change = self._change_in(item.path, stored)
                    if change:
                        return change
        return super().changed_since(revision, fields)

    def _change_in(self, path: str, stored: Set[str]) -> str | None:
        """Return how a file is now read otherwise than by this reader's first revision, or None if it is not.

        `stored` are the columns of a dataset made by that revision, whose rows would then not match new ones.
        """
        try:
            dialect = self._dialect(path)
        except Doubt as doubt:
            return f"{doubt.cause}, which was guessed at"
        names = set(dialect.names).difference(dialect.numbering, self.options.drop)
        has_other_header = ("column_1" in names) != ("column_1" in stored) and stored != {"data"}
        has_new_index = any(map(INDEX_NAME.fullmatch, names - stored))
        if (has_other_header or has_new_index) and not (self.options.field or self.options.map):
            return f"the header of {path} is now judged otherwise"
        file = self._file(path)
        if file.can_seek and not self.options.skip_bad:
            tail = file.read(max(0, file.size - SAMPLE_BYTES), file.size)
            if find_totals(tail, dialect) is not None:
                return f"the last row of {path} is now taken for totals"
        if not file.is_encoding_sure and not file.head(SAMPLE_BYTES).isascii():
            guess = file.likely_encoding()
            if guess not in ("utf-8", "cp1252", None):
                return f"{path} is no longer taken for cp1252"
        return None

    def details(self, item: Input) -> dict[str, Any]:
        conventions = self.conventions(item)
        return {key: conventions[key] for key in ("delimiter", "decimal", "header")}

    def can_start_at(self, item: Input, offset: int) -> bool:
        return self._file(item.path).starts_record(offset, self._own_dialect(item.path).syntax.last_end)

    def cut(self, item: Input, request: Request) -> Outline:
        """Cut a large file at record ends, so that its pieces can be parsed in parallel.

        Unless the request is `exact`, only the text near each cut is read, so a cut may fall inside a long quoted
        cell. `table_blocks` then finds that out.
        """
        if item.size <= PART_BYTES:
            return super().cut(item, request)
        file = self._file(item.path)
        if not file.can_seek:
            return super().cut(item, request)
        cuts, dialect = [item.start], self._dialect(item.path)
        for target in range(item.start + PART_BYTES, item.size, PART_BYTES):
            start = cuts[-1] if request.exact else max(cuts[-1], target - SAMPLE_BYTES)
            if target - start > PART_BYTES + MAX_RECORD_BYTES:
                continue  # the record is too long, which reading it will report
            end = dialect.syntax.last_end(file.read(start, target))
            if end:
                cuts.append(start + end)
        ranges = file.ranges(item.start, cuts[1:], dialect.lines_above)
        return Outline([Piece(item, stop - start, None, start, stop, dialect) for start, stop in ranges])

    def table_blocks(self, piece: Piece, request: Request) -> Iterator[Block]:
        """Yield a piece of a file as blocks of whole records, each with a function that parses it on a worker thread.

        Raise `WrongCut` if the piece ends inside a quoted cell. A last row of totals is taken out, as a bad row.
        """
        # It loads pyarrow, which recognising a file does not need.
        from mmaptool.inputs.tables.csv_parser import CsvParser

        file = self._file(piece.item.path)
        dialect: Dialect = piece.detail or self._dialect(file.path)
        parser = CsvParser(file, dialect, request)
        block_bytes = SAMPLE_BYTES if request.sample else BLOCK_BYTES
        start, lines_above = file.beginning(piece, dialect.lines_above)
        faults = [] if piece.start or piece.item.start else list(dialect.faults)
        ends_at_cut = piece.stop not in (None, file.size)
        bytes_left, has_blocks, previous = file.size - start, False, b""
        for data, position in file.blocks(start, piece.stop, block_bytes, dialect.syntax.last_end, lines_above):
            parser.claim_memory(data, position)
            if ends_at_cut and position.is_last and dialect.syntax.open_quote(data, len(data)) is not None:
                raise WrongCut
            bytes_left -= position.size
            totals = find_totals(data, dialect, previous) if bytes_left <= 0 else None
            if totals is not None:
                data = data[:totals]
                cause = f"{position.name_line(count_lines(data))}: it looks like a row of totals"
                faults.append(InputError(cause, "leave it out with --skip-bad; if it is data, move it up a line"))
            yield Block(functools.partial(parser.parse, data, position, faults), position.size)
            has_blocks, faults = True, []
            previous = data[:SAMPLE_BYTES]
        if not has_blocks:
            yield Block(parser.no_rows, 0)

    def may_join(self, piece: Piece) -> bool:
        return super().may_join(piece) and self._runs is not None

    def lines_to_join(self, text: bytes, request: Request) -> bytes:
        return self._runs.rows_of(text) if self._runs else b""

    def parse_joined(self, lines: bytes, request: Request, locate: Locate) -> Records | None:
        return self._runs.parse(lines, request, locate) if self._runs else None

    @functools.cached_property
    def _runs(self) -> CsvRuns | None:
        """Return what joins small files that are written like the first, or None if each must be read alone."""
        path = next(item.path for item in self.inputs if item.format.name == "csv")
        try:
            file, dialect = self._file(path), self._dialect(path)
        except InputError:  # The error is met again when that input is read.
            return None
        header = header_to_share(file, dialect)
        return CsvRuns(file, dialect, header) if header else None

    def _file(self, path: str) -> TextFile:
        return TextFile(path, encoding_for(path, self.options))

    def _dialect(self, path: str) -> Dialect:
        """Return a file's delimiter, header and decimal mark, and warn of whatever is doubtful about them.

        What the file leaves open is settled by the conversion's other inputs, so that all are read alike.
        """
        dialect = self._own_dialect(path)
        if len(self.among) > 1 or dialect.ambiguous_number or dialect.doubtful_header:
            dialect = self._agreement.settle(dialect, path)
        for note in dialect.notes:
            warnings.warn(note, stacklevel=1)
        return dialect

    def _own_dialect(self, path: str) -> Dialect:
        """Return the dialect that a file shows by itself. It is remembered, and files that are alike share one."""
        by_path, distinct = self._known_dialects
        find = Follower(self.options.precedent).dialect if self.options.precedent else sniff
        dialect = by_path.get(path) or find(path, self.options)
        if len(by_path) < REMEMBERED_FILES:
            by_path[path] = distinct.setdefault(dialect, dialect)
        return dialect

    @functools.cached_property
    def _known_dialects(self) -> tuple[dict[str, Dialect], dict[Dialect, Dialect]]:
        return {}, {}

    @functools.cached_property
    def _agreement(self) -> Agreement:
        paths = compact(item.path for item in self.among if item.format.name == "csv")
        return Agreement(paths, self.options, self._own_dialect)


READER = CsvReader
