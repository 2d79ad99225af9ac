"""The search for the known errors in a log, in constant memory and linear time."""

from __future__ import annotations

import bisect
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from mmaptool.diagnosis.logs.repeats import Repeats
from mmaptool.diagnosis.logs.rules import RULES
from mmaptool.diagnosis.logs.sizes import requested_bytes, shm_limit
from mmaptool.diagnosis.logs.text import as_text, split_rows, without_prefixes
from mmaptool.diagnosis.logs.wording import Clues, Rule, Weight, Wording, condition, letters, squeeze
from mmaptool.errors import scrub

_MARGIN = 8000  # bytes of the neighbouring blocks, for a traceback or a wrapped message that crosses the cut
_NARROWEST_WRAP = 38
_WRAPPED_ROWS = 8
_TRACEBACK_ROWS = 64  # enough for the ranks of one host to interleave
_INNERMOST_ROWS = 4
_LONGEST_QUOTE = 400

_FRAME = re.compile(r'\s*File ["~/\w].*(?:line \d+|:\d+)|\S+\.py(?::\d+:?)? in \S')
_MARKED_SOURCE = re.compile(r"\s*(?:-*>|❱) +\d+ ")
_LISTING = re.compile(r"\s{2,}\d{1,5} (?![Kk]illed|[Bb]us error)")
_STATEMENT = re.compile(r"\s*(?:>\s+)?(?:(?:except|raise|assert|def|class) |(?:el)?if .*:$|# |print\(|logg\w+\.\w+\()")
_CALL = re.compile(r"(?:^|\s|\])\s\s[\w.]{1,80}(?:(?:[^(]{0,80} [\w.]{1,80})?\(| = )")
_COMPLAINT = re.compile("error|warn|fail|unable|exception")
_NEW_MESSAGE = re.compile(r"\s*(?:[\w.]*(?:Error|Exception|Warning)(?::|$)|Traceback )")
# What comes before the same words in advice, a denial or the name of a test.
_NO_EVENT = condition(
    r"(?:if you|if it|if the|to avoid|to prevent|in case|handler for"
    r"|(?:may|might|can|could) (?:cause|lead|result))[^.:]*$"
    r"|(?:^|\W)(?:no|without)$|[a-z]_$|except(?!ion)[\w.(,]*$"
)
_SURVIVED = condition(r"warning(?!evicted|oom|systemoom)|retrying|skipping batch|falling back")
_SHARING = condition(r"share_memory_|_share_(?:fd|filename)_cpu_|shared file mapping|shared_memory\.py|tagname=")
_SENDING_A_BATCH = condition(r"collate|queues\.py|worker\.py|dataloader worker")


class Match(NamedTuple):
    """A Match is one message that a rule recognised.

    `bytes` is what the failed call asked for, and `shm_limit` the size of /dev/shm, if the message states them.
    `is_sharing` says that it came while data other than a batch was put in shared memory.
    """

    rule: Rule
    weight: Weight
    line: int
    quote: str
    bytes: int | None
    shm_limit: int | None
    is_sharing: bool


def search(blocks: Iterable[bytes], note_lines: Callable[[str], None] = lambda lines: None) -> Iterator[Match]:
    """Yield each known error message in a log, in order, as the evidence from which `explain` ranks causes.

    A pattern is tried on a block of the log only if its clue and its outline occur there, so most blocks cost little.
    `note_lines` is shown an example of every kind of line, so that the log is read only once.
    """
    before, line, repeats, outlines = b"", 1, Repeats(), Repeats(by_outline=True)
    clues = Clues({wording.clue for rule in RULES for wording in rule.wordings})
    for block, following in itertools.pairwise(itertools.chain(blocks, [b""])):
        after = following[:_MARGIN]
        new_lines = as_text(repeats.new_lines(block + after))
        note_lines(new_lines)
        found = clues.found_in(letters(without_prefixes(new_lines)))
        if found:
            candidates = [(rule, wording) for rule in RULES for wording in rule.wordings if wording.clue in found]
            examples = "".join(without_prefixes(as_text(outlines.new_lines(block + after))).lower().split())
            if any(wording.outline.search(examples) for _, wording in candidates):
                yield from _Page(as_text(before), as_text(block), as_text(after), line).matches(candidates)
            else:
                outlines.note_harmless()
        else:
            repeats.note_harmless()
        before, line = block[-_MARGIN:], line + block.count(b"\n")


