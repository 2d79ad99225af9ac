"""Tars and zips as samples.

An archive of images or recordings that stand alone is read as its folder would be. In any other, files that share a
name up to its first dot are one sample, with a field for each suffix, as in WebDataset.
"""

from __future__ import annotations

import contextlib
import functools
import io
import itertools
import json
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mmaptool.errors import InputError, UsageError
from mmaptool.files import fs
from mmaptool.inputs.arrays.npy import read_header
from mmaptool.inputs.encoding import as_utf8
from mmaptool.inputs.options import ReadOptions
from mmaptool.inputs.reader import Block, Input, Pending, Piece, Reader, Sample
from mmaptool.inputs.samples.audio import AudioDecoder
from mmaptool.inputs.samples.decoder import Decoder, Members
from mmaptool.inputs.samples.encoded import Encoded
from mmaptool.inputs.samples.folders import LABEL, Classes, Folder, warn_of_pairs
from mmaptool.inputs.samples.image import ImageDecoder
from mmaptool.inputs.samples.labels import TABLE_MEMORY, Labels
from mmaptool.inputs.samples.mask import resize_mask
from mmaptool.inputs.samples.packed import Packed, walk
from mmaptool.schema.rows import Request, Value
from mmaptool.store.checksum import checksum_bytes
from mmaptool.store.compact import compact
from mmaptool.units import format_count

_FIRST_FILES = 256  # that tell the two layouts apart
_KEY = "__key__"
_DECODERS: tuple[type[Decoder], ...] = (ImageDecoder, AudioDecoder)
_TEXT_SUFFIXES = ("txt", "text", "transcript", "caption")
_JSON_SUFFIXES = ("json", "jsn")
_INTEGER_SUFFIXES = ("cls", "cls2", "class", "count", "index", "inx", "id")


class _Folders(NamedTuple):
    """Archives whose files stand alone."""

    decoder: Decoder
    classes: Classes
    labels: Labels | None = None


class ArchiveReader(Reader):
    family = "archives"
    incomplete_hint = (
        "keep the common ones with --field, or use --skip-bad; a sample's files must be adjacent: tar --sort=name"
    )

    def __init__(self, inputs: Sequence[Input], options: ReadOptions, among: Sequence[Input] = ()) -> None:
        super().__init__(inputs, options, among)
        self._decoders = {kind: kind(options) for kind in _DECODERS}
        self.base_memory = TABLE_MEMORY if options.labels else 0

    @functools.cached_property
    def _layout(self) -> _Folders | None:
        first = list(itertools.islice(self._list_files(self.among), _FIRST_FILES))
        needs_no_classes = self.among[0].format.name == "zip" or self.options.labels
        kind = _sole_decoder(first) if needs_no_classes or any(each.folder for each in first) else None
        if kind and (folders := self._folders(kind)) is not None:
            labels = self._labels(kind)
            classes = Classes() if labels and LABEL in labels.names else Classes.of(folders, self.options.model)
            if needs_no_classes or classes.names:
                warn_of_pairs(folders, "unpack the archive and ")
                return _Folders(self._decoders[kind], classes, labels)
        if self.options.labels:
            cause = f"--labels is for images or recordings that stand alone, and {self.among[0].path} holds other files"
            raise UsageError(cause, "leave it out")
        self._refuse_plain_files(first)
        return None

    def _labels(self, kind: type[Decoder]) -> Labels | None:
        if not self.options.labels:
            return None
        files = compact(
            fs.join(item.path, packed.path)
            for item in self.among
            for packed in self._list_files([item])
            if _media_decoder(packed.suffix) is kind
        )
        return Labels([self.options.labels], files, self._decoders[kind].names(None), self.options)

    def categories(self) -> Mapping[str, tuple[str, ...]]:
        return self._layout.classes.categories() if self._layout else {}

    def recipe(self) -> Mapping[str, Any]:
        labels = self._layout.labels if self.options.labels and self._layout else None
        return {"labels": checksum_bytes(json.dumps(labels.checksums).encode())} if labels else {}

    def starts_part(self, piece: Piece, run: Sequence[Piece], run_bytes: int) -> bool:
        return True

    def blocks(self, piece: Piece, request: Request) -> Iterator[Block | Sample]:
        layout = self._layout
        with contextlib.closing(walk(piece.item)) as files:
            yield from (
                _loose(piece.item, files, layout, request) if layout else self._grouped(piece.item, files, request)
            )

    def _list_files(self, inputs: Sequence[Input]) -> Iterator[Packed]:
        """Damage is left for the conversion to meet, name and perhaps skip."""
        for item in inputs:
            with contextlib.suppress(InputError), contextlib.closing(walk(item)) as files:
                yield from files

    def _folders(self, decoder: type[Decoder]) -> set[Folder] | None:
        """From a pass over all names. None if files further on accompany the images or recordings."""
        folders, others, has_table = set(), 0, False
        first_stems: set[tuple[Folder, str]] = set()
        for packed in self._list_files(self.among):
            if _media_decoder(packed.suffix) is decoder:
                folders.add(packed.folder)
                if len(first_stems) < _FIRST_FILES:
                    first_stems.add((packed.folder, packed.stem))
            elif (packed.folder, packed.stem) in first_stems:
                return None
            else:
                others, example = others + 1, packed.path
                has_table |= packed.suffix in ("csv", "tsv", "jsonl") and not self.options.labels
        if others:
            advice = "; a table of labels can be unpacked and given with --labels" * (has_table)
            left_out = f"{format_count(others, 'file')} of another kind left out, such as {example}"
            warnings.warn(left_out + advice, stacklevel=1)
        return folders

    def _refuse_plain_files(self, first: Sequence[Packed]) -> None:
        if first and not self.options.field and not any(_is_decoded(each.suffix) for each in first):
            if any(each.name == "data.pkl" for each in first):
                raise InputError(
                    f"{self.inputs[0].path} was saved by PyTorch as a pickle, which can run code and is never loaded",
                    "if you trust it, load it in a function of your own and name that with --reader",
                )
            raise InputError(
                f"{self.inputs[0].path} holds no images, audio, text or arrays, but files such as {first[0].path}",
                "unpack it and convert those, or keep them as bytes with --field SUFFIX",
            )

    def _grouped(self, item: Input, files: Iterable[Packed], request: Request) -> Iterator[Sample]:
        # As in WebDataset, a file with no suffix belongs to no sample.
        samples = itertools.groupby((each for each in files if each.suffix), lambda each: (*each.folder, each.stem))
        for path, group in samples:
            key = "/".join(path)
            members: Members = {_KEY: key} if any(_KEY in each for each in self.options.field) else {}
            images: dict[str, Encoded] = {}
            size, damage = 0, None
            for packed in group:
                size += packed.size
                where = f"{item.path}, {packed.path}"
                if packed.suffix in members:
                    damage = InputError(f"{where}: the archive has two files of this name", "pack each sample once")
                try:
                    encoded = Encoded(where, packed.read())
                except InputError as error:
                    members[packed.suffix] = Pending.refused(error)
                    continue
                images |= {packed.suffix: encoded} if _media_decoder(packed.suffix) is ImageDecoder else {}
                members |= self._members(packed.suffix, encoded, request, images)
            yield Sample(f"{item.path}, sample {key}", size, dict(sorted(members.items())), damage)

    def _members(self, suffix: str, encoded: Encoded, request: Request, images: Mapping[str, Encoded]) -> Members:
        if kind := _media_decoder(suffix):
            return self._decoders[kind].members(suffix, encoded, request, images)
        return {suffix: Pending(functools.partial(self._parse, suffix, encoded, request), 2 * encoded.memory)}

    def _parse(self, suffix: str, encoded: Encoded, request: Request) -> Value:
        """As WebDataset decodes them, except that nothing is ever unpickled."""
        last = "" if suffix in request.encoded else suffix.rpartition(".")[2]
        if last in _TEXT_SUFFIXES + _JSON_SUFFIXES:
            encoding = self.options.encoding or ("utf-8" if last in _JSON_SUFFIXES else None)
            return b"".join(as_utf8([encoded.read()], encoding, encoded.where)).decode()
        if last in _INTEGER_SUFFIXES:
            with encoded.decoding("whole number") as file:
                return np.array(int(file.read()), np.int64)
        if last == "npy":
            with encoded.decoding(".npy file") as file:
                return resize_mask(
                    _parse_npy(file.read()), self.options.image_size if suffix in request.masks else None
                )
        return encoded.read()


