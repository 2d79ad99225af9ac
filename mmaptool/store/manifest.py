"""Format version 1, as docs/format.md specifies it: manifest.json, and the names of the files that it lists."""

from __future__ import annotations

import itertools
import json
import os
import re
import reprlib
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import IO, Any, get_args
from urllib.parse import unquote

import numpy as np
from numpy.lib.format import descr_to_dtype, dtype_to_descr

from mmaptool.errors import DamagedError, InputError, MmaptoolError, UsageError
from mmaptool.files import fs
from mmaptool.shell import quoted, quoted_path
from mmaptool.store.checksum import RunningChecksum, checksum_bytes
from mmaptool.store.compact import as_json
from mmaptool.store.extents import Extent, Segment, StoredField
from mmaptool.store.schema import BYTE_DTYPE, INDEX_DTYPE, FieldSpec, Kind, Role
from mmaptool.units import MiB

MANIFEST_NAME = "manifest.json"
STATE_NAME = ".state"
SPARE_MANIFEST = f"{STATE_NAME}/spare-manifest.json"
FORMAT_NAME = "mmaptool"
VERSION = 1
# It stands in for a split's manifest while the splits are replaced, so that a new one never opens beside an old one.
PLACEHOLDER_MANIFEST = b'{"format": "mmaptool", "unfinished": true}\n'
RESTORE = "restore it from a copy, or convert again with --force"

# Two plain names, so no absolute path, drive, backslash or `..`.
_SHARD_PATH = re.compile(r"(?!\.)[\w.%~-]+/(?!\.)[\w.-]+", re.ASCII)
_CHECKSUM = re.compile(r"[0-9a-f]{32}")
_MAX_COUNT = 2**63 - 1
# The checksum in the name lets new shards lie beside old ones, so that swapping the manifest alone replaces a dataset.
SHARD_NAME = re.compile(
    r"(?P<index>\d{8})-(?P<checksum>[0-9a-f]{12})(?:\.(?P<holds>values|text|bytes|offsets|shapes))?\.(?:npy|bin)"
)
# The patterns from here on are compiled where they are used, since most commands need none of them.
_UNSAFE = r"[^A-Za-z0-9_.-]|^[.-]|\.\Z"
_RESERVED = rf"(?i)(con|prn|aux|nul|com\d|lpt\d)(\..*)?|{re.escape(MANIFEST_NAME)}"
_LONGEST_FOLDER = 96  # leaves room within the 260 characters of a Windows path
_MARK = "\0inputs"  # stands for a list of inputs while the rest is dumped
_PIECE_BYTES = 2**14  # of a line, which is long if it lists many inputs
_LARGEST_UNCHECKED = 32 * MiB  # A larger manifest must match its checksum before any of it is held.
_INPUT = rb'\[(\d+), "([0-9a-f]{32})"\]'
_INPUTS_START = rb'\}, "inputs": (?=\[\[\d+, "[0-9a-f]{32}"\])'
_INPUTS_END = b'"]]'


@dataclass(frozen=True)
class ShardFile:
    """The manifest's entry for one file."""

    path: str  # from the dataset's folder, with forward slashes
    bytes: int
    offset: int  # where the array starts, after any header
    xxh3_128: str  # of the whole file

    @property
    def data_bytes(self) -> int:
        return self.bytes - self.offset


@dataclass(frozen=True)
class Shard:
    """A shard is a run of rows, with the files that hold each field of them."""

    rows: int
    files: Mapping[str, Mapping[Role, ShardFile]]  # by field

    def __iter__(self) -> Iterator[ShardFile]:
        return (file for roles in self.files.values() for file in roles.values())

    def with_paths(self, change: Callable[[str], str]) -> Shard:
        """Return the same shard, with `change` applied to the path of each of its files.

        They lie in other folders, and may have other names, while they are being written.
        """
        files = {
            name: {role: replace(file, path=change(file.path)) for role, file in roles.items()}
            for name, roles in self.files.items()
        }
        return Shard(self.rows, files)

    @classmethod
    def from_dict(cls, entry: Mapping[str, Any]) -> Shard:
        """Parse and check a shard's entry, from a manifest or a journal."""
        files = {
            name: {role: _parse_file(file) for role, file in roles.items()} for name, roles in entry["files"].items()
        }
        return cls(_count(entry["rows"]), files)


