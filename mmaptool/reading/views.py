"""Views of some of a storage's fields, of some of its rows, or of several storages' rows end to end."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from mmaptool.errors import UsageError
from mmaptool.reading import Indices
from mmaptool.reading.readers import FieldReader, FixedReader
from mmaptool.reading.storage import Origin, Readers, Storage
from mmaptool.reading.windows import Window
from mmaptool.store.schema import FieldSpec


@dataclass(frozen=True)
class Selection(Origin):
    """A Selection is the origin of a view of some fields, or of their windows."""

    source: Storage
    names: tuple[str, ...]
    window: Window | None = None

    def open(self) -> Readers:
        """Return the readers of just the selected fields, or raise an error that lists the fields that there are."""
        fields = self.source.readers
        unknown = [name for name in self.names if not isinstance(name, str) or name not in fields]
        if unknown:
            raise UsageError(f"there is no field {unknown[0]!r}", f"name some of {', '.join(map(repr, fields))}")
        if not self.names:
            raise UsageError("no field is selected", f"name some of {', '.join(map(repr, fields))}")
        return {name: self.source.reader(name, self.window) for name in self.names}

    def identify(self, readers: Readers) -> object:
        return self.source.identity, self.names, self.window

    def sources(self) -> tuple[Storage, ...]:
        return (self.source,)


class Subset(Origin):
    """A Subset is the origin of a view of some rows.

    An array of row numbers is copied, in the narrowest type that holds it, and pickles as its compressed differences.
    """

    def __init__(self, source: Storage, rows: range | Indices) -> None:
        self._source = source
        self._rows = rows if isinstance(rows, range) else rows.astype(np.min_scalar_type(rows.max(initial=0)))

    def open(self) -> Readers:
        return {name: ChosenReader(each, len(self._rows), self._find) for name, each in self._source.readers.items()}

    def _find(self, positions: Indices) -> Indices:
        """Return the source's rows at these positions of the subset."""
        if isinstance(self._rows, range):
            return self._rows.start + positions * self._rows.step
        return self._rows.take(positions).astype(np.int64)

    def identify(self, readers: Readers) -> object:
        rows = self._rows
        return self._source.identity, rows if isinstance(rows, range) else xxhash.xxh3_128_digest(rows.data)

    def sources(self) -> tuple[Storage, ...]:
        return (self._source,)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the row numbers compressed, since a subset of millions of rows is sent to every DataLoader worker."""
        rows = self._rows
        if isinstance(rows, range):
            return Subset, (self._source, rows)
        differences = np.diff(rows, prepend=rows.dtype.type(0))  # they wrap around, and so does their sum
        by_byte = differences.view(np.uint8).reshape(-1, rows.itemsize).T  # the high bytes of most are alike
        return _unpickle_subset, (self._source, zlib.compress(by_byte.tobytes(), 1), rows.dtype.str)


def _unpickle_subset(source: Storage, packed: bytes, dtype: str) -> Subset:
    by_byte = np.frombuffer(zlib.decompress(packed), np.uint8).reshape(np.dtype(dtype).itemsize, -1)
    return Subset(source, np.ascontiguousarray(by_byte.T).view(dtype).cumsum(dtype=dtype))


class ChosenReader(FieldReader):
    """A ChosenReader gives another reader's rows under new numbers, which `find` turns into the source's."""

    def __init__(self, source: FieldReader, rows: int, find: Callable[[Indices], Indices]) -> None:
        self.spec, self.rows, self.holds_windows = source.spec, rows, source.holds_windows
        self.source = source
        self.find = find

    def take(self, rows: Indices) -> Any:
        return self.source.take(self.find(rows))

    def row_shapes(self, rows: Indices) -> Indices:
        return self.source.row_shapes(self.find(rows))

    def take_parts(self, rows: Indices, starts: Indices, lengths: Indices) -> list[NDArray[Any]]:
        return self.source.take_parts(self.find(rows), starts, lengths)

    def take_runs(self, rows: Indices, starts: Indices, length: int) -> NDArray[Any]:
        return self.source.take_runs(self.find(rows), starts, length)

    def take_bytes(self, rows: Indices) -> list[bytes]:
        return self.source.take_bytes(self.find(rows))

    def take_padded(self, rows: Indices, pad: Any, dtype: np.dtype[Any]) -> NDArray[Any]:
        return self.source.take_padded(self.find(rows), pad, dtype)

    def prefetch(self, rows: Indices) -> None:
        self.source.prefetch(self.find(rows))


def end_to_end(spec: FieldSpec, readers: Sequence[FieldReader]) -> FieldReader:
    """Return one reader of the rows of readers that are alike, end to end."""
    mapped = [each.values for each in readers if isinstance(each, FixedReader) and each.values.in_memory]
    if len(mapped) == len(readers):  # then one gather serves them all
        return FixedReader(spec, [piece for values in mapped for piece in values.pieces])
    return _ChainedReader(spec, readers)


class _ChainedReader(FieldReader):
    """A _ChainedReader reads several readers as one, by dividing each batch among them."""

    def __init__(self, spec: FieldSpec, readers: Sequence[FieldReader]) -> None:
        self._readers = readers
        self._bounds = np.cumsum([0, *(reader.rows for reader in readers)], dtype=np.int64)
        self.spec, self.rows = spec, int(self._bounds[-1])
        self.holds_windows = any(reader.holds_windows for reader in readers)

    def take(self, rows: Indices) -> Any:
        """Return these rows of several readers that are joined end to end, asking each once for its share."""
        if self.spec.kind != "fixed":
            return self._list(rows, lambda reader, own, _: reader.take(own))
        taken = np.empty((len(rows), *self.spec.fixed_shape), self.spec.dtype)
        for reader, own, places in self._divide(rows):
            taken[places] = reader.take(own)
        return taken

    def row_shapes(self, rows: Indices) -> Indices:
        """Return the shape of each of these rows, from whichever of the joined readers holds it."""
        shapes = np.empty((len(rows), len(self.spec.shape)), np.int64)
        for reader, own, places in self._divide(rows):
            shapes[places] = reader.row_shapes(own)
        return shapes

    def take_parts(self, rows: Indices, starts: Indices, lengths: Indices) -> list[NDArray[Any]]:
        return self._list(rows, lambda reader, own, places: reader.take_parts(own, starts[places], lengths[places]))

    def prefetch(self, rows: Indices) -> None:
        for reader, own, _ in self._divide(rows):
            reader.prefetch(own)

    def _list(self, rows: Indices, read: Callable[[FieldReader, Indices, Indices], list[Any]]) -> list[Any]:
        """Fetch rows that cannot be stacked from several joined readers, and list them in the order asked for.

        `read` is called once for each reader, with its own numbers for its rows and their places in `rows`.
        """
        taken: list[Any] = [None] * len(rows)
        for reader, own, places in self._divide(rows):
            for place, row in zip(places.tolist(), read(reader, own, places), strict=True):
                taken[place] = row
        return taken

    def _divide(self, rows: Indices) -> Iterator[tuple[FieldReader, Indices, Indices]]:
        """Split a batch's rows among readers that are joined end to end, so that each is asked only once.

        Yield each reader that has some, its own numbers for them, and their places in `rows`.
        """
        order = rows.argsort()
        ordered = rows.take(order)
        cuts = ordered.searchsorted(self._bounds).tolist()
        for reader, first, start, stop in zip(self._readers, self._bounds, cuts, cuts[1:], strict=False):
            if start < stop:
                yield reader, ordered[start:stop] - first, order[start:stop]
