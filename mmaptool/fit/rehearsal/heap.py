"""The holes that open in a real worker's heap over a long epoch.

A survey does not show them: they come of small blocks that torch's queue frees in another thread, they take hundreds of
batches to open, and of two workers of one loader, one may have them and the other not. So they are worked out. The
constants were measured under glibc, for samples of 16 KiB to 4 MiB in batches of 8 to 256.
"""

from __future__ import annotations

import math

from mmaptool.fit.rehearsal.sizes import MeasuredLoader
from mmaptool.units import MiB

LARGEST_KEPT = 32 * MiB  # malloc returns a larger block as soon as it is freed: DEFAULT_MMAP_THRESHOLD_MAX
_MOST_SAMPLES = 130  # holes of the size of a sample, where it is of the kind that frays the heap
_MOST_OTHER_SAMPLES = 30  # and of any other, which usually leaves few
_MOST_BATCHES = 2  # and of a batch that collate_fn made privately
_FIRST, _LAST = 8, 100  # batches of one worker, between which the holes grow with the logarithm
_SAMPLES_A_HOLE = 3  # at the least, where the worker keeps something of each sample
_ODDS = 0.5


def frayed(loader: MeasuredLoader, samples: float, batch_size: int, scale: float, *, at_worst: bool) -> int:
    """The free part of the heap, once a worker has read so many. `scale` is a batch over the largest measured."""
    survey, batches = loader.survey, samples / batch_size
    progress = math.log(max(batches / _FIRST, 1), _LAST / _FIRST)
    if at_worst and loader.growth.allocated.rate:
        progress = max(progress, samples / (_SAMPLES_A_HOLE * _MOST_SAMPLES))
    if not progress:
        return 0
    # It takes several batches to leave the holes, and a worker is unlikely to get the very largest more than once.
    large = 1 if at_worst else loader.among_largest(_MOST_BATCHES + 1, batches)
    in_use = min(survey.busy, max(loader.growth.holes.amounts)) * large
    batch = min(survey.heap_share * survey.batch_bytes * scale * large, LARGEST_KEPT)
    holes = _MOST_SAMPLES if survey.frays else _MOST_OTHER_SAMPLES * at_worst
    most = holes * survey.heap_sample + _MOST_BATCHES * batch
    return int(in_use + most * min(progress, 1) * (1 if at_worst else _ODDS))
