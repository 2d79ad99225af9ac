"""A machine's memory and limits as plain data, which can be saved and judged anywhere. Sizes are in bytes.

None means that a fact is unknown, and `Host.unavailable` says why. For a field marked `CAP` it means that there is
no limit, unless `Host.why_unknown` gives a reason.
"""

from __future__ import annotations

import os
import re
import shutil
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeVar

from mmaptool.displayed import Displayed
from mmaptool.errors import InputError
from mmaptool.files.filesystems import Medium
from mmaptool.machine.system.cgroup import Cgroup, least
from mmaptool.machine.system.saved import CAP, NOT_RECORDED, UNSAVED, from_json, read_object, reason_for, to_json

VERSION = 1
# Keys of `Host.unavailable` for a job's limit that is only the usual default. No saved host has them.
ASSUMED_SHM, ASSUMED_OPEN_FILES, ASSUMED_MAP_COUNT = "assumed.shm", "assumed.open_files", "assumed.map_count"

Platform = Literal["linux", "windows", "macos"]
Environment = Literal["plain", "docker", "kubernetes", "slurm", "wsl2", "pbs", "lsf"]  # only a log shows the last two
StartMethod = Literal["fork", "spawn", "forkserver"]


@dataclass(frozen=True)
class Ram:
    """Ram describes physical memory, without swap. `usable` is what this process can still take under its limits."""

    total: int | None = None
    available: int | None = None
    usable: int | None = None


@dataclass(frozen=True)
class Space:
    total: int | None = None
    free: int | None = None


@dataclass(frozen=True)
class Disk:
    """A Disk describes the filesystem that holds `path`."""

    path: str | None = None
    total: int | None = None
    free: int | None = None
    filesystem: str | None = None  # such as ext4 or nfs4
    medium: Medium | None = None


@dataclass(frozen=True)
class Commit:
    """Commit is the memory promised to all processes. Linux keeps `reserved` bytes of the limit from this user."""

    limit: int | None = None
    used: int | None = None
    enforced: bool | None = None
    overcommit_mode: Literal[0, 1, 2] | None = None
    reserved: int = 0

    @property
    def room(self) -> int | None:
        return None if self.limit is None or self.used is None else max(self.limit - self.used - self.reserved, 0)


@dataclass(frozen=True)
class Pagefile:
    """A Pagefile is a Windows pagefile or a Linux swap area. It can grow to `maximum`, given the free disk."""

    path: str
    size: int
    used: int | None = None
    maximum: int | None = None
    managed: bool = False


@dataclass(frozen=True)
class Rlimit:
    """An Rlimit binds each process separately. A process may raise `soft` as far as `hard`."""

    soft: int | None = field(default=None, metadata=CAP)
    hard: int | None = field(default=None, metadata=CAP)


@dataclass(frozen=True)
class Job:
    """A Job holds a Windows job object's limits on commit: for the whole job, and for each of its processes."""

    limit: int | None = field(default=None, metadata=CAP)
    room: int | None = field(default=None, metadata=CAP)
    process_limit: int | None = field(default=None, metadata=CAP)


@dataclass(frozen=True)
class Allocation:
    """An Allocation is the RAM that Slurm gave the job on this node. A cgroup may or may not enforce it.

    `limit` is the value of `option` times `count`, which is the number of CPUs or GPUs if the option is for each.
    """

    limit: int
    option: Literal["--mem", "--mem-per-cpu", "--mem-per-gpu"] = "--mem"
    count: int = 1


@dataclass(frozen=True)
class Limits:
    cgroup: Cgroup | None = field(default=None, metadata=CAP)
    job: Job | None = field(default=None, metadata=CAP)
    address_space: Rlimit = Rlimit()
    data: Rlimit = Rlimit()
    file_size: Rlimit = Rlimit()
    open_files: Rlimit = Rlimit()
    locked_memory: Rlimit = Rlimit()
    stack: Rlimit = Rlimit()
    map_count: int | None = field(default=None, metadata=CAP)
    slurm: Allocation | None = field(default=None, metadata=CAP)


@dataclass(frozen=True)
class Gpu:
    """A Gpu is a device that CUDA would show. `mig` marks a slice of a card. A `unified` GPU uses the host's RAM."""

    name: str = "GPU"
    total: int | None = None
    free: int | None = None
    mig: bool = False
    unified: bool = False


