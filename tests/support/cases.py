"""Checks of one call, forward and backward, against the reference and plain torch."""

import math

import numpy as np
import torch
import torch.nn.functional as F

import transformer_kernels as tk
from transformer_kernels import reference
from transformer_kernels.reference.arrays import sum_to_shape

from .accuracy import array, assert_accurate, assert_all_accurate, dropout_seed, tensor


def _is_float(mask):
    return mask is not None and mask.is_floating_point()


def _combine(mask, visible):
    if mask is None or mask.dtype == np.bool_:
        return visible if mask is None else mask & visible
    return np.where(visible, mask, -np.inf)


def _plain_softmax(scores, mask, visible):
    dtype = scores.dtype
    if mask is not None:
        scores = scores + mask if _is_float(mask) else scores.masked_fill(~mask, -math.inf)
    scores = scores.masked_fill(~tensor(visible, torch.bool), -math.inf)
    blind = scores.isneginf().all(-1, keepdim=True)
    return scores.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0).to(dtype)


def check_softmax(x, mask=None, scale=1.0, is_causal=False):
    upstream = torch.randn(x.shape, dtype=x.dtype)
    visible = reference.band(*x.shape[-2:], None, 0) if is_causal else np.ones(1, bool)
    out = reference.softmax(array(x), _combine(array(mask), visible), scale)
    grad = reference.softmax_backward(array(upstream), out)
    exact = {"out": out, "grad_input": grad * scale}
    terms = np.abs(out * array(upstream))
    terms = np.maximum(terms, out * terms.sum(-1, keepdims=True))
    magnitudes = {"grad_input": terms * abs(scale)}
    if _is_float(mask):
        exact["grad_mask"] = sum_to_shape(grad, tuple(mask.shape))
        magnitudes["grad_mask"] = np.sqrt(sum_to_shape(terms**2, tuple(mask.shape)))
    assert_all_accurate(
        lambda x, mask: tk.softmax(x, mask=mask, scale=scale, is_causal=is_causal),
        lambda x, mask: _plain_softmax(x * scale, mask, visible),
        exact,
        (x, mask),
        upstream,
        magnitudes,
    )


def check_norm(x, residual=None, weight=None, bias=None, p=0.0, rms=False, eps=1e-5):
    factors = reference.dropout_factors(dropout_seed(), p, tuple(x.shape))
    dtype = x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype)
    upstream = [torch.randn(x.shape, dtype=dtype) for _ in range(1 + (residual is not None))]
    total = array(x) if residual is None else array(x) * factors + array(residual)
    gain = 1.0 if weight is None else array(weight)
    out = reference.layer_norm(total, gain, 0.0 if bias is None else array(bias), eps, rms)
    grad, grad_weight, grad_bias = reference.layer_norm_backward(
        array(upstream[0]), total, gain, eps, rms
    )
    exact = {"out": out, "grad_input": grad}
    if residual is not None:
        grad = grad + array(upstream[1])
        exact = {"out": out, "sum": total, "grad_input": grad * factors, "grad_residual": grad}
    exact |= {} if weight is None else {"grad_weight": grad_weight}
    exact |= {} if bias is None else {"grad_bias": grad_bias}

    def ours(x, residual, weight, bias):
        if residual is not None and rms:
            return tk.add_rms_norm(x, residual, weight, eps, dropout_p=p, return_sum=True)
        if residual is not None:
            return tk.add_layer_norm(x, residual, weight, bias, eps, dropout_p=p, return_sum=True)
        if rms:
            return tk.rms_norm(x, x.shape[-1:], weight, eps)
        return tk.layer_norm(x, x.shape[-1:], weight, bias, eps)

    def plain(x, residual, weight, bias):
        total = x if residual is None else x * tensor(factors, x.dtype) + residual
        weight, bias = (None if t is None else t.to(dtype) for t in (weight, bias))
        if rms:
            out = F.rms_norm(total, x.shape[-1:], weight, eps)
        else:
            out = F.layer_norm(total, x.shape[-1:], weight, bias, eps)
        return out if residual is None else (out, total)

    assert_all_accurate(ours, plain, exact, (x, residual, weight, bias), upstream)


