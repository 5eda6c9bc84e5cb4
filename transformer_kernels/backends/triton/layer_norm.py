"""Layer and RMS norm with dropout and a residual, tiled as `rows.py` describes.

The width is a compile-time constant: a model has few, and each then gets its widest loads.
"""

import functools

import triton
import triton.language as tl
from torch import Tensor

from ..gpu import blocks_to_fill
from .dropout import dropout, dropout_rate
from .launch import Kernel, Pointer, kernel
from .rows import (
    add_up_partials,
    load,
    new_partials,
    parameter,
    row_tiling,
    store,
    sum_of_rows,
    tile_rows,
)

_WIDEST_BACKWARD = 8192  # it holds five values for each element


@triton.jit
def _load_sum(
    x_ptr: Pointer,
    residual_ptr: Pointer,
    seed_ptr: Pointer,
    rate: tl.tuple,
    rows: tl.tensor,
    columns: tl.tensor,
    shape: tl.tuple,
) -> tl.tensor:
    x = dropout(load(x_ptr, rows, columns, shape), seed_ptr, rate, rows, columns)
    if residual_ptr is not None:
        x += load(residual_ptr, rows, columns, shape)
        if x_ptr.dtype == residual_ptr.dtype:  # rounded, as the backward pass will read it
            x = x.to(x_ptr.dtype.element_ty).to(tl.float32)
    return x


@triton.jit
def _moments(x: tl.tensor, inside: tl.tensor, count: tl.tensor, RMS: tl.constexpr) -> tl.tuple:
    """The mean, and the sum of squares around it."""
    mean = tl.zeros((x.shape[0], 1), tl.float32)
    if not RMS:
        # The second term restores the low bits that summing around a large mean rounds away.
        mean = sum_of_rows(x) / count
        mean += sum_of_rows(tl.where(inside, x - mean, 0.0)) / count
    centred = tl.where(inside, x - mean, 0.0)
    return mean, sum_of_rows(centred * centred)


