"""`mmaptool demo`: convert a small table, look at this machine, try two layouts, and check a training script."""

import os
import random
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

from mmaptool.errors import MmaptoolError

# Each step's title, its command, and the exit code that it should give.
_STEPS = [
    ("Convert a CSV file", "convert sensors.csv -o sensors --field x=s0..s31:float32 --field state:category", 0),
    ("Check every byte", "verify sensors", 0),
    ("See this machine's limits", "host", 0),
    ("Map the shards in two workers: it fits", "plan sensors --workers 2 --batch-size 256", 0),
    ("Try that for real", "dry-run sensors --workers 2 --batch-size 256", 0),
    (
        "Put 256 MiB in shared memory, with a default Docker container's 64 MiB: it fails, and here is the fix",
        "plan --shape 2**20,64 --dtype float32 --layout python-shm --workers 2 --platform linux --shm-size 64m",
        1,
    ),
]
_STEP_WITH_TORCH = (
    "Check an unchanged training script for that container: it fails too, and here is the fix",
    "check --platform linux --memory 4g --shm-size 64m --uncontained -- python train.py",
    1,
)
_ROWS = 50_000
_TRAIN = """\
import torch
import mmaptool
from torch.utils.data import DataLoader

if __name__ == "__main__":
    model = torch.nn.Linear(32, 3)
    # Each sample is 256 rows of 32 readings.
    windows = torch.tensor(mmaptool.open("sensors")["x"][:]).unfold(0, 256, 8).transpose(1, 2)
    for batch in DataLoader(windows, batch_size=256, shuffle=True, num_workers=8):
        model(batch).square().mean().backward()
    torch.save(model.state_dict(), "model.pt")
"""


def _write_table(path: Path) -> None:
    chance = random.Random(0)
    with path.open("w") as table:
        print(*(f"s{number}" for number in range(32)), "state", sep=",", file=table)
        for _ in range(_ROWS):
            readings = (f"{chance.gauss(0, 1):.4f}" for _ in range(32))
            print(*readings, chance.choice(["idle", "running", "fault"]), sep=",", file=table)


def command() -> None:
    """Show a short tour of the commands, on generated data.

    It works in a temporary folder, and ends with a verdict. With torch installed, that is on a training script.

    Example: mmaptool demo
    """
    steps = [*_STEPS, _STEP_WITH_TORCH] if find_spec("torch") else _STEPS
    # The script that is checked must be run by this Python, which has torch and mmaptool.
    environment = os.environ | {"PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])}
    with tempfile.TemporaryDirectory() as folder:
        _write_table(Path(folder, "sensors.csv"))
        Path(folder, "train.py").write_text(_TRAIN)
        for title, arguments, expected in steps:
            print(f"\n# {title}\n$ mmaptool {arguments}", flush=True)
            words = [sys.executable, "-m", "mmaptool", *arguments.split()]
            code = subprocess.run(words, cwd=folder, env=environment).returncode
            if code != expected:
                raise MmaptoolError(f"that step of the demo exited with {code}, and not {expected}")
