"""A row of the table of known errors, and the little language in which it quotes their messages.

Matching ignores letter case and white space, so a message is found wherever a terminal wrapped it. In a wording:

    space, _  any light punctuation, or nothing: `out of memory` finds OUT_OF_MEMORY and OutOfMemory
    {a|b}     either
    #         a number
    *         up to 200 characters
    ^ $       no word runs up to the start; the row ends here
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property

from mmaptool.findings import Code

_BETWEEN_DIGITS = re.compile(r"(?<=\d)\s+(?=\d)")
_SYMBOLS = dict.fromkeys(" _", r"[\W_]{0,4}?") | {"#": r"\d[\d ]{0,24}", "*": r".{0,200}?"}
_NOT_LETTERS = bytes(byte for byte in range(128) if not chr(byte).isalpha() and byte != ord("\n"))


def squeeze(text: str) -> str:
    """Lower case without white space, except for one space that keeps two numbers apart."""
    return "".join(_BETWEEN_DIGITS.sub("\0", text).lower().split()).replace("\0", " ")


def condition(pattern: str) -> re.Pattern[str]:
    """A regular expression for squeezed text, written with spaces so that it can be read."""
    return re.compile(pattern.replace(" ", ""))


def letters(text: str) -> bytes:
    """The text in lower case, with only its letters and line ends."""
    return text.lower().encode(errors="ignore").translate(None, _NOT_LETTERS)


@dataclass(frozen=True)
class Wording:
    text: str

    @cached_property
    def pattern(self) -> re.Pattern[str]:
        body = self.text.strip("^$").lower()
        pattern = "".join(_SYMBOLS.get(char) or re.escape(char) for char in body)
        if body[-1].isdigit():
            # No wrap is allowed inside a closing number: "exit code 1" may be followed by a progress bar's "37%".
            return re.compile(pattern + r"(?!\d)")
        return re.compile(re.sub(r"(?<=\d)(?=\d)(?!\d*[,}])", " ?", pattern))

    @cached_property
    def capitalised(self) -> str:
        """The start of the word after ^, if it has a capital: `Killed` is the shell's, and `3 killed` is not."""
        word = re.match(r"\^([A-Z][a-z]{2})", self.text)
        return word[1] if word else ""

    @cached_property
    def clue(self) -> bytes:
        """A run of letters that any match holds, too short to span more than two rows."""
        return max(map(letters, self.text.split("*")), key=len)[:24]


def expand(template: str) -> Iterator[Wording]:
    """One wording for each choice of alternatives."""
    parts = [part.split("|") for part in re.split(r"[{}]", template)]
    return (Wording("".join(choice)) for choice in itertools.product(*parts))


class Weight(IntEnum):
    """How much a message says about why the job ended, the most first."""

    ERROR = 0
    SYMPTOM = 1  # things other than these causes produce it too, as with SIGKILL
    WARNING = 2  # the program went on
    OTHER_REASON = 3  # another reason for a symptom, which then counts for nothing
    LEAD = 4  # something died and the message does not say why
    HINT = 5  # seldom about memory, unless a limit was measured to be near


class Rule:
    """Messages, in the language above, and the causes that they allow, likeliest first.

    `when` and `unless` are regular expressions, in lower case, for the message and its innermost traceback frames.
    Only `unless` also sees the rows below, which may be the message's wrapped end or may be other output.
    """

    def __init__(
        self,
        causes: Code | tuple[Code, ...],
        *templates: str,
        when: str = "",
        unless: str = "",
        weight: Weight = Weight.ERROR,
    ) -> None:
        self.causes = causes if isinstance(causes, tuple) else (causes,)
        self.wordings = [wording for template in templates for wording in expand(template)]
        self.weight = weight
        self._when = condition(when)
        self._unless = condition(unless or "(?!)")

    def applies(self, context: str, below: str) -> bool:
        return bool(self._when.search(context)) and not self._unless.search(context + below)