@dataclass(frozen=True)
class InputList:
    """A conversion's `[bytes, checksum]` for each input.

    There may be millions, so their JSON is read only when needed.
    """

    pieces: Callable[[], Iterable[bytes]]

    def __iter__(self) -> Iterator[tuple[int, str]]:
        """Yield each input's size and checksum, holding only one piece of the JSON at a time."""
        text = b""
        for piece in self.pieces():
            text = text[text.rfind(b"]") + 1 :] + piece
            yield from ((int(size), checksum.decode()) for size, checksum in re.findall(_INPUT, text))


@dataclass(frozen=True)
class Manifest:
    """A manifest lists a dataset's fields, its shards, and the conversions that made them."""

    fields: tuple[FieldSpec, ...]
    shards: tuple[Shard, ...]
    conversions: tuple[Mapping[str, Any], ...] = ()  # the options and input checksums of each, as JSON
    additions: tuple[Mapping[str, Any], ...] = ()  # the fields that each --add gave it, and its options

    @property
    def rows(self) -> int:
        return sum(shard.rows for shard in self.shards)

    @property
    def nbytes(self) -> int:
        return sum(file.bytes for file in self.files())

    @property
    def split_names(self) -> list[str]:
        """Return the names of all the splits of the `--split` that made this dataset, if one did."""
        shares = [conversion["options"].get("split") for conversion in self.conversions]
        return [name for each in shares if isinstance(each, list) for name, *_ in each]

    @property
    def added_names(self) -> list[str]:
        """Return the names of the fields that --add gave the dataset."""
        return [name for addition in self.additions for name in addition["fields"]]

    def files(self) -> Iterator[ShardFile]:
        return (file for shard in self.shards for file in shard)

    def without_fields(self, names: Collection[str]) -> Manifest:
        """Return the manifest without those of these fields that it has.

        An addition that loses a field loses its identity too, so that its command is no longer taken to be up to date.
        """
        additions = []
        for addition in self.additions:
            kept = [name for name in addition["fields"] if name not in names]
            if kept:
                additions.append(
                    addition if kept == addition["fields"] else {**addition, "fields": kept, "identity": ""}
                )
        fields = tuple(spec for spec in self.fields if spec.name not in names)
        shards = tuple(
            Shard(shard.rows, {spec.name: shard.files[spec.name] for spec in fields}) for shard in self.shards
        )
        return replace(self, fields=fields, shards=shards, additions=tuple(additions))

    def locate(self, folder: fs.PathName) -> list[StoredField]:
        """Return where each field's rows lie, for the dataset in `folder`."""
        return [
            StoredField(spec, tuple(_segment(folder, spec, shard) for shard in self.shards)) for spec in self.fields
        ]

    def to_json(self) -> Iterator[bytes]:
        """Yield the text of manifest.json piece by piece, ending in a checksum of the rest, which shows damage."""
        digest = RunningChecksum()
        for piece in self._body():
            digest.update(piece)
            yield piece
        yield _seal(digest.hexdigest())

    def _body(self) -> Iterator[bytes]:
        """Yield manifest.json up to its checksum, with one line for each field, shard and conversion."""
        lists = {
            "fields": map(field_to_dict, self.fields),
            "shards": map(asdict, self.shards),
            "conversions": self.conversions,
        }
        if self.additions:
            lists["additions"] = self.additions
        yield f'{{"format": "{FORMAT_NAME}", "version": {VERSION}, "rows": {self.rows},\n'.encode()
        for key, entries in lists.items():
            yield f'"{key}": [\n'.encode()
            for number, entry in enumerate(entries):
                if number:
                    yield b",\n"
                yield from _dumped(entry)
            yield b"\n],\n"


