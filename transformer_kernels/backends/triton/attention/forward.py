"""Attention's forward pass. A program owns a tile of queries, and keeps an online softmax."""

import functools
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ... import tables
from ...interface import Attention
from ..dot import dot, split_heads, transposed
from ..dropout import row_hash
from ..launch import broadcast_strides
from ..rows import finite_or_zero, reciprocal_or_zero
from .config import GAPS, Sizes, describe, prepare, splits_ahead
from .mask_spans import prepare_mask
from .schedule import key_schedule, tile_start
from .scores import (
    Positions,
    after_dropout,
    exp,
    in_exponent_units,
    load_keys,
    load_seed,
    load_sink,
    masked_scores,
    signed,
    visible_keys,
    weight_pointers,
)
from .sequence import (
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
from .stats import Stats, store_stats


class Pointers(NamedTuple):
    query: Any
    key: Any
    value: Any
    mask: Any
    spans: Any
    padding: Any
    cu_seqlens_q: Any
    cu_seqlens_k: Any
    seed: Any
    slopes: Any
    sinks: Any
    out: Any
    stats: Any
    weights: Any


class Strides(NamedTuple):
    query: Any
    key: Any
    value: Any
    mask: Any
    slopes: Any
    out: Any


@triton.jit
def _forward(ptrs: Pointers, strides: Strides, sizes: Sizes, C: tl.constexpr) -> None:
    index, head, tile, tiles = locate(C.HEADS, sizes.max_queries, C.BLOCK_M)
    tile = tiles - 1 - tile  # under a causal mask, the longest programs start first
    seq, start = find_sequence(index, ptrs, sizes, C), tile * C.BLOCK_M
    outs = query_rows(ptrs.out, strides.out, seq, head, C)
    if ptrs.cu_seqlens_q is not None and index == sizes.sequences - 1:
        zero_rows(outs, tile, tiles, sizes.total_queries - seq.first_query, C.BLOCK_M, C.VALUE_DIM)
    if start >= seq.num_queries:
        return
    rows = start + tl.arange(0, C.BLOCK_M)
    inside = rows < seq.num_queries
    queries = query_rows(ptrs.query, strides.query, seq, head, C)
    keys = key_rows(ptrs.key, strides.key, seq, head // C.GROUP, C)
    values = key_rows(ptrs.value, strides.value, seq, head // C.GROUP, C)
    q = signed(load_operand(queries, start, inside, C.BLOCK_M, C.DIM, C), C)
    seed, row_hashes = load_seed(ptrs), tl.zeros((C.BLOCK_M,), tl.uint32)
    if ptrs.seed is not None:
        tokens = seq.batch * sizes.total_queries + seq.first_query + rows
        row_hashes = row_hash(seed, tokens * C.HEADS + head)
    schedule, present = key_schedule(ptrs, strides, sizes, seq, head, start, C)

    row_max = tl.full((C.BLOCK_M,), -float("inf"), tl.float32)
    row_sum = tl.zeros((C.BLOCK_M,), tl.float32)
    if ptrs.sinks is not None:
        row_max, row_sum = row_sum + load_sink(ptrs, head, C), row_sum + 1
    acc = tl.zeros((C.BLOCK_M, padded(C.VALUE_DIM)), tl.float32)
    for KIND in tl.static_range(C.FIRST_KIND, C.LAST_KIND + 1):
        for n in tl.range(schedule.counts[KIND], num_stages=1 if KIND == GAPS else None):
            first_key = tile_start(schedule, n, KIND, C.BLOCK_N)
            at = Positions(rows[:, None], first_key + tl.arange(0, C.BLOCK_N)[None, :])
            k, v, wanted = load_keys(ptrs, keys, values, seq, first_key, present, KIND, C)
            products = dot(q, transposed(k))
            visible = visible_keys(seq, rows, first_key, present, wanted, KIND, C)
            scores, _ = masked_scores(
                products, visible, ptrs, strides, sizes, seq, head, at, KIND, C
            )
            new_max = tl.maximum(row_max, in_exponent_units(tl.max(scores, 1), sizes, C))
            base = finite_or_zero(new_max)
            p = exp(in_exponent_units(scores, sizes, C) - base[:, None], C)
            rescale = exp(row_max - base, C)
            row_max, row_sum = new_max, row_sum * rescale + tl.sum(p, 1)
            p = after_dropout(p, row_hashes[:, None], seed, ptrs, sizes, at)
            acc = dot(to_operand(p, ptrs, C), v, acc * rescale[:, None])

    row_max, inverse = finite_or_zero(row_max), reciprocal_or_zero(row_sum)
    normalizer = (inverse * sizes.keep_scale)[:, None]
    store_tile(outs, start, seq.num_queries, acc * normalizer, C.VALUE_DIM)
    if ptrs.stats is not None:
        lse = row_max if C.SPLITS_STATS else row_max + tl.log2(tl.where(row_sum == 0, 1.0, row_sum))
        stats = Stats(lse, tl.zeros_like(lse), row_hashes, inverse)
        store_stats(ptrs.stats, first_row(sizes, seq, head, C) + start, inside, stats)

    if ptrs.weights is not None:  # known only now that the sums are, so the scores are formed again
        for first_key in range(0, seq.num_keys, C.BLOCK_N):
            at = Positions(rows[:, None], first_key + tl.arange(0, C.BLOCK_N)[None, :])
            k, _, wanted = load_keys(ptrs, keys, values, seq, first_key, present, C.LAST_KIND, C)
            products = dot(q, transposed(k))
            visible = visible_keys(seq, rows, first_key, present, wanted, C.LAST_KIND, C)
            scores, _ = masked_scores(
                products, visible, ptrs, strides, sizes, seq, head, at, C.LAST_KIND, C
            )
            p = exp(in_exponent_units(scores, sizes, C) - row_max[:, None], C) * normalizer
            p = after_dropout(p, row_hashes[:, None], seed, ptrs, sizes, at)
            pointers, in_weights = weight_pointers(ptrs.weights, sizes, seq, head, at, C)
            tl.store(pointers, p, in_weights)


_prepared = tables.cached(functools.partial(prepare, "forward", _forward))


def attention_forward(
    out: Tensor, stats: Tensor | None, weights: Tensor | None, call: Attention
) -> None:
    query, key, value = call.query, call.key, call.value
    if splits_ahead(call):
        key, value = split_heads(key), split_heads(value)
    mask, spans = (None, None) if call.mask is None else prepare_mask(call.mask)
    slopes = call.alibi_slopes
    strides = Strides(
        query.stride(),
        key.stride(),
        value.stride(),
        broadcast_strides(mask),
        None if slopes is None else slopes.stride(),
        out.stride(),
    )
    variant, sizes = describe(call, mask, spans is not None, weights is not None, strides)
    forward, tiles = _prepared(variant)
    offsets = (call.cu_seqlens_q, call.cu_seqlens_k)
    ptrs = Pointers(
        *(
            query,
            key,
            value,
            mask,
            spans,
            call.key_padding,
            *offsets,
            call.seed,
            slopes,
            call.sinks,
        ),
        *(out, stats, weights),
    )
    programs = sizes[0] * variant.heads * (-(-sizes[3] // tiles.queries) or 1)
    forward.launch(programs, ptrs, strides, *sizes)
