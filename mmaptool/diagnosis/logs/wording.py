"""The rules that recognise known errors, and the little language in which they quote messages.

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
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property

from mmaptool.findings import Code

_BETWEEN_DIGITS = re.compile(r"(?<=\d)\s+(?=\d)")
_SYMBOLS = dict.fromkeys(" _", r"[\W_]{0,4}?") | {"#": r"\d[\d ]{0,24}", "*": r".{0,200}?"}
_TWO_ROWS = 24  # characters of a message, which are too few to be wrapped twice
_GROUP = 4  # the bytes of an unsigned int
NOT_LETTERS = bytes(byte for byte in range(128) if not chr(byte).isalpha() and byte != ord("\n"))


def squeeze(text: str) -> str:
    """Return the text in lower case without white space, except for one space that keeps two numbers apart."""
    return "".join(_BETWEEN_DIGITS.sub("\0", text).lower().split()).replace("\0", " ")


def condition(pattern: str) -> re.Pattern[str]:
    """Compile a regular expression for squeezed text. Spaces in the pattern are only for the reader."""
    return re.compile(pattern.replace(" ", ""))


def letters(text: str) -> bytes:
    """Return only the letters and line ends of the text, in lower case."""
    return text.lower().encode(errors="ignore").translate(None, NOT_LETTERS)


@dataclass(frozen=True)
class Wording:
    """A Wording is one way in which a message is worded, in this module's language but without alternatives."""

    text: str

    @cached_property
    def pattern(self) -> re.Pattern[str]:
        """Compile this quoted error, with its wildcards, into the regex that finds it in a log without white space."""
        body = self.text.strip("^$").lower()
        pattern = "".join(_SYMBOLS.get(char) or re.escape(char) for char in body)
        if body[-1].isdigit():
            # No wrap is allowed inside a closing number: "exit code 1" may be followed by a progress bar's "37%".
            return re.compile(pattern + r"(?!\d)")
        # A wrap inside any other number leaves a space there. The lookahead spares the counts in `{0,24}`.
        return re.compile(re.sub(r"(?<=\d)(?=\d)(?!\d*[,}])", " ?", pattern))

    @cached_property
    def capitalised(self) -> str:
        """Return the capitalised start of the word after ^, which must match in case, or "" if there is none.

        `Killed` is the shell's message, and `3 killed` is not.
        """
        word = re.match(r"\^([A-Z][a-z]{2})", self.text)
        return word[1] if word else ""

    @cached_property
    def clue(self) -> bytes:
        """Return a run of letters that every match contains, short enough to span at most two rows."""
        return max(map(letters, self.text.split("*")), key=len)[:_TWO_ROWS]

    @cached_property
    def outline(self) -> re.Pattern[str]:
        """Compile a regex that finds a short message with any digits, in text that has no white space at all.

        For a longer one it matches anything. The clue of `[Error 8]` is in many a log, but its outline is in few.
        """
        body = self.text.strip("^$").lower()
        if len(body) > _TWO_ROWS or "*" in body or "#" in body:
            return re.compile("")
        return re.compile("".join(r"\d" if char.isdigit() else _SYMBOLS.get(char) or re.escape(char) for char in body))


class Clues:
    """Clues finds which of many runs of letters a text contains, without searching it once for each.

    The text is cut into groups of four letters. A clue of seven or more holds a whole group, wherever it lies.
    """

    def __init__(self, clues: Collection[bytes]) -> None:
        self._short = {clue for clue in clues if len(clue) < 2 * _GROUP - 1}
        self._by_group: dict[int, set[bytes]] = {}
        for clue, start in itertools.product(set(clues) - self._short, range(_GROUP)):
            self._by_group.setdefault(_groups(clue[start:])[0], set()).add(clue)

    def found_in(self, text: bytes) -> set[bytes]:
        """Return the clues that occur in some letters."""
        possible = self._short.union(*map(self._by_group.__getitem__, self._by_group.keys() & _groups(text)))
        return set(filter(text.__contains__, possible))


def _groups(text: bytes) -> memoryview:
    """Return each whole group of four letters as one number."""
    return memoryview(text)[: len(text) // _GROUP * _GROUP].cast("I")


def expand(template: str) -> Iterator[Wording]:
    """Yield one wording for each choice among a template's `{a|b}` alternatives."""
    parts = [part.split("|") for part in re.split(r"[{}]", template)]
    return (Wording("".join(choice)) for choice in itertools.product(*parts))


class Weight(IntEnum):
    """A Weight is how much a message says about why the job ended. The lowest says the most."""

    ERROR = 0
    SYMPTOM = 1  # things other than these causes produce it too, as with SIGKILL
    WARNING = 2  # the program went on
    OTHER_REASON = 3  # another reason for a symptom, which then counts for nothing
    LEAD = 4  # something died and the message does not say why
    HINT = 5  # seldom about memory, unless a limit was measured to be near


class Rule:
    """A Rule lists messages, in this module's language, and the causes that they allow, likeliest first.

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
        """Define one known error: its possible `causes`, and the `templates` of the words that libraries print.

        `when` and `unless` are regexes that its traceback must, and must not, match. `weight` is how telling it is.
        """
        self.causes = causes if isinstance(causes, tuple) else (causes,)
        self.wordings = [wording for template in templates for wording in expand(template)]
        self.weight = weight
        self._when = condition(when)
        self._unless = condition(unless or "(?!)")

    def applies(self, context: str, below: str) -> bool:
        """Tell whether `when` and `unless` allow a match, given its squeezed context and the rows below it."""
        return bool(self._when.search(context)) and not self._unless.search(context + below)
