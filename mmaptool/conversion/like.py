"""The options that --like takes from a dataset that exists, its model. --append implies --like."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from mmaptool.conversion.additions import model_for_fields, model_for_rows
from mmaptool.conversion.options import WriteOptions
from mmaptool.errors import MmaptoolError, UsageError
from mmaptool.files import fs
from mmaptool.inputs.dataset import coded_names, has_unknown_code, meaning_in
from mmaptool.inputs.lineage import inherited_by
from mmaptool.inputs.options import ReadOptions
from mmaptool.inputs.reader import Input
from mmaptool.schema import Model, Precedent
from mmaptool.shell import quoted
from mmaptool.store.manifest import MANIFEST_NAME, Manifest, datasets_in, is_dataset, read_manifest

# What says how values become fields. How a file is written, such as its delimiter, is that file's own affair.
_INHERITED = (
    *("fill", "na", "date_format"),
    *("chat", "max_length"),
    *("image_size", "short_side", "quality", "sample_rate", "mono"),
)


def take_after(
    output: str,
    inputs: Sequence[Input],
    reading: ReadOptions,
    writing: WriteOptions,
    *,
    append: bool,
    add: bool = False,
) -> ReadOptions:
    """Return the reading options, completed from an existing dataset, so that new rows are made just as its rows were.

    That dataset, the model, is the one that is appended to, or else the one that --like names. Options that the user
    gave are kept. With no model, nothing changes.
    """
    appended_to = _manifest_if_sound(output) if append else None
    path = output if appended_to else reading.like
    if not path:
        return reading
    if not (appended_to or is_dataset(path) or datasets_in(path)):
        raise UsageError(f"--like {path} is not a dataset", "name the output of an earlier conversion")
    manifest = appended_to or first_manifest(path)
    if add:
        manifest = model_for_fields(manifest, path, reading)
    else:
        manifest = model_for_rows(manifest, path, inputs, append=appended_to is not None)
    first = manifest.conversions[0] if manifest.conversions else {}
    recorded = first.get("options", {})
    made_with = {name: tuple(value) if isinstance(value, list) else value for name, value in recorded.items()}
    has_raw_input = not all(item.error or item.format.reader.has_headers for item in inputs)
    if has_raw_input:
        made_with = _with_image_options(made_with, inherited_by(manifest))

    taken: dict[str, Any] = {"unknown": reading.unknown or "error"}
    if appended_to:
        taken["unknown"] = _unknown_for_append(reading.unknown, path, manifest)
        if made_with.get("split_by"):
            _refuse_other_groups(path, made_with, reading, writing)
            taken["split_by"] = made_with["split_by"]
    # Arrays and datasets hold finished fields, which need nothing that made the model's of text or images.
    if has_raw_input:
        taken |= {name: made_with[name] for name in _INHERITED if name in made_with and not getattr(reading, name)}
        if "tokenizer" in made_with and not reading.tokenizer:
            from mmaptool.conversion.steps.encoder import options_to_tokenize_like

            taken |= options_to_tokenize_like(manifest)
        if "map" in made_with and not reading.map:
            raise UsageError(f"the rows of {path} went through --map {made_with['map']}", "give that --map again")
    if not reading.field:
        taken |= {"field": made_with.get("field", ()), "drop": reading.drop or made_with.get("drop", ())}
    model = Model(path, manifest.fields, inherited=not reading.field)
    precedent = Precedent(path, recorded, first.get("read_as"), meaning_in(manifest), has_unknown_code(manifest))
    return _with_codings(replace(reading, model=model, precedent=precedent, **taken), inputs, manifest)


def _with_image_options(made_with: Mapping[str, Any], lineage: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options of a model, with those that shaped its images if it is a copy of another dataset."""
    options = {name: tuple(value) if isinstance(value, list) else value for name, value in lineage.items()}
    jpegs = [f"{name}:jpeg" for name in options.pop("jpeg", ())]
    return {**options, **made_with} | ({"field": (*made_with.get("field", ["*"]), *jpegs)} if jpegs else {})


def _with_codings(reading: ReadOptions, inputs: Sequence[Input], manifest: Manifest) -> ReadOptions:
    """Return the options with the model's --vocabulary and --hash, beside any that the user gave.

    An input that records its own coding holds finished codes. Any other holds ids.
    """
    earlier = [conversion for conversion in manifest.conversions if conversion.get("read_as", {}).get("codings")]
    datasets = reading.view.paths() if reading.view else (item.path for item in inputs if item.format.name == "dataset")
    if not earlier or any(coded_names(read_manifest(path)) for path in datasets if is_dataset(path)):
        return reading
    from mmaptool.conversion.codings import with_codings  # It loads pyarrow.

    return with_codings(reading, earlier[-1]["read_as"]["codings"])


def first_manifest(path: str) -> Manifest:
    """Return the manifest of a dataset or, for a folder of splits, of the first: they all have the same fields."""
    splits = [] if fs.is_file(fs.join(path, MANIFEST_NAME)) else datasets_in(path)
    return read_manifest(fs.join(path, *splits[:1]))


def _manifest_if_sound(output: str) -> Manifest | None:
    """Return the output's manifest, or None if the output is yet to be made or will be refused as damaged."""
    try:
        return first_manifest(output)
    except (MmaptoolError, OSError):
        return None


def _unknown_for_append(given: str | None, path: str, manifest: Manifest) -> str | None:
    """Return the --unknown to append with. A dataset that has a code for unknown names keeps using it."""
    if not has_unknown_code(manifest):
        return given
    if given == "add":
        raise UsageError(
            f"{path} was made with --unknown last, so a new category would take the code of the unknown ones",
            "leave out --unknown, or convert all the data again",
        )
    return given or "last"


def _refuse_other_groups(path: str, made_with: Mapping[str, Any], reading: ReadOptions, writing: WriteOptions) -> None:
    """Raise if an append could put a group of --split-by in another split than the one that has its earlier rows."""
    shares = tuple(map(tuple, made_with["split"]))
    if reading.split_by not in (None, made_with["split_by"]) or writing.split != shares:
        raise UsageError(
            f"{path} keeps each {made_with['split_by']} in one split, "
            "and other shares or another column would mix them",
            "append with " + quoted("--split", ",".join(f"{name}={share}" for name, share in shares)),
        )
