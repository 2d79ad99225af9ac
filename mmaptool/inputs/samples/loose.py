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
from mmaptool.inputs.samples.folders import LABEL, Classes, Folder, Place, class_folders, folder_of, refuse_pairs
from mmaptool.inputs.samples.labels import TABLE_MEMORY, Labels
from mmaptool.inputs.samples.pairs import Pairing
from mmaptool.inputs.samples.unseen_classes import unseen_on_disk
from mmaptool.schema.picks import mentioned
from mmaptool.schema.rows import Request
from mmaptool.store.compact import NameIndex, as_json, checksum_of, compact


class MediaReader(WholeFileReader):
    """A MediaReader makes a row of each image or recording, or of each pair of them.

    Pairs, classes and labels are worked out from all the inputs that were given, even if only some are read.
    """

    decoder_type: type[Decoder]

    def __init__(self, inputs: Sequence[Input], options: ReadOptions, among: Sequence[Input] = ()) -> None:
        super().__init__(inputs, options, among)
        self._decoder = self.decoder_type(options)
        self._tables = options.labels or tuple({item.metadata for item in self.among if item.metadata})
        self.base_memory = TABLE_MEMORY if self._tables else 0
        self._last_folder: tuple[object, Folder] = None, ()

    @functools.cached_property
    def _pairing(self) -> Pairing | None:
        return Pairing.of(self.among, self.options.field, self._decoder.noun)

    def _one_per_row(self, inputs: Sequence[Input]) -> Sequence[Input]:
        """Return one input for each row. A pair's first file stands for the pair."""
        return compact(filter(self._pairing.pair, inputs)) if self._pairing else inputs

    def _files_by_field(self) -> Iterator[tuple[str, Encoded]]:
        """Yield each file with the name of its field, to check whether an earlier release decoded any otherwise."""
        for item in self._one_per_row(self.inputs):
            pair = self._pairing and self._pairing.pair(item)
            files = pair.files if pair else {self._decoder.noun: item}
            yield from ((name, Encoded(each.path, each.path)) for name, each in files.items())

    @functools.cached_property
    def _labels(self) -> Labels | None:
        """Return the tables of labels, matched with the files, or None if there are none."""
        if not self._tables:
            return None
        names: Sequence[str | None] = self._pairing.names if self._pairing else [None]
        members = [member for name in names for member in self._decoder.names(name)]
        files = compact(item.path for item in self._one_per_row(self.among))
        return Labels(sorted(self._tables), files, members, self.options)

    @functools.cached_property
    def _places(self) -> Sequence[Place]:
        return compact(place for place, _ in itertools.groupby(map(_place_of, self.among)))

    @functools.cached_property
    def _class_folder_finder(self) -> Callable[[Place], Folder]:
        """Return the function that gives the part of a file's path in which to look for its class.

        Folders such as images/ and masks/, which may be pairs and not classes, are refused first.
        """
        if self._decoder.noun == "image":
            refuse_pairs(compact(folder_of(parent) for _, parent in self._places), self.options)
        return class_folders(self._places)

    @functools.cached_property
    def _classes(self) -> Classes:
        """Return the classes that the files' folders give them, as in cat/1.jpg, for the field `label`.

        There are none if a table or a paired folder is itself called `label`. Pairs have classes only if --field asks.
        """
        if self._labels and LABEL in self._labels.names:
            return Classes()
        if self._pairing and (LABEL in self._pairing.names or LABEL not in mentioned(self.options.field)):
            return Classes()
        each_folder = map(self._class_folder_finder, self._places)
        if self._pairing:
            each_folder = map(self._class_folder, self._one_per_row(self.among))
        folders = compact(folder for folder, _ in itertools.groupby(each_folder))
        if self._pairing:
            return Classes.of(folders, self.options.model)
        unseen = functools.partial(unseen_on_disk, self._places, self._class_folder_finder, self._decoder.suffixes)
        return Classes.of(folders, self.options.model, unseen)

    def _class_folder(self, item: Input) -> Folder:
        """Return the folders in which this file's class is looked for."""
        pair = self._pairing and self._pairing.pair(item)
        if pair:
            return pair.folder
        # Neighbours nearly always share a folder, and working it out is slow.
        place, last = _place_of(item), self._last_folder
        if last[0] != place:
            last = self._last_folder = place, self._class_folder_finder(place)
        return last[1]

    def categories(self) -> Mapping[str, tuple[str, ...]]:
        return self._classes.categories()

    def count_labelled(self) -> Iterator[tuple[Input, dict[str | None, int]]]:
        """Yield each file with the split of its row of labels. The files of a pair share the row of the first."""
        assert self._labels
        for item in self.inputs:
            leader = self._pairing.leader(item) if self._pairing else item
            yield item, {self._labels.split_of(leader.path) if leader else self._labels.splits[0]: 1}

    def context(self, item: Input) -> str:
        """Return the class that a file's folder gives it, or "". It tells apart inputs of the same content."""
        if not self._classes.names or (self._pairing and not self._pairing.pair(item)):
            return ""
        return self._classes.name(self._class_folder(item))

    def recipe(self) -> Mapping[str, Any]:
        """Return checksums of the labels and of which files are paired, to tell whether a dataset is up to date.

        Moving a file can change those, though no file's content changes.
        """
        rows = self._one_per_row(self.inputs)
        recipe = {}
        label_lists: list[Iterable[object]] = []
        if self._classes.names:
            label_lists += [self._classes.names, (self._classes.label(self._class_folder(item)) for item in rows)]
        labels = self._labels
        if labels:
            label_lists += [labels.checksums, (number for item in rows for number in labels.numbers_of(item.path))]
        if label_lists:
            recipe["labels"] = checksum_of(_as_nested_json(label_lists))
        if self._pairing:
            recipe["pairs"] = checksum_of(as_json(self._indexes_of_pairs(self._pairing, rows)))
        return recipe

    def _indexes_of_pairs(self, pairing: Pairing, rows: Iterable[Input]) -> Iterator[list[int | None]]:
        """Yield which inputs make each pair, such as an image and its mask, by index, for a checksum of the pairing.

        A file that is not being read is None.
        """
        index = NameIndex(item.path for item in self.inputs)
        for pair in map(pairing.pair, rows):
            if pair:
                yield [max(index.places(item.path), default=None) for item in pair.files.values()]

    def cut(self, item: Input, request: Request) -> Outline:
        """Return a file's unit of work: itself or, if it leads a pair such as an image and its mask, the pair."""
        if not self._pairing:
            return Outline([Piece(item, item.size, 1)])
        pair = self._pairing.pair(item)
        if not pair:
            return Outline([])  # the file is read with the first of its pair, or belongs to none
        return Outline([Piece(item, sum(each.size for each in pair.files.values()), 1, detail=pair)])

    def blocks(self, piece: Piece, request: Request) -> Iterator[Block | Sample]:
        """Yield the sample for one file or pair, with its class and its row of labels."""
        item, damage = piece.item, None
        members: Members = {}
        if self._pairing:
            files, _, damage = piece.detail
            encoded = {name: self._decoder.of_file(each) for name, each in files.items()}
            stand_in = Encoded(item.path, item.path)  # for a missing file, so that the sample still names every field
            for name in self._pairing.names:
                members |= self._decoder.members(name, encoded.get(name, stand_in), request, encoded)
        else:
            members |= self._decoder.members(None, self._decoder.of_file(item), request, {})
        if self._classes.names:
            members |= self._classes.members(self._class_folder(item), item.path)
        sample = Sample(item.path, piece.size, members, damage)
        if self._labels:
            yield from self._labels.attach(sample, item.path, request)
        else:
            yield sample


def _as_nested_json(lists: Iterable[Iterable[object]]) -> Iterator[bytes]:
    """Yield the JSON of a list of lists in pieces, since each may have an item for millions of files."""
    yield b"["
    for index, items in enumerate(lists):
        if index:
            yield b", "
        yield from as_json(items)
    yield b"]"


def _place_of(item: Input) -> Place:
    return item.root, fs.parent(item.path)
