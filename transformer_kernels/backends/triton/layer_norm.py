"""Layer and RMS norm with dropout and a residual, tiled as `rows.py` describes.

The width is a compile-time constant: a model has few, and each then gets its widest loads.
"""

import triton
import triton.language as tl
from torch import Tensor

from ..gpu import blocks_to_fill
from .dropout import dropout, dropout_rate
from .launch import ceil_div, launch
from .rows import (
    Tile,
    add_up_partials,
    load,
    new_partials,
    parameter,
    row_sum,
    row_tiling,
    store,
    tile_rows,
)

_WIDEST_BACKWARD = 8192  # it holds five values for each element


@triton.jit
def _total(
    Input: Tile,
    Residual: Tile,
    Seed: Tile,
    rate: tl.tuple,
    rows: Tile,
    columns: Tile,
    shape: tl.tuple,
) -> Tile:
    total = dropout(load(Input, rows, columns, shape), Seed, rate, rows, columns)
    if Residual is not None:
        total += load(Residual, rows, columns, shape)
    return total


@triton.jit
def _moments(values: Tile, inside: Tile, count: Tile, RMS: tl.constexpr) -> tl.tuple:
    """The mean, and the sum of squares around it."""
    mean = tl.zeros((values.shape[0], 1), tl.float32)
    if not RMS:
        # The second term restores the low bits that summing around a large mean rounds away.
        mean = row_sum(values) / count
        mean += row_sum(tl.where(inside, values - mean, 0.0)) / count
    centred = tl.where(inside, values - mean, 0.0)
    return mean, row_sum(centred * centred)


@triton.jit
def _affine(normal: Tile, Weight: Tile, Bias: Tile, columns: Tile, WIDTH: tl.constexpr) -> Tile:
    return normal * parameter(Weight, columns, WIDTH, 1.0) + parameter(Bias, columns, WIDTH, 0.0)


@triton.jit(do_not_specialize=["count"])
def _forward(
    Out: Tile,
    Total: Tile,
    Stats: Tile,
    Input: Tile,
    Residual: Tile,
    Weight: Tile,
    Bias: Tile,
    Seed: Tile,
    rate: tl.tuple,
    eps: Tile,
    count: Tile,
    WIDTH: tl.constexpr,
    RMS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    FITS: tl.constexpr,
) -> None:
    rows, columns = tile_rows(tl.program_id(0), ROWS), tl.arange(0, BLOCK)[None, :]
    shape = (count, WIDTH)
    if FITS:
        total = _total(Input, Residual, Seed, rate, rows, columns, shape)
        store(Total, rows, columns, shape, total)
        mean, squares = _moments(total, columns < WIDTH, WIDTH, RMS)
    else:
        mean, squares = tl.zeros((ROWS, 1), tl.float32), tl.zeros((ROWS, 1), tl.float32)
        for start in range(0, WIDTH, BLOCK):
            block = _total(Input, Residual, Seed, rate, rows, start + columns, shape)
            store(Total, rows, start + columns, shape, block)
            # Chan's rule merges the moments of the block with those of all before it.
            size = tl.minimum(WIDTH - start, BLOCK)
            block_mean, block_squares = _moments(block, columns < size, size, RMS)
            step, share = block_mean - mean, size / (start + size)
            mean += step * share
            squares += block_squares + step * step * start * share
    inverse = 1 / tl.sqrt(squares / WIDTH + eps)
    if Stats is not None:
        tl.store(Stats + 2 * rows, mean, rows < count)
        tl.store(Stats + 2 * rows + 1, inverse, rows < count)
    if FITS:
        out = _affine((total - mean) * inverse, Weight, Bias, columns, WIDTH)
        store(Out, rows, columns, shape, out)
    else:
        for start in range(0, WIDTH, BLOCK):
            at = start + columns
            normal = (_total(Input, Residual, Seed, rate, rows, at, shape) - mean) * inverse
            store(Out, rows, at, shape, _affine(normal, Weight, Bias, at, WIDTH))


@triton.jit
def _terms(
    GradOut: Tile,
    Total: Tile,
    Weight: Tile,
    stats: tl.tuple,
    rows: Tile,
    columns: Tile,
    shape: tl.tuple,
) -> tl.tuple:
    """The output's gradient, the normalised row, and that row's gradient."""
    grad_out = load(GradOut, rows, columns, shape)
    normal = (load(Total, rows, columns, shape) - stats[0]) * stats[1]
    return grad_out, normal, grad_out * parameter(Weight, columns, shape[1], 1.0)


@triton.jit
def _store_gradients(
    Grads: tl.tuple,
    Seed: Tile,
    rate: tl.tuple,
    grad: Tile,
    rows: Tile,
    columns: Tile,
    shape: tl.tuple,
) -> None:
    if Grads[2] is not None:
        grad += load(Grads[2], rows, columns, shape)
    store(Grads[1], rows, columns, shape, grad)
    store(Grads[0], rows, columns, shape, dropout(grad, Seed, rate, rows, columns))


