"""Rotary embedding of query and key in one launch.

A row is one head of one token, and a sequence's rows count heads first, so those of a tile share
few lines of the tables. A program owns one tile of one sequence: of its query, or of its key.
"""

import functools

import triton
import triton.language as tl
from torch import Tensor

from .launch import Kernel, Pointer, broadcast_strides, ceil_div, kernel, power_of_two
from .rows import tile_rows

_PAIRS_A_TILE = 1024  # 8 a thread, which is one widest load of each half in 16 bits


@triton.jit
def _load_pairs(
    row_ptrs: Pointer,
    inside: tl.tensor,
    WIDTH: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> tl.tuple:
    """The first and the second member of each pair."""
    if INTERLEAVED:
        columns = tl.arange(0, 2 * PAIRS)[None, :]
        both = tl.load(row_ptrs + columns, inside & (columns < WIDTH))
        first, second = tl.split(tl.reshape(both, (both.shape[0], PAIRS, 2)))
    else:
        columns = tl.arange(0, PAIRS)[None, :]
        inside &= columns < WIDTH // 2
        first = tl.load(row_ptrs + columns, inside)
        second = tl.load(row_ptrs + WIDTH // 2 + columns, inside)
    return first.to(tl.float32), second.to(tl.float32)


@triton.jit
def _store_pairs(
    row_ptrs: Pointer,
    inside: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    WIDTH: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> None:
    if INTERLEAVED:
        columns = tl.arange(0, 2 * PAIRS)[None, :]
        tl.store(row_ptrs + columns, tl.interleave(first, second), inside & (columns < WIDTH))
    else:
        columns = tl.arange(0, PAIRS)[None, :]
        inside &= columns < WIDTH // 2
        tl.store(row_ptrs + columns, first, inside)
        tl.store(row_ptrs + WIDTH // 2 + columns, second, inside)


@triton.jit
def _turn_tile(
    ptrs: tl.tuple,
    strides: tl.tuple,
    batch: tl.tensor,
    rows: tl.tensor,
    length: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    PAIRS: tl.constexpr,
    REST: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> None:
    """`ptrs` and `strides` are those of the output, the input, the cosines and the sines."""
    token, head = rows // HEADS, rows % HEADS
    inside = token < length
    out_ptrs = ptrs[0] + batch * strides[0][0] + head * strides[0][1] + token * strides[0][2]
    x_ptrs = ptrs[1] + batch * strides[1][0] + head * strides[1][1] + token * strides[1][2]
    cos_ptrs = ptrs[2] + batch * strides[2][0] + token * strides[2][1]
    sin_ptrs = ptrs[3] + batch * strides[3][0] + token * strides[3][1]
    x1, x2 = _load_pairs(x_ptrs, inside, WIDTH, PAIRS, INTERLEAVED)
    cos1, cos2 = _load_pairs(cos_ptrs, inside, WIDTH, PAIRS, INTERLEAVED)
    sin1, sin2 = _load_pairs(sin_ptrs, inside, WIDTH, PAIRS, INTERLEAVED)
    if TRANSPOSED:
        sin1, sin2 = -sin2, -sin1
    if DIM > WIDTH:
        columns = WIDTH + tl.arange(0, REST)[None, :]
        unturned = inside & (columns < DIM)
        tl.store(out_ptrs + columns, tl.load(x_ptrs + columns, unturned), unturned)
    out1, out2 = x1 * cos1 - x2 * sin1, x2 * cos2 + x1 * sin2
    _store_pairs(out_ptrs, inside, out1, out2, WIDTH, PAIRS, INTERLEAVED)


@kernel
def rotary_kernel(
    out_q_ptr: Pointer,
    out_k_ptr: Pointer,
    q_ptr: Pointer,
    k_ptr: Pointer,
    cos_ptr: Pointer,
    sin_ptr: Pointer,
    strides: tl.tuple,
    length: tl.int32,
    q_tiles: tl.int32,
    tiles: tl.int32,
    Q_HEADS: tl.constexpr,
    K_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    PAIRS: tl.constexpr,
    REST: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> None:
    """A sequence has `tiles` tiles, of which the first `q_tiles` are its query's."""
    batch, tile = (tl.program_id(0) // tiles).to(tl.int64), tl.program_id(0) % tiles
    if tile < q_tiles:
        _turn_tile(
            (out_q_ptr, q_ptr, cos_ptr, sin_ptr),
            (strides[0], strides[2], strides[4], strides[5]),
            batch, tile_rows(tile, ROWS), length,
            Q_HEADS, DIM, WIDTH, PAIRS, REST, INTERLEAVED, TRANSPOSED,
        )  # fmt: skip
    elif K_HEADS > 0:
        _turn_tile(
            (out_k_ptr, k_ptr, cos_ptr, sin_ptr),
            (strides[1], strides[3], strides[4], strides[5]),
            batch, tile_rows(tile - q_tiles, ROWS), length,
            K_HEADS, DIM, WIDTH, PAIRS, REST, INTERLEAVED, TRANSPOSED,
        )  # fmt: skip


@functools.cache
def _prepare(
    query_heads: int, key_heads: int, dim: int, width: int, interleaved: bool, transposed: bool
) -> Kernel:
    pairs, rest = power_of_two(width // 2), power_of_two(dim - width)
    return Kernel(
        rotary_kernel,
        Q_HEADS=query_heads,
        K_HEADS=key_heads,
        DIM=dim,
        WIDTH=width,
        ROWS=max(1, _PAIRS_A_TILE // max(pairs, rest // 4)),
        PAIRS=pairs,
        REST=rest,
        INTERLEAVED=interleaved,
        TRANSPOSED=transposed,
    )


def rotary(
    out_query: Tensor,
    out_key: Tensor,
    query: Tensor,
    key: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool,
    transposed: bool,
) -> None:
    (batch, heads, length, dim), key_heads = query.shape, key.size(1)
    prepared = _prepare(heads, key_heads, dim, cos.size(2), interleaved, transposed)
    rows = prepared.constants["ROWS"]
    query_tiles = ceil_div(length * heads, rows)
    tiles = query_tiles + ceil_div(length * key_heads, rows)
    tensors = (out_query, out_key, query, key, cos, sin)
    strides = tuple([broadcast_strides(tensor) for tensor in tensors])
    prepared.launch(batch * tiles, tensors, strides, length, query_tiles, tiles)
