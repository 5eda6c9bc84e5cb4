"""The hash's statistics, and how a call gets its seed. The kernel tests compare masks exactly."""

import numpy as np
import pytest
import torch

import transformer_kernels as tk
from transformer_kernels.reference.dropout import dropout_factors, factors_at, threshold


def standardized(seed, p=0.5, shape=(1024, 1024)):
    return ((dropout_factors(seed, p, shape) == 0) - p) / np.sqrt(p * (1 - p))


@pytest.mark.parametrize("p", [1e-4, 0.1, 0.5, 0.999])
@pytest.mark.parametrize("seed", [0, 1, 2**63 - 2])
def test_the_rate_holds_overall_and_in_each_row_and_column(p, seed):
    assert abs((threshold(p) + 2**31) / 2**32 - p) < 2**-16
    drops = standardized(seed, p)
    assert abs(drops.mean()) * 1024 < 4.5
    for axis in (0, 1):
        assert (drops.mean(axis) * 32).var() == pytest.approx(1, abs=0.4)


def test_no_two_rows_columns_or_seeds_are_related():
    drops = standardized(7)
    for matrix in (drops, drops.T):
        assert abs(np.triu(matrix @ matrix.T, 1)).max() / 32 < 5.8
    spectrum = abs(np.fft.rfft2(drops)) / 1024  # any shifted copy or period shows as a peak
    assert spectrum.max() < 4.5
    for other in (6, 8, 7 + 2**32):
        assert abs(drops @ standardized(other).T).max() / 32 < 5.8


def test_rows_2_to_the_32_apart_differ():
    first, second = factors_at(3, 0.5, np.array([5, 5 + 2**32]), 4096)
    assert (first == second).mean() == pytest.approx(0.5, abs=0.04)


@pytest.mark.parametrize("compiler", [None, "inductor"])
def test_each_call_draws_a_new_mask_which_backward_uses_too(device, compiler):
    def drop(x):
        return tk.linear(x, torch.eye(64), dropout_p=0.5)

    drop = torch.compile(drop, fullgraph=True, backend=compiler) if compiler else drop
    x = torch.ones(8, 64, requires_grad=True)
    torch.manual_seed(1)
    first, second = drop(x), drop(x)
    assert not torch.equal(first, second)
    assert torch.equal(torch.autograd.grad(first.sum(), x)[0], first)
    torch.manual_seed(1)
    assert torch.equal(drop(x), first)
