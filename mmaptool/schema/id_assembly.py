"""Assembling a block's ids into fields of codes."""

from __future__ import annotations

import warnings
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mmaptool.errors import InputError
from mmaptool.schema.cast import conform_column, flat_values
from mmaptool.schema.cell_assembly import CellAssembly, shown
from mmaptool.schema.cells import Cells, cells_of_column, is_text, matches, nulls_of, strings
from mmaptool.schema.choice import Choice
from mmaptool.schema.coding import NO_CODE, Coding
from mmaptool.schema.hints import hint_for_gap, pasted
from mmaptool.schema.id_cells import ABBREVIATED, as_ids, lists_of_ids
from mmaptool.schema.rows import FILLED, UNKNOWN, Typed
from mmaptool.store.columns import Column, Ragged


class IdAssembly(CellAssembly):
    """An Assembly that also gives ids the codes of --vocabulary and --hash."""

    def _field(self, choice: Choice) -> Column:
        pick = choice.pick
        if not pick.codings:
            return super()._field(choice)
        spec = replace(choice.spec, shape=()) if pick.packed else choice.spec
        columns = [
            self._column_of_codes(name, coding, replace(choice, spec=spec))
            for name, coding in zip(pick.columns, pick.codings, strict=True)
        ]
        column = np.stack(list(map(flat_values, columns)), axis=1) if pick.packed else columns[0]
        return conform_column(column, choice.spec, self._rows.locate, self._rules.model)

    def _column_of_codes(self, name: str, coding: Coding, choice: Choice) -> Column:
        """Return the codes of one column's ids, in rows of the same shapes."""
        column = self._rows.columns.get(name)
        if isinstance(column, Typed):
            return self._codes_of_typed(name, column, coding, choice)
        cells = self._cells(name, choice)
        if choice.spec.shape and is_text(cells.values.type) and not cells.lengths:
            cells = self._lists_of_ids(name, cells)
        return self._in_rows(name, cells, choice, lambda: self._codes_of(name, cells, coding, choice))

    def _codes_of_typed(self, name: str, column: Typed, coding: Coding, choice: Choice) -> Column:
        """Return the codes for a column of an array, a dataset or a sample."""
        spec, rows = column.type.spec, column.values
        if spec.kind in ("text", "bytes"):
            return self._codes_of(name, cells_of_column(rows), coding, choice)
        lengths = np.diff(rows.offsets) if isinstance(rows, Ragged) else np.full(len(rows), rows[0].size)
        cells = replace(cells_of_column(flat_values(rows).ravel()), lengths=(lengths,), order=spec.categories or ())
        codes = self._codes_of(name, cells, coding, choice)
        return replace(rows, values=codes) if isinstance(rows, Ragged) else codes.reshape(rows.shape)

    def _lists_of_ids(self, name: str, cells: Cells) -> Cells:
        """Parse the text of a column that holds lists, raising for a cell that is no list and is not missing."""
        lists, others = lists_of_ids(cells)
        if others.any():
            row = int(others.argmax())
            reason = f"expected a list like [1, 2], found {shown(cells, row)}"
            raise self._unfit(name, row, reason, hint_for_gap(str(cells.values[row])))
        for row in np.flatnonzero(matches(cells.values, ABBREVIATED)).tolist():
            cause = f"{self._place(name, row)}: the middle of the list is missing, where it has ..."
            raise InputError(cause, "export the column as Python lists, or save the table as Parquet")
        return lists

    def _codes_of(self, name: str, cells: Cells, coding: Coding, choice: Choice) -> NDArray[Any]:
        """Return the code of each of the cells' ids. A missing id is that of --fill, or else the empty string."""
        ids, others = as_ids(cells)
        if others.any():
            index = int(others.argmax())
            raise InputError(
                f"{self._place(name, cells.row_of(index))}: expected an id for {coding.flag}, "
                f"found the {cells.values.type} {shown(cells, index)}",
                "export the column as text or as whole numbers",
            )
        codes, gaps, fill = coding.coder.codes(ids), nulls_of(ids), choice.fill_for(name)
        if ids.null_count:
            codes[gaps] = coding.coder.codes(strings([fill or ""]))[0]
            if codes[gaps.argmax()] != NO_CODE:
                self._tally[FILLED + name] += ids.null_count
                if fill is None:
                    warnings.warn(f"column {name!r} has missing ids, which get the code 0; see --fill", stacklevel=1)
        is_unknown = codes == NO_CODE
        if not is_unknown.any():
            return codes
        if not coding.keeps_unknown:
            index = int(is_unknown.argmax())
            found = repr(fill) if gaps[index] else shown(Cells(ids), index)
            raise self._unknown(name, cells.row_of(index), None if gaps[index] and not fill else found, coding)
        self._tally[UNKNOWN + choice.spec.name] += int(np.count_nonzero(is_unknown))
        codes[is_unknown] = coding.coder.size
        return codes

    def _unknown(self, name: str, row: int, found: str | None, coding: Coding) -> InputError:
        """Return the error for an id that a vocabulary lacks. `found` is None if the cell is missing."""
        as_last = f"give all such ids the code {coding.coder.size} with --unknown last"
        if found is None:
            hint = f"name an id for such cells with --fill {pasted(name, 'COLUMN', '=ID')}, or {as_last}"
            return InputError(f"{self._place(name, row)}: the id is missing", hint)
        cause = f"{self._place(name, row)}: the id {found} is not in {coding.value}"
        return InputError(cause, f"add it at the end of that file, or {as_last}")
