"""--like, which --append implies: rows in the fields of a dataset that exists."""

from __future__ import annotations

import functools
import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mmaptool.conversion.options import WriteOptions
from mmaptool.errors import InputError, MmaptoolError, UsageError
from mmaptool.files import fs
from mmaptool.inputs.dataset import has_unknown_code
from mmaptool.inputs.options import ReadOptions
from mmaptool.inputs.reader import Input
from mmaptool.inputs.source import Part, Source, Step, Survey, Task
from mmaptool.schema import Model
from mmaptool.schema.cast import conform
from mmaptool.schema.picks import GROUP, UnknownColumnError
from mmaptool.schema.rows import UNKNOWN, Batch
from mmaptool.schema.widening import merge_fields
from mmaptool.store.checksum import checksum_bytes
from mmaptool.store.columns import count_rows
from mmaptool.store.manifest import MANIFEST_NAME, Manifest, datasets_in, is_dataset, read_manifest

# What says how values become fields. How a file is written, such as its delimiter, is that file's own affair.
_INHERITED = ("fill", "na", "date_format", "image_size", "chat")


def take_after(
    output: str, inputs: Sequence[Input], reading: ReadOptions, writing: WriteOptions, *, append: bool
) -> ReadOptions:
    """The options, with the model and whichever of its own options were not given."""
    manifest = _appended_to(output) if append else None
    path = output if manifest else reading.like
    if not path:
        if reading.unknown and not append:
            raise UsageError("--unknown has no effect without --like or --append", "add --like DATASET")
        return reading
    if not (manifest or is_dataset(path) or datasets_in(path)):
        raise UsageError(f"--like {path} is not a dataset", "name the output of an earlier conversion")
    is_appended, manifest = bool(manifest), manifest or _first_manifest(path)
    recorded = manifest.conversions[0]["options"] if manifest.conversions else {}
    first = {name: _as_given(value) for name, value in recorded.items()}
    taken: dict[str, Any] = {"unknown": _unknown(reading.unknown, path, has_unknown_code(manifest), is_appended)}
    if is_appended and first.get("split_by"):
        _refuse_other_groups(path, first, reading, writing)
        taken["split_by"] = first["split_by"]
    # Arrays and datasets hold finished fields, which need nothing that made the model's of text or images.
    if not all(item.error or item.format.reader.has_headers for item in inputs):
        taken |= {name: first[name] for name in _INHERITED if name in first and not getattr(reading, name, None)}
        taken |= _tokenizing(manifest) if "tokenizer" in first and not reading.tokenizer else {}
        if "map" in first and not reading.map:
            raise UsageError(f"the rows of {path} went through --map {first['map']}", "give that --map again")
    if not reading.field:
        taken |= {"field": first.get("field", ()), "drop": reading.drop or first.get("drop", ())}
    return replace(reading, model=Model(path, manifest.fields, not reading.field), **taken)


def _first_manifest(path: str) -> Manifest:
    """Splits share their fields."""
    splits = [] if fs.is_file(fs.join(path, MANIFEST_NAME)) else datasets_in(path)
    return read_manifest(fs.join(path, *splits[:1]))


def _appended_to(output: str) -> Manifest | None:
    try:
        return _first_manifest(output)
    except (MmaptoolError, OSError):  # the output will be made, or refused for what is wrong with it
        return None


def _as_given(recorded: Any) -> Any:
    return tuple(recorded) if isinstance(recorded, list) else recorded


def _unknown(given: str | None, path: str, has_last: bool, is_appended: bool) -> str | None:
    if is_appended and has_last and given == "add":
        raise UsageError(
            f"{path} was made with --unknown last, so a new category would take the code of the unknown ones",
            "leave out --unknown, or convert all the data again",
        )
    return given or ("error" if not is_appended else "last" if has_last else None)


def _refuse_other_groups(path: str, first: Mapping[str, Any], reading: ReadOptions, writing: WriteOptions) -> None:
    shares = tuple(map(tuple, first["split"]))
    if reading.split_by not in (None, first["split_by"]) or writing.split != shares:
        raise UsageError(
            f"{path} keeps each {first['split_by']} in one split, and other shares or another column would mix them",
            "append with --split " + ",".join(f"{name}={share}" for name, share in shares),
        )


def _tokenizing(manifest: Manifest) -> dict[str, Any]:
    record = next((spec.tokenizer for spec in manifest.fields if spec.tokenizer), None)
    if record and "chat_template" in record:  # which says what ends a turn
        return {"tokenizer": record["name"]}
    return {"tokenizer": record["name"], "eos": record["eos"], "no_eos": record["eos"] is None} if record else {}


class Conformed(Step):
    """Another source's rows, with the model's types, order of columns and category codes."""

    def __init__(self, inner: Source, options: ReadOptions, model: Model) -> None:
        super().__init__(inner, options)
        self._model = model

    def recipe(self) -> Mapping[str, Any]:
        fields = json.dumps({spec.name: spec.to_dict() for spec in self._model.fields})
        return {**self.inner.recipe(), **({"like": checksum_bytes(fields.encode())} if self.options.like else {})}

    def settle(self, survey: Survey, *, thorough: bool) -> list[Part]:
        try:
            parts = super().settle(survey, thorough=thorough)
        except UnknownColumnError:
            if not (self._model.inherited and self.options.field and self.options.tokenizer and not self.options.map):
                raise
            from mmaptool.inputs.text.tokens import open_tokenized

            # The model's text had a name of its own, and this may have the usual one.
            self.inner = open_tokenized(self.inputs, replace(self.inner.options, field=()))
            parts = super().settle(survey, thorough=thorough)
        found = [spec for spec in self.fields if spec.name != GROUP]
        fields = merge_fields(self._model.fields, found, (self._model.path, "the input"), widen=False)
        if self.options.unknown in ("error", "last"):
            fields = tuple(
                replace(spec, categories=own.categories) for spec, own in zip(fields, self._model.fields, strict=True)
            )
        self.fields = (*fields, *(spec for spec in self.fields if spec.name == GROUP))
        # For each field with names that the model lacks: whether each code is that of one.
        known = {spec.name: set(spec.categories or ()) for spec in self._model.fields}
        news = {spec.name: np.array([name not in known[spec.name] for name in spec.categories or ()]) for spec in found}
        self._is_new = {name: is_new for name, is_new in news.items() if is_new.any()}
        return parts

    def tasks(self, part: Part) -> Iterator[Task]:
        return (replace(task, run=functools.partial(self._run, task)) for task in self.inner.tasks(part))

    def _run(self, task: Task) -> Batch:
        batch = task.run()
        tally = Counter(batch.tally)
        for spec in (spec for spec in self.inner.fields if spec.name in self._is_new and count_rows(batch.columns)):
            codes = np.asarray(batch.columns[spec.name])
            is_new = np.isin(codes, np.flatnonzero(self._is_new[spec.name]))
            if self.options.unknown == "error" and is_new.any() and spec.categories:
                row = int(is_new.argmax())
                name = spec.categories[codes[row]]
                raise InputError(
                    f"{batch.locate(row)}, field {spec.name!r}: {name!r} is no category of {self._model.path}",
                    "give all such values one more code with --unknown last, or each its own with --unknown add",
                )
            tally[UNKNOWN + spec.name] += int(is_new.sum())
        return replace(conform(batch, self.inner.fields, self.fields, self._model), tally=tally)
