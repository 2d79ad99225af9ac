"""What --update refuses to do without --force: to replace a dataset by one that has less."""

from __future__ import annotations

from collections.abc import Iterable

from mmaptool.conversion.checksums import ChecksumCache
from mmaptool.conversion.history import History
from mmaptool.conversion.recipe import Recipe
from mmaptool.errors import UsageError
from mmaptool.store.manifest import Manifest
from mmaptool.units import format_count

_HINT = "add --force to replace it all the same"


def refuse_dropping_rows(output: str, manifest: Manifest, recipe: Recipe, cache: ChecksumCache) -> None:
    """Raise if --update, which converts the inputs afresh, would lose rows or fields that those inputs lack.

    Such rows were appended from other files, or came from no file at all.
    """
    if manifest.additions:
        names = ", ".join(manifest.added_names)
        raise UsageError(f"{output} has added fields that would be lost: {names}", _HINT)
    if len(manifest.conversions) == 1 and recipe.reading.view and "view" in manifest.conversions[0]["options"]:
        return
    are_from_files = [any(conversion["inputs"]) for conversion in manifest.conversions]
    if not (are_from_files and all(are_from_files)):
        raise UsageError(f"{output} has rows that no file is known to hold, and they would be lost", _HINT)
    if len(manifest.conversions) == 1:
        return
    history = History(manifest.conversions, cache)
    dropped = history.first_unmatched_append(history.match(recipe))
    if dropped:
        cause = f"the rows of {history.name(dropped)} were appended to {output}, and would be lost"
        raise UsageError(cause, f"give that input as it was too; if it was corrected or is not wanted, {_HINT}")


def refuse_fewer_rows(output: str, old: Iterable[Manifest], new: Iterable[Manifest]) -> None:
    """Raise if the new splits have fewer rows than the old, as they would after an export that failed half way."""
    before, after = sum(manifest.rows for manifest in old), sum(manifest.rows for manifest in new)
    if after < before:
        raise UsageError(f"{output} has {format_count(before, 'row')}, and the inputs now give only {after:,}", _HINT)
