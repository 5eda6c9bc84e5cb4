"""Attention's forward pass. A program owns a tile of queries, and keeps an online softmax."""

import triton
import triton.language as tl
from torch import Tensor

from ..interface import UNBOUNDED, Attention
from .attention_tiles import (
    SIZES,
    band_walk,
    find_sequence,
    head_of,
    in_scores,
    load_keys,
    load_rows,
    locate,
    make_plan,
    nth_tile,
    padded,
    power,
    score_entries,
    scores_of,
    shared_arguments,
    stats_of,
    store_rows,
    strides_of,
    tile_count,
    walk_of,
    zero_rows,
)
from .dropout import kept, row_hash
from .launch import broadcast_strides, launch
from .rows import Tile, finite_or_zero, reciprocal_or_zero
from .tiles import tiles_for


@triton.jit(do_not_specialize=SIZES)
def _forward(
    Out: Tile,
    Query: Tile,
    Key: Tile,
    Value: Tile,
    strides: tl.tuple,  # of those four
    Stats: Tile,
    Weights: Tile,
    weight_strides: tl.tuple,
    Plan: Tile,
    plan_strides: tl.tuple,
    Mask: Tile,
    mask_strides: tl.tuple,
    Padding: Tile,
    Offsets: tl.tuple,
    Seed: Tile,
    rate: tl.tuple,
    sequences: Tile,
    heads: Tile,
    all_queries: Tile,
    all_keys: Tile,
    max_queries: Tile,
    max_keys: Tile,
    left: Tile,
    right: Tile,
    scale: Tile,
    GROUP: tl.constexpr,
    LOWER_RIGHT: tl.constexpr,
    DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    PRECISION: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    index, head, tile, tiles = locate(heads, max_queries, QUERIES)
    tile = tiles - 1 - tile  # under a causal mask, the longest walks start first
    sizes = (sequences, all_queries, all_keys, max_queries, max_keys)
    s = find_sequence(index, Offsets, sizes, (left, right), LOWER_RIGHT)
    outs = head_of(Out, strides[0], s.batch, head, s.first_query)
    if Offsets is not None:
        if index == sequences - 1:
            zero_rows(outs, tile, tiles, all_queries - s.first_query, QUERIES, VALUE_DIM)
        if tile * QUERIES >= s.queries:
            return
    queries = head_of(Query, strides[1], s.batch, head, s.first_query)
    keys = head_of(Key, strides[2], s.batch, head // GROUP, s.first_key)
    values = head_of(Value, strides[3], s.batch, head // GROUP, s.first_key)
    rows = tile * QUERIES + tl.arange(0, QUERIES)
    query = load_rows(queries, rows, rows < s.queries, DIM)
    if Seed is not None:
        tokens = s.batch * all_queries + s.first_query + rows[:, None]
        hashed = row_hash(Seed, tokens * heads + head)
    CHECK_ALL: tl.constexpr = Mask is not None or Padding is not None
    reach = (s.behind, s.ahead)
    by_band = band_walk(tile * QUERIES, s.queries, s.keys, reach, QUERIES, KEYS, CHECK_ALL)
    walk = walk_of(Plan, plan_strides, s, head, tile, by_band)
    FIRST_LOOP: tl.constexpr = 1 if CHECK_ALL and Plan is None else 0

    top = tl.full((QUERIES,), -float("inf"), tl.float32)
    total = tl.zeros((QUERIES,), tl.float32)
    out = tl.zeros((QUERIES, padded(VALUE_DIM)), tl.float32)
    for EDGE in tl.static_range(FIRST_LOOP, 2):
        for n in range(walk[EDGE]):
            columns = nth_tile(walk, n, EDGE) * KEYS + tl.arange(0, KEYS)
            at = (rows[:, None], columns[None, :])
            key, value, present = load_keys(keys, values, columns, s, Padding, EDGE, DIM, VALUE_DIM)
            products = tl.dot(query, tl.trans(key), input_precision=PRECISION)
            scores = scores_of(
                products, scale, present[None, :], Mask, mask_strides, s, head, at, EDGE
            )
            new_top = tl.maximum(top, tl.max(scores, 1))
            base = finite_or_zero(new_top)
            powers, factor = power(scores - base[:, None], Mask), power(top - base, Mask)
            top, total = new_top, total * factor + tl.sum(powers, 1)
            if Seed is not None:
                powers = tl.where(kept(hashed, at[1], rate), powers, 0.0)
            out *= factor[:, None]
            out = tl.dot(powers.to(value.dtype), value, out, input_precision=PRECISION)

    top, inverse = finite_or_zero(top), reciprocal_or_zero(total)
    if Stats is not None:
        Rows = stats_of(Stats, s, head, heads, all_queries) + rows
        tl.store(Rows, top, rows < s.queries)
        tl.store(Rows + all_queries, inverse, rows < s.queries)
    normalizer = (inverse * rate[1])[:, None]
    store_rows(outs, rows, s.queries, out * normalizer, VALUE_DIM)

    if Weights is not None:  # known only now that the totals are, so the scores are formed again
        for EDGE in tl.static_range(FIRST_LOOP, 2):
            for n in range(walk[EDGE]):
                columns = nth_tile(walk, n, EDGE) * KEYS + tl.arange(0, KEYS)
                at = (rows[:, None], columns[None, :])
                key, _, present = load_keys(keys, values, columns, s, Padding, EDGE, DIM, VALUE_DIM)
                products = tl.dot(query, tl.trans(key), input_precision=PRECISION)
                scores = scores_of(
                    products, scale, present[None, :], Mask, mask_strides, s, head, at, EDGE
                )
                weights = power(scores - top[:, None], Mask) * normalizer
                if Seed is not None:
                    weights = tl.where(kept(hashed, at[1], rate), weights, 0.0)
                tl.store(
                    score_entries(Weights, weight_strides, s, head, at), weights, in_scores(s, at)
                )


def attention_forward(
    out: Tensor, stats: Tensor | None, weights: Tensor | None, call: Attention
) -> None:
    tiles = tiles_for("forward", call, weights is not None)
    shared = shared_arguments(call, tiles) | make_plan(call, tiles, by_key=False)
    skips_tiles = shared["Plan"] is not None or min(call.left, call.right) < UNBOUNDED
    if weights is not None and skips_tiles:
        weights.zero_()
    lines = shared["sequences"] * shared["heads"]
    programs = lines * tile_count(shared["max_queries"], tiles.queries)
    args = (*call[:3], strides_of(out, *call[:3]), stats, weights, broadcast_strides(weights))
    launch(_forward, programs, out, *args, **shared)
