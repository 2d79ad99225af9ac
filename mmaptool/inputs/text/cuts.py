"""Cutting a long text into passages whose ids, end to end, are those of the whole.

No place is safe for every tokenizer: some merge across spaces, and some add a space to whatever they are given. So a
passage is encoded between margins of its neighbours' text, whose ids are then taken off again. A cut is used only if a
token ends there however the left margin starts, and encoding a passage confirms that both margins kept their ids.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mmaptool.errors import InputError
from mmaptool.inputs.text.tokenizer import Tokenizer
from mmaptool.units import KiB, MiB, format_size

MAX_UNCUT_BYTES = 16 * MiB  # of text with no safe cut in it, such as one letter repeated

_MARGIN_BYTES = 512  # above the longest tokens, and the 100 characters at which WordPiece gives up on a word
_SEARCH_BYTES = 4 * KiB
_TRIES = 8  # of each kind of place, in each stretch that is searched
# Likeliest first: before a space between words, where a line ends, around punctuation, and before any character.
_PLACES = [
    re.compile(pattern)
    for pattern in (rb"(?<=\S) (?=\S)", rb"(?<=\S)\s", rb"[!-/:-@[-`{-~]|\xe3\x80|\xef\xbc", rb"[^\x80-\xbf]")
]
_NO_IDS: NDArray[Any] = np.empty(0, np.int64)
_HINT = "split the document into smaller ones"


@dataclass(frozen=True)
class Passage:
    """A passage is a stretch of a long text that can be encoded on its own, between margins of its neighbours."""

    text: bytes | memoryview  # with its margins
    before: NDArray[Any]  # the ids of the left margin
    after: NDArray[Any]  # and of the right one, as the next passage will begin

    def encode(self, tokenizer: Tokenizer, where: str) -> NDArray[Any]:
        """Tokenize one passage of a long document, and return its ids without those of the overlap at each end.

        The overlap gives the tokenizer its context. Raise if that has other ids than when the cut was chosen, since the
        passages would then not add up to the whole.
        """
        ids = tokenizer.encode([str(self.text, "utf-8")]).values
        start, stop = len(self.before), len(ids) - len(self.after)
        if start > stop or not (np.array_equal(ids[:start], self.before) and np.array_equal(ids[stop:], self.after)):
            raise InputError(f"{where}: this tokenizer's ids depend on text too far away to tokenize in pieces", _HINT)
        return ids[start:stop]


class Cutter:
    """A Cutter takes one document's UTF-8 in order, and gives passages that can be encoded in any order."""

    def __init__(self, tokenizer: Tokenizer, where: str) -> None:
        self._tokenizer = tokenizer
        self._where = where
        self._text = b""  # from the start of the next passage's left margin
        self._before = _NO_IDS
        self._search_from = tokenizer.piece_bytes

    def feed(self, text: bytes) -> Iterator[Passage]:
        """Take more of a document too long to tokenize at once, and yield the passages that are now complete.

        Each ends where a cut changes no token, and overlaps its neighbours by a margin, for context.
        """
        text = self._text + text
        start = 0
        while self._search_from + _SEARCH_BYTES + 2 * _MARGIN_BYTES <= len(text):
            found = self._find_cut(text)
            if found:
                left, right, before, after = found
                yield Passage(memoryview(text)[start:right], self._before, after)
                start, self._before, self._search_from = left, before, left + self._tokenizer.piece_bytes
            elif self._search_from - start > MAX_UNCUT_BYTES:
                cause = f"{format_size(MAX_UNCUT_BYTES)} of text has no place where a cut leaves its tokens unchanged"
                raise InputError(f"{self._where}: {cause}", _HINT)
            else:
                self._search_from += max(_SEARCH_BYTES, (self._search_from - start) // 16)
        self._text = text[start:]
        self._search_from -= start

    def finish(self) -> Passage:
        """Return the last passage, once the whole document has been fed."""
        return Passage(self._text, self._before, _NO_IDS)

    def _find_cut(self, text: bytes) -> tuple[int, int, NDArray[Any], NDArray[Any]] | None:
        """Look in the next few KiB for a place where the text can be cut without changing its tokens.

        Return where the margins of context around it start and end, and their ids, or None.
        """
        for pattern in _PLACES:
            matches = pattern.finditer(text, self._search_from, self._search_from + _SEARCH_BYTES)
            for cut in (match.start() for match in itertools.islice(matches, _TRIES)):
                left, right = _character_start(text, cut - _MARGIN_BYTES), _character_start(text, cut + _MARGIN_BYTES)
                ids = self._split(text, left, cut, right)
                # Digits taken in threes, or one letter repeated, are cut by counting from wherever the margin starts.
                shifted = ids and self._split(text, _character_start(text, left - 1), cut, right)
                if ids and shifted and np.array_equal(ids[1], shifted[1]):
                    return left, right, *ids
        return None

    def _split(self, text: bytes, left: int, cut: int, right: int) -> tuple[NDArray[Any], NDArray[Any]] | None:
        """Test a cut by tokenizing around it.

        Return the ids on each side, or None if later text changes an earlier id.
        """
        ids = self._tokenizer.encode([text[left:cut].decode(), text[left:right].decode()])
        before, both = ids.row(0), ids.row(1)
        # One token may stand for a stretch of unknown text of any length, so it proves nothing.
        if min(len(before), len(both) - len(before)) < 2 or not np.array_equal(both[: len(before)], before):
            return None
        return before, both[len(before) :]


def _character_start(text: bytes, index: int) -> int:
    """Return the index of the first byte of the UTF-8 character that holds the byte at `index`.

    Text can be cut there and still be decoded.
    """
    while text[index] & 0xC0 == 0x80:
        index -= 1
    return index
