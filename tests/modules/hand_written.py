"""Attention as people write it, around `F.scaled_dot_product_attention`."""

import torch.nn.functional as F
from torch import nn


class Attention(nn.Module):
    def __init__(self, width: int, dropout: float = 0.0):
        super().__init__()
        self.qkv, self.out, self.rate = (
            nn.Linear(width, 3 * width),
            nn.Linear(width, width),
            dropout,
        )

    def forward(self, x):
        batch, length, width = x.shape
        heads = self.qkv(x).view(batch, length, 3, 2, width // 2).permute(2, 0, 3, 1, 4)
        out = self.attend(heads[0], heads[1], heads[2])
        return self.out(out.transpose(1, 2).reshape(batch, length, width))

    def attend(self, query, key, value):
        rate = self.rate if self.training else 0.0
        return F.scaled_dot_product_attention(query, key, value, dropout_p=rate, is_causal=True)
