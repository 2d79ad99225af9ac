"""Random orders that are computed, never stored: Feistel networks, keyed by a seed.

They use none of numpy's generators, whose streams may change, so a checkpoint resumes under any version.
"""

from __future__ import annotations

import functools
import hashlib

import numpy as np
from numpy.typing import NDArray

from mmaptool.reading import Indices

_ROUNDS = 8  # four suffice in theory, but leave neighbours measurably related when the halves are a few bits wide
_GROUP_ROUNDS = 4  # these add modulo a side, which mixes more than the exclusive or of a few bits
_LEAST_BITS = 12  # a narrower network reaches only some of the orders
# These are arrays, since numpy would turn a number into one at each call.
_MULTIPLIERS = np.array(0x9E3779B1, np.uint32), np.array(0x85EBCA77, np.uint32)  # xxHash's primes
_SHIFTS = [np.array(bits, np.uint32) for bits in range(33)]
_SPLITMIX = np.uint64(0x9E3779B97F4A7C15), np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)


class Permutation:
    """A Permutation is one random order of all the rows. Indexing it with positions gives the rows there."""

    def __init__(self, length: int, seed: int, epoch: int) -> None:
        self._length = length
        self._keys = _round_keys(f"{seed} {epoch}", _ROUNDS)
        bits = max(_LEAST_BITS, (length - 1).bit_length())
        self._widths = bits - bits // 2, bits // 2

    def __getitem__(self, positions: Indices) -> Indices:
        """Return the row at each of these positions of a shuffled epoch, computed so that no order need be stored."""
        if self._length <= 2**_LEAST_BITS:
            return self._scramble(np.arange(self._length, dtype=np.int64)).argsort().take(positions)
        rows = self._scramble(positions)
        # The network permutes a power of two. Whatever lands past the end goes through again until it is back.
        outside = np.flatnonzero(rows >= self._length)
        while len(outside):
            rows[outside] = again = self._scramble(rows.take(outside))
            outside = outside[again >= self._length]
        return rows

    def _scramble(self, numbers: Indices) -> Indices:
        """Map numbers one to one onto others below the same power of two, in an order that looks random.

        It is a Feistel network, which gives a shuffle that takes no memory.
        """
        left_bits, right_bits = self._widths
        left, right = (numbers >> right_bits).astype(np.uint32), (numbers & (2**right_bits - 1)).astype(np.uint32)
        for key in self._keys:
            left ^= _hash(right, key, left_bits)
            left, right, left_bits, right_bits = right, left, right_bits, left_bits
        scrambled = left.astype(np.int64)
        scrambled <<= right_bits
        scrambled |= right
        return scrambled


def shuffle_in_groups(places: Indices, sizes: Indices, groups: Indices, seed: str) -> Indices:
    """Shuffle within many groups at once, such as the rows of each bucket or window, without storing any order.

    For each place there is its group's number in `groups` and that group's size in `sizes`. Return where it goes within
    the group. Any number of groups cost as much as one.
    """
    first, *keys = _round_keys(seed, 1 + _GROUP_ROUNDS)
    salts = _hash(groups.astype(np.uint32), first, 32)
    # The network permutes a rectangle, which is less than one line larger than the group, so few go round again.
    widths = np.sqrt(sizes).astype(np.int64) + 1
    left_side, right_side = ((sizes - 1) // widths + 1).astype(np.uint32), widths.astype(np.uint32)
    left, right = (half.astype(np.uint32) for half in np.divmod(places, widths))
    for key in keys:
        left += _hash(right ^ salts, key, 31)
        left %= left_side
        left, right, left_side, right_side = right, left, right_side, left_side
    shuffled: Indices = left * widths + right
    (outside,) = (shuffled >= sizes).nonzero()
    if len(outside):
        shuffled[outside] = shuffle_in_groups(shuffled[outside], sizes[outside], groups[outside], seed)
    return shuffled


def uniform_at(positions: Indices, seed: str) -> NDArray[np.float64]:
    """Return a random number from 0 up to 1 for each position. It is the output of SplitMix64 at that step."""
    step, *multipliers = _SPLITMIX
    state = positions.astype(np.uint64) * step + _keys(seed, 2).view("<u8")
    for shift, multiplier in zip((30, 27), multipliers, strict=True):
        state ^= state >> np.uint64(shift)
        state *= multiplier
    state ^= state >> np.uint64(31)
    uniform: NDArray[np.float64] = (state >> np.uint64(11)) * 2.0**-53
    return uniform


def _keys(seed: str, count: int) -> NDArray[np.uint32]:
    return np.frombuffer(hashlib.shake_128(seed.encode()).digest(4 * count), "<u4")


@functools.lru_cache(maxsize=16)
def _round_keys(seed: str, count: int) -> tuple[NDArray[np.uint32], ...]:
    """Return the key of each round of a Feistel network. They are kept, since each batch of a mix needs them."""
    return tuple(map(np.array, _keys(seed, count)))


def _hash(numbers: NDArray[np.uint32], key: NDArray[np.uint32], bits: int) -> NDArray[np.uint32]:
    """Return a keyed hash of each number, `bits` wide. It is the round function of the shuffles' Feistel networks."""
    mixed = numbers ^ key
    mixed *= _MULTIPLIERS[0]
    mixed ^= mixed >> _SHIFTS[15]
    mixed *= _MULTIPLIERS[1]
    mixed >>= _SHIFTS[32 - bits]
    return mixed
