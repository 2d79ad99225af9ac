"""A workload's needs: its memory, and what single processes reserve and hold open, touched or not."""

from __future__ import annotations

from dataclasses import dataclass

from mmaptool.fit.judge import constants
from mmaptool.fit.plan import demand
from mmaptool.fit.plan.workload import Workload
from mmaptool.machine.limits.needs import Needs
from mmaptool.machine.system.facts import Host


@dataclass(frozen=True)
class Footprint:
    writable: int = 0  # private and writable: what `ulimit -d` and the commit limit count
    other: int = 0  # the rest of its address space
    descriptors: int = 0
    mappings: int = 0

    def __add__(self, more: Footprint) -> Footprint:
        return Footprint(
            *(ours + theirs for ours, theirs in zip(vars(self).values(), vars(more).values(), strict=True))
        )


def predict(work: Workload, host: Host) -> Needs:
    phases = demand.phases(work, host)
    processes = [process for pair in _footprints(work, host) for process in pair]
    loader, layout, data, queue = work.loader, work.layout, work.data, work.queue(host.page_size)
    has_batches = loader.workers > 0 and layout.home != "gpu"
    requests = {"ram": data.size, "torch-shm": data.size, "mmap-copy": data.largest_file, "gpu": data.largest_file}
    return Needs(
        ram=max(phase.total() for phase in phases),
        shm=max(phase.total("shm") for phase in phases),
        commit=_commit(work, host),
        pinned=max(phase.total("pinned") for phase in phases) * demand.pins(work, host),
        gpu=demand.gpu_bytes(work, host),
        address_space=max(process.writable + process.other for process in processes),
        writable=max(process.writable for process in processes),
        descriptors=max(process.descriptors for process in processes),
        mappings=max(process.mappings for process in processes),
        request=max(requests.get(layout.name, 0), data.size * work.copies_data),
        segment=max(data.size * (layout.home in ("shm", "memfd")), max(work.batch_parts, default=0) * has_batches),
        forked=data.size * (layout.name == "ram" and loader.workers > 0 and not loader.pickles),
        brief_shm=loader.ranks * queue.shared_batch * has_batches,
        brief_descriptors=_held_batches(work, host, queue.length - 2).descriptors,
    )


def _footprints(work: Workload, host: Host) -> tuple[tuple[Footprint, Footprint], ...]:
    """The training process's and one worker's, in each of `demand.phases`."""
    size, workers, lazy = work.data.size, work.loader.workers, work.layout.home == "files" and not work.layout.pickled
    main = _interpreter(host) + Footprint(work.reserve) + (Footprint() if lazy and workers else _data(work, host))
    # Pickling an array copies it into a bytes object, and that into the pickle's buffer.
    pickling = int(size * (2 + constants.PICKLE_BUFFER_SLACK)) * work.copies_data
    if not workers:
        started = worker = Footprint()
    else:
        received = Footprint(size) if work.copies_data else _data(work, host)
        inherited = main + _pipes(workers) + (_data(work, host) if lazy else Footprint())
        started = _interpreter(host) + _pipes(1) + received if work.loader.pickles else inherited
        worker = started + _working(work, host)
    return (
        (main + _loading(work, host), Footprint()),
        (main + Footprint(pickling) + _pipes(workers), started),
        (main + _training(work, host), worker),
    )


def _cores(host: Host) -> int:
    """Libraries size their thread pools by affinity, which Slurm narrows and a container's quota does not."""
    return (host.usable_cores if host.environment == "slurm" else None) or host.cpus or 1


def _interpreter(host: Host) -> Footprint:
    threads = min(_cores(host), constants.MOST_BLAS_THREADS) - 1
    base = Footprint(
        constants.TORCH_WRITABLE + threads * (constants.BLAS_BUFFER + _stack(host)),
        constants.TORCH_ADDRESS_SPACE - constants.TORCH_WRITABLE,
        constants.BASE_DESCRIPTORS,
        constants.BASE_MAPPINGS + 3 * threads,
    )
    if not host.has_gpu:
        return base
    libraries = constants.CUDA_BUILD_WINDOWS_COMMIT * (host.platform == "windows")
    return base + Footprint(constants.CUDA_BUILD + libraries, constants.CUDA_BUILD_ADDRESS_SPACE)


