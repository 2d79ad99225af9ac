"""The reader that all array formats share. A format lists a file's members, and this cuts and reads their rows.

Large files are cut by rows, and small ones are read many at a time.
"""

from __future__ import annotations

import functools
import warnings
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

from mmaptool.errors import InputError
from mmaptool.inputs.arrays.members import Member, ReadRows, Refused
from mmaptool.inputs.content import inner_suffix
from mmaptool.inputs.options import ReadOptions
from mmaptool.inputs.reader import (
    BATCH_BYTES,
    PART_BYTES,
    Block,
    Description,
    Input,
    Outline,
    Piece,
    Reader,
    reader_for,
)
from mmaptool.schema.rows import Records, Request, Typed
from mmaptool.schema.widening import ColumnType
from mmaptool.store.columns import Column
from mmaptool.store.extents import StoredField
from mmaptool.units import MiB, format_size

_FILES_PER_BATCH = 256  # however small they are, so that progress shows and their headers stay few
_BATCHES_PER_PART = PART_BYTES // BATCH_BYTES
READS_HELD = 4  # the most that one job has in memory at once
_LARGE_ROW_BYTES = 48 * MiB  # a job that holds several rows of this size nears the default memory budget
_LENGTHS_SHOWN = 20


class ArrayReader(Reader):
    """An ArrayReader reads files of named arrays. A subclass needs only `members`.

    Each piece is a range of rows, and its `detail` is the number of rows in the whole file.
    """

    family = "arrays"
    has_headers = True
    maps_in_place = True
    least_piece_bytes = 0

    @abstractmethod
    def members(self, path: str) -> Sequence[Member]:
        """Return the file's arrays, reading only its headers."""

    def members_to_convert(self, path: str) -> Sequence[Member]:
        """Return the arrays among which a conversion picks."""
        return self.members(path)

    def dtype_by_name(self, path: str, dtypes: Mapping[str, str]) -> np.dtype[Any]:
        """Return the dtype of a file that states it only in its suffix. `--from ivecs` counts as the suffix .ivecs."""
        named_suffix = f".{(self.options.from_format or '').lower()}"
        dtype = dtypes.get(named_suffix) or dtypes.get(inner_suffix(path))
        if dtype is None:
            choices = ", ".join(f"{suffix[1:]} ({np.dtype(name)})" for suffix, name in dtypes.items())
            raise InputError(
                f"{path} holds vectors, but nothing says of which type", f"give --from with one of: {choices}"
            )
        return np.dtype(dtype)

    def cut(self, item: Input, request: Request) -> Outline:
        """Cut a file into ranges of rows that can be read in parallel, and give the types of the arrays that are
        wanted.

        With `request.whole`, as for --skip-bad, each array is first checked for damage, so that a file is skipped
        whole.
        """
        all_members = self.members_to_convert(item.path)
        members = [member.for_conversion() for member in _pick(item.path, all_members, request)]
        rows = members[0].count_rows()
        if request.whole:
            for member in members:
                member.read_through()
        batch_bytes = max(member.batch_bytes for member in members)
        largest_read = max(batch_bytes, sum(member.spec.row_bytes for member in members))
        if largest_read > _LARGE_ROW_BYTES:
            warnings.warn(
                f"a row takes {format_size(largest_read)} and is read whole, so this may pass the memory budget",
                stacklevel=1,
            )
        types = {each.spec.name: ColumnType(each.spec, item.path, rigid=True, blank=not rows) for each in members}
        names = [member.spec.name for member in all_members]
        return Outline(_cut_rows(item, members, rows), types, READS_HELD * largest_read, names=names)

    def starts_part(self, piece: Piece, run: Sequence[Piece], run_bytes: int) -> bool:
        """Return whether a piece starts a new part, a worker's unit of work, or joins the `run` of pieces before it.

        Only whole small files are gathered, up to a size and a count.
        """
        if not (_is_whole_file(piece) and _is_whole_file(run[-1])):
            return True
        return run_bytes + piece.size > PART_BYTES or len(run) == _FILES_PER_BATCH * _BATCHES_PER_PART

    def blocks(self, piece: Piece, request: Request) -> Iterator[Block]:
        """Yield a piece's rows in blocks that each fit one batch's memory."""
        if not piece.rows:
            return
        path, file_rows = piece.item.path, piece.detail
        members = [member.for_conversion() for member in _pick(path, self.members(path), request)]
        members[0].expect_rows(file_rows)
        if members[0].count_rows() != file_rows:
            raise InputError(f"{path} changed while it was being converted", "run the command again")
        memory = piece.rows * sum(member.row_bytes for member in members) * request.growth
        if memory <= BATCH_BYTES and all(member.spec.kind == "fixed" for member in members):
            # The piece is small, so it shares a batch with others.
            weight = weight_in_batch(memory)
            yield Block(functools.partial(_open_and_read, piece, members), piece.size, piece.rows, weight)
        elif any(member.is_sequential for member in members):
            yield from _sequential_blocks(piece, members, request)
        else:
            yield from _independent_blocks(piece, members, request)

    def describe(self, item: Input) -> Description:
        """Return a file's arrays for `inspect`, and why any cannot be read.

        The row count is None if their lengths differ.
        """
        members = self.members(item.path)
        readable = [member for member in members if not isinstance(member, Refused)]
        refusals = [member.error for member in members if isinstance(member, Refused)]
        if refusals and not readable:
            raise refusals[0]
        lengths = {member.spec.name: member.rows for member in readable}
        details: dict[str, object] = {}
        if len(set(lengths.values())) > 1:
            rows = None
            details["lengths"] = lengths
        else:
            rows = next(iter(lengths.values()), 0)
        if refusals:
            details["refused"] = [error.cause for error in refusals]
        return Description([member.spec for member in readable], rows, details)

    def locate(self, item: Input) -> list[StoredField]:
        """Return where each array lies in the file, so that `mmaptool.open` can map it without converting it.

        Raise InputError if one cannot be mapped.
        """
        fields = []
        picked = _pick(item.path, self.members(item.path), Request())
        for member in (each.for_mapping() for each in picked if not each.is_derived):
            segment = member.segment()
            if segment is None:
                raise InputError(
                    f"{item.path} cannot be mapped: {member.spec.name!r} is compressed or not stored as a plain array",
                    "convert it first: mmaptool convert FILE -o OUT",
                )
            fields.append(StoredField(member.spec, (segment,)))
        return fields