def attention_inputs(dtype, batch=2, heads=2, queries=37, keys=43, dim=16, value_dim=None, kv=None):
    return (
        torch.randn(batch, heads, queries, dim, dtype=dtype),
        torch.randn(batch, kv or heads, keys, dim, dtype=dtype),
        torch.randn(batch, kv or heads, keys, value_dim or dim, dtype=dtype),
    )


def cancelling_terms(dtype, upstream, args, mask_shape=None):
    """For each gradient of `reference.attention(*args)`, the size of the terms that cancel in it.

    A score's gradient is its weight times `grad_weight - delta`. A tiled kernel takes each row's
    `delta` from its rounded outputs, and that rounding reaches the query, the key and the mask.
    It does not reach the value, whose weights suffer only from the scores' sums, in float32.
    """
    query, key, _, scale, *_ = args
    outputs = reference.attention(*args)
    products = np.concatenate([g * out for g, out in zip(upstream, outputs, strict=False)], -1)
    # In 16 bits each product is rounded independently. In float32 their running sum is, too.
    delta = np.linalg.norm(products, 1 if dtype == torch.float32 else 2, -1, keepdims=True)
    scores = reference.attention(*args[:5], None, *args[6:])[1] * delta
    group = query.shape[1] // key.shape[1]
    keys = key.repeat(group, 1)
    weights = outputs[1] * (np.abs(query * scale) @ np.abs(keys).swapaxes(2, 3))
    weights *= torch.finfo(torch.float32).eps / torch.finfo(dtype).eps

    def over_queries(left, right):
        squares = (left**2).swapaxes(2, 3) @ right**2
        return np.sqrt(squares.reshape(*key.shape[:2], group, *squares.shape[2:]).sum(2))

    magnitudes = {
        "grad_query": np.sqrt(scores**2 @ keys**2) * abs(scale),
        "grad_key": over_queries(scores, query) * abs(scale),
        "grad_value": over_queries(weights, upstream[0]),
    }
    if mask_shape is not None:
        magnitudes["grad_mask"] = np.sqrt(sum_to_shape(scores**2, tuple(mask_shape)))
    return magnitudes


def check_attention(
    query,
    key,
    value,
    mask=None,
    padding=None,
    p=0.0,
    is_causal=False,
    window=(None, None),
    scale=None,
    need_weights=False,
):
    shape = (*query.shape[:3], key.size(2))
    group, scale_used = (
        query.size(1) // key.size(1),
        query.size(3) ** -0.5 if scale is None else scale,
    )
    visible = reference.band(*shape[2:], window[0], 0 if is_causal else window[1])
    if padding is not None:
        visible = visible & ~array(padding)[:, None, None, :]
    factors = reference.attention_dropout_factors(dropout_seed(), p, shape)
    upstream = [torch.randn(*shape[:3], value.size(3), dtype=query.dtype)]
    upstream += [torch.randn(shape, dtype=query.dtype)] if need_weights else []
    args = (*map(array, (query, key, value)), scale_used, _combine(array(mask), visible), factors)
    out, weights = reference.attention(*args)
    grad_weights = array(upstream[1]) if need_weights else 0.0
    grads = reference.attention_backward(array(upstream[0]), grad_weights, *args)
    exact = {"out": out} | ({"weights": weights} if need_weights else {})
    exact |= dict(zip(("grad_query", "grad_key", "grad_value"), grads, strict=False))
    if _is_float(mask):
        exact["grad_mask"] = sum_to_shape(grads[3], tuple(mask.shape))

    def ours(query, key, value, mask):
        return tk.scaled_dot_product_attention(
            *(query, key, value, mask, p, is_causal),
            scale=scale,
            enable_gqa=group > 1,
            key_padding_mask=padding,
            window=window,
            need_weights=need_weights,
        )

    def plain(query, key, value, mask):
        key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
        weights = _plain_softmax(query @ key.mT * scale_used, mask, visible)
        weights = weights * tensor(factors, query.dtype)
        return (weights @ value, weights) if need_weights else weights @ value

    mask_shape = mask.shape if _is_float(mask) else None
    terms = cancelling_terms(query.dtype, [array(t) for t in upstream], args, mask_shape)
    inputs = (query, key, value, mask)
    assert_all_accurate(ours, plain, exact, inputs, upstream, terms)
    if query.size(2) <= 8 and not need_weights and not p:  # inference has a kernel of its own here
        assert_accurate(ours(*inputs), plain(*inputs), out)
