"""The labels that files get from the folders that they are sorted into."""

from __future__ import annotations

import bisect
import functools
import itertools
import operator
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence, Set
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from mmaptool.errors import InputError, UsageError
from mmaptool.files import fs
from mmaptool.inputs.options import ReadOptions
from mmaptool.inputs.reader import Pending
from mmaptool.inputs.samples.mask import MASK_NAME
from mmaptool.inputs.split_names import split_named
from mmaptool.schema import Model
from mmaptool.schema.rows import Value
from mmaptool.shell import quoted
from mmaptool.store.compact import compact, in_sorted_order

Folder: TypeAlias = tuple[str, ...]
Place: TypeAlias = tuple[str | None, str]  # the root that a file was found under, and its parent
Unseen: TypeAlias = Callable[[int], Collection[str]]  # gives the classes at a depth that no input is of

LABEL = "label"
_MOST_PAIRED_FOLDERS = 8  # A longer list that has both `photocopier` and `mask` is one of classes.
_IMAGE_NAME = re.compile(r"image|img|photo|frame|input|rgb", re.IGNORECASE)


@dataclass(frozen=True)
class Classes:
    """Classes are the names of the class folders, numbered in sorted order as in torchvision's ImageFolder."""

    names: tuple[str, ...] = ()
    depth: int = 0  # the index, in a file's folder, of the name that is its class

    @classmethod
    def of(cls, folders: Collection[Folder], model: Model | None, unseen: Unseen = lambda depth: ()) -> Classes:
        """Find the class names of files that are sorted into folders, as in train/cat/1.jpg, or none if they are not.

        A class is the first folder by which files differ, not counting splits such as train and test. With --like, the
        `model` dataset's classes help to find it. Otherwise `unseen` adds the classes that have no file here, so that
        the codes are the same in every split.
        """
        known = _classes_of(model)
        depth = _depth_of_known_classes(folders, set(known), _class_depth(folders))
        if depth is None:  # The files may all be of one class, among others that have none.
            depths = () if model else range(max(map(len, folders), default=0))
            depth = next((depth for depth in depths if unseen(depth)), None)
        if depth is None:
            return cls()
        seen = (folder[depth] for folder in folders if len(folder) > depth)
        names = itertools.chain(seen, () if known else unseen(depth))
        return cls(tuple(_sorted_distinct(map(_printable, names))), depth)

    def name(self, folder: Folder) -> str:
        """Return the name of the class of a file in this folder, or "" if it lies beside the class folders."""
        return _printable(folder[self.depth]) if len(folder) > self.depth else ""

    def label(self, folder: Folder) -> int:
        """Return the number of the class of a file in this folder, or -1 if it has none."""
        name = self.name(folder)
        return bisect.bisect_left(self.names, name) if name else -1

    def members(self, folder: Folder, where: str) -> dict[str, Value | Pending]:
        """Return the `label` of a file in this folder, to be added to its sample, or nothing if there are no classes.

        A file outside the class folders gets an error that is raised only if the label is used.
        """
        if not self.names:
            return {}
        label = self.label(folder)
        if label < 0:
            cause = f"{where}: it lies beside the class folders, so it has no label"
            hint = f"leave out such files with --skip-bad, or take all the files and no labels with --drop {LABEL}"
            return {LABEL: Pending.refused(InputError(cause, hint))}
        return {LABEL: np.array(label, np.int64)}

    def categories(self) -> dict[str, tuple[str, ...]]:
        return {LABEL: self.names} if self.names else {}


def _sorted_distinct(items: Iterable[Any]) -> Iterator[Any]:
    return (item for item, _ in itertools.groupby(in_sorted_order(items)))


def _classes_of(model: Model | None) -> tuple[str, ...]:
    return next((spec.categories or () for spec in (model.fields if model else ()) if spec.name == LABEL), ())


def _printable(name: str) -> str:
    """Return a folder's name with bytes that are not UTF-8 escaped for the manifest."""
    return name.encode(errors="backslashreplace").decode()


def _class_depth(folders: Collection[Folder]) -> int | None:
    """Return which level of the folders holds the class names: the first at which they differ, or None.

    A level of splits, such as train and test, does not count.
    """
    for depth in range(max(map(len, folders), default=0)):
        names: set[str] = set()
        for folder in folders:
            if len(folder) <= depth or folder[depth] in names:
                continue
            names.add(folder[depth])
            if len(names) > 1 and not are_splits(names):
                return depth
    return None


