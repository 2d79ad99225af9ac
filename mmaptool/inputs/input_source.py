"""The source that every format shares: it finds the types of the columns, and assembles rows of the chosen fields."""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
import sys
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from mmaptool.errors import InputError, MmaptoolError
from mmaptool.inputs.intake import Expected, Intake, Listed, in_groups, total_rows, verify
from mmaptool.inputs.options import ReadOptions
from mmaptool.inputs.reader import TASK_BYTES, Description, Input, Piece, Sample
from mmaptool.inputs.source import Part, Source, Survey, Task, survey_here
from mmaptool.schema.assembly import Assembly
from mmaptool.schema.choice import INT64, Choice, choose, is_safe_guess, only_widens
from mmaptool.schema.evidence import Evidence, Profile, Questions
from mmaptool.schema.groups import GROUP_FIELD, group_keys
from mmaptool.schema.inquiry import Inquiry, lacks_categories, profile_of
from mmaptool.schema.picks import GROUP, columns_of
from mmaptool.schema.rows import Batch, NeedsMemory, Request, WrongGuess, check_width, join_batches
from mmaptool.schema.surprises import warn_of_surprises
from mmaptool.schema.widening import ColumnType
from mmaptool.units import KiB, MiB

SURVEYED_BYTES = 256 * KiB  # a survey of no more cells than this costs as little as a sample
_SHARED_MEMORY = 16 * MiB  # parts that hold more while they are open are read one at a time
_CATEGORY_BYTES = 150  # what Python spends on a name besides its letters: the string, and its place in a set and a dict
_MOST_REVISIONS = 8  # each rewrites a field, so beyond a few a survey costs less
_FIRST_SAMPLES = 16  # from which fields are guessed

_log = logging.getLogger(__name__)


