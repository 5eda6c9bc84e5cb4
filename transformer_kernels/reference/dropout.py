"""Dropout's mask as a function of (seed, row, column).

Each column has an odd multiplier and an addend, which it applies to the hash of each row. So a tile
costs little more than one multiply-add an element, in any layout, and each result is as uniform as
the row's hash. All arithmetic wraps at 32 bits.
"""

import math

import numpy as np

from .arrays import Array

GOLDEN = np.uint32(0x9E3779B9)  # 2^32 over the golden ratio: spreads consecutive columns
MIX_1, MIX_2 = np.uint32(0x7FEB352D), np.uint32(0x846CA68B)  # Chris Wellons's "lowbias32"


def _fold(words: Array, shift: int) -> Array:
    return words ^ (words >> np.uint32(shift))


def _mix(words: Array) -> Array:
    return _fold(_fold(_fold(words, 16) * MIX_1, 15) * MIX_2, 16)


def threshold(p: float) -> int:
    """An element is kept if its hash, read as signed, is at least this."""
    return min(int(p * 2**32), 2**32 - 1) - 2**31


def scale(p: float) -> float:
    return 1 / (1 - p) if p < 1 else 0.0


def factors_at(seed: int, p: float, rows: Array, width: int) -> Array:
    """0 or 1 / (1 - p), for `width` columns of each of the int64 `rows`."""
    seed_low, seed_high = np.uint32(seed % 2**32), np.uint32(seed >> 32)
    rows = rows[..., None]
    mixed = _mix(rows.astype(np.uint32) ^ seed_low)
    row_hashes = _mix(mixed + seed_high + (rows >> 32).astype(np.uint32) * GOLDEN)
    counter = _mix(np.array([seed_low])) + seed_high + np.arange(width, dtype=np.uint32) * GOLDEN
    column_hashes = _fold(counter, 16) * MIX_1
    bits = row_hashes * (_fold(column_hashes, 15) | np.uint32(1)) + column_hashes
    return (bits.view(np.int32) >= threshold(p)) * scale(p)


def dropout_factors(seed: int, p: float, shape: tuple[int, ...]) -> Array:
    rows = np.arange(math.prod(shape[:-1])).reshape(shape[:-1])
    return factors_at(seed, p, rows, shape[-1])


def attention_dropout_factors(seed: int, p: float, shape: tuple[int, int, int, int]) -> Array:
    """Rows count tokens first and then heads, so that packed batches follow the same rule."""
    batch, heads, queries, keys = shape
    return dropout_factors(seed, p, (batch, queries, heads, keys)).swapaxes(1, 2)
