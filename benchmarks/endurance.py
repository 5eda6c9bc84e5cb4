"""Prints resident memory over 10,000 training steps of varying shapes. It should level off."""

import random

import torch

import transformer_kernels as tk
from transformer_kernels.memory import resident_bytes


def main(steps: int = 10_000) -> None:
    layer = tk.nn.TransformerEncoderLayer(32, 2, 64, activation="gelu", batch_first=True)
    model = tk.accelerate(tk.nn.TransformerEncoder(layer, 1), skip_padding=True)
    draw = random.Random(0)
    for step in range(1, steps + 1):
        batch, length = draw.randint(1, 8), draw.randint(1, 100)
        padding = torch.arange(length) >= torch.randint(1, length + 1, (batch, 1))
        with tk.use_backend("cpp"):
            out = model(torch.randn(batch, length, 32), src_key_padding_mask=padding)
            tk.linear_cross_entropy(out, model.layers[0].linear1.weight, padding.long()).backward()
        if step % (steps // 5) == 0:
            print(f"step {step}: {resident_bytes() / 1e6:.1f} MB", flush=True)


if __name__ == "__main__":
    main()
