"""Delimited text: CSV, TSV, and columns of numbers between spaces. It is cut where records end."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

from mmaptool.errors import InputError
from mmaptool.inputs.encoding import head_as_text
from mmaptool.inputs.reader import PART_BYTES, Block, Input, Outline, Piece, Probe
from mmaptool.inputs.registry import format_named
from mmaptool.inputs.tables import TableReader
from mmaptool.inputs.tables.csv_agreement import Agreement
from mmaptool.inputs.tables.csv_dialect import Dialect
from mmaptool.inputs.tables.csv_sample import looks_like_table
from mmaptool.inputs.tables.csv_totals import without_totals
from mmaptool.inputs.tables.text_file import BLOCK_BYTES, MAX_RECORD_BYTES, SAMPLE_BYTES, Text, TextFile
from mmaptool.schema.rows import Records, Request, WrongGuess
from mmaptool.store.compact import compact
from mmaptool.units import MiB


class CsvReader(TableReader):
    """A piece is a range of bytes. Those of a large file carry its dialect."""

    job_memory = 32 * MiB

    @staticmethod
    def recognises(probe: Probe) -> bool:
        text, only_numbers = head_as_text(probe.head), probe.suffix in (".txt", ".md")
        return bool(text) and (
            probe.suffix in format_named("csv").suffixes or looks_like_table(text, only_numbers=only_numbers)
        )

    @functools.cached_property
    def _agreement(self) -> Agreement:
        return Agreement(compact(item.path for item in self.among if item.format.name == "csv"), self.options)

    def _dialect(self, file: TextFile) -> Dialect:
        dialect = self._agreement.dialect(file.path)
        for note in dialect.notes:
            warnings.warn(note, stacklevel=1)
        return dialect

    def details(self, item: Input) -> dict[str, Any]:
        dialect = self._dialect(TextFile(item.path, self.options.encoding))
        return {
            "delimiter": dialect.syntax.delimiter.decode(),
            "decimal": dialect.decimal,
            "header": dialect.has_header,
        }

    def cut(self, item: Input, request: Request) -> Outline:
        if item.size <= PART_BYTES or not (file := TextFile(item.path, self.options.encoding)).can_seek:
            return super().cut(item, request)
        cuts, dialect = [0], self._dialect(file)
        for near in range(PART_BYTES, item.size, PART_BYTES):
            start = cuts[-1] if request.exact else max(cuts[-1], near - SAMPLE_BYTES)
            if near - start <= PART_BYTES + MAX_RECORD_BYTES:
                end = dialect.syntax.last_end(file.read(start, near))
                cuts += [start + end] if end else []
        return Outline(
            [Piece(item, stop - start, None, start, stop, dialect) for start, stop in pairwise([*cuts, item.size])]
        )

    def table_blocks(self, piece: Piece, request: Request) -> Iterator[Block]:
        from mmaptool.inputs.tables.csv_parser import CsvParser  # it loads pyarrow, which knowing a file does not need

        file = TextFile(piece.item.path, self.options.encoding)
        dialect: Dialect = piece.detail or self._dialect(file)
        parser = CsvParser(file, dialect, request)
        size, is_empty = SAMPLE_BYTES if request.sample else BLOCK_BYTES, True
        above, faults = (0, []) if piece.start else (dialect.lines_above, list(dialect.faults))
        left = file.size - piece.start
        for text in file.blocks(piece.start, piece.stop, size, dialect.syntax.last_end, above):
            parser.claim(text)
            is_cut = text.is_last and piece.stop not in (None, file.size)
            if is_cut and dialect.syntax.open_quote(text.data, len(text.data)) is not None:
                raise WrongGuess
            if (left := left - text.size) <= 0:
                text, totals = without_totals(text, dialect, file.path, skip_bad=self.options.skip_bad)
                faults += totals
            yield Block(functools.partial(_read, parser.parse, text, dialect, faults), text.size)
            is_empty, faults = False, []
        if is_empty:
            yield Block(functools.partial(_read, parser.parse, Text(b"", 0, lambda: 1, True), dialect, ()), 0)


def _read(parse: Callable[[Text], Records], text: Text, dialect: Dialect, faults: Sequence[InputError]) -> Records:
    rows = parse(text)
    return replace(rows, faults=[*faults, *rows.faults], optional=frozenset(dialect.names[: dialect.has_index]))


READER = CsvReader
