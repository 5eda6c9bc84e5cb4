"""One new token against a cache. A program owns one split of one key head's positions.

All the query heads that share the key head are the rows of one product on the tensor cores, so the
cache is read once. Only a group of more than 64 is shared among several programs.
"""

import functools

import triton
import triton.language as tl
from torch import Tensor

from ..gpu import decode_partials
from ..interface import Decode
from .attention.scores import LOG2_E
from .attention.sequence import Rows, load_tile, padded, store_tile
from .dot import as_operand, dot, splits_operands, transposed
from .launch import Kernel, Pointer, ceil_div, kernel, power_of_two
from .rows import finite_or_zero, reciprocal_or_zero, tanh

_FEWEST_HEADS, _MOST_HEADS = 16, 64  # a tensor core takes 16 rows, and a warp group 64
_TILE_BYTES = 16384  # of keys, and again of values, in each stage


@triton.jit
def _cache_rows(
    index_ptr: Pointer,
    strides: tl.tuple,
    sequence: tl.tensor,
    positions: tl.tensor,
    wanted: tl.tensor,
    num_rows: tl.tensor,
) -> tl.tuple:
    """The cache row of each position, and whether the cache has that row."""
    if index_ptr is None:
        rows = sequence + tl.zeros(positions.shape, tl.int64)
    else:
        offsets = sequence * strides[0] + positions.to(tl.int64) * strides[1]
        rows = tl.load(index_ptr + offsets, wanted, 0).to(tl.int64)
    # Clamped, so that a wrong index reads nothing out of bounds before it is reported.
    return tl.minimum(tl.maximum(rows, 0), num_rows - 1), (rows >= 0) & (rows < num_rows)


@triton.jit
def _cache_pointers(
    ptr: Pointer, strides: tl.tuple, rows: tl.tensor, kv_head: tl.tensor, positions: tl.tensor
) -> Pointer:
    return ptr + rows * strides[0] + kv_head * strides[1] + positions.to(tl.int64) * strides[2]


