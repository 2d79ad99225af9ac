"""Truncating the ids of many texts at once, and putting a tokenizer's special tokens around them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mmaptool.store.columns import Ragged, offsets_of

TYPE_DTYPE = np.dtype(np.uint8)  # of token_type_ids


@dataclass(frozen=True)
class Frame:
    """A Frame is what a tokenizer puts around one text or a pair, such as `[CLS] A [SEP] B [SEP]`.

    `around` has the ids that go before, between and after the texts. `types` has the token type of each of those ids
    and of each text, in the order in which they come.
    """

    around: tuple[tuple[int, ...], ...]
    types: tuple[int, ...]

    @property
    def size(self) -> int:
        return sum(map(len, self.around))

    def ending_with(self, ids: Sequence[int]) -> Frame:
        """Return the frame with more ids at its end, which have the token type of what precedes them."""
        around = *self.around[:-1], (*self.around[-1], *ids)
        return replace(self, around=around, types=self.types + self.types[-1:] * len(ids))

    def ids(self, texts: Sequence[Ragged]) -> Ragged:
        """Return each row's ids with the special tokens. `texts` has a column of bare ids for each text of a row."""
        if len(texts) == 1 and not self.size:
            return texts[0]
        offsets = self._offsets(texts)
        values = np.empty(offsets[-1], texts[0].values.dtype)
        places, ends = offsets[:-1], offsets[1:]
        for special, text in zip(self.around, [*texts, None], strict=True):
            for number in special:
                values[places] = number
                places = places + 1
            if text is not None:
                stops = places + np.diff(text.offsets)
                values[_spans(offsets[:-1], places, stops, ends)] = text.values
                places = stops
        return Ragged(values, offsets)

    def type_ids(self, texts: Sequence[Ragged]) -> Ragged:
        """Return the token type of each id that `ids` gives for the same texts."""
        ones = np.ones(len(texts[0]), np.int64)
        lengths = [ones] * len(self.around[0])
        for text, special in zip(texts, self.around[1:], strict=True):
            lengths += [np.diff(text.offsets), *[ones] * len(special)]
        return Ragged(_runs(np.array(self.types, TYPE_DTYPE), lengths), self._offsets(texts))

    def _offsets(self, texts: Sequence[Ragged]) -> NDArray[np.int64]:
        return sum((text.offsets for text in texts), np.arange(len(texts[0]) + 1, dtype=np.int64) * self.size)


def truncate(texts: Sequence[Ragged], room: int, *, keeps_end: bool) -> tuple[Sequence[Ragged], int]:
    """Cut each row's one or two texts to `room` ids in all. Return them, and the number of rows that were cut.

    A pair is cut as by the tokenizer's `longest_first`: the shorter text gets up to half, and the longer the rest.
    """
    lengths = [np.diff(text.offsets) for text in texts]
    count = int(np.count_nonzero(sum(lengths) > room))
    if not count:
        return texts, 0
    if len(texts) == 1:
        kept = [np.minimum(lengths[0], room)]
    else:
        first, second = lengths
        shorter = np.minimum(np.minimum(first, second), room // 2)
        longer = np.minimum(np.maximum(first, second), room - shorter)
        kept = [np.where(first > second, longer, shorter), np.where(first > second, shorter, longer)]
    return [_shortened(text, own, keeps_end) for text, own in zip(texts, kept, strict=True)], count


def _shortened(text: Ragged, lengths: NDArray[np.int64], keeps_end: bool) -> Ragged:
    starts, ends = text.offsets[:-1], text.offsets[1:]
    firsts = ends - lengths if keeps_end else starts
    return Ragged(text.values[_spans(starts, firsts, firsts + lengths, ends)], offsets_of(lengths))


def _spans(starts: NDArray[Any], firsts: NDArray[Any], stops: NDArray[Any], ends: NDArray[Any]) -> NDArray[Any]:
    """Return a mask over rows that run from `starts` to `ends`, which is true in each from `firsts` up to `stops`."""
    return _runs(np.array([False, True, False]), [firsts - starts, stops - firsts, ends - stops])


def _runs(values: NDArray[Any], lengths: Sequence[NDArray[Any]]) -> NDArray[Any]:
    """Return rows, end to end, in which each of the `values` is repeated as often as its `lengths` say for that row."""
    return np.tile(values, len(lengths[0])).repeat(np.stack(lengths, axis=1).ravel())