def are_splits(names: Collection[str]) -> bool:
    """Return whether these folders name splits. train2017 and val2017 do, but train_cats and train_dogs are classes."""
    splits = {name: split_named(name) for name in names}
    if all(name.lower() == split for name, split in splits.items()):
        return True
    return None not in splits.values() and len(set(splits.values())) == len(names)


def _depth_of_known_classes(folders: Collection[Folder], known: Set[str], found: int | None) -> int | None:
    """Return which level of the folders has the `known` class names of an existing dataset, or else `found`.

    Files that are all of one class do not differ by it, so only its name can show which folder is the class.
    """
    if found is not None and any(folder[found] in known for folder in folders if len(folder) > found):
        return found
    depths = range(min(map(len, folders), default=0))
    return max((depth for depth in depths if all(folder[depth] in known for folder in folders)), default=found)


def folder_of(path: str) -> Folder:
    """Return the names in a folder's absolute path."""
    return _names_in(path if os.path.isabs(path) else fs.absolute(path))


@functools.lru_cache
def _names_in(path: str) -> Folder:
    """Split a path into the names of its folders from the root, with each `..` applied, so that paths compare."""
    names: list[str] = []
    for name in fs.parts(fs.absolute(path)):
        if name != os.pardir:
            names.append(name)
        elif names:
            names.pop()
    return tuple(names)


def class_folders(places: Sequence[Place]) -> Callable[[Place], Folder]:
    """Return a function that gives the part of a file's folder in which its class is to be looked for.

    That is usually the whole path. But if several roots have subfolders of one name, as in a/cat and b/cat, the roots
    are no classes, and only what lies below them counts.
    """
    if not all(root for root, _ in places):
        return _whole_path
    subfolders_and_roots = _sorted_distinct((below_root(place)[0], place[0]) for place in places if below_root(place))
    by_subfolder = itertools.groupby(subfolders_and_roots, operator.itemgetter(0))
    root_counts = compact(sum(1 for _ in roots) for _, roots in by_subfolder)
    return below_root if len(root_counts) > 1 and max(root_counts) > 1 else _whole_path


def _whole_path(place: Place) -> Folder:
    _, parent = place
    return folder_of(parent)


def below_root(place: Place) -> Folder:
    """Return the folders between a file and the root that it was found under. A file named by itself has none."""
    root, parent = place
    return folder_of(parent)[len(folder_of(root)) :] if root else ()


def refuse_pairs(folders: Collection[Folder], options: ReadOptions, first_step: str = "") -> None:
    """Raise if two sibling folders are named like images and their masks, and no option says that they are classes.

    `first_step` starts the advice, such as "unpack the archive and ".
    """
    if options.field or _classes_of(options.model):
        return
    candidates = in_sorted_order(_named_like_images_or_masks(folders))
    for parent, siblings in itertools.groupby(candidates, operator.itemgetter(0)):
        images = masks = None
        for _, name, is_mask in siblings:
            if is_mask:
                masks = masks or name
            else:
                images = images or name
        if images and masks and _count_subfolders(parent, folders) <= _MOST_PAIRED_FOLDERS:
            as_pairs = quoted("--field", images, "--field", f"{masks}:mask")
            raise UsageError(
                f"the folders {images!r} and {masks!r} could hold images with their masks, or two classes",
                f"to pair their files by name, {first_step}give {as_pairs}; "
                f"for classes, give --field image --field {LABEL}",
            )


def _count_subfolders(parent: Folder, folders: Iterable[Folder]) -> int:
    depth = len(parent)
    return len({folder[depth] for folder in folders if len(folder) > depth and folder[:depth] == parent})


def _named_like_images_or_masks(folders: Iterable[Folder]) -> Iterator[tuple[Folder, str, bool]]:
    """Yield each folder at any depth with a name like `images` or `masks`, which may be a pair and not two classes.

    It comes as its parent, its name, and whether it is named like masks.
    """
    for folder in folders:
        for depth, name in enumerate(folder):
            is_mask = bool(MASK_NAME.search(name))
            if is_mask or _IMAGE_NAME.search(name):
                yield folder[:depth], name, is_mask
