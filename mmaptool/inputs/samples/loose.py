"""Images or recordings as files of their own, with what their folders or a table say of them."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from mmaptool.files import fs
from mmaptool.inputs.options import ReadOptions
from mmaptool.inputs.reader import Block, Input, Outline, Piece, Sample, WholeFileReader
from mmaptool.inputs.samples.decoder import Decoder, Members
from mmaptool.inputs.samples.encoded import Encoded
from mmaptool.inputs.samples.folders import LABEL, Classes, Folder, Place, class_folders, folder_of, warn_of_pairs
from mmaptool.inputs.samples.labels import TABLE_MEMORY, Labels
from mmaptool.inputs.samples.pairs import Pairing
from mmaptool.schema.picks import mentioned
from mmaptool.schema.rows import Request
from mmaptool.store.compact import NameIndex, as_json, checksum_of, compact


class MediaReader(WholeFileReader):
    """A row is a file, or a pair of them. Pairs, classes and labels are those of all the inputs that were given."""

    decoder_type: type[Decoder]

    def __init__(self, inputs: Sequence[Input], options: ReadOptions, among: Sequence[Input] = ()) -> None:
        super().__init__(inputs, options, among)
        self._decoder = self.decoder_type(options)
        self._tables = [*filter(None, [options.labels] if options.labels else {each.metadata for each in self.among})]
        self.base_memory = TABLE_MEMORY if self._tables else 0

    @functools.cached_property
    def _pairing(self) -> Pairing | None:
        return Pairing.of(self.among, self.options.field, self._decoder.noun)

    def _rows_among(self, inputs: Sequence[Input]) -> Sequence[Input]:
        """A pair's first file stands for it."""
        return compact(filter(self._pairing.pair, inputs)) if self._pairing else inputs

    @functools.cached_property
    def _labels(self) -> Labels | None:
        if not self._tables:
            return None
        names: Sequence[str | None] = self._pairing.names if self._pairing else [None]
        members = [member for name in names for member in self._decoder.names(name)]
        files = compact(item.path for item in self._rows_among(self.among))
        return Labels(sorted(self._tables), files, members, self.options)

    @functools.cached_property
    def _folder_at(self) -> Callable[[Place], Folder]:
        places = compact(place for place, _ in itertools.groupby(map(_place_of, self.among)))
        warn_of_pairs(folder_of(parent) for _, parent in places)
        return class_folders(places)

    @functools.cached_property
    def _classes(self) -> Classes:
        if self._labels and LABEL in self._labels.names:
            return Classes()
        if self._pairing and (LABEL in self._pairing.names or LABEL not in mentioned(self.options.field)):
            return Classes()
        folders = map(self._folder, self._rows_among(self.among))
        return Classes.of(compact(folder for folder, _ in itertools.groupby(folders)), self.options.model)

    def _folder(self, item: Input) -> Folder:
        pair = self._pairing and self._pairing.pair(item)
        return pair.folder if pair else self._folder_at(_place_of(item))

    def categories(self) -> Mapping[str, tuple[str, ...]]:
        return self._classes.categories()

    def recipe(self) -> Mapping[str, Any]:
        """Moving or renaming a file can change the dataset, though no file's content does."""
        rows, labels, recipe = self._rows_among(self.inputs), list[Iterable[object]](), {}
        if self._classes.names:
            labels += [self._classes.names, (self._classes.label(self._folder(item)) for item in rows)]
        if table := self._labels:
            labels += [table.checksums, (table.number_of(item.path) for item in rows)]
        if labels:
            lists = (itertools.chain([b", " if place else b"["], as_json(each)) for place, each in enumerate(labels))
            recipe["labels"] = checksum_of(itertools.chain(*lists, [b"]"]))
        if self._pairing:
            index = NameIndex(item.path for item in self.inputs)
            pairs = (pair.files.values() for pair in map(self._pairing.pair, rows) if pair)
            places = ([max(index.places(each.path), default=None) for each in files] for files in pairs)
            recipe["pairs"] = checksum_of(as_json(places))
        return recipe

    def cut(self, item: Input, request: Request) -> Outline:
        if not self._pairing:
            return Outline([Piece(item, item.size, 1)])
        pair = self._pairing.pair(item)
        return Outline([Piece(item, sum(each.size for each in pair.files.values()), 1, detail=pair)] if pair else [])

    def blocks(self, piece: Piece, request: Request) -> Iterator[Block | Sample]:
        item, damage = piece.item, None
        members: Members = {}
        if self._pairing:
            files, _, damage = piece.detail
            encoded = {name: Encoded(each.path, each.path) for name, each in files.items()}
            stand_in = Encoded(item.path, item.path)  # for a missing file, so that the sample still names every field
            for name in self._pairing.names:
                members |= self._decoder.members(name, encoded.get(name, stand_in), request, encoded)
        else:
            members |= self._decoder.members(None, Encoded(item.path, item.path), request, {})
        if self._classes.names:
            members |= self._classes.members(self._folder(item))
        sample = Sample(item.path, piece.size, members, damage)
        yield from self._labels.attach(sample, item.path, request) if self._labels else [sample]


def _place_of(item: Input) -> Place:
    return item.root, fs.parent(item.path)
