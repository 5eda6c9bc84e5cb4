"""Accelerates a stock torch model, shows that the outputs agree, and prints the speed-up."""

import copy
import time

import torch
from torch import nn

import transformer_kernels as tk

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
layer = nn.TransformerEncoderLayer(d_model=128, nhead=8, dim_feedforward=512, batch_first=True)
stock = nn.TransformerEncoder(layer, num_layers=4).to(device)

fast = tk.accelerate(copy.deepcopy(stock), verbose=True)
faster = tk.accelerate(copy.deepcopy(stock), skip_padding=True)

x = torch.randn(64, 38, 128, device=device)
padding = torch.arange(38, device=device) >= torch.randint(4, 39, (64, 1), device=device)


def step_seconds(model: nn.Module) -> float:
    times = []
    for _ in range(5):
        start = time.perf_counter()
        model.train()(x, src_key_padding_mask=padding)[~padding].square().mean().backward()
        torch.cuda.synchronize() if device == "cuda" else None
        times.append(time.perf_counter() - start)
    return min(times)


expected, baseline = stock.eval()(x, src_key_padding_mask=padding), step_seconds(stock)
print(f"A training step of torch.nn.TransformerEncoder on the {device}: {baseline * 1000:.0f} ms")
for name, model, rows in (("accelerate", fast, ...), ("with skip_padding", faster, ~padding)):
    difference = (model.eval()(x, src_key_padding_mask=padding) - expected)[rows].abs().max()
    assert difference < 1e-4
    speedup = baseline / step_seconds(model)
    print(f"{name}: {speedup:.1f}x as fast; the outputs agree to {difference:.0e}")
