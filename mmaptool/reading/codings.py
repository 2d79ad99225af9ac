"""How --vocabulary and --hash coded a dataset's ids. Datasets that differ in this cannot be read as one."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

from mmaptool.errors import InputError
from mmaptool.store.manifest import read_manifest

# For each field with coded ids, this has the manifest's record of each coded column, by the column's place.
Codings: TypeAlias = Mapping[str, Mapping[int, Any]]


def codings_of(folder: str) -> Codings:
    """Return how the dataset in this folder coded its ids."""
    from mmaptool.inputs.dataset import meaning_in
    from mmaptool.schema.coding import IDS_OF

    try:
        manifest = read_manifest(folder)
    except InputError:  # The files that are mapped outlast a manifest that has been removed.
        return {}
    meaning, codings = meaning_in(manifest), {}
    for spec in manifest.fields:
        subjects = enumerate(IDS_OF + name for name in spec.columns or [spec.name])
        records = {place: meaning[subject] for place, subject in subjects if subject in meaning}
        if records:
            codings[spec.name] = records
    return codings


def common_codings(sources: Iterable[tuple[str, Codings]]) -> Codings:
    """Return the codings that some named sources share, or raise if one code would stand for different ids."""
    common: Codings | None = None
    for source, codings in sources:
        common = codings if common is None else common
        for name in (name for name in {**common, **codings} if common.get(name) != codings.get(name)):
            how = "by another vocabulary or hash" if name in common and name in codings else "otherwise"
            raise InputError(
                f"the ids of {name!r} were coded {how} in {source} than in an earlier one",
                "convert them all with the same --vocabulary or --hash",
            )
    return common or {}
