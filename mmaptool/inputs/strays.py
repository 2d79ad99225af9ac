"""The files that are found among the data and are no part of it: litter, notes, second names and earlier outputs."""

from __future__ import annotations

import functools
import itertools
import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from mmaptool.files import fs
from mmaptool.inputs.reader import Input
from mmaptool.store.compact import NameIndex, compact, compact_array

# What operating systems, Spark and publishers leave beside data. Not every name with a leading underscore: cameras
# write _DSC0001.JPG.
_LITTER = re.compile(
    r"\..*|~\$.*|__MACOSX|__pycache__|\$RECYCLE\.BIN|lost\+found|@eaDir|(?:eh)?thumbs\.db|desktop\.ini|Icon\r"
    r"|_SUCCESS|_temporary|_(?:common_)?metadata|_(?:started|committed)_.*|meta\.pkl|dataset_(?:infos?|dict)\.json"
    r"|cache-[0-9a-f]{16}(?:_[0-9]+_of_[0-9]+)?\.arrow"
    r"|(?:MD5|SHA\d+)SUMS?(?:\.txt)?",
    re.IGNORECASE | re.DOTALL,
)
_LITTER_ENDINGS = ("~", "_$folder$", ".crc", ".md5", ".sha1", ".sha256", ".sha512")
_NOTE = re.compile(
    r"(README|LICEN[CS]E|COPYING|NOTICE|CITATION|CHANGELOG)(?:\.(?:md|txt|rst|html|cff))?", re.IGNORECASE
)
_OUTPUTS_NAME = ".mmaptool-outputs.json"


def is_litter(name: str) -> bool:
    """Return whether a file or folder of this name is never data, and so is passed over without a word."""
    return name.lower().endswith(_LITTER_ENDINGS) or _LITTER.fullmatch(name) is not None


def is_note(name: str) -> bool:
    """Return whether a file of this name usually tells of the data beside it, as README.md does."""
    return _NOTE.fullmatch(name) is not None


def is_stray(name: str) -> bool:
    """Return whether a file of this name is litter or a note."""
    return is_litter(name) or is_note(name)


def without_notes(inputs: Sequence[Input]) -> Sequence[Input]:
    """Return the inputs without the notes, unless those are documents like the rest.

    A license.txt among other .txt documents is one of them. LICENSE.txt, in capitals, is their license.
    """

    def is_found_note(item: Input) -> bool:
        return item.format.name == "note"

    documents = {fs.suffix(item.path).lower(): item.format for item in inputs if item.format.name == "text"}

    def kept() -> Iterator[Input]:
        """Yield the data files, and any file named like a README or license that is really one of the documents."""
        for item in inputs:
            stem, suffix = os.path.splitext(fs.name(item.path)) if is_found_note(item) else ("", "")
            if not is_found_note(item):
                yield item
            elif suffix.lower() in documents and not stem.isupper():
                yield replace(item, format=documents[suffix.lower()])

    return compact(kept())


def without_repeats(inputs: Sequence[Input]) -> Sequence[Input]:
    """Return each input once, though several arguments or links lead to it, so that its rows are not repeated.

    It keeps the path with the fewest links. Two links to a file that is no input stay two inputs: that is how caches
    keep files that have the same bytes.
    """
    real_folder = functools.lru_cache(fs.resolve)

    @functools.lru_cache
    def links_on_way_to(path: str) -> int:
        above = fs.parent(path)
        is_top = above == path or not fs.storage_of(path).is_local
        return 0 if is_top else int(os.path.islink(path)) + links_on_way_to(above)

    def place_of(item: Input) -> str:
        if not fs.storage_of(item.path).is_local or not item.size:
            return fs.resolve(item.path)
        return fs.join(real_folder(fs.parent(item.path)), fs.name(item.path))

    places = NameIndex(map(place_of, inputs))
    link_counts = compact_array((links_on_way_to(item.path) for item in inputs), "u2")

    @functools.lru_cache
    def most_direct(place: str) -> int:
        return min(places.places(place), key=link_counts.item)

    def is_first_choice(number: int, item: Input) -> bool:
        if link_counts[number] and item.size and os.path.islink(item.path) and fs.resolve(item.path) in places:
            return False
        return number == most_direct(place_of(item))

    return compact(item for number, item in enumerate(inputs) if is_first_choice(number, item))


def mark_as_output(path: str, source: str) -> None:
    """Note in a hidden file that `path` is an output, so that converting its folder again does not read it as data.

    `source` is one of the inputs that it was made from. The note holds only while that exists.
    """
    folder = fs.parent(fs.absolute(path))
    entry = {"bytes": fs.size(path), "source": os.path.relpath(source, folder)}
    with fs.replacing(fs.join(folder, _OUTPUTS_NAME)) as file:
        file.write(json.dumps(_outputs_in(folder) | {fs.name(path): entry}).encode())


def without_outputs(inputs: Sequence[Input]) -> Sequence[Input]:
    """Return the inputs without earlier outputs that lie among their own sources, whose rows would come twice."""

    folders = (folder for folder, _ in itertools.groupby(fs.parent(item.path) for item in inputs if item.root))
    if not any(fs.storage_of(folder).is_local and _outputs_in(folder) for folder in folders):
        return inputs

    def kept() -> Iterator[Input]:
        """Yield each input, unless a search found it and its folder's hidden note lists it as an earlier output."""
        for folder, items in itertools.groupby(inputs, lambda item: fs.parent(item.path)):
            outputs = _outputs_in(folder) if fs.storage_of(folder).is_local else {}
            for item in items:
                entry = outputs.get(fs.name(item.path)) if outputs and item.root else None
                if not (entry and entry["bytes"] == item.size and fs.exists(fs.join(folder, str(entry["source"])))):
                    yield item

    return compact(kept()) or inputs


def _outputs_in(folder: str) -> dict[str, dict[str, object]]:
    """Return what `mark_as_output` noted of the files in a folder, by their names."""
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads(fs.read(fs.join(folder, _OUTPUTS_NAME))))
    return {}
