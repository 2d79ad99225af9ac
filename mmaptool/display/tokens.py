"""Turning a row of token ids back into text, with the part that is trained on marked."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from mmaptool.errors import MmaptoolError, UsageError
from mmaptool.inputs.text.tokenizer import Tokenizer
from mmaptool.store.checksum import checksum_file

_FILE_NAME = "tokenizer.json"


def find_tokenizer(record: Mapping[str, Any] | None, folders: Sequence[str], given: str | None) -> Tokenizer | None:
    """Return the tokenizer that made a field, or None if it is not at hand. Raise if the one `given` is another.

    A dataset only names its tokenizer, so that is looked for on this machine, and nothing is downloaded unasked.
    """
    if given:
        tokenizer = Tokenizer(given)
        if record and record.get("checksum") not in (None, tokenizer.checksum):
            cause = f"the tokens were made by {record.get('name')}, and {given} is another tokenizer"
            raise UsageError(cause, "give --tokenizer the one that the data was converted with")
        return tokenizer
    for path in _places(str(record.get("name")), folders) if record else ():
        with suppress(MmaptoolError, OSError, ValueError):
            if record and os.path.isfile(path) and checksum_file(path) == record.get("checksum"):
                return Tokenizer(str(path))
    return None


def _places(name: str, folders: Sequence[str]) -> Iterator[Path]:
    """Yield where a tokenizer of this name may lie: in the working folder, by the dataset, or in the Hub's cache."""
    for folder in [Path(), *(parent for each in folders for parent in list(Path(each).parents)[:2])]:
        yield from (folder / name, folder / name / _FILE_NAME)
    if find_spec("huggingface_hub"):
        from huggingface_hub import try_to_load_from_cache

        with suppress(ValueError):  # The name is not one that the Hub allows.
            cached = try_to_load_from_cache(name, _FILE_NAME)
            if isinstance(cached, str):
                yield Path(cached)


def spans(ids: NDArray[Any], is_trained: NDArray[Any], tokenizer: Tokenizer | None) -> list[tuple[str, bool]]:
    """Return the text of each run of tokens that are trained on or not. With no tokenizer, it is their ids."""
    numbers, stop, shown = ids.tolist(), 0, 0
    is_decodable = tokenizer is not None and all(0 <= number < tokenizer.vocab_size for number in numbers)
    found = []
    for is_marked, run in itertools.groupby(is_trained.tolist()):
        stop += len(list(run))
        # A token's spacing depends on the one before it, so each run is decoded with all that precede it.
        text = tokenizer.decode(numbers[:stop]) if tokenizer and is_decodable else " ".join(map(str, numbers[:stop]))
        text = text.rstrip("\ufffd") if stop < len(numbers) else text  # The next run has the rest of that character.
        found.append((text[shown:], bool(is_marked)))
        shown = len(text)
    return found
