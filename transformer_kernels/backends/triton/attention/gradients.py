"""The step through the softmax that every backward kernel takes.

With weights P, dropout's mask M and its factor c, the output is c (P * M) V. The scores' gradient
is P * (c M * dP - delta), where delta is each query's dO . O. Kernels leave c out of their sums and
apply it once at the end, so `delta` is stored divided by it.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..dot import as_float32
from ..rows import reciprocal_or_zero
from .config import Sizes
from .scores import Positions, after_dropout, exp, in_exponent_units, load_sink, weight_pointers
from .sequence import Sequence, load_tile, query_rows
from .stats import Stats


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
    grad_out: Any
    grad_weights: Any
    grad_query: Any
    grad_key: Any
    grad_value: Any
    grad_mask: Any
    grad_sinks: Any
    full_stats: Any  # a copy of `stats` that has `delta` too
    query_sums: Any  # float32 (batch, heads, queries, dim), where key tiles add up `grad_query`


class Strides(NamedTuple):
    query: Any
    key: Any
    value: Any
    mask: Any
    slopes: Any
    out: Any
    grad_out: Any
    grad_query: Any
    grad_key: Any
    grad_value: Any


@triton.jit
def compute_delta(
    grad_out: tl.tuple,
    ptrs: Pointers,
    strides: Strides,
    sizes: Sizes,
    seq: Sequence,
    head: tl.tensor,
    start: tl.tensor,
    C: tl.constexpr,
) -> tl.tensor:
    rows = start + tl.arange(0, C.BLOCK_M)
    outs = query_rows(ptrs.out, strides.out, seq, head, C)
    out = load_tile(outs, start, rows < seq.num_queries, C.BLOCK_M, C.VALUE_DIM)
    delta = tl.sum(as_float32(grad_out) * out.to(tl.float32), 1)
    if ptrs.grad_weights is not None:
        for first_key in tl.range(0, seq.num_keys, 32, num_stages=1):
            at = Positions(rows[:, None], first_key + tl.arange(0, 32)[None, :])
            weights, inside = weight_pointers(ptrs.weights, sizes, seq, head, at, C)
            grads = weight_pointers(ptrs.grad_weights, sizes, seq, head, at, C)[0]
            terms = tl.load(weights, inside, 0.0).to(tl.float32)
            delta += tl.sum(terms * tl.load(grads, inside, 0.0).to(tl.float32), 1)
    if ptrs.seed is not None:
        delta *= reciprocal_or_zero(sizes.keep_scale)
    return delta


@triton.jit
def store_sink_gradients(
    ptrs: Pointers,
    sizes: Sizes,
    head: tl.tensor,
    first_row: tl.tensor,
    inside: tl.tensor,
    stats: Stats,
    C: tl.constexpr,
) -> None:
    """A sink is a score whose weight has no gradient of its own."""
    if ptrs.grad_sinks is not None:
        weight = exp(load_sink(ptrs, head, C) - stats.lse, C)
        if C.SPLITS_STATS:
            weight *= stats.inverse
        pointers = ptrs.grad_sinks + first_row + tl.arange(0, C.BLOCK_M)
        tl.store(pointers, -weight * stats.delta * sizes.keep_scale, inside)


@triton.jit
def through_softmax(
    scores: tl.tensor,
    grad_p: tl.tensor,
    stats: Stats,
    seed: tl.tensor,
    ptrs: Pointers,
    sizes: Sizes,
    seq: Sequence,
    head: tl.tensor,
    at: Positions,
    C: tl.constexpr,
) -> tl.tuple:
    """The weights that dropout kept, and the gradient of the scores."""
    p = exp(in_exponent_units(scores, sizes, C) - stats.lse, C)
    if C.SPLITS_STATS:
        p *= stats.inverse
    if ptrs.grad_weights is not None:
        pointers, inside = weight_pointers(ptrs.grad_weights, sizes, seq, head, at, C)
        grad_p += tl.load(pointers, inside, 0.0).to(tl.float32)
    kept_p = after_dropout(p, stats.row_hashes, seed, ptrs, sizes, at)
    if ptrs.seed is None:
        grad_scores = p * (grad_p - stats.delta)
    else:
        grad_scores = kept_p * grad_p - p * stats.delta
    return kept_p, grad_scores


@triton.jit
def gradient_scale(sizes: Sizes, C: tl.constexpr) -> tl.tensor:
    """What a sum of the scores' gradients lacks to be the gradient of queries or keys."""
    return sizes.scale * sizes.keep_scale * C.SCALE_SIGN
