import math

import numpy as np
import pytest
import torch

import transformer_kernels as tk
from transformer_kernels import reference

from ..support.accuracy import array, assert_accurate, tensor
from .test_score_options import OPTIONS, options_for, plain_attention


def check(dtype, lengths, heads=2, kv=2, dim=64, value_dim=64, capacity=80, index=None, skip=0):
    batch, lengths = len(lengths), torch.tensor(lengths, dtype=torch.int32)
    query = torch.randn(batch, heads, dim, dtype=dtype)
    caches = [
        torch.randn(batch + 1, kv, capacity, d + skip, dtype=dtype)[..., skip:]
        for d in (dim, value_dim)
    ]
    tokens = [torch.randn(batch, kv, d, dtype=dtype) for d in (dim, value_dim)]
    sequences = torch.arange(batch)
    rows = (sequences if index is None else index).view(batch, -1).expand(batch, capacity)
    expected = [cache.clone() for cache in caches]
    for cache, token in zip(expected, tokens, strict=True):
        cache[rows[sequences, lengths], :, lengths] = token

    out = tk.decode_attention(
        query, *caches, lengths, key=tokens[0], value=tokens[1], cache_index=index
    )

    assert all(map(torch.equal, caches, expected))
    exact = reference.decode_attention(
        *map(array, (query, *expected, lengths + 1)), dim**-0.5, array(rows)
    )
    positions = torch.arange(capacity)
    key, value = (
        c[rows, :, positions].transpose(1, 2).repeat_interleave(heads // kv, 1) for c in expected
    )
    scores = query[:, :, None] @ key.mT * dim**-0.5
    weights = scores.masked_fill(positions > lengths.view(-1, 1, 1, 1), -math.inf).softmax(-1)
    assert_accurate(out, (weights @ value)[:, :, 0], exact)
    assert torch.equal(tk.decode_attention(query, *caches, lengths + 1, cache_index=index), out)


@pytest.mark.parametrize(("dim", "value_dim"), [(64, 64), (16, 16), (7, 100), (256, 72)])
def test_head_sizes(backend, dtype, dim, value_dim):
    check(dtype, [0, 79, 33], dim=dim, value_dim=value_dim)


@pytest.mark.parametrize(("heads", "kv"), [(4, 2), (3, 1), (8, 1), (20, 1), (30, 1)])
def test_grouped_heads(backend, heads, kv):
    check(torch.float16, [70, 5], heads, kv)


@pytest.mark.parametrize("length", [0, 2, 700, 1099])
def test_a_long_cache_is_split(backend, dtype, length):
    check(dtype, [length], heads=2, kv=1, capacity=1100)


def test_beams_share_their_history(backend):
    index = torch.randint(5, (4, 80))
    index[:, 50] = torch.arange(4)
    check(torch.float32, [50] * 4, index=index)


def test_sequences_keep_their_rows_when_others_leave(backend):
    check(torch.float32, [9, 30], index=torch.tensor([2, 0]))


def test_a_cache_that_starts_off_alignment(backend, dtype):
    check(dtype, [9, 30], skip=1)


def test_unused_positions_are_never_read(backend):
    cache = torch.full((2, 1, 40, 8), math.nan)
    cache[1, :, :3] = 2.0
    out = tk.decode_attention(torch.randn(2, 1, 8), cache, cache, torch.tensor([0, 3]))
    torch.testing.assert_close(out, torch.tensor([0.0, 2.0]).view(2, 1, 1).expand(2, 1, 8))


@pytest.mark.parametrize(
    ("length", "row", "message"),
    [
        (4, 0, "lengths"),
        (-1, 0, "lengths"),
        (2**40, 0, "lengths"),
        (2, 1, "cache_index"),
        (2, -1, "cache_index"),
    ],
)
def test_places_outside_the_cache_are_refused(backend, length, row, message):
    token, cache = torch.ones(1, 1, 8), torch.zeros(1, 1, 4, 8)
    if token.is_cuda:
        pytest.skip("a device-side assertion ends the process's use of the GPU")
    lengths, index = torch.tensor([length]), torch.tensor([row])
    with pytest.raises(Exception, match=message):
        tk.decode_attention(token, cache, cache, lengths, key=token, value=token, cache_index=index)
    assert cache.eq(0).all()


@pytest.mark.parametrize("capacity", [50, 600], ids=["whole", "split"])
@pytest.mark.parametrize("heads", [2, 28])
def test_soft_cap_alibi_and_sinks(backend, dtype, capacity, heads):
    query, lengths = torch.randn(2, heads, 16, dtype=dtype), [capacity - 7, 5]
    keys, values = torch.randn(2, 2, 1, capacity, 16, dtype=dtype)
    options = options_for(OPTIONS, 2, heads)
    out = tk.decode_attention(query, keys, values, torch.tensor(lengths), **options)
    for row, length in enumerate(lengths):
        inputs = (query[None, row, :, None], *(c[None, row, :, :length] for c in (keys, values)))
        bias = reference.alibi(array(options["alibi_slopes"][row]), 1, length, length - 1)
        args = (*map(array, inputs), 0.25, bias, None, 1.5, array(options["sinks"]))
        plain = plain_attention(*inputs, tensor(bias, torch.float32), 1.5, options["sinks"])
        assert_accurate(out[None, row, :, None], plain, reference.attention(*args)[0])


def check_tokens(dtype, lengths, tokens, heads, page=0, starts=None, left=None, **options):
    """Every place that must not be read holds NaN, and every table entry that must not is -1."""
    batch, capacity, is_causal = len(lengths), 576, options.get("is_causal", True)
    query = torch.randn(batch, tokens, heads, 16, dtype=dtype).transpose(1, 2)
    history = torch.randn(2, batch, 1, capacity, 16, dtype=dtype)
    new = torch.stack([history[:, row, :, n : n + tokens] for row, n in enumerate(lengths)], 1)
    firsts = [
        max(s, n - (left or capacity)) for s, n in zip(starts or [0] * batch, lengths, strict=True)
    ]
    positions, held = torch.arange(capacity), torch.tensor(lengths)[:, None]
    is_absent = (positions < torch.tensor(firsts)[:, None]) | (positions >= held)
    is_new = (positions >= held) & (positions < held + tokens)
    caches, expected = (
        history.masked_fill(hidden[:, None, :, None], math.nan)
        for hidden in (is_absent, is_absent & ~is_new)
    )
    if page:
        order = torch.randperm(batch * capacity // page)
        caches, expected = (c.reshape(2, -1, 1, page, 16)[:, order] for c in (caches, expected))
        is_unused = (is_absent & ~is_new).view(batch, -1, page).all(2)
        options["block_table"] = order.argsort().view(batch, -1).masked_fill(is_unused, -1)
    options |= {"window": (left, None), "starts": starts and torch.tensor(starts)}
    out = tk.decode_attention(query, *caches, held[:, 0], key=new[0], value=new[1], **options)

    torch.testing.assert_close(caches, expected, rtol=0, atol=0, equal_nan=True)
    for row, (first, length) in enumerate(zip(firsts, lengths, strict=True)):
        keys = length + tokens - first
        inputs = (query[None, row], *history[:, None, row, :, first : length + tokens])
        band = reference.band(tokens, keys, left, 0 if is_causal else None, keys - tokens)
        bias = np.where(band, 0.0, -np.inf)
        if "bias" in options:
            behind = np.arange(keys - tokens, keys)[:, None] - np.arange(keys)
            bias = bias + array(options["bias"])[:, behind.clip(0, options["bias"].size(1) - 1)]
        plain = plain_attention(*inputs, tensor(bias, torch.float32), None, None).nan_to_num()
        exact = reference.attention(*map(array, inputs), 0.25, bias)[0]
        assert_accurate(out[None, row], plain, exact)


@pytest.mark.parametrize(("tokens", "heads"), [(1, 2), (3, 1), (5, 4), (8, 4)])
@pytest.mark.parametrize("page", [0, 48])
def test_several_tokens_with_left_padding(backend, dtype, tokens, heads, page):
    check_tokens(dtype, [510, 3], tokens, heads, page, starts=[70, 0])


@pytest.mark.parametrize(("tokens", "heads"), [(1, 1), (3, 1), (35, 2)])
def test_a_window_and_a_bias_by_distance(backend, tokens, heads):
    check_tokens(torch.float32, [300, 0], tokens, heads, 16, left=20, bias=torch.randn(heads, 9))


def test_tokens_that_see_each_other(backend):
    check_tokens(torch.float32, [130, 0], 3, 2, is_causal=False)


def test_new_tokens_that_are_padding_are_stored_and_see_nothing(backend):
    check_tokens(torch.float32, [0, 0], 4, 1, starts=[2, 0])
