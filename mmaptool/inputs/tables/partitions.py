"""Hive's partitions: each row of `year=2023/a.parquet` has a column `year`, which the file does not hold."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

import numpy as np

from mmaptool.files import fs
from mmaptool.inputs.lakehouse import hides_partitions
from mmaptool.inputs.reader import Input
from mmaptool.schema.rows import Records, Request
from mmaptool.store.columns import Ragged
from mmaptool.store.compact import as_json, checksum_of

if TYPE_CHECKING:
    from mmaptool.schema.cells import Cells

_NULL = "__HIVE_DEFAULT_PARTITION__"
_INTEGER = re.compile(r"-?[0-9]{1,9}")  # pyarrow.dataset makes these int32, `month=01` too


class Partitions:
    """Those of all the inputs. A folder that holds all that was named gives its column only when it is picked."""

    def __init__(self, inputs: Sequence[Input]) -> None:
        partitioned = any("=" in fs.parent(item.path) for item in inputs)
        folders = dict.fromkeys(fs.parent(item.path) for item in inputs if partitioned)
        values = [_values(folder) for folder in folders]
        self.names = tuple(dict.fromkeys(name for each in values for name in each))
        self._text = {name for each in values for name, text in each.items() if text and not _INTEGER.fullmatch(text)}
        named = {fs.parts(item.root or fs.parent(item.path)) for item in inputs if partitioned}
        shared = itertools.takewhile(lambda level: len(set(level)) == 1, zip(*named, strict=False))
        self._outer = frozenset(_named_by([level[0] for level in shared]))

    def recipe(self, inputs: Sequence[Input]) -> Mapping[str, Any]:
        """So that the same files in renamed folders are other input."""
        if self._outer.issuperset(self.names):
            return {}
        values = (_values(fs.parent(item.path)) for item in inputs)
        inner = ({name: text for name, text in each.items() if name not in self._outer} for each in values)
        return {"partitions": checksum_of(as_json(inner))}

    def added_to(self, rows: Records, path: str, request: Request) -> Records:
        """A column that the file holds too, as polars writes them, is the file's."""
        added = [name for name in self.names if rows.names and name not in rows.names]
        values = _values(fs.parent(path))
        columns = {
            name: _repeated(values.get(name), rows.count, is_integer=name not in self._text | request.text)
            for name in filter(request.wants, added)
        }
        optional = rows.optional | self._outer.intersection(added)
        return replace(rows, names=(*rows.names, *added), columns={**rows.columns, **columns}, optional=optional)


@functools.lru_cache(maxsize=64)
def _values(folder: str) -> Mapping[str, str | None]:
    return {} if hides_partitions(folder) else _named_by(fs.parts(folder))


def _named_by(folders: Sequence[str]) -> dict[str, str | None]:
    pairs = (folder.partition("=") for folder in folders)
    return {unquote(name): None if text == _NULL else unquote(text) for name, equals, text in pairs if name and equals}


def _repeated(text: str | None, count: int, *, is_integer: bool) -> Cells:
    import pyarrow as pa

    from mmaptool.schema.cells import Cells, Notation, number_array, text_array

    if not text:
        return Cells(pa.nulls(count))
    if is_integer:
        return Cells(number_array(np.full(count, int(text), np.int32)))
    data = text.encode(errors="surrogateescape")
    rows = Ragged(np.frombuffer(data * count, np.uint8), np.arange(count + 1, dtype=np.int64) * len(data))
    return Cells(text_array(rows), notation=Notation())
