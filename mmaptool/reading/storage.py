"""The readers behind a dataset and its fields, and the origins from which they are opened."""

from __future__ import annotations

import functools
import weakref
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import xxhash

from mmaptool.errors import UsageError
from mmaptool.reading.codings import Codings
from mmaptool.reading.readers import FieldReader
from mmaptool.reading.single import SingleRows
from mmaptool.reading.windows import Window, open_windows

Readers = Mapping[str, FieldReader]


class Origin(ABC):
    """An Origin says where rows come from: files, shared memory or a view of other storages. It pickles small."""

    @abstractmethod
    def open(self) -> Readers:
        """Return a reader for each field, with the same rows every time, or raise an error if they have changed."""

    @abstractmethod
    def identify(self, readers: Readers) -> object:
        """Return plain values that tell these rows from others, and stay the same when the files are moved."""

    def sources(self) -> tuple[Storage, ...]:
        """Return the storages that this origin is a view of."""
        return ()

    def folders(self) -> list[str | None]:
        """Return the folder of each dataset that the rows come from, and None for rows that come from anything else."""
        return [folder for source in self.sources() for folder in source.folders()] or [None]

    def paths(self) -> list[str]:
        """Return the plain files and the datasets that the rows are read from."""
        return [path for source in self.sources() for path in source.paths()]

    def codings(self) -> Codings:
        """Return how the ids of each field were coded, where that is recorded."""
        return {name: records for source in self.sources() for name, records in source.codings().items()}

    def downloads(self) -> int:
        """Return the number of shards if they are remote and fetched whole, or else 0.

        `shuffle="blocks"` uses it to read only a few shards at a time, so that a small cache will do.
        """
        return max((source.downloads for source in self.sources()), default=0)


class Storage:
    """A Storage holds the open readers of an origin. It pickles as the origin, and opens it again on first use."""

    def __init__(self, origin: Origin, readers: Readers | None = None) -> None:
        """Hold the `origin` that opens the readers, and register with its sources so as to close with them."""
        self.origin: Origin | None = origin
        self._windows: dict[tuple[str, Window], FieldReader] = {}
        self.single_fields: dict[str, SingleRows] = {}
        self._views: weakref.WeakSet[Storage] = weakref.WeakSet()
        for source in origin.sources():
            source._views.add(self)
        if readers is not None:
            self.readers = readers

    @classmethod
    def opened(cls, origin: Origin) -> Storage:
        """Return a storage that is opened at once, so that a bad view raises its error where it is made."""
        return cls(origin, origin.open())

    @functools.cached_property
    def readers(self) -> Readers:
        return self._open_origin().open()

    @functools.cached_property
    def single_rows(self) -> SingleRows:
        return SingleRows(self.readers, as_dict=True)

    def open_single_field(self, name: str) -> SingleRows:
        """Return the reader of one field's single rows, and keep it in `single_fields`."""
        return self.single_fields.setdefault(name, SingleRows({name: self.readers[name]}, as_dict=False))

    @property
    def rows(self) -> int:
        return next(iter(self.readers.values())).rows

    @functools.cached_property
    def identity(self) -> object:
        return self._open_origin().identify(self.readers)

    @property
    def downloads(self) -> int:
        return self._open_origin().downloads()

    def folders(self) -> list[str | None]:
        return self._open_origin().folders()

    def paths(self) -> list[str]:
        return self._open_origin().paths()

    def codings(self) -> Codings:
        return {name: records for name, records in self._open_origin().codings().items() if name in self.readers}

    @property
    def fingerprint(self) -> str:
        """Return a short digest of the rows' identity, by which a saved loader state knows its data."""
        return xxhash.xxh3_64_hexdigest(ascii(self.identity).encode())

    def reader(self, name: str, window: Window | None = None) -> FieldReader:
        """Return a field's reader, or the reader of its windows, which is made once."""
        reader = self.readers[name]
        if window is None:
            return reader
        if (name, window) not in self._windows:
            self._windows[name, window] = open_windows(reader, window, is_audio=self.holds_recordings(name))
        return self._windows[name, window]

    def holds_recordings(self, name: str) -> bool:
        """Tell whether a field's rows are frames × channels: it is named `audio`, or came with a sample rate."""
        return len(self.readers[name].spec.shape) == 2 and (name == "audio" or self._has_rates())

    def _has_rates(self) -> bool:
        """Tell whether there is a field of sample rates, here or in what this is a view of."""
        has_own = any(name.rpartition(".")[2] == "sample_rate" for name in self.readers)
        return has_own or any(source._has_rates() for source in self._open_origin().sources())

    def close(self) -> None:
        """Close the storage and its views. Each file is unmapped once the last row that views it is gone."""
        self.origin = None
        self.__dict__.pop("readers", None)
        self.__dict__.pop("single_rows", None)
        self._windows, self.single_fields = {}, {}
        for view in list(self._views):
            view.close()

    def _open_origin(self) -> Origin:
        """Return the origin, or raise UsageError if the storage is closed."""
        if self.origin is None:
            raise UsageError("the dataset is closed", "open it again; rows that were read before are still valid")
        return self.origin

    def __reduce__(self) -> tuple[Any, ...]:
        return Storage, (self._open_origin(),)
