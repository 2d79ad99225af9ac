"""The step of `--map module:function`, which gives the user's function each batch and writes the fields that it
returns.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mmaptool.errors import InputError, MmaptoolError, UsageError
from mmaptool.inputs.reader import Block
from mmaptool.inputs.samples.objects import as_sample
from mmaptool.inputs.source import Lessons, Part, Source, Survey
from mmaptool.inputs.user_code import UserFunction, raised
from mmaptool.schema import Rules
from mmaptool.schema.assembly import Assembly, collate
from mmaptool.schema.cast import conform
from mmaptool.schema.choice import Choice
from mmaptool.schema.groups import GROUP_FIELD, group_keys
from mmaptool.schema.picks import GROUP, Pick
from mmaptool.schema.rows import Batch, Records, Typed
from mmaptool.schema.widening import ColumnType
from mmaptool.store.columns import Column, Ragged, count_rows, widen_bfloat16
from mmaptool.store.schema import FieldSpec
from mmaptool.units import bfloat16

Types = Mapping[str, ColumnType]
_NO_TYPES: Types = {}
_HINT = "return a dict of arrays or lists, all of one length and always of the same names"


def add_map(given: Source, function: UserFunction, split_by: str | None, survey: Survey, lessons: Lessons) -> Source:
    """Return the `given` source with the user's --map function applied to each batch.

    The output's types must be known before writing. They are guessed from the first rows that the function returns or,
    if that guess has proved wrong, found by running it over all the rows.
    """
    call = _Call(function, given.fields)
    parts = [replace(part, rows=None) for part in given.parts]
    memory = given.memory._replace(per_job=2 * given.memory.per_job)  # for the rows before and after
    types: Types
    if lessons.may_guess:
        returned = (call.types_of(block) for part in parts for block in _whole_rows(given.blocks(part)))
        types = next(filter(None, returned), {})
    else:
        by_part = survey(functools.partial(call.survey, given.blocks), parts, memory)
        types = functools.reduce(call.widen, by_part, _NO_TYPES)
    if not types:
        raise InputError(f"{function} returned no rows, so nothing says what its fields are", "keep some rows")
    fields = [column_type.spec for column_type in types.values()]
    if split_by:
        if split_by not in types:
            cause = f"--split-by {split_by}: {function} returns no such field"
            raise UsageError(cause, f"it returns: {', '.join(types)}")
        fields.append(GROUP_FIELD)
    step = UserMap(call, types, lessons.may_guess, split_by)
    return replace(given.with_step(step, fields), parts=parts, memory=memory)


@dataclass(frozen=True)
class _Call:
    """It calls the user's function on batches of the `given` fields, and checks what comes back."""

    function: UserFunction
    given: Sequence[FieldSpec]

    def __call__(self, batch: Batch) -> dict[str, Typed]:
        """Call the user's --map function on a batch, and return its result as typed columns, or none for no rows.

        If it fails, the error names the rows that it was given.
        """
        if not count_rows(batch.columns):
            return {}
        specs = {spec.name: spec for spec in self.given}
        argument = {name: _as_read(column, specs[name]) for name, column in conform(batch, self.given).columns.items()}
        try:
            result = self.function.load()(argument)
        except (MmaptoolError, MemoryError):
            raise
        except Exception as error:
            raise InputError(f"{_span(batch)}: {self.function} {raised(error)}", "fix the function") from error
        _check_result(result, lambda: f"{_span(batch)}: {self.function}")
        where = f"what {self.function} returned"
        return {name: _typed(name, rows, where, specs.get(name)) for name, rows in result.items() if len(rows)}

    def types_of(self, block: Block[Batch]) -> Types:
        """Return the types of the columns that the function makes of a block."""
        return {name: column.type for name, column in self(block.read()).items()}

    def survey(self, blocks: Callable[[Part], Iterator[Block[Batch]]], part: Part) -> Types:
        """Return the types that hold all that the function makes of a part."""
        return functools.reduce(self.widen, map(self.types_of, _whole_rows(blocks(part))), _NO_TYPES)

    def widen(self, known: Types, found: Types) -> Types:
        """Return types that hold both the `known` results of --map and those `found` in one more batch.

        A dataset has one type for each field, so raise if the function has changed the fields that it returns.
        """
        if not (known and found):
            return known or found
        if known.keys() != found.keys():
            cause = f"{self.function} returned the fields {', '.join(known)}, and later {', '.join(found)}"
            raise InputError(cause, _HINT)
        return {name: known[name] + found[name] for name in known}


