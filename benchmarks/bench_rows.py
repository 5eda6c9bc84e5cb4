"""The row kernels: softmax, the norms and the losses. Shapes are (rows, width)."""

import math
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import transformer_kernels as tk
from transformer_kernels import reference

from .harness import gpu_peers
from .harness.cases import arrays, main_dtype, padding_mask, sizes
from .harness.comparison import EAGER, NUMPY, OURS, Comparison, with_backward

Shape = tuple[int, int]


def matrix(compare: Comparison, shape: Shape, grad: bool = False) -> Tensor:
    """A GPU gets sixteen times the rows, to get past its cache."""
    rows = shape[0] * (16 if compare.on_gpu else 1)
    return compare.randn(rows, shape[1], dtype=main_dtype(compare.device), grad=grad)


def affine(compare: Comparison, x: Tensor) -> list[Tensor]:
    return [compare.randn(x.size(1), dtype=x.dtype, grad=x.requires_grad) for _ in range(2)]


def masked_softmax(compare: Comparison, group: str, shape: Shape) -> None:
    def plain(x: Tensor, mask: Tensor) -> Tensor:
        return torch.where(mask, x * 0.125, -math.inf).softmax(-1)

    x = matrix(compare, shape).view(32, -1, shape[1])
    lengths = torch.randint(shape[1] // 2, shape[1] + 1, (32,), device=compare.device)
    mask = ~padding_mask(lengths, shape[1])[:, None]
    calls: dict[str, Any] = {OURS: partial(tk.softmax, x, mask=mask, scale=0.125)}
    calls |= {name: partial(f, x, mask) for name, f in compare.torch_forms(plain).items()}
    if not compare.on_gpu:
        calls[NUMPY] = partial(reference.softmax, *arrays(x, mask), 0.125)
    compare(
        group,
        f"masked softmax {tuple(x.flatten(0, 1).shape)}",
        calls,
        x.dtype,
        bytes_moved=2 * x.nbytes,
    )


@sizes("shape", [(3200, 512)], [(25_600, 100), (1024, 4096)])
def bench_masked_softmax(compare: Comparison, shape: Shape) -> None:
    masked_softmax(compare, "scaled, masked softmax", shape)


def plain_op(compare: Comparison, group: str, op: str, shape: Shape, backward: bool) -> None:
    x = matrix(compare, shape, backward)
    leaves = [x] if op == "softmax" else [x, *affine(compare, x)]
    args = (x, -1) if op == "softmax" else (x, shape[1:], *leaves[1:])
    forms = {OURS: getattr(tk, op)} | compare.torch_forms(getattr(F, op))
    calls: dict[str, Any] = {name: partial(f, *args) for name, f in forms.items()}
    if compare.on_gpu and (liger := gpu_peers.optional("liger_kernel.transformers.functional")):
        calls["Liger"] = partial(
            getattr(liger, f"liger_{op}"), *leaves, *[1e-5] * (op != "softmax")
        )
    if backward:
        calls = {name: with_backward(call, leaves) for name, call in calls.items()}
    elif not compare.on_gpu:
        calls[NUMPY] = partial(getattr(reference, op), *arrays(*leaves))
    case = f"{op} {tuple(x.shape)}{' + backward' * backward}"
    compare(group, case, calls, x.dtype, bytes_moved=(5 if backward else 2) * x.nbytes)


@sizes(
    "op, shape, backward",
    [(op, (3200, 512), backward) for op in ("softmax", "layer_norm") for backward in (False, True)],
    [
        (op, shape, backward)
        for op in ("softmax", "layer_norm")
        for shape in ((12_800, 128), (256, 65_536))
        for backward in (False, True)
    ],
)
def bench_plain(compare: Comparison, op: str, shape: Shape, backward: bool) -> None:
    plain_op(compare, "plain softmax and layer norm", op, shape, backward)


def add_layer_norm(compare: Comparison, group: str, shape: Shape) -> None:
    def ours(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, p: float) -> Tensor:
        return tk.add_layer_norm(x, residual, weight, bias, dropout_p=p)

    def plain(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, p: float) -> Tensor:
        return F.layer_norm(F.dropout(x, p) + residual, shape[1:], weight, bias)

    x = matrix(compare, shape, grad=True)
    leaves = [x, matrix(compare, shape, grad=True), *affine(compare, x)]
    forms = {OURS: ours} | compare.torch_forms(plain)
    calls = {name: with_backward(partial(f, *leaves, 0.1), leaves) for name, f in forms.items()}
    checked = {
        name: with_backward(partial(forms[name], *leaves, 0.0), leaves) for name in (OURS, EAGER)
    }
    case = f"add_layer_norm {tuple(x.shape)} + backward"
    compare(group, case, calls, x.dtype, bytes_moved=8 * x.nbytes, checked=checked)


@sizes("shape", [(3200, 512)], [(2432, 128), (1024, 4096)])
def bench_add_layer_norm(compare: Comparison, shape: Shape) -> None:
    add_layer_norm(compare, "dropout + residual + layer norm", shape)


@sizes("rows, width, classes", [(2432, 128, 8500)], [(2048, 512, 10_000), (1024, 256, 50_000)])
def bench_fused_loss(compare: Comparison, rows: int, width: int, classes: int) -> None:
    def plain(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
        return F.cross_entropy(F.linear(x, weight), target, label_smoothing=0.1)

    x = matrix(compare, (rows // (4 if compare.on_gpu else 1), width), grad=True)
    weight = (compare.randn(classes, width, dtype=x.dtype) / width**0.5).requires_grad_()
    target = torch.randint(classes, x.shape[:1], device=compare.device)
    forms = {OURS: partial(tk.linear_cross_entropy, label_smoothing=0.1)} | compare.torch_forms(
        plain
    )
    if compare.on_gpu and (liger := gpu_peers.optional("liger_kernel.transformers.functional")):
        forms["Liger"] = partial(liger.liger_fused_linear_cross_entropy, label_smoothing=0.1)
    calls = {
        name: with_backward(partial(f, x, weight, target), (x, weight)) for name, f in forms.items()
    }
    case = f"{x.size(0)} x {width} x {classes} + backward"
    compare(
        "projection + smoothed cross entropy", case, calls, x.dtype, flops=6 * x.numel() * classes
    )
