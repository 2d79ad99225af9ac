"""A cause names what in a measured script is to blame for its needs, by the script's own lines and attributes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from mmaptool.findings import Code, Finding, Fix, Verdict, worst
from mmaptool.fit.inside.records import Holding, HoldingKind
from mmaptool.fit.rehearsal.loading import Loading
from mmaptool.fit.rehearsal.measurement import Growth
from mmaptool.fit.rehearsal.variant import WORTH_NAMING, Variant
from mmaptool.machine.limits import fixes
from mmaptool.machine.limits.checks import Check
from mmaptool.units import format_count, format_size

MEMORY = (Code.HOST_OOM_KILL, Code.COMMIT_LIMIT, Code.HOST_ALLOC_REFUSED, Code.ADDRESS_SPACE)
MANY_TENSORS = 64  # in one batch
_MOST_NAMED = 5
_REAL_PART = 0.1  # of a need; what takes less is not blamed for it


def mistakes(job: Variant) -> Iterator[Finding]:
    """Yield what fails however much room there is: workers that cannot start, and batches that cannot be pinned."""
    for loading in job.loadings:
        survey = loading.survey
        if loading.workers and survey.obstacle:
            message = f"{survey.start_method} cannot start the workers of {loading.loader.name}: {survey.obstacle}"
            yield Finding(Code.PICKLED_DATA, Verdict.FAILS, message, fixes=(Fix("mend that"),))
        flaws = survey.flaws if survey.pin_memory else {}
        if "batch device" in flaws:
            name, device = flaws["batch device"]
            message = f"{name} is on {device}, and only CPU tensors can be pinned"
            yield Finding(Code.PIN_CUDA_TENSOR, Verdict.FAILS, message, fixes=fixes.advice(Code.PIN_CUDA_TENSOR))
        if "batch overlap" in flaws:
            name, strides = flaws["batch overlap"]
            message = f"{name} is an expand()ed tensor ({strides}), which cannot be pinned"
            yield Finding(Code.OVERLAPPING_TENSOR, Verdict.FAILS, message, fixes=fixes.advice(Code.OVERLAPPING_TENSOR))


def causes(job: Variant, checks: Sequence[Check], in_flight: Mapping[str, int]) -> Iterator[Finding]:
    """Yield findings that name what in the user's script takes the memory, such as a leak or a copied Dataset.

    They say more than a bare limit does. `checks` are the job's limits, and `in_flight` has the most batches that each
    loader holds at once.
    """
    # A Dataset alone does not say how long it is read, so any growth may come to matter.
    least = Verdict.FITS if job.measurement.is_script else Verdict.TIGHT
    yield from _shm(job, nearest(checks, Code.SHM_FULL), in_flight)
    yield from _data_in_ram(job, nearest(checks, *MEMORY))
    for key in job.measurement.growths:
        yield from _loop_growth(job, key, checks)
    for loading in job.loadings:
        yield from _copies(job, loading, nearest(checks, *MEMORY))
        yield from _many_tensors(loading, nearest(checks, Code.OPEN_FILES, Code.MAP_COUNT))
        yield from _worker_growth(job, loading, checks, least)
        yield from _holes(job, loading, nearest(checks, *MEMORY))
        if job.collate_is_assumed:
            yield from _expanded_sample(loading)


def nearest(checks: Sequence[Check], *codes: Code) -> Finding:
    """Return the finding of the worst and fullest limit with one of these codes, or an empty one if none applies."""
    found = [check for check in checks if check.finding.code in codes]
    closest = max(found, key=lambda check: (check.finding.verdict.severity, check.fullness), default=None)
    return closest.finding if closest else Finding(codes[0], Verdict.FITS, "")


def _share_of_blame(limit: Finding, size: float) -> Verdict:
    """Return the limit's verdict if this size is a real part of its need, and otherwise `fits`."""
    return limit.verdict if size > _REAL_PART * (limit.needed or 0) else Verdict.FITS


