"""What tables of labels decide before any file is read: the splits of --split auto, and what --only-labelled keeps."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from mmaptool.errors import UsageError
from mmaptool.inputs.label_files import LABELLED_FORMATS
from mmaptool.inputs.options import ReadOptions
from mmaptool.inputs.reader import Input, Reader
from mmaptool.inputs.split_names import splits_of_tables
from mmaptool.inputs.splits import named_splits
from mmaptool.store.compact import compact, in_sorted_order


class Labelled(NamedTuple):
    """The inputs that are to be read, and the number of files that --only-labelled leaves out."""

    inputs: Sequence[Input]
    unlabelled_count: int = 0


def sort_by_tables(inputs: Sequence[Input], options: ReadOptions, *, by_name: bool, may_merge: bool) -> Labelled:
    """Leave out the files that no table names, for --only-labelled, and give the rest the splits of their tables.

    `by_name` is --split auto. Without it, tables such as train.tsv and test.tsv are refused unless the user `may_merge`
    them. An archive comes once for each split that it has rows of.
    """
    splits = splits_of_tables(options.labels)
    if len(splits) > 1 and not (by_name or may_merge):
        raise UsageError(
            f"the tables of labels are named {' and '.join(splits)}, and their rows would be merged",
            "add --split auto to keep them apart, or --split none to merge them",
        )
    # One table called train.csv often labels the folders train and val alike.
    has_named_paths = by_name and len(splits) == 1 and len(set(filter(None, named_splits(inputs)))) > 1
    if not by_name or has_named_paths:
        splits = []
    if not (options.only_labelled or splits):
        return Labelled(inputs)
    reader, unlabelled_count = _reader_of(inputs, options), 0

    def kept() -> Iterator[Input]:
        nonlocal unlabelled_count
        for item, files_by_split in reader.count_labelled():
            if options.only_labelled:
                unlabelled_count += files_by_split.pop(None, 0)
            if not files_by_split:
                continue
            if item.error:
                options.skip(item.error)
            yield from _in_splits(item, files_by_split, splits[0]) if splits else [item]

    # The files of each split are brought together, since they are read in runs of one split.
    ranked = ((splits.index(item.split) if splits else 0, number, item) for number, item in enumerate(kept()))
    chosen = compact(item for _, _, item in in_sorted_order(ranked))
    if not chosen:
        raise UsageError("the tables of labels name none of the input files", "check the tables, and the inputs' path")
    return Labelled(chosen, unlabelled_count)


def _reader_of(inputs: Sequence[Input], options: ReadOptions) -> Reader:
    """Return a reader that can match the tables with the inputs. Raise if there are no tables, or nothing to label."""
    if not (options.labels or any(item.metadata for item in inputs)):
        raise UsageError("--only-labelled has no effect without a table of labels", "add --labels FILE")
    first = next((item for item in inputs if item.format.name in (*LABELLED_FORMATS, "tar", "zip")), None)
    if not first:
        raise UsageError(f"--only-labelled is for images and audio, and {inputs[0].path} is neither", "leave it out")
    return first.format.reader(inputs, options)


def _in_splits(item: Input, splits: Collection[str | None], first_split: str) -> list[Input]:
    """Return an input once for each split of its files.

    A file with no row goes with the first split, where reading it reports that.
    """
    if "" in splits:
        raise UsageError(
            f"{item.path} is labelled by a table whose name gives no split, such as train, val or test",
            "rename that table, or leave it out",
        )
    return [replace(item, split=split) for split in sorted({each or first_split for each in splits})]
