import torch

import transformer_kernels as tk
from transformer_kernels.ops import heap_anchor


def trained_layer():
    layer = tk.accelerate(torch.nn.TransformerEncoderLayer(64, 4, 128, batch_first=True))
    with tk.use_backend("cpp"):
        layer(torch.randn(4, 30, 64)).square().sum().backward()
    return layer


def test_the_highest_gradient_is_held_until_its_model_goes():
    heap_anchor.release()
    layer = trained_layer()
    highest = max(p.grad.data_ptr() for p in layer.parameters() if p.dim() == 2)
    layer.zero_grad()
    assert heap_anchor._anchor.storage.data_ptr() == highest
    del layer
    assert heap_anchor._anchor is None
    tk.restore(layer := trained_layer())
    assert heap_anchor._anchor is None and layer.linear1.weight.grad.any()
