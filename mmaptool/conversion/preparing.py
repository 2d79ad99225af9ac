"""From the arguments of a conversion to its recipe: which files are read, in what order, and like which dataset."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from mmaptool.conversion.options import RunOptions, WriteOptions
from mmaptool.conversion.precedent import refuse_changed_rule
from mmaptool.conversion.recipe import Recipe
from mmaptool.conversion.sizing import split_rows
from mmaptool.errors import UsageError
from mmaptool.files import fs
from mmaptool.inputs import splits, strays
from mmaptool.inputs.finding import Found, find, sources_beside
from mmaptool.inputs.idle_options import refuse_idle_options
from mmaptool.inputs.label_files import LABELLED_FORMATS, attach_labels
from mmaptool.inputs.options import ReadOptions
from mmaptool.inputs.reader import Input
from mmaptool.shell import quoted, quoted_path
from mmaptool.store.compact import compact
from mmaptool.store.manifest import read_manifest


def find_inputs(arguments: Sequence[fs.PathName], output: str, reading: ReadOptions, running: RunOptions) -> Found:
    """Return the inputs that the arguments lead to, with paths that every worker can open."""
    # An output folder is passed over. A plain file among the inputs may be someone's data, so it is refused later.
    inputs, left_out = find(arguments, reading, output=output)
    for item in inputs:
        if item.format.name == "dataset":
            _refuse_newer_sources(item.path)
    if reading.labels or any(item.format.name in LABELLED_FORMATS for item in inputs):
        inputs = attach_labels(inputs, reading)
    if not running.scheduler:
        return Found(inputs, left_out)
    for item in inputs:
        if fs.has_secrets(item.path):
            raise UsageError(
                f"{item.path} needs its password or query, which is never sent to a cluster",
                "name it as s3:// or gs://, and give the workers credentials",
            )
    # A cluster's workers have working folders of their own.
    absolute = (
        replace(item, path=fs.absolute(item.path), root=item.root and fs.absolute(item.root)) for item in inputs
    )
    return Found(compact(absolute), left_out)


def _refuse_newer_sources(dataset: str) -> None:
    """Raise if an input folder holds both a dataset and its source files, and those have changed since it was made.

    Such a folder is read as the dataset, so the new data would be left out in silence.
    """
    if not sources_beside(dataset):
        return
    conversions = read_manifest(dataset).conversions
    had = Counter(size for conversion in conversions for size, _ in conversion["inputs"])
    found = find([dataset], ReadOptions(skip_bad=True), output=dataset).inputs
    formats = {name for conversion in conversions for name in conversion["options"]["input_formats"]}
    if Counter(item.size for item in found if item.format.name in formats) - had:
        raise UsageError(
            f"{dataset} holds both a dataset and the files that it was made from, which have changed since",
            f"bring it up to date with `mmaptool convert {quoted_path(dataset)} -o {quoted(dataset)} --update`, "
            "or name the files with a pattern",
        )


def open_recipe(
    inputs: Sequence[Input], output: str, reading: ReadOptions, writing: WriteOptions, running: RunOptions
) -> Recipe:
    """Bundle the inputs and options as a recipe. With --like or --append, it inherits that dataset's options."""
    if not (reading.like or running.append):
        refuse_idle_options(inputs, reading)
        return _with_classes_mixed(Recipe.open(inputs, reading, writing))
    from mmaptool.conversion.like import first_manifest, take_after

    completed = take_after(output, inputs, reading, writing, append=running.append, add=running.add)
    # Only the options that were given are judged, but --quality may be for a field that is inherited.
    refuse_idle_options(inputs, replace(reading, field=completed.field) if reading.quality else reading)
    recipe = Recipe.open(inputs, completed, writing)
    model = recipe.reading.model
    if model:
        refuse_changed_rule(recipe.intake, model.path, first_manifest(model.path))
    return _with_classes_mixed(recipe)


def _with_classes_mixed(recipe: Recipe) -> Recipe:
    """Return the recipe changed so that --split is stratified, if its inputs are sorted by class, as image folders are.

    A plain cut would put whole classes in one split. The files are reordered, or else the rows are shuffled.
    """
    writing, intake = recipe.writing, recipe.intake
    is_cut_in_order = writing.split and not (writing.shuffle or recipe.reading.split_by or writing.is_split_by_name)
    if not (is_cut_in_order and intake.first_reader.categories()):
        return recipe
    if len(recipe.inputs) == 1 or not intake.context(intake.inputs[0]):  # An archive's members cannot be reordered.
        return replace(recipe, writing=replace(writing, shuffle=True))
    ends = [rows.stop for rows in split_rows(len(recipe.inputs), writing.split, {}).values()]
    return Recipe.open(splits.stratified(recipe.inputs, intake.context, ends), recipe.reading, writing)


def mark_if_among_inputs(output: str, inputs: Sequence[Input]) -> None:
    """Mark an output file that lies in one of the input folders, so that a later run does not read it as an input."""
    if not (fs.storage_of(output).is_local and fs.is_file(output)):
        return
    for root, items in itertools.groupby(inputs, lambda item: item.root):
        if root and fs.storage_of(root).is_local and Path(fs.resolve(output)).is_relative_to(fs.resolve(root)):
            strays.mark_as_output(output, next(items).path)
            return