def _dumped(entry: Mapping[str, Any]) -> Iterable[bytes]:
    """Return one entry's JSON in pieces, without ever holding a long list of categories or inputs as one string."""
    if "categories" in entry:  # piece by piece is slower, but their names may take many MiB
        return map(str.encode, json.JSONEncoder().iterencode(entry))
    if "inputs" not in entry:
        return [json.dumps(entry).encode()]
    before, _, after = json.dumps({**entry, "inputs": _MARK}).encode().partition(json.dumps(_MARK).encode())
    return itertools.chain([before], entry["inputs"].pieces(), [after])


def _seal(checksum: str) -> bytes:
    """Return the manifest's last line, which holds the checksum of the others."""
    return f'"xxh3_128": "{checksum}"}}\n'.encode()


def is_unaltered(folder: fs.PathName, name: str = MANIFEST_NAME) -> bool:
    """Return whether a manifest's last line is the checksum of the lines before it."""
    with fs.open(fs.join(folder, name)) as file:
        return _is_sealed(file)


def _is_sealed(file: IO[bytes]) -> bool:
    """Return whether a manifest ends in the checksum of the rest, and so has not been damaged or edited.

    It may be large, so it is read a MiB at a time.
    """
    digest, held = RunningChecksum(), b""
    seal_bytes = len(_seal(digest.hexdigest()))
    file.seek(0)
    while piece := file.read(MiB):
        if piece.endswith(b"\r"):
            piece += file.read(1)
        if b"\r" in piece:  # Git may check it out with those on Windows.
            piece = piece.replace(b"\r\n", b"\n")
        held += piece
        digest.update(memoryview(held)[:-seal_bytes])
        held = held[-seal_bytes:]
    return held == _seal(digest.hexdigest())


def is_dataset(folder: fs.PathName) -> bool:
    """Return whether a folder claims to be a dataset, finished or not. `read_manifest` tells whether it is sound."""
    with suppress(OSError), fs.open(fs.join(folder, MANIFEST_NAME)) as file:
        if f'"{FORMAT_NAME}"'.encode() in file.read(4096):
            return True
    return fs.is_file(fs.join(folder, STATE_NAME, "lock"))


def read_manifest(folder: fs.PathName, name: str = MANIFEST_NAME) -> Manifest:
    """Read and check a dataset's manifest.

    Raise DamagedError if it is missing or invalid, and InputError if too new.
    """
    path = fs.join(folder, name)
    try:
        document = _load(path)
        _expect(document["format"] == FORMAT_NAME, f"its format is {reprlib.repr(document['format'])}")
        version = _count(document["version"])
        if version <= VERSION:
            _expect(version > 0, "there is no version 0")
            return _parse_manifest(document)
    except DamagedError:
        raise
    except FileNotFoundError:
        raise _explain_absence(folder) from None
    except (AttributeError, LookupError, OverflowError, RecursionError, SyntaxError, TypeError, ValueError) as error:
        reason = f"{error} is missing" if isinstance(error, KeyError) else error
        raise DamagedError(f"{path} is not a valid manifest: {reason}", RESTORE) from error
    raise InputError(
        f"{path} is in format version {version}, and this mmaptool reads up to version {VERSION}", "upgrade mmaptool"
    )


