"""Each form of Triton attention's backward pass, and each kind of tile in its loops."""

import collections
import math

import pytest
import torch

from transformer_kernels.backends import tables

from ..support.cases import attention_inputs, check_attention
from .test_varlen_attention import check as check_packed

backward = pytest.importorskip("transformer_kernels.backends.triton.attention.backward")
tile_table = pytest.importorskip("transformer_kernels.backends.triton.attention.tile_table")

FORMS = {"one_pass": {"delta", "one_pass"}, "two_passes": {"queries", "keys"}}


@pytest.fixture(params=FORMS)
def launched(request, backend, monkeypatch):
    """Selects a form, and afterwards checks that its kernels were the ones that ran."""
    if backend != "triton":
        pytest.skip("only Triton has these forms")
    device, counts = torch.ones(1).get_device(), collections.Counter()
    tiles = [64, 64, 4, 2, None] if request.param == "one_pass" else None
    names = [tile_table.entry_name("one_pass", 2, 64, style, 0) for style in tile_table.STYLES]
    before, prepared = tables.table_for(device), backward._prepared

    def counting(name, *args):
        counts[name] += 1
        return prepared(name, *args)

    monkeypatch.setattr(backward, "_prepared", counting)
    tables.install(device, tables.Table(dict.fromkeys(names, tiles)))
    yield counts
    tables.install(device, before)
    assert set(counts) - {"bias"} == FORMS[request.param]


def test_padding_at_either_end_and_with_gaps(launched):
    positions = torch.arange(270)
    padding = torch.stack([positions >= 200, positions < 70, positions % 90 == 7])
    inputs = attention_inputs(torch.float16, 3, 1, 140, 270)
    check_attention(*inputs, padding=padding, p=0.1, window=(150, 140))


def test_grouped_heads_with_a_negative_scale(launched):
    inputs = attention_inputs(torch.float16, 1, 2, 200, 200, 24, kv=1)
    check_attention(*inputs, is_causal=True, scale=-0.2)


@pytest.mark.parametrize("kind", ["bool", "float"])
def test_masks_whose_rows_have_spans(launched, kind):
    """Two documents, a row with a hole, a row that sees nothing, and one that sees both."""
    document = torch.arange(330) // 200
    mask = document[:, None] == document
    mask[100, 90], mask[250], mask[260] = False, False, True
    mask = mask if kind == "bool" else torch.where(mask, 0.0, -math.inf)
    check_attention(*attention_inputs(torch.float16, 1, 1, 330, 330), mask)


@pytest.mark.parametrize("shape", [(1, 2, 70, 150), (2, 1, 1, 150)])
def test_a_shared_bias_sums_its_gradient(launched, shape):
    check_attention(*attention_inputs(torch.float16, 2, 2, 70, 150), torch.randn(shape), p=0.1)
    assert launched["bias"] == 1


def test_packed_sequences_with_unused_tokens(launched):
    check_packed(torch.float16, [70, 0, 5], [140, 4, 0], spare=70, is_causal=True)


@pytest.mark.parametrize("launched", ["two_passes"], indirect=True)
def test_deterministic_mode_takes_two_passes(launched, monkeypatch):
    device = torch.ones(1).get_device()
    name = tile_table.entry_name("one_pass", 2, 64, "plain", 0)
    tables.install(device, tables.Table({name: [64, 64, 4, 2, None]}))
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    check_attention(*attention_inputs(torch.float16, 1, 1, 20, 150))
