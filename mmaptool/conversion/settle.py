"""Settling a conversion's plan before any row is written, and settling it again when the rows contradict it."""

from __future__ import annotations

import logging
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from mmaptool.conversion import sizing
from mmaptool.conversion.options import WriteOptions
from mmaptool.conversion.precedent import refuse_other_meaning, refuse_unscaled_sound
from mmaptool.conversion.recipe import Recipe
from mmaptool.conversion.report import Conversion, DiskRoom
from mmaptool.conversion.sizing import Estimate
from mmaptool.conversion.target import OutputTarget
from mmaptool.conversion.workers import Budget, give_back_memory
from mmaptool.errors import InputError
from mmaptool.inputs.settling import settle_inputs
from mmaptool.inputs.source import Lessons, Source, Survey
from mmaptool.machine.system.cores import usable_cores
from mmaptool.schema.coding import IDS_OF
from mmaptool.schema.picks import GROUP, UnknownColumnError
from mmaptool.schema.rows import Contradiction, NeedsMemory, NewCategory, WrongCut, WrongGuess
from mmaptool.store.writer import ShardLayout, no_header
from mmaptool.units import parse_dtype

Result = TypeVar("Result")

MOST_WIDENINGS = 8  # Each rewrites a field, so beyond a few a survey costs less.
# An estimate from a sample may be well off, so it refuses a conversion only when the disk is clearly too small.
_ESTIMATE_TRUST = 0.75

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ConversionPlan:
    """All that is decided before rows are written. It depends on the inputs and options, and never on the workers."""

    source: Source  # how the input is read, and the fields and parts that come of it
    writing: WriteOptions
    layout: ShardLayout  # of the output's shards
    scratch_layout: ShardLayout  # of the shards between two passes, which also hold the groups of --split-by
    estimate: Estimate
    named_shares: dict[str, float]  # with --split auto, each split's share of the input
    keeps_groups: bool  # --split-by decides each row's split
    needs_scratch: bool  # The rows must be written once before the output's shards can be.
    rows_held: Mapping[str, int]  # by split, in the dataset that is appended to
    shard_rows: Mapping[str, Sequence[int]]  # with --add, by split, the rows of the shards that the new ones match


def settle(recipe: Recipe, target: OutputTarget, survey: Survey, lessons: Lessons) -> ConversionPlan:
    """Decide how the inputs are read, which fields they give, and how those are laid out in shards.

    The result is one frozen plan, so that every worker, and a resumed run, writes the same bytes.
    """
    source, writing = _settle_source(recipe, survey, lessons), recipe.writing
    _warn_of_idle_dtype(recipe, source)
    if recipe.reading.precedent:
        precedent = recipe.reading.precedent
        if recipe.reading.codings:  # They have been checked with the fields, which allows a vocabulary to grow.
            others = {subject: value for subject, value in precedent.meaning.items() if not subject.startswith(IDS_OF)}
            precedent = precedent._replace(meaning=others)
        refuse_other_meaning(precedent, source.conventions)
    groups = [spec for spec in source.fields if spec.name == GROUP]
    stored = target.stored_fields(tuple(spec for spec in source.fields if spec.name != GROUP), recipe.reading)
    if not recipe.user_map:
        refuse_unscaled_sound(stored, source.conventions)
    scratch_layout = ShardLayout((*stored, *groups), no_header, checksums=False)
    estimate = sizing.estimate_output(source, scratch_layout)
    layout = target.layout(stored, estimate)
    _log.debug("%d parts, %s, shards of up to %d bytes", len(source.parts), estimate, layout.max_bytes)
    shard_rows, rows_are_known = target.shard_rows(), sizing.known_rows(source.parts) is not None
    for name, rows in shard_rows.items() if rows_are_known else ():
        sizing.refuse_other_length([part for part in source.parts if part.split == name], rows, name)
    must_count_rows = (shard_rows or (writing.split and not writing.is_split_by_name)) and not rows_are_known
    return ConversionPlan(
        source,
        writing,
        layout,
        scratch_layout,
        estimate,
        named_shares=_named_shares(source, writing) if writing.is_split_by_name else {},
        keeps_groups=bool(recipe.reading.split_by),
        needs_scratch=bool(writing.shuffle or must_count_rows or groups),
        rows_held=target.rows_held(),
        shard_rows=shard_rows,
    )


def _settle_source(recipe: Recipe, survey: Survey, lessons: Lessons) -> Source:
    """Decide the inputs' fields and types, and return their rows as a source, with the steps that the options ask for.

    Those run in a fixed order: tokenizing, then --map, then casting to the fields of --like.
    """
    reading = recipe.reading
    if reading.tokenizer:
        source = _settle_text(recipe, survey, lessons)
    else:
        source = settle_inputs(recipe.intake, survey, lessons)
    if recipe.user_map:
        from mmaptool.conversion.steps.user_map import add_map

        source = add_map(source, recipe.user_map, reading.split_by, survey, lessons)
    if reading.model:
        from mmaptool.conversion.steps.conforming import add_conforming

        source = add_conforming(source, reading.model, reading.unknown)
    return source


