"""Each test makes a program really fail, and explains what it printed."""

import sys
from types import SimpleNamespace

import pytest

from tests.support import invoke_json, linux_only, private_tmpfs, run

pytestmark = linux_only


def findings_of(program, folder, *, limit="true", prefix=()):
    (folder / "job.py").write_text(program)
    # Not the shell's last command, so that the shell lives to report a signal.
    script = f'ulimit -c 0; {limit}; "$0" job.py; exit $?'
    environment = {"LC_ALL": "C", "OPENBLAS_NUM_THREADS": "1"}
    result = run([*prefix, "bash", "-c", script, sys.executable], cwd=folder, code=None, env=environment)
    assert result.returncode
    (folder / "job.log").write_text(result.stderr)
    return [SimpleNamespace(**found) for found in invoke_json("explain", folder / "job.log")["findings"]]


def test_full_shm_under_torch(tmp_path):
    program = "import torch\ntorch.ones(2**22).share_memory_()"
    assert findings_of(program, tmp_path, prefix=private_tmpfs("1m"))[0].code == "shm-full"


def test_full_shm_under_python(tmp_path):
    program = "from multiprocessing.shared_memory import SharedMemory\nblock = SharedMemory(create=True, size=2**22)\n"
    program += "block.buf[:] = bytes(2**22)"
    assert findings_of(program, tmp_path, prefix=private_tmpfs("1m"))[0].code == "shm-full"


def test_full_disk(tmp_path):
    (tmp_path / "small").mkdir()
    program = "import numpy as np\nnp.save('small/a.npy', np.ones(2**20))"
    assert findings_of(program, tmp_path, prefix=private_tmpfs("1m", tmp_path / "small"))[0].code == "disk-full"


SAVED = "import os, numpy as np\nnp.save('a.npy', np.ones(2**16))\n"
SPARSE = "import numpy as np\nopen('a', 'wb').truncate(2**32)\n"


@pytest.mark.parametrize(
    ("program", "limit", "code"),
    [
        (SAVED + "maps = [np.load('a.npy', mmap_mode='r') for _ in range(99)]", "ulimit -n 64", "open-files"),
        (SPARSE + "np.memmap('a', mode='r')", "ulimit -v 2000000", "address-space"),
        (SAVED + "os.truncate('a.npy', 999)\nnp.load('a.npy', mmap_mode='r')", "true", "file-truncated"),
        (SAVED + "os.truncate('a.npy', 999)\nnp.load('a.npy')", "true", "file-truncated"),
        ("import os\nos.kill(os.getpid(), 9)", "true", "host-oom-kill"),
    ],
)
def test_first_finding(tmp_path, program, limit, code):
    assert findings_of(program, tmp_path, limit=limit)[0].code == code


def test_refused_allocation_has_its_exact_size(tmp_path):
    [found] = findings_of("import numpy as np\nnp.ones((12345, 67891), 'f4')", tmp_path, limit="ulimit -v 2000000")
    assert (found.code, found.bytes) == ("host-alloc-refused", 12345 * 67891 * 4)


def test_map_that_shrinks_is_one_cause_of_a_bus_error(tmp_path):
    program = SAVED + "data = np.load('a.npy', mmap_mode='r')\nos.truncate('a.npy', 0)\ndata.sum()"
    assert "file-truncated" in [found.code for found in findings_of(program, tmp_path)]


def test_memmap_pickled_for_a_worker(tmp_path):
    program = SPARSE + "import multiprocessing as mp\ndata = np.memmap('a', mode='r')\n"
    program += "mp.get_context('spawn').Process(target=len, args=(data,)).start()"
    program = f"if __name__ == '__main__':\n    exec({program!r})"
    assert findings_of(program, tmp_path, limit="ulimit -v 6000000")[0].code == "pickled-data"