def _blaming(limit: Finding, verdict: Verdict, lines: Sequence[str], *advice: Fix) -> Finding:
    """Return a finding that explains a limit by something in the script, with `lines` as its message.

    If it is as bad as the limit itself, the judge adds fixes that it has tested. Otherwise it gets the `advice`.
    """
    is_cured_by_judge = verdict == limit.verdict != Verdict.FITS
    return replace(limit, verdict=verdict, message="\n".join(lines), fixes=() if is_cured_by_judge else advice)


def held(loading: Loading, *kinds: HoldingKind) -> list[Holding]:
    """Return the Dataset's largest holdings of these kinds, if they are worth naming."""
    return [each for each in loading.survey.holdings if each.kind in kinds and each.size >= WORTH_NAMING][:_MOST_NAMED]


def describe(holding: Holding) -> str:
    """Describe a Dataset's attribute for a finding that names it, as in "self.x is a 781 MiB np.ndarray"."""
    size = format_size(holding.size)
    if holding.kind == HoldingKind.OBJECTS:
        return f"{holding.attribute} is a {size} {holding.type_name} of {round(holding.count - 1):,} Python objects"
    if holding.count > 1 and "[*]" in holding.attribute:
        return f"{holding.attribute} are {size} in {format_count(round(holding.count), holding.type_name)}"
    return f"{holding.attribute} is a {size} {holding.type_name}"


def _shm(job: Variant, limit: Finding, in_flight: Mapping[str, int]) -> Iterator[Finding]:
    """If /dev/shm is tight or too small, yield a finding that lists what fills it, so that the user knows what to cut.

    That may be `share_memory_()`, the script's own files, or batches. `in_flight` counts each loader's batches.
    """
    if limit.verdict == Verdict.FITS:
        return
    lines = [
        f"share_memory_() at {each.line} moves {format_size(each.size)} there"
        for each in job.measurement.shared_tensors
        if each.size >= WORTH_NAMING and not job.tensors_avoid_shm
    ]
    own = max(scene.shm for scene in job.measurement.scenes)
    if not lines and own >= WORTH_NAMING:
        lines.append(f"the script's own files and segments there take {format_size(own)}")
    for loading in job.loadings:
        survey = loading.survey
        if loading.workers and survey.pickles and not job.tensors_avoid_shm:
            lines += [
                f"{describe(each)}, moved to /dev/shm for the workers" for each in held(loading, HoldingKind.TENSOR)
            ]
        if loading.workers and survey.parts and loading.loader.record.phase and not loading.avoids_shm:
            size = format_size(sum(loading.parts))
            if loading.loader.varies:
                size = f"up to {size}"
            name = loading.loader.name
            lines.append(f"a batch of {name} is {size}, and {in_flight[name]} can be in /dev/shm at once")
    for key, growth in job.measurement.growths.items():
        in_shm = [size for each, _, size in job.kept_batches(key) if each.workers and not each.avoids_shm]
        if any(size > _REAL_PART * (limit.needed or 0) for size in in_shm):
            lines.append(_keeps_batches(job, key, growth))
    yield _blaming(limit, limit.verdict, [*lines, f"the job {limit.message}"])


def _data_in_ram(job: Variant, limit: Finding) -> Iterator[Finding]:
    """If memory is short and the script's loaded data is a real part of it, yield a finding that names those arrays."""
    holdings = [replace(each, size=each.size * job.data_scale) for each, _ in job.data_in_ram()]
    holdings = sorted((each for each in holdings if each.size >= WORTH_NAMING), key=lambda each: -each.size)
    lines = [f"{describe(each)} in RAM" for each in holdings[:_MOST_NAMED]]
    shared = [each for each in job.measurement.shared_tensors if each.size >= WORTH_NAMING]
    lines += [f"share_memory_() at {each.line} holds {format_size(each.size)} twice while it copies" for each in shared]
    size = sum(each.size for each in holdings) + sum(each.size for each in shared)
    if _share_of_blame(limit, size * job.ranks) != Verdict.FITS:
        yield _blaming(limit, limit.verdict, [*lines, f"the job {limit.message}"])


