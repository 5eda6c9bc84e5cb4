"""Attention beside its peers. Shapes are (batch, heads, length, dim)."""

import math
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import ops, reference
from . import gpu_peers
from .inputs import arrays, main_dtype, padding_mask
from .timing import EAGER, NUMPY, OURS, OWN_KERNEL, Timer, with_backward

Shape = tuple[int, int, int, int]
attention = ops.scaled_dot_product_attention


def inputs(
    timer: Timer, shape: Shape, dtype: torch.dtype, grad: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    """A GPU gets eight times the batch, to fill it."""
    batch = shape[0] * (8 if timer.on_gpu else 1)
    draw = partial(timer.randn, batch, *shape[1:], dtype=dtype, grad=grad)
    return draw(), draw(), draw()


def forward_flops(query: Tensor) -> int:
    return 4 * query.numel() * query.size(2)


def forward(timer: Timer, shape: Shape, dtype: torch.dtype) -> None:
    qkv = inputs(timer, shape, dtype)
    calls: dict[str, Any] = {OURS: partial(attention, *qkv)}
    calls |= {
        name: partial(f, *qkv)
        for name, f in timer.torch_forms(F.scaled_dot_product_attention).items()
    }
    if timer.on_gpu and timer.other_libraries:
        calls[OWN_KERNEL] = ops.use_backend("triton")(calls[OURS])
        calls["FlexAttention"] = gpu_peers.flex(*qkv) if timer.compiles else None
        calls["flash-attn"] = gpu_peers.flash(*qkv)
    if timer.with_numpy and dtype == main_dtype(timer.device) and shape[2] <= 1024:
        query, key, value = arrays(*qkv)
        calls[NUMPY] = partial(reference.attention, query, key, value, shape[3] ** -0.5)
    calls = {name: call for name, call in calls.items() if call}
    work: dict[str, Any] = {"flops": forward_flops(qkv[0]), "bytes_moved": 4 * qkv[0].nbytes}
    timer(str(tuple(qkv[0].shape)), calls, dtype, notes=gpu_peers.sdpa_choice(*qkv), **work)


def training(timer: Timer, shape: Shape, with_torch: bool = True) -> None:
    """Causal, with dropout 0.1, and half of all keys padded."""
    dtype, length = main_dtype(timer.device), shape[2]
    qkv = inputs(timer, shape, dtype, grad=True)
    batch = qkv[0].size(0)
    lengths = ((torch.arange(batch, device=timer.device) + 0.5) / batch * length).ceil()
    padding = padding_mask(lengths, length)
    forms: dict[str, Any] = {
        OURS: lambda p: attention(*qkv, dropout_p=p, is_causal=True, key_padding_mask=padding)
    }
    notes = {}
    if with_torch:
        mask = padding.new_ones(length, length).tril() & ~padding[:, None, None]
        functions = timer.torch_forms(F.scaled_dot_product_attention)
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
    if timer.on_gpu and timer.other_libraries and (flash := gpu_peers.flash(*qkv, padding, 0.1)):
        calls["flash-attn, real queries only"] = with_backward(flash, qkv)
    visible = (lengths * length - lengths * (lengths - 1) / 2).sum().item()
    flops = 14 * visible * shape[1] * shape[3]  # two products forward, and five backward
    timer(str(tuple(qkv[0].shape)), calls, dtype, flops=flops, checked=checked, notes=notes)


def with_weights(timer: Timer, shape: Shape) -> None:
    def plain(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        weights = (query / math.sqrt(shape[3]) @ key.mT).softmax(-1)
        return weights @ value, weights

    dtype = main_dtype(timer.device)
    qkv = inputs(timer, shape, dtype)
    calls: dict[str, Any] = {OURS: partial(attention, *qkv, need_weights=True)}
    calls |= {name: partial(f, *qkv) for name, f in timer.torch_forms(plain).items()}
    timer(
        str(tuple(qkv[0].shape)),
        calls,
        dtype,
        flops=forward_flops(qkv[0]),
    )


def decode(timer: Timer, shape: Shape) -> None:
    dtype = main_dtype(timer.device)
    _, keys, values = inputs(timer, shape, dtype)
    query = timer.randn(*keys.shape[:2], shape[3], dtype=dtype)
    lengths = torch.full(keys.shape[:1], shape[2], dtype=torch.int32, device=timer.device)
    calls: dict[str, Any] = {
        OURS: partial(ops.decode_attention, query, keys, values, lengths),
        EAGER: lambda: F.scaled_dot_product_attention(query[:, :, None], keys, values)[:, :, 0],
    }
    if timer.on_gpu and timer.other_libraries:
        calls[OWN_KERNEL] = ops.use_backend("triton")(calls[OURS])
    timer(f"cache {tuple(keys.shape)}", calls, dtype, bytes_moved=2 * keys.nbytes)
