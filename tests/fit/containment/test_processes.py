"""A contained command is measured, has a terminal, and leaves nothing however it ends."""

import os
import signal
import sys
import time
from pathlib import Path

import psutil
import pytest

from mmaptool.fit.containment.canary import Canary
from mmaptool.fit.containment.terms import Terms


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize("name", ["SIGINT", "SIGKILL"])
def test_nothing_is_left_when_the_caller_is_killed(shaped, name):
    record = shaped.other / "record"
    line = f"echo a > new; echo a > {shaped.shm}; setsid sleep 600 & echo $TMPDIR > {record}; sleep 600"
    with shaped.start("sh", "-c", line, write=[str(shaped.other)]) as caller:
        eventually(lambda: record.exists() and record.read_text())
        processes = psutil.Process(caller.pid).children(recursive=True)
        os.killpg(caller.pid, getattr(signal, name))
    eventually(lambda: not any(map(is_alive, processes)))
    scratch = Path(record.read_text().strip())
    left = [*scratch.parent.glob(f"{scratch.name}*"), *shaped.shm.parent.glob(f"{scratch.name}*")]
    assert (left, shaped.shm.exists(), (shaped.work / "new").exists()) == ([], False, False)


def test_only_the_commands_processes_are_measured(anyone):
    code = "import os, time; held = bytearray(b'x') * 2**26; print(os.getpid()); time.sleep(1)"
    run = anyone.run_unchanged(anyone.python, "-c", code)
    assert 2**26 < run["peak"]["ram"] < 2**26 + 2**24
    assert set(run["latest"]["private"]) <= set(run["output"])


def test_stdin_is_a_terminal_that_has_ended(shaped):
    code = "import os, sys; print(os.get_terminal_size(0).columns, repr(sys.stdin.read() + sys.stdin.read()))"
    assert shaped.run_unchanged(sys.executable, "-c", code)["output"] == ["80 ''"]


def test_the_commands_ending_is_passed_on(shaped):
    assert shaped.run("sh", "-c", "kill -BUS $$")["returncode"] == -signal.SIGBUS
    assert "cannot run 'no-such-program'" in shaped.run("no-such-program")["cause"]


@pytest.mark.parametrize(("has_folder", "complaint"), [(True, "a write"), (False, "a connection")])
def test_the_canary_notices_that_nothing_contains_it(ground, has_folder, complaint):
    folder = str(ground.top / "canary") if has_folder else ""
    canary = Canary(Terms("deny", [], "", "", write=[], network=False, canary=folder, addresses=[]))
    with pytest.raises(OSError, match=complaint):
        canary.try_everything()
