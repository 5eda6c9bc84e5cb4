"""New tokens against a cache. A program owns one split of one key head's positions.

The tokens of all the query heads that share the key head are the rows of one product on the tensor
cores, so the cache is read once. Only more than 64 such rows are shared among several programs.
"""

import functools
import math
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..gpu import decode_partials
from ..interface import Decode, decode_capacity
from .attention.scores import LOG2_E
from .attention.sequence import Rows, padded, store_tile
from .dot import as_operand, dot, splits_operands, transposed
from .launch import Kernel, Pointer, ceil_div, kernel, power_of_two
from .rows import finite_or_zero, reciprocal_or_zero, tanh

_FEWEST_ROWS, _MOST_ROWS = 16, 64  # a tensor core takes 16 rows, and a warp group 64
_TILE_BYTES = 16384  # of keys, and again of values, in each stage
_APPENDED = tl.constexpr(4)  # tokens in one step


class Pointers(NamedTuple):
    out: Any
    partials: Any
    query: Any
    key_cache: Any
    value_cache: Any
    key: Any
    value: Any
    index: Any
    slopes: Any
    sinks: Any
    starts: Any
    bias: Any
    lengths: Any


class Strides(NamedTuple):
    query: Any
    key_cache: Any
    value_cache: Any
    key: Any
    value: Any
    index: Any
    slopes: Any


@triton.jit
def _places(
    index_ptr: Pointer,
    strides: tl.tuple,
    sequence: tl.tensor,
    positions: tl.tensor,
    wanted: tl.tensor,
    num_rows: tl.tensor,
    PAGE: tl.constexpr,
) -> tl.tuple:
    """The cache row and slot of each position, and whether the cache has that row."""
    if index_ptr is None:
        rows = sequence + tl.zeros(positions.shape, tl.int64)
    else:
        entries = positions if PAGE == 0 else positions // PAGE
        offsets = sequence * strides[0] + entries.to(tl.int64) * strides[1]
        rows = tl.load(index_ptr + offsets, wanted, 0).to(tl.int64)
    slots = positions if PAGE == 0 else positions % PAGE
    # Clamped, so that a wrong index reads nothing out of bounds before it is reported.
    return tl.minimum(tl.maximum(rows, 0), num_rows - 1), slots, (rows >= 0) & (rows < num_rows)


@triton.jit
def _vectors(
    ptr: Pointer, strides: tl.tuple, rows: tl.tensor, heads: tl.tensor, slots: tl.tensor
) -> Pointer:
    by_slot = strides[2] if len(strides) == 4 else 0  # a lone token may have no such dimension
    return ptr + rows * strides[0] + heads * strides[1] + slots.to(tl.int64) * by_slot