def weight_in_batch(memory: int) -> int:
    """Return the share of a batch that a small file counts for, if its rows take this much memory."""
    return max(memory, BATCH_BYTES // _FILES_PER_BATCH)


def readable_members(item: Input, options: ReadOptions) -> list[Member]:
    """Return the members of an input that can be converted. An input in any other kind of format has none."""
    reader = reader_for(item, options)
    if not isinstance(reader, ArrayReader):
        return []
    return [member for member in reader.members(item.path) if not isinstance(member, Refused)]


def _pick(path: str, members: Sequence[Member], request: Request) -> list[Member]:
    """Return the arrays of a file that the request asks for, checked for damage.

    They become the fields of the same rows, so raise InputError unless all are of one length.
    """
    by_name = {member.spec.name: member for member in members}
    picked = [by_name[name] for name in request.among(list(by_name))] if by_name else []
    if not picked:
        raise InputError(f"{path} holds no arrays", "leave it out, or pass over it with --skip-bad")
    for member in picked:
        member.check()
    if len(picked) > 1 and len({member.count_rows() for member in picked}) > 1:
        shown = [f"{member.spec.name} has {member.count_rows()}" for member in picked[:_LENGTHS_SHOWN]]
        if len(picked) > _LENGTHS_SHOWN:
            shown.append("...")
        raise InputError(
            f"{path} has members of unequal length: {', '.join(shown)}",
            "pick members of one length with --field NAME; if each file is one sample, use --reader",
        )
    return picked


def _cut_rows(item: Input, members: Sequence[Member], rows: int) -> list[Piece]:
    """Cut a file of this many rows into pieces of a few batches each, unless it must be read from start to end."""
    whole = Piece(item, item.size, rows=rows, start=0, stop=rows, detail=rows)
    row_bytes = sum(member.row_bytes for member in members)
    if not row_bytes or any(member.is_sequential for member in members):
        return [whole]
    batch_bytes = max(member.batch_bytes for member in members)
    piece_rows = max(1, batch_bytes // row_bytes) * _BATCHES_PER_PART
    if rows <= piece_rows:
        return [whole]
    return [_row_range(whole, start, min(rows, start + piece_rows)) for start in range(0, rows, piece_rows)]


def _is_whole_file(piece: Piece) -> bool:
    file_rows: int = piece.detail
    return piece.rows == file_rows


def _sequential_blocks(piece: Piece, members: Sequence[Member], request: Request) -> Iterator[Block]:
    """Yield blocks that are read as they are listed, because a stream cannot be read out of order by threads."""
    with ExitStack() as stack:
        readers = [stack.enter_context(member.open()) for member in members]
        for span in _batch_spans(piece, members, request):
            columns = _read_columns(span, readers)
            yield Block(functools.partial(_as_records, span, members, columns), span.size, span.rows)


def _independent_blocks(piece: Piece, members: Sequence[Member], request: Request) -> Iterator[Block]:
    """Yield blocks that each open the file for themselves, so that threads can read them in any order."""
    for span in _batch_spans(piece, members, request):
        row_blocks = _split_row(span, members, request)
        if row_blocks:
            yield from row_blocks
        else:
            yield Block(functools.partial(_open_and_read, span, members), span.size, span.rows)


def _row_range(piece: Piece, start: int, stop: int) -> Piece:
    """Return the piece for these rows of the same file, with their share of its bytes. The shares add up exactly."""
    file_size, file_rows = piece.item.size, piece.detail
    share = file_size * stop // file_rows - file_size * start // file_rows
    return piece._replace(size=share, rows=stop - start, start=start, stop=stop)


def _batch_spans(piece: Piece, members: Sequence[Member], request: Request) -> Iterator[Piece]:
    """Yield the piece's rows in ranges that each fit one batch's memory, which the members share by their row sizes."""
    budget = max(member.batch_bytes for member in members) // request.growth
    row_bytes = max(1, sum(member.row_bytes for member in members))
    start, end = piece.start, piece.stop or 0
    while start < end:
        rows = min(member.rows_within(start, budget * member.row_bytes // row_bytes) for member in members)
        stop = min(end, start + max(1, rows))
        yield _row_range(piece, start, stop)
        start = stop


def _split_row(span: Piece, members: Sequence[Member], request: Request) -> list[Block]:
    """Return blocks that stream one ragged row in parts, since it may not fit in memory.

    The list is empty unless `span` is a single row of a single array, and the request allows it.
    """
    if span.rows != 1 or len(members) > 1 or not request.splits_rows:
        return []
    readers = members[0].split_row(span.start, BATCH_BYTES // request.growth)
    count = len(readers)

    def read(index: int) -> Records:
        return _as_records(span, members, [readers[index]()], unfinished=index < count - 1)

    # Adding the index spreads the remainder, so that the sizes add up to the span's.
    return [
        Block(functools.partial(read, index), (span.size + index) // count, streamed=True) for index in range(count)
    ]


def _open_and_read(span: Piece, members: Sequence[Member]) -> Records:
    with ExitStack() as stack:
        readers = [stack.enter_context(member.open()) for member in members]
        return _as_records(span, members, _read_columns(span, readers))


def _read_columns(span: Piece, readers: Sequence[ReadRows]) -> list[Column]:
    return [read(span.start, span.stop or 0) for read in readers]


def _as_records(
    span: Piece, members: Sequence[Member], columns: Sequence[Column], *, unfinished: bool = False
) -> Records:
    """Wrap rows that were read from a file's arrays as `Records`, the form that every reader gives.

    Each column gets its type, and each row a name for error messages.
    """
    path = span.item.path
    typed = {
        member.spec.name: Typed(ColumnType(member.spec, path, rigid=True), column)
        for member, column in zip(members, columns, strict=True)
    }
    return Records(span.rows or 0, (), typed, lambda row: f"{path}, row {span.start + row}", unfinished=unfinished)
