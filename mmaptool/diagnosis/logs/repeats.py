"""Passing over the lines of a log that differ from earlier ones only in their numbers and ids, as nearly all do."""

from __future__ import annotations

import itertools
import re

from mmaptool.diagnosis.logs.wording import NOT_LETTERS
from mmaptool.units import MiB

_ALIKE = bytes.maketrans(b"\r123456789", b"\n000000000")
_NOT_LETTERS_OR_ENDS = NOT_LETTERS.replace(b"\r", b"")
_MOST_BYTES = MiB  # of letters that are remembered
_LONGEST_PAIR = 4000  # letters
_PAIR_BYTES = 100  # what Python spends on a pair, besides its letters
_MANY_NEW = 1000  # pairs that were not known, after which ids are worth looking for
_ID_STEPS = (1, 2, 4)  # An id has eight characters or more: one, and these further ones.


class Repeats:
    """Repeats remembers harmless pairs of neighbouring lines. Pairs keep a wrapped message whole.

    Lines are alike if they have the same letters or, `by_outline`, also the same punctuation and counts of digits.
    """

    def __init__(self, *, by_outline: bool = False) -> None:
        self._ignored = b"\0 " if by_outline else _NOT_LETTERS_OR_ENDS
        self._harmless: set[tuple[bytes, bytes]] = set()
        self._last: dict[tuple[bytes, bytes], int] = {}  # the new pairs, each with the number of a line that starts one
        self._bytes = self._new_pairs = 0

    def new_lines(self, text: bytes) -> bytes:
        """Return one example of each pair of lines in some UTF-8 that is not known to be harmless."""
        steady = _without_ids(text) if self._new_pairs > _MANY_NEW else text
        each_line = steady.translate(_ALIKE, self._ignored).split(b"\n")
        letters = [*filter(None, each_line), b""]
        # Unlike `pairwise`, zip reuses its tuple, and this line takes much of the time of a whole search.
        is_known = bytes(map(self._harmless.__contains__, zip(letters, letters[1:], strict=False)))  # noqa: RUF007
        new = (match.start() for match in re.finditer(b"\0", is_known))
        self._last = {(letters[index], letters[index + 1]): index for index in new}
        self._new_pairs += len(self._last)
        if not self._last:
            return b""
        lines = list(itertools.compress(text.replace(b"\r", b"\n").split(b"\n"), each_line))
        kept = {*self._last.values(), *(index + 1 for index in self._last.values())} - {len(lines)}
        return b"\n".join(map(lines.__getitem__, sorted(kept)))

    def note_harmless(self) -> None:
        """Remember the lines that `new_lines` last returned, so that it does not return their like again."""
        if self._bytes > _MOST_BYTES:
            self._harmless, self._bytes = set(), 0
        for pair in self._last:
            size = len(pair[0]) + len(pair[1])
            if size <= _LONGEST_PAIR:
                self._harmless.add(pair)
                self._bytes += size + _PAIR_BYTES


def _without_ids(text: bytes) -> bytes:
    """Return text with NULs in place of its hexadecimal ids and UUIDs, whose letters would make every line new.

    The character after an x is never part of one, so that a status such as 0xC0000017 keeps its letters.
    """
    import numpy as np  # Only a long log repays the time that this takes.

    codes = np.frombuffer(text, np.uint8)
    lower = codes | 0x20
    in_id = (codes - ord("0") < 10) | (lower - ord("a") < 6) | (codes == ord("-"))
    in_id[1:] &= lower[:-1] != ord("x")
    for step in _ID_STEPS:  # Only the places where enough such characters start stay marked.
        in_id[:-step] &= in_id[step:].copy()
        in_id[-step:] = False
    for step in _ID_STEPS:  # Each mark then spreads over those characters again.
        in_id[step:] |= in_id[:-step].copy()
    return bytes((codes * ~in_id).data)
