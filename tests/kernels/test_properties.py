"""Drawn shapes, strides, dtypes, masks and scales. TK_EXAMPLES sets how many."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from ..support.cases import check_attention, check_norm, check_softmax

DTYPES = st.sampled_from([torch.float32, torch.bfloat16, torch.float16])


def strided(data, shape, dtype, size=1.0):
    """In any order of dimensions, with gaps, starting a little into its buffer."""
    order = data.draw(st.permutations(range(len(shape))))
    skip = data.draw(st.integers(0, 3))
    stored = [shape[dim] for dim in order]
    buffer = (torch.randn(*stored[:-1], stored[-1] + skip) * size).to(dtype)
    return buffer[..., skip:].permute([order.index(dim) for dim in range(len(shape))])


def mask_for(data, shape, dtype):
    kind = data.draw(st.sampled_from(["none", "bool", "bias", "infinite"]))
    if kind == "none":
        return None
    values = strided(data, [data.draw(st.sampled_from([size, size, 1])) for size in shape], dtype)
    return {
        "bool": values > -0.5,
        "bias": values,
        "infinite": values.masked_fill(values < 0, -torch.inf),
    }[kind]


def seeded(data):
    torch.manual_seed(data.draw(st.integers(0, 999)))
    return data.draw(DTYPES)


@given(data=st.data())
def test_softmax(backend, data):
    dtype, shape = (
        seeded(data),
        (
            *data.draw(st.lists(st.integers(1, 5), min_size=1, max_size=4)),
            data.draw(st.integers(1, 300)),
        ),
    )
    x = strided(data, shape, dtype, data.draw(st.sampled_from([1e-3, 1.0, 30.0, 1e3])))
    scale = data.draw(st.sampled_from([1.0, 0.125, -2.0, 0.0]))
    check_softmax(x, mask_for(data, shape, dtype), scale, data.draw(st.booleans()))


@given(data=st.data())
def test_norms(backend, data):
    dtype, shape = seeded(data), (data.draw(st.integers(8, 40)), data.draw(st.integers(8, 600)))
    x = strided(data, shape, dtype, data.draw(st.sampled_from([1e-3, 1.0, 1e3])))
    weight, bias = (strided(data, shape[1:], dtype) for _ in range(2))
    kind = data.draw(st.sampled_from(["layer", "rms", "residual"]))
    if kind == "residual":
        check_norm(
            x, strided(data, shape, dtype), weight, bias, data.draw(st.sampled_from([0.0, 0.5]))
        )
    else:
        check_norm(x, None, weight, None if kind == "rms" else bias, rms=kind == "rms")


@given(data=st.data())
def test_attention(backend, data):
    dtype, draw = seeded(data), data.draw
    batch, kv, group = (draw(st.integers(1, 2)) for _ in range(3))
    queries, keys = draw(st.integers(1, 80)), draw(st.integers(1, 160))
    dim, value_dim = draw(st.integers(1, 40)), draw(st.integers(4, 40))
    side = st.none() | st.integers(0, 100)
    check_attention(
        strided(data, (batch, kv * group, queries, dim), dtype, draw(st.sampled_from([1.0, 8.0]))),
        strided(data, (batch, kv, keys, dim), dtype),
        strided(data, (batch, kv, keys, value_dim), dtype),
        mask_for(data, (batch, kv * group, queries, keys), dtype),
        torch.rand(batch, keys) < draw(st.sampled_from([0.1, 0.9]))
        if draw(st.booleans())
        else None,
        p=draw(st.sampled_from([0.0, 0.3])),
        is_causal=draw(st.booleans()),
        window=(draw(side), draw(side)),
        scale=draw(st.sampled_from([None, 0.0, -0.2])),
        need_weights=draw(st.booleans()),
    )
