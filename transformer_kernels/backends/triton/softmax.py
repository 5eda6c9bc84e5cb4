"""Softmax along rows, tiled as `rows.py` describes.

The width is not a constant, as it is in the norms, because it is often a sequence's length.
"""

import functools
import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import Kernel, Pointer, broadcast_strides, kernel, power_of_two
from .rows import (
    as_multiple,
    finite_or_zero,
    load,
    online_softmax,
    reciprocal_or_zero,
    row_tiling,
    store,
    sum_of_rows,
    tile_rows,
)

_WIDEST_LOAD = 8  # elements
_HUGE = 2**30


@triton.jit
def _mask_offsets(rows: tl.tensor, dims: tl.tuple) -> tl.tensor:
    """`dims` has (rows in a step, steps, stride) for each dimension that the mask has."""
    offsets = tl.zeros(rows.shape, tl.int64)
    for index in tl.static_range(len(dims)):
        step, steps, stride = dims[index]
        offsets += (rows // step % steps).to(tl.int64) * stride
    return offsets


@triton.jit
def _scores(
    x_ptr: Pointer,
    mask_ptr: Pointer,
    rows: tl.tensor,
    columns: tl.tensor,
    shape: tl.tuple,
    ends: tl.tensor,
    scale: tl.tensor,
) -> tl.tensor:
    scores = load(x_ptr, rows, columns, shape) * scale
    visible = columns < ends
    if mask_ptr is not None:
        entries = tl.load(mask_ptr + columns, (rows < shape[0]) & (columns < shape[1]), 0)
        if mask_ptr.dtype.element_ty.is_floating():
            scores += entries.to(tl.float32)
            visible &= entries.to(tl.float32) != -float("inf")  # adding would let a NaN through
        else:
            visible &= entries != 0
    return tl.where(visible, scores, -float("inf"))


@kernel
def softmax_forward_kernel(
    out_ptr: Pointer,
    x_ptr: Pointer,
    mask_ptr: Pointer,
    mask_dims: tl.tuple,
    num_rows: tl.int64,
    width: tl.int32,
    num_queries: tl.int32,
    scale: tl.float32,
    IS_CAUSAL: tl.constexpr,
    IS_HUGE: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    FITS: tl.constexpr,
) -> None:
    rows, columns = tile_rows(tl.program_id(0), ROWS), tl.arange(0, BLOCK)[None, :]
    width = as_multiple(width, ALIGNMENT)
    divisible_rows = rows if IS_HUGE else rows.to(tl.int32)  # 64-bit division is slow
    shape = (num_rows, width)
    if mask_ptr is not None:
        dims = mask_dims  # Triton 3.6 loses a nested 1 unless it is assigned once
        mask_ptr += _mask_offsets(divisible_rows, dims)
    ends = tl.minimum(divisible_rows % num_queries + 1, width).to(tl.int32) if IS_CAUSAL else width
    if FITS:
        scores = _scores(x_ptr, mask_ptr, rows, columns, shape, ends, scale)
        p = tl.exp(scores - finite_or_zero(tl.max(scores, 1, keep_dims=True)))
        row_sum = sum_of_rows(p)
    else:
        row_max = tl.full((ROWS, 1), -float("inf"), tl.float32)
        row_sum = tl.zeros((ROWS, 1), tl.float32)
        for start in range(0, width, BLOCK):
            block = _scores(x_ptr, mask_ptr, rows, start + columns, shape, ends, scale)
            row_max, row_sum = online_softmax(row_max, row_sum, block)
    inverse = 1 / row_sum if mask_ptr is None and not IS_CAUSAL else reciprocal_or_zero(row_sum)
    if FITS:
        store(out_ptr, rows, columns, shape, p * inverse)
    else:
        for start in range(0, width, BLOCK):
            block = _scores(x_ptr, mask_ptr, rows, start + columns, shape, ends, scale)
            p = tl.exp(block - finite_or_zero(row_max))
            store(out_ptr, rows, start + columns, shape, p * inverse)


@kernel
def softmax_backward_kernel(
    grad_x_ptr: Pointer,
    grad_out_ptr: Pointer,
    out_ptr: Pointer,
    num_rows: tl.int64,
    width: tl.int32,
    scale: tl.float32,
    ALIGNMENT: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    FITS: tl.constexpr,
) -> None:
    rows, columns = tile_rows(tl.program_id(0), ROWS), tl.arange(0, BLOCK)[None, :]
    width = as_multiple(width, ALIGNMENT)
    shape = (num_rows, width)
    if FITS:
        grad, out = load(grad_out_ptr, rows, columns, shape), load(out_ptr, rows, columns, shape)
        store(grad_x_ptr, rows, columns, shape, (grad - sum_of_rows(grad * out)) * out * scale)
    else:
        delta = tl.zeros((ROWS, 1), tl.float32)
        for start in range(0, width, BLOCK):
            at = start + columns
            delta += sum_of_rows(
                load(grad_out_ptr, rows, at, shape) * load(out_ptr, rows, at, shape)
            )
        for start in range(0, width, BLOCK):
            at = start + columns
            centred = load(grad_out_ptr, rows, at, shape) - delta
            store(grad_x_ptr, rows, at, shape, centred * load(out_ptr, rows, at, shape) * scale)


@functools.cache
def _forward(block: int, alignment: int, is_causal: bool, is_huge: bool) -> Kernel:
    constants: Any = {"ALIGNMENT": alignment, "IS_CAUSAL": is_causal, "IS_HUGE": is_huge}
    return Kernel(softmax_forward_kernel, **constants, **row_tiling(block))


@functools.cache
def _backward(block: int, alignment: int) -> Kernel:
    return Kernel(softmax_backward_kernel, ALIGNMENT=alignment, **row_tiling(block))


def _mask_dims(shape: torch.Size, mask: Tensor) -> tuple[tuple[int, int, int], ...]:
    dims, step = [], 1
    for size, stride in zip(shape[-2::-1], reversed(broadcast_strides(mask) or ()), strict=True):
        if stride:
            dims.append((step, size, stride))
        step *= size
    return tuple(dims) or ((1, 1, 0),)


def softmax_forward(
    out: Tensor, input: Tensor, mask: Tensor | None, scale: float, is_causal: bool
) -> None:
    shape = input.shape
    width = shape[-1]
    rows, alignment = input.numel() // width, math.gcd(width, _WIDEST_LOAD)
    forward = _forward(power_of_two(width), alignment, is_causal, rows >= _HUGE)
    mask_dims = ((1, 1, 0),) if mask is None else _mask_dims(shape, mask)
    programs, queries = -(-rows // forward.constants["ROWS"]), shape[-2] if is_causal else 1
    forward.launch(programs, (out, input, mask), mask_dims, rows, width, queries, scale)


def softmax_backward(grad_input: Tensor, grad_out: Tensor, out: Tensor, scale: float) -> None:
    width = out.shape[-1]
    backward = _backward(power_of_two(width), math.gcd(width, _WIDEST_LOAD))
    rows = out.numel() // width
    programs = -(-rows // backward.constants["ROWS"])
    backward.launch(programs, (grad_input, grad_out, out), None, rows, width, scale)