def _data(work: Workload, host: Host) -> Footprint:
    size, files = work.data.size, work.data.files
    return {
        "mmap": Footprint(0, size, files, files),
        "mmap-held": Footprint(0, size, files, files),
        "mmap-copy": Footprint(size, 0, files, files),
        # It holds no descriptors, and reads without mapping unless as much room again is left for the threads.
        "mmaptool": Footprint(0, min(size, (work.loader.workers + 2) * (constants.MALLOC_ARENA + _stack(host)))),
        "ram": Footprint(size),
        "shared-array": Footprint(0, size, 2 * len(work.data.row_parts), len(work.data.row_parts)),
        "python-shm": Footprint(0, size, 3, 1),  # two descriptors, and the resource tracker's pipe
        "torch-shm": Footprint(0, size, files * _keeps_descriptors(host), files),
        "gpu": Footprint(),
    }[work.layout.name]


def _loading(work: Workload, host: Host) -> Footprint:
    if work.layout.name == "torch-shm":
        return Footprint(work.data.size) + _threads(_cores(host) - 1, host)  # torch copies on all cores
    if work.layout.home in ("shm", "memfd"):
        return Footprint(0, work.data.largest_file)  # filled from a mapped file
    return Footprint(2 * work.data.largest_file * (work.layout.home == "gpu"))


def _pipes(workers: int) -> Footprint:
    return Footprint(0, 0, workers * constants.DESCRIPTORS_PER_WORKER, workers * constants.MAPPINGS_PER_WORKER)


def _threads(count: int, host: Host) -> Footprint:
    if not count or host.platform != "linux":
        return Footprint()
    arenas = min(count, constants.ARENAS_PER_CORE * _cores(host)) + 1
    return Footprint(count * _stack(host), arenas * constants.MALLOC_ARENA)


def _keeps_descriptors(host: Host) -> bool:
    """On macOS torch shares by name (its file_system strategy), and closes each segment once it is mapped."""
    return host.platform != "macos"


def _stack(host: Host) -> int:
    """glibc gives each thread a stack of `ulimit -s`."""
    return host.limits.stack.soft or constants.THREAD_STACK


def _held_batches(work: Workload, host: Host, count: int) -> Footprint:
    """Each tensor of a batch from a worker is a segment, open and mapped."""
    tensors = count * len(work.sample_parts)
    return Footprint(0, count * work.batch_bytes, tensors * _keeps_descriptors(host), tensors)


def _training(work: Workload, host: Host) -> Footprint:
    workers, count = work.loader.workers, work.queue(host.page_size).length
    torch_threads = (_cores(host) - 1) * _stack(host) * (host.platform == "linux")
    own = Footprint(demand.shuffle_bytes(work) + torch_threads)
    if not workers:
        return own + Footprint(count * work.batch_bytes + demand.samples_being_collated(work))
    # A thread feeds each worker's queue. Batches that arrive out of order wait here, so all of them may.
    return own + _pipes(workers) + _threads(workers, host) + _held_batches(work, host, count)


def _working(work: Workload, host: Host) -> Footprint:
    # One thread feeds the result queue, and one hands descriptors over.
    collating = Footprint(demand.samples_being_collated(work), descriptors=2)
    return collating + _threads(2, host) + _held_batches(work, host, work.loader.prefetch + 1)


def _commit(work: Workload, host: Host) -> int:
    """The most that is promised at once, over all processes. A fork is promised all of its parent's again."""
    totals = []
    for phase, (main, worker) in zip(demand.phases(work, host), _footprints(work, host), strict=True):
        private = work.loader.ranks * (main.writable + work.loader.workers * worker.writable)
        tables = phase.total("kernel") * (host.platform == "windows")
        totals.append(private + tables + phase.total("shm", "shared", "pinned"))
    # The pickle's first copy is freed before the last worker gets its own.
    totals[1] -= work.loader.ranks * work.data.size * work.copies_data
    return max(totals) + second_section(work, host)


def second_section(work: Workload, host: Host) -> int:
    """CPython creates a SharedMemory's section twice on Windows, which is inferred to charge it twice for a moment."""
    return work.data.size * (host.platform == "windows" and work.layout.name == "python-shm")
