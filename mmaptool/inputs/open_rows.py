"""What a conversion needs of an open dataset. The classes that provide it are in `reading`, a package above."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from mmaptool.files import fs
from mmaptool.store.manifest import MANIFEST_NAME, is_dataset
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

    def paths(self) -> Sequence[str]: ...

    def codings(self) -> Mapping[str, Mapping[int, Any]]: ...


def files_beneath(view: OpenRows) -> list[str]:
    """Return the files that converting a view must not replace. A manifest stands for its dataset."""
    return [fs.join(path, MANIFEST_NAME) if is_dataset(path) else path for path in view.paths()]
