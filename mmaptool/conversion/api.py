"""`mmaptool.convert` and `mmaptool.write`, from start to end: lock, compare, settle, execute and publish."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from typing_extensions import Unpack

import mmaptool
from mmaptool.conversion.checksums import ChecksumCache, Hashing
from mmaptool.conversion.dataset_target import DatasetTarget
from mmaptool.conversion.execute import WorkFolder, execute
from mmaptool.conversion.options import AUTO, ConvertKeywords, RunOptions, WriteKeywords, WriteOptions, parse_options
from mmaptool.conversion.preparing import find_inputs, mark_if_among_inputs, open_recipe
from mmaptool.conversion.recipe import Recipe
from mmaptool.conversion.report import Conversion
from mmaptool.conversion.settle import MOST_WIDENINGS, Result, forecast, settle, until_consistent
from mmaptool.conversion.target import OutputTarget
from mmaptool.conversion.workers import Progress, Workers, no_progress
from mmaptool.errors import DamagedError, NoRoomError, UsageError
from mmaptool.files import fs
from mmaptool.files.outputs import parse_output
from mmaptool.files.state import State, staged_bytes
from mmaptool.inputs import splits
from mmaptool.inputs.finding import splits_in
from mmaptool.inputs.labelled import sort_by_tables
from mmaptool.inputs.open_rows import OpenRows, files_beneath
from mmaptool.inputs.options import ReadOptions
from mmaptool.inputs.reader import Input
from mmaptool.inputs.source import Lessons
from mmaptool.shell import quoted
from mmaptool.store.compact import compact
from mmaptool.store.manifest import MANIFEST_NAME, Manifest, datasets_in
from mmaptool.units import format_size

# The guesses that a work folder notes as given up, each with an empty file, so that a resumed run does not retry them.
_GUESS_MARKS = {"may_guess": "types-surveyed", "may_guess_categories": "categories-surveyed"}
_FILES_NAMED = 1000  # of those that were left out, in the account


def convert(
    inputs: fs.PathName | Iterable[fs.PathName] | mmaptool.Dataset | mmaptool.Field,
    output: fs.PathName,
    **options: Unpack[ConvertKeywords],
) -> Conversion:
    """Convert files, folders or globs, or an open dataset or a view of one, to a dataset, or to one .npy or .bin file.

    The keywords are the options of `mmaptool convert`, such as `dtype="float32"`, `field=["x=a..z", "label"]` and
    `split={"train": 0.9, "val": 0.1}`; `--from` is `from_format`. The result's `to_dict()` is the command's JSON,
    but for `warnings`, which are Python's own here.
    """
    if hasattr(inputs, "_own_storage"):  # `isinstance` would have every conversion import the readers.
        return _convert_view(inputs._own_storage(), output, options)
    arguments = inputs if isinstance(inputs, Iterable) and not isinstance(inputs, str) else [inputs]
    return convert_with_progress(compact(map(_as_path, arguments)), output, options, no_progress)


def _as_path(argument: object) -> str:
    if not isinstance(argument, str | os.PathLike):
        raise UsageError(
            f"an input is a path, and this one is of the type {type(argument).__name__}",
            "give paths, or one dataset or view on its own; mmaptool.write takes arrays and samples",
        )
    return str(os.fspath(argument))


@fs.remembering()
def _convert_view(rows: OpenRows, output: fs.PathName, options: Mapping[str, Any]) -> Conversion:
    """Convert the rows of an open dataset or a view, as if they were one input file."""
    from mmaptool.inputs.view import INPUT

    reading, writing, running = parse_options(options)
    return _convert_inputs([INPUT], parse_output(output), replace(reading, view=rows), writing, running, no_progress)


@fs.remembering()
def convert_with_progress(
    arguments: Sequence[fs.PathName], output: fs.PathName, options: Mapping[str, Any], progress: Progress
) -> Conversion:
    """Do what `convert` does, and tell `progress` how far it has come, so that the command line can draw a bar."""
    reading, writing, running = parse_options(options)
    path = parse_output(output)
    arguments = compact(map(fs.parse_pattern, arguments))
    if len(arguments) == 1 and fs.resolve(arguments[0]) == fs.resolve(path):
        from mmaptool.conversion.rebuild import lacks_manifest, rebuild

        if lacks_manifest(path):
            return rebuild(path, dry_run=running.dry_run)
    _choose_target(path, writing, running)  # An output that cannot be is refused before a long search for inputs.
    extends_splits = running.add or (running.append and not writing.split and datasets_in(path))
    given_splits = splits_in(arguments) if extends_splits or writing.is_split_by_name else {}
    inputs, left_out = find_inputs(list(given_splits.values()) or arguments, path, reading, running)
    if given_splits:  # Each split of the input goes to the output's split of its name.
        inputs = [replace(item, split=fs.name(item.path)) for item in inputs]
        writing = replace(writing, split=(("", AUTO),))
    by_name = writing.is_split_by_name or (running.add and not fs.is_file(fs.join(path, MANIFEST_NAME)))
    may_merge = bool(by_name or writing.split or running.merges_splits)
    inputs, unlabelled = sort_by_tables(inputs, reading, by_name=by_name, may_merge=may_merge)
    result = _convert_inputs(inputs, path, reading, writing, running, progress)
    named = list(left_out[:_FILES_NAMED])
    account = result.account and replace(result.account, files_left_out=named, unlabelled_files=unlabelled)
    return replace(result, account=account)


def _convert_inputs(
    inputs: Sequence[Input],
    path: str,
    reading: ReadOptions,
    writing: WriteOptions,
    running: RunOptions,
    progress: Progress,
) -> Conversion:
    """Convert inputs that have been found to the output at `path`, or with --dry-run say what that would give."""
    inputs, writing = _with_splits(inputs, path, writing, running)
    target = _choose_target(path, writing, running)
    recipe = open_recipe(inputs, path, reading, writing, running)
    target.refuse_clashes(files_beneath(reading.view) if reading.view else recipe.intake.files())
    recipe.refuse_altered_datasets()
    if running.dry_run:
        return _dry_run(recipe, target, progress)
    result = _convert(recipe, target, progress)
    mark_if_among_inputs(path, inputs)
    return result


def _with_splits(
    inputs: Sequence[Input], path: str, writing: WriteOptions, running: RunOptions
) -> tuple[Sequence[Input], WriteOptions]:
    """Return the inputs and the options with the names of their splits, where names decide those."""
    if running.add:
        from mmaptool.conversion.lining_up import splits_to_add_to, with_splits_of

        names = splits_to_add_to(path)
        if names:
            inputs = with_splits_of(path, names, inputs)
    elif writing.is_split_by_name:
        inputs = splits.with_named_splits(inputs)
        names = splits.split_names(inputs, path, append=running.append)
    else:
        if len(inputs) > 1 and not (writing.split or running.merges_splits):
            splits.refuse_merging_splits(inputs)
        return inputs, writing
    return inputs, replace(writing, split=tuple((name, AUTO) for name in names))


@fs.remembering()
def write(output: fs.PathName, samples: Iterable[Any], **options: Unpack[WriteKeywords]) -> Conversion:
    """Write a dataset from any iterable of arrays, or of dicts of arrays, numbers and text.

    It takes the keywords of `convert` that concern the output, such as `dtype`, `shard_size`, `shuffle` and `append`.
    """
    from mmaptool.inputs.samples.spool import sample_intake

    reading, writing, running = parse_options(options, from_files=False)
    target = _choose_target(parse_output(output), writing, running)
    target.refuse_clashes([])
    if running.append:
        from mmaptool.conversion.like import take_after

        if hasattr(samples, "_own_storage") and samples._own_storage().codings():
            raise UsageError("these rows hold codes, which write would take for ids", "append them with convert")
        reading = take_after(target.output.path, [], reading, writing, append=True)
    with _locked(target, no_progress, []) as (state, workers):
        if state.unfinished_jobs() and not running.force:
            raise UsageError(f"{target.output.path} holds an unfinished conversion", "finish it, or add force=True")
        # Samples are no files, and so can be neither compared nor resumed.
        with state.working({}, resumable=False) as work, target.output.local_scratch(work) as scratch:
            recipe = Recipe([], reading, writing, sample_intake(samples, reading, scratch))
            target.already_made(recipe, ChecksumCache(state.folder, workers))
            return _write(recipe, target, state, WorkFolder(work), workers)


def _choose_target(path: str, writing: WriteOptions, running: RunOptions) -> OutputTarget:
    """Return the target for a plain file if the output's suffix or --format asks for one, and else for a dataset."""
    if running.add:
        from mmaptool.conversion.adding import AddingTarget

        return AddingTarget(path, writing, running)
    if fs.suffix(path).lower() in (".npy", ".bin") or writing.format in ("megatron", "llmc"):
        from mmaptool.conversion.file_target import FileTarget

        return FileTarget(path, writing, running)
    return DatasetTarget(path, writing, running)


