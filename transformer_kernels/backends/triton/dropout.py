"""The hash of `reference/dropout.py`."""

import triton
import triton.language as tl

from ...reference import dropout as specification
from .rows import Tile

_GOLDEN = tl.constexpr(int(specification.GOLDEN))
_MIX_1 = tl.constexpr(int(specification.MIX_1))
_MIX_2 = tl.constexpr(int(specification.MIX_2))


def dropout_rate(p: float) -> tuple[int, float]:
    """The `rate` that kernels take."""
    return specification.threshold(p), specification.scale(p)


@triton.jit
def _fold(words: Tile, shift: tl.constexpr) -> Tile:
    return words ^ (words >> shift)


@triton.jit
def _mix(words: Tile) -> Tile:
    return _fold(_fold(_fold(words, 16) * _MIX_1, 15) * _MIX_2, 16)


@triton.jit
def row_hash(Seed: Tile, rows: Tile) -> tl.tuple:
    """The part of the hash that a whole row shares. `rows` is int64."""
    seed = tl.load(Seed)
    low, high = seed.to(tl.uint32), (seed >> 32).to(tl.uint32)
    first = _mix(rows.to(tl.uint32) ^ low)
    offset = _mix(first + high + (rows >> 32).to(tl.uint32) * _GOLDEN)
    return offset, _mix(offset ^ low) + first


@triton.jit
def kept(hashed: tl.tuple, columns: Tile, rate: tl.tuple) -> Tile:
    offset, salt = hashed
    counter = offset + columns.to(tl.uint32) * _GOLDEN
    bits = _fold((_fold(counter, 16) ^ salt) * _MIX_1, 15) * _MIX_2
    return bits.to(tl.int32, bitcast=True) >= rate[0]


@triton.jit
def dropout(values: Tile, Seed: Tile, rate: tl.tuple, rows: Tile, columns: Tile) -> Tile:
    if Seed is not None:
        values *= tl.where(kept(row_hash(Seed, rows), columns, rate), rate[1], 0.0)
    return values
