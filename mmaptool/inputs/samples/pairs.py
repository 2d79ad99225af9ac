"""Sibling folders whose files pair up by name, such as images/ and masks/. Each that --field names is a field."""

from __future__ import annotations

import functools
import itertools
import os
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from mmaptool.errors import InputError
from mmaptool.files import fs
from mmaptool.inputs.finding import folders_of, shared_start
from mmaptool.inputs.reader import Input
from mmaptool.inputs.samples.folders import Folder, folder_of
from mmaptool.schema.picks import mentioned
from mmaptool.store.compact import NameIndex, compact, in_sorted_order
from mmaptool.units import format_count


class Pair(NamedTuple):
    """A Pair is the files that make one row, such as images/1.jpg and masks/1.png. There may be more than two."""

    files: Mapping[str, Input]  # by field, which is the name of their folder
    folder: Folder  # the folder that they are in, less that name
    damage: InputError | None  # set if a file is missing, or if two could fill one field


class _File(NamedTuple):
    """A _File is an input in a paired folder. Sorting brings the files of each pair together."""

    folder: Folder  # less the name of its field
    stem: str
    field_index: int
    input_index: int
    item: Input


class Pairing:
    """A Pairing holds all the pairs of a conversion. `names` are the fields, with masks last."""

    def __init__(self, names: Sequence[str], pairs: Sequence[Pair]) -> None:
        self.names, self._pairs = names, pairs
        self._pair_indexes = NameIndex(next(iter(pair.files.values())).path for pair in pairs)

    def pair(self, item: Input) -> Pair | None:
        """Return the pair whose first file this is, or None."""
        return next((self._pairs[place] for place in self._pair_indexes.places(item.path)), None)

    def leader(self, item: Input) -> Input | None:
        """Return the first file of the pair that this file is in, or None if it is in none."""
        place = self._file_indexes.first(item.path)
        return None if place is None else self._leaders[place]

    @functools.cached_property
    def _file_indexes(self) -> NameIndex:
        return NameIndex(item.path for pair in self._pairs for item in pair.files.values())

    @functools.cached_property
    def _leaders(self) -> Sequence[Input]:
        return compact(next(iter(pair.files.values())) for pair in self._pairs for _ in pair.files)

    @classmethod
    def of(cls, inputs: Sequence[Input], arguments: Sequence[str], noun: str) -> Pairing | None:
        """Pair up files by name across the folders that --field names, such as images/1.jpg with masks/1.png.

        Return None if the `arguments` name no such folders. `noun` is the field that a file has by itself, such as
        `image`, and asking for that is no request for pairs.
        """
        if not arguments:
            return None
        folders = compact(map(folder_of, folders_of(inputs)))
        asked = mentioned(arguments)
        shared_depth = len(shared_start(folders))
        asked_folders = {name for folder in folders for name in folder[shared_depth:] if name in asked}
        names = [name for name in asked if name in asked_folders]
        if names in ([], [noun], ["label"]) or (noun in asked and noun not in asked_folders):
            return None
        names.sort(key=lambda name: any(argument.endswith(f"{name}:mask") for argument in arguments))
        files = compact(_files_in_named_folders(inputs, names, shared_depth))
        if not any(len(group) >= len(names) for group in _group_by_stem(files)):
            files = _without_shared_endings(files, len(names))
        pairs = in_sorted_order((group[0].input_index, _make_pair(group, names)) for group in _group_by_stem(files))
        return cls(names, compact(pair for _, pair in pairs))


def _files_in_named_folders(inputs: Iterable[Input], names: Sequence[str], shared_depth: int) -> Iterator[_File]:
    """Yield the inputs that lie in one of the folders to be paired, such as images/ and masks/, with what pairs them.

    That is their stem and the rest of their path. The other inputs are left out, with a warning.
    """
    other_count, example = 0, None
    for input_index, item in enumerate(inputs):
        folder = folder_of(fs.parent(item.path))
        depth = next((depth for depth in range(shared_depth, len(folder)) if folder[depth] in names), None)
        if depth is None:
            other_count += 1
            example = example or item.path
        else:
            stem = os.path.splitext(fs.name(item.path))[0]
            yield _File(folder[:depth] + folder[depth + 1 :], stem, names.index(folder[depth]), input_index, item)
    if other_count:
        message = f"{format_count(other_count, 'file')} of other folders left out, such as {example}"
        warnings.warn(message, stacklevel=1)


def _group_by_stem(files: Iterable[_File]) -> Iterator[list[_File]]:
    groups = itertools.groupby(in_sorted_order(files), lambda file: (file.folder, file.stem))
    return (list(group) for _, group in groups)


def _without_shared_endings(files: Sequence[_File], field_count: int) -> Sequence[_File]:
    """Remove from each stem the ending that all stems of its field have, so that 1.jpg goes with 1_mask.png."""
    endings = [_shared_ending(file.stem for file in files if file.field_index == index) for index in range(field_count)]
    return compact(file._replace(stem=file.stem.removesuffix(endings[file.field_index])) for file in files)


def _shared_ending(stems: Iterable[str]) -> str:
    """Return the whole words that all these stems end in, with their separator, such as `_mask`.

    Without it, 1_mask.png pairs with 1.jpg.
    """
    common_suffix = "".join(reversed(shared_start(stem[::-1] for stem in stems)))
    words = re.search(r"[-_. ][A-Za-z].*", common_suffix)
    return words[0] if words else ""


def _make_pair(group: Sequence[_File], names: Sequence[str]) -> Pair:
    """Make one sample of the files that share a name across folders, such as an image and its mask.

    It carries an error unless each of the folders `names` has exactly one such file.
    """
    files: dict[str, Input] = {}
    damage = None
    for file in group:
        name = names[file.field_index]
        if name in files:
            cause = f"{files[name].path}: {file.item.path} has the same name, so it is not known which one to pair"
            damage = InputError(cause, "keep one of them, or leave out both with --skip-bad")
        else:
            files[name] = file.item
    missing = [name for name in names if name not in files]
    if missing:
        cause = f"{group[0].item.path}: {missing[0]}/ has no file of this name"
        damage = InputError(cause, "add it, or leave out such files with --skip-bad")
    return Pair(files, group[0].folder, damage)
