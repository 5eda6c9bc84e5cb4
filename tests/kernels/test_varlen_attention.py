import itertools

import numpy as np
import pytest
import torch

import transformer_kernels as tk
from transformer_kernels import reference

from ..support.accuracy import array, assert_all_accurate, dropout_seed, tensor
from ..support.cases import cancelling_terms


def offsets(lengths):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)


def check(dtype, query_lengths, key_lengths, spare=0, p=0.0, is_causal=False, left=None):
    """Against dense attention under the block-diagonal mask that the packing stands for."""
    cu_q, cu_k = offsets(query_lengths), offsets(key_lengths)
    queries, keys = sum(query_lengths) + spare, sum(key_lengths) + spare
    inputs = [
        torch.randn(shape, dtype=dtype)
        for shape in ((queries, 4, 16), (keys, 2, 16), (keys, 2, 24))
    ]
    upstream = torch.randn(queries, 4, 24, dtype=dtype)
    by_position = reference.attention_dropout_factors(dropout_seed(), p, (1, 4, queries, keys))
    mask, factors = np.zeros((queries, keys), bool), np.ones((1, 4, queries, keys))
    for q, k, rows, columns in zip(
        cu_q.tolist(), cu_k.tolist(), query_lengths, key_lengths, strict=False
    ):
        block = np.s_[..., q : q + rows, k : k + columns]
        mask[block] = reference.band(rows, columns, left, 0 if is_causal else None, columns - rows)
        factors[block] = by_position[..., q : q + rows, :columns]
    *dense, grad = (array(t).swapaxes(0, 1)[None] for t in (*inputs, upstream))
    args = (*dense, 0.25, mask, factors)
    results = (reference.attention(*args)[0], *reference.attention_backward(grad, 0.0, *args)[:3])
    names = ("out", "grad_query", "grad_key", "grad_value")

    def plain(query, key, value):
        key, value = (t.repeat_interleave(2, 1).transpose(0, 1) for t in (key, value))
        scores = (query.transpose(0, 1) @ key.mT / 4).masked_fill(tensor(~mask, torch.bool), -6e4)
        return (scores.softmax(-1) * tensor(factors[0] * mask, dtype) @ value).transpose(0, 1)

    limits = (max(query_lengths), max(key_lengths))
    assert_all_accurate(
        lambda *qkv: tk.varlen_attention(
            *qkv, cu_q, cu_k, *limits, p, is_causal, window=(left, None)
        ),
        plain,
        {name: result[0].swapaxes(0, 1) for name, result in zip(names, results, strict=True)},
        inputs,
        upstream,
        {name: t[0].swapaxes(0, 1) for name, t in cancelling_terms(dtype, [grad], args).items()},
    )


@pytest.mark.parametrize("is_causal", [False, True])
def test_self_attention(backend, dtype, is_causal):
    check(dtype, [5, 0, 30, 1], [5, 0, 30, 1], is_causal=is_causal, p=0.2)


@pytest.mark.parametrize("keys", [[9, 4, 0, 20], [140, 4, 0, 20]], ids=["short", "long"])
def test_cross_attention_with_unused_tokens(backend, keys):
    check(torch.float32, [3, 0, 7, 70], keys, spare=80, is_causal=True, left=50)


def test_one_query_a_sequence_without_gradients(backend):
    query, key, value = torch.randn(2, 3, 8), torch.randn(90, 3, 8), torch.randn(90, 3, 8)
    out = tk.varlen_attention(query, key, value, offsets([1, 1]).long(), offsets([20, 70]), 1, 70)
    for row, keys in enumerate((slice(20), slice(20, 90))):
        weights = (torch.einsum("hd,khd->hk", query[row], key[keys]) / 8**0.5).softmax(-1)
        torch.testing.assert_close(out[row], torch.einsum("hk,khd->hd", weights, value[keys]))


@pytest.mark.parametrize(
    ("cu_seqlens", "longest", "message"),
    [
        ([0, 5, 99], 99, "cu_seqlens"),
        ([0, 7, 3], 9, "cu_seqlens"),
        ([-4, 2, 9], 9, "cu_seqlens"),
        ([0, 2**32 + 1, 2**32 + 2], 9, "cu_seqlens"),
        ([0, 2, 9], 3, "max_seqlen"),
    ],
)
def test_wrong_offsets_are_refused(backend, cu_seqlens, longest, message):
    x, cu_seqlens = torch.randn(9, 1, 8), torch.tensor(cu_seqlens)
    if x.is_cuda:
        pytest.skip("a device-side assertion ends the process's use of the GPU")
    with pytest.raises(Exception, match=message):
        tk.varlen_attention(x, x, x, cu_seqlens, cu_seqlens, longest, longest)
