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
import operator
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mmaptool.errors import InputError, UsageError
from mmaptool.files import fs
from mmaptool.inputs.arrays.npy import read_header
from mmaptool.inputs.content import as_utf8
from mmaptool.inputs.idle_options import refuse_missing_media
from mmaptool.inputs.options import ReadOptions
from mmaptool.inputs.reader import Block, Input, Pending, Piece, Reader, Sample
from mmaptool.inputs.samples.audio import AudioDecoder
from mmaptool.inputs.samples.decoder import Decoder, Members
from mmaptool.inputs.samples.encoded import Encoded
from mmaptool.inputs.samples.folders import LABEL, Classes, Folder, refuse_pairs
from mmaptool.inputs.samples.image import ImageDecoder
from mmaptool.inputs.samples.labels import TABLE_MEMORY, Labels
from mmaptool.inputs.samples.packed import Packed, walk
from mmaptool.inputs.samples.rates import rate_conventions
from mmaptool.inputs.samples.resizing import resized_ids
from mmaptool.inputs.samples.unseen_classes import unseen_in_archive
from mmaptool.schema.picks import typed_as
from mmaptool.schema.rows import Request, Value
from mmaptool.store.checksum import checksum_bytes
from mmaptool.store.compact import compact
from mmaptool.store.schema import FieldSpec
from mmaptool.units import format_count

_FIRST_FILES = 256  # that tell the two layouts apart
_KEY = "__key__"
_SAMPLE_OF = operator.attrgetter("folder", "stem")
_DECODERS: tuple[type[Decoder], ...] = (ImageDecoder, AudioDecoder)
_TEXT_SUFFIXES = ("txt", "text", "transcript", "caption")
_JSON_SUFFIXES = ("json", "jsn")
_INTEGER_SUFFIXES = ("cls", "cls2", "class", "count", "index", "inx", "id")


class _LooseLayout(NamedTuple):
    """A _LooseLayout says how to read archives in which each image or recording is a sample by itself."""

    decoder: Decoder
    classes: Classes
    labels: Labels | None = None


