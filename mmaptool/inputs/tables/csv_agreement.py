"""What is judged from each delimited file's first records must agree with what the other files show."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from mmaptool.errors import InputError, UsageError
from mmaptool.inputs.options import ReadOptions
from mmaptool.inputs.tables.csv_dialect import Dialect, sniff_file


class Agreement:
    """Other files are looked at only when one leaves a doubt, so a folder of clear ones is not opened twice."""

    def __init__(self, paths: Sequence[str], options: ReadOptions) -> None:
        self._paths, self._options = paths, options

    def dialect(self, path: str) -> Dialect:
        first_path, first = self._first
        own = first if path == first_path else sniff_file(path, self._options)
        if own.names and own.has_header != first.has_header and set(own.names) != set(first.names):
            own = self._with_first_names(own, path)
        return self._with_common_mark(own, path)

    def _all(self) -> Iterator[tuple[str, Dialect]]:
        for path in self._paths:
            with suppress(InputError, UsageError):  # it is met again in its turn
                if (dialect := sniff_file(path, self._options)).names:
                    yield path, dialect

    @functools.cached_property
    def _first(self) -> tuple[str | None, Dialect]:
        return next(self._all(), (None, Dialect()))

    @functools.cached_property
    def _marks(self) -> dict[tuple[bytes, str], str]:
        """A file for each delimiter and decimal mark that are sure to go together somewhere."""
        return {(each.syntax.delimiter, each.decimal): path for path, each in self._all() if each.shows_decimal}

    def _with_first_names(self, own: Dialect, path: str) -> Dialect:
        """A file that was cut into parts has its header in the first alone."""
        first_path, first = self._first
        if len(own.names) != len(first.names):
            return own
        if own.has_header:
            raise InputError(
                f"{path} seems to have a header, but {first_path} does not",
                "give --header or --no-header if they are alike; otherwise put the file with the header first",
            )
        with_header = sniff_file(path, replace(self._options, header=True))
        if set(with_header.names) == set(first.names):
            return with_header
        note = f"files without a header are taken to have the columns of {first_path}, in the same order"
        return replace(own, names=first.names, has_index=first.has_index, notes=(note,))

    def _with_common_mark(self, own: Dialect, path: str) -> Dialect:
        delimiter, unsure = own.syntax.delimiter, own.unsure_number
        if self._options.decimal or own.shows_decimal or not (unsure or delimiter == b";"):
            return own
        with_commas, with_points = (self._marks.get((delimiter, mark)) for mark in ",.")
        if unsure and "," in unsure.cell and (with_points or not with_commas):
            raise UsageError(
                f"{unsure.place}: the comma in {unsure.cell} may mark thousands or decimals",
                "give --decimal . if it marks thousands, or --decimal , if it marks decimals",
            )
        if unsure and "," not in unsure.cell and with_commas:
            raise UsageError(
                f"{unsure.place}: the point in {unsure.cell} may mark thousands, as {with_commas} has decimal commas",
                "give --decimal , if it does; otherwise convert the files separately",
            )
        if unsure and "," not in unsure.cell and delimiter == b";" and not with_points:
            note = "numbers such as 1.234 are taken to have a decimal point; if it marks thousands, give --decimal ,"
            return replace(own, notes=(*own.notes, note))
        return replace(own, decimal=",") if with_commas and not with_points else own
