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
    Gradients,
    backward_needs_torch,
    differentiable_operator,
    has_data,
    operator,
    torch_gradients,
)
from .seed import draw_seed
from .signature import once_per_signature


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int] | int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """As `torch.nn.functional.layer_norm`."""
    return _normalize(input, normalized_shape, weight, bias, eps, rms=False)


def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int] | int,
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor:
    """As `torch.nn.functional.rms_norm`."""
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
    out, total = _add_and_normalize(
        input, residual, weight, bias, eps, False, dropout_p, return_sum
    )
    return (out, total) if return_sum else out


@overload
def add_rms_norm(
    input: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    dropout_p: float = 0.0,
    return_sum: Literal[False] = False,
) -> Tensor: ...


@overload
def add_rms_norm(
    input: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    dropout_p: float = 0.0,
    return_sum: Literal[True],
) -> tuple[Tensor, Tensor]: ...


def add_rms_norm(
    input: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    dropout_p: float = 0.0,
    return_sum: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`rms_norm(dropout(input) + residual)` along the last dimension, in one pass.

    With `return_sum`, returns `(normalised, sum)`: a pre-norm block's next residual.
    """
    out, total = _add_and_normalize(input, residual, weight, None, eps, True, dropout_p, return_sum)
    return (out, total) if return_sum else out


def rms_norm_to(
    dtype: torch.dtype, input: Tensor, weight: Tensor, eps: float, weight_offset: float = 0.0
) -> Tensor:
    """RMS norm along the last dimension as hand-written modules have it, whatever autocast says.

    Llama's gives the dtype that `input` and `weight` promote to, and T5's gives that of a 16-bit
    `weight`. Gemma's gives `input`'s, and scales by `1 + weight`, which it adds in float32.
    """
    if weight_offset:
        weight = weight.to(torch.promote_types(weight.dtype, torch.float32)) + weight_offset
    return _normalize(input, (input.size(-1),), weight, None, eps, True, dtype)


def _add_and_normalize(
    input: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float | None,
    rms: bool,
    dropout_p: float,
    return_sum: bool,
) -> tuple[Tensor, Any]:
    """The output, and the sum, which may be None unless it was asked for."""
    dropout_p = checks.probability("dropout_p", dropout_p)
    if residual is None:
        raise TypeError("residual must be a tensor, not None")
    route, dtype, suits_torch = _plan((input, residual, weight, bias), rms, dropout_p != 0.0, None)
    eps = _default_eps(dtype) if eps is None and rms else checks.number("eps", eps)  # type: ignore[arg-type]
    if input.is_nested:
        total = F.dropout(input, dropout_p) + residual
        return _normalize(total, (total.size(-1),), weight, bias, eps, rms), total
    shape = input.shape
    checks.shape("residual", residual, shape)
    if not shape:
        raise ArgumentError("input must have at least one dimension")
    _check_parameters((shape[-1],), weight, bias)
    backend, seed = route.at(input.numel()), draw_seed(dropout_p, input)
    if backend != "torch":
        tensors = (input, residual, weight, bias, seed)
        options = (dropout_p, eps, rms, bool(return_sum), dtype)
        return _forward(backend, route.training, *tensors, *options)[:2]
    total = composed.dropout(input, seed, dropout_p) + residual
    if suits_torch:
        return torch.layer_norm(total, (shape[-1],), weight, bias, eps), total
    return composed.layer_norm(total, weight, bias, eps, rms, dtype), total


def _default_eps(dtype: torch.dtype) -> float:
    return torch.finfo(torch.promote_types(dtype, torch.float32)).eps


def _normalize(
    input: Tensor,
    normalized_shape: Sequence[int] | int,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float | None,
    rms: bool,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    route, dtype, suits_torch = _plan((input, None, weight, bias), rms, False, out_dtype)
    eps = _default_eps(dtype) if eps is None and rms else checks.number("eps", eps)  # type: ignore[arg-type]
    shape: Any = normalized_shape
    if not isinstance(shape, tuple):
        shape = tuple(shape) if isinstance(shape, list) else (shape,)
    if input.is_nested:
        if rms:
            return F.rms_norm(input, shape, weight, eps).to(dtype)
        return F.layer_norm(input, shape, weight, bias, eps)
    sizes, count = input.shape, len(shape)
    if not (sizes and (sizes[-1] == shape[0] if count == 1 else count and sizes[-count:] == shape)):
        raise ArgumentError(
            f"normalized_shape {tuple(shape)} is not the end of input's shape {tuple(sizes)}"
        )
    _check_parameters(shape, weight, bias)
    backend = route.at(input.numel())
    if backend == "torch" and suits_torch:
        return torch.layer_norm(input, shape, weight, bias, eps)
    if count > 1:
        input = input.flatten(-count)
        weight, bias = (None if p is None else p.flatten() for p in (weight, bias))
    if backend == "torch":
        out = composed.layer_norm(input, weight, bias, eps, rms, dtype)
    else:
        out, _, _ = _forward(
            backend, route.training, input, None, weight, bias, None, 0.0, eps, rms, False, dtype
        )
    return out.view(sizes) if count > 1 else out


@once_per_signature
def _plan(
    input: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    rms: bool,
    has_dropout: bool,
    out_dtype: torch.dtype | None,
) -> tuple[routing.Route, torch.dtype, bool]:
    """The route, the result's dtype, and whether `torch.layer_norm` takes these dtypes."""
    checks.floating("input", input)
    checks.optional_floating(input, residual=residual, weight=weight, bias=bias)
    op = "rms_norm" if rms else "layer_norm"
    rival = None if has_dropout else op if residual is None else f"add_{op}"
    sum_dtype = _sum_dtype(input, residual)
    dtype = out_dtype or autocast.result_dtype(op, input, sum_dtype)
    if rms and (dtype != sum_dtype or (weight is not None and weight.dtype != dtype)):
        rival = None  # torch would cast the rows, in further passes
    route = routing.route(op, input, residual, weight, bias, rival=rival)
    parameters = [t.dtype for t in (weight, bias) if t is not None]
    # Its CPU kernel also takes float32 parameters with a 16-bit input, as autocast gives them.
    is_mixed = input.is_cpu and route.backend != "torch" and dtype.itemsize == 2
    fits = all(each == dtype for each in parameters) or (
        is_mixed and all(each == torch.float32 for each in parameters)
    )
    return route, dtype, fits and sum_dtype == dtype and not rms


def _check_parameters(shape: Sequence[int], weight: Tensor | None, bias: Tensor | None) -> None:
    if weight is not None and weight.shape != shape:
        raise checks.wrong_shape("weight", weight, shape)
    if bias is not None and bias.shape != shape:
        raise checks.wrong_shape("bias", bias, shape)


def _sum_dtype(input: Tensor, residual: Tensor | None) -> torch.dtype:
    if residual is None or residual.dtype == input.dtype:
        return input.dtype
    return torch.promote_types(input.dtype, residual.dtype)


def layer_norm_forward(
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
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The output, the sum that was normalised, and each row's statistics."""
    out, total, stats = layout.empty(input, dtype), None, None
    if residual is not None and (training or return_sum):
        total = layout.empty(input, _sum_dtype(input, residual))
    if training:
        stats = input.new_empty(math.prod(input.shape[:-1]), 2, dtype=torch.float32)
    if has_data(out):
        kernels(backend).layer_norm_forward(
            out,
            total,
            stats,
            input.contiguous(),
            None if residual is None else residual.contiguous(),
            None if weight is None else weight.contiguous(),
            None if bias is None else bias.contiguous(),
            seed,
            dropout_p,
            eps,
            rms,
        )
    return out, total, stats


def layer_norm_backward(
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
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
    """A gradient is computed if its dtype is given."""
    grad_input, width = layout.empty(total, input_dtype), total.shape[-1]
    grad_residual = layout.empty(total, residual_dtype) if residual_dtype else None
    runs = has_data(grad_input)
    new = total.new_empty if runs else total.new_zeros
    grad_weight = new(width, dtype=weight_dtype) if weight_dtype else None
    grad_bias = new(width, dtype=bias_dtype) if bias_dtype else None
    if runs:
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


def _save(ctx: Any, args: Any, outputs: tuple[Tensor, Tensor | None, Tensor]) -> None:
    _, total, stats = outputs
    ctx.options = args.dropout_p, args.eps, args.rms, args.dtype
    ctx.dtypes = args.input.dtype, None if args.residual is None else args.residual.dtype
    ctx.mark_non_differentiable(stats)
    total = args.input if total is None else total
    ctx.save_for_backward(total, stats, args.weight, args.bias, args.seed)


def _gradients(
    ctx: Any, wanted: Any, grad_out: Tensor | None, grad_total: Tensor | None, _: None
) -> Gradients:
    total, stats, weight, bias, seed = ctx.saved_tensors
    (dropout_p, eps, rms, dtype), (input_dtype, residual_dtype) = ctx.options, ctx.dtypes
    if grad_out is None:
        grad_out = torch.zeros_like(total, dtype=dtype)
    if backward_needs_torch(grad_out, grad_total):

        def normalize(total: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
            return composed.layer_norm(total, weight, bias, eps, rms, dtype), total

        grads = torch_gradients(
            normalize, (grad_out, grad_total), total=total, weight=weight, bias=bias
        )
        if (grad_sum := grads.pop("total", None)) is not None:
            grads["input"] = composed.dropout(grad_sum, seed, dropout_p)
            grads["residual"] = grad_sum if wanted.residual else None
        return grads
    shares_gradient = wanted.residual and seed is None and residual_dtype == input_dtype
    grad_input, grad_residual, grad_weight, grad_bias = _backward(
        ctx.backend,
        grad_out,
        grad_total,
        total,
        stats,
        weight,
        seed,
        dropout_p,
        rms,
        input_dtype,
        residual_dtype if wanted.residual and not shares_gradient else None,
        weight.dtype if wanted.weight else None,
        bias.dtype if wanted.bias else None,
    )
    grad_residual = grad_input if shares_gradient else grad_residual
    return {
        "input": grad_input,
        "residual": grad_residual,
        "weight": grad_weight,
        "bias": grad_bias,
    }


_forward = differentiable_operator(layer_norm_forward, _save, _gradients)
_backward = operator(layer_norm_backward)
