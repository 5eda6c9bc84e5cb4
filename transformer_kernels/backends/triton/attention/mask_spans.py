"""Makes a dense mask ready for the attention kernels, in one pass over it.

Each row gets a span: its first visible key, the end of its visible keys, and that end again if all
between them are visible with no bias, or else 0. Spans do not depend on the tiles, so one summary
serves forward and backward. A mask whose rows do not start on 16 elements is also copied to one
whose rows do, because only those can be read with wide, asynchronous loads.
"""

import functools
import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ... import shared_masks
from ..launch import Kernel, Pointer, broadcast_strides, ceil_div, kernel
from .sequence import Sequence
from .tile_table import SHORT

_SPAN = tl.constexpr(3)
_ROW_ALIGNMENT = 16
_ROWS, _BLOCK = 8, 512


@triton.jit
def load_spans(
    spans_ptr: Pointer,
    mask_strides: tl.tuple,
    seq: Sequence,
    head: tl.tensor,
    queries: tl.tensor,
    C: tl.constexpr,
) -> tl.tuple:
    """Spans are contiguous, and broadcast wherever the mask does."""
    row = tl.where(mask_strides[0] == 0, 0, seq.batch)
    row = tl.where(mask_strides[1] == 0, row, row * C.HEADS + head)
    rows = tl.where(mask_strides[2] == 0, row, row * seq.num_queries + queries)
    spans_ptr += rows * _SPAN
    return tl.load(spans_ptr), tl.load(spans_ptr + 1), tl.load(spans_ptr + 2)


@kernel
def summarize_mask(
    mask_ptr: Pointer,
    copy_ptr: Pointer,
    spans_ptr: Pointer,
    strides: tl.tuple,
    num_rows: tl.int64,
    heads: tl.int32,
    num_queries: tl.int32,
    num_keys: tl.int32,
    ROW_ALIGNMENT: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    head = rows // num_queries
    mask_ptr += head // heads * strides[0] + head % heads * strides[1]
    mask_ptr += rows % num_queries * strides[2]
    width = tl.cdiv(num_keys, ROW_ALIGNMENT) * ROW_ALIGNMENT
    begins, ends = tl.zeros((ROWS, 1), tl.int32) + num_keys, tl.zeros((ROWS, 1), tl.int32)
    clear_counts = tl.zeros((ROWS, 1), tl.int32)
    for start in range(0, num_keys, BLOCK):
        keys = start + tl.arange(0, BLOCK)[None, :]
        inside = (rows < num_rows) & (keys < num_keys)
        readable = (
            inside
            if copy_ptr is not None
            else (rows < num_rows) & (keys < vector_end(mask_ptr, num_keys))
        )
        entries = tl.load(mask_ptr + keys, readable, 0)
        if copy_ptr is not None:
            tl.store(copy_ptr + rows * width + keys, entries, (rows < num_rows) & (keys < width))
        if mask_ptr.dtype.element_ty.is_floating():
            bias = entries.to(tl.float32)
            visible, clear = inside & (bias != -float("inf")), inside & (bias == 0)
        else:
            visible = inside & (entries != 0)
            clear = visible
        begins = tl.minimum(begins, tl.min(tl.where(visible, keys, num_keys), 1, keep_dims=True))
        ends = tl.maximum(ends, tl.max(tl.where(visible, keys + 1, 0), 1, keep_dims=True))
        clear_counts += tl.sum(clear.to(tl.int32), 1, keep_dims=True)
    if spans_ptr is not None:
        spans_ptr += rows * _SPAN
        tl.store(spans_ptr, begins, rows < num_rows)
        tl.store(spans_ptr + 1, ends, rows < num_rows)
        tl.store(spans_ptr + 2, tl.where(clear_counts == ends - begins, ends, 0), rows < num_rows)


@triton.jit
def vector_end(mask_ptr: Pointer, num_keys: tl.tensor) -> tl.tensor:
    """The end of the 16 bytes that hold an aligned row's last entry, all of which can be read."""
    VECTOR: tl.constexpr = 16 // ((mask_ptr.dtype.element_ty.primitive_bitwidth + 7) // 8)
    return tl.cdiv(num_keys, VECTOR) * VECTOR


@functools.cache
def _prepared() -> Kernel:
    return Kernel(summarize_mask, ROW_ALIGNMENT=_ROW_ALIGNMENT, ROWS=_ROWS, BLOCK=_BLOCK)


def prepare_mask(mask: Tensor) -> tuple[Tensor, Tensor | None]:
    """The mask with aligned rows, and its spans if they are worth a launch.

    They are not for a few keys, nor for a float mask that differs by head: that is a bias.
    """
    kept = shared_masks.prepared(mask)
    if "triton" not in kept:
        kept["triton"] = _summarize(mask)
    copy, spans = kept["triton"]
    return mask if copy is None else copy, spans


def _summarize(mask: Tensor) -> tuple[Tensor | None, Tensor | None]:
    strides = broadcast_strides(mask) or ()
    *sizes, keys = mask.shape
    batch, heads, queries = (
        size if stride else 1 for size, stride in zip(sizes, strides, strict=True)
    )
    copy = spans = None
    if keys and math.gcd(_ROW_ALIGNMENT, mask.data_ptr(), *strides) != _ROW_ALIGNMENT:
        width = ceil_div(keys, _ROW_ALIGNMENT) * _ROW_ALIGNMENT
        copy = mask.new_empty((batch, heads, queries, width))
    if keys > SHORT and (heads == 1 or mask.dtype == torch.bool):
        spans = mask.new_empty((batch, heads, queries, _SPAN.value), dtype=torch.int32)
    if copy is not None or spans is not None:
        rows = batch * heads * queries
        scalars = (rows, heads, queries, keys)
        _prepared().launch(ceil_div(rows, _ROWS), (mask, copy, spans), strides, *scalars)
    return None if copy is None else copy[..., :keys], spans
