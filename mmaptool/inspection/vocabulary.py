"""Token ids against a vocabulary's size, and the type that a misread file really has."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from mmaptool.errors import UsageError
from mmaptool.inputs.compression import Stream
from mmaptool.inputs.options import ReadOptions
from mmaptool.inputs.reader import Input
from mmaptool.inspection.scan import scan
from mmaptool.schema.rows import Batch
from mmaptool.store.columns import Ragged
from mmaptool.store.integrity import Problem, Suspicion
from mmaptool.store.schema import FieldSpec
from mmaptool.units import MiB, format_count, parse_dtype

_TOKEN_FIELDS = ("tokens", "input_ids")
# Widest first: ids read in too narrow a type are in range as well, with zeros between them.
_CANDIDATES = ("<i8", "<u4", ">u4", "<u2", ">u2", "u1")
_SAMPLE_BYTES = 1 * MiB
_FEWEST_TO_TELL = 16  # ids other than zero


def check_raw_dtype(item: Input, options: ReadOptions, vocab_size: int) -> Problem | None:
    """For a headerless file: whether its first ids look as if they are of a wider type than was given."""
    with Stream(item.path) as stream:
        stream.read(options.raw_offset)
        sample = stream.read(_SAMPLE_BYTES)
    given, likely = parse_dtype(options.raw_dtype), _likely_dtype(sample, vocab_size)
    if likely is None or given.kind not in "iu" or likely.itemsize == given.itemsize:
        return None
    if likely.itemsize < given.itemsize and item.size % given.itemsize == 0:
        return None  # the scan will find ids out of range, and say where
    message = f"{item.path} holds ids of {likely}, not {given}, to judge by its first bytes"
    return Problem(str(item.path), message, f"read it with --raw-dtype {likely}")


def check_ids(item: Input, options: ReadOptions, vocab_size: int) -> list[Problem]:
    passes = scan([item], options, functools.partial(_scan_ids, item, vocab_size))
    fields = [spec for specs, _ in passes for spec in specs]
    if not fields:
        raise UsageError(f"--vocab-size checks token ids, and {item.path} has no field of whole numbers")
    suspicions: list[Problem] = [
        Suspicion(
            str(item.path),
            f"{item.path}, field {spec.name!r}: {spec.dtype} cannot hold ids up to {vocab_size - 1:,}",
            "larger ids were wrapped round, if there were any; tokenize again into a wider type",
        )
        for spec in fields
        if np.iinfo(spec.dtype).max < vocab_size - 1
    ]
    return [problem for _, problems in passes for problem in problems] + suspicions


def _scan_ids(
    item: Input, vocab_size: int, fields: Sequence[FieldSpec], batches: Iterator[Batch]
) -> tuple[list[FieldSpec], list[Problem]]:
    whole = [spec for spec in fields if spec.is_numeric and spec.dtype.kind in "iu"]
    wanted = [spec for spec in whole if spec.tokenizer or spec.name in _TOKEN_FIELDS] or whole
    counts = dict.fromkeys((spec.name for spec in wanted), 0)
    firsts: dict[str, tuple[str, str]] = {}
    for batch in batches if wanted else ():
        for name in counts:
            column = batch.columns[name]
            ids = (column.values if isinstance(column, Ragged) else column).reshape(-1)
            if not ids.size or (int(ids.min()) >= 0 and int(ids.max()) < vocab_size):
                continue
            wrong = (ids < 0) | (ids > ids.dtype.type(min(vocab_size - 1, np.iinfo(ids.dtype).max)))
            counts[name] += int(wrong.sum())
            if name not in firsts:
                index = int(wrong.argmax())
                if isinstance(column, Ragged):
                    row = int(np.searchsorted(column.offsets, index, "right")) - 1
                else:
                    row = index // column[:1].size
                where = f"{item.path}, {batch.locate(row).removeprefix(f'{item.path}, ')}, field {name!r}"
                cause = f"{where}: the id {ids[index]} is outside 0 to {vocab_size - 1:,}"
                firsts[name] = cause, _advice(item, ids[max(0, index // 8 * 8 - 1024) :], vocab_size)
    return wanted, [
        Problem(str(item.path), f"{cause} ({format_count(counts[name], 'id')} in all)", hint)
        for name, (cause, hint) in firsts.items()
    ]


def _advice(item: Input, ids: np.ndarray[Any, Any], vocab_size: int) -> str:
    likely = _likely_dtype(ids[: _SAMPLE_BYTES // ids.itemsize].tobytes(), vocab_size)
    # A few stray ids among good ones also fit a narrower type, but with zeros between.
    if (
        likely is None
        or likely == ids.dtype
        or np.count_nonzero(ids >= min(vocab_size, np.iinfo(ids.dtype).max)) * 2 < len(ids)
    ):
        return "check that the vocabulary's size counts the added tokens, and is of the right tokenizer"
    action = f"read it with --raw-dtype {likely}" if item.format.name == "raw" else "it was written with the wrong type"
    return f"the same bytes are all in range as {likely}: {action}"


def _likely_dtype(sample: bytes, vocab_size: int) -> np.dtype[Any] | None:
    for dtype in map(np.dtype, _CANDIDATES):
        ids = np.frombuffer(sample, dtype, len(sample) // dtype.itemsize)
        if dtype.itemsize == 1 and vocab_size > 256:
            break  # any bytes would do
        enough = min(_FEWEST_TO_TELL, max(2, len(ids) // 2))
        if np.count_nonzero(ids) >= enough and int(ids.min()) >= 0 and int(ids.max()) < vocab_size:
            return dtype
    return None
