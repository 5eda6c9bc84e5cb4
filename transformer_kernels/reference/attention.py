"""Attention on (batch, heads, length, dim). Keys and values may have fewer heads than queries."""

from typing import NamedTuple

import numpy as np

from .arrays import Array
from .softmax import softmax, softmax_backward


def band(queries: int, keys: int, left: int | None, right: int | None, shift: int = 0) -> Array:
    """True where key j lies from `left` before to `right` after query i + `shift`."""
    ahead = np.arange(keys) - np.arange(queries)[:, None] - shift
    return (ahead >= (-np.inf if left is None else -left)) & (
        ahead <= (np.inf if right is None else right)
    )


def _for_each_head(shared: Array, heads: int) -> Array:
    return shared if shared.shape[1] == heads else shared.repeat(heads // shared.shape[1], 1)


def alibi(slopes: Array, queries: int, keys: int, shift: int = 0) -> Array:
    """The bias that (heads,) or (batch, heads) slopes stand for."""
    distance = np.abs(np.arange(keys) - np.arange(queries)[:, None] - shift)
    return -slopes[..., None, None] * distance


class _Softmax(NamedTuple):
    weights: Array
    sink_weights: Array | float
    cap_slopes: Array | float  # the derivative of the soft cap at each score


def _softmax(
    query: Array,
    key: Array,
    mask: Array | None,
    scale: float,
    softcap: float | None,
    sinks: Array | None,
) -> _Softmax:
    scores, cap_slopes = query @ _for_each_head(key, query.shape[1]).swapaxes(2, 3), 1.0
    if softcap:
        squashed = np.tanh(scores * scale / softcap)
        scores, scale, cap_slopes = squashed, softcap, 1 - squashed**2
    if sinks is None:
        return _Softmax(softmax(scores, mask, scale), 0.0, cap_slopes)
    scores = scores * scale
    if mask is not None:
        scores = np.where(mask, scores, -np.inf) if mask.dtype == np.bool_ else scores + mask
    sinks = np.broadcast_to(sinks[:, None, None], (*scores.shape[:3], 1))
    weights = softmax(np.concatenate([scores, sinks], -1), np.ones(1, bool))
    return _Softmax(weights[..., :-1], weights[..., -1:], cap_slopes)


def attention(
    query: Array,
    key: Array,
    value: Array,
    scale: float,
    mask: Array | None = None,
    dropout_factors: Array | None = None,
    softcap: float | None = None,
    sinks: Array | None = None,
) -> tuple[Array, Array]:
    """The output and the weights."""
    weights = _softmax(query, key, mask, scale, softcap, sinks).weights
    if dropout_factors is not None:
        weights = weights * dropout_factors
    return weights @ _for_each_head(value, query.shape[1]), weights


def attention_backward(
    grad_out: Array,
    grad_weights: Array | float,
    query: Array,
    key: Array,
    value: Array,
    scale: float,
    mask: Array | None = None,
    dropout_factors: Array | None = None,
    softcap: float | None = None,
    sinks: Array | None = None,
) -> tuple[Array, Array, Array, Array, Array]:
    """The gradients of the query, the key, the value, the scores and the sinks."""
    batch, heads = query.shape[:2]
    factors = 1.0 if dropout_factors is None else dropout_factors
    weights, sink_weights, cap_slopes = _softmax(query, key, mask, scale, softcap, sinks)
    grad_dropped = grad_out @ _for_each_head(value, heads).swapaxes(2, 3) + grad_weights
    grad_scores = softmax_backward(grad_dropped * factors, weights)
    grad_sinks = -(sink_weights * weights * grad_dropped * factors).sum((0, 2, 3))
    grad_products = grad_scores * cap_slopes
    grad_query = grad_products @ _for_each_head(key, heads) * scale
    grad_key = grad_products.swapaxes(2, 3) @ query * scale
    grad_value = (weights * factors).swapaxes(2, 3) @ grad_out
    groups = (batch, key.shape[1], heads // key.shape[1])
    grad_key, grad_value = (g.reshape(groups + g.shape[2:]).sum(2) for g in (grad_key, grad_value))
    return grad_query, grad_key, grad_value, grad_scores, grad_sinks


def decode_attention(
    query: Array,
    key_cache: Array,
    value_cache: Array,
    lengths: Array,
    scale: float,
    cache_index: Array | None = None,
) -> Array:
    """Attention of (batch, heads, dim) to caches that hold the new token already."""
    outs = []
    for sequence, length in enumerate(lengths):
        rows = np.full(length, sequence) if cache_index is None else cache_index[sequence, :length]
        key, value = (
            cache[rows, :, np.arange(length)].swapaxes(0, 1)[None]
            for cache in (key_cache, value_cache)
        )
        outs.append(attention(query[None, sequence, :, None], key, value, scale)[0][0, :, 0])
    return np.stack(outs)
