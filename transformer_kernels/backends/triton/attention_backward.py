"""Attention's backward pass, with no atomics but those into a broadcast mask's gradient.

Long sequences take two kernels and seven products: one owns query tiles, the other key tiles. When
all of a sequence's keys fit one tile, the second finishes the query gradients too, in five.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..interface import Attention
from .attention_tiles import (
    SIZES,
    Sequence,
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
from .dropout import dropout
from .launch import broadcast_strides, launch
from .rows import Tile
from .tiles import fits_one_pass, longest, tiles_for


@triton.jit
def _mean_gradients(
    grad_out: Tile,
    out: Tile,
    Weights: Tile,
    GradWeights: Tile,
    strides: tl.tuple,
    s: Sequence,
    head: Tile,
    rows: Tile,
) -> Tile:
    """Each query's mean of its weights' gradients, under those weights."""
    mean = tl.sum(grad_out.to(tl.float32) * out.to(tl.float32), 1)
    if GradWeights is not None:
        for first in tl.range(0, s.keys, 32, num_stages=1):
            at = (rows[:, None], first + tl.arange(0, 32)[None, :])
            weights = tl.load(score_entries(Weights, strides, s, head, at), in_scores(s, at), 0.0)
            grads = tl.load(score_entries(GradWeights, strides, s, head, at), in_scores(s, at), 0.0)
            mean += tl.sum(weights.to(tl.float32) * grads.to(tl.float32), 1)
    return mean


@triton.jit
def _through_softmax(
    weights: Tile,
    grad_dropped: Tile,
    mean: Tile,
    GradWeights: Tile,
    weight_strides: tl.tuple,
    Seed: Tile,
    rate: tl.tuple,
    dropout_rows: Tile,
    s: Sequence,
    head: Tile,
    at: tl.tuple,
) -> tl.tuple:
    """The weights after dropout, and the gradient of the scores."""
    if GradWeights is not None:
        Entries = score_entries(GradWeights, weight_strides, s, head, at)
        grad_dropped += tl.load(Entries, in_scores(s, at), 0.0).to(tl.float32)
    factors = dropout(tl.full(weights.shape, 1.0, tl.float32), Seed, rate, dropout_rows, at[1])
    return weights * factors, weights * (grad_dropped * factors - mean)


@triton.jit
def _add_to_mask(
    GradMask: Tile, strides: tl.tuple, s: Sequence, head: Tile, at: tl.tuple, grad_scores: Tile
) -> None:
    if GradMask is not None:
        Entries = score_entries(GradMask, strides, s, head, at)
        tl.atomic_add(Entries, grad_scores, in_scores(s, at), sem="relaxed")


@triton.jit(do_not_specialize=SIZES)
def _backward_queries(
    GradOut: Tile,
    Query: Tile,
    Key: Tile,
    Value: Tile,
    Out: Tile,
    GradQuery: Tile,
    GradKey: Tile,
    GradValue: Tile,
    strides: tl.tuple,  # of those eight
    Stats: Tile,
    Means: Tile,
    Weights: Tile,
    GradWeights: Tile,
    weight_strides: tl.tuple,
    GradMask: Tile,
    grad_mask_strides: tl.tuple,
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
    """Also leaves `Means` for the key kernel."""
    index, head, tile, tiles = locate(heads, max_queries, QUERIES)
    tile = tiles - 1 - tile
    sizes = (sequences, all_queries, all_keys, max_queries, max_keys)
    s = find_sequence(index, Offsets, sizes, (left, right), LOWER_RIGHT)
    grad_queries = head_of(GradQuery, strides[5], s.batch, head, s.first_query)
    if Offsets is not None:
        if index == sequences - 1:
            zero_rows(grad_queries, tile, tiles, all_queries - s.first_query, QUERIES, DIM)
        if tile * QUERIES >= s.queries:
            return
    keys = head_of(Key, strides[2], s.batch, head // GROUP, s.first_key)
    values = head_of(Value, strides[3], s.batch, head // GROUP, s.first_key)
    rows = tile * QUERIES + tl.arange(0, QUERIES)
    inside = rows < s.queries
    grad_outs = head_of(GradOut, strides[0], s.batch, head, s.first_query)
    grad_out = load_rows(grad_outs, rows, inside, VALUE_DIM)
    query = load_rows(head_of(Query, strides[1], s.batch, head, s.first_query), rows, inside, DIM)
    out = load_rows(head_of(Out, strides[4], s.batch, head, s.first_query), rows, inside, VALUE_DIM)
    mean = _mean_gradients(grad_out, out, Weights, GradWeights, weight_strides, s, head, rows)
    tl.store(stats_of(Means, s, head, heads, all_queries) + rows, mean, inside)
    Rows = stats_of(Stats, s, head, heads, all_queries) + rows
    top, inverse = tl.load(Rows, inside, 0.0), tl.load(Rows + all_queries, inside, 0.0)
    dropout_rows = (s.batch * all_queries + s.first_query + rows[:, None]) * heads + head
    CHECK_ALL: tl.constexpr = Mask is not None or Padding is not None
    reach = (s.behind, s.ahead)
    by_band = band_walk(tile * QUERIES, s.queries, s.keys, reach, QUERIES, KEYS, CHECK_ALL)
    walk = walk_of(Plan, plan_strides, s, head, tile, by_band)

    grad_query = tl.zeros((QUERIES, padded(DIM)), tl.float32)
    for EDGE in tl.static_range(1 if CHECK_ALL and Plan is None else 0, 2):
        for n in range(walk[EDGE]):
            columns = nth_tile(walk, n, EDGE) * KEYS + tl.arange(0, KEYS)
            at = (rows[:, None], columns[None, :])
            key, value, present = load_keys(keys, values, columns, s, Padding, EDGE, DIM, VALUE_DIM)
            products = tl.dot(query, tl.trans(key), input_precision=PRECISION)
            scores = scores_of(
                products, scale, present[None, :], Mask, mask_strides, s, head, at, EDGE
            )
            weights = power(scores - top[:, None], Mask) * inverse[:, None]
            grad_dropped = tl.dot(grad_out, tl.trans(value), input_precision=PRECISION)
            grad_scores = _through_softmax(
                weights,
                grad_dropped,
                mean[:, None],
                GradWeights,
                weight_strides,
                Seed,
                rate,
                dropout_rows,
                s,
                head,
                at,
            )[1]
            _add_to_mask(GradMask, grad_mask_strides, s, head, at, grad_scores)
            grad_query = tl.dot(
                grad_scores.to(key.dtype), key, grad_query, input_precision=PRECISION
            )
    store_rows(grad_queries, rows, s.queries, grad_query * scale, DIM)


@triton.jit(do_not_specialize=SIZES)
def _backward_keys(
    GradOut: Tile,
    Query: Tile,
    Key: Tile,
    Value: Tile,
    Out: Tile,
    GradQuery: Tile,
    GradKey: Tile,
    GradValue: Tile,
    strides: tl.tuple,  # of those eight
    Stats: Tile,
    Means: Tile,
    Weights: Tile,
    GradWeights: Tile,
    weight_strides: tl.tuple,
    GradMask: Tile,
    grad_mask_strides: tl.tuple,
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
    """Scores are held transposed, keys down. With no `Means`, this is the only pass."""
    index, kv_head, tile, tiles = locate(heads // GROUP, max_keys, KEYS)
    sizes = (sequences, all_queries, all_keys, max_queries, max_keys)
    s = find_sequence(index, Offsets, sizes, (left, right), LOWER_RIGHT)
    grad_keys = head_of(GradKey, strides[6], s.batch, kv_head, s.first_key)
    grad_values = head_of(GradValue, strides[7], s.batch, kv_head, s.first_key)
    if Offsets is not None:  # noqa: SIM102  (the outer test is settled at compile time)
        if index == sequences - 1:
            zero_rows(grad_keys, tile, tiles, all_keys - s.first_key, KEYS, DIM)
            zero_rows(grad_values, tile, tiles, all_keys - s.first_key, KEYS, VALUE_DIM)
            if Means is None:
                for member in range(GROUP):
                    unused = head_of(
                        GradQuery, strides[5], s.batch, kv_head * GROUP + member, s.first_query
                    )
                    zero_rows(unused, tile, tiles, all_queries - s.first_query, QUERIES, DIM)
    columns = tile * KEYS + tl.arange(0, KEYS)
    keys = head_of(Key, strides[2], s.batch, kv_head, s.first_key)
    values = head_of(Value, strides[3], s.batch, kv_head, s.first_key)
    key, value, present = load_keys(keys, values, columns, s, Padding, True, DIM, VALUE_DIM)
    CHECK_ALL: tl.constexpr = Mask is not None or Padding is not None or Means is None
    if Means is None:  # every query's gradient must be written, seen or not
        by_band = (tile * 0, tl.cdiv(s.queries, QUERIES), tile * 0, tile * 0)
    else:
        reach = (s.ahead, s.behind)
        by_band = band_walk(tile * KEYS, s.keys, s.queries, reach, KEYS, QUERIES, CHECK_ALL)

    grad_key = tl.zeros((KEYS, padded(DIM)), tl.float32)
    grad_value = tl.zeros((KEYS, padded(VALUE_DIM)), tl.float32)
    for member in range(GROUP):
        head = kv_head * GROUP + member
        grad_outs = head_of(GradOut, strides[0], s.batch, head, s.first_query)
        queries = head_of(Query, strides[1], s.batch, head, s.first_query)
        HeadStats = stats_of(Stats, s, head, heads, all_queries)
        walk = walk_of(Plan, plan_strides, s, head, tile, by_band)
        for EDGE in tl.static_range(1 if CHECK_ALL and Plan is None else 0, 2):
            for n in range(walk[EDGE]):
                rows = nth_tile(walk, n, EDGE) * QUERIES + tl.arange(0, QUERIES)
                at, inside = (rows[None, :], columns[:, None]), rows < s.queries
                query = load_rows(queries, rows, inside, DIM, EDGE)
                grad_out = load_rows(grad_outs, rows, inside, VALUE_DIM, EDGE)
                top = tl.load(HeadStats + rows, inside, 0.0)
                inverse = tl.load(HeadStats + all_queries + rows, inside, 0.0)
                if Means is None:
                    outs = head_of(Out, strides[4], s.batch, head, s.first_query)
                    out = load_rows(outs, rows, inside, VALUE_DIM)
                    mean = _mean_gradients(
                        grad_out, out, Weights, GradWeights, weight_strides, s, head, rows
                    )
                else:
                    mean = tl.load(stats_of(Means, s, head, heads, all_queries) + rows, inside, 0.0)
                products = tl.dot(key, tl.trans(query), input_precision=PRECISION)
                scores = scores_of(
                    products, scale, present[:, None], Mask, mask_strides, s, head, at, EDGE
                )
                weights = power(scores - top[None, :], Mask) * inverse[None, :]
                grad_dropped = tl.dot(value, tl.trans(grad_out), input_precision=PRECISION)
                dropout_rows = (s.batch * all_queries + s.first_query + at[0]) * heads + head
                dropped, grad_scores = _through_softmax(
                    weights,
                    grad_dropped,
                    mean[None, :],
                    GradWeights,
                    weight_strides,
                    Seed,
                    rate,
                    dropout_rows,
                    s,
                    head,
                    at,
                )
                rounded = grad_scores.to(key.dtype)
                grad_value = tl.dot(
                    dropped.to(key.dtype), grad_out, grad_value, input_precision=PRECISION
                )
                grad_key = tl.dot(rounded, query, grad_key, input_precision=PRECISION)
                if Means is None:
                    _add_to_mask(GradMask, grad_mask_strides, s, head, at, grad_scores)
                    grad_query = tl.dot(tl.trans(rounded), key, input_precision=PRECISION)
                    grad_queries = head_of(GradQuery, strides[5], s.batch, head, s.first_query)
                    store_rows(grad_queries, rows, s.queries, grad_query * scale, DIM)
    store_rows(grad_keys, columns, s.keys, grad_key * scale, DIM)
    store_rows(grad_values, columns, s.keys, grad_value, VALUE_DIM)


def attention_backward(
    grad_query: Tensor,
    grad_key: Tensor,
    grad_value: Tensor,
    grad_mask: Tensor | None,
    grad_out: Tensor,
    grad_weights: Tensor | None,
    out: Tensor,
    stats: Tensor,
    weights: Tensor | None,
    call: Attention,
) -> None:
    grad_scores = grad_mask
    if grad_mask is not None and torch.are_deterministic_algorithms_enabled():
        grad_scores = grad_mask.new_zeros((*out.shape[:3], call.key.size(2)))  # one writer each
    tensors = (grad_out, *call[:3], out, grad_query, grad_key, grad_value)
    has_weights, (max_queries, max_keys) = weights is not None, longest(call)
    is_one_pass = fits_one_pass(call, has_weights)
    args = (
        *tensors,
        strides_of(*tensors),
        stats,
        None if is_one_pass else torch.empty_like(stats),
        weights,
        grad_weights,
        broadcast_strides(weights),
        grad_scores,
        broadcast_strides(grad_scores),
    )
    if is_one_pass:
        tiles = tiles_for("one_pass", call, has_weights)
        shared = shared_arguments(call, tiles)
    else:
        tiles = tiles_for("queries", call, has_weights)
        shared = shared_arguments(call, tiles) | make_plan(call, tiles, by_key=False)
        programs = shared["sequences"] * shared["heads"] * tile_count(max_queries, tiles.queries)
        launch(_backward_queries, programs, *args, **shared)
        tiles = tiles_for("keys", call, has_weights)
        shared = shared_arguments(call, tiles) | make_plan(call, tiles, by_key=True)
    programs = shared["sequences"] * call.key.size(1) * tile_count(max_keys, tiles.keys)
    launch(_backward_keys, programs, *args, **shared)
    if grad_mask is not None and grad_scores is not None and grad_scores is not grad_mask:
        grad_mask += grad_scores.sum_to_size(grad_mask.shape)
