"""What a program written against a release can see, as plain data.

`python -m tests.release.surface` records the installed release in a new folder here. Never record one twice.
"""

import inspect
import json
import re
import sys
import tempfile
from pathlib import Path

import numpy as np
import typer

import mmaptool
import mmaptool.torch
from mmaptool.cli.app import build_app
from tests.support import ROOT, cli, cli_json

KEPT_DATASET = ROOT / "tests/datasets/version-1-npy"
_SPECIAL_METHODS = {"__array__", "__enter__", "__exit__", "__getitem__", "__getitems__", "__iter__", "__len__"}
_DATASET_SOURCE = "import numpy as np\n\ndef make():\n    return [str(row) * 99 for row in range(64)]\n"
_SCRIPT_SOURCE = "import torch\n\nfor batch in torch.utils.data.DataLoader(range(64), num_workers=1):\n    pass\n"


def parameters(function):
    found = inspect.signature(function).parameters.values()
    return [
        {
            "name": each.name,
            "kind": each.kind.name,
            "default": None if each.default is each.empty else re.sub(r" at 0x\w+", "", repr(each.default)),
        }
        for each in found
        if each.name != "self"
    ]


def signatures():
    public = {
        f"{module.__name__}.{name}": getattr(module, name)
        for module in (mmaptool, mmaptool.torch)
        for name in module.__all__
    }
    functions = {name: each for name, each in public.items() if inspect.isfunction(each)}
    for kind in (mmaptool.Dataset, mmaptool.Field):
        methods = inspect.getmembers(kind, inspect.isfunction)
        functions |= {f"{kind.__name__}.{name}": method for name, method in methods if not name.startswith("_")}
    return {name: parameters(function) for name, function in functions.items()}


def attributes(folder):
    written = mmaptool.write(folder / "written", [{"x": 1}])
    dataset = mmaptool.open(KEPT_DATASET)
    objects = {
        "mmaptool": mmaptool,
        "Dataset": dataset,
        "Field": dataset["id"],
        "MmaptoolError": mmaptool.MmaptoolError("cause", "hint"),
        "batches()": dataset.batches(1),
        "host()": mmaptool.host(),
        "plan()": mmaptool.plan(shape=(2, 2), dtype="f4"),
        "write()": written,
    }
    return {
        name: sorted(each for each in dir(value) if not each.startswith("_") or each in _SPECIAL_METHODS)
        for name, value in objects.items()
    }


def flags():
    """For each command, each spelling of each option: whether it takes a value, and whether it repeats."""
    commands = typer.main.get_command(build_app()).commands
    return {
        name: {
            spelling: {"switch": option.is_flag, "repeats": option.multiple}
            for option in command.params
            if option.param_type_name == "option"
            for spelling in (*option.opts, *option.secondary_opts)
        }
        for name, command in commands.items()
    }


def json_keys(folder):
    (folder / "a.csv").write_text("x,y,pet\n1,2.5,cat\n3,4.5,dog\n")
    (folder / "job.log").write_text("RuntimeError: DataLoader worker (pid 7) is killed by signal: Bus error.\n")
    (folder / "mine.py").write_text(_DATASET_SOURCE)
    (folder / "train.py").write_text(_SCRIPT_SOURCE)
    np.save(folder / "a.npy", np.arange(6))
    runs = {
        "convert": "convert a.csv -o out --field v=x,y --field pet:category",
        "convert --dry-run": "convert a.csv -o other --dry-run",
        "convert --split": "convert a.csv -o splits --split train=0.5,val=0.5",
        "inspect": "inspect out --stats --head 1",
        "inspect a file": "inspect a.npy",
        "verify": "verify out",
        "copy": "copy out copied",
        "host": "host",
        "plan": "plan --shape 2**20,64 --dtype f4 --layout python-shm --workers 2 --shm-size 64m",
        "dry-run": "dry-run --shape 8,8 --dtype f4",
        "dry-run --dataset": "dry-run --dataset mine:make --workers 1",
        "explain": "explain job.log",
        "shm": "shm",
    }
    answers = {name: cli_json(*line.split(), cwd=folder, code=None) for name, line in runs.items()}
    answers["check"] = cli_json("check", "--shm-size", "16k", "--", sys.executable, "train.py", cwd=folder, code=None)
    cli("watch", "--report", "report.json", "--", sys.executable, "-c", "import time; time.sleep(1)", cwd=folder)
    answers["watch"] = json.loads((folder / "report.json").read_text())
    answers["shm"] = dict.fromkeys(answers["shm"])  # what its lists hold depends on the machine
    answers["host"] = dict.fromkeys(answers["host"])
    return {name: sorted(set(_key_paths(answer))) for name, answer in answers.items()}


def _key_paths(value, prefix=""):
    if isinstance(value, dict):
        for key, inner in value.items():
            yield prefix + key
            yield from _key_paths(inner, f"{prefix}{key}.")
    elif isinstance(value, list):
        for inner in value:
            yield from _key_paths(inner, prefix)


def orders(folder):
    np.save(folder / "rows.npy", np.arange(23))
    rows = mmaptool.open(folder / "rows.npy")["data"]
    loader = mmaptool.torch.loader(rows, 5, shuffle=True, seed=4)
    found = {
        "batches": rows.batches(5, seed=1, epoch=2),
        "batches of a rank": rows.batches(4, seed=3, start=1, rank=1, world_size=2, drop_last=True),
        "batches by blocks": rows.batches(5, shuffle="blocks", seed=1),
        "mix": [mmaptool.mix([rows, rows.subset([1, 2, 3])], [3, 1], seed=2)[:]],
        "loader, first pass": list(loader),
        "loader, second pass": list(loader),
    }
    loader.sampler.set_epoch(7, start=2)
    found["loader, resumed"] = list(loader)
    mmaptool.convert(folder / "rows.npy", folder / "shuffled", shuffle=True, seed=5)
    found["convert --shuffle"] = [mmaptool.open(folder / "shuffled")["data"][:]]
    return {name: [batch.tolist() for batch in batches] for name, batches in found.items()}


def record():
    home = Path(__file__).with_name(mmaptool.__version__)
    home.mkdir()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        surface = {
            "signatures": signatures(),
            "attributes": attributes(folder),
            "flags": flags(),
            "json_keys": json_keys(folder),
            "orders": orders(folder),
        }
    lines = [
        f"{json.dumps(f'{part}: {key}')}: {json.dumps(value)}"
        for part in surface
        for key, value in surface[part].items()
    ]
    (home / "surface.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    record()
