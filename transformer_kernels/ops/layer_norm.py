"""Layer norm and RMS norm, with an optional fused dropout and residual."""

import math
from collections.abc import Sequence
from typing import Any, Literal, overload

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backends import kernels
from ..backends import torch as composed
from ..errors import ArgumentError
from . import autocast, checks, layout, routing
from .registration import (
    Outputs,
    backward_needs_torch,
    differentiable_operator,
    needs_grad,
    operator,
    torch_gradients,
    wanted,
)
from .seed import draw_seed


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int] | int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """As `torch.nn.functional.layer_norm`."""
    if routing.is_small(input):
        try:
            return torch.layer_norm(input, normalized_shape, weight, bias, eps)  # type: ignore[arg-type]
        except (RuntimeError, TypeError):
            pass  # the checks below name the argument, and allow more mixtures of dtypes
    if routing.is_nested("layer_norm", input):
        return F.layer_norm(input, _as_tuple(normalized_shape), weight, bias, eps)
    checks.floating("input", input)
    return _normalize(input, normalized_shape, weight, bias, eps, rms=False)


def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int] | int,
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor:
    """As `torch.nn.functional.rms_norm`."""
    if routing.is_nested("rms_norm", input):
        return F.rms_norm(input, _as_tuple(normalized_shape), weight, eps)
    checks.floating("input", input)
    if eps is None:
        eps = torch.finfo(torch.promote_types(input.dtype, torch.float32)).eps
    return _normalize(input, normalized_shape, weight, None, eps, rms=True)


@overload
def add_layer_norm(
    input: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    dropout_p: float = 0.0,
    return_sum: Literal[False] = False,
) -> Tensor: ...


@overload
def add_layer_norm(
    input: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    dropout_p: float = 0.0,
    return_sum: Literal[True],
) -> tuple[Tensor, Tensor]: ...


