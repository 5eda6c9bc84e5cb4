"""What the row kernels share: their tiling, loads and stores, and sums down columns.

A program owns a tile of whole rows, several if they are narrow. A row that fits the tile is read
once and stays in registers; a wider one is walked more than once, and found in L2 after the first.
"""

import functools
from typing import Any, TypeAlias

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import ceil_div, launch, power_of_two

Tile: TypeAlias = tl.tensor

_SMALLEST_TILE = 2048  # 16 elements a thread at 4 warps
_WALKING_BLOCK = 4096


@functools.lru_cache(maxsize=1024)
def row_tiling(width: int, widest: int = 16384) -> dict[str, Any]:
    """Launch options. `widest` is the longest row whose working set fits the kernel's registers."""
    fits = width <= widest
    block = max(16, power_of_two(width)) if fits else _WALKING_BLOCK
    rows = max(1, _SMALLEST_TILE // block)
    return {"ROWS": rows, "BLOCK": block, "FITS": fits, "num_warps": min(16, rows * block // 512)}


@triton.jit
def tile_rows(tile: Tile, ROWS: tl.constexpr) -> Tile:
    return tl.cast(tile, tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]


@triton.jit
def load(Base: Tile, rows: Tile, columns: Tile, shape: tl.tuple, other: tl.constexpr = 0.0) -> Tile:
    inside = (rows < shape[0]) & (columns < shape[1])
    return tl.load(Base + rows * shape[1] + columns, inside, other).to(tl.float32)


@triton.jit
def store(Base: Tile, rows: Tile, columns: Tile, shape: tl.tuple, values: Tile) -> None:
    if Base is not None:
        tl.store(Base + rows * shape[1] + columns, values, (rows < shape[0]) & (columns < shape[1]))


@triton.jit
def parameter(Base: Tile, columns: Tile, width: Tile, absent: tl.constexpr) -> Tile:
    """A weight or bias, or a constant where there is none."""
    if Base is None:
        values = tl.full(columns.shape, absent, tl.float32)
    else:
        values = tl.load(Base + columns, columns < width, 0.0).to(tl.float32)
    return values


@triton.jit
def row_sum(values: Tile) -> Tile:
    return tl.sum(values, 1, keep_dims=True)


@triton.jit
def finite_or_zero(top: Tile) -> Tile:
    """What a softmax subtracts: the largest score, unless all are hidden."""
    return tl.where(top == -float("inf"), 0.0, top)


@triton.jit
def reciprocal_or_zero(total: Tile) -> Tile:
    return tl.where(total == 0, 0.0, 1 / total)


@triton.jit
def apply_mask(scores: Tile, Entries: Tile, inside: Tile) -> Tile:
    """Hides by selecting, since adding -inf would let a NaN through."""
    entries = tl.load(Entries, inside, 0)
    if Entries.dtype.element_ty.is_floating():
        bias = entries.to(tl.float32)
        scores = tl.where(bias == -float("inf"), bias, scores + bias)
    else:
        scores = tl.where(entries != 0, scores, -float("inf"))
    return scores


@triton.jit
def online_total(top: Tile, total: Tile, scores: Tile) -> tl.tuple:
    """Takes a further block into each row's top score and its sum of powers."""
    new_top = tl.maximum(top, tl.max(scores, 1, keep_dims=True))
    base = finite_or_zero(new_top)
    return new_top, total * tl.exp(top - base) + row_sum(tl.exp(scores - base))


@triton.jit(do_not_specialize=["count"])
def _column_sums(
    Partials: Tile,
    Outs: tl.tuple,
    count: Tile,
    width: Tile,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    columns = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    for which in tl.static_range(len(Outs)):
        if Outs[which] is not None:
            sums = tl.zeros((ROWS, BLOCK), tl.float32)
            for first in range(0, count, ROWS):
                rows = (first + tl.arange(0, ROWS)[:, None]).to(tl.int64) * len(Outs) + which
                sums += load(Partials, rows, columns[None, :], (count * len(Outs), width))
            tl.store(Outs[which] + columns, tl.sum(sums, 0), columns < width)


def new_partials(like: Tensor, programs: int, sums: int, zeroed: bool = False) -> Tensor:
    """A float32 row for each program and sum, so that no program needs a lock."""
    new = like.new_zeros if zeroed else like.new_empty
    return new((programs, sums, like.size(-1)), dtype=torch.float32)


def add_up_partials(partials: Tensor, *outs: Tensor | None) -> None:
    count, _, width = partials.shape
    launch(_column_sums, ceil_div(width, 32), partials, outs, count, width, ROWS=64, BLOCK=32)
