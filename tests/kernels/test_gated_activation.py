import math

import pytest
import torch

import transformer_kernels as tk
from transformer_kernels import reference
from transformer_kernels.backends import kernels
from transformer_kernels.ops import routing
from transformer_kernels.ops.gated_activation import gated_activation_with_dropout

from ..support.accuracy import array, assert_all_accurate, dropout_seed, tensor
from .test_linear import PLAIN


def check(gate, up, activation="silu", p=0.0):
    dtype = torch.promote_types(gate.dtype, up.dtype)
    upstream = torch.randn(gate.shape, dtype=dtype)
    factors = reference.dropout_factors(dropout_seed(), p, tuple(gate.shape)) if p else 1.0
    args = (array(gate), array(up), activation)
    grads = reference.gated_activation_backward(array(upstream) * factors, *args)
    exact = {"out": reference.gated_activation(*args) * factors}

    def ours(gate, up):
        if p:
            return gated_activation_with_dropout(gate, up, activation, p)
        return tk.gated_activation(gate, up, activation or "identity")

    def plain(gate, up):
        out = PLAIN[activation](gate) * up
        return out * tensor(factors, dtype) if p else out

    exact |= {"grad_gate": grads[0], "grad_up": grads[1]}
    assert_all_accurate(ours, plain, exact, (gate, up), upstream)


@pytest.mark.parametrize("activation", PLAIN)
def test_halves_of_one_projection(backend, dtype, activation):
    check(*(3 * torch.randn(3, 23, 2 * 301, dtype=dtype)).chunk(2, -1), activation)


def test_dropout(backend, dtype):
    check(*torch.randn(2, 3, 23, 301, dtype=dtype), "gelu_tanh", 0.25)


@pytest.mark.parametrize("shape", [(), (1,), (5, 1), (70, 512), (2, 5000), (0, 4), (4, 0)])
def test_any_shape(backend, shape):
    check(torch.randn(shape), torch.randn(shape))


def test_strided_inputs_and_mixed_dtypes(backend):
    check(torch.randn(40, 6, 9).permute(2, 1, 0), torch.randn(43)[3:].expand(9, 6, 40))
    check(torch.randn(9, 80)[:, ::2].bfloat16(), torch.randn(9, 40))


def test_silu_over_its_whole_range(backend):
    gate = torch.cat([torch.linspace(-80, 80, 2001), torch.tensor([-1e30, 1e30, math.nan])])
    found = []
    for x, silu in [
        (gate, lambda x: tk.gated_activation(x, torch.ones_like(x))),
        (gate.double(), PLAIN["silu"]),
    ]:
        out = silu(x.requires_grad_())
        found.append([out.float(), torch.autograd.grad(out.sum(), x)[0].float()])
    torch.testing.assert_close(found[0][0], found[1][0], rtol=1e-5, atol=0, equal_nan=True)
    torch.testing.assert_close(found[0][1], found[1][1], rtol=0, atol=2e-6, equal_nan=True)


@pytest.mark.parametrize("p", [0.0, 0.25])
def test_the_backward_kernel_overwrites_its_inputs(backend, p):
    if backend in ("torch", "default"):
        pytest.skip("this calls a kernel")
    (gate, up), grad = torch.randn(37, 2 * 200).chunk(2, -1), torch.randn(37, 200)
    factors, args = reference.dropout_factors(5, p, (37, 200)), (array(gate), array(up))
    expected = [*reference.gated_activation_backward(array(grad) * factors, *args)]
    expected.append(reference.gated_activation(*args) * factors)
    kernels(routing.pinned()).gated_activation_backward(
        gate, up, grad, grad, gate, up, torch.tensor(5) if p else None, p, "silu"
    )
    torch.testing.assert_close(list(map(array, (gate, up, grad))), expected, atol=2e-6, rtol=2e-6)


def test_wrong_arguments_are_named():
    with pytest.raises(tk.ArgumentError, match="up has shape"):
        tk.gated_activation(torch.randn(3, 4), torch.randn(4))
    with pytest.raises(tk.ArgumentError, match="activation must be one of"):
        tk.gated_activation(torch.randn(4), torch.randn(4), "swish")
    with pytest.raises(tk.ArgumentError, match="gate must be floating point"):
        tk.gated_activation(torch.arange(4), torch.randn(4))
