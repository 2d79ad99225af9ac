"""Shows a script the target's cores, since many scripts work out their number of workers from them."""

from __future__ import annotations

import os
import sys


def show(count: int | None) -> None:
    """Make the usual ways of counting cores answer `count`. With None, they answer for this machine."""
    if count is None:
        return
    os.cpu_count = lambda: count  # multiprocessing.cpu_count asks this
    if hasattr(os, "process_cpu_count"):
        os.process_cpu_count = lambda: count
    if hasattr(os, "sched_getaffinity"):
        os.sched_getaffinity = lambda _pid: set(range(count))
    if psutil := sys.modules.get("psutil"):
        psutil.cpu_count = lambda logical=True: count  # type: ignore[attr-defined]