class ArchiveReader(Reader):
    family = "archives"
    revision = 2
    incomplete_hint = (
        "keep the common ones with --field, or use --skip-bad; a sample's files must be adjacent: tar --sort=name"
    )

    def __init__(self, inputs: Sequence[Input], options: ReadOptions, among: Sequence[Input] = ()) -> None:
        super().__init__(inputs, options, among)
        self._images = ImageDecoder(options)
        self._decoders = {ImageDecoder: self._images, AudioDecoder: AudioDecoder(options)}
        self.base_memory = TABLE_MEMORY if options.labels else 0
        self._keeps_key = any(_KEY in argument for argument in options.field)
        self._archives = self.among
        if options.labels:  # An archive is an input once for each split that it has rows of.
            self._archives = list({item.path: item for item in self.among}.values())

    @functools.cached_property
    def _loose_layout(self) -> _LooseLayout | None:
        """Return how to read archives in which each image or recording is a sample of its own, as in a folder.

        Return None if files that share a name make one sample, as in WebDataset. The first files decide.
        """
        first_files = list(itertools.islice(self._list_files(self._archives), _FIRST_FILES))
        if first_files:
            kinds = {kind.noun for packed in first_files if (kind := _media_decoder(packed.suffix))}
            if any(packed.suffix in typed_as("mask", self.options.field) for packed in first_files):
                kinds.add(ImageDecoder.noun)  # A mask may be an array.
            refuse_missing_media(kinds, self.options, self.among[0].path)
        layout = self._find_loose_layout(first_files)
        if layout:
            return layout
        if self.options.labels:
            cause = f"--labels is for images or recordings that stand alone, and {self.among[0].path} holds other files"
            raise UsageError(cause, "leave it out")
        self._refuse_plain_files(first_files)
        return None

    def _find_loose_layout(self, first_files: Sequence[Packed]) -> _LooseLayout | None:
        """Return the decoder, classes and labels for archives that are like a folder of images or of recordings.

        Return None if they are not, so that they are read as WebDataset.
        """
        # A tar with neither class folders nor --labels is taken for WebDataset, whose samples may have one file each.
        needs_classes = self.among[0].format.name != "zip" and not self.options.labels
        if needs_classes and not any(packed.folder for packed in first_files):
            return None
        kind = _decoder_of_loose_files(first_files)
        if kind is None:
            return None
        found = self._media_folders(kind)
        if found is None:
            return None
        folders, empty_folders = found
        labels = self._labels(kind)
        unseen = functools.partial(unseen_in_archive, folders, empty_folders)
        classes = Classes() if labels and LABEL in labels.names else Classes.of(folders, self.options.model, unseen)
        if needs_classes and not classes.names:
            return None
        if kind is ImageDecoder:
            refuse_pairs(folders, self.options, "unpack the archive and ")
        return _LooseLayout(self._decoders[kind], classes, labels)

    def _labels(self, kind: type[Decoder]) -> Labels | None:
        """Return the table of --labels, matched with the files of this kind, or None if none was given."""
        if not self.options.labels:
            return None
        files = compact(
            fs.join(item.path, packed.path)
            for item in self._archives
            for packed in self._list_files([item])
            if _media_decoder(packed.suffix) is kind
        )
        return Labels(sorted(self.options.labels), files, self._decoders[kind].names(None), self.options)

    def count_labelled(self) -> Iterator[tuple[Input, dict[str | None, int]]]:
        """Yield each archive with the number of its images or recordings in each split of the tables of labels."""
        assert self._loose_layout
        decoder, _, labels = self._loose_layout
        assert labels
        for item in self.inputs:
            files = (packed for packed in self._list_files([item]) if _media_decoder(packed.suffix) is type(decoder))
            counts = Counter(labels.split_of(fs.join(item.path, packed.path)) for packed in files)
            if counts.keys() <= {None}:  # It is read all the same, since damage may hide the files that have rows.
                counts[labels.splits[0]] = 0
            yield item, counts

    def categories(self) -> Mapping[str, tuple[str, ...]]:
        return self._loose_layout.classes.categories() if self._loose_layout else {}

    def recipe(self) -> Mapping[str, Any]:
        labels = self._loose_layout.labels if self.options.labels and self._loose_layout else None
        return {"labels": checksum_bytes(json.dumps(labels.checksums).encode())} if labels else {}

    def conventions(self, item: Input) -> dict[str, Any]:
        meaning = rate_conventions(self).get("meaning", {}) | self._images.meaning()
        return {"meaning": meaning} if meaning else {}

    def changed_since(self, revision: int, fields: Sequence[FieldSpec]) -> str | None:
        return self._images.change_in(self._first_images())

    def _first_images(self) -> Iterator[tuple[str, Encoded]]:
        """Yield the images among each archive's first files, with the names of their fields.

        They are a sample by which to tell whether an earlier release decoded these archives otherwise.
        """
        for item in self.inputs:
            for packed in itertools.islice(self._list_files([item]), _FIRST_FILES):
                if _media_decoder(packed.suffix) is ImageDecoder:
                    name = ImageDecoder.noun if self._loose_layout else packed.suffix
                    with contextlib.suppress(InputError):
                        yield name, Encoded(packed.path, packed.read())

    def starts_part(self, piece: Piece, run: Sequence[Piece], run_bytes: int) -> bool:
        """Give each archive a part of its own."""
        return True

    def blocks(self, piece: Piece, request: Request) -> Iterator[Block | Sample]:
        """Yield an archive's samples: one for each image or recording, or else for each group of files of one name."""
        layout = self._loose_layout
        with contextlib.closing(walk(piece.item)) as files:
            if layout:
                yield from self._loose_samples(piece.item, files, layout, request)
            else:
                yield from self._grouped_samples(piece.item, files, request)

    def _list_files(self, inputs: Sequence[Input], *, with_folders: bool = False) -> Iterator[Packed]:
        """Yield the files of these archives, up to any damage, which the conversion reports later."""
        for item in inputs:
            with contextlib.suppress(InputError), contextlib.closing(walk(item, with_folders=with_folders)) as files:
                yield from files

    def _media_folders(self, decoder: type[Decoder]) -> tuple[set[Folder], set[Folder]] | None:
        """List the archives' folders that hold images or recordings, and the empty ones, from which the classes follow.

        Warn of files of other kinds, which are left out. Return None if one of those shares its name with an image or
        recording, as 1.json does with 1.jpg, since the archive is then a WebDataset.
        """
        folders: set[Folder] = set()
        listed: set[Folder] = set()
        with_others: set[Folder] = set()
        first_stems: set[tuple[Folder, str]] = set()
        other_count, example, has_table = 0, "", False
        for packed in self._list_files(self._archives, with_folders=True):
            if not packed.name:
                listed.add(packed.folder)
            elif _media_decoder(packed.suffix) is decoder:
                folders.add(packed.folder)
                if len(first_stems) < _FIRST_FILES:
                    first_stems.add((packed.folder, packed.stem))
            elif (packed.folder, packed.stem) in first_stems:
                return None
            else:
                with_others.add(packed.folder)
                other_count += 1
                example = packed.path
                has_table = has_table or packed.suffix in ("csv", "tsv", "jsonl")
        if other_count:
            message = f"{format_count(other_count, 'file')} of another kind left out, such as {example}"
            if has_table and not self.options.labels:
                message += "; a table of labels can be unpacked and given with --labels"
            warnings.warn(message, stacklevel=1)
        return folders, listed - {each[:end] for each in folders | with_others for end in range(len(each) + 1)}

    def _refuse_plain_files(self, first_files: Sequence[Packed]) -> None:
        """Raise InputError if no file is of a kind that is decoded, unless --field asks for some as bytes."""
        if not first_files or self.options.field or any(_is_decoded(packed.suffix) for packed in first_files):
            return
        if any(packed.name == "data.pkl" for packed in first_files):
            raise InputError(
                f"{self.inputs[0].path} was saved by PyTorch as a pickle, which can run code and is never loaded",
                "if you trust it, load it in a function of your own and name that with --reader",
            )
        raise InputError(
            f"{self.inputs[0].path} holds no images, audio, text or arrays, but files such as {first_files[0].path}",
            "unpack it and convert those, or keep them as bytes with --field SUFFIX",
        )

    def _loose_samples(
        self, item: Input, files: Iterable[Packed], layout: _LooseLayout, request: Request
    ) -> Iterator[Block | Sample]:
        """Yield a sample for each image or recording in an archive, with its folder's class and its row of --labels."""
        decoder, classes, labels = layout
        for packed in files:
            if _media_decoder(packed.suffix) is not type(decoder):
                continue
            where, path = f"{item.path}, {packed.path}", fs.join(item.path, packed.path)
            split = labels.split_of(path) if labels else ""
            if labels and len(labels.splits) > 1 and item.split not in ("", split or labels.splits[0]):
                continue
            if labels and split is None and self.options.only_labelled:
                yield from labels.skipped_below(path)
                continue
            try:
                members = decoder.members(None, Encoded(where, packed.read()), request, {})
            except InputError as error:
                yield Sample(where, packed.size, {}, error)
                continue
            sample = Sample(where, packed.size, members | classes.members(packed.folder, where))
            yield from labels.attach(sample, path, request) if labels else [sample]

    def _grouped_samples(self, item: Input, files: Iterable[Packed], request: Request) -> Iterator[Sample]:
        """Yield a WebDataset's samples: each run of adjacent files that share a name, such as 1.jpg and 1.cls."""
        with_suffix = (packed for packed in files if packed.suffix)  # as in WebDataset, the rest belong to no sample
        for (folder, stem), group in itertools.groupby(with_suffix, _SAMPLE_OF):
            yield self._sample(item, "/".join((*folder, stem)), group, request)

    def _sample(self, item: Input, key: str, files: Iterable[Packed], request: Request) -> Sample:
        """Read the files of one WebDataset sample, such as 1.jpg and 1.cls, into a value for each suffix.

        The bytes are read now, since a tar can only be read in order, but are decoded later.
        """
        members: Members = {}
        if self._keeps_key:
            members[_KEY] = key
        images: dict[str, Encoded] = {}
        size, damage = 0, None
        for packed in files:
            size += packed.size
            where = f"{item.path}, {packed.path}"
            if packed.suffix in members:
                damage = InputError(f"{where}: the archive has two files of this name", "pack each sample once")
            try:
                encoded = Encoded(where, packed.read())
            except InputError as error:
                members[packed.suffix] = Pending.refused(error)
                continue
            if _media_decoder(packed.suffix) is ImageDecoder:
                images[packed.suffix] = encoded
            members |= self._members(packed.suffix, encoded, request, images)
        return Sample(f"{item.path}, sample {key}", size, dict(sorted(members.items())), damage)

    def _members(self, suffix: str, encoded: Encoded, request: Request, images: Mapping[str, Encoded]) -> Members:
        """Return the members that one file gives its sample, which are decoded only when loaded."""
        kind = ImageDecoder if suffix in request.jpeg else _media_decoder(suffix)
        if kind:
            return self._decoders[kind].members(suffix, encoded, request, images)
        return {suffix: Pending(functools.partial(self._parse, suffix, encoded, request), 2 * encoded.memory)}

    def _parse(self, suffix: str, encoded: Encoded, request: Request) -> Value:
        """Decode text, an integer or an array by its suffix, as WebDataset does. The rest stay bytes, pickles too."""
        if suffix in request.encoded:
            return encoded.read()
        extension = suffix.rpartition(".")[2]
        if extension in _TEXT_SUFFIXES + _JSON_SUFFIXES:
            encoding = self.options.encoding or ("utf-8" if extension in _JSON_SUFFIXES else None)
            return b"".join(as_utf8([encoded.read()], encoding, encoded.where)).decode()
        if extension in _INTEGER_SUFFIXES:
            with encoded.decoding("whole number") as file:
                return np.array(int(file.read()), np.int64)
        if extension == "npy":
            with encoded.decoding(".npy file") as file:
                array = _parse_npy(file.read())
                return resized_ids(array, self.options) if suffix in request.masks else array
        return encoded.read()


