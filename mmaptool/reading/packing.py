"""`Dataset.packed`: whole documents in rows of one length, with what a model needs to keep them apart.

A document is any number of pieces that fill a row each, and then a tail of 1 to `length` tokens. Tails are packed into
bins. A bin's rows are the full pieces of its documents, and then the one that holds their tails. So the layout takes
4 bytes a document and 8 a bin, however long the documents are.
"""

from __future__ import annotations

import dataclasses
import functools
from abc import abstractmethod
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from mmaptool.errors import InputError, UsageError
from mmaptool.reading import Indices
from mmaptool.reading.codings import Codings
from mmaptool.reading.meanings import IGNORED, MASK_FIELDS, TOKEN_FIELDS
from mmaptool.reading.readers import FieldReader, scan
from mmaptool.reading.storage import Origin, Readers, Storage
from mmaptool.store.schema import FieldSpec
from mmaptool.units import MiB

_DOCUMENTS_AT_ONCE = 2**19  # packed together. More would waste no less, and take more memory
_MOST_ROWS_READ_WHOLE = 32  # The documents of a bin with more rows than this are read only in part.
_PADDING = -1

# A piece is a document's place among those of a batch, or else _PADDING, with the start and the stop within it.
_Piece: TypeAlias = tuple[int, int, int]


@dataclass(frozen=True)
class Packing(Origin):
    """Packing is the origin of a packed view."""

    source: Storage
    length: int

    def open(self) -> Readers:
        """Pack the source's documents into rows of one length, and return readers of the three fields that a model
        takes.

        Only the documents' lengths are read here. Tokens are read when a row is asked for.
        """
        fields = self.source.readers
        tokens = _find_tokens(fields)
        labels = fields["labels"] if _is_sequence(fields.get("labels")) else None
        masks = [fields[name] for name in MASK_FIELDS if name in fields]
        for mask in masks:
            if not _is_sequence(mask):
                raise InputError(f"{mask.spec.name!r} is {mask.spec}", "it needs a value for each token")
        layout = _Bins(tokens, self.length, [labels, *masks] if labels else masks)
        _keep_freed_batches()
        spec = FieldSpec("input_ids", "fixed", np.dtype(np.int64), (self.length,), tokenizer=tokens.spec.tokenizer)
        return {
            "input_ids": _PackedIds(spec, layout, tokens),
            "labels": _PackedLabels(dataclasses.replace(spec, name="labels"), layout, labels, masks),
            "position_ids": _PackedPositions(dataclasses.replace(spec, name="position_ids", tokenizer=None), layout),
        }

    def identify(self, readers: Readers) -> object:
        return self.source.identity, "packed", self.length

    def sources(self) -> tuple[Storage, ...]:
        return (self.source,)

    def codings(self) -> Codings:
        records = self.source.codings().get(_find_tokens(self.source.readers).spec.name)
        return dict.fromkeys(("input_ids", "labels"), records) if records else {}


def _keep_freed_batches() -> None:
    """Have malloc reuse the memory of a packed batch, whose three arrays it would otherwise return to the kernel.

    glibc keeps up to twice the largest block that has been freed, so freeing one that was never touched is enough.
    """
    np.empty(4 * MiB, np.uint8)


def _is_sequence(reader: FieldReader | None, kinds: str = "biuf") -> bool:
    """Tell whether a field's rows are like documents to pack: 1-D, of varying length, and of these numpy kinds."""
    if reader is None:
        return False
    return reader.spec.kind == "ragged" and len(reader.spec.shape) == 1 and reader.spec.dtype.kind in kinds


def _find_tokens(fields: Readers) -> FieldReader:
    """Return the field of token ids: the one with a usual name, or else the only one that could be."""
    names = [name for name, reader in fields.items() if _is_sequence(reader, "iu") and name not in MASK_FIELDS]
    for usual in TOKEN_FIELDS:
        if usual in names:
            return fields[usual]
    if len(names) > 1:
        raise UsageError(f"the tokens could be any of {', '.join(names)}", "select() the one to pack")
    if not names:
        found = ", ".join(f"{name}: {reader.spec}" for name, reader in fields.items())
        raise UsageError(
            f"packing needs a field of documents, as rows of token ids that vary in length; found {found}",
            "convert text with --tokenizer, or cut a stream of tokens with windows()",
        )
    return fields[names[0]]


class _Batch(NamedTuple):
    """A _Batch is some packed rows, end to end: the pieces of documents that they hold, and their tokens."""

    documents: Indices
    pieces: list[_Piece]
    has_long_documents: bool
    tokens: NDArray[Any]