def frugal_loop(growth: Growth) -> Fix:
    """Return the advice for a loop that keeps memory at each step, worded for a buffer, for epochs or for batches."""
    if growth.ceiling is not None:
        return Fix(f"give the buffer that the loop at {growth.line} fills a smaller capacity, or a smaller dtype")
    if growth.is_outer:
        return Fix(f"in the loop at {growth.line}, keep nothing large of each round; save it to disk if it is needed")
    example = "loss.item() and not the loss" if growth.phase == "train" else "predictions and not logits"
    return Fix(f"in the loop at {growth.line}, keep no tensors from step to step, or less: for example, {example}")


def _keeps_batches(job: Variant, key: str, growth: Growth) -> str:
    """Return the line of a finding that says which loaders' batches a loop holds on to, and how much of each."""
    tensors = format_count(max(round(sum(each.tensors for each in growth.batches)), 1), "tensor")
    names = " and ".join(loading.loader.name for loading, _, _ in job.kept_batches(key))
    size = format_size(sum(each.size for each in growth.batches))
    return f"the loop at {growth.line} keeps {tensors} ({size}) of each batch of {names}"


def _loop_growth(job: Variant, key: str, checks: Sequence[Check]) -> Iterator[Finding]:
    """Yield a finding if one of the script's loops leaks, with its line and what that comes to over the whole job.

    It may keep memory of its own, or the loader's batches, which also use up descriptors. `key` names the loop.
    """
    growth = job.measurement.growths[key]
    after = f"after {round(job.steps_kept(growth)):,} steps, the job"
    size = job.kept_bytes(key) * (1 + (growth.copies or 0))
    if growth.is_certain and size >= WORTH_NAMING:
        limit = nearest(checks, *MEMORY)
        line = f"the loop at {growth.line} keeps {format_size(growth.size)} of each step"
        if growth.copies:
            line += ", and copies it all at its end"
        if growth.ceiling:
            line += f", in a buffer of up to {format_size(growth.ceiling)}"
        verdict = _share_of_blame(limit, size * job.ranks)
        found = _blaming(limit, verdict, [line, f"{after} {limit.message}"], frugal_loop(growth))
        # The judge tries no cure for a buffer, so that one always keeps its advice.
        yield found if growth.ceiling is None else replace(found, fixes=(frugal_loop(growth),))

    # Kept batches run out of descriptors first, and otherwise of memory.
    kept = list(job.kept_batches(key))
    limit = nearest(checks, Code.OPEN_FILES, Code.MAP_COUNT)
    verdict = _share_of_blame(limit, sum(tensors for loading, tensors, _ in kept if loading.workers))
    if verdict == Verdict.FITS:
        limit = nearest(checks, *MEMORY)
        verdict = _share_of_blame(limit, job.ranks * sum(size for _, _, size in kept))
    if kept and verdict != Verdict.FITS:
        yield _blaming(limit, verdict, [_keeps_batches(job, key, growth), f"{after} {limit.message}"])


def _copied(loading: Loading) -> list[Holding]:
    """Return the Dataset's large attributes that each worker copies, so that a finding can name them.

    A spawned worker copies arrays too. A forked one copies only Python objects, by writing their reference counts.
    """
    if not loading.workers or loading.copies_nothing:
        return []
    if loading.survey.pickles:
        return held(loading, HoldingKind.OBJECTS, HoldingKind.MAPPED, HoldingKind.BUFFER)
    return held(loading, HoldingKind.OBJECTS)


def copied_kinds(loading: Loading) -> list[HoldingKind]:
    """Return the kind of each large attribute that the workers copy, in the order of `ways_not_to_copy`."""
    return [holding.kind for holding in _copied(loading)]


