"""The reading of batches as dense CPU tensors."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from mmaptool.errors import UsageError
from mmaptool.reading import Indices
from mmaptool.reading.dataset import Dataset
from mmaptool.reading.decoding import read
from mmaptool.reading.field import Field
from mmaptool.reading.meanings import IGNORED, holds_tokens, marks_tokens
from mmaptool.reading.readers import pad_rows
from mmaptool.reading.rows import choose_rows, unbind
from mmaptool.reading.sizing import tensor_dtype
from mmaptool.torch.provenance import BytesRows
from mmaptool.units import bfloat16

_BFLOAT16 = bfloat16()
_INT64 = np.dtype(np.int64)
_SAMPLED_ROWS, _SAMPLED_BYTES = 16, 64  # These are enough to tell what kind of file a bytes field holds.


Pad: TypeAlias = float | Mapping[str, float] | None


class TensorRows(torch.utils.data.Dataset[Any]):
    """TensorRows is the torch Dataset that the loader reads.

    With `collated`, `__getitems__` returns the finished batch, and not a list of samples.
    """

    def __init__(
        self, source: Dataset | Field, pad: Pad, *, attention_mask: bool, collated: bool, transformed: bool
    ) -> None:
        """Prepare to read a dataset's fields as tensors for a DataLoader, and settle what each is padded with.

        `pad` is one value, or a dict by field. With `collated`, a batch is returned whole and not as samples.
        """
        self._only = source.name if isinstance(source, Field) and not attention_mask else None
        self._rows = len(source)
        self._collated = collated
        fields = source.fields if isinstance(source, Dataset) else {source.name: source}
        if pad is None:
            pad = {}
        elif not isinstance(pad, Mapping):
            pad = _pads_by_field(pad, fields)
        unknown = [name for name in pad if name not in fields]
        if unknown:
            raise UsageError(f"pad names {unknown[0]!r}, which is no field", f"the fields are {', '.join(fields)}")
        self._columns = {name: _Column(field, pad.get(name)) for name, field in fields.items()}
        padded = [name for name, column in self._columns.items() if column.is_padded]
        self._masks = _name_masks(padded, fields) if attention_mask else {}
        # These are the fields that a transform might decode.
        self.encoded = [name for name, field in fields.items() if transformed and field.kind == "bytes"]
        self.on_epoch: Callable[[int], None] | None = None

    def set_epoch(self, epoch: int) -> None:
        """Pass the epoch on to the sampler. Accelerate tells the dataset, as its own wrappers hide the sampler."""
        if self.on_epoch:
            self.on_epoch(epoch)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "on_epoch": None}  # workers have no use for the sampler

    def __len__(self) -> int:
        return self._rows

    def __getitem__(self, index: int) -> Any:
        return unbind(self._batch([index]))[0]

    def __getitems__(self, indices: Sequence[int] | Indices) -> Any:
        return self._batch(indices) if self._collated else unbind(self._batch(indices))

    def _batch(self, indices: Sequence[int] | Indices) -> Any:
        """Read these rows as one batch, with one read for each field, which is much quicker than row by row."""
        if sys.platform == "linux" and torch.utils.data.get_worker_info():
            _cure_worker()  # Here, and not in worker_init_fn, which Lightning sets only if it is free.
        rows = np.asarray(choose_rows(indices, self._rows))
        batch = {name: column.read(rows) for name, column in self._columns.items()}
        for name in self.encoded:
            batch[name] = marked = BytesRows(batch[name])
            marked.name, marked.numbers, marked.first_rows = name, rows.tolist(), self._columns[name].first_rows
            marked.epoch_seed = getattr(indices, "epoch_seed", None)
        for name, mask in self._masks.items():
            batch[mask] = self._columns[name].attention_mask(rows)
        return batch if self._only is None else batch[self._only]


@functools.cache
def _cure_worker() -> None:
    """Make this worker's batches avoid /dev/shm, and keep its heap from growing."""
    from mmaptool.cures.site.torch_cures import cure_torch

    cure_torch()


def _pads_by_field(pad: float, fields: Mapping[str, Field]) -> dict[str, float]:
    """Return each field's padding value when the user gave one number for all, such as the pad token's id.

    Masks get 0 and a language model's labels get the ignored index, so that padding adds nothing to the loss.
    """
    pads = {name: 0 if marks_tokens(name) else pad for name in fields}
    return pads | dict.fromkeys(_labels_of_tokens(fields), IGNORED)


def _labels_of_tokens(fields: Mapping[str, Field]) -> list[str]:
    """Return the fields that are a language model's labels: `labels`, or `chosen_labels` beside `chosen_input_ids`."""
    has_tokens = len(fields) > 1 and any(holds_tokens(each._reader.spec) for each in fields.values())
    return [
        name
        for name in fields
        if (name == "labels" and has_tokens)
        or (name.endswith("labels") and name.removesuffix("labels") + "input_ids" in fields)
    ]


