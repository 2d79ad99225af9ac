"""Runs training scripts under real limits and measures them from the kernel's files, sharing no code with mmaptool.

Takes a JSON file of runs, and prints a line for each result. Linux only, as root or in a user namespace.
A run that names a `folder` is a public program's: it has no limit, and its writes are thrown away.
"""

import contextlib
import ctypes
import json
import os
import resource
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
_GLANCE_SECONDS, _NEW_RECORD = 0.002, 1.005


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


def rough_ram(pids):
    """This is quick to read, but counts a page once for each process that shares it, so only its changes are of use."""
    total = shm_used()
    for pid in pids:
        with contextlib.suppress(OSError), open(f"/proc/{pid}/statm", "rb", buffering=0) as file:
            _, resident, not_anonymous, *_ = map(int, file.read(256).split())
            total += (resident - not_anonymous) * _PAGE
    return total


def follow(process):
    """Return the peak RAM of a process and its descendants, and the seconds for which reading it halted them.

    An exact reading is slow, so a peak could come and go between two of them. A rough one is therefore taken every
    few milliseconds, and calls for an exact one as soon as it suggests a new record.
    """
    peak, halted, due, pids, overcount = 0, 0.0, 0.0, [], 0
    while process.poll() is None:
        if time.monotonic() > due or rough_ram(pids) - overcount > peak * _NEW_RECORD:
            began, cpu_before = time.monotonic(), time.thread_time()
            pids = list(descendants(os.getpid()))
            rough, exact = rough_ram(pids), ram_of_processes(peak)
            peak, overcount = max(peak, exact), rough - exact
            halted += time.monotonic() - began
            due = time.monotonic() + max(0.02, 10 * (time.thread_time() - cpu_before))
        time.sleep(_GLANCE_SECONDS)
    return peak, halted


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


def mount_shm(size):
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", "/dev/shm"], check=True)


def execute_public(run):
    """Run a program to its end. What it writes under `root`, or as a temporary file, lands in `scratch`.

    The caller gives this process its own namespaces for mounts, the network and process ids, which end with it.
    """
    upper, work, temporary = (tempfile.mkdtemp(dir=run["scratch"]) for _ in range(3))
    layers = f"lowerdir={run['root']},upperdir={upper},workdir={work},userxattr"
    with open(run["log"], "wb") as log:  # The log may lie under the root, so it is opened before that is covered.
        subprocess.run(["mount", "-t", "overlay", "-o", layers, "overlay", run["root"]], check=True)
        subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
        mount_shm(UNLIMITED_SHM)
        environment, began = os.environ | {"TMPDIR": temporary} | run["env"], time.monotonic()
        process = subprocess.Popen(
            run["command"], cwd=run["folder"], env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log
        )
        peak, halted = follow(process)
    if process.returncode:
        return {"error": f"it exited with {process.returncode}; see {run['log']}"}
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    seconds = time.monotonic() - began - halted
    return {"ram": peak, "seconds": round(seconds), "cpu_seconds": round(used.ru_utime + used.ru_stime)}


def execute(run):
    mount_shm(run["shm"] or UNLIMITED_SHM)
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
    if any(run.get("memory") for run in runs):
        import torch

        torch.ones(1, requires_grad=True).sum().backward()
    for run in runs:
        result = execute_public(run) if "folder" in run else execute(run)
        print(RESULT_MARK + json.dumps({"run": run, "result": result}), flush=True)
