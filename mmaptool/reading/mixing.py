"""`mmaptool.mix`: each position names a source and a row by arithmetic alone, so a mix has no state to save."""

from __future__ import annotations

import bisect
import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from mmaptool.errors import InputError, UsageError
from mmaptool.reading import Indices
from mmaptool.reading.codings import Codings, common_codings
from mmaptool.reading.order import whole_number
from mmaptool.reading.permutations import shuffle_in_groups
from mmaptool.reading.readers import FieldReader
from mmaptool.reading.rows import Indexed
from mmaptool.reading.storage import Origin, Readers, Storage
from mmaptool.reading.views import ChosenReader, end_to_end
from mmaptool.store.schema import FieldSpec

Source = TypeVar("Source", bound=Indexed)

_LONGEST = 2**48  # well within what float64 counts exactly
_LONGEST_TABLE = 2**22  # A table of the rows at all positions takes 4 bytes for each, in every process.
_TABLED_AT_ONCE = 2**13  # The arrays for so many stay in the CPU's cache.
_ROWS_PER_CALL = 2048  # working out one batch takes as long as this many more rows in the same call


def mix(
    sources: Iterable[Source], weights: Iterable[float] | None = None, *, seed: int = 0, length: int | None = None
) -> Source:
    """Return a view that draws from datasets, fields or windows that are alike, in proportion over any stretch of it.

    Weights are relative, and by default the sources' lengths. Each source comes in an order that `seed` decides, and
    all of it comes before any of it repeats. By default the mix ends when every source has been used whole.
    """
    listed = [] if isinstance(sources, Indexed) else list(sources)
    if not listed or not all(isinstance(each, Indexed) and type(each) is type(listed[0]) for each in listed):
        raise UsageError("mix takes a list of datasets, or a list of fields or windows", "see mmaptool.open")
    sizes = [len(source) for source in listed]
    shares = _check_weights(sizes if weights is None else list(weights), sizes)
    length = _Turns(shares).covering(sizes) if length is None else whole_number("length", length, 1)
    if length > _LONGEST:
        raise UsageError(f"a mix can have at most {_LONGEST:,} rows", "give a smaller length=")
    storages = tuple(source._own_storage() for source in listed)
    by_name = hasattr(listed[0], "fields")
    mixed = Storage.opened(_Mix(storages, shares, whole_number("seed", seed, 0), length, by_name))
    mixed.codings()  # This refuses sources whose ids were coded differently.
    return listed[0]._over(mixed)


def _check_weights(weights: Sequence[Any], sizes: Sequence[int]) -> tuple[float, ...]:
    """Return the weights as floats, or raise an error if they cannot be those of sources with these sizes."""
    if len(weights) != len(sizes):
        raise UsageError(f"expected {len(sizes)} weights, one for each source, found {len(weights)}")
    if not all(isinstance(weight, Real) and 0 <= float(weight) < math.inf for weight in weights) or not any(weights):
        raise UsageError(f"weights must be numbers of at least 0, and not all 0; found {weights}")
    for number, (weight, size) in enumerate(zip(weights, sizes, strict=True)):
        if weight and not size:
            raise InputError(f"source {number} of the mix has no rows", "leave it out, or give it the weight 0")
    return tuple(map(float, weights))


@dataclass(frozen=True)
class _Mix(Origin):
    """A _Mix is the origin of a mixed view."""

    storages: tuple[Storage, ...]
    weights: tuple[float, ...]
    seed: int
    length: int
    by_name: bool  # a mix of fields takes them whatever their names

    def open(self) -> Readers:
        """Return a reader for each field of the mix, which draws its rows from the sources by their weights.

        All the fields share one order of draws, so that a row's fields stay together. Raise if the sources' fields
        differ.
        """
        first, *others = (storage.readers for storage in self.storages)
        for number, fields in enumerate(others, 1):
            if self.by_name and set(fields) != set(first):
                raise InputError(
                    f"source {number} of the mix has {', '.join(fields)}, but source 0 has {', '.join(first)}",
                    "select() the same fields of each, or mix them after packed()",
                )
        sources = [_Source.of(fields) for fields in (first, *others)]
        draws = _Draws(sources, self.weights, self.seed, self.length)
        mixed = {}
        for name in first:
            readers = [each.beneath[name] if self.by_name else each.first_reader for each in sources]
            spec = _common_spec([each.spec for each in readers])
            mixed[name] = _MixedReader(end_to_end(spec, readers), draws)
        return mixed

    def identify(self, readers: Readers) -> object:
        return [storage.identity for storage in self.storages], self.weights, self.seed, self.length

    def sources(self) -> tuple[Storage, ...]:
        return self.storages

    def codings(self) -> Codings:
        """Return how all the sources coded their ids, or raise InputError if they differ."""
        found = [storage.codings() for storage in self.storages]
        if not self.by_name:  # Each source is one field, which takes the name of the first.
            (name,) = self.storages[0].readers
            found = [{name: next(iter(each.values()))} if each else {} for each in found]
        return common_codings((f"source {number} of the mix", each) for number, each in enumerate(found))


