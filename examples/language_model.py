"""A decoder-only language model from the same parts. It learns a few lines, and continues one."""

from functools import partial

import torch
from torch import Tensor, nn

import transformer_kernels as tk
from transformer_kernels.seq2seq import sinusoidal_positions

NUMBERS = "zero one two three four five six seven eight nine ten eleven twelve".split()  # noqa: SIM905
TEXT = "".join(f"{NUMBERS[n]} plus one is {NUMBERS[n + 1]}. " for n in range(12)).encode()
WIDTH, HEADS, CONTEXT = 64, 4, 48


class LanguageModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(256, WIDTH)
        self.positions = sinusoidal_positions(CONTEXT, WIDTH)
        layer = tk.nn.TransformerEncoderLayer(
            WIDTH, HEADS, 4 * WIDTH, 0.0, "gelu", batch_first=True
        )
        self.stack = tk.nn.TransformerEncoder(layer, num_layers=2)
        self.output = tk.nn.Linear(WIDTH, 256, bias=False)

    def loss(self, ids: Tensor) -> Tensor:
        hidden = self.stack(self.embedding(ids[:, :-1]) + self.positions, is_causal=True)
        return tk.linear_cross_entropy(hidden, self.output.weight, ids[:, 1:])

    @torch.inference_mode()
    def generate(self, prompt: bytes) -> bytes:
        caches = torch.empty(len(self.stack.layers), 2, 1, HEADS, CONTEXT, WIDTH // HEADS)
        ids, length = list(prompt), torch.zeros(1, dtype=torch.int32)

        def attend(cache: Tensor, attention: tk.nn.MultiheadAttention, x: Tensor) -> Tensor:
            query, key, value = attention.project(x, x, x)
            out = tk.decode_attention(query, cache[0], cache[1], length, key=key, value=value)
            return attention.project_out(out)

        for position in range(CONTEXT):
            x = self.embedding(torch.tensor([ids[position]])) + self.positions[position]
            for layer, cache in zip(self.stack.layers, caches, strict=True):
                x = layer.forward_with(x, partial(attend, cache))
            length += 1
            if position + 1 == len(ids):
                ids.append(int(self.output(x).argmax()))
        return bytes(ids)


torch.manual_seed(0)
model = LanguageModel()
optimizer = torch.optim.Adam(model.parameters(), 3e-3, fused=True)
windows = torch.tensor(list(TEXT)).unfold(0, CONTEXT + 1, 1)
for _ in range(300):
    optimizer.zero_grad()
    model.loss(windows[torch.randint(len(windows), (16,))]).backward()
    optimizer.step()
print(model.eval().generate(b"seven plus one is").decode(errors="replace"))