def _share_objects(holding: Holding) -> Fix:
    """Return the fix for a Dataset's Python objects that each worker copies, as a line of code if possible."""
    name = holding.attribute
    if holding.type_name in ("list", "tuple"):
        return Fix(f"hold it once for all workers: {name} = mmaptool.shared_list({name})")
    if holding.type_name in ("dict", "OrderedDict"):
        return Fix(f"hold it once for all workers: {name} = mmaptool.shared_dict({name})")
    return Fix(f"keep the items of {name} in mmaptool.shared_list or mmaptool.shared_dict, once for all workers")


def ways_not_to_copy(loading: Loading) -> list[Fix]:
    """Return the fixes that keep workers from each copying the Dataset's large attributes: to share or to map them."""
    map_lazily, share = fixes.advice(Code.PICKLED_DATA)[:2]
    ways = []
    for holding in _copied(loading):
        if holding.kind == HoldingKind.OBJECTS:
            name = holding.attribute
            ways.append(_share_objects(holding))
            ways.append(Fix(f"keep {name} in numpy arrays, or write it with mmaptool.write and use mmaptool.open"))
        else:
            ways.append(map_lazily if holding.kind == HoldingKind.MAPPED else share)
    return list(dict.fromkeys(ways))


def _copies(job: Variant, loading: Loading, limit: Finding) -> Iterator[Finding]:
    """Yield a finding if each worker copies something large of the Dataset, naming the attribute.

    It is as bad as the memory `limit` only if the copies are a real part of the need.
    """
    copied, readers = _copied(loading), loading.workers * job.ranks
    if not copied:
        return
    whom = f"each of {readers} workers" if readers > 1 else "the worker"
    how = f"copied to {whom}" if loading.survey.pickles else f"copied page by page into {whom} as they are read"
    lines = [*(f"{describe(holding)}, {how}" for holding in copied), f"with the copies, the job {limit.message}"]
    verdict = _share_of_blame(limit, readers * loading.copies)
    if not job.measurement.is_script and any(holding.kind == HoldingKind.MAPPED for holding in copied):
        # A file is mapped so as not to be in RAM, and that a copy of it fits was worked out, not tried.
        verdict = worst([verdict, Verdict.TIGHT])
    yield Finding(Code.PICKLED_DATA, verdict, "\n".join(lines), limit.needed, limit.available)


def _many_tensors(loading: Loading, limit: Finding) -> Iterator[Finding]:
    """Yield a cause if the descriptors or the mappings run short, and a batch has a great many tensors."""
    if loading.workers and len(loading.parts) > MANY_TENSORS and limit.verdict != Verdict.FITS:
        line = f"a batch of {loading.loader.name} holds {len(loading.parts):,} tensors, and each takes a descriptor"
        yield _blaming(limit, limit.verdict, [line, f"a process {limit.message}"])


def frugal_loader(loading: Loading, code: Code) -> Fix:
    """Return the advice for a Dataset that piles up open files or cached samples. The limit's `code` says which."""
    holder = loading.survey.grown_attribute or loading.loader.name
    if code in (Code.OPEN_FILES, Code.MAP_COUNT):
        return Fix(f"close each file after reading it, keep only a few open in {holder}, or use mmaptool.open")
    return Fix(f"keep no samples in {holder}, or only a few; a mapped file is cached by the kernel anyway")


def _worker_growth(job: Variant, loading: Loading, checks: Sequence[Check], least: Verdict) -> Iterator[Finding]:
    """Yield a finding for each thing that a Dataset leaks or caches as it is read: descriptors, mappings or memory.

    No finding gets a better verdict than `least`.
    """
    growth = loading.loader.growth
    if loading.keeps_nothing or (job.measurement.is_script and not loading.loader.record.phase):
        return
    if loading.epoch_samples is None:
        least = Verdict.UNKNOWN
    for curve, code, subject in (
        (growth.descriptors, Code.OPEN_FILES, "open descriptors"),
        (growth.mappings, Code.MAP_COUNT, "mappings"),
    ):
        limit = nearest(checks, code)
        has_risen = curve.amounts[-1] > curve.amounts[0] + curve.least
        if curve.rate or (limit.verdict != Verdict.FITS and has_risen):
            yield _growing_count(loading, subject, limit, least)
            # Each file that is kept open brings its mapping and buffers along, which need no finding of their own.
            if nearest(checks, *MEMORY).verdict == Verdict.FITS:
                return
    if growth.allocated.rate and (growth.is_certain or least == Verdict.TIGHT):
        yield _growing_memory(job, loading, nearest(checks, *MEMORY), least)


