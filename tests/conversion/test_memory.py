import subprocess
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import mmaptool
from tests.support import MMAPTOOL, linux_only, slow

BUDGET = 96 * 2**20
ROWS = 10 * BUDGET // 4096


def peak_private_memory(command):
    """As the kernel counts it. A conversion is one process."""
    peak = 0
    with subprocess.Popen(list(map(str, command))) as process:
        while process.poll() is None:
            with suppress(OSError, IndexError):
                status = Path(f"/proc/{process.pid}/status").read_text()
                peak = max(peak, int(status.split("RssAnon:")[1].split()[0]) * 1024)
            time.sleep(0.005)
    assert process.returncode == 0
    return peak


@linux_only
@pytest.mark.parametrize("options", [slow("--jobs 1"), "--jobs 4", slow("--jobs 4 --shuffle")])
def test_ten_times_the_budget_converts_within_it(tmp_path, out, options):
    sparse = np.lib.format.open_memmap(tmp_path / "a.npy", "w+", "int32", (ROWS, 1024))
    sparse[::1000, 0] = 1
    command = [*MMAPTOOL, "convert", tmp_path / "a.npy", "-o", out, "--dtype", "uint8", "--max-memory", BUDGET]
    assert 0 < peak_private_memory([*command, *options.split()]) <= BUDGET
    assert mmaptool.open(out)["data"][:, 0].sum() == len(sparse[::1000])


def long_cell(path):
    path.write_text("id,text\n" + "1,short\n" * 40_000 + f"2,{'long' * 2_000_000}\n")
    return {}


def long_list(path):
    path.write_text('{"a": [1]}\n' * 40_000 + '{"a": [' + "1234567890.5," * 600_000 + "1]}\n")
    return {"from_format": "json"}


def many_categories(path):
    path.write_text("name\n" + "".join(f"{number:x<2000}\n" for number in range(10_000)))
    return {"field": ["name:category"]}


@pytest.mark.parametrize("make", [long_cell, long_list, many_categories])
def test_what_cannot_fit_is_refused_until_the_budget_is_raised(tmp_path, out, make):
    options = make(tmp_path / "a.csv") | {"skip_bad": make is long_cell}
    with pytest.raises(mmaptool.MmaptoolError, match="does not fit in 96") as refusal:
        mmaptool.convert(tmp_path / "a.csv", out, max_memory=BUDGET, **options)
    enough = refusal.value.hint.removeprefix("give --max-memory ")
    assert mmaptool.convert(tmp_path / "a.csv", out, max_memory=enough, **options).rows in (10_000, 40_001)
