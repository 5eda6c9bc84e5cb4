"""The extension's matrix product, on each of its paths."""

import itertools

import pytest
import torch

from transformer_kernels.backends import load, products

from ..support.accuracy import array, assert_accurate

# (rows, depth, columns): few rows by dots and by tiles, then several blocks, slabs and tasks.
SHAPES = [(1, 1, 1), (7, 33, 101), (2, 19, 4208), (40, 130, 150)]
SHAPES += [(101, 70, 64), (70, 531, 83), (66, 9, 4200), (20, 1100, 50), (5, 2700, 53)]


@pytest.fixture(autouse=True)
def _only_the_extension(backend):
    if backend in ("triton", "torch", "default"):
        pytest.skip("these use torch's product")


def matrix(rows, columns, dtype, is_transposed):
    """Starts one element into a wider buffer."""
    shape = (columns, rows) if is_transposed else (rows, columns)
    values = torch.randn(shape[0], shape[1] + 3, dtype=dtype)[:, 1:-2]
    return values.t() if is_transposed else values


@pytest.mark.parametrize(("rows", "depth", "columns"), SHAPES)
def test_every_layout(dtype, rows, depth, columns):
    bias = torch.randn(columns, dtype=dtype)
    for layouts in itertools.product((False, True), repeat=2):
        left, right = (
            matrix(rows, depth, dtype, layouts[0]),
            matrix(depth, columns, dtype, layouts[1]),
        )
        exact = array(left) @ array(right) + array(bias)
        plain = torch.addmm(bias, left, right)
        assert_accurate(products.product("cpp", left, right, bias), plain, exact, str(layouts))


@pytest.mark.parametrize("rows", [1, 3, 6, 8, 9, 21, 48])
def test_few_rows_that_are_read_as_pairs(dtype, rows):
    left, weight = torch.randn(rows, 76, dtype=dtype)[:, 2:-4], torch.randn(103, 70, dtype=dtype)
    bias = torch.randn(103, dtype=dtype)
    exact = array(left) @ array(weight.t()) + array(bias)
    plain = torch.addmm(bias, left, weight.t())
    assert_accurate(products.product("cpp", left, weight.t(), bias), plain, exact)


@pytest.mark.parametrize(("rows", "depth", "columns"), [(5, 70, 33), (70, 64, 96), (67, 600, 83)])
@pytest.mark.parametrize("activation", ["relu", "gelu"])
def test_with_an_activation(dtype, rows, depth, columns, activation):
    left, weight = torch.randn(rows, depth, dtype=dtype), torch.randn(columns, depth, dtype=dtype)
    bias, out = (
        torch.randn(columns, dtype=dtype),
        torch.full((rows, columns), torch.nan, dtype=dtype),
    )
    function = getattr(torch.nn.functional, activation)
    load("cpp").activated_product(out, left, weight.t(), bias, activation)
    exact = function(torch.addmm(bias.double(), left.double(), weight.double().t()))
    assert_accurate(out, function(torch.addmm(bias, left, weight.t())), array(exact))


@pytest.mark.parametrize("columns", [32, 37])
def test_adding_to_float32(dtype, columns):
    total, left, right = torch.randn(60, columns), torch.randn(600, 60), torch.randn(600, columns)
    left, right = left.to(dtype).t(), right.to(dtype)
    exact = array(total) + array(left) @ array(right)
    plain = total.addmm(left.float(), right.float())
    products.add_product("cpp", total, left, right)
    assert_accurate(total, plain, exact)


def test_many_rows_and_expanded_operands():
    left, right = torch.randn(4200, 8), torch.randn(1, 1).expand(8, 20)
    torch.testing.assert_close(products.product("cpp", left, right), left @ right)
    left, right = left[:1].expand(70, -1), torch.randn(8, 1).expand(-1, 20)
    torch.testing.assert_close(products.product("cpp", left, right), left @ right)


@pytest.mark.parametrize(("rows", "depth"), [(5, 2700), (13, 2200), (61, 70), (61, 1030)])
def test_dense_operands_in_every_layout(dtype, rows, depth):
    """These are read as pairs where they lie, and the deep ones in parts."""
    left, right = torch.randn(rows, depth, dtype=dtype), torch.randn(depth, 70, dtype=dtype)
    exact = array(left) @ array(right)
    for a, b in itertools.product(*([x, x.t().contiguous().t()] for x in (left, right))):
        assert_accurate(products.product("cpp", a, b), a @ b, exact)
