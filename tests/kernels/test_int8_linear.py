import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import transformer_kernels as tk
from transformer_kernels import reference
from transformer_kernels.backends.interface import INT8_GROUP
from transformer_kernels.ops.int8_weight import Int8Weight

from ..support.accuracy import array
from ..support.backends import operators_run


def representable(rows, width, dtype, has_group_scales):
    """Whole numbers, scaled. The largest of a rotated group is its sum, 127, so int8 holds it."""
    groups = -(-width // INT8_GROUP)
    integers = F.pad(torch.randint(4, (rows, width)), (0, -width % INT8_GROUP))
    integers = integers.view(rows, groups, INT8_GROUP)
    integers[..., 0] += 127 - integers.sum(-1)
    signs = torch.randn(rows, groups, 1).sign()
    scales = 2.0 ** torch.randint(-7, -4, (rows, groups if has_group_scales else 1, 1))
    return (integers * signs * scales).flatten(1)[:, :width].to(dtype)


def check(rows, inputs, outputs, dtype=torch.float32, activation=None, has_bias=True):
    x = representable(rows, inputs, dtype, True)
    weight = representable(outputs, inputs, dtype, False)
    bias = torch.randn(outputs, dtype=dtype) if has_bias else None
    out = tk.linear(x, Int8Weight.of(weight), bias, activation=activation)
    exact = reference.linear(array(x), array(weight), array(bias) if has_bias else 0.0, activation)
    assert out.dtype == dtype and out.shape == exact.shape
    assert abs(array(out) - exact).max() <= max(torch.finfo(dtype).eps, 2e-6) * abs(exact).max()


@pytest.mark.parametrize("activation", [None, "relu", "gelu", "gelu_tanh", "silu"])
def test_dtypes_and_activations(backend, dtype, activation):
    check(13, 200, 70, dtype, activation)


@pytest.mark.parametrize("rows", [1, 2, 3, 4, 5, 6, 7, 33, 200])
@pytest.mark.parametrize(("inputs", "outputs"), [(7, 3), (192, 130)])
def test_shapes(backend, rows, inputs, outputs):
    check(rows, inputs, outputs, has_bias=rows % 2)


def test_rounding_follows_the_reference(backend):
    x, weight = torch.randn(9, 300), torch.randn(70, 300)
    x[:, 5] *= 30
    weight[:, 5], weight[3] = 0, 0
    out = tk.linear(x, Int8Weight.of(weight))
    rounds_input = x.is_cpu and backend not in ("torch", "triton")
    exact = reference.int8_linear(array(x), array(weight), rounds_input=rounds_input)
    # Any other rounding would differ by about 1e-2.
    assert np.linalg.norm(array(out) - exact) < 1e-3 * np.linalg.norm(exact)
    assert not out[:, 3].any()


def test_the_largest_integers_do_not_saturate(backend):
    signs = torch.zeros(2, 4096)
    signs[:, ::INT8_GROUP] = torch.tensor([[1.0], [-1.0]])  # which rotates to a constant
    out = tk.linear(signs, Int8Weight.of(signs))
    torch.testing.assert_close(out, signs @ signs.T, rtol=1e-5, atol=0)


def test_a_row_that_is_zero_or_not_finite_stays_apart(backend):
    x, weight = torch.randn(5, 100), Int8Weight.of(torch.randn(40, 100))
    clean = tk.linear(x, weight)
    x[0], x[1, 99], x[2, 0] = 0, math.nan, math.inf
    out = tk.linear(x, weight)
    assert not out[0].any() and out[1].isnan().all() and not out[2].isfinite().any()
    assert torch.equal(out[3:], clean[3:])


def test_strided_empty_and_vector_inputs(backend):
    x, bias = torch.randn(40, 6, 3).permute(2, 1, 0), torch.randn(66)[::2]
    weight = Int8Weight.of(torch.randn(33, 40))
    expected = tk.linear(x.contiguous(), weight, bias.contiguous())
    torch.testing.assert_close(tk.linear(x, weight, bias), expected)
    torch.testing.assert_close(tk.linear(x[0, 0], weight, bias), expected[0, 0])
    assert tk.linear(x[:0], weight, bias).shape == (0, 6, 33)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("start", [64, 50])
def test_torchs_own_calls_reach_the_kernel(device, mode, start):
    x, bias, weight = torch.randn(5, 96), torch.randn(150), Int8Weight.of(torch.randn(150, 96))
    expected = tk.linear(x, weight, bias)
    with mode():
        assert torch.equal(F.linear(x, weight, bias), expected)
        assert torch.equal(torch.addmm(bias, x, weight.t()), expected)
        for part in (weight[start:], weight.split([start, 150 - start])[1]):
            assert type(part) is Int8Weight
            assert torch.equal(F.linear(x, part, bias[start:]), expected[:, start:])
        with operators_run() as names:
            F.linear(x, weight)
        assert "transformer_kernels::int8_linear_forward" in names
        assert torch.equal(weight * 1, weight.dequantize())


def test_wrong_arguments():
    weight = Int8Weight.of(torch.randn(40, 100))
    for message, args in {
        "last dimension": (torch.randn(2, 99), weight),
        "bias must have shape": (torch.randn(2, 100), weight, torch.randn(41)),
        "floating-point": (torch.ones(2, 100, dtype=torch.int64), weight),
    }.items():
        with pytest.raises(tk.ArgumentError, match=message):
            tk.linear(*args)
