"""A block's node hands each back end views of joint buffers, with spare rows."""

import copy

import pytest
import torch
from torch import nn

import transformer_kernels as tk

from ..modules.comparison import padding, randomized
from ..modules.test_blocks import NODE, nodes

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.mark.parametrize("norm_first", [False, True])
def test_packed_blocks_on_each_back_end(backend, norm_first):
    theirs = randomized(nn.Transformer(16, 1, 1, 1, 16, 0.0, "gelu", norm_first=norm_first))
    ours, pad, x = tk.accelerate(copy.deepcopy(theirs)), padding([5, 2], 5), torch.randn(5, 2, 16)
    grads = []
    for model, given in ((ours, tk.nn.Packing.of(pad, max_tokens=9)), (theirs, pad)):
        out = model(x, -x, None, None, None, given, given, given)
        assert nodes(out)[NODE] == (5 if model is ours and backend != "torch" else 0)
        grads.append(torch.autograd.grad((out * x)[~pad.t()].sum(), list(model.parameters())))
    torch.testing.assert_close(*grads, atol=1e-4, rtol=1e-4)