def _load(path: str) -> Any:
    """Parse a manifest's JSON, leaving long lists of input files on disk to be read only if they are needed.

    Raise DamagedError if it is the placeholder that stands there while a dataset is being replaced.
    """
    content, lifted = _without_long_lists(path)
    if content == PLACEHOLDER_MANIFEST:
        cause = f"{fs.parent(path)} is being replaced, or its conversion was stopped"
        raise DamagedError(cause, "run that conversion again to finish it")
    document = json.loads(content)
    is_ours = document["format"] == FORMAT_NAME and document["version"] == VERSION
    for conversion in document["conversions"] if is_ours else ():
        inputs = conversion["inputs"]
        _expect(isinstance(conversion["options"], dict) and isinstance(inputs, list), "bad conversions")
        conversion["inputs"] = lifted[inputs[1]] if inputs[:1] == [_MARK] else InputList(partial(as_json, inputs))
    return document


def _without_long_lists(path: str) -> tuple[bytearray, list[InputList]]:
    """Read a manifest's text, but leave long lists of inputs in the file, since they may have millions of items.

    Return the text, in which `[_MARK, number]` stands for each such list, and the lists by those numbers.
    """
    content, searched = bytearray(), 0
    lists: list[InputList] = []
    with fs.open(path) as file:
        _expect(file.seek(0, os.SEEK_END) <= _LARGEST_UNCHECKED or _is_sealed(file), "its own checksum differs")
        file.seek(0)
        while piece := file.readline(_PIECE_BYTES):
            content += piece
            if piece.endswith(b"\n"):  # A line that ends within one piece is short enough to hold.
                searched = len(content)
                continue
            found = re.compile(_INPUTS_START).search(content, max(searched, len(content) - 2 * _PIECE_BYTES))
            if found:
                start = file.tell() - len(content) + found.end()
                content[found.end() :] = json.dumps([_MARK, len(lists)]).encode()
                lists.append(InputList(partial(_read_span, path, start, _pass_list(file, start))))
                searched = len(content)
    return content, lists


def _pass_list(file: IO[bytes], start: int) -> int:
    """Skip over a manifest's list of input files, which may be too long to hold, and return where it ends."""
    file.seek(start)
    text = b""
    while _INPUTS_END not in text:
        piece = file.read(_PIECE_BYTES)
        _expect(bool(piece), "it ends within a list of inputs")
        text = text[-len(_INPUTS_END) :] + piece
    return file.seek(file.tell() - len(text) + text.index(_INPUTS_END) + len(_INPUTS_END))


def _read_span(path: str, start: int, stop: int) -> Iterator[bytes]:
    """Yield the text of a list of input files that was left in the manifest, since it was too long to load.

    Only a conversion comes back for them, and its lock keeps the file the same.
    """
    with fs.open(path) as file:
        file.seek(start)
        for place in range(start, stop, _PIECE_BYTES):
            yield file.read(min(_PIECE_BYTES, stop - place))


def datasets_in(folder: fs.PathName) -> list[str]:
    """Return the names of the folders in this one that have a manifest, as those of splits do."""
    return [name for name in fs.names(folder) if fs.is_file(fs.join(folder, name, MANIFEST_NAME))]


def _explain_absence(folder: fs.PathName) -> MmaptoolError:
    """Return the error for a folder with no manifest, which may be a folder of splits."""
    splits = [quoted_path(fs.join(folder, name)) for name in datasets_in(folder)]
    if splits:
        return UsageError(f"{folder} holds several datasets", f"name one of them: {', '.join(splits)}")
    return DamagedError(
        f"{fs.join(folder, MANIFEST_NAME)} is missing",
        "if the conversion was stopped, run it again to finish it; if the manifest was lost, "
        f"`mmaptool convert {quoted_path(folder)} -o {quoted(folder)}` rebuilds it from .npy shards",
    )


def field_to_dict(spec: FieldSpec) -> dict[str, Any]:
    """Return a field's entry in the manifest, whose dtype is written as in an .npy header."""
    descr = dtype_to_descr(spec.dtype)
    return {"name": spec.name, "kind": spec.kind, "dtype": descr, "shape": list(spec.shape), **spec.labels()}


