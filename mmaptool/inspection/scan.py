"""One pass over the rows of any inputs, as `convert` would store them."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from typing import TypeVar

from mmaptool.conversion.settle import until_consistent
from mmaptool.conversion.workers import DEFAULT_MAX_MEMORY, BlockPool, Budget
from mmaptool.inputs.dataset import shard_source
from mmaptool.inputs.describe import describe_input, options_for_rows
from mmaptool.inputs.intake import Intake
from mmaptool.inputs.options import ReadOptions
from mmaptool.inputs.reader import Block, Input
from mmaptool.inputs.settling import settle_inputs
from mmaptool.inputs.source import Lessons, Source, survey_here
from mmaptool.machine.system.cores import usable_cores
from mmaptool.schema.cast import conform
from mmaptool.schema.rows import Batch
from mmaptool.store.columns import count_rows
from mmaptool.store.manifest import read_manifest
from mmaptool.store.schema import FieldSpec

Result = TypeVar("Result")
Consumer = Callable[[Sequence[FieldSpec], Iterator[Batch]], Result]


def scan(inputs: Sequence[Input], options: ReadOptions, consume: Consumer[Result]) -> list[Result]:
    """Read any inputs' rows as `convert` would store them, for `inspect` and `verify`, and pass them to `consume`.

    It is called with the fields and their batches, and its results are returned.

    There is one result, unless a file's members are of unequal length: then each is scanned alone. Members that
    cannot be converted are left out.
    """
    description = describe_input(inputs[0], options)
    names = tuple(spec.name for spec in description.fields)
    if "lengths" in description.details:
        return [_scan(inputs, replace(options, field=(name,)), consume) for name in names]
    return [_scan(inputs, options_for_rows(description, options), consume)]


def _scan(inputs: Sequence[Input], options: ReadOptions, consume: Consumer[Result]) -> Result:
    """Run `consume` on the inputs' rows, with types that may be guessed from the first of them.

    If later rows do not fit the guess, it runs again from the start, as a conversion would.
    """

    def attempt(lessons: Lessons) -> Result:
        source = _settle(inputs, options, lessons)
        with closing(_batches(source)) as batches:
            return consume(source.fields, batches)

    return until_consistent(attempt, Lessons())


def _settle(inputs: Sequence[Input], options: ReadOptions, lessons: Lessons) -> Source:
    """Decide the inputs' fields, and return the source of their rows.

    A lone dataset is read straight from its shards, since as an input to convert it would be checksummed first.
    """
    if len(inputs) == 1 and inputs[0].format.name == "dataset":
        return shard_source(read_manifest(inputs[0].path).locate(inputs[0].path), inputs[0].path)
    return settle_inputs(Intake(inputs, options), survey_here, lessons)


def _batches(source: Source) -> Generator[Batch, None, None]:
    """Yield every batch that has rows, cast to the source's fields.

    They are read ahead on as many threads as a conversion would have, but not the first, which may be all that is used.
    """

    def read(block: Block[Batch]) -> Batch:
        return conform(block.read(), source.fields)

    reads = (partial(read, block) for part in source.parts for block in source.blocks(part))
    affordable = (Budget(DEFAULT_MAX_MEMORY).room - source.memory.base) // source.memory.per_job
    pool = BlockPool(max(1, min(usable_cores(), affordable)))
    try:
        batches = chain((first() for first in islice(reads, 1)), pool.run(reads))
        yield from (batch for batch in batches if count_rows(batch.columns))
    finally:
        pool.stop()
