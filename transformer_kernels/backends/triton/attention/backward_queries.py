"""The backward kernels in which a program owns a tile of queries."""

import triton
import triton.language as tl

from ..dot import dot, transposed
from .config import GAPS, Sizes
from .gradients import (
    Pointers,
    Strides,
    compute_delta,
    gradient_scale,
    store_sink_gradients,
    through_softmax,
)
from .schedule import key_schedule, tile_start
from .scores import Positions, load_keys, load_seed, masked_scores, signed, visible_keys
from .sequence import (
    Rows,
    find_sequence,
    first_row,
    key_rows,
    load_operand,
    locate,
    padded,
    query_rows,
    store_tile,
    to_operand,
    zero_rows,
)
from .stats import along_keys, load_stats, store_stats, with_delta


@triton.jit
def backward_queries(ptrs: Pointers, strides: Strides, sizes: Sizes, C: tl.constexpr) -> None:
    """Fills `full_stats`, and either computes `grad_query` or clears `query_sums`."""
    index, head, tile, tiles = locate(C.HEADS, sizes.max_queries, C.BLOCK_M)
    tile = tiles - 1 - tile
    seq, start = find_sequence(index, ptrs, sizes, C), tile * C.BLOCK_M
    row = first_row(sizes, seq, head, C)
    if ptrs.query_sums is None:
        grad_queries = query_rows(ptrs.grad_query, strides.grad_query, seq, head, C)
    else:
        grad_queries = Rows(ptrs.query_sums + row * C.DIM, C.DIM)
    if ptrs.cu_seqlens_q is not None and index == sizes.sequences - 1:
        zero_rows(
            grad_queries, tile, tiles, sizes.total_queries - seq.first_query, C.BLOCK_M, C.DIM
        )
    if start >= seq.num_queries:
        return
    rows = start + tl.arange(0, C.BLOCK_M)
    inside = rows < seq.num_queries
    grad_outs = query_rows(ptrs.grad_out, strides.grad_out, seq, head, C)
    grad_out = load_operand(grad_outs, start, inside, C.BLOCK_M, C.VALUE_DIM, C)
    delta = compute_delta(grad_out, ptrs, strides, sizes, seq, head, start, C)
    stats = with_delta(load_stats(ptrs.stats, row + start, inside, C.BLOCK_M), delta)
    store_stats(ptrs.full_stats, row + start, inside, stats)
    store_sink_gradients(ptrs, sizes, head, row + start, inside, stats, C)

    acc = tl.zeros((C.BLOCK_M, padded(C.DIM)), tl.float32)
    if ptrs.query_sums is None:
        queries = query_rows(ptrs.query, strides.query, seq, head, C)
        keys = key_rows(ptrs.key, strides.key, seq, head // C.GROUP, C)
        values = key_rows(ptrs.value, strides.value, seq, head // C.GROUP, C)
        q = signed(load_operand(queries, start, inside, C.BLOCK_M, C.DIM, C), C)
        terms, seed = along_keys(stats, 1), load_seed(ptrs)
        schedule, present = key_schedule(ptrs, strides, sizes, seq, head, start, C)
        for KIND in tl.static_range(C.FIRST_KIND, C.LAST_KIND + 1):
            for n in tl.range(schedule.counts[KIND], num_stages=1 if KIND == GAPS else None):
                first_key = tile_start(schedule, n, KIND, C.BLOCK_N)
                at = Positions(rows[:, None], first_key + tl.arange(0, C.BLOCK_N)[None, :])
                k, v, wanted = load_keys(ptrs, keys, values, seq, first_key, present, KIND, C)
                products = dot(q, transposed(k))
                grad_p = dot(grad_out, transposed(v))
                visible = visible_keys(seq, rows, first_key, present, wanted, KIND, C)
                scores, cap_slopes = masked_scores(
                    products, visible, ptrs, strides, sizes, seq, head, at, KIND, C
                )
                grad_scores = through_softmax(
                    scores, grad_p, terms, seed, ptrs, sizes, seq, head, at, C
                )[1]
                acc = dot(to_operand(grad_scores * cap_slopes, ptrs, C), k, acc)
        acc *= gradient_scale(sizes, C)
    store_tile(grad_queries, start, seq.num_queries, acc, C.DIM)
