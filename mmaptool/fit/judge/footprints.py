"""What a DataLoader makes each process reserve and hold open: threads, pipes and segments."""

from __future__ import annotations

from mmaptool.fit.judge import batches, constants
from mmaptool.fit.judge.costs import Footprint, LoaderCosts, Stage
from mmaptool.machine.system.facts import Host


def cores(host: Host) -> int:
    """Libraries size their thread pools by affinity, which Slurm narrows and a container's quota does not."""
    return (host.usable_cores if host.environment == "slurm" else None) or host.cpus or 1


def stack(host: Host) -> int:
    """glibc gives each thread a stack of `ulimit -s`."""
    return host.limits.stack.soft or constants.THREAD_STACK


def threads(count: int, host: Host) -> Footprint:
    if not count or host.platform != "linux":
        return Footprint()
    arenas = min(count, constants.ARENAS_PER_CORE * cores(host)) + 1
    return Footprint(count * stack(host), arenas * constants.MALLOC_ARENA)


def keeps_descriptors(host: Host) -> bool:
    """On macOS torch shares by name (its file_system strategy), and closes each segment once it is mapped."""
    return host.platform != "macos"


def cuda_libraries(host: Host) -> Footprint:
    """Return what a CUDA build of torch is assumed to reserve beyond the CPU build, in each process."""
    copy_on_write = constants.CUDA_BUILD_WINDOWS_COMMIT if host.platform == "windows" else 0
    return Footprint(constants.CUDA_BUILD + copy_on_write, constants.CUDA_BUILD_ADDRESS_SPACE)


def training_process(stage: Stage, host: Host, *, with_assumed: bool) -> Footprint:
    total = stage.process + stage.assumed if with_assumed else stage.process
    for loader in stage.loaders:
        count = batches.batches_in_flight(loader)
        # Batches that arrive out of order wait here, so all of them may.
        received = count if with_assumed else batches.certain_batches(loader, host)
        total += Footprint(batches.private_bytes(loader, count)) + _segments(loader, host, received)
        total += _pipes(loader.workers)
        if loader.workers and loader.has_threads:
            # A thread feeds each worker's queue, and another pins.
            total += threads(loader.workers + 1 if batches.pins(loader, host) else loader.workers, host)
    return total


def worker(loader: LoaderCosts, host: Host, *, with_assumed: bool) -> Footprint:
    total = loader.worker + loader.assumed if with_assumed else loader.worker
    total += _pipes(loader.workers if loader.is_forked else 1)
    if loader.has_threads:
        # One thread feeds the result queue, and one hands descriptors over through a socket.
        total += threads(2, host) + Footprint(descriptors=2)
    if loader.waiting != 0:
        total += _segments(loader, host, loader.prefetch + 1)
    return total


def brief_descriptors(stage: Stage, host: Host) -> int:
    """The training process holds more than two batches of a loader only while they arrive out of order."""
    return sum(
        _segments(loader, host, max(batches.batches_in_flight(loader) - 2, 0)).descriptors for loader in stage.loaders
    )


def _pipes(workers: int) -> Footprint:
    return Footprint(0, 0, workers * constants.DESCRIPTORS_PER_WORKER, workers * constants.MAPPINGS_PER_WORKER)


def _segments(loader: LoaderCosts, host: Host, count: int) -> Footprint:
    """Each tensor of a batch from a worker is a segment, open and mapped."""
    if not loader.workers:
        return Footprint()
    tensors = count * len(loader.parts)
    descriptors = tensors if loader.keeps_descriptors and keeps_descriptors(host) else 0
    return Footprint(0, batches.shared_bytes(loader, host, count), descriptors, tensors)
