"""What a copy of a dataset remembers of how the original was made, so that --add, --append and --like heed it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from mmaptool.store.manifest import Manifest

LINEAGE = "lineage"  # the key in the conventions of a dataset that is an input
# What says how values become fields. How a file is written, such as its delimiter, is that file's own affair.
REPEATED_OPTIONS = (
    *("fill", "na", "date_format"),
    *("chat", "max_length"),
    *("image_size", "short_side", "quality", "sample_rate", "mono"),
)
_OF_COLUMNS = ("field", "drop")
_OF_GROUPS = ("split_by", "split", "vocabulary", "hash")  # The last two show that groups went by ids, not codes.


def lineage_of(manifest: Manifest) -> dict[str, Any]:
    """Return the options that made a dataset's rows from raw files, and whether they were ever shuffled, as JSON."""
    options = options_behind(manifest)
    kept = (*REPEATED_OPTIONS, *_OF_COLUMNS, "tokenizer", "map", *(_OF_GROUPS if "split_by" in options else ()))
    lineage = {name: value for name, value in options.items() if name in kept}
    return {**lineage, "shuffle": True} if was_shuffled(manifest) else lineage


def options_behind(manifest: Manifest) -> dict[str, Any]:
    """Return the options of a dataset's first conversion and, for a copy, those of the original that still hold."""
    if not manifest.conversions:
        return {}
    own, earlier = dict(manifest.conversions[0]["options"]), _lineage_in(manifest.conversions[0])
    outdated: list[str] = []
    if any(name in own for name in (*_OF_COLUMNS, "map")):
        outdated += _OF_COLUMNS
    if "splits" not in own:  # Its rows did not stay in the splits that they came in.
        outdated += _OF_GROUPS
    elif "split_by" in earlier:
        del own["split"]  # which has only the splits' names
    return {name: value for name, value in earlier.items() if name not in outdated} | own


def was_shuffled(manifest: Manifest) -> bool:
    return any("shuffle" in made["options"] or "shuffle" in _lineage_in(made) for made in manifest.conversions)


def _lineage_in(conversion: Mapping[str, Any]) -> dict[str, Any]:
    formats = conversion.get("read_as", {}).get("formats", {}).values()
    return {name: value for conventions in formats for name, value in conventions.get(LINEAGE, {}).items()}
