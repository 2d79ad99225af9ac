"""The wording of a machine's memory and limits."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from mmaptool.display.table import Cell, Meter, Remark, Table
from mmaptool.machine.system.facts import Host, Rlimit
from mmaptool.units import format_count, format_size

PLATFORMS = {"linux": "Linux", "windows": "Windows", "macos": "macOS"}
ENVIRONMENTS = {"docker": " in Docker", "kubernetes": " in Kubernetes", "slurm": " in a Slurm job", "wsl2": " in WSL2"}
MEDIA = {"network": ", over a network", "bucket": ", a bucket", "memory": ", in RAM"}
OVERCOMMIT_MODES = {0: "heuristic", 1: "always", 2: "strict"}
# The facts that a platform does not have at all, and so are not reported as unread.
ABSENT_FACTS = {"linux": (), "windows": ("shm", "commit.overcommit_mode"), "macos": ("shm", "commit", "pagefiles")}


class Pool(NamedTuple):
    """A Pool is one row of the table. `bounds` is "memory" if it limits all of a job's, or "shared" for /dev/shm."""

    name: str
    free: int | None
    total: int | None
    note: str = ""
    bounds: str = ""


class HostText(NamedTuple):
    """A HostText is a host in words, in the order in which it is shown."""

    headline: str
    pools: Table
    settings: Table
    conclusions: list[str]
    unread: list[str]


def describe(host: Host) -> HostText:
    """Put a host into words: the free memory under each limit, the settings, and which limit binds first."""
    cores = format_count(host.usable_cores or 1, "core")
    if host.cpus != host.usable_cores:
        cores += f" of {host.cpus}"
    place = PLATFORMS[host.platform] + ENVIRONMENTS.get(host.environment, "")
    pools = list(_pools(host))
    first, shared = _tightest(pools, "memory"), _tightest(pools, "shared")
    conclusions = []
    if first and first.free is not None and host.ram.usable is not None:
        conclusions.append(f"A job can take {format_size(first.free)} before it meets the first limit: {first.name}.")
        if shared and (shared.free or 0) < first.free:
            room = format_size(shared.free or 0)
            conclusions.append(f"Workers' batches and shared tensors meet /dev/shm sooner, at {room}.")
    return HostText(
        f"{place}, {cores}, Python {host.python} (workers start by {host.start_method})",
        Table([_row(pool, pool is first) for pool in pools], header=("", "free", "total", "used"), right=(1, 2)),
        Table(list(_settings(host))),
        conclusions,
        [f"Not read: {key}: {reason}" for key, reason in _unread(host).items()],
    )


def _row(pool: Pool, binds: bool) -> tuple[Cell, ...]:
    """Return one row of the table of pools, such as RAM's. `binds` marks the limit that a job meets first."""
    free, total = ("?" if size is None else format_size(size) for size in (pool.free, pool.total))
    if pool.total == 0:
        return pool.name, "", "none"
    used = "" if pool.free is None or pool.total is None else Meter(1 - pool.free / pool.total)
    return pool.name, free, total, used, Remark(pool.note, "binds first" if binds else "")


def _tightest(pools: list[Pool], bounds: str) -> Pool | None:
    """Return the pool with the least room among those with these `bounds`."""
    known = [pool for pool in pools if pool.bounds == bounds and pool.free is not None]
    return min(known, key=lambda pool: pool.free or 0, default=None)


def _pools(host: Host) -> Iterator[Pool]:
    """Yield the rows of `mmaptool host`'s table: each resource that a job can run out of, with its free and total."""
    yield Pool("RAM", host.ram.available, host.ram.total, bounds="memory")
    yield from _limit_pools(host)
    if host.platform != "windows":
        yield Pool("swap", host.swap.free, host.swap.total, _swap_note(host))
    if host.platform != "macos":
        enforced = bool(host.commit.enforced)
        note, bounds = ("", "memory") if enforced else ("not enforced", "")
        yield Pool("commit", host.commit.room, host.commit.limit, note, bounds)
    if host.platform == "linux":
        yield Pool("/dev/shm", host.shm.free, host.shm.total, bounds="shared")
    if host.platform == "windows":
        for file in host.pagefiles or ():
            growth = f"may grow to {format_size(file.maximum)}" if file.maximum and file.maximum > file.size else ""
            yield Pool(file.path, file.size - (file.used or 0), file.size, growth)
    for index, gpu in enumerate(host.gpus or ()):
        free, total = (host.ram.available, host.ram.total) if gpu.unified else (gpu.free, gpu.total)
        yield Pool(f"GPU {index}", free, total, f"{gpu.name} (shares RAM)" if gpu.unified else gpu.name)
    kind = f": {host.disk.filesystem}{MEDIA.get(host.disk.medium or '', '')}" if host.disk.filesystem else ""
    yield Pool("disk", host.disk.free, host.disk.total, f"of this folder{kind}")


