"""The attributes by which NetCDF and the CF conventions give stored numbers another meaning.

They are applied as xarray applies them, and in its order: `_Unsigned`, then `_FillValue` and `missing_value`, then
`scale_factor` and `add_offset`, then `units` such as "days since 2000-01-01".
"""

from __future__ import annotations

import functools
import math
import re
import warnings
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mmaptool.errors import InputError
from mmaptool.files import fs
from mmaptool.inputs.arrays.hdf5_members import text_attribute
from mmaptool.inputs.arrays.reader import Member, Recoded
from mmaptool.schema.cast import LossError, cast
from mmaptool.store.extents import Segment

_BARE_DIMENSION = "This is a netCDF dimension but not a netCDF variable"
_UNWRITTEN = 9.969209968386869e36  # what NetCDF reads for a float that was never written
_TIME = re.compile(
    r"\s*(?P<unit>[a-z]+?)s?\s+since\s+(\d{1,4})-(\d\d?)-(\d\d?)(?:[ T]+(\d\d?)(?::(\d\d?)(?::(\d\d?(?:\.\d*)?))?)?)?"
    r"\s*(?:Z|UTC|(?P<hours>[-+]\d\d?)(?::?(?P<minutes>\d\d))?)?\s*",
    re.IGNORECASE,
)
_NANOSECONDS = {"nanosecond": 1, "microsecond": 10**3, "millisecond": 10**6, "second": 10**9, "sec": 10**9}
_NANOSECONDS |= {"minute": 60 * 10**9, "min": 60 * 10**9, "hour": 3600 * 10**9, "day": 86400 * 10**9}
_FIRST_GREGORIAN_DAY = datetime(1582, 10, 15)  # before it, the standard calendar is the Julian one
_NOT_A_TIME = np.iinfo(np.int64).min


@dataclass(frozen=True)
class _Meaning:
    where: str
    stored: np.dtype[Any]  # with the sign that `_Unsigned` gives it
    fills: tuple[Any, ...]
    scale: np.number[Any] | None
    offset: np.number[Any] | None
    valid: tuple[Any, Any] | None
    epoch: tuple[np.datetime64, int] | None  # and how many of its own units a stored 1 is

    @property
    def is_packed(self) -> bool:
        return self.scale not in (None, 1) or self.offset not in (None, 0)

    @property
    def numbers(self) -> np.dtype[Any]:
        """The type of the values, with room for NaN and for any unpacking."""
        is_narrow = self.stored.itemsize <= (4 if self.stored.kind == "f" else 2)
        if self.is_packed:
            is_narrow &= all(each is None or each.dtype == np.float32 for each in (self.scale, self.offset))
            is_narrow &= self.scale is not None
        elif self.stored.kind == "f" or not self.fills:
            return self.stored
        return np.dtype(np.float32 if is_narrow else np.float64)

    def gaps(self, values: NDArray[Any]) -> NDArray[np.bool_]:
        return np.isin(values.view(self.stored), np.array(self.fills, self.stored))

    def decode(self, values: NDArray[Any]) -> NDArray[Any]:
        values, gaps = values.view(self.stored), self.gaps(values)
        if self.valid and (((values < self.valid[0]) | (values > self.valid[1])) & ~gaps).any():
            warnings.warn(f"{self.where} has values outside its valid range, which are kept", stacklevel=1)
        values = np.where(gaps, self.stored.type(0), values) if gaps.any() else values
        if not self.epoch or self.is_packed:
            try:
                values = cast(values, self.numbers)
            except LossError as loss:
                raise InputError(f"{self.where}: {loss}, which its gaps or scale need", "use --reader") from None
        if self.is_packed:
            values = values.astype(self.numbers)
            values *= 1 if self.scale is None else self.scale
            values += 0 if self.offset is None else self.offset
        if self.epoch:
            return self._times(values, gaps, *self.epoch)
        return np.where(gaps, self.numbers.type(np.nan), values) if gaps.any() else values

    def _times(self, counts: NDArray[Any], gaps: NDArray[np.bool_], epoch: np.datetime64, step: int) -> NDArray[Any]:
        gaps = gaps | (np.isnan(counts) if counts.dtype.kind == "f" else counts == _NOT_A_TIME)
        counts = np.where(gaps, 0, counts)
        if np.abs(counts.astype(np.float64) * step + epoch.astype(np.float64)).max(initial=0) >= 2**63:
            raise InputError(f"{self.where} holds a time too far off for {epoch.dtype}", "pick the others with --field")
        whole = counts.astype(np.int64)
        steps = whole * step + np.rint((counts - whole) * np.float64(step)).astype(np.int64)
        return np.where(gaps, _NOT_A_TIME, steps + epoch.astype(np.int64)).view(epoch.dtype)


class _CfMember(Recoded):
    def __init__(self, stored: Member, meaning: _Meaning, path: str) -> None:
        dtype = meaning.epoch[0].dtype if meaning.epoch else meaning.numbers
        super().__init__(stored, replace(stored.spec, dtype=dtype), meaning.decode)
        self._meaning, self._path = meaning, path
        self.units = "" if meaning.epoch else stored.units

    def settled(self) -> Member:
        """Whole numbers stay so unless some are missing, as in a table."""
        meaning = self._meaning
        if meaning.stored.kind == "f" or meaning.is_packed or meaning.epoch or not meaning.fills:
            return self
        found = _scanned(fs.stamp(self._path))
        if self.spec.name not in found:
            found[self.spec.name] = any(meaning.gaps(rows).any() for rows in self.stored.bands())
        return self if found[self.spec.name] else _CfMember(self.stored, replace(meaning, fills=()), self._path)

    def in_place(self) -> Member:
        meaning, cure = self._meaning, "convert it first: mmaptool convert FILE -o OUT"
        if meaning.is_packed or meaning.stored != self.stored.spec.dtype:
            attributes = "scale_factor and add_offset" if meaning.is_packed else "_Unsigned"
            raise InputError(f"{meaning.where} cannot be mapped, since its values need {attributes} applied", cure)
        if meaning.epoch:
            warnings.warn(f"{meaning.where} is mapped as {self.stored.units}; for dates, {cure}", stacklevel=1)
        elif fills := [each for each in meaning.fills if not _is_unwritten(each)]:
            warnings.warn(f"{meaning.where} is mapped with {fills[0]} for a gap; for NaN, {cure}", stacklevel=1)
        return self.stored

    def segment(self) -> Segment | None:
        return self.stored.segment()


