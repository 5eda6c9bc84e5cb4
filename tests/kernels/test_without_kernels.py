"""Where our kernels cannot run, torch's fused ones do, and give our results."""

import math

import pytest
import torch
import torch.nn.functional as F

import transformer_kernels as tk
from transformer_kernels import backends
from transformer_kernels.backends import torch_fused
from transformer_kernels.ops import routing

from ..support.backends import operators_run
from ..support.cases import attention_inputs, check_attention
from .test_attention import awkward_padding

pytestmark = pytest.mark.filterwarnings("ignore:transformer_kernels")
attention = tk.scaled_dot_product_attention


@pytest.fixture
def no_kernels(monkeypatch):
    monkeypatch.setattr(backends, "why_not_installed", lambda *args: "it is left out")
    routing.forget()
    yield
    routing.forget()


@pytest.fixture
def fused_calls(monkeypatch):
    """The query's shape in each call of torch's fused CPU kernel. Its unfused path is an error."""
    shapes, stock = [], F.scaled_dot_product_attention

    def fused_only(query, *args, **options):
        shapes.append(query.shape)
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.FLASH_ATTENTION):
            return stock(query, *args, **options)

    monkeypatch.setattr(F, "scaled_dot_product_attention", fused_only)
    return shapes


def hidden_rows():
    mask = torch.rand(37, 43) > 0.3
    mask[5] = False
    return mask


OPTIONS = {
    "plain": lambda: {},
    "causal": lambda: {"is_causal": True},
    "window": lambda: {"window": (5, 2)},
    "bool mask": lambda: {"mask": hidden_rows()},
    "padding": lambda: {"padding": awkward_padding(43)},
    "all": lambda: {"mask": hidden_rows(), "padding": awkward_padding(43), "is_causal": True},
}


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("as_on_a_gpu", [False, True])
def test_attention_is_fused(no_kernels, fused_calls, monkeypatch, dtype, options, as_on_a_gpu):
    if as_on_a_gpu:
        monkeypatch.setattr(torch_fused, "_on_a_cpu", torch_fused._on_an_accelerator)
    check_attention(*attention_inputs(dtype, batch=4, heads=4, kv=2), **OPTIONS[options]())
    assert len(fused_calls) == 1


def test_large_heads_are_fused_under_a_mask(fused_calls):
    inputs = attention_inputs(torch.bfloat16, batch=4, dim=320)
    check_attention(*inputs, hidden_rows(), awkward_padding(43))
    assert len(fused_calls) == 1


@pytest.mark.parametrize("as_on_a_gpu", [False, True])
@pytest.mark.parametrize(("low", "calls"), [(-math.inf, 1), (-1e9, 0)])
def test_a_bias_is_fused_unless_it_swamps_a_row(
    no_kernels, fused_calls, monkeypatch, as_on_a_gpu, low, calls
):
    if as_on_a_gpu:
        monkeypatch.setattr(torch_fused, "_on_a_cpu", torch_fused._on_an_accelerator)
    query, key, value = attention_inputs(torch.float32)
    bias = torch.randn(37, 43).masked_fill(~hidden_rows(), low)
    ours = attention(query.requires_grad_(), key, value, bias)
    assert len(fused_calls) == calls
    plain = attention(query, key, value, bias, need_weights=True)[0]
    found = [(out, *torch.autograd.grad(out.sin().sum(), query)) for out in (ours, plain)]
    torch.testing.assert_close(*found)


def test_packed_sequences_are_batched_by_length(no_kernels, fused_calls):
    x, offsets = torch.randn(230, 2, 8), torch.tensor([0, 3, 203, 203, 207, 210])
    out = tk.varlen_attention(x, x, x, offsets, offsets, 230, 230, is_causal=True)
    assert sorted(fused_calls) == [(1, 2, 200, 8), (3, 2, 4, 8)]
    for part, found in zip(*(t.tensor_split(offsets[1:]) for t in (x, out)), strict=True):
        part = part.transpose(0, 1)
        expected = attention(part, part, part, is_causal=True, need_weights=True)[0]
        torch.testing.assert_close(found, expected.transpose(0, 1) * (len(found) != 20))


def test_decoding_is_fused(no_kernels, fused_calls):
    query, cache = torch.randn(2, 4, 8), torch.randn(2, 2, 50, 8)
    cache[0, :, 7:] = cache[1, :, 20:] = math.nan
    out = tk.decode_attention(query, cache, cache, torch.tensor([7, 20]))
    assert len(fused_calls) == 1
    weights = (query[0, 0] @ cache[0, 0, :7].t() / 8**0.5).softmax(0)
    torch.testing.assert_close(out[0, 0], weights @ cache[0, 0, :7])


DROPOUTS = {
    "dropout": (lambda x: tk.ops.dropout(x, 0.3), lambda x: F.dropout(x, 0.3)),
    "linear": (
        lambda x: tk.linear(x, x[0, 0], dropout_p=0.3),
        lambda x: F.dropout(F.linear(x, x[0, 0]), 0.3),
    ),
    "add_layer_norm": (
        lambda x: tk.add_layer_norm(x, x, dropout_p=0.3),
        lambda x: F.layer_norm(F.dropout(x, 0.3) + x, (8,)),
    ),
    "attention": (
        lambda x: attention(x, x, x, None, 0.3),
        lambda x: F.scaled_dot_product_attention(x, x, x, None, 0.3),
    ),
}


@pytest.mark.parametrize("name", DROPOUTS)
def test_dropout_is_torchs_own(no_kernels, name):
    x, found = torch.randn(2, 2, 9, 8), []
    for function in DROPOUTS[name]:
        torch.manual_seed(1)
        found.append(function(x))
    torch.testing.assert_close(*found)


def test_16_bit_norms_are_not_widened(no_kernels):
    x = torch.randn(600, 512, dtype=torch.bfloat16)
    with operators_run() as names:
        tk.layer_norm(x, 512, x[0], x[1])
    assert "aten::native_layer_norm" in names
    assert "aten::_to_copy" not in names


def test_triton_without_a_c_compiler_is_not_used(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setenv("CC", "/no/such/compiler")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    backends._why_triton_cannot_launch.cache_clear()
    try:
        backend, reason = routing.default_backend("attention", torch.device("cuda", 0))
    finally:
        backends._why_triton_cannot_launch.cache_clear()
    assert (backend, reason) == ("torch", "Triton found no C compiler for its launcher")
