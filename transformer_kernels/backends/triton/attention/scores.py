"""From the products of queries and keys to attention weights. Every option enters here alone.

Without a bias, scores stay unscaled until one fused multiply-add takes them to powers of two. With
one they are in natural units throughout, since a bias of `finfo.min` would overflow in the others.
Positions come as a column and a row, either way round, so each helper serves transposed tiles too.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..dropout import column_hash, is_kept
from ..launch import Pointer
from ..rows import as_multiple, tanh
from .config import CLEAR, GAPS, Sizes
from .mask_spans import vector_end
from .schedule import Range, present_keys
from .sequence import Rows, Sequence, first_row, load_operand

LOG2_E = tl.constexpr(1.4426950408889634)


class Positions(NamedTuple):
    queries: Any
    keys: Any


@triton.jit
def signed(parts: tl.tuple, C: tl.constexpr) -> tl.tuple:
    """Queries times the scale's sign, so that the largest product gives the largest score."""
    if C.SCALE_SIGN != 1:
        parts = [(part.to(tl.float32) * C.SCALE_SIGN).to(part.dtype) for part in parts]
    return parts


@triton.jit
def in_window(start: tl.tensor, begin: tl.tensor, end: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """For each row's `begin` and `end`, which of the positions from `start` lie between them."""
    offsets = tl.arange(0, BLOCK)[None, :]
    return (offsets >= (begin - start)[:, None]) & (offsets < (end - start)[:, None])


@triton.jit
def load_keys(
    ptrs: tl.tuple,
    keys: Rows,
    values: Rows,
    seq: Sequence,
    start: tl.tensor,
    present: Range,
    KIND: tl.constexpr,
    C: tl.constexpr,
) -> tl.tuple:
    """Keys, values, and which of them were read. Padded ones are not, since they may hold NaN."""
    columns = start + tl.arange(0, C.BLOCK_N)
    if KIND == GAPS:
        wanted = present_keys(ptrs.padding, seq, columns)
    else:
        wanted = (columns >= present.begin) & (columns < present.end)
    k = load_operand(keys, start, None if KIND == CLEAR else wanted, C.BLOCK_N, C.DIM, C)
    v = load_operand(values, start, None if KIND == CLEAR else wanted, C.BLOCK_N, C.VALUE_DIM, C)
    return k, v, wanted


@triton.jit
def visible_keys(
    seq: Sequence,
    rows: tl.tensor,
    start: tl.tensor,
    present: Range,
    wanted: tl.tensor,
    KIND: tl.constexpr,
    C: tl.constexpr,
) -> tl.tensor:
    """The scores of a tile that neither the band nor the key padding hides."""
    visible = True
    if KIND != CLEAR:
        begin = tl.maximum(rows - seq.behind, present.begin)
        visible = in_window(start, begin, tl.minimum(rows + seq.ahead + 1, present.end), C.BLOCK_N)
    if KIND == GAPS:
        visible &= wanted[None, :]
    return visible


@triton.jit
def _load_mask(
    mask_ptr: Pointer, strides: tl.tuple, seq: Sequence, head: tl.tensor, at: Positions
) -> tl.tensor:
    """Always with keys along the rows, since only that load is pipelined."""
    TRANSPOSED: tl.constexpr = at.queries.shape[0] == 1
    queries = tl.trans(at.queries) if TRANSPOSED else at.queries
    keys = tl.trans(at.keys) if TRANSPOSED else at.keys
    inside = (queries < seq.num_queries) & (keys < vector_end(mask_ptr, seq.num_keys))
    mask_ptr += seq.batch * strides[0] + head * strides[1]
    entries = tl.load(mask_ptr + queries.to(tl.int64) * strides[2] + keys, inside, 0)
    return tl.trans(entries) if TRANSPOSED else entries


@triton.jit
def masked_scores(
    products: tl.tensor,
    visible: tl.tensor,
    ptrs: tl.tuple,
    strides: tl.tuple,
    sizes: Sizes,
    seq: Sequence,
    head: tl.tensor,
    at: Positions,
    KIND: tl.constexpr,
    C: tl.constexpr,
) -> tl.tuple:
    """The scores, and the soft cap's derivative at each."""
    scores, cap_slopes = products * sizes.scale if C.HAS_BIAS else products, 1.0
    if C.SOFTCAP != 0:
        squashed = tanh(products * (sizes.scale / C.SOFTCAP))
        scores, cap_slopes = squashed * C.SOFTCAP, 1 - squashed * squashed
    if ptrs.slopes is not None:
        slope = tl.load(ptrs.slopes + seq.index * strides.slopes[0] + head * strides.slopes[1])
        shift = seq.num_keys - seq.num_queries if C.LOWER_RIGHT else 0
        scores -= slope * tl.abs(at.queries + shift - at.keys).to(tl.float32)
    HIDES: tl.constexpr = False if ptrs.mask is None else ptrs.mask.dtype.element_ty.is_int()
    if ptrs.mask is not None and (KIND != CLEAR or C.MASKS_EVERY_TILE):
        entries = _load_mask(ptrs.mask, strides.mask, seq, head, at)
        if HIDES:
            visible &= entries != 0
        else:
            scores += entries.to(tl.float32)
    if KIND != CLEAR or (C.MASKS_EVERY_TILE and HIDES):
        scores = tl.where(visible, scores, -float("inf"))
    return scores, cap_slopes


@triton.jit
def load_sink(ptrs: tl.tuple, head: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """In the units of `exp`."""
    return tl.load(ptrs.sinks + head) * (1.0 if C.HAS_BIAS else LOG2_E)


@triton.jit
def in_exponent_units(scores: tl.tensor, sizes: Sizes, C: tl.constexpr) -> tl.tensor:
    return scores if C.HAS_BIAS else scores * (sizes.scale * LOG2_E)


@triton.jit
def exp(exponents: tl.tensor, C: tl.constexpr) -> tl.tensor:
    return tl.exp2(exponents * LOG2_E if C.HAS_BIAS else exponents)


@triton.jit
def weight_pointers(
    ptr: Pointer, sizes: Sizes, seq: Sequence, head: tl.tensor, at: Positions, C: tl.constexpr
) -> tl.tuple:
    """Into a contiguous tensor shaped like the weights, and which of them lie inside it."""
    num_keys = as_multiple(seq.num_keys, C.KEY_ALIGNMENT)
    rows = first_row(sizes, seq, head, C) + at.queries
    return ptr + rows * num_keys + at.keys, (at.queries < seq.num_queries) & (at.keys < num_keys)


@triton.jit
def load_seed(ptrs: tl.tuple) -> tl.tensor:
    return 0 if ptrs.seed is None else tl.load(ptrs.seed)


@triton.jit
def after_dropout(
    p: tl.tensor,
    row_hashes: tl.tensor,
    seed: tl.tensor,
    ptrs: tl.tuple,
    sizes: Sizes,
    at: Positions,
) -> tl.tensor:
    """The weights that dropout keeps. Its scale is applied once, to their sums."""
    if ptrs.seed is not None:
        # A literal zero lets the compiler select after rounding to 16 bits, which costs shuffles.
        zero = sizes.keep_scale * 0.0
        p = tl.where(is_kept(row_hashes, column_hash(seed, at.keys), sizes.threshold), p, zero)
    return p