@functools.lru_cache(maxsize=4096)
def _scanned(stamp: fs.Stamp) -> dict[str, bool]:
    """Which of a file's datasets have gaps, filled in as they are picked."""
    return {}


def is_bare_dimension(dataset: Any) -> bool:
    """NetCDF keeps a dimension without coordinates as a dataset of zeros."""
    return text_attribute(dataset, "NAME").startswith(_BARE_DIMENSION)


def decoded(member: Member, dataset: Any, path: str) -> Member:
    """The member with its attributes applied, if it has any that matter."""
    stored = member.spec.dtype
    if not len(dataset.attrs) or member.spec.kind != "fixed" or stored.kind not in "iuf":
        return member
    where, member.units = f"{path}, dataset {member.spec.name!r},", text_attribute(dataset, "units")
    kind = {"true": "u", "false": "i"}.get(text_attribute(dataset, "_Unsigned").lower(), stored.kind)
    signed = stored if stored.kind == "f" else np.dtype(f"{stored.byteorder}{kind}{stored.itemsize}")
    scale, offset = (_single(dataset, name, where) for name in ("scale_factor", "add_offset"))
    valid = _valid_range(dataset, stored, signed)
    meaning = _Meaning(where, signed, _fills(dataset, stored, signed), scale, offset, valid, _epoch(dataset, where))
    is_plain = not (meaning.fills or meaning.is_packed or meaning.valid or meaning.epoch) and signed == stored
    return member if is_plain else _CfMember(member, meaning, path)


def _numbers(dataset: Any, name: str) -> NDArray[Any]:
    values = np.ravel(dataset.attrs.get(name, ()))
    return values if values.dtype.kind in "iuf" else np.empty(0)


def _single(dataset: Any, name: str, where: str) -> np.number[Any] | None:
    values = _numbers(dataset, name)
    if len(values) != 1 and name in dataset.attrs:
        warnings.warn(f"{where} has a {name} that is not one number, so it is not applied", stacklevel=1)
    return values[0] if len(values) == 1 else None


def _in_sign(values: NDArray[Any], stored: np.dtype[Any], signed: np.dtype[Any]) -> NDArray[Any]:
    return values.astype(signed) if values.dtype.newbyteorder("=") == stored.newbyteorder("=") else values


def _fills(dataset: Any, stored: np.dtype[Any], signed: np.dtype[Any]) -> tuple[Any, ...]:
    """Those that a stored value could equal. NaN needs no replacing."""
    names = ("_FillValue", "missing_value")
    given = [each for name in names for each in _in_sign(_numbers(dataset, name), stored, signed)]
    if stored.kind == "f":
        given += [dataset.fillvalue] if _is_unwritten(dataset.fillvalue) else []
        return tuple(signed.type(each) for each in given if not np.isnan(each))
    limits = np.iinfo(signed)
    return tuple(signed.type(each) for each in given if each % 1 == 0 and limits.min <= int(each) <= limits.max)


def _is_unwritten(value: Any) -> bool:
    return math.isclose(value, _UNWRITTEN, rel_tol=1e-7)


def _valid_range(dataset: Any, stored: np.dtype[Any], signed: np.dtype[Any]) -> tuple[Any, Any] | None:
    both, low, high = (_in_sign(_numbers(dataset, f"valid_{end}"), stored, signed) for end in ("range", "min", "max"))
    if len(both) == 2:
        return both[0], both[1]
    return (next(iter(low), -np.inf), next(iter(high), np.inf)) if len(low) or len(high) else None


def _epoch(dataset: Any, where: str) -> tuple[np.datetime64, int] | None:
    units, calendar = text_attribute(dataset, "units"), text_attribute(dataset, "calendar").lower() or "standard"
    if " since " not in units:
        return None
    match = _TIME.fullmatch(units)
    start = _reference_time(match) if match and match["unit"].lower() in _NANOSECONDS else None
    is_standard = calendar in ("standard", "gregorian") and start and start >= _FIRST_GREGORIAN_DAY
    if not (match and start and (is_standard or calendar == "proleptic_gregorian")):
        warnings.warn(f"{where} stays in {units}: numpy lacks that unit or the {calendar} calendar", stacklevel=1)
        return None
    step = _NANOSECONDS[match["unit"].lower()]
    if step > 1:
        return np.datetime64(start, "us"), step // 1000
    return np.datetime64(start.replace(microsecond=0), "ns") + round(float(match[7] or 0) % 1 * 10**9), 1


def _reference_time(match: re.Match[str]) -> datetime | None:
    """In UTC."""
    year, month, day, hour, minute = (int(match[place] or 0) for place in range(2, 7))
    zone = match["hours"] or "+0"
    ahead = timedelta(hours=int(zone), minutes=int(zone[0] + (match["minutes"] or "0")))
    try:
        return datetime(year, month, day, hour, minute) + timedelta(seconds=float(match[7] or 0)) - ahead
    except (OverflowError, ValueError):
        return None
