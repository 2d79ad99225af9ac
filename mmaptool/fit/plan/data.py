"""The size and shape of the data, from the options or from files' headers."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from mmaptool.errors import DamagedError, InputError, UsageError
from mmaptool.files import fs
from mmaptool.fit.plan.workload import Data, Layout, check_count
from mmaptool.units import format_count, parse_dtype, parse_shape

if TYPE_CHECKING:
    from mmaptool.inputs.describe import Summary
    from mmaptool.inputs.options import ReadOptions
    from mmaptool.reading.dataset import Dataset
    from mmaptool.store.schema import FieldSpec

GREATEST_SIZE = 2**63


def from_shape(shape: str | int | Iterable[int], dtype: Any, files: int) -> Data:
    dimensions, (itemsize, loaded) = parse_shape(shape), _itemsizes(dtype)
    files = check_count("files", files, 1)
    size = math.prod(dimensions) * itemsize
    if not dimensions or size >= GREATEST_SIZE:
        raise UsageError(f"no array can have the shape {shape!r}", "give the rows first, like --shape 1e6,128")
    values = math.prod(dimensions[1:])
    return Data(dimensions[0], size, (values * itemsize,), files, -(-size // files), loaded_parts=(values * loaded,))


def _itemsizes(dtype: Any) -> tuple[int, int]:
    """As stored, and as the loader hands it out. The usual names say both, which saves importing numpy."""
    usual = re.fullmatch(r"(?:uint(?=8)|int|float(?!8)|fp(?!8))(8|16|32|64)", dtype) if isinstance(dtype, str) else None
    if usual:
        return int(usual[1]) // 8, int(usual[1]) // 8
    from mmaptool.reading.sizing import tensor_dtype
    from mmaptool.store.schema import FieldSpec

    stored = parse_dtype(dtype)
    return stored.itemsize, tensor_dtype(FieldSpec("data", "fixed", stored, ())).itemsize


def from_paths(
    paths: Sequence[str | os.PathLike[str]], options: ReadOptions, layout: Layout, *, rows_are_samples: bool
) -> Data:
    from mmaptool.inputs.describe import describe

    summary = describe(paths, options)
    if unlike := summary.details.get("first_of_those"):
        cause = f"{unlike} has other fields or shapes than the files before it"
        raise InputError(cause, "give the size with --shape, --dtype and --files, or plan each kind of file apart")
    if summary.format != "dataset" and (url := next(filter(fs.is_url, paths), None)):
        raise UsageError(f"{url} is remote, and only a dataset can be read from there", "`mmaptool convert` it first")
    in_place = all(item.format.reader.maps_in_place and item.format.name != "npz" for item in summary.inputs)
    variable = [spec for spec in summary.fields if spec.kind != "fixed"]
    convert_first = "run `mmaptool convert` and plan its output, or give the size with --shape and --dtype"
    if summary.rows is None or (variable and not in_place):
        raise InputError(
            f"the header of {summary.format} does not tell how large its rows are in memory", convert_first
        )
    if layout.home == "files" and not in_place:
        cause = f"{summary.format} cannot be mapped, so the {layout.name} layout does not apply to it"
        raise InputError(cause, "run `mmaptool convert` and plan its output, or plan --layout ram")
    size = summary.rows * sum(spec.row_bytes for spec in summary.fields if spec.kind == "fixed")
    average = -(-max(summary.bytes - size, 0) // max(summary.rows * len(variable), 1))
    damage = _damage(summary, options) if in_place else None
    is_padded = rows_are_samples and not damage and any(spec.kind == "ragged" for spec in variable)
    longest = _longest_rows(paths) if is_padded else {}
    sizes = [_row_bytes(spec, longest.get(spec.name), average) for spec in summary.fields]
    parts, loaded = tuple(stored for stored, _ in sizes), tuple(loaded for _, loaded in sizes)
    size = max(size, summary.bytes) if variable else size
    if not in_place:
        note = f"{summary.format} is counted as the arrays that it holds; mapping them needs `mmaptool convert` first"
        return Data(summary.rows, size, parts, 1, size, notes=(note,), loaded_parts=loaded)
    notes: tuple[str, ...] = ()
    if variable and rows_are_samples:
        sample = (
            "a batch is taken to be padded to the longest" if is_padded else "a sample is taken to be an average one"
        )
        notes = (f"rows vary in length, and {sample}; --sample-size sets a sample's size",)
    files = [file for file in summary.files if file.size]
    return Data(
        summary.rows,
        size,
        parts,
        max(len(files), 1),
        max((file.size for file in files), default=0),
        paths=tuple(file.path if fs.is_url(file.path) else os.path.abspath(file.path) for file in files),
        notes=notes,
        damage=damage,
        loaded_parts=loaded,
        stored=summary.bytes,
        largest_shard=_largest_shard(summary),
    )


def _largest_shard(summary: Summary) -> int:
    """A dataset lists its files shard by shard."""
    each = max(1, len(summary.files) // summary.shards)
    sizes = [file.size for file in summary.files]
    return max((sum(sizes[first : first + each]) for first in range(0, len(sizes), each)), default=0)


def _longest_rows(paths: Sequence[str | os.PathLike[str]]) -> dict[str, int]:
    """For each ragged field, the bytes that the loader makes of a row padded to the longest. It reads their index."""
    from mmaptool.files.locks import scratch_folder
    from mmaptool.reading import opening
    from mmaptool.reading.sizing import padded_row_bytes

    def longest(dataset: Dataset) -> dict[str, int]:
        return {name: padded_row_bytes(each._reader) for name, each in dataset.fields.items() if each.kind == "ragged"}

    if not any(map(fs.is_url, paths)):
        return longest(opening.open(paths))
    with scratch_folder() as cache:  # only the files of the index are fetched
        found = [longest(opening.open(path, cache=cache, cache_size=GREATEST_SIZE)) for path in paths]
    return {name: max(each.get(name, 0) for each in found) for name in found[0]}


def _row_bytes(spec: FieldSpec, longest: int | None, average: int) -> tuple[int, int]:
    """As stored, and as the loader hands it out."""
    from mmaptool.reading.sizing import tensor_dtype

    if spec.kind in ("text", "bytes"):
        return average, average
    stored, loaded = spec.dtype.itemsize, tensor_dtype(spec).itemsize
    values = math.prod(spec.fixed_shape) if spec.kind == "fixed" else (longest or 0) // loaded or average // stored
    return values * stored, values * loaded


def _damage(summary: Summary, options: ReadOptions) -> str | None:
    from mmaptool.inputs.reader import reader_for

    for file in summary.files:
        if (found := fs.size(file.path) if fs.is_file(file.path) else 0) < file.size:
            return f"{file.path} lacks {format_count(file.size - found, 'byte')} of its {file.size:,}"
    try:
        for item in summary.inputs:
            if item.format.name != "dataset":
                reader_for(item, options).locate(item)
    except DamagedError as error:
        return error.cause
    return None
