"""PyTorch: a DataLoader that gathers whole batches, and tensors that are shared without a copy."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from numpy.typing import ArrayLike, NDArray

from mmaptool.cures.launching import raise_open_files
from mmaptool.errors import MissingExtraError, UsageError, require

if TYPE_CHECKING:
    import torch
else:
    torch = require("torch", extra="torch", purpose="mmaptool.torch")

from mmaptool.machine.limits.checks import refusal
from mmaptool.machine.limits.room import shm_shortage
from mmaptool.machine.shm.arrays import SharedBlock, taking
from mmaptool.reading.buckets import BudgetSchedule
from mmaptool.reading.dataset import Dataset
from mmaptool.reading.field import Field
from mmaptool.reading.order import Schedule, Shuffle, whole_number
from mmaptool.reading.weights import WeightedSchedule
from mmaptool.torch.loading import CollateAndTransform, DeviceLoader, ResumableLoader, already_collated
from mmaptool.torch.sampler import EpochSampler
from mmaptool.torch.tensors import Pad, TensorRows
from mmaptool.units import format_dtype, format_size, parse_dtype, parse_shape

__all__ = ["decode_images", "loader", "shared_tensor"]


def loader(
    dataset: Dataset | Field,
    batch_size: int = 1,
    shuffle: Shuffle | None = None,
    *,
    seed: int | None = None,
    pad: Pad = None,
    device: torch.device | str | int | None = None,
    transform: Callable[[Any], Any] | None = None,
    max_tokens: int | None = None,
    attention_mask: bool = False,
    weights: str | Field | ArrayLike | None = None,
    rank: int | None = None,
    world_size: int | None = None,
    **options: Any,
) -> ResumableLoader:
    """Return a DataLoader of dense CPU tensors: a dict of them for a dataset, and one for a field or windows.

    Each pass is shuffled anew in constant memory, or drawn by `weights`, which are an array or a field's name. It is
    divided among the ranks of `torch.distributed`, or as `rank` and `world_size` say. Ragged rows come as a list, or as
    one tensor filled out with `pad`, which may be a dict by field, and which `attention_mask` marks. `max_tokens`
    batches rows of like length, up to that many padded tokens. `transform` gets and returns each batch, in the worker.
    `device` moves each batch there ahead of its use. The other keywords are DataLoader's. `state_dict` and
    `load_state_dict` resume.
    """
    if not isinstance(dataset, Dataset | Field):
        raise UsageError(f"expected a dataset, a field or windows, found {type(dataset).__name__}", "see mmaptool.open")
    if transform is not None and not callable(transform):
        raise UsageError(f"transform must be a function of a batch, not {type(transform).__name__}")
    _check_numpy()
    if seed is None:
        seed = options["generator"].initial_seed() if options.get("generator") else 0
    drop_last, collate = options.pop("drop_last", False), options.get("collate_fn")
    schedule = Schedule(dataset._own_storage(), batch_size, shuffle or False, seed, drop_last=drop_last)
    rows = TensorRows(
        dataset, pad, attention_mask=attention_mask, collated=collate is None, transformed=bool(transform)
    )
    if transform:
        options["collate_fn"] = CollateAndTransform(collate, transform)
    else:
        options["collate_fn"] = collate or already_collated
    target = None if device is None else torch.device(device)
    options.setdefault("pin_memory", target is not None and target.type == "cuda")
    if options.get("sampler") is None and options.get("batch_sampler") is None:
        if weights is not None:
            _refuse_beside("weights", max_tokens=max_tokens)
            schedule = WeightedSchedule.of(schedule, _weights_of(dataset, weights))
        if max_tokens is not None:
            schedule = BudgetSchedule.of(schedule, max_tokens)
        sampler = EpochSampler(schedule, _group(rank, world_size), tells_epoch=bool(rows.encoded))
        if sampler.group:
            sampler.upcoming()  # This refuses a group that cannot share the rows, before the first pass.
        rows.on_epoch = sampler.set_epoch
        options.pop("in_order", None)  # A place in the epoch is a count of batches, so they must come in order.
        made: DeviceLoader = ResumableLoader(rows, **{**options, "batch_sampler": sampler})
        # Training code reads these, and a DataLoader blanks and locks them when it is given a batch sampler.
        vars(made).update(batch_size=None if max_tokens else batch_size, drop_last=drop_last, sampler=sampler)
    else:
        _refuse_beside("a sampler", max_tokens=max_tokens, weights=weights, rank=rank, world_size=world_size)
        made = DeviceLoader(rows, batch_size, bool(shuffle), drop_last=drop_last, **options)
    made.device = target
    if made.num_workers:
        raise_open_files()
    return cast(ResumableLoader, made)


def _refuse_beside(chooser: str, **others: object) -> None:
    """Raise if any of these keywords was given, since `chooser` already decides which rows make a batch."""
    for name, value in others.items():
        if value is not None:
            raise UsageError(f"{name} chooses the rows of each batch, and so does {chooser}", "leave one of them out")


def _weights_of(dataset: Dataset | Field, weights: Any) -> Field | NDArray[Any]:
    """Return the field or the array that the `weights` argument stands for, without a copy where that is possible."""
    if isinstance(weights, str):
        if isinstance(dataset, Field):
            raise UsageError(
                f"weights names {weights!r}, but the loader reads a single field",
                f"give the field of weights itself, as in weights=ds[{weights!r}]",
            )
        return dataset.select(weights)[weights]  # type: ignore[no-any-return]
    if isinstance(weights, torch.Tensor):
        return (weights.float() if weights.dtype == torch.bfloat16 else weights).numpy(force=True)
    return weights if isinstance(weights, Field) else np.asarray(weights)


def _group(rank: int | None, world_size: int | None) -> tuple[int, int] | None:
    """Return this process's place in the data-parallel group and that group's size, if the user gave them."""
    if rank is None and world_size is None:
        return None
    if rank is None or world_size is None:
        raise UsageError("only one of rank and world_size is given", "give both, or leave both to torch.distributed")
    return whole_number("rank", rank, 0), whole_number("world_size", world_size, 1)


def decode_images(size: int, *, augment: bool = False) -> Callable[[Any], Any]:
    """Return a transform that turns each field of encoded images into a uint8 tensor of batch × 3 × size × size.

    It equals torchvision's `Resize(size)` and `CenterCrop(size)`. With `augment` it is `RandomResizedCrop(size)` and
    `RandomHorizontalFlip()`, seeded by the loader's seed, the epoch and the row. It decodes on threads.
    A row's masks get the same crop and flip, and come as batch × size × size.
    """
    for module in ("PIL.Image", "simplejpeg"):
        require(module, extra="images", purpose="decode_images")
    from mmaptool.torch.images import ImageDecoder

    return ImageDecoder(whole_number("size", size, 1), bool(augment))


def _check_numpy() -> None:
    """Raise if torch cannot take this numpy's arrays, as releases before 2.3 cannot take those of numpy 2."""
    try:
        torch.from_numpy(np.zeros(1))
    except RuntimeError as error:
        raise MissingExtraError(
            f"torch {torch.__version__} does not work with numpy {np.__version__}: {error}",
            'pip install "numpy<2", or a newer torch',
        ) from error