def _convert(recipe: Recipe, target: OutputTarget, progress: Progress) -> Conversion:
    """Lock the output, and convert only the inputs that it lacks, so that a repeated command adds nothing twice."""
    with _locked(target, progress, () if recipe.reading.view else recipe.inputs) as (state, workers):
        cache = ChecksumCache(state.folder, workers)
        rest = target.already_made(recipe, cache) or _left_to_do(recipe, target, cache, workers)
        if isinstance(rest, Conversion):
            return rest
        job = rest.job(appending=target.running.append)
        if not (target.running.force or target.running.update):
            _refuse_to_drop_other_work(state, rest, job, target)
        with state.working(job, resumable=True) as work:
            return _write(rest, target, state, WorkFolder(work), workers)


def _left_to_do(recipe: Recipe, target: OutputTarget, cache: ChecksumCache, workers: Workers) -> Recipe | Conversion:
    """Return the recipe for just the inputs that an --append still has to add, or the final report if there are none.

    A file that was rewritten since it was converted may still hold its old rows. So the target is given a way to read a
    file's first rows, and to look for them in the dataset.
    """

    def attempt(doubted: Recipe, lessons: Lessons) -> Sequence[tuple[bytes, ...]]:
        from mmaptool.conversion.overlap import first_rows

        plan = settle(doubted, target, workers.survey, lessons)
        return first_rows(plan.source, plan.layout)

    def first_rows_of(doubted: Recipe) -> Sequence[tuple[bytes, ...]]:
        return _within_budget(partial(attempt, doubted), Lessons(), doubted, workers)

    return target.left_to_do(recipe, cache, first_rows_of)