def add_layer_norm(
    input: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    dropout_p: float = 0.0,
    return_sum: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`layer_norm(dropout(input) + residual)` along the last dimension, in one pass.

    With `return_sum`, returns `(normalised, sum)`: a pre-norm block's next residual.
    """
    checks.floating("input", input)
    checks.floating("residual", residual, input)
    if routing.is_nested("layer_norm", input):
        total = F.dropout(input, dropout_p) + residual
        out = F.layer_norm(total, (total.size(-1),), weight, bias, eps)
        return (out, total) if return_sum else out
    checks.shape("residual", residual, input.shape)
    if input.dim() == 0:
        raise ArgumentError("input must have at least one dimension")
    _check_parameters(input, input.shape[-1:], weight, bias)
    eps, dropout_p = checks.number("eps", eps), checks.probability("dropout_p", dropout_p)
    if dropout_p == 0.0 and routing.is_small(input):
        total = input + residual
        out = layer_norm(total, input.shape[-1:], weight, bias, eps)
    else:
        out, total = _run(input, residual, weight, bias, dropout_p, eps, False, bool(return_sum))
    return (out, total) if return_sum else out


def _check_parameters(
    input: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None
) -> None:
    for name, parameter in (("weight", weight), ("bias", bias)):
        if parameter is not None:
            checks.floating(name, parameter, input)
            checks.shape(name, parameter, shape)


def _as_tuple(shape: Any) -> tuple[Any, ...]:
    return tuple(shape) if isinstance(shape, (tuple, list)) else (shape,)


def _normalize(
    input: Tensor,
    normalized_shape: Sequence[int] | int,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    rms: bool,
) -> Tensor:
    shape = _as_tuple(normalized_shape)
    if not shape or input.shape[-len(shape) :] != shape:
        raise ArgumentError(
            f"normalized_shape {shape} is not the end of input's shape {tuple(input.shape)}"
        )
    _check_parameters(input, shape, weight, bias)
    eps = checks.number("eps", eps)
    if len(shape) == 1:
        return _run(input, None, weight, bias, 0.0, eps, rms, False)[0]
    weight, bias = (None if p is None else p.flatten() for p in (weight, bias))
    out, _ = _run(input.flatten(-len(shape)), None, weight, bias, 0.0, eps, rms, False)
    return out.view(input.shape)


def _run(
    input: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    dropout_p: float,
    eps: float,
    rms: bool,
    return_sum: bool,
) -> tuple[Tensor, Tensor]:
    op = "rms_norm" if rms else "layer_norm"
    dtype = autocast.result_dtype(op, input, _sum_dtype(input, residual))
    backend = routing.choose(op, input, residual, weight, bias)
    seed = draw_seed(dropout_p, input)
    if backend == "torch":
        total = input if residual is None else composed.dropout(input, seed, dropout_p) + residual
        return composed.layer_norm(total, weight, bias, eps, rms, dtype), total
    training = needs_grad(input, residual, weight, bias)
    return _forward(
        backend,
        training,
        input,
        residual,
        weight,
        bias,
        seed,
        dropout_p,
        eps,
        rms,
        return_sum,
        dtype,
    )[:2]


def _sum_dtype(input: Tensor, residual: Tensor | None) -> torch.dtype:
    if residual is None or residual.dtype == input.dtype:
        return input.dtype
    return torch.promote_types(input.dtype, residual.dtype)


def _layer_norm_forward(
    backend: str,
    training: bool,
    input: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    seed: Tensor | None,
    dropout_p: float,
    eps: float,
    rms: bool,
    return_sum: bool,
    dtype: torch.dtype,
) -> Outputs:
    out, total, stats = layout.empty(input, dtype), None, None
    if residual is not None and (training or return_sum):
        total = layout.empty(input, _sum_dtype(input, residual))
    if training:
        stats = input.new_empty((math.prod(input.shape[:-1]), 2), dtype=torch.float32)
    if backend and out.numel():
        kernels(backend).layer_norm_forward(
            out,
            total,
            stats,
            input.contiguous(),
            layout.contiguous(residual),
            layout.contiguous(weight),
            layout.contiguous(bias),
            seed,
            dropout_p,
            eps,
            rms,
        )
    return out, total, stats


def _layer_norm_backward(
    backend: str,
    grad_out: Tensor,
    grad_total: Tensor | None,
    total: Tensor,
    stats: Tensor,
    weight: Tensor | None,
    seed: Tensor | None,
    dropout_p: float,
    rms: bool,
    input_dtype: torch.dtype,
    residual_dtype: torch.dtype | None,
    weight_dtype: torch.dtype | None,
    bias_dtype: torch.dtype | None,
) -> Outputs:
    """A gradient is computed if its dtype is given."""
    grad_input = layout.empty(total, input_dtype)
    grad_residual = layout.empty(total, residual_dtype) if residual_dtype else None
    new = total.new_empty if total.numel() else total.new_zeros
    grad_weight = new(total.shape[-1:], dtype=weight_dtype) if weight_dtype else None
    grad_bias = new(total.shape[-1:], dtype=bias_dtype) if bias_dtype else None
    if backend and total.numel():
        kernels(backend).layer_norm_backward(
            grad_input,
            grad_residual,
            grad_weight,
            grad_bias,
            grad_out.contiguous(),
            layout.contiguous(grad_total),
            total.contiguous(),
            stats.contiguous(),
            layout.contiguous(weight),
            seed,
            dropout_p,
            rms,
        )
    return grad_input, grad_residual, grad_weight, grad_bias


def _save(ctx: Any, args: tuple[Any, ...], outputs: Any) -> None:
    input, _, weight, bias, seed, ctx.dropout_p, ctx.eps, ctx.rms, _, ctx.dtype = args
    _, total, stats = outputs
    ctx.dtypes = [None if tensor is None else tensor.dtype for tensor in args[:4]]
    ctx.mark_non_differentiable(stats)
    ctx.save_for_backward(input if total is None else total, stats, weight, bias, seed)


def _gradients(ctx: Any, grad_out: Tensor | None, grad_total: Tensor | None, _: None) -> Outputs:
    total, stats, weight, bias, seed = ctx.saved_tensors
    wants = wanted(ctx)
    if grad_out is None:
        grad_out = torch.zeros_like(total, dtype=ctx.dtype)
    if backward_needs_torch(grad_out, grad_total):
        grad_sum, grad_weight, grad_bias = torch_gradients(
            lambda x, w, b: (composed.layer_norm(x, w, b, ctx.eps, ctx.rms, ctx.dtype), x),
            (total, weight, bias),
            (grad_out, grad_total),
        )
        grad_input = None if grad_sum is None else composed.dropout(grad_sum, seed, ctx.dropout_p)
        return grad_input, grad_sum if wants[1] else None, grad_weight, grad_bias
    input_dtype, *dtypes = ctx.dtypes
    dtypes = [dtype if want else None for dtype, want in zip(dtypes, wants[1:4], strict=True)]
    shares_gradient = seed is None and dtypes[0] == input_dtype
    if shares_gradient:
        dtypes[0] = None
    saved = (total, stats, weight, seed, ctx.dropout_p, ctx.rms)
    grads = _backward(ctx.backend, grad_out, grad_total, *saved, input_dtype, *dtypes)
    return (grads[0], grads[0], *grads[2:]) if shares_gradient else grads


_forward = differentiable_operator(_layer_norm_forward, _save, _gradients)
_backward = operator(_layer_norm_backward)
