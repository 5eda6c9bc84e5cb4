"""The four numbers that the backward pass needs of each query.

They lie side by side, so a tile of them is one aligned, asynchronous load at any length.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..launch import Pointer


class Stats(NamedTuple):
    lse: Any  # or the row's maximum, where `inverse` is kept apart
    delta: Any  # known only in the backward pass
    row_hashes: Any
    inverse: Any


@triton.jit
def _pointers(ptr: Pointer, first_row: tl.tensor, BLOCK: tl.constexpr) -> Pointer:
    return ptr + first_row * 4 + tl.arange(0, BLOCK)[:, None] * 4 + tl.arange(0, 4)[None, :]


@triton.jit
def store_stats(ptr: Pointer, first_row: tl.tensor, inside: tl.tensor, stats: Stats) -> None:
    BLOCK: tl.constexpr = inside.shape[0]
    hashes = stats.row_hashes.to(tl.float32, bitcast=True)
    fours = tl.join(tl.join(stats.lse, hashes), tl.join(stats.delta, stats.inverse))
    tl.store(_pointers(ptr, first_row, BLOCK), fours.reshape(BLOCK, 4), inside[:, None])


@triton.jit
def load_stats(ptr: Pointer, first_row: tl.tensor, inside: tl.tensor, BLOCK: tl.constexpr) -> Stats:
    """Zeros where not `inside`. None reads all."""
    pointers = _pointers(ptr, first_row, BLOCK)
    fours = tl.load(pointers) if inside is None else tl.load(pointers, inside[:, None], 0.0)
    even, odd = tl.split(fours.reshape(BLOCK, 2, 2))
    lse, hashes = tl.split(even)
    delta, inverse = tl.split(odd)
    return Stats(lse, delta, hashes.to(tl.uint32, bitcast=True), inverse)


@triton.jit
def with_delta(stats: Stats, delta: tl.tensor) -> Stats:
    return Stats(stats.lse, delta, stats.row_hashes, stats.inverse)


@triton.jit
def along_keys(stats: Stats, AXIS: tl.constexpr) -> Stats:
    """Ready to broadcast over a tile whose keys run along `AXIS`."""
    return Stats(
        tl.expand_dims(stats.lse, AXIS),
        tl.expand_dims(stats.delta, AXIS),
        tl.expand_dims(stats.row_hashes, AXIS),
        tl.expand_dims(stats.inverse, AXIS),
    )
