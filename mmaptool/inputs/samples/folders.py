"""The labels that files get from the folders that they are sorted into."""

from __future__ import annotations

import bisect
import functools
import itertools
import operator
import os
import re
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence, Set
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from mmaptool.files import fs
from mmaptool.inputs.samples.mask import MASK_NAME
from mmaptool.inputs.splits import split_named
from mmaptool.schema import Model
from mmaptool.schema.rows import Value
from mmaptool.store.compact import compact, in_sorted_order

Folder: TypeAlias = tuple[str, ...]
Place: TypeAlias = tuple[str | None, str]  # the root that a file was found under, and its parent

LABEL = "label"
_IMAGE_NAME = re.compile(r"image|img|photo|frame|input|rgb", re.IGNORECASE)


@dataclass(frozen=True)
class Classes:
    """Numbered in plain sorted order, as torchvision's ImageFolder numbers them."""

    names: tuple[str, ...] = ()
    depth: int = 0  # of the folder that is named after the class

    @classmethod
    def of(cls, folders: Collection[Folder], model: Model | None) -> Classes:
        """The class is the first folder by which files differ, not counting splits such as train and test."""
        known = next((spec.categories for spec in (model.fields if model else ()) if spec.name == LABEL), None)
        depth = _known_depth(folders, set(known or ()), _class_depth(folders))
        if depth is None:
            return cls()
        if any(len(folder) <= depth for folder in folders):
            warnings.warn("some files lie beside the class folders, so there is no label field", stacklevel=1)
            return cls()
        return cls(tuple(_distinct(_class_name(folder, depth) for folder in folders)), depth)

    def label(self, folder: Folder) -> int:
        return bisect.bisect_left(self.names, _class_name(folder, self.depth))

    def members(self, folder: Folder) -> dict[str, Value]:
        return {LABEL: np.array(self.label(folder), np.int64)} if self.names else {}

    def categories(self) -> dict[str, tuple[str, ...]]:
        return {LABEL: self.names} if self.names else {}


def _distinct(items: Iterable[Any]) -> Iterator[Any]:
    """Sorted."""
    return (item for item, _ in itertools.groupby(in_sorted_order(items)))


def _class_name(folder: Folder, depth: int) -> str:
    """A name that is not UTF-8 could not be written to the manifest."""
    return folder[depth].encode(errors="backslashreplace").decode()


def _class_depth(folders: Collection[Folder]) -> int | None:
    for depth in range(max(map(len, folders), default=0)):
        names = set[str]()
        for name in (folder[depth] if len(folder) > depth else "" for folder in folders):
            if name not in names and len(names := names | {name}) > 1 and not _are_splits(names):
                return depth
    return None


def _are_splits(names: Collection[str]) -> bool:
    """train2017 and val2017 are, but train_cats and train_dogs are classes."""
    splits = {name: split_named(name) for name in names}
    is_plain = all(name.lower() == split for name, split in splits.items())
    return is_plain or (None not in splits.values() and len(set(splits.values())) == len(names))


def _known_depth(folders: Collection[Folder], known: Set[str], found: int | None) -> int | None:
    """Files of a single class do not differ by it, so it is told by its name, if that is one of a model's."""
    if found is not None and any(folder[found] in known for folder in folders if len(folder) > found):
        return found
    depths = range(min(map(len, folders), default=0))
    return max((depth for depth in depths if all(folder[depth] in known for folder in folders)), default=found)


def folder_of(path: str) -> Folder:
    """The names that lead to it, from wherever it is named."""
    return _names_in(path if fs.is_url(path) or os.path.isabs(path) else os.path.join(os.getcwd(), path))


@functools.lru_cache
def _names_in(path: str) -> Folder:
    names: list[str] = []
    for name in fs.parts(fs.absolute(path)):
        names = names[:-1] if name == os.pardir else [*names, name]
    return tuple(names)


def class_folders(places: Sequence[Place]) -> Callable[[Place], Folder]:
    """Gives the folders to find a class in. Arguments that have subfolders in common are each a set of classes."""
    if all(map(_below_root, places)):
        subfolders = _distinct((_below_root(place)[0], place[0]) for place in places)
        roots = compact(sum(1 for _ in own) for _, own in itertools.groupby(subfolders, operator.itemgetter(0)))
        if len(roots) > 1 and max(roots) > 1:
            return _below_root
    return _whole


def _whole(place: Place) -> Folder:
    return folder_of(place[1])


def _below_root(place: Place) -> Folder:
    return _whole(place)[len(folder_of(place[0])) :] if place[0] else ()


def warn_of_pairs(folders: Iterable[Folder], first_step: str = "") -> None:
    """If two sibling folders are named like images and their masks."""
    suspects = in_sorted_order(
        (folder[:depth], name, is_mask)
        for folder in folders
        for depth, name in enumerate(folder)
        if (is_mask := bool(MASK_NAME.search(name))) or _IMAGE_NAME.search(name)
    )
    for _, siblings in itertools.groupby(suspects, operator.itemgetter(0)):
        first: dict[bool, str] = {}
        for _, name, is_mask in siblings:
            first.setdefault(is_mask, name)
        if (images := first.get(False)) and (masks := first.get(True)):
            warnings.warn(
                f"the files of {images}/ and {masks}/ become separate rows, as those of classes do; to pair "
                f"them by name, {first_step}give --field {images} --field {masks}:mask",
                stacklevel=1,
            )
            return
