"""The row kernels beside their peers. Shapes are (rows, width)."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import ops, reference
from . import gpu_peers
from .inputs import arrays, main_dtype, padding_mask
from .timing import EAGER, NUMPY, OURS, Call, Timer, with_backward

Shape = tuple[int, int]
Form = Callable[..., Any]
_EPS, _HEAD_SIZE, _QUERY_HEADS_A_KEY, _SEQUENCES = 1e-6, 128, 4, 2


def matrix(timer: Timer, shape: Shape, grad: bool = False) -> Tensor:
    """A GPU gets sixteen times the rows, to get past its cache."""
    rows = shape[0] * (16 if timer.on_gpu else 1)
    return timer.randn(rows, shape[1], dtype=main_dtype(timer.device), grad=grad)


def affine(timer: Timer, x: Tensor) -> list[Tensor]:
    return [timer.randn(x.size(1), dtype=x.dtype, grad=x.requires_grad) for _ in range(2)]


def masked_softmax(timer: Timer, shape: Shape) -> None:
    def plain(x: Tensor, mask: Tensor) -> Tensor:
        return torch.where(mask, x * 0.125, -math.inf).softmax(-1)

    x = matrix(timer, shape).view(32, -1, shape[1])
    lengths = torch.randint(shape[1] // 2, shape[1] + 1, (32,), device=timer.device)
    mask = ~padding_mask(lengths, shape[1])[:, None]
    calls: dict[str, Any] = {OURS: partial(ops.softmax, x, mask=mask, scale=0.125)}
    calls |= {name: partial(f, x, mask) for name, f in timer.torch_forms(plain).items()}
    if timer.with_numpy:
        calls[NUMPY] = partial(reference.softmax, arrays(x)[0], arrays(mask)[0], 0.125)
    timer(
        f"masked softmax {tuple(x.flatten(0, 1).shape)}",
        calls,
        x.dtype,
        bytes_moved=2 * x.nbytes,
    )


def plain_op(timer: Timer, op: str, shape: Shape, backward: bool) -> None:
    x = matrix(timer, shape, backward)
    leaves = [x] if op == "softmax" else [x, *affine(timer, x)]
    args = (x, -1) if op == "softmax" else (x, shape[1:], *leaves[1:])
    forms: dict[str, Any] = {OURS: getattr(ops, op)} | timer.torch_forms(getattr(F, op))
    calls: dict[str, Any] = {name: partial(f, *args) for name, f in forms.items()}
    if liger := gpu_peers.liger(timer):
        calls["Liger"] = partial(
            getattr(liger, f"liger_{op}"), *leaves, *[1e-5] * (op != "softmax")
        )
    if backward:
        calls = {name: with_backward(call, leaves) for name, call in calls.items()}
    elif timer.with_numpy:
        calls[NUMPY] = partial(getattr(reference, op), *arrays(*leaves))
    case = f"{op} {tuple(x.shape)}{' + backward' * backward}"
    timer(case, calls, x.dtype, bytes_moved=(5 if backward else 2) * x.nbytes)


def add_layer_norm(timer: Timer, shape: Shape) -> None:
    def ours(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, p: float) -> Tensor:
        return ops.add_layer_norm(x, residual, weight, bias, dropout_p=p)

    def plain(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, p: float) -> Tensor:
        return F.layer_norm(F.dropout(x, p) + residual, shape[1:], weight, bias)

    x = matrix(timer, shape, grad=True)
    leaves = [x, matrix(timer, shape, grad=True), *affine(timer, x)]
    forms: dict[str, Form] = {OURS: ours, **timer.torch_forms(plain)}
    calls = {name: with_backward(partial(f, *leaves, 0.1), leaves) for name, f in forms.items()}
    checked = {
        name: with_backward(partial(forms[name], *leaves, 0.0), leaves) for name in (OURS, EAGER)
    }
    case = f"add_layer_norm {tuple(x.shape)} + backward"
    timer(case, calls, x.dtype, bytes_moved=8 * x.nbytes, checked=checked)


def fused_loss(timer: Timer, rows: int, width: int, classes: int) -> None:
    def plain(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
        return F.cross_entropy(F.linear(x, weight), target, label_smoothing=0.1)

    x = matrix(timer, (rows // (4 if timer.on_gpu else 1), width), grad=True)
    weight = (timer.randn(classes, width, dtype=x.dtype) / width**0.5).requires_grad_()
    target = torch.randint(classes, x.shape[:1], device=timer.device)
    forms: dict[str, Any] = {OURS: partial(ops.linear_cross_entropy, label_smoothing=0.1)}
    forms |= timer.torch_forms(plain)
    if liger := gpu_peers.liger(timer):
        forms["Liger"] = partial(liger.liger_fused_linear_cross_entropy, label_smoothing=0.1)
    calls = {
        name: with_backward(partial(f, x, weight, target), (x, weight)) for name, f in forms.items()
    }
    case = f"{x.size(0)} x {width} x {classes} + backward"
    timer(case, calls, x.dtype, flops=6 * x.numel() * classes)


def _decoder_rows(
    timer: Timer,
    case: str,
    inputs: list[Tensor],
    bytes_moved: int,
    ours: Form,
    plain: Form,
    with_liger: Form,
) -> None:
    """`with_liger` takes Liger's module of functions, and then the inputs."""
    forms: dict[str, Form] = {OURS: ours, **timer.torch_forms(plain)}
    if liger := gpu_peers.liger(timer):
        forms["Liger"] = partial(with_liger, liger)

    def calls() -> dict[str, Call]:
        """Each has its own inputs, and so has the check, since Liger writes to them."""
        leaves = {name: [x.clone().requires_grad_() for x in inputs] for name in forms}
        return {n: with_backward(partial(forms[n], *leaves[n]), leaves[n]) for n in forms}

    timer(
        f"{case} {tuple(inputs[0].shape)} + backward",
        calls(),
        inputs[0].dtype,
        bytes_moved=bytes_moved,
        checked=calls(),
    )