@triton.jit
def _affine(
    x_hat: tl.tensor,
    weight_ptr: Pointer,
    bias_ptr: Pointer,
    columns: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    weight = parameter(weight_ptr, columns, WIDTH, 1.0)
    return x_hat * weight + parameter(bias_ptr, columns, WIDTH, 0.0)


@kernel
def norm_forward_kernel(
    out_ptr: Pointer,
    sum_ptr: Pointer,
    stats_ptr: Pointer,
    x_ptr: Pointer,
    residual_ptr: Pointer,
    weight_ptr: Pointer,
    bias_ptr: Pointer,
    seed_ptr: Pointer,
    num_rows: tl.int64,
    eps: tl.float32,
    threshold: tl.int32,
    keep_scale: tl.float32,
    WIDTH: tl.constexpr,
    RMS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    FITS: tl.constexpr,
) -> None:
    rows, columns = tile_rows(tl.program_id(0), ROWS), tl.arange(0, BLOCK)[None, :]
    shape, rate = (num_rows, WIDTH), (threshold, keep_scale)
    if FITS:
        x = _load_sum(x_ptr, residual_ptr, seed_ptr, rate, rows, columns, shape)
        store(sum_ptr, rows, columns, shape, x)
        mean, squares = _moments(x, columns < WIDTH, WIDTH, RMS)
    else:
        mean, squares = tl.zeros((ROWS, 1), tl.float32), tl.zeros((ROWS, 1), tl.float32)
        for start in range(0, WIDTH, BLOCK):
            block = _load_sum(x_ptr, residual_ptr, seed_ptr, rate, rows, start + columns, shape)
            store(sum_ptr, rows, start + columns, shape, block)
            # Chan's rule merges the moments of the block with those of all before it.
            size = tl.minimum(WIDTH - start, BLOCK)
            block_mean, block_squares = _moments(block, columns < size, size, RMS)
            step, share = block_mean - mean, size / (start + size)
            mean += step * share
            squares += block_squares + step * step * start * share
    rstd = 1 / tl.sqrt(squares / WIDTH + eps)
    if stats_ptr is not None:
        tl.store(stats_ptr + 2 * rows, mean, rows < num_rows)
        tl.store(stats_ptr + 2 * rows + 1, rstd, rows < num_rows)
    if FITS:
        out = _affine((x - mean) * rstd, weight_ptr, bias_ptr, columns, WIDTH)
        store(out_ptr, rows, columns, shape, out)
    else:
        for start in range(0, WIDTH, BLOCK):
            at = start + columns
            x_hat = (_load_sum(x_ptr, residual_ptr, seed_ptr, rate, rows, at, shape) - mean) * rstd
            store(out_ptr, rows, at, shape, _affine(x_hat, weight_ptr, bias_ptr, at, WIDTH))


@triton.jit
def _load_terms(
    ptrs: tl.tuple, stats: tl.tuple, rows: tl.tensor, columns: tl.tensor, shape: tl.tuple
) -> tl.tuple:
    """The output's gradient, the normalised row, and that row's gradient."""
    grad_out = load(ptrs[0], rows, columns, shape)
    x_hat = (load(ptrs[1], rows, columns, shape) - stats[0]) * stats[1]
    return grad_out, x_hat, grad_out * parameter(ptrs[2], columns, shape[1], 1.0)


@triton.jit
def _store_gradients(
    ptrs: tl.tuple,
    seed_ptr: Pointer,
    rate: tl.tuple,
    grad: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    shape: tl.tuple,
) -> None:
    if ptrs[2] is not None:
        grad += load(ptrs[2], rows, columns, shape)
    store(ptrs[1], rows, columns, shape, grad)
    store(ptrs[0], rows, columns, shape, dropout(grad, seed_ptr, rate, rows, columns))


@kernel
def norm_backward_kernel(
    grad_x_ptr: Pointer,
    grad_residual_ptr: Pointer,
    partials_ptr: Pointer,
    grad_out_ptr: Pointer,
    grad_sum_ptr: Pointer,
    sum_ptr: Pointer,
    stats_ptr: Pointer,
    weight_ptr: Pointer,
    seed_ptr: Pointer,
    num_rows: tl.int64,
    threshold: tl.int32,
    keep_scale: tl.float32,
    WIDTH: tl.constexpr,
    RMS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    FITS: tl.constexpr,
) -> None:
    """A program takes every n-th tile, and sums the parameters' gradients over them."""
    columns, shape, rate = tl.arange(0, BLOCK)[None, :], (num_rows, WIDTH), (threshold, keep_scale)
    inputs, grads = (
        (grad_out_ptr, sum_ptr, weight_ptr),
        (grad_x_ptr, grad_residual_ptr, grad_sum_ptr),
    )
    if partials_ptr is not None:
        partials_ptr += tl.program_id(0).to(tl.int64) * 2 * WIDTH + columns
    grad_weight = tl.zeros((ROWS, BLOCK), tl.float32)
    grad_bias = tl.zeros((ROWS, BLOCK), tl.float32)
    for tile in range(tl.program_id(0), tl.cdiv(num_rows, ROWS), tl.num_programs(0)):
        rows = tile_rows(tile, ROWS)
        mean = tl.load(stats_ptr + 2 * rows, rows < num_rows, 0.0)
        rstd = tl.load(stats_ptr + 2 * rows + 1, rows < num_rows, 0.0)
        if FITS:
            grad_out, x_hat, grad = _load_terms(inputs, (mean, rstd), rows, columns, shape)
            grad_weight += grad_out * x_hat
            grad_bias += grad_out
            along_ones = 0.0 if RMS else sum_of_rows(grad)
            grad -= (along_ones + x_hat * sum_of_rows(grad * x_hat)) / WIDTH
            _store_gradients(grads, seed_ptr, rate, grad * rstd, rows, columns, shape)
        else:
            along_ones = tl.zeros((ROWS, 1), tl.float32)
            along_x_hat = tl.zeros((ROWS, 1), tl.float32)
            for start in range(0, WIDTH, BLOCK):
                at = start + columns
                grad_out, x_hat, grad = _load_terms(inputs, (mean, rstd), rows, at, shape)
                along_ones += 0.0 if RMS else sum_of_rows(grad)
                along_x_hat += sum_of_rows(grad * x_hat)
                if partials_ptr is not None:  # the program's own row, so the order is fixed
                    tl.atomic_add(partials_ptr + start, grad_out * x_hat, at < WIDTH, sem="relaxed")
                    tl.atomic_add(partials_ptr + WIDTH + start, grad_out, at < WIDTH, sem="relaxed")
            for start in range(0, WIDTH, BLOCK):
                at = start + columns
                grad_out, x_hat, grad = _load_terms(inputs, (mean, rstd), rows, at, shape)
                grad -= (along_ones + x_hat * along_x_hat) / WIDTH
                _store_gradients(grads, seed_ptr, rate, grad * rstd, rows, at, shape)
    if FITS and partials_ptr is not None:
        tl.store(partials_ptr, tl.sum(grad_weight, 0, keep_dims=True), columns < WIDTH)
        tl.store(partials_ptr + WIDTH, tl.sum(grad_bias, 0, keep_dims=True), columns < WIDTH)


@functools.cache
def _forward(width: int, rms: bool) -> Kernel:
    return Kernel(norm_forward_kernel, WIDTH=width, RMS=rms, **row_tiling(width))


@functools.cache
def _backward(width: int, rms: bool) -> Kernel:
    return Kernel(norm_backward_kernel, WIDTH=width, RMS=rms, **row_tiling(width, _WIDEST_BACKWARD))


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
    width = input.shape[-1]
    rows, forward = input.numel() // width, _forward(width, rms)
    tensors = (out, total, stats, input, residual, weight, bias, seed)
    programs = -(-rows // forward.constants["ROWS"])
    forward.launch(programs, tensors, None, rows, eps, *dropout_rate(dropout_p))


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
    width = total.shape[-1]
    rows, backward = total.numel() // width, _backward(width, rms)
    tiling, partials = backward.constants, None
    programs = -(-rows // tiling["ROWS"])
    if grad_weight is not None or grad_bias is not None:
        programs = min(programs, blocks_to_fill(total) * 4 // tiling["num_warps"])
        partials = new_partials(total, programs, 2, zeroed=not tiling["FITS"])
    tensors = (
        grad_input,
        grad_residual,
        partials,
        grad_out,
        grad_total,
        total,
        stats,
        weight,
        seed,
    )
    backward.launch(programs, tensors, None, rows, *dropout_rate(dropout_p))
    if partials is not None:
        add_up_partials(partials, grad_weight, grad_bias)
