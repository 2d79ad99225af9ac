"""The page of `inspect --html`, which a notebook also shows for a Dataset."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from mmaptool.display import distributions, pages
from mmaptool.display.data import FIELDS_SHOWN, field_rows, fields_left_out, headline, shortened
from mmaptool.display.examples import Example, Gallery
from mmaptool.display.table import Remark, Table
from mmaptool.display.tokens import find_tokenizer
from mmaptool.files import fs
from mmaptool.inputs.options import ReadOptions
from mmaptool.inputs.text.tokenizer import Tokenizer
from mmaptool.inspection import browsing
from mmaptool.inspection.browsing import Browsable
from mmaptool.inspection.inspection import Inspection
from mmaptool.inspection.sampling import FieldSample, sample_field
from mmaptool.reading.dataset import Dataset
from mmaptool.reading.meanings import holds_tokens
from mmaptool.store.schema import FieldSpec
from mmaptool.units import format_count

_SPLITS_SHOWN = 6
_EXAMPLES = {"page": 12, "notebook": 4}
_MOST_HISTOGRAMS = {"page": 400, "notebook": 12}
_MOST_CLASS_TABLES = 20
_NOTE_CHARACTERS = 300
_HELD = {"first": "the first {}", "random": "{} from files that were chosen at random"}


def save_data_page(
    path: str | os.PathLike[str], paths: Sequence[str], found: Inspection, options: ReadOptions, tokenizer: str | None
) -> None:
    """Write the page of what `inspect` found at some `paths`."""
    by_split = found.splits or {"": found}
    splits = {
        name: browsing.of_inputs(split.summary, options)
        for name, split in itertools.islice(by_split.items(), _SPLITS_SHOWN)
    }
    lines = [f"{name}/ {headline(split.summary)}" for name, split in (found.splits or {}).items()]
    if len(lines) > len(splits):
        lines[len(splits) :] = [f"The other {len(lines) - len(splits):,} splits are not shown."]
    # Only the name is shown, since a page is passed on and a URL may hold a password.
    title = fs.name(fs.absolute(fs.parse_pattern(paths[0]))) + (f" and {len(paths) - 1:,} more" if paths[1:] else "")
    values = _contents(found.summary.fields, splits, tokenizer, "page")
    pages.save(path, pages.render("data.html", title=title, headline=headline(found.summary), splits=lines, **values))


def render_dataset(dataset: Dataset) -> str:
    """Return what a notebook shows for an open dataset. Remote rows are not fetched just to be shown."""
    storage = dataset._own_storage()
    if storage.origin is None:
        return pages.render("data.html", title=None, headline="The dataset is closed.", splits=[], **_contents([], {}))
    fields = [reader.spec for reader in storage.readers.values()]
    values = _contents(fields, {} if storage.downloads else {"": browsing.of_storage(storage)})
    return pages.render("data.html", title=None, headline=format_count(len(dataset), "row"), splits=[], **values)


def _contents(
    fields: Sequence[FieldSpec], splits: Mapping[str, Browsable], tokenizer: str | None = None, place: str = "notebook"
) -> dict[str, Any]:
    """Return the values for the template: the fields, some examples, and what a sample of each field holds."""
    splits = {name: data for name, data in splits.items() if data.rows}
    sampled = _sample(splits)
    gallery = Gallery({})
    gallery.tokenizers = dict(_tokenizers([spec for spec, _ in sampled], splits, tokenizer, gallery))
    examples = _examples(gallery, splits, _EXAMPLES[place])
    histograms = [each for spec, samples in sampled for each in distributions.histograms(spec, samples)]
    if len(histograms) > _MOST_HISTOGRAMS[place]:
        gallery.notes[f"Only the first {_MOST_HISTOGRAMS[place]} of {len(histograms):,} histograms are shown."] = None
    classes = [(spec, samples) for spec, samples in sampled if any(each.classes for each in samples.values())]
    rows = [(shortened(name, 80), kind, Remark(shortened(notes, 200))) for name, kind, notes in field_rows(fields, {})]
    return {
        "fields": Table(rows),
        "fields_left_out": fields_left_out(fields),
        "examples": examples,
        "has_media": any(value.image or value.sound or value.spans for each in examples for value in each.values),
        "classes": [distributions.class_counts(*each) for each in classes[:_MOST_CLASS_TABLES]],
        "histograms": histograms[: _MOST_HISTOGRAMS[place]],
        "missing": distributions.missing_values(sampled) if sampled else None,
        "sampling": _sampling(splits, sampled),
        "notes": [shortened(note, _NOTE_CHARACTERS) for note in gallery.notes],
    }


def _sample(splits: Mapping[str, Browsable]) -> list[tuple[FieldSpec, dict[str, FieldSample]]]:
    """Return each of the first fields that all the splits have, with its sample in each."""
    first = next(iter(splits.values()), Browsable({}))
    specs = [reader.spec for reader in first.readers.values()][:FIELDS_SHOWN]
    sampled = []
    for spec in specs:
        if all(spec.name in data.readers for data in splits.values()):
            samples = {
                name: sample_field(data.readers[spec.name], len(specs) * len(splits), data.unknown_id(spec.name))
                for name, data in splits.items()
            }
            sampled.append((spec, samples))
    return sampled


def _tokenizers(
    fields: Sequence[FieldSpec], splits: Mapping[str, Browsable], given: str | None, gallery: Gallery
) -> Iterator[tuple[str, Tokenizer | None]]:
    """Yield the name of each field of tokens with its tokenizer, which is loaded once. Note any that is not found."""
    folders = [folder for data in splits.values() for folder in data.folders]
    loaded: dict[str, Tokenizer | None] = {}
    for spec in filter(holds_tokens, fields):
        checksum = str((spec.tokenizer or {}).get("checksum"))
        if checksum not in loaded:
            loaded[checksum] = find_tokenizer(spec.tokenizer, folders, given)
        if not loaded[checksum]:
            note = f"The tokenizer of {spec.name} was not found. To see text, give it to `inspect` with --tokenizer."
            gallery.notes[note] = None
        yield spec.name, loaded[checksum]


def _examples(gallery: Gallery, splits: Mapping[str, Browsable], count: int) -> list[Example]:
    """Return evenly spaced rows of each split.

    The splits take turns as the examples are made, so that each has some pictures if the page runs out of room.
    """
    turns = []
    for number, (name, data) in enumerate(splits.items()):
        rows = np.unique(np.linspace(0, data.rows - 1, max(1, count // len(splits))).astype(np.int64))
        turns += [(turn, number, name, row) for turn, row in enumerate(rows.tolist())]
    made = {}
    for _, number, name, row in sorted(turns):
        place = "a sampled file" if splits[name].is_shuffled else f"row {row:,}"
        made[number, row] = gallery.example(splits[name], row, f"{name}, {place}" if name else place)
    return [made[key] for key in sorted(made)]


def _sampling(
    splits: Mapping[str, Browsable], sampled: Sequence[tuple[FieldSpec, Mapping[str, FieldSample]]]
) -> tuple[str, Table | None]:
    """Say which rows the figures are of, with a table of the fields of which only some were read."""
    held = [data for data in splits.values() if not data.is_whole]
    scope = "all the rows"
    if held:
        scope = _HELD["random" if held[0].is_shuffled else "first"].format(format_count(held[0].rows, "row"))
    rows = [
        [shortened(spec.name, 80), *map(distributions.extent_of, samples.values())]
        for spec, samples in sampled
        if not all(sample.is_whole for sample in samples.values())
    ]
    if not rows:
        return f"The figures are of {scope}.", None
    text = (
        f"The figures are of {scope}, except for the fields below. Of those, evenly spaced runs of rows were read, "
        "and only the start of a very long row. `mmaptool inspect --stats` reads everything."
    )
    return text, Table(rows, ["", *(name or "read" for name in splits)], right=range(1, 1 + len(splits)))
