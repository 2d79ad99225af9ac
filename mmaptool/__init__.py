"""Convert training data to memory-mapped shards, read it safely, and learn whether it fits before you train."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.3.0"
__all__ = [
    "Dataset",
    "Field",
    "MmaptoolError",
    "check",
    "convert",
    "host",
    "join",
    "mix",
    "open",
    "plan",
    "shared_array",
    "shared_dict",
    "shared_list",
    "write",
]

if TYPE_CHECKING:
    from mmaptool.conversion.api import convert, write
    from mmaptool.errors import MmaptoolError
    from mmaptool.fit.plan.api import plan
    from mmaptool.fit.rehearsal.api import check
    from mmaptool.machine.shm.arrays import shared_array
    from mmaptool.machine.shm.dicts import shared_dict
    from mmaptool.machine.shm.lists import shared_list
    from mmaptool.machine.system.probe import host
    from mmaptool.reading.dataset import Dataset
    from mmaptool.reading.field import Field
    from mmaptool.reading.joining import join
    from mmaptool.reading.mixing import mix
    from mmaptool.reading.opening import open

# Names load on first use, so that a DataLoader worker pays only for the reader.
_HOMES = {
    "Dataset": "reading.dataset",
    "Field": "reading.field",
    "MmaptoolError": "errors",
    "check": "fit.rehearsal.api",
    "convert": "conversion.api",
    "host": "machine.system.probe",
    "join": "reading.joining",
    "mix": "reading.mixing",
    "open": "reading.opening",
    "plan": "fit.plan.api",
    "shared_array": "machine.shm.arrays",
    "shared_dict": "machine.shm.dicts",
    "shared_list": "machine.shm.lists",
    "write": "conversion.api",
}


def __getattr__(name: str) -> Any:
    """Import a public name on its first use, so that `import mmaptool` stays quick, in a DataLoader's workers too."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