def _growing_attribute(loading: Loading) -> str:
    """Return the clause that names the Dataset's attribute that grows, or "" if none does."""
    attribute = loading.survey.grown_attribute
    return f", and {attribute} grows too" if attribute else ""


def _growing_count(loading: Loading, subject: str, limit: Finding, least: Verdict) -> Finding:
    """Return the finding for a Dataset that leaks descriptors or mappings, with clues to where: attribute and file.

    Its verdict is that of the `limit`, and no better than `least`.
    """
    line = f"{subject} grow as more of {loading.loader.name} is read{_growing_attribute(loading)}"
    if loading.survey.newest_file:
        line += f"; the last file opened is {loading.survey.newest_file}"
    lines = [line, f"a process {limit.message}"] if limit.message else [line]
    return _blaming(limit, worst([limit.verdict, least]), lines, frugal_loader(loading, limit.code))


def _growing_memory(job: Variant, loading: Loading, limit: Finding, least: Verdict) -> Finding:
    """Return the finding for a Dataset whose memory grows as it is read, with the rate and where that ends.

    A leak is carried over all epochs, and a cache until it is full. The verdict is no better than `least`.
    """
    growth, name = loading.loader.growth, loading.loader.name
    rate = format_size(growth.allocated.rate)
    lines = [f"private memory grows by {rate} a sample of {name}{_growing_attribute(loading)}"]
    if loading.epoch_samples is None:
        lines.append("the stream has no known end; give the Dataset a __len__, or use --full")
    elif growth.leaks:
        lines.append(f"after {format_count(round(loading.epochs), 'epoch')}, the job {limit.message}")
    else:
        share = loading.different_samples / (loading.survey.length or 1)
        reader = "worker" if loading.workers else "rank"
        lines.append(f"each {reader} ends up with {share:.0%} of the samples, and the job {limit.message}")
    verdict = _share_of_blame(limit, loading.allocated * max(loading.workers, 1) * job.ranks)
    return _blaming(limit, worst([verdict, least]), lines, frugal_loader(loading, limit.code))


def _holes(job: Variant, loading: Loading, limit: Finding) -> Iterator[Finding]:
    """Yield a finding if memory is short because of heap fragmentation in the workers, which looks like a leak.

    That is freed memory which malloc keeps. If the Dataset really leaks, that is reported instead.
    """
    if loading.loader.growth.allocated.rate:
        return
    size = loading.workers * job.ranks * max(loading.holes - int(loading.scale * loading.survey.busy), 0)
    if size >= WORTH_NAMING and _share_of_blame(limit, size) != Verdict.FITS:
        line = f"malloc keeps {format_size(size)} that the workers of {loading.loader.name} have freed"
        yield _blaming(limit, limit.verdict, [line, f"the job {limit.message}"])


def _expanded_sample(loading: Loading) -> Iterator[Finding]:
    """Yield a warning if a sample cannot be pinned, though its batch can with the collate_fn that we assumed."""
    flaws = loading.survey.flaws if loading.survey.pin_memory else {}
    if "sample overlap" in flaws and "batch overlap" not in flaws:
        name, strides = flaws["sample overlap"]
        message = (
            f"{name} is an expand()ed tensor ({strides}); torch's own collate_fn makes it dense, "
            "but it cannot be pinned with batch_size=None, or if yours keeps it"
        )
        ways = (*fixes.advice(Code.OVERLAPPING_TENSOR), Fix("return your DataLoader from the callable, to try it"))
        yield Finding(Code.OVERLAPPING_TENSOR, Verdict.TIGHT, message, fixes=ways)
