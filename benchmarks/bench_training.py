"""Whole training steps, with the optimizer, against the same model of stock `torch.nn`."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import transformer_kernels as tk
from transformer_kernels.bench.inputs import BF16, F32, padding_mask
from transformer_kernels.bench.timing import COMPILED, EAGER, OURS

from .harness.cases import heading, sentences, sizes
from .harness.comparison import Comparison, compiled_by_layer

# name: (width, layers, feed-forward, batch, length)
MODELS = {"small": (128, 4, 512, 64, 38), "base": (512, 6, 2048, 8, 64)}
VOCABULARY = 10_000
LAYERS = (nn.TransformerEncoderLayer, nn.TransformerDecoderLayer)


def transformer(name: str) -> nn.Transformer:
    width, layers, hidden = MODELS[name][:3]
    return nn.Transformer(width, 8, layers, layers, hidden, batch_first=True)


def layer_flops(model: nn.Module, tokens: float) -> float:
    """The products with the weights; attention's own add a few percent."""
    return 6 * tokens * sum(p.numel() for p in model.parameters() if p.dim() > 1)


def compare_steps(
    compare: Comparison,
    case: str,
    models: dict[str, nn.Module],
    loss: Callable[[nn.Module], Tensor],
    dtype: torch.dtype,
    flops: float,
) -> None:
    """A rate of zero keeps the contenders' weights equal; the optimizer still does all its work."""

    def step(model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        with torch.autocast(compare.device.type, dtype, enabled=dtype != F32):
            value = loss(model)
        value.backward()
        optimizer.step()
        optimizer.zero_grad()

    def without_dropout(model: nn.Module) -> tuple[Tensor, Tensor]:
        value = loss(model.eval())
        grads = torch.autograd.grad(value, list(model.train().parameters()))
        return value, torch.cat([grad.flatten() for grad in grads]).norm()

    checked = {name: partial(without_dropout, model) for name, model in models.items()}
    if compare.compiles and compare.full:  # compiling a model takes minutes
        models[COMPILED] = compiled_by_layer(models[EAGER], (*LAYERS, Head, GPTBlock))
    calls = {
        name: partial(step, model, torch.optim.Adam(model.parameters(), 0.0, fused=True))
        for name, model in models.items()
    }
    compare(case, calls, dtype, flops=flops, checked=checked, stock=EAGER)


@heading("nn.Transformer step, no padding")
@sizes("name, dtype", [("small", F32)], [("base", F32), ("small", BF16)])
def bench_drop_in(compare: Comparison, name: str, dtype: torch.dtype) -> None:
    width, layers, _, batch, length = MODELS[name]
    batch *= 8 if compare.on_gpu else 1
    stock = transformer(name).to(compare.device)
    source, target, upstream = compare.randn(3, batch, length, width, dtype=F32)
    mask = stock.generate_square_subsequent_mask(length, compare.device)
    compare_steps(
        compare,
        f"{width} wide, {layers} + {layers} layers, {batch} x {length}",
        {OURS: tk.accelerate(copy.deepcopy(stock)), EAGER: stock},
        lambda model: F.mse_loss(
            model(source, target, tgt_mask=mask, tgt_is_causal=True), upstream
        ),
        dtype,
        layer_flops(stock, batch * length),
    )


class Head(nn.Linear):
    is_fused = False

    def forward(self, hidden: Tensor, labels: Tensor) -> Tensor:  # type: ignore[override]
        options: Any = {"ignore_index": 0, "label_smoothing": 0.1}
        if self.is_fused:
            return tk.linear_cross_entropy(hidden, self.weight, labels, **options)
        return F.cross_entropy(
            F.linear(hidden, self.weight).flatten(0, 1), labels.flatten(), **options
        )


class Translation(nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.transformer, width = transformer(name), MODELS[name][0]
        self.embedding, self.head = (
            nn.Embedding(VOCABULARY, width),
            Head(width, VOCABULARY, bias=False),
        )

    def forward(self, source: Tensor, target: Tensor) -> Tensor:
        future = target.new_ones((target.size(1),) * 2, dtype=torch.bool).triu(1)
        paddings = (source == 0, target == 0, source == 0)
        embedded = (self.embedding(source), self.embedding(target))
        return self.head(
            self.transformer(*embedded, None, future, None, *paddings, tgt_is_causal=True), target
        )


@heading("nn.Transformer step, skip_padding and fused loss")
@sizes("name", ["small"], ["base"])
def bench_real_lengths(compare: Comparison, request: pytest.FixtureRequest, name: str) -> None:
    """Sentences in file order, a token for each word and two more, padded to the longest."""
    width, layers = MODELS[name][:2]
    batch = (64 if name == "small" else 32) * (8 if compare.on_gpu else 1)
    lines, origin = sentences(request.config.getoption("--text"), batch)
    lengths = torch.tensor([len(line.split()) + 2 for line in lines], device=compare.device)
    padding = padding_mask(lengths, int(lengths.max()))
    source, target = (
        torch.randint(1, VOCABULARY, (2, *padding.shape), device=compare.device) * ~padding
    )
    stock = Translation(name).to(compare.device)
    ours = tk.accelerate(copy.deepcopy(stock), skip_padding=True)
    ours.head.is_fused = True
    compare_steps(
        compare,
        f"{width} wide, {layers} + {layers} layers, {len(lines)} lines of {origin}, "
        f"{padding.float().mean():.0%} padding",
        {OURS: ours, EAGER: stock},
        lambda model: model(source, target),
        BF16 if compare.on_gpu else F32,
        layer_flops(nn.ModuleList([stock.transformer, stock.head]), lengths.sum().item()),
    )


class CausalAttention(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.heads, self.dropout = heads, dropout

    def forward(self, x: Tensor) -> Tensor:
        parts = self.qkv(x).chunk(3, -1)
        query, key, value = (t.unflatten(-1, (self.heads, -1)).transpose(1, 2) for t in parts)
        rate = self.dropout if self.training else 0.0
        out = F.scaled_dot_product_attention(query, key, value, dropout_p=rate, is_causal=True)
        return self.out(out.transpose(1, 2).flatten(2))


class GPTBlock(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        attention = CausalAttention(width, heads, dropout)
        mlp = (nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
        self.attention = nn.Sequential(nn.LayerNorm(width), attention, nn.Dropout(dropout))
        self.mlp = nn.Sequential(nn.LayerNorm(width), *mlp, nn.Dropout(dropout))

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(x)
        return x + self.mlp(x)


class GPT(nn.Module):
    """A language model of bytes, as people write their own."""

    def __init__(self, width: int, heads: int, layers: int, length: int, dropout: float) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, width), nn.Embedding(length, width)
        blocks = [GPTBlock(width, heads, dropout) for _ in range(layers)]
        head = (nn.LayerNorm(width), nn.Linear(width, 256, bias=False))
        self.body = nn.Sequential(nn.Dropout(dropout), *blocks, *head)

    def forward(self, ids: Tensor) -> Tensor:
        logits = self.body(self.tokens(ids[:, :-1]) + self.positions.weight)
        return F.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten())


@heading("hand-written GPT step, with dropout")
@sizes("width, heads, layers, length", [(128, 4, 4, 256)], [(384, 6, 6, 256)])
def bench_hand_written_gpt(
    compare: Comparison, width: int, heads: int, layers: int, length: int
) -> None:
    batch = 64 if compare.on_gpu else 4
    stock = GPT(width, heads, layers, length, dropout=0.1).to(compare.device)
    ids = torch.randint(256, (batch, length + 1), device=compare.device)
    compare_steps(
        compare,
        f"{width} wide, {layers} layers, {batch} x {length}",
        {OURS: tk.accelerate(copy.deepcopy(stock)), EAGER: stock},
        lambda model: model(ids),
        BF16 if compare.on_gpu else F32,
        layer_flops(stock.body, batch * length),
    )
