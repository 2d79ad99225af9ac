"""Sibling folders whose files pair up by name, such as images/ and masks/. Each that --field names is a field."""

from __future__ import annotations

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
    files: Mapping[str, Input]  # by the name of their folder
    folder: Folder  # that they are in, but for that name
    damage: InputError | None


class _File(NamedTuple):
    """Sorted, those of a pair come together."""

    folder: Folder
    stem: str
    side: int  # the place of its folder's name among those of the fields
    place: int  # among the inputs
    item: Input


class Pairing:
    def __init__(self, names: Sequence[str], pairs: Sequence[Pair]) -> None:
        self.names, self._pairs = names, pairs
        self._places = NameIndex(next(iter(pair.files.values())).path for pair in pairs)

    def pair(self, item: Input) -> Pair | None:
        """The one that this is the first file of."""
        return next((self._pairs[place] for place in self._places.places(item.path)), None)

    @classmethod
    def of(cls, inputs: Sequence[Input], arguments: Sequence[str], noun: str) -> Pairing | None:
        """If --field names folders, and not the fields that the files have on their own, such as `noun`."""
        if not arguments:
            return None
        folders, asked = compact(map(folder_of, folders_of(inputs))), mentioned(arguments)
        shared = len(shared_start(folders))
        known = {name for folder in folders for name in folder[shared:] if name in asked}
        names = [name for name in asked if name in known]
        if names in ([], [noun], ["label"]) or (noun in asked and noun not in known):
            return None
        names.sort(key=lambda name: any(each.endswith(f"{name}:mask") for each in arguments))
        files = compact(_files(inputs, names, shared))
        if not any(len(group) >= len(names) for group in _groups(files)):
            # What all the names in a folder end in does not count, so that 1.jpg goes with 1_mask.png.
            endings = [_shared_ending(each.stem for each in files if each.side == side) for side in range(len(names))]
            files = compact(each._replace(stem=each.stem.removesuffix(endings[each.side])) for each in files)
        pairs = in_sorted_order((group[0].place, _pair(group, names)) for group in _groups(files))
        return cls(names, compact(pair for _, pair in pairs))


def _files(inputs: Iterable[Input], names: Sequence[str], shared: int) -> Iterator[_File]:
    others, example = 0, None
    for place, item in enumerate(inputs):
        folder = folder_of(fs.parent(item.path))
        if (depth := next((each for each in range(shared, len(folder)) if folder[each] in names), None)) is None:
            others, example = others + 1, example or item.path
        else:
            stem = os.path.splitext(fs.name(item.path))[0]
            yield _File(folder[:depth] + folder[depth + 1 :], stem, names.index(folder[depth]), place, item)
    if others:
        warnings.warn(f"{format_count(others, 'file')} of other folders left out, such as {example}", stacklevel=1)


def _groups(files: Iterable[_File]) -> Iterator[list[_File]]:
    return (list(group) for _, group in itertools.groupby(in_sorted_order(files), lambda each: each[:2]))


def _shared_ending(stems: Iterable[str]) -> str:
    word = re.search(r"[-_. ][A-Za-z].*", "".join(reversed(shared_start(stem[::-1] for stem in stems))))
    return word[0] if word else ""


def _pair(group: Sequence[_File], names: Sequence[str]) -> Pair:
    files: dict[str, Input] = {}
    damage = None
    for name, item in ((names[each.side], each.item) for each in group):
        if files.setdefault(name, item) is not item:
            cause = f"{files[name].path}: {item.path} has the same name, so it is not known which one to pair"
            damage = InputError(cause, "keep one of them, or leave out both with --skip-bad")
    if missing := [name for name in names if name not in files]:
        cause = f"{group[0].item.path}: {missing[0]}/ has no file of this name"
        damage = InputError(cause, "add it, or leave out such files with --skip-bad")
    return Pair(files, group[0].folder, damage)