def shared_tensor(shape: str | int | Iterable[int], dtype: torch.dtype | str | None = None) -> torch.Tensor:
    """Return a tensor of zeros that is made in shared memory, where `share_memory_()` would need room for it twice.

    It and its views reach workers without a copy. What cannot fit raises `MmaptoolError` with the limit.
    """
    dimensions, item = parse_shape(shape), _torch_dtype(dtype)
    size = math.prod(dimensions) * item.itemsize
    if not size:
        return torch.zeros(dimensions, dtype=item)
    return torch.empty(0, dtype=item, device="cpu").set_(_shared_storage(size)).resize_(dimensions)


def _torch_dtype(dtype: torch.dtype | str | None) -> torch.dtype:
    """Return the torch dtype for `shared_tensor`'s argument: a dtype, a name such as "bf16", or None."""
    if dtype is None or isinstance(dtype, torch.dtype):
        return dtype or torch.get_default_dtype()
    found = getattr(torch, format_dtype(parse_dtype(dtype)), None)
    if not isinstance(found, torch.dtype):
        raise UsageError(f"torch has no dtype {dtype!r}", "use one like torch.float32")
    return found


def _shared_storage(size: int) -> Any:
    """Allocate a shared torch storage of `size` bytes, or raise NoRoomError.

    torch sends only its own kinds of shared storage without a copy, so this makes the calls of its own pickler.
    """
    storage: Any = torch.UntypedStorage
    if sys.platform == "linux":
        from mmaptool.machine.shm.sections import Memfd

        if torch.multiprocessing.get_sharing_strategy() == "file_descriptor":
            with open(cast(Memfd, SharedBlock.allocate(size).section).duplicate(), "rb", buffering=0) as file:
                return storage._new_shared_fd_cpu(file.fileno(), size)  # the block's own mapping is gone by now
        found = shm_shortage(size)
        if found:
            instead = "leave torch's sharing strategy at file_descriptor, under which a shared_tensor does not use it"
            raise refusal(f"{format_size(size)} of shared memory", found, instead)
    with taking(size) as check_room:
        check_room(size)
        return storage._new_shared(size)
