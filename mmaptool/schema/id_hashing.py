"""Hashing the text of many ids at once. Calling a hash function from Python for each would be ten times as slow."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash
from numpy.typing import NDArray

from mmaptool.schema.cells import bytes_of, is_text
from mmaptool.store.columns import Ragged

IDS_AT_ONCE = 2**16  # Their temporary arrays stay in the CPU's cache.
MOST_BUCKETS = 2**32
_WORD = 8
_LONG = 64  # An id of more bytes is hashed on its own, so that the others need not be padded to its length.
_GOLDEN_RATIO = 0x9E3779B97F4A7C15
_MIXER = np.uint64(0xBF58476D1CE4E5B9)  # from SplitMix64


@dataclass
class Buckets:
    """This is the coder of --hash. An id's code is `zlib.crc32(str(id).encode()) % size`, which must never change."""

    size: int
    memory: int = 0

    @property
    def record(self) -> dict[str, Any]:
        return {"hash": "crc32", "size": self.size}

    def codes(self, ids: pa.Array) -> NDArray[np.int64]:
        return in_chunks(self._buckets, ids)

    def _buckets(self, ids: pa.Array) -> NDArray[np.uint32]:
        checksums = _crc32(bytes_of(as_text(ids)))
        if self.size == MOST_BUCKETS:
            return checksums
        size = np.uint32(self.size)
        return checksums - checksums // size * size  # numpy divides with SIMD, but takes remainders one by one.

    def extends(self, record: Mapping[str, Any]) -> bool:
        return record == self.record


def in_chunks(find_codes: Callable[[pa.Array], NDArray[Any]], ids: pa.Array) -> NDArray[np.int64]:
    """Return the codes of any number of ids, from a function that is given IDS_AT_ONCE at a time."""
    codes = np.empty(len(ids), np.int64)
    for start in range(0, len(ids), IDS_AT_ONCE):
        codes[start : start + IDS_AT_ONCE] = find_codes(ids.slice(start, IDS_AT_ONCE))
    return codes


def as_text(ids: pa.Array) -> pa.Array:
    """Return ids as text, with whole numbers in decimal digits."""
    return ids if is_text(ids.type) else ids.cast(pa.large_string())


def _crc32(ids: Ragged) -> NDArray[np.uint32]:
    """Return zlib's CRC-32 of each id.

    A CRC is linear: it is that of as many zeros, XOR what each byte adds at its distance from the end.
    """
    lengths = np.diff(ids.offsets)
    capped = np.minimum(lengths, _LONG)
    letters = _right_aligned(ids, capped, least_words=1).view(np.uint8)
    of_zeros, by_distance = _crc_tables()
    checksums = of_zeros.take(capped)
    for distance in range(capped.max()):
        checksums ^= by_distance[distance].take(letters[:, -1 - distance], mode="wrap")
    for row in np.flatnonzero(lengths > _LONG).tolist():
        checksums[row] = zlib.crc32(ids.row(row).data)
    return checksums


@functools.cache
def _crc_tables() -> tuple[NDArray[np.uint32], NDArray[np.uint32]]:
    """Return the CRC-32 of each number of zeros, and what each byte adds to it at each distance from the end."""
    of_zeros = np.array([zlib.crc32(bytes(length)) for length in range(_LONG + 1)], np.uint32)
    of_bytes = [[zlib.crc32(bytes([byte]) + bytes(distance)) for byte in range(256)] for distance in range(_LONG)]
    return of_zeros, np.array(of_bytes, np.uint32) ^ of_zeros[1:, None]


def fingerprints(ids: Ragged) -> NDArray[np.uint64]:
    """Return two 64-bit words for each id, which stand for it in a vocabulary. They are never stored.

    They hold an id of up to 15 bytes as it is, with its length. The further bytes of a longer one are hashed into both
    words, so two ids share a fingerprint no more often than they would share any other hash of 128 bits.
    """
    lengths = np.diff(ids.offsets)
    words = _right_aligned(ids, np.minimum(lengths, _LONG), least_words=2)
    prints = np.ascontiguousarray(words[:, -2:])
    prints[:, 0] += lengths.view(np.uint64)
    for distance in range(2, words.shape[1]):
        for half in (0, 1):
            odd_factor = np.uint64(_GOLDEN_RATIO * (4 * distance + 2 * half + 1) % 2**64)
            prints[:, half] += _mixed(_mixed(words[:, -1 - distance] * odd_factor))  # Padding adds 0.
    for row in np.flatnonzero(lengths > _LONG).tolist():
        prints[row] = divmod(xxhash.xxh3_128_intdigest(ids.row(row).data), 2**64)
    return prints


def spread(keys: NDArray[np.uint64], size: int) -> NDArray[np.int64]:
    """Return a place below `size` for each row of words, evenly however regular the rows are."""
    hashes = _mixed(keys[:, 0] * np.uint64(_GOLDEN_RATIO))
    for word in keys.T[1:]:
        hashes += word
        _mixed(hashes)
    hashes >>= np.uint64(32)
    hashes *= np.uint64(size)
    hashes >>= np.uint64(32)
    return hashes.view(np.int64)


def _mixed(words: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Scramble words in place, so that their upper bits depend on all of them, and return them. Zero stays zero."""
    words ^= words >> np.uint64(32)
    words *= _MIXER
    return words


def _right_aligned(ids: Ragged, lengths: NDArray[np.int64], least_words: int) -> NDArray[np.uint64]:
    """Return a matrix whose rows end with the last `lengths` bytes of each id, after zeros."""
    width = _WORD * max(least_words, -(-int(lengths.max()) // _WORD))
    padded = np.concatenate([np.zeros(width, np.uint8), ids.values])
    ending_at: NDArray[Any] = np.ndarray(len(ids.values) + 1, f"V{width}", padded, strides=(1,))
    words = ending_at[ids.offsets[1:]].view("<u8").reshape(len(ids), -1)
    is_kept = np.arange(width) >= width - np.arange(width + 1)[:, None]  # by length, then by byte
    words &= (is_kept * np.uint8(0xFF)).view("<u8").take(lengths, axis=0)
    return words