def _parse_manifest(document: Mapping[str, Any]) -> Manifest:
    """Return the manifest in a JSON document, once its fields, shards and counts are seen to agree."""
    manifest = Manifest(
        tuple(map(_parse_field, document["fields"])),
        tuple(map(Shard.from_dict, document["shards"])),
        tuple(document["conversions"]),
        tuple(map(_parse_addition, document.get("additions", ()))),
    )
    names = {spec.name for spec in manifest.fields}
    _expect(len(names) == len(manifest.fields) > 0, "it has no fields, or two of one name")
    _expect(bool(manifest.shards), "it has no shards")
    _expect(_count(document["rows"]) == manifest.rows, f"it has {document['rows']} rows, its shards {manifest.rows}")
    paths = [file.path for file in manifest.files()]
    _expect(len(set(paths)) == len(paths), "it lists a file twice")
    for shard in manifest.shards:
        _expect(set(shard.files) == names, "a shard's fields are not the dataset's")
        for spec in manifest.fields:
            _check_sizes(spec, shard)
    return manifest


def _parse_field(entry: Mapping[str, Any]) -> FieldSpec:
    """Return a field from its entry in the manifest, refusing one that could not be read safely."""
    name, kind = _text(entry["name"]), entry["kind"]
    dtype = descr_to_dtype(_restore_tuples(entry["dtype"]))
    shape = tuple(None if length is None else _count(length) for length in entry["shape"])
    _expect(kind in get_args(Kind), f"field {name!r} is of the unknown kind {kind!r}")
    _expect(dtype.itemsize > 0 and not (dtype.hasobject or dtype.shape), f"field {name!r} has the dtype {dtype}")
    _expect(not (kind == "fixed" and None in shape) and (kind == "fixed" or bool(shape)), f"{name!r} has a bad shape")
    _expect(kind in ("fixed", "ragged") or (dtype, shape) == (BYTE_DTYPE, (None,)), f"{name!r} is not made of bytes")
    columns, categories = (tuple(map(_text, entry[key])) if key in entry else None for key in ("columns", "categories"))
    tokenizer = dict(entry["tokenizer"]) if "tokenizer" in entry else None
    return FieldSpec(name, kind, dtype, shape, columns, categories, tokenizer)


def _parse_addition(entry: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "fields": list(map(_text, entry["fields"])),
        "options": dict(entry["options"]),
        "read_as": dict(entry["read_as"]),
        "identity": _text(entry["identity"]),
    }


def _restore_tuples(descr: Any) -> Any:
    """Undo JSON's turning of the tuples in a record dtype's description into lists, which numpy does not take."""
    if isinstance(descr, str):
        return descr
    return [
        (name if isinstance(name, str) else tuple(name), _restore_tuples(member), *map(tuple, shape))
        for name, member, *shape in descr
    ]


def _parse_file(entry: Mapping[str, Any]) -> ShardFile:
    """Parse and check one file's entry. Its path must stay inside the dataset."""
    file = ShardFile(_text(entry["path"]), _count(entry["bytes"]), _count(entry["offset"]), _text(entry["xxh3_128"]))
    _expect(bool(_SHARD_PATH.fullmatch(file.path)), f"the path {file.path!r} is not a file inside the dataset")
    _expect(bool(_CHECKSUM.fullmatch(file.xxh3_128)), f"{file.path} has no valid checksum")
    _expect(file.offset <= file.bytes, f"{file.path} starts past its end")
    return file


def _check_sizes(spec: FieldSpec, shard: Shard) -> None:
    """Check that a shard lists just the files that a field needs, each with the size that its rows take.

    Readers map the files by these numbers, so a manifest that disagrees with itself must be refused.
    """
    files = shard.files[spec.name]
    _expect(set(files) == set(spec.roles), f"a shard of {spec.name!r} has the files {sorted(files)}")
    for role, file in files.items():
        dtype, shape = array_of(spec, role, shard.rows, file.data_bytes)
        needed = Extent(file.path, file.offset, dtype, shape).end
        _expect(needed == file.bytes, f"{file.path} is listed with {file.bytes} bytes, but its shape takes {needed}")


