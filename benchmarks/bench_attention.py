"""Attention. Shapes are (batch, heads, length, dim)."""

import math
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import transformer_kernels as tk
from transformer_kernels import reference

from .harness import gpu_peers
from .harness.cases import BF16, F32, arrays, main_dtype, padding_mask, sizes
from .harness.comparison import EAGER, NUMPY, OURS, Comparison, with_backward
from .harness.report import OWN_KERNEL

Shape = tuple[int, int, int, int]
attention = tk.scaled_dot_product_attention


def inputs(
    compare: Comparison, shape: Shape, dtype: torch.dtype, grad: bool = False
) -> list[Tensor]:
    """A GPU gets eight times the batch, to fill it."""
    batch = shape[0] * (8 if compare.on_gpu else 1)
    return [compare.randn(batch, *shape[1:], dtype=dtype, grad=grad) for _ in range(3)]


def forward_flops(query: Tensor) -> int:
    return 4 * query.numel() * query.size(2)


def forward(compare: Comparison, group: str, shape: Shape, dtype: torch.dtype) -> None:
    qkv = inputs(compare, shape, dtype)
    calls: dict[str, Any] = {OURS: partial(attention, *qkv)}
    calls |= {
        name: partial(f, *qkv)
        for name, f in compare.torch_forms(F.scaled_dot_product_attention).items()
    }
    if compare.on_gpu:
        calls[OWN_KERNEL] = tk.use_backend("triton")(calls[OURS])
        calls["FlexAttention"] = gpu_peers.flex(*qkv) if compare.compiles else None
        calls["flash-attn"] = gpu_peers.flash(*qkv)
    elif dtype == F32 and shape[2] <= 1024:
        calls[NUMPY] = partial(reference.attention, *arrays(*qkv), shape[3] ** -0.5)
    calls = {name: call for name, call in calls.items() if call}
    work = {"flops": forward_flops(qkv[0]), "bytes_moved": 4 * qkv[0].nbytes}
    compare(
        group, str(tuple(qkv[0].shape)), calls, dtype, notes=gpu_peers.sdpa_choice(*qkv), **work
    )


@sizes(
    "shape, dtype",
    [((64, 8, 38, 16), F32), ((32, 8, 100, 64), F32), ((32, 8, 100, 64), BF16)],
    [
        ((1, 8, 4096, 64), F32),
        ((64, 8, 38, 16), BF16),
        ((1, 8, 4096, 64), BF16),
        ((2, 8, 1024, 128), BF16),
    ],
)
def bench_forward(compare: Comparison, shape: Shape, dtype: torch.dtype) -> None:
    forward(compare, "attention, forward", shape, dtype)


def training(compare: Comparison, group: str, shape: Shape, with_torch: bool = True) -> None:
    """Causal, with dropout 0.1, and half of all keys padded."""
    dtype, length = main_dtype(compare.device), shape[2]
    qkv = inputs(compare, shape, dtype, grad=True)
    batch = qkv[0].size(0)
    lengths = ((torch.arange(batch, device=compare.device) + 0.5) / batch * length).ceil()
    padding = padding_mask(lengths, length)
    forms: dict[str, Any] = {
        OURS: lambda p: attention(*qkv, None, p, True, key_padding_mask=padding)
    }
    notes = {}
    if with_torch:
        mask = padding.new_ones(length, length).tril() & ~padding[:, None, None]
        functions = compare.torch_forms(F.scaled_dot_product_attention)
        forms |= {name: partial(function, *qkv, mask) for name, function in functions.items()}
        notes = gpu_peers.sdpa_choice(*qkv, mask, 0.1)
    calls, checked = (
        {
            name: with_backward(partial(f, p), qkv)
            for name, f in forms.items()
            if p or name in (OURS, EAGER)
        }
        for p in (0.1, 0.0)
    )
    if compare.on_gpu and (flash := gpu_peers.flash(*qkv, padding, 0.1)):
        calls["flash-attn, real queries only"] = with_backward(flash, qkv)
    visible = (lengths * length - lengths * (lengths - 1) / 2).sum().item()
    flops = 14 * visible * shape[1] * shape[3]  # two products forward, and five backward
    compare(
        group, str(tuple(qkv[0].shape)), calls, dtype, flops=flops, checked=checked, notes=notes
    )


@sizes("shape", [(32, 8, 100, 64)], [(4, 8, 512, 64), (1, 2, 4096, 64)])
def bench_training(compare: Comparison, shape: Shape) -> None:
    training(compare, "attention training: causal, padded, dropout", shape)


@sizes("length", [], [4096, 40_960])
def bench_memory_by_length(compare: Comparison, length: int) -> None:
    training(compare, "attention training: memory by length", (1, 1, length, 64), with_torch=False)


