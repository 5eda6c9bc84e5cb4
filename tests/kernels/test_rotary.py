import pytest
import torch

import transformer_kernels as tk
from transformer_kernels import reference
from transformer_kernels.backends import kernels
from transformer_kernels.ops import routing

from ..support.accuracy import array, assert_all_accurate


def plain(x, cos, sin, interleaved):
    width = cos.size(-1)
    index = torch.arange(width)
    partner = index ^ 1 if interleaved else (index + width // 2) % width
    sign = torch.where(partner > index, -1, 1)
    turned = x[..., :width] * cos[:, None] + x[..., partner] * sign * sin[:, None]
    return torch.cat([turned.to(x.dtype), x[..., width:]], -1)


def check(query, key, cos, sin, interleaved=False):
    upstream = [torch.randn(x.shape, dtype=x.dtype) for x in (query, key)]
    tables = (array(cos), array(sin), interleaved)
    exact = {
        "query": reference.rotary(array(query), *tables),
        "key": reference.rotary(array(key), *tables),
        "grad_query": reference.rotary_backward(array(upstream[0]), *tables),
        "grad_key": reference.rotary_backward(array(upstream[1]), *tables),
    }
    assert_all_accurate(
        lambda *pair: tk.rotary(*pair, cos, sin, interleaved=interleaved),
        lambda *pair: tuple(plain(x, cos, sin, interleaved) for x in pair),
        exact,
        (query, key),
        upstream,
    )


def tables(*shape, dtype=torch.float32):
    """Every entry has its own angle, so a kernel that mixes up a pair's two cannot pass."""
    angles = 7 * torch.rand(shape)
    return angles.cos().to(dtype), angles.sin().to(dtype)


def heads_of(joint, query_heads, key_heads):
    """Query, key and value as views of a projection, (batch, length, heads, dim)."""
    return joint.transpose(1, 2).split([query_heads, key_heads, key_heads], 1)


@pytest.mark.parametrize(("dim", "width"), [(2, 2), (64, 64), (72, 72), (80, 20), (7, 6)])
@pytest.mark.parametrize("interleaved", [False, True])
def test_any_width(backend, dtype, dim, width, interleaved):
    query, key = (torch.randn(2, heads, 37, dim, dtype=dtype) for heads in (3, 1))
    check(query, key, *tables(2, 37, width, dtype=dtype), interleaved)


def test_views_of_one_projection_and_a_shared_float32_table(backend, dtype):
    query, key, _ = heads_of(torch.randn(3, 21, 10, 32, dtype=dtype), 6, 2)
    cos, sin = tables(1, 21, 32)
    check(query, key, cos, sin)
    assert tk.rotary(query, key, cos, sin)[0].stride(1) == 32


def test_strided_inputs(backend):
    query = torch.randn(2, 3, 16, 9).transpose(2, 3)
    key = torch.randn(2, 1, 9, 19)[..., 3:].expand(2, 3, 9, 16)
    cos, sin = tables(2, 9, 33)
    check(query, key, cos[..., 1:17], sin[:1, :, 1::2].expand(2, 9, 16))


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("transposed", [False, True])
def test_the_kernel_turns_a_joint_buffer_in_place(backend, interleaved, transposed):
    if backend in ("torch", "default"):
        pytest.skip("this calls a kernel")
    joint, (cos, sin) = torch.randn(1, 50, 8, 48), tables(1, 50, 40)
    query, key, value = heads_of(joint, 4, 2)
    exact = reference.rotary_backward if transposed else reference.rotary
    expected = [exact(array(x), array(cos), array(sin), interleaved) for x in (query, key)]
    expected.append(array(value))
    kernels(routing.pinned()).rotary(query, key, query, key, cos, sin, interleaved, transposed)
    torch.testing.assert_close(
        list(map(array, (query, key, value))), expected, atol=1e-6, rtol=1e-6
    )


@pytest.mark.parametrize("used", [0, 1])
def test_only_one_output_is_used(backend, used):
    pair = [torch.randn(2, heads, 5, 8, requires_grad=True) for heads in (4, 2)]
    cos, sin = tables(2, 5, 8)
    tk.rotary(*pair, cos, sin)[used].sum().backward()
    (expected,) = torch.autograd.grad(plain(pair[used], cos, sin, False).sum(), pair[used])
    torch.testing.assert_close(pair[used].grad, expected)
    assert pair[1 - used].grad is None


def test_only_the_tables_need_gradients(backend):
    query, key = torch.randn(2, 2, 3, 5, 8)
    learned = [table.requires_grad_() for table in tables(1, 5, 6)]
    outs = tk.rotary(query, key, *learned), [plain(x, *learned, False) for x in (query, key)]
    torch.testing.assert_close(*(torch.autograd.grad((q * k).sum(), learned) for q, k in outs))


@pytest.mark.parametrize("shape", [(0, 2, 2, 3), (2, 2, 2, 0), (2, 0, 2, 3), (2, 2, 0, 3)])
def test_empty(backend, shape):
    batch, *heads, length = shape
    check(*(torch.randn(batch, each, length, 8) for each in heads), *tables(batch, length, 8))


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(2, 5, 8), (2, 1, 5, 8), (2, 5, 8), (2, 5, 8)], "query must have shape"),
        ([(2, 2, 5, 8), (2, 1, 6, 8), (2, 5, 8), (2, 5, 8)], "key has shape"),
        ([(2, 2, 5, 8), (2, 1, 5, 8), (2, 4, 8), (2, 4, 8)], "cos has shape"),
        ([(2, 2, 5, 8), (2, 1, 5, 8), (3, 5, 8), (3, 5, 8)], "cos has shape"),
        ([(2, 2, 5, 8), (2, 1, 5, 8), (2, 5, 8), (2, 5, 4)], "sin has shape"),
        ([(2, 2, 5, 8), (2, 1, 5, 8), (2, 5, 10), (2, 5, 10)], "even width"),
        ([(2, 2, 5, 8), (2, 1, 5, 8), (2, 5, 7), (2, 5, 7)], "even width"),
    ],
)
def test_wrong_shapes_are_named(shapes, message):
    with pytest.raises(tk.ArgumentError, match=message):
        tk.rotary(*map(torch.randn, shapes))