def rotary(timer: Timer, shape: Shape) -> None:
    widths = shape[1], shape[1] // _QUERY_HEADS_A_KEY
    pair = [
        matrix(timer, (shape[0], width)).view(_SEQUENCES, -1, width // _HEAD_SIZE, _HEAD_SIZE)
        for width in widths
    ]
    angles = timer.randn(1, pair[0].size(1), _HEAD_SIZE // 2, dtype=pair[0].dtype).repeat(1, 1, 2)
    cos, sin = angles.cos(), angles.sin()

    def by_tokens(rotary: Form, query: Tensor, key: Tensor) -> list[Tensor]:
        """In a model, the heads and their gradients lie token by token."""
        turned = rotary(query.transpose(1, 2), key.transpose(1, 2), cos, sin)
        return [x.transpose(1, 2) for x in turned]

    def plain(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> list[Tensor]:
        halves = [(x, *x.chunk(2, -1)) for x in (query, key)]
        return [x * cos + torch.cat((-second, first), -1) * sin for x, first, second in halves]

    _decoder_rows(
        timer,
        "rotary",
        pair,
        4 * (pair[0].nbytes + pair[1].nbytes + cos.nbytes),
        partial(by_tokens, ops.rotary),
        partial(by_tokens, plain),
        lambda liger, *pair: by_tokens(liger.liger_rope, *pair),
    )


def gated_activation(timer: Timer, activation: str, shape: Shape) -> None:
    inputs = [matrix(timer, shape), matrix(timer, shape)]
    is_silu = activation == "silu"
    _decoder_rows(
        timer,
        f"gated_activation, {activation}",
        inputs,
        8 * inputs[0].nbytes,
        partial(ops.gated_activation, activation=activation),
        lambda gate, up: (F.silu(gate) if is_silu else F.gelu(gate, approximate="tanh")) * up,
        lambda liger, *inputs: (liger.liger_swiglu if is_silu else liger.liger_geglu)(*inputs),
    )


def add_rms_norm(timer: Timer, shape: Shape) -> None:
    def plain(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        total = x + residual
        return F.rms_norm(total, shape[1:], weight, _EPS), total

    x = matrix(timer, shape)
    _decoder_rows(
        timer,
        "add_rms_norm",
        [x, matrix(timer, shape), timer.randn(shape[1], dtype=x.dtype)],
        8 * x.nbytes,
        partial(ops.add_rms_norm, eps=_EPS, return_sum=True),
        plain,
        lambda liger, *inputs: liger.liger_fused_add_rms_norm(*inputs, _EPS, in_place=False),
    )
