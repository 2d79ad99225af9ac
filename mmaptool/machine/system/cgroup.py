"""This process's control groups, v1 or v2. A group's own limit often says `max` while an ancestor's binds."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Literal, NamedTuple

from mmaptool.machine.system.saved import CAP

# v1 writes no limit as the largest multiple of a page under 2**63.
_NO_LIMIT = 2**62


class Group(NamedTuple):
    version: Literal[1, 2]
    path: str
    folder: Path

    def words(self, name: str) -> list[str]:
        """A control file's content. A group has none for a controller that is off."""
        try:
            return (self.folder / name).read_text(encoding="ascii").split()
        except FileNotFoundError:
            return []

    def number(self, name: str) -> int | None:
        first = next(iter(self.words(name)), "")
        return int(first) if first.isdecimal() and int(first) < _NO_LIMIT else None

    def table(self, name: str) -> dict[str, int]:
        words = self.words(name)
        return {key: int(value) for key, value in zip(words[::2], words[1::2], strict=True)}


@dataclass(frozen=True)
class Cgroup:
    """The tightest limits over this process's group and its ancestors.

    `path` is the group with the least `room`, which is its `limit` less what it holds that cannot be reclaimed.
    Past `high` the kernel throttles and does not kill. `swap_room` is the swap that the groups may still take.
    """

    version: Literal[1, 2] = 2
    path: str = "/"
    limit: int | None = field(default=None, metadata=CAP)
    room: int | None = field(default=None, metadata=CAP)
    high: int | None = field(default=None, metadata=CAP)
    high_room: int | None = field(default=None, metadata=CAP)
    swap_room: int | None = field(default=None, metadata=CAP)


def least(*amounts: int | None) -> int | None:
    """The tightest of some limits, of which None is no limit."""
    return min((amount for amount in amounts if amount is not None), default=None)


def find_groups(controller: str, pid: int | str = "self", proc: Path = Path("/proc")) -> list[Group]:
    """A process's group, then each ancestor that is mounted here. Empty where the kernel has no such controller."""
    try:
        lines = (proc / str(pid) / "cgroup").read_text(errors="surrogateescape").splitlines()
    except FileNotFoundError:
        return []
    paths = {name: path for _, names, path in (line.split(":", 2) for line in lines) for name in names.split(",")}
    version: Literal[1, 2] = 1 if controller in paths else 2
    if version == 2 and "" not in paths:
        return []
    own = PurePosixPath(paths[controller if version == 1 else ""])
    mounts = [mount for mount in _mounts(controller, version, proc) if own.is_relative_to(mount[0])]
    if mounts and ".." not in own.parts:
        # Of mounts with the same root, the last hides the others.
        root, point = min(reversed(mounts), key=lambda mount: len(mount[0].parts))
        visible = [path for path in (own, *own.parents) if path.is_relative_to(root)]
        groups = [Group(version, str(path), point / path.relative_to(root)) for path in visible]
        if groups[0].folder.is_dir():
            return groups
    raise OSError(f"the cgroup {own} is not mounted where this process can see it")


def _mounts(controller: str, version: int, proc: Path) -> list[tuple[PurePosixPath, Path]]:
    """Each mount's root inside the hierarchy, and where it is mounted."""
    mounts = []
    for line in (proc / "self/mountinfo").read_text(errors="surrogateescape").splitlines():
        place, _, filesystem = (part.split(" ") for part in line.partition(" - "))
        is_v1 = filesystem[0] == "cgroup" and controller in filesystem[-1].split(",")
        if is_v1 if version == 1 else filesystem[0] == "cgroup2":
            mounts.append((PurePosixPath(unescape(place[3])), Path(unescape(place[4]))))
    return mounts


def unescape(path: str) -> str:
    """The kernel's tables write a space in a path as \\040."""
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), path)


def memory_limits(groups: list[Group]) -> Cgroup | None:
    """The tightest limits as they stand now, or None if no group sets any."""
    levels = [(_limits_v1 if group.version == 1 else _limits_v2)(group) for group in groups]
    limited = [level for level in levels if least(level.limit, level.high, level.swap_room) is not None]
    if not limited:
        return None
    tightest = min(limited, key=lambda level: _order(level.room, level.high_room))
    throttled = min(limited, key=lambda level: _order(level.high_room))
    swap_room = least(*(level.swap_room for level in limited))
    if groups[0].version == 1:
        # v1 limits RAM and swap together, perhaps in another group than the one that limits RAM.
        together = least(*(level.swap_room + (level.room or 0) for level in limited if level.swap_room is not None))
        swap_room = None if together is None else max(together - (tightest.room or 0), 0)
        swap_room = 0 if groups[0].number("memory.swappiness") == 0 else swap_room
    path, limit, room = tightest.path, tightest.limit, tightest.room
    return Cgroup(tightest.version, path, limit, room, throttled.high, throttled.high_room, swap_room)


def _order(*rooms: int | None) -> list[int]:
    return [_NO_LIMIT if room is None else room for room in rooms]


def _limits_v2(group: Group) -> Cgroup:
    limit, high = group.number("memory.max"), group.number("memory.high")
    held = 0 if limit is None and high is None else _held(group, "memory.current", "")
    swap_room = _left(group.number("memory.swap.max"), group.number("memory.swap.current") or 0)
    return Cgroup(2, group.path, limit, _left(limit, held), high, _left(high, held), swap_room)


def _limits_v1(group: Group) -> Cgroup:
    # The hierarchical figures take in ancestors that a container cannot see.
    inherited = {name: value for name, value in group.table("memory.stat").items() if value < _NO_LIMIT}
    limit = least(group.number("memory.limit_in_bytes"), inherited.get("hierarchical_memory_limit"))
    if limit is None:
        return Cgroup(1, group.path)
    room = max(limit - _held(group, "memory.usage_in_bytes", "total_"), 0)
    with_swap = least(group.number("memory.memsw.limit_in_bytes"), inherited.get("hierarchical_memsw_limit"))
    swap_room = _left(with_swap, _held(group, "memory.memsw.usage_in_bytes", "total_") + room)
    return Cgroup(1, group.path, limit, room, swap_room=swap_room)


def _held(group: Group, usage_file: str, prefix: str) -> int:
    """Usage less what the kernel reclaims before it kills. `file` would not do, as it includes shared memory."""
    stat = group.table("memory.stat")
    reclaimable = sum(stat.get(prefix + name, 0) for name in ("active_file", "inactive_file", "slab_reclaimable"))
    if group.version == 1:
        # v1 gives only a total of kernel memory. Where that is large, it is mostly the cache of file names and inodes.
        reclaimable += group.number("memory.kmem.usage_in_bytes") or 0
    return max((group.number(usage_file) or 0) - reclaimable, 0)


def _left(limit: int | None, used: int) -> int | None:
    return None if limit is None else max(limit - used, 0)


def oom_kills(group: Group) -> int | None:
    """How many of the group's processes the kernel has killed for memory, whether the group or the host ran out."""
    return group.table("memory.oom_control" if group.version == 1 else "memory.events").get("oom_kill")


def cpu_quota(groups: list[Group]) -> float | None:
    """The tightest quota, in cores."""
    pairs = [
        group.words("cpu.max") or group.words("cpu.cfs_quota_us") + group.words("cpu.cfs_period_us") for group in groups
    ]
    return min((int(pair[0]) / int(pair[1]) for pair in pairs if len(pair) == 2 and pair[0].isdecimal()), default=None)
