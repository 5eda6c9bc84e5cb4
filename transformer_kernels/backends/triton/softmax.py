"""Softmax along rows, tiled as `rows.py` describes.

The width is not a constant, as it is in the norms, because it is often a sequence's length.
"""

import functools

import triton
import triton.language as tl
from torch import Tensor

from .launch import Kernel, Pointer, broadcast_strides, kernel, power_of_two
from .rows import (
    finite_or_zero,
    load,
    online_softmax,
    reciprocal_or_zero,
    row_tiling,
    store,
    sum_of_rows,
    tile_rows,
)


@triton.jit
def _mask_offsets(rows: tl.tensor, sizes: tl.tuple, strides: tl.tuple) -> tl.tensor:
    offsets = tl.zeros(rows.shape, tl.int64)
    for dim in tl.static_range(len(sizes)):
        offsets += rows % sizes[dim] * strides[dim]
        rows //= sizes[dim]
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
    strides: tl.tuple,  # the width; then the leading sizes and a mask's strides, reversed
    num_rows: tl.int64,
    num_queries: tl.int32,
    scale: tl.float32,
    IS_CAUSAL: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    FITS: tl.constexpr,
) -> None:
    rows, columns = tile_rows(tl.program_id(0), ROWS), tl.arange(0, BLOCK)[None, :]
    width = strides[0]
    shape = (num_rows, width)
    if mask_ptr is not None:
        leading_sizes, mask_strides = strides[1:]
        mask_ptr += _mask_offsets(rows, leading_sizes, mask_strides)
    ends = tl.minimum(rows % num_queries + 1, width).to(tl.int32) if IS_CAUSAL else width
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
    strides: tl.tuple,  # the width
    num_rows: tl.int64,
    scale: tl.float32,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    FITS: tl.constexpr,
) -> None:
    rows, columns = tile_rows(tl.program_id(0), ROWS), tl.arange(0, BLOCK)[None, :]
    shape = (num_rows, strides[0])
    if FITS:
        grad, out = load(grad_out_ptr, rows, columns, shape), load(out_ptr, rows, columns, shape)
        store(grad_x_ptr, rows, columns, shape, (grad - sum_of_rows(grad * out)) * out * scale)
    else:
        delta = tl.zeros((ROWS, 1), tl.float32)
        for start in range(0, strides[0], BLOCK):
            at = start + columns
            delta += sum_of_rows(
                load(grad_out_ptr, rows, at, shape) * load(out_ptr, rows, at, shape)
            )
        for start in range(0, strides[0], BLOCK):
            at = start + columns
            centred = load(grad_out_ptr, rows, at, shape) - delta
            store(grad_x_ptr, rows, at, shape, centred * load(out_ptr, rows, at, shape) * scale)


@functools.cache
def _forward(block: int, is_causal: bool) -> Kernel:
    return Kernel(softmax_forward_kernel, IS_CAUSAL=is_causal, **row_tiling(block))


@functools.cache
def _backward(block: int) -> Kernel:
    return Kernel(softmax_backward_kernel, **row_tiling(block))


def softmax_forward(
    out: Tensor, input: Tensor, mask: Tensor | None, scale: float, is_causal: bool
) -> None:
    shape = input.shape
    rows, forward = input.numel() // shape[-1], _forward(power_of_two(shape[-1]), is_causal)
    strides: tuple[object, ...] = (shape[-1],)
    if mask is not None:
        strides += ((*shape[-2::-1], 1), (*reversed(broadcast_strides(mask) or ()), 0))
    queries = shape[-2] if is_causal else 1
    programs = -(-rows // forward.constants["ROWS"])
    forward.launch(programs, (out, input, mask), strides, rows, queries, scale)


def softmax_backward(grad_input: Tensor, grad_out: Tensor, out: Tensor, scale: float) -> None:
    width = out.size(-1)
    rows, backward = out.numel() // width, _backward(power_of_two(width))
    programs = -(-rows // backward.constants["ROWS"])
    backward.launch(programs, (grad_input, grad_out, out), (width,), rows, scale)