def _name_masks(padded: Sequence[str], fields: Mapping[str, Field]) -> dict[str, str]:
    """Return the name of the attention mask of each padded field that is a model's input.

    Loss masks, token types and labels only accompany such a field, so they get no mask of their own.
    """
    inputs = [name for name in padded if not marks_tokens(name)]
    labels = _labels_of_tokens({name: fields[name] for name in inputs})
    inputs = [name for name in inputs if name not in labels]
    if not inputs:
        raise UsageError(
            "attention_mask marks the padding in a batch, and no field is padded",
            "give pad= for a field whose rows vary in length, or leave out attention_mask",
        )
    masks = {name: "attention_mask" if len(inputs) == 1 else f"{name}.attention_mask" for name in inputs}
    for mask in masks.values():
        if mask in fields:
            raise UsageError(
                f"the dataset already has a field named {mask!r}",
                "leave out attention_mask=True to use that field, or leave the field out with select()",
            )
    return masks


class _Column:
    """A _Column reads one field's part of each batch."""

    def __init__(self, field: Field, pad: float | None) -> None:
        self._field = field
        self._dtype = tensor_dtype(field._reader.spec, windows=field._reader.holds_windows)
        self._pad = _check_pad(pad, field.name, self._dtype) if field.kind == "ragged" else None
        self._is_audio = field._storage.holds_recordings(field.name)
        self._first_rows: list[bytes] = []

    @property
    def is_padded(self) -> bool:
        return self._pad is not None

    def first_rows(self) -> list[bytes]:
        """Return the first bytes of each of a bytes field's first rows, which are read only once."""
        if not self._first_rows:
            rows = self._field._reader.run(0, min(_SAMPLED_ROWS, len(self._field)))
            self._first_rows = [row[:_SAMPLED_BYTES].tobytes() for row in rows]
        return self._first_rows

    def attention_mask(self, rows: Indices) -> torch.Tensor:
        """Return 1 for each step of these rows and 0 for their padding, by length, since a real token may equal it."""
        lengths = self._field._reader.row_shapes(rows)[:, :1]
        return torch.from_numpy((np.arange(lengths.max()) < lengths).astype(_INT64))

    def read(self, rows: Indices) -> Any:
        """Read one field of a batch as a tensor. Unpadded ragged rows, text and bytes cannot be one, and are a list."""
        reader = self._field._reader
        if reader.spec.kind in ("text", "bytes"):
            return read(reader, rows)
        if self._pad is not None and not self._is_audio:
            return _tensor(reader.take_padded(rows, self._pad, self._dtype))
        stored = reader.take(rows)
        if not isinstance(stored, list):
            return _tensor(stored.astype(self._dtype, copy=False))
        if self._pad is None:
            return self._tensor_list(stored)
        return _tensor(pad_rows(_with_like_channels(stored, self._field.name), self._pad, self._dtype))

    def _tensor_list(self, rows: Sequence[NDArray[Any]]) -> list[Any]:
        """Return ragged rows as views of one tensor, so that a worker sends them under a single descriptor."""
        flat = _tensor(np.concatenate([row.ravel() for row in rows], dtype=self._dtype, casting="unsafe"))
        if not isinstance(flat, torch.Tensor):
            return [_tensor(row.copy()) for row in rows]
        parts = flat.split([row.size for row in rows])
        if rows[0].ndim == 1:
            return list(parts)
        return [part.view(row.shape) for part, row in zip(parts, rows, strict=True)]


def _with_like_channels(clips: Sequence[NDArray[Any]], name: str) -> list[NDArray[Any]]:
    """Copy mono recordings to as many channels as the others in the batch have, so that all can be padded together.

    Padding the missing channel instead would leave one side silent.
    """
    most = max(clip.shape[1] for clip in clips)
    for clip in clips:
        if clip.shape[1] not in (1, most):
            raise UsageError(
                f"a batch of {name!r} has recordings of {clip.shape[1]} and of {most} channels, which pad cannot join",
                "leave out pad, and mix the channels down in a transform",
            )
    return [np.broadcast_to(clip, (len(clip), most)) for clip in clips]


def _check_pad(pad: float | None, name: str, dtype: np.dtype[Any]) -> Any:
    """Return the padding value in the field's dtype, or raise if it would change, as -1 would in unsigned integers."""
    if pad is None:
        return None
    if dtype == _BFLOAT16:
        return torch.tensor([pad], dtype=torch.bfloat16).view(torch.int16).numpy().view(_BFLOAT16)[0]
    with np.errstate(all="ignore"):
        value = np.array(pad).astype(dtype)
    if dtype.kind in "biu" and value.item() != pad:
        raise UsageError(
            f"pad={pad!r} cannot be held by {name!r}, which is {dtype}", "give each field its own: pad={...}"
        )
    return value


def _tensor(array: NDArray[Any]) -> Any:
    """Turn an array into what a batch holds: a tensor, without a copy, wherever torch has such a dtype.

    Dates become int64, structured records a dict of tensors, and strings a list.
    """
    if array.dtype.kind in "biufc":
        return torch.from_numpy(array)
    if array.dtype == _BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    if array.dtype.names:
        return {name: _tensor(array[name].copy()) for name in array.dtype.names}
    return torch.from_numpy(array.view(_INT64)) if array.dtype.kind in "mM" else array.tolist()
