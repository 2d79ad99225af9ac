"""What a Dataset holds, by attribute, and so what each worker would get. Nothing is copied to find out."""

from __future__ import annotations

import contextlib
import itertools
import pickle
import sys
from collections import deque
from collections.abc import Collection, Iterator
from multiprocessing.reduction import ForkingPickler
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from .records import Holding, Kind

_SAMPLED = 200  # a longer container is judged from this many of its items
_DEEPEST = 40
_MOST_VISITS = 1_000_000
_CONTAINERS = (list, tuple, set, frozenset, deque, dict)
_ATOMS = (str, bytes, bytearray, int, float, complex, type(None), np.generic)
_BY_NAME = (type, FunctionType, BuiltinFunctionType, ModuleType)


class _Place(NamedTuple):
    """Where an object is, and how many like it it stands for. A `label` marks a library's insides, which go unnamed."""

    attribute: str
    weight: float = 1
    depth: int = 0
    label: str = ""


def holdings(dataset: object, collate: object = None, *, pickled: bool) -> list[Holding]:
    """The largest first. With `pickled`, what `__getstate__` and `__reduce__` hand over; otherwise every attribute."""
    walk = _Walk(pickled)
    walk.visit(dataset, _Place("self"))
    walk.visit(collate, _Place("collate_fn"))
    return sorted(walk.found.values(), key=lambda holding: -holding.size)


def arrays_among(variables: dict[str, Any]) -> list[Holding]:
    """The arrays and tensors in RAM that these variables of a script name directly. Weights are not data."""
    walk, torch = _Walk(pickled=False), sys.modules["torch"]
    for name, value in variables.items():
        if type(value) is np.ndarray or (type(value) is torch.Tensor and not value.requires_grad):
            walk.visit(value, _Place(name))
    return [each for each in walk.found.values() if each.kind in (Kind.BUFFER, Kind.TENSOR)]


class _Walk:
    def __init__(self, pickled: bool) -> None:
        self.pickled = pickled
        self.found: dict[tuple[str, Kind], Holding] = {}
        self._seen: dict[int, object] = {}  # holds temporary objects too, so that their ids are not reused
        self._storages: set[int] = set()

    def visit(self, value: Any, place: _Place) -> None:
        if id(value) in self._seen or place.depth > _DEEPEST or len(self._seen) > _MOST_VISITS:
            return
        self._seen[id(value)] = value
        place = place._replace(depth=place.depth + 1)
        torch = sys.modules.get("torch")
        if isinstance(value, _BY_NAME):
            self._try_to_send(value, place)
        elif isinstance(value, np.ndarray):
            self._visit_array(value, place)
        elif torch and isinstance(value, torch.Tensor):
            self._visit_tensor(value, place)
        elif isinstance(value, pickle.PickleBuffer):
            self._add(Kind.BUFFER, value, memoryview(value).nbytes, place)
        elif isinstance(value, _ATOMS):
            size = sys.getsizeof(value)
            # Counting a reference dirties one page, however long the string is.
            self._add(Kind.BUFFER if size > 2**16 else Kind.OBJECTS, value, size, place)
        elif type(value).__module__.startswith("pandas") and hasattr(value, "index") and hasattr(value, "dtypes"):
            self._visit_frame(value, place._replace(label=place.label or _type_name(value)))
        elif isinstance(value, _CONTAINERS):
            self._visit_items(value, place)
        else:
            self._visit_object(value, place)

    def _add(self, kind: Kind, value: object, size: int, place: _Place) -> None:
        attribute = place.attribute.partition("[*]")[0] if kind == Kind.OBJECTS else place.attribute
        holding = self.found.setdefault((attribute, kind), Holding(attribute, kind, place.label or _type_name(value)))
        holding.size += size * place.weight
        holding.count += place.weight
        holding.address = holding.address or _address(value)

    def _try_to_send(self, value: object, place: _Place) -> None:
        # A lock or a queue raises RuntimeError unless a worker is being started, when it can be sent.
        with contextlib.suppress(RuntimeError):
            try:
                if self.pickled:
                    ForkingPickler.dumps(value)
            except (TypeError, AttributeError, pickle.PicklingError):
                self._add(Kind.UNPICKLABLE, value, 0, place._replace(label=""))

    def _visit_array(self, array: np.ndarray[Any, Any], place: _Place) -> None:
        if array.dtype == object:
            self._add(Kind.OBJECTS, array, array.nbytes, place)
            picks = np.linspace(0, array.size - 1, min(array.size, _SAMPLED), dtype=int)
            self._visit_sample(list(array.flat[picks]), array.size, place)
        elif not (self.pickled and _pickles_as_handle(array)):
            self._add(Kind.MAPPED if _is_mapped(array) else Kind.BUFFER, array, array.nbytes, place)
            self._add(Kind.OBJECTS, array, array.__class__.__basicsize__, place)

    def _visit_frame(self, frame: Any, place: _Place) -> None:
        """pandas keeps its columns in compiled classes, which show no attributes."""
        columns = [column for _, column in frame.items()] if frame.ndim == 2 else [frame]
        for column in (*columns, frame.index):
            if column.dtype == object or getattr(column.dtype, "storage", None) == "python":
                self._visit_array(np.asarray(column, dtype=object), place)
            else:
                self._add(Kind.BUFFER, frame, column.nbytes, place)

    def _visit_tensor(self, tensor: Any, place: _Place) -> None:
        if tensor.device.type != "cpu" or tensor.layout != sys.modules["torch"].strided:
            return
        storage = tensor.untyped_storage()  # a view sends all of it
        if storage.data_ptr() not in self._storages:
            self._storages.add(storage.data_ptr())
            is_view = storage.nbytes() > tensor.nbytes
            size = 0 if storage.is_shared() else storage.nbytes()
            self._add(Kind.TENSOR, tensor, size, place._replace(weight=1) if is_view else place)

    def _visit_items(self, container: Any, place: _Place) -> None:
        self._add(Kind.OBJECTS, container, sys.getsizeof(container), place)
        if isinstance(container, dict) and len(container) <= 16:
            for key, value in container.items():
                self.visit(value, _within(place, f"[{key!r:.40}]"))
            return
        if isinstance(container, list | tuple) and len(container) <= 2:
            for index, value in enumerate(container):
                self.visit(value, _within(place, f"[{index}]"))
            return
        for items in (container, container.values()) if isinstance(container, dict) else (container,):
            self._visit_sample(_spread(items), len(container), place)

    def _visit_sample(self, sample: list[Any], total: int, place: _Place) -> None:
        inside = _within(place, "[*]")._replace(weight=place.weight * total / max(len(sample), 1))
        for item in sample:
            # An object that the sample holds twice is shared by the items, not one of many.
            self.visit(item, inside._replace(weight=place.weight) if _repeats(item, sample) else inside)

    def _visit_object(self, value: object, place: _Place) -> None:
        self._add(Kind.OBJECTS, value, type(value).__basicsize__, place)
        hidden = place._replace(label=place.label or _type_name(value))
        try:
            parts = list(_sent_parts(value) if self.pickled else _attributes(value))
        except Exception:
            # Pickle may know it by a registered function, as it does a compiled pattern or a pipe.
            self._try_to_send(value, place)
            return
        is_dataset = place.depth == 1 or any(base.__name__ == "Dataset" for base in type(value).__mro__)
        for name, part in parts:
            is_named = name and (is_dataset or not name.startswith("_"))
            self.visit(part, _within(place, f".{name}") if is_named else hidden)


