"""Offsets past 2^31, and counts past a GPU grid's 65,535."""

import pytest
import torch

import transformer_kernels as tk
from transformer_kernels import reference

from ..support import backends
from ..support.accuracy import SEED, array, dropout_seed
from ..support.cases import check_attention, check_softmax

FAR = 2**31 + 16


@pytest.fixture
def far_apart(backend):
    """Copies a tensor into one whose two halves lie 2^31 elements apart. Only they are touched."""
    if not backends.runs_in_process(backend):
        pytest.skip("the whole storage would be sent to another process")

    def spread(tensor, dim):
        strides = list(tensor.contiguous().stride())
        strides[dim] = FAR
        buffer = torch.empty(FAR + tensor.numel(), dtype=tensor.dtype)
        return buffer.as_strided(tensor.shape, strides).copy_(tensor)

    return spread


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_attention_at_far_offsets(far_apart, dim):
    query, key, value = (
        far_apart(torch.randn(2, 2, 2, 16, dtype=torch.float16), dim) for _ in range(3)
    )
    check_attention(query, key, value, far_apart(torch.rand(2, 2, 2, 2) > 0.2, dim))


def test_a_softmax_mask_at_far_offsets(far_apart):
    check_softmax(torch.randn(2, 40), far_apart(torch.rand(2, 40) > 0.3, 0))


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_rotary_at_far_offsets(far_apart, dim):
    pair = torch.randn(2, 2, 2, 2, 16, dtype=torch.float16)
    tables = torch.randn(2, 2, 2, 16, dtype=torch.float16)
    far = [far_apart(x, dim) for x in pair] + [far_apart(x, dim // 2) for x in tables]
    torch.testing.assert_close(tk.rotary(*far), tk.rotary(*pair, *tables))


def test_a_gate_at_far_offsets(far_apart):
    gate, up = torch.randn(2, 2, 40, dtype=torch.float16)
    found = tk.gated_activation(far_apart(gate, 0), far_apart(up, 0))
    torch.testing.assert_close(found, tk.gated_activation(gate, up))


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_a_cache_at_far_offsets(far_apart, dim):
    query, lengths = torch.randn(2, 2, 16, dtype=torch.float16), torch.tensor([1, 1])
    caches = list(torch.randn(2, 2, 2, 2, 16, dtype=torch.float16))
    far = [far_apart(cache, dim) for cache in caches]
    found, expected = (
        tk.decode_attention(query, *c, lengths, key=query, value=query) for c in (far, caches)
    )
    torch.testing.assert_close((found, far), (expected, caches))


@pytest.mark.parametrize("shape", [(65_536, 1), (1, 65_536)], ids=["batch", "heads"])
def test_65536_sequences_or_heads(backend, shape):
    if backends.is_interpreted(backend) or not backends.runs_in_process(backend):
        pytest.skip("too slow in emulation")
    check_attention(*torch.randn(3, *shape, 2, 8))


def test_dropout_past_2_to_the_32_scores(backend):
    """A window keeps the work small; each query's own key is all that it sees."""
    if (
        backend == "torch"
        or backends.is_interpreted(backend)
        or not backends.runs_in_process(backend)
    ):
        pytest.skip("too large without tiles, and too slow in emulation")
    length, seed = 70_000, dropout_seed()
    ones = torch.ones(1, 1, length, 1)
    torch.manual_seed(SEED)
    out = tk.scaled_dot_product_attention(ones, ones, ones, dropout_p=0.5, window=(0, 0))
    last = torch.arange(length - 50, length).cpu().numpy()
    assert (
        array(out).ravel()[last].tolist()
        == reference.dropout.factors_at(seed, 0.5, last, length)[range(50), last].tolist()
    )
