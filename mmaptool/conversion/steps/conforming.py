"""The step of `--like` and `--append`, which gives rows the types, column order and category codes of a model."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from mmaptool.errors import InputError
from mmaptool.inputs.reader import Block
from mmaptool.inputs.source import Source
from mmaptool.schema import Model
from mmaptool.schema.cast import conform
from mmaptool.schema.picks import GROUP
from mmaptool.schema.rows import UNKNOWN, Batch
from mmaptool.schema.widening import merge_fields
from mmaptool.store.columns import Ragged, count_rows
from mmaptool.store.schema import FieldSpec


def add_conforming(given: Source, model: Model, unknown: str | None) -> Source:
    """Return the `given` source with its rows cast to the fields of `model`, the dataset of --like or --append.

    So a category has the same code in both. `unknown` is --unknown, which says what becomes of a new category.
    """
    found = [spec for spec in given.fields if spec.name != GROUP]
    fields = list(merge_fields(model.fields, found, (model.path, "the input"), widen=False))
    if unknown in ("error", "last"):  # New names get no codes of their own.
        fields = [replace(spec, categories=own.categories) for spec, own in zip(fields, model.fields, strict=True)]
    fields += [spec for spec in given.fields if spec.name == GROUP]

    known = {spec.name: set(spec.categories or ()) for spec in model.fields}
    new_codes = {}
    for spec in found:
        codes = [code for code, name in enumerate(spec.categories or ()) if name not in known[spec.name]]
        if codes:
            new_codes[spec.name] = np.array(codes)
    return given.with_step(Conform(given.fields, fields, model, new_codes, unknown == "error"), fields)


@dataclass(frozen=True)
class Conform:
    """This step casts and recodes rows of the `given` fields, and counts those in categories that the model lacks."""

    given: Sequence[FieldSpec]
    fields: Sequence[FieldSpec]
    model: Model
    new_codes: Mapping[str, NDArray[np.int64]]  # by field, the given codes of the names that the model lacks
    refuses_new: bool

    def apply(self, blocks: Iterator[Block[Batch]]) -> Iterator[Block[Batch]]:
        for block in blocks:
            yield block._replace(read=functools.partial(self._conform_block, block))

    def _conform_block(self, block: Block[Batch]) -> Batch:
        """Read a block and cast it to the existing dataset's fields, counting rows in new categories for the report."""
        batch = block.read()
        tally = Counter(batch.tally)
        for spec in self.given:
            if spec.name in self.new_codes and count_rows(batch.columns):
                tally[UNKNOWN + spec.name] += self._count_new(batch, spec)
        return replace(conform(batch, self.given, self.fields, self.model), tally=tally)

    def _count_new(self, batch: Batch, spec: FieldSpec) -> int:
        """Return how many of a field's values are in a category that the dataset of --like or --append lacks.

        The count is for the report. Raise at the first such value, unless --unknown allows them.
        """
        column = batch.columns[spec.name]
        rows = column if isinstance(column, Ragged) else Ragged.from_fixed(column)
        codes = rows.values
        is_new = np.isin(codes, self.new_codes[spec.name])
        if self.refuses_new and is_new.any() and spec.categories:
            index = int(is_new.argmax())
            row, name = int(np.searchsorted(rows.offsets, index, "right")) - 1, spec.categories[codes[index]]
            raise InputError(
                f"{batch.locate(row)}, field {spec.name!r}: {name!r} is no category of {self.model.path}",
                "give all such values one more code with --unknown last, or each its own with --unknown add",
            )
        return int(is_new.sum())
