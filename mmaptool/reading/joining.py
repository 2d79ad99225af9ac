"""`mmaptool.join`: the fields of several datasets, side by side."""

from __future__ import annotations

from dataclasses import dataclass

from mmaptool.errors import InputError, UsageError
from mmaptool.reading.dataset import Dataset
from mmaptool.reading.field import Field
from mmaptool.reading.readers import FieldReader
from mmaptool.reading.storage import Origin, Readers, Storage


def join(*sources: Dataset | Field) -> Dataset:
    """Return a view with the fields of all these datasets or fields, which must have the same number of rows.

    Rows are matched by their position, and nothing is copied.
    """
    for source in sources or [None]:
        if not isinstance(source, Dataset | Field):
            raise UsageError(
                f"join takes datasets or fields, but was given {type(source).__name__ if sources else 'nothing'}",
                "open each with mmaptool.open, and give them one by one, as in join(first, second)",
            )
    return Dataset(Storage.opened(_Join(tuple(source._own_storage() for source in sources))))


@dataclass(frozen=True)
class _Join(Origin):
    """A _Join is the origin of a joined view."""

    storages: tuple[Storage, ...]

    def open(self) -> Readers:
        """Return the readers of all the sources, or raise if their lengths differ or two have a field of one name."""
        readers: dict[str, FieldReader] = {}
        rows = self.storages[0].rows
        for number, storage in enumerate(self.storages):
            if storage.rows != rows:
                raise InputError(
                    f"source {number} of the join has {storage.rows:,} rows, but source 0 has {rows:,}",
                    "rows are matched by their position, so take a subset() of the rows that both have",
                )
            for name, reader in storage.readers.items():
                if name in readers:
                    raise InputError(
                        f"source {number} of the join has a field {name!r}, and so does an earlier source",
                        "leave one out with select(), or rename one by converting it with --field NEW=OLD",
                    )
                readers[name] = reader
        return readers

    def identify(self, readers: Readers) -> object:
        return "join", [storage.identity for storage in self.storages]

    def sources(self) -> tuple[Storage, ...]:
        return self.storages