READER = ArchiveReader


def _decoder_of_loose_files(files: Sequence[Packed]) -> type[Decoder] | None:
    """Return the decoder for an archive's files if most are images, or recordings, that are each a sample.

    Return None if they are not, or if some share a name, as the files of one WebDataset sample do.
    """
    decoders = Counter(_media_decoder(each.suffix) for each in files)
    decoder, count = decoders.most_common(1)[0] if files else (None, 0)
    if decoder is None or count <= len(files) / 2:
        return None
    # cat.1.jpg and cat.2.jpg are two images, and 1.left.jpg and 1.right.jpg one sample, whose suffixes come again.
    suffixes = Counter(each.suffix for each in files)
    stems = Counter((each.folder, each.stem) for each in files if not _is_numbered(each.suffix, suffixes))
    return None if max(stems.values(), default=0) > 1 else decoder


def _is_numbered(suffix: str, suffixes: Counter[str]) -> bool:
    """Return whether a suffix such as `17.jpg` is really the end of one file's name, and no field's."""
    return suffixes[suffix] == 1 and any(map(str.isdigit, suffix.rpartition(".")[0]))


@functools.lru_cache
def _media_decoder(suffix: str) -> type[Decoder] | None:
    """Return the decoder for a lower-case suffix such as `jpg` or `seg.png`, or None if it is not media."""
    last = f".{suffix.rpartition('.')[2]}"
    return next((kind for kind in _DECODERS if last in kind.suffixes), None)


def _is_decoded(suffix: str) -> bool:
    """Return whether files with this suffix become anything other than bytes."""
    parsed = (*_TEXT_SUFFIXES, *_JSON_SUFFIXES, *_INTEGER_SUFFIXES, "npy")
    return _media_decoder(suffix) is not None or suffix.rpartition(".")[2] in parsed


def _parse_npy(content: bytes) -> NDArray[Any]:
    """Return the array in a .npy file's bytes, without a copy. Raise ValueError if they are damaged."""
    try:
        extent = read_header(io.BytesIO(content), "it")
    except InputError as error:
        raise ValueError(error.cause) from None
    if extent.end > len(content):
        raise ValueError(f"expected {extent.end:,} bytes, found {len(content):,}")
    return np.ndarray(extent.shape, extent.dtype, content, extent.offset, extent.strides)
