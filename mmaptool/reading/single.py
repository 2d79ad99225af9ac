"""The quick way to one row, as in `ds[i]`, where a Python call for each field would take longer than the reading."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Mapping
from typing import Any

from mmaptool.machine.system.addresses import address_of
from mmaptool.reading.decoding import row_reader
from mmaptool.reading.readers import FieldReader, MappedRows
from mmaptool.reading.span import bytes_at

_ROWS_PER_ADVICE = 2048  # The kernel is advised again about this often, since other reads may have changed its advice.


class SingleRows:
    """SingleRows reads one row of some fields, finding its shard once for them all.

    The rows are cut into stretches that lie within one shard of every field. For each stretch that has been read,
    it keeps an object for each field that is indexed from the stretch's start: where possible, the mapped array itself.
    """

    def __init__(self, readers: Mapping[str, FieldReader], *, as_dict: bool) -> None:
        self._readers = readers
        self._blank = dict.fromkeys(readers) if as_dict else None
        self._rows = next(iter(readers.values())).rows
        starts = sorted({0}.union(*(reader.shard_starts() for reader in readers.values())))
        self._ends = starts[1:]
        self._stretches: list[Any] = [(None, first, ()) for first in starts]
        self._next_row = 0

    def read(self, index: int) -> Any:
        """Return one row: a dict by field, or else the only field's value."""
        if index < 0 or index >= self._rows:
            index = checked_row(index, self._rows)
        stretch = bisect_right(self._ends, index)
        was_scan, first, fields = self._stretches[stretch]
        scan = index == self._next_row
        self._next_row = index + 1
        if scan is not was_scan or not (index - first) % _ROWS_PER_ADVICE:
            _, first, fields = self._stretches[stretch] = self._open(first, scan=scan)
        index -= first
        if self._blank is None:
            return fields[0][1][index]
        row = self._blank.copy()  # This is quicker than a dict that grows.
        for name, rows in fields:
            row[name] = rows[index]
        return row

    def _open(self, first: int, *, scan: bool) -> tuple[bool, int, list[tuple[str, Any]]]:
        """Prepare the stretch that starts at the row `first`, and tell the kernel whether it is read in order."""
        return scan, first, [(name, _rows_from(reader, first, scan)) for name, reader in self._readers.items()]


def checked_row(row: int, length: int) -> int:
    """Return a row's number from the start, counting a negative one from the end, or raise IndexError."""
    if not -length <= row < length:
        raise IndexError(f"index {row} is out of bounds for {length} rows")
    return row + length if row < 0 else row


def _rows_from(reader: FieldReader, first: int, scan: bool) -> Any:
    """Return an object whose indexing gives a field's decoded rows, from the row `first` to the end of its shard."""
    mapped = None if reader.spec.dtype.names else reader.mapped_from(first, scan=scan)
    if mapped is None:
        return _AnyRows(reader, first)
    if mapped.offsets is None:
        return mapped.values
    return _RaggedRows(reader, first, mapped)


class _AnyRows:
    """_AnyRows gives the rows of any reader, such as a view's, in the ordinary way."""

    def __init__(self, reader: FieldReader, first: int) -> None:
        self._read, self._first = row_reader(reader), first

    def __getitem__(self, index: int) -> Any:
        return self._read(self._first + index)


class _RaggedRows(_AnyRows):
    """_RaggedRows slices a mapped shard. It leaves a damaged row to the ordinary way, which says what is wrong."""

    def __init__(self, reader: FieldReader, first: int, mapped: MappedRows) -> None:
        super().__init__(reader, first)
        self._is_text, self._size = reader.spec.kind == "text", len(mapped.values)
        self._offsets: Any = mapped.offsets
        self._values: Any = mapped.values if reader.spec.kind == "ragged" else bytes_at(address_of(mapped.values))

    def __getitem__(self, index: int) -> Any:
        start, stop = self._offsets[index], self._offsets[index + 1]
        if 0 <= start <= stop <= self._size:
            try:
                return self._values[start:stop].decode() if self._is_text else self._values[start:stop]
            except UnicodeDecodeError:
                pass
        return super().__getitem__(index)
