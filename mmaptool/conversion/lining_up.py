"""Lining the inputs of --add up with the dataset: which split each belongs to, and whether their order can be right."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

from mmaptool.conversion.recipe import Recipe
from mmaptool.errors import UsageError
from mmaptool.files import fs
from mmaptool.files.fs import Stamp
from mmaptool.inputs.lineage import was_shuffled
from mmaptool.inputs.reader import Input
from mmaptool.inputs.splits import with_named_splits
from mmaptool.shell import quoted
from mmaptool.store.checksum import checksum_file
from mmaptool.store.compact import checksum_of
from mmaptool.store.manifest import MANIFEST_NAME, Manifest, datasets_in, is_dataset, read_manifest

_CONVERT_AGAIN = "convert the input again with all the fields that you want, and with --force in place of --add"


def splits_to_add_to(output: str) -> list[str]:
    """Return the names of the output's splits, or none if it is one dataset. Raise if it is neither."""
    if fs.is_file(fs.join(output, MANIFEST_NAME)) and is_dataset(output):
        return []
    names = [name for name in datasets_in(output) if is_dataset(fs.join(output, name))] if fs.is_folder(output) else []
    if not names:
        raise UsageError(f"--add needs a dataset to add to, and {output} is none", "leave out --add to make one")
    return names


def with_splits_of(output: str, names: Sequence[str], inputs: Sequence[Input]) -> Sequence[Input]:
    """Return the inputs, each marked with the split of the output that it adds to. Every split needs some."""
    hint = f"name the inputs after the splits, or add to one at a time, with {quoted('-o', fs.join(output, names[0]))}"
    try:
        inputs = with_named_splits(inputs)
    except UsageError as error:
        raise UsageError(f"{output} has the splits {', '.join(names)}, and {error.cause}", hint) from None
    named = sorted({item.split for item in inputs})
    if named != sorted(names):
        raise UsageError(f"{output} has the splits {', '.join(names)}, and the inputs name {', '.join(named)}", hint)
    return inputs


def check_order(
    path: str, manifest: Manifest, recipe: Recipe, stamps: Sequence[Stamp], checksums: Sequence[str], *, force: bool
) -> None:
    """Raise where the manifest shows that the input's rows are in another order than those of the dataset at `path`.

    `stamps` and `checksums` are those of the input files other than the dataset itself.
    """

    def sources() -> Iterable[str]:
        return (checksum for made in manifest.conversions for _, checksum in made["inputs"])

    are_same_files = bool(checksums) and _sum_of(checksums) == _sum_of(sources())
    if are_same_files and checksum_of(map(str.encode, checksums)) != checksum_of(map(str.encode, sources())):
        cause = f"{path} was made from these files in another order, so the rows would not line up"
        raise UsageError(cause, "name the files in the order in which they were converted and appended")
    view = recipe.reading.view
    folders = [each for each in view.folders() if not each or fs.resolve(each) != fs.resolve(path)] if view else []
    if not (stamps or folders):
        return  # The input is the dataset itself.
    if was_shuffled(manifest):
        _refuse_source_of_shuffle(path, manifest, recipe, folders, checksums)
        shuffled: str | None = path
    else:
        others = [*filter(None, folders), *(item.path for item in recipe.inputs if item.format.name == "dataset")]
        shuffled = next((each for each in others if was_shuffled(read_manifest(each))), None)
    if shuffled and not force:
        raise UsageError(
            f"{shuffled} is shuffled, so its rows would not line up with any in the order of the original files",
            "compute the field from the dataset's own rows with --map, or add --force if the input follows their order",
        )


def _sum_of(checksums: Iterable[str]) -> int:
    """Return a number that is the same for the same checksums in any order."""
    return sum(int(checksum, 16) for checksum in checksums)


def _refuse_source_of_shuffle(
    path: str, manifest: Manifest, recipe: Recipe, folders: Sequence[str | None], checksums: Sequence[str]
) -> None:
    """Raise for an input that the shuffle was made from. Of any other, only the user knows the order."""
    given = {*checksums[:1], *(checksum_file(fs.join(each, MANIFEST_NAME)) for each in folders if each)}
    given |= {recipe.options["view"]} if recipe.reading.view else set()
    for made in manifest.conversions:
        sources = itertools.chain([made["options"].get("view")], (checksum for _, checksum in made["inputs"]))
        if made["options"].get("shuffle") and not given.isdisjoint(sources):
            cause = f"{path} holds the rows of this input in shuffled order, so they would not line up"
            raise UsageError(cause, _CONVERT_AGAIN)