class InputSource(Source):
    """Types are those of the whole input. A guess from a sample saves the survey, if every block then bears it out."""

    _inquiry: Inquiry
    _choices: list[Choice]
    _request: Request

    def __init__(self, inputs: Sequence[Input], options: ReadOptions, among: Sequence[Input] = ()) -> None:
        self._intake = Intake(inputs, options, among)
        super().__init__(self._intake.inputs, options)
        self.reader = self._intake.first
        self._types: dict[str, ColumnType] = {}
        self._declared_names: tuple[str, ...] = ()
        self._guessed = False
        self._room = sys.maxsize
        self._basis: Profile | None = None  # of the guess
        self._revisions = 0

    def files(self) -> Sequence[str]:
        return self._intake.files()

    def recipe(self) -> Mapping[str, Any]:
        return self.reader.recipe()

    def columns_left_out(self) -> Sequence[str]:
        return self._inquiry.left_out

    def limit_memory(self, room: int, record_memory: int) -> None:
        self._room, self._intake.record_memory = room - self.reader.base_memory, record_memory
        self.base_memory = self.reader.base_memory

    def settle(self, survey: Survey, *, thorough: bool) -> list[Part]:
        try:
            parts = self._cut(survey, exact=False)
            is_small = self.reader.has_cells and sum(part.size for part in parts) <= SURVEYED_BYTES
            if not self._take_declared() and (thorough or is_small or not self._guess(survey, parts)):
                self._survey(survey, parts)
        except WrongGuess:
            _log.debug("a cut fell inside a record, so the inputs are cut again from their start")
            parts = self._cut(survey, exact=True)
            self._survey(survey, parts)
        return parts

    def revise(self, error: WrongGuess) -> bool:
        if not (self._basis and error.found) or self.options.split_by or self._revisions == _MOST_REVISIONS:
            return False
        sample = replace(self._basis, columns=dict(self._basis.columns))
        for name in error.found.keys() & sample.columns.keys():
            if not sample.columns[name].categories:
                sample.columns[name] += replace(error.found[name], rows=0)
        try:
            choices = choose(self._inquiry.picks, sample, self.options)
        except MmaptoolError:  # a survey will come to it too, with all the facts
            return False
        if not (is_safe_guess(choices, sample) and only_widens(self._choices, choices)):
            return False
        self._basis, self._revisions = sample, self._revisions + 1
        return True

    def tasks(self, part: Part) -> Iterator[Task]:
        expected = self._expected()
        for group in in_groups(self._intake.entries([part], self._request)):
            size, rows = sum(entry.content.size for entry in group), self._intake.count_rows(group)
            streamed = getattr(group[0].content, "streamed", False)
            yield Task(functools.partial(self._assemble, group, expected), size, rows, streamed)

    def first_columns(self) -> Sequence[str]:
        """Those that headers or the first rows name."""
        self._cut(survey_here, exact=False)
        return self._inquiry.names

    def describe(self) -> Description:
        """The fields that the first rows suggest, less any columns that would be refused."""
        parts, reader = self._cut(survey_here, exact=False), self.reader
        sample, rows = self._sample(parts), total_rows(part.rows for part in parts)
        details = reader.details(self.inputs[0]) | ({"columns": len(self._inquiry.names)} if reader.has_cells else {})
        choices, refusals = [], []
        for pick in self._inquiry.picks:
            try:
                choices += choose([pick], sample, self.options)
            except InputError as refusal:
                refusals.append(refusal.cause)
        if refusals:
            return Description([choice.spec for choice in choices], rows, details | {"refused": refusals})
        return Description([choice.spec for choice in choose(self._inquiry.picks, sample, self.options)], rows, details)

    def _cut(self, survey: Survey, *, exact: bool) -> list[Part]:
        """The parts, and with them the names of the columns and the memory that reading takes."""
        intake, readers = self._intake, self._intake.readers.values()
        request = Request(rules=self.options, exact=exact, whole=self.options.skip_bad)
        self._types, self._guessed = {}, False
        self.job_memory = max(intake.record_memory or 0, *(reader.job_memory for reader in readers))
        parts = intake.gather(self._pieces(survey, request))
        declared = (self._declared_names, self.inputs[0].path, frozenset[str]())
        names, named_by, optional = declared if self._types else self._first_names(parts)
        self._inquiry = Inquiry(names, named_by, self.options, not any(each.columns_vary for each in readers), optional)
        request, _ = self._inquiry.questions()
        pieces = (piece for part in parts if self.reader.has_cells for piece in part.detail)
        held = max((intake.reader(piece.item).held_memory(piece, request) for piece in pieces), default=0)
        alone = held > _SHARED_MEMORY
        self.base_memory = self.reader.base_memory + held * alone
        self.job_memory += held * (not alone)
        return [replace(part, alone=alone or intake.in_turn) for part in parts]

    def _pieces(self, survey: Survey, request: Request) -> Iterator[Piece]:
        """Of each input in turn, taking note of what its outline declares."""
        in_parallel = self.reader.has_headers and len(self.inputs) > 1
        for outline in self._intake.outlines(survey if in_parallel else survey_here, request):
            self._declare(outline.types, outline.names)
            self.job_memory = max(self.job_memory, outline.job_memory)
            verify(outline.checksums, survey)
            yield from outline.pieces

    def _declare(self, found: Mapping[str, ColumnType], names: Sequence[str]) -> None:
        """Widen the declared types to hold another input's. An empty array's count only while there is no other."""
        if not found or found == self._types:
            return
        first, own = next(iter((self._types or found).values())), next(iter(found.values()))
        if not self._types or first.blank:
            self._types, self._declared_names = dict(found), tuple(names or found)
        elif found.keys() == self._types.keys():
            self._types = {name: known + found[name] for name, known in self._types.items()}
        elif not own.blank:
            raise InputError(
                f"{own.where} has the fields {', '.join(found)}, but {first.where} has {', '.join(self._types)}",
                "pick those that they share with --field, or convert them separately",
            )

    def _first_names(self, parts: Sequence[Part]) -> tuple[tuple[str, ...], str, frozenset[str]]:
        """The columns of the first file that has any, its path, and which of them are optional.

        Samples vote, so that an incomplete first one is the one that gets named or skipped.
        """
        notes: list[str] = []
        for group in self._first_groups(parts, Request(frozenset(), sample=True)):
            if samples := [content for _, content in group if isinstance(content, Sample) and content.names]:
                votes = Counter(frozenset(sample.names) for sample in samples)
                usual = max(votes, key=lambda names: (votes[names], len(names)))
                self.job_memory = max(sample.job_memory() for sample in samples)
                first = next(each for each in samples if set(each.names) == usual)
                return tuple(first.names), first.where, first.row.table.optional if first.row else frozenset()
            blocks, passed = self._intake.read(group, Expected((), {}, lambda *_: None))
            if named := next((rows for rows in blocks if rows.names), None):
                return tuple(named.names), group[0].item.path, named.optional
            notes += passed.skipped[:1]
        raise self._no_rows(notes)

    def _no_rows(self, notes: Sequence[str]) -> InputError:
        if notes:
            return InputError(f"no input could be read; the first to fail was {notes[0]}", "check the inputs")
        subject = f"{self.inputs[0].path} holds" if len(self.inputs) == 1 else "the inputs hold"
        nothing = "no columns and no rows" if self.reader.has_cells else "no samples"
        return InputError(f"{subject} {nothing}", "check that the export or download finished")

    def _first_groups(self, parts: Sequence[Part], request: Request) -> Iterator[list[Listed]]:
        with contextlib.closing(self._intake.entries(parts, request)) as entries:
            for first in entries:
                yield from in_groups(
                    itertools.chain([first], itertools.islice(entries, _FIRST_SAMPLES - 1)), 4 * TASK_BYTES
                )

    def _expected(self) -> Expected:
        picked = columns_of(self._inquiry.picks) if self._inquiry.is_resolved else {}
        return Expected([name for name in self._inquiry.names if name in picked], self._types, self._check_names)

    def _check_names(self, names: Sequence[str], item: Input) -> None:
        inquiry = self._inquiry
        if not names or names == inquiry.names:
            return
        if not self._intake.reader(item).columns_vary:
            inquiry.check_file(item.path, names)
        elif self._guessed and (
            inquiry.lacks_essentials(names) or not (inquiry.ignores_others or set(names) <= set(inquiry.names))
        ):
            raise WrongGuess

    def _take_declared(self) -> bool:
        """Choose the fields from headers alone, unless there are categories to collect."""
        collected = self._inquiry.questions()[1].categories
        if not self._types or any(lacks_categories(self._types[name].spec) for name in collected):
            return False
        self._adopt(Profile(0, {name: Evidence(typed=known) for name, known in self._types.items()}))
        return True

    def _sample(self, parts: Sequence[Part]) -> Profile:
        request, questions = self._inquiry.questions()
        sample, notes = Profile.empty(self._inquiry.names), list[str]()
        for group in self._first_groups(parts, replace(request, sample=True)):
            blocks, passed = self._intake.read(group, self._expected())
            notes += passed.skipped[:1]
            for rows in blocks:
                sample.add(profile_of(rows, questions))
            if sample.rows:
                return sample
        if not self.reader.has_cells:
            raise self._no_rows(notes)
        return sample

    def _guess(self, survey: Survey, parts: Sequence[Part]) -> bool:
        if not self._inquiry.is_resolved:
            return False
        if self._basis:
            self._guessed = True
            self._adopt(self._basis)
            return True
        sample, collected = self._sample(parts), frozenset[str]()
        while sample.rows and is_safe_guess(choices := choose(self._inquiry.picks, sample, self.options), sample):
            coded = (
                each.pick for each in choices if each.spec.categories is not None and not (each.types or each.reads)
            )
            if (names := frozenset(columns_of(coded))) <= collected:
                self._guessed, self._basis = True, sample
                self._adopt(sample)
                break
            if not self.reader.has_cells:
                break
            self._collect(survey, parts, sample, collected := names)
        return self._guessed

    def _collect(self, survey: Survey, parts: Sequence[Part], sample: Profile, names: frozenset[str]) -> None:
        """Give the sample all the evidence on a few columns. Passing over the others costs little."""
        _log.debug("collecting the categories of %s", ", ".join(sorted(names)))
        (request, questions), found = self._inquiry.questions(), Profile.empty(list(names))
        for more in survey(functools.partial(self._profile, replace(request, columns=names), questions), parts):
            found.add(more)
            self._check_categories(found)
        for name in names:
            sample.columns[name] = replace(own := found.columns[name], rows=sample.rows * (own.rows == found.rows))

    def _survey(self, survey: Survey, parts: Sequence[Part]) -> None:
        asked, profile = None, Profile()
        # A second round is for a column that turned up late, if --field gives it a type.
        while asked != (inquiry := self._inquiry.questions())[1]:
            _log.debug("surveying all the input for its types")
            asked, profile = inquiry[1], Profile.empty(self._inquiry.names)
            for more in survey(functools.partial(self._profile, *inquiry), parts):
                profile.add(more)
                profile.keys = _one_of_each_kind(profile.keys)
                self._check_categories(profile)
                check_width(len(profile.columns), self._inquiry.named_by)
            if not self._inquiry.is_complete:
                self._inquiry = self._inquiry.completed(profile)
        self._inquiry.check_keys(profile.keys)
        self._adopt(profile)

    def _check_categories(self, profile: Profile) -> None:
        """Their names are held once more as the manifest is written."""
        memory = sum(_memory_of(evidence.categories, copies=2) for evidence in profile.columns.values())
        if memory > self._room:
            name = max(profile.columns, key=lambda name: len(profile.columns[name].categories))
            raise NeedsMemory(f"column {name!r}: holding its categories", memory)

    def _profile(self, request: Request, questions: Questions, part: Part) -> Profile:
        profile, expected = Profile(), self._expected()
        # Only decoding tells which rows are to be skipped, and so have no say in the types.
        request = replace(request, whole=self.options.skip_bad, types_only=not self.options.skip_bad)
        for group in in_groups(self._intake.entries([part], request)):
            for rows in self._intake.read(group, expected)[0]:
                profile.add(profile_of(rows, questions))
                if (
                    rows.count
                    and self._intake.reader(item := group[0].item).columns_vary
                    and not self.options.takes_all
                ):
                    profile.add(Profile(keys={item.path: dict.fromkeys(rows.names)}))
        return profile

    def _adopt(self, profile: Profile) -> None:
        self._choices = choices = choose(self._inquiry.picks, profile, self.options)
        warn_of_surprises(choices, profile, self.options)
        self.fields = tuple(GROUP_FIELD if choice.spec.name == GROUP else choice.spec for choice in choices)
        self.base_memory += sum(_memory_of(choice.spec.categories or ()) for choice in choices)
        self._types = {known.spec.name: known for choice in choices for known in choice.types}
        self._request = replace(self._inquiry.request(choices), whole=self.options.skip_bad)
        self._request = replace(self._request, may_widen=self._guessed and any(INT64 in each.reads for each in choices))

    def _assemble(self, group: Sequence[Listed], expected: Expected) -> Batch:
        kind = Assembly
        if not all(choice.types for choice in self._choices):
            from mmaptool.schema.cell_assembly import CellAssembly

            kind = CellAssembly
        blocks, passed = self._intake.read(group, expected)
        try:
            batches = [kind(rows, self.options, guessed=self._guessed).batch(self._choices) for rows in blocks]
        except WrongGuess as error:
            if self.reader.has_cells and len(blocks) == 1:
                found = profile_of(blocks[0], self._inquiry.questions()[1]).columns
                error.found = {name: found[name] for name in blocks[0].columns}
            raise
        batch = join_batches([passed, *batches])
        if GROUP in batch.columns:
            return replace(
                batch, columns={**batch.columns, GROUP: group_keys(batch.columns[GROUP], self._choices[-1].spec)}
            )
        return batch


def _one_of_each_kind(keys: Mapping[str, dict[str, None]]) -> dict[str, dict[str, None]]:
    """The first file with each set of keys, and the last file, of which more may follow."""
    files, first = list(keys), dict[frozenset[str], str]()
    for path in files[:-1]:
        first.setdefault(frozenset(keys[path]), path)
    return {path: keys[path] for path in (*first.values(), *files[-1:])}


def _memory_of(categories: Collection[str], *, copies: int = 1) -> int:
    return copies * sum(map(len, categories)) + _CATEGORY_BYTES * len(categories)
