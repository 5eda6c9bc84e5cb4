"""What a layer costs the host, and the routes that spare it. No default device is set here,
since that runs Python for every call of torch's."""

import sys
from collections import Counter

import pytest
import torch
from torch import nn

import transformer_kernels as tk

from .comparison import padding, randomized, rows_of_products

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def layer_of(heads=2, **options):
    return nn.TransformerEncoderLayer(16, heads, 32, batch_first=True, **options)


@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize("training", [False, True])
def test_python_calls_in_an_encoder_layers_forward(norm_first, training):
    layer = tk.accelerate(layer_of(norm_first=norm_first)).train(training)
    x, pad, calls = torch.randn(4, 32, 16), padding([32, 9, 20, 1], 32), []
    with torch.set_grad_enabled(training):
        layer(x, src_key_padding_mask=pad)
        sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code))
        try:
            layer(x, src_key_padding_mask=pad)
        finally:
            sys.setprofile(None)
    names = Counter(code.co_name for code in calls)
    assert names["block_forward"] == 2
    assert names.total() <= 80, names


@pytest.mark.parametrize(("norm_first", "activation"), [(False, "relu"), (True, "gelu")])
@pytest.mark.parametrize("heads", [1, 2])
@pytest.mark.parametrize("lengths", [None, [5, 2, 4], [5, 0, 4]])
def test_tiny_inference_is_torchs_unless_that_gives_nan(
    monkeypatch, norm_first, activation, heads, lengths
):
    layer = layer_of(heads, norm_first=norm_first, activation=activation)
    stack = tk.accelerate(randomized(nn.TransformerEncoder(layer, 2, None, False))).eval()
    x, pad = torch.randn(5, 3, 16).transpose(0, 1), lengths and padding(lengths, 5)
    expected, rows = stack(x, None, pad), rows_of_products(monkeypatch)
    with torch.no_grad():
        torch.testing.assert_close(stack(x, None, pad), expected)
    assert bool(rows) == (0 in (lengths or ()))
