import math

import pytest
import torch

import transformer_kernels as tk

from ..support.cases import check_softmax


@pytest.mark.parametrize("shape", [(5, 1), (3, 7), (2, 3, 64), (70, 257), (2, 20_011), (33,)])
def test_any_width(backend, dtype, shape):
    check_softmax(torch.randn(shape, dtype=dtype) * 3)


@pytest.mark.parametrize("mask_shape", [(2, 3, 9, 43), (2, 1, 1, 43), (9, 43), (3, 9, 1), ()])
@pytest.mark.parametrize("kind", ["bool", "float"])
def test_broadcast_masks(backend, dtype, mask_shape, kind):
    mask = torch.rand(mask_shape) > 0.3 if kind == "bool" else torch.randn(mask_shape, dtype=dtype)
    check_softmax(torch.randn(2, 3, 9, 43, dtype=dtype), mask, scale=0.37)


@pytest.mark.parametrize("shape", [(2, 21, 21), (5, 40), (40, 5), (3, 17_000)])
def test_causal_with_a_mask_and_a_negative_scale(backend, shape):
    check_softmax(torch.randn(shape), torch.rand(shape) > 0.3, scale=-2.0, is_causal=True)
    check_softmax(torch.randn(shape), is_causal=True)


@pytest.mark.parametrize("is_causal", [False, True])
def test_padding_masks(backend, dtype, is_causal):
    mask = torch.arange(43) < torch.tensor([43, 35, 16, 9, 1, 0])[:, None, None]
    mask[1, 0, 20] = False
    check_softmax(torch.randn(6, 20, 43, dtype=dtype), mask, is_causal=is_causal)


def test_nan_reaches_the_padding_of_its_row(backend):
    x, mask = torch.tensor([[math.nan, 1.0, 1.0]]), torch.tensor([True, True, False])
    assert tk.softmax(x, mask=mask).isnan().all()


def test_a_hidden_row_is_zero_and_hidden_nan_stays_hidden(backend):
    x = torch.tensor([[1.0, math.nan, 1.0], [1.0, 2.0, 3.0]])
    mask = torch.tensor([[True, False, True], [False] * 3])
    assert tk.softmax(x, mask=mask).tolist() == [[0.5, 0, 0.5], [0, 0, 0]]


def test_nan_and_infinity_spread_as_in_torch(backend):
    x = torch.tensor([[0, math.nan], [0, math.inf], [-math.inf, 0], [-math.inf, -math.inf]])
    torch.testing.assert_close(tk.softmax(x), x.softmax(-1), equal_nan=True)


@pytest.mark.parametrize("low", [-1e9, torch.finfo(torch.float32).min])
def test_a_finite_mask_is_a_bias_in_float32(backend, dtype, low):
    out = tk.softmax(torch.randn(2, 8, dtype=dtype), mask=torch.full((8,), low))
    assert out.tolist() == [[0.125] * 8] * 2


@pytest.mark.parametrize("dim", [0, 1, -2])
def test_inner_dimensions(backend, dim):
    x, mask = torch.randn(4, 5, 6), torch.randn(5, 1)
    torch.testing.assert_close(tk.softmax(x, dim), x.softmax(dim))
    torch.testing.assert_close(tk.softmax(x, dim, mask=mask, scale=2), (x * 2 + mask).softmax(dim))


@pytest.mark.parametrize("source", [torch.bfloat16, torch.float32, torch.int64])
@pytest.mark.parametrize("target", [torch.float16, torch.float32])
def test_dtype_argument(backend, source, target):
    x = (torch.randn(4, 33) * 4).to(source)
    torch.testing.assert_close(tk.softmax(x, -1, target), x.softmax(-1, dtype=target))


def test_strided_inputs(backend):
    check_softmax(torch.randn(40, 9).t(), (torch.rand(40, 9) > 0.2).t())
    check_softmax(torch.randn(9 * 40 + 1)[1:].view(9, 40), torch.randn(40, 2)[:, 1])


@pytest.mark.parametrize("shape", [(0, 4), (4, 0), ()])
def test_empty_and_scalar(backend, shape):
    x = torch.randn(shape, requires_grad=True)
    out = tk.softmax(x)
    out.sum().backward()
    torch.testing.assert_close(out, x.softmax(-1))
    assert x.grad.shape == shape
