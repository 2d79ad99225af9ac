"""`mmaptool inspect`: what a dataset or file holds."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mmaptool.errors import DamagedError
from mmaptool.files import fs
from mmaptool.inputs.arrays.reader import readable_members
from mmaptool.inputs.describe import Summary, describe
from mmaptool.inputs.finding import splits_in
from mmaptool.inputs.options import ReadOptions
from mmaptool.inspection.page_cache import cached_bytes
from mmaptool.schema.rows import Batch
from mmaptool.store.columns import Ragged, count_rows, widen_bfloat16
from mmaptool.store.extents import SEE_VERIFY
from mmaptool.store.schema import FieldSpec
from mmaptool.units import bfloat16

MAX_ROW_VALUES = 4096  # a longer row is given as its shape and its first values


@dataclass(frozen=True)
class Inspection:
    summary: Summary
    cached_bytes: int | None
    damage: DamagedError | None  # the first that the files' sizes show; rows are then not read
    head: Mapping[str, Sequence[Any]] | None = None  # by field
    stats: Mapping[str, Mapping[str, Any]] | None = None
    splits: Mapping[str, Inspection] | None = None  # of a folder of them, which have the `head` and `stats`

    def to_dict(self) -> dict[str, Any]:
        result = self.summary.to_dict() | {"cached_bytes": self.cached_bytes}
        asked: dict[str, Any] = {"damage": self.damage and self.damage.cause, "head": self.head, "stats": self.stats}
        asked["splits"] = self.splits and {name: each.to_dict() for name, each in self.splits.items()}
        return result | {key: value for key, value in asked.items() if value is not None}


@fs.remembering()
def inspect(paths: Sequence[str], options: ReadOptions, *, head: int = 0, stats: bool = False) -> Inspection:
    splits = {name: inspect([path], options, head=head, stats=stats) for name, path in splits_in(paths).items()}
    if splits:
        summary = describe([each.summary.inputs[0].path for each in splits.values()], options)
        damage = next((each.damage for each in splits.values() if each.damage), None)
        return Inspection(summary, cached_bytes(summary.files), damage, splits=splits)
    summary = describe(paths, options)
    result = Inspection(summary, cached_bytes(summary.files), _damage(summary, options))
    if result.damage or not (head or stats):
        return result
    from mmaptool.inspection.scan import scan
    from mmaptool.inspection.statistics import measure

    if head:
        groups = scan(summary.inputs, options, functools.partial(_first_rows, head))
        result = replace(result, head={name: rows for group in groups for name, rows in group.items()})
    if stats:
        passes = scan(summary.inputs, options, measure)
        if len(passes) == 1:  # what was guessed from a sample is now known
            result = replace(result, summary=replace(summary, fields=tuple(passes[0][0]), rows=passes[0][1]))
        result = replace(
            result, stats={name: _plain_statistics(each) for _, _, group in passes for name, each in group.items()}
        )
    return result


def _damage(summary: Summary, options: ReadOptions) -> DamagedError | None:
    try:
        for item in summary.inputs:
            for member in readable_members(item, options):
                member.check()
    except DamagedError as error:
        return error
    for path, size in summary.files if "dataset" in summary.format else ():
        if not fs.is_file(path) or fs.size(path) != size:
            return DamagedError(f"{path} is missing, or not of the size listed", SEE_VERIFY)
    return None


def _first_rows(count: int, fields: Sequence[FieldSpec], batches: Iterator[Batch]) -> dict[str, list[Any]]:
    rows: dict[str, list[Any]] = {spec.name: [] for spec in fields}
    taken, continues = 0, False
    for batch in batches:
        stop = min(count_rows(batch.columns), count - taken + continues)
        for spec in fields:
            column = batch.columns[spec.name]
            for index in range(continues, stop):
                row = column.row(index) if isinstance(column, Ragged) else column[index, ...]
                rows[spec.name].append(_plain_row(row, spec, batch.unfinished and index == len(column) - 1))
        taken, continues = taken + stop - continues, batch.unfinished
        if taken == count:
            break
    return rows


def _plain_row(row: np.ndarray[Any, Any], spec: FieldSpec, unfinished: bool) -> Any:
    if math.prod(filter(None, row.shape)) > MAX_ROW_VALUES or unfinished:
        start = _plain_row(row.reshape(-1)[:MAX_ROW_VALUES], spec, False)
        return {"shape": None if unfinished else list(row.shape), "start": start}
    if spec.kind == "text":
        return row.tobytes().decode(errors="replace")
    if spec.kind == "bytes":
        return row.tobytes().hex()
    if spec.categories is not None and not row.ndim:
        return spec.categories[int(row)] if 0 <= int(row) < len(spec.categories) else None
    return _plain_value(widen_bfloat16(row.reshape(-1)).reshape(row.shape) if row.dtype == bfloat16() else row)


def _plain_statistics(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain_statistics(each) for key, each in value.items()}
    return _plain_value(value) if isinstance(value, np.generic) else value


def _plain_value(value: Any) -> Any:
    """JSON for an array or one of its values. What JSON lacks, such as NaN and dates, becomes text."""
    array = np.asarray(value)
    if array.dtype.kind in "biu":
        return array.tolist()
    if array.ndim:
        return [_plain_value(array[index, ...]) for index in range(len(array))]
    match array.dtype.kind:
        case "f" if math.isfinite(array[()]):
            return float(str(array[()]))  # the shortest digits for its own precision
        case "S":
            return array.item().decode(errors="backslashreplace")
        case "U":  # numpy raises SystemError for a code point that Unicode lacks
            return array.astype(array.dtype.newbyteorder("<")).tobytes().decode("utf-32-le", "replace").rstrip("\0")
        case "V":
            names = array.dtype.names
            return {name: _plain_value(array[name]) for name in names} if names else array.tobytes().hex()
        case "M" if np.datetime_data(array.dtype)[0] == "generic":  # it has no text
            return int(array.astype(np.int64))
    return str(array[()])
