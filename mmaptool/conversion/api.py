"""`mmaptool.convert` and `mmaptool.write`, from start to end: lock, compare with what is there, write, publish."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from mmaptool.conversion.dataset_target import DatasetTarget
from mmaptool.conversion.file_target import FileTarget, is_plain
from mmaptool.conversion.like import take_after
from mmaptool.conversion.options import AUTO, ConvertKeywords, RunOptions, WriteKeywords, WriteOptions, parse_options
from mmaptool.conversion.passes import Passes
from mmaptool.conversion.planning import guess_first
from mmaptool.conversion.rebuild import lacks_manifest, rebuild
from mmaptool.conversion.recipe import ChecksumCache, Hashing, Recipe
from mmaptool.conversion.report import Conversion, DiskRoom
from mmaptool.conversion.state import State, staged_bytes
from mmaptool.conversion.target import OutputTarget, hold_output, output_path
from mmaptool.conversion.unit import Stage
from mmaptool.conversion.workers import Progress, Workers, no_progress
from mmaptool.errors import DamagedError, NoRoomError, UsageError
from mmaptool.files import fs, urls
from mmaptool.files.locks import scratch_folder
from mmaptool.inputs import splits
from mmaptool.inputs.finding import expand
from mmaptool.inputs.label_files import attach_labels
from mmaptool.inputs.options import ReadOptions
from mmaptool.inputs.reader import Input
from mmaptool.store.compact import compact
from mmaptool.units import format_size

if sys.version_info >= (3, 11):
    from typing import Unpack
else:
    from typing_extensions import Unpack

_THOROUGH_MARK = "thorough"


def convert(
    inputs: fs.PathName | Iterable[fs.PathName], output: fs.PathName, **options: Unpack[ConvertKeywords]
) -> Conversion:
    """Convert files, folders or globs to a dataset, or to one .npy or .bin file.

    The keywords are the options of `mmaptool convert`, such as `dtype="float32"`, `field=["x=a..z", "label"]` and
    `split={"train": 0.9, "val": 0.1}`; `--from` is `from_format`. The result's `to_dict()` is the command's JSON,
    but for `warnings`, which are Python's own here.
    """
    arguments = inputs if isinstance(inputs, Iterable) and not isinstance(inputs, str) else [inputs]
    return convert_with_progress(compact(os.fspath(each) for each in arguments), output, options, no_progress)


@fs.remembering()
def convert_with_progress(
    arguments: Sequence[fs.PathName], output: fs.PathName, options: Mapping[str, Any], progress: Progress
) -> Conversion:
    reading, writing, running = parse_options(options)
    path = output_path(output)
    arguments = compact(urls.parse(os.fspath(each)) or each for each in arguments)
    if len(arguments) == 1 and fs.resolve(arguments[0]) == fs.resolve(path) and lacks_manifest(path):
        if running.dry_run:
            raise UsageError(f"this would rebuild the manifest of {path}, which has no dry run", "leave out --dry-run")
        return rebuild(path)
    target = _choose_target(path, writing, running)
    # A plain file among the inputs may be someone's data, so it is refused there rather than passed over.
    inputs = attach_labels(expand(arguments, reading, exclude=path if fs.is_folder(path) else None), reading)
    if running.scheduler:  # the workers have working folders of their own
        if signed := next(filter(urls.has_secrets, (item.path for item in inputs)), None):
            raise UsageError(
                f"{signed} needs its password or query, which is never sent to a cluster",
                "name it as s3:// or gs://, and give the workers credentials",
            )
        inputs = compact(
            replace(item, path=fs.absolute(item.path), root=item.root and fs.absolute(item.root)) for item in inputs
        )
    if writing.is_split_by_name:
        inputs = splits.with_named_splits(inputs)
        names = splits.split_names(inputs, path, append=running.append)
        writing = replace(writing, split=tuple((name, AUTO) for name in names))
        target = _choose_target(path, writing, running)
    else:
        splits.warn_of_merged_splits(inputs)
    reading = take_after(path, inputs, reading, writing, append=running.append)
    recipe = Recipe.open(inputs, reading, writing)
    target.refuse_clashes(recipe.source.files())
    recipe.refuse_altered_datasets()
    return (_dry_run if running.dry_run else _convert)(recipe, reading, target, progress)


@fs.remembering()
def write(output: fs.PathName, samples: Iterable[Any], **options: Unpack[WriteKeywords]) -> Conversion:
    """Write a dataset from any iterable of arrays, or of dicts of arrays, numbers and text.

    It takes the keywords of `convert` that concern the output, such as `dtype`, `shard_size`, `shuffle` and `append`.
    """
    from mmaptool.inputs.samples.spool import sample_source

    reading, writing, running = parse_options(options, from_files=False)
    if writing.is_split_by_name:
        raise UsageError(
            "samples have no names for split='auto' to go by", "give shares, or write each split on its own"
        )
    target = _choose_target(output_path(output), writing, running)
    target.refuse_clashes([])
    with _locked(target, no_progress, []) as (state, workers):
        if state.unfinished_jobs() and not running.force:
            raise UsageError(f"{target.path} holds an unfinished conversion", "finish it, or add force=True")
        # Samples are no files, and so can be neither compared nor resumed.
        with state.working({}, resumable=False) as work, _spool_folder(work) as spool:
            recipe = Recipe([], sample_source(samples, reading, spool), writing)
            target.already_made(recipe, ChecksumCache(state.folder, workers))
            return _write(recipe, target, state, work, workers)


def _spool_folder(work: str) -> AbstractContextManager[Path]:
    if fs.is_url(work):
        return scratch_folder()
    Path(work, "spool").mkdir()
    return nullcontext(Path(work, "spool"))


def _choose_target(path: str, writing: WriteOptions, running: RunOptions) -> OutputTarget:
    return (FileTarget if is_plain(path, writing) else DatasetTarget)(path, writing, running)


def _convert(recipe: Recipe, reading: ReadOptions, target: OutputTarget, progress: Progress) -> Conversion:
    with _locked(target, progress, recipe.inputs) as (state, workers):
        cache = ChecksumCache(state.folder, workers)
        rest = target.already_made(recipe, cache) or target.left_to_do(recipe, reading, cache)
        if isinstance(rest, Conversion):
            return rest
        job = rest.job(appending=target.running.append)
        if not (target.running.force or target.running.update):
            _refuse_to_drop_other_work(state, rest, job, target)
        with state.working(job, resumable=True) as work:
            return _write(rest, target, state, work, workers)


@contextmanager
def _locked(target: OutputTarget, progress: Progress, inputs: Sequence[Input]) -> Iterator[tuple[State, Workers]]:
    with hold_output(target.state_folder, target.root, target.path) as state:
        state.finish_commit()
        target.look()
        if target.running.scheduler:
            from mmaptool.conversion.cluster import Cluster

            workers: Workers = Cluster(target.running, progress, [state.lock, *(item.path for item in inputs[:1])])
        else:
            workers = Workers(target.running, progress)
        with closing(workers):
            yield state, workers


def _refuse_to_drop_other_work(state: State, recipe: Recipe, job: dict[str, Any], target: OutputTarget) -> None:
    for folder, other in state.unfinished_jobs().items():
        if folder != state.work_folder(job):
            start_over = f"delete {folder}" if target.running.append else "add --force"
            raise UsageError(
                f"{target.path} holds an unfinished conversion that this one cannot carry on: "
                + recipe.change_since_job(other),
                f"run the earlier command to finish it, or {start_over} to start over",
            )


def _dry_run(recipe: Recipe, reading: ReadOptions, target: OutputTarget, progress: Progress) -> Conversion:
    target.look()
    workers = Workers(target.running, progress)
    cache = ChecksumCache(target.state_folder, workers)
    try:
        target.already_made(recipe, cache)
    except (DamagedError, UsageError) as refusal:
        warnings.warn(f"a real run would stop here: {refusal}", stacklevel=1)
    rest = target.left_to_do(recipe, reading, cache)
    if isinstance(rest, Conversion):
        return rest

    def attempt(thorough: bool) -> Conversion:
        return Passes(rest.source, target, workers, thorough=thorough).forecast()

    return guess_first(partial(workers.within_budget, rest.source, attempt))


def _write(recipe: Recipe, target: OutputTarget, state: State, work: str, workers: Workers) -> Conversion:
    mark = fs.join(work, _THOROUGH_MARK)
    cache = ChecksumCache(state.folder, workers)
    hashed = recipe.stamps if target.keeps_checksums else []
    hashing = Hashing(hashed, work)
    begun: list[Stage] = []
    # Rows can be widened where they lie if they are on a disk, no other machine writes, and no split is finished.
    can_widen = not (fs.is_url(work) or target.running.scheduler or target.writing.is_split_by_name)

    def attempt(thorough: bool) -> Conversion:
        if thorough and not fs.exists(mark):
            state.discard_passes(work)
            begun.clear()
            fs.write(mark, b"", durably=False)
        passes = Passes(recipe.source, target, workers, thorough=thorough)
        _check_room(passes.forecast(staged_bytes(work)).disk, target)
        staged = passes.write(work, hashing.work(), begun)
        checksums = hashing.checksums()
        recipe.check_unchanged()
        record = {}
        if target.keeps_checksums:
            cache.remember(hashed, checksums)
            record = recipe.record(checksums, passes.skips)
        account = passes.account(staged)
        report = target.publish(state, staged, record)
        return replace(report, skipped_count=passes.skips.count, skipped=passes.skips.first, account=account)

    bounded = partial(workers.within_budget, recipe.source, attempt)
    return guess_first(bounded, may_guess=not fs.exists(mark), revise=recipe.source.revise if can_widen else None)


def _check_room(disk: DiskRoom | None, target: OutputTarget) -> None:
    if disk and disk.needed > disk.free:
        amounts = f"{target.path} needs about {format_size(disk.needed)} of disk, and {format_size(disk.free)} is free"
        if not disk.fits:
            other = "set TMPDIR to" if fs.is_url(target.state_folder) else "write to"
            raise NoRoomError(amounts, f"free {format_size(disk.needed - disk.free)}, or {other} another disk")
        warnings.warn(f"{amounts}; if it fills, the same command carries on once there is room", stacklevel=1)