class _Bins:
    """_Bins is the layout of a packed view: which documents are in each bin, and which rows each bin has.

    `beside` lists the fields that must have one value for each token.
    """

    def __init__(self, tokens: FieldReader, length: int, beside: list[FieldReader]) -> None:
        """Work out which documents share each packed row of `length` tokens, from their lengths alone.

        A bin is a set of documents whose last, partial pieces fit in one row. The fields `beside` the tokens, such as
        masks, must have the same lengths.
        """
        self.length = length
        self._tokens = tokens
        # No page of these is taken until it is written, and what is not used is given back.
        self._documents = np.empty(tokens.rows, np.min_scalar_type(tokens.rows))  # bin by bin
        self._first_documents = np.zeros(tokens.rows + 1, self._documents.dtype)
        self._first_rows = np.zeros(tokens.rows + 1, np.uint32)
        self.rows = self._bins = 0
        for first in range(0, tokens.rows, _DOCUMENTS_AT_ONCE):
            chunks = scan(min(first + _DOCUMENTS_AT_ONCE, tokens.rows), first)
            self._add(first, np.concatenate([_checked_sizes(tokens, beside, rows) for rows in chunks]))
        self._first_documents.resize(self._bins + 1, refcheck=False)
        self._first_rows.resize(self._bins + 1, refcheck=False)
        # These views give plain ints, and sooner.
        self._indexes = self._first_rows.data, self._first_documents.data, self._documents.data
        self._last: tuple[list[int], _Batch] | None = None

    def _add(self, first: int, sizes: Indices) -> None:
        """Pack the next documents, numbered from `first`, into rows, and record the result. Empty ones are left out.

        A document of `sizes` tokens fills whole rows and leaves a tail. Tails are packed together into bins, each of
        which takes one row after the full rows of its documents.
        """
        present = np.flatnonzero(sizes)
        if not len(present):
            return
        last_tokens = sizes.take(present) - 1
        order, starts = _pack(last_tokens % self.length + 1, self.length)
        rows_of_bins = 1 + np.add.reduceat(last_tokens.take(order) // self.length, starts)  # the tails, and full pieces
        ends = self.rows + rows_of_bins.cumsum()
        placed = int(self._first_documents[self._bins])
        added = slice(self._bins + 1, self._bins + 1 + len(starts))
        self.rows, self._bins = int(ends[-1]), self._bins + len(starts)
        if self.rows >= 2**32:
            self._first_rows = self._first_rows.astype(np.int64, copy=False)
        self._documents[placed : placed + len(order)] = first + present.take(order)
        self._first_documents[added] = placed + np.append(starts[1:], len(order))
        self._first_rows[added] = ends

    def batch(self, rows: list[int]) -> _Batch:
        """Return what these packed rows hold. The last answer is kept, since each field asks for the same rows."""
        last = self._last
        if last is None or last[0] != rows:
            last = self._last = rows, self._read_batch(rows)
        return last[1]

    def _read_batch(self, rows: list[int]) -> _Batch:
        """Work out the pieces of these packed rows from their documents' sizes, and read their tokens.

        Reading short documents whole gives their sizes too, which spares a second look into the index.
        """
        first_rows, first_documents, in_order = self._indexes
        members: list[int] = []
        places = []
        has_long_documents = False
        for row in rows:
            number = bisect_right(first_rows, row) - 1
            first, end = first_rows[number], first_rows[number + 1]
            own = in_order[first_documents[number] : first_documents[number + 1]].tolist()
            members += own
            places.append((len(own), row - first, row == end - 1))
            has_long_documents = has_long_documents or end - first > _MOST_ROWS_READ_WHOLE
        documents = np.array(members, np.int64)
        whole = None if has_long_documents else self._tokens.take(documents)
        sizes = self._tokens.row_shapes(documents)[:, 0].tolist() if whole is None else list(map(len, whole))
        pieces = _cut(sizes, places, self.length)
        return _Batch(documents, pieces, has_long_documents, _assemble(self._tokens, documents, pieces, whole))

    def short_documents(self, rows: Indices) -> Indices:
        """Return the documents of those packed rows whose bins are small enough to be read whole."""
        bins = self._first_rows.searchsorted(rows.astype(self._first_rows.dtype), "right") - 1
        bins = bins[self._first_rows.take(bins + 1) - self._first_rows.take(bins) <= _MOST_ROWS_READ_WHOLE]
        firsts = self._first_documents.take(bins).astype(np.int64)
        counts = self._first_documents.take(bins + 1).astype(np.int64) - firsts
        return self._documents.take(firsts.repeat(counts) + _count_up(counts)).astype(np.int64)


def _cut(sizes: list[int], places: list[tuple[int, int, bool]], length: int) -> list[_Piece]:
    """Return the pieces of some packed rows in order, with their padding.

    `sizes` are those of the documents of each row's bin in turn. For each row, `places` has the number of those
    documents, the row's number within its bin, and whether it is the bin's last, which holds all the tails.
    """
    pieces, first = [], 0
    for count, number, is_last in places:
        if is_last:
            gap = length
            for document in range(first, first + count):
                size = sizes[document]
                tail = size % length or length
                pieces.append((document, size - tail, size))
                gap -= tail
            if gap:
                pieces.append((_PADDING, 0, gap))
        else:
            document = first
            while number >= (sizes[document] - 1) // length:
                number -= (sizes[document] - 1) // length
                document += 1
            pieces.append((document, number * length, (number + 1) * length))
        first += count
    return pieces


def _assemble(reader: FieldReader, documents: Indices, pieces: list[_Piece], whole: list[Any] | None) -> NDArray[Any]:
    """Return one field's values for the pieces, end to end, with zeros as padding.

    They are cut from the `whole` documents if those have been read, and otherwise only the pieces are read.
    """
    dtype = reader.spec.dtype
    if whole is not None:
        parts = []
        for place, start, stop in pieces:
            part = np.zeros(stop, dtype) if place == _PADDING else whole[place]
            parts.append(part[start:stop] if stop - start < len(part) else part)
    else:
        places, starts, stops = np.array([piece for piece in pieces if piece[0] != _PADDING], np.int64).T
        read = iter(reader.take_parts(documents.take(places), starts, stops - starts))
        parts = [next(read) if at != _PADDING else np.zeros(stop, dtype) for at, _, stop in pieces]
    return np.concatenate(parts) if len(parts) > 1 else parts[0].copy()


def _checked_sizes(tokens: FieldReader, beside: list[FieldReader], rows: Indices) -> Indices:
    """Return the number of tokens in these documents, for packing them.

    Raise unless each field `beside` them, such as a mask, has a value for each token, since it is cut in the same
    places.
    """
    sizes = tokens.row_shapes(rows)[:, 0]
    for reader in beside:
        found = reader.row_shapes(rows)[:, 0]
        unlike = np.flatnonzero(found != sizes)
        if len(unlike):
            row = unlike[0]
            raise InputError(
                f"row {rows[row]} has {sizes[row]} tokens, but {found[row]} values of {reader.spec.name!r}",
                f"it needs one for each token; select({tokens.spec.name!r}) packs without it",
            )
    return sizes


def _count_up(counts: Indices) -> Indices:
    """Return the numbers from 0 to `count - 1` for each count in turn: [2, 3] gives [0, 1, 0, 1, 2]."""
    counted: Indices = np.arange(counts.sum(), dtype=np.int64) - (counts.cumsum() - counts).repeat(counts)
    return counted


def _pack(sizes: Indices, length: int) -> tuple[Indices, Indices]:
    """Bin-pack documents of these sizes into rows of `length`, so that little of each is padding.

    Return the items bin by bin, and where each bin starts.

    Bins come in the order of their first items, and not of size.
    """
    slots, total = [], 0
    for pattern, bins in _patterns(np.bincount(sizes), length):
        slots += [(size, per_bin, total, bins * per_bin) for size, per_bin in pattern.items()]
        total += bins
    # Sorted by size, the slots line up with the items sorted by size, which are dealt into their patterns' bins.
    _, per_bin, first_bin, items = np.array(sorted(slots), np.int64).T
    bin_of = np.empty(len(sizes), np.int32)
    by_size = sizes.astype(np.min_scalar_type(length)).argsort(kind="stable")
    bin_of[by_size] = first_bin.repeat(items) + _count_up(items) // per_bin.repeat(items)
    # A bin's leader is its first item. Sorting by leader and then by item is one sort of a combined key.
    numbers, leaders = np.arange(len(sizes), dtype=np.int64), np.full(total, len(sizes), np.int64)
    np.minimum.at(leaders, bin_of, numbers)
    leaders, order = np.divmod(np.sort(leaders.take(bin_of) * len(sizes) + numbers), len(sizes))
    return order, np.flatnonzero(order == leaders)


def _patterns(counts: Indices, length: int) -> Iterator[tuple[dict[int, int], int]]:
    """Yield ways to fill a bin, as counts by size, each with the number of bins to fill so, until no item is left.

    `counts` has the number of items of each size.
    The largest item that fits goes in first, as in first-fit decreasing, unless two others close the gap exactly.
    The time depends on the number of different sizes, and not of items.
    """
    left = counts.copy()
    largest = _largest_left(left, len(counts) - 1)
    while largest:
        pattern: dict[int, int] = {}
        gap, size = length, largest
        while size:
            each = min(left.item(size), max(1, gap // size - 2))  # room for a pair is kept
            pattern[size] = pattern.get(size, 0) + each
            left[size] -= each
            gap -= size * each
            size = _next_size(left, gap, largest)
        repeats = min(left.item(size) // each for size, each in pattern.items())
        if repeats:
            for size, each in pattern.items():
                left[size] -= repeats * each
        yield pattern, 1 + repeats
        largest = _largest_left(left, largest)


def _next_size(left: Indices, gap: int, largest: int) -> int:
    """Choose the size of the next document for a packed row that has `gap` tokens free, to waste the least.

    It is one that closes the gap, alone or in a pair, or else the largest that fits, or 0. `left` counts the documents
    of each size that are still to be packed.
    """
    if gap <= largest and left[gap]:
        return gap
    low, high = (gap + 1) // 2, min(gap - 1, largest)
    if 1 <= low <= high:
        pairs = np.minimum(left[low : high + 1], left[gap - high : gap - low + 1][::-1])
        if 2 * low == gap:
            pairs[0] //= 2
        best = int(pairs.argmax())  # the most plentiful, so that the pattern serves many bins
        if pairs[best]:
            return low + best
    return _largest_left(left, min(gap, largest))


def _largest_left(left: Indices, most: int) -> int:
    """Return the largest size up to `most` of which a document is still to be packed, or 0.

    `left` counts them by size. The answer is usually near, so the search starts small and widens.
    """
    if left[most]:
        return most
    reach = 64
    while True:
        start = max(0, most - reach)
        found = left[start : most + 1].nonzero()[0]
        if len(found):
            return start + int(found[-1])
        if not start:
            return 0
        reach *= 16


class _PackedReader(FieldReader):
    """A _PackedReader reads one of the three fields of a packed view."""

    def __init__(self, spec: FieldSpec, layout: _Bins) -> None:
        self.spec, self.rows = spec, layout.rows
        self._layout = layout

    @abstractmethod
    def _values(self, batch: _Batch) -> NDArray[np.int64]:
        """Return this field's values for a batch, end to end, in a new array."""

    def row(self, index: int) -> NDArray[np.int64]:
        return self._values(self._layout.batch([index]))

    def take(self, rows: Indices) -> NDArray[np.int64]:
        values = self._values(self._layout.batch(rows.tolist())) if len(rows) else np.empty(0, np.int64)
        return values.reshape(len(rows), self._layout.length)


class _PackedIds(_PackedReader):
    def __init__(self, spec: FieldSpec, layout: _Bins, tokens: FieldReader) -> None:
        super().__init__(spec, layout)
        self._tokens = tokens

    def _values(self, batch: _Batch) -> NDArray[np.int64]:
        return batch.tokens.astype(np.int64)

    def prefetch(self, rows: Indices) -> None:
        self._tokens.prefetch(self._layout.short_documents(rows))


class _PackedPositions(_PackedReader):
    @functools.cached_property
    def _counting(self) -> Indices:
        return np.arange(self._layout.length, dtype=np.int64)

    def _values(self, batch: _Batch) -> NDArray[np.int64]:
        """Count from 0 in each piece, so that a model keeps the documents apart. Padding counts as one more."""
        counting = self._counting
        return np.concatenate([counting[: stop - start] for _, start, stop in batch.pieces])


class _PackedLabels(_PackedReader):
    def __init__(self, spec: FieldSpec, layout: _Bins, labels: FieldReader | None, masks: list[FieldReader]) -> None:
        super().__init__(spec, layout)
        self._labels, self._masks = labels, masks

    def _values(self, batch: _Batch) -> NDArray[np.int64]:
        """Return the source's labels or else the tokens, with IGNORED wherever the loss must not count.

        That is at padding, where any mask is false, and at the first token of each piece, which would be predicted from
        the document before.
        """
        labels = (batch.tokens if self._labels is None else _read(self._labels, batch)).astype(np.int64)
        cells, place = labels.data, 0  # One value is set sooner through a memoryview.
        for document, start, stop in batch.pieces:
            if document == _PADDING:
                labels[place : place + stop] = IGNORED
            else:
                cells[place] = IGNORED
            place += stop - start
        for mask in self._masks:
            labels[_read(mask, batch) == 0] = IGNORED
        return labels

    def prefetch(self, rows: Indices) -> None:
        if self._labels is not None:
            self._labels.prefetch(self._layout.short_documents(rows))


def _read(reader: FieldReader, batch: _Batch) -> NDArray[Any]:
    """Return a batch's values of a field that has one for each token."""
    whole = None if batch.has_long_documents else reader.take(batch.documents)
    return _assemble(reader, batch.documents, batch.pieces, whole)
