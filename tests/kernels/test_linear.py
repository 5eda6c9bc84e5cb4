import math

import pytest
import torch
import torch.nn.functional as F

import transformer_kernels as tk
from transformer_kernels import reference

from ..support.accuracy import array, assert_all_accurate, dropout_seed, tensor

PLAIN = {
    None: lambda x: x,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
}


def check(x, weight, bias, activation=None, p=0.0):
    shape = (*x.shape[:-1], weight.size(0))
    factors = reference.dropout_factors(dropout_seed(), p, shape)
    upstream = torch.randn(shape, dtype=x.dtype)
    args = (array(x), array(weight), 0.0 if bias is None else array(bias), activation)
    if activation == "relu":  # rounding may put these on either side of the kink
        upstream *= tensor(abs(reference.linear(*args[:3])) > 0.05, x.dtype)
    grads = reference.linear_backward(array(upstream) * factors, *args)
    exact = {
        "out": reference.linear(*args) * factors,
        "grad_input": grads[0],
        "grad_weight": grads[1],
    }
    exact |= {} if bias is None else {"grad_bias": grads[2]}
    assert_all_accurate(
        lambda *inputs: tk.linear(*inputs, activation=activation, dropout_p=p),
        lambda *inputs: PLAIN[activation](F.linear(*inputs)) * tensor(factors, x.dtype),
        exact,
        (x, weight, bias),
        upstream,
    )


def operands(dtype, leading, inputs, outputs):
    weight = torch.randn(outputs, inputs) / math.sqrt(inputs)
    return (
        torch.randn(*leading, inputs, dtype=dtype),
        weight.to(dtype),
        torch.randn(outputs, dtype=dtype),
    )


@pytest.mark.parametrize("activation", PLAIN)
@pytest.mark.parametrize("p", [0.0, 0.25])
def test_activations_and_dropout(backend, dtype, activation, p):
    check(*operands(dtype, (3, 23), 40, 301), activation, p)


@pytest.mark.parametrize("leading", [(), (1,), (5,), (33,), (200,)])
@pytest.mark.parametrize(("inputs", "outputs"), [(7, 3), (129, 70), (600, 200)])
def test_shapes_without_a_bias(backend, dtype, leading, inputs, outputs):
    x, weight, _ = operands(dtype, leading, inputs, outputs)
    check(x, weight, None, "gelu")


def test_strided_operands(backend):
    x = torch.randn(40, 6, 9).permute(2, 1, 0)
    check(x, torch.randn(40, 33).t(), torch.randn(66)[::2], "relu")
    check(torch.randn(50, 80)[:, 3:43], torch.randn(33, 80)[:, ::2], None)


@pytest.mark.parametrize("activation", ["relu", "gelu", "gelu_tanh", "silu"])
def test_activations_over_their_whole_range(backend, activation):
    x = torch.cat([torch.linspace(-12, 12, 2001), torch.tensor([-1e10, 1e10, math.nan])])[:, None]
    out = tk.linear(x, torch.ones(1, 1), activation=activation)
    runs_on_torch = backend in ("torch", "default")  # whose GELU is coarser with AVX-512
    expected = PLAIN[activation](x if runs_on_torch else x.double()).float()
    torch.testing.assert_close(out, expected, rtol=2e-7, atol=5e-7, equal_nan=True)


@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(0, 4, 3), (2, 0, 3), (2, 4, 0)])
def test_empty(backend, rows, inputs, outputs):
    check(torch.randn(rows, inputs), torch.randn(outputs, inputs), torch.randn(outputs), "relu")
