"""`mmaptool shm`: shared-memory segments, and who holds them."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING, Annotated

import typer

from mmaptool.cli.options import Json
from mmaptool.cli.render import console, plain, print_json, print_table
from mmaptool.units import format_count, format_duration, format_size

if TYPE_CHECKING:
    from mmaptool.machine.shm.leftovers import Inventory, JudgedSegment

MOST_ROWS = 25


def command(
    clean: Annotated[
        bool,
        typer.Option(
            "--clean", help="Remove the segments that your dead torch, Python, NCCL and joblib jobs left behind."
        ),
    ] = False,
    as_json: Json = False,
) -> None:
    """List shared-memory segments and who holds them, on Linux.

    A killed job can leave segments in /dev/shm, where they take RAM until they are removed. --clean removes only
    those that are yours, that have a name which a library made up, and that no process holds.

    Example: mmaptool shm --clean
    """
    from mmaptool.machine.shm.leftovers import take_inventory

    inventory = take_inventory(clean=clean)
    if as_json:
        print_json(inventory.to_dict())
    else:
        _print_segments(inventory)
        _print_outcome(inventory.entries, clean)


def _print_segments(inventory: Inventory) -> None:
    """Print the table of `mmaptool shm`: how full /dev/shm is, and which segments and processes fill it."""
    say, entries = console().print, inventory.entries
    total, free = inventory.space.total or 0, inventory.space.free or 0
    say(f"/dev/shm: {format_size(total - free)} of {format_size(total)} used", style="bold")
    if entries:
        header = ("segment", "memory", "age", "owner", "held by")
        print_table(map(_row, entries[:MOST_ROWS]), header=header, right=(1, 2))
    rest = entries[MOST_ROWS:]
    if rest:
        say(f"  and {len(rest):,} more, of {_size(rest)} in all; --json lists every one")
    if inventory.unreadable_processes:
        say(f"Processes that you may not look into, which could hold more: {inventory.unreadable_processes:,}")


def _row(entry: JudgedSegment) -> tuple[str, ...]:
    """Return one segment's row in the table of `mmaptool shm`: its name, size, age, owner, and who holds it."""
    segment = entry.segment
    name = segment.name + {"folder": "/", "unlinked": " (unlinked)"}.get(segment.kind, "")
    age = "?" if segment.age is None else format_duration(segment.age)
    if segment.holders:
        first = min(segment.holders)
        others = f" +{len(segment.holders) - 1}" if len(segment.holders) > 1 else ""
        held = f"{segment.holders[first]} {first}{others}"
    elif entry.removed:
        held = "removed"
    else:
        held = "none seen" if entry.kept else "leftover"
    return name, format_size(segment.used), age, segment.owner or "?", held


def _print_outcome(entries: list[JudgedSegment], clean: bool) -> None:
    """End `mmaptool shm` with what --clean removed or would remove, and why any unused segments have to be kept."""
    say = console().print
    leftovers = [entry for entry in entries if not entry.kept]
    amount = f"{format_count(len(leftovers), 'leftover')}, {_size(leftovers)}"
    if not leftovers:
        say("Nothing to remove.")
    else:
        say(f"Removed {amount}." if clean else f"{amount}. To remove: mmaptool shm --clean")
    reasons = Counter(entry.kept for entry in entries if entry.kept and not entry.segment.holders)
    for reason, count in reasons.most_common(MOST_ROWS):
        say(f"  {count:,} kept: {plain(reason)}")


def _size(entries: list[JudgedSegment]) -> str:
    return format_size(sum(entry.segment.used for entry in entries))