READER = ArchiveReader


def _loose(item: Input, files: Iterable[Packed], layout: _Folders, request: Request) -> Iterator[Block | Sample]:
    decoder, classes, labels = layout
    for packed in files:
        if _media_decoder(packed.suffix) is type(decoder):
            where = f"{item.path}, {packed.path}"
            try:
                members = decoder.members(None, Encoded(where, packed.read()), request, {})
            except InputError as error:
                yield Sample(where, packed.size, {}, error)
                continue
            sample = Sample(where, packed.size, members | classes.members(packed.folder))
            yield from labels.attach(sample, fs.join(item.path, packed.path), request) if labels else [sample]


def _sole_decoder(files: Sequence[Packed]) -> type[Decoder] | None:
    """If most files are images, or most are recordings, and none of them has a companion."""
    decoders = Counter(_media_decoder(each.suffix) for each in files)
    decoder, count = decoders.most_common(1)[0] if files else (None, 0)
    if decoder is None or count <= len(files) / 2:
        return None
    # cat.1.jpg and cat.2.jpg are two images, and 1.left.jpg and 1.right.jpg one sample, whose suffixes come again.
    suffixes = Counter(each.suffix for each in files)
    stems = Counter((each.folder, each.stem) for each in files if not _is_numbered(each.suffix, suffixes))
    return None if max(stems.values(), default=0) > 1 else decoder


def _is_numbered(suffix: str, suffixes: Counter[str]) -> bool:
    return suffixes[suffix] == 1 and any(map(str.isdigit, suffix.rpartition(".")[0]))


def _media_decoder(suffix: str) -> type[Decoder] | None:
    """For the images and audio among an archive's members. The suffix is in lower case, and may be `seg.png`."""
    last = f".{suffix.rpartition('.')[2]}"
    return next((kind for kind in _DECODERS if last in kind.suffixes), None)


def _is_decoded(suffix: str) -> bool:
    parsed = (*_TEXT_SUFFIXES, *_JSON_SUFFIXES, *_INTEGER_SUFFIXES, "npy")
    return _media_decoder(suffix) is not None or suffix.rpartition(".")[2] in parsed


def _parse_npy(content: bytes) -> NDArray[Any]:
    try:
        extent = read_header(io.BytesIO(content), "it")
    except InputError as error:
        raise ValueError(error.cause) from None
    if extent.end > len(content):
        raise ValueError(f"expected {extent.end:,} bytes, found {len(content):,}")
    return np.ndarray(extent.shape, extent.dtype, content, extent.offset, extent.strides)
