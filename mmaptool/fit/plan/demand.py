"""What a workload takes: memory over all its processes, at the moment when that is greatest."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

from mmaptool.fit.judge import constants
from mmaptool.fit.plan.workload import Workload
from mmaptool.machine.limits.needs import nccl_shm, pinned_block
from mmaptool.machine.system.facts import Host
from mmaptool.units import format_count

Kind = Literal["private", "shm", "shared", "pinned", "kernel"]


@dataclass(frozen=True)
class Use:
    """Memory that cannot be reclaimed. `shm` is in /dev/shm, and `shared` is shared without it."""

    what: str
    size: int
    kind: Kind = "private"

    def to_dict(self) -> dict[str, Any]:
        return {"what": self.what, "bytes": self.size, "kind": self.kind}


@dataclass(frozen=True)
class Phase:
    """What is held at one moment. Copies made while loading are gone before the first batch, so phases never add up."""

    name: str
    uses: tuple[Use, ...]

    def total(self, *kinds: Kind) -> int:
        return sum(use.size for use in self.uses if not kinds or use.kind in kinds)


def phases(work: Workload, host: Host) -> tuple[Phase, Phase, Phase]:
    """Loading, starting the workers, and training."""
    resident = [*_main_process(work, host), *_data(work, host)]
    started = [*resident, *_workers(work, host)]
    buffer = Use("the pickle being sent to a worker", work.data.size * work.copies_data)
    training = [*started, *_batches(work, host), _shuffle(work), *_mappings(work, host)]
    return (
        _phase("loading the data", work, host, [*resident, *_loading_copies(work, host)]),
        _phase("starting the workers", work, host, [*started, buffer]),
        _phase("training", work, host, training),
    )


def _phase(name: str, work: Workload, host: Host, of_one_rank: Iterable[Use]) -> Phase:
    uses = [Use(use.what, use.size * work.loader.ranks, use.kind) for use in of_one_rank]
    if work.layout.name == "python-shm":
        uses.append(Use("the data, attached by name", work.data.size, _shm(host)))
    uses.append(Use("NCCL's buffers", nccl(work, host), "shm"))
    return Phase(name, tuple(sorted((use for use in uses if use.size), key=lambda use: -use.size)))


def _shm(host: Host) -> Kind:
    return "shm" if host.platform == "linux" else "shared"


def nccl(work: Workload, host: Host) -> int:
    return nccl_shm(work.loader.ranks) * (host.platform == "linux" and (host.has_gpu or work.layout.home == "gpu"))


def pins(work: Workload, host: Host) -> bool:
    """torch ignores pin_memory where there is no CUDA device."""
    return work.loader.pin_memory and host.gpus != () and host.platform != "macos" and work.layout.home != "gpu"


def torch_process(host: Host) -> int:
    return constants.TORCH_PROCESS + constants.CUDA_BUILD * host.has_gpu


def _main_process(work: Workload, host: Host) -> Iterator[Use]:
    yield Use("Python and torch", torch_process(host) + constants.CUDA_CONTEXT * host.has_gpu)
    yield Use("--reserve", work.reserve)


def _data(work: Workload, host: Host) -> Iterator[Use]:
    if work.layout.home == "private":
        yield Use("the data", work.data.size)
    elif work.layout.home == "memfd":
        yield Use("the data", work.data.size, "shared")
    elif work.layout.name == "torch-shm":
        pages_each = -(-work.data.size // (work.data.files * host.page_size))
        yield Use("the data", work.data.files * pages_each * host.page_size, _shm(host))
    elif work.layout.home == "gpu":
        yield Use("pinned buffer that CuPy uploads through", pinned_block(work.data.largest_file), "pinned")
        if host.gpus and host.gpus[0].unified:
            yield Use("the data, in unified memory", work.data.size, "shared")


def _loading_copies(work: Workload, host: Host) -> Iterator[Use]:
    if work.layout.name == "torch-shm":
        yield Use("the tensor that share_memory_() copies", work.data.size)
    elif work.layout.home == "gpu":
        yield Use("one file on its way to the GPU", work.data.largest_file)


def _workers(work: Workload, host: Host) -> Iterator[Use]:
    workers, method = work.loader.workers, work.loader.start_method
    each = torch_process(host) if work.loader.pickles else _forked_worker(work)
    each += constants.CUDA_CONTEXT * (work.layout.home == "gpu" and work.loader.pickles)
    has_tracker = host.platform != "windows" and (work.loader.pickles or work.layout.name == "python-shm")
    helpers = has_tracker + (workers > 0 and method == "forkserver")
    yield Use(f"{format_count(workers, 'worker')} ({method})", workers * each)
    yield Use("multiprocessing's helpers", helpers * constants.HELPER_PROCESS)
    yield Use("the data, pickled into each worker", workers * work.data.size * work.copies_data)


def _forked_worker(work: Workload) -> int:
    opens_many = work.layout.name in ("mmap", "mmap-copy") and work.data.files > constants.FILES_BEFORE_COLLECTION
    return constants.FORKED_WORKER + constants.FULL_COLLECTION * opens_many


def samples_being_collated(work: Workload) -> int:
    if work.layout.name == "mmaptool":
        return work.batch_bytes * (work.loader.workers > 0)
    return work.batch_bytes + work.batch_samples * len(work.sample_parts) * constants.PER_SAMPLE_TENSOR


def _batches(work: Workload, host: Host) -> Iterator[Use]:
    if work.layout.home == "gpu":
        return
    queue = work.queue(host.page_size)
    workers, count = queue.workers, queue.length
    if workers:
        yield Use(f"{count:,} batches in flight", queue.shm, _shm(host))
    else:
        yield Use("the batch in use, and the next", count * work.batch_bytes)
    # The last batch in flight is begun as the loop lets go of the first, so the two are not whole at once.
    yield Use("samples being collated", max(min(workers, count) - 1, 1) * samples_being_collated(work))
    if pins(work, host):
        yield Use(f"{count:,} pinned batches", queue.pinned, "pinned")


def shuffle_bytes(work: Workload) -> int:
    """mmaptool's loader shuffles without an index."""
    return work.data.rows * constants.PER_SHUFFLED_ROW * (work.loader.shuffle and work.layout.name != "mmaptool")


def _shuffle(work: Workload) -> Use:
    return Use("torch's list of shuffled rows", shuffle_bytes(work))


def page_tables(work: Workload, host: Host) -> int:
    """Of one process that has touched all the data. They stay when the data is evicted from the cache."""
    return work.data.size * constants.PAGE_TABLE_ENTRY // host.page_size


def _mappings(work: Workload, host: Host) -> Iterator[Use]:
    if work.layout.home == "gpu":
        return
    workers = work.loader.workers
    mapped = work.layout.home == "files" and not work.copies_data
    holders = max(workers, 1) if work.layout.home == "files" else workers + 1
    yield Use("page tables", holders * page_tables(work, host), "kernel")
    yield Use("open mappings", holders * work.data.files * constants.PER_MAPPED_FILE * mapped)


def gpu_bytes(work: Workload, host: Host) -> int:
    """On each rank's device. Other layouts move batches there, which only pin_memory makes certain."""
    if work.layout.home == "gpu":
        contexts = 1 + work.loader.workers * work.loader.pickles
        return contexts * constants.CUDA_CONTEXT + work.data.size + 3 * work.batch_bytes
    return (constants.CUDA_CONTEXT + 2 * work.batch_bytes) * pins(work, host)