@triton.jit(do_not_specialize=["count"])
def _backward(
    GradOut: Tile,
    Grads: tl.tuple,  # of the input and the residual, to fill, and of the total, to add
    Partials: Tile,
    Total: Tile,
    Stats: Tile,
    Weight: Tile,
    Seed: Tile,
    rate: tl.tuple,
    count: Tile,
    WIDTH: tl.constexpr,
    RMS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    FITS: tl.constexpr,
) -> None:
    """A program takes every n-th tile, and sums the parameters' gradients over them."""
    columns, shape = tl.arange(0, BLOCK)[None, :], (count, WIDTH)
    if Partials is not None:
        Partials += tl.program_id(0).to(tl.int64) * 2 * WIDTH + columns
    grad_weight = tl.zeros((ROWS, BLOCK), tl.float32)
    grad_bias = tl.zeros((ROWS, BLOCK), tl.float32)
    for tile in range(tl.program_id(0), tl.cdiv(count, ROWS), tl.num_programs(0)):
        rows = tile_rows(tile, ROWS)
        mean = tl.load(Stats + 2 * rows, rows < count, 0.0)
        stats = (mean, tl.load(Stats + 2 * rows + 1, rows < count, 0.0))
        if FITS:
            grad_out, normal, grad = _terms(GradOut, Total, Weight, stats, rows, columns, shape)
            grad_weight += grad_out * normal
            grad_bias += grad_out
            along_ones = 0.0 if RMS else row_sum(grad)
            grad -= (along_ones + normal * row_sum(grad * normal)) / WIDTH
            _store_gradients(Grads, Seed, rate, grad * stats[1], rows, columns, shape)
        else:
            along_ones = tl.zeros((ROWS, 1), tl.float32)
            along_normal = tl.zeros((ROWS, 1), tl.float32)
            for start in range(0, WIDTH, BLOCK):
                at = start + columns
                grad_out, normal, grad = _terms(GradOut, Total, Weight, stats, rows, at, shape)
                along_ones += 0.0 if RMS else row_sum(grad)
                along_normal += row_sum(grad * normal)
                if Partials is not None:  # the program's own row, so the order is fixed
                    tl.atomic_add(Partials + start, grad_out * normal, at < WIDTH, sem="relaxed")
                    tl.atomic_add(Partials + WIDTH + start, grad_out, at < WIDTH, sem="relaxed")
            for start in range(0, WIDTH, BLOCK):
                at = start + columns
                grad_out, normal, grad = _terms(GradOut, Total, Weight, stats, rows, at, shape)
                grad -= (along_ones + normal * along_normal) / WIDTH
                _store_gradients(Grads, Seed, rate, grad * stats[1], rows, at, shape)
    if FITS and Partials is not None:
        tl.store(Partials, tl.sum(grad_weight, 0, keep_dims=True), columns < WIDTH)
        tl.store(Partials + WIDTH, tl.sum(grad_bias, 0, keep_dims=True), columns < WIDTH)


def layer_norm_forward(
    out: Tensor,
    total: Tensor | None,
    stats: Tensor | None,
    input: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    seed: Tensor | None,
    dropout_p: float,
    eps: float,
    rms: bool,
) -> None:
    width = input.size(-1)
    count, tiling = input.numel() // width, row_tiling(width)
    args = (total, stats, input, residual, weight, bias, seed, dropout_rate(dropout_p), eps, count)
    launch(_forward, ceil_div(count, tiling["ROWS"]), out, *args, width, rms, **tiling)


def layer_norm_backward(
    grad_input: Tensor,
    grad_residual: Tensor | None,
    grad_weight: Tensor | None,
    grad_bias: Tensor | None,
    grad_out: Tensor,
    grad_total: Tensor | None,
    total: Tensor,
    stats: Tensor,
    weight: Tensor | None,
    seed: Tensor | None,
    dropout_p: float,
    rms: bool,
) -> None:
    width = total.size(-1)
    count, tiling = total.numel() // width, row_tiling(width, _WIDEST_BACKWARD)
    programs, partials = ceil_div(count, tiling["ROWS"]), None
    if grad_weight is not None or grad_bias is not None:
        programs = min(programs, blocks_to_fill(total) * 4 // tiling["num_warps"])
        partials = new_partials(total, programs, 2, zeroed=not tiling["FITS"])
    grads = (grad_input, grad_residual, grad_total)
    args = (grads, partials, total, stats, weight, seed, dropout_rate(dropout_p), count)
    launch(_backward, programs, grad_out, *args, width, rms, **tiling)
    if partials is not None:
        add_up_partials(partials, grad_weight, grad_bias)
