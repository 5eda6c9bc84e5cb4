import math

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

import transformer_kernels as tk

from ..support.backends import operators_run
from ..support.cases import attention_inputs, check_attention

attention = tk.scaled_dot_product_attention


@pytest.mark.parametrize(
    ("dim", "value_dim"), [(1, 1), (7, 7), (64, 64), (72, 24), (100, 130), (256, 256)]
)
def test_head_sizes(backend, dtype, dim, value_dim):
    check_attention(*attention_inputs(dtype, batch=1, dim=dim, value_dim=value_dim))


@pytest.mark.parametrize(("queries", "keys"), [(1, 8), (5, 2), (3, 150), (150, 150), (70, 201)])
@pytest.mark.parametrize("is_causal", [False, True])
def test_lengths(backend, dtype, queries, keys, is_causal):
    check_attention(*attention_inputs(dtype, 1, 1, queries, keys), is_causal=is_causal)


@pytest.mark.parametrize("window", [(0, 0), (10, 3), (None, 70), (70, None)])
@pytest.mark.parametrize("queries", [2, 170])
def test_windows(backend, window, queries):
    check_attention(*attention_inputs(torch.float32, 1, 1, queries, 150), window=window)


def awkward_padding(keys):
    """At the tail, at the head, in holes, and everywhere."""
    positions = torch.arange(keys)
    holes = (torch.rand(keys) < 0.4) | ((positions > keys // 4) & (positions < keys * 3 // 4))
    return torch.stack([positions >= keys // 3, positions < keys // 2, holes, positions >= 0])


@pytest.mark.parametrize(("queries", "keys"), [(2, 43), (37, 43), (20, 290)])
def test_key_padding(backend, dtype, queries, keys):
    check_attention(*attention_inputs(dtype, 4, 1, queries, keys), padding=awkward_padding(keys))


@pytest.mark.parametrize(
    "shape", [(2, 2, 37, 43), (2, 1, 1, 43), (1, 2, 37, 43), (37, 43), (37, 1)]
)
@pytest.mark.parametrize("kind", ["bool", "float"])
def test_broadcast_masks_and_their_gradient(backend, dtype, shape, kind):
    mask = torch.rand(shape) > 0.3 if kind == "bool" else torch.randn(shape, dtype=dtype)
    check_attention(*attention_inputs(dtype), mask)


@pytest.mark.parametrize("keys", [43, 150])
@pytest.mark.parametrize("need_weights", [False, True])
def test_everything_at_once(backend, dtype, keys, need_weights):
    check_attention(
        *attention_inputs(dtype, 2, 4, keys + 5, keys, 24, 40, kv=2),
        mask=torch.randn(4, keys + 5, keys),
        padding=awkward_padding(keys)[1:3],
        p=0.2,
        is_causal=True,
        window=(90, None),
        scale=-0.3,
        need_weights=need_weights,
    )


@pytest.mark.parametrize("queries", [1, 5, 70])
@pytest.mark.parametrize("kv", [1, 3])
def test_grouped_heads(backend, kv, queries):
    check_attention(*attention_inputs(torch.float32, 1, 6, queries, 70, kv=kv))


@pytest.mark.parametrize("need_weights", [False, True])
def test_a_head_with_every_key_hidden(backend, need_weights):
    mask = torch.tensor([True, False]).view(2, 1, 1)
    inputs = attention_inputs(torch.float32)
    check_attention(*inputs, mask, need_weights=need_weights)
    assert attention(*inputs, mask)[:, 1].eq(0).all()


@pytest.mark.parametrize("kind", ["bool", "float"])
def test_a_dense_band_whose_leading_tiles_are_hidden(backend, kind):
    mask = torch.ones(600, 600, dtype=torch.bool).tril().triu(-10)
    mask[300:, :200] = True  # some tiles hide nothing, and a gap follows them
    mask = mask if kind == "bool" else torch.where(mask, 0.0, -math.inf)
    padding = torch.arange(600)[None] >= 570
    check_attention(*attention_inputs(torch.float16, 1, 1, 600, 600), mask, padding)


@pytest.mark.parametrize("low", [-1e9, torch.finfo(torch.float32).min])
@pytest.mark.parametrize("queries", [3, 37])
def test_a_finite_mask_is_a_bias_in_float32(backend, dtype, low, queries):
    mask = torch.zeros(queries, 43)
    mask[1], mask[2, 20:] = low, low
    query, key, value = attention_inputs(dtype, queries=queries)
    check_attention(query, key, value, mask)
    mean = value.float().mean(2).to(dtype)
    torch.testing.assert_close(attention(query, key, value, mask)[:, :, 1], mean, atol=4e-3, rtol=0)


@pytest.mark.filterwarnings("ignore:Lower right causal bias")
@pytest.mark.parametrize(("queries", "keys"), [(1, 8), (5, 2), (40, 150)])
def test_causal_alignment(backend, queries, keys):
    inputs = attention_inputs(torch.float32, 1, 1, queries, keys)
    expected = F.scaled_dot_product_attention(*inputs, is_causal=True)
    with torch.device("cpu"):
        upper_left, lower_right = (
            causal_upper_left(queries, keys),
            causal_lower_right(queries, keys),
        )
    torch.testing.assert_close(attention(*inputs, is_causal=True), expected)
    torch.testing.assert_close(attention(*inputs, upper_left), expected)
    mask = torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries)
    torch.testing.assert_close(attention(*inputs, lower_right), attention(*inputs, mask))


@pytest.mark.parametrize("queries", [2, 37])
def test_a_nan_query_or_bias_spoils_only_its_own_row(backend, queries):
    query, key, value = attention_inputs(torch.float32, queries=queries)
    bias = torch.zeros(2, 1, queries, 43)
    query[0, :, 1], bias[1, 0, 1, 5] = math.nan, math.nan
    spoilt = attention(query, key, value, bias).isnan()
    assert spoilt[:, :, 1].all()
    assert spoilt.sum() == spoilt[:, :, 1].sum()


@pytest.mark.parametrize("queries", [2, 37])
def test_nan_under_key_padding_reaches_nothing(backend, dtype, queries):
    query, key, value = attention_inputs(dtype, batch=4, heads=1, queries=queries)
    padding = awkward_padding(43)
    expected = attention(query, key, value, key_padding_mask=padding)
    key, value = (t.masked_fill(padding[:, None, :, None], math.nan) for t in (key, value))
    assert torch.equal(attention(query, key, value, key_padding_mask=padding), expected)
    leaves = [t.requires_grad_() for t in (query, key, value)]
    attention(*leaves, key_padding_mask=padding).sum().backward()
    assert all(leaf.grad.isfinite().all() for leaf in leaves)


@pytest.mark.parametrize("order", [(1, 2, 3, 0, 4), (2, 1, 3, 0, 4)], ids=["batch", "length"])
def test_slices_of_a_packed_projection(backend, dtype, order):
    sizes = dict(enumerate((3, 2, 37, 2, 16)))
    layout = (order[0], order[1], 0, 3, 4)
    packed = torch.randn([sizes[dim] for dim in layout], dtype=dtype)
    query, key, value = packed.permute([layout.index(dim) for dim in (0, 1, 3, 2, 4)])
    check_attention(query, key, value, is_causal=True)


def test_other_strides(backend):
    query = torch.randn(2, 2, 16, 37).mT
    key = torch.randn(1, 1, 43, 16).expand(2, 2, 43, 16)
    value = torch.randn(2 * 2 * 43 * 16 + 3)[3:].view(2, 2, 43, 16)
    check_attention(query, key, value, torch.randn(43, 37).t(), (torch.rand(43, 2) > 0.7).t())


@pytest.mark.parametrize(
    ("query", "key", "value"),
    [((), (), ()), ((3,), (3,), (1,)), ((2, 3), (1, 3), (2, 1)), ((2, 3, 2), (3, 1), (2, 1, 1))],
)
def test_leading_dimensions_broadcast(backend, query, key, value):
    inputs = (torch.randn(*query, 5, 8), torch.randn(*key, 7, 8), torch.randn(*value, 7, 4))
    mask = torch.randn(*query[-2:], 5, 7)
    padding = torch.rand(*query[:1], 7) > 0.8
    hidden = padding.view(*query[:1], *(1,) * (len(query[1:]) + 1), 7)
    weights = (inputs[0] @ inputs[1].mT / 8**0.5 + mask).masked_fill(hidden, -math.inf).softmax(-1)
    for form in (padding, torch.where(padding, -math.inf, 0.0)):
        found = attention(*inputs, mask, key_padding_mask=form, need_weights=True)
        torch.testing.assert_close(found, (weights @ inputs[2], weights))


@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 3, 4), (2, 0, 4), (2, 3, 0)])
def test_empty(backend, batch, queries, keys):
    inputs = attention_inputs(torch.float32, batch, 2, queries, keys)
    check_attention(*inputs, torch.randn(queries, keys), need_weights=True)
    check_attention(*inputs)