def _settle_text(recipe: Recipe, survey: Survey, lessons: Lessons) -> Source:
    """Return the source of tokens for --tokenizer, from the documents or --chat conversations that --field picks."""
    from mmaptool.conversion.steps.chat import settle_chat
    from mmaptool.conversion.steps.tokens import settle_tokens

    assert recipe.encoder
    reading = recipe.reading
    settle_text = settle_chat if reading.chat else settle_tokens
    try:
        return settle_text(recipe.intake, reading.field, recipe.encoder, survey, lessons)
    except UnknownColumnError:
        if not (reading.model and reading.model.inherited and reading.field) or reading.map:
            raise
    # The --field came from the model, whose text had a name of its own. This input may have the usual one.
    return settle_text(recipe.intake, (), recipe.encoder, survey, lessons)


def _warn_of_idle_dtype(recipe: Recipe, source: Source) -> None:
    dtype = recipe.reading.dtype
    if dtype and not any(spec.is_numeric or spec.dtype == parse_dtype(dtype) for spec in source.fields):
        warnings.warn("--dtype has no effect, since no field is plain numbers", stacklevel=1)


def _named_shares(source: Source, writing: WriteOptions) -> dict[str, float]:
    """Return each named split's share of the rows or, where those are unknown, of the input's bytes.

    With --split auto the user gives no shares, and these are needed to estimate each split's size.
    """
    rows_are_known = sizing.known_rows(source.parts) is not None
    amounts = {name: 0 for name, _ in writing.split}
    for part in source.parts:
        amounts[part.split] += (part.rows or 0) if rows_are_known else part.size
    total = max(1, sum(amounts.values()))
    return {name: amount / total for name, amount in amounts.items()}


def forecast(plan: ConversionPlan, target: OutputTarget, already_written: int = 0) -> Conversion:
    """Return the output that a plan is expected to give, and whether the disk has room for the rest of it.

    --dry-run prints it, and a real run uses it to stop before it fills the disk.
    """
    estimate, layout = plan.estimate, plan.layout
    if plan.named_shares:
        rows = {name: round(estimate.rows * share) for name, share in plan.named_shares.items()}
    else:
        ranges = sizing.split_rows(estimate.rows, plan.writing.split, plan.rows_held)
        rows = {name: len(own) for name, own in ranges.items()}
    shard_rows = layout.rows_per_shard(estimate.row_bytes)
    shards = sum(max(1, math.ceil(count / shard_rows)) for count in rows.values())
    shards = sum(map(len, plan.shard_rows.values())) or shards
    size = estimate.nbytes + shards * layout.empty_bytes

    copies = max(target.copies, 2 if plan.needs_scratch else 1)
    jobs_here = 0 if target.running.scheduler else target.running.jobs or usable_cores()
    needed, free = target.output.disk_room(max(0, size * copies - already_written), jobs_here * (size // shards))
    disk = DiskRoom(needed, free, fits=free >= needed * (1 if estimate.exact else _ESTIMATE_TRUST))
    splits = {name: count for name, count in rows.items() if name}
    path = target.output.path
    return Conversion("planned", path, layout.fields, estimate.rows, size, shards, splits, estimate.exact, disk=disk)


def until_consistent(attempt: Callable[[Lessons], Result], lessons: Lessons, budget: Budget | None = None) -> Result:
    """Call `attempt`, which settles a plan and runs it, again and again until no rows contradict the plan.

    This is the only loop that tries again. Each contradiction rules out one guess for good, so it ends.
    """
    while True:
        try:
            return attempt(lessons)
        except Contradiction as contradiction:
            _log.debug("settling again, after %r", contradiction)
            lessons = _learn(lessons, contradiction, budget)
        if lessons.long_record:
            give_back_memory()  # Until here, the frames of the failed attempt held the record.


def _learn(lessons: Lessons, contradiction: Contradiction, budget: Budget | None) -> Lessons:
    """Decide what the next attempt at a conversion does differently, now that some rows have contradicted the plan.

    It gives each job more memory, or drops a guess: at the types, the categories, or where records start. If no guess
    is left to drop, the input itself must have changed, and that is an error.
    """
    if isinstance(contradiction, NeedsMemory) and budget:
        return replace(lessons, long_record=budget.allow_for(contradiction, lessons.long_record))
    if isinstance(contradiction, WrongCut) and not lessons.exact_cuts:
        return replace(lessons, exact_cuts=True, may_guess=False)
    if isinstance(contradiction, NewCategory) and lessons.may_guess and lessons.may_guess_categories:
        return replace(lessons, may_guess_categories=False, wider_sample=None)
    if isinstance(contradiction, WrongGuess) and lessons.may_guess:
        if contradiction.wider_sample and lessons.widenings_left:
            return replace(lessons, wider_sample=contradiction.wider_sample, widenings_left=lessons.widenings_left - 1)
        return replace(lessons, may_guess=False)
    raise InputError("an input changed while it was being converted", "convert it again once it is complete") from None