def _outranks(earlier: Rule, later: Rule) -> bool:
    """Tell whether a match of the rule `later` is only the vaguer end of a message that `earlier` took."""
    return earlier is not later and len(later.causes) > 1 and bool(set(earlier.causes) & set(later.causes))


class _Page:
    """A _Page is one block of the log, with margins from its neighbours, prepared for searching.

    `text` is all of its `rows`, squeezed and joined, so that a wrapped message reads as one. Row i begins at
    `starts[i]` in it. `own` is the range of rows that belong to the block itself.
    """

    def __init__(self, before: str, block: str, after: str, line: int) -> None:
        """Prepare one block of a log for searching, as text without white space, so that wrapped messages match.

        `before` and `after` are the neighbouring text, for a message that crosses the cut. `line` is the block's first.
        """
        earlier, own = split_rows(before, line - before.count("\n")), split_rows(block, line)
        self.rows = earlier + own + split_rows(after, line + block.count("\n"))
        self.own = range(len(earlier), len(earlier) + len(own))
        parts = [squeeze(row.text) for row in self.rows]
        for index in range(1, len(parts)):
            if parts[index][:1].isdigit() and parts[index - 1][-1:].isdigit():
                parts[index - 1] += " "  # keep two numbers apart
        self.text = "".join(parts)
        self._in_frame: dict[int, bool] = {}  # by row, since each message below it asks again
        self.starts = [0, *itertools.accumulate(map(len, parts))]

    def matches(self, candidates: list[tuple[Rule, Wording]]) -> list[Match]:
        """Return the known errors in this block of the log, by trying each of the `candidates` in turn.

        The first rule that matches a row takes it, so that one message is not counted twice. A hit in source code or
        advice does not count, and one in the margins is left to the neighbouring block.
        """
        found: dict[int, Match] = {}  # by first row
        taken: dict[int, Rule] = {}  # by row
        tried: set[tuple[Rule, range]] = set()  # A long row may hold the same words a hundred times.
        for rule, wording in candidates:
            for hit in wording.pattern.finditer(self.text):
                rows = range(self._row_at(hit.start()), self._row_at(hit.end() - 1) + 1)
                if rows[0] in taken or (rule, rows) in tried or not self._is_report(wording, hit, rows):
                    continue
                tried.add((rule, rows))
                start, stop = self._unwrapped(rows)
                if any(_outranks(taken[row], rule) for row in range(start, rows[0]) if row in taken):
                    continue
                message, below = self._squeezed(start, rows.stop), self._squeezed(rows.stop, stop)
                if rule.applies(self._traceback(start) + message, below):
                    taken.update(dict.fromkeys(rows, rule))
                    size = requested_bytes(self._squeezed(rows[0], stop)) or requested_bytes(message)
                    line, quote = self.rows[rows[0]].line, scrub(self._quote(rows, hit))
                    weight, limit = self._weight(rule, hit, rows[0]), shm_limit(message + below)
                    found[rows[0]] = Match(rule, weight, line, quote, size, limit, self._is_sharing(rows))
        return [found[index] for index in sorted(found) if index in self.own]

    def _is_sharing(self, rows: range) -> bool:
        """Tell whether the traceback above an error shows a call such as `share_memory_()`, and not a loader's batch.

        The fix is then a different one: to allocate the data in shared memory from the start.
        """
        # A whole traceback is searched, since the call is many frames above the error.
        start = self.starts[max(0, rows.start - _TRACEBACK_ROWS)]
        above = self.text[max(start, self.starts[rows.start] - _MARGIN) : self.starts[rows.stop]]
        frames = above.rpartition("traceback(mostrecentcalllast)")[2]
        return bool(_SHARING.search(frames)) and not _SENDING_A_BATCH.search(frames)

    def _weight(self, rule: Rule, hit: re.Match[str], row: int) -> Weight:
        """Return the rule's weight, lowered to a warning if the words before the hit show that the program went on."""
        survived = _SURVIVED.search(self.rows[row].prefix.lower() + self._lead_in(hit, row))
        return max(rule.weight, Weight.WARNING) if survived else rule.weight

    def _row_at(self, offset: int) -> int:
        """Return the index of the row that holds this offset of the squeezed text."""
        return bisect.bisect_right(self.starts, offset) - 1

    def _squeezed(self, start: int, stop: int) -> str:
        """Return the squeezed text of the rows from `start` up to `stop`."""
        return self.text[self.starts[start] : self.starts[stop]]

    def _lead_in(self, hit: re.Match[str], row: int) -> str:
        """Return the squeezed text just before a hit, on its own row."""
        return self.text[max(self.starts[row], hit.start() - 120) : hit.start()]

    def _is_report(self, wording: Wording, hit: re.Match[str], rows: range) -> bool:
        """Tell whether a hit says that something happened, unlike source code or advice with the same words."""
        lead_in = self._lead_in(hit, rows[0])
        if wording.text.startswith("^") and re.search(r"[a-z_'\"/=(,-]$", lead_in):
            return False
        if wording.capitalised not in "".join(self.rows[row].text for row in rows):
            return False
        if wording.text.endswith("$") and self.text[hit.end() : self.starts[rows.stop]].strip(". "):
            return False
        if any(not self._continues(row) for row in rows[1:]):
            return False
        return not self._is_source(rows[0]) and not _NO_EVENT.search(lead_in)

    def _is_source(self, index: int) -> bool:
        """Tell whether a row is source code or a traceback's frame, rather than a message."""
        text = self.rows[index].text
        follows_frame = index > 0 and text.startswith("  ") and self.rows[index - 1].text.lstrip().startswith('File "')
        return follows_frame or any(kind.match(text) for kind in (_FRAME, _MARKED_SOURCE, _LISTING, _STATEMENT))

    def _continues(self, index: int) -> bool:
        """Tell whether a row could be the wrapped rest of the row above, which had no room for its first word."""
        above, row = self.rows[index - 1], self.rows[index]
        needed = len(above.prefix + above.text) + 1 + len(row.text.lstrip().partition(" ")[0])
        return needed >= max(_NARROWEST_WRAP, len(row.text)) and not _NEW_MESSAGE.match(row.text)

    def _unwrapped(self, rows: range) -> tuple[int, int]:
        """Return the range of rows of the whole message around a hit, since a terminal may have wrapped it.

        Rows above belong to it only if they lead back to a word such as "error".
        """
        start, stop = rows.start, rows.stop
        for above in reversed(range(max(0, start - _WRAPPED_ROWS), start)):
            if not self._continues(above + 1) or self._is_source(above):
                break
            if _COMPLAINT.search(self._squeezed(above, above + 1)):
                start = above
        while stop < min(len(self.rows), rows.stop + _WRAPPED_ROWS) and self._continues(stop):
            stop += 1
        return start, stop

    def _traceback(self, index: int) -> str:
        """Return the innermost traceback frames above an error, without white space, since they can decide its cause.

        A MemoryError while pickling, for example, has a fix of its own. Rows of other ranks are passed over.
        """
        frames: list[str] = []
        for above in reversed(range(max(0, index - _TRACEBACK_ROWS), index)):
            row = self.rows[above]
            if row.rank != self.rows[index].rank or not row.text.strip(" ^~") or _LISTING.match(row.text):
                continue
            if _NEW_MESSAGE.match(row.text) or len(frames) == _INNERMOST_ROWS:
                break
            if above not in self._in_frame:
                self._in_frame[above] = self._is_in_frame(above)
            if self._in_frame[above]:
                frames.append(self._squeezed(above, above + 1))
        return "".join(reversed(frames))

    def _is_in_frame(self, index: int) -> bool:
        """Tell whether a row of the log is part of a traceback's frame, and not other output that got in between."""
        if self._is_source(index) or _CALL.search(self.rows[index].text):
            return True
        above = self.rows[index - 1].text if index else ""
        if _FRAME.match(above):
            return True
        return bool(_CALL.search(above)) and above.count("(") > above.count(")")

    def _quote(self, rows: range, hit: re.Match[str]) -> str:
        """Return the log's own words for an error, to show as evidence, cut down around the hit if they are long."""
        text = self.rows[rows.start].prefix + " ".join(self.rows[row].text.strip() for row in rows)
        if len(text) <= _LONGEST_QUOTE:
            return text
        visible = [offset for offset, char in enumerate(text) if not char.isspace()]
        hit_offset = visible[min(hit.start() - self.starts[rows.start], len(visible) - 1)]  # before squeezing
        start = max(0, hit_offset - _LONGEST_QUOTE // 4)
        stop = start + _LONGEST_QUOTE
        return ("..." if start else "") + text[start:stop] + ("..." if stop < len(text) else "")
