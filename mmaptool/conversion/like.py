"""The options that --like takes from a dataset that exists, its model. --append implies --like."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from mmaptool.conversion.additions import model_for_fields, model_for_rows
from mmaptool.conversion.options import WriteOptions
from mmaptool.errors import MmaptoolError, UsageError
from mmaptool.files import fs
from mmaptool.inputs.dataset import coded_names, has_unknown_code, meaning_in
from mmaptool.inputs.lineage import REPEATED_OPTIONS, options_behind
from mmaptool.inputs.options import ReadOptions
from mmaptool.inputs.reader import Input
from mmaptool.schema import Model, Precedent
from mmaptool.shell import quoted
from mmaptool.store.manifest import MANIFEST_NAME, Manifest, datasets_in, is_dataset, read_manifest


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
    # Arrays and datasets hold finished fields, which need nothing that made the model's of text or images.
    has_raw_input = not all(item.error or item.format.reader.has_headers for item in inputs)
    behind = options_behind(manifest)
    recorded = behind if has_raw_input else first.get("options", {})
    made_with = {name: tuple(value) if isinstance(value, list) else value for name, value in recorded.items()}

    taken: dict[str, Any] = {"unknown": reading.unknown or "error"}
    if appended_to:
        taken["unknown"] = _unknown_for_append(reading.unknown, path, manifest)
        taken["split_by"] = _split_by_for_append(path, manifest, inputs, reading, writing)
    elif writing.split and not (writing.is_split_by_name or reading.split_by):
        taken["split_by"] = behind.get("split_by")
    if has_raw_input:
        taken |= {
            name: made_with[name] for name in REPEATED_OPTIONS if name in made_with and not getattr(reading, name)
        }
        if "tokenizer" in made_with and not reading.tokenizer:
            from mmaptool.conversion.steps.encoder import options_to_tokenize_like

            taken |= options_to_tokenize_like(manifest)
        if "map" in made_with and not reading.map:
            raise UsageError(f"the rows of {path} went through --map {made_with['map']}", "give that --map again")
    if not reading.field:
        taken |= {"field": made_with.get("field", ()), "drop": reading.drop or made_with.get("drop", ())}
    model = Model(path, manifest.fields, inherited=not reading.field)
    precedent = Precedent(path, behind, first.get("read_as"), meaning_in(manifest), has_unknown_code(manifest))
    return _with_codings(replace(reading, model=model, precedent=precedent, **taken), inputs, manifest)


def _with_codings(reading: ReadOptions, inputs: Sequence[Input], manifest: Manifest) -> ReadOptions:
    """Return the options with the model's --vocabulary and --hash, beside any that the user gave.

    An input that records its own coding holds finished codes. Any other holds ids.
    """
    earlier = [conversion for conversion in manifest.conversions if conversion.get("read_as", {}).get("codings")]
    datasets = (read_manifest(item.path) for item in inputs if item.format.name == "dataset")
    if not earlier or any(map(coded_names, datasets)) or (reading.view and reading.view.codings()):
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


def _split_by_for_append(
    path: str, manifest: Manifest, inputs: Sequence[Input], reading: ReadOptions, writing: WriteOptions
) -> str | None:
    """Return the --split-by to append with. Raise if a group could go to another split than its earlier rows did."""
    grouping = _grouping_of(manifest)
    if not grouping:
        return reading.split_by
    column, shares = grouping
    if writing.is_split_by_name and not reading.split_by:
        datasets = (read_manifest(item.path) if item.format.name == "dataset" else None for item in inputs)
        if all(each and _grouping_of(each) == grouping for each in datasets):
            return None  # They have been split by the same rule.
    if reading.split_by not in (None, column) or writing.split != shares:
        raise UsageError(
            f"{path} keeps each {column} in one split, and other shares or another column would mix them",
            "append with " + quoted("--split", ",".join(f"{name}={share}" for name, share in shares)),
        )
    return column


def _grouping_of(manifest: Manifest) -> tuple[str, tuple[Any, ...]] | None:
    """Return the column and the shares by which --split-by divided a dataset's rows, or None if it did not."""
    options = options_behind(manifest)
    return (options["split_by"], tuple(map(tuple, options["split"]))) if "split_by" in options else None