def _address(value: Any) -> int:
    if isinstance(value, np.ndarray):
        return int(value.__array_interface__["data"][0])
    return int(value.untyped_storage().data_ptr()) if hasattr(type(value), "untyped_storage") else id(value)


def _within(place: _Place, step: str) -> _Place:
    return place if place.label else place._replace(attribute=place.attribute + step)


def _repeats(item: object, sample: list[Any]) -> bool:
    return len(sample) == _SAMPLED and sum(item is other for other in sample) > 1


def _spread(items: Collection[Any]) -> list[Any]:
    if isinstance(items, list | tuple) and len(items) > _SAMPLED:
        return [items[index * len(items) // _SAMPLED] for index in range(_SAMPLED)]
    return list(itertools.islice(items, _SAMPLED))


def _attributes(value: object) -> Iterator[tuple[str, object]]:
    yield from getattr(value, "__dict__", {}).items()
    for base in type(value).__mro__:
        yield from ((name, getattr(value, name, None)) for name in vars(base).get("__slots__", ()))


def _sent_parts(value: object) -> Iterator[tuple[str, object]]:
    # Protocol 5 lends buffers instead of copying them.
    recipe = value.__reduce_ex__(5)
    if isinstance(recipe, str):
        return
    _, arguments, state, *_ = (*recipe, None)
    yield from (("", argument) for argument in arguments)
    for part in state if isinstance(state, tuple) else (state,):
        if isinstance(part, dict):
            yield from ((str(name), item) for name, item in part.items())
        else:
            yield "", part


def _pickles_as_handle(array: np.ndarray[Any, Any]) -> bool:
    """Whether this subclass of the user's, or of ours, sends less than its data. A small corner of it tells."""
    if type(array).__module__.partition(".")[0] == "numpy" or array.nbytes < 2**16:
        return False
    corner = array
    while corner.nbytes > 2**17 and max(corner.shape) > 1:
        axis = int(np.argmax(corner.shape))
        corner = corner[(slice(None),) * axis + (slice(corner.shape[axis] // 2),)]
    return len(ForkingPickler.dumps(corner)) < corner.nbytes


def _is_mapped(array: Any) -> bool:
    while array is not None and type(array).__name__ != "mmap":
        array = array.obj if isinstance(array, memoryview) else getattr(array, "base", None)
    return array is not None


def _type_name(value: object) -> str:
    library = type(value).__module__.partition(".")[0]
    prefix = {"numpy": "np.", "torch": "torch.", "pandas": "pd.", "h5py": "h5py."}.get(library, "")
    return prefix + type(value).__name__
