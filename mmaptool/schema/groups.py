"""For --split-by, each row's value becomes a key, from which alone its split follows."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction

import numpy as np
import xxhash
from numpy.typing import NDArray

from mmaptool.errors import UsageError
from mmaptool.schema import Precedent
from mmaptool.schema.picks import GROUP
from mmaptool.store.columns import Column, Ragged
from mmaptool.store.schema import FieldSpec

GROUP_FIELD = FieldSpec(GROUP, dtype=np.dtype("<u8"))
_WHOLE_WITH_POINT = re.compile(rb"(-?[0-9]+)[.,]0+")
_FRACTION = re.compile(rb"-?[0-9]*[.,][0-9]+(?:[eE][-+]?[0-9]+)?")
_TIME = re.compile(rb"([0-9]{4}-[0-9]{2}-[0-9]{2})[T ]([0-9]{2}:[0-9]{2}:[0-9]{2})(?:\.([0-9]*?)0*)?(?:Z|\+00:?00)?")


def in_one_spelling(column: Column, spec: FieldSpec, precedent: Precedent | None) -> tuple[Column, FieldSpec]:
    """Return a column with each number and time in one spelling, since pandas writes 42 as 42.0 beside a gap.

    Raise if that would move a value out of the split that it has in the dataset of an earlier release.
    """
    if not isinstance(column, Ragged) and column.dtype.kind == "M" and not spec.shape:
        column, spec = Ragged.from_bytes(column.astype("S").tolist()), FieldSpec.text(spec.name)
    if not (isinstance(column, Ragged) and spec.kind == "text" and np.isin(column.values, list(b".,:")).any()):
        return column, spec
    texts = list(_texts(column))
    respelled = {text: plain for text in dict.fromkeys(texts) if (plain := _plainly(text)) != text}
    if not respelled:
        return column, spec
    if precedent and precedent.read_as is None:
        text, plain = next(iter(respelled.items()))
        cause = f"an earlier release made {precedent.path}, and kept {text.decode()} apart from {plain.decode()}"
        raise UsageError(f"{cause} for --split-by", "convert all the data again")
    return Ragged.from_bytes([respelled.get(text, text) for text in texts]), spec


def _plainly(text: bytes) -> bytes:
    """Return a number or an ISO time in its shortest spelling, and any other text as it is."""
    if whole := _WHOLE_WITH_POINT.fullmatch(text):  # It may have more digits than a float holds.
        return whole[1]
    if _FRACTION.fullmatch(text):
        return str(float(text.replace(b",", b"."))).removesuffix(".0").encode()
    if time := _TIME.fullmatch(text):
        return (b"%b %b.%b" % time.groups(b"")).removesuffix(b".").removesuffix(b" 00:00:00")
    return text


def _texts(column: Ragged) -> Iterator[bytes]:
    data = column.values.tobytes()
    return (data[start:stop].strip() for start, stop in itertools.pairwise(column.offsets.tolist()))


def group_keys(column: Column, spec: FieldSpec) -> NDArray[np.uint64]:
    """Return a hash of each value as text, so that 7 goes to the same split from any format or later append."""
    if isinstance(column, Ragged) and spec.kind in ("text", "bytes"):
        return _hashes(_texts(column))
    if isinstance(column, Ragged) or spec.shape:
        raise UsageError(f"--split-by needs one value in each row, and that column is {spec}", "name another")
    values, places = np.unique(column, return_inverse=True)
    names = dict(enumerate(spec.categories or ()))
    texts = (names.get(value) or str(value).removesuffix(".0") for value in values.tolist())
    return _hashes(text.encode() for text in texts)[places]


def _hashes(texts: Iterable[bytes]) -> NDArray[np.uint64]:
    return np.fromiter(map(xxhash.xxh3_64_intdigest, texts), np.uint64)


def splits_of(keys: NDArray[np.uint64], shares: Sequence[str]) -> NDArray[np.intp]:
    """Return the index of each key's split. The range of keys is divided in proportion to the shares."""
    edges = [int(reached * 2**64) for reached in itertools.accumulate(map(Fraction, shares[:-1]))]
    return np.searchsorted(np.array(edges, np.uint64), keys, "right")