@triton.jit
def _gather(ptrs: Pointer, wanted: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    dims = tl.arange(0, padded(DIM))[None, :]
    return tl.load(ptrs[:, None] + dims, wanted[:, None] & (dims < DIM), 0.0)


@triton.jit
def _copy(to_ptrs: Pointer, from_ptrs: Pointer, wanted: tl.tensor, DIM: tl.constexpr) -> None:
    dims = tl.arange(0, padded(DIM))[None, :]
    tl.store(
        to_ptrs[:, None] + dims, _gather(from_ptrs, wanted, DIM), wanted[:, None] & (dims < DIM)
    )


@kernel
def decode_kernel(
    ptrs: Pointers,
    given_strides: Strides,
    num_rows: tl.int32,
    capacity: tl.int32,
    tokens: tl.int32,
    splits: tl.int32,
    left: tl.int32,
    right: tl.int32,
    distances: tl.int32,
    scale: tl.float32,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    SPLITS_OPERANDS: tl.constexpr,
    SOFTCAP: tl.constexpr,
    PAGE: tl.constexpr,
    IS_ONE_TOKEN: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    strides = given_strides  # Triton 3.6 loses a nested stride of 1 unless it is assigned once
    num_queries = GROUP * tokens
    chunks = tl.cdiv(num_queries, BLOCK_M)
    split, chunk = tl.program_id(0) % splits, tl.program_id(0) // splits
    kv_head = (chunk // chunks % KV_HEADS).to(tl.int64)
    sequence, first_query = (chunk // chunks // KV_HEADS).to(tl.int64), chunk % chunks * BLOCK_M
    held = tl.load(ptrs.lengths + sequence)
    length = held if ptrs.key is None else held + tokens
    fits = (held >= 0) & (length >= 0) & (length <= capacity)
    tl.device_assert(fits, "lengths must fit the cache")
    held, length = tl.where(fits, held, 0), tl.where(fits, length, 0)
    visible = tl.maximum(length - tokens - left, 0)
    if ptrs.starts is not None:
        visible = tl.minimum(tl.maximum(visible, tl.load(ptrs.starts + sequence)), length)
    share = tl.cdiv(tl.cdiv(length - visible, splits), BLOCK_N) * BLOCK_N
    begin = visible + split * share
    end = tl.minimum(begin + share, length)

    if ptrs.key is not None:
        # A split writes the new tokens that it reads, and the first also those that none reads.
        for first in range(tl.where(split == 0, held, tl.maximum(held, begin)), end, _APPENDED):
            new = first + tl.arange(0, _APPENDED)
            rows, slots, known = _places(
                ptrs.index, strides.index, sequence, new, new < end, num_rows, PAGE
            )
            k_places = _vectors(ptrs.key_cache, strides.key_cache, rows, kv_head, slots)
            k_tokens = _vectors(ptrs.key, strides.key, sequence, kv_head, new - held)
            _copy(k_places, k_tokens, known & (new < end), DIM)
            v_places = _vectors(ptrs.value_cache, strides.value_cache, rows, kv_head, slots)
            v_tokens = _vectors(ptrs.value, strides.value, sequence, kv_head, new - held)
            _copy(v_places, v_tokens, known & (new < end), VALUE_DIM)
        tl.debug_barrier()

    queries = first_query + tl.arange(0, BLOCK_M)
    inside, heads = queries < num_queries, kv_head * GROUP + queries // tokens
    q_ptrs = _vectors(ptrs.query, strides.query, sequence, heads, queries % tokens)
    q = as_operand(_gather(q_ptrs, inside, DIM), ptrs.query.dtype.element_ty, SPLITS_OPERANDS)
    own = length - tokens + queries % tokens
    row_max = tl.full((BLOCK_M,), -float("inf"), tl.float32)
    row_sum = tl.zeros((BLOCK_M,), tl.float32)
    if ptrs.sinks is not None:  # the first split's softmax starts from the sink
        row_max = tl.load(ptrs.sinks + heads, inside & (split == 0), -float("inf")) * LOG2_E
        row_sum = tl.where(row_max == -float("inf"), 0.0, 1.0)
    if ptrs.slopes is not None:
        offsets = sequence * strides.slopes[0] + heads * strides.slopes[1]
        slopes = tl.load(ptrs.slopes + offsets, inside, 0.0)[:, None] * LOG2_E
    acc = tl.zeros((BLOCK_M, padded(VALUE_DIM)), tl.float32)
    all_known = tl.full((BLOCK_N,), True, tl.int1)
    for start in range(begin, end, BLOCK_N):
        positions = start + tl.arange(0, BLOCK_N)
        used, behind = positions < end, own[:, None] - positions[None, :]
        rows, slots, known = _places(
            ptrs.index, strides.index, sequence, positions, used, num_rows, PAGE
        )
        all_known &= known
        k = _gather(_vectors(ptrs.key_cache, strides.key_cache, rows, kv_head, slots), used, DIM)
        v_ptrs = _vectors(ptrs.value_cache, strides.value_cache, rows, kv_head, slots)
        v = _gather(v_ptrs, used, VALUE_DIM)
        scores = dot(q, transposed(as_operand(k, k.dtype, SPLITS_OPERANDS)))
        if SOFTCAP != 0:
            scores = tanh(scores * (scale / SOFTCAP)) * (SOFTCAP * LOG2_E)
        else:
            scores *= scale * LOG2_E
        if ptrs.slopes is not None:
            scores -= slopes * tl.abs(behind).to(tl.float32)
        if ptrs.bias is not None:
            entries = heads[:, None] * distances + tl.minimum(tl.maximum(behind, 0), distances - 1)
            scores += tl.load(ptrs.bias + entries, inside[:, None], 0.0) * LOG2_E
        is_seen = used[None, :]
        if not IS_ONE_TOKEN:
            is_seen &= (behind <= left) & (behind >= -right)
        scores = tl.where(is_seen, scores, -float("inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        base = finite_or_zero(new_max)
        p, rescale = tl.exp2(scores - base[:, None]), tl.exp2(row_max - base)
        row_max, row_sum = new_max, row_sum * rescale + tl.sum(p, 1)
        weights = as_operand(p, v.dtype, SPLITS_OPERANDS)
        acc = dot(weights, as_operand(v, v.dtype, SPLITS_OPERANDS), acc * rescale[:, None])
    tl.device_assert(all_known, "cache_index or block_table must name rows of the cache")

    first_row = (sequence * KV_HEADS + kv_head) * num_queries
    if ptrs.partials is None:
        acc *= reciprocal_or_zero(row_sum)[:, None]
        outs = Rows(ptrs.out + first_row * VALUE_DIM, VALUE_DIM)
        store_tile(outs, first_query, num_queries, acc, VALUE_DIM)
    else:
        partials_ptr = ptrs.partials + (first_row * splits + split) * (VALUE_DIM + 2)
        stride = splits * (VALUE_DIM + 2)
        store_tile(Rows(partials_ptr, stride), first_query, num_queries, acc, VALUE_DIM)
        partials_ptr += queries.to(tl.int64) * stride + VALUE_DIM
        tl.store(partials_ptr, row_max, inside)
        tl.store(partials_ptr + 1, row_sum, inside)


@kernel
def merge_splits(
    out_ptr: Pointer,
    partials_ptr: Pointer,
    splits: tl.int32,
    VALUE_DIM: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program merges the splits of one query."""
    head, parts = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    ptrs, used = partials_ptr + (head * splits + parts) * (VALUE_DIM + 2), parts < splits
    maxima = tl.load(ptrs + VALUE_DIM, used, -float("inf"))
    rescale = tl.exp2(maxima - finite_or_zero(tl.max(maxima, 0)))
    out = tl.sum(_gather(ptrs, used, VALUE_DIM) * rescale[:, None], 0)
    out *= reciprocal_or_zero(tl.sum(tl.load(ptrs + VALUE_DIM + 1, used, 0.0) * rescale, 0))
    dims = tl.arange(0, padded(VALUE_DIM))
    tl.store(out_ptr + head * VALUE_DIM + dims, out, dims < VALUE_DIM)


@functools.cache
def _decode(queries: int, itemsize: int, **constants: Any) -> Kernel:
    row_bytes = power_of_two(max(constants["DIM"], constants["VALUE_DIM"], 64)) * itemsize
    return Kernel(
        decode_kernel,
        asserts=True,
        **constants,
        BLOCK_M=max(_FEWEST_ROWS, min(queries, _TILE_BYTES // row_bytes)),
        BLOCK_N=_TILE_BYTES // row_bytes,
        num_stages=3 if itemsize == 2 else 1,
    )


@functools.cache
def _merge(value_dim: int, block: int) -> Kernel:
    return Kernel(merge_splits, VALUE_DIM=value_dim, BLOCK=block)


def decode_attention(out: Tensor, call: Decode) -> None:
    batch, heads, *lone_or_tokens, value_dim = out.shape
    rows, kv_heads, page, dim = call.key_cache.shape
    partials, tokens = decode_partials(out, call), math.prod(lone_or_tokens)
    splits, queries = 1 if partials is None else partials.size(2), heads // kv_heads * tokens
    decode = _decode(
        min(power_of_two(queries), _MOST_ROWS),
        out.itemsize,
        KV_HEADS=kv_heads,
        GROUP=heads // kv_heads,
        DIM=dim,
        VALUE_DIM=value_dim,
        SPLITS_OPERANDS=splits_operands(out.dtype),
        SOFTCAP=call.softcap,
        PAGE=page if call.is_paged else 0,
        IS_ONE_TOKEN=tokens == 1,
    )
    strided = (*call[:3], call.key, call.value, call.cache_index, call.alibi_slopes)
    strides = Strides._make([None if tensor is None else tensor.stride() for tensor in strided])
    ptrs = Pointers(out, partials, *strided, call.sinks, call.starts, call.bias, call.lengths)
    programs = batch * kv_heads * ceil_div(queries, decode.constants["BLOCK_M"]) * splits
    distances = 1 if call.bias is None else call.bias.shape[1]
    sizes = (rows, decode_capacity(call), tokens, splits, call.left, call.right, distances)
    decode.launch(programs, ptrs, strides, *sizes, call.scale)
    if partials is not None:
        merge = _merge(value_dim, power_of_two(splits))
        merge.launch(batch * heads * tokens, (out, partials), None, splits)
