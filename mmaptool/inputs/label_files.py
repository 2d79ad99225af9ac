"""Telling the tables that label images or recordings from the inputs that they were found among."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace

from mmaptool.errors import UsageError
from mmaptool.files import fs
from mmaptool.inputs.options import ReadOptions
from mmaptool.inputs.reader import Input
from mmaptool.store.compact import compact

_METADATA_NAMES = ("metadata.csv", "metadata.jsonl", "metadata.parquet")  # as Hugging Face's folders have them


def attach_labels(inputs: Sequence[Input], options: ReadOptions) -> Sequence[Input]:
    """The inputs without such tables. Unless there is --labels, each file gets the nearest metadata above it."""
    labelled = ("image", "audio", *(("tar", "zip") if options.labels else ()))
    if not any(item.format.name in labelled for item in inputs):
        if options.labels:
            raise UsageError(f"--labels is for images and audio, and {inputs[0].path} is neither", "leave it out")
        return inputs
    if options.labels and not fs.is_file(options.labels):
        raise UsageError(f"--labels {options.labels} is not a file", "check the path")
    tables = {item.path for item in inputs if fs.name(item.path) in _METADATA_NAMES}
    if options.labels:
        size, given = fs.size(options.labels), fs.resolve(options.labels)
        tables |= {item.path for item in inputs if item.size == size and fs.resolve(item.path) == given}
    rest = compact(item for item in inputs if item.path not in tables) if tables else inputs
    if options.labels or not tables or not rest:
        return rest or inputs
    by_folder: dict[str, str] = {}
    for path in sorted(tables):
        if (other := by_folder.setdefault(fs.absolute(fs.parent(path)), path)) != path:
            raise UsageError(f"both {other} and {path} could hold the labels", "name one of them with --labels")

    @functools.lru_cache
    def nearest(folder: str) -> str:
        """A file under none is still to have a row, so that it is not left without its labels in silence."""
        above = fs.parent(folder)
        return by_folder.get(folder) or (min(tables) if above == folder else nearest(above))

    return compact(replace(item, metadata=nearest(fs.absolute(fs.parent(item.path)))) for item in rest)