@dataclass(frozen=True)
class Setting:
    """A Setting is a size that a job's file sets, or leaves to a default.

    `size` is None if the file does not give it, or if `problem` says why it cannot be read. With a `doubt`, it is only
    a lower bound. If the file gives a size for each core or GPU, `shares` is their number.

    `edit` is a template that tells the user how to change the file, with SIZE in place of the new size of one share.
    It is empty for a /dev/shm that follows the memory limit.
    """

    size: int | None
    edit: str
    problem: str | None = None
    doubt: str | None = None
    shares: int = 1


@dataclass(frozen=True)
class Launch:
    """A Launch counts the training processes that a job's file starts, or may start, on one node.

    `reason` says what in the file shows it.
    """

    count: int | None
    reason: str
    is_sure: bool = False


@dataclass(frozen=True)
class Target:
    """A Target is what a job's file asks for. Each kind of replica has its own settings, and the smallest binds.

    The machine's own /dev/shm is used where `shm` is empty, and one of no size follows the memory limit.
    """

    path: str
    environment: Environment
    memory: tuple[Setting, ...]
    shm: tuple[Setting, ...] = ()
    gpus: int = 0
    open_files: Rlimit | None = None
    slurm: Allocation | None = None
    notes: tuple[str, ...] = ()
    launches: tuple[Launch, ...] = ()
    cpus: int | None = None  # whole cores on one node, for all of its ranks
    gpu_memory: int | None = None  # of each GPU, where the job is given only a part
    open_files_edit: str = ""  # says how to make that limit SIZE

    def launch_past(self, ranks: int) -> Launch | None:
        """Return the largest launch that is sure to start more than `ranks` processes, or None."""
        past = [launch for launch in self.launches if launch.is_sure and (launch.count or 0) > ranks]
        return max(past, key=lambda launch: launch.count or 0, default=None)


@dataclass(frozen=True)
class Host(Displayed):
    """A Host is a machine's memory and limits, whether probed, saved or supposed.

    `cpus` counts the machine's logical CPUs, and `usable_cores` those that this process may keep busy.

    `gpus` is empty where there is surely none, and None where that is unknown. They are in CUDA's order if
    `gpus_ordered`. `target` is the job's file, if the limits were taken from one.
    """

    platform: Platform
    environment: Environment = "plain"
    python: str | None = None
    start_method: StartMethod = "fork"
    page_size: int = 4096
    cpus: int | None = None
    usable_cores: int | None = None
    ram: Ram = Ram()
    swap: Space = Space()
    shm: Space = Space()
    commit: Commit = Commit()
    pagefiles: tuple[Pagefile, ...] | None = None
    limits: Limits = Limits()
    disk: Disk = Disk()
    gpus: tuple[Gpu, ...] | None = None
    unavailable: Mapping[str, str] = field(default_factory=dict, hash=False)
    gpus_ordered: bool = True
    kernel: str | None = None
    target: Target | None = field(default=None, metadata=UNSAVED)

    def why_unknown(self, key: str) -> str | None:
        """Return why a fact such as `limits.cgroup.room` could not be read, or None if it could."""
        return reason_for(key, self.unavailable)

    @property
    def usable_swap(self) -> int | None:
        """Return the swap that this process can still take."""
        cgroup = self.limits.cgroup
        return None if self.swap.free is None else least(self.swap.free, cgroup.swap_room if cgroup else None)

    @property
    def has_gpu(self) -> bool:
        """Tell whether there is a GPU, or at least a GPU driver that could not be asked."""
        return bool(self.gpus) or (self.gpus is None and self.why_unknown("gpus") not in (None, NOT_RECORDED))

    def to_dict(self) -> dict[str, Any]:
        reasons: dict[str, str] = {}
        facts = to_json(replace(self, unavailable={}), "", self.unavailable, reasons)
        return {"version": VERSION, **facts, "unavailable": reasons, "warnings": []}

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> Host:
        """Build a Host from a saved one. Only `platform` is required, and unknown keys are ignored."""
        version = saved.get("version", VERSION)
        if type(version) is not int or not 1 <= version <= VERSION:
            raise InputError(
                f"expected a host of version {VERSION}, found version {version!r}",
                "upgrade mmaptool, or save the host again with this release",
            )
        host: Host = from_json(cls, saved, "")
        if not host.page_size:
            raise InputError("page_size: expected a size above 0, found 0", "most machines have pages of 4096 bytes")
        if "start_method" not in saved:
            host = replace(host, start_method=default_start_method(host.platform, host.python))
        return complete(host)