def _swap_note(host: Host) -> str:
    """Return the remark beside swap in `mmaptool host`, where its free size is not what a job can really use."""
    if host.platform == "macos":
        return "grows as needed"
    if host.usable_swap is not None and host.usable_swap != host.swap.free:
        return f"cgroup allows {format_size(host.usable_swap)}"
    return ""


def _limit_pools(host: Host) -> Iterator[Pool]:
    """Yield a row of `mmaptool host`'s table for each limit that can stop a job before the RAM is full.

    A cgroup, Slurm, a Windows job object or ulimit may set one.
    """
    limits = host.limits
    if limits.cgroup and limits.cgroup.limit is not None:
        yield Pool("cgroup limit", limits.cgroup.room, limits.cgroup.limit, "kills", "memory")
    if limits.cgroup and limits.cgroup.high is not None:
        yield Pool("memory.high", limits.cgroup.high_room, limits.cgroup.high, "throttles", "memory")
    if limits.slurm:
        yield Pool(f"Slurm's {limits.slurm.option}", limits.slurm.limit, limits.slurm.limit, bounds="memory")
    if limits.job and limits.job.limit is not None:
        yield Pool("job limit", limits.job.room, limits.job.limit, bounds="memory")
    for name, limit in (
        ("job's process limit", limits.job.process_limit if limits.job else None),
        ("ulimit -v", limits.address_space.soft),
        ("ulimit -d", limits.data.soft),
    ):
        if limit is not None:
            yield Pool(name, limit, limit, "per process", "memory")


def _settings(host: Host) -> Iterator[tuple[str, str]]:
    """Yield the second table of `mmaptool host`: the system's settings that can break a job, such as open files.

    Each row is a name and a value. A `?` stands for one that could not be read.
    """
    limits = host.limits
    if host.platform == "linux":
        absent = "?" if host.why_unknown("limits.cgroup") else "no memory limit"
        yield "cgroup", f"v{limits.cgroup.version}, {limits.cgroup.path}" if limits.cgroup else absent
        mode = host.commit.overcommit_mode
        yield "overcommit", "?" if mode is None else f"mode {mode}, {OVERCOMMIT_MODES[mode]}"
        yield "mappings", "?" if limits.map_count is None else f"{limits.map_count:,} per process"
    if host.platform != "windows":
        yield "address space", _rlimit(limits.address_space)
        yield "data size", _rlimit(limits.data)
    if host.platform == "windows":
        job = "limited" if limits.job else "no memory limit"
        yield "job", "?" if host.why_unknown("limits.job") else job
        if not host.pagefiles:
            yield "pagefiles", "?" if host.pagefiles is None else "none"
    else:
        yield "open files", _rlimit(limits.open_files, is_size=False)
        yield "file size", _rlimit(limits.file_size)
        yield "locked memory", _rlimit(limits.locked_memory)
    if not host.gpus:
        yield "GPUs", "?" if host.gpus is None else "none"


def _rlimit(limit: Rlimit, *, is_size: bool = True) -> str:
    """Format an rlimit for `mmaptool host`, with its hard limit if that is higher, as the user may raise it so far."""

    def amount(value: int | None) -> str:
        if value is None:
            return "unlimited"
        return format_size(value) if is_size else f"{value:,}"

    if limit.soft == limit.hard:
        return amount(limit.soft)
    return f"{amount(limit.soft)} (may be raised to {amount(limit.hard)})"


def _unread(host: Host) -> dict[str, str]:
    """Return why each fact could not be read, for the "Not read" lines that explain a `?` in `mmaptool host`.

    Facts that this platform never has are left out, and each reason is given once.
    """
    first_keys: dict[str, str] = {}
    for key, reason in host.unavailable.items():
        if key not in ABSENT_FACTS[host.platform]:
            first_keys.setdefault(reason, key)
    return {key: reason for reason, key in first_keys.items()}
