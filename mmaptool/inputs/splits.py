"""The splits that the inputs' own names give, for `--split auto`, and the order in which classes are split."""

from __future__ import annotations

import bisect
import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from mmaptool.errors import UsageError
from mmaptool.files import fs
from mmaptool.inputs.finding import folders_of, shared_start
from mmaptool.inputs.label_files import LABELLED_FORMATS
from mmaptool.inputs.reader import Input
from mmaptool.inputs.split_names import SPLIT_WORD, split_named
from mmaptool.store.compact import compact, in_sorted_order
from mmaptool.store.manifest import datasets_in

_STEMS = ("train", "test", "val", "dev")  # much quicker to look for


def named_splits(inputs: Sequence[Input]) -> Sequence[str | None]:
    """Return the split, such as train or val, that each input's folder or file name gives, or None for each with none.

    Folders that all the inputs share cannot tell them apart, so those count only if nothing else does.
    """
    shared = shared_start(fs.parts(fs.absolute(folder)) for folder in folders_of(inputs))

    @functools.lru_cache
    def split_of_folder(folder: str) -> str | None:
        return _first_split_in(fs.parts(fs.absolute(folder))[len(shared) :])

    found = compact(split_of_folder(fs.parent(item.path)) or split_named(fs.name(item.path)) for item in inputs)
    if any(found):
        return found
    # The folders above the one that the user named say nothing of the data.
    named_folder = fs.parts(fs.absolute(inputs[0].root or fs.parent(inputs[0].path)))
    return compact(itertools.repeat(_first_split_in(shared[len(named_folder) - 1 :]), len(inputs)))


def _first_split_in(names: Sequence[str]) -> str | None:
    return next(filter(None, map(split_named, names)), None)


def with_named_splits(inputs: Sequence[Input]) -> Sequence[Input]:
    """Return the inputs, each marked with the split that its path names, for --split auto. Raise if one names none.

    Inputs that have their splits already, from their tables of labels, keep those.
    """
    inputs = compact(each for item in inputs for each in _saved_splits(item))
    if all(item.split for item in inputs):
        return inputs
    named = named_splits(inputs)
    for item, split in zip(inputs, named, strict=True):
        if not (split or item.error):
            raise UsageError(
                f"the name of {item.path} gives no split, such as train, val or test",
                "leave it out with a pattern, or give shares, such as --split train=0.9,val=0.1",
            )
    first = next(filter(None, named), "train")
    return compact(replace(item, split=split or first) for item, split in zip(inputs, named, strict=True))


def _saved_splits(item: Input) -> list[Input]:
    """Return an input for each split of a saved Hugging Face dataset, and any other input as it is."""
    if item.format.name != "arrow" or not fs.is_file(fs.join(item.path, "dataset_dict.json")):
        return [item]
    return [replace(item, path=fs.parent(state), root=item.path) for state in fs.glob("*/state.json", item.path)]


def refuse_merging_splits(inputs: Sequence[Input]) -> None:
    """Raise if inputs named as different splits, such as train and val, would be merged, leaking one into the other.

    It applies only if at least half of the inputs are named so.
    """
    lower_paths = (item.path.lower() for item in inputs)
    if not any(stem in path for path in lower_paths for stem in _STEMS):
        return
    named = named_splits(inputs)
    counts = Counter(filter(None, named))
    if len(counts) < 2 or 2 * counts.total() < len(inputs) or _are_classes(inputs, named):
        return
    raise UsageError(
        f"the inputs are named {' and '.join(counts)}, and would be merged",
        "add --split auto to keep them apart, or --split none to merge them",
    )


def _are_classes(inputs: Sequence[Input], named: Sequence[str | None]) -> bool:
    """Return whether folders that seem to name splits are really classes of images, such as `train` and `test_tube`.

    Merging those is no mistake. The folders of real splits are named alike but for that one word, as `train2017` and
    `val2017` are.
    """
    splits_by_pattern = defaultdict(set)
    for item, split in zip(inputs, named, strict=True):
        if not split or item.error:
            continue
        folder = fs.name(fs.parent(item.path))
        if item.format.name not in LABELLED_FORMATS or split_named(folder) != split:
            return False
        splits_by_pattern[SPLIT_WORD.sub("", folder).lower()].add(split)
    return all(len(splits) == 1 for splits in splits_by_pattern.values())


def stratified(inputs: Sequence[Input], class_of: Callable[[Input], str], ends: Sequence[int]) -> Sequence[Input]:
    """Reorder the inputs for a stratified split, so that cutting them at `ends` gives each split a share of every
    class.

    Within a split, the files keep their order.
    """
    sizes = Counter(map(class_of, inputs))
    seen: Counter[str] = Counter()

    def by_place_in_class() -> Iterator[tuple[float, int, Input]]:
        """Yield each input with how far through its class it is, from 0 to 1. Sorting by that mixes them evenly."""
        for number, item in enumerate(inputs):
            name = class_of(item)
            yield (seen[name] + 0.5) / sizes[name], number, item
            seen[name] += 1

    interleaved = enumerate(in_sorted_order(by_place_in_class()))
    by_stretch = ((bisect.bisect_right(ends, rank), number, item) for rank, (_, number, item) in interleaved)
    return compact(item for _, _, item in in_sorted_order(by_stretch))


def split_names(inputs: Sequence[Input], output: str, *, append: bool) -> list[str]:
    """Return the names of the output's splits. An append keeps those that are there, even with no new rows."""
    return list(dict.fromkeys(itertools.chain((item.split for item in inputs), datasets_in(output) if append else ())))
