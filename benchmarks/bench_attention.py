"""Attention. Shapes are (batch, heads, length, dim)."""

import math
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import transformer_kernels as tk
from transformer_kernels.bench import attention_cases as cases
from transformer_kernels.bench import gpu_peers
from transformer_kernels.bench.attention_cases import Shape, attention, forward_flops, inputs
from transformer_kernels.bench.inputs import BF16, F32, main_dtype
from transformer_kernels.bench.timing import EAGER, OURS, with_backward

from .harness.cases import heading, sizes
from .harness.comparison import Comparison


@heading("attention, forward")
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
    cases.forward(compare, shape, dtype)


@heading("attention training: causal, padded, dropout")
@sizes("shape", [(32, 8, 100, 64)], [(4, 8, 512, 64), (1, 2, 4096, 64)])
def bench_training(compare: Comparison, shape: Shape) -> None:
    cases.training(compare, shape)


@heading("attention training: memory by length")
@sizes("length", [], [4096, 40_960])
def bench_memory_by_length(compare: Comparison, length: int) -> None:
    cases.training(compare, (1, 1, length, 64), with_torch=False)


@heading("attention returning weights")
@sizes("shape", [(32, 8, 100, 64)], [(64, 8, 38, 16), (2, 8, 1024, 64)])
def bench_weights(compare: Comparison, shape: Shape) -> None:
    cases.with_weights(compare, shape)


@heading("attention training: learned bias")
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
    compare(str(tuple(leaves[0].shape)), calls, dtype, flops=flops)


@heading("attention training: soft cap, ALiBi, sinks")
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
    compare(case, calls, dtype, flops=flops)


@heading("decode attention")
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
    compare(case, calls, dtype, **work)


@heading("decode attention")
@sizes("shape", [(8, 8, 2048, 64)], [(1, 8, 32_768, 128), (32, 8, 60, 64)])
def bench_decode(compare: Comparison, shape: Shape) -> None:
    cases.decode(compare, shape)
