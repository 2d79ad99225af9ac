"""Keeping what a pass has written when a late cell turns a field of int64 into one of float64.

Both take eight bytes, so units, shards and shuffles are cut as before. Each unit's folder moves to the new pass, with
that field rewritten, and the unit carries on as it would after a crash.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

from mmaptool.conversion.unit import Stage
from mmaptool.conversion.unit_folder import JOURNAL_NAME, open_unit_folder
from mmaptool.files import fs
from mmaptool.schema.cast import LossError, cast
from mmaptool.schema.rows import WrongGuess
from mmaptool.store.checksum import checksum_file
from mmaptool.store.manifest import array_of
from mmaptool.store.schema import FieldSpec
from mmaptool.store.writer import file_name
from mmaptool.units import MiB


def carry_over(earlier: Stage, stage: Stage) -> None:
    """Both are on a disk, and nothing else is running."""
    pairs = zip(earlier.layout.fields, stage.layout.fields, strict=True)
    widened = {number: spec for number, (before, spec) in enumerate(pairs) if before != spec}
    for name in set(fs.names(earlier.folder)) - set(fs.names(stage.folder)):
        old, new = Path(earlier.folder, name), Path(stage.folder, name)
        with open_unit_folder(str(old)) as folder:
            entries = list(folder.entries())
        (old / JOURNAL_NAME).unlink()  # until the new one is written, a crash makes this unit start over
        fs.sync_folder(old)
        old.rename(new)
        shards = [entry["shard"] for entry in entries if "shard" in entry]
        for number, spec in widened.items():
            for shard in shards:
                _widen_finished(stage, spec, shard)
            if entries and "open_shard" in entries[-1]:
                path = new / file_name(f"{len(shards):06d}", number, "values")
                _widen(path, stage.layout.opening(spec, "values"))
        with open_unit_folder(str(new)) as folder:
            for entry in entries:
                folder.append(entry)


def _widen_finished(stage: Stage, spec: FieldSpec, shard: dict[str, Any]) -> None:
    file = shard["files"][spec.name]["values"]
    path = Path(stage.folder, file["path"])
    _widen(path, stage.layout.header(*array_of(spec, "values", shard["rows"], file["bytes"] - file["offset"])))
    if stage.layout.checksums:
        file["xxh3_128"] = checksum_file(path)


def _widen(path: Path, header: bytes) -> None:
    with path.open("r+b") as file:
        file.write(header)
        while data := file.read(MiB):
            try:
                floats = cast(np.frombuffer(data, "<i8", len(data) // 8), np.dtype("<f8"))
            except LossError:
                raise WrongGuess from None  # reading the input again will name the cell
            file.seek(-len(data), 1)
            file.write(floats.tobytes().ljust(len(data)))
        fs.sync(file)
