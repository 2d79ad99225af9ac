"""The outline that a chat template gives to all conversations with the same roles. It shows where words lie."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass

_SLOT = re.compile(r"Zk(\d+)mmaptoolkZ")  # letters and digits, which no filter of a template escapes or trims


def slot(number: int) -> str:
    """Return the words that stand for those of a message, in the conversation from which an outline is learnt."""
    return f"Zk{number}mmaptoolkZ"


@dataclass(frozen=True)
class Outline:
    """An Outline is the template's own text before, between and after the words of the messages."""

    between: Sequence[str]

    @classmethod
    def of(cls, text: str, count: int) -> Outline | None:
        """Return the outline of `count` rendered slots, or None unless the text has each once, in order."""
        parts = _SLOT.split(text)
        return cls(parts[::2]) if parts[1::2] == [str(number) for number in range(count)] else None

    def edges(self, text: str, words: Sequence[str]) -> list[int] | None:
        """Return where each message's words start and stop in `text`, or None if it is not this outline with them."""
        parts = [""] * (2 * len(words) + 1)
        parts[::2], parts[1::2] = self.between, words
        return list(itertools.accumulate(map(len, parts))) if "".join(parts) == text else None
