"""These are the options that plan, dry-run, check and explain share."""

from functools import partial
from typing import Annotated

import typer

from mmaptool.fit.plan.workload import LAYOUTS

Paths = Annotated[list[str] | None, typer.Argument(metavar="[PATH]...", help="A dataset, or files that can be mapped.")]
Shape = Annotated[
    str | None,
    typer.Option(metavar="N,D", help="The data's shape, starting with its rows. Give this in place of PATH."),
]
Dtype = Annotated[str | None, typer.Option(metavar="T", help="The type of the values that --shape describes.")]
Files = Annotated[
    int | None, typer.Option(metavar="N", help="The number of files that the data of --shape is split over.")
]
Layout = Annotated[str, typer.Option(metavar="NAME", help=f"How the data is held: {', '.join(LAYOUTS)}.")]
Workers = Annotated[int, typer.Option(metavar="N", help="The DataLoader's num_workers.")]
BatchSize = Annotated[int, typer.Option(metavar="N", help="The number of samples in a batch.")]
Prefetch = Annotated[int, typer.Option(metavar="N", help="The DataLoader's prefetch_factor.")]
StartMethod = Annotated[
    str | None,
    typer.Option(
        metavar="NAME", help="How workers start: fork, spawn or forkserver. By default, it is the host's own way."
    ),
]
Shuffle = Annotated[bool, typer.Option("--shuffle", help="The DataLoader shuffles.")]
PinMemory = Annotated[bool, typer.Option("--pin-memory", help="The DataLoader pins its batches.")]
Ranks = Annotated[
    int, typer.Option(metavar="N", help="The number of training processes on the host, each with its own loader.")
]
Reserve = Annotated[
    str, typer.Option(metavar="SIZE", help="The RAM that the model and the rest of the script take in each rank.")
]
SampleSize = Annotated[
    str | None,
    typer.Option(
        metavar="SIZE", help="The size of a sample, if it is not just one row, such as a window or a decoded image."
    ),
]
Cache = Annotated[str | None, typer.Option(metavar="DIR", help="The folder that remote shards are fetched into.")]
CacheSize = Annotated[
    str | None,
    typer.Option(metavar="SIZE", help="The most that the cache may hold. The default is 80% of the free disk."),
]
_machine_option = partial(typer.Option, rich_help_panel="The machine to judge for, if not this one")
Host = Annotated[
    str | None, _machine_option(metavar="FILE", help="Use the machine that `mmaptool host --json` saved in this file.")
]
Target = Annotated[
    str | None,
    _machine_option(
        metavar="FILE", help="Take the limits from a Kubernetes manifest, a Compose file or an sbatch script."
    ),
]
Memory = Annotated[str | None, _machine_option(metavar="SIZE", help="Suppose that the job has this much RAM.")]
ShmSize = Annotated[str | None, _machine_option(metavar="SIZE", help="Suppose that /dev/shm is this large.")]
Gpu = Annotated[
    str | None,
    _machine_option(metavar="NAME", help="Suppose that it has this GPU, such as t4, rtx4090, a100-80gb or h100."),
]
GpuMemory = Annotated[str | None, _machine_option(metavar="SIZE", help="Suppose that each GPU has this much memory.")]
Platform = Annotated[str | None, _machine_option(metavar="NAME", help="Suppose that it runs linux, windows or macos.")]
Cpus = Annotated[
    int | None, _machine_option(metavar="N", help="Suppose that it has this many cores. The script is told so too.")
]
Strict = Annotated[bool, typer.Option("--strict", help="Exit 1 if the verdict is tight or unknown, too.")]
