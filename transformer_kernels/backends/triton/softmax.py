"""Softmax along rows, tiled as `rows.py` describes."""

import triton
import triton.language as tl
from torch import Tensor

from .launch import broadcast_strides, ceil_div, launch
from .rows import (
    Tile,
    apply_mask,
    finite_or_zero,
    load,
    online_total,
    reciprocal_or_zero,
    row_sum,
    row_tiling,
    store,
    tile_rows,
)


@triton.jit
def _mask_offsets(rows: Tile, sizes: tl.tuple, strides: tl.tuple) -> Tile:
    offsets = tl.zeros(rows.shape, tl.int64)
    for dim in tl.static_range(len(sizes)):
        offsets += rows % sizes[dim] * strides[dim]
        rows //= sizes[dim]
    return offsets


@triton.jit
def _scores(
    Input: Tile, Mask: Tile, rows: Tile, columns: Tile, shape: tl.tuple, ends: Tile, scale: Tile
) -> Tile:
    scores = load(Input, rows, columns, shape) * scale
    if Mask is not None:
        scores = apply_mask(scores, Mask + columns, (rows < shape[0]) & (columns < shape[1]))
    return tl.where(columns < ends, scores, -float("inf"))


@triton.jit(do_not_specialize=["count", "causal_rows"])
def _forward(
    Out: Tile,
    Input: Tile,
    Mask: Tile,
    mask_sizes: tl.tuple,  # the input's leading sizes, innermost first
    mask_strides: tl.tuple,
    count: Tile,
    width: Tile,
    causal_rows: Tile,
    scale: Tile,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    FITS: tl.constexpr,
) -> None:
    rows, columns = tile_rows(tl.program_id(0), ROWS), tl.arange(0, BLOCK)[None, :]
    shape = (count, width)
    MaskRows = None if Mask is None else Mask + _mask_offsets(rows, mask_sizes, mask_strides)
    ends = width if causal_rows is None else tl.minimum(rows % causal_rows + 1, width).to(tl.int32)
    if FITS:
        scores = _scores(Input, MaskRows, rows, columns, shape, ends, scale)
        powers = tl.exp(scores - finite_or_zero(tl.max(scores, 1, keep_dims=True)))
        total = row_sum(powers)
    else:
        top, total = tl.full((ROWS, 1), -float("inf"), tl.float32), tl.zeros((ROWS, 1), tl.float32)
        for start in range(0, width, BLOCK):
            block = _scores(Input, MaskRows, rows, start + columns, shape, ends, scale)
            top, total = online_total(top, total, block)
    factor = 1 / total if Mask is None and causal_rows is None else reciprocal_or_zero(total)
    if FITS:
        store(Out, rows, columns, shape, powers * factor)
    else:
        for start in range(0, width, BLOCK):
            block = _scores(Input, MaskRows, rows, start + columns, shape, ends, scale)
            store(Out, rows, start + columns, shape, tl.exp(block - finite_or_zero(top)) * factor)


@triton.jit(do_not_specialize=["count"])
def _backward(
    GradInput: Tile,
    GradOut: Tile,
    Out: Tile,
    count: Tile,
    width: Tile,
    scale: Tile,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    FITS: tl.constexpr,
) -> None:
    rows, columns = tile_rows(tl.program_id(0), ROWS), tl.arange(0, BLOCK)[None, :]
    shape = (count, width)
    if FITS:
        grad, out = load(GradOut, rows, columns, shape), load(Out, rows, columns, shape)
        store(GradInput, rows, columns, shape, (grad - row_sum(grad * out)) * out * scale)
    else:
        mean = tl.zeros((ROWS, 1), tl.float32)
        for start in range(0, width, BLOCK):
            at = start + columns
            mean += row_sum(load(GradOut, rows, at, shape) * load(Out, rows, at, shape))
        for start in range(0, width, BLOCK):
            at = start + columns
            centred = load(GradOut, rows, at, shape) - mean
            store(GradInput, rows, at, shape, centred * load(Out, rows, at, shape) * scale)


def softmax_forward(
    out: Tensor, input: Tensor, mask: Tensor | None, scale: float, is_causal: bool
) -> None:
    width = input.size(-1)
    count, tiling = input.numel() // width, row_tiling(width)
    strides = broadcast_strides(mask)
    layout = (None, None) if strides is None else ((*input.shape[-2::-1], 1), (*strides[::-1], 0))
    args = (input, mask, *layout, count, width, input.size(-2) if is_causal else None, scale)
    launch(_forward, ceil_div(count, tiling["ROWS"]), out, *args, **tiling)


def softmax_backward(grad_input: Tensor, grad_out: Tensor, out: Tensor, scale: float) -> None:
    width = out.size(-1)
    count, tiling = out.numel() // width, row_tiling(width)
    programs = ceil_div(count, tiling["ROWS"])
    launch(_backward, programs, grad_input, grad_out, out, count, width, scale, **tiling)