@sizes("shape", [(32, 8, 100, 64)], [(64, 8, 38, 16), (2, 8, 1024, 64)])
def bench_weights(compare: Comparison, shape: Shape) -> None:
    def plain(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        weights = (query / math.sqrt(shape[3]) @ key.mT).softmax(-1)
        return weights @ value, weights

    dtype = main_dtype(compare.device)
    qkv = inputs(compare, shape, dtype)
    calls = {OURS: partial(attention, *qkv, need_weights=True)}
    calls |= {name: partial(f, *qkv) for name, f in compare.torch_forms(plain).items()}
    compare(
        "attention returning weights",
        str(tuple(qkv[0].shape)),
        calls,
        dtype,
        flops=forward_flops(qkv[0]),
    )


@sizes("shape", [(32, 8, 100, 64)], [(2, 8, 1024, 64)])
def bench_learned_bias(compare: Comparison, shape: Shape) -> None:
    dtype = main_dtype(compare.device)
    leaves = [
        *inputs(compare, shape, dtype, grad=True),
        compare.randn(1, shape[1], shape[2], shape[2], dtype=dtype, grad=True),
    ]
    forms = {OURS: attention} | compare.torch_forms(F.scaled_dot_product_attention)
    calls = {name: with_backward(partial(f, *leaves), leaves) for name, f in forms.items()}
    if compare.on_gpu and compare.compiles:
        calls["FlexAttention"] = with_backward(gpu_peers.flex(*leaves), leaves)
    flops = 3.5 * forward_flops(leaves[0])
    compare(
        "attention training: learned bias", str(tuple(leaves[0].shape)), calls, dtype, flops=flops
    )


@sizes("option", [], ["softcap", "alibi_slopes", "sinks"])
def bench_score_options(compare: Comparison, option: str) -> None:
    """Causal. Torch's fused attention can take ALiBi as a bias, and neither of the others."""
    dtype, (_, heads, length, dim) = main_dtype(compare.device), (shape := (2, 8, 1024, 64))
    qkv = inputs(compare, shape, dtype, grad=True)
    positions = torch.arange(length, device=compare.device)
    behind, slopes = positions[:, None] - positions, 2.0 ** -(positions[:heads] + 1.0)
    setting = {"softcap": 50.0, "alibi_slopes": slopes, "sinks": slopes.to(dtype)}[option]
    bias = (-slopes[:, None, None] * behind).masked_fill(behind < 0, -math.inf).to(dtype)[None]

    def plain(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if option == "alibi_slopes":
            return F.scaled_dot_product_attention(query, key, value, bias)
        scores = query / math.sqrt(dim) @ key.mT
        if option == "softcap":
            scores = setting * (scores / setting).tanh()
        scores = scores.masked_fill(behind < 0, -math.inf)
        if option == "sinks":
            scores = torch.cat([scores, setting[:, None, None].expand(*scores.shape[:3], 1)], -1)
        return scores.softmax(-1)[..., :length] @ value

    forms = {OURS: partial(attention, is_causal=True, **{option: setting})}
    forms |= compare.torch_forms(plain)
    calls = {name: with_backward(partial(f, *qkv), qkv) for name, f in forms.items()}
    case, flops = f"{option} {tuple(qkv[0].shape)}", 3.5 / 2 * forward_flops(qkv[0])
    compare("attention training: soft cap, ALiBi, sinks", case, calls, dtype, flops=flops)


@sizes("tokens, group", [(5, 4)], [(8, 4), (5, 1), (1, 8)])
def bench_decode_grouped(compare: Comparison, tokens: int, group: int) -> None:
    """Several tokens, as speculative decoding checks them."""
    dtype, length = main_dtype(compare.device), 2048
    _, keys, values = inputs(compare, (2, 8, length, 64), dtype)
    query = compare.randn(keys.size(0), 8 * group, tokens, 64, dtype=dtype)
    lengths = torch.full(keys.shape[:1], length, dtype=torch.int32, device=compare.device)
    causal = lengths.new_ones((tokens, length), dtype=torch.bool).tril(length - tokens)
    mask = causal if tokens > 1 else None
    calls = {
        OURS: partial(tk.decode_attention, query, keys, values, lengths),
        EAGER: partial(F.scaled_dot_product_attention, query, keys, values, mask, enable_gqa=True),
    }
    case = f"{tokens} token{'s' * (tokens > 1)}, groups of {group}, cache {tuple(keys.shape)}"
    work = {"flops": 4 * query.numel() * length, "bytes_moved": 2 * keys.nbytes}
    compare("decode attention", case, calls, dtype, **work)


@sizes("shape", [(8, 8, 2048, 64)], [(1, 8, 32_768, 128), (32, 8, 60, 64)])
def bench_decode(compare: Comparison, shape: Shape) -> None:
    dtype = main_dtype(compare.device)
    _, keys, values = inputs(compare, shape, dtype)
    query = compare.randn(*keys.shape[:2], shape[3], dtype=dtype)
    lengths = torch.full(keys.shape[:1], shape[2], dtype=torch.int32, device=compare.device)
    calls: dict[str, Any] = {
        OURS: partial(tk.decode_attention, query, keys, values, lengths),
        EAGER: lambda: F.scaled_dot_product_attention(query[:, :, None], keys, values)[:, :, 0],
    }
    if compare.on_gpu:
        calls[OWN_KERNEL] = tk.use_backend("triton")(calls[OURS])
    compare(
        "decode attention", f"cache {tuple(keys.shape)}", calls, dtype, bytes_moved=2 * keys.nbytes
    )
