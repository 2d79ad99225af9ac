"""A user's files, and a way to run contained commands among them."""

import functools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.support import ROOT

LARGE = 2**20  # too large for a shadow to copy ahead
NOBODY = 65534
AS_NOBODY = ["setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]
LIBRARIES = os.pathsep.join([str(ROOT), str(Path(psutil.__file__).parents[1])])


class Playground:
    def __init__(self, top):
        self.top, self.work, self.home, self.other = top, top / "work", top / "home", top / "other"
        self.shm = Path("/dev/shm", top.name)  # a name for the test's use
        self.shape, self.prefix, self.python, self.uid = None, [], sys.executable, os.getuid()
        for name in ("work/notes.txt", "work/out/log.csv", "work/.hidden/a/b.txt", "home/.cache/kept", "other/old.txt"):
            self.write(name, b"old\n")
        for name in ("work/out/last.ckpt", "work/data/x.bin", "work/data/more/y.bin"):
            self.write(name, b"x" * LARGE)
        (self.work / "elsewhere").symlink_to(self.other)

    def write(self, name, contents):
        (self.top / name).parent.mkdir(parents=True, exist_ok=True)
        (self.top / name).write_bytes(contents)

    def hand_to_nobody(self):
        """The top folder stays root's, as /home is."""
        self.python, self.prefix, self.uid = _python_for_nobody(), [*self.prefix, *AS_NOBODY], NOBODY
        for path in self.top.rglob("*"):
            os.lchown(path, NOBODY, NOBODY)

    def tree(self):
        paths = [*self.top.rglob("*"), *self.shm.rglob("*")]
        return {path: _facts(path) for path in paths}

    def start(self, *command, **permissions):
        runner = [self.python, "-B", str(Path(__file__).with_name("contained.py")), json.dumps(permissions)]
        env = {"PATH": os.environ["PATH"], "HOME": str(self.home), "PYTHONPATH": LIBRARIES, "LC_ALL": "C.UTF-8"}
        env["TMPDIR"] = tempfile.gettempdir()
        words = [*self.prefix, *runner, *map(str, command)]
        return subprocess.Popen(words, cwd=self.work, env=env, stdout=subprocess.PIPE, start_new_session=True)

    def run(self, *command, **permissions):
        with self.start(*command, **permissions) as process:
            return json.loads(process.stdout.read())

    def run_unchanged(self, *command, **permissions):
        """Run it to its end, with the retry that a refusal offers, and see that no file has changed."""
        before = self.tree()
        run = self.run(*command, **permissions)
        if retry := (run["refusal"] or {}).get("retry"):
            run = self.run(*command, **retry) | {"retried": True}
        assert {path for path, _ in self.tree().items() ^ before.items()} == set()
        assert run["finished"], run["output"]
        assert run.get("retried") or run["containment"] == self.shape
        return run


def _facts(path):
    status = path.lstat()
    contents = path.read_bytes() if path.is_file() and not path.is_symlink() else None
    return status.st_mode, status.st_uid, status.st_nlink, status.st_mtime_ns, contents


@functools.cache
def _python_for_nobody():
    code = "import mmaptool.fit.supervision.supervisor"
    for python in (sys.executable, "/usr/bin/python3"):
        words = [*AS_NOBODY, "env", f"PYTHONPATH={LIBRARIES}", python, "-B", "-c", code]
        if subprocess.run(["env", *words], capture_output=True).returncode == 0:
            return python
    pytest.skip("nobody can run no Python that has mmaptool")
