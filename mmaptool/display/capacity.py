"""The wording of how far a loader can be tuned."""

from __future__ import annotations

from mmaptool.fit.judge.job import LoaderSetting
from mmaptool.machine.limits.capacity import Capacity

# Past these, a figure for the most that fit is of no use.
_MANY_WORKERS = 64
_MANY_TIMES = 64  # the present batch
_USUAL_BATCH = 1024  # up to this, a batch is worth naming however small the present one is


def describe_capacity(capacity: Capacity, setting: LoaderSetting) -> str:
    """Say how many workers, or how large a batch, would fit, so that the user knows how far a loader can be tuned.

    A figure beyond what anyone would use is put in words, such as "over 64 workers".
    """
    workers, size = capacity.max_workers, capacity.max_batch_size
    most, ample = [], []
    if workers is not None and workers > max(_MANY_WORKERS, setting.workers):
        ample.append("more workers" if setting.workers > _MANY_WORKERS else f"over {_MANY_WORKERS} workers")
    elif workers is not None:
        most.append(f"{setting.workers_option}{workers}")
    if size is not None and setting.samples is not None and size >= setting.samples:
        ample.append("a whole epoch in one batch")
    elif size is not None and size > max(_MANY_TIMES * setting.batch_size, _USUAL_BATCH):
        ample.append(f"batches over {_MANY_TIMES} times as large")
    elif size is not None:
        most.append(f"{setting.batch_size_option}{size}")
    clauses = [f"the most that fit: {', or '.join(most)}"] if most else []
    if ample:
        clauses.append(f"memory allows {', or '.join(ample)}")
    return "; ".join(clauses)