@triton.jit
def _gather(ptrs: Pointer, wanted: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    dims = tl.arange(0, padded(DIM))[None, :]
    return tl.load(ptrs[:, None] + dims, wanted[:, None] & (dims < DIM), 0.0)


@triton.jit
def _append(place_ptr: Pointer, token_ptr: Pointer, DIM: tl.constexpr) -> None:
    dims = tl.arange(0, padded(DIM))
    tl.store(place_ptr + dims, tl.load(token_ptr + dims, dims < DIM), dims < DIM)


@kernel
def decode_kernel(
    out_ptr: Pointer,
    partials_ptr: Pointer,
    q_ptr: Pointer,
    k_cache_ptr: Pointer,
    v_cache_ptr: Pointer,
    k_ptr: Pointer,
    v_ptr: Pointer,
    index_ptr: Pointer,
    slopes_ptr: Pointer,
    sinks_ptr: Pointer,
    lengths_ptr: Pointer,
    strides: tl.tuple,  # of the seven from the query to the slopes
    num_rows: tl.int32,
    capacity: tl.int32,
    splits: tl.int32,
    scale: tl.float32,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    SPLITS_OPERANDS: tl.constexpr,
    SOFTCAP: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    q_strides, k_cache_strides, v_cache_strides, k_strides, v_strides, index_strides = strides[:6]
    CHUNKS: tl.constexpr = (GROUP + BLOCK_M - 1) // BLOCK_M
    split, chunk = tl.program_id(0) % splits, (tl.program_id(0) // splits).to(tl.int64)
    kv_head, sequence = chunk // CHUNKS % KV_HEADS, chunk // CHUNKS // KV_HEADS
    first_member = chunk % CHUNKS * BLOCK_M
    members = first_member + tl.arange(0, BLOCK_M)
    held = tl.load(lengths_ptr + sequence)
    length = held if k_ptr is None else held + 1
    fits = (held >= 0) & (length <= capacity)
    tl.device_assert(fits, "lengths must fit the cache")
    length = tl.where(fits, length, 0)
    share = tl.cdiv(tl.cdiv(length, splits), BLOCK_N) * BLOCK_N
    begin, end = split * share, tl.minimum(split * share + share, length)

    if k_ptr is not None:
        if (begin < end) & (end == length):  # the split that reads the new token writes it
            row, is_known = _cache_rows(index_ptr, index_strides, sequence, held, fits, num_rows)
            if is_known:
                k_place = _cache_pointers(k_cache_ptr, k_cache_strides, row, kv_head, held)
                _append(k_place, k_ptr + sequence * k_strides[0] + kv_head * k_strides[1], DIM)
                v_place = _cache_pointers(v_cache_ptr, v_cache_strides, row, kv_head, held)
                v_token = v_ptr + sequence * v_strides[0] + kv_head * v_strides[1]
                _append(v_place, v_token, VALUE_DIM)
        tl.debug_barrier()

    q_ptr += sequence * q_strides[0] + kv_head * GROUP * q_strides[1]
    q = load_tile(Rows(q_ptr, q_strides[1]), first_member, members < GROUP, BLOCK_M, DIM)
    q = as_operand(q, q.dtype, SPLITS_OPERANDS)
    row_max = tl.full((BLOCK_M,), -float("inf"), tl.float32)
    row_sum = tl.zeros((BLOCK_M,), tl.float32)
    heads = kv_head * GROUP + members
    if sinks_ptr is not None:  # the first split's softmax starts from the sink
        row_max = (
            tl.load(sinks_ptr + heads, (members < GROUP) & (split == 0), -float("inf")) * LOG2_E
        )
        row_sum = tl.where(row_max == -float("inf"), 0.0, 1.0)
    if slopes_ptr is not None:
        by_sequence, by_head = strides[6]
        slopes = tl.load(
            slopes_ptr + sequence * by_sequence + heads * by_head, members < GROUP, 0.0
        )
    acc = tl.zeros((BLOCK_M, padded(VALUE_DIM)), tl.float32)
    all_known = tl.full((BLOCK_N,), True, tl.int1)
    for start in range(begin, end, BLOCK_N):
        positions = start + tl.arange(0, BLOCK_N)
        used = positions < end
        rows, known = _cache_rows(index_ptr, index_strides, sequence, positions, used, num_rows)
        all_known &= known
        k = _gather(
            _cache_pointers(k_cache_ptr, k_cache_strides, rows, kv_head, positions), used, DIM
        )
        v_ptrs = _cache_pointers(v_cache_ptr, v_cache_strides, rows, kv_head, positions)
        v = _gather(v_ptrs, used, VALUE_DIM)
        scores = dot(q, transposed(as_operand(k, k.dtype, SPLITS_OPERANDS)))
        if SOFTCAP != 0:
            scores = tanh(scores * (scale / SOFTCAP)) * (SOFTCAP * LOG2_E)
        else:
            scores *= scale * LOG2_E
        if slopes_ptr is not None:
            scores -= (slopes * LOG2_E)[:, None] * (length - 1 - positions).to(tl.float32)[None, :]
        scores = tl.where(used[None, :], scores, -float("inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        base = finite_or_zero(new_max)
        p, rescale = tl.exp2(scores - base[:, None]), tl.exp2(row_max - base)
        row_max, row_sum = new_max, row_sum * rescale + tl.sum(p, 1)
        weights = as_operand(p, v.dtype, SPLITS_OPERANDS)
        acc = dot(weights, as_operand(v, v.dtype, SPLITS_OPERANDS), acc * rescale[:, None])
    tl.device_assert(all_known, "cache_index must name rows of the cache")

    first_head = (sequence * KV_HEADS + kv_head) * GROUP
    if partials_ptr is None:
        acc *= reciprocal_or_zero(row_sum)[:, None]
        outs = Rows(out_ptr + first_head * VALUE_DIM, VALUE_DIM)
        store_tile(outs, first_member, GROUP, acc, VALUE_DIM)
    else:
        partials_ptr += (first_head * splits + split) * (VALUE_DIM + 2)
        stride = splits * (VALUE_DIM + 2)
        store_tile(Rows(partials_ptr, stride), first_member, GROUP, acc, VALUE_DIM)
        tl.store(partials_ptr + members * stride + VALUE_DIM, row_max, members < GROUP)
        tl.store(partials_ptr + members * stride + VALUE_DIM + 1, row_sum, members < GROUP)


@kernel
def merge_splits(
    out_ptr: Pointer,
    partials_ptr: Pointer,
    splits: tl.int32,
    VALUE_DIM: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program merges the splits of one head."""
    head, parts = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    ptrs, used = partials_ptr + (head * splits + parts) * (VALUE_DIM + 2), parts < splits
    maxima = tl.load(ptrs + VALUE_DIM, used, -float("inf"))
    rescale = tl.exp2(maxima - finite_or_zero(tl.max(maxima, 0)))
    out = tl.sum(_gather(ptrs, used, VALUE_DIM) * rescale[:, None], 0)
    out *= reciprocal_or_zero(tl.sum(tl.load(ptrs + VALUE_DIM + 1, used, 0.0) * rescale, 0))
    dims = tl.arange(0, padded(VALUE_DIM))
    tl.store(out_ptr + head * VALUE_DIM + dims, out, dims < VALUE_DIM)


@functools.cache
def _decode(
    kv_heads: int, group: int, dim: int, value_dim: int, itemsize: int, splits: bool, softcap: float
) -> Kernel:
    row_bytes = power_of_two(max(dim, value_dim, 64)) * itemsize
    return Kernel(
        decode_kernel,
        asserts=True,
        KV_HEADS=kv_heads,
        GROUP=group,
        DIM=dim,
        VALUE_DIM=value_dim,
        SPLITS_OPERANDS=splits,
        SOFTCAP=softcap,
        BLOCK_M=max(_FEWEST_HEADS, min(power_of_two(group), _MOST_HEADS, _TILE_BYTES // row_bytes)),
        BLOCK_N=_TILE_BYTES // row_bytes,
        num_stages=3 if itemsize == 2 else 1,
    )


@functools.cache
def _merge(value_dim: int, block: int) -> Kernel:
    return Kernel(merge_splits, VALUE_DIM=value_dim, BLOCK=block)


def decode_attention(out: Tensor, call: Decode) -> None:
    batch, heads, value_dim = out.shape
    rows, kv_heads, capacity, dim = call.key_cache.shape
    partials = decode_partials(out, call)
    splits, group = 1 if partials is None else partials.size(2), heads // kv_heads
    decode = _decode(
        kv_heads, group, dim, value_dim, out.itemsize, splits_operands(out.dtype), call.softcap
    )
    strided = (
        call.query,
        call.key_cache,
        call.value_cache,
        call.key,
        call.value,
        call.cache_index,
        call.alibi_slopes,
    )
    strides = tuple([None if tensor is None else tensor.stride() for tensor in strided])
    programs = batch * kv_heads * ceil_div(group, decode.constants["BLOCK_M"]) * splits
    tensors = (out, partials, *strided, call.sinks, call.lengths)
    decode.launch(programs, tensors, strides, rows, capacity, splits, call.scale)
    if partials is not None:
        _merge(value_dim, power_of_two(splits)).launch(batch * heads, (out, partials), None, splits)
