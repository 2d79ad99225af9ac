"""The report that a conversion returns."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from mmaptool.displayed import Displayed
from mmaptool.store.schema import FieldSpec

Outcome = Literal["converted", "appended", "added", "unchanged", "rebuilt", "planned"]


@dataclass(frozen=True)
class Account:
    """An account says what became of one run's input. Without --map, the rows read are those written, blank and bad."""

    rows_read: int
    rows_written: int
    blank_rows: int  # such as lines of delimiters alone
    bad_rows: int
    bad_files: int  # skipped in whole or in part, with rows that could not be counted
    columns_left_out: Sequence[str]
    cells_filled: Mapping[str, int]  # by column
    unknown_categories: Mapping[str, int]  # by field: values that --like, --append or --vocabulary did not know
    rows_truncated: Mapping[str, int]  # by field: rows that --max-length cut
    nan_values: Mapping[str, int]  # by field
    infinite_values: Mapping[str, int]  # by field
    tokens: int | None
    unlabelled_files: int = 0  # left out by --only-labelled
    files_left_out: Sequence[str] = ()  # the first of those that were found and not read, such as README.md


@dataclass(frozen=True)
class DiskRoom:
    """The bytes of disk that a conversion needs, with the scratch of a shuffle or split, beside those that are free."""

    needed: int
    free: int
    fits: bool


@dataclass(frozen=True)
class Conversion(Displayed):
    """The output as it now stands or, after a dry run, as it would be. Only `to_dict()` is public."""

    status: Outcome
    output: str
    fields: Sequence[FieldSpec]
    rows: int
    bytes: int
    shards: int
    splits: Mapping[str, int] = field(default_factory=dict)  # rows
    exact: bool = True  # False where a dry run had to estimate
    skipped_count: int = 0
    skipped: Sequence[str] = ()
    disk: DiskRoom | None = None
    account: Account | None = None  # if rows were converted

    def to_dict(self) -> dict[str, Any]:
        """Return the report as `convert --json` prints it."""
        return {
            "status": self.status,
            "output": self.output,
            "rows": self.rows,
            "bytes": self.bytes,
            "shards": self.shards,
            "exact": self.exact,
            "fields": {spec.name: spec.to_dict() for spec in self.fields},
            "splits": dict(self.splits),
            "skipped_count": self.skipped_count,
            "skipped": list(self.skipped),
            "account": self.account and asdict(self.account),
            "disk": self.disk and vars(self.disk),
        }
