"""Lists that know which rows and which epoch they come from, which a transform is not otherwise told.

`decode_images` seeds its crops and names a corrupt image by them, even when it is called from the user's own transform.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


class EpochRows(list[int]):
    """EpochRows are the row numbers of a batch. They carry the epoch to workers, which may outlive it."""

    epoch_seed: str


class BytesRows(list[bytes]):
    """BytesRows are the values of a bytes field in a batch."""

    name: str
    numbers: list[int]
    epoch_seed: str | None  # It is None if the user's own sampler chose the rows.
    first_rows: Callable[[], list[bytes]]  # This returns the first bytes of each of the field's first rows.

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as a plain list, since the rest is of use only to the transform."""
        return list, (list(self),)