def array_of(spec: FieldSpec, role: Role, rows: int, data_bytes: int) -> tuple[np.dtype[Any], tuple[int, ...]]:
    """Return the dtype and shape of the array in one of a shard's files, which the manifest leaves to be derived.

    `role` says whether the file holds a field's values, its rows' offsets or their shapes.
    """
    if role == "offsets":
        return INDEX_DTYPE, (rows + 1,)
    if role == "shapes":
        return INDEX_DTYPE, (rows, len(spec.shape))
    if spec.kind == "fixed":
        return spec.dtype, (rows, *spec.fixed_shape)
    return spec.dtype, (data_bytes // spec.dtype.itemsize,)


def _segment(folder: fs.PathName, spec: FieldSpec, shard: Shard) -> Segment:
    """Return where one shard's rows of one field lie."""
    extents = {
        role: Extent(fs.join(folder, file.path), file.offset, *array_of(spec, role, shard.rows, file.data_bytes))
        for role, file in shard.files[spec.name].items()
    }
    return Segment(shard.rows, extents["values"], extents.get("offsets"), extents.get("shapes"))


def _count(value: Any) -> int:
    """Return a value from the JSON once it is seen to be a whole number that is not negative."""
    _expect(type(value) is int and 0 <= value <= _MAX_COUNT, f"expected a count, found {reprlib.repr(value)}")
    return int(value)


def _text(value: Any) -> str:
    """Return a value from the JSON once it is seen to be a string."""
    _expect(isinstance(value, str), f"expected text, found {reprlib.repr(value)}")
    return str(value)


def _expect(holds: bool, otherwise: str) -> None:
    """Raise ValueError unless a condition holds. `read_manifest` reports it as the reason for the damage."""
    if not holds:
        raise ValueError(otherwise)


def shard_name(index: int, spec: FieldSpec, role: Role, checksum: str, suffix: str) -> str:
    """Return the name of one of a shard's files, as `SHARD_NAME` matches it."""
    holds = spec.kind if role == "values" and spec.kind in ("text", "bytes") else role
    return f"{index:08d}-{checksum[:12]}{'' if spec.kind == 'fixed' else '.' + holds}{suffix}"


def folder_names(fields: Sequence[str]) -> dict[str, str]:
    """Return a folder name for each field that is valid, and distinct, on every OS."""
    spellings = Counter(name.lower() for name in fields)
    return {name: _folder_name(name, shares_letters=spellings[name.lower()] > 1) for name in fields}


def field_name(folder: str) -> str:
    """Return the field for a folder's name. It reverses `folder_names`, for all but the names that were shortened."""
    return unquote(folder, errors="surrogatepass")


def _folder_name(name: str, *, shares_letters: bool) -> str:
    """Return a folder's name for a field that is valid on any filesystem: percent-escaped, and cut with a hash if long.

    If another field `shares_letters` with it, capitals are escaped too, since many filesystems ignore case.
    """
    folder = "".join(
        _escape(char) if _must_escape(name, index, shares_letters) else char for index, char in enumerate(name)
    )
    if 0 < len(folder) <= _LONGEST_FOLDER:
        return folder
    return f"{folder[: _LONGEST_FOLDER - 17]}~{checksum_bytes(folder.encode())[:16]}"


def _must_escape(name: str, index: int, shares_letters: bool) -> bool:
    """Return whether a character is unsafe in a folder's name, or makes it one that Windows reserves."""
    reserved = index == 0 and re.fullmatch(_RESERVED, name)
    return bool(reserved or re.compile(_UNSAFE).match(name, index) or (shares_letters and name[index].isupper()))


def _escape(char: str) -> str:
    return "".join(f"%{byte:02X}" for byte in char.encode(errors="surrogatepass"))
