"""The hash of `reference/dropout.py`."""

import functools

import triton
import triton.language as tl

from ...reference import dropout as specification
from .launch import Pointer

_GOLDEN = tl.constexpr(int(specification.GOLDEN))
_MIX_1 = tl.constexpr(int(specification.MIX_1))
_MIX_2 = tl.constexpr(int(specification.MIX_2))


@functools.lru_cache(maxsize=64)
def dropout_rate(p: float) -> tuple[int, float]:
    """The `threshold` and `keep_scale` that kernels take."""
    return specification.threshold(p), specification.scale(p)


@triton.jit
def _fold(words: tl.tensor, shift: tl.constexpr) -> tl.tensor:
    return words ^ (words >> shift)


@triton.jit
def _mix(words: tl.tensor) -> tl.tensor:
    return _fold(_fold(_fold(words, 16) * _MIX_1, 15) * _MIX_2, 16)


@triton.jit
def row_hash(seed: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """`rows` is int64."""
    mixed = _mix(rows.to(tl.uint32) ^ seed.to(tl.uint32))
    return _mix(mixed + (seed >> 32).to(tl.uint32) + (rows >> 32).to(tl.uint32) * _GOLDEN)


@triton.jit
def column_hash(seed: tl.tensor, columns: tl.tensor) -> tl.tensor:
    offset = _mix(seed.to(tl.uint32)) + (seed >> 32).to(tl.uint32)
    return _fold(offset + columns.to(tl.uint32) * _GOLDEN, 16) * _MIX_1


@triton.jit
def is_kept(row_hashes: tl.tensor, column_hashes: tl.tensor, threshold: tl.tensor) -> tl.tensor:
    bits = row_hashes * (_fold(column_hashes, 15) | 1) + column_hashes
    return bits.to(tl.int32, bitcast=True) >= threshold


@triton.jit
def dropout(
    values: tl.tensor, seed_ptr: Pointer, rate: tl.tuple, rows: tl.tensor, columns: tl.tensor
) -> tl.tensor:
    """`rate` is (threshold, keep_scale). A dropped NaN stays NaN, as in torch."""
    if seed_ptr is not None:
        seed = tl.load(seed_ptr)
        kept = is_kept(row_hash(seed, rows), column_hash(seed, columns), rate[0])
        values *= tl.where(kept, rate[1], 0.0)
    return values
