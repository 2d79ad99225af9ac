"""Passing over the lines of a log that differ from earlier ones only in their numbers, as nearly all of them do."""

from __future__ import annotations

import itertools
import re

from mmaptool.diagnosis.logs.wording import NOT_LETTERS
from mmaptool.units import MiB

_CR_TO_LF = bytes.maketrans(b"\r", b"\n")
_NOT_LETTERS_OR_ENDS = NOT_LETTERS.replace(b"\r", b"")
_MOST_BYTES = MiB  # of letters that are remembered
_LONGEST_PAIR = 4000  # letters
_PAIR_BYTES = 100  # what Python spends on a pair, besides its letters


class Repeats:
    """Repeats remembers the letters of harmless pairs of neighbouring lines. Pairs keep a wrapped message whole."""

    def __init__(self) -> None:
        self._harmless: set[tuple[bytes, bytes]] = set()
        self._last: dict[tuple[bytes, bytes], int] = {}  # the new pairs, each with the number of a line that starts one
        self._bytes = 0

    def new_lines(self, text: bytes) -> bytes:
        """Return one example of each pair of lines in some UTF-8 that is not known to be harmless."""
        each_line = text.translate(_CR_TO_LF, _NOT_LETTERS_OR_ENDS).split(b"\n")
        letters = [*filter(None, each_line), b""]
        # Unlike `pairwise`, zip reuses its tuple, and this line takes much of the time of a whole search.
        is_known = bytes(map(self._harmless.__contains__, zip(letters, letters[1:], strict=False)))  # noqa: RUF007
        new = (match.start() for match in re.finditer(b"\0", is_known))
        self._last = {(letters[index], letters[index + 1]): index for index in new}
        if not self._last:
            return b""
        lines = list(itertools.compress(text.replace(b"\r", b"\n").split(b"\n"), each_line))
        kept = sorted({index + step for index in self._last.values() for step in (0, 1)} - {len(lines)})
        return b"\n".join(lines[index] for index in kept)

    def note_harmless(self) -> None:
        """Remember the lines that `new_lines` last returned, so that it does not return their like again."""
        if self._bytes > _MOST_BYTES:
            self._harmless, self._bytes = set(), 0
        for pair in self._last:
            size = sum(map(len, pair))
            if size <= _LONGEST_PAIR:
                self._harmless.add(pair)
                self._bytes += size + _PAIR_BYTES
