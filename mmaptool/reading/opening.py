"""`mmaptool.open`: a dataset, or plain files read in place."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import xxhash

from mmaptool.errors import InputError, UsageError
from mmaptool.files import fs
from mmaptool.inputs.options import ReadOptions
from mmaptool.reading.codings import Codings, codings_of, common_codings
from mmaptool.reading.dataset import Dataset
from mmaptool.reading.listing import Listing, expand_paths
from mmaptool.reading.mapping import REOPEN_HINT, Version, open_extents, version_of
from mmaptool.reading.order import whole_number
from mmaptool.reading.ragged import open_readers
from mmaptool.reading.sizing import spread_rows
from mmaptool.reading.storage import Origin, Readers, Storage
from mmaptool.store.extents import StoredField
from mmaptool.store.manifest import MANIFEST_NAME, Manifest, datasets_in, is_dataset, read_manifest
from mmaptool.store.schema import FieldSpec
from mmaptool.units import parse_dtype, parse_shape, parse_size

_IDENTIFYING_ROWS, _IDENTIFYING_VALUES = 64, 2**16


@fs.remembering()
def open(
    path: fs.PathName | Iterable[fs.PathName],
    *,
    dtype: Any = None,
    row_shape: str | int | Iterable[int] | None = None,
    offset: int = 0,
    split: str | None = None,
    cache: fs.PathName | None = None,
    cache_size: int | str | None = None,
) -> Dataset:
    """Open a dataset, a file that can be mapped, or a list, folder or glob of such files, for reading only.

    A headerless file needs its `dtype`; `row_shape` is the shape of one row, and `offset` the bytes before the first.
    `split` names one of a folder of splits. With a `cache` folder, a dataset may be a URL: each shard is fetched there
    when it is first read, and those least recently used make way once there are `cache_size` bytes.
    """
    arguments = [os.fspath(path)] if isinstance(path, str | os.PathLike) else [os.fspath(each) for each in path]
    if not arguments:
        raise UsageError("there is nothing to open: the list of paths is empty")
    arguments = [fs.parse_pattern(each) for each in arguments]
    if split is not None:
        arguments = [_split_of(arguments, split)]
    options = _raw_options(dtype, row_shape, offset)
    if cache is not None:
        return _open_through_cache(
            arguments, options, fs.absolute(os.path.expanduser(fs.local(fs.parse(cache)))), cache_size
        )
    url = fs.first_remote(arguments)
    if url:
        raise UsageError(
            f"{url} is remote, and only local files can be mapped", 'give a folder for its shards: cache="DIR"'
        )
    if cache_size is not None:
        raise UsageError("cache_size= has no effect without a cache", 'add cache="DIR"')
    if len(arguments) == 1 and dtype is None and _holds_datasets(arguments[0]):
        folder = fs.resolve(arguments[0])
        found = _find_dataset(folder)
        return Dataset(Storage(_Folder(folder, found.shards, len(found.fields), found.digest), found.open()))
    paths = expand_paths(arguments, options)
    found = _find_files(paths, options)
    _codings_among(paths)  # This refuses datasets whose ids were coded differently.
    return Dataset(Storage(_Files(Listing.of(paths, arguments), options, found.digest), found.open()))


def _open_through_cache(arguments: Sequence[str], options: ReadOptions, cache: str, size: int | str | None) -> Dataset:
    """Open a dataset whose shards are fetched into the folder `cache`, which may hold `size` bytes."""
    from mmaptool.store.cache import default_limit

    folder = fs.resolve(arguments[0])
    if not fs.exists(folder):
        raise UsageError(f"{folder} does not exist", "check the path")
    if len(arguments) > 1 or options.raw_dtype is not None or not (is_dataset(folder) or _holds_datasets(folder)):
        raise UsageError(
            f"a cache takes one dataset, whose checksums vouch for its files, and {folder} is not that",
            "make one with `mmaptool convert`",
        )
    manifest, limit = read_manifest(folder), default_limit(cache) if size is None else parse_size(size)
    counts = len(manifest.shards), len(manifest.fields)
    origin = _Cached(folder, *counts, _digest_of(manifest), cache, limit, fs.has_secrets(folder))
    return Dataset(Storage(origin, origin.readers_of(manifest)))


def _split_of(arguments: Sequence[str], split: str) -> str:
    """Return the path of one split of a folder of splits, or raise UsageError with the splits that it has."""
    if len(arguments) > 1:
        raise UsageError("split= picks from one folder, and there are several paths", "give that folder alone")
    folder = arguments[0]
    chosen = fs.join(folder, split)
    if is_dataset(chosen) and not fs.storage_of(folder).is_local:  # a web server has no listing to consult
        return chosen
    names = [name for name in datasets_in(folder) if is_dataset(fs.join(folder, name))]
    if split in names:
        return chosen
    if not fs.exists(folder):
        raise UsageError(f"{folder} does not exist", "check the path")
    hint = f"its splits are: {', '.join(names)}" if names else "it has none, so leave out split="
    raise UsageError(f"{folder} has no split {split!r}", hint)


def _raw_options(dtype: Any, row_shape: str | int | Iterable[int] | None, offset: int) -> ReadOptions:
    """Return the options for reading a headerless file, or the defaults if no dtype is given."""
    if dtype is None:
        if row_shape is not None or offset:
            raise UsageError("row_shape= and offset= describe a headerless file", "give its dtype= too")
        return ReadOptions()
    return ReadOptions(
        raw_dtype=cast(str, parse_dtype(dtype)),  # it is parsed again, and a record's dtype has no name
        raw_shape=None if row_shape is None else parse_shape(row_shape),
        raw_offset=whole_number("offset", offset, 0),
    )


def _holds_datasets(path: str) -> bool:
    """Tell whether a folder is a dataset or holds splits.

    Splits must not be read as plain files, which would mix them.
    """
    splits = (fs.parent(manifest) for manifest in fs.glob(f"*/{MANIFEST_NAME}", under=path))
    return fs.is_folder(path) and (is_dataset(path) or any(map(is_dataset, splits)))


@dataclass(frozen=True)
class _Found:
    """_Found is fields that have been located in files, but not mapped. `digest` changes whenever their rows do."""

    fields: Sequence[StoredField]
    versions: Mapping[str, Version]
    digest: bytes
    shards: int

    def open(self) -> Readers:
        return open_readers(self.fields, functools.partial(open_extents, versions=self.versions))

    def reopen(self, digest: bytes, name: object) -> Readers:
        """Open the fields again, as a DataLoader worker does, or raise InputError if the files have changed since.

        `digest` is what identified them when the dataset was first opened.
        """
        if self.digest != digest:
            raise InputError(f"{name} changed after it was opened", REOPEN_HINT)
        return self.open()


@dataclass(frozen=True)
class _Folder(Origin):
    """A _Folder is the origin of a local dataset."""

    path: str
    shards: int  # those that were appended since are left out
    fields: int  # likewise the fields that were added since, which come last
    digest: bytes

    def open(self) -> Readers:
        return _find_dataset(self.path, self).reopen(self.digest, self.path)

    def identify(self, readers: Readers) -> object:
        return self.digest

    def folders(self) -> list[str | None]:
        return [self.path]

    def paths(self) -> list[str]:
        return [self.path]

    def codings(self) -> Codings:
        return codings_of(self.path)

    def read_as_opened(self) -> Manifest:
        """Read the manifest without the rows and fields that the dataset has gained since it was opened."""
        manifest = read_manifest(self.path)
        later = [spec.name for spec in manifest.fields[self.fields :]]
        return dataclasses.replace(manifest, shards=manifest.shards[: self.shards]).without_fields(later)


@dataclass(frozen=True)
class _Cached(_Folder):
    """_Cached is the origin of a dataset that is read through a cache of at most `limit` bytes."""

    cache: str
    limit: int
    needs_secrets: bool

    def open(self) -> Readers:
        """Open a remote dataset again through its local cache, as a DataLoader worker does after unpickling it.

        Raise if it has changed, or if its password did not come along.
        """
        if self.needs_secrets and not fs.has_secrets(self.path):
            raise UsageError(
                f"{self.path} needs its password or query, which is never pickled",
                'start workers with multiprocessing_context="fork", or open it in each, or `mmaptool copy` it here',
            )
        manifest = self.read_as_opened()
        if _digest_of(manifest) != self.digest:
            raise InputError(f"{self.path} changed after it was opened", REOPEN_HINT)
        return self.readers_of(manifest)

    def readers_of(self, manifest: Manifest) -> Readers:
        """Return a reader for each field of a remote dataset, which fetches each shard into the cache on first use."""
        from mmaptool.reading.fetching import Fetcher
        from mmaptool.store.cache import ShardCache

        fetcher = Fetcher(self.path, manifest, ShardCache(self.cache, self.limit))
        return open_readers(manifest.locate(self.path), fetcher.open_extents)

    def downloads(self) -> int:
        return self.shards


@dataclass(frozen=True)
class _Files(Origin):
    """_Files is the origin of plain files that are read in place."""

    listing: Listing
    options: ReadOptions
    digest: bytes

    def open(self) -> Readers:
        """Find and open the files again, as a DataLoader worker does. Raise if they have changed or are gone."""
        paths = self.paths()
        if not paths:
            raise InputError(f"{self.listing} was removed after it was opened", REOPEN_HINT)
        return _find_files(paths, self.options).reopen(self.digest, self.listing)

    def paths(self) -> list[str]:
        return self.listing.paths(self.options)

    def codings(self) -> Codings:
        return _codings_among(self.paths())

    def identify(self, readers: Readers) -> object:
        """Identify the files by a sample of their rows, so that a checkpoint can tell that it resumes on the same data.

        They have no checksums, and a copy has other names and times.
        """
        sampled = xxhash.xxh3_128()
        for reader in readers.values():
            for row in spread_rows(reader.rows, _IDENTIFYING_ROWS).tolist():
                sampled.update(np.ravel(reader.row(row))[:_IDENTIFYING_VALUES].tobytes())
        return [(str(reader.spec), reader.rows) for reader in readers.values()], sampled.digest()


def _find_dataset(folder: str, opened: _Folder | None = None) -> _Found:
    """Read where a dataset's fields lie, from its manifest, with what tells later whether it has changed.

    A worker gives what its parent `opened`, so that an --append or --add since then makes no difference.
    """
    manifest = opened.read_as_opened() if opened else read_manifest(folder)
    fields = manifest.locate(folder)
    return _Found(fields, _versions(fields), _digest_of(manifest), len(manifest.shards))


def _digest_of(manifest: Manifest) -> bytes:
    return _digest(manifest.fields, [(file.xxh3_128, file.offset) for file in manifest.files()])


def _find_files(paths: Sequence[str], options: ReadOptions) -> _Found:
    """Find where the fields lie in plain files, such as .npy, so that they can be mapped as one dataset."""
    fields = _join(paths, [_locate(path, options) for path in paths])
    versions = _versions(fields)
    return _Found(fields, versions, _digest([field.spec for field in fields], versions), len(paths))


def _codings_among(paths: Sequence[str]) -> Codings:
    """Return how the datasets among these paths coded their ids, or raise InputError if they differ."""
    return common_codings((path, codings_of(path)) for path in paths if fs.is_folder(path) and is_dataset(path))


def _locate(path: str, options: ReadOptions) -> list[StoredField]:
    """Return where each field lies in one file, by asking the reader of its format."""
    from mmaptool.inputs.reader import Input, reader_for
    from mmaptool.inputs.registry import detect, detect_folder

    found = (detect_folder(path, options) if fs.is_folder(path) else None) or detect(path, options)
    item = Input(path, found, 0)
    return reader_for(item, options).locate(item)


def _join(paths: Sequence[str], located: Sequence[Sequence[StoredField]]) -> list[StoredField]:
    """Join the fields of several files end to end, or raise InputError if the files do not match."""
    expected = _schema(located[0])
    for path, fields in zip(paths, located, strict=True):
        if len({field.rows for field in fields}) != 1:
            lengths = ", ".join(f"{field.spec.name} has {field.rows}" for field in fields) or "it has none"
            raise InputError(f"the arrays of {path} have no one number of rows: {lengths}", "convert it with --field")
        if _schema(fields) != expected:
            raise InputError(
                f"{path} holds {_describe(fields)}, but {paths[0]} holds {_describe(located[0])}",
                "open them separately, or make them one dataset with `mmaptool convert`",
            )
    segments: dict[str, list[Any]] = {name: [] for name in expected}
    for field in (field for fields in located for field in fields):
        segments[field.spec.name] += field.segments
    return [StoredField(spec, tuple(segments[name])) for name, spec in expected.items()]


def _schema(fields: Iterable[StoredField]) -> dict[str, FieldSpec]:
    """Return each field's spec by name, ignoring byte order, in which files may differ."""
    return {each.spec.name: dataclasses.replace(each.spec, dtype=each.spec.dtype.newbyteorder("=")) for each in fields}


def _describe(fields: Iterable[StoredField]) -> str:
    return ", ".join(f"{field.spec.name}: {field.spec}" for field in fields)


def _versions(fields: Iterable[StoredField]) -> dict[str, Version]:
    """Return the version of every file that the fields lie in, checking that each is long enough."""
    parts = ((each.values, each.offsets, each.shapes) for field in fields for each in field.segments)
    return {extent.path: version_of(extent) for extents in parts for extent in extents if extent}


def _digest(specs: Iterable[FieldSpec], files: object) -> bytes:
    """Return a digest of the fields and their files. It leaves out categories, which an append may add to."""
    return xxhash.xxh3_128_digest(ascii(([(spec.name, str(spec)) for spec in specs], files)).encode())
