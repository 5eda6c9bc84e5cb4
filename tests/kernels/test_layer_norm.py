import pytest
import torch
import torch.nn.functional as F

import transformer_kernels as tk
from transformer_kernels import reference
from transformer_kernels.ops.layer_norm import rms_norm_to

from ..support.accuracy import array, assert_all_accurate
from ..support.cases import check_norm


def randn(dtype, *shapes):
    return [torch.randn(shape, dtype=dtype) for shape in shapes]


@pytest.mark.parametrize("shape", [(3, 7), (2, 5, 64), (70, 768), (3, 9001), (2, 102_400)])
@pytest.mark.parametrize("rms", [False, True])
def test_any_width(backend, dtype, shape, rms):
    x, weight, bias = randn(dtype, shape, shape[-1:], shape[-1:])
    check_norm(x + 0.5, None, weight, None if rms else bias, rms=rms)


def test_width_one(backend):
    x = torch.randn(5, 1, requires_grad=True)
    out = tk.layer_norm(x, 1, torch.tensor([2.0]), torch.tensor([3.0]))
    out.backward(torch.randn(5, 1))
    assert out.tolist() == [[3.0]] * 5
    assert x.grad.tolist() == [[0.0]] * 5


@pytest.mark.parametrize("width", [1, 50])
def test_the_sum_is_rounded_before_it_is_normalised(backend, dtype, width):
    """Backward sees only the rounded sum. In a flat row, the rounding is all of the deviation."""
    x, residual, upstream = randn(dtype, (5, 1), (5, 1), (5, width))
    if backend in ("torch", "default"):
        pytest.skip("torch's own norm leaves noise in a flat row")
    x, residual = x.repeat(1, width).requires_grad_(), residual.repeat(1, width)
    weight = torch.ones(width, dtype=dtype, requires_grad=True)
    out, total = tk.add_layer_norm(x, residual, weight, return_sum=True)
    expected = tk.layer_norm(total, width, weight)
    found = [(y, *torch.autograd.grad(y, (x, weight), upstream, True)) for y in (out, expected)]
    torch.testing.assert_close(*found)
    if width == 1:
        assert found[0][1].eq(0).all()


@pytest.mark.parametrize("shape", [(4, 9, 43), (130, 256), (2, 17_001)])
@pytest.mark.parametrize("p", [0.0, 0.3])
def test_dropout_and_residual(backend, dtype, shape, p):
    check_norm(*randn(dtype, shape, shape, shape[-1:], shape[-1:]), p=p)


@pytest.mark.parametrize("shape", [(4, 9, 43), (130, 256), (2, 17_001)])
@pytest.mark.parametrize("p", [0.0, 0.3])
def test_rms_with_dropout_and_residual(backend, dtype, shape, p):
    check_norm(*randn(dtype, shape, shape, shape[-1:]), p=p, rms=True)


def test_add_rms_norm_has_the_defaults_of_rms_norm(backend, dtype):
    x, residual = (1e-3 * t for t in randn(dtype, (5, 40), (5, 40)))
    torch.testing.assert_close(tk.add_rms_norm(x, residual), F.rms_norm(x + residual, [40]))


@pytest.mark.parametrize(
    ("dtypes", "offset"),  # of the input, the weight and the result
    [
        pytest.param((torch.bfloat16, torch.float32, torch.float32), 0.0, id="Llama"),
        pytest.param((torch.float32, torch.float16, torch.float16), 0.0, id="T5"),
        pytest.param((torch.bfloat16, torch.bfloat16, torch.bfloat16), 1.0, id="Gemma"),
    ],
)
def test_hand_written_rms_norms(backend, dtypes, offset):
    shapes = [(9, 100), (100,), (9, 100)]
    x, weight, upstream = (torch.randn(s, dtype=d) for s, d in zip(shapes, dtypes, strict=True))
    args = (array(x), array(weight) + offset)
    grads = reference.layer_norm_backward(array(upstream), *args, rms=True)
    assert_all_accurate(
        lambda x, weight: rms_norm_to(dtypes[2], x, weight, 1e-5, offset),
        lambda x, weight: F.rms_norm(x.float(), [100], offset + weight.float(), 1e-5).to(dtypes[2]),
        {"out": reference.layer_norm(*args, rms=True), "grad_x": grads[0], "grad_weight": grads[1]},
        (x, weight),
        upstream,
    )


def test_dropout_of_one_leaves_the_residual(backend):
    x, residual = torch.randn(2, 6, 33)
    out = tk.add_layer_norm(x, residual, dropout_p=1.0)
    torch.testing.assert_close(out, F.layer_norm(residual, (33,)))


@pytest.mark.parametrize("has_weight", [False, True])
@pytest.mark.parametrize("has_bias", [False, True])
def test_optional_parameters(backend, has_weight, has_bias):
    x, weight, bias = randn(torch.float32, (9, 100), (100,), (100,))
    check_norm(x, None, weight if has_weight else None, bias if has_bias else None)


def test_16_bit_input_with_float32_parameters_and_residual(backend):
    x, residual, weight, bias = randn(torch.float32, (9, 100), (9, 100), (100,), (100,))
    check_norm(x.bfloat16(), residual, weight, bias, p=0.1)
    check_norm(x.bfloat16(), None, weight, bias)


@pytest.mark.parametrize("width", [512, 40_000])
def test_a_large_mean_leaves_the_variance_right(backend, width):
    x = 100 + 0.01 * torch.randn(4, width)
    check_norm(x, eps=1e-12)
    torch.testing.assert_close(
        tk.layer_norm(x, width, eps=0).std(-1), torch.ones(4), atol=2e-3, rtol=0
    )


def test_an_outlier_costs_no_accuracy(backend):
    x = torch.randn(4, 4096)
    x[:, 0] = 3e4
    check_norm(x)


def test_several_dimensions_and_default_rms_eps(backend, dtype):
    x, weight, bias = randn(dtype, (3, 4, 5), (4, 5), (4, 5))
    expected = F.layer_norm(x.float(), (4, 5), weight.float(), bias.float()).to(dtype)
    torch.testing.assert_close(tk.layer_norm(x, (4, 5), weight, bias), expected)
    torch.testing.assert_close(tk.rms_norm(x * 1e-3, [4, 5]), F.rms_norm(x * 1e-3, [4, 5]))


def test_strided_inputs(backend):
    x, residual = torch.randn(40, 9).t(), torch.randn(40).expand(9, 40)
    check_norm(x, residual, torch.randn(80)[::2], torch.randn(43)[3:])


def test_only_the_sum_is_used(backend):
    x, residual = (torch.randn(3, 8, requires_grad=True) for _ in range(2))
    tk.add_layer_norm(x, residual, return_sum=True)[1].sum().backward()
    assert x.grad.eq(1).all()
    assert residual.grad.eq(1).all()


@pytest.mark.parametrize("shape", [(0, 4), (4, 0)])
def test_empty(backend, shape):
    x, weight = torch.randn(shape, requires_grad=True), torch.ones(shape[1], requires_grad=True)
    tk.layer_norm(x, shape[1], weight).sum().backward()
    assert x.grad.shape == shape
    assert weight.grad.tolist() == [0] * shape[1]
