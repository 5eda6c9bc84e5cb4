"""The backward kernel in which a program owns a tile of keys, and holds the scores transposed."""

import triton
import triton.language as tl

from ..dot import dot, transposed
from .config import CLEAR, EDGE, Sizes
from .gradients import (
    Pointers,
    Strides,
    compute_delta,
    gradient_scale,
    store_sink_gradients,
    through_softmax,
)
from .schedule import Schedule, present_keys, query_schedule, tile_start
from .scores import Positions, in_window, load_seed, masked_scores, signed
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
    tile_pointers,
    to_operand,
    zero_rows,
)
from .stats import along_keys, load_stats, store_stats, with_delta


@triton.jit
def backward_keys(ptrs: Pointers, strides: Strides, sizes: Sizes, C: tl.constexpr) -> None:
    """Given `grad_query`, the tile holds all the keys, and this is the only pass.

    Given `query_sums` instead, it adds its keys' share of the queries' gradient to those.
    """
    IS_ONLY_PASS: tl.constexpr = ptrs.grad_query is not None
    index, kv_head, tile, tiles = locate(C.HEADS // C.GROUP, sizes.max_keys, C.BLOCK_N)
    seq, start = find_sequence(index, ptrs, sizes, C), tile * C.BLOCK_N
    grad_keys = key_rows(ptrs.grad_key, strides.grad_key, seq, kv_head, C)
    grad_values = key_rows(ptrs.grad_value, strides.grad_value, seq, kv_head, C)
    if ptrs.cu_seqlens_q is not None and index == sizes.sequences - 1:
        unused = sizes.total_keys - seq.first_key
        zero_rows(grad_keys, tile, tiles, unused, C.BLOCK_N, C.DIM)
        zero_rows(grad_values, tile, tiles, unused, C.BLOCK_N, C.VALUE_DIM)
        if IS_ONLY_PASS:
            for member in range(C.GROUP):
                rest = query_rows(
                    ptrs.grad_query, strides.grad_query, seq, kv_head * C.GROUP + member, C
                )
                zero_rows(
                    rest, tile, tiles, sizes.total_queries - seq.first_query, C.BLOCK_M, C.DIM
                )
    if not IS_ONLY_PASS and start >= seq.num_keys:
        return
    columns = start + tl.arange(0, C.BLOCK_N)
    present = present_keys(ptrs.padding, seq, columns)
    keys = key_rows(ptrs.key, strides.key, seq, kv_head, C)
    values = key_rows(ptrs.value, strides.value, seq, kv_head, C)
    k = signed(load_operand(keys, start, present, C.BLOCK_N, C.DIM, C), C)
    v = load_operand(values, start, present, C.BLOCK_N, C.VALUE_DIM, C)
    seen_from = columns - seq.ahead
    seen_until = tl.where(present, tl.minimum(columns + seq.behind + 1, seq.num_queries), 0)
    seed, present_count = load_seed(ptrs), tl.sum(present.to(tl.int32))

    grad_k = tl.zeros((C.BLOCK_N, padded(C.DIM)), tl.float32)
    grad_v = tl.zeros((C.BLOCK_N, padded(C.VALUE_DIM)), tl.float32)
    for member in range(C.GROUP):
        head = kv_head * C.GROUP + member
        queries = query_rows(ptrs.query, strides.query, seq, head, C)
        grad_outs = query_rows(ptrs.grad_out, strides.grad_out, seq, head, C)
        row = first_row(sizes, seq, head, C)
        if IS_ONLY_PASS:  # every query's gradient must be written, whether it sees a key or not
            schedule = Schedule((0, tl.cdiv(seq.num_queries, C.BLOCK_M)), 0, 0)
        else:
            schedule = query_schedule(ptrs, strides, seq, head, start, present_count, C)
        for KIND in tl.static_range(CLEAR if C.FIRST_KIND == CLEAR else EDGE, EDGE + 1):
            for n in range(schedule.counts[KIND]):
                first_query = tile_start(schedule, n, KIND, C.BLOCK_M)
                rows = first_query + tl.arange(0, C.BLOCK_M)
                at = Positions(rows[None, :], columns[:, None])
                inside = None if KIND == CLEAR else rows < seq.num_queries
                q = load_operand(queries, first_query, inside, C.BLOCK_M, C.DIM, C)
                grad_out = load_operand(grad_outs, first_query, inside, C.BLOCK_M, C.VALUE_DIM, C)
                if IS_ONLY_PASS:
                    delta = compute_delta(grad_out, ptrs, strides, sizes, seq, head, first_query, C)
                    stats = load_stats(ptrs.stats, row + first_query, inside, C.BLOCK_M)
                    stats = with_delta(stats, delta)
                    store_sink_gradients(ptrs, sizes, head, row + first_query, inside, stats, C)
                    if ptrs.full_stats is not None:
                        store_stats(ptrs.full_stats, row + first_query, inside, stats)
                else:
                    stats = load_stats(ptrs.full_stats, row + first_query, inside, C.BLOCK_M)
                products = dot(k, transposed(q))
                grad_p = dot(v, transposed(grad_out))
                visible = True
                if KIND != CLEAR:
                    visible = in_window(first_query, seen_from, seen_until, C.BLOCK_M)
                scores, cap_slopes = masked_scores(
                    products, visible, ptrs, strides, sizes, seq, head, at, KIND, C
                )
                kept_p, grad_scores = through_softmax(
                    scores, grad_p, along_keys(stats, 0), seed, ptrs, sizes, seq, head, at, C
                )
                grad_scores = to_operand(grad_scores * cap_slopes, ptrs, C)
                grad_v = dot(to_operand(kept_p, ptrs, C), grad_out, grad_v)
                grad_k = dot(grad_scores, q, grad_k)
                if IS_ONLY_PASS or ptrs.query_sums is not None:
                    grad_q = dot(transposed(grad_scores), k)
                if IS_ONLY_PASS:
                    grad_queries = query_rows(ptrs.grad_query, strides.grad_query, seq, head, C)
                    grad_q *= sizes.scale * sizes.keep_scale  # `k` has the sign already
                    store_tile(grad_queries, first_query, seq.num_queries, grad_q, C.DIM)
                elif ptrs.query_sums is not None:
                    sums = Rows(ptrs.query_sums + row * C.DIM, C.DIM)
                    pointers, in_head = tile_pointers(sums, first_query, C.BLOCK_M, C.DIM)
                    if KIND != CLEAR:
                        in_head &= (rows < seq.num_queries)[:, None]
                    tl.atomic_add(pointers, grad_q, in_head, sem="relaxed")
    store_tile(grad_keys, start, seq.num_keys, grad_k * gradient_scale(sizes, C), C.DIM)
    store_tile(grad_values, start, seq.num_keys, grad_v * sizes.keep_scale, C.VALUE_DIM)