def load_host(path: str | os.PathLike[str]) -> Host:
    """Read what `mmaptool host --json` printed, or a host written by hand."""
    try:
        return Host.from_dict(read_object(path))
    except InputError as error:
        hint = error.hint or "save one with: mmaptool host --json > host.json"
        raise InputError(f"{os.fspath(path)}: {error.cause}", hint) from None


def complete(host: Host) -> Host:
    """Fill in the facts of a host that follow from others, so that one written by hand need not give them all.

    Above all, usable RAM is the least of what is available and what each limit leaves.
    """
    cgroup, job, slurm, commit = host.limits.cgroup, host.limits.job, host.limits.slurm, host.commit
    if cgroup:
        cgroup = replace(cgroup, room=least(cgroup.room, cgroup.limit), high_room=least(cgroup.high_room, cgroup.high))
    if job:
        job = replace(job, room=least(job.room, job.limit))
    if commit.enforced is None and (host.platform != "linux" or commit.overcommit_mode is not None):
        commit = replace(commit, enforced=host.platform == "windows" or commit.overcommit_mode == 2)
    ram = host.ram
    if ram.usable is None and ram.available is not None and not host.why_unknown("ram.usable"):
        rooms = [ram.available]
        if cgroup and cgroup.room is not None:
            rooms.append(cgroup.room)
        if job:
            rooms += [room for room in (job.room, job.process_limit) if room is not None]
        if slurm:
            rooms.append(slurm.limit)
        ram = replace(ram, usable=min(rooms))
    return replace(host, ram=ram, commit=commit, limits=replace(host.limits, cgroup=cgroup, job=job))


def default_start_method(platform: Platform, python: str | None) -> StartMethod:
    """Return multiprocessing's default start method. Linux went from fork to forkserver in Python 3.14."""
    if platform != "linux":
        return "spawn"
    return "forkserver" if release_of(python) >= (3, 14) else "fork"


def release_of(version: str | None) -> tuple[int, ...]:
    """Return the numbers that a version starts with: (5, 15, 0) for 5.15.0-91-generic."""
    numbers = re.match(r"\d{1,9}(\.\d{1,9})*", version or "")
    return tuple(map(int, numbers[0].split("."))) if numbers else ()


T = TypeVar("T")


class HostSurvey:
    """A HostSurvey reads facts one by one, so that a fact which cannot be read does not lose the others."""

    def __init__(self) -> None:
        self.unavailable: dict[str, str] = {}

    def read(self, key: str, reader: Callable[[], T]) -> T | None:
        """Read one fact about the machine. If that fails, record why under its dotted `key`, and return None.

        One unreadable fact then does not stop the rest from being reported.
        """
        try:
            return reader()
        except OSError as error:
            place = f"{error.filename}: " if error.filename else ""
            self.unavailable[key] = f"{place}{error.strerror or error}"
        except (ValueError, LookupError) as error:
            self.unavailable[key] = f"the system's answer was not understood ({type(error).__name__}: {error})"
        return None

    def annotate(self, host: Host) -> Host:
        """Return the host with the reasons for the facts that could not be read."""
        return replace(host, unavailable=self.unavailable)


def filesystem_space(folder: str) -> Space:
    usage = shutil.disk_usage(folder)
    return Space(usage.total, usage.free)


def rlimit(name: str, pid: int | None = None) -> Rlimit:
    """Return RLIMIT_`name` of this process or, on Linux, of the process `pid`."""
    if sys.platform == "win32":
        return Rlimit()
    import resource

    which = getattr(resource, f"RLIMIT_{name}")
    pair = resource.prlimit(pid, which) if sys.platform == "linux" and pid else resource.getrlimit(which)
    soft, hard = (None if value == resource.RLIM_INFINITY or value < 0 else value for value in pair)
    return Rlimit(soft, hard)
