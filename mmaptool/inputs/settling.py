"""Settling the fields of any inputs, and making their records into batches of those fields.

The types are always those of the whole input, and there are three ways to learn them. Arrays declare them in headers.
Those of tables and samples are guessed from the first rows, if every later block can bear the guess out. Otherwise all
the rows are surveyed.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
import warnings
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from mmaptool.errors import InputError, MmaptoolError
from mmaptool.inputs.dataset import meaning_of
from mmaptool.inputs.intake import Intake
from mmaptool.inputs.options import ReadOptions
from mmaptool.inputs.reader import BATCH_BYTES, Block, Sample
from mmaptool.inputs.records import Entry, RecordReader, in_groups, weight_of_entry
from mmaptool.inputs.source import Lessons, Memory, Part, Source, Survey
from mmaptool.schema import Precedent
from mmaptool.schema.assembly import Assembly, needs_cells
from mmaptool.schema.choice import INT64, Choice, choose, is_safe_guess, only_widens
from mmaptool.schema.evidence import Evidence, Profile, Questions
from mmaptool.schema.groups import GROUP_FIELD, group_keys, in_one_spelling
from mmaptool.schema.id_precedent import meaning_with_ids, refuse_other_codes
from mmaptool.schema.inquiry import Inquiry, lacks_categories, profile_of
from mmaptool.schema.picks import GROUP, UnknownColumnError, columns_of
from mmaptool.schema.rows import Batch, NeedsMemory, Records, Request, WrongGuess, check_width, join_batches
from mmaptool.units import KiB, MiB

SURVEYED_BYTES = 256 * KiB  # A survey of a table up to this size costs as little as a sample.
_SHARED_MEMORY = 16 * MiB  # Parts that hold more than this while they are open are read one at a time.
_CATEGORY_BYTES = 150  # what Python spends on a name besides its letters, in a string, a set and a dict
_SPOT_CHECKS = 6  # Categories may be guessed from a block of this many parts, if there are so many.
_FIRST_SAMPLES = 16  # Fields are guessed from this many samples.

_log = logging.getLogger(__name__)


def settle_inputs(intake: Intake, survey: Survey, lessons: Lessons) -> Source:
    """Choose the inputs' fields and types, which must be known before writing, and return the source of their rows.

    It reads as little as it can: headers if they declare the types, else the first rows if a wrong guess would be
    noticed later, and else everything.
    """
    columns = Columns(intake, survey, lessons)
    declared = columns.declared_profile()
    if declared:
        return _source(columns, declared, is_guess=False)
    is_small_table = intake.first_reader.has_cells and sum(part.size for part in columns.parts) <= SURVEYED_BYTES
    if lessons.may_guess and not is_small_table and columns.inquiry.is_resolved:
        sample = lessons.wider_sample or columns.safe_sample()
        if sample:
            return _source(columns, sample, is_guess=True)
    return _source(columns, columns.surveyed_profile(), is_guess=False)


class Columns:
    """Columns finds out what an intake's columns hold. Making one cuts the inputs and learns the columns' names."""

    def __init__(self, intake: Intake, survey: Survey, lessons: Lessons) -> None:
        """Divide the inputs into parts, learn their columns' names, and work out the memory that a job needs.

        `survey` runs a function on the workers, and `lessons` are what failed attempts at this conversion taught.
        """
        self.intake, self._survey, self._lessons = intake, survey, lessons
        readers = intake.readers.values()
        record_memory = lessons.long_record.memory if lessons.long_record else 0
        per_job = max(record_memory, *(reader.job_memory for reader in readers))
        self.memory = Memory(
            intake.first_reader.base_memory + intake.options.coding_memory, per_job, lessons.long_record
        )
        self.parts, headers = intake.cut(survey, self.memory, exact=lessons.exact_cuts)
        self._reader = RecordReader(intake, None if lessons.room is None else record_memory, types=headers.types)
        self.memory = self.memory._replace(per_job=max(per_job, headers.job_memory))

        if headers.types:
            names, named_by, optional = headers.names, intake.inputs[0].path, frozenset[str]()
        else:
            names, named_by, optional = self._first_names()
        is_complete = not any(reader.columns_vary for reader in readers)
        self.inquiry = Inquiry(names, named_by, intake.options, is_complete, optional)
        self._allow_for_open_files()

    @property
    def reader(self) -> RecordReader:
        """Return a reader that holds records against the columns as they are now known."""
        return replace(self._reader, inquiry=self.inquiry)

    def _first_names(self) -> tuple[tuple[str, ...], str, frozenset[str]]:
        """Return the first table's columns or the commonest among the first samples, their path, and the optional ones.

        Where no header declares the columns, these are what --field picks from and later files must match.
        """
        notes: list[str] = []
        for group in self._first_groups(Request(frozenset(), sample=True)):
            samples = [content for _, content in group if isinstance(content, Sample) and content.names]
            if samples:
                self.memory = self.memory._replace(per_job=max(sample.job_memory() for sample in samples))
                usual = _first_usual(samples)
                return tuple(usual.names), usual.where, usual.row.table.optional if usual.row else frozenset()
            blocks, account = self._reader.read(group)
            for records in blocks:
                if records.names:
                    return tuple(records.names), group[0][0].path, records.optional
            notes += account.skipped[:1]
        raise self._no_rows(notes)

    def _allow_for_open_files(self) -> None:
        """Add an open file's buffers to the memory that a job needs, so that the jobs together stay within
        --max-memory.

        If one file holds very much, as a large Parquet row group does, the parts are read one at a time instead.
        """
        request, _ = self.inquiry.questions()
        held = 0
        if self.intake.first_reader.has_cells:
            pieces = (piece for part in self.parts for piece in part.detail if not piece.item.error)
            held = max((self.intake.reader(piece.item).held_memory(piece, request) for piece in pieces), default=0)
        base, per_job = self.memory.base, self.memory.per_job + self.intake.storage.read_memory
        is_too_much_for_each = held > _SHARED_MEMORY
        if is_too_much_for_each:
            self.memory = self.memory._replace(base=base + held, per_job=per_job)
        else:
            self.memory = self.memory._replace(per_job=per_job + held)
        self.parts = [replace(part, alone=is_too_much_for_each or self.intake.is_read_in_turn) for part in self.parts]

    def _first_groups(self, request: Request) -> Iterator[list[Entry]]:
        """Yield the input from its start in small groups, for a caller that stops once it has seen some rows."""
        with contextlib.closing(self._reader.entries(self.parts, request)) as entries:
            for first in entries:
                few = itertools.chain([first], itertools.islice(entries, _FIRST_SAMPLES - 1))
                yield from in_groups(few, weight_of_entry, 4 * BATCH_BYTES)

    def _no_rows(self, notes: Sequence[str]) -> InputError:
        """Return the error for inputs that are empty, or all unreadable. `notes` say what --skip-bad passed over."""
        if notes:
            return InputError(f"no input could be read; the first to fail was {notes[0]}", "check the inputs")
        inputs = self.intake.inputs
        subject = f"{inputs[0].path} holds" if len(inputs) == 1 else "the inputs hold"
        nothing = "no columns and no rows" if self.intake.first_reader.has_cells else "no samples"
        return InputError(f"{subject} {nothing}", "check that the export or download finished")

    def declared_profile(self) -> Profile | None:
        """Return the column types that the files' headers declare, which saves reading rows to infer them.

        Return None if they declare none, or if a column's categories still have to be collected from its rows.
        """
        types, (_, questions) = self._reader.types, self.inquiry.questions()
        if not types or any(lacks_categories(types[name].spec) for name in questions.categories):
            return None
        return Profile(0, {name: Evidence(typed=column_type) for name, column_type in types.items()})

    def sample(self) -> Profile:
        """Read the first rows, and return what they show of each column's type, from which fields can be guessed."""
        request, questions = self.inquiry.questions()
        sample, reader = Profile.empty(self.inquiry.names), self.reader
        notes: list[str] = []
        for group in self._first_groups(replace(request, sample=True)):
            blocks, account = reader.read(group)
            notes += account.skipped[:1]
            for records in blocks:
                sample.add(profile_of(records, questions))
            if sample.rows:
                return sample
        if not self.intake.first_reader.has_cells:  # A table with only a header still has its fields.
            raise self._no_rows(notes)
        return sample

    def safe_sample(self) -> Profile | None:
        """Return what the first rows show of the columns' types, if guessing from that is safe, and otherwise None.

        A guess saves reading the input twice. It is safe if any later row that breaks it would be noticed. The first
        rows cannot show all of a column's categories, so those are collected beforehand.
        """
        sample = self.sample()
        surveyed: frozenset[str] = frozenset()
        while sample.rows:
            try:
                choices = choose(self.inquiry.picks, sample, self.intake.options)
            except UnknownColumnError:  # --fill may name a column that only later records have.
                if self.inquiry.is_complete:
                    raise
                break
            if not is_safe_guess(choices, sample):
                break
            categorical = frozenset(columns_of(choice.pick for choice in choices if choice.collects_categories))
            if categorical <= surveyed:
                return sample
            if not self.intake.first_reader.has_cells:
                break
            self._collect_categories(sample, categorical)
            surveyed = categorical
        return None

    def _collect_categories(self, sample: Profile, names: frozenset[str]) -> None:
        """Find all the categories of the columns `names`, and put them in `sample`, since codes are fixed before
        writing.

        A few blocks are tried first. Failing that, all the rows are read, but only these columns.
        """
        request, questions = self.inquiry.questions()
        request = replace(request, columns=names)
        found = self._spot_check(request, questions)
        if found is None:
            _log.debug("collecting the categories of %s", ", ".join(sorted(names)))
            found = Profile.empty(list(names))
            for more in self._profiles(request, questions):
                found.add(more)
                self._check_categories(found)
        for name in names:
            is_in_every_row = found.columns[name].rows == found.rows
            sample.columns[name] = replace(found.columns[name], rows=sample.rows if is_in_every_row else 0)

    def _spot_check(self, request: Request, questions: Questions) -> Profile | None:
        """Return the evidence of a few blocks from all over the input, if those seem to show every category.

        In a large text file, collecting one column means splitting every line a second time. So where two sets of
        blocks have just the same names, those are taken as a guess, which any other name contradicts.
        """
        is_columnar = any(reader.is_columnar for reader in self.intake.readers.values())
        if is_columnar or len(self.parts) < _SPOT_CHECKS or not self._lessons.may_guess_categories:
            return None
        spots = [self.parts[number * (len(self.parts) - 1) // (_SPOT_CHECKS - 1)] for number in range(_SPOT_CHECKS)]
        first_block = functools.partial(_profile_of, self.reader, request, questions, most_groups=1)
        names = sorted(request.columns or ())
        even, odd = Profile.empty(names), Profile.empty(names)
        for half, found in zip(itertools.cycle([even, odd]), self._survey(first_block, spots, self.memory)):
            half.add(found)
            self._check_categories(half)
        if any(even.columns[name].categories != odd.columns[name].categories for name in names):
            return None
        even.add(odd)
        return even

    def surveyed_profile(self) -> Profile:
        """Read all the rows, and return what they show of each column's type. It is for when a guess will not do.

        Columns that only late rows have, as in JSON, are added to those that are known.
        """
        profile, asked = Profile(), None
        # A second round is needed only for a column that turned up late, if --field gives it a type.
        while asked != self.inquiry.questions()[1]:
            _log.debug("surveying all the input for its types")
            request, asked = self.inquiry.questions()
            profile = Profile.empty(self.inquiry.names)
            for more in self._profiles(request, asked):
                profile.add(more)
                profile.keys = _one_of_each_kind(profile.keys)
                self._check_categories(profile)
                check_width(len(profile.columns), self.inquiry.named_by)
            if not self.inquiry.is_complete:
                self.inquiry = self.inquiry.completed(profile)
        self.inquiry.check_keys(profile.keys)
        return profile

    def _profiles(self, request: Request, questions: Questions) -> Iterator[Profile]:
        """Yield the evidence of each part, which the workers gather."""
        return self._survey(functools.partial(_profile_of, self.reader, request, questions), self.parts, self.memory)

    def _check_categories(self, profile: Profile) -> None:
        """Raise before the names of categories outgrow the memory. Writing the manifest holds them a second time."""
        if self._lessons.room is None:
            return
        memory = sum(_memory_of(evidence.categories, copies=2) for evidence in profile.columns.values())
        if memory and memory > self._lessons.room - self.intake.first_reader.base_memory:
            name = max(profile.columns, key=lambda name: len(profile.columns[name].categories))
            raise NeedsMemory(f"column {name!r}: holding its categories", memory)


def _first_usual(samples: Sequence[Sample]) -> Sample:
    """Return the first sample with the commonest members, so that an incomplete one is what is named or skipped."""
    votes = Counter(frozenset(sample.names) for sample in samples)
    usual = max(votes, key=lambda names: (votes[names], len(names)))
    return next(sample for sample in samples if set(sample.names) == usual)


def _profile_of(
    reader: RecordReader, request: Request, questions: Questions, part: Part, most_groups: int | None = None
) -> Profile:
    """Read a part, or its first few groups of records, and return what its rows say of the columns' types.

    This is one worker's share of inferring the types, and the caller adds the shares up.
    """
    options, profile = reader.intake.options, Profile()
    # Only decoding tells which rows are to be skipped, and so have no say in the types.
    request = replace(request, whole=options.skip_bad, types_only=not options.skip_bad)
    for group in itertools.islice(reader.groups(part, request), most_groups):
        has_keys = any(not item.error and reader.intake.reader(item).columns_vary for item, _ in group)
        notes_keys = has_keys and not options.takes_all
        for entries in ([entry] for entry in reader.opened(group)) if notes_keys else [group]:
            for records in reader.read(entries)[0]:
                profile.add(profile_of(records, questions))
                item, _ = entries[0]
                if notes_keys and records.count and reader.intake.reader(item).columns_vary:
                    profile.add(Profile(keys={item.path: dict.fromkeys(records.names)}))
    return profile


def _one_of_each_kind(keys: Mapping[str, dict[str, None]]) -> dict[str, dict[str, None]]:
    """Thin out a map from files to their JSON keys, so that it does not grow with the number of files.

    The first file with each set of keys is enough to name in an error. The last stays too, as more of it may follow.
    """
    paths = list(keys)
    first_with: dict[frozenset[str], str] = {}
    for path in paths[:-1]:
        first_with.setdefault(frozenset(keys[path]), path)
    return {path: keys[path] for path in (*first_with.values(), *paths[-1:])}


def _memory_of(categories: Collection[str], *, copies: int = 1) -> int:
    return copies * sum(map(len, categories)) + _CATEGORY_BYTES * len(categories)


def _source(columns: Columns, profile: Profile, *, is_guess: bool) -> Source:
    """Choose each field's type from `profile`, which is what was seen of the columns, and return the rows so typed.

    The source reads nothing yet. With `is_guess`, the profile is of the first rows alone, so each later block is
    checked against it.
    """
    inquiry, options = columns.inquiry, columns.intake.options
    choices = choose(inquiry.picks, profile, options)
    conventions = _conventions(columns.intake, choices)
    if options.precedent:
        _check_time_zones(choices, profile, options.precedent)
        refuse_other_codes(choices, meaning_of([conventions]), options)
    if options.date_format or any(choice.spec.kind == "text" for choice in choices):
        from mmaptool.schema.surprises import warn_of_surprises

        warn_of_surprises(choices, profile, options)
    types = {column_type.spec.name: column_type for choice in choices for column_type in choice.types}
    # The sign of a -0 matters only in a field that is, or may become, floats.
    as_integers = (choice for choice in choices if INT64 in choice.reads and is_guess)
    may_widen = frozenset(columns_of(each.pick for each in as_integers if not _is_typed_as_integers(each, options)))
    batches = _Batches(
        replace(columns.reader, types=types, is_guess=is_guess),
        replace(inquiry.request(choices), whole=options.skip_bad, may_widen=may_widen),
        choices,
        profile if is_guess else None,
    )
    category_memory = sum(_memory_of(choice.spec.categories or ()) for choice in choices)
    return Source(
        fields=tuple(GROUP_FIELD if choice.spec.name == GROUP else choice.spec for choice in choices),
        parts=columns.parts,
        blocks=batches.blocks,
        memory=columns.memory._replace(base=columns.memory.base + category_memory),
        conventions=conventions,
        columns_left_out=inquiry.left_out,
    )


def _check_time_zones(choices: Sequence[Choice], profile: Profile, precedent: Precedent) -> None:
    """Raise if local times are to join times in UTC, or the reverse. Nothing in a field would tell them apart."""
    for choice in choices:
        name, signs = choice.spec.name, profile.columns[choice.pick.columns[0]].signs
        if choice.spec.dtype.kind != "M" or signs.isdisjoint({"zoned", "local"}):
            continue
        earlier = (precedent.read_as or {}).get("dates", {}).get(name)
        own, other = ("with", "without") if choice.zoned else ("without", "with")
        if earlier and earlier["zoned"] != choice.zoned:
            raise InputError(
                f"the input has {name!r} {own} a time zone, but {precedent.path} was made of times {other} one",
                f"export the times {other} their zone, or convert the input separately",
            )
        if precedent.read_as is None and choice.spec.dtype != "datetime64[D]":
            note = f"the input has {name!r} {own} a time zone; {precedent.path} does not record if its own had one"
            warnings.warn(note, stacklevel=1)


def _is_typed_as_integers(choice: Choice, options: ReadOptions) -> bool:
    """Return whether the user has given a field an integer dtype."""
    return bool(choice.pick.type or options.dtype) and choice.spec.dtype.kind in "iu"


def _conventions(intake: Intake, choices: Sequence[Choice]) -> dict[str, Any]:
    """Return how the inputs were interpreted, such as their decimal mark, units and order of day and month.

    The manifest keeps this JSON, so that a later --append or --like reads new input in the same way.
    """
    formats: dict[str, Any] = {}
    for name, reader in sorted(intake.readers.items()):
        formats[name] = {"revision": reader.revision}
        with contextlib.suppress(InputError):  # The error is met again when that input is read.
            formats[name] |= reader.conventions(next(item for item in intake.inputs if item.format.name == name))
        if intake.options.codings or "meaning" in formats[name]:
            formats[name]["meaning"] = meaning_with_ids(formats[name].get("meaning", {}), choices)
    codings = [[coding.flag, coding.columns, coding.value] for coding in intake.options.codings]
    dates = {
        choice.spec.name: {"zoned": choice.zoned, "order": choice.date_order}
        for choice in choices
        if choice.reads and choice.spec.dtype.kind == "M"
    }
    return {key: value for key, value in {"formats": formats, "dates": dates, "codings": codings}.items() if value}


@dataclass(frozen=True)
class _Batches:
    """It makes the records of settled inputs into batches of the chosen fields."""

    reader: RecordReader
    request: Request
    choices: Sequence[Choice]
    sample: Profile | None  # what the choices were guessed from, if they are a guess

    def blocks(self, part: Part) -> Iterator[Block[Batch]]:
        """Yield a block for each group of the part's records. Nothing is decoded until a block is read."""
        for group in self.reader.groups(part, self.request):
            _, first = group[0]
            yield Block(
                functools.partial(self._batch, group),
                size=sum(content.size for _, content in group),
                rows=self.reader.count_rows(group),
                streamed=isinstance(first, Block) and first.streamed,
            )

    def _batch(self, group: Sequence[Entry]) -> Batch:
        """Decode a group of records, and cast their columns to the output's fields, ready to be written.

        If they do not fit the guessed types, `WrongGuess` is raised, with a better sample for the next attempt if
        possible.
        """
        blocks, account = self.reader.read(group)
        try:
            batches = [self._assemble(records) for records in blocks]
        except WrongGuess as contradiction:
            if self.reader.intake.first_reader.has_cells and len(blocks) == 1:
                contradiction.wider_sample = self._wider_sample(blocks[0])
            raise
        batch = join_batches([account, *batches])
        if GROUP not in batch.columns:
            return batch
        precedent = self.reader.intake.options.precedent
        keys = group_keys(*in_one_spelling(batch.columns[GROUP], self.choices[-1].spec, precedent))
        return replace(batch, columns={**batch.columns, GROUP: keys})

    def _assemble(self, records: Records) -> Batch:
        """Make the output's fields from one block's columns.

        Only the cells of tables take the path that needs pyarrow.
        """
        assembly: type[Assembly] = Assembly
        if self.reader.intake.options.codings:
            from mmaptool.schema.id_assembly import IdAssembly

            assembly = IdAssembly
        elif needs_cells(self.choices, records):
            from mmaptool.schema.cell_assembly import CellAssembly  # It loads pyarrow, which arrays do not need.

            assembly = CellAssembly
        return assembly(records, self.reader.intake.options, guessed=self.reader.is_guess).batch(self.choices)

    def _wider_sample(self, records: Records) -> Profile | None:
        """Return a better sample to guess types from, after these records broke the guess, or None if there is none.

        There is one only if integers just have to become floats. The next attempt then needs no survey of all the rows.
        """
        inquiry, options = self.reader.inquiry, self.reader.intake.options
        if not (self.sample and inquiry):
            return None
        found = profile_of(records, inquiry.questions()[1]).columns
        sample = replace(self.sample, columns=dict(self.sample.columns))
        for name in records.columns.keys() & sample.columns.keys():
            if not sample.columns[name].categories:
                sample.columns[name] += replace(found[name], rows=0)
        try:
            choices = choose(inquiry.picks, sample, options)
        except MmaptoolError:  # A survey will come to the same error, with all the facts.
            return None
        return sample if is_safe_guess(choices, sample) and only_widens(self.choices, choices) else None
