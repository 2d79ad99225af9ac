"""What a copy of a dataset remembers of how the original was made, so that --add, --append and --like heed it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from mmaptool.schema.picks import typed_as
from mmaptool.store.manifest import Manifest

LINEAGE = "lineage"  # the key in the conventions of a dataset that is an input
_IMAGE_OPTIONS = ("image_size", "short_side", "quality")


def lineage_of(manifest: Manifest) -> dict[str, Any]:
    """Return whether a dataset's rows were ever shuffled, and how its images were shrunk and encoded, as JSON."""
    lineage = inherited_by(manifest)
    for options in (conversion["options"] for conversion in reversed(manifest.conversions)):
        own = {name: options.get(name) for name in ("shuffle", *_IMAGE_OPTIONS)}
        own["jpeg"] = [name for name in typed_as("jpeg", options.get("field", ())) if _holds_bytes(manifest, name)]
        lineage |= {name: value for name, value in own.items() if value}
    return lineage


def inherited_by(manifest: Manifest) -> dict[str, Any]:
    """Return the lineage of the datasets that this one was converted from."""
    formats: list[Mapping[str, Any]] = [
        conventions
        for conversion in reversed(manifest.conversions)
        for conventions in conversion.get("read_as", {}).get("formats", {}).values()
    ]
    return {name: value for conventions in formats for name, value in conventions.get(LINEAGE, {}).items()}


def _holds_bytes(manifest: Manifest, name: str) -> bool:
    return any((spec.name, spec.kind) == (name, "bytes") for spec in manifest.fields)