@contextmanager
def _locked(target: OutputTarget, progress: Progress, inputs: Sequence[Input]) -> Iterator[tuple[State, Workers]]:
    """Keep other conversions out of the output while the block runs. Yield its state folder and the workers.

    The workers are a Dask cluster with --scheduler, and otherwise this machine's threads.
    """
    with target.locked() as state:
        target.look()
        if target.running.scheduler:
            from mmaptool.conversion.cluster import Cluster

            workers: Workers = Cluster(target.running, progress, [state.lock, *(item.path for item in inputs[:1])])
        else:
            workers = Workers(target.running, progress)
        with closing(workers):
            yield state, workers


def _refuse_to_drop_other_work(state: State, recipe: Recipe, job: dict[str, Any], target: OutputTarget) -> None:
    """Raise if the output holds the unfinished work of another job, which starting this one would discard."""
    for folder, other in state.unfinished_jobs().items():
        if folder != state.work_folder(job):
            start_over = f"delete {quoted(folder)}" if target.running.append else "add --force"
            raise UsageError(
                f"{target.output.path} holds an unfinished conversion that this one cannot carry on: "
                + recipe.change_since_job(other),
                f"run the earlier command to finish it, or {start_over} to start over",
            )


def _dry_run(recipe: Recipe, target: OutputTarget, progress: Progress) -> Conversion:
    """Return the fields and size that the output would have, for --dry-run. It takes no lock and writes nothing."""
    target.look()
    workers = Workers(target.running, progress)
    cache = ChecksumCache(target.output.state_folder, workers)
    try:
        target.already_made(recipe, cache)
    except (DamagedError, UsageError) as refusal:
        warnings.warn(f"a real run would stop here: {refusal}", stacklevel=1)
    rest = _left_to_do(recipe, target, cache, workers)
    if isinstance(rest, Conversion):
        return rest

    def attempt(lessons: Lessons) -> Conversion:
        return forecast(settle(rest, target, workers.survey, lessons), target)

    # The rows that would contradict a guess at the categories are never read.
    return _within_budget(attempt, Lessons(may_guess_categories=False), rest, workers)