@dataclass(frozen=True)
class _Source:
    """A _Source is one source of a mix, with `rows` rows.

    If it is a subset or a mix, the readers `beneath` that are read directly, so that one gather may serve all sources.
    `find` then turns its row numbers into theirs.
    """

    rows: int
    beneath: Readers
    find: Callable[[Indices], Indices] | None

    @classmethod
    def of(cls, fields: Readers) -> _Source:
        """Look beneath the fields only if they all choose the same rows, which those of a join need not."""
        first = next(iter(fields.values()))
        chosen = {name: each for name, each in fields.items() if isinstance(each, ChosenReader)}
        if len(chosen) < len(fields) or len({each.find for each in chosen.values()}) > 1:
            return cls(first.rows, fields, None)
        return cls(first.rows, {name: each.source for name, each in chosen.items()}, next(iter(chosen.values())).find)

    @property
    def first_reader(self) -> FieldReader:
        return next(iter(self.beneath.values()))


def _common_spec(specs: Sequence[FieldSpec]) -> FieldSpec:
    """Return the type that a field has in every source of a mix, or raise InputError if the sources disagree.

    A batch holds rows of several sources, so their shapes, categories and tokenizers must match.
    """
    first, name = specs[0], repr(specs[0].name)
    for number, spec in enumerate(specs):
        if (spec.kind, spec.dtype, spec.shape) != (first.kind, first.dtype, first.shape):
            raise InputError(
                f"{name} is {spec} in source {number} of the mix, but {first} in source 0",
                "give them the same length in windows() or packed(), or convert one with --like the other",
            )
        for labels in ("columns", "categories"):
            if getattr(spec, labels) != getattr(first, labels):
                cause = f"{name} has other {labels} in source {number} of the mix than in source 0"
                raise InputError(cause, "convert one with --like the other")
    known = [spec.tokenizer for spec in specs if spec.tokenizer and "checksum" in spec.tokenizer]
    for other in known:
        if other["checksum"] != known[0]["checksum"]:
            cause = f"the mix has two tokenizers for {name}: {known[0].get('name')} and {other.get('name')}"
            raise InputError(cause, "convert every source with the same --tokenizer")
    if 0 < len(known) < len(specs):
        warnings.warn(f"not every source of the mix says which tokenizer made {name}, so check that", stacklevel=5)
    return first


class _Turns:
    """_Turns decides which source each position of a mix draws from.

    The sources are the leaves of a binary tree, and each fork deals its positions evenly by weight. So no source is
    ever further from its share than half a row for each level.
    """

    def __init__(self, weights: Sequence[float]) -> None:
        """Arrange a mix's sources as the leaves of a binary tree, whose forks each split the positions by weight.

        Which source a position belongs to can then be computed, with no state and no random draws.
        """
        depth = (len(weights) - 1).bit_length()
        self._sources = np.argsort(np.negative(weights), kind="stable")  # so the second branch is never the heavier
        level = np.append(np.take(weights, self._sources), np.zeros(2**depth - len(weights)))
        self._weights = weights
        self._shares: list[NDArray[np.float64]] = []  # of the second branch, at each fork of each level
        for _ in range(depth):
            second, level = level[1::2], level[::2] + level[1::2]
            self._shares.insert(0, np.divide(second, level, out=np.zeros_like(level), where=level > 0))

    def find(self, positions: Indices) -> tuple[Indices, Indices]:
        """Return which source supplies each of these positions in the mix, and how many rows it has supplied before."""
        forks = np.zeros_like(positions)
        for shares in self._shares:
            share = shares.take(forks) if len(shares) > 1 else shares
            before = _dealt(positions, share)
            second = _dealt(positions + 1, share) - before  # 1 or 0. `where` would mispredict a branch for each
            others = positions - before
            positions, forks = others + second * (before - others), 2 * forks + second
        return self._sources.take(forks), positions

    def covering(self, sizes: Sequence[int]) -> int:
        """Return the shortest length of a mix that has every row of each source whose weight is not 0.

        That is a mix's length unless the user gives one.
        """
        wanted = np.where(self._weights, sizes, 0).take(self._sources)

        def covers(length: int) -> bool:
            counts = np.array([length], np.int64)
            for shares in self._shares:
                second = _dealt(counts, shares)
                counts = np.stack([counts - second, second], axis=1).ravel()
            return bool((counts[: len(wanted)] >= wanted).all())

        return bisect.bisect_left(range(_LONGEST + 1), True, key=covers)


