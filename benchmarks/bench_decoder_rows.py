"""The row kernels of a Llama-like layer, forward and backward. Shapes are (tokens, width)."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import transformer_kernels as tk

from .bench_rows import Shape, matrix
from .harness import gpu_peers
from .harness.cases import sizes
from .harness.comparison import OURS, Call, Comparison, with_backward

Form = Callable[..., Any]
_EPS, _HEAD_SIZE, _QUERY_HEADS_A_KEY, _SEQUENCES = 1e-6, 128, 4, 2


def run(
    compare: Comparison,
    case: str,
    inputs: list[Tensor],
    bytes_moved: int,
    ours: Form,
    plain: Form,
    with_liger: Form,
) -> None:
    """`with_liger` takes Liger's module of functions, and then the inputs."""
    forms = {OURS: ours} | compare.torch_forms(plain)
    if compare.on_gpu and (liger := gpu_peers.optional("liger_kernel.transformers.functional")):
        forms["Liger"] = partial(with_liger, liger)

    def calls() -> dict[str, Call]:
        """Each has its own inputs, and so has the check, since Liger writes to them."""
        leaves = {name: [x.clone().requires_grad_() for x in inputs] for name in forms}
        return {n: with_backward(partial(forms[n], *leaves[n]), leaves[n]) for n in forms}

    compare(
        "rotary, gated activation and residual + RMS norm",
        f"{case} {tuple(inputs[0].shape)} + backward",
        calls(),
        inputs[0].dtype,
        bytes_moved=bytes_moved,
        checked=calls(),
    )


@sizes("shape", [(1024, 2048)], [(512, 4096)])
def bench_rotary(compare: Comparison, shape: Shape) -> None:
    widths = shape[1], shape[1] // _QUERY_HEADS_A_KEY
    pair = [
        matrix(compare, (shape[0], width)).view(_SEQUENCES, -1, width // _HEAD_SIZE, _HEAD_SIZE)
        for width in widths
    ]
    angles = compare.randn(1, pair[0].size(1), _HEAD_SIZE // 2, dtype=pair[0].dtype).repeat(1, 1, 2)
    cos, sin = angles.cos(), angles.sin()

    def by_tokens(rotary: Form, query: Tensor, key: Tensor) -> list[Tensor]:
        """In a model, the heads and their gradients lie token by token."""
        turned = rotary(query.transpose(1, 2), key.transpose(1, 2), cos, sin)
        return [x.transpose(1, 2) for x in turned]

    def plain(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> list[Tensor]:
        halves = [(x, *x.chunk(2, -1)) for x in (query, key)]
        return [x * cos + torch.cat((-second, first), -1) * sin for x, first, second in halves]

    run(
        compare,
        "rotary",
        pair,
        4 * (pair[0].nbytes + pair[1].nbytes + cos.nbytes),
        partial(by_tokens, tk.rotary),
        partial(by_tokens, plain),
        lambda liger, *pair: by_tokens(liger.liger_rope, *pair),
    )


@sizes("activation, shape", [("silu", (512, 5632))], [("gelu_tanh", (512, 9216))])
def bench_gated_activation(compare: Comparison, activation: str, shape: Shape) -> None:
    inputs = [matrix(compare, shape), matrix(compare, shape)]
    is_silu = activation == "silu"
    run(
        compare,
        f"gated_activation, {activation}",
        inputs,
        8 * inputs[0].nbytes,
        partial(tk.gated_activation, activation=activation),
        lambda gate, up: (F.silu(gate) if is_silu else F.gelu(gate, approximate="tanh")) * up,
        lambda liger, *inputs: (liger.liger_swiglu if is_silu else liger.liger_geglu)(*inputs),
    )


@sizes("shape", [(1024, 2048)], [(3200, 576), (512, 4096)])
def bench_add_rms_norm(compare: Comparison, shape: Shape) -> None:
    def plain(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        total = x + residual
        return F.rms_norm(total, shape[1:], weight, _EPS), total

    x = matrix(compare, shape)
    run(
        compare,
        "add_rms_norm",
        [x, matrix(compare, shape), compare.randn(shape[1], dtype=x.dtype)],
        8 * x.nbytes,
        partial(tk.add_rms_norm, eps=_EPS, return_sum=True),
        plain,
        lambda liger, *inputs: liger.liger_fused_add_rms_norm(*inputs, _EPS, in_place=False),
    )
