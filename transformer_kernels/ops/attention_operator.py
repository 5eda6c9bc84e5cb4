"""Runs a checked `Attention` call on a back end, under autograd."""

from typing import Any

import torch
from torch import Tensor

from ..backends import kernels, torch_fused
from ..backends import torch as composed
from ..backends.interface import ATTENTION_STATS, MAX_HEAD_SIZE, Attention
from . import autocast, layout, routing
from .registration import (
    Outputs,
    backward_needs_torch,
    differentiable_operator,
    needs_grad,
    operator,
    torch_gradients,
    wanted,
)

_TENSOR_FIELDS = Attention._fields.index("max_queries")


def head_size_obstacle(key: Tensor, value: Tensor) -> str | None:
    if 0 < key.size(-1) <= MAX_HEAD_SIZE and 0 < value.size(-1) <= MAX_HEAD_SIZE:
        return None
    return f"the kernels take head sizes from 1 to {MAX_HEAD_SIZE}"


def run_attention(call: Attention, need_weights: bool) -> tuple[Tensor, Tensor | None]:
    obstacle = head_size_obstacle(call.key, call.value)
    tensors: Any = call[:_TENSOR_FIELDS]
    backend = routing.choose("attention", *tensors, obstacle=obstacle)
    training = needs_grad(*call[:4])
    if training:
        call = call._replace(mask=_own_copy(call.mask), key_padding=_own_copy(call.key_padding))
    if backend == "torch":
        with autocast.disabled(call.query):
            return composed.attention(call) if need_weights else (on_torch(call), None)
    return _forward(backend, training, need_weights, *call)[:2]


def on_torch(call: Attention) -> Tensor:
    """The output, from torch's fused kernels wherever they give our result."""
    out = torch_fused.attention(call)
    if out is None:
        return composed.attention(call)[0]
    if out.requires_grad and not call.dropout_p and composed.is_eager(out):
        return _TwiceDifferentiable.apply(out, *call)
    return out


class _TwiceDifferentiable(torch.autograd.Function):
    """Passes on the output of a fused kernel of torch's, which has no second derivative."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, *fields: Any) -> Tensor:
        ctx.options = fields[_TENSOR_FIELDS:]
        ctx.save_for_backward(*fields[:_TENSOR_FIELDS])
        return out.detach()

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> Outputs:
        unused = (None,) * len(Attention._fields)
        if not torch.is_grad_enabled():
            return grad_out, *unused
        grads = _composed_gradients((*ctx.saved_tensors, *ctx.options), grad_out, None)
        return None, *grads, *unused[len(grads) :]


def _composed_gradients(fields: tuple[Any, ...], *grads: Tensor | None) -> Outputs:
    return torch_gradients(
        lambda *inputs: composed.attention(Attention._make((*inputs, *fields[4:]))),
        fields[:4],
        grads,
    )


def _own_copy(mask: Tensor | None) -> Tensor | None:
    """Torch saves a bool mask as a new float one, so its callers may refill it before backward."""
    return layout.copy(mask) if mask is not None and mask.dtype == torch.bool else mask


def _for_kernels(fields: tuple[Any, ...]) -> Attention:
    query, key, value, mask, key_padding, cu_seqlens_q, cu_seqlens_k = fields[:7]
    return Attention(
        layout.unit_stride(query),
        layout.unit_stride(key),
        layout.unit_stride(value),
        None if mask is None else layout.unit_stride(mask),
        layout.contiguous(key_padding),
        layout.contiguous(cu_seqlens_q),
        layout.contiguous(cu_seqlens_k),
        *fields[7:],
    )


def _attention_forward(backend: str, training: bool, need_weights: bool, *fields: Any) -> Outputs:
    query, key, value = fields[:3]
    batch, heads, queries, _ = query.shape
    out = layout.empty_heads(query, value.size(3))
    weights = query.new_empty((batch, heads, queries, key.size(2))) if need_weights else None
    shape = (batch, heads, ATTENTION_STATS, queries)
    stats = query.new_empty(shape, dtype=torch.float32) if training else None
    if backend and out.numel():
        kernels(backend).attention_forward(out, stats, weights, _for_kernels(fields))
    return out, weights, stats


def _attention_backward(
    backend: str,
    grad_out: Tensor,
    grad_weights: Tensor | None,
    out: Tensor,
    weights: Tensor | None,
    stats: Tensor,
    wants_mask: bool,
    *fields: Any,
) -> Outputs:
    grad_query, grad_key, grad_value = (layout.empty_heads(t, t.size(3)) for t in fields[:3])
    grad_mask = out.new_zeros(fields[3].shape, dtype=torch.float32) if wants_mask else None
    if backend and out.numel():
        kernels(backend).attention_backward(
            grad_query,
            grad_key,
            grad_value,
            grad_mask,
            layout.unit_stride(grad_out),
            layout.contiguous(grad_weights),
            layout.unit_stride(out),
            stats.contiguous(),
            layout.contiguous(weights),
            _for_kernels(fields),
        )
    elif backend:
        grad_key.zero_()
        grad_value.zero_()
    return grad_query, grad_key, grad_value, grad_mask


def _save(ctx: Any, args: tuple[Any, ...], outputs: Any) -> None:
    fields = args[1:]
    ctx.options = fields[_TENSOR_FIELDS:]
    ctx.mark_non_differentiable(outputs[2])
    ctx.save_for_backward(*outputs, *fields[:_TENSOR_FIELDS])


def _gradients(ctx: Any, grad_out: Tensor | None, grad_weights: Tensor | None, _: None) -> Outputs:
    out, weights, stats, *tensors = ctx.saved_tensors
    fields = (*tensors, *ctx.options)
    if backward_needs_torch(grad_out, grad_weights):
        grads = _composed_gradients(fields, grad_out, grad_weights)
    else:
        grad_out = torch.zeros_like(out) if grad_out is None else grad_out
        weights = None if grad_weights is None else weights
        wants_mask = wanted(ctx)[4]
        grads = _backward(
            ctx.backend, grad_out, grad_weights, out, weights, stats, wants_mask, *fields
        )
    return (None, *grads)


_forward = differentiable_operator(_attention_forward, _save, _gradients, Attention)
_backward = operator(_attention_backward, Attention)
