"""A bias's gradient. A program owns a tile of it, and sums over the scores that share that tile.

Forming those scores again costs two products, which is far less than an atomic for each of them.
"""

import triton
import triton.language as tl

from ..dot import dot, transposed
from .config import EDGE, Sizes
from .gradients import Pointers, Strides, through_softmax
from .schedule import Range
from .scores import Positions, load_keys, load_seed, masked_scores, signed, visible_keys
from .sequence import (
    find_sequence,
    first_row,
    key_rows,
    load_operand,
    query_rows,
)
from .stats import along_keys, load_stats


@triton.jit
def backward_bias(ptrs: Pointers, strides: Strides, sizes: Sizes, C: tl.constexpr) -> None:
    """Programs beyond one for each tile split its sum, and meet in one atomic addition each."""
    BY_BATCH: tl.constexpr = C.BIAS_SHAPE & 4 != 0
    BY_HEAD: tl.constexpr = C.BIAS_SHAPE & 2 != 0
    BY_QUERY: tl.constexpr = C.BIAS_SHAPE & 1 != 0
    query_tiles = tl.cdiv(sizes.total_queries, C.BLOCK_M)
    key_tiles = tl.cdiv(sizes.total_keys, C.BLOCK_N)
    # Each dimension is either the bias's own or summed over.
    own_batches, own_heads = sizes.sequences if BY_BATCH else 1, C.HEADS if BY_HEAD else 1
    own_tiles = query_tiles if BY_QUERY else 1
    summed_heads, summed_tiles = C.HEADS // own_heads, query_tiles // own_tiles
    terms = sizes.sequences // own_batches * summed_heads * summed_tiles
    owners = own_batches * own_heads * own_tiles * key_tiles
    split, owner = tl.program_id(0) // owners, tl.program_id(0) % owners
    first_key, owner = owner % key_tiles * C.BLOCK_N, owner // key_tiles
    own_tile, matrix = owner % own_tiles, owner // own_tiles
    columns, seed = first_key + tl.arange(0, C.BLOCK_N)[None, :], load_seed(ptrs)

    acc = tl.zeros((C.BLOCK_M, C.BLOCK_N), tl.float32)
    for term in range(split, terms, tl.num_programs(0) // owners):
        start = (own_tile + term % summed_tiles) * C.BLOCK_M
        head = (matrix % own_heads + term // summed_tiles % summed_heads).to(tl.int64)
        batch = (matrix // own_heads + term // summed_tiles // summed_heads).to(tl.int64)
        seq, rows = find_sequence(batch, ptrs, sizes, C), start + tl.arange(0, C.BLOCK_M)
        at, inside = Positions(rows[:, None], columns), rows < seq.num_queries
        queries = query_rows(ptrs.query, strides.query, seq, head, C)
        grad_outs = query_rows(ptrs.grad_out, strides.grad_out, seq, head, C)
        keys = key_rows(ptrs.key, strides.key, seq, head // C.GROUP, C)
        values = key_rows(ptrs.value, strides.value, seq, head // C.GROUP, C)
        q = signed(load_operand(queries, start, inside, C.BLOCK_M, C.DIM, C), C)
        grad_out = load_operand(grad_outs, start, inside, C.BLOCK_M, C.VALUE_DIM, C)
        present = Range(0, seq.num_keys)
        k, v, wanted = load_keys(ptrs, keys, values, seq, first_key, present, C.LAST_KIND, C)
        row = first_row(sizes, seq, head, C) + start
        stats = along_keys(load_stats(ptrs.full_stats, row, inside, C.BLOCK_M), 1)
        products = dot(q, transposed(k))
        grad_p = dot(grad_out, transposed(v))
        visible = visible_keys(seq, rows, first_key, present, wanted, C.LAST_KIND, C)
        scores, _ = masked_scores(products, visible, ptrs, strides, sizes, seq, head, at, EDGE, C)
        acc += through_softmax(scores, grad_p, stats, seed, ptrs, sizes, seq, head, at, C)[1]

    acc *= sizes.keep_scale
    if BY_QUERY:
        own_rows = own_tile * C.BLOCK_M + tl.arange(0, C.BLOCK_M)[:, None]
        offsets = (
            matrix.to(tl.int64) * sizes.total_queries + own_rows
        ) * sizes.total_keys + columns
        wanted = (own_rows < sizes.total_queries) & (columns < sizes.total_keys)
    else:
        acc = tl.sum(acc, 0, keep_dims=True)
        offsets, wanted = (
            matrix.to(tl.int64) * sizes.total_keys + columns,
            columns < sizes.total_keys,
        )
    tl.atomic_add(ptrs.grad_mask + offsets, acc, wanted, sem="relaxed")