def _write(recipe: Recipe, target: OutputTarget, state: State, work: WorkFolder, workers: Workers) -> Conversion:
    """Plan the conversion, write its shards in the work folder, and publish them as the output.

    Types are first guessed from a few rows, which saves reading the input twice. If later rows contradict the guess,
    the attempt is repeated with a better plan.
    """
    cache = ChecksumCache(state.folder, workers)
    hashing = Hashing(recipe.stamps if target.keeps_checksums else [], work.path)

    def attempt(lessons: Lessons) -> Conversion:
        """Run the conversion once, from plan to publishing, with the `lessons` of the attempts that failed."""
        _drop_work_of_wrong_guesses(lessons, state, work)
        plan = settle(recipe, target, workers.survey, lessons)
        _check_room(forecast(plan, target, staged_bytes(work.path)), target)
        staged = execute(plan, work, workers, hashing.work())
        if recipe.reading.codings:
            from mmaptool.conversion.codings import refuse_if_no_id_is_known

            written = Manifest(staged.layout.fields, tuple(shard for own in staged.shards.values() for shard in own))
            refuse_if_no_id_is_known(
                recipe.reading, plan.source.conventions, written, staged.account.unknown_categories
            )
        checksums = hashing.checksums()
        recipe.check_unchanged()
        record = {}
        if target.keeps_checksums:
            cache.remember(recipe.stamps, checksums)
            record = recipe.record(checksums, plan.source.conventions, staged.skipped, staged.skipped_count)
        report = target.publish(state, staged, record)
        return replace(report, skipped_count=staged.skipped_count, skipped=staged.skipped, account=staged.account)

    lessons = Lessons(
        may_guess=not fs.exists(fs.join(work.path, _GUESS_MARKS["may_guess"])),
        may_guess_categories=not fs.exists(fs.join(work.path, _GUESS_MARKS["may_guess_categories"])),
        widenings_left=MOST_WIDENINGS if _can_widen_in_place(recipe, target) else 0,
    )
    return _within_budget(attempt, lessons, recipe, workers)


def _within_budget(attempt: Callable[[Lessons], Result], lessons: Lessons, recipe: Recipe, workers: Workers) -> Result:
    """Repeat `attempt` until no rows contradict its plan, giving long records more memory up to --max-memory.

    That limit is for this machine, so it is not applied on a cluster, whose workers have their own.
    """
    if workers.options.scheduler:
        return until_consistent(attempt, lessons)
    budget = replace(workers.budget, base=recipe.base_memory)
    return until_consistent(attempt, replace(lessons, room=budget.room), budget)


def _can_widen_in_place(recipe: Recipe, target: OutputTarget) -> bool:
    """Return whether integers that are already written can be rewritten as floats, should a late row hold a fraction.

    That is quicker than converting again. The shards must be on this machine's disk, in one pass for all splits, and no
    step, such as --map, may have computed anything from the integers.
    """
    reading = recipe.reading
    has_steps = reading.tokenizer or reading.map or reading.model or reading.split_by
    is_here = target.output.storage.is_local and not target.running.scheduler
    return is_here and not has_steps and not recipe.writing.is_split_by_name


def _drop_work_of_wrong_guesses(lessons: Lessons, state: State, work: WorkFolder) -> None:
    """Delete the shards that were written with guessed types or categories, once that guess has proved wrong.

    An empty marker file is left, so that a run that resumes after a crash does not make the same guess again.
    """
    for guess, name in _GUESS_MARKS.items():
        mark = fs.join(work.path, name)
        if not getattr(lessons, guess) and not fs.exists(mark):
            state.discard_passes(work.path)
            work.last_pass = None
            fs.write(mark, b"", durably=False)


def _check_room(expected: Conversion, target: OutputTarget) -> None:
    """Raise if the disk clearly has no room for the output, and warn if it may have none, before hours are spent."""
    disk = expected.disk
    if not disk or disk.needed <= disk.free:
        return
    amounts = f"{expected.output} needs about {format_size(disk.needed)} of disk, and {format_size(disk.free)} is free"
    if not disk.fits:
        raise NoRoomError(amounts, target.output.hint_for_room(format_size(disk.needed - disk.free)))
    warnings.warn(f"{amounts}; if it fills, the same command carries on once there is room", stacklevel=1)
