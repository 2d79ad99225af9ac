"""Samples side by side with the table rows that belong to them, such as images with their labels."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa

from mmaptool.schema.cells import Cells
from mmaptool.schema.rows import Records, TableRow, Typed
from mmaptool.store.columns import concatenate

AnyColumn: TypeAlias = Typed | Cells


class _AdjacentRows(NamedTuple):
    """Adjacent rows of one block of a table."""

    rows: int
    columns: Mapping[str, AnyColumn]


def join_rows(samples: Records, table_rows: Sequence[TableRow]) -> list[Records]:
    """In order. There are several results only where a table's blocks hold a column in different ways."""
    joined, start = [], 0
    for _, alike in itertools.groupby(_runs(table_rows), lambda run: {k: _form(v) for k, v in run.columns.items()}):
        runs = list(alike)
        stop = start + sum(run.rows for run in runs)
        columns = {name: _concatenate([run.columns[name] for run in runs]) for name in runs[0].columns}
        joined.append(_beside(samples, start, stop, columns))
        start = stop
    return joined


def row_memory(table: Records) -> int:
    """On average."""
    return sum(column.values.nbytes for column in table.columns.values()) // max(1, table.count)


def _beside(samples: Records, start: int, stop: int, columns: Mapping[str, AnyColumn]) -> Records:
    own = {name: _slice(column, start, stop) for name, column in samples.columns.items()}
    return Records(stop - start, (), {**columns, **own}, lambda row: samples.locate(start + row))


def _runs(table_rows: Sequence[TableRow]) -> list[_AdjacentRows]:
    runs = []
    for _, adjacent in itertools.groupby(enumerate(table_rows), lambda at: (id(at[1].table), at[1].number - at[0])):
        (_, (table, first, *_)), *rest = adjacent
        count = 1 + len(rest)
        columns = {name: _slice(each, first, first + count) for name, each in table.columns.items()}
        runs.append(_AdjacentRows(count, columns))
    return runs


def _form(column: AnyColumn) -> object:
    """All that is not of one row."""
    if isinstance(column, Typed):
        return column.type
    quoted = column.quoted if isinstance(column.quoted, bool) else None
    return vars(column) | {"values": column.values.type, "lengths": len(column.lengths), "quoted": quoted}


def _slice(column: AnyColumn, start: int, stop: int) -> AnyColumn:
    if isinstance(column, Typed):
        return column._replace(values=column.values[start:stop])
    if column.refusal:
        return column
    lengths = []
    for depth in column.lengths:
        lengths.append(depth[start:stop])
        start = int(depth[:start].sum())
        stop = start + int(lengths[-1].sum())
    quoted = column.quoted if isinstance(column.quoted, bool) else column.quoted[start:stop]
    return replace(column, values=column.values[start:stop], lengths=tuple(lengths), quoted=quoted)


def _concatenate(columns: Sequence[Any]) -> AnyColumn:
    first: AnyColumn = columns[0]
    if isinstance(first, Typed):
        return first._replace(values=concatenate([each.values for each in columns]))
    return replace(
        first,
        values=pa.concat_arrays([each.values for each in columns]),
        lengths=tuple(map(np.concatenate, zip(*(each.lengths for each in columns), strict=True))),
        quoted=first.quoted if isinstance(first.quoted, bool) else np.concatenate([each.quoted for each in columns]),
    )
