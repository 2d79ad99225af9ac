"""What --vocabulary and --hash do to a column: they turn its ids into integer codes.

An id is text or a whole number, and 42 is the same id as "42".
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    import numpy as np
    import pyarrow as pa
    from numpy.typing import NDArray

NO_CODE = -1
IDS_OF = "the ids of "  # With a field's name, this is the key under which a manifest says how that field was coded.


class Coder(Protocol):
    """A Coder gives ids their codes. It is pickled for a cluster, and shared by threads."""

    size: int  # All codes are below this.
    memory: int

    @property
    def record(self) -> dict[str, Any]:
        """Return JSON that is the same for two coders only if they give the same codes."""

    def codes(self, ids: pa.Array) -> NDArray[np.int64]:
        """Return the code of each id in an array of text or integers, or NO_CODE. A null may get any code."""

    def extends(self, record: Mapping[str, Any]) -> bool:
        """Return whether every id of the earlier coder with this record still has the same code."""


@dataclass(frozen=True)
class Coding:
    """A coding is one --vocabulary or --hash argument, ready for use."""

    flag: str
    columns: str  # as typed: `a,b`, `first..last`, a pattern or the name of a field
    value: str  # the path of the vocabulary, or the number of buckets
    coder: Coder
    keeps_unknown: bool = False  # An id without a code gets the one after the last, and is no error.
    is_inherited: bool = False  # It comes from the dataset of --append or --like, and applies only where it matches.

    def __str__(self) -> str:
        return f"{self.flag} {self.columns}={self.value}"