def _dealt(positions: Indices, share: NDArray[np.float64]) -> Indices:
    """Return how many of the first `positions` go to a branch with this share."""
    return (positions * share + 0.5).astype(np.int64)


class _Draws:
    """_Draws finds the row at each position of a mix, numbered among all the sources' rows end to end.

    That takes longer to work out for one batch than the batch takes to read. So it is done once for all fields, for
    many batches at a time where they are known ahead, and for all of a short mix that is read a lot.
    """

    def __init__(self, sources: Sequence[_Source], weights: Sequence[float], seed: int, length: int) -> None:
        """Prepare to turn positions in a mix into rows, which are numbered through all the sources end to end."""
        self.length = length
        self._sizes = np.array([source.rows for source in sources], np.int64)
        self._firsts = np.cumsum([0, *(source.first_reader.rows for source in sources)], dtype=np.int64)
        self._finders = {number: each.find for number, each in enumerate(sources) if each.find}
        self._turns = _Turns(weights)
        self._seed = f"mix {seed}"
        self._known: dict[bytes, Indices] = {}
        self._table: NDArray[Any] | None = None
        self._effort = 0  # in rows

    def find(self, positions: Indices) -> Indices:
        """Return the source row at each of these positions in the mix.

        Every field asks for the same batch, so the last result is kept. Once a table of all positions is built, that
        answers.
        """
        if self._table is not None:
            return self._table.take(positions).astype(np.int64)
        rows = self._known.get(positions.tobytes())
        if rows is None:
            rows = self._compute(positions)
            self._known = {positions.tobytes(): rows}
            self._count_effort(len(positions))
        return rows

    def expect(self, batches: Indices) -> None:
        """Compute the source rows of several coming batches in one call, which is cheaper, and keep them for `find`."""
        if self._table is None and batches[-1].tobytes() not in self._known:
            rows = self._compute(batches.ravel()).reshape(batches.shape)
            self._known = {positions.tobytes(): line for positions, line in zip(batches, rows, strict=True)}
            self._count_effort(batches.size)

    def _count_effort(self, rows: int) -> None:
        """Count the work of computing a mix's rows, and store them all in a table once that would have been cheaper.

        A short run then never pays for the table, and a long one looks its rows up.
        """
        self._effort += rows + _ROWS_PER_CALL
        if self.length <= min(self._effort, _LONGEST_TABLE):
            table = np.empty(self.length, np.min_scalar_type(self._firsts[-1]))
            for start in range(0, self.length, _TABLED_AT_ONCE):
                stop = min(start + _TABLED_AT_ONCE, self.length)
                table[start:stop] = self._compute(np.arange(start, stop, dtype=np.int64))
            self._table = table

    def _compute(self, positions: Indices) -> Indices:
        """Compute the source row at each of these positions in the mix: whose turn it is, and which row comes next.

        Each pass over a source is shuffled anew. Rows are numbered through all the sources end to end.
        """
        sources, turns = self._turns.find(positions)
        sizes = self._sizes.take(sources)
        repeats, places = np.divmod(turns, sizes)
        rows = shuffle_in_groups(places, sizes, repeats * len(self._sizes) + sources, self._seed)
        for number, find in self._finders.items():
            own = np.flatnonzero(sources == number)
            rows[own] = find(rows.take(own))
        rows += self._firsts.take(sources)
        return rows


class _MixedReader(ChosenReader):
    def __init__(self, source: FieldReader, draws: _Draws) -> None:
        super().__init__(source, draws.length, draws.find)
        self._draws = draws

    def expect(self, batches: Indices) -> None:
        self._draws.expect(batches)
