"""The Dataset: fields of one length, indexed together."""

from __future__ import annotations

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from mmaptool.displayed import Displayed
from mmaptool.reading import Indices
from mmaptool.reading.decoding import copy, read
from mmaptool.reading.field import Field
from mmaptool.reading.order import whole_number
from mmaptool.reading.packing import Packing
from mmaptool.reading.rows import Indexed, choose_rows
from mmaptool.reading.storage import Storage
from mmaptool.reading.views import Selection
from mmaptool.units import format_count


class Dataset(Indexed, Displayed):
    """A Dataset is what `mmaptool.open` returns. A name gives a `Field`, and any other index a dict of those rows.

    It pickles as its path, so it is safe to keep on a torch Dataset under any start method.
    """

    def __init__(self, storage: Storage) -> None:
        self._storage = storage

    @property
    def fields(self) -> Mapping[str, Field]:
        return MappingProxyType({name: Field(self._storage, name) for name in self._storage.readers})

    def select(self, *names: str) -> Dataset:
        """Return a view with only these fields, in this order. The others are never read."""
        return Dataset(Storage.opened(Selection(self._storage, names)))

    def packed(self, length: int) -> Dataset:
        """Return a view of whole documents in rows of `length`, as `input_ids`, `labels` and `position_ids`.

        A longer document is cut into pieces, and nothing is dropped. `labels` is -100 at padding, at the first token
        of each document or piece, and where a mask is false. Only the documents' lengths are read now.
        """
        return Dataset(Storage.opened(Packing(self._storage, whole_number("length", length, 1))))

    def share(self) -> Dataset:
        """Return the same rows, loaded once into shared memory, where workers read them without a copy."""
        from mmaptool.reading.preloading import share

        return Dataset(share(self._storage))

    def close(self) -> None:
        """Release the files. Views of the dataset close too, and rows that were read before stay valid."""
        self._storage.close()

    def __enter__(self) -> Dataset:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __len__(self) -> int:
        return self._storage.rows

    def __contains__(self, name: object) -> bool:
        return name in self._storage.readers

    def __getitem__(self, key: Any) -> Any:
        """Return a field by its name, or else the rows that an index, slice or array selects, as a dict by field."""
        if type(key) is int:
            return self._storage.single_rows.read(key)
        readers = self._storage.readers
        if isinstance(key, str):
            if key not in readers:
                raise KeyError(f"there is no field {key!r}; the fields are {', '.join(map(repr, readers))}")
            return Field(self._storage, key)
        rows = choose_rows(key, len(self))
        if isinstance(rows, int):
            return self[rows]
        return {name: read(reader, rows) for name, reader in readers.items()}

    def _copy(self, rows: Indices) -> dict[str, Any]:
        return {name: copy(reader, rows) for name, reader in self._storage.readers.items()}

    def _own_storage(self) -> Storage:
        return self._storage

    def _over(self, storage: Storage) -> Dataset:
        return Dataset(storage)

    def __repr__(self) -> str:
        if self._storage.origin is None:
            return "<mmaptool.Dataset, closed>"
        fields = ", ".join(f"{name}: {reader.spec}" for name, reader in self._storage.readers.items())
        return f"<mmaptool.Dataset of {format_count(len(self), 'row')}; {fields}>"
