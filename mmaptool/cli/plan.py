"""mmaptool plan"""

from mmaptool.cli import options
from mmaptool.cli import workload_options as workload


def command(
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
    cache: workload.Cache = None,
    cache_size: workload.CacheSize = None,
    host: workload.Host = None,
    target: workload.Target = None,
    memory: workload.Memory = None,
    shm_size: workload.ShmSize = None,
    gpu_memory: workload.GpuMemory = None,
    platform: workload.Platform = None,
    strict: workload.Strict = False,
    json: options.Json = False,
) -> None:
    """Say whether data and its loader fit, by arithmetic alone.

    Exits 0 if it fits and 1 if it does not.

    Example: mmaptool plan --shape 1e6,3,224,224 --dtype uint8 --workers 8 --batch-size 256
    """
    from mmaptool.cli.verdict import answer
    from mmaptool.fit.plan.api import plan

    report = plan(
        paths or (),
        shape=shape,
        dtype=dtype,
        files=files,
        layout=layout,
        workers=workers,
        batch_size=batch_size,
        prefetch=prefetch,
        start_method=start_method,
        shuffle=shuffle,
        pin_memory=pin_memory,
        ranks=ranks,
        reserve=reserve,
        sample_size=sample_size,
        raw_dtype=raw_dtype,
        raw_shape=raw_shape,
        raw_offset=raw_offset,
        cache=cache,
        cache_size=cache_size,
        host=host,
        target=target,
        memory=memory,
        shm_size=shm_size,
        gpu_memory=gpu_memory,
        platform=platform,
    )
    answer(report, json=json, strict=strict)
