"""Runs training scripts under real limits and measures them from the kernel's files, sharing no code with mmaptool.

Takes a JSON file of runs, and prints a line for each result. Linux only, as root or in a user namespace.
"""

import contextlib
import ctypes
import json
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from array import array
from pathlib import Path

RESULT_MARK = "proof-result "
UNLIMITED_SHM = 2**33
_PAGE, _POPULATE_WRITE, _SET_CHILD_SUBREAPER = 4096, 23, 36


def numbers(path, unit=1):
    rows = (line.replace(":", " ").split() for line in Path(path).read_text().splitlines())
    return {row[0]: int(row[1]) * unit for row in rows if len(row) > 1 and row[1].isdigit()}


def descendants(pid):
    with contextlib.suppress(OSError):
        for task in os.listdir(f"/proc/{pid}/task"):
            for child in map(int, Path(f"/proc/{pid}/task/{task}/children").read_text().split()):
                yield from (child, *descendants(child))


def shm_used():
    space = os.statvfs("/dev/shm")
    return (space.f_blocks - space.f_bfree) * space.f_frsize


def ram_of_processes(to_beat):
    """With all of them halted. One that is ending cannot be, and hands its pages on, so a record is read twice."""

    def read():
        total = shm_used()
        for pid in pids:
            with contextlib.suppress(OSError, KeyError):
                total += numbers(f"/proc/{pid}/smaps_rollup", 1024)["Pss_Anon"]
                total += numbers(f"/proc/{pid}/status", 1024)["VmPTE"]
        return total

    pids = list(descendants(os.getpid()))
    signal_all(pids, signal.SIGSTOP)
    total = read()
    total = min(total, read()) if total > to_beat else total
    signal_all(pids, signal.SIGCONT)
    return total


def ram_of_cgroup(group):
    memory = numbers(group / "memory.stat")
    return memory["anon"] + memory["shmem"] + memory["kernel"] - memory["slab_reclaimable"]


def signal_all(pids, number):
    for pid in pids:
        with contextlib.suppress(OSError):
            os.kill(pid, number)


def own_every_page():
    """Copy what was inherited, so that the cgroup is charged for it as if this process had imported torch itself."""
    madvise = ctypes.CDLL(None).madvise
    rows = [line.split() for line in Path("/proc/self/maps").read_text().splitlines()]
    with open("/proc/self/pagemap", "rb", buffering=0) as pagemap:
        for start, end in ([int(bound, 16) for bound in row[0].split("-")] for row in rows if row[1] == "rw-p"):
            entries = array("Q", os.pread(pagemap.fileno(), (end - start) // _PAGE * 8, start // _PAGE * 8))
            first = None
            for page, entry in enumerate([*entries, 0]):
                is_anonymous = entry >> 63 and not entry >> 61 & 1
                if is_anonymous and first is None:
                    first = page
                elif not is_anonymous and first is not None:
                    size = ctypes.c_size_t((page - first) * _PAGE)
                    assert not madvise(ctypes.c_void_p(start + first * _PAGE), size, _POPULATE_WRITE)
                    first = None


def start(run, group, output):
    """In a cgroup, the script runs in a fork of this process: an emulated machine takes minutes to import torch."""
    if not group:
        return subprocess.Popen(run["command"], stdout=output, stderr=output).pid
    if pid := os.fork():
        return pid
    try:
        (group / "cgroup.procs").write_text("0")
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
        own_every_page()
        sys.argv = run["command"][1:]
        sys.path.insert(0, os.path.dirname(sys.argv[0]))
        runpy.run_path(sys.argv[0], run_name="__main__")
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def execute(run):
    subprocess.run(
        ["mount", "-t", "tmpfs", "-o", f"size={run['shm'] or UNLIMITED_SHM}", "tmpfs", "/dev/shm"], check=True
    )
    group = Path(tempfile.mkdtemp(dir="/sys/fs/cgroup")) if run["memory"] else None
    if group:
        (group / "memory.swap.max").write_text("0")
        (group / "memory.max").write_text(str(run["memory"]))
    peak, status, began = {"ram": 0, "shm": 0}, None, time.monotonic()
    with tempfile.TemporaryFile() as output:
        pid, due = start(run, group, output), 0.0
        while status is None:
            peak["shm"] = max(peak["shm"], shm_used())
            if time.monotonic() > due and (group or not run["shm"]):
                started = time.thread_time()
                peak["ram"] = max(peak["ram"], ram_of_cgroup(group) if group else ram_of_processes(peak["ram"]))
                due = time.monotonic() + max(0.02, 10 * (time.thread_time() - started))
            time.sleep(0.2 if group else 0.1 if run["shm"] else 0.01)
            ended, code = os.waitpid(pid, os.WNOHANG)
            # A loader whose feeder thread has died never ends.
            text = os.pread(output.fileno(), 2**20, 0).decode(errors="replace")
            is_killed = group and numbers(group / "memory.events")["oom_kill"]
            if ended or is_killed or "unable to allocate shared memory" in text:
                status = os.waitstatus_to_exitcode(code) if ended else 1
    while pids := list(descendants(os.getpid())):
        signal_all(pids, signal.SIGKILL)
        os.wait()
    subprocess.run(["umount", "-l", "/dev/shm"], check=True)
    is_full = any(words in text for words in ("shared memory", "Bus error", "(shm-full)"))  # the last is our loader's
    cause = "oom-kill" if is_killed else "shm-full" if is_full else None
    if status and not cause:
        return {"error": text[-2000:]}
    return {"survived": not (status or is_killed), "cause": cause, **peak, "seconds": round(time.monotonic() - began)}


if __name__ == "__main__":
    ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    runs = json.loads(Path(sys.argv[1]).read_text())
    if any(run["memory"] for run in runs):
        import torch

        torch.ones(1, requires_grad=True).sum().backward()
    for run in runs:
        print(RESULT_MARK + json.dumps({"run": run, "result": execute(run)}), flush=True)
