"""Turning the objects that Python code yields into samples, which hold arrays, text and bytes by field."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mmaptool.errors import InputError
from mmaptool.inputs.reader import Pending, Sample
from mmaptool.schema.assembly import EMPTY_LIST, JsonList
from mmaptool.schema.rows import Value
from mmaptool.units import bfloat16

_INT64 = np.dtype(np.int64)
EXACT_IN_FLOAT64 = 2**53
_HINT = "a sample is an array, tensor, number, list of numbers or of str, str or bytes, or a dict of those"


def iterate_samples(samples: object, where: str) -> Iterator[object]:
    """Return an iterator over the user's samples.

    Raise InputError for a dict, a string or a DataFrame, whose iteration would give keys, characters or columns.
    """
    if isinstance(samples, Mapping | str | bytes):
        hint = (
            "give a list or generator of them; a dict of columns is `(dict(zip(d, row)) for row in zip(*d.values()))`"
        )
        raise InputError(f"{where}: expected an iterable of samples, found one {type(samples).__name__}", hint)
    if type(samples).__name__.endswith("DataFrame") or hasattr(samples, "itercolumns"):  # pandas, polars or Arrow
        cause = f"{where}: expected an iterable of samples, found a {type(samples).__name__}, which gives its columns"
        raise InputError(cause, 'give its rows as dicts, as with to_dict("records"), or convert it from Parquet')
    if not isinstance(samples, Iterable) and not hasattr(samples, "__getitem__"):
        raise InputError(f"{where}: expected an iterable of samples, found {type(samples).__name__}", _HINT)
    if not isinstance(samples, Iterable) and hasattr(samples, "__len__"):
        # A map-style Dataset need not raise IndexError past its end.
        return map(samples.__getitem__, range(len(samples)))
    return iter(samples)


def as_sample(item: Any, where: str) -> Sample:
    """Return an object as a sample. Its values are copied, since a generator may fill the same buffer again."""
    item = as_dict(item)
    damage = key_error(item, where)
    return Sample(
        where, 0, {} if damage else {name: as_member(value, name, where) for name, value in item.items()}, damage
    )


def as_dict(item: Any) -> dict[Any, Any]:
    """Return a sample's values by their fields, in a new dict. A bare value is the field `text` or `data`."""
    if isinstance(item, tuple) and hasattr(item, "_asdict"):
        item = item._asdict()
    return dict(item.items()) if isinstance(item, Mapping) else {"text" if isinstance(item, str) else "data": item}


def key_error(item: Mapping[Any, Any], where: str) -> InputError | None:
    """Return the error for a sample that has no keys, or one that cannot name a field. Otherwise return None."""
    if item and all(isinstance(name, str) and name for name in item):
        return None
    return InputError(f"{where}: expected the names of fields, found the keys {list(item)}", "use strings as keys")


def as_member(value: object, name: str, where: str) -> Value | Pending:
    """Return a value as a sample's member. One that cannot be stored raises only if its field is kept."""
    try:
        return _as_value(value)
    except (ValueError, TypeError, OverflowError) as error:
        return Pending.refused(InputError(f"{where}, field {name!r}: {error}", _HINT))


def _as_value(value: Any) -> Value:
    """Return a copy of a value as text, bytes or an array. Raise TypeError or ValueError if that would lose data."""
    if isinstance(value, str):
        if not value.isascii():
            value.encode()  # refuses a lone surrogate while the sample can still be named
        return value
    if isinstance(value, bytes | bytearray):
        return bytes(value)
    if isinstance(value, list | tuple):
        is_of_strings = value and isinstance(value[0], str) and all(isinstance(item, str) for item in value)
        return JsonList(_as_value(json.dumps(value, ensure_ascii=False))) if is_of_strings else _from_list(value)
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        tensor = value.detach().cpu()
        if tensor.dtype == torch.bfloat16:
            return np.array(tensor.view(torch.int16).numpy()).view(bfloat16())
        value = tensor.numpy(force=True)
    if hasattr(value, "mask") and np.ma.is_masked(value):
        raise ValueError("it has masked values, and the mask would be lost: call .filled() first")
    # np.array(copy=True) warns about objects whose __array__ predates numpy 2.
    array = np.asarray(value).copy()
    if array.dtype.hasobject:
        if array.ndim:
            raise TypeError("an array of objects cannot be stored")
        found = "an integer of more than 64 bits" if isinstance(value, int) else type(value).__name__
        raise TypeError(f"{found} cannot be stored")
    return _with_numpy_dtype(array)


def _with_numpy_dtype(array: NDArray[Any]) -> NDArray[Any]:
    """Return the array with a dtype that can be stored. Of other libraries' dtypes, only bfloat16 can be."""
    if array.dtype.type.__module__ == "numpy":
        return array
    if array.dtype.name != "bfloat16":
        raise TypeError(f"{array.dtype} is not one of numpy's own types")
    return array.view(bfloat16())


def _from_list(items: list[Any] | tuple[Any, ...]) -> NDArray[Any]:
    """Turn a sample's list of numbers, or of such lists, into an array to store.

    Raise if an integer would be rounded.
    """
    if not items:
        return EMPTY_LIST
    try:
        array = np.array(items)
    except ValueError:
        raise ValueError(
            f"the items of a {type(items).__name__} differ in shape: give each a name, in a dict"
        ) from None
    if array.dtype is _INT64:
        return array
    if array.dtype.kind in "OSU":
        raise TypeError(f"a {type(items).__name__} can hold only numbers of up to 64 bits")
    if array.dtype == np.float64 and (np.abs(array) >= EXACT_IN_FLOAT64).any():
        return _with_exact_integers(np.array(items, object), array)
    return _with_numpy_dtype(array)


def _with_exact_integers(given: NDArray[Any], floats: NDArray[Any]) -> NDArray[Any]:
    """Return a list's numbers as uint64, or as `floats` if those are exact. Otherwise raise ValueError.

    numpy silently rounds large integers when a list also has floats, or spans both int64 and uint64.
    """
    if all(isinstance(item, int | np.integer) and item >= 0 for item in given.flat):
        return given.astype(np.uint64)
    for item in given.flat:
        if isinstance(item, int | np.integer) and int(item) != float(item):
            raise ValueError(f"{item} cannot be held exactly by float64, which the rest of the list needs")
    return floats
