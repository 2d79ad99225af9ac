"""Splits that are not runs of rows: those that the inputs' names give, and those that keep groups of rows together."""

from __future__ import annotations

import functools
import itertools
import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from mmaptool.errors import UsageError
from mmaptool.files import fs
from mmaptool.inputs.finding import folders_of, shared_start
from mmaptool.inputs.reader import Input
from mmaptool.inputs.source import Part, Source, Step, Task
from mmaptool.schema.groups import splits_of
from mmaptool.schema.picks import GROUP
from mmaptool.schema.rows import Batch
from mmaptool.store.columns import count_rows, select_rows
from mmaptool.store.compact import compact
from mmaptool.store.manifest import datasets_in

_SPLIT = re.compile(
    r"(?<![a-z])(train(?:ing)?|test(?:ing)?|val(?:id(?:ation)?)?|dev|eval(?:uation)?)(?![a-z])", re.IGNORECASE
)
_STEMS = ("train", "test", "val", "dev")  # much quicker to look for


def _named_splits(inputs: Sequence[Input]) -> Sequence[str | None]:
    """What each input's name says. The folders that they all lie in count only if nothing else does."""
    shared = shared_start(fs.parts(fs.absolute(folder)) for folder in folders_of(inputs))

    @functools.lru_cache
    def of_folder(folder: str) -> str | None:
        return next(filter(None, map(split_named, fs.parts(fs.absolute(folder))[len(shared) :])), None)

    found = compact(of_folder(fs.parent(item.path)) or split_named(fs.name(item.path)) for item in inputs)
    if any(found):
        return found
    named = fs.parts(fs.absolute(inputs[0].root or fs.parent(inputs[0].path)))
    return compact(itertools.repeat(next(filter(None, map(split_named, shared[len(named) - 1 :])), None), len(inputs)))


def split_named(name: str) -> str | None:
    """`train` for train2017 and en_train-0000.parquet. `train_test.csv` is in neither."""
    found = {match.lower() for match in _SPLIT.findall(name)}
    return sys.intern(found.pop()) if len(found) == 1 else None


def with_named_splits(inputs: Sequence[Input]) -> Sequence[Input]:
    """For --split auto. A saved Hugging Face dataset of several splits gives an input for each."""
    inputs = compact(each for item in inputs for each in _saved_splits(item))
    named = _named_splits(inputs)
    for item, split in zip(inputs, named, strict=True):
        if not (split or item.error):
            raise UsageError(
                f"the name of {item.path} gives no split, such as train, val or test",
                "leave it out with a pattern, or give shares, such as --split train=0.9,val=0.1",
            )
    first = next(filter(None, named), "train")
    return compact(replace(item, split=split or first) for item, split in zip(inputs, named, strict=True))


def _saved_splits(item: Input) -> list[Input]:
    if item.format.name != "arrow" or not fs.is_file(fs.join(item.path, "dataset_dict.json")):
        return [item]
    return [replace(item, path=fs.parent(state), root=item.path) for state in fs.glob("*/state.json", item.path)]


def warn_of_merged_splits(inputs: Sequence[Input]) -> None:
    may_be_named = any(word in path for path in (item.path.lower() for item in inputs) for word in _STEMS)
    names = dict.fromkeys(filter(None, _named_splits(inputs) if may_be_named else ()))
    if len(names) > 1:
        warnings.warn(
            f"the inputs are named {' and '.join(names)}, and are merged; --split auto keeps them apart", stacklevel=1
        )


def split_names(inputs: Sequence[Input], output: str, *, append: bool) -> list[str]:
    """An append may have nothing for some of the splits that are there."""
    return list(dict.fromkeys(itertools.chain((item.split for item in inputs), datasets_in(output) if append else ())))


class OneSplit(Step):
    """Those rows of a settled source whose groups fall in one split."""

    def __init__(self, inner: Source, shares: Sequence[str], place: int) -> None:
        super().__init__(inner, inner.options)
        self.fields = tuple(spec for spec in inner.fields if spec.name != GROUP)
        self.job_memory, self._shares, self._place = inner.job_memory, shares, place

    @staticmethod
    def parts(inner: Sequence[Part]) -> list[Part]:
        return [Part(part.paths, part.size, None, part) for part in inner]

    def tasks(self, part: Part) -> Iterator[Task]:
        return (Task(functools.partial(self._run, task), task.size) for task in self.inner.tasks(part.detail))

    def _run(self, task: Task) -> Batch:
        batch = task.run()
        if not count_rows(batch.columns):
            return batch
        columns = dict(batch.columns)
        kept = np.flatnonzero(splits_of(np.asarray(columns.pop(GROUP)), self._shares) == self._place)
        return Batch(select_rows(columns, kept), lambda row: batch.locate(int(kept[row])))
