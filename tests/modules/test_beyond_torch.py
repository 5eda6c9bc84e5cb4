"""Skipped padding, causality without a mask, and recorded weights."""

import copy

import pytest
import torch
from torch import nn

import transformer_kernels as tk

from .comparison import assert_same, padding, randomized, rows_of_products

pytestmark = [pytest.mark.usefixtures("device"), pytest.mark.filterwarnings("ignore::UserWarning")]


def batch(batch_first=True):
    source, target = torch.randn(3, 9, 16), torch.randn(3, 6, 16)
    source_padding, target_padding = padding([9, 2, 5], 9), padding([3, 6, 1], 6)
    source_padding[0, 3] = target_padding[1, 2] = True
    masks = {
        "tgt_mask": torch.ones(6, 6, dtype=torch.bool).triu(1),
        "src_key_padding_mask": source_padding,
        "memory_key_padding_mask": source_padding,
        "tgt_key_padding_mask": target_padding,
    }
    tensors = (source, target, ~target_padding[..., None])
    return *(t if batch_first else t.transpose(0, 1) for t in tensors), masks


def model(**options):
    return randomized(nn.Transformer(16, 2, 2, 2, 32, 0.0, **{"batch_first": True} | options))


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize("extra", ["nothing", "biases", "hook"])
def test_skip_padding_changes_only_padded_rows(batch_first, norm_first, extra):
    theirs = model(batch_first=batch_first, norm_first=norm_first)
    ours = tk.accelerate(copy.deepcopy(theirs), skip_padding=True)
    source, target, real, masks = batch(batch_first)
    if extra == "biases":
        masks |= {"src_mask": torch.randn(9, 9), "memory_mask": torch.randn(6, 6, 9)}
    if extra == "hook":
        ours.decoder.layers[0].linear1.register_forward_hook(lambda *args: None)
    assert_same(ours, theirs, source, target, keep=real, **masks)
    assert ours(source, target, **masks).masked_select(~real).eq(0).all()


@pytest.mark.parametrize("skip_padding", [False, True])
def test_no_product_is_taken_for_skipped_rows(monkeypatch, skip_padding):
    monkeypatch.setattr(tk.nn.masks, "_SMALLEST_WORTH_A_SYNC", 0)
    rows = rows_of_products(monkeypatch)
    source, target, _, masks = batch()
    tk.accelerate(model(), skip_padding=skip_padding)(source, target, **masks)
    assert rows == {15, 9 if skip_padding else 18}


@pytest.mark.parametrize("lengths", [[0, 4], [0, 0]])
def test_sequences_that_are_all_padding(lengths):
    ours, x = tk.accelerate(model(), skip_padding=True), torch.randn(2, 4, 16, requires_grad=True)
    pad = padding(lengths, 4)
    out = ours(x, x, None, None, None, pad, pad, pad)
    out.sum().backward()
    assert out[0].eq(0).all()
    assert x.grad.isfinite().all()


def test_is_causal_needs_no_mask():
    ours = tk.accelerate(model())
    source, target, _, masks = batch()
    expected = ours(source, target, **masks)
    found = ours(source, target, **masks | {"tgt_mask": None, "tgt_is_causal": True})
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("skip_padding", [False, True])
def test_record_attention(skip_padding):
    theirs = model()
    ours = tk.accelerate(copy.deepcopy(theirs), skip_padding=skip_padding)
    source, target, _, masks = batch()
    with tk.nn.record_attention(ours) as recorded:
        out = ours(source, target, **masks)
    torch.testing.assert_close(out, ours(source, target, **masks))
    assert [len(calls) for calls in recorded.values()] == [1] * 6
    assert recorded["decoder.layers.1.multihead_attn"][0].shape == (3, 2, 6, 9)
    pad = masks["src_key_padding_mask"]
    first = theirs.encoder.layers[0].self_attn
    expected = first(source, source, source, pad, average_attn_weights=False)[1]
    found = recorded["encoder.layers.0.self_attn"][0]
    torch.testing.assert_close(found.transpose(1, 2)[~pad], expected.transpose(1, 2)[~pad])


def test_record_attention_needs_our_modules():
    with pytest.raises(ValueError, match="accelerate"), tk.nn.record_attention(model()):
        pass
