"""What datasets and plain files hold, from their headers alone."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from mmaptool.errors import InputError
from mmaptool.files import fs
from mmaptool.inputs.finding import expand, files_of
from mmaptool.inputs.options import ReadOptions
from mmaptool.inputs.reader import Description, Input, reader_for
from mmaptool.schema.widening import merge_fields
from mmaptool.store.manifest import read_manifest
from mmaptool.store.schema import FieldSpec


class DataFile(NamedTuple):
    path: str
    size: int  # for a dataset, as its manifest lists it


@dataclass(frozen=True)
class Summary:
    """Several inputs count as one, with fields that hold the rows of all. `details` counts any that differ more."""

    format: str  # "dataset", "npy", "csv"...; several are joined by commas
    rows: int | None  # None if only reading it all would tell, or if a file's members disagree
    fields: tuple[FieldSpec, ...]
    files: tuple[DataFile, ...]  # for a dataset, those of its shards
    shards: int  # a plain file is one
    inputs: tuple[Input, ...]
    details: Mapping[str, Any]  # the format's own, if there is one input

    @property
    def bytes(self) -> int:
        return sum(file.size for file in self.files)

    def to_dict(self) -> dict[str, Any]:
        fields = {spec.name: spec.to_dict() for spec in self.fields}
        totals = {"format": self.format, "rows": self.rows, "bytes": self.bytes, "shards": self.shards}
        return {**totals, "fields": fields, "details": dict(self.details)}


def describe(paths: Iterable[fs.PathName], options: ReadOptions) -> Summary:
    inputs = expand(paths, options)
    described = (_describe_one(item, options) for item in inputs)
    first, first_files, shards = next(described)
    fields, rows, files, unlike = tuple(first.fields), first.rows, list(first_files), []
    for item, (description, own_files, own_shards) in zip(inputs[1:], described, strict=True):
        if common := _common_fields(fields, tuple(description.fields), item):
            fields = common
        elif description.rows != 0:
            unlike.append(item.path)
        rows = None if rows is None or description.rows is None else rows + description.rows
        files += own_files
        shards += own_shards
    details = first.details if len(inputs) == 1 else {}
    if unlike:
        details = {"inputs_with_other_fields": len(unlike), "first_of_those": unlike[0]}
    names = ", ".join(dict.fromkeys(item.format.name for item in inputs))
    return Summary(names, rows, fields, tuple(files), shards, tuple(inputs), details)


def _common_fields(
    known: tuple[FieldSpec, ...], own: tuple[FieldSpec, ...], item: Input
) -> tuple[FieldSpec, ...] | None:
    if own == known:
        return known

    try:
        merged = merge_fields(known, own, ("", ""), widen=True)
    except InputError:
        return None
    reshaped = any(before.shape != after.shape for before, after in zip(known, merged, strict=True))
    return None if reshaped and item.format.reader.family == "arrays" else merged  # arrays never become ragged


def describe_input(item: Input, options: ReadOptions) -> Description:
    if description := reader_for(item, options).describe(item):
        return description
    from mmaptool.inputs.input_source import InputSource

    return InputSource([item], options).describe()


def _describe_one(item: Input, options: ReadOptions) -> tuple[Description, Sequence[DataFile], int]:
    if item.format.name != "dataset":
        return (
            describe_input(item, options),
            [DataFile(path, fs.size(path)) for path in files_of(item) if fs.is_file(path)],
            1,
        )
    manifest = read_manifest(item.path)
    files = [DataFile(fs.join(item.path, file.path), file.bytes) for file in manifest.files()]
    return Description(manifest.fields, manifest.rows), files, len(manifest.shards)
