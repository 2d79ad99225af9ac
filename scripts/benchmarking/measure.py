"""Timing whole processes, interleaved."""

import os
import re
import subprocess
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from benchmarking.case import SECONDS_FILE, remove

SAMPLE_SECONDS = 0.01


@dataclass
class Result:
    """The peak memory of one contender, and the seconds of its process and of its `timed` block in each round."""

    memory: int
    process_seconds: list[float] = field(default_factory=list)
    call_seconds: list[float] = field(default_factory=list)


def private_memory(pid):
    """Return the private memory of a process and its descendants, with pages shared after a fork counted once."""
    total = 0
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        for each in [process, *process.children(recursive=True)]:
            with suppress(OSError):
                rollup = Path(f"/proc/{each.pid}/smaps_rollup").read_text()
                total += sum(map(int, re.findall(r"^Pss_(?:Anon|Shmem):\s+(\d+)", rollup, re.MULTILINE))) * 1024
    return total


def run(command, output, *, sample_memory):
    """Return the seconds of a command, those of its `timed` block, and its peak memory.

    It starts with no `output`, and with no writes pending.
    """
    remove(output.parent)
    output.parent.mkdir(parents=True)
    os.sync()
    peak = 0
    with tempfile.TemporaryFile() as log, tempfile.NamedTemporaryFile() as seconds_file:
        environment = os.environ | {SECONDS_FILE: seconds_file.name}
        start = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log, env=environment)
        while sample_memory and process.poll() is None:
            peak = max(peak, private_memory(process.pid))
            time.sleep(SAMPLE_SECONDS)
        code = process.wait()
        seconds = time.perf_counter() - start
        log.seek(0)
        if code:
            raise SystemExit(f"{command} exited with {code}:\n{log.read().decode(errors='replace')[-3000:]}")
        return seconds, float(seconds_file.read() or "nan"), peak


def compare(contenders, rounds, reset):
    """Return a Result for each named pair of a command and its output, running them in turns.

    A first round warms the cache and samples memory. It is not timed, as sampling takes CPU.
    """
    results = {name: Result(run(*each, sample_memory=True)[2]) for name, each in contenders.items()}
    for _ in range(rounds):
        reset()
        for name, each in contenders.items():
            process_seconds, call_seconds, _ = run(*each, sample_memory=False)
            results[name].process_seconds.append(process_seconds)
            results[name].call_seconds.append(call_seconds)
    return results
