"""What a conversion needs of an open dataset. The classes that provide it are in `reading`, a package above."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from mmaptool.store.schema import FieldSpec


class OpenField(Protocol):
    """An OpenField is a `FieldReader`, which gives any of a field's rows."""

    spec: FieldSpec
    rows: int

    def take(self, rows: NDArray[np.int64]) -> Any: ...

    def row_shapes(self, rows: NDArray[np.int64]) -> NDArray[np.int64]: ...


class OpenRows(Protocol):
    """OpenRows is a `Storage`: the fields of a dataset or a view. It pickles small, for a cluster's workers."""

    @property
    def readers(self) -> Mapping[str, OpenField]: ...

    @property
    def fingerprint(self) -> str: ...

    def folders(self) -> Sequence[str | None]: ...
