"""The fields that --add gave a dataset, and what they mean for --like and --append."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from mmaptool.errors import UsageError
from mmaptool.inputs.options import ReadOptions
from mmaptool.inputs.reader import Input
from mmaptool.shell import quoted
from mmaptool.store.manifest import Manifest


def model_for_rows(manifest: Manifest, path: str, inputs: Sequence[Input], *, append: bool) -> Manifest:
    """Return what new rows must be like, for --like or --append.

    Raw files give only the fields that the dataset started with. That is enough for --like, since the others can then
    be added in the same way, but not for --append.
    """
    if not manifest.additions or all(item.format.name in ("dataset", "view") for item in inputs):
        return manifest
    if append:
        raise UsageError(
            f"the new rows would lack {', '.join(manifest.added_names)}, which {path} got through --add",
            f"convert the input to a dataset of its own with {quoted('--like', path)} --unknown add, "
            "--add those fields to it, and append that dataset",
        )
    return manifest.without_fields(manifest.added_names)


def model_for_fields(manifest: Manifest, path: str, reading: ReadOptions) -> Manifest:
    """Return what the fields of `--add --like` must be like: a dataset of just those that the model's --add gave.

    If the model had several, the one with the same --field and --map is meant.
    """
    if not manifest.additions:
        raise UsageError(f"--like {path} has no field that came from --add", "leave out --like")
    meant = [
        addition
        for addition in manifest.additions
        if len(manifest.additions) == 1
        or (tuple(addition["options"].get("field", ())), addition["options"].get("map")) == (reading.field, reading.map)
    ]
    if len(meant) != 1:
        raise UsageError(
            f"--add was used on {path} several times, for {', '.join(manifest.added_names)}",
            "give the same --field or --map as the time that you mean",
        )
    others = {spec.name for spec in manifest.fields} - set(meant[0]["fields"])
    return replace(manifest.without_fields(others), conversions=(meant[0],), additions=())
