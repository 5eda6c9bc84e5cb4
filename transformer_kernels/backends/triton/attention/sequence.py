"""Where a program's sequence lies, and how its rows are read and written."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ...interface import UNBOUNDED
from ..dot import as_operand
from ..launch import Pointer
from ..rows import as_multiple
from .config import Sizes

_UNBOUNDED = tl.constexpr(UNBOUNDED)


class Sequence(NamedTuple):
    batch: Any
    first_query: Any  # in a packed batch; otherwise 0
    num_queries: Any
    first_key: Any
    num_keys: Any
    behind: Any  # query i sees the keys from i - behind to i + ahead
    ahead: Any
    index: Any  # its place in the call


class Rows(NamedTuple):
    """One head of one sequence."""

    ptr: Any
    stride: Any


@triton.jit
def locate(HEADS: tl.constexpr, length: tl.tensor, BLOCK: tl.constexpr) -> tl.tuple:
    """The program's sequence, head and tile, and the tiles of a head, which share L2."""
    tiles = tl.maximum(1, tl.cdiv(length, BLOCK))
    head = tl.program_id(0) // tiles
    return (
        (head // HEADS).to(tl.int64),
        (head % HEADS).to(tl.int64),
        tl.program_id(0) % tiles,
        tiles,
    )


@triton.jit
def _packed_range(
    offsets_ptr: Pointer, index: tl.tensor, last: tl.tensor, tokens: tl.tensor, most: tl.tensor
) -> tl.tuple:
    """A packed sequence's start and length, kept inside the buffer whatever the offsets say."""
    begin = tl.load(offsets_ptr + index)
    end = tl.load(offsets_ptr + tl.minimum(index + 1, last))
    is_valid = (begin >= 0) & (begin <= end) & (end <= tokens) & ((index > 0) | (begin == 0))
    tl.device_assert(is_valid, "cu_seqlens must rise from 0 to at most the number of tokens")
    tl.device_assert(end - begin <= most, "max_seqlen is below a length in cu_seqlens")
    return tl.where(is_valid, begin, 0).to(tl.int64), tl.where(is_valid, end - begin, 0)


@triton.jit
def find_sequence(index: tl.tensor, ptrs: tl.tuple, sizes: Sizes, C: tl.constexpr) -> Sequence:
    if ptrs.cu_seqlens_q is None:
        batch, first_query, first_key = index, 0, 0
        num_queries, num_keys = sizes.total_queries, sizes.total_keys
    else:
        batch, last = index * 0, sizes.sequences - 1
        first_query, num_queries = _packed_range(
            ptrs.cu_seqlens_q, index, last, sizes.total_queries, sizes.max_queries
        )
        first_key, num_keys = _packed_range(
            ptrs.cu_seqlens_k, index, last, sizes.total_keys, sizes.max_keys
        )
    shift = num_keys - num_queries if C.LOWER_RIGHT else 0
    behind = tl.minimum(sizes.left - shift, _UNBOUNDED)
    ahead = tl.minimum(sizes.right + shift, _UNBOUNDED)
    return Sequence(batch, first_query, num_queries, first_key, num_keys, behind, ahead, index)


@triton.jit
def _head_rows(
    ptr: Pointer,
    strides: tl.tuple,
    batch: tl.tensor,
    head: tl.tensor,
    first: tl.tensor,
    C: tl.constexpr,
) -> Rows:
    offset = batch * strides[0] + head * strides[1] + first * strides[2]
    return Rows(
        ptr + as_multiple(offset, C.STRIDE_ALIGNMENT), as_multiple(strides[2], C.STRIDE_ALIGNMENT)
    )


@triton.jit
def query_rows(
    ptr: Pointer, strides: tl.tuple, seq: Sequence, head: tl.tensor, C: tl.constexpr
) -> Rows:
    """Of a tensor with a row for each query."""
    return _head_rows(ptr, strides, seq.batch, head, seq.first_query, C)


@triton.jit
def key_rows(
    ptr: Pointer, strides: tl.tuple, seq: Sequence, kv_head: tl.tensor, C: tl.constexpr
) -> Rows:
    return _head_rows(ptr, strides, seq.batch, kv_head, seq.first_key, C)


@triton.jit
def first_row(sizes: Sizes, seq: Sequence, head: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """The sequence's first row in a contiguous (batch, heads, queries, ...) tensor."""
    return (seq.batch * C.HEADS + head) * sizes.total_queries + seq.first_query


@triton.constexpr_function
def padded(dim: int) -> int:
    return max(16, 1 << (dim - 1).bit_length())


@triton.jit
def tile_pointers(rows: Rows, start: tl.tensor, BLOCK: tl.constexpr, DIM: tl.constexpr) -> tl.tuple:
    """Only the scalar part depends on `start`, so a loop computes the rest once."""
    dims = tl.arange(0, padded(DIM))[None, :]
    offsets = tl.arange(0, BLOCK).to(tl.int64)[:, None] * rows.stride + dims
    return rows.ptr + tl.cast(start, tl.int64) * rows.stride + offsets, dims < DIM


@triton.jit
def load_tile(
    rows: Rows, start: tl.tensor, wanted: tl.tensor, BLOCK: tl.constexpr, DIM: tl.constexpr
) -> tl.tensor:
    """Rows that are not `wanted` are zero and are not read. None wants all."""
    pointers, in_head = tile_pointers(rows, start, BLOCK, DIM)
    if wanted is not None:
        values = tl.load(pointers, wanted[:, None] & in_head, 0.0)
    elif padded(DIM) == DIM:
        values = tl.load(pointers)
    else:
        values = tl.load(pointers, in_head, 0.0)
    return values


@triton.jit
def load_operand(
    rows: Rows,
    start: tl.tensor,
    wanted: tl.tensor,
    BLOCK: tl.constexpr,
    DIM: tl.constexpr,
    C: tl.constexpr,
) -> tl.tuple:
    """A tile as `dot` takes it. Bfloat16 rows of a float32 call come from `split_heads`."""
    tile = load_tile(rows, start, wanted, BLOCK, DIM)
    if C.SPLITS_OPERANDS and tile.dtype == tl.bfloat16:
        middle = load_tile(Rows(rows.ptr + DIM, rows.stride), start, wanted, BLOCK, DIM)
        low = load_tile(Rows(rows.ptr + 2 * DIM, rows.stride), start, wanted, BLOCK, DIM)
        parts = (tile, middle, low)
    else:
        parts = as_operand(tile, tile.dtype, C.SPLITS_OPERANDS)
    return parts


@triton.jit
def to_operand(tile: tl.tensor, ptrs: tl.tuple, C: tl.constexpr) -> tl.tuple:
    """A float32 tile, in the call's precision."""
    return as_operand(tile, ptrs.out.dtype.element_ty, C.SPLITS_OPERANDS)


@triton.jit
def store_tile(
    rows: Rows, start: tl.tensor, length: tl.tensor, values: tl.tensor, DIM: tl.constexpr
) -> None:
    pointers, in_head = tile_pointers(rows, start, values.shape[0], DIM)
    tl.store(pointers, values, (start + tl.arange(0, values.shape[0]) < length)[:, None] & in_head)


@triton.jit
def zero_rows(
    rows: Rows,
    tile: tl.tensor,
    tiles: tl.tensor,
    length: tl.tensor,
    BLOCK: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    """This program's share of clearing `length` rows."""
    for start in range(tile * BLOCK, length.to(tl.int32), tiles * BLOCK):
        store_tile(rows, start, length, tl.zeros((BLOCK, padded(DIM)), tl.float32), DIM)
