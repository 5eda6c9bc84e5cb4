"""What the row kernels share: their tiling, loads and stores, and sums down columns.

A program owns a tile of whole rows, several if they are narrow. A row that fits the tile is read
once and stays in registers; a wider one is read more than once, and found in L2 after the first.
"""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import Kernel, Pointer, ceil_div, kernel, power_of_two

_SMALLEST_TILE = 2048  # 16 elements a thread at 4 warps
_LOOP_BLOCK = 4096
_ELEMENTS_A_WARP = 512
_SUM_TILE, _SUM_PROGRAMS = 4096, 128


def row_tiling(width: int, widest: int = 16384) -> dict[str, Any]:
    """Launch options. `widest` is the longest row whose working set fits the kernel's registers."""
    fits = width <= widest
    block = max(16, power_of_two(width)) if fits else _LOOP_BLOCK
    rows = max(1, _SMALLEST_TILE // block)
    warps = min(16, rows * block // _ELEMENTS_A_WARP)
    return {"ROWS": rows, "BLOCK": block, "FITS": fits, "num_warps": warps}


@triton.jit
def as_multiple(value: tl.tensor, FACTOR: tl.constexpr) -> tl.tensor:
    """The same value, in a form from which the compiler can tell that it is a multiple."""
    return value // FACTOR * FACTOR


@triton.jit
def tile_rows(tile: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    return tl.cast(tile, tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]


@triton.jit
def load(
    ptr: Pointer, rows: tl.tensor, columns: tl.tensor, shape: tl.tuple, other: tl.constexpr = 0.0
) -> tl.tensor:
    inside = (rows < shape[0]) & (columns < shape[1])
    return tl.load(ptr + rows * shape[1] + columns, inside, other).to(tl.float32)


@triton.jit
def store(
    ptr: Pointer, rows: tl.tensor, columns: tl.tensor, shape: tl.tuple, values: tl.tensor
) -> None:
    if ptr is not None:
        tl.store(ptr + rows * shape[1] + columns, values, (rows < shape[0]) & (columns < shape[1]))


@triton.jit
def parameter(
    ptr: Pointer, columns: tl.tensor, width: tl.tensor, absent: tl.constexpr
) -> tl.tensor:
    """A weight or bias, or a constant where there is none."""
    if ptr is None:
        values = tl.full(columns.shape, absent, tl.float32)
    else:
        values = tl.load(ptr + columns, columns < width, 0.0).to(tl.float32)
    return values


@triton.jit
def sum_of_rows(values: tl.tensor) -> tl.tensor:
    return tl.sum(values, 1, keep_dims=True)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """Near zero, where 1 - e^-2x would cancel, it is a minimax polynomial."""
    square, power = x * x, tl.exp(tl.abs(x) * -2.0)
    p = (square * -5.704042525e-3 + 2.063786149e-2) * square - 5.373915650e-2
    p = (p * square + 1.333143175e-1) * square - 3.333328128e-1
    large = (1 - power) / (1 + power)
    return tl.where(tl.abs(x) < 0.625, x + x * square * p, tl.where(x < 0, -large, large))


@triton.jit
def finite_or_zero(row_max: tl.tensor) -> tl.tensor:
    """What a softmax subtracts: the largest score, unless all are hidden."""
    return tl.where(row_max == -float("inf"), 0.0, row_max)


@triton.jit
def reciprocal_or_zero(row_sum: tl.tensor) -> tl.tensor:
    return tl.where(row_sum == 0, 0.0, 1 / row_sum)


@triton.jit
def online_softmax(row_max: tl.tensor, row_sum: tl.tensor, scores: tl.tensor) -> tl.tuple:
    """Takes a further block into each row's maximum and its sum of exponentials."""
    new_max = tl.maximum(row_max, tl.max(scores, 1, keep_dims=True))
    base = finite_or_zero(new_max)
    return new_max, row_sum * tl.exp(row_max - base) + sum_of_rows(tl.exp(scores - base))


@kernel
def column_sums(
    partials_ptr: Pointer,
    first_ptr: Pointer,
    second_ptr: Pointer,
    num_rows: tl.int32,
    SUMS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    which, tile = tl.program_id(0) % SUMS, tl.program_id(0) // SUMS
    columns = tile * BLOCK + tl.arange(0, BLOCK)
    acc = tl.zeros((ROWS, BLOCK), tl.float32)
    for start in range(0, num_rows, ROWS):
        rows = (start + tl.arange(0, ROWS)[:, None]).to(tl.int64) * SUMS + which
        acc += load(partials_ptr, rows, columns[None, :], (num_rows * SUMS, WIDTH))
    sums = tl.sum(acc, 0)
    if first_ptr is not None:
        tl.store(first_ptr + columns, sums, (columns < WIDTH) & (which == 0))
    if second_ptr is not None:
        tl.store(second_ptr + columns, sums, (columns < WIDTH) & (which == 1))


@functools.cache
def _column_sums(sums: int, width: int) -> Kernel:
    block = min(max(32, power_of_two(width // _SUM_PROGRAMS)), _SUM_TILE // 4)
    return Kernel(column_sums, SUMS=sums, WIDTH=width, ROWS=_SUM_TILE // block, BLOCK=block)


def new_partials(like: Tensor, programs: int, sums: int, zeroed: bool = False) -> Tensor:
    """A float32 row for each program and sum, so that no program needs a lock."""
    new = like.new_zeros if zeroed else like.new_empty
    return new((programs, sums, like.size(-1)), dtype=torch.float32)


def add_up_partials(partials: Tensor, first: Tensor | None, second: Tensor | None = None) -> None:
    rows, sums, width = partials.shape
    summer = _column_sums(sums, width)
    programs = sums * ceil_div(width, summer.constants["BLOCK"])
    summer.launch(programs, (partials, first, second), None, rows)
