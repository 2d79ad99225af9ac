"""mmaptool dry-run"""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Annotated, Any

import typer

from mmaptool.cli import options
from mmaptool.cli import workload_options as workload
from mmaptool.cli.render import console
from mmaptool.errors import UsageError


def command(
    context: typer.Context,
    paths: workload.Paths = None,
    shape: workload.Shape = None,
    dtype: workload.Dtype = None,
    files: workload.Files = None,
    layout: workload.Layout = "mmap",
    workers: workload.Workers = 0,
    batch_size: workload.BatchSize = 1,
    prefetch: workload.Prefetch = 2,
    start_method: workload.StartMethod = None,
    shuffle: workload.Shuffle = False,
    pin_memory: workload.PinMemory = False,
    ranks: workload.Ranks = 1,
    reserve: workload.Reserve = "0",
    sample_size: workload.SampleSize = None,
    raw_dtype: options.RawDtype = None,
    raw_shape: options.RawShape = None,
    raw_offset: options.RawOffset = None,
    dataset: Annotated[
        str | None,
        typer.Option(
            metavar="MODULE:CALLABLE",
            help="Try the Dataset or DataLoader that this function returns, in place of PATH.",
        ),
    ] = None,
    host: workload.Host = None,
    target: workload.Target = None,
    memory: workload.Memory = None,
    shm_size: workload.ShmSize = None,
    gpu_memory: workload.GpuMemory = None,
    platform: workload.Platform = None,
    timeout: Annotated[float, typer.Option(metavar="SECONDS", min=0, help="Stop after this long.")] = 300,
    strict: workload.Strict = False,
    json: options.Json = False,
) -> None:
    """Try a layout for real, in supervised processes.

    Starts the workers, touches the memory, passes batches, and cleans up. It stops before the host runs short, and
    never writes to the data. It runs here, and is judged for the machine that the options describe.
    Exits 0 if it fits and 1 if it does not.

    Example: mmaptool dry-run --shape 1e6,128 --dtype float32 --layout torch-shm --workers 4
    """
    from mmaptool.cli.verdict import answer
    from mmaptool.fit.dry_run.api import dry_run
    from mmaptool.fit.plan.api import plan
    from mmaptool.fit.plan.workload import Loader, check_count
    from mmaptool.machine.limits.machine import choose_start_method, machine
    from mmaptool.units import parse_size

    here = judged = machine()
    what_ifs: dict[str, Any] = {
        "target": target,
        "memory": memory,
        "shm_size": shm_size,
        "gpu_memory": gpu_memory,
        "platform": platform,
    }
    if host is not None or any(what_ifs.values()):
        judged = machine(host, ranks=check_count("ranks", ranks, 1), **what_ifs)
    start_method = choose_start_method(start_method, judged)
    loader = Loader(workers, batch_size, prefetch, start_method, shuffle, pin_memory, ranks)
    raw: dict[str, Any] = {"raw_dtype": raw_dtype, "raw_shape": raw_shape, "raw_offset": raw_offset}
    data: dict[str, Any] = {"shape": shape, "dtype": dtype, "files": files, "sample_size": sample_size, **raw}
    if dataset is None:
        planned = plan(paths or (), layout=layout, reserve=reserve, host=judged, **data, **vars(loader))
        with _status() as on_step:
            source = _source(paths, raw_dtype, raw_shape, raw_offset)
            report = dry_run(planned, judged, here, source=source, timeout=timeout, on_step=on_step)
        answer(report, json=json, strict=strict)  # it exits, so what follows is for --dataset

    from mmaptool.fit.rehearsal.dataset import dry_run_dataset

    if paths or layout != "mmap" or any(value is not None for value in data.values()):
        raise UsageError("--dataset brings its own data and layout", "keep only the loader's options beside it")
    named = [name for name in vars(loader) if _was_given(context, name)]
    with _status() as on_step:
        tried = dry_run_dataset(
            dataset, loader, named, judged, here, reserve=parse_size(reserve), timeout=timeout, on_step=on_step
        )
    answer(tried, json=json, strict=strict)


def _was_given(context: typer.Context, option: str) -> bool:
    """Return whether the user gave this option, even if at its default value."""
    source = context.get_parameter_source(option)
    return source is not None and source.name != "DEFAULT"


def _source(paths: list[str] | None, dtype: str | None, shape: str | None, offset: str | None) -> dict[str, Any] | None:
    """Return the arguments with which the dry run's child process opens the user's files, or None if there are none.

    They are those of `mmaptool.open`. The dtype, shape and offset are the --raw-* options, for headerless files.
    """
    from mmaptool.fit.plan.api import read_options

    raw = read_options(dtype, shape, offset)
    if not paths:
        return None
    return {"paths": paths, "dtype": raw.raw_dtype, "row_shape": raw.raw_shape, "offset": raw.raw_offset}


@contextlib.contextmanager
def _status() -> Iterator[Callable[[str], None]]:
    """Yield a function that shows the current step beside a spinner, or does nothing if there is no terminal."""
    if not os.isatty(2):
        yield lambda _: None
        return
    with console(stderr=True).status("running", spinner="line") as status:
        yield status.update
