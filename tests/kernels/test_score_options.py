"""The soft cap, ALiBi and sinks, in all three attention functions."""

import math

import numpy as np
import pytest
import torch

import transformer_kernels as tk
from transformer_kernels import reference

from ..support.accuracy import array, assert_accurate, assert_all_accurate, dropout_seed, tensor
from ..support.cases import attention_inputs, cancelling_terms

attention = tk.scaled_dot_product_attention
OPTIONS = ["softcap", "alibi_slopes", "sinks"]


def options_for(names, batch, heads, dtype=torch.float32):
    """The cap is low enough to bend most scores, and the sinks take a good part of each row."""
    slopes = torch.rand((batch, heads) if "softcap" in names else (heads,)) / 4
    made = {"softcap": 1.5, "alibi_slopes": slopes, "sinks": 2 + torch.randn(heads, dtype=dtype)}
    return {name: made[name] if name in names else None for name in OPTIONS}


def plain_attention(query, key, value, bias, softcap, sinks, factors=1.0):
    key, value = (t.repeat_interleave(query.size(1) // t.size(1), 1) for t in (key, value))
    scores = query @ key.mT * query.size(3) ** -0.5
    scores = (softcap * (scores / softcap).tanh() if softcap else scores) + bias
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:3], 1)], -1)
    return (scores.softmax(-1)[..., : key.size(2)] * factors).to(query.dtype) @ value


def check(names, dtype, queries, keys, p=0.0, has_bias=False):
    query, key, value = attention_inputs(dtype, 2, 2, queries, keys, kv=1)
    softcap, slopes, sinks = options_for(names, 2, 2, dtype).values()
    bias = torch.randn(1, 2, queries, keys) if has_bias else None
    fixed = np.where(reference.band(queries, keys, None, 30), 0.0, -np.inf)
    if slopes is not None:
        fixed = fixed + reference.alibi(array(slopes), queries, keys)
    factors = reference.attention_dropout_factors(dropout_seed(), p, (2, 2, queries, keys))
    upstream = torch.randn_like(query)
    mask = fixed if bias is None else fixed + array(bias)
    args = (*map(array, (query, key, value)), 0.25, mask, factors, softcap, array(sinks))
    grads = reference.attention_backward(array(upstream), 0.0, *args)
    exact = {"out": reference.attention(*args)[0]}
    exact |= dict(zip(("grad_query", "grad_key", "grad_value"), grads, strict=False))
    exact |= {"grad_mask": grads[3].sum(0, keepdims=True)} if has_bias else {}
    terms = cancelling_terms(dtype, [array(upstream)], args, bias.shape if has_bias else None)
    if sinks is not None:
        exact["grad_sinks"] = grads[4]
        # Like the scores' gradients, it takes each row's delta from the rounded output.
        sink_weights = 1 - reference.attention(*args[:5], None, *args[6:])[1].sum(-1, keepdims=True)
        squares = (sink_weights * array(upstream) * exact["out"]) ** 2
        terms["grad_sinks"] = np.sqrt(squares.sum((0, 2, 3)))

    def ours(query, key, value, bias, sinks):
        options = {"softcap": softcap, "alibi_slopes": slopes, "sinks": sinks, "enable_gqa": True}
        return attention(query, key, value, bias, p, window=(None, 30), **options)

    def plain(query, key, value, bias, sinks):
        total = tensor(fixed, torch.float32) + (0 if bias is None else bias)
        drops = tensor(factors, torch.float32)
        return plain_attention(query, key, value, total, softcap, sinks, drops)

    inputs = (query, key, value, bias, sinks)
    assert_all_accurate(ours, plain, exact, inputs, upstream, terms)
    if not p:  # few queries have a kernel of their own in inference
        assert_accurate(ours(*inputs), plain(*inputs), exact["out"])


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize(("queries", "keys"), [(2, 43), (37, 43)])
def test_each_option(backend, dtype, name, queries, keys):
    check([name], dtype, queries, keys)


@pytest.mark.parametrize("keys", [43, 150])
def test_all_of_them_with_dropout_and_a_bias(backend, dtype, keys):
    check(OPTIONS, dtype, keys + 5, keys, p=0.2, has_bias=True)


def test_a_query_that_sees_only_its_sink_gives_zeros(backend):
    inputs = [t.requires_grad_() for t in (*attention_inputs(torch.float32), torch.randn(2))]
    mask = torch.arange(37)[:, None] > 0
    out, weights = attention(*inputs[:3], mask, sinks=inputs[3], need_weights=True)
    assert out[:, :, 0].eq(0).all()
    assert weights[:, :, 1:].sum(-1).lt(0.9999).all()
    assert all(grad.isfinite().all() for grad in torch.autograd.grad(out.sum(), inputs))


def test_a_sink_of_minus_infinity_is_none(backend):
    inputs, sinks = attention_inputs(torch.float32), torch.full((2,), -math.inf)
    torch.testing.assert_close(attention(*inputs, sinks=sinks), attention(*inputs))


def test_packed_sequences_face_their_last_key(backend):
    bounds = torch.tensor([0, 3, 40]), torch.tensor([0, 20, 57])
    query, key, value = (torch.randn(n, 2, 16, requires_grad=True) for n in (45, 60, 60))
    options = options_for(OPTIONS, 2, 2)
    leaves, expected = (query, key, value, options["sinks"].requires_grad_()), []
    for index, slopes in enumerate(options["alibi_slopes"]):
        rows, columns = (slice(*ends[index : index + 2].tolist()) for ends in bounds)
        parts = [t.transpose(0, 1)[None] for t in (query[rows], key[columns], value[columns])]
        queries, keys = parts[0].size(2), parts[1].size(2)
        bias = tensor(reference.alibi(array(slopes), queries, keys, keys - queries), torch.float32)
        expected.append(plain_attention(*parts, bias, 1.5, leaves[3])[0].transpose(0, 1))
    outs = tk.varlen_attention(query, key, value, *bounds, 37, 37, **options)
    outs = (outs, torch.cat([*expected, torch.zeros(5, 2, 16)]))
    results = [(out, *torch.autograd.grad(out.sin().sum(), leaves)) for out in outs]
    torch.testing.assert_close(*results, atol=2e-5, rtol=1e-5)


def test_slopes_that_need_a_gradient_get_it_from_torch(device):
    inputs, slopes = attention_inputs(torch.float32), torch.rand(2, requires_grad=True)
    bias = -slopes[:, None, None] * (torch.arange(43) - torch.arange(37)[:, None]).abs()
    outs = attention(*inputs, alibi_slopes=slopes), plain_attention(*inputs, bias, None, None)
    grads = [torch.autograd.grad(out.sin().sum(), slopes) for out in outs]
    torch.testing.assert_close(*grads, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize(
    "wrong",
    [
        {"softcap": 0.0},
        {"softcap": math.nan},
        {"alibi_slopes": torch.ones(3)},
        {"alibi_slopes": torch.ones(3, 2)},
        {"sinks": torch.ones(2, 2)},
        {"sinks": torch.ones(2, dtype=torch.int64)},
    ],
)
def test_wrong_options_are_named(wrong):
    with pytest.raises(tk.ArgumentError, match=next(iter(wrong))):
        attention(*attention_inputs(torch.float32), **wrong)