def test_only_a_broadcast_bias_needs_a_gradient(backend):
    inputs, bias = attention_inputs(torch.float32), torch.randn(2, 1, 43, requires_grad=True)
    (ours,) = torch.autograd.grad(attention(*inputs, bias).sum(), bias)
    plain = (inputs[0] @ inputs[1].mT / 4 + bias).softmax(-1) @ inputs[2]
    torch.testing.assert_close(
        ours, torch.autograd.grad(plain.sum(), bias)[0], atol=1e-4, rtol=1e-5
    )


def test_only_the_weights_are_used(backend):
    query, key, value = attention_inputs(torch.float32)
    query.requires_grad_()
    losses = attention(query, key, value, need_weights=True)[1], (query @ key.mT / 4).softmax(-1)
    torch.testing.assert_close(*(torch.autograd.grad(w.square().sum(), query) for w in losses))


def test_dropout_of_one(backend):
    assert attention(*attention_inputs(torch.float32), dropout_p=1.0).eq(0).all()


@pytest.mark.parametrize("is_causal", [False, True])
def test_larger_heads_go_to_torch(device, is_causal):
    with operators_run() as names:
        attention(*attention_inputs(torch.float32, dim=256), is_causal=is_causal)
    assert "transformer_kernels::attention_forward" in names
    inputs = attention_inputs(torch.float32, dim=320)
    with operators_run() as names:
        attention(*inputs, is_causal=is_causal)
    assert any(name.startswith("aten::_scaled_dot_product") for name in names)
    assert not any(name.startswith("transformer_kernels") for name in names)
    check_attention(*inputs, is_causal=is_causal)
    check_attention(*inputs, torch.full((37, 1), -1e9), is_causal=is_causal)