@dataclass(frozen=True)
class UserMap:
    """This step replaces each batch with what the user's function makes of it, in the `types` that were settled."""

    call: _Call
    types: Types
    is_guess: bool
    split_by: str | None

    def apply(self, blocks: Iterator[Block[Batch]]) -> Iterator[Block[Batch]]:
        for block in _whole_rows(blocks):
            yield Block(functools.partial(self._map_block, block), block.size)

    def _map_block(self, block: Block[Batch]) -> Batch:
        """Read a block, run the --map function on it, and cast the result to the types of the output's fields."""
        given = block.read()
        columns = self.call(given)
        if not columns:
            return replace(given, columns={})
        self.call.widen(self.types, {name: column.type for name, column in columns.items()})
        count = len(next(iter(columns.values())).values)
        records = Records(count, (), columns, lambda _: f"what {self.call.function} made of {_span(given)}")
        choices = [Choice(known.spec, Pick(name, (name,)), types=(known,)) for name, known in self.types.items()]
        made = dict(Assembly(records, Rules(), guessed=self.is_guess).batch(choices).columns)
        if self.split_by:
            made[GROUP] = group_keys(made[self.split_by], self.types[self.split_by].spec)
        return replace(given, columns=made, locate=records.locate)


def _whole_rows(blocks: Iterator[Block[Batch]]) -> Iterator[Block[Batch]]:
    """Pass blocks on, refusing a stretch of one huge row, which the function could not be given whole."""
    for block in blocks:
        if block.streamed:
            where = block.read().locate(0)
            raise InputError(f"{where}: the row is too large to hand to --map", "cut the document into several")
        yield block


def _span(batch: Batch) -> str:
    """Name a batch's rows for an error, as in "a.csv, line 2 to line 90"."""
    count = count_rows(batch.columns)
    first, last = batch.locate(0), batch.locate(count - 1)
    if count == 1:
        return first
    file = first.rpartition(", ")[0]
    return f"{first} to {last.removeprefix(f'{file}, ')}"


def _as_read(column: Column, spec: FieldSpec) -> Any:
    """Return a column in the form that a --map function is given: as `dataset[start:stop]` would, but writable."""
    if isinstance(column, Ragged) and spec.kind != "ragged":
        from mmaptool.schema.cells import text_array  # It loads pyarrow, which arrays do not need.

        text = text_array(column)
        return (text if spec.kind == "text" else text.view("large_binary")).to_pylist()
    values = column.values if isinstance(column, Ragged) else column
    values = widen_bfloat16(values) if values.dtype == bfloat16() else np.require(values, requirements="W")
    if not isinstance(column, Ragged):
        return values
    if column.shapes is not None:
        return list(map(replace(column, values=values).row, range(len(column))))
    return [values[start:stop] for start, stop in itertools.pairwise(column.offsets.tolist())]


def _check_result(result: Any, place: Callable[[], str]) -> None:
    """Raise unless a --map function returned a dict of columns of one length. `place` names the call, for the error."""
    if not (isinstance(result, Mapping) and result and all(isinstance(name, str) and name for name in result)):
        raise InputError(f"{place()} returned {type(result).__name__}, and no fields by name", _HINT)
    lengths = {
        name: len(rows) if isinstance(rows, list | tuple) or np.ndim(rows) else None for name, rows in result.items()
    }
    if None in lengths.values() or len(set(lengths.values())) > 1:
        found = ", ".join(
            f"{name} {'a single value' if length is None else length}" for name, length in lengths.items()
        )
        raise InputError(f"{place()} returned fields of unequal length: {found}", _HINT)


def _typed(name: str, rows: Any, where: str, before: FieldSpec | None) -> Typed:
    """Turn the array or list that a --map function returned for one field into a column with a known type.

    A field that comes back with the name and type that it had `before` keeps its column names, categories or tokenizer.
    """
    kinds = set(map(type, rows)) if isinstance(rows, list | tuple) else set()
    with contextlib.suppress(OverflowError, UnicodeEncodeError):  # Such values are dealt with below, one by one.
        if kinds == {str}:
            text = Ragged.from_bytes(list(map(str.encode, rows)))
            return Typed(ColumnType(FieldSpec.text(name), where, inferred=True), text)
        if kinds in ({int}, {float}, {bool}):
            rows = np.array(rows, np.int64 if int in kinds else None)
    is_array = not isinstance(rows, list | tuple) and np.asarray(rows[:1]).dtype.kind not in "OSUT"
    samples = [
        as_sample({name: row}, where).load([name], only=True, hint=_HINT) for row in ([rows] if is_array else rows)
    ]
    found, column = collate(samples, [where] * len(samples), {}, {})[name]
    spec = found.spec
    if is_array:
        spec, column = replace(spec, shape=spec.shape[1:]), np.asarray(column)[0]
    if before and before.dtype == spec.dtype and len(before.shape) == len(spec.shape):
        columns = before.columns if before.shape == spec.shape else None
        spec = replace(spec, columns=columns, categories=before.categories, tokenizer=before.tokenizer)
    return Typed(replace(found, spec=spec), column)
