"""The commands that convert nothing: `check`, `verify`, the pages, and how soon the short ones answer."""

import dataclasses
import os
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np

from benchmarking.case import MMAPTOOL, Case, kept, timed
from benchmarking.cases.arrays import dataset

MEASUREMENT = Path(__file__).resolve().parents[3] / "tests/fit/rehearsal/measurement-version-1.json"
TRAINING = """
import torch
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"
rows = torch.utils.data.TensorDataset(torch.ones(1, 512).expand({steps} * 64, 512))
model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(4))).to(device)
optimizer = torch.optim.Adam(model.parameters())
for (batch,) in torch.utils.data.DataLoader(rows, batch_size=64, shuffle=True, num_workers=2):
    optimizer.zero_grad()
    model(batch.to(device)).mean().backward()
    optimizer.step()
"""


@kept("train-{}.py")
def training_script(path, steps):
    path.write_text(TRAINING.format(steps=steps))


def checking(title, *options):
    """Return the case of a `check`, beside a whole run of the same script on the CPU."""
    return Case(
        title,
        training_script,
        (20, 2000),
        command=lambda source, _: ["check", "--memory", "8g", *options, "--", sys.executable, source],
        peers={"the whole script": lambda source, _: runpy.run_path(str(source))},
    )


@kept("linked-{}")
def linked_dataset(path, gigabytes):
    """Write a dataset of images, tokens and labels. Past its first 2 GB, the shards are hard links to those."""
    import mmaptool
    from mmaptool.store.manifest import read_manifest

    chance = np.random.default_rng(0)
    pixels = chance.integers(0, 256, (64, 128, 128, 3), "uint8")
    samples = (
        {"image": pixels[row % 64], "tokens": chance.integers(0, 50_000, row % 900, "uint16"), "label": row % 1000}
        for row in range(20_000 * min(gigabytes, 2))
    )
    mmaptool.write(path, samples)
    manifest, shards = read_manifest(path), []
    for copy in range(1, gigabytes // 2):
        for shard in manifest.shards:
            shards.append(shard.with_paths(lambda name, copy=copy: name.replace("/", f"/{copy}-")))
            for original, link in zip(shard, shards[-1], strict=True):
                os.link(path / original.path, path / link.path)
    manifest = dataclasses.replace(manifest, shards=(*manifest.shards, *shards))
    (path / "manifest.json").write_bytes(b"".join(manifest.to_json()))


def uncached_page(source, output):
    """Make the page of a dataset that is not in the page cache, as the command would."""
    for path in source.glob("*/000*"):
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    with timed():
        subprocess.run([MMAPTOOL, "inspect", source, "--html", output], check=True)
    assert output.stat().st_size < 5_000_000


def verdict_page(source, output):
    return ["check", "--from", MEASUREMENT, "--memory", "8g", "--shm-size", "1g", "--html", output]


def hash_loop(source, output):
    import xxhash

    with timed():
        for path in source.glob("data/*"):
            digest = xxhash.xxh3_128()
            with open(path, "rb", buffering=0) as file:
                while block := file.read(2**18):
                    digest.update(block)


def import_numpy(source, output):
    import numpy  # noqa: F401


def start_up(name, arguments):
    return Case(
        f"`{name}`",
        dataset,
        (1000,),
        lambda source, _: [name, *arguments(source)],
        peers={"import numpy": import_numpy},
    )


CASES = {
    "check": checking("`check`, by steps"),
    "check_gpu": checking("`check --gpu`, by steps", "--gpu", "t4"),
    "verify": Case(
        "`verify`",
        dataset,
        (20_000, 2_000_000),
        command=lambda source, _: ["verify", source],
        peers={"an xxhash loop": hash_loop},
    ),
    "data_page": Case("`inspect --html`, by GB, not cached", linked_dataset, (1, 100), call=uncached_page),
    "verdict_page": Case("`check --from --html`", dataset, (1000,), verdict_page),
    "host": start_up("host", lambda source: []),
    "plan": start_up("plan", lambda source: [source, "--workers", "4"]),
    "inspect": start_up("inspect", lambda source: [source]),
}
HELD_OUT = {}
