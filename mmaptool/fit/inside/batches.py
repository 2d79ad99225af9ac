"""A batch as it travels from a worker: its size, whether it can be pinned, and a way round the /dev/shm in question."""

from __future__ import annotations

import ctypes
import io
import mmap
import pickle
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import torch

_PIECE = 2**16  # small enough to leave the receiver's allocator as it was
_DEEPEST = 8
_made_shared: weakref.WeakValueDictionary[int, mmap.mmap] = weakref.WeakValueDictionary()  # by address


def is_strided(leaf: object) -> bool:
    return isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided and not leaf.is_nested


def new_shared(size: int, *, device: object = None) -> Any:
    """In place of torch's allocation in /dev/shm: a mapping as that is, which malloc knows nothing of."""
    if not size:
        return torch.UntypedStorage(0)
    storage = _storage(block := mmap.mmap(-1, size))
    _made_shared[storage.data_ptr()] = block
    return storage


def _storage(block: mmap.mmap) -> Any:
    return torch.frombuffer(block, dtype=torch.uint8).untyped_storage()


class Contents(pickle.Pickler):
    """Takes a batch apart as a worker's queue does: each tensor's whole storage once, and a pickle of the rest."""

    def __init__(self, batch: object, *, keep: bool = False) -> None:
        self.storages: list[Any] = []
        self._places: dict[int, int] = {}
        self.rest: Any = io.BytesIO() if keep else _Counter()
        super().__init__(self.rest, protocol=5)
        self.dump(batch)
        self.clear_memo()
        self.parts = [storage.nbytes() for storage in self.storages]
        self.piped: int = self.rest.tell()

    @property
    def made_shared(self) -> int:
        """What torch's own collate_fn made in shared memory. Any other makes it privately, and sending it is a copy."""
        return sum(each.nbytes() for each in self.storages if each.data_ptr() in _made_shared)

    def persistent_id(self, value: Any) -> Any:
        if not is_strided(value) or value.is_quantized:
            return None
        place = None
        if value.device.type == "cpu" and (storage := value.untyped_storage()).nbytes():
            place = self._places.setdefault(storage.data_ptr(), len(self.storages))
            self.storages += [storage] * (place == len(self.storages))
        layout = (value.storage_offset(), tuple(value.shape), value.stride())
        return place, type(value), value.dtype, str(value.device), value.requires_grad, layout

    def pieces(self) -> Iterator[memoryview]:
        blocks = [(ctypes.c_char * each.nbytes()).from_address(each.data_ptr()) for each in self.storages]
        for view in (self.rest.getbuffer(), *(memoryview(block).cast("B") for block in blocks)):
            yield from (view[start : start + _PIECE] for start in range(0, len(view), _PIECE))


class _Counter:
    count = 0

    def write(self, data: Any) -> None:
        self.count += memoryview(data).nbytes

    def tell(self) -> int:
        return self.count


class Parcel:
    """A batch as the training process receives it. Shared mappings keep it out of that process's private memory."""

    def __init__(self, piped: int, parts: list[int], pieces: Iterator[Any]) -> None:
        self.blocks = [mmap.mmap(-1, size) for size in (piped, *parts)]
        self.size = piped + sum(parts)
        for block in self.blocks:
            while block.tell() < len(block):
                block.write(next(pieces))

    def copy(self) -> Parcel:
        return Parcel(len(self.blocks[0]), [len(block) for block in self.blocks[1:]], iter(self.blocks))

    def unpack(self, alive: weakref.WeakSet[mmap.mmap]) -> Any:
        """Each tensor's block stays in `alive` for as long as the script keeps the tensor."""
        alive.update(self.blocks[1:])
        self.blocks[0].seek(0)
        return _Unpacker(self.blocks[0], [_storage(block) for block in self.blocks[1:]]).load()


class _Unpacker(pickle.Unpickler):
    def __init__(self, rest: Any, storages: list[Any]) -> None:
        super().__init__(rest)
        self._storages = storages

    def persistent_load(self, described: Any) -> Any:
        place, kind, dtype, device, requires_grad, layout = described
        if place is None:
            tensor = torch.zeros(layout[1], dtype=dtype, device=device)
        else:
            tensor = torch.empty(0, dtype=dtype, device="cpu").set_(self._storages[place], *layout)
        return (tensor if kind is torch.Tensor else tensor.as_subclass(kind)).requires_grad_(requires_grad)


def flaws(value: Any, root: str) -> Iterator[tuple[str, list[str]]]:
    """What stands in the way of pinning, with the name of the part at fault and a detail."""
    for name, leaf in _leaves(value, root):
        if not isinstance(leaf, torch.Tensor):
            yield f"{root} numpy", [name, ""]
        elif leaf.device.type != "cpu":
            yield f"{root} device", [name, str(leaf.device)]
        elif is_strided(leaf) and leaf.numel() and _overlaps(leaf):
            yield f"{root} overlap", [name, f"strides {leaf.stride()}"]


def is_made_by_torch(sample: Any) -> bool:
    """Whether most of its bytes were allocated by torch, which aligns them, and not by numpy."""
    leaves = [leaf for _, leaf in _leaves(sample, "") if is_strided(leaf) or not isinstance(leaf, torch.Tensor)]
    largest = max(leaves, key=lambda leaf: leaf.nbytes, default=None)
    return isinstance(largest, torch.Tensor) and largest.untyped_storage().resizable()


def _overlaps(tensor: Any) -> bool:
    """The test that ATen's has_internal_overlap makes."""
    return any(size > 1 and not stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def _leaves(value: Any, name: str, depth: int = 0) -> Iterator[tuple[str, Any]]:
    """What the DataLoader's pinning reaches: through mappings, sequences and objects that pin themselves."""
    if isinstance(value, torch.Tensor) or type(value).__name__ in ("ndarray", "memmap"):
        yield name, value
    elif depth < _DEEPEST:
        parts: list[tuple[str, Any]] = []
        if isinstance(value, Mapping):
            parts = [(f"[{key!r:.40}]", part) for key, part in value.items()]
        elif isinstance(value, list | tuple):
            parts = [(f"[{index}]", part) for index, part in enumerate(value[:256])]
        elif hasattr(value, "pin_memory"):
            parts = [(f".{key}", part) for key, part in getattr(value, "__dict__", {}).items()]
        for suffix, part in parts:
            yield from _leaves(part, name + suffix, depth + 1)
