"""Which inputs of an --append the dataset lacks. They are told by their bytes, wherever they lie."""

from __future__ import annotations

import bisect
import itertools
import warnings
from collections.abc import Iterable, Iterator, Sequence

from mmaptool.conversion.recipe import ChecksumCache, Recipe
from mmaptool.files.fs import Stamp
from mmaptool.inputs.finding import files_of
from mmaptool.inputs.reader import Input
from mmaptool.store.compact import NameIndex, compact
from mmaptool.store.manifest import Manifest

_REPEATS_NAMED = 5


def new_inputs(recipe: Recipe, manifest: Manifest, cache: ChecksumCache) -> Sequence[Input]:
    twins, read = compact(_twins(recipe.stamps, manifest, cache)), NameIndex(recipe.source.files())

    def twin_of(item: Input) -> tuple[str, str] | None:
        # A folder that is one input also holds files that are not read, and so were never recorded.
        own = [twins[place] for place in map(read.first, files_of(item)) if place is not None]
        return own[0] if own and all(own) else None

    held = compact(map(twin_of, recipe.inputs))
    _warn_of_repeats(filter(None, held))
    return compact(item for item, twin in zip(recipe.inputs, held, strict=True) if not twin)


def _twins(stamps: Sequence[Stamp], manifest: Manifest, cache: ChecksumCache) -> Iterator[tuple[str, str] | None]:
    """For each file whose bytes the dataset has had: its path, and what to call the file that had them."""
    lists = [conversion["inputs"] for conversion in manifest.conversions]
    starts = [0, *itertools.accumulate(sum(1 for _ in inputs) for inputs in lists)]
    sizes = NameIndex(str(size) for size, _ in itertools.chain(*lists))
    held = NameIndex(f"{size} {checksum}" for size, checksum in itertools.chain(*lists))
    first_path, is_suspect = cache.first_paths(), compact(str(each.size) in sizes for each in stamps)
    checksums = iter(cache.checksums(compact(itertools.compress(stamps, is_suspect))))
    for each, suspect in zip(stamps, is_suspect, strict=True):
        if suspect and (place := held.first(f"{each.size} {(checksum := next(checksums))}")) is not None:
            run = bisect.bisect_right(starts, place)
            yield each.path, first_path(checksum) or f"input {place - starts[run - 1] + 1:,} of conversion {run:,}"
        else:
            yield None


def _warn_of_repeats(twins: Iterable[tuple[str, str]]) -> None:
    """The same file again is no surprise."""
    repeats = (f"{path} has the same bytes as {earlier}" for path, earlier in twins if path != earlier)
    for repeat in itertools.islice(repeats, _REPEATS_NAMED):
        warnings.warn(f"{repeat}, whose rows are already there, so it is not added", stacklevel=1)
    if more := sum(1 for _ in repeats):
        warnings.warn(f"nor are {more:,} more with the bytes of earlier ones", stacklevel=1)
