"""The options that cure a cell which is not of its column's type, spelled so that they can be pasted."""

from __future__ import annotations

import re
from collections.abc import Sequence

from mmaptool.schema import Rules, spelling
from mmaptool.shell import quoted

MARKED = rf"{spelling.SIGN}?[0-9]+(?:(?:{spelling.GROUP_MARKS}|\.)[0-9]{{3}})*[.,]?[0-9]*"
WITH_UNIT = r"\([0-9.,]+\)|-?[0-9.,]+ ?[-%€]|-?[$€£] ?-?[0-9.,]+|-?[0-9]+[.,][0-9]+ ?[^\W\d]{1,3}"
NO_UNITS = "numbers are read only without brackets or units, sign first"
_NAMES_SHOWN = 20
MOST_SHOWN = 60  # characters of a cell or a name. One this long is cut short in a message, and is never in a hint.


def shortened(text: str) -> str:
    """Return some of the user's text for a message, cut short if it is long."""
    return text if len(text) <= MOST_SHOWN else text[:MOST_SHOWN] + "..."


def listed_names(names: Sequence[str]) -> str:
    """Return the first of some names, for a message."""
    shown = ", ".join(map(shortened, names[:_NAMES_SHOWN]))
    return f"{shown} and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else shown


def pasted(text: str, placeholder: str, suffix: str = "") -> str:
    """Return the user's text and a suffix as one argument of a hint. The placeholder stands for a text that is long."""
    return quoted((text if len(text) < MOST_SHOWN else placeholder) + suffix)


def retyping(name: str, kind: str, rules: Rules) -> str:
    """Return the options that give one column a type, and keep the other columns."""
    option = f"--field {pasted(name, 'COLUMN', f':{kind}')}"
    return option if rules.field else f'--field "*" {option}'


def hint_for_word(name: str, word: str, rules: Rules, *, is_string: bool = False, is_numeric: bool = False) -> str:
    """Return the hint for the error about a cell that is no number, in a column of numbers.

    It names the option that suits the look of the cell. `is_string` means that JSON has the cell in quotes, and
    `is_numeric` that the column is still read as numbers, and has not become text.
    """
    word = word.strip()[:MOST_SHOWN]
    skipping = "--skip-bad" if is_numeric else f"--skip-bad {retyping(name, 'float64', rules)}"
    if re.match(spelling.whole_cell(spelling.CODE), word):
        as_text, as_numbers = retyping(name, "text", rules), retyping(name, "int64", rules)
        return f"keep the column as text with {as_text}, or read such cells as numbers with {as_numbers}"
    if is_string and re.match(spelling.whole_cell(spelling.NUMBER), word):
        return f"to read numbers in quotes as numbers, give {retyping(name, 'float64', rules)}, or an integer type"
    if re.fullmatch(MARKED, word):
        return "if it is a number, say which mark is the decimal one with --decimal, and thousands may be set apart"
    if word == "...":
        return "the list was cut short when it was printed; export the table as Parquet, or its arrays with .tolist()"
    if re.fullmatch(WITH_UNIT, word):
        return f"{NO_UNITS}; mend such cells, or leave out their rows with {skipping}"
    return f"{hint_for_gap(word)}; or leave out such rows with {skipping}"


def hint_for_gap(word: str) -> str:
    """Return the advice for a word that may be the file's way to spell a missing cell."""
    if len(word) >= MOST_SHOWN:
        return "mend the cell"
    return f"if that means a missing cell, give --na {quoted(word)}"


def hint_for_date(word: str) -> str:
    """Return the advice for a cell that is no date, in a column of dates. One like 03/04/24 gets both its formats."""
    spelled = re.match(r"\s*[0-9]{1,2}([-/.])[0-9]{1,2}\1([0-9]{4}|[0-9]{2})\b(.*)", word)
    if not spelled:
        return (
            "dates must be real, and all or none have a time zone; "
            "name another spelling with --date-format, or a missing cell with --na"
        )
    mark, year, time = spelled[1], "%Y" if len(spelled[2]) == 4 else "%y", spelled[3].strip()
    clock = ""
    if time and year == "%y":  # After a year of four digits, any time is understood without it.
        clock = " %H:%M:%S" if time.count(":") > 1 else " %H:%M"
    first, second = (quoted(mark.join([*order, year]) + clock) for order in (("%d", "%m"), ("%m", "%d")))
    return f"give --date-format {first} if the day comes first, or --date-format {second} if the month does"
