"""Float32 products on tensor cores: on the GPU, or else under a model of their truncation."""

import itertools
import math

import numpy as np
import pytest
import torch

from transformer_kernels import backends

from ..support import backends as support
from ..support.accuracy import array, assert_accurate
from ..support.cases import attention_inputs, check_attention


@pytest.fixture
def precisions(backend, monkeypatch):
    """That of each product of tiles that ran, or None on a GPU, where it cannot be seen."""
    if backend != "triton":
        pytest.skip("only Triton has these kernels")
    if not support.is_interpreted(backend):
        return None
    from ..support import tensor_cores

    return tensor_cores.use_model(monkeypatch)


def product(left, right, bias=None, total=None):
    out = left.new_empty((left.size(0), right.size(1))) if total is None else total.clone()
    backends.kernels("triton").product(out, left, right, bias, total is not None)
    return out


def check(left, right):
    """Each entry against its own terms, so that a large entry cannot hide a small one's error."""
    exact, terms = array(left) @ array(right), np.abs(array(left)) @ np.abs(array(right))
    limits = torch.finfo(torch.float32)
    unit = limits.eps * np.maximum(terms, limits.tiny)
    ours, plain = (np.abs(array(t) - exact) / unit for t in (product(left, right), left @ right))
    assert ours.max() <= 2 * plain.max() + 1
    assert np.linalg.norm(ours) <= 2 * np.linalg.norm(plain) + 0.1 * math.sqrt(ours.size)


def assert_used(precisions, *expected):
    assert precisions is None or set(precisions) == set(expected)


@pytest.mark.parametrize("layouts", list(itertools.product((False, True), repeat=2)), ids=str)
def test_layouts_and_bias(precisions, layouts):
    left = torch.randn(259, 37).t() if layouts[0] else torch.randn(37, 262)[:, 1:-2]
    right = torch.randn(131, 259).t() if layouts[1] else torch.randn(259, 131)
    bias = torch.randn(131)
    exact = array(left) @ array(right) + array(bias)
    assert_accurate(product(left, right, bias), torch.addmm(bias, left, right), exact)
    assert_used(precisions, "16-bit")


@pytest.mark.parametrize("depth", [256, 2100])
def test_adding_a_sum_of_one_sign_which_truncation_would_bias(precisions, depth):
    left, right, total = torch.rand(depth, 20).t(), torch.rand(depth, 30), torch.randn(20, 30)
    exact = array(total) + array(left) @ array(right)
    assert_accurate(product(left, right, total=total), total.addmm(left, right), exact)
    assert_used(precisions, "16-bit")


def test_rows_of_any_magnitude_stay_on_tensor_cores(precisions):
    left = (
        torch.randn(9, 256) * torch.tensor([1e-42, 1e-38, 1e-30, 1e-9, 1, 0, 1e9, 1e17, 3])[:, None]
    )
    right = torch.randn(256, 6) * torch.tensor([1e-20, 1e-5, 0, 1, 1e5, 1e18])
    check(left, right)
    check(torch.randn(5, 256) * 5e37, torch.randn(256, 5) * 1e-41)
    assert_used(precisions, "16-bit")


def test_tiny_values_that_do_not_matter_stay_on_tensor_cores(precisions):
    """Such as the gradient of logits."""
    check((10 * torch.randn(20, 512)).softmax(1), torch.randn(512, 30))
    assert_used(precisions, "16-bit")


@pytest.mark.parametrize("ratio", [1e9, 1e13, 1e30])
@pytest.mark.parametrize("side", ["left", "right"])
def test_tiny_values_that_matter(precisions, ratio, side):
    """The largest value of each row meets only zeros."""
    left, right = torch.randn(20, 256), torch.randn(256, 30)
    left[:, 5], right[5] = ratio, 0
    check(left, right) if side == "left" else check(right.t(), left.t())
    assert precisions is None or ratio < 1e13 or "ieee" in precisions


def test_infinities_and_nan_spread_as_in_torch(precisions):
    left, right = torch.randn(140, 256), torch.randn(256, 20)
    left[0, 3], left[1, 3], left[1, 4], left[2, 200] = math.inf, math.inf, -math.inf, math.nan
    right[3, 7] = 0
    left[139] *= 1e37  # finite, but its results are not
    right[:, 9] *= 1e5
    exact = (left.double() @ right.double()).float()
    found = product(left, right)
    assert found.isnan().any() and found[139, 9].isinf()
    scale = exact.nan_to_num(0, 0, 0).abs().amax(1, keepdim=True).clamp(min=1)
    torch.testing.assert_close(found / scale, exact / scale, equal_nan=True, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("keys", [43, 150])
def test_attention_keeps_float32_accuracy(precisions, keys):
    check_attention(*attention_inputs(torch.float32, 1, 1, keys, keys, 64))
    assert_used(precisions, "16-bit")
