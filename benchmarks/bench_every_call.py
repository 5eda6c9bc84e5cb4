"""Each public function and module against eager torch, on tiny and on awkward inputs."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import transformer_kernels as tk
from transformer_kernels.bench.inputs import BF16, F32
from transformer_kernels.bench.timing import EAGER, OURS

from .harness.cases import heading
from .harness.comparison import Comparison

Random = Callable[..., Tensor]
Pair = tuple[Callable[[], Any], Callable[[], Any]]


def same(name: str, *args: Any) -> Pair:
    return partial(getattr(tk, name), *args), partial(getattr(F, name), *args)


def modules(module: nn.Module, *args: Tensor) -> Pair:
    module = module.to(args[0]).eval()
    return partial(tk.accelerate(copy.deepcopy(module)), *args), partial(module, *args)


def add_layer_norm(x: Tensor, weight: Tensor) -> Pair:
    return partial(tk.add_layer_norm, x, x, weight), lambda: F.layer_norm(
        x + x, weight.shape, weight
    )


def linear_gelu(*args: Tensor) -> Pair:
    return partial(tk.linear, *args, activation="gelu"), lambda: F.gelu(F.linear(*args))


def loss(logits: Tensor) -> Pair:
    return same("cross_entropy", logits, logits.argmin(1))


def layer(width: int) -> nn.Module:
    return nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True)


SDPA = "scaled_dot_product_attention"
TINY: dict[str, Callable[[Random], Pair]] = {
    "softmax": lambda r: same("softmax", r(2, 16), -1),
    "layer_norm": lambda r: same("layer_norm", r(2, 16), (16,), r(16), r(16)),
    "rms_norm": lambda r: same("rms_norm", r(2, 16), (16,), r(16)),
    "add_layer_norm": lambda r: add_layer_norm(r(2, 16), r(16)),
    "linear": lambda r: same("linear", r(2, 16), r(16, 16), r(16)),
    "cross_entropy": lambda r: loss(r(2, 16)),
    "attention": lambda r: same(SDPA, *r(3, 1, 2, 4, 16)),
    "MultiheadAttention": lambda r: modules(nn.MultiheadAttention(16, 2), *[r(4, 1, 16)] * 3),
    "TransformerEncoderLayer": lambda r: modules(layer(16), r(1, 4, 16)),
}
AWKWARD: dict[str, Callable[[Random], Pair]] = {
    "softmax, width 5": lambda r: same("softmax", r(100_000, 5), -1),
    "softmax, inner dim": lambda r: same("softmax", r(64, 100, 200), 1),
    "softmax, transposed": lambda r: same("softmax", r(1000, 1000).t(), -1),
    "layer_norm, width 12": lambda r: same("layer_norm", r(50_000, 12), (12,), r(12), r(12)),
    "layer_norm, one row": lambda r: same("layer_norm", r(1, 1_000_003), (1_000_003,)),
    "rms_norm": lambda r: same("rms_norm", r(999, 1001), (1001,), r(1001)),
    "linear, one row": lambda r: same("linear", r(1, 2048), r(2048, 2048), r(2048)),
    "linear + gelu": lambda r: linear_gelu(r(333, 300), r(1100, 300) / 17, r(1100)),
    "cross_entropy": lambda r: loss(r(200, 30_001)),
    "attention, one query": lambda r: same(SDPA, r(4, 8, 1, 64), *r(2, 4, 8, 2000, 64)),
    "attention, head size 7": lambda r: same(SDPA, *r(3, 2, 3, 301, 7)),
    "TransformerEncoderLayer, batch 1": lambda r: modules(layer(512), r(1, 40, 512)),
}


def run(compare: Comparison, name: str, make: Callable[[Random], Pair], dtype: torch.dtype) -> None:
    ours, theirs = make(partial(compare.randn, dtype=dtype))
    with torch.no_grad():
        compare(name, {OURS: ours, EAGER: theirs}, dtype, memory=False)


@heading("tiny inputs")
@pytest.mark.full
@pytest.mark.parametrize("name", TINY)
def bench_tiny(compare: Comparison, name: str) -> None:
    run(compare, name, TINY[name], F32)


@heading("awkward inputs")
@pytest.mark.full
@pytest.mark.parametrize("dtype", [F32, BF16], ids=["float32", "bfloat16"])
@pytest.mark.parametrize("name", AWKWARD)
def bench_awkward(compare: Comparison, name: str, dtype: torch.dtype) -> None:
    run(compare, name, AWKWARD[name], dtype)
